// Times dist/dryfit.html in Chromium: from opening it to its first answer, and from a change to the next.

import { join } from "node:path";
import { pathToFileURL } from "node:url";
import { chromium } from "playwright-core";

const PAGE = pathToFileURL(join(import.meta.dirname, "../dist/dryfit.html")).href;
const ROUNDS = 9;
/** @type {[name: string, job: string, flag: string, first: number][]} */
const CHANGES = [
  ["Fine-tune", "Fine-tune", "seq", 2000],
  ["Fine-tune, too long to fit", "Fine-tune", "seq", 40000],
  ["Pretrain", "Pretrain", "seq", 8000],
  ["Serve", "Serve", "prompt", 1000],
  ["Run locally", "Run locally", "prompt", 4000],
];

/** @type {(name: string, times: number[]) => void} */
function report(name, times) {
  const [least, median, most] = [0, ROUNDS >> 1, -1].map((at) =>
    times
      .toSorted((a, b) => a - b)
      .at(at)
      ?.toFixed(),
  );
  console.log(`${name}: ${median} ms (${least} to ${most})`);
}

/**
 * In the page: the milliseconds from typing a value until its answer is shown, or else from the page's opening.
 * @param {[flag: string, value: string] | []} change
 * @returns {Promise<number>}
 */
function timeAnswer([flag, value]) {
  const start = flag ? performance.now() : 0;
  const field = document.querySelector(`#fields [name="${flag}"]`);
  if (field) Object.assign(field, { value }).dispatchEvent(new Event("input"));
  return new Promise((done) => {
    const look = () => document.querySelector("#results[aria-busy=false]") && done(performance.now() - start);
    new MutationObserver(look).observe(document, { subtree: true, attributeFilter: ["aria-busy"] });
    look();
  });
}

const browser = await chromium.launch({
  executablePath: process.env.CHROMIUM,
  args: ["--disable-background-networking"],
});
const openings = [];
for (let round = 0; round < ROUNDS; round++) {
  const fresh = await browser.newPage();
  await fresh.goto(PAGE);
  openings.push(await fresh.evaluate(timeAnswer, /** @type {[]} */ ([])));
  await fresh.close();
}
report("First answer", openings);

const page = await browser.newPage();
await page.goto(PAGE);
for (const [name, job, flag, first] of CHANGES) {
  await page.locator("#jobs").getByText(job, { exact: true }).click();
  const times = [];
  for (let round = 0; round < ROUNDS; round++) {
    await page.waitForSelector("#results[aria-busy=false]:not(:has([aria-busy=true]))");
    times.push(await page.evaluate(timeAnswer, /** @type {[string, string]} */ ([flag, String(first + 8 * round)])));
  }
  report(name, times);
}
await browser.close();
