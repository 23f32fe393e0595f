// Ray's own dashboard works in its sandbox, and shares nothing with another cluster's.

import assert from "node:assert/strict";
import { browser, given, sees } from "./browser.mjs";

const context = await browser.newContext();
const [first, second] = [await context.newPage(), await context.newPage()];
await first.goto(`${given.links[0]}#/jobs`);
await sees(first, "python job.py", "SUCCEEDED");
await first.screenshot({ path: `${given.pictures}/ray.png` });
await second.goto(given.links[1]);

await second.evaluate(() => {
  window.heard = [];
  new BroadcastChannel("all").onmessage = ({ data }) => window.heard.push(data);
});
await first.evaluate(() => {
  localStorage.setItem("link", location.href);
  new BroadcastChannel("all").postMessage(location.href);
});
await second.waitForTimeout(500);
assert.deepEqual(await second.evaluate(() => [origin, localStorage.getItem("link"), window.heard]), ["null", null, []]);
await browser.close();
