"""The viewer's table: a mistake's weights, or a comparison's layers by their own errors."""

import math
import sys
from collections.abc import Callable
from typing import Any

from fxdebug.render import wording
from fxdebug.render.view.mistakes import BY_URGENCY, WORDS, tally, weights_of
from fxdebug.schema.data import Comparison, Node, Run, Weight
from fxdebug.schema.facts import Number
from fxdebug.schema.wording import rough
from fxdebug.text import clip_middle

Cell = tuple[str, float | None]  # its text, and what it is sorted by; None is a missing value

_NAME_WIDTH = 400  # characters
_GREATEST = sys.float_info.max  # JSON has neither inf nor NaN
_OF_WEIGHTS = [
    ("Name", "The weight's path in the model"),
    ("State", "Those that need a look come first"),
    ("Norm", "The weight's Euclidean norm"),
    ("Gradient / norm", "The norm of its gradient, divided by its own"),
    ("Update / norm", "The norm of what the step added to it, divided by its own"),
]
_OF_LAYERS = [
    ("Name", "The layer's path in the model"),
    ("Op", "The layer's op with the largest own error"),
    ("Own error", "The op's error when it is given the reference's inputs"),
    ("Error", "Its error in the real run, with all that it has inherited"),
]


def table_of(run: Run, place_of: Callable[[str], int]) -> dict[str, Any]:
    """`place_of` gives a node's place among the run's. `order` is the column to sort by, and whether it ascends."""
    if run.comparison is None:
        rows = [_weight_row(weight, place_of(weight.node)) for weight in weights_of(run)]
        table = {"title": "Weights", "caption": tally(run), "columns": _OF_WEIGHTS, "order": (1, True), "opens": True}
    else:
        rows = [_layer_row(node, run.comparison, place_of(node.name)) for node in wording.hurt_layers(run)]
        table = {"title": "Own errors", "caption": wording.plural(len(rows), "layer"), "columns": _OF_LAYERS}
        table |= {"order": (2, False), "opens": run.failure is None}
    return table | {"rows": rows}


def _layer_row(node: Node, comparison: Comparison, place: int) -> dict[str, Any]:
    operation = clip_middle(wording.operation(node), _NAME_WIDTH)
    errors = (errors.get(node.name) for errors in (comparison.own_errors, comparison.errors))
    cells = [(operation, operation), *(_cell(None if error is None else float(error)) for error in errors)]
    return {"node": place, "name": clip_middle(node.module or node.name, _NAME_WIDTH), "state": None, "cells": cells}


def _weight_row(weight: Weight, place: int) -> dict[str, Any]:
    size = None if weight.norm is None else float(weight.norm)
    return {
        "node": place,
        "name": clip_middle(weight.name, _NAME_WIDTH),
        "state": weight.state,
        "cells": [
            (WORDS[weight.state], BY_URGENCY.index(weight.state)),
            _cell(size),
            _cell(_relative(weight.grad_norm, size)),
            _cell(_relative(weight.update_norm, size)),
        ],
    }


def _relative(norm: Number, size: float | None) -> float | None:
    if norm is None or size is None:
        return None
    if float(norm) == 0:
        return 0
    if size == 0:
        return float(norm) * math.inf
    return float(norm) / size


def _cell(value: float | None) -> Cell:
    if value is None:
        return "–", None
    if math.isnan(value):
        return "NaN", _GREATEST
    if math.isinf(value):
        return "inf", _GREATEST / 2
    return rough(value), value
