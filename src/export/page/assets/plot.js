// Points and lines on two axes: the roofline, cost against time, and latency distributions.

/**
 * The range of an axis, its ticks, and where a value falls from 0 to 1.
 * @param {AxisData} axis
 * @param {number[]} values
 */
function axisOf({ log, format, most }, values) {
  let low = values.reduce((a, b) => Math.min(a, b), Infinity);
  let high = values.reduce((a, b) => Math.max(a, b), -Infinity);
  const isLog = log && low > 0;
  // Near ties get an axis of their own size.
  const margin = high > low * 1.0001 ? Math.max((high / low) ** 0.06, Math.min((high / low) ** 0.25, 1.15)) : 1.15;
  [low, high] = isLog ? [low / margin, high * margin] : [0, most ?? (high * 1.06 || 1)];
  const digits = Math.max(3, 2 + Math.ceil(Math.log10(high / (high - low))));
  return {
    low,
    high,
    /** @param {number} value */
    format: (value) => formats[format](value, digits),
    /** @param {number} value */
    share: (value) => (isLog ? Math.log(value / low) / Math.log(high / low) : value / high),
    /** @param {number} count */
    ticks(count) {
      const decades = Math.log10(high / low);
      if (!isLog || decades < 0.8) return ticks(low, high, count);
      const found = [];
      for (let power = Math.floor(Math.log10(low)); 10 ** power <= high; power += Math.ceil(decades / count)) {
        const factors = decades * 3 <= count ? [1, 2, 5] : decades * 2 <= count || decades < 1.6 ? [1, 3] : [1];
        found.push(...factors.map((factor) => factor * 10 ** power));
      }
      return found.filter((value) => low <= value && value <= high);
    },
  };
}

/**
 * Text with a halo, which parts any line under it and hides little else.
 * @type {typeof write}
 */
function note(pen, text, x, y, align = "left", tone = "muted") {
  Object.assign(pen, { strokeStyle: colour("card"), lineWidth: 4, textAlign: align }).setLineDash([]);
  pen.strokeText(text, x, y);
  write(pen, text, x, y, align, tone);
}

/**
 * Whether a line through `points` enters a box.
 * @type {(points: Position[], box: Box) => boolean}
 */
function crosses(points, [left, top, right, bottom]) {
  return points.slice(1).some(([c, d], index) => {
    const [a, b] = points[index];
    const [from, to] = [Math.max(left, Math.min(a, c)), Math.min(right, Math.max(a, c))];
    const heights = a === c ? [b, d] : [from, to].map((x) => b + ((d - b) * (x - a)) / (c - a));
    return from <= to && Math.min(...heights) <= bottom && Math.max(...heights) >= top;
  });
}

/** @type {(a: Box, b: Box) => boolean} */
const overlap = (a, b) => a[0] < b[2] && b[0] < a[2] && a[1] < b[3] && b[1] < a[3];

/**
 * The box for the label of a point: beside it, within `frame`, and off the other labels and dots, or else nothing.
 * A side that is clear of the curves is best.
 * @param {Position} at
 * @param {number} length
 * @param {{ frame: Box, taken: Box[], curves: Position[][], dots: Box[] }} scene
 */
function placeLabel([x, y], length, { frame, taken, curves, dots }) {
  const [after, before] = [x + 10, x - 10 - length];
  /** @type {(start: number) => (drop: number) => Box} */
  const boxAt = (start) => (drop) => [start, y + drop - 7, start + length, y + drop + 7];
  const free = [...[11, -11, 0].map(boxAt(after)), ...[0, -11, 11].map(boxAt(before))]
    .filter((box) => box[0] >= frame[0] && box[1] >= frame[1] && box[2] <= frame[2] && box[3] <= frame[3])
    .filter((box) => !taken.some((other) => overlap(box, other)) && !dots.some((dot) => overlap(box, dot)));
  return free.find((box) => !curves.some((curve) => crosses(curve, box))) ?? free.at(0);
}

/**
 * @param {HTMLElement} host
 * @param {PlotData} data
 */
