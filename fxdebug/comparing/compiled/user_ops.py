"""From a node of Dynamo's graph, or of a report, to the same op on the tape of the eager run."""

from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

from torch import fx

from fxdebug import compat, compat_compiler, compat_fx
from fxdebug.blame.build import Builder
from fxdebug.capture import source, specs
from fxdebug.capture.tape import Op, Tape
from fxdebug.comparing.compiled.graphs import Piece, nodes_within
from fxdebug.schema import ops
from fxdebug.schema.data import Frame, Node

Lines = tuple[tuple[str, int], ...]


class Site(NamedTuple):
    """What an op is and where it stands. Dynamo's lines and path begin where it began to trace."""

    function: str
    lines: Lines = ()
    module: tuple[str, ...] = ()

    def holds(self, other: "Site") -> bool:
        """Whether the other fits this, as far as this says anything."""
        is_there = _ends_with(other.lines, self.lines) and _ends_with(other.module, self.module)
        return is_there and self.function in ("", other.function)


class UserOps:
    def __init__(self, tape: Tape) -> None:
        builder = Builder(tape, None, {}, {})
        nodes = {node.name: node for node in builder.build("").nodes}
        self._sites = {op: _site_of(nodes[builder.names[op]]) for op in tape.ops if op.spec is not specs.REWRITTEN}

    def of_dynamos_node(self, name: str, piece: Piece, pieces: Sequence[Piece], inside: str) -> Op | None:
        """The op behind the node of this name, in one of a run's calls of Dynamo's graphs.

        If the node calls a function of the user's, it is the op in there that is called `inside`.
        """
        traced = {(each, node): site for each in pieces for node, site in _sites_in(each.code)}
        named = [key for key in traced if key[0] is piece and compat_compiler.origin_of(key[1]) == name]
        if len(set(map(traced.get, named))) != 1:
            return None
        lines = set(traced[named[0]].lines)
        within = [op for op, site in self._sites.items() if site.function == inside and lines <= set(site.lines[:-1])]
        same = self._same(list(traced).index(named[0]), list(traced.values()))
        return same or (within[0] if lines and len(within) == 1 else None)

    def of_reported_node(self, node: Node, nodes: Sequence[Node]) -> Op | None:
        """The op behind a node in the report of another eager run of the same side."""
        made = [each for each in nodes if each.kind in ("op", "read")]
        sites = [Site(each.function, _lines(each.stack[-1:])) for each in made]
        return self._same(made.index(node), sites) if node in made else None

    def on_lines(self, frames: Sequence[Frame]) -> Op | None:
        """The only op that ran there."""
        return self._same(0, [Site("", _lines(frames))]) if frames else None

    def _same(self, at: int, sites: Sequence[Site]) -> Op | None:
        """Count the ops that look like this one in both runs. Dynamo may know a path or a function by another name."""
        site = sites[at]
        for like in (site, site._replace(module=()), site._replace(lines=()), site._replace(function="")):
            found = [op for op, own in self._sites.items() if like.holds(own)]
            peers = [number for number, other in enumerate(sites) if like.holds(other)]
            if len(found) != len(peers):
                found = list(filter(_is_in_a_compiled_part, found))
            if len(found) == len(peers) and any(like):
                return found[peers.index(at)]
        return None


def _is_in_a_compiled_part(op: Op) -> bool:
    stacks = [op.stack, *(scope.stack for scope in op.scope.outwards())]
    return any(compat_compiler.enters_compiled_code(code) for stack in stacks for code, _ in stack)


def _sites_in(code: Callable[..., object]) -> Iterable[tuple[fx.Node, Site]]:
    assert isinstance(code, fx.GraphModule)
    for node in nodes_within(code):
        if node.op.startswith("call_") and not isinstance(node.meta.get("example_value"), int | float):
            modules = list(node.meta.get("nn_module_stack", {}).values())
            path = compat_fx.plain_path(modules[-1][0]) if modules else ""
            frames = source.parse_stack_trace(node.meta.get("stack_trace") or "")
            yield node, Site(_function_of(node), _lines(frames), _parts(path))


def _function_of(node: fx.Node) -> str:
    if isinstance(node.target, str):
        return ops.bare_name(node.target)[0]
    if getattr(node.target, "__module__", "") == "_operator":
        return ops.bare_name(f"__{node.target.__name__.rstrip('_')}__")[0]
    return specs.describe(node.target).name


def _site_of(node: Node) -> Site:
    return Site(node.function, _lines(node.stack), _parts(node.module))


def _lines(frames: Sequence[Frame]) -> Lines:
    return tuple((frame.file, frame.line) for frame in frames)


def _parts(path: str) -> tuple[str, ...]:
    return tuple(part for part in path.split(".") if part not in ("", compat.COMPILED_CHILD))


def _ends_with(whole: tuple[object, ...], end: tuple[object, ...]) -> bool:
    return not end or whole[-len(end) :] == end
