// The table beside the graph: a mistake's weights, or a comparison's layers. Its data is that of viewer/table.py.

const sorting = { column: null, isAscending: true };
const compareNames = new Intl.Collator("en", { numeric: true }).compare;

// A missing value comes last in both directions.
function compareRows(a, b) {
  const sign = sorting.isAscending ? 1 : -1;
  if (sorting.column === 0) return sign * compareNames(a.name, b.name);
  const [first, second] = [a, b].map((entry) => entry.cells[sorting.column - 1][1]);
  if (first === null || second === null) return Number(first === null) - Number(second === null);
  return sign * (typeof first === "string" ? compareNames(first, second) : first - second);
}

function sortRows(column, isAscending = column !== sorting.column || !sorting.isAscending) {
  sorting.isAscending = isAscending;
  sorting.column = column;
  const headers = byId("table").querySelectorAll("thead th");
  for (const header of headers) header.removeAttribute("aria-sort");
  headers[column].setAttribute("aria-sort", sorting.isAscending ? "ascending" : "descending");
  listRows();
}

function listRows() {
  const query = byId("table-filter").value.trim().toLowerCase();
  const matches = ({ name, cells: [[word]] }) => name.toLowerCase().includes(query) || word.includes(query);
  const shown = report.table.rows.filter(matches).sort(compareRows);
  replace(byId("table-rows"), shown.map((entry) => entry.row));
  const share = `${grouped(shown.length)} of ${grouped(report.table.rows.length)}`;
  byId("table-count").textContent = query ? share : report.table.caption;
  byId("table-list").scrollTop = 0;
}

function tableRow({ name, state, node, cells: [[word], ...numbers] }) {
  const parts = name.split(/(?<=\.)/).map((part) => [part, html("wbr")]); // a long one wraps after a dot
  return html(
    "tr",
    { click: node && (() => goToNode(node)) },
    html("td", {}, node ? html("button", { class: "jump" }, parts) : parts),
    html("td", { class: classes(state && `state state-${state}`) }, word),
    numbers.map(([text]) => html("td", {}, text)),
  );
}

// The rows of the selected node, or of the weights inside it.
function markTableRows() {
  const { item, node } = selection;
  const chosen = new Set(node && item?.node === node ? [node, ...item.parameters] : [node]);
  for (const entry of report.table.rows) {
    entry.row.classList.toggle("chosen", Boolean(entry.node) && chosen.has(entry.node));
  }
}

function showTable(isShown = byId("table").hidden) {
  if (report.table.rows.length) byId("table").hidden = !switchOver("show-table", isShown);
}

function startTable() {
  byId("show-table").hidden = !report.table.rows.length;
  if (!report.table.rows.length) return;
  const header = ([name, title], column) =>
    html("th", { scope: "col", title, click: () => sortRows(column) }, html("button", {}, name));
  replace(byId("table-columns"), report.table.columns.map(header));
  for (const id of ["show-table", "table-title"]) byId(id).textContent = report.table.title;
  byId("table-filter").placeholder = `Name or ${report.table.columns[1][0].toLowerCase()}`;
  document.body.classList.add("has-table");
  for (const entry of report.table.rows) entry.row = tableRow(entry);
  byId("table-filter").addEventListener("input", listRows);
  resetTable();
}

function resetTable() {
  if (!report.table.rows.length) return;
  byId("table-filter").value = "";
  sortRows(...report.table.order);
  showTable(report.table.opens && innerWidth >= WIDE_ENOUGH);
}
