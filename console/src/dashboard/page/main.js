// Asks the head once a second while the page is visible, and fills the tables.

import { drawCharts } from "./charts.js";
import { drawOutput } from "./output.js";
import { drawTransfers } from "./picture.js";
import { bar, table } from "./table.js";
import { bytes, count, element, escaped, sum } from "./text.js";

const PERIOD_MS = 1000;
const TIMEOUT_MS = 10000;
const URGENCY = ["no_answer", "failed", "waiting", "starting", "running", "dead"];

const byId = (id) => document.getElementById(id);
let state = null;
let heardAt = null;
/** What each live process last said of its memory, by its job and name. */
let lastMemory = new Map();

async function ask(path) {
  // A fetch refuses the name and password that the page's own address may have. The query has the token.
  const url = new URL(path + location.search, location.origin + location.pathname);
  const response = await fetch(url, { signal: AbortSignal.timeout(TIMEOUT_MS) });
  if (!response.ok) throw new Error((await response.text()).trim());
  return response.json();
}

const status = (name) => element("span", name.replace("_", " "), name);
const detail = (text) => (text ? [element("small", text)] : []);

const link = (text, process) => (process ? Object.assign(element("a", text), { href: `#${process}` }) : element("span", text));
const wanted = () => byId("filter").value.trim().toLowerCase();
const jobName = (id) => state.jobs.find((job) => job.id === id)?.name;

function ago(at) {
  if (at === null) return null;
  const seconds = Math.max(state.now - at, 0);
  return `${seconds < 120 ? `${seconds} s` : seconds < 7200 ? `${Math.floor(seconds / 60)} min` : `${Math.floor(seconds / 3600)} h`} ago`;
}

/** A table of those items whose job, or one of whose words, has the filter's text. */
function filtered(id, titles, items, words, cells, whenEmpty) {
  const text = (item) => [...words(item), `job ${item.job}`, jobName(item.job)].join(" ").toLowerCase();
  const found = items.filter((item) => text(item).includes(wanted()));
  table(id, titles, found, cells, items.length ? `None of the ${items.length} matches the filter.` : whenEmpty);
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

function drawFailures() {
  const cells = (it) => [`${it.at} ${it.job} ${it.name}`, link(it.name, it.process), it.job, ago(it.at), element("span", it.reason, "failed")];
  filtered("failures", ["What", "Job", "When", "Why"], state.failures, (it) => [it.name, it.reason], cells, "Nothing has failed.");
}

function drawNodes() {
  const usage = ({ name, used, total }) => {
    const inWords = name === "memory" ? bytes : (amount) => +amount.toFixed(4);
    return bar(name, used, total, `${inWords(used)} / ${inWords(total)}`);
  };
  const cells = (node) => [
    node.name,
    [element("span", node.name), ...detail(node.address)],
    status(node.is_draining ? "draining" : "ready"),
    node.workers,
    node.resources.filter((resource) => resource.total > 0).map(usage),
  ];
  table("nodes", ["Node", "State", "Workers", "Used / total"], state.nodes, cells, "No nodes.");
}

function drawJobs() {
  const word = (job) => (job.is_running ? "running" : job.has_ended ? (job.status ?? "ended") : "detached");
  const jobs = state.jobs.map((job) => ({ ...job, job: job.id }));
  jobs.sort((a, b) => b.is_running - a.is_running || b.id - a.id);
  const cells = (job) => [job.id, job.id, link(job.name, job.process), status(word(job)), ago(job.started_at), job.workers];
  filtered("jobs", ["Job", "Program", "State", "Started", "Workers"], jobs, (job) => [word(job)], cells, "No jobs.");
  const reasons = Object.entries(state.waiting_task_reasons);
  table("tasks", ["Waiting tasks", "Why"], reasons, ([why, number]) => [why, number, why], "");
}

function drawActors() {
  const word = (actor) => (actor.has_failed ? "failed" : actor.state);
  const actors = state.actors.toSorted((a, b) => URGENCY.indexOf(word(a)) - URGENCY.indexOf(word(b)));
  const words = (it) => [it.name, it.registered, it.node, word(it).replace("_", " "), it.reason];
  const cells = (actor) => [
    `${actor.process} ${actor.name}`,
    [link(actor.name, actor.process), ...detail(actor.registered)],
    actor.job,
    actor.node,
    [status(word(actor)), ...detail(actor.reason)],
    actor.restarts,
    actor.unfinished_calls,
  ];
  filtered("actors", ["Actor", "Job", "Node", "State", "Restarts", "Open calls"], actors, words, cells, "No actors.");
}

function drawMemory() {
  const key = (it) => `${it.job} ${it.name}`;
  const unknown = { resident_bytes: 0, pinned_bytes: 0, devices: [] };
  const silent = state.silent.map((it) => ({ ...unknown, ...lastMemory.get(key(it)), ...it, is_silent: true }));
  const all = [...state.processes, ...silent];
  lastMemory = new Map(all.map((it) => [key(it), it]));
  const size = (it) => it.resident_bytes + sum(it.devices, (device) => (device.name === "cpu" ? 0 : device.reserved_bytes));
  all.sort((a, b) => size(b) - size(a));
  const scale = all.reduce((most, it) => Math.max(most, it.resident_bytes, ...it.devices.map((device) => device.reserved_bytes)), 0);
  const tensors = (it) => bar(it.name, it.used_bytes, scale, `${bytes(it.used_bytes)} / ${bytes(it.reserved_bytes)}`);
  const cells = (it) => [
    key(it),
    [element("span", it.name), ...(it.is_silent ? [element("small", "no answer", "no_answer")] : [])],
    it.job,
    it.node,
    bytes(it.pinned_bytes),
    [bar("resident", it.resident_bytes, scale, bytes(it.resident_bytes)), ...it.devices.filter((device) => device.reserved_bytes).map(tensors)],
  ];
  const words = (it) => [it.name, it.node, it.is_silent ? "no answer" : "", ...it.devices.map((device) => device.name)];
  filtered("memory", ["Process", "Job", "Node", "Pinned", "Tensors: used / reserved"], all, words, cells, "No processes.");
}

function drawLog() {
  const nameOf = (id) => {
    const jobs = (state?.jobs ?? []).map((job) => ({ ...job, job: job.id }));
    const found = [...(state?.actors ?? []), ...(state?.failures ?? []), ...jobs].find((it) => it.process === id);
    return found && `${found.name}, job ${found.job}`;
  };
  return drawOutput(nameOf, (id) => ask(`api/log/${id}`));
}

function draw() {
  if (!state) return;
  for (const part of [drawSummary, drawFailures, drawCharts, drawTransfers, drawNodes, drawJobs, drawActors, drawMemory]) {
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
