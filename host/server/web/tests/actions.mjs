// Changing clusters, and what the page says when something fails.

import assert from "node:assert/strict";
import { asOperator, button, choose, finish, given, go, inspect, sees, signedIn } from "./browser.mjs";

const page = await signedIn(given.operator, "#/research/launch");
const [dialog, state] = [page.getByRole("dialog"), page.locator(".title .state")];
const clusters = async () => (await asOperator("GET", "/v1/tenants/research/overview")).map(({ name }) => name);

// The plan and the events come while the launch is under way, each with its own time.
const file = { name: "c.yaml", mimeType: "text/yaml", buffer: Buffer.from(given.file) };
await page.getByLabel("Open a file").setInputFiles(file);
await page.getByLabel("Cluster name").fill("train");
await choose(page, "Show the plan");
await sees(page, "plan: create head", "Apply this plan?");
assert.deepEqual(await clusters(), []);
await inspect(page, "question");
await page.waitForTimeout(1100);
await choose(page, "Yes");
await state.getByText("done").waitFor();
await sees(page, "w-2:");
const times = (await page.getByRole("log").innerText()).split("\n").map((line) => line.split("  ")[0]);
assert.notEqual(times[0], times.at(-1));

await choose(page, "Clusters");
await sees(page, "train");
assert.equal(await page.locator('td[data-title="CPUs"]').innerText(), "unknown");
await choose(page, "train");
await choose(page, "Stop");
await sees(page, "Stop train in research?", "Their disks stay", "w-1");
assert.equal(await page.evaluate(() => document.activeElement.textContent), "Cancel");
await inspect(page, "confirmation");
await button(dialog, "Stop").click();
await state.getByText("stopped").waitFor();
assert.equal(await button(page, "Stop").count(), 0);
await button(page, "Start").click();
await button(dialog, "Start").click();
await state.getByText("ready").waitFor();

// A confirmation does not outlast its page, since the other tenant has a cluster of this name too.
await button(page, "Delete").click();
await dialog.waitFor();
await go(page, "#/sales/clusters/train");
await dialog.waitFor({ state: "detached" });
await page.goBack();
await sees(page, "of operator");
assert.equal(await page.getByLabel("Tenant").inputValue(), "research");

// A failed action is in view with its hint, wherever the page is scrolled to.
const error = { kind: "denied", message: "not today", hint: "try tomorrow" };
await page.route("**/down", (route) => route.fulfill({ status: 403, json: { error } }));
await page.setViewportSize({ width: 1240, height: 400 });
await button(page, "Delete").click();
await button(dialog, "Delete").click();
await page.mouse.wheel(0, 2000);
const box = await page.getByRole("alert").getByText("Not today. Try tomorrow.").boundingBox();
assert.ok(box.y >= 0 && box.y + box.height < 400);
await page.unroute("**/down");

// A proxy's 502 signs nobody out, marks what is shown as old, and is not taken for an empty list.
await page.route("**/v1/**", (route) => route.fulfill({ status: 502, body: "Bad Gateway" }));
await sees(page, "This is not up to date", "w-1");
await state.getByText("unknown").waitFor();
await go(page, "#/research/operations");
await sees(page, "This could not be loaded", "answers 502");
assert.ok(!(await page.innerText("main")).includes("There are no operations"));
await page.reload();
await sees(page, "answers 502", "Sign out");
await page.unroute("**/v1/**");

await go(page, "#/research/clusters/train");
await button(page, "Delete").click();
await button(dialog, "Delete").click();
await sees(page, "The tenant has no cluster of this name");
assert.equal(await button(page, "Delete").count(), 0);

await asOperator("PUT", "/v1/tenants/later", {});
await page.getByLabel("Tenant").selectOption("later");
await sees(page, "The tenant has no clusters");
await finish();
