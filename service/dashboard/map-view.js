// The Leaflet map. Its coordinates are those of service/map/world.py: the unit square, y downward.
// That serves both Web Mercator and the pixels of an image with no georeference.

import { sendRequest } from "./api.js";
import { html } from "./dom.js";
import { UNITS_PER_WORLD } from "./map-layer.js";
import "./vendor/leaflet/leaflet.js";

export const WORLD_PIXELS = 2 ** 20;
const TILE_SIDE = 512;
const EQUATOR_METRES = 40_075_016.686;
const MAX_MAP_ZOOM = 22, MAX_IMAGE_ZOOM = 15, MAX_BASE_MAP_ZOOM = 19;
const CLICK_TOLERANCE_PIXELS = 10, MIN_IMAGE_PIXELS = 12;

const WORLD_CRS = {
  ...L.CRS.Simple,
  projection: { ...L.Projection.LonLat, bounds: L.bounds([0, 0], [1, 1]) },
  transformation: L.transformation(256, 0, 256, 0),
  infinite: false,
  wrapLng: [0, 1],
  distance: (a, b) => (L.CRS.Simple.distance(a, b) * EQUATOR_METRES) / Math.cosh(Math.PI * (1 - 2 * a.lat)),
};

/** Returns Leaflet's [y, x]. x leaves [0, 1] to stay within 180° of `centreLongitude`. */
export function projectToWorld([longitude, latitude], centreLongitude) {
  const wrapped = longitude - 360 * Math.round((longitude - centreLongitude) / 360);
  return [0.5 - Math.asinh(Math.tan((Math.max(Math.min(latitude, 89.999), -89.999) * Math.PI) / 180)) / (2 * Math.PI), 0.5 + wrapped / 360];
}

const boundsToWindow = (bounds) =>
  [bounds.getWest(), bounds.getSouth(), bounds.getEast(), bounds.getNorth()].map((value) => Math.round(value * UNITS_PER_WORLD));

/** Returns the value of the `bbox` filter. */
export function windowToBbox(window) {
  const [x1, y1, x2, y2] = window.map((value) => value / UNITS_PER_WORLD);
  const toLatitude = (y) => (Math.atan(Math.sinh(Math.PI * (1 - 2 * y))) * 180) / Math.PI;
  const west = 360 * (x1 - Math.floor(x1)) - 180;
  return [west, toLatitude(y2), west + 360 * Math.min(x2 - x1, 1), toLatitude(y1)].join();
}

export class MapView {
  /** `onSelect` receives a detection's id, or undefined for a click on no detection. */
  constructor(element, { onMove, onSelect, onImageryError }) {
    const options = { crs: WORLD_CRS, minZoom: 1, keyboardPanDelta: 40, zoomSnap: 0.25, maxZoom: MAX_MAP_ZOOM, attributionControl: false, fadeAnimation: false, trackResize: false };
    this.map = L.map(element, options).setView([0.5, 0.5], 1);
    this.onImageryError = onImageryError;
    this.scaleControl = L.control.scale({ imperial: false });
    this.highlight = L.polygon([], { color: "#ffeb3b", weight: 4, fill: false, interactive: false }).addTo(this.map);
    this.areaOutlines = L.layerGroup().addTo(this.map);
    this.imageBounds = [];
    this.overlay = L.gridLayer({ tileSize: TILE_SIDE, noWrap: true, zIndex: 3, maxZoom: MAX_MAP_ZOOM, updateWhenZooming: false });
    Object.assign(this.overlay, { createTile: (coordinates) => this.drawOverlayTile(coordinates) }).addTo(this.map);
    const selectNearest = (point, pixels) => {
      if (this.drawing) return this.addCorner(point);
      const tolerance = (pixels * UNITS_PER_WORLD) / 256 / 2 ** this.map.getZoom();
      onSelect(this.layer?.findNearest(point.lng * UNITS_PER_WORLD, point.lat * UNITS_PER_WORLD, tolerance));
    };
    this.map.on("moveend", onMove).on("click", ({ latlng }) => selectNearest(latlng, CLICK_TOLERANCE_PIXELS));
    this.map.on("mousemove move", ({ latlng }) => this.drawing?.outline?.setBounds([this.drawing.firstCorner, latlng ?? this.map.getCenter()]));
    element.addEventListener("keydown", ({ key, target }) => {
      if (key === "Enter" && target === element) selectNearest(this.map.getCenter(), element.clientWidth / 2);
      if (key === "Escape") this.cancelDrawing();
    });
    // `trackResize` would also measure the map while its page is hidden.
    new ResizeObserver(() => element.clientWidth && this.map.invalidateSize()).observe(element);
  }

  /** The visible [x1, y1, x2, y2], in the integer units of a layer. */
  getWindow() {
    return boundsToWindow(this.map.getBounds());
  }

  /** Resolves to the window between the next two clicks, or to null if cancelled. */
  drawWindow() {
    this.cancelDrawing();
    this.map.getContainer().classList.add("drawing");
    this.map.getContainer().focus();
    return new Promise((resolve) => (this.drawing = { resolve }));
  }

  addCorner(point) {
    const { firstCorner } = this.drawing;
    if (!firstCorner) {
      this.drawing.firstCorner = point;
      this.drawing.outline = L.rectangle([point, point], { color: "#35d0ff", weight: 2, fill: false, interactive: false }).addTo(this.map);
    } else if (point.lat !== firstCorner.lat && point.lng !== firstCorner.lng) {
      this.finishDrawing(boundsToWindow(L.latLngBounds(firstCorner, point)));
    }
  }

