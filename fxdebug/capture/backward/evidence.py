"""What an autograd node was given where it made a non-finite gradient."""

import dataclasses
from typing import Any

import torch
from torch import Tensor

from fxdebug import compat
from fxdebug.capture.backward import formulas
from fxdebug.safety.interrupts import suppress
from fxdebug.schema.data import BadValues
from fxdebug.schema.facts import Facts, as_fact
from fxdebug.schema.wording import dtype_name, number
from fxdebug.tensors import reading
from fxdebug.tensors.reading import Place


def at_gradient(
    node: Any, incoming: tuple[Tensor | None, ...], produced: Tensor, slot: int
) -> tuple[BadValues | None, Facts]:
    """Describe a node's non-finite result number `slot`, and what it was made from. Call it from the node's hook."""
    with compat.unobserved():
        bad = reading.bad_values(produced)
        if bad is None or not bad.coordinates:
            return bad, {}
        made = reading.value_at(produced, bad.coordinates[0])
        dtype = dtype_name(produced.dtype)
        facts: Facts = {"gradient_made": as_fact(made), "gradient_slot": slot, "gradient_dtype": dtype}
        formula = formulas.formula_of(node)
        if formula in formulas.SPECTRA:
            return bad, facts | _closest(_saved(node).get(formulas.SPECTRA[formula]))
        arrived = reading.dense(incoming[0]) if incoming else None
        if formula not in formulas.HAVE_A_SLOPE or arrived is None or made is None:
            return bad, facts | {"incoming_bounds": reading.bounds(arrived)}
        saved = _saved(node)
        place = _unbroadcast(bad.coordinates[0], produced.shape, arrived.shape, saved)
        values = {name: reading.value_at(tensor, place) for name, tensor in saved.items()}
        gradient = reading.value_at(arrived, place)
    facts["incoming_value"] = as_fact(gradient)
    facts["saved_values"] = [[name, as_fact(value)] for name, value in values.items()]
    at = ", ".join(f"{name} {number(value)}" for name, value in values.items())
    where = f", at {at}," if at else ""
    example = f"a gradient of {number(gradient)}{where} became {number(made)}"
    return dataclasses.replace(bad, example=example), facts


def _saved(node: Any) -> dict[str, Tensor]:
    saved = {}
    for name in compat.saved_tensor_names(node):
        with suppress(RuntimeError):  # one that this pass didn't need may have been overwritten
            if (data := reading.dense(compat.saved_tensor(node, name))) is not None:
                saved[name.replace("self", "input")] = data
    return dict(sorted(saved.items()))


def _unbroadcast(place: Place, shape: torch.Size, full: torch.Size, saved: dict[str, Tensor]) -> Place:
    """Of the result's elements that were summed into one of an operand's gradient, the likeliest culprit."""
    if shape == full or len(shape) > len(full):
        return place
    extra = len(full) - len(shape)
    start = (0,) * extra + place
    sizes = (1,) * extra + tuple(shape)
    window = tuple(slice(None) if size == 1 else slice(at, at + 1) for at, size in zip(start, sizes, strict=True))
    parts = [tensor.expand(full)[window] for tensor in saved.values() if reading.expands(tensor.shape, full)]
    for is_odd in (lambda part: ~part.isfinite(), lambda part: part == 0, lambda part: part.real < 0):
        for part in parts:
            if found := reading.places(is_odd(part)):
                return tuple(at + offset for at, offset in zip(start, found[0], strict=True))
    return start


def _closest(spectrum: Tensor | None) -> Facts:
    """The two neighbours in a sorted spectrum that lie closest together."""
    if spectrum is None or not spectrum.numel() or spectrum.shape[-1] < 2 or not spectrum.isfinite().all():
        return {}
    rows = spectrum.reshape(-1, spectrum.shape[-1])
    row, at = divmod(int(rows.diff().abs().argmin()), rows.shape[1] - 1)
    return {"closest_values": rows[row, at : at + 2].tolist()}
