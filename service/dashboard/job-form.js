// The Jobs page's form: choose files, and queue their uploads.

import { addListener, createButton, formatBytes, formatCount, getElement, html, replaceKeepingFocus } from "./dom.js";
import { queueUploads } from "./uploads.js";

/** A directory's other files, and these, are skipped. Any other chosen file is validated by the server. */
const IMAGE_NAME = /\.(jpe?g|jpe|jfif|png|g?tiff?|geotiff|webp|jp2|j2k|bmp|ni?tf|img)$/i;
const SIDECAR_NAME = /\.(tfw|jgw|pgw|j2w|wld|prj|xml|ovr|msk|aux)$/i;
const MAX_LISTED_FILES = 100, MAX_NAMED_SKIPS = 5;

/** Each is { file, path }, by a key that is equal for the same file. */
const stagedFiles = new Map();
let skippedPaths = [];

function stageFiles(entries) {
  skippedPaths = [];
  for (const { file, path } of entries.toSorted((a, b) => a.path.localeCompare(b.path, [], { numeric: true }))) {
    const isImage = path.includes("/") ? IMAGE_NAME.test(path) && !file.name.startsWith(".") : !SIDECAR_NAME.test(path);
    if (isImage) stagedFiles.set(`${path}/${file.size}/${file.lastModified}`, { file, path });
    else skippedPaths.push(path);
  }
  const [first] = stagedFiles.values();
  if (first) getElement("job-collection").value ||= first.path.replace(/\/.*|\.[^./]*$/s, "").slice(0, 128).trim();
  showStagedFiles();
}

function showStagedFiles() {
  const rows = [...stagedFiles].slice(0, MAX_LISTED_FILES).map(([key, { path }]) => {
    const removeFile = () => (stagedFiles.delete(key), showStagedFiles());
    return html("li", {}, html("bdi", {}, path), createButton("Remove", removeFile, { class: "link", "aria-label": `Remove ${path}` }));
  });
  if (stagedFiles.size > rows.length) rows.push(html("li", { class: "quiet" }, `and ${(stagedFiles.size - rows.length).toLocaleString()} more`));
  replaceKeepingFocus(getElement("staged-files"), rows);
  const byteCount = [...stagedFiles.values()].reduce((sum, { file }) => sum + file.size, 0);
  getElement("staged-summary").textContent = stagedFiles.size ? `${formatCount(stagedFiles.size, "file")}, ${formatBytes(byteCount)}` : "";
  const notes = [
    `Skipped ${formatCount(skippedPaths.length, "file")} of other types: ${skippedPaths.slice(0, MAX_NAMED_SKIPS).join(", ")}${skippedPaths.length > MAX_NAMED_SKIPS ? "…" : "."}`,
    skippedPaths.some((path) => SIDECAR_NAME.test(path)) ? "A georeference in a sidecar file is not read; convert such an image to a GeoTIFF." : "",
  ];
  getElement("skipped-files").textContent = skippedPaths.length ? notes.join(" ") : "";
  getElement("job-submit").disabled = getElement("job-clear").disabled = !stagedFiles.size;
}

function clearStagedFiles() {
  stagedFiles.clear();
  stageFiles([]);
  getElement("choose-job-files").focus({ preventScroll: true });
}

/** Lists the files under a dropped entry. One that cannot be read has no `file`. */
async function listEntryFiles(entry) {
  const path = entry.fullPath.slice(1);
  const callAsync = (target, method) => new Promise((resolve, reject) => target[method](resolve, reject));
  try {
    if (entry.isFile) return [{ file: await callAsync(entry, "file"), path }];
    const reader = entry.createReader(), children = [];
    for (let batch; (batch = await callAsync(reader, "readEntries")).length; ) children.push(...batch);
    return (await Promise.all(children.map(listEntryFiles))).flat();
  } catch {
    return [{ path }];
  }
}

async function stageDroppedItems(event) {
  event.preventDefault();
  // The items are valid only until the first `await`.
  const listings = [...event.dataTransfer.items].filter(({ kind }) => kind === "file").map((item) => {
    const entry = item.webkitGetAsEntry(), file = item.getAsFile();
    return entry?.isDirectory ? listEntryFiles(entry) : [{ file, path: file.name }];
  });
  const entries = (await Promise.all(listings)).flat();
  stageFiles(entries.filter(({ file }) => file));
  const unreadable = entries.filter(({ file }) => !file);
  if (unreadable.length) throw new Error(`Cannot read ${unreadable.slice(0, MAX_NAMED_SKIPS).map(({ path }) => path).join(", ")}.`);
}

function submitStagedFiles(event) {
  event.preventDefault();
  const getValue = (id) => getElement(id).value.trim();
  const query = {
    collection: getValue("job-collection"),
    datetime: getValue("job-date"),
    keep_imagery: getElement("job-keep").checked,
    learn: getElement("job-learn").checked,
    gsd: getValue("job-gsd"),
    bands: getValue("job-bands").replaceAll(" ", ""),
  };
  if (!query.collection) throw new Error("Give the collection a name.");
  const entries = [...stagedFiles.values()];
  if (!entries.length) return;
  queueUploads(getElement("job-mosaic").checked ? [entries] : entries.map((entry) => [entry]), query);
  clearStagedFiles();
}

for (const kind of ["files", "directory"]) {
  addListener(`choose-job-${kind}`, "click", () => getElement(`job-${kind}`).click());
  addListener(`job-${kind}`, "change", ({ target }) => {
    const entries = [...target.files].map((file) => ({ file, path: file.webkitRelativePath || file.name }));
    target.value = ""; // so that choosing the same file fires `change` again
    stageFiles(entries);
  });
}
addListener("jobs-page", "dragover", (event) => event.preventDefault());
addListener("jobs-page", "drop", stageDroppedItems);
addListener("job-form", "submit", submitStagedFiles);
addListener("job-clear", "click", clearStagedFiles);
addEventListener("uploadreturn", ({ detail }) => stageFiles(detail));
addEventListener("beforeunload", (event) => stagedFiles.size && event.preventDefault());
