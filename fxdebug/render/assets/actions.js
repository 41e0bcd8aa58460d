// What the user can do: select, fold and unfold, and move through the graph and along the NaN's path.

const READING_ZOOM = 1; // at which the smallest text is 11 px
const UNFOLDING_ZOOM = 0.8; // as far as the view draws back to show all of a group that is unfolded

// A parameter or a bridged node has no box, so `item` is then the box that took it in.
const selection = { item: null, node: null, step: 0 };

function select(item, node = item?.node ?? null) {
  Object.assign(selection, { item, node });
  const step = report.failure?.path.indexOf(node) ?? -1;
  if (step >= 0) selection.step = step;
  showDetails();
  showStep();
  markTableRows();
  byId("announcement").textContent = announcement(item, node);
  redraw();
}

function announcement(item, node) {
  if (!item) return node?.title ?? "";
  const state = item.isGroup ? (item.open ? "unfolded" : "folded") : item.role;
  const marks = Object.values(item.marks ?? {});
  return present([node ? titleOf(node) : item.title, state, FLAG_NAMES[item.flag], marks]).join(", ");
}

function refold() {
  buildScene();
  markHits();
}

// Select an item, unfolding whatever hides it.
function goTo(item, node) {
  const closed = item ? ancestors(item).filter((group) => !group.open) : [];
  for (const group of closed) group.open = true;
  if (closed.length) refold();
  if (item) centreOn(item, Math.max(camera.zoom, READING_ZOOM));
  select(item, node);
}

const goToNode = (node) => goTo(node.home, node);

function goToFailure() {
  if (report.failure?.node) goToNode(report.failure.node);
}

// The middle of the group's top edge stays where it is on screen, unless that leaves some of it out of view.
function toggle(group, change = () => (group.open = !group.open)) {
  const [x, y] = [group.x + group.width / 2, group.y];
  change();
  refold();
  moveCamera(camera.x + group.x + group.width / 2 - x, camera.y + group.y - y);
  reveal(group, UNFOLDING_ZOOM);
  select(group);
}

function unfoldAll(group) {
  const open = (item) => {
    if (!item.isGroup) return;
    item.open = true;
    item.children.forEach(open);
  };
  toggle(group, () => open(group));
}

function foldAround(item) {
  const group = item && isOpen(item) ? item : item?.parent;
  if (group?.parent) toggle(group);
}

function resetView() {
  for (const item of report.items) if (item.isGroup) item.open = item.openAtFirst;
  clearSearch();
  expandHeader(false);
  resetHistory();
  resetTable();
  measureCanvas();
  refold();
  selection.step = 0;
  const red = report.failure?.node?.home?.box;
  if (red) {
    camera.zoom = 1;
    goToFailure();
    if (report.isMistake) fillWithGraph();
    // Bring in what fed the red node and what is related to it, as far as the red node stays in view.
    const related = report.failure.related.map((node) => node.home?.box);
    reveal(around([red, ...red.incoming.map((edge) => edge.source), ...present(related)]));
    return reveal(red);
  }
  fit(report.root, READING_ZOOM);
  const largest = scene.boxes.reduce((best, box) => ((box.count ?? 0) > (best?.count ?? 0) ? box : best), null);
  const telling = report.failure?.related[0]?.home?.box ?? largest;
  if (telling) reveal(telling);
  select(null);
}

// A mistake's red node is often the last, and the layers above it say more than the space below it.
function fillWithGraph() {
  const { height } = report.root;
  const lowest = Math.max(height + MARGIN - camera.height / 2, height / 2);
  moveCamera(camera.x, Math.min(camera.y, lowest));
}

function stepAlongPath(by) {
  const path = report.failure?.path ?? [];
  if (!path.length) return;
  // From elsewhere in the graph, the first step returns to where the path was left.
  const isOnPath = path[selection.step] === selection.node;
  goToNode(path[clamp(selection.step + (isOnPath ? by : 0), 0, path.length - 1)]);
}

function showStep() {
  const path = report.failure?.path ?? [];
  byId("trail").hidden = !path.length;
  const holdsNaN = (tensor) => tensor?.flag === "nan";
  const value = path.some((node) => node.outputs.some(holdsNaN) || node.gradients.some(holdsNaN))
    ? "NaN"
    : "inf";
  const position = `${grouped(selection.step + 1)} / ${grouped(path.length)}`;
  byId("trail-step").textContent = `${value} path ${position}`;
}

function moveTo(item) {
  if (!item) return;
  if (!encloses(viewport(-0.05), item)) centreOn(item);
  select(item);
}

function nearestToCentre() {
  const distance = ({ x, y, width, height }) =>
    Math.hypot(x + width / 2 - camera.x, y + height / 2 - camera.y);
  return scene.boxes.reduce((best, box) => (distance(box) < distance(best) ? box : best), scene.boxes[0]);
}

// Follow an edge up (-1) or down (1), to the box that ran nearest in time.
function followEdge(direction) {
  const item = selection.item;
  if (!item) return moveTo(nearestToCentre());
  if (isOpen(item)) return stepInOrder(direction);
  const boxes = direction < 0 ? item.incoming.map((e) => e.source) : item.outgoing.map((e) => e.target);
  moveTo(boxes.sort((a, b) => direction * (a.order - b.order))[0]);
}

// Go to the box that ran before (-1) or after (1), which reaches every box.
function stepInOrder(direction) {
  let item = selection.item;
  if (!item) return moveTo(nearestToCentre());
  const isEntering = isOpen(item) && direction > 0;
  while (item && isOpen(item)) item = item.children[0];
  if (item) moveTo(scene.boxes[item.order + (isEntering ? 0 : direction)]);
}

function switchTheme() {
  const { dataset } = document.documentElement;
  const isDark = dataset.theme
    ? dataset.theme === "dark"
    : matchMedia("(prefers-color-scheme: dark)").matches;
  dataset.theme = isDark ? "light" : "dark";
}
