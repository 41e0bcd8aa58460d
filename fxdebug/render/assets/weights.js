// The table of a mistake's weights. Its rows are those of viewer/weights.py.

const COLUMNS = [
  ["Name", "The weight's path in the model"],
  ["State", "Those that need a look come first"],
  ["Norm", "The weight's Euclidean norm"],
  ["Gradient / norm", "The norm of its gradient, divided by its own"],
  ["Update / norm", "The norm of what the step added to it, divided by its own"],
];
const STATE_COLUMN = 1;

const sorting = { column: null, isAscending: true };
const compareNames = new Intl.Collator("en", { numeric: true }).compare;

// A missing value comes last in both directions.
function compareWeights(a, b) {
  const sign = sorting.isAscending ? 1 : -1;
  if (sorting.column === 0) return sign * compareNames(a.name, b.name);
  const [first, second] = [a, b].map((weight) => weight.cells[sorting.column - 1][1]);
  if (first === null || second === null) return Number(first === null) - Number(second === null);
  return sign * (first - second);
}

function sortWeights(column) {
  sorting.isAscending = column !== sorting.column || !sorting.isAscending;
  sorting.column = column;
  const headers = byId("weights").querySelectorAll("thead th");
  for (const header of headers) header.removeAttribute("aria-sort");
  headers[column].setAttribute("aria-sort", sorting.isAscending ? "ascending" : "descending");
  listWeights();
}

function listWeights() {
  const query = byId("weight-filter").value.trim().toLowerCase();
  const matches = ({ name, cells: [[state]] }) => name.toLowerCase().includes(query) || state.includes(query);
  const shown = report.weights.filter(matches).sort(compareWeights);
  replace(byId("weight-rows"), shown.map((weight) => weight.row));
  const share = `${grouped(shown.length)} of ${grouped(report.weights.length)}`;
  byId("weight-count").textContent = query ? share : report.tally;
  byId("weight-list").scrollTop = 0;
}

function weightRow({ name, state, node, cells: [[word], ...numbers] }) {
  const parts = name.split(/(?<=\.)/).map((part) => [part, html("wbr")]); // a long one wraps after a dot
  return html(
    "tr",
    { click: node && (() => goToNode(node)) },
    html("td", {}, node ? html("button", { class: "jump" }, parts) : parts),
    html("td", { class: `state state-${state}` }, word),
    numbers.map(([text]) => html("td", {}, text)),
  );
}

// The rows of the selected weight, or of those inside the selected node.
function markWeightRows() {
  const { item, node } = selection;
  const chosen = new Set(node && item?.node === node ? [node, ...item.parameters] : [node]);
  for (const weight of report.weights) {
    weight.row.classList.toggle("chosen", Boolean(weight.node) && chosen.has(weight.node));
  }
}

function showWeights(isShown = byId("weights").hidden) {
  if (report.weights.length) byId("weights").hidden = !switchOver("show-weights", isShown);
}

function startWeights() {
  byId("show-weights").hidden = !report.weights.length;
  if (!report.weights.length) return;
  const header = ([name, title], column) =>
    html("th", { scope: "col", title, click: () => sortWeights(column) }, html("button", {}, name));
  replace(byId("weight-columns"), COLUMNS.map(header));
  for (const weight of report.weights) weight.row = weightRow(weight);
  byId("weight-filter").addEventListener("input", listWeights);
  sortWeights(STATE_COLUMN);
  showWeights(innerWidth >= WIDE_ENOUGH);
}
