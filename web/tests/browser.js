// Opens pages in headless Chromium. A test fails if its page logs anything, or asks the network for anything.

import assert from "node:assert/strict";
import { spawnSync } from "node:child_process";
import { mkdtempSync, rmSync } from "node:fs";
import { tmpdir } from "node:os";
import { join } from "node:path";
import { after } from "node:test";
import { pathToFileURL } from "node:url";
import { chromium } from "playwright-core";

/** @typedef {import("playwright-core").Page} Page */
/** @typedef {import("playwright-core").Locator} Locator */
/** @typedef {import("node:test").TestContext} Test */

export const ROOT = join(import.meta.dirname, "../..");
export const FIXTURES = join(ROOT, "datasets/fixtures");
export const PHONE = { viewport: { width: 390, height: 720 }, hasTouch: true, isMobile: true };
export const scratch = mkdtempSync(join(tmpdir(), "dryfit-"));

const QUIET = ["--disable-gpu", "--disable-quic", "--disable-background-networking", "--disable-component-update"];
const browser = await chromium.launch({ executablePath: process.env.CHROMIUM, args: QUIET });

after(async () => {
  await browser.close();
  rmSync(scratch, { recursive: true });
});

/**
 * What the binary prints for a command, which a shell reads.
 * @param {string} line
 */
export function dryfit(line, cwd = scratch) {
  const command = `"$DRYFIT" ${line.replace(/^dryfit /, "")}`;
  const { status, stdout, stderr } = spawnSync("sh", ["-c", command], { cwd, encoding: "utf8", maxBuffer: 1 << 28 });
  assert.ok(status === 0 || status === 1, stderr);
  return stdout;
}

/**
 * @param {Test} test
 * @param {string} path
 * @param {import("playwright-core").BrowserContextOptions} options
 */
export async function open(test, path, hash = "", options = {}) {
  const permissions = ["clipboard-read", "clipboard-write"];
  const context = await browser.newContext({ viewport: { width: 1280, height: 800 }, permissions, ...options });
  const [page, address] = [await context.newPage(), pathToFileURL(path).href];
  /** @type {string[]} */
  const faults = [];
  context.on("console", (message) => faults.push(message.text()));
  context.on("weberror", (failure) => faults.push(String(failure.error())));
  context.on("request", (request) => {
    if (!request.url().startsWith(address) && !request.url().startsWith("blob:")) faults.push(request.url());
  });
  test.after(async () => {
    await context.close();
    assert.deepEqual(faults, []);
  });
  page.setDefaultTimeout(30_000);
  await page.goto(address + hash);
  await drawn(page);
  return page;
}

/** @param {Page} page */
export const drawn = (page) =>
  page.evaluate(() => new Promise((done) => requestAnimationFrame(() => requestAnimationFrame(done))));

/** @type {(page: Page, title: string) => Locator} */
export const section = (page, title) => page.locator(`section[data-title="${title}"]`);

/**
 * Presses Enter on a button that copies, and gives what it copied.
 * @param {Locator} button
 */
export async function copied(button) {
  const element = await button.elementHandle();
  await element?.press("Enter");
  await button.page().waitForFunction((pressed) => pressed?.textContent === "Copied", element);
  return button.page().evaluate(() => navigator.clipboard.readText());
}

/** @param {Page} page */
export const scrollsSideways = (page) =>
  page.evaluate(() => document.documentElement.scrollWidth > document.documentElement.clientWidth);
