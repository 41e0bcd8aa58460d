// Unpack the report that viewer/data.py packed: rows that index shared tables become linked objects.

const report = unpack(JSON.parse(byId("report").textContent));

function unpack(data) {
  const tensors = data.tensors.map(([short, dtype, device, shape, flag, requiresGrad]) => {
    return { short, shape, dtype, device, flag, requiresGrad, text: `${short}[${shape}]` };
  });
  const frames = data.frames.map(([where, briefly, name, code, file, line, lastLine]) => {
    return { where, briefly, name, code, file, line, lastLine };
  });
  const tables = {
    calls: data.calls,
    frames,
    stacks: data.stacks.map((stack) => stack.map((index) => frames[index])),
    results: data.results.map((result) => result.map((index) => tensors[index] ?? null)),
    ops: data.ops.map(([opcode, kind, target, name]) => ({ opcode, kind, target, name })),
    modules: data.modules.map(([path, type, label, description]) => ({ path, type, label, description })),
  };
  const nodes = unpackNodes(data.nodes, tables);
  const items = unpackItems(data.items, nodes, tables);
  for (const node of nodes) node.home = items[node.home] ?? null;
  const failure = data.failure && unpackFailure(data.failure, nodes, frames);
  const edges = data.edges.map(([source, target, onPath, isRemoved]) => {
    const blamed = items[target].role === "failed" && !isRemoved;
    return { source: items[source], target: items[target], onPath, isRemoved, blamed };
  });
  const lints = data.lints.map(([node, message]) => ({ node: nodes[node], message }));
  for (const { node, message } of lints) if (node) (node.lints ??= []).push(message);
  const table = { ...data.table, rows: data.table.rows.map((row) => ({ ...row, node: nodes[row.node] })) };
  const parts = { nodes, items, edges, lints, table, failure, notes: data.notes, root: items[0] };
  return { ...data.heading, ...tables, ...parts };
}

function unpackNodes(rows, tables) {
  const nodes = rows.map(([name, op, module, stack, outputs, inputs, call, home, rare], index) => ({
    index,
    name,
    op: tables.ops[op],
    module: tables.modules[module],
    stack: tables.stacks[stack],
    outputs: tables.results[outputs],
    call: tables.calls[call],
    inputs,
    home,
    users: [],
    ...rare,
    gradients: tables.results[rare?.gradients] ?? [],
  }));
  for (const node of nodes) {
    node.title ??= node.name;
    node.inputs = node.inputs.map((index) => nodes[index]);
    for (const input of node.inputs) if (input.users.at(-1) !== node) input.users.push(node);
  }
  return nodes;
}

function unpackItems(rows, nodes, tables) {
  const items = [];
  for (const [parent, node, details = {}] of rows) {
    const item = { ...details, id: items.length, parent: items[parent] ?? null, node: nodes[node] };
    item.isGroup = !item.node;
    item.module = tables.modules[details.module];
    if (item.isGroup) {
      const [outputs, stack] = [tables.results[item.outputs], tables.stacks[item.stack]];
      Object.assign(item, { children: [], outputs, stack, openAtFirst: item.open });
    } else {
      item.title ??= item.node.title;
      item.parameters = (item.parameters ?? []).map((index) => nodes[index]);
    }
    item.depth = item.parent ? item.parent.depth + 1 : 0;
    item.place = item.parent ? item.parent.children.push(item) - 1 : 0;
    items.push(item);
  }
  return items;
}

function unpackFailure(failure, nodes, frames) {
  const look = (indices) => indices.map((index) => nodes[index]);
  const operand = ([role, node, dims]) => ({ role, node: nodes[node], dims });
  return {
    ...failure,
    node: nodes[failure.node] ?? null,
    related: look(failure.related),
    candidates: look(failure.candidates),
    path: look(failure.path),
    frames: failure.frames.map((index) => frames[index]),
    places: failure.places.map((index) => frames[index]),
    referenceLine: failure.referenceLine.map((index) => frames[index]),
    operands: failure.operands.map(operand),
    boxed: failure.boxed.map(operand),
  };
}

// What a node's box calls it, where it has one.
const titleOf = (node) => (node.home?.node === node ? node.home.title : node.title);

// The groups around an item, outermost first, without the root.
function ancestors(item) {
  const around = [];
  for (let group = item.parent; group?.parent; group = group.parent) around.unshift(group);
  return around;
}
