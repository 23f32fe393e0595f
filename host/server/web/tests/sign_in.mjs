// Single sign-on with a certified provider, and the dashboard behind a proxy that adds TLS.

import assert from "node:assert/strict";
import { spawn, spawnSync } from "node:child_process";
import { once } from "node:events";
import { readFileSync } from "node:fs";
import { request } from "node:http";
import { createServer } from "node:https";
import Provider from "oidc-provider";
import { asOperator, button, finish, given, inspect, newPage, sees } from "./browser.mjs";

const FRONT = "https://127.0.0.1:8443";
const groups = { member: ["ml", "everyone"], stranger: ["visitors"] };

const provider = new Provider("http://127.0.0.1:9000", {
  clients: [{ client_id: "raylift", client_secret: "secret-of-the-client", redirect_uris: [`${FRONT}/`] }],
  claims: { email: ["email", "email_verified"], profile: ["groups"] },
  findAccount: (_, sub) => ({
    accountId: sub,
    claims: () => ({ sub, email: `${sub}@lab.test`, email_verified: true, groups: groups[sub] }),
  }),
}).listen(9000, "127.0.0.1");
const proxy = createServer({ key: readFileSync("tls.key"), cert: readFileSync("tls.pem") }, (asked, reply) => {
  const relay = (answer) => answer.pipe(reply.writeHead(answer.statusCode, answer.headers));
  asked.pipe(request(given.url + asked.url, { method: asked.method, headers: asked.headers }, relay));
}).listen(8443, "127.0.0.1");

async function signIn(name, hash = "") {
  const page = await newPage();
  // The provider's own pages ask for a font from the internet.
  await page.route(
    (url) => url.hostname !== "127.0.0.1",
    (route) => route.abort(),
  );
  await page.goto(`${FRONT}/${hash}`);
  await button(page, "Use single sign-on").click();
  await page.fill("[name=login]", name);
  await page.fill("[name=password]", "any");
  await page.keyboard.press("Enter");
  await button(page, "Continue").click();
  return page;
}

function raylift(words) {
  const { stdout, stderr } = spawnSync(given.raylift, words.split(" "), { encoding: "utf8" });
  return stdout + stderr;
}

const stranger = await signIn("stranger");
await sees(stranger, "stranger@lab.test has no role on this server");
await inspect(stranger, "sign-in");

// The terminal has no browser, and only shows a link.
const login = spawn(given.raylift, ["login", given.url, "--sso"]);
const [hash] = String(await once(login.stderr, "data")).match(/#\/-\/approve\/\S+/);
const finishing = once(login, "exit");
const page = await signIn("member", hash);
await sees(page, hash.split("/").at(-1), "act as member@lab.test");
await button(page, "Approve").click();
assert.deepEqual(await finishing, [0, null]);
assert.match(raylift("list"), /you have a role in the tenants `research`, `sales`/);
process.env.RAYLIFT_TENANT = "research";
assert.match(raylift("token create reading --tenant sales"), /as viewer/);
assert.match(raylift("up c.yaml -y"), /ready/);
assert.match(raylift("list"), /default .* member@lab.test/);
assert.match(raylift("up c.yaml -y --tenant sales"), /needs the role `member`/);
assert.match(raylift("list --tenant secret"), /has no role in that tenant/);
assert.match(raylift("token create high --role admin"), /with a role up to `member`/);
const [own] = raylift("token create script").match(/rl_\w+/);
const status = async (secret, path) =>
  (await fetch(given.url + path, { headers: { authorization: `Bearer ${secret}` } })).status;
assert.deepEqual([await status(own, "/v1/tenants/research"), await status(own, "/v1/tenants/sales")], [200, 403]);

await page.getByLabel("Tenant").selectOption("research");
await sees(page, "member@lab.test, member", "default");
assert.deepEqual(await page.getByLabel("Tenant").locator("option").allInnerTexts(), ["research", "sales"]);
const session = await page.evaluate(() => sessionStorage.getItem("token"));
assert.equal(await status(session, "/v1/tenants"), 403);

// An answer that belongs to another sign-in is refused.
const post = (path, body) => fetch(given.url + path, { method: "POST", body: JSON.stringify(body) });
const { ticket, url } = await (await post("/v1/sign-in/start", {})).json();
for (const state of ["another", new URL(url).searchParams.get("state")]) {
  assert.equal((await post("/v1/sign-in/finish", { ticket, code: "guessed", state })).status, 401);
}
assert.equal((await post("/v1/sign-in/collect", { secret: hash.split("/").at(-1) })).status, 404);

await asOperator("DELETE", "/v1/tenants/research/users/member@lab.test");
await sees(page, "This link is for the tenant research");
assert.deepEqual([await status(own, "/v1/me"), await status(session, "/v1/tenants/sales")], [401, 200]);
const again = await signIn("member");
await sees(again, "member@lab.test, viewer");
assert.deepEqual(await again.getByLabel("Tenant").locator("option").allInnerTexts(), ["sales"]);
assert.match(raylift("logout"), /the session has ended/);
await asOperator("DELETE", "/v1/users/member@lab.test");
await sees(page, "The token was revoked", "Use single sign-on");

await finish();
for (const server of [provider, proxy]) server.close().closeAllConnections();
