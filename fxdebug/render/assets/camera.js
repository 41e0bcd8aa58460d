// Pan and zoom, by mouse, trackpad and touch. The camera is the point of the graph at the canvas's centre.

const MIN_ZOOM = 0.05; // bounds how many boxes can be on screen at once
const MAX_ZOOM = 4;
const DRAG_THRESHOLD = 4;
const MARGIN = 24; // pixels around a box that is brought into view

const camera = { x: 0, y: 0, zoom: 1, width: 0, height: 0, dragged: false };

function moveCamera(x, y, zoom = camera.zoom) {
  Object.assign(camera, { x, y, zoom: clamp(zoom, MIN_ZOOM, MAX_ZOOM) });
  requestPaint();
}

function panBy(dx, dy) {
  moveCamera(camera.x + dx / camera.zoom, camera.y + dy / camera.zoom);
}

// The point at (dx, dy) pixels from the centre stays where it is.
function zoomBy(factor, dx = 0, dy = 0) {
  const zoom = clamp(camera.zoom * factor, MIN_ZOOM, MAX_ZOOM);
  const drift = 1 / camera.zoom - 1 / zoom;
  moveCamera(camera.x + dx * drift, camera.y + dy * drift, zoom);
}

function viewport(margin = 0) {
  const [width, height] = [camera.width, camera.height].map(
    (size) => (size * (1 + 2 * margin)) / camera.zoom,
  );
  return { x: camera.x - width / 2, y: camera.y - height / 2, width, height };
}

function encloses(outer, inner) {
  const across = inner.x >= outer.x && inner.x + inner.width <= outer.x + outer.width;
  return across && inner.y >= outer.y && inner.y + inner.height <= outer.y + outer.height;
}

function overlaps(a, b) {
  return a.x <= b.x + b.width && b.x <= a.x + a.width && a.y <= b.y + b.height && b.y <= a.y + a.height;
}

function around(boxes) {
  const [x, y] = ["x", "y"].map((side) => boxes.reduce((least, box) => Math.min(least, box[side]), Infinity));
  const reach = (far) => boxes.reduce((most, box) => Math.max(most, far(box)), 0);
  return { x, y, width: reach((box) => box.x + box.width - x), height: reach((box) => box.y + box.height - y) };
}

// A box that is larger than the canvas is shown from its top left, where its heading is.
function centreOn(box, zoom = camera.zoom) {
  const within = (size, room) => Math.min(size, (room * 0.9) / zoom) / 2;
  moveCamera(box.x + within(box.width, camera.width), box.y + within(box.height, camera.height), zoom);
}

function fit(box, least = MIN_ZOOM) {
  const zoom = 0.9 * Math.min(camera.width / box.width, camera.height / box.height);
  centreOn(box, clamp(zoom, least, 1));
}

// Move as little as shows the box, or its top. Where that helps, draw back as far as `least`.
function reveal(box, least = camera.zoom) {
  const room = { width: camera.width - 2 * MARGIN, height: camera.height - 2 * MARGIN };
  const fitting = Math.min(room.width / box.width, room.height / box.height);
  const zoom = clamp(fitting, Math.min(least, camera.zoom), camera.zoom);
  const [across, down] = [room.width / 2 / zoom, room.height / 2 / zoom];
  const middle = box.x + box.width / 2;
  const slack = Math.max(across - box.width / 2, 0);
  const y = Math.min(Math.max(camera.y, box.y + box.height - down), box.y + down);
  moveCamera(clamp(camera.x, middle - slack, middle + slack), y, zoom);
}

function fromCentre(event) {
  const { left, top } = byId("canvas").getBoundingClientRect();
  return [event.clientX - left - camera.width / 2, event.clientY - top - camera.height / 2];
}

// The wheel scrolls, as a graph is mostly tall. A pinch on a trackpad arrives as a wheel with Ctrl held.
function onWheel(event) {
  // Until it is clicked, a viewer inside a notebook lets the notebook scroll past it.
  if (window !== window.top && !document.hasFocus()) return;
  event.preventDefault();
  const unit = [1, 16, camera.height][event.deltaMode];
  const [dx, dy] = [event.deltaX * unit, event.deltaY * unit];
  if (event.ctrlKey || event.metaKey) zoomBy(Math.exp(-clamp(dy, -30, 30) / 120), ...fromCentre(event));
  else if (event.shiftKey) panBy(dx || dy, 0);
  else panBy(dx, dy);
}

function followPointers(canvas) {
  const held = new Map();
  const distance = (a, b) => Math.hypot(a.clientX - b.clientX, a.clientY - b.clientY);
  canvas.addEventListener("pointerdown", (event) => {
    if (event.button !== 0) return;
    held.set(event.pointerId, event);
    camera.dragged = false;
  });
  canvas.addEventListener("pointermove", (event) => {
    if (!event.buttons) held.delete(event.pointerId);
    const last = held.get(event.pointerId);
    if (!last || (!camera.dragged && distance(last, event) < DRAG_THRESHOLD)) return;
    // Capturing any earlier would take the click away from the node under the pointer.
    canvas.setPointerCapture(event.pointerId);
    camera.dragged = true;
    held.set(event.pointerId, event);
    const other = [...held.values()].find((pointer) => pointer !== event);
    if (other) zoomBy(distance(event, other) / (distance(last, other) || 1), ...fromCentre(other));
    else panBy(last.clientX - event.clientX, last.clientY - event.clientY);
  });
  for (const type of ["pointerup", "pointercancel"]) {
    canvas.addEventListener(type, (event) => held.delete(event.pointerId));
  }
}

function measureCanvas() {
  const { width, height } = byId("viewport").getBoundingClientRect();
  Object.assign(camera, { width, height });
}

// `onFirstSize` waits until the canvas has a size, which a notebook's hidden output lacks.
function startCamera(onFirstSize) {
  const canvas = byId("canvas");
  canvas.addEventListener("wheel", onWheel, { passive: false });
  followPointers(canvas);
  new ResizeObserver(([{ contentRect }]) => {
    if (!contentRect.width || !contentRect.height) return;
    const isFirst = !camera.width;
    measureCanvas();
    if (isFirst) onFirstSize();
    paint();
  }).observe(byId("viewport"));
}
