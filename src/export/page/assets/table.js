// Tables to switch between, sort and filter. Only the rows in sight are elements, so any number stays quick.

widgets.table = (host, tables, firstRows = 12) => {
  const MORE_ROWS = 100;
  const order = new Intl.Collator("en", { numeric: true }).compare;
  const [head, body, foot] = [make("tr"), make("tbody"), make("div", { className: "tools" })];
  const filter = make("input", { type: "search", placeholder: "Filter", ariaLabel: "Filter rows" });
  filter.oninput = () => show();
  let table, sorted;

  function cell(value, format) {
    const isNumber = format in formats;
    const text = value === null ? "–" : isNumber ? formats[format](value) : String(value);
    const element = make("td", { className: isNumber ? format : `${format} left` }, text);
    if (format === "share") element.style.setProperty("--share", value);
    return element;
  }

  function show(count = firstRows) {
    const wanted = filter.value.toLowerCase();
    const matches = (row) => row.some((value) => typeof value === "string" && value.toLowerCase().includes(wanted));
    const rows = wanted ? sorted.filter(matches) : sorted;
    const line = (row) => make("tr", {}, ...row.map((value, column) => cell(value, table.columns[column][1])));
    body.replaceChildren(...rows.slice(0, count).map(line));
    foot.replaceChildren();
    if (rows.length > count) {
      const tally = `${formats.count(count)} of ${formats.count(rows.length)} rows`;
      foot.append(button("Show more", () => show(count + MORE_ROWS)), make("span", { className: "note" }, tally));
    }
  }

  function sortBy(column) {
    const [title, isNumber] = [head.children[column], table.columns[column][1] in formats];
    const descends = title.ariaSort ? title.ariaSort === "ascending" : isNumber;
    for (const other of head.children) other.ariaSort = null;
    title.ariaSort = descends ? "descending" : "ascending";
    const compare = (a, b) => (descends ? -1 : 1) * (isNumber ? a - b : order(a, b));
    // Missing values go last either way.
    sorted = [...table.rows].sort(({ [column]: a }, { [column]: b }) => (a === null) - (b === null) || compare(a, b));
    show();
  }

  function open(index) {
    // A column with nothing in it is left out.
    const { columns, rows } = tables[index];
    const isUsed = columns.map((_, column) => !rows.length || rows.some((row) => row[column] !== null));
    const used = (cells) => cells.filter((_, column) => isUsed[column]);
    table = { columns: used(columns), rows: rows.map(used) };
    sorted = table.rows;
    const title = ([name, format], column) =>
      make("th", { className: format in formats ? "" : "left" }, button(name, () => sortBy(column)));
    head.replaceChildren(...table.columns.map(title));
    show();
  }

  const tools = make("div", { className: "tools" }, ...chooser(tables.map((each) => each.title), 0, open));
  if (tables.some((each) => each.rows.length > 2 * firstRows)) tools.append(filter);
  const whole = make("table", {}, make("thead", {}, head), body);
  host.replaceChildren(tools, make("div", { className: "scroll" }, whole), foot);
  open(0);
};
