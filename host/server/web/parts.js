// What the pages are made of. A string only ever becomes text.

const TONES = {
  good: ["ready", "running", "alive", "done", "granted"],
  busy: ["queued", "starting", "pending", "terminating", "degraded", "asking"],
  bad: ["failed", "missing"],
};

/** An element. `tag` may carry classes, as in `span.state`, and a plain object among the rest gives attributes. */
export function element(tag, ...content) {
  const [name, ...classes] = tag.split(".");
  const made = document.createElement(name);
  made.classList.add(...classes);
  for (const part of content.flat(Infinity)) {
    if (part?.constructor !== Object) {
      if (part || part === 0) made.append(part);
      continue;
    }
    for (const [key, value] of Object.entries(part)) {
      if (typeof value === "function") made[key] = value;
      else if (value) made.setAttribute(key, value);
    }
  }
  return made;
}

/** Makes `shown` have these children and keeps what it can, so that focus, selection and scrolling last. */
export function update(shown, children) {
  children.forEach((fresh, index) => {
    const old = shown.childNodes[index];
    if (!old) return shown.append(fresh);
    if (old.isEqualNode(fresh)) return;
    if (old.nodeName !== fresh.nodeName || !(old instanceof Element)) return old.replaceWith(fresh);
    const isAtEnd = old.scrollTop + old.clientHeight >= old.scrollHeight - 4;
    for (const name of old.getAttributeNames()) if (name !== "open" && !fresh.hasAttribute(name)) old.removeAttribute(name);
    for (const { name, value } of fresh.attributes) old.setAttribute(name, value);
    old.onclick = fresh.onclick;
    update(old, [...fresh.childNodes]);
    if (isAtEnd && old.nodeName === "PRE") old.scrollTop = old.scrollHeight;
  });
  while (shown.childNodes.length > children.length) shown.lastChild.remove();
}

export function state(word) {
  const tone = Object.keys(TONES).find((tone) => TONES[tone].includes(word)) ?? "plain";
  return element(`span.state.${tone}`, word);
}

export const quiet = (...text) => element("p.quiet", text);
export const card = (title, ...content) => element("section", title && element("h2", title), content);
export const lines = (label, texts) => element("pre", { tabindex: "0", role: "log", "aria-label": label }, texts.join("\n"));

export function table(heads, rows, none) {
  if (!rows.length) return quiet(none);
  const head = element("tr", heads.map((head) => element("th", { scope: "col" }, head)));
  const body = rows.map((row) => element("tr", row.map((cell) => element("td", cell))));
  return element("table", element("thead", head), element("tbody", body));
}

export function meter(label, used, limit) {
  const shown = (amount) => amount.toLocaleString("en", { maximumFractionDigits: 2 });
  const scale = { "aria-label": label, value: String(limit ? used / limit : 1) };
  return element(
    "div.meter",
    quiet(label),
    element("b", shown(used)),
    element("span.quiet", limit === null ? ", no limit" : ` of ${shown(limit)}`),
    limit !== null && element(used >= limit ? "progress.full" : "progress", scale),
  );
}

/** Whether the user agrees. Escape and the first button say no. */
export function confirm(question, detail, action) {
  const button = (tag, label, answer) => element(tag, { onclick: () => dialog.close(answer) }, label);
  const buttons = element("div.buttons", button("button", "Cancel", ""), button("button.danger", action, "yes"));
  const dialog = element("dialog", { "aria-label": question }, element("h2", question), quiet(detail), buttons);
  document.body.append(dialog);
  dialog.showModal();
  return new Promise((resolve) => {
    dialog.onclose = () => {
      dialog.remove();
      resolve(dialog.returnValue === "yes");
    };
  });
}
