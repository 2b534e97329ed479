// Runs the WebAssembly module, in a worker or in Node.js. `src/browser/wasm.rs` is the other side.

/** @typedef {{ size: number, read: (start: number, end: number) => Uint8Array }} Source */

/**
 * Gives a function from a message to its reply. If that throws, the engine has crashed and is of no further use.
 * @param {WebAssembly.Module} module
 * @param {(progress: import("./protocol.ts").Progress) => void} onProgress
 */
export function startEngine(module, onProgress = () => {}) {
  let [request, reply] = [new Uint8Array(), ""];
  /** @type {Source | undefined} */
  let source;
  /** @type {(at: number, length: number) => Uint8Array} A pointer arrives with a sign. */
  const bytes = (at, length) => new Uint8Array(exports.memory.buffer, at >>> 0, length >>> 0);
  /** @type {(at: number, length: number) => string} */
  const text = (at, length) => new TextDecoder().decode(bytes(at, length));
  /** @type {Record<string, (...numbers: number[]) => unknown>} */
  const page = {
    read_message: (at, length) => bytes(at, length).set(request),
    write_reply(at, length) {
      reply = text(at, length);
    },
    read_file(offset, at, length) {
      try {
        const part = source?.read(offset, offset + length) ?? [];
        bytes(at, length).set(part);
        return part.length;
      } catch {
        return -1;
      }
    },
    report_panic(at, length) {
      throw new Error(text(at, length));
    },
    report_progress: (done, total) => onProgress({ done, total }),
  };
  /** @type {Record<string, typeof page>} */
  const imports = { page };
  // The `zip` crate can ask for random numbers to encrypt, which dryfit never does.
  for (const { module: group, name } of WebAssembly.Module.imports(module)) {
    imports[group] ??= {};
    imports[group][name] ??= () => {
      throw new Error(`${name} is not provided`);
    };
  }
  const exports = /** @type {{ memory: WebAssembly.Memory, reply: (length: number, size: number) => void }} */ (
    new WebAssembly.Instance(module, imports).exports
  );
  /** @type {(message: object, file?: Source) => import("./protocol.ts").Reply<unknown>} */
  return (message, file) => {
    [request, source] = [new TextEncoder().encode(JSON.stringify(message)), file];
    exports.reply(request.length, file?.size ?? 0);
    return JSON.parse(reply);
  };
}
