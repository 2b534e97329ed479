// Points and lines on two axes: the roofline, cost against time, and latency distributions.

// The range of an axis, its ticks, and where a value falls from 0 to 1.
function axisOf({ log, format, most }, values) {
  let low = values.reduce((a, b) => Math.min(a, b), Infinity);
  let high = values.reduce((a, b) => Math.max(a, b), -Infinity);
  if (!log || low <= 0) {
    high = most ?? (high * 1.06 || 1);
    const share = (value) => value / high;
    return { low: 0, high, format: formats[format], share, ticks: (count) => ticks(0, high, count) };
  }
  const margin = Math.max(1.15, (high / low) ** 0.06);
  [low, high] = [low / margin, high * margin];
  const logTicks = (count) => {
    const decades = Math.log10(high / low);
    if (decades < 0.8) return ticks(low, high, count);
    const found = [];
    for (let power = Math.floor(Math.log10(low)); 10 ** power <= high; power += Math.ceil(decades / count)) {
      found.push(...(decades * 3 <= count ? [1, 2, 5] : [1]).map((factor) => factor * 10 ** power));
    }
    return found.filter((value) => low <= value && value <= high);
  };
  const share = (value) => Math.log(value / low) / Math.log(high / low);
  return { low, high, format: formats[format], share, ticks: logTicks };
}

widgets.plot = (host, { x, y, points = [], lines = [], roofs = [], bandwidth, limit, key, height = 380 }) => {
  const [LEFT, RIGHT, TOP, BOTTOM] = [y.format === "flopRate" ? 88 : 64, 14, 26, 42];
  const all = [...points.map((point) => [point.x, point.y]), ...lines.flatMap((line) => line.points)];
  all.push(...roofs.map(({ peak }) => [(4 * peak) / bandwidth, peak * 1.5]));
  const across = axisOf(x, [...all.map(([value]) => value), ...(limit ? [limit.x] : [])]);
  const up = axisOf(y, all.map(([, value]) => value));
  let place;

  function draw(pen, width) {
    const [right, bottom] = [width - RIGHT, height - BOTTOM];
    place = (a, b) => [LEFT + across.share(a) * (right - LEFT), bottom - up.share(b) * (bottom - TOP)];
    for (const value of across.ticks((right - LEFT) / 80)) {
      const at = Math.round(place(value, up.high)[0]) + 0.5;
      stroke(pen, [[at, TOP], [at, bottom]]);
      write(pen, tickText(across.format(value)), at, bottom + 12, at > width - 24 ? "right" : "center");
    }
    for (const value of up.ticks((bottom - TOP) / 40)) {
      const at = Math.round(place(across.high, value)[1]) + 0.5;
      stroke(pen, [[LEFT, at], [right, at]]);
      write(pen, tickText(up.format(value)), LEFT - 8, at, "right");
    }
    write(pen, x.title, (LEFT + right) / 2, height - 8, "center", "ink");
    write(pen, y.title, 0, 8, "left", "ink");
    pen.beginPath();
    pen.rect(LEFT - 8, TOP - 8, width, bottom - TOP + 9);
    pen.clip();
    for (const { name, peak } of roofs) {
      const end = place(across.high, peak);
      stroke(pen, [place(across.low, across.low * bandwidth), place(peak / bandwidth, peak), end], "muted", [], 1.5);
      write(pen, name, end[0] - 4, end[1] - 10, "right");
    }
    if (roofs.length) {
      const at = Math.sqrt((Math.max(across.low, up.low / bandwidth) * roofs.at(-1).peak) / bandwidth);
      const [a, b] = place(at, at * bandwidth);
      write(pen, formats.byteRate(bandwidth), a - 10, b - 10, "right");
    }
    if (limit) {
      const at = place(limit.x, up.high)[0];
      stroke(pen, [[at, TOP], [at, bottom]], "bad", [5, 4], 1.5);
      write(pen, limit.name, at - 6, bottom - 10, "right", "bad");
    }
    lines.forEach((line) => stroke(pen, line.points.map((point) => place(...point)), line.colour, [], 2));
    // The first points matter most, so they are drawn last.
    for (const point of points.toReversed()) {
      pen.beginPath();
      pen.arc(...place(point.x, point.y), point.size, 0, 2 * Math.PI);
      pen.fillStyle = colour(point.colour);
      pen.strokeStyle = colour(point.hollow ? point.colour : "card");
      Object.assign(pen, { globalAlpha: 0.85, lineWidth: 1 }).setLineDash([]);
      if (!point.hollow) pen.fill();
      pen.stroke();
    }
    pen.globalAlpha = 1;
    const taken = [];
    for (const point of points.filter((each) => each.label)) {
      const [[a, b], length] = [place(point.x, point.y), pen.measureText(point.label).width];
      const start = a + length + 10 > right ? a - length - 10 : a + 10;
      const top = b + 18 > bottom ? b - 11 : b + 11;
      if (taken.some(([from, to, at]) => start < to && from < start + length && Math.abs(at - top) < 13)) continue;
      taken.push([start, start + length, top]);
      write(pen, point.label, start, top, "left", "ink");
    }
  }

  function describe(a, b) {
    let [nearest, least] = [null, 18];
    for (const point of points) {
      const [c, d] = place(point.x, point.y);
      const distance = Math.hypot(a - c, b - d);
      if (distance < least) [nearest, least] = [point, distance];
    }
    if (!nearest) return null;
    const figures = [`${x.title}: ${across.format(nearest.x)}`, `${y.title}: ${up.format(nearest.y)}`];
    return [nearest.title, nearest.text, ...figures];
  }

  const entries = key ?? [...new Set(points.map((point) => point.colour))].map((name) => [name]);
  const canvas = chart(`${y.title} against ${x.title}`, height, draw, describe);
  host.replaceChildren(make("div", { className: "tools" }, legend(entries)), canvas);
};
