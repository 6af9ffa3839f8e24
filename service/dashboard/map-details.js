// The Map page's popup: one detection's crop, score, size and similar objects.

import { queryJson } from "./api.js";
import { createDetectionCrop, formatSize } from "./detection.js";
import { createButton, getElement, html, replaceKeepingFocus } from "./dom.js";

const SIMILAR_COUNT = 8;
const popup = getElement("details");

export class DetailsPopup {
  /** `onLocate(detection, shouldMove)` marks it on the map, or with null clears the mark. */
  constructor(onLocate, createControls) {
    Object.assign(this, { onLocate, createControls });
    getElement("map-stage").addEventListener("keydown", ({ key }) => key === "Escape" && this.close());
  }

  /** The width of the map that the popup covers. On a narrow screen it is below the map. */
  getCoveredWidth() {
    return getComputedStyle(popup).position === "absolute" ? popup.offsetWidth + 40 : 0;
  }

  close() {
    this.controller?.abort();
    if (popup.contains(document.activeElement)) getElement("map-view").focus({ preventScroll: true });
    [this.id, popup.hidden] = [undefined, true];
    popup.replaceChildren();
    this.onLocate(null);
  }

  async open(id, { shouldMove = false } = {}) {
    if (id === undefined) return this.close();
    this.onLocate(null);
    [this.id, this.content, popup.hidden] = [id, null, false];
    popup.replaceChildren(this.createHeading("Loading…"));
    popup.focus({ preventScroll: true });
    await this.refresh(shouldMove);
  }

  /** Reads the open detection again, since its label or review may have changed. */
  async refresh(shouldMove = false) {
    if (this.id === undefined) return;
    this.controller?.abort();
    const { signal } = (this.controller = new AbortController());
    try {
      const detection = await queryJson(`detections/${this.id}`, {}, signal);
      if (signal.aborted || this.content === JSON.stringify(detection)) return;
      this.content = JSON.stringify(detection);
      this.showDetection(detection);
      this.onLocate(detection, shouldMove);
    } catch (error) {
      if (signal.aborted) return;
      this.content = null;
      this.onLocate(null);
      replaceKeepingFocus(popup, [this.createHeading("Not available"), html("p", { class: "bad" }, error.message)]);
    }
  }

  createHeading(title) {
    return html("div", { class: "row heading" }, html("h2", {}, html("bdi", {}, title)), createButton("Close", () => this.close()));
  }

  showDetection(detection) {
    const { label, subclass, status, score, orientation_deg, datetime, centre } = detection;
    const facts = Object.entries({
      Score: score.toFixed(2),
      Size: formatSize(detection),
      Direction: orientation_deg != null && `${Math.round(orientation_deg)}°`,
      Subclass: subclass,
      Status: status,
      Date: datetime?.slice(0, 10),
      "Lat, lon": centre?.toReversed().map((degrees) => degrees.toFixed(6)).join(", "),
    }).filter(([, value]) => value);
    const similar = html("div", {}, html("p", { class: "quiet" }, "Searching…"));
    replaceKeepingFocus(popup, [
      this.createHeading(label),
      createDetectionCrop(detection),
      this.createControls(detection),
      html("dl", {}, facts.flatMap(([name, value]) => [html("dt", {}, name), html("dd", {}, value)])),
      html("h3", {}, "Similar objects"),
      similar,
    ]);
    this.listSimilar(detection).catch((error) => html("p", { class: "bad" }, error.message)).then((content) => similar.replaceChildren(content));
  }

  async listSimilar({ id, collection }) {
    const { detections } = await queryJson(`detections/${id}/similar`, { collection, limit: SIMILAR_COUNT });
    const buttons = detections.map((other) => {
      const title = `${other.label}, similarity ${other.similarity.toFixed(2)}`;
      return createButton([createDetectionCrop(other), other.similarity.toFixed(2)], () => this.open(other.id, { shouldMove: true }), { title, "aria-label": title });
    });
    return buttons.length ? html("div", { class: "similar" }, buttons) : html("p", { class: "quiet" }, "None in this collection");
  }
}
