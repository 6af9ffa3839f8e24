// The Review page: a batch of crops to answer, and the class's estimated precision.

import { getJson, queryJson } from "./api.js";
import { exportDataset } from "./dataset.js";
import { addListener, formatCount, getElement, html, setOptions, setText, withoutRepeats } from "./dom.js";
import { ReviewCard } from "./review-card.js";
import { showReviewList } from "./review-list.js";
import { describeTraining, searchCollections } from "./training.js";

const BATCH_SIZE = 20;
let cards = [];
/** The answered cards of every batch of this class, in order, for undo. */
let answeredCards = [];
let stats, collection, latestRefresh;
/** What the cards and the estimate were requested for; and the catalog's state when the estimate was. */
let shownKey, shownDataKey;
let needsBatch = true;

const getQuery = () => ({ collection: getElement("review-collection").value, label: getElement("review-label").value });
const formatPercentage = (fraction) => `${Math.round(100 * fraction)}%`;

export async function refreshPage(latestStats = stats) {
  stats = latestStats;
  const token = (latestRefresh = {});
  const { collections } = await getJson("map");
  if (token !== latestRefresh) return;
  setOptions(getElement("review-collection"), collections.map(({ name }) => [name, name]));
  collection = collections.find(({ name }) => name === getQuery().collection);
  [getElement("no-review").hidden, getElement("review-content").hidden] = [Boolean(collection), !collection];
  if (!collection) return clearCards();
  const dataKey = JSON.stringify([stats.store_id, collection.id, collection.revision, stats.vocabulary_version, stats.catalog.relabelling_pending, stats.training]);
  if (dataKey === shownDataKey && !needsBatch) return;

  const [{ counts }, { classes }] = await Promise.all([queryJson("detections/counts", { collection: collection.name }), getJson("vocabulary")]);
  if (token !== latestRefresh) return;
  showLabelOptions(counts, classes);
  const key = JSON.stringify([stats.store_id, collection.id, getQuery().label]);
  if (key !== shownKey) clearCards();
  shownKey = key;
  const isNewBatch = needsBatch || !cards.length;
  const { detections, precision } = await queryJson("review", { ...getQuery(), limit: isNewBatch ? BATCH_SIZE : 1 });
  if (token !== latestRefresh) return;
  shownDataKey = dataKey;
  if (isNewBatch) showCards(detections);
  showEstimate(precision);
  showTraining(classes.find(({ name }) => name === getQuery().label)?.training);
  getElement("review-search").hidden = !(stats.training.adapted_classes && collection.imagery_bytes);
  getElement("review-no-imagery").hidden = collection.imagery_bytes > 0;
}

/** A live class stays listed after its last detection is rejected, so that the answers can be undone. */
function showLabelOptions(counts, classes) {
  const { label } = getQuery();
  const labels = new Set(counts.map((count) => count.label));
  if (answeredCards.length && (label === "unknown" || classes.some(({ name }) => name === label))) labels.add(label);
  const sorted = [...labels].sort((a, b) => (a === "unknown") - (b === "unknown") || a.localeCompare(b));
  setOptions(getElement("review-label"), sorted.map((name) => [name, name]));
}

function clearCards() {
  [cards, answeredCards, needsBatch, shownKey] = [[], [], true, undefined];
  if (getElement("review-grid").contains(document.activeElement)) getElement("review-page").focus({ preventScroll: true });
  getElement("review-grid").replaceChildren();
  getElement("estimate").replaceChildren();
  showTraining(null);
  getElement("review-done").hidden = getElement("next-batch").hidden = true;
}

function showCards(detections) {
  const { label } = getQuery();
  const hadFocus = [getElement("next-batch"), getElement("review-page"), document.body].includes(document.activeElement) || document.activeElement.hash === "#review";
  cards = detections.map((detection) => new ReviewCard(detection, detection.subclass === label ? label : detection.label, handleAnswer));
  needsBatch = false;
  getElement("review-grid").replaceChildren(...cards.map(({ element }) => element));
  [getElement("review-done").hidden, getElement("next-batch").hidden] = [cards.length > 0, !cards.length];
  if (hadFocus) (cards[0]?.element ?? getElement("review-page")).focus();
}

function showEstimate({ estimate, lower, upper, confidence, sample_size, reviewed_count, detection_count }) {
  const lines = estimate === null
    ? ["Not yet", "Answer about ten crops in order, for a first estimate."]
    : [formatPercentage(estimate), `${formatPercentage(lower)} to ${formatPercentage(upper)}, with ${formatPercentage(confidence)} confidence`];
  lines.push(`From ${formatCount(sample_size, "random answer")}. ${reviewed_count.toLocaleString()} of ${formatCount(detection_count, "detection")} reviewed; answers on weaker ones are saved, but not counted here.`);
  const element = getElement("estimate");
  if (!element.childElementCount) element.append(html("p", { class: "figure" }), html("p"), html("p", { class: "quiet" }));
  lines.forEach((line, index) => setText(element.children[index], line));
}

function showTraining(training) {
  const element = getElement("review-training"), key = JSON.stringify(training);
  if (key !== element.renderedKey) element.replaceChildren(...describeTraining(training));
  element.renderedKey = key;
}

function handleAnswer(card) {
  answeredCards.push(card);
  const index = cards.indexOf(card);
  const next = [...cards.slice(index), ...cards].find(({ isAnswered }) => !isAnswered);
  (next?.element ?? getElement("next-batch")).focus();
}

/** A card of an earlier batch returns to the grid. */
function undoLastAnswer() {
  const card = answeredCards.findLast(({ isAnswered }) => isAnswered);
  if (!card) return;
  if (!cards.includes(card)) {
    cards.unshift(card);
    getElement("review-grid").prepend(card.element);
    [getElement("review-done").hidden, getElement("next-batch").hidden] = [true, false];
  }
  card.undo();
}

async function loadNextBatch() {
  await Promise.all(cards.map(({ lastRequest }) => lastRequest));
  needsBatch = true;
  await refreshPage();
}

function handleKey(event) {
  if (event.ctrlKey || event.metaKey || event.altKey || event.target.matches("select")) return;
  const index = cards.findIndex(({ element }) => element.contains(event.target)), card = cards[index];
  const focusNext = () => cards[index + 1]?.element.focus(), focusPrevious = () => cards.at(index < 0 ? -1 : Math.max(index - 1, 0))?.element.focus();
  const moves = { j: focusNext, ArrowRight: focusNext, k: focusPrevious, ArrowLeft: focusPrevious };
  const answers = { a: () => card?.accept(), x: () => card?.reject(), r: () => card?.relabel(), u: undoLastAnswer };
  // A held key would answer crops that nobody has looked at.
  const action = moves[event.key] ?? (!event.repeat && answers[event.key.toLowerCase()]);
  if (!action) return;
  event.preventDefault();
  return action();
}

for (const id of ["review-collection", "review-label"]) addListener(id, "change", () => (clearCards(), refreshPage()));
addListener("review-page", "keydown", handleKey);
addListener("next-batch", "click", withoutRepeats(loadNextBatch));
addListener("list-reviews", "click", withoutRepeats(async () => {
  if (await showReviewList(getQuery().collection)) await (clearCards(), refreshPage());
}));
addListener("review-search", "click", withoutRepeats(() => searchCollections([collection.name])));
addListener("review-export", "click", withoutRepeats(() => exportDataset(collection)));
addListener("undo-answer", "click", withoutRepeats(undoLastAnswer));
