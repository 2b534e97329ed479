// The pages that `--html` writes.

import assert from "node:assert/strict";
import { copyFileSync, readFileSync } from "node:fs";
import { join } from "node:path";
import { test } from "node:test";
import { copied, drawn, dryfit, FIXTURES, open, PHONE, scratch, scrollsSideways, section } from "./browser.js";

/** @typedef {import("./browser.js").Page} Page */

const TRAINING =
  "run llama-3.1-70b --train --seq 8192 --cluster 64xh100-sxm --tp 4 --pp 4 --global-batch 64 --zero 1 --runtime megatron";
const RESNET = `run ${FIXTURES}/resnet50.onnx --cluster t4`;
const SWEEP = "sweep llama-3.1-8b --output 2 --cluster l4 --vary batch=1..2048x2 --vary weight-precision=bf16,int4";

/** @type {Map<string, { path: string, report: any }>} */
const written = new Map();

/** @type {(test: import("./browser.js").Test, line: string, options?: object) => Promise<[Page, any]>} */
async function report(test, line, options) {
  const path = join(scratch, `${written.size}.html`);
  const made = written.get(line) ?? { path, report: JSON.parse(dryfit(`${line} --json --html ${path}`)) };
  written.set(line, made);
  return [await open(test, made.path, "", options), made.report];
}

/** @param {Page} page */
const tipOf = async (page) => {
  await drawn(page);
  return (await page.locator("#tip").isVisible()) ? page.locator("#tip p").allInnerTexts() : [];
};

for (const [line, title, list] of [
  [SWEEP, "Combinations", "results"],
  ["plan llama-3.2-1b --train --seq 512 --global-batch 8 --cluster 2xl4", "Plans", "plans"],
  [
    "serving llama-3.2-1b --rate 2 --count 50 --output 8 --cheapest --cluster l4 --cluster t4",
    "Cost against time",
    "plans",
  ],
  ["sweep llama-3.2-1b --rate 2 --count 50 --output 8 --vary cluster=l4,t4", "Servers", "results"],
]) {
  test(`every row and dot gives its command by keyboard: ${line}`, async (t) => {
    const [page, json] = await report(t, line);
    const expected = json[list].map((/** @type {{ args: string[] }} */ each) => each.args.join(" ")).sort();
    /** @param {string[]} lines */
    const argumentsIn = (lines) => lines.map((each) => each.replace(/^dryfit \w+ /, "")).sort();
    const [table, plot] = [
      section(page, title).locator("[data-widget=table]"),
      page.locator("[data-widget=plot]").first(),
    ];
    if (expected.length > 12) await table.getByText("Show more").click();
    const [ofRows, ofDots] = [/** @type {string[]} */ ([]), /** @type {string[]} */ ([])];
    for (const row of await table.locator("tr.choice button").all()) {
      await row.press("Enter");
      ofRows.push((await table.locator(".command-box code").textContent()) ?? "");
      await plot.locator("canvas").press("ArrowRight");
      ofDots.push((await plot.locator(".command-box code").textContent()) ?? "");
    }
    assert.deepEqual(argumentsIn(ofRows), expected);
    assert.deepEqual(argumentsIn(ofDots), expected);
    await page.keyboard.press("Tab");
    assert.equal(await copied(page.locator(":focus")), ofDots.at(-1));
  });
}

test("a command keeps its spaces, and breaks only between flags", async (t) => {
  copyFileSync(join(FIXTURES, "resnet50.onnx"), join(scratch, "two  spaces.onnx"));
  const [page] = await report(t, "run 'two  spaces.onnx' --cluster t4 --batch 64 --capacity 512MiB", PHONE);
  const box = page.locator(".command-box").first();
  assert.match(await copied(box.getByText("Copy")), /^dryfit run 'two {2}spaces.onnx' /);
  const heights = await box.locator("code span").evaluateAll((spans) => spans.map((span) => span.clientHeight));
  assert.equal(new Set(heights).size, 1);
});

