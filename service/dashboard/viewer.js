// An image with boxes, which can be zoomed, panned and drawn on. Its units are the image's pixels.

import { formatSize } from "./detection.js";
import { svg } from "./dom.js";

const MIN_CAPTIONED_PX = 28;
const FONT_PX = 13, CHARACTER_PX = 8;
const FRAME_FRACTION = 1 / 6;

const computeDistance = ([x1, y1], [x2, y2]) => Math.hypot(x2 - x1, y2 - y1);
const computeArea = ([a, b, c]) => computeDistance(a, b) * computeDistance(b, c);
const describeDetection = ({ label, subclass, score, ...outline }) =>
  `${subclass ? `${label}: ${subclass}` : label} ${score.toFixed(2)}${outline.length_m == null ? "" : `, ${formatSize(outline)}`}`;
const intersects = (a, b) => a[0] < b[2] && b[0] < a[2] && a[1] < b[3] && b[1] < a[3];
const createRectangle = ([x1, y1, x2, y2], attributes) =>
  svg("rect", { x: x1, y: y1, width: x2 - x1, height: y2 - y1, ...attributes });

export class Viewer {
  #centre = { x: 0, y: 0 };
  #pixelScale = 1; // image pixels for each screen pixel
  #size = { width: 1, height: 1 };
  #image = svg("image", { preserveAspectRatio: "none" });
  #overlay = svg("g");
  #detections = [];
  #drawnBoxes = [];
  #isFitted = true;
  #drag;
  #selected;
  #pointers = new Map(); // screen coordinates by pointer id

