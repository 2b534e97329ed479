// Tables to switch between, sort and filter. Only the rows in sight are elements, so any number stays quick.

/**
 * @param {string} format
 * @returns {format is Format}
 */
const isNumeric = (format) => format in formats;

/** @type {(value: Cell, format: string) => HTMLElement} */
function cellOf(value, format) {
  const text = value === null ? "–" : isNumeric(format) ? formats[format](Number(value)) : String(value);
  const cell = make("td", { className: isNumeric(format) ? format : `${format} left` }, text);
  if (format === "name") cell.replaceChildren(...text.split(/(?<=\/)/).flatMap((part) => [part, make("wbr")]));
  cell.classList.toggle("none", value === null);
  if (format === "share") cell.style.setProperty("--share", String(Math.min(Number(value), 1)));
  return cell;
}

/**
 * Returns a function that puts in other tables, and keeps the order, the filter and the length that were chosen.
 * @param {HTMLElement} host
 * @param {TableData[]} tables
 */
function tableWidget(host, tables, firstRows = 12) {
  const MORE_ROWS = 100;
  const order = new Intl.Collator("en", { numeric: true }).compare;
  const [head, body, foot] = [make("tr"), make("tbody"), make("div", { className: "tools" })];
  const filter = make("input", { type: "search", placeholder: "Filter", ariaLabel: "Filter rows", oninput: showRows });
  const tools = make("div", { className: "tools" });
  let [current, count, chosen] = [0, firstRows, -1];
  /** @type {{ title: string, descends: boolean } | null} */
  let sorting = null;
  /** @type {number[]} Those that have something in them. */
  let columns = [];
  /** @type {number[]} */
  let sorted = [];

  /** @param {number} index */
  function rowOf(index) {
    const table = tables[current];
    const cells = columns.map((column) => cellOf(table.rows[index][column], table.columns[column][1]));
    const [row, choice] = [make("tr", {}, ...cells), table.choices[index]];
    if (!choice) return [row];
    const toggle = make("button", { type: "button", ariaExpanded: String(index === chosen) }, cells[0].textContent);
    cells[0].replaceChildren(toggle);
    row.className = choice.works ? "choice" : "choice out";
    row.onclick = () => {
      const position = [...body.querySelectorAll(".choice")].indexOf(row);
      chosen = index === chosen ? -1 : index;
      showRows();
      body.querySelectorAll(".choice")[position].querySelector("button")?.focus({ preventScroll: true });
    };
    if (index !== chosen) return [row];
    return [
      row,
      make("tr", { className: "detail" }, make("td", { colSpan: cells.length }, commandBox(choice.command))),
    ];
  }

  function showRows() {
    const words = filter.isConnected ? filter.value.toLowerCase().split(/\s+/).filter(Boolean) : [];
    /** @param {number} index */
    const matches = (index) => {
      const text = tables[current].rows[index]
        .filter((value) => typeof value === "string")
        .join("\n")
        .toLowerCase();
      return words.every((word) => text.includes(word));
    };
    const rows = words.length ? sorted.filter(matches) : sorted;
    body.replaceChildren(...rows.slice(0, count).flatMap(rowOf));
    /** @param {string} text */
    const tally = (text) => make("span", { className: "note", role: "status" }, text);
    if (rows.length > count)
      foot.replaceChildren(more, tally(`${formats.count(count)} of ${formats.count(rows.length)} rows`));
    else foot.replaceChildren(...(words.length && !rows.length ? [tally(`No row has “${words.join(" ")}”.`)] : []));
  }

  function sort() {
    const table = tables[current];
    const column = columns.find((each) => table.columns[each][0] === sorting?.title);
    const direction = sorting?.descends ? "descending" : "ascending";
    for (const [position, each] of columns.entries())
      head.children[position].ariaSort = each === column ? direction : null;
    sorted = [...table.rows.keys()];
    if (column !== undefined) {
      const sign = sorting?.descends ? -1 : 1;
      /** @type {(a: Cell, b: Cell) => number} Missing values go last either way. */
      const compare = (a, b) =>
        Number(a === null) - Number(b === null) ||
        sign * (typeof a === "number" ? a - Number(b) : order(String(a), String(b)));
      sorted.sort((a, b) => compare(table.rows[a][column], table.rows[b][column]));
    }
    showRows();
  }

  /** @param {number} index */
  function open(index) {
    [current, chosen] = [index, -1];
    const table = tables[index];
    const isUsed = (/** @type {number} */ column) =>
      !table.rows.length || table.rows.some((row) => row[column] !== null);
    columns = [...table.columns.keys()].filter(isUsed);
    const titles = columns.map((column) => {
      const [title, format] = table.columns[column];
      const sortBy = () => {
        sorting = { title, descends: sorting?.title === title ? !sorting.descends : isNumeric(format) };
        sort();
      };
      return make("th", { className: isNumeric(format) ? "" : "left" }, button(title, sortBy));
    });
    head.replaceChildren(...titles);
    sort();
  }

  /** @param {TableData[]} others */
  function replace(others) {
    tables = others;
    const [index, titles] = [current < tables.length ? current : 0, tables.map((each) => each.title)];
    const isLong = tables.some((each) => each.rows.length > 2 * firstRows);
    tools.replaceChildren(...chooser(titles, index, open), ...(isLong ? [filter] : []));
    open(index);
  }

  const more = button("Show more", () => {
    count += MORE_ROWS;
    showRows();
  });
  const whole = make("table", {}, make("thead", {}, head), body);
  host.replaceChildren(tools, make("div", { className: "scroll" }, whole), foot);
  replace(tables);
  return replace;
}

widgets.table = tableWidget;
