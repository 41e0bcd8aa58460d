// What each box says, and how large that makes it. A line is a style and a list of [text, emphasis] runs.

// These agree with the text styles in graph.css.
const SANS = "Helvetica, Arial, sans-serif";
const MONO = 'Menlo, Consolas, "DejaVu Sans Mono", monospace';
const STYLES = {
  title: { font: `bold 13px ${SANS}`, height: 18 },
  headline: { font: `bold 16px ${SANS}`, height: 23 },
  plain: { font: `11px ${SANS}`, height: 15 },
  shape: { font: `11px ${MONO}`, height: 15 },
  operand: { font: `12px ${MONO}`, height: 18 },
  far: { font: `bold 11px ${SANS}`, height: 15 },
  state: { font: `bold 12px ${SANS}`, height: 16 },
  badge: { font: `bold 11px ${SANS}`, height: 15 },
};
const PADDING = { x: 12, y: 6 };
const LINE_LIMIT = 44;
const ROWS_PER_BOX = 3;
const FLAG_NAMES = { nan: "NaN", inf: "inf", "-inf": "-inf" };
const ROLE_NAMES = { related: "related", candidate: "possible origin" };

const ruler = document.createElement("canvas").getContext("2d");

function textWidth(text, style) {
  return remember((STYLES[style].widths ??= new Map()), text, () => {
    ruler.font = STYLES[style].font;
    return ruler.measureText(text).width;
  });
}

const line = (style, text) => text && { style, runs: [[shorten(text, LINE_LIMIT), false]] };
const joined = (...parts) => present(parts).join(" · ");

function shapesText(tensors) {
  const shown = tensors.slice(0, ROWS_PER_BOX).map((tensor) => tensor.text);
  return shown.join(" ") + (tensors.length > shown.length ? ` +${tensors.length - shown.length}` : "");
}

// A shape, with the given dimensions emphasised.
function shapeRuns(tensor, dims = []) {
  const sizes = tensor.shape.flatMap((size, dim) => [[dim ? "," : ""], [size, dims.includes(dim)]]);
  return [[`${tensor.short}[`], ...sizes, ["]"]];
}

function magnitudeLine(magnitude, lead = "") {
  const text = magnitude && `${magnitude.isFar ? "▲ " : ""}${lead}${magnitude.text}`;
  return text && { style: magnitude.isFar ? "far" : "plain", runs: [[text, false]] };
}

const magnitudeLines = ({ magnitude, gradientMagnitude, growth, parameters }) => [
  magnitudeLine(magnitude),
  magnitudeLine(gradientMagnitude, "grad "),
  magnitudeLine(parameters?.length !== 0 && growth && { text: growth.text, isFar: true }),
];

const stateLines = ({ marks = {} }) =>
  Object.entries(marks).map(([state, text]) => ({ ...line("state", text), state }));

const codeLines = ({ edit }) => edit?.code.map((text) => line("shape", text));

const isLarge = (item) => item.magnitude?.isFar || item.gradientMagnitude?.isFar || item.growth;

// Of a tensor and of its gradient, such as "NaN grad".
function flagsOf({ outputs: [tensor], gradients: [gradient] }) {
  return present([FLAG_NAMES[tensor?.flag], gradient?.flag && `${FLAG_NAMES[gradient.flag]} grad`]);
}

function action(leaf) {
  const name = leaf.module?.type || leaf.node.op.name;
  return name === leaf.title ? "" : name;
}

function leafLines(leaf) {
  const gradients = present(leaf.node.gradients);
  const parameters = leaf.parameters.map(({ title, outputs }) => {
    return `${title.split(".").at(-1)} ${shapesText(outputs)}`;
  });
  if (parameters.length > ROWS_PER_BOX) {
    parameters.splice(ROWS_PER_BOX - 1, Infinity, `${parameters.length - ROWS_PER_BOX + 1} more parameters`);
  }
  return [
    line("title", leaf.title),
    codeLines(leaf),
    line("shape", joined(action(leaf), leaf.idle ? "did not run" : shapesText(leaf.node.outputs))),
    parameters.map((text) => line("plain", text)),
    stateLines(leaf),
    magnitudeLines(leaf),
    report.backward && line("shape", gradients.length ? `grad ${shapesText(gradients)}` : "no gradient"),
  ];
}

