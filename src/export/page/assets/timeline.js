// A row for each stream, link and host worker of each device.

widgets.timeline = (host, { places, labels, seconds }) => {
  const HEIGHTS = { passes: 20, device: 20, host: 12 };
  const [HEADING, GAP, MOST_PLACES_IN_FULL] = [24, 4, 4];
  const PASS_NAMES = { forward: "forward (F)", backward: "backward (B)", decode: "token (T)" };
  const colourOf = (row, index) => (row.kind === "host" ? "host" : labels[row.labels[index]][3]);
  for (const place of places) {
    for (const row of place.rows) {
      const edges = summed(row.edges, undefined, 1e-9);
      [row.starts, row.ends] = [0, 1].map((side) => edges.filter((_, index) => index % 2 === side));
      row.merged = new Map(row.merged.map(([index, count, percent]) => [index, { count, busy: percent / 100 }]));
      row.colours = new Set(row.labels.map((_, index) => colourOf(row, index)));
      [row.place, row.height] = [place, HEIGHTS[row.kind]];
      seconds = Math.max(seconds, row.ends.at(-1));
    }
  }
  const isPasses = (row) => row.kind === "passes";
  const hasOverview = places.length > 1 && places.every((place) => place.rows.some(isPasses));
  const legends = make("span", { className: "legend" });
  let rows, onlyPasses;
  // Passes are pale beside kernels.
  const passStrength = () => (onlyPasses ? 0.55 : 0.3);

  // With only their passes, the stages of a long pipeline fit on one screen, where its bubble shows.
  function layOut(isOverview) {
    overview.ariaPressed = onlyPasses = isOverview;
    rows = [];
    let height = 0;
    for (const place of places) {
      place.top = height;
      height += onlyPasses ? 0 : HEADING;
      for (const row of onlyPasses ? place.rows.filter(isPasses) : place.rows) {
        rows.push(Object.assign(row, { top: height }));
        height += row.height + GAP;
      }
    }
    canvas.setHeight(height);
    const coloursOf = (some) => [...new Set(some.flatMap((row) => [...row.colours]))];
    const passes = coloursOf(rows.filter(isPasses)).map((key) => legendEntry([key, PASS_NAMES[key]]));
    passes.forEach((entry) => (entry.firstChild.style.opacity = passStrength()));
    const work = coloursOf(rows.filter((row) => !isPasses(row))).map((key) => legendEntry([key]));
    legends.replaceChildren(...passes, ...work);
  }

  function fitted(pen, text, room) {
    const kept = Math.floor((text.length * room) / pen.measureText(text).width);
    return kept >= text.length ? text : kept > 5 ? "…" + text.slice(text.length - kept + 2) : "";
  }

  // A pass has a short name too: F3 for `forward 3`.
  const captionOf = (pen, row, name, room) =>
    row.kind !== "passes"
      ? fitted(pen, name, room - 8)
      : [name, name.replace(/^(\w)\w* /, (_, first) => first.toUpperCase()), name.replace(/^\w+ /, "")].find(
          (text) => pen.measureText(text).width <= room - 4,
        ) ?? "";

  function drawRow(pen, row, width) {
    const [left, scale] = [view.left, view.scale(width)];
    const columns = Math.max(0, Math.floor(width - view.left - view.right));
    // Spans under two pixels wide are pooled: a column takes the colour of most of its work, and fades as it idles.
    const pooled = new Map();
    for (let index = firstAbove(row.ends, view.start); row.starts[index] < view.start + view.length; index++) {
      const from = Math.max(0, (row.starts[index] - view.start) * scale);
      const to = Math.min(columns, (row.ends[index] - view.start) * scale);
      const [key, busy] = [colourOf(row, index), row.merged.get(index)?.busy ?? 1];
      if (to - from < 2) {
        const cover = pooled.get(key) ?? pooled.set(key, new Float32Array(columns + 1)).get(key);
        for (let x = Math.floor(from); x < to; x++) cover[x] += (Math.min(to, x + 1) - Math.max(from, x)) * busy;
        continue;
      }
      const isPass = isPasses(row);
      Object.assign(pen, { fillStyle: colour(key), globalAlpha: isPass ? passStrength() : Math.max(busy, 0.25) });
      pen.fillRect(left + from, row.top, to - from - (to - from > 5 ? 1 : 0), row.height);
      pen.globalAlpha = 1;
      if (to - from > (isPass ? 9 : 40) && row.kind !== "host" && !row.merged.has(index)) {
        pen.fillStyle = isPass ? colour("ink") : key === "other-kernel" ? "#10141a" : "#fff";
        pen.textAlign = "center";
        const caption = captionOf(pen, row, labels[row.labels[index]][0], to - from);
        pen.fillText(caption, left + (from + to) / 2, row.top + row.height / 2 + 0.5);
      }
    }
    for (let x = 0; x < columns && pooled.size; x++) {
      let [total, most, chosen] = [0, 0, null];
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

  function draw(pen, width, height) {
    if (onlyPasses) view.grid(pen, width, 0, height);
    for (const place of onlyPasses ? [] : places) {
      const last = place.rows.at(-1);
      if (last) view.grid(pen, width, place.top + HEADING - 2, last.top + last.height + 2);
      pen.save();
      pen.font = "600 " + pen.font.replace("11px", "12px");
      write(pen, place.name, 0, place.top + HEADING / 2, "left", "ink");
      pen.restore();
    }
    for (const row of rows) {
      const title = onlyPasses ? row.place.short : row.title;
      write(pen, fitted(pen, title, view.left - 10), view.left - 8, row.top + row.height / 2, "right");
      drawRow(pen, row, width);
    }
  }

  function describe(x, y) {
    const row = rows.find((each) => each.top <= y && y < each.top + each.height + GAP);
    if (!row || x < view.left) return null;
    const [time, slack] = [view.timeAt(x, canvas), 2 / view.scale(canvas.clientWidth)];
    const next = firstAbove(row.ends, time);
    const index = row.starts[next] <= time + slack ? next : next - 1;
    if (index < next && !(row.ends[index] >= time - slack)) {
      return [`Idle for ${formats.seconds((row.starts[next] ?? view.whole) - (row.ends[index] ?? 0))}`];
    }
    const [name, op, part] = labels[row.labels[index]];
    const [merged, trip, start] = [row.merged.get(index), row.trips?.[index] ?? -1, row.starts[index]];
    const when = `${formats.seconds(row.ends[index] - start)}, from ${formats.seconds(start, 6)}`;
    if (merged) {
      const title = `${formats.count(merged.count)} merged, busy ${formats.percent(merged.busy)}`;
      return [title, `The longest is ${name}`, when];
    }
    return [name, op && [op, part, trip >= 0 && `layer or trip ${trip}`].filter(Boolean).join(", "), when];
  }

  const canvas = view.attach(chart("Timeline", 0, draw, describe));
  const axis = view.attach(chart("Time", 22, (pen, width) => view.grid(pen, width, 0, 4, 14)));
  const zoom = [button("+", () => view.zoom(0.25), "Zoom in"), button("−", () => view.zoom(4), "Zoom out")];
  const overview = Object.assign(button("Only passes", () => layOut(!onlyPasses)), { hidden: !hasOverview });
  const tools = [legends, overview, ...zoom, button("Whole step", () => view.set(0, view.whole))];
  layOut(hasOverview && places.length > MOST_PLACES_IN_FULL);
  view.cover(seconds);
  // The axis scrolls with the rows, and sticks to their foot, so that a scroll bar narrows both alike.
  Object.assign(axis.style, { position: "sticky", bottom: 0, background: "var(--card)" });
  host.replaceChildren(make("div", { className: "tools" }, ...tools), make("div", { className: "rows" }, canvas, axis));
};
