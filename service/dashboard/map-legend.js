// The Map page's totals, class and change filters, and downloads. All are computed from the drawn layer.

import { sendRequest } from "./api.js";
import { createButton, formatCount, getElement, html, replaceKeepingFocus, saveBlob, setText } from "./dom.js";
import { CHANGE_COLOURS, CHANGE_KINDS, getClassColour } from "./map-layer.js";

const FORMATS = [
  { format: "geojson", label: "GeoJSON", extension: "geojson", needsCrs: true },
  { format: "gpkg", label: "GeoPackage", extension: "gpkg", needsCrs: true },
  { format: "parquet", label: "GeoParquet", extension: "parquet", needsCrs: true },
  { format: "csv", label: "CSV", extension: "csv" },
  { format: "coco", label: "COCO", extension: "coco.json" },
];

export const hiddenClassIds = new Set(), hiddenChanges = new Set();
/** The arguments of the last `showLegend`. */
let shown = {};

const downloadButtons = FORMATS.map((format) => createButton(format.label, () => downloadLayer(format)));
getElement("map-downloads").append(...downloadButtons);
const isViewScope = () => getElement("map-scope").value === "view";

/** `source` is { collection, path, query, isWindowed }: the request that returned `layer`, which may be null. */
export function showLegend(layer, source, window) {
  shown = { layer, source, window };
  const countBy = (getKey) => [...(layer?.countBy(getKey, window) ?? [])];
  // Each list's counts follow the other's filter, and keep a row for whatever that filter hides.
  const buildRows = (keys, getKey, describeKey) => {
    const counts = new Map(countBy(getKey));
    return keys.map((key) => ({ key, inView: 0, total: 0, ...counts.get(key), ...describeKey(key) }));
  };
  const classRows = buildRows(
    Object.keys(layer?.labels ?? {}).map(Number),
    (index) => (hiddenChanges.has(layer.changes?.[index]) ? null : layer.classIds[index]),
    (id) => ({ label: layer.labels[id], colour: !layer.changes && getClassColour(id) }),
  ).sort((a, b) => !a.key - !b.key || a.label.localeCompare(b.label));
  const changeRows = !layer?.changes ? [] : buildRows(
    [...CHANGE_KINDS.keys()],
    (index) => (hiddenClassIds.has(layer.classIds[index]) ? null : layer.changes[index]),
    (index) => ({ label: CHANGE_KINDS[index], colour: CHANGE_COLOURS[index] }),
  );
  showRows(getElement("map-classes"), classRows, hiddenClassIds);
  showRows(getElement("map-changes"), changeRows, hiddenChanges);
  if (!layer || layer.isOverLimit) return showDownloads(0, "Downloads wait for the detections to be drawn.");
  const [inView, total] = ["inView", "total"].map((name) => classRows.reduce((sum, row) => sum + (hiddenClassIds.has(row.key) ? 0 : row[name]), 0));
  setText(getElement("map-status"), `${formatCount(inView, "detection")} in view${source.isWindowed ? "" : `, of ${total.toLocaleString()}`}`);
  getElement("map-scope").disabled = source.isWindowed;
  if (source.isWindowed) getElement("map-scope").value = "view";
  const count = isViewScope() ? inView : total;
  const crsNote = source.query.image_id ? " GeoJSON, GeoPackage and GeoParquet need a georeference, which this image lacks." : "";
  showDownloads(count, `A download holds ${formatCount(count, "detection")}.${crsNote}`);
}

/** While the keys and labels are the same, only the counts are replaced, so a click is never lost. */
function showRows(list, rows, hiddenKeys) {
  const signature = JSON.stringify(rows.map(({ key, label, colour }) => [key, label, colour, hiddenKeys.has(key)]));
  if (list.signature !== signature) replaceKeepingFocus(list, rows.map((row) => createRow(row, hiddenKeys)));
  list.signature = signature;
  for (const [index, { inView, total }] of rows.entries()) {
    const suffix = shown.source.isWindowed ? "" : ` of ${total.toLocaleString()}`;
    list.children[index].querySelector(".total").replaceChildren(html("b", {}, inView.toLocaleString()), suffix);
  }
}

function createRow({ key, label, colour }, hiddenKeys) {
  const onchange = ({ target }) => {
    hiddenKeys[target.checked ? "delete" : "add"](key);
    dispatchEvent(new Event("legendchange"));
  };
  const swatch = colour && html("span", { class: "swatch" });
  if (swatch) swatch.style.setProperty("--colour", colour);
  const toggle = html("input", { type: "checkbox", checked: !hiddenKeys.has(key), onchange });
  return html("li", {}, html("label", {}, toggle, swatch, html("bdi", {}, label), " ", html("span", { class: "total" })));
}

function showDownloads(count, note) {
  for (const [index, { needsCrs }] of FORMATS.entries()) downloadButtons[index].disabled = !count || Boolean(needsCrs && shown.source.query.image_id);
  getElement("map-download-note").textContent = note;
}

async function downloadLayer({ format, extension }) {
  const { layer, source, window } = shown;
  const query = {
    ...source.query,
    format,
    digest: layer.digest,
    hidden_class_id: [...hiddenClassIds],
    hidden_change: [...hiddenChanges].map((index) => CHANGE_KINDS[index]),
    window: isViewScope() ? window : [],
  };
  try {
    const response = await sendRequest("GET", `map/${source.path}/download`, { query });
    const stem = [source.collection, source.query.before, source.query.datetime, layer.changes ? "changes" : "detections"].filter(Boolean).join("-");
    saveBlob(await response.blob(), `${stem}.${extension}`);
  } catch (error) {
    if (error.status === 409) dispatchEvent(new Event("catalogchange"));
    throw error;
  }
}
