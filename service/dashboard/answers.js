// Reviews of stored detections, for the Review page and the map's popup.

import { getJson, sendRequest } from "./api.js";
import { createField, html, showFormDialog } from "./dom.js";

/** Other views are refreshed even after an error, since the server may have committed. */
export async function sendCatalogEdit(method, path, json) {
  try {
    const response = await sendRequest(method, path, { json });
    return response.status === 204 ? null : await response.json();
  } finally {
    dispatchEvent(new Event("catalogchange"));
  }
}

export const putReview = ({ id }, answer) => sendCatalogEdit("PUT", `detections/${id}/review`, answer);
export const deleteReview = ({ id }) => sendCatalogEdit("DELETE", `detections/${id}/review`);

export function describeReview({ label, accepted, added, box_corrected }) {
  if (added) return `Added as ${label}`;
  return accepted ? `Accepted as ${label}${box_corrected ? ", box corrected" : ""}` : `Rejected: not ${label}`;
}

let lastChosenLabel;

/** Asks for a class other than `excludedLabel`, and passes it to `submit`. Resolves to false if cancelled. */
export async function promptForLabel(title, submitLabel, excludedLabel, submit, otherFields = []) {
  const { classes } = await getJson("vocabulary");
  const parentIds = new Set(classes.filter(({ origin }) => origin === "seed").map(({ parent_id }) => parent_id));
  const names = classes.filter(({ id, name }) => !parentIds.has(id) && name !== excludedLabel).map(({ name }) => name);
  const options = names.sort((a, b) => a.localeCompare(b)).map((name) => html("option", { value: name, selected: name === lastChosenLabel }, name));
  const select = html("select", { required: true }, html("option", { value: "" }, "Choose…"), options);
  const fields = [createField("Class", select), html("p", { class: "quiet" }, "Add a new class on the Vocabulary page."), ...otherFields];
  return showFormDialog(title, submitLabel, fields, () => submit((lastChosenLabel = select.value)), { canCancelSubmit: false });
}
