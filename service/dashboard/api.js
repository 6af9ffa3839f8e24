// Calls to the service. Paths are relative, so the page also works behind a path prefix.

import { showFormDialog, createField, html } from "./dom.js";

const KEY_STORAGE_NAME = "hsgdet-key";
const READ_TIMEOUT_MS = 8000;
let pendingKeyPrompt;

const buildAuthHeaders = (key) => (key ? { Authorization: `Bearer ${key}` } : {});

/** Replaces the browser's own messages, such as "Failed to fetch". */
async function fetchFromServer(url, options) {
  try {
    const response = await fetch(url, options);
    await response.clone().blob(); // the connection can also fail in the body
    return response;
  } catch (error) {
    throw new Error(error.name === "TypeError" ? "The server cannot be reached." : "The server did not respond in time.");
  }
}

export const hasApiKey = () => Boolean(sessionStorage.getItem(KEY_STORAGE_NAME));

/** Concurrent 401 responses share one dialog. The key is kept in sessionStorage. */
export function promptForKey(title = "This service needs its API key") {
  const input = html("input", { type: "password", required: true, autocomplete: "off" });
  pendingKeyPrompt ??= showFormDialog(title, "Sign in", createField("API key", input), async (signal) => {
    const response = await fetchFromServer("stats", { headers: buildAuthHeaders(input.value.trim()) });
    if (response.status === 401) throw new Error("That is not the key.");
    if (!signal.aborted) sessionStorage.setItem(KEY_STORAGE_NAME, input.value.trim());
  }).finally(() => (pendingKeyPrompt = null));
  return pendingKeyPrompt;
}

function buildUrl(path, query) {
  const parameters = Object.entries(query).flatMap(([name, value]) =>
    [value].flat().filter((item) => item !== "" && item != null).map((item) => [name, item]),
  );
  return `${path}?${new URLSearchParams(parameters)}`;
}

const createResponseError = (status, body) =>
  Object.assign(new Error(body?.detail ?? `The server returned status ${status}.`), { status });

export async function sendRequest(method, path, { query = {}, json, body, signal } = {}) {
  const headers = buildAuthHeaders(sessionStorage.getItem(KEY_STORAGE_NAME));
  if (json) headers["Content-Type"] = "application/json";
  const response = await fetchFromServer(buildUrl(path, query), {
    method,
    headers,
    body: json ? JSON.stringify(json) : body,
    signal: signal?.(),
  });
  if (response.status === 401 && (await promptForKey())) return sendRequest(...arguments);
  if (!response.ok) throw createResponseError(response.status, await response.json().catch(() => null));
  return response;
}

/** Uses XMLHttpRequest, since `fetch` does not report an upload's progress. Resolves to the JSON reply. */
export async function uploadFiles(path, files, { query, signal, onProgress }) {
  signal.throwIfAborted();
  const request = Object.assign(new XMLHttpRequest(), { responseType: "json" });
  request.open("POST", buildUrl(path, query));
  for (const header of Object.entries(buildAuthHeaders(sessionStorage.getItem(KEY_STORAGE_NAME)))) request.setRequestHeader(...header);
  request.upload.onprogress = ({ loaded, total }) => onProgress(loaded / total);
  signal.addEventListener("abort", () => request.abort());
  await new Promise((resolve) => Object.assign(request, { onloadend: resolve }).send(buildFormData(files)));
  if (!request.status) throw new Error("The upload was interrupted: the server cannot be reached, or the file cannot be read.");
  if (request.status === 401 && (await promptForKey())) return uploadFiles(...arguments);
  if (request.status >= 300) throw createResponseError(request.status, request.response);
  return request.response;
}

/** For a query that may take longer than READ_TIMEOUT_MS. */
export const queryJson = async (path, query, signal) => (await sendRequest("GET", path, { query, signal: () => signal })).json();

/** Times out after READ_TIMEOUT_MS, so that an unresponsive server is reported as stale. */
export async function getJson(path, query) {
  const signal = () => AbortSignal.timeout(READ_TIMEOUT_MS);
  return (await sendRequest("GET", path, { query, signal })).json();
}

export function buildFormData(files) {
  const body = new FormData();
  for (const file of files) body.append("file", file);
  return body;
}

/** Fetched rather than linked, since an <img> cannot send the key. */
export function createCropImage(member) {
  const title = `${member.filename ?? member.source.slice(0, 12)}, similarity ${member.similarity}`;
  const image = html("img", { alt: "", title, onload: () => URL.revokeObjectURL(image.src) });
  sendRequest("GET", `crops/${member.id}`)
    .then(async (response) => (image.src = URL.createObjectURL(await response.blob())))
    .catch(() => (image.alt = "gone"));
  return image;
}
