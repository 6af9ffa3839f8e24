// What the Map page shows of the catalog: a collection, and one of its dates or one image with no georeference.

import { queryJson } from "./api.js";
import { getElement, setOptions } from "./dom.js";
import { projectToWorld, WORLD_PIXELS } from "./map-view.js";

const ALL_DATES = "all", UNDATED = "undated";
const getDateValue = (image) => image.date ?? UNDATED;

export class MapScope {
  /** `collection` is an item of GET /map. */
  static async load(collection) {
    const path = encodeURIComponent(collection.name);
    return new MapScope(collection, path, await queryJson(`map/${path}/images`));
  }

  constructor(collection, path, images) {
    Object.assign(this, { collection, path, images, locatedImages: images.filter(({ envelope }) => envelope) });
    this.centreLongitude = Math.round(this.locatedImages[0]?.envelope[0] ?? 0);
  }

  /** The chosen image with no georeference; undefined on the map. */
  get pixelImage() {
    return this.images.find(({ id }) => String(id) === getElement("map-image").value);
  }

  get isComparing() {
    return Boolean(getElement("map-before").value);
  }

  /** Fills the selectors, which depend on each other in this order. */
  showOptions() {
    const pixelImages = this.images.filter(({ envelope }) => !envelope);
    const describeImage = ({ id, filename, date }) => [id, `${filename ?? `Image ${id}`}${date ? `, ${date}` : ""}`];
    setOptions(getElement("map-image"), [...(this.locatedImages.length ? [["", "The map"]] : []), ...pixelImages.map(describeImage)]);
    const values = new Set(this.locatedImages.map(getDateValue));
    const dates = [...values].filter((value) => value !== UNDATED).sort().reverse().map((date) => [date, date]);
    const otherOptions = [values.has(UNDATED) && [UNDATED, "No date"], values.size > 1 && [ALL_DATES, "All dates"]];
    setOptions(getElement("map-date"), [...dates, ...otherOptions.filter(Boolean)]);
    const chosenIndex = dates.findIndex(([date]) => date === getElement("map-date").value);
    const earlierDates = this.pixelImage || chosenIndex < 0 ? [] : dates.slice(chosenIndex + 1);
    setOptions(getElement("map-before"), [["", "None"], ...earlierDates]);
    getElement("map-before").disabled = !earlierDates.length;
    getElement("map-image-field").hidden = !pixelImages.length;
    getElement("map-date-field").hidden = Boolean(this.pixelImage) || !values.size;
    getElement("map-before-field").hidden = Boolean(this.pixelImage) || dates.length < 2;
    getElement("map-earlier-field").hidden = !this.isComparing;
  }

  /** Chooses the date or the frame that shows `image`, unless it is shown already. */
  selectImage(image) {
    const shownDates = [getElement("map-date").value, getElement("map-before").value];
    getElement("map-image").value = image.envelope ? "" : image.id;
    if (image.envelope && ![ALL_DATES, getDateValue(image)].some((value) => shownDates.includes(value))) getElement("map-date").value = getDateValue(image);
    this.showOptions();
  }

  /** The query parameters that select the images. */
  buildQuery(date = getElement("map-date").value) {
    if (this.pixelImage) return { image_id: this.pixelImage.id };
    return date === UNDATED ? { undated: true } : { datetime: date === ALL_DATES ? null : date };
  }

  listShownImages() {
    const date = getElement("map-date").value;
    return this.pixelImage ? [this.pixelImage] : this.locatedImages.filter((image) => [ALL_DATES, getDateValue(image)].includes(date));
  }

  /** The top left and bottom right corners, in the map's coordinates. */
  getImageBounds({ envelope, width, height }) {
    if (!envelope) return [[0, 0], [height / WORLD_PIXELS, width / WORLD_PIXELS]];
    const [west, south, east, north] = envelope;
    const [top, left] = projectToWorld([west, north], this.centreLongitude);
    return [[top, left], [projectToWorld([east, south], 0)[0], left + (east - west) / 360]];
  }

  getDetectionCorners({ footprint, polygon }) {
    return this.pixelImage ? polygon.map(([x, y]) => [y / WORLD_PIXELS, x / WORLD_PIXELS]) : footprint.map((point) => projectToWorld(point, this.centreLongitude));
  }
}
