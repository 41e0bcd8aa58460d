"""Which op a stage has got wrong: `compare` sets the graph before the stage against the one after it."""

import dataclasses
import operator
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, fx

from fxdebug import compat_compiler
from fxdebug.blame.exception import causes
from fxdebug.comparing import results
from fxdebug.comparing.compiled.builds import Build, Step, run_on
from fxdebug.comparing.compiled.graphs import Piece, Stitched, as_function, interpreted, nodes_within, reachable
from fxdebug.comparing.compiled.kernels import first_wrong_kernel
from fxdebug.comparing.compiled.parting import Compare, parting_of
from fxdebug.comparing.compiled.retracing import GraphCall, modes_of
from fxdebug.comparing.compiled.rounding import Difference, Rounding
from fxdebug.schema.data import Node
from fxdebug.schema.facts import Facts


@dataclass(frozen=True)
class Located:
    origin: str | None = None  # the name of a node of Dynamo's
    facts: Facts = dataclasses.field(default_factory=Facts)


def node_that_raised(error: BaseException, call: GraphCall, build: Build) -> Located:
    """The build has just run the call."""
    if _origin_of_error(error) is None and build.code is not None:
        piece = _seen_into(
            build.pieces.calls[-1] if build.pieces.calls else Piece(as_function(build.code), call.args), call
        )
        if isinstance(piece.code, fx.GraphModule):
            error = run_on(interpreted(piece.code), call, piece.args, backward=False).error or error
    return Located(_origin_of_error(error))


def _seen_into(piece: Piece, call: GraphCall) -> Piece:
    """With a graph in the place of code that does nothing but call it."""
    graph = next((item for item in reachable([piece.code]) if isinstance(item, fx.GraphModule)), None)
    if graph is None or graph is piece.code:
        return piece
    theirs, mine = (run_on(code, call, piece.args, backward=False) for code in (piece.code, interpreted(graph)))
    is_alike = type(mine.error) is type(theirs.error) and not any(
        results.errors_between(mine.results, theirs.results).values()
    )
    return dataclasses.replace(piece, code=graph) if is_alike else piece


def _origin_of_error(error: BaseException) -> str | None:
    errors = [*causes(error), *filter(None, [getattr(error, "inner_exception", None)])]
    nodes = (node for each in errors for node in compat_compiler.nodes_being_run(each))
    return next(filter(None, map(compat_compiler.origin_of, nodes)), None)


def between_builds(compare: Compare, call: GraphCall, before: Build, after: Build, difference: Difference) -> Located:
    """Both builds have just run the call."""
    is_backward = difference.phase == "backward"
    if before.step >= Step.AOT_TRACING:
        first, second = (_aot_graph(build, call, is_backward) for build in (before, after))
        with torch.no_grad():
            return _between_graphs(compare, first, second, _detached(call.args))
    later: Any
    if after.pieces.calls:
        if is_backward:  # Dynamo's graph has no backward nodes to set against these
            return Located()
        later = _aot_graph(after, call, is_backward=False)
    else:
        assert after.code is not None
        piece = Piece(as_function(after.code), call.args)
        seen = _seen_into(piece, call)
        # A graph that gives the same values may not be what gives the gradients.
        later = piece.code if is_backward or seen is piece else _as_one_graph([seen], call)
    with modes_of(call):
        earlier = _as_one_graph([Piece(call.traced.graph, call.args)], call)
        return _between_graphs(compare, earlier, later, call.args, backward=is_backward)


def in_the_kernels(call: GraphCall, functional: Build, difference: Difference, rounding: Rounding) -> Located:
    """`functional` has just run the call, and ends before the post-grad passes, which bring in ops that write."""
    graph = _aot_graph(functional, call, difference.phase == "backward")
    tolerance = rounding.least_tolerance(0) if rounding.given is None else rounding.given
    found = first_wrong_kernel(graph, _detached(call.args), call.traced.backend, tolerance)
    return Located() if found is None else at_a_kernel(found.node)


def at_a_kernel(node: fx.Node) -> Located:
    while node.target is operator.getitem:  # one of an op's results
        node = node.all_input_nodes[0]
    return Located(compat_compiler.origin_of(node), facts={"miscompiled_op": str(node.target)})


def _aot_graph(build: Build, call: GraphCall, is_backward: bool) -> fx.GraphModule:
    """The forward graph, and for a wrong gradient the backward graph behind it."""
    pieces = build.pieces.calls[: None if is_backward else 1]
    return _as_one_graph([_seen_into(piece, call) for piece in pieces], call)


def _as_one_graph(pieces: Sequence[Piece], call: GraphCall) -> fx.GraphModule:
    stitched = Stitched(pieces, call.args)
    return stitched.returning(stitched.shown)


def _between_graphs(compare: Compare, before: fx.GraphModule, after: Any, args: Any, backward: bool = False) -> Located:
    """A pass may make nodes that remember no origin. An extra one goes back to the op whose result it takes."""
    parting = parting_of(compare, before, after, args, backward=backward)
    earlier, later = _in_the_graph(parting.before, before), _in_the_graph(parting.after, after)
    if earlier and later and (dropped := _common_origin(earlier)) and _is_among(later[0], earlier[-1].users):
        return Located(dropped, facts=dataclasses.replace(parting, after=[]).facts)  # its user only misses it
    if origin := _common_origin(later):
        return Located(origin, facts=parting.facts)
    origin = _common_origin(earlier)
    is_extra = bool(later) and (not earlier or (origin and origin in map(compat_compiler.origin_of, later[-1].users)))
    if is_extra and (taken := _common_origin(later[0].all_input_nodes)):
        return Located(taken, facts=dataclasses.replace(parting, before=[] if earlier else parting.before).facts)
    return Located(origin, facts=parting.facts if origin else {})


def _in_the_graph(suspects: Sequence[Node] | None, graph: Any) -> list[fx.Node]:
    """Their fx nodes, or nothing if one can't be told."""
    nodes = list(nodes_within(graph)) if isinstance(graph, fx.GraphModule) else []
    found = [[node for node in nodes if node.name == suspect.name] for suspect in suspects or ()]
    return [named[0] for named in found] if all(len(named) == 1 for named in found) else []


def _is_among(node: fx.Node, others: Iterable[fx.Node]) -> bool:
    """Whether one of another graph's nodes is the same call, for the same op of the user's."""
    origin = compat_compiler.origin_of(node)
    return any(other.target == node.target and compat_compiler.origin_of(other) == origin for other in others)


def _common_origin(nodes: Sequence[fx.Node]) -> str | None:
    origins = set(map(compat_compiler.origin_of, nodes))
    return origins.pop() if len(origins) == 1 else None


def _detached(args: Sequence[Any]) -> tuple[Any, ...]:
    return tuple(item.detach() if isinstance(item, Tensor) else item for item in args)
