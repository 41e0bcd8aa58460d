"""Finding the user's NumPy array that a non-finite tensor was converted from."""

import re

import numpy as np

from fxdebug.blame.blame import Blame
from fxdebug.blame.surroundings import Surroundings
from fxdebug.blame.variables import passed_as
from fxdebug.capture.tape import OUTSIDE, Value
from fxdebug.schema import ops
from fxdebug.schema.data import BadValues


def name_origin(blame: Blame, origin: Value, surroundings: Surroundings) -> None:
    """Note what the caller calls a bad tensor from outside the graph, or the array that it was made of."""
    is_data = origin.op == OUTSIDE or blame.tape.function_of(origin) in ops.FROM_PYTHON_DATA
    if not is_data or origin.is_parameter or origin.owner or origin.samples:
        return
    name = blame.facts.get("made_from", "")
    if not name and origin.path is not None and len(origin.path) == 1:
        name = passed_as(blame.tape, origin)
    if re.split(r"\W", name)[0] not in dict(surroundings.variables()):  # a parameter of a function that has returned
        name = array_like(origin.bad_values, surroundings)[0] or name
    if name:
        blame.facts["made_from"] = name
        if origin.op == OUTSIDE and origin.path is None:
            origin.variable = origin.variable or name


def array_like(bad: BadValues | None, surroundings: Surroundings) -> tuple[str, float]:
    """The one array in sight that is non-finite in just these places: its outermost name, and its first such number."""
    if bad is None or not bad.coordinates:
        return "", 0
    found: dict[int, tuple[str, float]] = {}
    for name, item in surroundings.variables():
        if type(item) is not np.ndarray or item.dtype.kind != "f" or item.size != bad.total:
            continue
        places = set(map(tuple, np.argwhere(~np.isfinite(item))[: bad.count + 1].tolist()))
        if len(places) == bad.count and places.issuperset(bad.coordinates):
            found[id(item)] = name, float(item[bad.coordinates[0]])
    return next(iter(found.values())) if len(found) == 1 else ("", 0)
