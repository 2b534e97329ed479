// Live bytes over time, stacked by kind, against the capacity; and the largest tensors at the peak.

widgets.memory = (host, { devices, first, seconds }) => {
  const [TOP, BOTTOM] = [18, 24];
  const [key, tensors] = [make("span", { className: "legend" }), make("div")];
  let device, times, kinds, totals, peak, toCapacity;

  function draw(pen, width, height) {
    const [left, right, bottom, scale] = [view.left, width - view.right, height - BOTTOM, view.scale(width)];
    const most = 1.05 * Math.max(1, toCapacity ? Math.max(device.capacity, device.required) : totals[peak] ?? 0);
    const yOf = (bytes) => bottom - (bytes / most) * (bottom - TOP);
    view.grid(pen, width, TOP, bottom, bottom + 13);
    const unit = 1024 ** Math.floor(Math.log(Math.max(most / 2, 1)) / Math.log(1024));
    for (const bytes of ticks(0, most / unit, 6).map((value) => value * unit)) {
      const y = Math.round(yOf(bytes)) + 0.5;
      stroke(pen, [[left, y], [right, y]]);
      write(pen, tickText(formats.bytes(bytes)), left - 8, y, "right");
    }
    // Each column of pixels shows its fullest moment, so that no peak falls between two.
    const columns = [];
    for (let x = left, index = firstAbove(times, view.start) - 1; x < right; x++) {
      let fullest = index;
      for (const end = view.start + (x + 1 - left) / scale; times[index + 1] < end; ) {
        if (!(totals[++index] <= totals[fullest])) fullest = index;
      }
      columns.push(Math.max(fullest, 0));
    }
    const stacked = columns.map((index) => totals[index]);
    for (const kind of kinds.toReversed()) {
      pen.beginPath();
      pen.moveTo(left, bottom);
      columns.forEach((index, x) => {
        pen.lineTo(left + x, yOf(stacked[x]));
        pen.lineTo(left + x + 1, yOf(stacked[x]));
        stacked[x] -= kind.bytes[index];
      });
      pen.lineTo(right, bottom);
      pen.fillStyle = colour(kind.colour);
      pen.fill();
    }
    if (device.capacity !== null && device.capacity <= most) {
      stroke(pen, [[left, yOf(device.capacity)], [right, yOf(device.capacity)]], "bad", [], 1.5);
      flag(pen, `capacity ${formats.bytes(device.capacity)}`, right - 4, yOf(device.capacity) - 10, "right", "bad");
    } else if (device.capacity !== null) {
      write(pen, `↑ capacity ${formats.bytes(device.capacity)}`, right - 4, 8, "right", "bad");
    }
    if (device.required > totals[peak] && device.required <= most) {
      stroke(pen, [[left, yOf(device.required)], [right, yOf(device.required)]], "muted", [4, 4]);
      const text = `with allocator and driver ${formats.bytes(device.required)}`;
      flag(pen, text, left + 6, yOf(device.required) - 10, "left", "muted");
    }
    const x = left + (times[peak] - view.start) * scale;
    if (left <= x && x <= right) {
      pen.beginPath();
      pen.arc(x, yOf(totals[peak]), 3.5, 0, 2 * Math.PI);
      pen.fillStyle = colour("ink");
      pen.fill();
      const [offset, align] = x > right - 120 ? [-10, "right"] : [10, "left"];
      flag(pen, `peak ${formats.bytes(totals[peak])}`, x + offset, yOf(totals[peak]) + 11, align, "ink");
    }
  }

  // Text on a backing, which keeps it legible over the areas.
  function flag(pen, text, x, y, align, tone) {
    const length = pen.measureText(text).width;
    pen.beginPath();
    pen.roundRect((align === "right" ? x - length : x) - 4, y - 8, length + 8, 15, 4);
    pen.fillStyle = colour("card");
    pen.fill();
    write(pen, text, x, y, align, tone);
  }

  function describe(x) {
    if (x < view.left || !times.length) return null;
    const time = view.timeAt(x, canvas);
    const index = Math.max(0, firstAbove(times, time) - 1);
    const line = (kind) => [swatch(kind.colour), `${nameOf(kind.colour)} ${formats.bytes(kind.bytes[index])}`];
    return [`${formats.bytes(totals[index])} at ${formats.seconds(time, 4)}`, ...kinds.toReversed().map(line)];
  }

  const canvas = view.attach(chart("Memory over time", 270, draw, describe));
  const scaleTo = (capacity) => ((range.ariaPressed = toCapacity = capacity), canvas.redraw());
  const range = button("Show capacity", () => scaleTo(!toCapacity));

  function open(index) {
    device = devices[index];
    times = summed(device.curve?.times ?? [], undefined, 1e-9);
    kinds = (device.curve?.kinds ?? []).map((kind) => ({ ...kind, bytes: summed(kind.bytes, times.length) }));
    totals = times.map((_, at) => kinds.reduce((total, kind) => total + kind.bytes[at], 0));
    peak = totals.reduce((best, total, at) => (total > totals[best] ? at : best), 0);
    canvas.style.display = times.length ? "" : "none";
    range.hidden = device.capacity === null || !times.length;
    // Against a capacity many times its size, the curve would be a flat line.
    scaleTo(device.capacity !== null && totals[peak] > device.capacity / 4);
    key.replaceChildren(legend(kinds.map((kind) => [kind.colour])));
    widgets.table(tensors, device.tables, 5);
  }

  view.cover(seconds);
  const names = devices.map((each) => each.name + (each.fits ? "" : " (too full)"));
  const tools = make("div", { className: "tools" }, key, ...chooser(names, first ?? 0, open), range);
  host.replaceChildren(tools, canvas, tensors);
  if (devices.length) open(first ?? 0);
};
