"""A mistake's weights as the rows of the viewer's table."""

import math
import sys
from typing import Any

from fxdebug.render.view.mistakes import BY_URGENCY, WORDS
from fxdebug.schema.data import Weight
from fxdebug.schema.facts import Number
from fxdebug.schema.wording import rough
from fxdebug.text import clip_middle

Cell = tuple[str, float | None]  # its text, and what it is sorted by; None is a missing value

_NAME_WIDTH = 400  # characters
_GREATEST = sys.float_info.max  # JSON has neither inf nor NaN


def weight_row(weight: Weight, place: int) -> dict[str, Any]:
    """`place` is that of its node among the run's."""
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
