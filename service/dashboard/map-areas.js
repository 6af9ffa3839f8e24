// The Map page's wholly labelled areas: their outlines, and a list in which each can be deleted.

import { sendCatalogEdit } from "./answers.js";
import { queryJson } from "./api.js";
import { boxToPolygon } from "./detection.js";
import { createButton, getElement, html, replaceKeepingFocus } from "./dom.js";

export class AreaList {
  areas = [];

  constructor(view) {
    this.view = view;
  }

  /** Reads the areas if `dataKey` has changed, and shows those of the images that `scope` shows. */
  async refresh(scope, dataKey) {
    this.scope = scope;
    if (dataKey !== this.dataKey) {
      this.dataKey = dataKey;
      const { areas, message } = await queryJson(`collections/${scope.path}/labelled-areas`).catch((error) => error);
      if (dataKey !== this.dataKey) return;
      this.areas = areas ?? [];
      getElement("map-areas-error").textContent = areas ? "" : `Labelled areas were not loaded: ${message}`;
      if (!areas) this.dataKey = undefined; // the next poll retries
    }
    this.render();
  }

  clear() {
    [this.areas, this.scope, this.dataKey] = [[], undefined, undefined];
    this.render();
  }

  render() {
    const { scope, view } = this;
    const imageIds = new Set(scope?.listShownImages().map(({ id }) => id));
    const shown = this.areas.filter(({ image_id }) => imageIds.has(image_id));
    const key = JSON.stringify([shown, scope?.centreLongitude]);
    if (key === this.renderedKey) return;
    this.renderedKey = key;
    const outlines = shown.map(({ footprint, box }) => scope.getDetectionCorners({ footprint, polygon: boxToPolygon(box) }));
    view.showAreas(outlines);
    const rows = shown.map(({ id, label, box: [x1, y1, x2, y2] }, index) => {
      const description = `${label}, ${x2 - x1} × ${y2 - y1} px`;
      const deleteArea = () => sendCatalogEdit("DELETE", `collections/${scope.path}/labelled-areas/${id}`);
      return html("li", {},
        createButton(html("bdi", {}, description), () => view.fitPoints(outlines[index]), { class: "link" }),
        createButton("Delete", deleteArea, { class: "link", "aria-label": `Delete the area ${description}` }),
      );
    });
    replaceKeepingFocus(getElement("map-areas"), rows);
    getElement("map-areas-heading").hidden = !rows.length;
  }
}
