// The Jobs page's upload queue. Each upload becomes one job; a failed one does not stop the rest.

import { getJson, uploadFiles } from "./api.js";
import { addListener, createButton, formatCount, getElement, html, removeKeepingFocus, replaceKeepingFocus, setText, withoutRepeats } from "./dom.js";

/** Half of the default HSGDET_MAX_JOBS, which leaves room for other clients. */
const MAX_OPEN_JOBS = 16;
const RETRY_DELAY_MS = 2000;

/** Each is { entries, query, controller, row, progress, message, actions }. The first is being sent. */
const pendingUploads = [];
let isSending = false;

export const describeFiles = (names) => (names.length > 1 ? `${names[0]} and ${formatCount(names.length - 1, "more tile")}` : names[0] ?? "Unnamed");

/** Each of `groups` is the { file, path } entries of one job. */
export function queueUploads(groups, query) {
  for (const entries of groups) {
    const upload = { entries, query, controller: new AbortController() };
    upload.progress = html("progress", { value: 0, "aria-label": "Upload progress" });
    upload.message = html("p", { class: "quiet" }, "Waiting to upload");
    upload.actions = html("span", { class: "row actions" }, createButton("Cancel", () => cancelUpload(upload)));
    const title = html("h3", {}, html("bdi", {}, describeFiles(entries.map(({ path }) => path))));
    upload.row = html("li", { class: "panel job" }, title, upload.message, html("div", { class: "row" }, upload.progress, upload.actions));
    getElement("uploads").append(upload.row);
    pendingUploads.push(upload);
  }
  showSummary();
  if (!isSending) sendPendingUploads();
}

async function sendPendingUploads() {
  for (isSending = true; pendingUploads.length; ) {
    const [upload] = pendingUploads;
    try {
      await sendUpload(upload);
      removeKeepingFocus(upload.row);
      dispatchEvent(new Event("catalogchange"));
    } catch (error) {
      if (!upload.controller.signal.aborted) showFailure(upload, error);
    }
    dequeueUpload(upload);
  }
  isSending = false;
}

/** Waits while the server is busy. Its 503 could otherwise arrive only after the whole file. */
async function sendUpload({ entries, query, controller: { signal }, progress, message }) {
  const onProgress = (fraction) => {
    progress.value = fraction;
    setText(message, fraction < 1 ? "Uploading" : "Opening the scene");
  };
  while (!signal.aborted) {
    try {
      const openJobs = await getJson("jobs", { status: ["queued", "running"], limit: MAX_OPEN_JOBS });
      if (openJobs.length < MAX_OPEN_JOBS) return await uploadFiles("jobs", entries.map(({ file }) => file), { query, signal, onProgress });
      setText(message, "Waiting for earlier jobs");
    } catch (error) {
      if (error.status !== 503) throw error;
      setText(message, `Waiting to retry: ${error.message}`);
    }
    await new Promise((resolve) => setTimeout(resolve, RETRY_DELAY_MS));
  }
}

function showFailure({ entries, query, row, progress, message, actions }, error) {
  const reason = entries.length > 1 ? error.message : error.message.replace(`${entries[0].path}: `, "");
  Object.assign(message, { className: "bad", role: "alert", textContent: `Not submitted: ${reason}` });
  progress.remove();
  const createAction = (label, action) => createButton(label, () => (removeKeepingFocus(row), action?.()));
  replaceKeepingFocus(actions, [
    createAction("Retry", () => queueUploads([entries], query)),
    createAction("Change options", () => dispatchEvent(new CustomEvent("uploadreturn", { detail: entries }))),
    createAction("Dismiss"),
  ]);
}

function cancelUpload(upload) {
  upload.controller.abort();
  removeKeepingFocus(upload.row);
  dequeueUpload(upload);
}

function dequeueUpload(upload) {
  if (pendingUploads.includes(upload)) pendingUploads.splice(pendingUploads.indexOf(upload), 1);
  showSummary();
}

function showSummary() {
  if (!pendingUploads.length && document.activeElement === getElement("cancel-uploads")) getElement("jobs-page").focus({ preventScroll: true });
  getElement("upload-controls").hidden = !pendingUploads.length;
  getElement("upload-summary").textContent = `${formatCount(pendingUploads.length, "upload")} left. Keep this tab open.`;
}

addListener("cancel-uploads", "click", withoutRepeats(() => pendingUploads.toReversed().forEach(cancelUpload)));
addEventListener("beforeunload", (event) => pendingUploads.length && event.preventDefault());
