// Runs Perfetto's WebAssembly trace processor: node perfetto_engine.js FOLDER < requests > replies
// Both streams are TraceProcessorRpcStream messages, and FOLDER holds engine_bundle.js and its .wasm files.

const [fs, path, vm] = ["node:fs", "node:path", "node:vm"].map(require);
const folder = process.argv[2];

class XMLHttpRequest {
  open(_, address) {
    this.file = path.join(folder, path.basename(String(address)));
  }
  send() {
    Object.assign(this, { status: 200, response: new Uint8Array(fs.readFileSync(this.file)).buffer });
  }
}

const scope = {
  TextDecoder, TextEncoder, Uint8Array, URL, XMLHttpRequest, crypto, performance, setTimeout, clearTimeout,
};
Object.assign(scope, { self: scope, location: new URL("file:///"), WorkerGlobalScope: class {} });
scope.console = new console.Console(process.stderr);
vm.runInNewContext(fs.readFileSync(path.join(folder, "engine_bundle.js"), "utf8"), scope);

const replies = [];
const port = { postMessage: (reply) => replies.push(Buffer.from(reply)) };
scope.onmessage({ data: port });
setTimeout(() => {
  port.onmessage({ data: new Uint8Array(fs.readFileSync(0)) });
  process.stdout.write(Buffer.concat(replies));
});
