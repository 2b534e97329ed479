// What every widget uses: elements, colours, canvases, axes and the tooltip.

const widgets = {};

// Children that are strings become text nodes, so a name is never read as markup.
function make(tag, properties = {}, ...children) {
  const element = Object.assign(document.createElement(tag), properties);
  element.append(...children);
  return element;
}

const button = (text, onclick, title = "") => make("button", { type: "button", onclick, title }, text);

// Buttons of which one is pressed, or a menu when there are many.
function chooser(names, first, choose) {
  if (names.length < 2) return [];
  if (names.length > 8) {
    const menu = make("select", { ariaLabel: "Device" }, ...names.map((name) => make("option", {}, name)));
    return [Object.assign(menu, { selectedIndex: first, onchange: () => choose(menu.selectedIndex) })];
  }
  const press = (chosen) => buttons.forEach((each, index) => (each.ariaPressed = index === chosen));
  const buttons = names.map((name, index) => button(name, () => (press(index), choose(index))));
  press(first);
  return buttons;
}

// Undoes the steps in which long lists of numbers are written. A list that ends early stays level.
function summed(steps, length = steps.length, unit = 1) {
  let total = 0;
  return Float64Array.from({ length }, (_, index) => (total += steps[index] ?? 0) * unit);
}

// The first index whose value is above `limit`.
function firstAbove(sorted, limit) {
  let [low, high] = [0, sorted.length];
  while (low < high) {
    const middle = (low + high) >> 1;
    if (sorted[middle] > limit) high = middle;
    else low = middle + 1;
  }
  return low;
}

const palette = new Map();

// A canvas cannot read a variable of the style sheet, so an element resolves it.
function colour(name) {
  if (!palette.has(name)) {
    const probe = document.body.appendChild(make("i", { style: `color:var(--${name})` }));
    palette.set(name, getComputedStyle(probe).color);
    probe.remove();
  }
  return palette.get(name);
}

const nameOf = (key) => key.replace("kv_", "KV ").replace("-", " ");
const swatch = (key) => make("i", { style: `background:var(--${key})` });
const legendEntry = ([key, name]) => make("span", {}, swatch(key), name ?? nameOf(key));
const legend = (entries) => make("p", { className: "legend" }, ...entries.map(legendEntry));

const tip = document.body.appendChild(make("div", { id: "tip", hidden: true }));

// Each line is a string, or a list of children.
function showTip(event, lines) {
  tip.hidden = !lines;
  if (!lines) return;
  tip.replaceChildren(...lines.filter(Boolean).map((line) => make("p", {}, ...[line].flat())));
  const beside = (at, size, room) => Math.max(4, at + 14 + size > room ? at - 14 - size : at + 14);
  tip.style.left = "0";
  tip.style.left = beside(event.clientX, tip.offsetWidth, innerWidth) + "px";
  tip.style.top = beside(event.clientY, tip.offsetHeight, innerHeight) + "px";
}

const charts = [];

// A canvas that is drawn again when its size or the theme changes. `describe` gives the tooltip at a point.
function chart(label, height, draw, describe = () => null) {
  const canvas = make("canvas", { role: "img", ariaLabel: label, style: `height:${height}px` });
  const paint = () => {
    // Browsers refuse a canvas that is more than about 32,000 pixels high.
    const [width, ratio] = [canvas.clientWidth, Math.min(devicePixelRatio, 30000 / height)];
    if (!width) return;
    [canvas.width, canvas.height] = [width * ratio, height * ratio];
    const pen = canvas.getContext("2d");
    pen.scale(ratio, ratio);
    Object.assign(pen, { font: `11px ${getComputedStyle(document.body).fontFamily}`, textBaseline: "middle" });
    draw(pen, width, height);
  };
  let frame = 0;
  canvas.redraw = () => (frame ||= requestAnimationFrame(() => ((frame = 0), paint())));
  const hover = (event) => showTip(event, !event.buttons && describe(event.offsetX, event.offsetY));
  canvas.addEventListener("pointermove", hover);
  canvas.addEventListener("pointerleave", (event) => showTip(event, null));
  canvas.setHeight = (pixels) => (canvas.style.height = `${(height = pixels)}px`);
  new ResizeObserver(paint).observe(canvas);
  charts.push(canvas);
  return canvas;
}

