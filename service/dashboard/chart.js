// A small line chart over time. A gap in the samples is drawn as a gap.

import { html, svg } from "./dom.js";

const [WIDTH, HEIGHT, LEFT, TOP, BOTTOM] = [320, 130, 42, 8, 112];
const GAP_SECONDS = 10;

function roundUp(value) {
  const power = 10 ** Math.floor(Math.log10(value));
  return [1, 2, 4, 6, 10].map((step) => step * power).find((top) => top >= value);
}

/** `series` maps a field of the samples to its label. */
export function createChart({ title, series, format, minAxisLimit }, samples, marks, [start, end]) {
  const fields = Object.keys(series);
  const maxValue = Math.max(minAxisLimit, ...samples.flatMap((sample) => fields.map((name) => sample[name] ?? 0)));
  const top = roundUp(maxValue);
  const x = (time) => LEFT + ((WIDTH - LEFT - 2) * (time - start)) / (end - start);
  const y = (value) => BOTTOM - ((BOTTOM - TOP) * value) / top;

  const grid = [0, top / 2, top].flatMap((value) => [
    svg("line", { class: "grid", x1: LEFT, x2: WIDTH, y1: y(value), y2: y(value) }),
    svg("text", { x: LEFT - 5, y: y(value) + 3, "text-anchor": "end" }, format(value)),
  ]);
  const createTimeLabel = (time, anchor) =>
    svg("text", { x: x(time), y: HEIGHT - 4, "text-anchor": anchor }, new Date(1000 * time).toLocaleTimeString());
  const markLines = marks.map(({ time, summary }) =>
    svg("line", { class: "mark", x1: x(time), x2: x(time), y1: TOP, y2: BOTTOM }, svg("title", {}, summary)),
  );
  const lines = fields.map((name, index) => {
    const points = samples.filter((sample) => sample[name] !== null);
    const steps = points.map(({ time, [name]: value }, pointIndex) => {
      const isContinuous = pointIndex > 0 && time - points[pointIndex - 1].time < GAP_SECONDS;
      return `${isContinuous ? "L" : "M"}${x(time)} ${y(value)}h0`;
    });
    return svg("path", { class: `series-${index}`, d: steps.join("") });
  });
  const latest = fields.map((name, index) => {
    const value = samples.at(-1)?.[name];
    return html("b", { class: `series-${index}` }, ` ${series[name]} ${value == null ? "–" : format(value)}`);
  });
  const svgAttributes = { viewBox: `0 0 ${WIDTH} ${HEIGHT}`, role: "img", "aria-label": `${title} over time` };
  return html("figure", { class: "panel chart" },
    html("figcaption", {}, title, html("span", {}, latest)),
    svg("svg", svgAttributes, grid, createTimeLabel(start, "start"), createTimeLabel(end, "end"), markLines, lines),
  );
}
