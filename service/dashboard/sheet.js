// A class's contact sheet: all its members, to eject, split off or purge.

import { createCropImage, getJson } from "./api.js";
import { createButton, formatCount, html, openDialog } from "./dom.js";
import { purge } from "./edits.js";

const PAGE_SIZE = 60;

export async function openContactSheet(node, edits) {
  const selected = new Set();
  const getSelectedIds = () => [...selected].map(({ id }) => id);
  const grid = html("div", { class: "sheet" });
  const count = html("p", { class: "quiet" });
  const errorElement = html("p", { class: "bad", role: "alert" });

  // Errors are shown in the dialog, which would cover a toast.
  const closeOnSuccess = (action) => async () => {
    try {
      if ((await action()) !== false) dialog.close();
    } catch (error) {
      errorElement.textContent = error.message;
    }
  };
  const eject = createButton("Eject", closeOnSuccess(() => edits.eject(getSelectedIds())));
  const split = createButton("Split into a new class", closeOnSuccess(() => edits.split(getSelectedIds())));
  const purgeButton = createButton("Purge its image", closeOnSuccess(() => purge([...selected][0])), { class: "danger" });
  const moreButton = createButton("Show more", closeOnSuccess(() => addPage().then(() => false)));

  function updateButtons() {
    eject.disabled = split.disabled = !selected.size;
    purgeButton.disabled = new Set([...selected].map(({ source }) => source)).size !== 1;
  }

  function createCell(member) {
    function onchange({ target }) {
      selected[target.checked ? "add" : "delete"](member);
      updateButtons();
    }
    const toggle = html("input", { type: "checkbox", onchange });
    return html("label", {}, toggle, createCropImage(member), member.similarity.toFixed(2));
  }

  async function addPage() {
    const query = { offset: grid.childElementCount, limit: PAGE_SIZE };
    const { total, members } = await getJson(`vocabulary/${node.id}/members`, query);
    grid.append(...members.map(createCell));
    count.textContent = `${formatCount(total, "stored member")}, the most typical first`;
    moreButton.hidden = grid.childElementCount >= total;
  }

  await addPage();
  updateButtons();
  const actions = html("div", { class: "row" }, eject, split, purgeButton, moreButton, createButton("Close", () => dialog.close()));
  const content = html("div", {}, html("h2", {}, node.name), count, grid, errorElement, actions);
  const dialog = openDialog(`Members of ${node.name}`, content, { class: "wide" });
}