function write(pen, text, x, y, align = "left", key = "muted") {
  Object.assign(pen, { fillStyle: colour(key), textAlign: align });
  pen.fillText(text, x, y);
}

function stroke(pen, points, key = "line", dashes = [], lineWidth = 1) {
  Object.assign(pen, { strokeStyle: colour(key), lineWidth, lineJoin: "round" });
  pen.setLineDash(dashes);
  pen.beginPath();
  points.forEach(([x, y]) => pen.lineTo(x, y));
  pen.stroke();
}

// At most about `count` round values from `low` to `high`.
function ticks(low, high, count) {
  const rough = (high - low) / Math.max(count, 1);
  if (!(rough > 0)) return [low];
  const power = 10 ** Math.floor(Math.log10(rough));
  const step = power * [1, 2, 5, 10].find((factor) => factor * power >= rough);
  const first = Math.ceil(low / step);
  return Array.from({ length: Math.floor(high / step + 1e-9) - first + 1 }, (_, index) => (first + index) * step);
}

// The stretch of the step that the memory chart and the timeline both show.
const view = {
  left: 132,
  right: 10,
  canvases: [],
  cover(seconds) {
    this.whole = Math.max(this.whole ?? 1e-9, seconds);
    this.set(0, this.whole);
  },
  set(start, length) {
    this.length = Math.min(this.whole, Math.max(length, 1e-8, this.whole * 1e-9));
    this.start = Math.min(Math.max(start, 0), this.whole - this.length);
    this.canvases.forEach((canvas) => canvas.redraw());
  },
  zoom(factor, around = this.start + this.length / 2) {
    const share = (around - this.start) / this.length;
    this.set(0, this.length * factor);
    this.set(around - share * this.length, this.length);
  },
  scale(width) {
    return (width - this.left - this.right) / this.length;
  },
  timeAt(x, canvas) {
    return this.start + (x - this.left) / this.scale(canvas.clientWidth);
  },
  // Grid lines from `top` to `bottom`, with their times at `labelsAt` if that is given.
  grid(pen, width, top, bottom, labelsAt) {
    const digits = 3 + Math.ceil(Math.log10((this.start + this.length) / this.length));
    const unit = longUnit(this.start + this.length);
    const size = unit?.[0] ?? 1;
    for (const tick of ticks(this.start / size, (this.start + this.length) / size, (width - this.left) / 110)) {
      const time = tick * size;
      const x = Math.round(this.left + (time - this.start) * this.scale(width)) + 0.5;
      stroke(pen, [[x, top], [x, bottom]]);
      const text = tickText(formats.seconds(time, digits, unit));
      if (labelsAt) write(pen, text, x, labelsAt, x > width - 40 ? "right" : "center");
    }
  },
  attach(canvas) {
    this.canvases.push(canvas);
    Object.assign(canvas, { className: "pans", tabIndex: 0 });
    const pan = (pixels) => this.set(this.start + pixels / this.scale(canvas.clientWidth), this.length);
    let grabbedAt = 0;
    canvas.onpointerdown = (event) => (canvas.setPointerCapture(event.pointerId), (grabbedAt = event.clientX));
    canvas.onpointermove = (event) => {
      if (canvas.hasPointerCapture(event.pointerId)) pan(grabbedAt - (grabbedAt = event.clientX));
    };
    canvas.ondblclick = (event) => this.zoom(event.shiftKey ? 4 : 0.25, this.timeAt(event.offsetX, canvas));
    const turn = (event) => {
      const factor = Math.exp(Math.max(-40, Math.min(40, event.deltaY)) / 100);
      if (event.ctrlKey || event.metaKey) this.zoom(factor, this.timeAt(event.offsetX, canvas));
      else if (Math.abs(event.deltaX) > Math.abs(event.deltaY)) pan(event.deltaX);
      else return;
      event.preventDefault();
    };
    canvas.addEventListener("wheel", turn, { passive: false });
    const keys = {
      "+": () => this.zoom(0.5),
      "-": () => this.zoom(2),
      ArrowLeft: () => pan(-80),
      ArrowRight: () => pan(80),
    };
    canvas.onkeydown = (event) => keys[event.key]?.();
    return canvas;
  },
};
