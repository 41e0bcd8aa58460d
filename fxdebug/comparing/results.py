"""What a call leaves behind: its outputs, and what it has written to its inputs, buffers and weights."""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

import torch
from torch import Tensor, nn

from fxdebug import compat
from fxdebug.calls.invocation import Invocation
from fxdebug.comparing import distance
from fxdebug.tensors import reading
from fxdebug.tensors.containers import Path, find_arguments, find_tensors, walk

_DTYPES = {bool: torch.bool, int: torch.int64, float: torch.float64, complex: torch.complex128}
_SEED = 60_221  # with a common one, a gradient could be the very input, along which a norm has no slope


class Place(NamedTuple):
    """Where a result stands. The path of state is its name, or its id if it is no buffer.

    A held tensor lies inside an object among the outputs, such as a cache. A gradient's path is its leaf's.
    """

    kind: Literal["output", "held", "input", "state", "gradient"]
    path: Path


@dataclass(eq=False)
class Result:
    place: Place
    data: Tensor  # on the host
    dtype: torch.dtype  # the tensor's own
    is_made: bool = True  # False for an input or a buffer that the call has left as it was
    is_scratch: bool = False  # a buffer that is not saved with its model


Results = dict[Place, Result]


class Reach(NamedTuple):
    """What a call can change besides its arguments."""

    models: Sequence[nn.Module] = ()
    written: Sequence[Tensor] = ()  # in place


def outputs_in(returned: object) -> dict[Place, Tensor]:
    """What a call has returned, with its numbers as tensors. Tensors in an object are outputs if no others are."""
    found = find_tensors(returned)
    has_others = not all(item.in_object for item in found)
    outputs = {Place("held" if item.in_object and has_others else "output", item.path): item.tensor for item in found}
    for path, leaf, _ in walk(returned, enters_objects=False):
        if type(leaf) in _DTYPES and (type(leaf) is not int or abs(leaf) < 2**63):
            outputs[Place("output", path)] = torch.tensor(leaf, dtype=_DTYPES[type(leaf)], device="cpu")
    return outputs


def state_of(call: Invocation, reach: Reach) -> dict[Place, Tensor]:
    """The tensors that the call may leave changed, as they are now."""
    state = {Place("input", found.path): found.tensor for found in find_arguments(call.args, call.kwargs)}
    state |= {Place("state", (name,)): buffer for name, buffer, _ in _buffers(reach.models)}
    for tensor in reach.written:
        if not any(compat.shares_memory(tensor, known) for known in state.values()):
            state[Place("state", (id(tensor),))] = tensor
    return state


def on_the_host(tensors: Mapping[Place, Tensor]) -> Results:
    """Those that can be read. One that an op made needs no copy, as nothing else holds it."""
    results = {}
    for place, tensor in tensors.items():
        if (data := data_of(tensor)) is not None:
            results[place] = Result(place, data.to("cpu", copy=not compat.is_op_result(tensor)), tensor.dtype)
    return results


def note_what_was_there(results: Results, call: Invocation, reach: Reach) -> None:
    """Note which inputs and buffers the call has changed. It is to be called once the call is undone."""
    scratch = {Place("state", (name,)) for name, _, is_saved in _buffers(reach.models) if not is_saved}
    for place, tensor in state_of(call, reach).items():
        if place in results and (before := data_of(tensor)) is not None:
            result = results[place]
            result.is_scratch = place in scratch
            result.is_made = before.shape != result.data.shape or distance.error(result.data, before.cpu()) > 0


def seeds_of(outputs: Mapping[Place, Tensor], places: Sequence[Place]) -> list[tuple[Tensor, Tensor]]:
    """The outputs at these places, each with a gradient. That is random, as the sum of a norm's result has no slope."""
    seeds = []
    for number, place in enumerate(places):
        if (output := outputs.get(place)) is None:
            continue
        drawn = torch.randn(output.shape, generator=torch.Generator().manual_seed(_SEED + number), device="cpu")
        seeds.append((output, (drawn if output.ndim else torch.ones(())).to(output.device, output.dtype)))
    return seeds


def places_to_differentiate(places: Iterable[Place]) -> list[Place]:
    """That of the loss if there is one, and otherwise those of all outputs."""
    outputs = [place for place in places if place.kind == "output"]
    return [place for place in outputs if place.path == ("loss",)] or outputs


def error_between(mine: Result, theirs: Result) -> float:
    """Infinite for two that differ in shape, or in the kind of their dtypes."""
    if mine.data.shape != theirs.data.shape or kind_of(mine.dtype) != kind_of(theirs.dtype):
        return math.inf
    return distance.error(mine.data, theirs.data)


def errors_between(mine: Results, theirs: Results) -> dict[Place, float]:
    """The error at each place that either call has made. It is infinite where the other has nothing."""
    made = [place for results in (theirs, mine) for place, result in results.items() if result.is_made]
    return {
        place: error_between(mine[place], theirs[place]) if place in mine and place in theirs else math.inf
        for place in dict.fromkeys(made)
    }


def kind_of(dtype: torch.dtype) -> str:
    if dtype.is_complex:
        return "complex numbers"
    if dtype.is_floating_point:
        return "floating-point numbers"
    return "truth values" if dtype is torch.bool else "whole numbers"


def data_of(tensor: Tensor) -> Tensor | None:
    """Its elements as real numbers, detached, if they can be read."""
    data = reading.dense(tensor)
    return torch.view_as_real(data.resolve_conj()) if data is not None and data.is_complex() else data


def _buffers(models: Sequence[nn.Module]) -> Iterator[tuple[str, Tensor, bool]]:
    """Each buffer with its name, and whether it is saved with its model."""
    for number, model in enumerate(models):
        for path, module in model.named_modules(prefix=f"model {number + 1}" if number else ""):
            for name, buffer in module.named_buffers(path, recurse=False):
                if not nn.parameter.is_lazy(buffer):
                    plain = name.replace(f"{compat.COMPILED_CHILD}.", "")
                    yield plain, buffer, compat.is_persistent(module, name.rpartition(".")[2])
