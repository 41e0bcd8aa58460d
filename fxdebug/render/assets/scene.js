// Work out which boxes are visible under the present folds, and how their edges pass between groups.
//
// An edge is cut into one link for each open group that it passes through, so that every group can be
// laid out alone. A link with no `from` enters at its group's top, and one with no `to` leaves at the bottom.

const FAR = 24; // boxes that an edge may pass before a stub beside its target stands in for it
const FAR_WHEN_SHARED = 3; // the same, for a tensor with many readers, such as an attention mask
const FAR_IN_ALL = 120; // the same, counting the boxes inside the open groups that it passes
const MANY_READERS = 4;
const EDGES_PER_BOX = 8; // only the nearest are drawn; `stack` may take thousands
const STUBS_PER_BOX = 3;

const scene = { boxes: [], groups: [] };

const isOpen = (item) => item.isGroup && item.open;

function buildScene() {
  scene.boxes = [];
  scene.groups = [];
  collect(report.root, null);
  gatherEdges();
  for (const box of scene.boxes) {
    box.incoming.sort((a, b) => a.source.order - b.source.order);
    for (const edge of box.incoming.slice(-EDGES_PER_BOX)) connect(edge);
    addStubs(box);
  }
  for (const group of scene.groups) layOut(group);
  placeAt(report.root, 0, 0);
}

// Point every item at the box that stands for it. Groups are listed innermost first.
function collect(item, fold) {
  item.box = fold ?? item;
  if (!fold && !isOpen(item)) {
    Object.assign(item, { incoming: [], outgoing: [], order: scene.boxes.length });
    scene.boxes.push(item);
  }
  if (!item.isGroup) return;
  for (const child of item.children) collect(child, fold ?? (item.open ? null : item));
  if (!fold && item.open) {
    Object.assign(item, { links: new Map(), stubs: [] });
    scene.groups.push(item);
  }
}

function gatherEdges() {
  const edges = new Map();
  for (const { source: from, target: to, onPath, isRemoved, blamed } of report.edges) {
    const [source, target] = [from.box, to.box];
    if (source === target) continue;
    const edge = remember(edges, source.order * scene.boxes.length + target.order, () => {
      const made = { source, target, origin: from, isRemoved };
      source.outgoing.push(made);
      target.incoming.push(made);
      return made;
    });
    edge.onPath ||= onPath;
    edge.isRemoved &&= isRemoved;
    edge.blamed ||= blamed;
  }
}

// The items that an edge leaves and those that it enters, each from the box up to a pair of siblings.
function ancestry(edge) {
  const [left, entered] = [[edge.source], [edge.target]];
  while (left.at(-1).parent !== entered.at(-1).parent) {
    const deeper = left.at(-1).depth >= entered.at(-1).depth ? left : entered;
    deeper.push(deeper.at(-1).parent);
  }
  return [left, entered];
}

function connect(edge) {
  if (edge.target.order - edge.source.order > FAR_IN_ALL) return;
  const [left, entered] = ancestry(edge);
  const [from, to] = [left.pop(), entered.pop()];
  let passed = to.place - from.place - 1;
  for (const item of left) passed += item.parent.children.length - 1 - item.place;
  for (const item of entered) passed += item.place;
  const limit = edge.source.outgoing.length > MANY_READERS ? FAR_WHEN_SHARED : FAR;
  if (passed > limit) return;
  edge.isDrawn = true;
  for (const item of left) addLink(item.parent, item, null, edge);
  addLink(from.parent, from, to, edge);
  for (const item of entered) addLink(item.parent, null, item, edge);
}

function addLink(group, from, to, edge) {
  const key = `${edge.source.order} ${from?.place} ${to?.place}`;
  remember(group.links, key, () => ({ from, to, source: edge.source, edges: [] })).edges.push(edge);
}

function addStubs(box) {
  const weight = (edge) => Boolean(edge.blamed) + Boolean(edge.onPath);
  const far = box.incoming.filter((edge) => !edge.isDrawn).sort((a, b) => weight(b) - weight(a));
  const bundles = far.slice(0, STUBS_PER_BOX).map((edge) => [edge]);
  if (far.length > STUBS_PER_BOX) bundles.push(far.slice(STUBS_PER_BOX));
  for (const edges of bundles) {
    const stub = { isStub: true, edges, reader: box, parent: box.parent };
    box.parent.stubs.push(stub);
    box.parent.links.set(stub, { from: stub, to: box, source: stub, edges });
  }
}

// A group is drawn flipped when an odd number of the groups down to it are mirrored.
function placeAt(item, x, y) {
  Object.assign(item, { x, y });
  if (!isOpen(item)) return;
  item.flipped = Boolean(item.mirrored) !== Boolean(item.parent?.flipped);
  for (const member of [...item.children, ...item.stubs]) {
    const left = item.flipped ? item.width - member.left - member.width : member.left;
    placeAt(member, x + left, y + member.top);
  }
}
