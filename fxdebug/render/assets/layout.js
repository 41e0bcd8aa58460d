// Lay out one open group: choose rows, let dagre order and place them, and route the links.

const ROW_GAP = 28;
const BOXES_PER_ROW = 8;
const TANGLED = 600; // rows passed by all links, above which untangling them would take too long
const FRAME = { side: 16, top: 26 };
const NO_FRAME = { side: 0, top: 0 };

// Like layers have the same layout, and a fold changes only the groups around it.
const solved = new Map();

function layOut(group) {
  const members = [...group.children, ...group.stubs];
  for (const member of members) if (!isOpen(member)) measure(member);
  const links = [...group.links.values()];
  const lastRow = assignRows(group, links);
  const [entries, exits] = [new Map(), new Map()];
  const port = (ports, link, row) => remember(ports, link.source, () => ({ row, width: 2, height: 0 }));
  for (const link of links) {
    link.start = link.from ?? port(entries, link, 0);
    link.end = link.to ?? port(exits, link, lastRow);
  }
  const slots = [...entries.values(), ...members, ...exits.values()];
  const frame = group.parent ? FRAME : NO_FRAME;
  placeAcross(group, slots, links, frame);
  mirrorWhereShorter(group, links);
  threadLinks(links);
  const rows = placeDown(group, slots, links, lastRow, frame);
  for (const link of links) route(link, rows);
  Object.assign(group, { entries, exits });
}

// Row 0 holds the entries and the last row the exits. Children come in run order, which is topological.
function assignRows(group, links) {
  const members = [...group.stubs, ...group.children];
  for (const member of members) Object.assign(member, { before: [], after: [], row: 1 });
  for (const { from, to } of links) {
    to?.before.push(from ?? { row: 0 });
    if (to) from?.after.push(to);
  }
  const taken = [];
  let previous = 1;
  for (const child of group.children) {
    const isFed = child.before.some((other) => !other.isStub);
    child.row = child.before.reduce((row, other) => Math.max(row, other.row + 1), isFed ? 1 : previous);
    while (taken[child.row] >= BOXES_PER_ROW) child.row++;
    taken[child.row] = (taken[child.row] ?? 0) + 1;
    previous = child.row;
  }
  for (const member of members.reverse()) {
    if (member.before.length >= member.after.length) continue;
    const lowest = member.after.reduce((row, other) => Math.min(row, other.row - 1), Infinity);
    if (!member.isStub && taken[lowest] >= BOXES_PER_ROW) continue;
    member.row = lowest;
    taken[lowest] = (taken[lowest] ?? 0) + 1;
  }
  return members.reduce((row, member) => Math.max(row, member.row), 0) + 1;
}

function placeAcross(group, slots, links, frame) {
  slots.forEach((slot, index) => (slot.slot = index));
  const problem = [
    slots.map((slot) => [slot.row, slot.width]),
    links.map((link) => [link.start.slot, link.end.slot]),
  ];
  const { centres, lanes, width } = remember(solved, JSON.stringify(problem), () => solve(...problem));
  group.width = Math.max(width, frame === FRAME ? headingWidth(group) : 0) + 2 * frame.side;
  const shift = (group.width - width) / 2;
  slots.forEach((slot, index) => (slot.left = centres[index] + shift - slot.width / 2));
  links.forEach((link, index) => (link.lanes = lanes[index].map((x) => x + shift)));
}

// The x of each slot, and of each link in every row that it passes.
function solve(slots, links) {
  const graph = new dagre.graphlib.Graph();
  // dagre keeps a rank free for labels between any two rows, and adds a root of its own above them.
  const ranker = (ranked) => {
    for (const id of ranked.nodes()) ranked.node(id).rank = 2 * (slots[id]?.[0] ?? -1);
  };
  graph.setGraph({ ranker, nodesep: 24, edgesep: 14, ranksep: 10 });
  slots.forEach(([, width], index) => graph.setNode(String(index), { width, height: 10 }));
  for (const [start, end] of links) graph.setEdge(String(start), String(end), {});
  const size = links.reduce((sum, [start, end]) => sum + slots[end][0] - slots[start][0], 0);
  dagre.layout(graph, { useDynamic: false, disableOptimalOrderHeuristic: size > TANGLED });
  const centres = slots.map((_, index) => graph.node(String(index)).x);
  const lanes = links.map(([start, end]) => {
    const inner = graph.edge(String(start), String(end)).points.slice(1, -1);
    return inner.filter((_, index) => index % 2).map((point) => point.x);
  });
  const sides = [...centres.flatMap((x, i) => [x - slots[i][1] / 2, x + slots[i][1] / 2]), ...lanes.flat()];
  const left = sides.reduce((a, b) => Math.min(a, b), Infinity);
  return {
    centres: centres.map((x) => x - left),
    lanes: lanes.map((lane) => lane.map((x) => x - left)),
    width: sides.reduce((a, b) => Math.max(a, b - left), 0),
  };
}

