// The header, which says what failed, where and why, and the legend.

function showHeader() {
  const { failure, headline, context, lints, plan, isMistake } = report;
  const row = (name, ...content) => [html("dt", { class: `is-${name}` }, name), html("dd", {}, content)];
  const lineRow = (name, frame) => row(name, muted(frame.briefly), sourceLine(frame));
  const lintRow = ({ node, message }) => html("div", {}, node ? link(message, () => goToNode(node)) : message);
  byId("header").className = failure ? "has-failed" : "";
  replace(
    byId("header"),
    html("h1", {}, headline, context && html("small", {}, context)),
    html(
      "dl",
      {},
      failure?.places.map((frame) => lineRow("at", frame)),
      failure?.referenceLine.map((frame) => lineRow("reference", frame)),
      failure?.isError && row("error", failure.error),
      failure?.hints.map(([word, hint]) => row(word, hint)),
      report.notes.map((note) => row("note", note)),
      plan && row("checked", muted(plan)),
      lints.length > 0 && !isMistake && row("warning", listing(lints, lintRow)),
    ),
  );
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
