// dist/dryfit.html, against the binary.

import assert from "node:assert/strict";
import { copyFileSync, readFileSync, statSync, truncateSync, writeFileSync } from "node:fs";
import { basename, join } from "node:path";
import { test } from "node:test";
import { copied, drawn, dryfit, FIXTURES, open, PHONE, ROOT, scratch, scrollsSideways, section } from "./browser.js";

/** @typedef {import("./browser.js").Page} Page */

const PAGE = join(ROOT, "dist/dryfit.html");
const SCENARIOS = [
  "run llama-3-8b --cluster h100-sxm",
  "run llama-3-8b --cluster h100-sxm --prompt 4096 --batch max",
  "run llama-3.1-70b --cluster 4xmi300x --tp 4 --precision fp8 --batch 16",
  "run llama-3.1-8b --cluster rtx-3090 --runtime llama-cpp --weight-precision q4_k_m",
  "run llama-3.3-70b --cluster rtx-3090 --host-memory 64GiB --runtime llama-cpp --weight-precision q4_k_m --gpu-layers max",
  "run qwen3-30b-a3b --cluster m2-ultra --runtime llama-cpp --weight-precision q8_0",
  "run qwen2.5-vl-7b --cluster l40s --images 2 --image-size 448x448",
  "run bert-base --cluster t4 --batch 32 --seq 128",
  "run llama-3.2-1b --train --seq 8192 --batch 8 --cluster t4",
  "run llama-3.1-8b --train --runtime hf-trainer --cluster rtx-4090 --lora 16 --weight-precision nf4 --samples 50000",
  "run qwen3-8b --train --runtime hf-deepspeed --cluster p4d.24xlarge --zero 3 --offload optimizer --recompute full",
  "run llama-3.1-405b --train --seq 8192 --cluster 8192xh100-sxm --tp 8 --pp 16 --global-batch 2048 --zero 1 --tokens 15T --runtime megatron-core --recompute full",
  "run mixtral-8x7b --train --seq 4096 --cluster 64xh100-sxm --ep 8 --pp 4 --zero 1 --global-batch 128",
  "run gpt2-xl --train --cluster 8xtpu-v5e --runtime maxtext --seq 1024",
  "serving llama-3.1-8b --cluster h100-sxm --rate 10 --prompt 1024 --output 256 --count 300",
  "serving llama-3.1-8b --cluster 2xl40s --concurrency 16 --length-spread 50% --runtime sglang",
  "serving qwen3-8b --cluster 2xh100-sxm --rate 4 --prompt 3000 --shared-prefix 2000 --turns 4 --router prefix --count 200",
  "serving llama-3.2-1b --rate 2 --count 100 --output 16 --cheapest --cluster l4 --cluster t4",
  "plan llama-3.2-1b --train --seq 512 --global-batch 8 --cluster 2xl4",
  "sweep llama-3.2-3b --output 8 --vary cluster=t4,l4 --vary batch=1,64",
];

/** @param {Page} page */
async function settled(page) {
  await page.waitForSelector("#results[aria-busy=false]", { state: "attached" });
  await page.waitForSelector("#progress progress, #panel [aria-busy]", { state: "hidden" });
  return page;
}

/** @type {(test: import("./browser.js").Test, line?: string, options?: object) => Promise<Page>} */
const visit = async (test, line, options) =>
  settled(await open(test, PAGE, line && `#${encodeURIComponent(line)}`, options));
/** @param {Page} page */
const verdictOf = async (page) => (await settled(page)).innerText("#verdict");
/** @param {Page} page */
const commandOf = async (page) => (await (await settled(page)).textContent("#command code")) ?? "";
/** @param {Page} page */
const jsonOf = async (page) => JSON.parse(await copied((await settled(page)).getByText("Copy the JSON")));
/** @type {(page: Page, ...paths: string[]) => Promise<void>} */
const choose = (page, ...paths) => page.setInputFiles("#model-field input[type=file]", paths);

/**
 * WebAssembly has its own `exp` and `pow`, whose last bit may differ.
 * @type {(found: any, expected: any, path?: string) => void}
 */
function assertSame(found, expected, path = "") {
  if (typeof expected === "number" && typeof found === "number") {
    assert.ok(Math.abs(found - expected) <= 1e-12 * Math.abs(expected), `${path}: ${found}, not ${expected}`);
  } else if (typeof expected === "object" && expected !== null) {
    assert.deepEqual(Object.keys(found), Object.keys(expected), path);
    for (const key of Object.keys(expected)) assertSame(found[key], expected[key], `${path}.${key}`);
  } else assert.equal(found, expected, path);
}

test("the page is under 6 MB", () => assert.ok(statSync(PAGE).size < 6e6));

test("each address gives the binary's JSON", async (t) => {
  const page = await visit(t);
  for (const line of SCENARIOS) {
    await t.test(line, async () => {
      await page.evaluate((hash) => Object.assign(location, { hash }), encodeURIComponent(line));
      await page.waitForFunction(
        (words) => document.querySelector("#command code")?.textContent?.replaceAll("'", "") === words,
        `dryfit ${line}`,
      );
      assertSame(await jsonOf(page), JSON.parse(dryfit(`${line} --json`)));
    });
  }
});

