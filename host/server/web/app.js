// Signing in, calling the API, and keeping the page at the address up to date.

import { element, quiet, update } from "./parts.js";
import * as views from "./views.js";

const REFRESH_MS = 2000;
const [header, main, trouble] = ["header", "main", "#trouble"].map((name) => document.querySelector(name));
let session, timer, shownAt;
let round = 0;
// A failed action stays in view until the next one, or the next page.
let refusal = "";

async function call(method, path, body) {
  const headers = { authorization: `Bearer ${sessionStorage.token}`, "content-type": "application/json" };
  const response = await fetch(path, { method, headers, body: body && JSON.stringify(body) });
  const reply = await response.json();
  if (response.ok) return reply;
  throw Object.assign(new Error(reply.error.message), { status: response.status });
}

async function all(path, after = "") {
  const { items, next } = await call("GET", `${path}?limit=1000&after=${encodeURIComponent(after)}`);
  return next ? [...items, ...(await all(path, next))] : items;
}

function report(message) {
  if (trouble.textContent !== message) trouble.textContent = message;
  trouble.hidden = !message;
}

function tenantCalled(name) {
  const root = `/v1/tenants/${encodeURIComponent(name)}`;
  return {
    name,
    mayChange: session.role !== "viewer",
    get: (path) => call("GET", root + path),
    post: (path, body) => call("POST", root + path, body),
    all: (path) => all(root + path),
    link: (...words) => `#/${[name, ...words].map(encodeURIComponent).join("/")}`,
    async act(work) {
      refusal = await work().then(() => "", (error) => error.message);
      show();
    },
  };
}

const brand = () => element("strong", element("img", { src: "/icon.svg", alt: " ", width: "24", height: "24" }), "raylift");

function signIn(message = "") {
  sessionStorage.clear();
  [session, shownAt, round] = [undefined, undefined, round + 1];
  const input = element("input", { id: "token", type: "password", required: "required", autocomplete: "off" });
  const onsubmit = (event) => {
    event.preventDefault();
    sessionStorage.token = input.value.trim();
    show();
  };
  const fields = [element("label", { for: "token" }, "Token"), input, element("button.primary", "Sign in")];
  header.replaceChildren(brand());
  main.replaceChildren(element("form", { onsubmit }, element("h1", "Sign in"), quiet("Your tenant's admin makes tokens. This tab keeps yours until it closes."), fields));
  report(message);
  input.focus();
}

function bar(name, page) {
  const tab = (word, label) => element("a", { href: tenantCalled(name).link(word), "aria-current": word === page && "page" }, label);
  const options = session.tenants.map((one) => element("option", { selected: one === name && "selected" }, one));
  const onchange = (event) => (location.hash = tenantCalled(event.target.value).link("clusters"));
  return [
    brand(),
    element("nav", name && [tab("clusters", "Clusters"), tab("plugins", "Plugins")]),
    session.tenant ? element("span", session.tenant) : element("select", { "aria-label": "Tenant", onchange }, options),
    element("span.quiet", `${session.name}, ${session.role}`),
    element("button", { onclick: () => signIn() }, "Sign out"),
  ];
}

async function render() {
  if (!session) {
    const token = await call("GET", "/v1/me");
    session = { ...token, tenants: token.tenant ? [token.tenant] : (await all("/v1/tenants")).map((one) => one.name) };
  }
  const [, asked, page = "clusters", cluster] = location.hash.split("/").map(decodeURIComponent);
  if (asked && !session.tenant && !session.tenants.includes(asked)) session.tenants = (await all("/v1/tenants")).map((one) => one.name);
  const name = asked ? session.tenants.find((one) => one === asked) : session.tenants[0];
  update(header, bar(name, page));
  // Once the user has chosen an option, the browser ignores the `selected` attribute.
  header.querySelectorAll("select").forEach((selector) => (selector.value = name ?? ""));
  if (asked && !name) {
    document.title = "Another tenant · raylift";
    const own = element("a", { href: "#/" }, "Show your own clusters.");
    return [element("h1", "Another tenant"), quiet(`This link is for the tenant ${asked}, which your token has no access to. `, own)];
  }
  document.title = `${cluster ?? name ?? "No tenants"} · raylift`;
  if (!name) return [element("h1", "No tenants"), quiet("Make one with ", element("code", "raylift tenant set"), ".")];
  const view = page === "plugins" ? views.plugins : cluster ? views.cluster : views.clusters;
  return view(tenantCalled(name), cluster);
}

async function show() {
  clearTimeout(timer);
  if (!sessionStorage.token) return main.querySelector("form") || signIn();
  const own = ++round;
  const content = await render().catch((error) => error);
  if (own !== round) return;
  if (content.status === 401 || !session) return signIn(content.message);
  if (content instanceof Error) {
    report(`This page is not up to date: ${content.message}`);
  } else {
    if (shownAt !== location.hash) {
      main.replaceChildren();
      main.focus({ preventScroll: true });
    }
    shownAt = location.hash;
    update(main, content);
    report(refusal);
  }
  if (!document.hidden) timer = setTimeout(show, REFRESH_MS);
}

addEventListener("hashchange", () => {
  refusal = "";
  // The last page's buttons must not stay under the new address while its content loads.
  document.querySelectorAll("dialog").forEach((dialog) => dialog.close());
  if (session) main.replaceChildren();
  shownAt = undefined;
  show();
});
document.addEventListener("visibilitychange", () => document.hidden || show());
show();
