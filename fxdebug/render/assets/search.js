// Find nodes and modules by name, module or source line, whether or not they are folded away.

const RESULTS_SHOWN = 60;

const search = { hits: [], active: 0, boxes: new Set() };

const slashed = (path) => path.toLowerCase().replaceAll("\\", "/");

// A place as a traceback or an editor gives it. A report's paths are relative, so the query's may be the longer.
function placeTest(query) {
  const place = /^file "(.+)", line (\d+)/.exec(query) ?? /^(.*?):(\d+)(?::\d+)?:?(?: in \S+)?$/.exec(query);
  const path = slashed(place ? place[1] : query).replace(/^(\.\.?\/)+/, "");
  return ({ file, line, lastLine }) => {
    const own = slashed(file);
    if (!place) return own.includes(path) || path.endsWith(`/${own}`);
    return (own.endsWith(path) || path.endsWith(`/${own}`)) && line <= place[2] && place[2] <= lastLine;
  };
}

// Best first: a whole name, then part of a name, then the module, then the node's own line, then a caller's.
function findHits(query) {
  const has = (text) => Boolean(text) && text.toLowerCase().includes(query);
  const is = (text) => text?.length === query.length && has(text);
  const ops = new Set(report.ops.filter((op) => has(op.name) || has(op.target)));
  const modules = new Set(report.modules.filter((m) => [m.path, m.type, m.label, m.description].some(has)));
  const isAt = placeTest(query);
  const frames = new Set(report.frames.filter((frame) => isAt(frame) || has(frame.code.join(""))));
  const stacks = new Map(report.stacks.map((stack) => [stack, stack.findLast((frame) => frames.has(frame))]));
  const ranks = [[], [], [], [], [], []];
  for (const item of report.items) {
    if (!modules.has(item.module)) continue;
    const isWhole = [item.module.path, item.module.label, item.title].some(is);
    ranks[isWhole ? 0 : 2].push({ item, node: item.node, module: item.module });
  }
  for (const node of report.nodes) {
    const frame = stacks.get(node.stack);
    const hit = (rank, more) => ranks[rank].push({ item: node.home, node, ...more });
    if (is(node.name) || is(node.title)) hit(0);
    else if (node.home?.node === node && modules.has(node.home.module)) continue;
    else if (has(node.name) || has(node.title) || ops.has(node.op) || has(node.description))
      hit(node.op.opcode === "get_attr" ? 3 : 1);
    else if (modules.has(node.module)) hit(3);
    else if (frame) hit(frame === node.stack.at(-1) ? 4 : 5, { frame });
  }
  return ranks.flat();
}

function markHits() {
  search.boxes = new Set(search.hits.map((hit) => hit.item?.box));
}

function runSearch() {
  const query = byId("search").value.trim().toLowerCase();
  Object.assign(search, { hits: query ? findHits(query) : [], active: 0 });
  markHits();
  showResults(Boolean(query));
  redraw();
}

function resultRow(hit, index) {
  const { item, node, module, frame } = hit;
  const detail = module
    ? joined(module.type, item.isGroup && counted(item.count, "node"))
    : frame
      ? `${frame.briefly}  ${frame.code.join("")}`
      : joined(node.op.name, shapesText(node.outputs), node.module.path);
  const isActive = String(index === search.active);
  return html(
    "div",
    { role: "option", id: `hit-${index}`, "aria-selected": isActive, click: () => choose(index) },
    html("b", {}, module?.path ?? titleOf(node)),
    html("span", {}, detail),
  );
}

function showResults(isShown) {
  const { hits, active } = search;
  const first = active - (active % RESULTS_SHOWN);
  const rows = hits.slice(first, first + RESULTS_SHOWN).map((hit, index) => resultRow(hit, first + index));
  const total = hits.length === 1 ? "1 match" : `${hits.length ? grouped(hits.length) : "No"} matches`;
  const more =
    hits.length > RESULTS_SHOWN ? `, showing ${grouped(first + 1)}–${grouped(first + rows.length)}` : "";
  replace(byId("results"), html("p", {}, total + more), rows);
  byId("results").hidden = !isShown;
  byId("search").setAttribute("aria-expanded", isShown);
  byId("search").setAttribute("aria-activedescendant", isShown && hits.length ? `hit-${active}` : "");
  if (isShown) byId(`hit-${active}`)?.scrollIntoView({ block: "nearest" });
}

function choose(index) {
  const hit = search.hits[index];
  if (!hit) return;
  search.active = index;
  goTo(hit.item, hit.node);
  byId("canvas").focus();
}

function nextHit(by) {
  choose((search.active + by + search.hits.length) % search.hits.length);
}

function clearSearch() {
  byId("search").value = "";
  runSearch();
}

function onSearchKey(event) {
  const by = { ArrowDown: 1, ArrowUp: -1 }[event.key];
  if (event.isComposing) return;
  if (by && search.hits.length) {
    search.active = (search.active + by + search.hits.length) % search.hits.length;
    showResults(true);
  } else if (event.key === "Enter") {
    choose(search.active);
  } else if (event.key === "Escape") {
    clearSearch();
    byId("canvas").focus();
  } else {
    return;
  }
  event.preventDefault();
}

function startSearch() {
  const input = byId("search");
  input.addEventListener("input", runSearch);
  input.addEventListener("keydown", onSearchKey);
  input.addEventListener("focus", () => showResults(Boolean(input.value.trim())));
  input.addEventListener("blur", () => showResults(false));
  // Keeping the focus in the field keeps the list open until the click lands.
  byId("results").addEventListener("mousedown", (event) => event.preventDefault());
}
