"""Nest the leaves in the module calls that made them."""

import re
from itertools import groupby, takewhile

from fxdebug.render.view.tree import Group, Item, Leaf
from fxdebug.schema.data import Frame, ModuleInfo, Run
from fxdebug.schema.wording import is_stored

MAX_NESTING = 24  # bounds the recursion of everything that walks the tree
_PASSES_ON = re.compile(r"\*\w*args\b")
_NEVER_CALLED = frozenset({"ModuleList", "ModuleDict", "ParameterList", "ParameterDict"})


def within(path: str, outer: str) -> bool:
    """Whether the module at `path` is `outer` or lies inside it."""
    return not outer or path == outer or path.startswith(outer + ".")


def call_site(run: Run, group: Group) -> tuple[Frame, ...]:
    """The frames that a group's first and last ops share, short of those of decorators that only pass the call on."""

    def stack_of_first(places: range) -> tuple[Frame, ...]:
        nodes = map(run.nodes.__getitem__, places)
        return next((node.stack for node in nodes if node.stack and not is_stored(node)), ())

    inside = range(group.start, group.stop)
    pairs = zip(stack_of_first(inside), stack_of_first(inside[::-1]), strict=False)
    shared = [frame for frame, _ in takewhile(lambda pair: pair[0] == pair[1], pairs)]
    while len(shared) > 1 and shared[-1].function != "forward" and _PASSES_ON.search(shared[-1].code):
        shared.pop()
    return tuple(shared)


def nest(run: Run, leaves: list[Leaf], *, merge_single_ops: bool) -> Group:
    """The tree of module calls. A module that ran several times stands several times."""
    infos = {info.path: info for info in run.modules}
    chains: dict[str, list[ModuleInfo]] = {}
    root = Group("root", run.name, 0, len(run.nodes), open=True)
    running = [root]
    waiting = leaves[::-1]
    current = ""
    for index, path in enumerate(_running_modules(run)):
        if path != current:
            if path not in chains:
                chains[path] = _chain(path, infos)
            _switch(running, chains[path], index)
            current = path
        while waiting and waiting[-1].start == index:
            running[-1].children.append(waiting.pop())
    _switch(running, [], len(run.nodes))
    _tidy(root, merge_single_ops)
    root.children = _in_parts(run, root.children)
    return root


def _in_parts(run: Run, items: list[Item]) -> list[Item]:
    """The items, with those of a training step's batch, its loss and its update in a group each."""
    kinds = {name: part.kind for part in run.parts for name in part.nodes}
    grouped: list[Item] = []
    for kind, row in groupby(items, lambda item: kinds.get(run.nodes[item.stop - 1].name)):
        inside = list(row)
        if kind:
            grouped.append(Group("part", kind, inside[0].start, inside[-1].stop, inside))
        else:
            grouped += inside
    return grouped


def _running_modules(run: Run) -> list[str]:
    """The module that was running at each node. A parameter's own need not be, so it gets that of the next op."""
    paths = [node.module for node in run.nodes]
    for index in range(len(paths) - 2, -1, -1):
        if is_stored(run.nodes[index]):
            paths[index] = paths[index + 1]
    return paths


def _chain(path: str, infos: dict[str, ModuleInfo]) -> list[ModuleInfo]:
    """The modules that run while `path` does, outermost first."""
    if not path:
        return []
    parts = path.split(".", MAX_NESTING)
    outer = (infos.get(".".join(parts[:length])) for length in range(1, len(parts)))
    called = [info for info in outer if info and (info.type not in _NEVER_CALLED or _is_annotated(info))]
    return [*called, infos.get(path) or ModuleInfo(path, "")]


def _switch(running: list[Group], chain: list[ModuleInfo], index: int) -> None:
    """End the calls that aren't in the chain, and start those that are new."""
    shared = 0
    while shared < min(len(chain), len(running) - 1) and running[shared + 1].module is chain[shared]:
        shared += 1
    while len(running) > shared + 1:
        running.pop().stop = index
    for info in chain[shared:]:
        outer = running[-1].module
        title = info.label or info.path.removeprefix(f"{outer.path}." if outer else "")
        if title.isdigit() and not info.label:  # a bare index says little
            title = _from_last_word(info.path)
        group = Group("module", title, index, index, subtitle=info.type, module=info)
        running[-1].children.append(group)
        running.append(group)


def _from_last_word(path: str) -> str:
    """`features.0.2` from `trunk.features.0.2`."""
    parts = path.split(".")
    words = [index for index, part in enumerate(parts) if not part.isdigit()]
    return ".".join(parts[max(words, default=0) :])


def _is_annotated(info: ModuleInfo) -> bool:
    return bool(info.label or info.description or info.attributes)


def _name_the_only_op(call: Group) -> None:
    """Name a module's only op after it, where a weight's box keeps the module open. It would go by a mere number."""
    ops = [item for item in call.children if isinstance(item, Group) or not is_stored(item.node)]
    if len(ops) != 1 or len(call.children) == 1:
        return
    op = ops[0]
    if isinstance(op, Leaf) and not (op.failed or op.edit or op.owner or op.node.label):
        op.title = call.title


def _tidy(group: Group, merge_single_ops: bool) -> None:
    """Drop calls with nothing to show, and let a module's only op stand for the module."""
    children: list[Item] = []
    for child in group.children:
        if isinstance(child, Leaf):
            children.append(child)
            continue
        _tidy(child, merge_single_ops)
        only = child.children[0] if len(child.children) == 1 else None
        plain = child.module is not None and not _is_annotated(child.module)
        if merge_single_ops and plain and isinstance(only, Leaf) and not only.owner and not only.failed:
            only.owner = child.module
            if only.node.kind != "probe" and not only.edit:
                only.title = child.title
            only.start, only.stop = child.start, child.stop
            children.append(only)
        elif child.children:
            _name_the_only_op(child)
            children.append(child)
    group.children = children