  finishDrawing(window) {
    const { resolve, outline } = this.drawing;
    this.drawing = null;
    outline?.remove();
    this.map.getContainer().classList.remove("drawing");
    resolve(window);
  }

  cancelDrawing() {
    if (!this.drawing) return;
    this.finishDrawing(null);
    this.map.getContainer().focus({ preventScroll: true });
  }

  setFrame(isGeoreferenced, baseMapUrl) {
    this.map.options.maxZoom = isGeoreferenced ? MAX_MAP_ZOOM : MAX_IMAGE_ZOOM;
    if (isGeoreferenced !== this.isGeoreferenced) this.scaleControl[isGeoreferenced ? "addTo" : "remove"](this.map);
    this.isGeoreferenced = isGeoreferenced;
    const url = isGeoreferenced ? baseMapUrl : null;
    if (url === this.baseMapUrl) return;
    this.baseMap?.remove();
    this.baseMapUrl = url;
    this.baseMap = url && L.tileLayer(url, { zIndex: 1, maxZoom: MAX_MAP_ZOOM, maxNativeZoom: MAX_BASE_MAP_ZOOM }).addTo(this.map);
  }

  /** Marks a polygon, and pans it out from under the `coveredWidth` pixels at the right. */
  showHighlight(corners, coveredWidth) {
    this.highlight.setLatLngs(corners);
    if (corners.length && coveredWidth) this.map.panInside(this.highlight.getBounds().getCenter(), { paddingBottomRight: [coveredWidth, 0], animate: false });
  }

  showAreas(outlines) {
    const style = { color: "#35d0ff", weight: 2, dashArray: "8 6", fill: false, interactive: false, className: "labelled-area" };
    this.areaOutlines.clearLayers();
    for (const corners of outlines) L.polygon(corners, style).addTo(this.areaOutlines);
  }

  fitPoints(points, maxZoom) {
    this.map.invalidateSize();
    if (points.length) this.map.fitBounds(L.latLngBounds(points), { animate: false, maxZoom });
  }

  /** Tiles are fetched rather than linked, since an <img> cannot send the key. A null `path` shows none. */
  showImagery(path, query, revision) {
    const source = JSON.stringify([path, query]), previous = this.imagery;
    if (previous?.source === source && previous.revision === revision) return;
    const grid = L.gridLayer({ tileSize: TILE_SIDE, zIndex: 2, maxZoom: MAX_MAP_ZOOM, noWrap: !this.isGeoreferenced, updateWhenZooming: false });
    grid.createTile = (coordinates, done) => this.createImageryTile(path, query, coordinates, done);
    grid.on("tileunload", ({ tile }) => tile.controller.abort());
    // The same source stays until its new revision has loaded, so a running job does not flicker.
    previous?.outdatedGrid?.remove();
    const outdatedGrid = previous?.source === source ? previous.grid : void previous?.grid.remove();
    grid.once("load", () => outdatedGrid?.remove());
    this.imagery = { source, revision, grid, outdatedGrid };
    if (path) grid.addTo(this.map);
  }

  createImageryTile(path, query, { x, y, z }, done) {
    const tile = Object.assign(html("canvas", { width: TILE_SIDE, height: TILE_SIDE, class: "imagery" }), { controller: new AbortController() });
    const { signal } = tile.controller;
    const loadTile = async () => {
      if (x < 0 || x >= 2 ** (z - 1)) return;
      const response = await sendRequest("GET", `${path}/${z - 1}/${x}/${y}`, { query, signal: () => signal });
      if (response.status !== 204) tile.getContext("2d").drawImage(await createImageBitmap(await response.blob()), 0, 0);
    };
    loadTile().catch((error) => signal.aborted || this.onImageryError(error)).then(() => done(null, tile));
    return tile;
  }

  /** `imageBounds` are outlined if `hasImagery` is false, and where they are too small to see. */
  showLayer(layer, imageBounds, hasImagery) {
    Object.assign(this, { layer, imageBounds, hasImagery });
    this.overlay.redraw();
  }

  drawOverlayTile({ x, y, z }) {
    const side = Math.round(TILE_SIDE * devicePixelRatio), worldPixels = 256 * 2 ** z;
    const tile = html("canvas", { width: side, height: side, class: "detections" }), context = tile.getContext("2d");
    context.scale(side / TILE_SIDE, side / TILE_SIDE);
    context.strokeStyle = "#9aa6b4";
    for (const [[y1, x1], [y2, x2]] of this.imageBounds) {
      const [width, height] = [x2 - x1, y2 - y1].map((length) => length * worldPixels);
      const margin = Math.max(width, height) < MIN_IMAGE_PIXELS ? 4 : 0;
      const [left, top] = [x1 * worldPixels - x * TILE_SIDE - margin, y1 * worldPixels - y * TILE_SIDE - margin];
      const isInTile = left < TILE_SIDE && top < TILE_SIDE && left + width + 2 * margin > 0 && top + height + 2 * margin > 0;
      if (isInTile && (margin || !this.hasImagery)) context.strokeRect(left, top, width + 2 * margin, height + 2 * margin);
    }
    const unitsPerPixel = UNITS_PER_WORLD / worldPixels;
    this.layer?.draw(context, x * TILE_SIDE * unitsPerPixel, y * TILE_SIDE * unitsPerPixel, unitsPerPixel, TILE_SIDE);
    return tile;
  }
}
