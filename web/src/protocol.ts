// What the page and the engine say to each other. `src/browser/mod.rs` is the other side.

/** A flag without its dashes, and its value. A switch has none. */
export type Setting = [name: string, value: string | null];

export interface Question {
  command: string;
  model: string | null;
  flags: Setting[];
}

export interface Answer {
  /** The command, as a shell reads it. */
  line: string;
  /** What that command prints with `--json`. */
  json: string;
  title: string | null;
  /** The content of its `--html` page. */
  html: string | null;
}

export interface Schema {
  type?: string | string[];
  enum?: string[];
}

export interface Flag {
  name: string;
  valueName: string;
  help: string;
  heading: string | null;
  isSwitch: boolean;
  isRepeated: boolean;
  schema: Schema | null;
}

/** How much of a run is worked out. Each takes longer than the one before, and includes it. */
export type Depth = "verdict" | "fixes" | "charts";

/** Each message, and the value of its reply. */
export interface Exchanges {
  flags: [{ command: string }, Flag[]];
  parse: [{ line: string }, Question];
  line: [{ question: Question }, string];
  open: [{ name: string }, { keptBytes: number }];
  answer: [{ question: Question; depth: Depth }, Answer];
}

export interface Fault {
  place: string;
  cause: string;
  help: string | null;
}

export type Reply<Value> = { value: Value; error?: undefined } | { value?: undefined; error: Fault };

export interface Progress {
  done: number;
  total: number;
}

export type ToWorker = { module: WebAssembly.Module } | { message: object; file?: Blob };
export type FromWorker = { reply: Reply<unknown>; hasCrashed?: boolean } | { progress: Progress };

/** What the engine lists, as `bundle.js` stores it in the page. */
export interface Catalogue {
  models: { name: string; parameters: number; active_parameters: number }[];
  devices: { name: string; kind: string; capacity_bytes: number | null; dollars_per_hour: number | null }[];
  instances: { name: string; device: string; count: number; dollars_per_hour: number | null }[];
  runtimes: { name: string; description: string }[];
  flags: Record<string, Flag[]>;
}
