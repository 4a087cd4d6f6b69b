// Tables that change in place, so that focus, a selection or a click outlasts an update.

import { element } from "./text.js";

const ROW_LIMIT = 200;

/** Makes `old` like `made`, and keeps every node that it can. Rows are matched by their keys. */
function morph(old, made) {
  if (old.nodeName !== made.nodeName) return old.replaceWith(made);
  if (old.nodeType === Node.TEXT_NODE) {
    if (old.data !== made.data) old.data = made.data;
    return;
  }
  for (const { name } of [...old.attributes]) if (!made.hasAttribute(name)) old.removeAttribute(name);
  for (const { name, value } of made.attributes) {
    if (old.getAttribute(name) !== value) old.setAttribute(name, value);
  }
  const keyOf = (node, at) => node.dataset?.key ?? at;
  const unused = new Map([...old.childNodes].map((node, at) => [keyOf(node, at), node]));
  const wanted = [...made.childNodes].map((node, at) => {
    const twin = unused.get(keyOf(node, at));
    if (twin?.nodeName !== node.nodeName) return node;
    unused.delete(keyOf(node, at));
    morph(twin, node);
    return twin;
  });
  const kept = new Set(wanted);
  for (const node of [...old.childNodes]) if (!kept.has(node)) node.remove();
  // To move a node takes the focus from it, so the others move around the one that has it.
  const still = wanted.findIndex((node) => node.contains(document.activeElement));
  wanted.forEach((node, at) => {
    if (old.childNodes[at] === node) return;
    if (at !== still) return void old.insertBefore(node, old.childNodes[at] ?? null);
    while (old.childNodes[at] !== node) old.append(old.childNodes[at]);
  });
}

/** `cells` gives an item's key and then its cells, each a value, an element, or a list of elements. */
export function table(id, titles, items, cells, whenEmpty) {
  const row = (tag, [key, ...values]) => {
    const made = element("tr");
    made.dataset.key = key;
    values.forEach((value, at) => {
      const isText = value === null || typeof value !== "object";
      const cell = made.appendChild(element(tag, isText ? (value ?? "–") : ""));
      cell.dataset.title = titles[at];
      if (!isText) cell.append(...[value].flat());
    });
    return made;
  };
  const rows = items.slice(0, ROW_LIMIT).map((item) => row("td", cells(item)));
  const more = items.length - rows.length;
  const [holder, made] = [document.getElementById(id), Object.assign(element("div"), { id })];
  made.append(element("table"), element("p", more ? `And ${more} more.` : rows.length ? "" : whenEmpty, "note"));
  if (rows.length) made.firstChild.append(row("th", ["titles", ...titles]), ...rows);
  morph(holder, made);
}

/** The gauge runs to `scale`, which rows that are to be compared share. */
export function bar(name, amount, scale, words) {
  const made = element("div", "", "bar");
  const gauge = Object.assign(element("progress"), { max: scale || 1, value: amount });
  made.append(element("span", name), gauge, element("span", words));
  return made;
}
