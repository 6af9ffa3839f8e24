// A dialog in which the user corrects some of a discovered class's boxes, from which the class is trained.

import { getJson, sendRequest } from "./api.js";
import { createButton, formatCount, html, setText, showFormDialog, svg } from "./dom.js";
import { submitEdit } from "./edits.js";
import { Viewer } from "./viewer.js";

export const RECOMMENDED_BOX_COUNT = 5;
/** For each class id, the boxes by member id. They outlast the dialog until they are submitted. */
const draftsByClass = new Map();

export async function correctBoxes({ id, name }) {
  const { candidates } = await getJson(`vocabulary/${id}/boxes`);
  if (!candidates.length) throw new Error(`${name} has no member whose box is left to correct.`);
  const drafts = new Map([...(draftsByClass.get(id) ?? [])].filter(([member]) => candidates.some((other) => other.member === member)));
  draftsByClass.set(id, drafts);
  let index = Math.max(candidates.findIndex(({ member }) => !drafts.has(member)), 0), imageUrl;

  const label = "Crop. Drag around the object, or fit it in the frame with plus, minus and the arrows, and press Enter.";
  const viewer = new Viewer(svg("svg", { class: "viewer drawing", tabindex: 0, role: "application", "aria-label": label }), saveBox);
  const [caption, progress] = [html("p", { class: "quiet" }), html("p", { role: "status" })];
  const move = (step) => ((index = (index + step + candidates.length) % candidates.length), showCandidate());
  const keepButton = createButton("The box is right", () => (saveBox(candidates[index].box), move(1)));
  const clearButton = createButton("Clear", () => (drafts.delete(candidates[index].member), showBox(), viewer.element.focus()));

  function saveBox(box) {
    const { member, width, height } = candidates[index];
    const clipped = box.map((value, axis) => Math.min(Math.max(value, 0), axis % 2 ? height : width));
    if (clipped[0] < clipped[2] && clipped[1] < clipped[3]) drafts.set(member, clipped);
    showBox();
  }

  function showBox() {
    const { member, filename, box, metres_per_pixel } = candidates[index], draft = drafts.get(member);
    const [x1, y1, x2, y2] = draft ?? box;
    const size = metres_per_pixel && `${[x2 - x1, y2 - y1].map((side) => (side * metres_per_pixel).toFixed(1)).join(" × ")} m`;
    viewer.showBoxes([], [draft ?? box]);
    viewer.element.classList.toggle("unconfirmed", !draft);
    caption.textContent = [`Crop ${index + 1} of ${candidates.length}`, filename, size].filter(Boolean).join(" · ");
    setText(progress, drafts.size < RECOMMENDED_BOX_COUNT ? `${drafts.size} of ${RECOMMENDED_BOX_COUNT} boxes done` : `${drafts.size} boxes done: enough to train`);
    [keepButton.hidden, clearButton.hidden] = [Boolean(draft), !draft];
  }

  async function showCandidate() {
    const candidate = candidates[index], { member, width, height } = candidate;
    URL.revokeObjectURL(imageUrl);
    viewer.showImage("", width, height);
    showBox();
    try {
      const blob = await (await sendRequest("GET", `crops/${member}/context`)).blob();
      if (candidate === candidates[index]) viewer.showImage((imageUrl = URL.createObjectURL(blob)), width, height);
    } catch (error) {
      if (candidate === candidates[index]) caption.textContent = `The crop was not loaded: ${error.message}`;
    }
  }

  const fields = [
    html("p", {}, "Drag a tight box around the whole object. Skip a crop that cuts it off, or shows something else."),
    viewer.element,
    caption,
    html("div", { class: "row" }, createButton("Previous", () => move(-1)), createButton("Next", () => move(1)), keepButton, clearButton, progress),
  ];
  const submit = async (cancelSignal) => {
    if (!drafts.size) throw new Error(`Correct or confirm at least one box; ${formatCount(RECOMMENDED_BOX_COUNT, "example")} are a good start.`);
    const boxes = [...drafts].map(([member, box]) => ({ member, box }));
    await submitEdit("POST", `vocabulary/${id}/boxes`, { json: { boxes }, cancelSignal });
    if (!cancelSignal.aborted) draftsByClass.delete(id);
  };
  const closed = showFormDialog(`Correct the boxes of ${name}`, "Train", fields, submit, { className: "box-editor" });
  showCandidate();
  await closed;
  URL.revokeObjectURL(imageUrl);
}

addEventListener("beforeunload", (event) => [...draftsByClass.values()].some(({ size }) => size) && event.preventDefault());
