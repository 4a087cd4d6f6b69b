// Asks the head once a second while the page is visible, and fills the tables.

import { drawTransfers } from "./picture.js";
import { bytes, count, element, escaped, sum } from "./text.js";

const PERIOD_MS = 1000;
const TIMEOUT_MS = 10000;
const ROW_LIMIT = 200;
const URGENCY = ["no_answer", "waiting", "starting", "running", "dead"];

const byId = (id) => document.getElementById(id);
let state = null;
let heardAt = null;

async function ask(path) {
  // A fetch refuses the name and password that the page's own address may have. The query has the token.
  const url = new URL(path + location.search, location.origin + location.pathname);
  const response = await fetch(url, { signal: AbortSignal.timeout(TIMEOUT_MS) });
  if (!response.ok) throw new Error((await response.text()).trim());
  return response.json();
}

/** Replaces only the children that differ, so that a selection or a click outlasts an update. */
function update(parent, children) {
  children.forEach((child, at) => {
    const old = parent.children[at];
    if (!old) parent.append(child);
    else if (!old.isEqualNode(child)) old.replaceWith(child);
  });
  while (parent.children.length > children.length) parent.lastElementChild.remove();
}

/** A cell is a value, an element, or a list of elements. */
function table(id, titles, items, cells, whenEmpty) {
  const row = (tag, values) => {
    const made = element("tr");
    for (const value of values) {
      const isText = value === null || typeof value !== "object";
      const cell = made.appendChild(element(tag, isText ? (value ?? "–") : ""));
      if (!isText) cell.append(...[value].flat());
    }
    return made;
  };
  const holder = byId(id);
  if (!holder.firstChild) holder.append(element("table"), element("p", "", "note"));
  const rows = items.slice(0, ROW_LIMIT).map((item) => row("td", cells(item)));
  update(holder.firstChild, rows.length ? [row("th", titles), ...rows] : []);
  const more = items.length - rows.length;
  holder.lastChild.textContent = more ? `And ${more} more.` : rows.length ? "" : whenEmpty;
}

function bar(name, used, total, inWords) {
  const made = element("div", "", "bar");
  const gauge = Object.assign(element("progress"), { max: total || 1, value: used });
  made.append(element("span", name), gauge, element("span", `${inWords(used)} / ${inWords(total)}`));
  return made;
}

const status = (name) => element("span", name.replace("_", " "), name);
const detail = (text) => (text ? [element("small", text)] : []);

function filtered(items, words) {
  const wanted = byId("filter").value.trim().toLowerCase();
  return items.filter((item) => words(item).join(" ").toLowerCase().includes(wanted));
}

function drawSummary() {
  const { calls, failed_calls } = state.counts;
  const silent = state.silent_processes;
  byId("summary").textContent = [
    count(state.nodes.length, "node"),
    count(state.jobs.filter((job) => job.is_running).length, "job"),
    count(sum(Object.values(state.actor_counts), Number), "actor"),
    count(state.waiting_tasks, "waiting task"),
    `${count(calls, "call")}, ${failed_calls.toLocaleString("en")} failed`,
    ...(silent ? [`no answer from ${count(silent, "process", "processes")}`] : []),
  ].join(" · ");
}

function drawNodes() {
  const usage = ({ name, used, total }) =>
    bar(name, used, total, name === "memory" ? bytes : (amount) => +amount.toFixed(4));
  const cells = (node) => [
    [element("span", node.name), ...detail(node.address)],
    status(node.is_draining ? "draining" : "ready"),
    node.workers,
    node.resources.filter((resource) => resource.total > 0).map(usage),
  ];
  table("nodes", ["Node", "State", "Workers", "Used / total"], state.nodes, cells, "No nodes.");
}

function drawJobs() {
  const jobs = [...state.jobs].sort((a, b) => b.is_running - a.is_running || b.id - a.id);
  const cells = (job) => [job.id, job.name, status(job.is_running ? "running" : job.has_ended ? "ended" : "detached"), job.workers];
  table("jobs", ["Job", "Program", "State", "Workers"], jobs, cells, "No jobs.");
  const reasons = Object.entries(state.waiting_task_reasons);
  table("tasks", ["Waiting tasks", "Why"], reasons, ([why, number]) => [number, why], "");
}

function drawActors() {
  const actors = filtered(state.actors, (it) => [it.name, it.registered, it.node, it.state]);
  actors.sort((a, b) => URGENCY.indexOf(a.state) - URGENCY.indexOf(b.state));
  const cells = (actor) => [
    [Object.assign(element("a", actor.name), { href: `#${actor.process}` }), ...detail(actor.registered)],
    actor.job,
    actor.node,
    [status(actor.state), ...detail(actor.reason)],
    actor.unfinished_calls,
  ];
  table("actors", ["Actor", "Job", "Node", "State", "Open calls"], actors, cells, "No actors.");
}

function drawMemory() {
  const reserved = (process) => sum(process.devices, (device) => device.reserved_bytes);
  const words = (process) => [process.name, process.node, ...process.devices.map((it) => it.name)];
  const holders = filtered(state.processes, words).filter((it) => reserved(it) + it.pinned_bytes > 0);
  holders.sort((a, b) => reserved(b) - reserved(a));
  const cells = (process) => [
    process.name,
    process.node,
    bytes(process.pinned_bytes),
    process.devices.map((it) => bar(it.name, it.used_bytes, it.reserved_bytes, bytes)),
  ];
  const titles = ["Process", "Node", "Pinned", "Used / reserved"];
  table("memory", titles, holders, cells, "No process holds tensors.");
}

/** The address's fragment is the id of the process whose output is shown. */
async function drawLog() {
  const id = location.hash.slice(1);
  const actor = state?.actors.find((each) => each.process === id);
  byId("log").hidden = !actor;
  if (!actor) return;
  const lines = await ask(`api/log/${id}`).catch(() => null);
  if (id !== location.hash.slice(1)) return;
  byId("log-title").textContent = escaped(`Output of ${actor.name}, job ${actor.job}`);
  const shown = (lines ?? []).map((line) => element("div", line.text || " ", line.channel));
  const none = element("div", lines ? "No output." : "The head gave no output.", "note");
  const pane = byId("log-lines");
  const isAtEnd = pane.scrollHeight - pane.scrollTop - pane.clientHeight < 8;
  update(pane, shown.length ? shown : [none]);
  if (isAtEnd) pane.scrollTop = pane.scrollHeight;
}

function draw() {
  if (!state) return;
  for (const part of [drawSummary, drawTransfers, drawNodes, drawJobs, drawActors, drawMemory]) {
    part(state);
  }
}

async function poll() {
  try {
    if (document.hidden && state) return;
    try {
      state = await ask("api/state");
      heardAt = new Date();
    } catch (error) {
      const since = heardAt ? ` What is shown is from ${heardAt.toLocaleTimeString()}.` : "";
      byId("lost").textContent = escaped(`Lost the head (${error.message}). Trying again.${since}`);
      byId("lost").hidden = false;
      return;
    }
    byId("lost").hidden = true;
    draw();
    await drawLog();
  } finally {
    setTimeout(poll, PERIOD_MS);
  }
}

byId("metrics").search = location.search;
byId("filter").addEventListener("input", draw);
byId("ends").addEventListener("change", draw);
addEventListener("resize", draw);
addEventListener("hashchange", drawLog);
poll();
