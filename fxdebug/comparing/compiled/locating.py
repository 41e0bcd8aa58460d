"""Which op a stage has got wrong: `compare` sets the graph before the stage against the one after it."""

import dataclasses
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, fx, nn

from fxdebug import compat, compat_compiler
from fxdebug.blame.exception import causes
from fxdebug.capture.tape import Op
from fxdebug.comparing import results
from fxdebug.comparing.compiled.builds import Build, Step, run_on
from fxdebug.comparing.compiled.graphs import Piece, Stitched, as_function, interpreted, reachable
from fxdebug.comparing.compiled.kernels import first_wrong_node
from fxdebug.comparing.compiled.retracing import GraphCall, modes_of
from fxdebug.comparing.compiled.rounding import Difference, Rounding
from fxdebug.comparing.compiled.user_ops import UserOps
from fxdebug.comparing.sides import Side
from fxdebug.report import Report
from fxdebug.schema.data import Node
from fxdebug.schema.facts import Facts

Compare = Callable[..., Report]


@dataclass(frozen=True)
class Located:
    origin: str | None = None  # the name of a node of Dynamo's
    op: Op | None = None
    facts: Facts = dataclasses.field(default_factory=Facts)


def node_that_raised(error: BaseException, call: GraphCall, build: Build) -> Located:
    """The build has just run the call."""
    if _origin_of_error(error) is None and build.code is not None:
        piece = _seen_into(build.pieces.calls[-1] if build.pieces.calls else Piece(build.code, call.args), call)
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
        piece = Piece(after.code, call.args)
        seen = _seen_into(piece, call)
        # A graph that gives the same values may not be what gives the gradients.
        later = as_function(piece.code) if is_backward or seen is piece else _as_one_graph([seen], call)
    with modes_of(call):
        earlier = _as_one_graph([Piece(call.traced.graph, call.args)], call)
        return _between_graphs(compare, earlier, later, call.args, backward=is_backward)


def in_the_kernels(call: GraphCall, functional: Build, difference: Difference, rounding: Rounding) -> Located:
    """`functional` has just run the call, and ends before the post-grad passes, which bring in ops that write."""
    graph = _aot_graph(functional, call, difference.phase == "backward")
    node = first_wrong_node(graph, _detached(call.args), call.traced.backend, rounding)
    if node is None:
        return Located()
    while node.target.__module__ == "_operator" and node.all_input_nodes:  # one of an op's results
        node = node.all_input_nodes[0]
    return Located(compat_compiler.origin_of(node), facts={"miscompiled_op": str(node.target)})


class AgainstEager:
    """The graphs of a run through Dynamo, set against the side's eager code."""

    def __init__(self, side: Side) -> None:
        self._side = side
        self._returned: list[Tensor] = []
        self.watched = dataclasses.replace(side, model=self._keep_outputs)  # the side to run through Dynamo

    def _keep_outputs(self, *args: Any, **kwargs: Any) -> Any:
        returned = self._side.model_to_call(*args, **kwargs)
        self._returned = list(results.outputs_in(returned).values())
        return returned

    def _eagerly(self) -> tuple[Tensor, ...]:
        with compat.forced_eager():
            returned = self._side.model_to_call(*self._side.invocation.args, **self._side.invocation.kwargs)
        return tuple(results.outputs_in(returned).values())

    def locate(self, compare: Compare, pieces: Sequence[Piece], user_ops: UserOps, *, backward: bool) -> Located:
        """The pieces are those of the latest run."""
        stitched = Stitched(pieces)
        graph = stitched.returning(list(map(stitched.node_of, self._returned)))

        def traced() -> Any:
            return graph()

        report = compare(traced, self._eagerly, backward=backward)
        if (red := _red_op(report)) is None or _suspects(report)[1:]:
            return Located()
        facts = _both_ops(red, _red_op(compare(self._eagerly, traced, backward=backward)))
        return Located(op=user_ops.of_reported_node(red, report.nodes), facts=facts)

    def is_all_in_graphs(self, pieces: Sequence[Piece], given: Sequence[Tensor]) -> bool:
        """Whether no floating-point op ran between the graphs, which a run of them in float64 would leave out."""
        stitched = Stitched(pieces)
        for output in self._returned:
            stitched.node_of(output)
        computed = (
            each for each in stitched.constants if each.is_floating_point() and not isinstance(each, nn.Parameter)
        )
        return all(any(compat.shares_memory(tensor, known) for known in given) for tensor in computed)


def _aot_graph(build: Build, call: GraphCall, is_backward: bool) -> fx.GraphModule:
    """The forward graph, and for a wrong gradient the backward graph behind it."""
    pieces = build.pieces.calls[: None if is_backward else 1]
    return _as_one_graph([_seen_into(piece, call) for piece in pieces], call)


def _as_one_graph(pieces: Sequence[Piece], call: GraphCall) -> fx.GraphModule:
    stitched = Stitched(pieces, call.args)
    return stitched.returning(stitched.shown)


def _between_graphs(compare: Compare, before: fx.GraphModule, after: Any, args: Any, backward: bool = False) -> Located:
    """A pass may make nodes that remember nothing, so each graph is the candidate once."""
    earlier, later = compare(after, before, args, backward=backward), compare(before, after, args, backward=backward)
    origin = _origin(later, after) or _origin(earlier, before)
    return Located(origin, facts=_both_ops(_red_op(earlier), _red_op(later)) if origin else {})


def _origin(report: Report, graph: Any) -> str | None:
    """That of the red node, if all the other suspects have the same."""
    if not isinstance(graph, fx.GraphModule) or _red_op(report) is None:
        return None
    nodes = {node.name: node for node in graph.graph.nodes}
    origins = {compat_compiler.origin_of(nodes[name]) if name in nodes else None for name in _suspects(report)}
    return origins.pop() if len(origins) == 1 else None


def _suspects(report: Report) -> list[str | None]:
    return [report.failure.node, *report.failure.candidates] if report.failure else []


def _red_op(report: Report) -> Node | None:
    return next((node for node in report.nodes if node.name in _suspects(report)[:1] and node.kind == "op"), None)


def _both_ops(before: Node | None, after: Node | None) -> Facts:
    if before is None or after is None:
        return {}
    return {"op_before": _with_numbers(before), "op_after": _with_numbers(after)}


def _with_numbers(node: Node) -> list[Any]:
    """Its function, and those of its arguments that are plain numbers."""
    return [node.function, *(item for item in (*node.args, *node.kwargs.values()) if type(item) in (int, float, bool))]


def _detached(args: Sequence[Any]) -> tuple[Any, ...]:
    return tuple(item.detach() if isinstance(item, Tensor) else item for item in args)
