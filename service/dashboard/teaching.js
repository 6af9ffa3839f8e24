// The Try page's drawn boxes, and the form that teaches a class from them.

import { buildFormData } from "./api.js";
import { addListener, createButton, formatCount, getElement, html, replaceKeepingFocus, showToast, withoutRepeats } from "./dom.js";
import { submitEdit } from "./edits.js";
import { getReadOptions, getResult, getSelectedImage, images } from "./images.js";

const listExamples = () => images.flatMap((image) => image.drawnBoxes.map((box) => ({ image, box })));

export function addDrawnBox(box) {
  const image = getSelectedImage();
  if (!getResult(image)) return;
  const { width, height } = getResult(image);
  const clipped = box.map((value, index) => Number(Math.min(Math.max(value, 0), index % 2 ? height : width).toFixed(1)));
  if (clipped[0] === clipped[2] || clipped[1] === clipped[3]) return showToast("That box is outside the image.");
  image.drawnBoxes.push(clipped);
  dispatchEvent(new Event("exampleschange"));
}

function removeExamples(examples) {
  for (const { image, box } of examples) image.drawnBoxes = image.drawnBoxes.filter((other) => other !== box);
  dispatchEvent(new Event("exampleschange"));
}

export function showExamples() {
  const examples = listExamples();
  const rows = examples.map((example) => {
    const description = `${example.image.file.name}: ${example.box.join(", ")}`;
    const attributes = { class: "link", "aria-label": `Remove ${description}` };
    return html("li", {}, html("bdi", {}, description), createButton("Remove", () => removeExamples([example]), attributes));
  });
  replaceKeepingFocus(getElement("examples"), rows);
  const [submit, clear] = ["teach-submit", "teach-clear"].map(getElement);
  if (!examples.length && [submit, clear].includes(document.activeElement)) getElement("drawing").focus();
  submit.textContent = examples.length ? `Teach from ${formatCount(examples.length, "example")}` : "Teach";
  submit.disabled = clear.disabled = !examples.length;
}

async function teachClass(event) {
  event.preventDefault();
  const examples = listExamples();
  const annotatedImages = images.filter(({ drawnBoxes }) => drawnBoxes.length);
  const box = examples.map(({ image, box }) => `${annotatedImages.indexOf(image) + 1}:${box}`);
  const query = { ...getReadOptions(), name: getElement("teach-name").value, box };
  const body = buildFormData(annotatedImages.map(({ file }) => file));
  if (await submitEdit("POST", "vocabulary/teach", { query, body })) removeExamples(examples);
}

addListener("teach-clear", "click", () => removeExamples(listExamples()));
addListener("teach", "submit", withoutRepeats(teachClass));
addEventListener("beforeunload", (event) => listExamples().length && event.preventDefault());
