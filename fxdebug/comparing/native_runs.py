"""Running a side as its user would: with no recorder, and with compiled code compiled. It leaves no mark."""

import contextlib
import functools
from typing import Any

from torch import Tensor

from fxdebug import compat
from fxdebug.calls.dry_run import cut_loose, differentiate
from fxdebug.calls.invocation import Invocation
from fxdebug.capture import context
from fxdebug.capture.backward.hooks import leaves_behind
from fxdebug.capture.random_state import keeping_the_streams
from fxdebug.capture.snapshot import Preserved
from fxdebug.comparing import results
from fxdebug.comparing.results import Place, Reach, Results
from fxdebug.comparing.sides import Side
from fxdebug.comparing.widening import Widening, in_force
from fxdebug.safety.interrupts import ensuring
from fxdebug.tensors.containers import Path, find_arguments


def run_natively(side: Side, *, backward: bool, reach: Reach | None = None, is_wide: bool = False) -> Results:
    """The side's results, with the leaves' gradients if asked for. An exception of the model's is raised.

    `reach` comes from a recorded run, which sees more than the model's own buffers. A wide run is in float64.
    """
    call = cut_loose(side.invocation)
    reach = reach or Reach([] if call.root is None else [call.root])
    preserved = Preserved((call.args, call.kwargs))
    widening = Widening(written=reach.written)
    with (
        context.suspended(),
        context.unguarded(None),
        context.preserving(preserved),
        keeping_the_streams(),
        compat.backward_on_this_thread(),
        compat.grad_mode(has_grad=True, is_inference=False) if backward else contextlib.nullcontext(),
        in_force(widening) if is_wide else contextlib.nullcontext(),
    ):
        for model in reach.models:
            preserved.module(model)
        with compat.no_torch_function():
            for tensor in results.state_of(call, reach).values():
                preserved.may_write(tensor)
        names = _names_of_leaves(call, reach)
        first_node = compat.next_sequence_nr()
        outputs = results.outputs_in(side.model_to_call(*call.args, **call.kwargs))
        with compat.unobserved():
            tensors = outputs | results.state_of(call, reach)
            if is_wide:
                tensors = {place: widening.stand_in(tensor) for place, tensor in tensors.items()}
            found = results.on_the_host(tensors)
            seeds = results.seeds_of(outputs, results.places_to_differentiate(outputs)) if backward else []
        found |= _gradients(seeds, first_node, names, preserved)
    with compat.unobserved():
        results.note_what_was_there(found, call, reach)
    return found


def _names_of_leaves(call: Invocation, reach: Reach) -> dict[int, Path]:
    """By each leaf's id: a parameter's name, or an input's place among the arguments."""
    names: dict[int, Path] = {}
    with compat.no_torch_function():
        for found in find_arguments(call.args, call.kwargs):
            names |= {id(leaf): ("input", *found.path) for leaf in leaves_behind(found.tensor)}
    if reach.models:
        names |= {id(weight): (name,) for name, weight in reach.models[0].named_parameters()}
    return names


def _gradients(
    seeds: list[tuple[Tensor, Tensor]], first_node: int, names: dict[int, Path], preserved: Preserved
) -> Results:
    found: Results = {}

    def keep(path: Path, gradient: Tensor | None) -> None:
        if gradient is not None:
            with compat.unobserved():
                found.update(results.on_the_host({Place("gradient", path): gradient.to_dense()}))

    hooks: list[Any] = []
    with ensuring(lambda: [hook.remove() for hook in hooks]):
        with compat.no_torch_function():
            leaves = {id(leaf): leaf for output, _ in seeds for leaf in leaves_behind(output) if leaf.requires_grad}
            for key, leaf in leaves.items():
                preserved.gradient(leaf)
                hooks.append(leaf.register_hook(functools.partial(keep, names.get(key, (key,)))))
        differentiate(seeds, first_node)
    return found
