// Shows the page that the URL hash selects, and refreshes it every POLL_MS.

import { getJson, hasApiKey, promptForKey } from "./api.js";
import { addListener, getElement, setText } from "./dom.js";
import * as jobs from "./jobs.js";
import * as map from "./map.js";
import * as monitor from "./monitor.js";
import * as review from "./review.js";
import * as tryPage from "./try.js";
import * as vocabulary from "./vocabulary.js";

const PAGES = { try: tryPage, jobs, map, review, vocabulary, monitor };
const POLL_MS = 2000;
let lastResponseTime;

function getCurrentPage() {
  const name = location.hash.slice(1).split("?")[0];
  return Object.hasOwn(PAGES, name) ? name : "try";
}

async function refreshPage() {
  let errorMessage = "";
  try {
    const stats = await getJson("stats");
    await PAGES[getCurrentPage()].refreshPage(stats);
    lastResponseTime = new Date();
    getElement("connection").textContent = `Version ${stats.vocabulary_version}, ${stats.mode}`;
  } catch (error) {
    const since = lastResponseTime ? `since ${lastResponseTime.toLocaleTimeString()}` : "yet";
    errorMessage = `No fresh data ${since}: ${error.message}`;
    getElement("connection").textContent = "Not connected";
  }
  getElement("change-key").hidden = !hasApiKey();
  document.body.classList.toggle("is-stale", Boolean(errorMessage));
  getElement("stale").hidden = !errorMessage;
  setText(getElement("stale"), errorMessage);
}

function showPage() {
  for (const link of document.querySelectorAll("header a")) {
    const name = link.hash.slice(1);
    getElement(`${name}-page`).hidden = name !== getCurrentPage();
    link.ariaCurrent = name === getCurrentPage() ? "page" : null;
  }
  return refreshPage();
}

async function pollServer() {
  if (!document.hidden) await refreshPage();
  setTimeout(pollServer, POLL_MS);
}

addListener("change-key", "click", () => promptForKey("Change the API key"));
addEventListener("hashchange", showPage);
addEventListener("vocabularychange", refreshPage);
addEventListener("catalogchange", refreshPage);
document.addEventListener("visibilitychange", refreshPage);
await showPage();
setTimeout(pollServer, POLL_MS);
