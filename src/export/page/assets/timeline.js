// A row for each stream, link and host worker of each device. A row is a list of stretches, and each of those is a
// pattern of marks that starts at some time.

/**
 * @param {PatternData} pattern
 * @param {TimelineData["labels"]} labels
 */
function patternOf(pattern, labels) {
  const edges = summed(pattern.edges, undefined, 1e-9);
  const [starts, ends] = [0, 1].map((side) => edges.filter((_, index) => index % 2 === side));
  const length = ends[ends.length - 1];
  const busy = pattern.merged ? (pattern.merged[1] * 1e-9) / length : 1;
  /** @type {Map<string, number>} The share of its length that each colour covers. */
  const cover = new Map();
  for (const [index, label] of pattern.labels.entries()) {
    const key = labels[label][3];
    cover.set(key, (cover.get(key) ?? 0) + (busy * (ends[index] - starts[index])) / length || 0);
  }
  return { ...pattern, starts, ends, length, busy, cover };
}

/**
 * @param {RowData} row
 * @param {ReturnType<typeof patternOf>[]} all
 * @param {TimelineData["places"][number]} place
 */
function timelineRow(row, all, place) {
  const [patterns, starts] = [row.patterns.map((id) => all[id]), summed(row.starts, undefined, 1e-9)];
  const ends = starts.map((start, index) => start + patterns[index].length);
  const height = row.kind === "host" ? 12 : 20;
  return { ...row, place, patterns, starts, ends, numbers: summed(row.numbers), height, top: 0 };
}

/** @typedef {ReturnType<typeof timelineRow>} Row */

/**
 * One kernel, transfer or pass.
 * @param {Row} row
 * @param {number} stretch
 * @param {number} index
 */
function markOf(row, stretch, index) {
  const [pattern, offset] = [row.patterns[stretch], row.starts[stretch]];
  const own = pattern.numbers[index] ?? null;
  const number = own === null ? null : row.numbers[stretch] + own;
  const [start, end] = [offset + pattern.starts[index], offset + pattern.ends[index]];
  return { pattern, label: pattern.labels[index], number, start, end };
}

/** @typedef {ReturnType<typeof markOf>} Mark */

/**
 * The last mark that has ended by a time, and the first that has not.
 * @type {(row: Row, time: number) => [Mark | undefined, Mark | undefined]}
 */
function marksAround(row, time) {
  const stretch = firstAbove(row.ends, time);
  const pattern = row.patterns[stretch];
  const index = pattern ? Math.min(firstAbove(pattern.ends, time - row.starts[stretch]), pattern.ends.length - 1) : 0;
  const earlier = stretch > 0 ? markOf(row, stretch - 1, row.patterns[stretch - 1].ends.length - 1) : undefined;
  return [index > 0 ? markOf(row, stretch, index - 1) : earlier, pattern && markOf(row, stretch, index)];
}

/** @type {(pen: Pen, text: string, room: number) => string} */
function fitted(pen, text, room) {
  const kept = Math.floor((text.length * room) / pen.measureText(text).width);
  return kept >= text.length ? text : kept > 5 ? `…${text.slice(text.length - kept + 2)}` : "";
}

/**
 * @param {HTMLElement} host
 * @param {TimelineData} data
 */
