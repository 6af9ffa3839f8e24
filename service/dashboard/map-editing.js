// Reviews from the map: the popup's answers, a corrected box, a missed object, and a wholly labelled area.

import { deleteReview, describeReview, promptForLabel, putReview, sendCatalogEdit } from "./answers.js";
import { getJson } from "./api.js";
import { boxToPolygon } from "./detection.js";
import { addListener, createButton, createField, getElement, html, withoutRepeats } from "./dom.js";
import { windowToBbox, WORLD_PIXELS } from "./map-view.js";
import { UNITS_PER_WORLD } from "./map-layer.js";

const windowToPixels = (window) => window.map((value) => (value * WORLD_PIXELS) / UNITS_PER_WORLD);

export class MapEditor {
  /** `getScope` returns the current MapScope. `onSaved` receives a detection's id, or undefined if it was deleted. */
  constructor(view, getScope, onSaved) {
    Object.assign(this, { view, getScope, onSaved });
    addListener("add-object", "click", withoutRepeats(() => this.addObject()));
    addListener("add-area", "click", withoutRepeats(() => this.addArea()));
    addListener("cancel-drawing", "click", () => view.cancelDrawing());
  }

  /** Returns the popup's elements for `detection`. */
  createControls(detection) {
    const { id, label, review } = detection;
    const saveAnswer = async (answer) => (await putReview(detection, answer), this.onSaved(id));
    const undoReview = async () => (await deleteReview(detection), this.onSaved(review.added ? undefined : id));
    const isRejected = review?.accepted === false, isLabelled = label !== "unknown";
    const buttons = [
      review && createButton(review.added ? "Delete" : "Undo review", undoReview),
      !review && isLabelled && createButton("Accept", () => saveAnswer({ label, accepted: true })),
      !review && createButton("Reject", () => saveAnswer({ label, accepted: false })),
      createButton("Relabel", () => promptForLabel("Relabel", "Relabel", label, (chosen) => saveAnswer({ label: chosen, accepted: true }))),
      !isRejected && isLabelled && createButton("Correct box", async () => {
        const drawn = await this.drawPolygon({ image_id: detection.image_id });
        if (drawn) await saveAnswer({ label, accepted: true, polygon: drawn.polygon });
      }),
    ];
    return html("div", { class: "field" },
      review && html("p", { class: isRejected ? "bad" : "good" }, describeReview(review)),
      html("div", { class: "row" }, buttons),
    );
  }

  async addObject() {
    const drawn = await this.drawPolygon(this.getScope().buildQuery());
    let added;
    const submit = async (label) => (added = await sendCatalogEdit("POST", "detections", { ...drawn, label }));
    if (drawn && (await promptForLabel("Add a missed object", "Add", null, submit))) await this.onSaved(added.id);
  }

  /** An area that crosses several images becomes one area in each. Repeating a request changes nothing. */
  async addArea() {
    const scope = this.getScope(), { pixelImage, path } = scope, query = scope.buildQuery();
    const window = await this.drawWindow();
    if (!window) return;
    const areas = pixelImage
      ? [{ image_id: pixelImage.id, box: windowToPixels(window) }]
      : await getJson(`map/${path}/boxes`, { ...query, bbox: windowToBbox(window) });
    const options = [["", "Do not mark the area"], ["accept", "Accept them all"], ["reject", "Reject them all"]];
    const decision = html("select", {}, options.map(([value, label]) => html("option", { value }, label)));
    const markAreas = async (label) => {
      for (const area of areas) {
        await sendCatalogEdit("POST", `collections/${path}/labelled-areas`, { ...area, label, unreviewed: decision.value || null }).catch((error) => {
          throw error.status === 409 ? new Error(`The area has unreviewed detections of ${label}. Review them first, or accept or reject them all.`) : error;
        });
      }
    };
    await promptForLabel("Mark a wholly labelled area", "Mark", null, markAreas, [
      createField("If it has unreviewed detections of the class, at a score of 0.35 or more", decision),
      html("p", {}, "Training takes everything else in the area as not of this class, so add the missed objects first."),
    ]);
  }

  /** Resolves to { image_id, polygon } in the pixels of an image that `query` selects, or to null if cancelled. */
  async drawPolygon(query) {
    const { pixelImage, path } = this.getScope();
    const window = await this.drawWindow();
    if (!window) return null;
    if (!pixelImage) return getJson(`map/${path}/pixels`, { ...query, bbox: windowToBbox(window) });
    return { image_id: pixelImage.id, polygon: boxToPolygon(windowToPixels(window)) };
  }

  async drawWindow() {
    const drawing = this.view.drawWindow();
    getElement("drawing-hint").hidden = false;
    const window = await drawing;
    getElement("drawing-hint").hidden = !this.view.drawing;
    return window;
  }
}
