// The dialog that downloads a collection's reviewed objects as a training set.

import { sendRequest } from "./api.js";
import { createField, html, saveBlob, showFormDialog } from "./dom.js";

const createSelect = (options) => html("select", {}, options.map(([value, label, disabled]) => html("option", { value, disabled }, label)));

/** `collection` is an item of GET /map. */
export function exportDataset({ name, imagery_bytes }) {
  const format = createSelect([["coco", "COCO"], ["yolo-obb", "YOLO-OBB"]]);
  const images = createSelect([["kept", "Chips of the kept imagery", !imagery_bytes], ["own", "None: labels for my own files"]]);
  const fields = [
    html("p", {}, "The archive holds the accepted objects and the labelled areas of every date, for ", html("code", {}, "hsgdet train"), "."),
    createField("Format", format),
    createField("Images", images),
  ];
  return showFormDialog(`Export ${name} as a dataset`, "Export", fields, async (signal) => {
    const query = { format: format.value, images: images.value };
    try {
      const response = await sendRequest("GET", `collections/${encodeURIComponent(name)}/dataset`, { query, signal: () => signal });
      saveBlob(await response.blob(), `${name}-${query.format}.zip`);
    } catch (error) {
      if (!signal.aborted) throw error;
    }
  });
}