test("a late kernel is drawn by itself, with its own time", async (t) => {
  const [page, json] = await report(t, `${TRAINING} --nodes`);
  await page.evaluate((start) => view.set(start, 0.05), json.step_seconds * 0.6);
  const canvas = section(page, "Timeline").locator("canvas").first();
  for (const key of ["ArrowDown", "ArrowDown"]) await canvas.press(key);
  const seen = new Set();
  for (let step = 0; step < 12; step++) {
    await canvas.press("ArrowRight");
    const [name, , when] = await tipOf(page);
    const own = json.nodes.filter((/** @type {{ name: string }} */ node) => node.name === name);
    const times = await page.evaluate(
      (all) => all.map((/** @type {any} */ node) => formats.seconds(node.seconds)),
      own,
    );
    assert.ok(times.includes(when.split(",")[0]), `${name} takes ${times}, not ${when}`);
    seen.add(name);
  }
  assert.ok(seen.size > 6);
});

test("a finger reads a tip, and two zoom", async (t) => {
  const [page] = await report(t, RESNET, PHONE);
  const canvas = section(page, "Memory over time").locator("canvas");
  await canvas.scrollIntoViewIfNeeded();
  await drawn(page);
  await canvas.tap({ position: { x: 150, y: 120 } });
  assert.match((await tipOf(page))[0], /MiB at /);
  const [{ y = 0 } = {}, whole] = [(await canvas.boundingBox()) ?? undefined, await page.evaluate(() => view.length)];
  const touch = await page.context().newCDPSession(page);
  for (const [index, gap] of [25, 40, 60, 80, 100].entries()) {
    const touchPoints = [200 - gap, 200 + gap].map((x) => ({ x, y: y + 120 }));
    await touch.send("Input.dispatchTouchEvent", { type: index ? "touchMove" : "touchStart", touchPoints });
  }
  await touch.send("Input.dispatchTouchEvent", { type: "touchEnd", touchPoints: [] });
  await drawn(page);
  assert.ok(Math.abs((await page.evaluate(() => view.length)) / whole - 0.25) < 0.02);
});

test("a tip follows a zoom and a pan, and Ctrl with minus is the browser's", async (t) => {
  const [page] = await report(t, RESNET);
  const canvas = section(page, "Memory over time").locator("canvas");
  await canvas.focus();
  await drawn(page);
  await canvas.hover({ position: { x: 400, y: 120 } });
  await page.keyboard.press("+");
  const [before, length] = [await tipOf(page), await page.evaluate(() => view.length)];
  await page.keyboard.press("Shift+ArrowRight");
  assert.notEqual((await tipOf(page))[0], before[0]);
  await page.keyboard.press("Control+-");
  assert.equal(await page.evaluate(() => view.length), length);
});