widgets.plot = (host, data) => {
  const { x, y, points = [], lines = [], roofs = [], bandwidth = 1, cachedBandwidth, limit, height = 380 } = data;
  const [RIGHT, TOP, BOTTOM, REACH, MOST_LISTED, MOST_LABELS] = [14, 26, 42, 22, 5, 40];
  const all = [...points.map((point) => [point.x, point.y]), ...lines.flatMap((line) => line.points)];
  all.push(...roofs.map(({ peak }) => [(4 * peak) / bandwidth, peak * 1.5]));
  const across = axisOf(x, [...all.map(([value]) => value), ...(limit ? [limit.x] : [])]);
  const up = axisOf(
    y,
    all.map(([, value]) => value),
  );
  const fromLeft = points.toSorted((a, b) => a.x - b.x);
  const command = make("div");
  let left = 0;
  /** @type {Dot | undefined} By a click, a tap or a key. */
  let chosen;

  /** @type {(a: number, b: number) => Position} */
  const place = (a, b) => [
    left + across.share(a) * (canvas.clientWidth - RIGHT - left),
    height - BOTTOM - up.share(b) * (height - BOTTOM - TOP),
  ];

  /** @type {(pen: Pen, width: number) => void} */
  function drawAxes(pen, width) {
    const [right, bottom] = [width - RIGHT, height - BOTTOM];
    const levels = up.ticks((bottom - TOP) / 40).map((value) => ({ value, text: tickText(up.format(value)) }));
    left = 10 + Math.max(20, ...levels.map(({ text }) => pen.measureText(text).width));
    for (const value of across.ticks((right - left) / 80)) {
      const at = Math.round(place(value, up.high)[0]) + 0.5;
      stroke(pen, vertical(at, TOP, bottom));
      write(pen, tickText(across.format(value)), at, bottom + 12, at > width - 24 ? "right" : "center");
    }
    for (const { value, text } of levels) {
      const at = Math.round(place(across.high, value)[1]) + 0.5;
      stroke(pen, horizontal(at, left, right));
      write(pen, text, left - 8, at, "right");
    }
    write(pen, x.title, (left + right) / 2, height - 8, "center", "ink");
    write(pen, y.title, 0, 8, "left", "ink");
  }

  /** @type {(pen: Pen, width: number) => void} */
  function drawRoofs(pen, width) {
    const [lowest, highest] = [Math.min, Math.max].map((pick) => pick(...roofs.map(({ peak }) => peak)));
    /** @type {(rate: number, peak: number) => Position[]} */
    const slope = (rate, peak) => [place(across.low, across.low * rate), place(peak / rate, peak)];
    for (const { name, peak } of roofs) {
      stroke(pen, [...slope(bandwidth, peak), place(across.high, peak)], "muted", [], 1.5);
      note(pen, name, width - RIGHT - 4, place(across.high, peak)[1] - 10, "right");
    }
    if (cachedBandwidth) {
      stroke(pen, [...slope(cachedBandwidth, highest), place(highest / bandwidth, highest)], "muted", [4, 4]);
      note(pen, `solid slope: memory, ${formats.byteRate(bandwidth)}`, left + 6, TOP + 8);
      return note(pen, `dashed: with the cache, up to ${formats.byteRate(cachedBandwidth)}`, left + 6, TOP + 23);
    }
    const middle = Math.sqrt((Math.max(across.low, up.low / bandwidth) * lowest) / bandwidth);
    const [a, b] = place(middle, middle * bandwidth);
    note(pen, formats.byteRate(bandwidth), Math.max(a - 10, left + 56), b - 10, "right");
  }

  /** @type {(pen: Pen, point: Dot) => void} */
  function drawDot(pen, point) {
    pen.beginPath();
    pen.arc(...place(point.x, point.y), point.size, 0, 2 * Math.PI);
    pen.fillStyle = colour(point.colour);
    pen.strokeStyle = colour(point === chosen ? "ink" : point.hollow ? point.colour : "card");
    Object.assign(pen, { globalAlpha: 0.85, lineWidth: point === chosen ? 2.5 : 1 }).setLineDash([]);
    if (!point.hollow) pen.fill();
    pen.stroke();
    pen.globalAlpha = 1;
  }

  /** @type {(pen: Pen, width: number) => void} */
  function draw(pen, width) {
    const bottom = height - BOTTOM;
    drawAxes(pen, width);
    pen.beginPath();
    pen.rect(left - 8, TOP - 8, width, bottom - TOP + 9);
    pen.clip();
    if (roofs.length) drawRoofs(pen, width);
    const curves = lines.map((line) => line.points.map((point) => place(...point)));
    for (const [index, curve] of curves.entries()) stroke(pen, curve, lines[index].colour, [], 2);
    if (limit) {
      const at = place(limit.x, up.high)[0];
      const [line, isEarly] = [vertical(at, TOP, bottom), at - left < 70];
      curves.push(line);
      stroke(pen, line, "bad", [5, 4], 1.5);
      note(pen, limit.name, at + (isEarly ? 6 : -6), bottom - 10, isEarly ? "left" : "right", "bad");
    }
    // Small dots lie on large ones, and of equals the first matters most.
    for (const point of points.toReversed().sort((a, b) => (a.command ? 0 : b.size - a.size))) drawDot(pen, point);
    if (chosen) drawDot(pen, chosen);
    const dots = points.map(({ x, y, size }) => {
      const [a, b] = place(x, y);
      return /** @type {Box} */ ([a - size, b - size, a + size, b + size]);
    });
    /** @type {Parameters<typeof placeLabel>[2]} */
    const scene = { frame: [left, TOP - 8, width, bottom], taken: [], curves, dots };
    for (const point of points.filter((each) => each.label).slice(0, MOST_LABELS)) {
      const [at, label] = [place(point.x, point.y), point.label ?? ""];
      // Beside dots that touch, a label would seem to name any of them; only the first has one.
      const box =
        near(...at, 4).find((each) => each.label) === point && placeLabel(at, pen.measureText(label).width, scene);
      if (!box) continue;
      scene.taken.push(box);
      note(pen, label, box[0], box[1] + 7, "left", "ink");
    }
  }

  /** @type {(a: number, b: number, point: Dot) => number} */
  const distance = (a, b, point) => {
    const [c, d] = place(point.x, point.y);
    return Math.hypot(a - c, b - d);
  };
  /** @type {(a: number, b: number, reach: number) => Dot[]} */
  const near = (a, b, reach) => points.filter((point) => distance(a, b, point) <= reach);

  /**
   * The nearest dot, and all that lie on it.
   * @type {(a: number, b: number) => Dot[]}
   */
  function pile(a, b) {
    const nearest = near(a, b, REACH).sort((one, other) => distance(a, b, one) - distance(a, b, other))[0];
    return nearest ? near(...place(nearest.x, nearest.y), 2) : [];
  }

  /** @type {(a: number, b: number) => TipLines | null} */
  function describe(a, b) {
    const dots = pile(a, b);
    const dot = dots.find((each) => each === chosen) ?? dots[0];
    if (!dot) return null;
    const others = dots.filter((each) => each !== dot).map((each) => each.title);
    const rest = others.length > MOST_LISTED ? ` and ${others.length - MOST_LISTED} more` : "";
    const alsoHere = `Also here, by a click each: ${others.slice(0, MOST_LISTED).join(", ")}${rest}`;
    const figures = [`${x.title}: ${across.format(dot.x)}`, `${y.title}: ${up.format(dot.y)}`];
    return [dot.title, dot.text, ...figures, others.length > 0 && make("small", {}, alsoHere)];
  }

  /** @param {Dot | undefined} dot */
  function choose(dot) {
    chosen = dot;
    command.replaceChildren(
      ...(dot?.command ? [make("p", { className: "subject" }, dot.title), commandBox(dot.command)] : []),
    );
    canvas.point(dot ? place(dot.x, dot.y) : null);
    canvas.redraw();
  }

  /** @type {(dots: Dot[], direction: number) => Dot | undefined} */
  const beside = (dots, direction) => {
    const position = chosen ? dots.indexOf(chosen) : -1;
    return dots.at(position < 0 ? Math.min(direction, 0) : (position + direction) % dots.length);
  };

  const canvas = chart(`${y.title} against ${x.title}`, height, draw, describe);
  canvas.addEventListener("click", (event) => choose(beside(pile(event.offsetX, event.offsetY), 1)));
  const hint = withKeys(canvas, "Left and right go from dot to dot, and up and down in their order.", {
    ArrowLeft: () => choose(beside(fromLeft, -1)),
    ArrowRight: () => choose(beside(fromLeft, 1)),
    ArrowUp: () => choose(beside(points, -1)),
    ArrowDown: () => choose(beside(points, 1)),
  });
  const entries =
    data.key ?? [...new Set(points.map((point) => point.colour))].map((name) => /** @type {LegendEntry} */ ([name]));
  host.replaceChildren(make("div", { className: "tools" }, legend(entries)), canvas, hint, command);
};