test("each job starts with an answer that fits, whose command is copied by keyboard", async (t) => {
  const page = await visit(t);
  await page.focus("#jobs input:checked");
  for (const [index, flag] of ["--lora", "--tokens", "--rate", "llama-cpp"].entries()) {
    if (index) await page.press("#jobs input:checked", "ArrowRight");
    assert.match(await verdictOf(page), /^(Fits|Keeps up)/);
    const line = await copied(page.locator("#command").getByRole("button", { name: "Copy", exact: true }));
    assert.ok(
      line.includes(flag) &&
        dryfit(line)
          .replace(/\s+/g, " ")
          .includes(await verdictOf(page)),
      line,
    );
  }
});

test("a shared link opens the same form, view and answer", async (t) => {
  const page = await visit(t);
  await page.fill("#model", "qwen3 14");
  await page.press("#model", "Enter");
  await page.fill("#count", "2");
  await page.getByRole("button", { name: "Compare" }).click();
  await page.waitForSelector(".comparison");
  await page.fill("#fields [name=seq]", "4096");
  await page.getByText("What differs").waitFor();
  const link = new URL(await copied(page.getByText("Copy link")));
  const other = await settled(await open(t, PAGE, link.hash));
  await other.getByText("What differs").waitFor();
  assert.equal(await other.innerText("#results"), await page.innerText("#results"));
  const values = await Promise.all(["#model", "#count", "#fields [name=seq]"].map((field) => other.inputValue(field)));
  assert.deepEqual(values, ["qwen3-14b", "2", "4096"]);
  assert.match(await other.locator(".comparison").last().innerText(), /seq\s+2048\s+4096/);
});

test("a comparison has no first token for an overloaded server", async (t) => {
  const page = await visit(t, "serving llama-3.2-1b --cluster l4 --output 8 --count 50 --rate 100000");
  await page.getByRole("button", { name: "Compare" }).click();
  const figures = await page.locator(".comparison").first().innerText();
  assert.ok(figures.includes("TPOT") && !figures.includes("TTFT"), figures);
});

test("a worker that does not start is an error, and no wait", async (t) => {
  const page = await visit(t);
  await page.addInitScript(() => {
    const address = URL.createObjectURL.bind(URL);
    URL.createObjectURL = () => address(new Blob(["throw new Error('no engine')"], { type: "text/javascript" }));
  });
  await page.reload();
  await page.getByText("could not start in this browser").first().waitFor();
});

test("a close call, the interval and the evidence are shown", async (t) => {
  const line = "run llama-3.2-1b --train --cluster l4 --seq 512 --runtime hf-trainer";
  const { devices, evidence } = JSON.parse(dryfit(`${line} --json`));
  const page = await visit(t, `${line} --capacity ${devices[0].required_bytes}`);
  assert.match(await page.innerText("#verdict.close"), /close call/);
  assert.equal(await page.innerText(".evidence b"), evidence === "measured" ? "validated" : evidence);
  assert.equal(await section(page, "Memory").locator(".bar s").count(), 1);
});

test("a fix is a button, and Back undoes it", async (t) => {
  const page = await visit(t, "run llama-3.1-8b --cluster t4 --output 8");
  assert.match(await verdictOf(page), /^Does not fit/);
  await page.locator(".fix-button").first().click();
  await page.waitForSelector("#verdict.good");
  await page.goBack();
  await page.waitForSelector("#verdict.bad");
});

test("a bad setting shows dryfit's error beside its field, and stays", async (t) => {
  const page = await visit(t);
  await page.fill("#fields [name=seq]", "many");
  assert.match(await page.innerText(".field:has([name=seq][aria-invalid]) + .fault"), /many/);
  assert.equal(await page.inputValue("#fields [name=seq]"), "many");
  await page.reload();
  assert.match(await verdictOf(page), /^No answer/);
  assert.equal(await page.inputValue("#fields [name=seq]"), "many");
  await page.fill("#fields [name=seq]", "512");
  assert.match(await verdictOf(page), /^Fits/);
  assert.equal(await page.locator(".fault").count(), 0);
  for (const [field, place] of [
    ["#model", "#model-field"],
    ["#device", "#cluster-field"],
  ]) {
    const good = await page.inputValue(field);
    await page.fill(field, `${good}zz`);
    await page.press(field, "Enter");
    assert.match(await page.innerText(`${place} + .fault`), new RegExp(`did you mean.*${good}`));
    await page.fill(field, good);
    await page.press(field, "Enter");
    await settled(page);
  }
});

test("a bad address, and this machine as the cluster, are errors", async (t) => {
  for (const [line, cause] of [
    ["run gpt2 --clutser t4", /no flag clutser/],
    ["run gpt2", /cannot tell what machine/],
  ]) {
    const page = await open(t, PAGE, `#${line}`);
    assert.match(await page.innerText("#verdict:has-text('No answer')"), /** @type {RegExp} */ (cause));
  }
});

