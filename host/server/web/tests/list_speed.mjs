// For `cargo xtask bench serve`. Prints the milliseconds from opening the list of clusters until a search of it has its result.

import { finish, given, signedIn } from "./browser.mjs";

const page = await signedIn(given.token, "#/fake/policy");
const times = [];
for (let round = 0; round < 5; round++) {
  await page.goto("about:blank");
  const start = performance.now();
  await page.goto(`${given.url}/#/fake/clusters`);
  await page.locator("tbody a").first().waitFor();
  await page.locator("input[type=search]").fill(given.last);
  await page.waitForFunction(() => document.querySelectorAll("tbody tr").length === 1);
  times.push(performance.now() - start);
}
console.log(JSON.stringify(times));
await finish();