widgets.timeline = (host, { places, labels, seconds, ...data }) => {
  const [HEADING, GAP, TITLE, MOST_PLACES_IN_FULL] = [24, 4, 14, 4];
  /** @type {Record<string, string>} */
  const PASS_NAMES = { forward: "forward (F)", backward: "backward (B)", decode: "token (T)" };
  const patterns = data.patterns.map((pattern) => patternOf(pattern, labels));
  const all = places.flatMap((place) => place.rows.map((row) => timelineRow(row, patterns, place)));
  /** @param {{ kind: string }} row */
  const isPasses = (row) => row.kind === "passes";
  const hasOverview = places.length > 1 && places.every((place) => place.rows.some(isPasses));
  const legends = make("span", { className: "legend" });
  let [rows, onlyPasses, isNarrow] = [all, false, false];
  // Passes are pale beside kernels.
  const passStrength = () => (onlyPasses ? 0.55 : 0.3);
  /** @type {(row: Row, label: number) => string} */
  const colourOf = (row, label) => (row.kind === "host" ? "host" : labels[label][isPasses(row) ? 2 : 3]);
  /** @type {(row: Row, mark: Mark) => string} */
  const titleOf = (row, { label, number }) => labels[label][0] + (isPasses(row) && number !== null ? ` ${number}` : "");

  /**
   * With only their passes, the stages of a long pipeline fit on one screen, where its bubble shows.
   * @param {boolean} isOverview
   */
  function layOut(isOverview) {
    onlyPasses = isOverview;
    overview.ariaPressed = String(isOverview);
    rows = onlyPasses ? all.filter(isPasses) : all;
    let height = 0;
    for (const [index, row] of rows.entries()) {
      height += (!onlyPasses && row.place !== rows[index - 1]?.place ? HEADING : 0) + (isNarrow ? TITLE : 0);
      row.top = height;
      height += row.height + GAP;
    }
    canvas.setHeight(height);
    /** @param {Row} row */
    const coloursIn = (row) =>
      [...new Set(row.patterns)].flatMap((each) => each.labels.map((label) => colourOf(row, label)));
    const [passes, work] = [true, false].map((wanted) => [
      ...new Set(rows.filter((row) => isPasses(row) === wanted).flatMap(coloursIn)),
    ]);
    const pale = passes.map((key) => legendEntry([key, PASS_NAMES[key]]));
    for (const entry of pale) entry.style.setProperty("--strength", String(passStrength()));
    legends.replaceChildren(...pale, ...work.map((key) => legendEntry([key])));
  }

  /** @type {(pen: Pen, row: Row, mark: Mark, from: number, to: number) => void} */
  function drawMark(pen, row, mark, from, to) {
    const [key, isPass, room] = [colourOf(row, mark.label), isPasses(row), to - from];
    Object.assign(pen, {
      fillStyle: colour(key),
      globalAlpha: isPass ? passStrength() : Math.max(mark.pattern.busy, 0.25),
    });
    pen.fillRect(from, row.top, room - (room > 5 ? 1 : 0), row.height);
    pen.globalAlpha = 1;
    if (room <= (isPass ? 9 : 40) || row.kind === "host" || mark.pattern.merged) return;
    const name = titleOf(row, mark);
    // A pass has a short name too: F3 for `forward 3`.
    const names = [name, name.replace(/^(\w)\w* /, (_, first) => first.toUpperCase()), name.replace(/^\w+ /, "")];
    const caption = isPass
      ? names.find((text) => pen.measureText(text).width <= room - 4)
      : fitted(pen, name, room - 8);
    pen.fillStyle = isPass ? colour("ink") : key === "other-kernel" ? "#10141a" : "#fff";
    pen.textAlign = "center";
    pen.fillText(caption ?? "", (from + to) / 2, row.top + row.height / 2 + 0.5);
  }

  /** @type {(pen: Pen, row: Row, width: number) => void} */
  function drawRow(pen, row, width) {
    const [left, scale] = [view.left(width), view.scale(width)];
    const columns = Math.max(0, Math.floor(width - left - view.right));
    /** @param {number} time */
    const columnAt = (time) => clamp((time - view.start) * scale, 0, columns);
    // What is under two pixels wide is pooled: a column takes the colour of most of its work, and fades as it idles.
    /** @type {Map<string, Float32Array>} */
    const pooled = new Map();
    /** @type {(key: string, from: number, to: number, busy: number) => void} */
    const pool = (key, from, to, busy) => {
      const cover = pooled.get(key) ?? new Float32Array(columns + 1);
      pooled.set(key, cover);
      for (let x = Math.floor(from); x < to; x++) cover[x] += (Math.min(to, x + 1) - Math.max(from, x)) * busy;
    };
    for (let stretch = firstAbove(row.ends, view.start); row.starts[stretch] < view.start + view.length; stretch++) {
      const pattern = row.patterns[stretch];
      if (pattern.length * scale < 2 && !isPasses(row)) {
        const [from, to] = [columnAt(row.starts[stretch]), columnAt(row.ends[stretch])];
        for (const [key, busy] of pattern.cover) pool(row.kind === "host" ? "host" : key, from, to, busy);
        continue;
      }
      for (let index = 0; index < pattern.labels.length; index++) {
        const mark = markOf(row, stretch, index);
        const [from, to] = [columnAt(mark.start), columnAt(mark.end)];
        if (to - from < 2) pool(colourOf(row, mark.label), from, to, pattern.busy);
        else drawMark(pen, row, mark, left + from, left + to);
      }
    }
    for (let x = 0; x < columns && pooled.size; x++) {
      let [total, most, chosen] = [0, 0, ""];
      for (const [key, cover] of pooled) {
        total += cover[x];
        if (cover[x] > most) [most, chosen] = [cover[x], key];
      }
      if (!chosen) continue;
      const strength = Math.min(1, 0.25 + 0.75 * total);
      Object.assign(pen, { fillStyle: colour(chosen), globalAlpha: strength * (isPasses(row) ? passStrength() : 1) });
      pen.fillRect(left + x, row.top, 1, row.height);
    }
    pen.globalAlpha = 1;
  }

  /** @type {(pen: Pen, width: number, height: number) => void} */
  function draw(pen, width, height) {
    const left = view.left(width);
    if (onlyPasses) view.grid(pen, width, 0, height);
    for (const place of onlyPasses ? [] : places) {
      const own = rows.filter((row) => row.place === place);
      if (!own.length) continue;
      const [top, last] = [own[0].top - (isNarrow ? TITLE : 0), own[own.length - 1]];
      view.grid(pen, width, top - 2, last.top + last.height + 2);
      pen.save();
      pen.font = `600 ${pen.font.replace("11px", "12px")}`;
      write(pen, place.name, 0, top - HEADING / 2, "left", "ink");
      pen.restore();
    }
    for (const row of rows) {
      const title = onlyPasses ? row.place.short : row.title;
      if (isNarrow) write(pen, title, 0, row.top - TITLE / 2);
      else write(pen, fitted(pen, title, left - 10), left - 8, row.top + row.height / 2, "right");
      drawRow(pen, row, width);
    }
    const [x, y] = (canvas.matches(":focus-visible") && canvas.cursor) || [];
    if (x && y) stroke(pen, vertical(x, y - 14, y + 14), "ink", [], 2);
  }

  /** @param {number} y */
  const rowAt = (y) => rows.find((row) => y < row.top + row.height + GAP && y >= row.top - (isNarrow ? TITLE : 0));

  /** @type {(x: number, y: number) => TipLines | null} */
  function describe(x, y) {
    const row = rowAt(y);
    if (!row || x < view.left(canvas.clientWidth)) return null;
    const [time, slack] = [view.timeAt(x, canvas), 2 / view.scale(canvas.clientWidth)];
    const [before, next] = marksAround(row, time);
    const mark = next && next.start <= time + slack ? next : before && before.end >= time - slack ? before : null;
    if (!mark) return [`Idle for ${formats.seconds((next?.start ?? view.whole) - (before?.end ?? 0))}`];
    const [[name, op, part], { merged, busy }] = [labels[mark.label], mark.pattern];
    const when = `${formats.seconds(mark.end - mark.start)}, from ${formats.seconds(mark.start, 6)}`;
    if (merged) {
      const title = `${formats.count(merged[0])} kernels together: ${when}`;
      return [title, `Busy for ${formats.percent(busy)} of that`, `Among them is ${name}`];
    }
    const trip = mark.number !== null && `layer or trip ${mark.number}`;
    return [titleOf(row, mark), op && [op, part, trip].filter(Boolean).join(", "), when];
  }

  /**
   * Takes the tip to the next mark in its row, or to another row.
   * @type {(marks: number, rowsDown?: number) => void}
   */
  function step(marks, rowsDown = 0) {
    const from = canvas.cursor && rowAt(canvas.cursor[1]);
    const row = rows[from ? clamp(rows.indexOf(from) + rowsDown, 0, rows.length - 1) : 0];
    if (!row) return;
    let time = canvas.cursor ? view.timeAt(canvas.cursor[0], canvas) : view.start;
    const [before, next] = marksAround(row, time);
    const after = next && from && next.start <= time ? marksAround(row, next.end + 1e-10)[1] : next;
    const mark = marks > 0 || !from ? after : marks < 0 ? before : undefined;
    if (mark) time = (mark.start + mark.end) / 2;
    view.reveal(time);
    scroller.scrollTop = clamp(scroller.scrollTop, row.top + 60 - scroller.clientHeight, row.top - 30);
    canvas.point([view.xAt(time, canvas), row.top + row.height / 2]);
  }

  view.cover(all.reduce((most, row) => Math.max(most, row.ends[row.ends.length - 1]), seconds));
  const canvas = view.attach(chart("Timeline", 0, draw, describe));
  const axis = view.attach(chart("Time", 22, (pen, width) => view.grid(pen, width, 0, 4, 14)));
  const hint = withKeys(canvas, "The arrows go from kernel to kernel, and pan with Shift. + and - zoom.", {
    ...view.keys(canvas, step),
    ArrowUp: () => step(0, -1),
    ArrowDown: () => step(0, 1),
  });
  const zoom = [button("+", () => view.zoom(0.25), "Zoom in"), button("−", () => view.zoom(4), "Zoom out")];
  const overview = Object.assign(
    button("Only passes", () => layOut(!onlyPasses)),
    { hidden: !hasOverview },
  );
  const tools = [legends, overview, ...zoom, button("Whole step", () => view.set(0, view.whole))];
  // The axis scrolls with the rows, and sticks to their foot, so that a scroll bar narrows both alike.
  Object.assign(axis.style, { position: "sticky", bottom: 0, background: "var(--card)" });
  const scroller = make("div", { className: "rows" }, canvas, axis);
  host.replaceChildren(make("div", { className: "tools" }, ...tools), scroller, hint);
  const fitWidth = (/** @type {boolean} */ isOverview) => {
    isNarrow = view.isNarrow(canvas.clientWidth);
    layOut(isOverview);
  };
  fitWidth(hasOverview && places.length > MOST_PLACES_IN_FULL);
  // Not at once: a change of size within an observer is an error.
  const onResize = () =>
    view.isNarrow(canvas.clientWidth) !== isNarrow && requestAnimationFrame(() => fitWidth(onlyPasses));
  new ResizeObserver(onResize).observe(canvas);
};
