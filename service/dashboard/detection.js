// A stored detection's crop and facts, for the Map and Review pages.

import { sendRequest } from "./api.js";
import { html } from "./dom.js";

/** Fetched rather than linked, since an <img> cannot send the key. */
export function createCrop(path) {
  const frame = html("span", { class: "crop" });
  const loadCrop = async () => {
    const response = await sendRequest("GET", path);
    if (response.status === 204) return "No imagery kept";
    const src = URL.createObjectURL(await response.blob());
    return html("img", { alt: "", src, onload: () => URL.revokeObjectURL(src) });
  };
  loadCrop().catch(() => "Not loaded").then((content) => frame.append(content));
  return frame;
}

export const createDetectionCrop = ({ id }) => createCrop(`detections/${id}/crop`);

export const boxToPolygon = ([x1, y1, x2, y2]) => [[x1, y1], [x2, y1], [x2, y2], [x1, y2]];

export function formatSize({ length_m, width_m, polygon: [a, b, c] }) {
  if (length_m != null) return `${length_m.toFixed(1)} × ${width_m.toFixed(1)} m`;
  const sides = [a, c].map(([x, y]) => Math.round(Math.hypot(x - b[0], y - b[1])));
  return `${Math.max(...sides)} × ${Math.min(...sides)} px`;
}
