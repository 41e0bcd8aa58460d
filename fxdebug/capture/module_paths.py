"""The paths that a report gives to the modules, parameters and buffers of a tape."""

import itertools
import operator
from collections.abc import Iterator, Sequence
from typing import Any

from torch import Tensor
from torch.nn.parameter import is_lazy

from fxdebug import compat
from fxdebug.capture.annotations import module_notes
from fxdebug.capture.modules import MARK, Site, Tree
from fxdebug.capture.tape import Note, Op, Tape, Value
from fxdebug.schema.data import Kind, ModuleInfo
from fxdebug.tensors.reading import known_sizes, shape_of


def join(*parts: str) -> str:
    return ".".join(filter(None, parts))


def _plain(path: str) -> str:
    """A path without the level that `torch.compile` adds, so that it reads the same compiled or not."""
    if compat.COMPILED_CHILD not in path:
        return path
    return join(*(part for part in path.split(".") if part != compat.COMPILED_CHILD))


def _beyond(path: str, other: str) -> str:
    """A path without the levels at its start that it shares with another."""
    if not other:
        return path
    parts = path.split(".")
    shared = itertools.takewhile(bool, map(operator.eq, parts, other.split(".")))
    return join(*parts[len(list(shared)) :])


class Paths:
    """The names, in one report, of the modules that a tape's ops ran in and of the tensors that those hold."""

    def __init__(self, tape: Tape, ops: Sequence[Op], culprit: Op | Value | None, variables: dict[int, str]) -> None:
        """`variables` tell the modules apart that share their class, and go by the module's id."""
        self._tape = tape
        trees = _trees_called(tape, ops)
        if isinstance(culprit, Value) and not any(_holds(tree, culprit) for tree in trees):
            culprit = next((op for op in ops if culprit in op.inputs), culprit)
        self.main = tape.main or _main_tree(trees, culprit)
        is_alone = sum(map(_has_state, trees)) <= 1 or tape.main is not None
        self.is_main_the_subject = self.main is not None and (is_alone or _holds(self.main, culprit))
        self._prefixes = _prefixes(tape, trees, self.main, variables)
        self._state: dict[int, tuple[str, Kind, Tensor]] = {}
        self._from_graphs: dict[str, ModuleInfo] = {}  # the modules that nodes remember, and the subgraphs
        for tree, prefix in self._prefixes.items():
            tree.refresh()
            for path, kind, tensor in _tensors(tree):
                self._state.setdefault(id(tensor), (join(prefix, _plain(path)), kind, tensor))

    def of_site(self, site: Site | None) -> str:
        return "" if site is None else join(self._prefixes.get(site.tree, ""), _plain(site.path))

    def sites(self) -> list[Site]:
        """Every module of the models that were called."""
        return [site for tree in self._prefixes for site in tree.sites.values()]

    def of_op(self, op: Op) -> str:
        """Its module's path, with a level for each subgraph that it lies in: `block.cond.true_branch.fc`."""
        path = reached = ""
        for subgraph in op.subgraphs:
            around = self._in_the_model(subgraph.caller, op)
            path, reached = join(path, _beyond(around, reached), subgraph.path), around
            self._from_graphs[path] = ModuleInfo(path, subgraph.type, subgraph.label)
        own = _beyond(self._in_the_model(op, op), reached)
        path = join(path, own)
        if own and op.graph_module is not None and op.graph_module[0] and op.graph_module[1]:
            self._from_graphs[path] = ModuleInfo(path, op.graph_module[1])
        elif own and op.subgraphs and op.scope.site is not None:
            self._from_graphs[path] = ModuleInfo(path, op.scope.site.type)
        return path

    def _in_the_model(self, op: Op, inner: Op) -> str:
        """The module's path for an op that is `inner`, or has called one of the subgraphs around that."""
        site = op.scope.site
        if inner.subgraphs and site is not None and site.is_graph:  # a block's graph is no module of the user's
            site = inner.subgraphs[0].caller.scope.site
        return join(self.of_site(site), op.graph_module[0] if op.graph_module else "")

    def of_state(self, value: Value) -> tuple[str, Kind]:
        """The path and kind of a tensor that no op made. The path is empty if no module holds it."""
        if value.state_path:
            return value.state_path, "parameter" if value.is_parameter else "buffer"
        if value.owner is not None:
            site, key, is_buffer = value.owner
            return join(self.of_site(site), key), "buffer" if is_buffer else "parameter"
        if (known := self._state.get(id(value.tensor()))) is not None:
            return known[0], "parameter" if value.is_parameter else known[1]
        return "", "parameter" if value.is_parameter else "constant"

    def of_parameter(self, identity: int) -> str:
        """The path of the parameter that has this id, or nothing."""
        return self._state[identity][0] if identity in self._state else ""

    def parameter_shapes(self) -> dict[str, list[int]]:
        """The shapes of the parameters of every model that was called, by path. A lazy parameter has none yet."""
        held = (entry for entry in self._state.values() if entry[1] == "parameter")
        return {path: list(known_sizes(shape_of(tensor))) for path, _, tensor in held if not is_lazy(tensor)}

    def unused_parameters(self) -> list[tuple[str, Tensor]]:
        """The trainable parameters of the checked module that the run never touched."""
        if self._tape.main is None:
            return []
        used = {id(value.tensor()) for value in (*self._tape.outsiders, *self._tape.inputs)}
        paths = {self.of_state(value)[0] for value in self._tape.outsiders}
        return [
            (path, tensor)
            for key, (path, kind, tensor) in self._state.items()
            if kind == "parameter" and tensor.requires_grad and key not in used and path not in paths
        ]

    def modules(self, used: set[str]) -> tuple[ModuleInfo, ...]:
        """The modules with these paths, and those that hold them."""
        wanted = {""}
        for path in used:
            wanted.update(itertools.accumulate(path.split("."), "{}.{}".format))
        found = dict(self._from_graphs)
        for site in self.sites():
            path, module = self.of_site(site), site.ref()
            note = None if module is None else module_notes.get(module)
            note = note or Note()
            if path in wanted and not (path in found and site.type == "Module"):
                found[path] = ModuleInfo(path, site.type, note.name, note.description, note.attributes)
        return tuple(found.get(path) or ModuleInfo(path, "") for path in sorted(wanted))


