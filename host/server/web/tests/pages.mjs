// Every page is accessible, fits a phone and keeps markup as text, and the admin's forms work.

import assert from "node:assert/strict";
import { asOperator, button, choose, finish, given, go, inspect, sees, signedIn } from "./browser.mjs";

const viewer = await signedIn(given.viewer);
await sees(viewer, `${given.markup}, viewer`);
await choose(viewer, "notebooks");
await sees(viewer, "w-1", "line 0499");
assert.equal(await button(viewer, "Delete").count(), 0);
assert.equal(await viewer.getByRole("link", { name: "Audit" }).count(), 0);
await viewer.reload();
await sees(viewer, "line 0499");
const log = viewer.getByRole("log", { name: "Set-up of head" });
assert.ok((await log.innerText()).endsWith(given.markup));
assert.ok(
  await log.evaluate((box) => box.scrollTop > 0 && box.scrollTop + box.clientHeight >= box.scrollHeight - 2),
  "a log opens at its newest line",
);
await go(viewer, "#/sales/clusters/train");
await sees(viewer, "This link is for the tenant sales");
await viewer.goBack();
await sees(viewer, "w-1");
await viewer.close();

const page = await signedIn(given.admin);
await sees(page, "batch-embed", "13 of 20", "15.2 of 40", "ready");
await inspect(page, "clusters");
await page.getByLabel("Search").fill("NOTE");
await page.getByRole("link", { name: "train" }).waitFor({ state: "detached" });
await page.getByLabel("State").selectOption("stopped");
await sees(page, "No cluster matches");

/** Waits for the new page, because the old one may have a field of the same name. */
async function open(name) {
  await choose(page, name);
  await page.getByRole("heading", { name, level: 1 }).waitFor();
}

await open("Users");
await page.getByLabel("Name").fill("New@lab.test");
await page.keyboard.press("Enter");
await sees(page, "new@lab.test");
await open("Tokens");
await page.getByLabel("Name").fill("nightly");
await page.getByLabel("User").fill("new@lab.test");
await page.keyboard.press("Enter");
await sees(page, "It is not shown again", "rl_");
await open("Secrets");
await page.getByLabel("Name").fill("FROM_PAGE");
await page.getByLabel("Value").fill("a value");
await button(page, "Store").click();
await sees(page, "FROM_PAGE");

const [run] = (await asOperator("GET", "/v1/tenants/research/runs")).items;
for (const [path, ...texts] of [
  ["clusters/train", "w-4", "Utilisation", "Ray has no jobs"],
  ["launch", "Cluster file"],
  ["runs", "exit 0"],
  [`runs/${run.id}`, "Attempts", "succeeded"],
  ["operations", "batch-embed"],
  ["usage", "of the budget", "admin-of-research"],
  ["audit", "secret.set", given.markup],
  ["users", "new@lab.test"],
  ["tokens", "nightly", given.markup],
  ["secrets", "FAKE_TOKEN"],
  ["plugins", "1.1.0, uploaded", given.markup],
  ["policy", "gpus: 1", "5,000"],
]) {
  await go(page, `#/research/${path}`);
  await sees(page, ...texts);
  await inspect(page, path.includes("/") ? `one-of-${path.split("/")[0]}` : path);
  assert.equal(await page.locator("img").count(), 1);
}
await finish();
