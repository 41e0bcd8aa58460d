// The header, which says what failed, where and why, and the legend.

function showHeader() {
  const { failure, headline, context, lints, plan } = report;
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
      failure && row("error", failure.error),
      failure?.hints.map((hint) => row("hint", hint)),
      report.notes.map((note) => row("note", note)),
      plan && row("checked", muted(plan)),
      lints.length > 0 && row("warning", listing(lints, lintRow)),
    ),
  );
}

function showLegend() {
  const some = (test) => report.items.some(test);
  const entries = [
    some((item) => item.role === "failed") && ["failed", "✕", "failed"],
    ...Object.entries(ROLE_NAMES).map(
      ([role, text]) => some((item) => item.role === role) && [role, "", text],
    ),
    some((item) => item.flag === "nan" || item.flag === "inf" || item.gradientFlag) && [
      "nonfinite",
      "",
      "holds NaN or inf",
    ],
    some(isLarge) && ["large", "▲", report.farMark],
    report.root.growth && ["growth", "", "how much its weights grew"],
    ["healthy", "", "ran"],
    some((item) => item.idle) && ["idle", "", "did not run"],
    ["folded", "▸", "folded"],
  ];
  const entry = ([kind, sign, text]) => html("li", {}, html("i", { class: `swatch-${kind}` }, sign), text);
  replace(byId("legend"), entries.filter(Boolean).map(entry));
}
