// Bind the keys and the toolbar, and open the report.

const PAN_STEP = 120;
const ZOOM_STEP = 1.3;

const selectedGroup = () => (selection.item?.isGroup && selection.item.parent ? selection.item : null);

// Each row is a line of the help: the keys as shown, what they do, and the action for each `event.key`.
const KEYS = [
  ["↑ ↓", "Follow an edge up or down", { ArrowUp: () => followEdge(-1), ArrowDown: () => followEdge(1) }],
  [
    "← →",
    "The box that ran before or after",
    { ArrowLeft: () => stepInOrder(-1), ArrowRight: () => stepInOrder(1) },
  ],
  ["Enter", "Unfold or fold the selected group", { Enter: () => selectedGroup() && toggle(selectedGroup()) }],
  [
    "E",
    "Unfold everything in the selected group",
    { e: () => selectedGroup() && unfoldAll(selectedGroup()) },
  ],
  ["Backspace", "Fold the group around the selection", { Backspace: () => foldAround(selection.item) }],
  ["F", "Go to the failed node", { f: goToFailure }],
  [
    "N P",
    "Next or previous step of the NaN's path",
    { n: () => stepAlongPath(1), p: () => stepAlongPath(-1) },
  ],
  ["H", "Show or hide the history of the loss", { h: () => showHistory() }],
  ["W", "Show or hide the table of weights, or of own errors", { w: () => showTable() }],
  ["G", "Tint the modules by how much their weights grew", { g: () => tintByGrowth() }],
  ["/", "Search", { "/": () => (byId("search").focus(), byId("search").select()) }],
  [". ,", "Next or previous match", { ".": () => nextHit(1), ",": () => nextHit(-1) }],
  ["+ −", "Zoom, as does Ctrl with the wheel", { "+": zoomIn, "=": zoomIn, "-": zoomOut }],
  ["Shift ↑↓←→", "Pan, as do dragging and the wheel", {}],
  ["0", "Show the whole graph", { 0: () => fit(report.root) }],
  ["R", "Back to the first view", { r: resetView }],
  ["T", "Light or dark", { t: switchTheme }],
  [
    "Esc",
    "Clear the search, then the selection",
    { Escape: () => (byId("search").value ? clearSearch() : select(null)) },
  ],
  ["?", "This list", { "?": () => byId("help").showModal() }],
];
const ACTIONS = new Map(KEYS.flatMap(([, , actions]) => Object.entries(actions)));
const ARROWS = new Map(
  Object.entries({ ArrowUp: [0, -1], ArrowDown: [0, 1], ArrowLeft: [-1, 0], ArrowRight: [1, 0] }),
);
const BUTTONS = {
  "go-failure": "f",
  "trail-back": "p",
  "trail-on": "n",
  "show-history": "h",
  "show-table": "w",
  tint: "g",
  "zoom-out": "-",
  "zoom-fit": "0",
  "zoom-in": "+",
  reset: "r",
  theme: "t",
  "open-help": "?",
};

function zoomIn() {
  zoomBy(ZOOM_STEP);
}

function zoomOut() {
  zoomBy(1 / ZOOM_STEP);
}

function onKey(event) {
  const { key, target } = event;
  if (event.ctrlKey || event.metaKey || event.altKey || target.matches("input") || byId("help").open) return;
  // Enter presses a focused button, and the arrows scroll the text that has the focus.
  if (key === "Enter" && target.matches("button")) return;
  if (ARROWS.has(key) && target.closest("#panel, #header, #side")) return;
  const action = ACTIONS.get(key.length === 1 ? key.toLowerCase() : key);
  if (!action) return;
  event.preventDefault();
  if (target.matches("button")) byId("canvas").focus(); // or the next Enter would press it again
  if (event.shiftKey && ARROWS.has(key)) panBy(...ARROWS.get(key).map((sign) => sign * PAN_STEP));
  else action();
}

function showKeys() {
  const keys = (text) => text.split(" ").map((key) => html("kbd", {}, key));
  const rows = KEYS.map(([shown, meaning]) => [html("dt", {}, keys(shown)), html("dd", {}, meaning)]);
  replace(
    byId("help"),
    html("h2", {}, "Keys"),
    html("dl", {}, rows),
    button("Close", () => byId("help").close()),
  );
}

if (report.isMistake) byId("go-failure").textContent = "✕ Cause";
showHeader();
showLegend();
showKeys();
showStep();
buildScene();
startSearch();
startHistory();
startTable();
byId("go-failure").hidden = !report.failure?.node;
for (const [id, key] of Object.entries(BUTTONS)) byId(id).addEventListener("click", ACTIONS.get(key));
document.addEventListener("keydown", onKey);
startCamera(resetView);
// Inside a notebook, the focus belongs to the cell that the user is typing in.
if (window === window.top) byId("canvas").focus();
