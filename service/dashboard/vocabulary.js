// The Vocabulary page: the graph, a card for each added class, and the history.

import { sendRequest, getJson } from "./api.js";
import { Card } from "./card.js";
import { createButton, getElement, html, addListener, replaceKeepingFocus, saveBlob, withoutRepeats } from "./dom.js";
import { addByName, submitEdit, createEditActions } from "./edits.js";
import { clearHistory, refreshHistory } from "./history.js";

const PAGE_SIZE = 20;
const EMPTY_MESSAGES = {
  added: "No class has been added yet. Send images with learning on: five alike objects make a class. Or teach one on the Try page.",
  unreviewed: "Nothing is waiting for review.",
  rejected: "No class has been rejected.",
};
const cards = new Map();
let listing = { version: 0, classes: [] };
let rejected = [];
let renderedTreeKey, listedTrainingKey;
let limit = PAGE_SIZE;
let storeId, savedMode;
let isSavingMode = false;

export async function refreshPage(stats) {
  if (stats.store_id !== storeId) resetPage(stats.store_id);
  if (stats.mode !== savedMode && !isSavingMode) getElement("mode").value = savedMode = stats.mode;
  // A training state can change with no new version.
  const trainingKey = JSON.stringify(stats.training);
  if (stats.vocabulary_version !== listing.version || trainingKey !== listedTrainingKey || stats.training.pending) {
    const [listed, rejectedListing, wasEdited] = await Promise.all([
      getJson("vocabulary", { state: "listed" }),
      getJson("vocabulary", { state: "rejected" }),
      refreshHistory(),
    ]);
    [listing, rejected, listedTrainingKey] = [listed, rejectedListing.classes, trainingKey];
    if (wasEdited) cards.forEach((card) => card.invalidate());
    showTree();
  }
  await showCards();
}

/** Version numbers and class ids of another store, or from before a restore, mean nothing now. */
function resetPage(newStoreId) {
  [storeId, listing, rejected] = [newStoreId, { version: 0, classes: [] }, []];
  cards.clear();
  getElement("cards").replaceChildren();
  clearHistory();
}

async function saveMode({ target }) {
  const mode = target.value;
  isSavingMode = true;
  try {
    await sendRequest("PUT", "vocabulary/mode", { json: { mode } });
    savedMode = mode;
  } finally {
    [target.value, isSavingMode] = [savedMode, false];
  }
}

function showTree() {
  const key = JSON.stringify(listing.classes.map(({ id, name, parent_id, is_trained }) => [id, name, parent_id, is_trained]));
  if (key === renderedTreeKey) return;
  renderedTreeKey = key;
  const children = Map.groupBy(listing.classes, ({ parent_id }) => parent_id);
  const createLink = (node) =>
    node.is_trained
      ? createButton(node.name, () => createEditActions(node, listing).rename(), { class: "link seed", title: "Trained. Click to rename." })
      : createButton(node.name, () => focusCard(node), { class: "link" });
  const createSubtree = (id) =>
    children.has(id) && html("ul", {}, children.get(id).map((node) => html("li", {}, createLink(node), createSubtree(node.id))));
  replaceKeepingFocus(getElement("tree"), [createSubtree(null)]);
}

async function focusCard({ id, name }) {
  if (!cards.has(id)) {
    [getElement("filter").value, getElement("search").value] = ["added", name];
    await showCards();
  }
  cards.get(id)?.element.focus();
}

function filterClasses() {
  const filter = getElement("filter").value;
  const text = getElement("search").value.toLowerCase();
  return (filter === "rejected" ? rejected : listing.classes).filter(
    ({ is_trained, state, name }) =>
      !is_trained && !(filter === "unreviewed" && state === "confirmed") && name.toLowerCase().includes(text),
  );
}

/** Existing cards are never reinserted, so they keep keyboard focus. */
async function showCards() {
  const nodes = filterClasses();
  const page = nodes.slice(0, limit);
  for (const [id, { element }] of cards) {
    if (page.some((node) => node.id === id)) continue;
    if (element.contains(document.activeElement)) (element.nextElementSibling ?? element.previousElementSibling ?? getElement("vocabulary-page")).focus();
    element.remove();
    cards.delete(id);
  }
  for (const [index, { id }] of page.entries()) {
    if (cards.has(id)) continue;
    cards.set(id, new Card(id));
    getElement("cards").insertBefore(cards.get(id).element, getElement("cards").children[index] ?? null);
  }
  getElement("more-cards").hidden = nodes.length <= limit;
  getElement("no-cards").hidden = nodes.length > 0;
  getElement("keys").hidden = !nodes.length;
  getElement("no-cards").textContent = getElement("search").value ? "No class has that in its name." : EMPTY_MESSAGES[getElement("filter").value];
  await Promise.all(page.map((node) => cards.get(node.id).update(node, listing)));
}

addEventListener("hashchange", () => (listedTrainingKey = undefined));
addListener("filter", "change", showCards);
addListener("search", "input", showCards);
addListener("more-cards", "click", () => ((limit += PAGE_SIZE), showCards()));
addListener("mode", "change", saveMode);
addListener("add", "click", withoutRepeats(addByName));
addListener("export", "click", withoutRepeats(async () => saveBlob(await (await sendRequest("GET", "vocabulary/export")).blob(), "vocabulary.json")));
addListener("import", "click", () => getElement("import-file").click());
addListener("import-file", "change", ({ target }) =>
  submitEdit("POST", "vocabulary/import", { body: target.files[0] }).finally(() => (target.value = "")),
);
