// A dialog of a collection's reviews, where an earlier one can be undone.

import { deleteReview, describeReview } from "./answers.js";
import { queryJson } from "./api.js";
import { createDetectionCrop } from "./detection.js";
import { createButton, html, openDialog } from "./dom.js";

const PAGE_SIZE = 40;

/** Resolves when the dialog closes, to whether a review was undone. */
export async function showReviewList(collection) {
  const undoRequests = [];
  let cursor;
  const grid = html("div", { class: "sheet reviews" }), errorElement = html("p", { class: "bad", role: "alert" });
  const closeButton = createButton("Close", () => dialog.close());
  const showErrors = (action) => () => action().then(() => (errorElement.textContent = ""), (error) => (errorElement.textContent = error.message));

  function createItem(detection) {
    const caption = html("p", {}, describeReview(detection.review));
    const button = createButton(detection.review.added ? "Delete" : "Undo", showErrors(async () => {
      const request = deleteReview(detection);
      undoRequests.push(request);
      await request;
      caption.textContent = detection.review.added ? "Deleted" : "Undone";
      if (document.activeElement === button) item.focus();
      button.remove();
    }));
    const item = html("div", { tabindex: -1 }, createDetectionCrop(detection), caption, button);
    return item;
  }

  async function loadPage() {
    const { detections, next } = await queryJson(`collections/${encodeURIComponent(collection)}/reviews`, { limit: PAGE_SIZE, cursor });
    grid.append(...detections.map(createItem));
    if (!grid.childElementCount) grid.append(html("p", { class: "quiet" }, "No reviews"));
    cursor = next && new URL(next).searchParams.get("cursor");
    if (!next && document.activeElement === moreButton) closeButton.focus();
    moreButton.hidden = !next;
  }

  const moreButton = createButton("Show more", showErrors(loadPage));
  await loadPage();
  const title = `Reviews of ${collection}`;
  const content = html("div", {}, html("h2", {}, title), grid, errorElement, html("div", { class: "row" }, moreButton, closeButton));
  const dialog = openDialog(title, content, { class: "wide" });
  closeButton.focus();
  await new Promise((resolve) => dialog.addEventListener("close", resolve));
  return (await Promise.allSettled(undoRequests)).length > 0;
}
