// The data of the widgets, as `widgets.rs` and its callers write it.

type Child = Node | string;
type Pen = CanvasRenderingContext2D;
type Position = [x: number, y: number];
type Box = [left: number, top: number, right: number, bottom: number];
type Format =
  | "number"
  | "count"
  | "rank"
  | "bytes"
  | "excess"
  | "flopRate"
  | "byteRate"
  | "percent"
  | "share"
  | "dollars"
  | "seconds";
/** A colour's variable in the style sheet, and what it stands for. */
type LegendEntry = [colour: string, name?: string];
/** The first line is the title. Lines that are false or empty are left out. */
type TipLines = (Child | Child[] | false | undefined)[];

interface Chart extends HTMLCanvasElement {
  redraw(): void;
  setHeight(pixels: number): void;
  /** The point that the tip is about, whether a mouse, a finger or a key chose it. */
  cursor: Position | null;
  point(at: Position | null): void;
}

type Cell = string | number | null;

interface TableData {
  title: string;
  columns: [title: string, format: string][];
  rows: Cell[][];
  /** One for each row, or none. */
  choices: { command: string; works: boolean }[];
}

interface AxisData {
  title: string;
  format: Format;
  log?: boolean;
  most?: number;
}

interface Dot {
  x: number;
  y: number;
  size: number;
  colour: string;
  title: string;
  text?: string;
  label?: string | null;
  hollow?: boolean;
  command?: string;
}

interface PlotData {
  x: AxisData;
  y: AxisData;
  points?: Dot[];
  lines?: { colour: string; points: Position[] }[];
  roofs?: { name: string; peak: number }[];
  bandwidth?: number;
  cachedBandwidth?: number | null;
  limit?: { x: number; name: string } | null;
  key?: LegendEntry[];
  height?: number;
}

interface MemoryData {
  devices: {
    name: string;
    fits: boolean;
    capacity: number | null;
    required: number;
    curve: { times: number[]; kinds: { colour: string; bytes: number[] }[] } | null;
    tables: TableData[];
  }[];
  first: number | null;
  seconds: number;
}

interface PatternData {
  labels: number[];
  edges: number[];
  numbers: (number | null)[];
  merged: [count: number, busyNanoseconds: number] | null;
}

interface RowData {
  title: string;
  kind: "passes" | "device" | "host";
  patterns: number[];
  starts: number[];
  numbers: number[];
}

interface TimelineData {
  seconds: number;
  labels: [name: string, op: string, part: string, colour: string][];
  patterns: PatternData[];
  places: { name: string; short: string; rows: RowData[] }[];
}