  constructor(element, onDraw) {
    this.element = element;
    this.onDraw = onDraw;
    element.append(this.#image, this.#overlay);
    element.addEventListener("wheel", (event) => this.#handleWheel(event), { passive: false });
    element.addEventListener("keydown", (event) => this.#handleKey(event));
    element.addEventListener("pointerdown", (event) => this.#handlePointerDown(event));
    element.addEventListener("pointermove", (event) => this.#handlePointerMove(event));
    element.addEventListener("lostpointercapture", (event) => this.#handlePointerUp(event));
    new ResizeObserver(() => (this.#isFitted ? this.fit() : this.#render())).observe(element);
  }

  get isDrawing() {
    return this.element.classList.contains("drawing");
  }

  showImage(href, width, height) {
    if (href === this.#image.getAttribute("href") && width === this.#size.width && height === this.#size.height) return;
    this.#size = { width, height };
    for (const [name, value] of Object.entries({ href, width, height })) {
      this.#image.setAttribute(name, value);
    }
    this.fit();
  }

  showBoxes(detections, drawnBoxes) {
    // Largest first, so that the pointer reaches an object inside another.
    this.#detections = detections.toSorted((a, b) => computeArea(b.polygon) - computeArea(a.polygon));
    this.#drawnBoxes = drawnBoxes;
    this.#render();
  }

  fit() {
    this.#isFitted = true;
    const { width, height } = this.#size;
    const { clientWidth, clientHeight } = this.element;
    this.#centre = { x: width / 2, y: height / 2 };
    this.#pixelScale = clientWidth ? Math.max(width / clientWidth, height / clientHeight) : 1;
    this.#render();
  }

  zoom(factor, anchor = this.#centre) {
    this.#isFitted = false;
    const pixelScale = Math.min(Math.max(this.#pixelScale / factor, 1 / 32), 64);
    const interpolate = (axis) => anchor[axis] + ((this.#centre[axis] - anchor[axis]) * pixelScale) / this.#pixelScale;
    [this.#centre, this.#pixelScale] = [{ x: interpolate("x"), y: interpolate("y") }, pixelScale];
    this.#render();
  }

  #toImagePoint({ clientX, clientY }) {
    return new DOMPoint(clientX, clientY).matrixTransform(this.element.getScreenCTM().inverse());
  }

  #handleWheel(event) {
    event.preventDefault();
    this.zoom(Math.exp(-event.deltaY / 400), this.#toImagePoint(event));
  }

  #handleKey(event) {
    const pan = (dx, dy) => () => this.#pan(dx * 20 * this.#pixelScale, dy * 20 * this.#pixelScale);
    const action = {
      "+": () => this.zoom(1.25),
      "=": () => this.zoom(1.25),
      "-": () => this.zoom(0.8),
      0: () => this.fit(),
      ArrowLeft: pan(-1, 0),
      ArrowRight: pan(1, 0),
      ArrowUp: pan(0, -1),
      ArrowDown: pan(0, 1),
      Enter: () => this.isDrawing && this.onDraw(this.#getFrameBox()),
    }[event.key];
    if (action && !event.ctrlKey && !event.metaKey) {
      event.preventDefault();
      action();
    }
  }

  #pan(dx, dy) {
    this.#isFitted = false;
    this.#centre = { x: this.#centre.x + dx, y: this.#centre.y + dy };
    this.#render();
  }

  #handlePointerDown(event) {
    this.element.setPointerCapture(event.pointerId);
    this.#pointers.set(event.pointerId, [event.clientX, event.clientY]);
    this.#drag = this.#pointers.size === 1 ? { from: this.#toImagePoint(event) } : null;
    if (this.#drag && !this.isDrawing) this.#selected = this.#detections[event.target.dataset.index];
  }

  #handlePointerMove(event) {
    if (!this.#pointers.has(event.pointerId)) return;
    const previous = [...this.#pointers.values()];
    this.#pointers.set(event.pointerId, [event.clientX, event.clientY]);
    if (this.#drag) return this.#handleDrag(event);
    if (this.#pointers.size !== 2) return;
    const [a, b] = this.#pointers.values();
    const midpoint = this.#toImagePoint({ clientX: (a[0] + b[0]) / 2, clientY: (a[1] + b[1]) / 2 });
    this.zoom((computeDistance(a, b) || 1) / (computeDistance(...previous) || 1), midpoint);
  }

  #handleDrag(event) {
    const [{ from }, to] = [this.#drag, this.#toImagePoint(event)];
    if (!this.isDrawing) return this.#pan(from.x - to.x, from.y - to.y);
    this.#drag.box = [Math.min, Math.max].flatMap((reducer) => [reducer(from.x, to.x), reducer(from.y, to.y)]);
    this.#render();
  }

  #handlePointerUp(event) {
    this.#pointers.delete(event.pointerId);
    const box = this.#drag?.box;
    this.#drag = null;
    if (box && Math.min(box[2] - box[0], box[3] - box[1]) > 4 * this.#pixelScale) this.onDraw(box);
    this.#render();
  }

  #getFrameBox() {
    const halfSide = FRAME_FRACTION * this.element.clientHeight * this.#pixelScale;
    const { x, y } = this.#centre;
    return [x - halfSide, y - halfSide, x + halfSide, y + halfSide];
  }

  /** Returns a caption by detection: above its box, or else below. The selected and the high scores go first. */
  #createCaptions(viewBox) {
    const pixelScale = this.#pixelScale, captions = new Map(), occupiedBoxes = [];
    const getPriority = (detection) => (detection === this.#selected) + detection.score;
    for (const detection of this.#detections.toSorted((a, b) => getPriority(b) - getPriority(a))) {
      const { box, status, label, subclass, score } = detection;
      const isSelected = detection === this.#selected;
      const isLarge = Math.max(box[2] - box[0], box[3] - box[1]) > MIN_CAPTIONED_PX * pixelScale;
      if (!(isLarge || isSelected) || !intersects(box, viewBox)) continue;
      const text = isSelected ? describeDetection(detection) : `${status === "unknown" ? "" : `${subclass ?? label} `}${score.toFixed(2)}`;
      const [width, height] = [text.length * CHARACTER_PX * pixelScale, (FONT_PX + 2) * pixelScale];
      const left = Math.max(Math.min((box[0] + box[2] - width) / 2, viewBox[2] - width), viewBox[0]);
      const candidates = [Math.max(box[1] - height, viewBox[1]), box[3]].map((top) => [left, top, left + width, top + height]);
      const free = candidates.find((candidate) => !occupiedBoxes.some((other) => intersects(candidate, other)));
      if (!free) continue;
      occupiedBoxes.push(free);
      captions.set(detection, svg("text", { x: left + width / 2, y: free[3] - 3 * pixelScale, "font-size": FONT_PX * pixelScale, "text-anchor": "middle" }, text));
    }
    return captions;
  }

  #render() {
    const pixelScale = this.#pixelScale;
    const [width, height] = [this.element.clientWidth * pixelScale, this.element.clientHeight * pixelScale];
    const corner = [this.#centre.x - width / 2, this.#centre.y - height / 2];
    this.element.setAttribute("viewBox", [...corner, width, height].join(" "));
    const captions = this.#createCaptions([...corner, corner[0] + width, corner[1] + height]);
    const shapes = this.#detections.map((detection, index) => {
      const { polygon, status } = detection;
      const shape = svg("polygon", { points: polygon.join(" "), "data-index": index }, svg("title", {}, describeDetection(detection)));
      return svg("g", { class: detection === this.#selected ? `${status} selected` : status }, shape, captions.get(detection));
    });
    const drawnBoxes = [...this.#drawnBoxes, this.#drag?.box].filter(Boolean);
    this.#overlay.replaceChildren(
      svg("g", {}, shapes),
      ...drawnBoxes.map((box) => createRectangle(box, { class: "drawn" })),
      createRectangle(this.#getFrameBox(), { class: "frame" }),
    );
  }
}
