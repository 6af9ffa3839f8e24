// The Try page's images, their detections, and the filters that the screen and downloads share.

import { buildFormData, sendRequest } from "./api.js";
import { getElement } from "./dom.js";

/** Each is { file, drawnBoxes, readOptions, response, errorMessage, preview, previewError }. */
export const images = [];
export const hiddenLabels = new Set();

export const getSelectedImage = () => images[getElement("chosen").selectedIndex];
export const getResult = (image) => image?.response?.results[0];
export const getReadOptions = () => ({ gsd: getElement("gsd").value, bands: getElement("bands").value.replaceAll(" ", "") });

export async function postImages(path, sentImages, query) {
  return sendRequest("POST", path, { query, body: buildFormData(sentImages.map(({ file }) => file)) });
}

export function listDetectionsAboveMinScore(image) {
  return (getResult(image)?.detections ?? []).filter(({ score }) => score >= getElement("score").valueAsNumber);
}

export const listVisibleDetections = (image) => listDetectionsAboveMinScore(image).filter(({ label }) => !hiddenLabels.has(label));

/**
 * The server's `label` filter selects a class with its descendants. So that a download can match
 * the screen, hiding a label also hides its ancestors, and showing one shows its descendants.
 */
export function setLabelVisibility(label, isVisible) {
  hiddenLabels[isVisible ? "delete" : "add"](label);
  for (const detection of images.flatMap((image) => getResult(image)?.detections ?? [])) {
    if (detection.status === "unknown") continue;
    const names = [...detection.path, detection.subclass].filter(Boolean);
    if (isVisible && names.includes(label)) hiddenLabels.delete(detection.label);
    if (!isVisible && detection.label === label) names.forEach((name) => hiddenLabels.add(name));
  }
}
