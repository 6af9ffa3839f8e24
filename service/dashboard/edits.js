// Vocabulary edits. Class edits send the displayed version as `base_version`.

import { sendRequest } from "./api.js";
import { showFormDialog, createButton, createField, html, showToast } from "./dom.js";

/**
 * Resolves to whether the vocabulary changed. The server commits an edit even if its request is
 * aborted, so an edit whose `cancelSignal` aborts is awaited and then undone.
 */
export async function submitEdit(method, path, { canUndo = true, cancelSignal, ...options }) {
  let changed = false;
  try {
    const reply = await (await sendRequest(method, path, options)).json();
    changed = reply.changed;
    if (cancelSignal?.aborted) {
      if (changed) await sendRequest("POST", "vocabulary/undo", { json: { version: reply.version } });
      showToast(html("span", {}, "Cancelled"));
      return false;
    }
    const actions = canUndo && changed ? [createButton("Undo", () => undo(reply.version))] : [];
    showToast(html("span", {}, reply.summary), ...actions);
    return changed;
  } finally {
    dispatchEvent(new CustomEvent("vocabularychange", { detail: { changed } }));
  }
}

export const undo = (version) => submitEdit("POST", "vocabulary/undo", { json: { version }, canUndo: false });

export function rollBack(version) {
  const note = html("p", {},
    "Classes added since are removed, and later edits are taken back. ",
    "The remaining classes lose the members of every cluster formed since. This too can be undone.",
  );
  return showFormDialog(`Roll back to version ${version}`, "Roll back", note, (cancelSignal) =>
    submitEdit("POST", "vocabulary/rollback", { json: { version }, cancelSignal }),
  );
}

export function purge({ source, filename }) {
  const note = html("p", {}, "Every crop, stored detection and pixel from this image is erased, in all classes and collections. This cannot be undone.");
  const submit = () => submitEdit("DELETE", `sources/${source}`, { canUndo: false });
  return showFormDialog(`Purge ${filename ?? source.slice(0, 12)}`, "Purge", note, submit, { canCancelSubmit: false });
}

const createNameInput = (value = "") => html("input", { value, required: true, maxlength: 100 });

export function addByName() {
  const input = createNameInput();
  return showFormDialog("Add a class by name", "Add", createField("What to look for", input), (cancelSignal) =>
    submitEdit("POST", "vocabulary", { json: { name: input.value }, cancelSignal }),
  );
}

function createClassPicker(classes, selectedId) {
  const sorted = classes.toSorted((a, b) => a.name.localeCompare(b.name));
  const options = sorted.map(({ id, name }) => html("option", { value: id, selected: id === selectedId }, name));
  return html("select", { required: true }, options);
}

/** `listing` is the vocabulary version that is displayed. */
export function createEditActions(node, listing) {
  const others = listing.classes.filter(({ id }) => id !== node.id);
  const query = { base_version: listing.version };
  const sendEdit = (method, pathSuffix, json, cancelSignal) =>
    submitEdit(method, `vocabulary/${node.id}${pathSuffix}`, { query, json, cancelSignal });
  return {
    confirm: () => sendEdit("POST", "/confirm"),
    reject: () => sendEdit("DELETE", ""),
    eject: (members) => sendEdit("POST", "/eject", { members }),
    rename(suggestion) {
      const input = createNameInput(suggestion ?? node.name);
      const dialogResult = showFormDialog(`Rename ${node.name}`, "Rename", createField("New name", input), (cancelSignal) =>
        sendEdit("PATCH", "", { name: input.value }, cancelSignal),
      );
      input.select();
      return dialogResult;
    },
    move() {
      const picker = createClassPicker(others, node.parent_id);
      return showFormDialog(`Move ${node.name}`, "Move", createField("Under", picker), (cancelSignal) =>
        sendEdit("PATCH", "", { parent_id: Number(picker.value) }, cancelSignal),
      );
    },
    merge() {
      const picker = createClassPicker(others.filter(({ is_trained }) => !is_trained));
      if (!picker.length) throw new Error("There is no other added class to merge into.");
      return showFormDialog(`Merge ${node.name}`, "Merge", createField("Into", picker), (cancelSignal) =>
        sendEdit("POST", "/merge", { into: Number(picker.value) }, cancelSignal),
      );
    },
    split(members) {
      const input = createNameInput();
      return showFormDialog(`Split from ${node.name}`, "Split", createField("New class's name", input), (cancelSignal) =>
        sendEdit("POST", "/split", { members, name: input.value }, cancelSignal),
      );
    },
  };
}
