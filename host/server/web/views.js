// The pages. Each takes a tenant and gives what `main` shows.

import { card, confirm, element, lines, meter, quiet, state, table } from "./parts.js";

const LIMITS = { clusters: "Clusters", nodes: "Nodes", cpus: "CPUs", accelerators: "Accelerators", hourly: "Hourly spend" };
const ENDINGS = {
  stop: ["Stop", "Its jobs end and its machines are powered off. Disks stay, and may still be billed."],
  down: ["Delete", "Its jobs end and its machines are removed, with what is on their disks."],
};

const when = (time) => new Date(time).toLocaleString([], { dateStyle: "medium", timeStyle: "medium" });

function operations(all) {
  const row = (one) => [one.cluster, one.dry_run ? `plan of ${one.action}` : one.action, state(one.state), one.actor, when(one.created), one.error?.message];
  return card("Operations", table(["Cluster", "Action", "State", "By", "Begun", ""], all.map(row), "None yet."));
}

function describe(event) {
  const steps = event.plan?.map((step) => `${step.action} ${step.nodes.join(", ") || step.node_type}`).join("; ");
  const text = steps ?? event.message ?? event.detail ?? event.question;
  return text ? [`${new Date(event.time).toLocaleTimeString()}  ${event.node ? `${event.node}: ` : ""}${text}`] : [];
}

export async function clusters(tenant) {
  const [{ policy, usage }, all, recent] = await Promise.all([tenant.get(""), tenant.all("/clusters"), tenant.get("/operations?limit=5")]);
  const link = (name) => element("a", { href: tenant.link("clusters", name) }, name);
  const rows = all.map((one) => [link(one.name), state(one.state), one.provider, one.nodes, one.reason]);
  return [
    element("h1", "Clusters"),
    element("div.meters", Object.entries(LIMITS).map(([key, label]) => meter(label, usage[key], policy.limits[key]))),
    card("", table(["Name", "State", "Provider", "Nodes", ""], rows, ["None yet. Start one with ", element("code", "raylift up FILE"), "."])),
    operations(recent.items),
  ];
}

function actions(tenant, path, name) {
  const end = (action) => async () => {
    const [label, detail] = ENDINGS[action];
    if (await confirm(`${label} ${name}?`, `It belongs to the tenant ${tenant.name}. ${detail}`, label)) await tenant.post(`${path}/${action}`, {});
  };
  const openRay = async () => window.open((await tenant.post(`${path}/dashboard`)).url, "_blank", "noopener");
  const button = (tag, label, work) => element(tag, { onclick: () => tenant.act(work) }, label);
  return element("div.buttons", button("button.primary", "Ray dashboard", openRay), button("button", "Stop", end("stop")), button("button.danger", "Delete", end("down")));
}

export async function cluster(tenant, name) {
  const path = `/clusters/${encodeURIComponent(name)}`;
  const optional = (route) => tenant.get(path + route).catch(() => []);
  const absent = (error) => (error.status === 404 ? { state: "absent", nodes: [], ray: { usage: [] } } : Promise.reject(error));
  const [status, recent, events, decisions, logs] = await Promise.all([
    tenant.get(path).catch(absent),
    tenant.get(`/operations?limit=5&cluster=${encodeURIComponent(name)}`),
    ...["/events", "/events?controller=true", "/logs?lines=200"].map(optional),
  ]);
  const happened = [...events, ...decisions].sort((a, b) => new Date(a.time) - new Date(b.time)).flatMap(describe).slice(-200);
  const nodes = status.nodes.map((node) => [node.name, node.node_type, state(node.state), state(node.ray), node.ip, node.reason]);
  const facts = [status.provider, status.address, status.cost && `${status.cost.hourly} an hour`, status.reason, status.controller?.trouble];
  const log = ({ node, lines: texts }) => element("details", element("summary", node), lines(`Set-up of ${node}`, texts));
  return [
    element("div.title", element("h1", name), state(status.state), tenant.mayChange && status.provider && actions(tenant, path, name)),
    quiet(facts.filter(Boolean).join(" · ")),
    element("div.meters", status.ray.usage.filter((one) => !one.resource.includes("memory")).map((one) => meter(one.resource, one.used, one.total))),
    card("Nodes", table(["Name", "Type", "Machine", "Ray", "Address", ""], nodes, "None.")),
    card("Events", happened.length ? lines("Events", happened) : quiet("None.")),
    card("Set-up logs", logs.length ? logs.map(log) : quiet("None.")),
    operations(recent.items),
  ];
}

export async function plugins(tenant) {
  const power = (one) => [element("code", one.power), state(one.granted ? "granted" : "withheld"), one.description];
  const plugin = (one) =>
    card(
      [one.name, element("span.quiet", ` ${one.version}, ${one.builtin ? "built in" : "uploaded"}`)],
      element("p", one.description),
      table(["Power", "State", "What it allows"], one.powers.map(power), "It asks for no power."),
    );
  return [element("h1", "Plugins"), ...(await tenant.all("/plugins")).map(plugin)];
}