test("the two op tables add up alike, and each stage has its excess", async (t) => {
  const [page, json] = await report(t, `${TRAINING} --nodes`);
  const ops = section(page, "Ops");
  assert.match(await ops.innerText(), /each of the 4 stages/);
  const html = readFileSync(written.get(`${TRAINING} --nodes`)?.path ?? "", "utf8");
  /** @type {TableData[]} */
  const tables = JSON.parse(/\[\{"title":"By op type".*?(?=<\/script>)/.exec(html)?.[0] ?? "");
  const [byType, byNode] = tables.map(({ columns, rows }) => {
    const time = columns.findIndex(([title]) => title === "Time");
    return rows.reduce((sum, row) => sum + Number(row[time]), 0);
  });
  assert.ok(Math.abs(byType / byNode - 1) < 1e-4, `${byType} and ${byNode}`);
  assert.ok(tables[0].rows.some(([name]) => name === "reduce_scatter (data)"));
  const excesses = json.devices.map((/** @type {{ excess_bytes: number }} */ device) => device.excess_bytes);
  const expected = await page.evaluate(
    (all) => all.map((/** @type {number} */ bytes) => (bytes ? formats.bytes(bytes) : "–")),
    excesses,
  );
  assert.deepEqual(await section(page, "Each device").locator("td.excess").allInnerTexts(), expected);
});

test("each dot of the roofline is reached, and states its bound", async (t) => {
  const [page, json] = await report(t, `${RESNET} --nodes`);
  const plotted = json.nodes.filter((/** @type {any} */ node) => node.flops > 0 && node.bytes > 0 && node.seconds > 0);
  await section(page, "Roofline").locator("canvas").focus();
  const names = new Set();
  for (const _ of plotted) {
    await page.keyboard.press("ArrowDown");
    const [name, text] = await page.locator("#tip p").allInnerTexts();
    assert.match(text, /bound by (compute|memory|launch)/);
    names.add(name);
  }
  assert.equal(names.size, plotted.length);
});

test("near ties get an axis of their own, and no label lies on a dot", async (t) => {
  const [page] = await report(t, RESNET);
  const [low, high, labels] = await page.evaluate(() => {
    const axis = axisOf({ title: "", format: "seconds", log: true }, [15.5, 15.7]);
    return /** @type {const} */ ([axis.low, axis.high, axis.ticks(8).map(axis.format)]);
  });
  assert.ok(low > 15.4 && high < 15.8 && new Set(labels).size === labels.length && labels.length > 2);
  /** @type {Parameters<typeof placeLabel>[2]} */
  const crowded = {
    frame: [0, 0, 200, 200],
    taken: [],
    curves: [],
    dots: [
      [120, 80, 130, 120],
      [60, 80, 70, 120],
    ],
  };
  assert.equal(await page.evaluate((scene) => placeLabel([100, 100], 40, scene), crowded), undefined);
});

test("a table keeps its filter, order and length", async (t) => {
  const [page] = await report(t, `${TRAINING} --nodes`);
  const ops = section(page, "Ops");
  const [rows, filter] = [ops.locator("tbody tr"), ops.getByRole("searchbox")];
  await ops.getByRole("button", { name: "By node" }).click();
  await ops.getByText("Show more").click();
  const count = await rows.count();
  await ops.getByRole("button", { name: "Runs" }).click();
  assert.ok(count > 12 && (await rows.count()) === count);
  await filter.fill("mlp backward ");
  const found = await rows.allInnerTexts();
  assert.ok(found.length > 0 && found.every((row) => row.includes("mlp") && /backward/i.test(row)));
  await filter.fill("absent");
  assert.match(await ops.innerText(), /No row has “absent”/);
  const memory = section(page, "Memory over time");
  await memory.getByRole("button", { name: "Copies" }).click();
  await memory.getByRole("button", { name: /stage 2/ }).click();
  assert.equal(await memory.locator("th[aria-sort]").innerText(), "Copies");
});

test("a sweep lists the frontier first, dims what does not fit, and names its colours", async (t) => {
  const [page, { results }] = await report(t, SWEEP.replace("1..2048x2", "1..128x2"));
  const table = section(page, "Combinations");
  const frontier = results.filter((/** @type {{ frontier: boolean }} */ each) => each.frontier);
  assert.ok(
    (await table.locator("tbody tr").allInnerTexts()).slice(0, frontier.length).every((row) => /frontier/.test(row)),
  );
  await table.getByText("Show more").click();
  assert.equal(
    await table.locator("tr.out").count(),
    results.filter((/** @type {any} */ each) => !each.report.fits).length,
  );
  assert.equal(await page.locator("[data-widget=plot] .legend span").first().innerText(), "batch=1");
});

test("on a phone the charts are wide, and the theme outlasts a reload", async (t) => {
  const [page] = await report(t, `${TRAINING} --nodes`, PHONE);
  assert.equal(await scrollsSideways(page), false);
  const width = (await section(page, "Timeline").locator("canvas").first().boundingBox())?.width ?? 0;
  assert.ok((await page.evaluate((pixels) => view.scale(pixels) * view.length, width)) > 0.8 * width);
  const background = () => page.evaluate(() => getComputedStyle(document.body).backgroundColor);
  const light = await background();
  await page.tap("#theme");
  await page.reload();
  assert.notEqual(await background(), light);
});
