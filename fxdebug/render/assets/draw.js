// Draw the part of the scene that is near the viewport, so that a frame costs the same in any graph.

const OVERDRAW = 0.6; // viewports drawn on each side, so that most pans only move what is there
const LEAST_ZOOM_WITH_TEXT = 0.22;

const drawn = { area: null, zoom: 0, frame: 0 };

function requestPaint() {
  drawn.frame ||= requestAnimationFrame(paint);
}

function redraw() {
  drawn.area = null;
  paint();
}

function paint() {
  cancelAnimationFrame(drawn.frame);
  drawn.frame = 0;
  if (!camera.width) return;
  const readable = camera.zoom >= LEAST_ZOOM_WITH_TEXT;
  const stale = !drawn.area || !encloses(drawn.area, viewport()) || camera.zoom > 2 * drawn.zoom;
  if (stale || readable !== drawn.readable) {
    Object.assign(drawn, { area: viewport(OVERDRAW), zoom: camera.zoom, readable });
    const layers = { frames: [], links: [], headings: [], boxes: [] };
    drawGroup(report.root, layers);
    replace(
      byId("world"),
      Object.values(layers).map((elements) => svg("g", {}, elements)),
    );
  }
  // Coordinates count from the drawn area: far down a long graph, SVG's single precision would make them jump.
  const [x, y] = [drawn.area.x - camera.x, drawn.area.y - camera.y];
  const view = `translate(${camera.width / 2} ${camera.height / 2}) scale(${camera.zoom})`;
  byId("world").setAttribute("transform", `${view} translate(${x} ${y})`);
}

const at = (item) => `translate(${item.x - drawn.area.x} ${item.y - drawn.area.y})`;

const tintOf = ({ growth }) => growth && `grown-${growth.tint}`;

function drawGroup(group, layers) {
  if (group.parent) {
    layers.frames.push(drawFrame(group));
    layers.headings.push(drawHeading(group));
  }
  const { y, height } = drawn.area;
  const links = [...group.links.values()].filter(
    (l) => group.y + l.bottom >= y && group.y + l.top <= y + height,
  );
  const flip = group.flipped ? ` matrix(-1 0 0 1 ${group.width} 0)` : "";
  layers.links.push(svg("g", { transform: at(group) + flip }, links.map(drawLink)));
  for (const member of [...group.children, ...group.stubs]) {
    if (!overlaps(drawn.area, member)) continue;
    if (isOpen(member)) drawGroup(member, layers);
    else layers.boxes.push(drawBox(member));
  }
}

function drawFrame(group) {
  const state = classes(
    "frame",
    group.kind,
    ancestors(group).filter((outer) => outer.module).length % 2 && "alternate",
    group.failed && "holds-failure",
    tintOf(group),
    group === selection.item && "selected",
  );
  // A dotted outline costs time for its whole length, so the part that is out of reach is cut off.
  const top = Math.max(group.y - drawn.area.y, -20);
  const bottom = Math.min(group.y + group.height - drawn.area.y, drawn.area.height + 20);
  const outline = { x: group.x - drawn.area.x, y: top, width: group.width, height: bottom - top, rx: 10 };
  return svg("g", { class: state, click: onClick(() => select(group)) }, svg("rect", outline));
}

function drawHeading(group) {
  const [title, subtitle] = heading(group);
  const state = classes("heading", group.kind);
  return svg(
    "g",
    { class: state, "data-title": group.title, transform: at(group), click: onClick(() => toggle(group)) },
    svg("title", {}, `Fold ${group.module?.path ?? group.title} (${counted(group.count, "node")})`),
    svg("rect", { x: 2, y: 2, width: group.width - 4, height: FRAME.top - 2, rx: 8 }),
    drawn.readable &&
      svg(
        "text",
        { x: 10, y: 18 },
        svg("tspan", { class: "title" }, title),
        svg("tspan", { class: "plain", dx: 8 }, subtitle),
      ),
  );
}

