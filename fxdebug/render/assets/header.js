// The header, which leads with the cause and what to try, and the legend.

function showHeader() {
  const { failure, headline, context, lints, plan, isMistake } = report;
  const row = (name, ...content) => [html("dt", { class: `is-${name}` }, name), html("dd", {}, content)];
  const lineRow = (name, frame) => row(name, muted(frame.briefly), sourceLine(frame));
  const lintRow = ({ node, message }) => html("div", {}, node ? link(message, () => goToNode(node)) : message);
  const adviceRows = (wanted) => failure?.hints.filter(wanted).map(([word, text]) => row(word, text));
  const leads = ([word]) => word === "cause" || word === "try";
  const moreRow = (hint) => [html("dt", { class: "is-hint is-more" }, "hint"), html("dd", {}, hint)];
  byId("header").className = failure ? "has-failed" : "";
  replace(
    byId("header"),
    html("h1", {}, headline, context && html("small", {}, context)),
    html("button", { id: "show-all", "aria-controls": "rows", click: () => expandHeader(!isExpanded()) }),
    html(
      "dl",
      { id: "rows" },
      adviceRows(leads),
      failure?.places.map((frame) => lineRow("at", frame)),
      failure?.referenceLine.map((frame) => lineRow("reference", frame)),
      failure?.isError && row(failure.kind === "exception" ? "error" : "symptom", failure.error),
      adviceRows((advice) => !leads(advice)),
      failure?.moreHints.map(moreRow),
      report.notes.map((note) => row("note", note)),
      lints.length > 0 && !isMistake && row("warning", listing(lints, lintRow)),
      plan && row("checked", muted(plan)),
    ),
  );
  expandHeader(false);
  addEventListener("resize", () => expandHeader(isExpanded()));
}

const isExpanded = () => byId("header").classList.contains("expanded");

// In brief, it leaves out the further hints and cuts long texts. The button is there if that hides anything.
function expandHeader(isOn) {
  const [toggle, rows] = [byId("show-all"), byId("rows")];
  const more = report.failure?.moreHints.length;
  byId("header").classList.toggle("expanded", isOn);
  toggle.setAttribute("aria-expanded", isOn);
  toggle.textContent = isOn ? "Show less" : more ? counted(more, "more hint") : "Show all";
  const isCut = (box) => box.scrollHeight > box.clientHeight + 2 || box.scrollWidth > box.clientWidth + 2;
  toggle.hidden = !(isOn || more || [rows, ...rows.children].some(isCut));
}

function showLegend() {
  const some = (test) => report.items.some(test);
  const entries = [
    some((item) => item.role === "failed") && ["failed", "✕", report.redMark],
    ...Object.entries(ROLE_NAMES).map(
      ([role, text]) => some((item) => item.role === role) && [role, "", text],
    ),
    some((item) => item.flag === "nan" || item.flag === "inf" || item.gradientFlag) && [
      "nonfinite",
      "",
      "holds NaN or inf",
    ],
    ...report.editWords.map(
      ([kind, text]) => some((item) => item.edit?.kind === kind) && [kind, ...text.split(" ")],
    ),
    some(isLarge) && ["large", "▲", report.farMark],
    report.root.growth && ["growth", "", "how much its weights grew"],
    ...report.stateWords.map(
      ([state, text]) => some((item) => item.state === state) && [`state state-${state}`, "", text],
    ),
    ["healthy", "", "ran"],
    some((item) => item.idle) && ["idle", "", "did not run"],
    ["folded", "▸", "folded"],
  ];
  const entry = ([kind, sign, text]) => html("li", {}, html("i", { class: `swatch-${kind}` }, sign), text);
  replace(byId("legend"), entries.filter(Boolean).map(entry));
}
