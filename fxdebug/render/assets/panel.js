// The detail panel: everything that the report knows about the selected node or group.

const LISTED = 12; // `stack` may take thousands of tensors
const NAME_LIMIT = 64;
const CRUMB_LIMIT = 20;

function showDetails() {
  const { item, node } = selection;
  const panel = byId("panel");
  const hadFocus = panel.contains(document.activeElement);
  replace(panel, node ? nodeDetails(node, item) : item?.parent ? groupDetails(item) : runDetails());
  panel.scrollTop = 0;
  if (hadFocus) byId("canvas").focus();
}

function section(title, ...content) {
  return present(content).length > 0 && html("section", {}, html("h3", {}, title), content);
}

const paragraph = (text, style) => text && html("p", { class: style }, text);
const button = (text, click) => html("button", { click }, text);
const tag = (kind, text) => html("span", { class: `tag tag-${kind}` }, text);
const link = (text, click) => html("button", { class: "jump", click }, text);
const nodeLink = (node) => link(shorten(titleOf(node), NAME_LIMIT), () => goToNode(node));
const muted = (text) => html("span", { class: "muted" }, text);

// The first few rows, and a button that adds more.
function listing(things, row, from = 0) {
  const to = from ? from * 4 : LISTED;
  const more = (event) => event.target.replaceWith(...present(listing(things, row, to)));
  const rows = things.slice(from, to).map((thing, index) => row(thing, from + index));
  return [rows, things.length > to && link(`${grouped(things.length - to)} more…`, more)];
}

function tensorSummary(tensor, dims) {
  const runs = shapeRuns(tensor, dims).map(([text, strong]) => (strong ? html("mark", {}, text) : text));
  const flag = tensor.flag && tag(tensor.flag === "-inf" ? "mask" : "flag", FLAG_NAMES[tensor.flag]);
  return html("span", { class: "tensor" }, flag, html("code", {}, runs));
}

function tensorRow(tensor) {
  if (!tensor) return html("div", { class: "row muted" }, "no gradient");
  const facts = joined(tensor.dtype, tensor.device, tensor.requiresGrad && "requires grad");
  return html("div", { class: "row" }, muted(facts), tensorSummary(tensor));
}

function rangeRow(magnitude) {
  const text = magnitudeLine(magnitude);
  return text && html("div", { class: `range ${text.style}` }, lineText(text));
}

function nodeRow(node, { role, dims } = {}) {
  // Many nodes may share a variable's name, so the module or the op tells them apart.
  const origin = (node.module !== selection.node?.module && node.module.path) || node.op.name;
  const aside = node.isNamed && origin !== titleOf(node) && muted(` ${shorten(origin, NAME_LIMIT)}`);
  const name = html("span", {}, role && muted(`${role} `), nodeLink(node), aside);
  const [[tensor], [gradient]] = [node.outputs, node.gradients];
  const summary = tensor && tensorSummary(tensor, dims);
  if (gradient?.flag) summary?.prepend(tag("flag", `grad ${FLAG_NAMES[gradient.flag]}`));
  return html("div", { class: "row" }, name, summary, rangeRow(node.magnitude));
}

const nodeRows = (nodes) => listing(nodes, (node) => nodeRow(node));

function sourceLine({ code: [before, running, after] }) {
  const marked = running && html("mark", {}, running);
  return (before || running) && html("pre", { class: "source" }, before, marked, after);
}

function frameRow(frame) {
  const place = html("div", { class: "muted" }, `${frame.where} in ${frame.name}`);
  return html("div", { class: "stack-frame" }, place, sourceLine(frame));
}

function breadcrumbs(item) {
  const crumbs = (item ? ancestors(item) : []).map((group) => 
    link(shorten(group.title, CRUMB_LIMIT), () => goTo(group)),
  );
  return crumbs.length > 0 && html("nav", { class: "crumbs", "aria-label": "Inside" }, crumbs);
}

function tags(item) {
  const marks = badges(item).map(({ kind, text }) => tag(kind, text));
  const states = [
    item.role === "failed" && tag("failed", `✕ ${report.redMark}`),
    item.idle && tag("mask", "did not run"),
  ];
  return present([states, marks]);
}

function callText({ op, call, inputs }) {
  const parts = call.map((part) => (typeof part === "number" ? nodeLink(inputs[part]) : part));
  return html("pre", { class: "source" }, op.target, call.length > 0 && ["(", parts, ")"]);
}

function inputSections(node) {
  const operands = node === report.failure?.node ? report.failure.operands : [];
  const described = new Set(operands.map((operand) => operand.node));
  const rest = node.inputs.filter((input) => !described.has(input)).map((input) => ({ node: input }));
  const isStored = (operand) => operand.node.op.opcode === "get_attr";
  const rows = (wanted) => listing([...operands, ...rest].filter(wanted), (each) => nodeRow(each.node, each));
  return [
    section(
      "Inputs",
      rows((operand) => !isStored(operand)),
    ),
    section("Parameters", rows(isStored)),
  ];
}

// In a backward failure the gradient comes in at the red node's result, and goes out to its inputs.
function gradientSections(node) {
  const incoming = [listing(node.gradients, tensorRow), rangeRow(node.gradientMagnitude)];
  if (node !== report.failure?.node || report.failure.phase !== "backward") return section("Gradients", incoming);
  // What an input has got came from its other users, and not from a formula that raised.
  if (report.failure.kind === "exception") {
    const stopped = node.gradients.length > 0 && paragraph("The backward pass stopped here.", "muted");
    return [section("Incoming gradient", incoming), section("Outgoing gradient", stopped)];
  }
  const outgoing = (input) => {
    const name = html("span", {}, muted("to "), nodeLink(input), input.users.length > 1 && muted(", in all its uses"));
    return html("div", { class: "row" }, name, tensorSummary(input.gradients[0]), rangeRow(input.gradientMagnitude));
  };
  const reached = [...new Set(node.inputs)].filter((input) => input.gradients[0]);
  return [section("Incoming gradient", incoming), section("Outgoing gradient", listing(reached, outgoing))];
}