function failedLines(leaf) {
  const { boxed, unboxed, example } = report.failure;
  const nameOf = ({ role, node }) => shorten((role || node.title).split(".").at(-1), 16);
  const width = Math.max(0, ...boxed.map((operand) => nameOf(operand).length));
  const operandLine = (operand) => {
    const { node, dims } = operand;
    const shape = node.outputs.length ? shapeRuns(node.outputs[0], dims) : [];
    const flags = flagsOf(node).map((flag) => [`  ${flag}`]);
    return { style: "operand", runs: [[`${nameOf(operand).padEnd(width)}  `], ...shape, ...flags] };
  };
  return [
    line("headline", `✕ ${leaf.title}`),
    line("plain", joined(action(leaf), leaf.node.stack.at(-1)?.briefly)),
    codeLines(leaf),
    boxed.map(operandLine),
    unboxed > 0 && line("plain", `and ${grouped(unboxed)} more`),
    leaf.node.outputs.length > 0 && line("operand", `→ ${shapesText(leaf.node.outputs)}`),
    magnitudeLines(leaf),
    line("operand", example),
    stateLines(leaf),
    line("title", report.cutMark),
  ];
}

function foldLines(group) {
  return [
    line("title", `▸ ${group.title}`),
    line("plain", joined(shorten(group.subtitle, 30), counted(group.count, "node"))),
    line("shape", shapesText(group.outputs)),
    stateLines(group),
    magnitudeLines(group),
  ];
}

function stubLines({ edges }) {
  const [{ source, origin }] = edges;
  const name = source.isGroup && origin.node.op.kind !== "input" ? source.title : origin.title;
  return [line("plain", edges.length > 1 ? `↑ ${grouped(edges.length)} more` : `↑ ${shorten(name, 26)}`)];
}

// Each state has a word as well as a colour.
function badges(item) {
  return present(
    [
      item.isGroup && item.failed && ["failed", `✕ ${report.redMark} inside`],
      ROLE_NAMES[item.role] && ["related", ROLE_NAMES[item.role]],
      ...Object.entries(item.edits ?? {}),
      item.flag && [item.flag === "-inf" ? "mask" : "flag", FLAG_NAMES[item.flag]],
      item.gradientFlag && ["flag", `grad ${FLAG_NAMES[item.gradientFlag]}`],
      item.linted && ["warning", "warning"],
    ].map((badge) => badge && { kind: badge[0], text: badge[1], width: textWidth(badge[1], "badge") + 12 }),
  );
}

const lineText = ({ runs }) => runs.map(([text]) => text).join("");

function measure(item) {
  if (!item.face) {
    const write = item.isStub
      ? stubLines
      : item.isGroup
        ? foldLines
        : item.role === "failed"
          ? failedLines
          : leafLines;
    const lines = present(write(item));
    const marks = item.isStub ? [] : badges(item);
    const padding = item.isStub ? 2 : PADDING.y + (item.role === "failed" ? 4 : 0);
    const widths = lines.map((each) => textWidth(lineText(each), each.style) + 2 * PADDING.x);
    // Badges sit on the lower border, to the right of where edges leave.
    const room = 2 * marks.reduce((sum, mark) => sum + mark.width + 3, 0);
    const width = 2 * Math.ceil(Math.max(56, Math.min(room, 220), ...widths) / 2);
    const height = lines.reduce((sum, each) => sum + STYLES[each.style].height, 2 * padding);
    item.face = { lines, badges: marks, padding, width, height };
  }
  item.width = item.face.width;
  item.height = item.face.height;
}

function heading(group) {
  return [`▾ ${shorten(group.title, LINE_LIMIT)}`, joined(group.subtitle !== group.title && shorten(group.subtitle, 30), group.growth?.text)];
}

function headingWidth(group) {
  const [title, subtitle] = heading(group);
  return Math.ceil(textWidth(title, "title") + textWidth(subtitle, "plain") + 8);
}
