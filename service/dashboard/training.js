// A class's training state, for its card and the Review page; and the search of stored imagery that follows it.

import { getJson, sendRequest } from "./api.js";
import { createCrop } from "./detection.js";
import { createButton, createField, formatCount, html, showFormDialog, showToast } from "./dom.js";

const MAX_SHOWN_EXAMPLES = 8;
const STATES = {
  pending: ["Training…", "warning"],
  trained: ["Trained", "good"],
  waiting: ["Not trained yet", "warning"],
  refused: ["Training did not improve it", "warning"],
  failed: ["Training failed", "bad"],
  rolled_back: ["Training was rolled back", "quiet"],
};

/** Returns the elements that describe `training`, a class's field of that name. */
export function describeTraining(training) {
  if (!training) return [];
  const { state, detail, example_count, undetected, undetected_count } = training;
  const [title, style] = STATES[state] ?? [state, "quiet"];
  const examples = undetected.slice(0, MAX_SHOWN_EXAMPLES).map(({ crop, filename, box }) =>
    html("li", { title: box.map(Math.round).join(", ") }, createCrop(crop.slice(1)), html("bdi", {}, filename ?? "Unnamed")),
  );
  return [
    html("p", {}, html("b", { class: style }, title), ` · ${formatCount(example_count, "example")}`, detail ? `. ${detail[0].toUpperCase()}${detail.slice(1)}` : null),
    undetected_count > 0 && html("p", { class: "warning" }, `Still not detected: ${formatCount(undetected_count, "example")}`),
    undetected_count > 0 && html("ul", { class: "undetected", "aria-label": "Examples that are still not detected" }, examples),
  ].filter(Boolean);
}

/** Starts a job for each of the collections `names`. Repeating it returns the open job. */
export async function searchCollections(names) {
  for (const name of names) await sendRequest("POST", `collections/${encodeURIComponent(name)}/search`);
  showToast(html("span", {}, `Searching ${names.length > 1 ? `${names.length} collections` : names[0]} again`), html("a", { href: "#jobs" }, "Progress"));
}

/** Asks which collection to search only if several keep imagery. */
async function searchStoredImagery() {
  const names = (await getJson("map")).collections.filter(({ imagery_bytes }) => imagery_bytes).map(({ name }) => name);
  if (!names.length) throw new Error("No collection keeps imagery. Send the files again on the Jobs page.");
  if (names.length === 1) return searchCollections(names);
  const select = html("select", {}, html("option", { value: "" }, "All collections"), names.map((value) => html("option", { value }, value)));
  const submit = () => searchCollections(select.value ? [select.value] : names);
  return showFormDialog("Search stored imagery", "Search", createField("Collection", select), submit, { canCancelSubmit: false });
}

export const createSearchButton = () => createButton("Search stored imagery", searchStoredImagery);