def _trees_called(tape: Tape, ops: Sequence[Op]) -> list[Tree]:
    """The models that a report speaks of. Of a program's, only those in which the ops ran."""
    scopes = [scope for op in ops for scope in op.scope.outwards()]
    if not tape.is_of_a_program:
        scopes = tape.scopes + scopes
    trees = [scope.site.tree for scope in dict.fromkeys(scopes) if scope.site]
    if tape.main is not None:
        trees.insert(0, tape.main)
    return list(dict.fromkeys(trees))


def _main_tree(trees: list[Tree], culprit: Op | Value | None) -> Tree | None:
    """Of several models, the one that failed, or else the largest."""
    loose = [tree for tree in trees if not _path_in_checked_model(tree)]
    weighted = [tree for tree in loose if _has_state(tree)]
    failed = [tree for tree in weighted if _holds(tree, culprit)]
    return max(failed or weighted or loose, key=lambda tree: len(tree.sites), default=None)


def _holds(tree: Tree, culprit: Op | Value | None) -> bool:
    if isinstance(culprit, Value):
        return any(tensor is culprit.tensor() for _, _, tensor in _tensors(tree))
    if culprit is None:
        return False
    if culprit.scope.site is None:
        return any(_holds(tree, value) for value in culprit.inputs if value.is_parameter)
    return culprit.scope.site.tree is tree


def _prefixes(tape: Tape, trees: list[Tree], main: Tree | None, variables: dict[int, str]) -> dict[Tree, str]:
    """What goes before the paths in each model. The main one keeps its own paths, and the others get a name."""
    if tape.main is not None:
        return dict.fromkeys(trees, tape.prefix)
    prefixes = {tree: path for tree in trees if (path := _path_in_checked_model(tree))}
    taken = {site.path for site in main.sites.values()} if main else set()
    for tree in [tree for tree in trees if tree not in prefixes]:
        called = variables.get(id(tree.root())) or tree.top.type
        names = [called, *(f"{called}_{n}" for n in range(1, len(taken) + 1))]
        prefixes[tree] = "" if tree is main else next(name for name in names if name not in taken)
        taken.add(prefixes[tree])
    return prefixes


def _path_in_checked_model(tree: Tree) -> str:
    mark = getattr(tree.root(), "__dict__", {}).get(MARK)
    return mark[1] if mark else ""


def _has_state(tree: Tree) -> bool:
    root = tree.root()
    return len(tree.sites) > 1 or (root is not None and bool(compat.own_parameters(root)))


def _tensors(tree: Tree) -> Iterator[tuple[str, Kind, Tensor]]:
    for site in tree.sites.values():
        module = site.ref()
        groups: dict[Kind, Any]
        if module is None:
            groups = {"parameter": {key: ref() for key, ref in site.orphans.items()}}
        else:
            parameters, buffers = compat.own_parameters(module), compat.own_buffers(module)
            groups = {"parameter": parameters, "buffer": buffers, "constant": module.__dict__}
        for kind, held in groups.items():
            yield from ((join(site.path, key), kind, t) for key, t in held.items() if isinstance(t, Tensor))
