// DOM helpers. The page is built from nodes, so a class name is never parsed as HTML.

export const getElement = (id) => document.getElementById(id);

function populateNode(node, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) {
    if (typeof value === "function") node.addEventListener(name.slice(2), value);
    else if (value !== false && value != null) node.setAttribute(name, value);
  }
  node.append(...children.flat().filter((child) => child !== false && child != null));
  return node;
}

export const html = (tag, attributes = {}, ...children) =>
  populateNode(document.createElement(tag), attributes, children);

export const svg = (tag, attributes = {}, ...children) =>
  populateNode(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);

export const createButton = (label, action, attributes = {}) =>
  html("button", { type: "button", onclick: withErrorToast(withoutRepeats(action)), ...attributes }, label);

export const formatCount = (count, noun) => `${count.toLocaleString()} ${noun}${count === 1 ? "" : "s"}`;

export function formatBytes(byteCount) {
  const exponent = Math.min(Math.floor(Math.log2(byteCount || 1) / 10), 4);
  return `${(byteCount / 1024 ** exponent).toLocaleString([], { maximumFractionDigits: 1 })} ${["B", "KiB", "MiB", "GiB", "TiB"][exponent]}`;
}

/** Keeps the chosen value if it is still listed. Unchanged options are left alone, so an open list stays open. */
export function setOptions(select, labelsByValue, defaultValue = labelsByValue[0]?.[0]) {
  const entries = labelsByValue.map((entry) => entry.map(String));
  const previous = select.length ? select.value : null;
  if (JSON.stringify(entries) === JSON.stringify([...select].map(({ value, textContent }) => [value, textContent]))) return;
  select.replaceChildren(...entries.map(([value, label]) => html("option", { value }, label)));
  select.value = entries.some(([value]) => value === previous) ? previous : defaultValue;
}

/** Leaves an unchanged live region alone, so that a screen reader does not repeat it. */
export function setText(element, text) {
  if (element.textContent !== text) element.textContent = text;
}

export const formatTimestamp = (time) =>
  new Date(time).toLocaleString([], { dateStyle: "medium", timeStyle: "short" });

let toastTimer;
export function showToast(...content) {
  replaceKeepingFocus(getElement("toast"), content);
  clearTimeout(toastTimer);
  toastTimer = setTimeout(() => replaceKeepingFocus(getElement("toast"), []), 10_000);
}

/** If `parent` held the focus, it moves to the control at the same index, or else to the page. */
export function replaceKeepingFocus(parent, children) {
  const listControls = () => [...parent.querySelectorAll("button:enabled, input:enabled")];
  const index = listControls().indexOf(document.activeElement);
  parent.replaceChildren(...children);
  if (index < 0) return;
  const target = listControls().slice(0, index + 1).at(-1) ?? document.querySelector("main > :not([hidden])");
  target.focus({ preventScroll: true });
}

/** Ignores events while `action` runs, and a double click's second click, which may hit a new element. */
export function withoutRepeats(action) {
  let isRunning = false;
  return async (event) => {
    if (isRunning || event?.detail > 1) return event?.preventDefault();
    isRunning = true;
    try {
      await action(event);
    } finally {
      isRunning = false;
    }
  };
}

/** Wraps an event handler, so that an error's message is shown in a toast. */
export function withErrorToast(action) {
  return async (event) => {
    try {
      await action(event);
    } catch (error) {
      showToast(html("span", { class: "bad" }, error.message));
    }
  };
}

export const addListener = (id, type, action) => getElement(id).addEventListener(type, withErrorToast(action));

export function openDialog(title, content, attributes = {}) {
  const dialog = html("dialog", { "aria-label": title, ...attributes }, content);
  dialog.addEventListener("close", () => dialog.remove());
  document.body.append(dialog);
  dialog.showModal();
  return dialog;
}

/**
 * Stays open and shows the error until `submit` succeeds. Resolves to false if cancelled.
 * `submit` receives a signal that aborts when the user cancels.
 */
export function showFormDialog(title, submitLabel, fields, submit, { canCancelSubmit = true, className } = {}) {
  const errorElement = html("p", { class: "bad", role: "alert" });
  const controller = new AbortController();
  const onsubmit = withoutRepeats(async (event) => {
    event.preventDefault();
    [form.ariaBusy, cancel.disabled, errorElement.textContent] = [true, !canCancelSubmit, ""];
    try {
      await submit(controller.signal);
      dialog.close("done");
    } catch (error) {
      errorElement.textContent = error.message;
      if (!dialog.open) throw error;
    } finally {
      [form.ariaBusy, cancel.disabled] = [false, false];
    }
  });
  const cancel = createButton("Cancel", () => (controller.abort(), dialog.close()));
  const actions = html("div", { class: "row" }, html("button", { class: "primary" }, submitLabel), cancel);
  const form = html("form", { onsubmit: withErrorToast(onsubmit) }, html("h2", {}, title), fields, errorElement, actions);
  const dialog = openDialog(title, form, { class: className, oncancel: () => controller.abort() });
  return new Promise((resolve) =>
    dialog.addEventListener("close", () => resolve(dialog.returnValue === "done")),
  );
}

export const createField = (label, input) => html("label", { class: "field" }, label, input);

export function saveBlob(blob, name) {
  const href = URL.createObjectURL(blob);
  html("a", { href, download: name }).click();
  setTimeout(() => URL.revokeObjectURL(href), 60_000);
}

/** If `element` held the focus, it moves to the page. */
export function removeKeepingFocus(element) {
  if (element.contains(document.activeElement)) element.closest("main > *").focus({ preventScroll: true });
  element.remove();
}