// Where a link meets a slot: at its own port if that is an open group, else in the middle.
function meeting(slot, ports, link) {
  if (!isOpen(slot)) return slot.left + slot.width / 2;
  const x = slot[ports].get(link.source).left + 1;
  return slot.left + (slot.mirrored ? slot.width - x : x);
}

// A group was laid out blind to what is around it, so its mirror image may suit its neighbours better.
function mirrorWhereShorter(group, links) {
  const opened = group.children.filter(isOpen);
  for (const child of opened) child.mirrored = false;
  for (const child of opened) {
    const swerve = (link) => {
      const xs = [meeting(link.start, "exits", link), ...link.lanes, meeting(link.end, "entries", link)];
      return link.start === child ? xs[1] - xs[0] : xs.at(-1) - xs.at(-2);
    };
    const own = links.filter((link) => link.start === child || link.end === child);
    const cost = () => own.reduce((sum, link) => sum + swerve(link) ** 2, 0);
    const before = cost();
    child.mirrored = true;
    child.mirrored = cost() < before - 1;
  }
}

// Give each link its x in every row from its start to its end. Arrivals at a box are spread along its top.
function threadLinks(links) {
  const arrivals = new Map();
  for (const link of links) {
    link.xs = [meeting(link.start, "exits", link), ...link.lanes, meeting(link.end, "entries", link)];
    if (link.to && !isOpen(link.to)) remember(arrivals, link.to, () => []).push(link);
  }
  for (const [box, arriving] of arrivals) {
    const step = Math.min(28, (box.width - 16) / arriving.length);
    arriving.sort((a, b) => a.xs.at(-2) - b.xs.at(-2));
    arriving.forEach(({ xs }, index) => (xs[xs.length - 1] += (index - (arriving.length - 1) / 2) * step));
  }
}

function placeDown(group, slots, links, lastRow, frame) {
  const rows = Array.from({ length: lastRow + 1 }, () => ({ height: 0, swerve: 0 }));
  rows[0].height = frame.top;
  for (const slot of slots) rows[slot.row].height = Math.max(rows[slot.row].height, slot.height);
  for (const { start, xs } of links) {
    xs.slice(1).forEach((x, index) => {
      const row = rows[start.row + index];
      row.swerve = Math.max(row.swerve, Math.abs(x - xs[index]));
    });
  }
  let y = 0;
  rows.forEach((row, index) => {
    const isMargin = index === 0 || index === lastRow - 1 || !row.height;
    row.top = y;
    // A link that moves far sideways needs more room to do it in.
    y += row.height + (isMargin ? ROW_GAP / 2 : ROW_GAP) + Math.min(48, Math.round(row.swerve / 9));
  });
  for (const slot of slots)
    slot.top = rows[slot.row].top + (slot.isStub ? rows[slot.row].height - slot.height : 0);
  group.height = rows[lastRow].top;
  return rows;
}

// A link runs straight down through each row and bends only between rows, so it never crosses a box.
function route(link, rows) {
  const { start, end, xs } = link;
  link.top = start.top + start.height;
  link.bottom = end.top;
  link.path = `M${xs[0]} ${link.top}`;
  for (let index = 1; index < xs.length; index++) {
    const above = rows[start.row + index - 1];
    const [from, to] = [above.top + above.height, rows[start.row + index].top];
    const landing = index === xs.length - 1 && link.to && !isOpen(link.to) ? to - 6 : to;
    const middle = (from + landing) / 2;
    link.path += `V${from}C${xs[index - 1]} ${middle} ${xs[index]} ${middle} ${xs[index]} ${landing}`;
  }
}
