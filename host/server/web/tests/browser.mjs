// What the browser tests share. The Rust tests in `tests/e2e/server/browser.rs` start the server and run them.

import assert from "node:assert/strict";
import axe from "axe-core";
import { chromium } from "playwright-core";

export const given = JSON.parse(process.argv[2]);
export const browser = await chromium.launch({ executablePath: given.chromium, args: ["--no-sandbox"] });
const faults = [];

export async function newPage() {
  const context = await browser.newContext({ viewport: { width: 1240, height: 900 }, ignoreHTTPSErrors: true });
  context.setDefaultTimeout(60_000);
  const page = await context.newPage();
  page.on("pageerror", (error) => faults.push(error.message));
  page.on("dialog", (dialog) => faults.push(`a script has shown ${dialog.message()}`));
  page.on("console", (line) => line.text().includes("Content Security Policy") && faults.push(line.text()));
  return page;
}

export async function sees(page, ...texts) {
  for (const text of texts) {
    await page
      .waitForFunction((wanted) => document.body.innerText.includes(wanted), text)
      .catch(async () => assert.fail(`${JSON.stringify(text)} is not in:\n${await page.innerText("body")}`));
  }
}

export const button = (within, name) => within.getByRole("button", { name, exact: true });

/** Reaches a link or a button with the Tab key, and presses Enter. */
export async function choose(page, label) {
  await sees(page, label);
  for (let presses = 0; presses < 80; presses++) {
    await page.keyboard.press("Tab");
    if ((await page.evaluate(() => document.activeElement.textContent)) === label) return page.keyboard.press("Enter");
  }
  assert.fail(`the Tab key does not reach ${label}`);
}

export async function signedIn(token, hash = "") {
  const page = await newPage();
  page.on("request", (request) => request.url().startsWith(given.url) || faults.push(request.url()));
  await page.goto(`${given.url}/${hash}`);
  await page.getByLabel("Token").fill(token);
  await page.keyboard.press("Enter");
  await sees(page, "Sign out");
  return page;
}

export const go = (page, hash) => page.evaluate((to) => location.assign(to), hash);

export async function asOperator(method, path, body) {
  const headers = { authorization: `Bearer ${given.operator}` };
  const response = await fetch(given.url + path, { method, headers, body: JSON.stringify(body) });
  const reply = await response.json();
  assert.ok(response.ok, JSON.stringify(reply));
  return reply;
}

/** Checks the page in light on a desk and in dark on a phone, and saves a screenshot of each. */
export async function inspect(page, name) {
  await page.waitForFunction(() => !document.body.innerText.includes("Loading…"));
  await page.evaluate(axe.source);
  const backgrounds = new Set();
  for (const [colorScheme, width] of [
    ["dark", 390],
    ["light", 1240],
  ]) {
    await page.emulateMedia({ colorScheme });
    await page.setViewportSize({ width, height: 900 });
    const { violations } = await page.evaluate(() => axe.run({ resultTypes: ["violations"] }));
    const serious = violations.filter(({ impact }) => impact === "serious" || impact === "critical");
    assert.deepEqual(
      serious.map(({ id, nodes }) => `${name}, ${colorScheme}: ${id} in ${nodes[0].html}`),
      [],
    );
    const tooWide = await page.evaluate(() =>
      [...document.querySelectorAll("html, section, dialog")].some((one) => one.scrollWidth > one.clientWidth),
    );
    assert.ok(!tooWide, `${name} overflows at ${width} px`);
    backgrounds.add(await page.evaluate(() => getComputedStyle(document.body).backgroundColor));
    await page.screenshot({ path: `${given.pictures}/${name}-${colorScheme}.png`, fullPage: true });
  }
  assert.equal(backgrounds.size, 2);
}

export async function finish() {
  await browser.close();
  assert.deepEqual(faults, []);
}
