// A text field that searches a list as you type, and also takes what is not in it.

export interface Entry {
  name: string;
  detail: string;
}

const simple = (text: string) => text.toLowerCase().replace(/[^a-z0-9.]+/g, "");

export function picker(id: string, entries: () => Entry[], choose: (name: string) => void) {
  const input = make("input", { id, role: "combobox", autocomplete: "off", autocapitalize: "off", spellcheck: false });
  const list = make("ul", { id: `${id}-list`, role: "listbox", hidden: true, tabIndex: -1 });
  Object.assign(input, { ariaAutoComplete: "list", ariaExpanded: "false" }).setAttribute("aria-controls", list.id);
  let [found, active, shown]: [Entry[], number, string] = [[], -1, ""];

  function activate(index: number) {
    active = index;
    for (const [position, item] of [...list.children].entries()) item.ariaSelected = String(position === index);
    list.children[index]?.scrollIntoView({ block: "nearest" });
    input.setAttribute("aria-activedescendant", list.children[index]?.id ?? "");
  }

  function open(query: string) {
    const words = query.split(/\s+/).map(simple);
    found = entries().filter(({ name, detail }) => words.every((word) => simple(`${name}${detail}`).includes(word)));
    const items = found.map(({ name, detail }, index) =>
      make(
        "li",
        { id: `${id}-${index}`, role: "option", onclick: () => commit(name) },
        name,
        make("small", {}, detail),
      ),
    );
    list.replaceChildren(...items);
    list.hidden = !found.length;
    input.ariaExpanded = String(!list.hidden);
    const exact = found.findIndex(({ name }) => name === input.value.trim());
    activate(exact < 0 && query ? 0 : exact);
  }

  function commit(name: string) {
    [input.value, list.hidden, input.ariaExpanded] = [name, true, "false"];
    if (name !== shown) choose(name);
  }

  // A press on the list leaves the focus in the field.
  list.onpointerdown = (event) => event.preventDefault();
  input.onfocus = () => input.select();
  input.onclick = () => list.hidden && open("");
  input.oninput = () => open(input.value);
  input.onblur = () => commit(input.value.trim());
  input.onkeydown = (event) => {
    const move = (step: number) => () => (list.hidden ? open("") : activate(clamp(active + step, 0, found.length - 1)));
    const keys: Record<string, () => void> = {
      ArrowDown: move(1),
      ArrowUp: move(-1),
      Enter: () => commit((!list.hidden && found[active]?.name) || input.value.trim()),
      Escape: () => commit(shown),
    };
    if (!keys[event.key]) return;
    event.preventDefault();
    keys[event.key]();
  };

  return {
    element: make("div", { className: "picker" }, input, list),
    input,
    show(name: string) {
      if (name !== shown) input.value = name;
      shown = name;
    },
  };
}
