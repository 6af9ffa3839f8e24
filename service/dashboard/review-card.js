// One crop of the Review page, with its answer.

import { deleteReview, describeReview, promptForLabel, putReview } from "./answers.js";
import { createDetectionCrop, formatSize } from "./detection.js";
import { createButton, html } from "./dom.js";

const REPLACED_MESSAGE = "a newer search has replaced this detection. Load the next crops.";

export class ReviewCard {
  /** `label` is the class that the card asks about. `onAnswer` is called with the card as soon as it is answered. */
  constructor(detection, label, onAnswer) {
    Object.assign(this, { detection, label, onAnswer, isAnswered: false, lastRequest: Promise.resolve() });
    const { collection, image_id, id, score } = detection;
    const href = `#map?${new URLSearchParams({ collection, image: image_id, detection: id })}`;
    this.message = html("p", { role: "status" });
    this.answerButtons = [
      createButton("Accept", () => this.accept(), { disabled: label === "unknown" }),
      createButton("Reject", () => this.reject()),
      createButton("Relabel", () => this.relabel()),
    ];
    this.undoButton = createButton("Undo", () => this.undo(), { hidden: true });
    this.element = html("article", { class: "panel answer", tabindex: 0, "aria-label": `${label} ${id}` },
      createDetectionCrop(detection),
      html("p", { class: "row" }, html("b", {}, html("bdi", {}, label)), score.toFixed(2), html("a", { href }, "Map")),
      html("p", { class: "quiet" }, formatSize(detection)),
      html("div", { class: "row" }, this.answerButtons, this.undoButton),
      this.message,
    );
  }

  accept() {
    if (this.label !== "unknown") this.answer({ label: this.label, accepted: true });
  }

  reject() {
    this.answer({ label: this.label, accepted: false });
  }

  async relabel() {
    if (this.isAnswered) return;
    let label;
    if (await promptForLabel("Relabel", "Relabel", this.label, (chosen) => (label = chosen))) this.answer({ label, accepted: true });
  }

  /** The next key acts on the next card at once. A failure reopens this one. */
  answer(answer) {
    if (this.isAnswered) return;
    this.sendChange(true, async () => {
      const { review } = await putReview(this.detection, answer);
      return [describeReview(review), answer.accepted ? "good" : "bad"];
    });
    this.onAnswer(this);
  }

  undo() {
    if (!this.isAnswered) return;
    this.sendChange(false, async () => (await deleteReview(this.detection), ["", ""]));
    this.element.focus();
  }

  /** A card's requests run in order, so an undo cannot overtake its answer. */
  sendChange(isAnswered, sendRequest) {
    this.showState(isAnswered, "Saving…", "quiet");
    const request = (this.lastRequest = this.lastRequest.then(sendRequest).then(
      (message) => {
        this.savedStyle = message[1];
        return [isAnswered, ...message];
      },
      (error) => [Boolean(this.savedStyle), `Not saved: ${error.status === 404 ? REPLACED_MESSAGE : error.message}`, "warning"],
    ).then((state) => request === this.lastRequest && this.showState(...state)));
  }

  showState(isAnswered, text, style) {
    if (isAnswered !== this.isAnswered && this.element.contains(document.activeElement)) this.element.focus({ preventScroll: true });
    this.isAnswered = isAnswered;
    Object.assign(this.message, { textContent: text, className: style });
    this.element.dataset.state = style;
    for (const button of this.answerButtons) button.hidden = isAnswered;
    this.undoButton.hidden = !isAnswered;
  }
}
