// Canvases, their colours, axes and the tip.

/** @type {Map<string, string>} */
const palette = new Map();

/**
 * A canvas cannot read a variable of the style sheet, so an element resolves it.
 * @param {string} name
 */
function colour(name) {
  if (!palette.has(name)) {
    const probe = document.body.appendChild(make("i", { style: `color:var(--${name})` }));
    palette.set(name, getComputedStyle(probe).color);
    probe.remove();
  }
  return palette.get(name) ?? "";
}

function recolourCharts() {
  palette.clear();
  for (const canvas of document.querySelectorAll("canvas")) /** @type {Chart} */ (canvas).redraw();
}

const tip = document.body.appendChild(make("div", { id: "tip", role: "status", hidden: true }));
/** @type {Chart | null} */
let tipOwner = null;

/** @type {(canvas: Chart, lines: TipLines | null) => void} */
function showTip(canvas, lines) {
  if (!canvas.cursor || !lines) {
    tip.hidden ||= tipOwner === canvas;
    return;
  }
  if (tipOwner !== canvas) tipOwner?.point(null);
  [tipOwner, tip.hidden] = [canvas, false];
  tip.replaceChildren(...lines.flatMap((line) => (line ? [make("p", {}, ...[line].flat())] : [])));
  // At the window's edge it would wrap more than it must.
  tip.style.left = "0";
  const { left, top } = canvas.getBoundingClientRect();
  const [x, y] = [left + canvas.cursor[0], top + canvas.cursor[1]];
  const [width, height, room] = [tip.offsetWidth, tip.offsetHeight, document.documentElement.clientWidth];
  // Above the point, it is clear of a finger.
  tip.style.left = `${clamp(x + 14 + width > room ? x - 14 - width : x + 14, 4, room - width - 4)}px`;
  tip.style.top = `${y - 14 - height > 4 ? y - 14 - height : y + 18}px`;
}

// After a tap, the tip stays until the next one, or until the page moves under it.
addEventListener("pointerdown", (event) => event.target !== tipOwner && tipOwner?.point(null));
addEventListener(
  "scroll",
  () => (document.activeElement === tipOwner ? tipOwner?.redraw() : tipOwner?.point(null)),
  true,
);

/**
 * A canvas that is drawn again when its size or the theme changes, and its tip with it.
 * @param {string} label
 * @param {number} height
 * @param {(pen: Pen, width: number, height: number) => void} draw
 * @param {(x: number, y: number) => TipLines | null} describe
 */
function chart(label, height, draw, describe = () => null) {
  let frame = 0;
  const tell = () => showTip(canvas, canvas.cursor && describe(...canvas.cursor));
  /** @type {Chart} */
  const canvas = Object.assign(make("canvas", { role: "img", ariaLabel: label, style: `height:${height}px` }), {
    cursor: null,
    redraw() {
      frame ||= requestAnimationFrame(paint);
    },
    /** @param {number} pixels */
    setHeight(pixels) {
      height = pixels;
      canvas.style.height = `${pixels}px`;
    },
    /** @param {Position | null} at */
    point(at) {
      canvas.cursor = at;
      tell();
    },
  });
  function paint() {
    frame = 0;
    // Browsers refuse a canvas that is more than about 32,000 pixels high.
    const [width, ratio, pen] = [
      canvas.clientWidth,
      Math.min(devicePixelRatio, 30000 / height),
      canvas.getContext("2d"),
    ];
    if (!width || !pen) return canvas.point(null);
    [canvas.width, canvas.height] = [width * ratio, height * ratio];
    pen.scale(ratio, ratio);
    Object.assign(pen, { font: `11px ${getComputedStyle(document.body).fontFamily}`, textBaseline: "middle" });
    draw(pen, width, height);
    tell();
  }
  /** @param {MouseEvent} event */
  const pointAt = (event) => canvas.point([event.offsetX, event.offsetY]);
  canvas.addEventListener("pointermove", (event) => (event.buttons ? canvas.point(null) : pointAt(event)));
  canvas.addEventListener("click", pointAt);
  canvas.addEventListener("pointerleave", (event) => event.pointerType === "touch" || canvas.point(null));
  canvas.addEventListener("blur", () => canvas.point(null));
  new ResizeObserver(paint).observe(canvas);
  return canvas;
}

/**
 * Gives a chart keys, and says so while it has the focus. Those with Ctrl, Alt or Cmd stay the browser's.
 * @type {(canvas: Chart, hint: string, keys: Record<string, (event: KeyboardEvent) => void>) => HTMLElement}
 */
function withKeys(canvas, hint, keys) {
  Object.assign(canvas, { tabIndex: 0, role: "application", ariaLabel: `${canvas.ariaLabel}. ${hint}` });
  canvas.addEventListener("keydown", (event) => {
    const act = event.key === "Escape" ? () => canvas.point(null) : keys[event.key];
    if (!act || event.ctrlKey || event.metaKey || event.altKey) return;
    event.preventDefault();
    act(event);
  });
  return make("p", { className: "note keys", ariaHidden: "true" }, hint);
}

/** @type {(pen: Pen, text: string, x: number, y: number, align?: CanvasTextAlign, key?: string) => void} */
function write(pen, text, x, y, align = "left", key = "muted") {
  Object.assign(pen, { fillStyle: colour(key), textAlign: align });
  pen.fillText(text, x, y);
}

/** @type {(pen: Pen, points: Position[], key?: string, dashes?: number[], lineWidth?: number) => void} */
function stroke(pen, points, key = "line", dashes = [], lineWidth = 1) {
  Object.assign(pen, { strokeStyle: colour(key), lineWidth, lineJoin: "round" });
  pen.setLineDash(dashes);
  pen.beginPath();
  for (const [x, y] of points) pen.lineTo(x, y);
  pen.stroke();
}

/** @type {(y: number, from: number, to: number) => Position[]} */
const horizontal = (y, from, to) => [from, to].map((x) => [x, y]);
/** @type {(x: number, from: number, to: number) => Position[]} */
const vertical = (x, from, to) => [from, to].map((y) => [x, y]);

/**
 * About `count` round values from `low` to `high`, and at least two.
 * @type {(low: number, high: number, count: number) => number[]}
 */
function ticks(low, high, count) {
  const rough = (high - low) / Math.max(count, 1);
  if (!(rough > 0)) return [low];
  const power = 10 ** Math.floor(Math.log10(rough));
  const step = power * ([1, 2, 5].find((factor) => factor * power >= rough) ?? 10);
  const first = Math.ceil(low / step);
  const found = Array.from(
    { length: Math.floor(high / step + 1e-9) - first + 1 },
    (_, index) => (first + index) * step,
  );
  return found.length < 2 && count < 20 ? ticks(low, high, count + 1) : found;
}
