// What every widget uses: elements, legends and the theme.

/** @type {Record<string, (host: HTMLElement, data: never) => void>} */
const widgets = {};

/**
 * Children that are strings become text nodes, so a name is never read as markup.
 * @template {keyof HTMLElementTagNameMap} Tag
 * @param {Tag} tag
 * @param {Partial<Omit<HTMLElementTagNameMap[Tag], "style">> & { style?: string }} properties
 * @param {...Child} children
 * @returns {HTMLElementTagNameMap[Tag]}
 */
function make(tag, properties = {}, ...children) {
  const element = document.createElement(tag);
  Object.assign(element, properties);
  element.append(...children);
  return element;
}

/** @type {(text: string, onclick: () => void, title?: string) => HTMLButtonElement} */
const button = (text, onclick, title = "") => make("button", { type: "button", onclick, title }, text);

/**
 * Buttons of which one is pressed, or a menu when there are many.
 * @type {(names: string[], first: number, choose: (index: number) => void) => HTMLElement[]}
 */
function chooser(names, first, choose) {
  if (names.length < 2) return [];
  if (names.length > 8) {
    const menu = make("select", { ariaLabel: "Device" }, ...names.map((name) => make("option", {}, name)));
    return [Object.assign(menu, { selectedIndex: first, onchange: () => choose(menu.selectedIndex) })];
  }
  /** @param {number} chosen */
  const press = (chosen) => {
    for (const [index, each] of buttons.entries()) each.ariaPressed = String(index === chosen);
  };
  const buttons = names.map((name, index) =>
    button(name, () => {
      press(index);
      choose(index);
    }),
  );
  press(first);
  return buttons;
}

/**
 * Undoes the steps in which long lists of numbers are written. A list that ends early stays level.
 * @param {number[]} steps
 */
function summed(steps, length = steps.length, unit = 1) {
  const sums = new Float64Array(length);
  for (let index = 0, total = 0; index < length; index++) {
    total += steps[index] ?? 0;
    sums[index] = total * unit;
  }
  return sums;
}

/**
 * The first index whose value is above `limit`.
 * @type {(sorted: ArrayLike<number>, limit: number) => number}
 */
function firstAbove(sorted, limit) {
  let [low, high] = [0, sorted.length];
  while (low < high) {
    const middle = (low + high) >> 1;
    if (sorted[middle] > limit) high = middle;
    else low = middle + 1;
  }
  return low;
}

/** @type {(value: number, least: number, most: number) => number} */
const clamp = (value, least, most) => Math.min(Math.max(value, least), most);

/** @param {string} key */
const nameOf = (key) => key.replace("kv_", "KV ").replace("-", " ");
/** @param {string} key */
const swatch = (key) => make("i", { style: `background:var(--${key})` });
/** @param {LegendEntry} entry */
const legendEntry = ([key, name]) => make("span", {}, swatch(key), name ?? nameOf(key));
/** @param {LegendEntry[]} entries */
const legend = (entries) => make("p", { className: "legend" }, ...entries.map(legendEntry));

/**
 * Draws each widget under `root` from the data inside it, and gives each command its buttons.
 * @param {ParentNode} root
 */
function bringToLife(root) {
  for (const code of root.querySelectorAll("code.command")) code.replaceWith(commandBox(code.textContent));
  for (const host of /** @type {NodeListOf<HTMLElement>} */ (root.querySelectorAll("[data-widget]"))) {
    widgets[host.dataset.widget ?? ""](host, /** @type {never} */ (JSON.parse(host.textContent)));
  }
}

/**
 * Makes a button switch between light and dark, and keeps that choice.
 * @param {HTMLElement | null} toggle
 */
function followTheme(toggle) {
  const [settings, prefersDark] = [document.documentElement.dataset, matchMedia("(prefers-color-scheme: dark)")];
  /** @param {(storage: Storage) => void} use */
  const withStorage = (use) => {
    try {
      use(localStorage);
    } catch {
      // A sandboxed frame has none.
    }
  };
  withStorage((storage) => Object.assign(settings, { theme: storage.getItem("dryfit-theme") ?? "" }));
  prefersDark.onchange = recolourCharts;
  toggle?.addEventListener("click", () => {
    const theme = (settings.theme ? settings.theme === "dark" : prefersDark.matches) ? "light" : "dark";
    settings.theme = theme;
    withStorage((storage) => storage.setItem("dryfit-theme", theme));
    recolourCharts();
  });
}
