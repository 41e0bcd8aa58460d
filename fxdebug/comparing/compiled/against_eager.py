"""Which op Dynamo has got wrong: its graphs, joined into one, are set against the side's eager code."""

import dataclasses
from collections.abc import Sequence
from typing import Any

from torch import Tensor, nn

from fxdebug import compat
from fxdebug.comparing import results
from fxdebug.comparing.compiled.graphs import Piece, Stitched
from fxdebug.comparing.compiled.parting import Compare, Parting, parting_of
from fxdebug.comparing.sides import Side
from fxdebug.tensors.containers import find_arguments, replace


class AgainstEager:
    """Its methods take the pieces of the latest run of `watched` through Dynamo."""

    def __init__(self, side: Side) -> None:
        self._side = side
        self._inputs = [found.tensor for found in find_arguments(side.invocation.args, side.invocation.kwargs)]
        self._returned: list[Tensor] = []
        self.watched = dataclasses.replace(side, model=self._keep_outputs)

    def parting(self, compare: Compare, pieces: Sequence[Piece], *, backward: bool) -> Parting:
        stitched = Stitched(pieces, self._inputs)
        graph = stitched.returning(list(map(stitched.node_of, self._returned)))

        def traced(*inputs: Tensor) -> Any:  # as a module, it would have its inputs cast to its constants' dtype
            return graph(*inputs)

        return parting_of(compare, self._eagerly, traced, self._inputs, backward=backward)

    def is_all_in_graphs(self, pieces: Sequence[Piece], given: Sequence[Tensor]) -> bool:
        """Whether no floating-point op ran between the graphs, which a run of them in float64 would leave out."""
        stitched = Stitched(pieces)
        for output in self._returned:
            stitched.node_of(output)
        floating = [each for each in stitched.constants if each.is_floating_point()]
        others = [each for each in floating if not isinstance(each, nn.Parameter)]
        return all(any(compat.shares_memory(tensor, known) for known in given) for tensor in others)

    def _keep_outputs(self, *args: Any, **kwargs: Any) -> Any:
        returned = self._side.model_to_call(*args, **kwargs)
        self._returned = list(results.outputs_in(returned).values())
        return returned

    def _eagerly(self, *inputs: Tensor) -> tuple[Tensor, ...]:
        call, given = self._side.invocation, dict(zip(map(id, self._inputs), inputs, strict=True))
        args, kwargs = replace((call.args, call.kwargs), Tensor, lambda tensor: given.get(id(tensor), tensor))
        with compat.forced_eager():
            return tuple(results.outputs_in(self._side.model_to_call(*args, **kwargs)).values())
