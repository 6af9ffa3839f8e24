// One added class: its statistics, sample crops, and a keyboard shortcut for each edit.

import { createCropImage, getJson } from "./api.js";
import { correctBoxes, RECOMMENDED_BOX_COUNT } from "./box-editor.js";
import { createButton, formatCount, html, formatTimestamp, withErrorToast, withoutRepeats } from "./dom.js";
import { createEditActions } from "./edits.js";
import { openContactSheet } from "./sheet.js";
import { createSearchButton, describeTraining } from "./training.js";

const SUPPORT_REFRESH_MS = 15_000;

const createCropStrip = (caption, members) =>
  members.length > 0 && html("figure", {}, html("figcaption", {}, caption), members.map(createCropImage));

function listAncestorNames({ parent_id }, listing) {
  const parent = listing.classes.find(({ id }) => id === parent_id);
  return parent ? [...listAncestorNames(parent, listing), parent.name] : [];
}

export class Card {
  #renderedKey;
  #renderedAt = 0;
  #runShortcut = withoutRepeats((event) => this.#listActions().find(({ key }) => key === event.key).run());

  constructor(id) {
    this.element = html("article", {
      id: `class-${id}`,
      class: "panel card",
      tabindex: 0,
      onkeydown: withErrorToast((event) => this.#handleKey(event)),
    });
  }

  /** If only `support` has grown, renders at most every SUPPORT_REFRESH_MS, so crops stay stable. */
  async update(node, listing) {
    Object.assign(this, { node, listing });
    const key = JSON.stringify([{ ...node, support: 0 }, listAncestorNames(node, listing)]);
    const supportDelta = node.support - this.renderedSupport;
    const isDue = supportDelta < 0 || (supportDelta > 0 && Date.now() - this.#renderedAt > SUPPORT_REFRESH_MS);
    if (key === this.#renderedKey && !isDue) return;
    const evidence = await getJson(`vocabulary/${node.id}`).catch((error) => error);
    if (node !== this.node) return;
    if (evidence instanceof Error) {
      this.#renderedKey = null; // the next poll retries
      this.element.ariaLabel = node.name;
      return this.element.replaceChildren(html("h3", {}, node.name), html("p", { class: "bad" }, evidence.message));
    }
    [this.#renderedKey, this.#renderedAt, this.renderedSupport] = [key, Date.now(), node.support];
    this.#render(evidence);
  }

  invalidate() {
    this.#renderedAt = 0;
  }

  get #edits() {
    return createEditActions(this.node, this.listing);
  }

  #listActions() {
    const confirm = () => this.#editAndFocusNext(this.#edits.confirm);
    if (this.node.state === "rejected") return [{ label: "Restore", key: "c", run: confirm }];
    return [
      this.node.state !== "confirmed" && { label: "Confirm", key: "c", run: confirm },
      { label: "Rename", key: "r", run: () => this.#edits.rename() },
      { label: "Merge", key: "m", run: () => this.#edits.merge() },
      { label: "Move", key: "v", run: () => this.#edits.move() },
      this.node.origin === "discovered" && { label: "Correct boxes", key: "b", run: () => correctBoxes(this.node) },
      { label: "Members", key: "e", run: () => openContactSheet(this.node, this.#edits) },
      { label: "Reject", key: "x", run: () => this.#editAndFocusNext(this.#edits.reject), className: "danger" },
    ].filter(Boolean);
  }

  async #editAndFocusNext(edit) {
    const next = this.element.nextElementSibling;
    await edit();
    next?.focus();
  }

  #handleKey(event) {
    if (event.ctrlKey || event.metaKey || event.altKey || event.repeat) return;
    const neighbour = { j: this.element.nextElementSibling, k: this.element.previousElementSibling };
    neighbour[event.key]?.focus();
    const action = this.#listActions().find(({ key }) => key === event.key);
    if (action) event.preventDefault();
    return action && this.#runShortcut(event);
  }

  #createTrainingSection({ state, origin, training }) {
    if (state === "rejected") return "";
    const missingCount = origin === "discovered" && !training?.is_adapted ? RECOMMENDED_BOX_COUNT - (training?.example_count ?? 0) : 0;
    const request = missingCount > 0 && html("p", { class: "row" },
      createButton(`Correct ${missingCount} ${missingCount > 1 ? "boxes" : "box"}`, () => correctBoxes(this.node), { class: "primary" }),
      "to train a detector for this class",
    );
    return html("div", { class: "training" }, describeTraining(training), request, training?.is_adapted ? createSearchButton() : null);
  }

  #render(evidence) {
    const { name, state, path, support, source_images, cohesion, first_seen, last_seen } = evidence;
    const facts = [
      `${formatCount(support, "object")} in ${formatCount(source_images, "image")}`,
      cohesion !== null && `cohesion ${cohesion.toFixed(2)}`,
      `named by ${evidence.named_by === "person" ? "a person" : "the worker"}`,
      first_seen && `seen ${[...new Set([first_seen, last_seen].map(formatTimestamp))].join(" to ")}`,
    ];
    const names = (state === "rejected" ? [] : evidence.other_names).filter(({ score }) => score >= 0.02).map((other) =>
      createButton(`${other.name} ${Math.round(100 * other.score)}%`, () => this.#edits.rename(other.name), { class: "link" }),
    );
    const hadFocus = this.element.contains(document.activeElement);
    this.element.ariaLabel = name;
    this.element.replaceChildren(
      html("div", { class: "row" },
        html("h3", {}, name),
        html("span", { class: `badge ${state}` }, state === "active" ? "unreviewed" : state),
        html("span", { class: "quiet" }, path.slice(0, -1).join(" › ")),
      ),
      html("p", { class: "quiet" }, facts.filter(Boolean).join(" · ")),
      html("div", { class: "strips" },
        createCropStrip("Typical", evidence.typical.slice(0, 7)),
        createCropStrip("Borderline", evidence.borderline.slice(0, 4)),
      ),
      html("p", { class: "row" }, names.length > 0 && html("span", { class: "quiet" }, "Might be"), names),
      this.#createTrainingSection(evidence),
      html("div", { class: "row" },
        this.#listActions().map(({ label, key, run, className }) => createButton(label, run, { class: className, "aria-keyshortcuts": key })),
      ),
    );
    if (hadFocus) this.element.focus({ preventScroll: true });
  }
}