function drawLink(link) {
  const chosen = selection.item?.box;
  const isOnPath = link.edges.some((edge) => edge.onPath);
  const state = classes(
    "link",
    isOnPath && "on-path",
    link.edges.every((edge) => edge.source.unreached || edge.target.unreached) && "unreached",
    link.edges.every((edge) => edge.isRemoved) && "removed",
    link.edges.some((edge) => edge.blamed) && "blamed",
    link.edges.some((edge) => edge.source === chosen || edge.target === chosen) && "selected",
  );
  // A gradient flows against the edges.
  const isUpward = report.backward || (isOnPath && report.failure.phase === "backward");
  const end = isUpward ? link.from : link.to;
  const tip = isUpward ? `M${link.xs[0]} ${link.top}l-4 7h8z` : `M${link.xs.at(-1)} ${link.bottom}l-4-7h8z`;
  return svg(
    "g",
    { class: state },
    svg("path", { class: "line", d: link.path + (isUpward ? `V${link.bottom}` : "") }),
    end && !isOpen(end) && svg("path", { class: "tip", d: tip }),
  );
}

function boxClasses(item) {
  if (item.isStub) return classes("stub", item.edges.some((edge) => edge.onPath) && "nonfinite");
  const isSpoilt = [item.flag, item.gradientFlag].some((flag) => flag && flag !== "-inf") || item.onPath;
  return classes(
    item.isGroup ? "fold" : "node",
    item.node?.op.kind,
    item.role,
    item.edit?.kind,
    item.isGroup && item.failed && "holds-failure",
    isSpoilt && item.role !== "failed" && "nonfinite",
    isLarge(item) && "large",
    tintOf(item),
    item.state && `weighted state-${item.state}`,
    item.unreached && "unreached",
    item.idle && "idle",
    item === selection.item?.box && "selected",
    search.boxes.has(item) && "hit",
  );
}

function tooltip(item) {
  if (item.isStub) return item.edges.length > 1 ? "List every input" : "Made further up: go there";
  if (item.tooltip) return item.tooltip;
  const { description, name, stack } = item.node ?? item;
  const [frame, what] = [stack.at(-1), item.isGroup ? `Unfold ${item.module?.path ?? item.title}` : description];
  return present([what || name, frame?.where, frame?.code.join("")]).join("\n");
}

function activate(item) {
  if (item.isStub) goTo(item.edges.length > 1 ? item.reader : item.edges[0].source);
  else if (item.isGroup) toggle(item);
  else select(item);
}

// The end of a drag is no click, and the second half of a double click would undo the first.
function onClick(act) {
  return (event) => camera.dragged || event.detail > 1 || act();
}

function drawBox(item) {
  const { width, height } = item;
  const isRound = item.isStub || ["input", "output"].includes(item.node?.op.kind);
  const shape = { width, height, rx: isRound ? Math.min(height / 2, 22) : 6 };
  const identity = { "data-name": item.node?.name, "data-title": item.title };
  return svg(
    "g",
    { class: boxClasses(item), ...identity, transform: at(item), click: onClick(() => activate(item)) },
    svg("title", {}, tooltip(item)),
    svg("rect", { class: "ring", x: -5, y: -5, width: width + 10, height: height + 10, rx: shape.rx + 4 }),
    item.isGroup && svg("rect", { class: "body behind", ...shape, x: 3, y: 3 }),
    svg("rect", { class: "body", ...shape }),
    drawn.readable && [drawLines(item), drawBadges(item)],
  );
}

function drawLines({ face, role }) {
  let y = face.padding;
  return face.lines.map(({ style, runs, state }) => {
    y += STYLES[style].height;
    const spans = runs.map(([text, strong]) => (strong ? svg("tspan", { class: "clash" }, text) : text));
    const place = role === "failed" ? { x: PADDING.x } : { x: face.width / 2, "text-anchor": "middle" };
    const look = classes(style, state && `state-${state}`);
    return svg("text", { class: look, ...place, y: y - STYLES[style].height * 0.27 }, spans);
  });
}

function drawBadges({ face }) {
  let x = face.width + 8;
  return face.badges.map(({ kind, text, width }) => {
    x -= width + 3;
    return svg(
      "g",
      { class: `mark mark-${kind}`, transform: `translate(${x} ${face.height - 5})` },
      svg("rect", { width, height: 15, rx: 7.5 }),
      svg("text", { class: "badge", x: width / 2, y: 11, "text-anchor": "middle" }, text),
    );
  });
}
