// A layer of detections in typed arrays: colours, visibility, totals, hit tests and drawing.
// Coordinates are integers, UNITS_PER_WORLD to the side of the world; a window is [x1, y1, x2, y2].

export const UNITS_PER_WORLD = 2 ** 32;
export const CHANGE_KINDS = ["appeared", "disappeared", "unchanged"];
export const CHANGE_COLOURS = ["#00e676", "#ff5252", "#b8c4d0"];
const GOLDEN_ANGLE = 137.508;
const MIN_OUTLINE_PIXELS = 5, DOT_PIXELS = 3;

const PALETTE = ["#ff3b3b", "#2ee62e", "#3d8bff", "#ff9500", "#ff4fd8", "#00e5ff", "#a970ff", "#d4ff5e", "#ffb3a7", "#009e8e", "#b5651d", "#b9c9ff"];
const coloursByClassId = new Map([[0, "#fff"]]);

/** Id 0 is "unknown". A class takes the first unused colour from the one that its id selects, and keeps it. */
export function getClassColour(classId) {
  if (!coloursByClassId.has(classId)) {
    const usedColours = new Set(coloursByClassId.values());
    const candidates = PALETTE.map((_, offset) => PALETTE[(classId + offset) % PALETTE.length]);
    coloursByClassId.set(classId, candidates.find((colour) => !usedColours.has(colour)) ?? `hsl(${(classId * GOLDEN_ANGLE) % 360} 80% 65%)`);
  }
  return coloursByClassId.get(classId);
}

export class DetectionLayer {
  /** `columns` is the reply of GET /map/{name}/layer. */
  constructor(columns) {
    const { ids, class_ids, changes, origin, corners } = columns;
    Object.assign(this, { ids, classIds: class_ids, changes, total: columns.total, labels: columns.labels, digest: columns.digest });
    Object.keys(this.labels).map(Number).forEach(getClassColour); // in order of id, not of drawing
    this.isOverLimit = this.total > ids.length;
    this.corners = Float64Array.from(corners, (value, index) => value + origin[index % 2]);
    this.envelopes = new Float64Array(4 * ids.length);
    for (let index = 0; index < 2 * ids.length; index++) {
      const axis = index % 2, start = 4 * (index - axis) + axis, values = this.corners;
      this.envelopes[2 * index - axis] = Math.min(values[start], values[start + 2], values[start + 4], values[start + 6]);
      this.envelopes[2 * index - axis + 2] = Math.max(values[start], values[start + 2], values[start + 4], values[start + 6]);
    }
    this.isShown = new Uint8Array(ids.length);
  }

  applyFilters(hiddenClassIds, hiddenChanges) {
    for (let index = 0; index < this.ids.length; index++) {
      this.isShown[index] = !hiddenClassIds.has(this.classIds[index]) && !hiddenChanges.has(this.changes?.[index]);
    }
  }

  intersects(index, window) {
    const { envelopes } = this, start = 4 * index;
    return envelopes[start] <= window[2] && envelopes[start + 1] <= window[3] && envelopes[start + 2] >= window[0] && envelopes[start + 3] >= window[1];
  }

  /** Returns a map from each key to its { inView, total }. `getKey` returns null to skip an index. */
  countBy(getKey, window) {
    const counts = new Map();
    for (let index = 0; index < this.ids.length; index++) {
      const key = getKey(index);
      if (key === null) continue;
      const count = counts.get(key) ?? counts.set(key, { inView: 0, total: 0 }).get(key);
      count.total++;
      count.inView += this.intersects(index, window);
    }
    return counts;
  }

  listShown(window) {
    const indices = [];
    for (let index = 0; index < this.ids.length; index++) if (this.isShown[index] && this.intersects(index, window)) indices.push(index);
    return indices;
  }