test("a dropped file is answered as the binary answers it, and its name stays text", async (t) => {
  const [page, name] = [await visit(t), "<img src=x> it's.onnx"];
  copyFileSync(join(FIXTURES, "resnet50.onnx"), join(scratch, name));
  const dataTransfer = await page.evaluateHandle(
    ([bytes, title]) => {
      const transfer = new DataTransfer();
      transfer.items.add(new File([Uint8Array.from(atob(bytes), (letter) => letter.charCodeAt(0))], title));
      return transfer;
    },
    [readFileSync(join(scratch, name), "base64"), name],
  );
  await page.dispatchEvent("body", "drop", { dataTransfer });
  await page.waitForSelector("#title:has-text('.onnx')");
  assertSame(await jsonOf(page), JSON.parse(dryfit(`${await commandOf(page)} --json`)));
  assert.equal(await page.locator("img").count(), 0);
  await page.reload();
  assert.match(await page.innerText("#model-field + .fault"), /drop it on the page/);
  await choose(page, join(scratch, name));
  await page.waitForSelector("#verdict.good");
});

test("each kind of file opens, and a huge one by its header", async (t) => {
  const page = await visit(t);
  const shards = [1, 2, 3].map((shard) => `gguf/llama-3.1-70b-Q6_K-0000${shard}-of-00003.gguf`);
  const copies = [...shards, "mlp.pt2", "cnn.tflite"].map((name) => {
    copyFileSync(join(FIXTURES, name), join(scratch, basename(name)));
    return join(scratch, basename(name));
  });
  // Sparse, and more than the engine could hold.
  truncateSync(copies[0], 20e9);
  writeFileSync(join(scratch, "qwen.json"), dryfit("models qwen3-4b"));
  for (const paths of [copies.slice(0, 3), [copies[3]], [copies[4]], [join(scratch, "qwen.json")]]) {
    await choose(page, ...paths);
    await page.waitForSelector(`#title:has-text("${basename(paths[0])}")`);
    assertSame(await jsonOf(page), JSON.parse(dryfit(`${await commandOf(page)} --json`)));
  }
  writeFileSync(join(scratch, "notes.txt"), "not a model");
  await choose(page, join(scratch, "notes.txt"));
  assert.match(await page.innerText("#model-field + .fault"), /notes.txt: this is not a model file/);
});

test("an answer has the binary's launch line", async (t) => {
  const line = "serving llama-3.1-8b --cluster 2xh100-sxm --tp 2 --concurrency 4";
  const page = await visit(t, line);
  const words = await copied(page.locator("#launch").getByRole("button", { name: "Copy" }).last());
  assert.equal(words.replaceAll("'", ""), JSON.parse(dryfit(`${line} --launch --json`)).launch.command.join(" "));
});

test("a dropped recipe is a fine-tuning run, and a change is an edit to it", async (t) => {
  const [page, recipe] = [await visit(t, "run gpt2 --cluster l4"), join(scratch, "tune.yaml")];
  writeFileSync(
    recipe,
    "base_model: Qwen/Qwen3-0.6B\nadapter: lora\nlora_r: 8\nsequence_len: 512\nmicro_batch_size: 2\n",
  );
  await choose(page, recipe);
  await page.waitForSelector("#title:has-text('Training')");
  assert.equal(await page.getAttribute("#fields [name=seq]", "placeholder"), "512");
  assertSame(await jsonOf(page), JSON.parse(dryfit(`${await commandOf(page)} --json`)));
  await page.fill("#fields [name=seq]", "1024");
  await page.locator("#launch").getByText("sequence_len: 1024").waitFor();
});

test("a row of the devices' view becomes the setup", async (t) => {
  const page = await visit(t, "run llama-3.2-1b --cluster 2xl4 --train --seq 256");
  await page.getByRole("button", { name: "Where it fits" }).click();
  const table = section(page, "Combinations");
  await table.getByRole("searchbox").fill("h200");
  await table.locator("tr.choice").click();
  await table.getByText("Use this").click();
  await page.waitForSelector("#title:has-text('2xh200-sxm')");
  assert.equal(await page.inputValue("#device"), "h200-sxm");
});

test("a search shows its progress and is cancelled", async (t) => {
  const page = await open(t, PAGE, "#sweep llama-3.1-70b --cluster 8xh100-sxm --tp 8 --vary prompt=1..9000");
  await page.waitForSelector("#progress progress[value]");
  await page.getByRole("button", { name: "Cancel" }).click();
  await page.getByText("Search again").waitFor();
  await page.getByText("Fine-tune").click();
  assert.match(await verdictOf(page), /^(Fits|Does not fit)/);
});

test("on a phone nothing scrolls sideways, and a finger reads a tip", async (t) => {
  const page = await visit(t, "run llama-3.2-1b --cluster l4 --output 4", PHONE);
  await page.tap("#inside summary");
  const canvas = section(page, "Memory over time").locator("canvas");
  await canvas.scrollIntoViewIfNeeded();
  await drawn(page);
  await canvas.tap({ position: { x: 150, y: 120 } });
  assert.match(await page.innerText("#tip"), /GiB at /);
  for (const tab of await page.locator("#tabs button").all()) {
    await tab.tap();
    assert.equal(await scrollsSideways(await settled(page)), false);
  }
});
