// The history: the job's chart beside the graph, a node's own in the panel, and the tint for growth.

const CHART = { size: 1000, left: 56, top: 34, gap: 26, inset: 6, margins: 88 };
const WIDE_ENOUGH = 1100; // pixels, for the chart to stand beside the graph from the start

// The places are those of view/chart.py. It is drawn at its size in pixels, so that its text doesn't shrink.
function drawChart({ plots, ticks, onset, end, axis }, width, plotHeight) {
  const { size, left, gap, inset } = CHART;
  const right = width - 8;
  const x = (place) => left + inset + ((right - left - 2 * inset) * place) / size;
  const tops = plots.map((_, index) => CHART.top + 20 + index * (plotHeight + gap));
  const bottom = tops.at(-1) + plotHeight;
  const text = (style, x, y, anchor, words) => svg("text", { class: style, x, y, "text-anchor": anchor }, words);

  const drawPlot = ({ title, caption, lines, gaps, ticks }, index) => {
    const top = tops[index];
    const y = (place) => top + inset + ((plotHeight - 2 * inset) * place) / size;
    const points = (line) => [line[0], ...line].map(([across, down]) => `${x(across)},${y(down)}`).join(" ");
    return [
      svg("rect", { x: left, y: top, width: right - left, height: plotHeight }),
      text("name", 0, top - 6, "start", title),
      text("", right, top - 6, "end", caption),
      ticks.map(([place, label]) => [
        svg("path", { class: "grid", d: `M${left} ${y(place)}H${right}` }),
        text("", left - 5, y(place) + 4, "end", label),
      ]),
      lines.map((line) => svg("polyline", { points: points(line) })),
      gaps.map((across) => text("gap", x(across), top + 12, "middle", "×")),
    ].flat();
  };

  const drawMark = ([place, label], style, y) => {
    const d = `M${x(place)} ${y - 10}V${CHART.top}` + tops.map((top) => `M${x(place)} ${top}v${plotHeight}`).join("");
    const isLeftOfIt = x(place) > width / 2;
    const words = text("", x(place) + (isLeftOfIt ? -5 : 5), y, isLeftOfIt ? "end" : "start", label);
    return svg("g", { class: style }, svg("path", { d }), words);
  };

  return svg(
    "svg",
    { class: "history", width, height: bottom + 34, role: "img" },
    svg("title", {}, plots.map(({ title, caption }) => `${title}: ${caption}`).join("; ")),
    plots.map(drawPlot),
    end && drawMark(end, "end", 12),
    onset && drawMark(onset, "onset", 28),
    ticks.map(([place, label]) => text("", x(place), bottom + 14, "middle", label)),
    text("", (left + right) / 2, bottom + 29, "middle", axis),
  );
}

function switchOver(id, isOn) {
  byId(id).setAttribute("aria-pressed", isOn);
  return isOn;
}

function showHistory(isShown = byId("history").hidden) {
  if (report.chart) byId("history").hidden = !switchOver("show-history", isShown);
}

function tintByGrowth(isOn = !byId("stage").classList.contains("tinted")) {
  if (!byId("tint").hidden) byId("stage").classList.toggle("tinted", switchOver("tint", isOn));
}

function startHistory() {
  byId("show-history").hidden = !report.chart;
  byId("tint").hidden = !report.root.growth;
  resetHistory();
}

function resetHistory() {
  tintByGrowth(false);
  showHistory(innerWidth >= WIDE_ENOUGH);
  if (!report.chart) return;
  // As high as lets every curve be seen without scrolling.
  const room = (byId("stage").clientHeight - CHART.margins) / report.chart.plots.length - CHART.gap;
  const plotHeight = report.table.rows.length ? 64 : clamp(Math.floor(room), 64, 120);
  replace(byId("history"), drawChart(report.chart, 296, plotHeight));
}
