// The Map page: keeps the imagery, the layer and the legend in step with the controls and the catalog.

import { getJson, queryJson, sendRequest } from "./api.js";
import { addListener, formatBytes, formatCount, getElement, html, setOptions, setText, showFormDialog, withoutRepeats } from "./dom.js";
import { exportDataset } from "./dataset.js";
import { AreaList } from "./map-areas.js";
import { DetailsPopup } from "./map-details.js";
import { MapEditor } from "./map-editing.js";
import { DetectionLayer } from "./map-layer.js";
import { hiddenChanges, hiddenClassIds, showLegend } from "./map-legend.js";
import { MapScope } from "./map-scope.js";
import { MapView, windowToBbox } from "./map-view.js";
import { searchCollections } from "./training.js";

const FILTER_DELAY_MS = 250;
const view = new MapView(getElement("map-view"), { onMove: handleMove, onSelect: (id) => popup.open(id), onImageryError: showImageryError });
const editor = new MapEditor(view, () => scope, (id) => (id === popup.id ? popup.refresh() : popup.open(id)));
const areaList = new AreaList(view);
const popup = new DetailsPopup(locateDetection, (detection) => editor.createControls(detection));

/** The replies of GET /map and GET /stats, and the chosen collection's MapScope. */
let summary, stats, scope;
/** The drawn DetectionLayer; the request that returned it; and the latest request. */
let layer, layerSource, latestLoad;
let latestRefresh, fittedFrame, filterTimer;
let changeCount = 0, imageryAttempt = 0;

const getChosenCollection = () => summary.collections.find(({ name }) => name === getElement("map-collection").value);
const getIdentity = (collection) => collection && `${collection.id} ${collection.created_at}`;
const getDataKey = () => JSON.stringify([scope.collection.revision, stats.vocabulary_version, stats.catalog.relabelling_pending, changeCount]);

export async function refreshPage(latestStats = stats) {
  const token = (latestRefresh = {});
  const latestSummary = await getJson("map");
  if (token !== latestRefresh) return;
  if (scope && stats.store_id !== latestStats.store_id) clearCollection();
  [summary, stats] = [latestSummary, latestStats];
  const link = new URLSearchParams(location.hash.startsWith("#map?") ? location.hash.slice(5) : "");
  setOptions(getElement("map-collection"), summary.collections.map(({ name }) => [name, name]));
  if (summary.collections.some(({ name }) => name === link.get("collection"))) getElement("map-collection").value = link.get("collection");
  const collection = getChosenCollection();
  [getElement("no-collections").hidden, getElement("map-content").hidden] = [Boolean(collection), !collection];
  if (getIdentity(collection) !== getIdentity(scope?.collection)) clearCollection();
  if (!collection) return;
  const loaded = scope?.collection.revision === collection.revision ? scope : await MapScope.load(collection);
  if (token !== latestRefresh) return;
  scope = Object.assign(loaded, { collection });
  scope.showOptions();
  showScope(link.size ? scope.images.find(({ id }) => String(id) === link.get("image")) : undefined);
  if (!link.size) return;
  history.replaceState(null, "", "#map");
  if (link.has("detection")) popup.open(Number(link.get("detection")), { shouldMove: true });
}

function clearCollection() {
  latestLoad?.controller.abort();
  scope = layer = latestLoad = fittedFrame = undefined;
  for (const id of ["map-image", "map-date", "map-before"]) getElement(id).replaceChildren();
  for (const hiddenKeys of [hiddenClassIds, hiddenChanges]) hiddenKeys.clear();
  popup.close();
  view.cancelDrawing();
  view.showImagery(null);
  areaList.clear();
  setText(getElement("map-status"), "Loading…");
  drawLayer();
}

/** Applies the controls. With `focusImage`, it first chooses and zooms to that image. */
function showScope(focusImage) {
  if (focusImage) scope.selectImage(focusImage);
  const { collection, pixelImage, isComparing } = scope;
  view.setFrame(!pixelImage, summary.base_map_url);
  getElement("map-attribution").textContent = (view.baseMapUrl && summary.base_map_attribution) || "";
  const frame = `${pixelImage?.id} ${scope.centreLongitude}`;
  if (focusImage || (frame !== fittedFrame && scope.images.length)) {
    fittedFrame = frame;
    fitImages(focusImage ? [focusImage] : scope.listShownImages());
  }
  const imageryQuery = scope.buildQuery(isComparing && getElement("map-earlier").checked ? getElement("map-before").value : undefined);
  view.showImagery(collection.imagery_bytes ? `collections/${scope.path}/imagery` : null, imageryQuery, `${collection.imagery_bytes} ${imageryAttempt}`);
  getElement("map-imagery").textContent = collection.imagery_bytes
    ? `This collection keeps ${formatBytes(collection.imagery_bytes)} of imagery, which anyone who can read this service can see.`
    : "This collection keeps no imagery. To add it, send the files again with “Keep the imagery for the map”.";
  getElement("delete-imagery").hidden = !collection.imagery_bytes;
  getElement("add-object").hidden = getElement("add-area").hidden = isComparing;
  const { pending, adapted_classes } = stats.training;
  getElement("map-search").hidden = !(adapted_classes && collection.imagery_bytes);
  setText(getElement("map-training"), pending ? `Training ${pending} ${pending > 1 ? "classes" : "class"} from your examples and reviews…` : "");
  areaList.refresh(scope, getDataKey());
  loadLayer();
}

const fitImages = (images) => view.fitPoints(images.flatMap((image) => scope.getImageBounds(image)));

