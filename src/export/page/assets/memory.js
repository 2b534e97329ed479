// Live bytes over time, stacked by kind, against the capacity; and the largest tensors at the peak.

/**
 * Text on a backing, which keeps it legible over the areas.
 * @type {typeof write}
 */
function flag(pen, text, x, y, align, tone) {
  const length = pen.measureText(text).width;
  pen.beginPath();
  pen.roundRect((align === "right" ? x - length : x) - 4, y - 8, length + 8, 15, 4);
  pen.fillStyle = colour("card");
  pen.fill();
  write(pen, text, x, y, align, tone);
}

/** @param {MemoryData["devices"][number]} device */
function curveOf(device) {
  const times = summed(device.curve?.times ?? [], undefined, 1e-9);
  const kinds = (device.curve?.kinds ?? []).map((kind) => ({ ...kind, bytes: summed(kind.bytes, times.length) }));
  const totals = times.map((_, at) => kinds.reduce((total, kind) => total + kind.bytes[at], 0));
  const peak = totals.reduce((best, total, at) => (total > totals[best] ? at : best), 0);
  return { ...device, times, kinds, totals, peak };
}

/**
 * @param {HTMLElement} host
 * @param {MemoryData} data
 */
widgets.memory = (host, { devices, first, seconds }) => {
  if (!devices.length) return host.replaceChildren();
  const [TOP, BOTTOM, HEIGHT] = [18, 24, 270];
  const [key, tensors] = [make("span", { className: "legend" }), make("div")];
  let device = curveOf(devices[first ?? 0]);
  let toCapacity = false;

  /**
   * Each column of pixels shows its fullest moment, so that no peak falls between two.
   * @param {number} width
   */
  function fullestMoments(width) {
    const { times, totals } = device;
    const moments = [];
    let index = firstAbove(times, view.start) - 1;
    for (let x = 1; x <= width - view.right - view.left(width); x++) {
      let fullest = index;
      for (const end = view.start + x / view.scale(width); times[index + 1] < end; ) {
        if (!(totals[++index] <= totals[fullest])) fullest = index;
      }
      moments.push(Math.max(fullest, 0));
    }
    return moments;
  }

  /** @type {(pen: Pen, width: number) => void} */
  function draw(pen, width) {
    const { times, kinds, totals, peak, capacity, required } = device;
    const [left, right, bottom] = [view.left(width), width - view.right, HEIGHT - BOTTOM];
    const most = 1.05 * Math.max(1, toCapacity ? Math.max(capacity ?? 0, required) : (totals[peak] ?? 0));
    /** @param {number} bytes */
    const yOf = (bytes) => bottom - (bytes / most) * (bottom - TOP);
    view.grid(pen, width, TOP, bottom, bottom + 13);
    const unit = 1024 ** Math.floor(Math.log(Math.max(most / 2, 1)) / Math.log(1024));
    for (const bytes of ticks(0, most / unit, 6).map((value) => value * unit)) {
      const y = Math.round(yOf(bytes)) + 0.5;
      stroke(pen, horizontal(y, left, right));
      write(pen, tickText(formats.bytes(bytes)), left - 4, y, "right");
    }
    const moments = fullestMoments(width);
    const stacked = moments.map((index) => totals[index]);
    for (const kind of kinds.toReversed()) {
      pen.beginPath();
      pen.moveTo(left, bottom);
      for (const [x, index] of moments.entries()) {
        pen.lineTo(left + x, yOf(stacked[x]));
        pen.lineTo(left + x + 1, yOf(stacked[x]));
        stacked[x] -= kind.bytes[index];
      }
      pen.lineTo(right, bottom);
      pen.fillStyle = colour(kind.colour);
      pen.fill();
    }
    if (required > totals[peak] && required <= most) {
      stroke(pen, horizontal(yOf(required), left, right), "muted", [4, 4]);
      flag(pen, `with allocator and driver ${formats.bytes(required)}`, left + 6, yOf(required) - 10, "left", "muted");
    }
    if (capacity !== null && capacity <= most) {
      // A casing sets the line off from an area of a like colour.
      stroke(pen, horizontal(yOf(capacity), left, right), "card", [], 5);
      stroke(pen, horizontal(yOf(capacity), left, right), "bad", [], 2);
      flag(pen, `capacity ${formats.bytes(capacity)}`, right - 4, yOf(capacity) - 11, "right", "bad");
    } else if (capacity !== null) {
      write(pen, `↑ capacity ${formats.bytes(capacity)}`, right - 4, 8, "right", "bad");
    }
    const x = view.xAt(times[peak], canvas);
    if (left <= x && x <= right) {
      pen.beginPath();
      pen.arc(x, yOf(totals[peak]), 3.5, 0, 2 * Math.PI);
      pen.fillStyle = colour("ink");
      pen.fill();
      const isLate = x > right - 120;
      const text = `peak ${formats.bytes(totals[peak])}`;
      flag(pen, text, x + (isLate ? -10 : 10), yOf(totals[peak]) + 11, isLate ? "right" : "left", "ink");
    }
    if (canvas.cursor && canvas.matches(":focus-visible")) stroke(pen, vertical(canvas.cursor[0], TOP, bottom), "ink");
  }

  /** @type {(x: number) => TipLines | null} */
  function describe(x) {
    const { times, kinds, totals } = device;
    if (x < view.left(canvas.clientWidth) || !times.length) return null;
    const time = view.timeAt(x, canvas);
    const index = Math.max(0, firstAbove(times, time) - 1);
    const lines = kinds.map((kind) => [
      swatch(kind.colour),
      `${nameOf(kind.colour)} ${formats.bytes(kind.bytes[index])}`,
    ]);
    return [`${formats.bytes(totals[index])} at ${formats.seconds(time, 4)}`, ...lines.reverse()];
  }

  /** @param {number} direction */
  function step(direction) {
    const from = canvas.cursor ? view.timeAt(canvas.cursor[0], canvas) : view.start;
    const time = clamp(from + (direction * view.length) / 40, 0, view.whole);
    view.reveal(time);
    canvas.point([view.xAt(time, canvas), HEIGHT / 2]);
  }

  /** @param {boolean} capacity */
  function scaleTo(capacity) {
    toCapacity = capacity;
    range.ariaPressed = String(capacity);
    canvas.redraw();
  }

  /** @param {number} index */
  function open(index) {
    device = curveOf(devices[index]);
    const { times, totals, peak, capacity } = device;
    canvas.style.display = times.length ? "" : "none";
    range.hidden = capacity === null || !times.length;
    // Against a capacity many times its size, the curve would be a flat line.
    scaleTo(capacity !== null && totals[peak] > capacity / 4);
    key.replaceChildren(legend(device.kinds.map((kind) => [kind.colour])));
    replaceTables(device.tables);
  }

  view.cover(seconds);
  const canvas = view.attach(chart("Memory over time", HEIGHT, draw, describe));
  const hint = withKeys(
    canvas,
    "Left and right read the chart, and pan it with Shift. + and - zoom.",
    view.keys(canvas, step),
  );
  const range = button("Show capacity", () => scaleTo(!toCapacity));
  const replaceTables = tableWidget(tensors, device.tables, 5);
  const names = devices.map((each) => each.name + (each.fits ? "" : " (too full)"));
  const tools = make("div", { className: "tools" }, key, ...chooser(names, first ?? 0, open), range);
  host.replaceChildren(tools, canvas, hint, tensors);
  open(first ?? 0);
};
