// The engine's thread. It gets the module first, and then replies to each message in turn.

import { startEngine } from "./engine.js";
import type { FromWorker, ToWorker } from "./protocol.ts";

declare class FileReaderSync {
  readAsArrayBuffer(blob: Blob): ArrayBuffer;
}

const MILLISECONDS_BETWEEN_PROGRESS = 50;
const send = (message: FromWorker) => postMessage(message);
let ask: ReturnType<typeof startEngine>;
let lastProgress = 0;

self.onmessage = ({ data }: MessageEvent<ToWorker>) => {
  if ("module" in data) {
    ask = startEngine(data.module, (progress) => {
      if (performance.now() < lastProgress + MILLISECONDS_BETWEEN_PROGRESS) return;
      lastProgress = performance.now();
      send({ progress });
    });
    return;
  }
  const { message, file } = data;
  const source = file && {
    size: file.size,
    read: (start: number, end: number) =>
      new Uint8Array(new FileReaderSync().readAsArrayBuffer(file.slice(start, end))),
  };
  try {
    send({ reply: ask(message, source) });
  } catch (failure) {
    const help = "it may have run out of memory; the `dryfit` command can use more";
    send({
      reply: { error: { place: "", cause: `dryfit failed in this browser (${failure})`, help } },
      hasCrashed: true,
    });
  }
};
