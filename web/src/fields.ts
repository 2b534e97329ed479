// The controls of single flags.

import { catalogue } from "./catalogue.ts";
import { prose } from "./elements.ts";
import type { Field } from "./jobs.ts";
import type { Flag, Question } from "./protocol.ts";
import { has, settingOf, valuesOf } from "./question.ts";

export interface Control {
  flag: string;
  element: HTMLElement;
  /** `resolved` is what the engine took for a flag that was left out. */
  show(question: Question, resolved: string): void;
}

/** Gives a flag these values. */
export type Edit = (flag: string, values: (string | null)[]) => void;
/** Opens the user's files, and gives the name of the first, or nothing if one is refused. */
export type OpenFiles = (files: File[], flag: string) => Promise<string | undefined>;

const textInput = (properties: Partial<Omit<HTMLInputElement, "style">>) =>
  make("input", { autocomplete: "off", autocapitalize: "off", spellcheck: false, ...properties });

/** What is being typed stays as it is, with its spaces. */
function showText(input: HTMLInputElement, value: string) {
  if (input.value.trim() !== value) input.value = value;
}

export function fileButton(title: string, take: (files: File[]) => void): HTMLElement {
  const input = make("input", { type: "file", multiple: true, hidden: true });
  input.onchange = () => {
    take([...(input.files ?? [])]);
    input.value = "";
  };
  return make(
    "span",
    {},
    Object.assign(
      button(title, () => input.click()),
      { className: "link" },
    ),
    input,
  );
}

/** One of the few settings that matter for a job. */
export function fieldControl({ flag, label, hint, choices, isWide }: Field, edit: Edit): Control {
  const control = choices ? make("select") : textInput({});
  Object.assign(control, { name: flag, oninput: () => edit(flag, [control.value.trim()]) });
  const caption = make("span", { className: "caption" }, label);
  const element = make(
    "label",
    { className: isWide ? "field wide" : "field" },
    caption,
    choices ? make("div", { className: "menu" }, control) : control,
    make("small", {}, hint ?? ""),
  );
  function show(question: Question, resolved: string) {
    const value = settingOf(question, flag);
    if (control instanceof HTMLInputElement) {
      control.placeholder = resolved;
      return showText(control, value);
    }
    const names = new Map(choices);
    const usual = value === "" && resolved ? `Default: ${names.get(resolved) ?? resolved}` : "Default";
    const listed = new Map([["", usual], ...names]);
    // A recipe or a file may have decided otherwise than an empty value suggests.
    if (value === "" && resolved) listed.set("", usual);
    if (!listed.has(value)) listed.set(value, value);
    const options = [...listed].map(([each, name]) => new Option(name, each, false, each === value));
    // An open menu would close.
    const same = (option: HTMLOptionElement, index: number) => option.isEqualNode(control.options[index]);
    if (options.length !== control.length || !options.every(same)) control.replaceChildren(...options);
    control.value = value;
  }
  return { flag, element, show };
}

function suggestionsFor({ name, schema }: Flag): string[] {
  if (name === "runtime") return catalogue.runtimes.map((runtime) => runtime.name);
  return schema?.enum ?? (schema?.type === "boolean" ? ["true", "false"] : []);
}

/** Any flag, under its own name and with its help. */
export function flagControl(flag: Flag, edit: Edit, openFiles: OpenFiles): Control {
  const { name } = flag;
  const [inputs, caption] = [make("div", { className: "values" }), make("span", { className: "caption" })];
  const element = make(
    "div",
    { className: "field wide flag" },
    caption,
    inputs,
    make("small", { className: "prose" }, ...prose(flag.help)),
  );
  caption.append(make("code", {}, `--${name}`));
  if (flag.isSwitch) {
    const box = make("input", { type: "checkbox", name, ariaLabel: `--${name}` });
    box.onchange = () => edit(name, box.checked ? [null] : []);
    inputs.append(box);
    return { flag: name, element, show: (question) => Object.assign(box, { checked: has(question, name) }) };
  }
  const suggestions = make(
    "datalist",
    { id: `values-of-${name}` },
    ...suggestionsFor(flag).map((value) => new Option(value)),
  );
  const boxes = () => [...inputs.querySelectorAll("input")];
  const typed = () => boxes().flatMap((box) => box.value.trim() || []);
  function addBox(value: string) {
    const box = textInput({ name, value, ariaLabel: `--${name}`, oninput: () => edit(name, typed()) });
    if (suggestions.options.length) box.setAttribute("list", suggestions.id);
    inputs.append(box);
  }
  if (/FILE|CSV/.test(flag.valueName)) {
    const take = async (files: File[]) => {
      const opened = await openFiles(files, name);
      if (opened)
        edit(name, flag.isRepeated ? [...new Set([...typed(), ...files.map((file) => file.name)])] : [opened]);
    };
    caption.append(fileButton("Open a file", take));
  }
  element.append(suggestions);
  function show(question: Question, resolved: string) {
    const values = valuesOf(question, name).slice(flag.isRepeated ? 0 : -1);
    if (typed().join("\n") !== values.join("\n")) {
      inputs.replaceChildren();
      values.forEach(addBox);
    }
    // A flag that may be repeated always has room for one more.
    if (!boxes().length || (flag.isRepeated && boxes().every((box) => box.value))) addBox("");
    for (const box of boxes()) box.placeholder = (!values.length && resolved) || flag.valueName;
  }
  return { flag: name, element, show };
}