  /** Returns the id of the smallest shown box that contains the point, or else of the nearest within `tolerance`. */
  findNearest(x, y, tolerance) {
    let best = { distance: tolerance, area: Infinity };
    for (const index of this.listShown([x - tolerance, y - tolerance, x + tolerance, y + tolerance])) {
      const { distance, area } = measurePolygon(this.corners.subarray(8 * index, 8 * index + 8), x, y);
      if (distance < best.distance || (distance === best.distance && area < best.area)) best = { distance, area, id: this.ids[index] };
    }
    return best.id;
  }

  /** Draws the square of `side` pixels at (`left`, `top`). Small boxes are dots, at most one to a cell of the dot's size. */
  draw(context, left, top, unitsPerPixel, side) {
    const margin = DOT_PIXELS * unitsPerPixel, span = side * unitsPerPixel;
    const indices = this.listShown([left - margin, top - margin, left + span + margin, top + span + margin]);
    const { envelopes, corners } = this, filledCells = new Set();
    for (const [key, group] of Map.groupBy(indices, (index) => (this.changes ?? this.classIds)[index])) {
      const outlines = new Path2D();
      context.fillStyle = this.changes ? CHANGE_COLOURS[key] : getClassColour(key);
      if (this.changes) filledCells.clear(); // a change must not be hidden by an unchanged neighbour
      for (const index of group) {
        const x1 = (envelopes[4 * index] - left) / unitsPerPixel, y1 = (envelopes[4 * index + 1] - top) / unitsPerPixel;
        const x2 = (envelopes[4 * index + 2] - left) / unitsPerPixel, y2 = (envelopes[4 * index + 3] - top) / unitsPerPixel;
        if (Math.max(x2 - x1, y2 - y1) < MIN_OUTLINE_PIXELS) {
          const x = Math.round((x1 + x2 - DOT_PIXELS) / 2), y = Math.round((y1 + y2 - DOT_PIXELS) / 2);
          const cell = Math.floor(y / DOT_PIXELS) * side + Math.floor(x / DOT_PIXELS);
          if (!filledCells.has(cell)) context.fillRect(x, y, DOT_PIXELS, DOT_PIXELS);
          filledCells.add(cell);
          continue;
        }
        // Path2D.closePath takes time in proportion to the path's length, so return to the first corner instead.
        for (let corner = 0; corner <= 4; corner++) {
          const start = 8 * index + 2 * (corner % 4);
          outlines[corner ? "lineTo" : "moveTo"]((corners[start] - left) / unitsPerPixel, (corners[start + 1] - top) / unitsPerPixel);
        }
      }
      // Strokes of one pixel rasterize many times faster than wider ones.
      const strokes = indices.length > 2000 ? [[context.fillStyle, 1 / devicePixelRatio]] : [["#0009", 3.5], [context.fillStyle, 1.75]];
      for (const [strokeStyle, lineWidth] of strokes) Object.assign(context, { strokeStyle, lineWidth, lineCap: "square" }).stroke(outlines);
    }
  }
}

/** The area of a convex polygon of flat `corners`, and its distance from a point: 0 inside. */
function measurePolygon(corners, x, y) {
  let distance = Infinity, signedArea = 0, unsignedArea = 0;
  for (let start = 0; start < 8; start += 2) {
    const [x1, y1, x2, y2] = [corners[start] - x, corners[start + 1] - y, corners[(start + 2) % 8] - x, corners[(start + 3) % 8] - y];
    const [dx, dy] = [x2 - x1, y2 - y1];
    const fraction = Math.min(Math.max(-(x1 * dx + y1 * dy) / (dx * dx + dy * dy || 1), 0), 1);
    distance = Math.min(distance, Math.hypot(x1 + fraction * dx, y1 + fraction * dy));
    signedArea += (x1 * y2 - x2 * y1) / 2;
    unsignedArea += Math.abs(x1 * y2 - x2 * y1) / 2;
  }
  const area = Math.abs(signedArea);
  return { area, distance: area && unsignedArea <= area * (1 + 1e-9) ? 0 : distance };
}
