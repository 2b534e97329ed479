// The stretch of the step that the memory chart and the timeline both show, and how people move it.

class View {
  right = 10;
  whole = 1e-9;
  start = 0;
  length = 1e-9;
  /** @type {Chart[]} */
  canvases = [];

  /**
   * A phone has no room for the titles of rows beside them.
   * @param {number} width
   */
  isNarrow = (width) => width < 520;

  /** @param {number} width */
  left(width) {
    return this.isNarrow(width) ? 46 : 132;
  }

  /**
   * Shows a whole step. Charts that have left the page no longer count.
   * @param {number} seconds
   */
  cover(seconds) {
    this.canvases = this.canvases.filter((canvas) => canvas.isConnected);
    this.whole = Math.max(this.canvases.length ? this.whole : 1e-9, seconds);
    this.set(0, this.whole);
  }

  /** @type {(start: number, length: number) => void} */
  set(start, length) {
    this.length = Math.min(this.whole, Math.max(length, 1e-8, this.whole * 1e-9));
    this.start = clamp(start, 0, this.whole - this.length);
    for (const canvas of this.canvases) canvas.redraw();
  }

  /** @type {(factor: number, around?: number) => void} */
  zoom(factor, around = this.start + this.length / 2) {
    const share = (around - this.start) / this.length;
    this.set(0, this.length * factor);
    this.set(around - share * this.length, this.length);
  }

  /** @param {number} width */
  scale(width) {
    return (width - this.left(width) - this.right) / this.length;
  }

  /** @type {(x: number, canvas: Chart) => number} */
  timeAt = (x, { clientWidth }) => this.start + (x - this.left(clientWidth)) / this.scale(clientWidth);

  /** @type {(time: number, canvas: Chart) => number} */
  xAt = (time, { clientWidth }) => this.left(clientWidth) + (time - this.start) * this.scale(clientWidth);

  /**
   * Grid lines from `top` to `bottom`, with their times at `labelsAt` if that is given.
   * @type {(pen: Pen, width: number, top: number, bottom: number, labelsAt?: number) => void}
   */
  grid(pen, width, top, bottom, labelsAt) {
    const [left, end] = [this.left(width), this.start + this.length];
    const digits = 3 + Math.ceil(Math.log10(end / this.length));
    const unit = longUnit(end);
    const size = unit?.[0] ?? 1;
    for (const tick of ticks(this.start / size, end / size, (width - left) / (40 + 9 * digits))) {
      const x = Math.round(left + (tick * size - this.start) * this.scale(width)) + 0.5;
      stroke(pen, vertical(x, top, bottom));
      const text = tickText(formats.seconds(tick * size, digits, unit));
      if (labelsAt) write(pen, text, x, labelsAt, x > width - 40 ? "right" : "center");
    }
  }

  /**
   * The keys that zoom and pan. Left and right call `step`, and pan with Shift.
   * @type {(canvas: Chart, step: (direction: number) => void) => Record<string, (event: KeyboardEvent) => void>}
   */
  keys(canvas, step) {
    /** @param {number} factor */
    const zoom = (factor) => () => this.zoom(factor, canvas.cursor ? this.timeAt(canvas.cursor[0], canvas) : undefined);
    /** @type {(direction: number) => (event: KeyboardEvent) => void} */
    const move = (direction) => (event) =>
      event.shiftKey ? this.set(this.start + (direction * this.length) / 4, this.length) : step(direction);
    return { "+": zoom(0.5), "=": zoom(0.5), "-": zoom(2), ArrowLeft: move(-1), ArrowRight: move(1) };
  }

  /**
   * Pans as little as brings a time into sight.
   * @param {number} time
   */
  reveal(time) {
    const margin = this.length / 50;
    this.set(clamp(this.start, time - this.length + margin, time - margin), this.length);
  }

  /** @param {Chart} canvas */
  attach(canvas) {
    this.canvases.push(canvas);
    canvas.className = "pans";
    /** @param {number} pixels */
    const pan = (pixels) => this.set(this.start + pixels / this.scale(canvas.clientWidth), this.length);
    /** @type {Map<number, number>} Where each finger, or the mouse, holds the chart. */
    const grips = new Map();
    canvas.onpointerdown = (event) => {
      canvas.setPointerCapture(event.pointerId);
      grips.set(event.pointerId, event.offsetX);
    };
    canvas.onlostpointercapture = (event) => grips.delete(event.pointerId);
    canvas.onpointermove = ({ pointerId, offsetX }) => {
      const before = grips.get(pointerId);
      if (before === undefined) return;
      grips.set(pointerId, offsetX);
      const other = [...grips].find(([id]) => id !== pointerId)?.[1];
      if (other === undefined) return pan(before - offsetX);
      const [from, to] = [before, offsetX].map((x) => Math.max(Math.abs(x - other), 20));
      this.zoom(from / to, this.timeAt(other, canvas));
    };
    canvas.ondblclick = (event) => this.zoom(event.shiftKey ? 4 : 0.25, this.timeAt(event.offsetX, canvas));
    /** @param {WheelEvent} event */
    const turn = (event) => {
      const factor = Math.exp(clamp(event.deltaY, -40, 40) / 100);
      if (event.ctrlKey || event.metaKey) this.zoom(factor, this.timeAt(event.offsetX, canvas));
      else if (Math.abs(event.deltaX) > Math.abs(event.deltaY)) pan(event.deltaX);
      else return;
      event.preventDefault();
    };
    canvas.addEventListener("wheel", turn, { passive: false });
    return canvas;
  }
}

const view = new View();
