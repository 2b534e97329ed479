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

// Text with a halo, which parts any line under it and hides little else.
function note(pen, text, x, y, align, tone) {
  Object.assign(pen, { strokeStyle: colour("card"), lineWidth: 4, textAlign: align }).setLineDash([]);
  pen.strokeText(text, x, y);
  write(pen, text, x, y, align, tone);
}

// Whether a line through `points` enters a box.
function crosses(points, [left, top, right, bottom]) {
  return points.slice(1).some(([c, d], index) => {
    const [a, b] = points[index];
    const [from, to] = [Math.max(left, Math.min(a, c)), Math.min(right, Math.max(a, c))];
    const heights = a === c ? [b, d] : [from, to].map((x) => b + ((d - b) * (x - a)) / (c - a));
    return from <= to && Math.min(...heights) <= bottom && Math.max(...heights) >= top;
  });
}

const overlap = (a, b) => a[0] < b[2] && b[0] < a[2] && a[1] < b[3] && b[1] < a[3];

// The box for the label of the point at `x, y`: beside it, within `frame`, and off the other labels, or else nothing.
// A side that is clear of the curves and dots is best.
function placeLabel([x, y], length, { frame, taken, curves, dots }) {
  const [after, before] = [x + 10, x - 10 - length];
  const sides = [[after, 11], [after, -11], [after, 0], [before, 0], [before, -11], [before, 11]];
  const free = sides
    .map(([start, drop]) => [start, y + drop - 7, start + length, y + drop + 7])
    .filter((box) => box[0] >= frame[0] && box[1] >= frame[1] && box[2] <= frame[2] && box[3] <= frame[3])
    .filter((box) => !taken.some((other) => overlap(box, other)));
  const isClear = (box) => !curves.some((curve) => crosses(curve, box)) && !dots.some((dot) => overlap(box, dot));
  return free.find(isClear) ?? free[0];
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
    for (const { peak } of roofs) {
      const corners = [[across.low, across.low * bandwidth], [peak / bandwidth, peak], [across.high, peak]];
      stroke(pen, corners.map((corner) => place(...corner)), "muted", [], 1.5);
    }
    roofs.forEach(({ name, peak }) => note(pen, name, right - 4, place(across.high, peak)[1] - 10, "right"));
    if (roofs.length) {
      const at = Math.sqrt((Math.max(across.low, up.low / bandwidth) * roofs.at(-1).peak) / bandwidth);
      const [a, b] = place(at, at * bandwidth);
      note(pen, formats.byteRate(bandwidth), a - 10, b - 10, "right");
    }
    const curves = lines.map((line) => line.points.map((point) => place(...point)));
    curves.forEach((curve, index) => stroke(pen, curve, lines[index].colour, [], 2));
    if (limit) {
      const at = place(limit.x, up.high)[0];
      curves.push([[at, TOP], [at, bottom]]);
      stroke(pen, curves.at(-1), "bad", [5, 4], 1.5);
      const isEarly = at - LEFT < 70;
      note(pen, limit.name, at + (isEarly ? 6 : -6), bottom - 10, isEarly ? "left" : "right", "bad");
    }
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
    const dot = ([a, b], size) => [a - size, b - size, a + size, b + size];
    const dots = points.map((point) => dot(place(point.x, point.y), point.size));
    const scene = { frame: [LEFT, TOP - 8, width, bottom], taken: [], curves, dots };
    for (const point of points.filter((each) => each.label)) {
      const box = placeLabel(place(point.x, point.y), pen.measureText(point.label).width, scene);
      if (!box) continue;
      scene.taken.push(box);
      note(pen, point.label, box[0], box[1] + 7, "left", "ink");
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
