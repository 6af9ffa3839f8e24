// The list of versions, with undo and rollback.

import { getJson } from "./api.js";
import { createButton, getElement, html, formatTimestamp, addListener, replaceKeepingFocus, withoutRepeats } from "./dom.js";
import { rollBack, undo } from "./edits.js";

const PAGE_SIZE = 30;
let changes = [];

export function clearHistory() {
  changes = [];
}

/** Returns whether a user has edited the vocabulary since the last call. */
export async function refreshHistory() {
  const latest = await getJson("vocabulary/changes", { limit: PAGE_SIZE, growth: false });
  const newChanges = latest.filter(({ version }) => version > (changes[0]?.version ?? 0));
  if (newChanges.length) renderHistory(newChanges.length < PAGE_SIZE ? [...newChanges, ...changes] : newChanges);
  return newChanges.some(({ actor }) => actor === "person");
}

function renderHistory(allChanges) {
  changes = allChanges;
  const undone = new Set();
  const rows = changes.map((change, index) => {
    const { version, actor, summary, undoes, is_undoable, created_at } = change;
    const isUndone = undone.has(version);
    if (undoes && !isUndone) undone.add(undoes);
    const createLink = (label, run) => createButton(label, () => run(version), { class: "link", "aria-label": `${label}: version ${version}` });
    return html("li", {},
      html("p", { class: isUndone && "undone" }, summary),
      html("small", { class: "row" },
        `${version} · ${actor} · ${formatTimestamp(created_at)}`,
        is_undoable && !isUndone && createLink(undoes ? "Redo" : "Undo", undo),
        index > 0 && createLink("Roll back", rollBack),
      ),
    );
  });
  replaceKeepingFocus(getElement("history"), rows);
  getElement("more-history").hidden = changes.at(-1).version === 1;
}

addListener("more-history", "click", withoutRepeats(async () => {
  const query = { limit: PAGE_SIZE, growth: false, before: changes.at(-1).version };
  renderHistory([...changes, ...(await getJson("vocabulary/changes", query))]);
}));
