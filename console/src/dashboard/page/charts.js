// The last five minutes of calls, bytes and memory.

import { bytes, shape } from "./text.js";

const SECONDS = 300;
const [WIDTH, HEIGHT] = [300, 48];

/** For each point but the first, how fast a count has grown since the one before. */
const growth = (field) => (trend) =>
  trend.slice(1).map((point, at) => [point.at, (point[field] - trend[at][field]) / (point.at - trend[at].at)]);

const CHARTS = [
  ["calls", growth("calls"), (rate) => `${Math.round(rate).toLocaleString("en")} a second`],
  ["bytes", growth("received_bytes"), (rate) => `${bytes(rate)}/s`],
  ["resident", (trend) => trend.map((point) => [point.at, point.resident_bytes]), bytes],
];

export function drawCharts({ trend }) {
  for (const [name, pointsOf, inWords] of CHARTS) {
    const points = pointsOf(trend);
    if (!points.length) continue;
    const [end, latest] = points.at(-1);
    const most = Math.max(...points.map(([, value]) => value));
    const place = ([at, value]) =>
      `${(WIDTH * (1 - (end - at) / SECONDS)).toFixed(1)},${(HEIGHT - 1 - ((HEIGHT - 2) * value) / (most || 1)).toFixed(1)}`;
    const figure = document.getElementById(`chart-${name}`);
    figure.querySelector("output").textContent = `${inWords(latest)}, at most ${inWords(most)}`;
    const svg = figure.querySelector("svg");
    svg.replaceChildren();
    shape(svg, "polyline", { points: points.map(place).join(" ") });
  }
}
