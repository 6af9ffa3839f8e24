// The Try page's downloads. They repeat the search with the displayed version and filters.

import { createButton, formatCount, getElement, replaceKeepingFocus, saveBlob } from "./dom.js";
import { getResult, getSelectedImage, hiddenLabels, images, listVisibleDetections, postImages } from "./images.js";

const FORMATS = [
  { format: "json", label: "JSON", extension: "json" },
  { format: "csv", label: "CSV", extension: "csv" },
  { format: "coco", label: "COCO", extension: "coco.json" },
  { format: "png", label: "PNG", extension: "png", isSingleImage: true },
  { format: "geojson", label: "GeoJSON", extension: "geojson", needsCrs: true },
  { format: "gpkg", label: "GeoPackage", extension: "gpkg", needsCrs: true },
];

const listIncludedImages = () => (getElement("scope").value === "all" ? images : [getSelectedImage()]).filter(getResult);

/** `searchAgain` gives every image the results of one vocabulary version. */
export function showDownloads(searchAgain) {
  const included = listIncludedImages();
  const count = included.flatMap(listVisibleDetections).length;
  const isSearching = images.some((image) => !image.response && !image.errorMessage);
  const unreferenced = included.find((image) => !getResult(image).reading.crs);
  const isEverythingHidden = !count && hiddenLabels.size > 0;
  const buttons = FORMATS.map((format) => {
    const disabled = isSearching || isEverythingHidden || Boolean(format.needsCrs ? unreferenced : format.isSingleImage && included.length > 1);
    return createButton(format.label, () => downloadResults(format, searchAgain), { disabled });
  });
  replaceKeepingFocus(getElement("downloads"), buttons);
  getElement("scope-field").hidden = images.length < 2;
  const notes = [
    `A download holds ${formatCount(count, "detection")} in ${formatCount(included.length, "image")}.`,
    included.length > 1 && "A PNG holds only one image.",
    unreferenced && `GeoJSON and GeoPackage need a georeference, which ${unreferenced.file.name} lacks.`,
  ];
  getElement("download-note").textContent = isSearching ? "Downloads wait for the search." : notes.filter(Boolean).join(" ");
}

async function downloadResults({ format, extension }, searchAgain) {
  if (new Set(listIncludedImages().map(({ response }) => response.vocabulary_version)).size > 1) await searchAgain();
  const included = listIncludedImages();
  const [{ file, readOptions, response }] = included;
  const label = hiddenLabels.size ? [...new Set(included.flatMap(listVisibleDetections).map(({ label }) => label))] : [];
  const filters = { vocabulary_version: response.vocabulary_version, min_score: getElement("score").value, label };
  const fileResponse = await postImages("detect", included, { ...readOptions, ...filters, format, learn: false });
  const stem = included.length > 1 ? `${included.length}-images` : file.name.replace(/\.[^.]*$/, "");
  saveBlob(await fileResponse.blob(), `${stem}-detections.${extension}`);
}
