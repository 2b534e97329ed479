// Puts the engine, its catalogue, the scripts and the styles into one file: node bundle.js ENGINE.wasm PAGE.html

import { createHash } from "node:crypto";
import { mkdirSync, readFileSync, renameSync, writeFileSync } from "node:fs";
import { dirname, join } from "node:path";
import { gzipSync } from "node:zlib";
import { buildSync, transformSync } from "esbuild";
import { startEngine } from "./src/engine.js";

/** The scripts of the report pages, in the order of `src/export/page/document.rs`. */
const SHARED_SCRIPTS = ["formats", "base", "commands", "chart", "view", "table", "plot", "memory", "timeline"];
const ASSETS = "../src/export/page/assets";

/** @param {string} path */
const read = (path) => readFileSync(join(import.meta.dirname, path), "utf8");

/**
 * @param {string} entry
 * @param {Record<string, string>} define
 */
function bundled(entry, define = {}) {
  const entryPoints = [join(import.meta.dirname, entry)];
  return buildSync({ entryPoints, define, bundle: true, minify: true, target: "es2023", write: false }).outputFiles[0]
    .text;
}

/** @param {Uint8Array<ArrayBuffer>} engine */
function catalogueOf(engine) {
  const send = startEngine(new WebAssembly.Module(engine));
  /** @param {object} message */
  function ask(message) {
    const { value, error } = send(message);
    if (error) throw new Error(error.cause);
    return value;
  }
  /** @type {(command: string, list: string, keys: string[]) => object[]} */
  function listed(command, list, keys) {
    const answer = ask({ ask: "answer", question: { command, model: null, flags: [] }, depth: "verdict" });
    /** @type {Record<string, unknown>[]} */
    const entries = JSON.parse(/** @type {{ json: string }} */ (answer).json)[list];
    return entries.map((entry) => Object.fromEntries(keys.map((key) => [key, entry[key]])));
  }
  const commands = ["run", "serving", "plan", "sweep"];
  return {
    models: listed("models", "models", ["name", "parameters", "active_parameters"]),
    devices: listed("devices", "devices", ["name", "kind", "capacity_bytes", "dollars_per_hour"]),
    instances: listed("devices", "instances", ["name", "device", "count", "dollars_per_hour"]),
    runtimes: listed("runtimes", "runtimes", ["name", "description"]),
    flags: Object.fromEntries(commands.map((command) => [command, ask({ ask: "flags", command })])),
  };
}

const [enginePath, pagePath] = process.argv.slice(2);
const engine = readFileSync(enginePath);
const shared = SHARED_SCRIPTS.map((name) => read(`${ASSETS}/${name}.js`)).join("");
const own = bundled("src/main.ts", { WORKER_SOURCE: JSON.stringify(bundled("src/worker.ts")) });
const script = `"use strict";\n${transformSync(shared, { minifyWhitespace: true }).code}${own}`;
const hash = createHash("sha256").update(script).digest("base64");
/** @type {Record<string, string>} */
const parts = {
  // The browser itself keeps the page from sending anything, and from running any other script.
  "{{policy}}": `default-src 'none'; script-src 'sha256-${hash}' 'wasm-unsafe-eval'; worker-src blob:; style-src 'unsafe-inline'; img-src data:; form-action 'none'; base-uri 'none'`,
  "{{version}}": /^version = "(.*)"/m.exec(read("../Cargo.toml"))?.[1] ?? "",
  "<!--style-->": `<style>${read(`${ASSETS}/page.css`)}${read("src/app.css")}</style>`,
  "<!--scripts-->": [
    `<script id="catalogue" type="application/json">${JSON.stringify(catalogueOf(engine)).replaceAll("<", "\\u003c")}</script>`,
    // An attribute is parsed faster than a script's text.
    `<template id="engine" data-packed="${gzipSync(engine, { level: 9 }).toString("base64")}"></template>`,
    `<script>${script}</script>`,
  ].join("\n"),
};
const page = read("src/page.html").replace(/{{\w+}}|<!--\w+-->/g, (name) => parts[name]);
mkdirSync(dirname(pagePath), { recursive: true });
writeFileSync(`${pagePath}.partial`, page);
renameSync(`${pagePath}.partial`, pagePath);
console.log(`${pagePath}: ${(Buffer.byteLength(page) / 1e6).toFixed(2)} MB`);
