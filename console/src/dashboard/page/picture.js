// The transfers: producers on the left, consumers on the right, each in the box of its node.

import { bytes, count, element, shape, sum } from "./text.js";

const FLOW_LIMIT = 24;
const ROW = 24;
const GAP = 8;
const HUES = new Map([["shm", 150], ["stream", 215], ["cuda-ipc", 30], ["nccl", 280], ["nixl", 335]]);

function paint(target, transport) {
  const hue = HUES.get(transport) ?? sum([...transport], (c) => c.codePointAt(0) * 47) % 360;
  target.style.setProperty("--hue", `hsl(${hue} 70% 45%)`);
  return target;
}

const key = (end) => JSON.stringify([end.node, end.job, end.name]);
const nodeOf = (end) => end.node ?? "no node";
const rate = (amount) => (amount > 0 ? `${bytes(amount)}/s` : "idle");
const short = (text, most) => (text.length > most ? `${text.slice(0, most - 1)}…` : text);

/** Names are unique only within a job. */
const nameOf = (end, hasJobs) => (end.name === null ? nodeOf(end) : hasJobs ? `${end.name}, job ${end.job}` : end.name);

/** Draws one side's boxes. Returns the height of each end, and that of the whole. */
function drawSide(svg, flows, side, x, width, hasJobs) {
  const ends = new Map(flows.map((flow) => [key(flow[side]), flow[side]]));
  const nodes = new Map();
  for (const id of [...ends.keys()].sort((a, b) => a.localeCompare(b, "en", { numeric: true }))) {
    const end = ends.get(id);
    nodes.set(end.node, [...(nodes.get(end.node) ?? []), end]);
  }
  const heights = new Map();
  // In a narrow box the rate goes under the name.
  const isNarrow = width < 260;
  const [letters, rows] = [Math.floor((width - (isNarrow ? 14 : 90)) / 7), isNarrow ? 1.7 : 1];
  shape(svg, "text", { x, y: ROW / 2, class: "node" }, side === "from" ? "From" : "To");
  let y = ROW;
  for (const members of nodes.values()) {
    const hasTitle = members[0].name !== null;
    shape(svg, "rect", { x, y, width, height: (members.length * rows + hasTitle) * ROW + 4, rx: 6 });
    y += 2;
    if (hasTitle) {
      const title = short(nodeOf(members[0]), letters);
      shape(svg, "text", { x: x + 10, y: y + ROW / 2, class: "node" }, title);
      y += ROW;
    }
    for (const end of members) {
      const own = flows.filter((flow) => key(flow[side]) === key(end));
      const middle = y + ROW / 2;
      shape(svg, "text", { x: x + 10, y: middle }, short(nameOf(end, hasJobs), letters));
      const total = rate(sum(own, (flow) => flow.bytes_per_second));
      shape(svg, "text", { x: x + width - 10, y: middle + (rows - 1) * ROW, "text-anchor": "end" }, total);
      heights.set(key(end), middle);
      y += rows * ROW;
    }
    y += GAP;
  }
  return [heights, y];
}

export function drawTransfers(state) {
  const entry = ([transport, total]) => {
    const now = rate(state.bytes_per_second[transport]);
    return paint(element("span", `${transport}: ${now}, ${bytes(total)} in all`), transport);
  };
  const legend = Object.entries(state.counts.received_bytes).map(entry);
  document.getElementById("legend").replaceChildren(...legend);

  const all = state[document.getElementById("ends").value];
  const flows = all.busiest.slice(0, FLOW_LIMIT);
  const cut = `The busiest ${flows.length} of ${count(all.count, "flow")}.`;
  const note = all.count > flows.length ? cut : "";
  document.getElementById("picture-note").textContent =
    flows.length ? note : "No tensors have moved between live processes.";

  const svg = document.getElementById("picture");
  svg.replaceChildren();
  if (!flows.length) return svg.setAttribute("height", 0);
  const width = svg.clientWidth - 1;
  const box = Math.min(300, width * 0.45);
  const hasJobs = state.jobs.filter((job) => !job.has_ended).length > 1;
  const [from, leftHeight] = drawSide(svg, flows, "from", 0.5, box, hasJobs);
  const [to, rightHeight] = drawSide(svg, flows, "to", width - box, box, hasJobs);
  svg.setAttribute("height", Math.max(leftHeight, rightHeight));
  const fastest = flows[0].bytes_per_second || 1;
  for (const flow of flows) {
    const [start, end] = [from.get(key(flow.from)), to.get(key(flow.to))];
    // Each transport of one pair takes a curve of its own.
    const isTwin = (other) => key(other.from) === key(flow.from) && key(other.to) === key(flow.to);
    const bend = 14 * flows.filter((other) => isTwin(other) && other.transport < flow.transport).length;
    const path = shape(svg, "path", {
      d: `M${box} ${start} C${width / 2} ${start + bend} ${width / 2} ${end + bend} ${width - box} ${end}`,
      "stroke-width": 1.5 + 8 * Math.sqrt(flow.bytes_per_second / fastest),
      class: flow.bytes_per_second > 0 ? "moving" : "idle",
    });
    const ends = [flow.from, flow.to].map((each) => nameOf(each, hasJobs)).join(" to ");
    const amounts = `${rate(flow.bytes_per_second)}, ${bytes(flow.len_bytes)} in all`;
    shape(paint(path, flow.transport), "title", {}, `${ends} by ${flow.transport}: ${amounts}`);
  }
}