/** Loads the whole selection, so that moving needs no request. One that is too large is loaded by viewport. */
async function loadLayer() {
  const filters = {
    ...scope.buildQuery(),
    before: getElement("map-before").value,
    min_score: getElement("map-score").value,
    min_length_m: getElement("map-min-length").value,
    max_length_m: getElement("map-max-length").value,
    centre_longitude: scope.centreLongitude,
  };
  const filterKey = JSON.stringify(filters), previous = latestLoad;
  const isSameFilter = previous?.filterKey === filterKey;
  const isWindowed = isSameFilter && previous.needsWindow;
  const bbox = isWindowed ? windowToBbox(view.getWindow()) : null;
  const dataKey = getDataKey();
  // New data waits for the request in progress, or a running job would keep a large layer from ever loading.
  if (isSameFilter && previous.bbox === bbox && (previous.dataKey === dataKey || previous.isPending)) return;
  previous?.controller.abort();
  const load = (latestLoad = { filterKey, bbox, dataKey, needsWindow: isWindowed, isPending: true, controller: new AbortController() });
  if (isSameFilter && previous.dataKey !== dataKey) popup.refresh();
  if (!isSameFilter) {
    layer = undefined;
    drawLayer();
  }
  if (!isSameFilter || isWindowed) {
    setText(getElement("map-status"), "Loading…");
    showLegend(null);
  }
  const source = { collection: scope.collection.name, path: scope.path, query: { ...filters, bbox }, isWindowed };
  const { columns, error } = await queryJson(`map/${scope.path}/layer`, source.query, load.controller.signal).then((columns) => ({ columns }), (error) => ({ error }));
  if (load !== latestLoad) return;
  [load.isPending, layer, layerSource] = [false, columns && new DetectionLayer(columns), source];
  load.needsWindow ||= !scope.pixelImage && (layer ? layer.isOverLimit : scope.isComparing && error.status === 422);
  showError(error?.message);
  const pendingCount = columns?.relabelling_pending;
  getElement("map-warning").textContent = pendingCount ? `${formatCount(pendingCount, "stored detection")} may still have older labels.` : "";
  const advice = scope.pixelImage ? "Raise the lowest score" : "Zoom in";
  if (!layer || layer.isOverLimit) setText(getElement("map-status"), layer ? `${formatCount(layer.total, "detection")}: too many to draw. ${advice}.` : "");
  drawLayer();
  loadLayer();
}

function drawLayer() {
  layer?.applyFilters(hiddenClassIds, hiddenChanges);
  view.showLayer(layer, scope?.listShownImages().map((image) => scope.getImageBounds(image)) ?? [], scope?.collection.imagery_bytes > 0);
  showLegend(layer, layerSource, view.getWindow());
}

function handleMove() {
  if (latestLoad?.needsWindow) loadLayer();
  else if (layer) showLegend(layer, layerSource, view.getWindow());
}

function locateDetection(detection, shouldMove) {
  const image = detection && scope?.images.find(({ id }) => id === detection.image_id);
  if (image && shouldMove) showScope(image);
  const corners = image ? scope.getDetectionCorners(detection) : [];
  if (shouldMove) view.fitPoints(corners, scope?.pixelImage ? 13 : 19);
  view.showHighlight(corners, popup.getCoveredWidth());
}

function showError(message = "") {
  setText(getElement("map-error"), message);
  if (!message && document.activeElement === getElement("map-retry")) getElement("map-view").focus({ preventScroll: true });
  getElement("map-retry").hidden = !message;
}

function showImageryError(error) {
  showError(`Some imagery was not loaded: ${error.message}`);
}

function applyControls({ target }) {
  clearTimeout(filterTimer);
  if (target.id === "map-collection") return clearCollection(), refreshPage();
  if (!scope) return;
  if (target.tagName === "SELECT") popup.close(), view.cancelDrawing();
  scope.showOptions();
  showScope();
}

async function confirmDeletion(title, note, path) {
  const submit = () => sendRequest("DELETE", path);
  if (!(await showFormDialog(title, "Delete", html("p", {}, `${note} This cannot be undone.`), submit, { canCancelSubmit: false }))) return;
  popup.close();
  getElement("map-page").focus({ preventScroll: true });
  dispatchEvent(new Event("catalogchange"));
}

addListener("map-filters", "submit", (event) => event.preventDefault());
addListener("map-filters", "change", applyControls);
addListener("map-score", "input", (event) => {
  getElement("map-score-value").value = event.target.valueAsNumber.toFixed(2);
  clearTimeout(filterTimer);
  filterTimer = setTimeout(applyControls, FILTER_DELAY_MS, { target: event.target });
});
addListener("map-scope", "change", drawLayer);
addListener("map-fit", "click", () => scope && fitImages(scope.listShownImages()));
addListener("map-retry", "click", withoutRepeats(() => (changeCount++, imageryAttempt++, refreshPage())));
addListener("map-search", "click", withoutRepeats(() => searchCollections([scope.collection.name])));
addListener("map-export", "click", withoutRepeats(() => exportDataset(scope.collection)));
addListener("delete-imagery", "click", withoutRepeats(() =>
  confirmDeletion(`Delete the imagery of ${scope.collection.name}?`, "The detections stay, without their background and crops.", `collections/${scope.path}/imagery`)));
addListener("delete-collection", "click", withoutRepeats(() =>
  confirmDeletion(`Delete ${scope.collection.name}?`, `Its ${formatCount(scope.images.length, "image")} of every date, their detections and their reviews are deleted.`, `collections/${scope.path}`)));
addEventListener("legendchange", drawLayer);
addEventListener("catalogchange", () => changeCount++);