function factRow([title, phrase]) {
  const parts = phrase.map((part) => (typeof part === "number" ? nodeLink(report.nodes[part]) : part));
  return html("div", { class: "row" }, parts.length ? [muted(title), html("span", {}, parts)] : title);
}

// A layer's only op stands for the layer, so it shows its weights' curves too.
function historySection(node, item) {
  const own = [node, ...(item?.node === node ? item.parameters : [])].filter(({ chart }) => chart);
  const width = Math.min(byId("panel").offsetWidth - 44, 340); // but for its padding and a scroll bar
  const drawOne = (each) => [each !== node && nodeLink(each), drawChart(each.chart, width, 64)];
  return section("History", own.slice(0, LISTED).map(drawOne));
}

// Those of a mistake: the node itself, or the weights that it takes.
function weightSection(node) {
  const own = new Set([node, ...node.inputs]);
  const row = ({ name, state, cells: [[word]] }) =>
    html("div", { class: "row" }, shorten(name, NAME_LIMIT), html("span", { class: `state state-${state}` }, word));
  return section("Weights", listing(report.table.rows.filter((entry) => entry.state && own.has(entry.node)), row));
}

function editSections({ before, after }) {
  const code = (text) => text && html("pre", { class: "source" }, text);
  return [section("Before the pass", code(before)), section("After the pass", code(after))];
}

function failureSections({ badValues, related, candidates, frames }) {
  return [
    section("Bad values", paragraph(badValues)),
    section("Related", nodeRows(related)),
    section("Other possible origins", nodeRows(candidates)),
    section(report.innerLines, frames.toReversed().map(frameRow)),
  ];
}

function nodeDetails(node, item) {
  const isDrawn = item?.node === node;
  const { module } = node;
  const [innermost, ...callers] = node.stack.toReversed();
  const isRed = node === report.failure?.node;
  const history = historySection(node, item);
  return [
    breadcrumbs(item),
    html("h2", {}, shorten(titleOf(node), NAME_LIMIT), isDrawn && tags(item)),
    paragraph(
      joined(
        shorten(node.name, NAME_LIMIT),
        node.op.name !== node.name && node.op.name,
        module.path && `in ${shorten(module.path, NAME_LIMIT)}`,
        module.type,
      ),
      "identity muted",
    ),
    !isDrawn &&
      item &&
      html(
        "p",
        { class: "muted" },
        "Drawn as part of ",
        link(shorten(item.title, NAME_LIMIT), () => goTo(item)),
      ),
    paragraph(node.description),
    node.lints?.map((message) => html("p", {}, tag("warning", "warning"), " ", message)),
    isDrawn && item.edit && editSections(item.edit),
    weightSection(node),
    inputSections(node),
    section("Outputs", listing(node.outputs, tensorRow), rangeRow(node.magnitude)),
    gradientSections(node),
    !isRed && history,
    section("Source", innermost && frameRow(innermost)),
    isRed && [failureSections(report.failure), history],
    section("Call", node.op.opcode.startsWith("call") && callText(node)),
    section("Used by", nodeRows(node.users)),
    section("Facts", node.facts?.map(factRow)),
    section("Called from", listing(callers, frameRow)),
  ];
}

function groupDetails(group) {
  const { module } = group;
  const held = report.nodes.slice(group.start, group.start + group.count);
  const isParameter = (node) => node.op.kind === "parameter";
  const parameters = new Set(held.flatMap((node) => node.inputs.filter(isParameter)));
  const isOutside = (node) => node.index < group.start && node.op.opcode !== "get_attr";
  const inputs = new Set(held.flatMap((node) => node.inputs.filter(isOutside)));
  return [
    breadcrumbs(group),
    html("h2", {}, shorten(group.title, NAME_LIMIT), tags(group)),
    paragraph(joined(shorten(module?.path ?? "", NAME_LIMIT), group.subtitle, counted(group.count, "node")), "muted"),
    paragraph(module?.description),
    html(
      "p",
      { class: "buttons" },
      button(group.open ? "Fold" : "Unfold", () => toggle(group)),
      button("Unfold everything inside", () => unfoldAll(group)),
    ),
    section("Inputs", nodeRows([...inputs])),
    section("Outputs", listing(group.outputs, tensorRow)),
    section("Source", group.stack.slice(-1).map(frameRow)),
    section("Parameters", nodeRows([...parameters])),
  ];
}

function runDetails() {
  const ofKind = (kind) => report.nodes.filter((node) => node.op.kind === kind);
  return [
    html("h2", {}, report.root.title),
    paragraph(
      joined(counted(report.nodes.length, "node"), counted(ofKind("parameter").length, "parameter tensor")),
      "muted",
    ),
    paragraph(
      "Click a node for its tensors and source, a stack of cards to unfold it, or a heading to fold it.",
    ),
    html(
      "p",
      { class: "buttons" },
      button("Unfold everything", () => unfoldAll(report.root)),
    ),
    section("Inputs", nodeRows(ofKind("input"))),
    section("Outputs", nodeRows(ofKind("output").flatMap((node) => node.inputs))),
    report.failure && !report.failure.node && failureSections(report.failure),
  ];
}
