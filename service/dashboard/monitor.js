// The Monitor page.

import { getJson } from "./api.js";
import { createChart } from "./chart.js";
import { getElement, html, formatCount, formatTimestamp } from "./dom.js";

const [MIN_SPAN_SECONDS, MAX_SPAN_SECONDS] = [120, 1800];
const formatNumber = (value) => value.toLocaleString([], { maximumFractionDigits: 1 });
const formatPercent = (value) => `${Math.round(100 * value)}%`;
const formatSeconds = (value) => (value < 1 ? `${Math.round(1000 * value)} ms` : `${formatNumber(value)} s`);
const CHARTS = [
  { title: "Per second", series: { tiles_a_second: "images", slices_a_second: "slices" }, format: formatNumber, minAxisLimit: 2 },
  { title: "Latency", series: { latency_p50: "p50", latency_p95: "p95" }, format: formatSeconds, minAxisLimit: 0.1 },
  { title: "Batch fill", series: { batch_fill: "" }, format: formatPercent, minAxisLimit: 1 },
  { title: "Requests in the queue", series: { queue: "" }, format: formatNumber, minAxisLimit: 4 },
  { title: "Sightings pending", series: { pending: "" }, format: formatNumber, minAxisLimit: 10 },
  { title: "Sightings waiting for a class", series: { waiting: "" }, format: formatNumber, minAxisLimit: 10 },
  { title: "Unknown share of detections", series: { unknown_share: "" }, format: formatPercent, minAxisLimit: 1 },
  { title: "Added classes", series: { added_classes: "" }, format: formatNumber, minAxisLimit: 4 },
];
const CAP_LABELS = {
  pending: "Sightings pending",
  buffer_bytes: "Bytes pending",
  waiting: "Sightings waiting",
  crops: "Stored crops",
  classes_a_day: "New classes in 24 hours",
};
let samples = [];

export async function refreshPage(stats) {
  const [newSamples, changes] = await Promise.all([
    getJson("stats/timeline", { after: samples.at(-1)?.time }),
    getJson("vocabulary/changes", { growth: false }),
  ]);
  samples.push(...newSamples.filter(({ time }) => time > (samples.at(-1)?.time ?? 0)));
  const end = samples.at(-1)?.time ?? Date.now() / 1000;
  samples = samples.filter(({ time }) => time > end - MAX_SPAN_SECONDS);
  const start = Math.min(samples[0]?.time ?? end, end - MIN_SPAN_SECONDS);
  const marks = changes
    .map(({ created_at, summary }) => ({ time: Date.parse(created_at) / 1000, summary }))
    .filter(({ time }) => start <= time && time <= end);
  getElement("charts").replaceChildren(...CHARTS.map((spec) => createChart(spec, samples, marks, [start, end])));
  showFacts(stats);
  showCaps(stats.caps);
}

function showFacts({ worker, model, inference, requests, catalog, training }) {
  const { reembedding } = worker;
  const lastSeen = worker.last_seen ? `last seen ${formatTimestamp(worker.last_seen)}` : "never seen";
  const facts = [
    ["Worker", worker.healthy ? "Healthy" : `Unhealthy: ${worker.error} (${lastSeen})`, worker.healthy ? "good" : "bad"],
    reembedding && ["Re-embedding", `${formatNumber(reembedding.done)} of ${formatNumber(reembedding.total)} sightings`, "warning"],
    ["Model", model],
    ["Runs on", `${inference.device}, ${inference.runtime}`],
    ["Images answered", formatNumber(inference.images)],
    ["Requests refused", formatNumber(requests.refused), requests.refused > 0 && "bad"],
    ["Objects learned", formatNumber(worker.learned)],
    ["Classes awaiting training", formatNumber(training.pending), training.pending > 0 && "warning"],
    training.failed > 0 && ["Classes whose training failed", formatNumber(training.failed), "bad"],
    ["Adapted classes", formatNumber(training.adapted_classes)],
    ["Stored detections, of any score", `${formatNumber(catalog.detections)} in ${formatCount(catalog.collections, "collection")}`],
    catalog.relabelling_pending > 0 && ["Relabelling", `${formatNumber(catalog.relabelling_pending)} pending`, "warning"],
  ].filter(Boolean);
  getElement("facts").replaceChildren(
    ...facts.map(([name, value, className]) => html("div", {}, html("dt", {}, name), html("dd", { class: className }, value))),
  );
}

function showCaps(caps) {
  const rows = Object.entries(caps).map(([name, { used, limit, dropped }]) =>
    html("tr", {}, html("td", {}, CAP_LABELS[name] ?? name), [used, limit, dropped].map((value) => html("td", {}, formatNumber(value)))),
  );
  getElement("caps").replaceChildren(...rows);
}
