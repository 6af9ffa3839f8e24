// The Jobs page: the server's jobs, newest first.

import { getJson, sendRequest } from "./api.js";
import {
  addListener, createButton, formatBytes, formatCount, formatTimestamp, getElement, html, removeKeepingFocus,
  showFormDialog, withoutRepeats,
} from "./dom.js";
import "./job-form.js";
import { describeFiles } from "./uploads.js";

const PAGE_SIZE = 50, MAX_LIMIT = 1000, MAX_NAMED_LABELS = 5;
const rowsById = new Map();
let limit = PAGE_SIZE;
let latestRequest;

const isOpen = ({ status }) => status === "queued" || status === "running";

export async function refreshPage() {
  const request = (latestRequest = {});
  const [jobs, summary] = await Promise.all([getJson("jobs", { limit }), getJson("map")]);
  if (request !== latestRequest) return;
  const names = summary.collections.map(({ name }) => name);
  showJobs(jobs.reverse(), new Set(names));
  const suggestions = getElement("collection-names");
  if (names.join("/") !== [...suggestions.options].map(({ value }) => value).join("/")) {
    suggestions.replaceChildren(...names.map((value) => html("option", { value })));
  }
  getElement("imagery-usage").textContent =
    `Anyone who can read this service can see it, until you delete it on the Map page. ${formatBytes(summary.imagery_bytes)} of ${formatBytes(summary.max_imagery_bytes)} is used.`;
}

/** Updates the rows in place, so that a refresh neither moves the focus nor swallows a click. */
function showJobs(jobs, collectionNames) {
  const ids = new Set(jobs.map(({ id }) => id));
  for (const [id, row] of rowsById) {
    if (!ids.has(id) && rowsById.delete(id)) removeKeepingFocus(row.element);
  }
  for (const [index, job] of jobs.entries()) {
    if (!rowsById.has(job.id)) {
      rowsById.set(job.id, createRow(job));
      getElement("jobs").insertBefore(rowsById.get(job.id).element, getElement("jobs").children[index] ?? null);
    }
    rowsById.get(job.id).update(job, collectionNames.has(job.options.collection));
  }
  getElement("no-jobs").hidden = jobs.length > 0 || getElement("uploads").childElementCount > 0;
  getElement("more-jobs").hidden = jobs.length < limit || limit === MAX_LIMIT;
}

function createRow({ id, filenames, options, created_at, search }) {
  const name = search ? "Stored imagery" : describeFiles(filenames);
  const [badge, percentage, counts, problems] = [html("span"), html("span", { class: "quiet" }), html("p"), html("ul")];
  const progress = html("progress", { "aria-label": "Search progress" });
  const mapLink = html("a", {}, "Open on the map");
  const cancel = createButton("Cancel", async () => (await sendRequest("POST", `jobs/${id}/cancel`), refreshPage()));
  const remove = createButton("Remove", () => removeJob(id, name, options.collection, search));
  const facts = [options.collection ?? "No collection", options.datetime && `taken ${options.datetime.slice(0, 10)}`, `submitted ${formatTimestamp(created_at)}`];
  const element = html("li", { class: "panel job" },
    html("div", { class: "row" }, html("h3", {}, html("bdi", {}, name)), badge),
    html("p", { class: "quiet" }, facts.filter(Boolean).join(" · ")),
    counts, problems,
    html("div", { class: "row" }, progress, percentage, html("span", { class: "row actions" }, mapLink, cancel, remove)),
  );
  function update(job, hasCollection) {
    const hadFocus = document.activeElement === cancel;
    Object.assign(badge, { className: `badge ${job.status}`, textContent: job.status });
    [progress.value, percentage.textContent] = [job.progress, `${Math.floor(job.progress * 100)}%`];
    counts.textContent = [job.search && describeSearch(job.search), describeCounts(job)].filter(Boolean).join(" ");
    const messages = [["bad", job.error], ...job.image.warnings.map((warning) => ["warning", warning])].filter(([, text]) => text);
    problems.replaceChildren(...messages.map(([style, text]) => html("li", { class: style }, text)));
    mapLink.hidden = !(hasCollection && (search || job.image.image_id));
    mapLink.href = `#map?${new URLSearchParams({ collection: options.collection, image: job.image.image_id ?? "" })}`;
    [cancel.hidden, remove.hidden] = [!isOpen(job), isOpen(job)];
    if (hadFocus && cancel.hidden) remove.focus({ preventScroll: true });
  }
  return { element, update };
}

function describeSearch({ image_count, searched_count, unchanged_count, not_kept_count, other_weights_count }) {
  const others = Object.entries({ "up to date already": unchanged_count, skipped: not_kept_count + other_weights_count });
  const parts = others.filter(([, count]) => count).map(([outcome, count]) => `, ${count.toLocaleString()} ${outcome}`);
  return `${searched_count.toLocaleString()} of ${formatCount(image_count, "image")} searched again${parts.join("")}.`;
}

function describeCounts({ counts, status, search }) {
  const entries = Object.entries(counts).sort(([, a], [, b]) => b - a);
  if (!entries.length) return status === "done" && search?.searched_count !== 0 ? "No detections" : "";
  const sumCounts = (part) => part.reduce((sum, [, count]) => sum + count, 0);
  const parts = entries.slice(0, MAX_NAMED_LABELS).map(([label, count]) => `${label} ${count.toLocaleString()}`);
  if (entries.length > MAX_NAMED_LABELS) parts.push(`others ${sumCounts(entries.slice(MAX_NAMED_LABELS)).toLocaleString()}`);
  return `${formatCount(sumCounts(entries), "detection")}${status === "done" ? "" : " so far"}: ${parts.join(", ")}`;
}

async function removeJob(id, name, collection, search) {
  const note = collection ? `${search ? "" : "Its uploaded scene is deleted. "}The collection ${collection} keeps what was stored.` : "Its scene and its results are deleted.";
  const submit = () => sendRequest("DELETE", `jobs/${id}`);
  if (await showFormDialog(`Remove the job of ${name}?`, "Remove", html("p", {}, note), submit, { canCancelSubmit: false })) await refreshPage();
}

addListener("more-jobs", "click", withoutRepeats(() => ((limit = Math.min(2 * limit, MAX_LIMIT)), refreshPage())));
