// The buttons and confirmations follow what each provider can do.

import assert from "node:assert/strict";
import { button, finish, given, go, inspect, sees, signedIn } from "./browser.mjs";

const page = await signedIn(given.operator, "#/lab/clusters/hosts");
await sees(page, "onprem", "head");
assert.equal(await button(page, "Stop").count(), 0);
await button(page, "Delete").click();
await sees(page, "Delete hosts in lab?", "The hosts stay on");

await go(page, "#/lab/clusters/c");
await sees(page, "kubernetes", "ready");
assert.ok(!(await page.innerText("main")).includes("Set-up logs"));
await inspect(page, "managed");
await button(page, "Delete").click();
await sees(page, "its RayCluster is deleted");
await button(page.getByRole("dialog"), "Delete").click();
await sees(page, "The tenant has no cluster of this name");
await finish();
