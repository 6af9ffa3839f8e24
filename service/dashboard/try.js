// The Try page: search images, and show their detections.

import { addListener, formatCount, getElement, html, replaceKeepingFocus, withoutRepeats } from "./dom.js";
import { showDownloads } from "./downloads.js";
import {
  getReadOptions, getResult, getSelectedImage, hiddenLabels, images, listDetectionsAboveMinScore,
  listVisibleDetections, postImages, setLabelVisibility,
} from "./images.js";
import { addDrawnBox, showExamples } from "./teaching.js";
import { Viewer } from "./viewer.js";

const viewer = new Viewer(getElement("viewer"), addDrawnBox);
let latestSearch, latestStats;
let wasEditedHere = false;

const isSameFile = (a, b) => a.name === b.name && a.size === b.size && a.lastModified === b.lastModified;
const searchAgain = () => detectImages(false);

export function refreshPage(stats) {
  const isNewStore = latestStats && latestStats.store_id !== stats.store_id;
  latestStats = stats;
  if (wasEditedHere || isNewStore) searchAgain();
  wasEditedHere = false;
  showOutdatedNote();
}

function showOutdatedNote() {
  getElement("outdated").hidden = !(getSelectedImage()?.response?.vocabulary_version < latestStats?.vocabulary_version);
}

/** Replaces the open images, except those with drawn boxes. */
async function openFiles(files) {
  if (!files.length) return;
  discardPreviews();
  const annotated = images.filter(({ drawnBoxes }) => drawnBoxes.length);
  const opened = files.map((file) => annotated.find((image) => isSameFile(image.file, file)) ?? { file, drawnBoxes: [] });
  images.splice(0, Infinity, ...new Set([...opened, ...annotated]));
  hiddenLabels.clear();
  getElement("chosen").replaceChildren(...images.map(({ file }) => html("option", {}, file.name)));
  getElement("chosen-field").hidden = false;
  await detectImages(getElement("learn").checked);
}

function discardPreviews() {
  for (const image of images) {
    URL.revokeObjectURL(image.preview);
    image.preview = image.previewError = null;
  }
}

/**
 * Requests the slider's minimum as `min_score`, so that moving the slider needs no request.
 * Without learning, every image is searched with the first one's vocabulary version.
 */
async function detectImages(learn) {
  if (!images.length) return;
  const searchToken = (latestSearch = {});
  const readOptions = getReadOptions();
  const query = { ...readOptions, learn, min_score: getElement("score").min };
  for (const image of images) Object.assign(image, { readOptions, response: null, errorMessage: null });
  showResults();
  for (const [index, image] of images.entries()) {
    getElement("progress").textContent = `Searching ${index + 1} of ${images.length}…`;
    const outcome = await postImages("detect", [image], query).then(
      async (response) => ({ response: await response.json() }),
    ).catch((error) => ({ errorMessage: error.message }));
    if (latestSearch !== searchToken) return;
    Object.assign(image, outcome);
    if (!learn) query.vocabulary_version ??= image.response?.vocabulary_version;
    await showSelectedImage();
    if (latestSearch !== searchToken) return;
  }
  const failedCount = images.filter((image) => image.errorMessage).length;
  const summary = `Searched ${formatCount(images.length - failedCount, "image")}`;
  getElement("progress").textContent = summary + (failedCount ? `; ${failedCount} failed` : "");
}

async function showSelectedImage() {
  const image = getSelectedImage();
  showResults();
  if (!getResult(image) || image.preview || image.previewError) return;
  const { readOptions } = image;
  const outcome = await postImages("preview", [image], readOptions).then(
    async (response) => ({ preview: URL.createObjectURL(await response.blob()) }),
  ).catch((error) => ({ previewError: `No preview: ${error.message}` }));
  if (readOptions === image.readOptions) Object.assign(image, outcome);
  showResults();
}

function showResults() {
  const image = getSelectedImage();
  const result = getResult(image);
  const failures = images.filter(({ errorMessage }) => errorMessage);
  getElement("failures").replaceChildren(...failures.map(({ file, errorMessage }) => html("li", {}, html("bdi", {}, file.name), `: ${errorMessage.replace(`${file.name}: `, "")}`)));
  const warnings = [image.previewError, ...(result?.warnings ?? [])].filter(Boolean);
  getElement("warnings").replaceChildren(...warnings.map((warning) => html("li", {}, warning)));
  // While an image is searched again, its preview and the panels stay, without the old detections.
  const hasContent = Boolean(result || (image.preview && !image.errorMessage));
  for (const id of ["results", "zoom"]) getElement(id).hidden = !hasContent;
  getElement("teach").hidden = !hasContent && !images.some(({ drawnBoxes }) => drawnBoxes.length);
  getElement("drop-hint").hidden = hasContent;
  if (result || !hasContent) viewer.showImage((result && image.preview) || "", result?.width ?? 1, result?.height ?? 1);
  showOutdatedNote();
  showCounts();
}

function showCounts() {
  getElement("score-value").value = getElement("score").valueAsNumber.toFixed(2);
  const groups = [...Map.groupBy(listDetectionsAboveMinScore(getSelectedImage()), ({ label }) => label)];
  groups.sort(([a, first], [b, second]) => (a === "unknown") - (b === "unknown") || second.length - first.length);
  const rows = groups.map(([label, detections]) => {
    const onchange = ({ target }) => {
      setLabelVisibility(label, target.checked);
      showCounts();
    };
    const { status } = detections[0];
    const toggle = html("input", { type: "checkbox", checked: !hiddenLabels.has(label), onchange });
    const swatch = html("span", { class: `swatch ${status}` });
    const note = status === "discovered" && html("span", { class: "badge" }, "discovered");
    const count = html("b", {}, detections.length);
    return html("li", {}, html("label", {}, toggle, swatch, html("bdi", {}, label), note, count));
  });
  const placeholder = html("li", {}, getResult(getSelectedImage()) ? "Nothing found" : "Searching…");
  replaceKeepingFocus(getElement("counts"), rows.length ? rows : [placeholder]);
  showDownloads(searchAgain);
  showBoxes();
}

function showBoxes() {
  viewer.showBoxes(listVisibleDetections(getSelectedImage()), getSelectedImage()?.drawnBoxes ?? []);
  showExamples();
}

function reloadImages() {
  discardPreviews();
  return searchAgain();
}

addListener("files", "change", ({ target }) => {
  const files = [...target.files];
  target.value = ""; // so that choosing the same file fires `change` again
  return openFiles(files);
});
addListener("drop-hint", "click", () => getElement("files").click());
addListener("try-page", "dragover", (event) => event.preventDefault());
addListener("try-page", "drop", (event) => (event.preventDefault(), openFiles([...event.dataTransfer.files])));
addListener("chosen", "change", showSelectedImage);
addListener("learn", "change", ({ target }) => target.checked && detectImages(true));
addListener("search-again", "click", withoutRepeats(searchAgain));
addListener("gsd", "change", reloadImages);
addListener("bands", "change", reloadImages);
addListener("score", "input", showCounts);
addListener("scope", "change", showCounts);
addListener("zoom-in", "click", () => viewer.zoom(1.5));
addListener("zoom-out", "click", () => viewer.zoom(1 / 1.5));
addListener("zoom-fit", "click", () => viewer.fit());
addListener("drawing", "change", ({ target }) => viewer.element.classList.toggle("drawing", target.checked));
addEventListener("exampleschange", showBoxes);
addEventListener("vocabularychange", ({ detail }) => (wasEditedHere ||= detail.changed));
