// The page's side of an engine, which runs in a worker so that the page never waits for it.

import type { Exchanges, FromWorker, Progress, Reply, ToWorker } from "./protocol.ts";

/** The bundled `worker.ts`. */
declare const WORKER_SOURCE: string;

function compile(): Promise<WebAssembly.Module> {
  const text = atob(document.getElementById("engine")?.dataset.packed ?? "");
  const packed = new Uint8Array(text.length);
  for (let index = 0; index < text.length; index++) packed[index] = text.charCodeAt(index);
  const unpacked = new Blob([packed]).stream().pipeThrough(new DecompressionStream("gzip"));
  return WebAssembly.compileStreaming(new Response(unpacked, { headers: { "content-type": "application/wasm" } }));
}

export const compiled = Promise.resolve().then(compile);
const workerAddress = URL.createObjectURL(new Blob([WORKER_SOURCE], { type: "text/javascript" }));

/** The user's files, by name. They are read in the workers, and go nowhere else. */
export const files = new Map<string, File>();

interface Waiting {
  /** With nothing, if it was cancelled. */
  resolve: (reply: Reply<unknown> | null) => void;
  onProgress?: (progress: Progress) => void;
}

export class Client {
  #worker: Promise<Worker> | null = null;
  /** The first is being answered. */
  #waiting: Waiting[] = [];
  #opened = new Set<File>();

  /** Gives nothing if it is cancelled. */
  ask<Kind extends keyof Exchanges>(ask: Kind, fields: Exchanges[Kind][0], onProgress?: Waiting["onProgress"]) {
    for (const file of files.values()) if (!this.#opened.has(file)) this.open(file);
    return this.#send({ message: { ask, ...fields } }, onProgress) as Promise<Reply<Exchanges[Kind][1]> | null>;
  }

  open(file: File) {
    this.#opened.add(file);
    return this.#send({ message: { ask: "open", name: file.name }, file });
  }

  /** A worker hears nothing while it computes, so this ends it. The next question starts another. */
  cancel() {
    if (this.#waiting.length) this.restart();
  }

  /** The next engine has only those files that are still listed. */
  restart() {
    this.#worker?.then((worker) => worker.terminate());
    this.#worker = null;
    this.#opened.clear();
    for (const { resolve } of this.#waiting.splice(0)) resolve(null);
  }

  #send(message: ToWorker, onProgress?: Waiting["onProgress"]) {
    this.#worker ??= this.#start();
    this.#worker.then((worker) => worker.postMessage(message));
    return new Promise<Reply<unknown> | null>((resolve) => this.#waiting.push({ resolve, onProgress }));
  }

  #start() {
    const worker = new Worker(workerAddress);
    const started = compiled.then((module) => {
      worker.postMessage({ module });
      return worker;
    });
    const receive = (data: FromWorker) => {
      if (this.#worker !== started) return;
      if ("progress" in data) return this.#waiting[0]?.onProgress?.(data.progress);
      // A crash is the reply to all that waits.
      for (const { resolve } of this.#waiting.splice(0, data.hasCrashed ? Infinity : 1)) resolve(data.reply);
      if (data.hasCrashed) this.restart();
    };
    worker.onmessage = ({ data }: MessageEvent<FromWorker>) => receive(data);
    // A worker that is not allowed to load, or whose engine does not start, sends no message.
    worker.onerror = (event) => {
      event.preventDefault();
      const cause = `dryfit could not start in this browser (${event.message || "its worker did not load"})`;
      receive({ reply: { error: { place: "", cause, help: "use the `dryfit` command" } }, hasCrashed: true });
    };
    return started;
  }
}
