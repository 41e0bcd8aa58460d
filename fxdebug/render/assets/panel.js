// The detail panel: everything that the report knows about the selected node or group.

const LISTED = 12; // `stack` may take thousands of tensors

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
const nodeLink = (node) => link(node.title, () => goToNode(node));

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
  return html("div", { class: "row" }, html("span", { class: "muted" }, facts), tensorSummary(tensor));
}

function nodeRow(node, { role, dims } = {}) {
  const muted = (text) => html("span", { class: "muted" }, text);
  // Many nodes may share a variable's name, so the module or the op tells them apart.
  const origin = (node.module !== selection.node?.module && node.module.path) || node.op.name;
  const name = html("span", {}, role && muted(`${role} `), nodeLink(node), node.isNamed && muted(` ${origin}`));
  return html("div", { class: "row" }, name, node.outputs[0] && tensorSummary(node.outputs[0], dims));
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
  const crumbs = (item ? ancestors(item) : []).map((group) => link(group.title, () => goTo(group)));
  return crumbs.length > 0 && html("nav", { class: "crumbs", "aria-label": "Inside" }, crumbs);
}

function tags(item) {
  const marks = badges(item).map(({ kind, text }) => tag(kind, text));
  const states = [
    item.role === "failed" && tag("failed", "✕ failed"),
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

function failureSections({ badValues, related, candidates, frames }) {
  return [
    section("Bad values", paragraph(badValues)),
    section("Related", nodeRows(related)),
    section("Other possible origins", nodeRows(candidates)),
    section("Raised inside", frames.toReversed().map(frameRow)),
  ];
}

function nodeDetails(node, item) {
  const isDrawn = item?.node === node;
  const { module } = node;
  const [innermost, ...callers] = node.stack.toReversed();
  const fact = ([name, value]) =>
    html("div", { class: "row" }, html("span", { class: "muted" }, name), value);
  return [
    breadcrumbs(item),
    html("h2", {}, isDrawn ? item.title : node.title, isDrawn && tags(item)),
    paragraph(
      joined(
        node.name,
        node.op.name !== node.name && node.op.name,
        module.path && `in ${module.path}`,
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
        link(item.title, () => goTo(item)),
      ),
    paragraph(node.description),
    node.lints?.map((message) => html("p", {}, tag("warning", "warning"), " ", message)),
    section("Source", innermost && frameRow(innermost)),
    inputSections(node),
    section("Outputs", listing(node.outputs, tensorRow)),
    section("Gradients", listing(node.gradients, tensorRow)),
    node === report.failure?.node && failureSections(report.failure),
    section("Call", node.op.opcode.startsWith("call") && callText(node)),
    section("Used by", nodeRows(node.users)),
    section("Facts", node.facts?.map(fact)),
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
    html("h2", {}, group.title, tags(group)),
    paragraph(joined(module?.path, group.subtitle, counted(group.count, "node")), "muted"),
    paragraph(module?.description),
    html(
      "p",
      { class: "buttons" },
      button(group.open ? "Fold" : "Unfold", () => toggle(group)),
      button("Unfold everything inside", () => unfoldAll(group)),
    ),
    section("Inputs", nodeRows([...inputs])),
    section("Outputs", listing(group.outputs, tensorRow)),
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
