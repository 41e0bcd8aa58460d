import functools
import re

import pytest
import torch
from torch import nn

import fxdebug
from fxdebug.render.picture.svg import to_svg
from tests import models
from tests.render.engines import engine  # noqa: F401
from tests.render.pictures import Picture, text_of, tooltip_of


class Unrolled(nn.Module):
    def __init__(self):
        super().__init__()
        self.cell = nn.LSTMCell(4, 8)
        self.head = nn.Linear(9, 2)

    def forward(self, steps):
        state = None
        for t in range(len(steps)):
            state = self.cell(steps[t], state)
        return self.head(state[0])


@functools.cache
def failing(name):
    torch.manual_seed(0)
    if name == "unrolled":
        return fxdebug.record(Unrolled(), (torch.randn(2000, 1, 4),))
    if name == "nan":
        model, args, kwargs = models.llama(24)
        model.model.layers[3].post_attention_layernorm.variance_epsilon = -1.0
    else:
        model, args, kwargs = models.llama(32) if name == "llama32" else models.build(name)
        models.break_middle_layer(model)
    return fxdebug.record(model, args, kwargs)


@pytest.mark.usefixtures("engine")
@pytest.mark.parametrize("name", [*models.NAMES, "llama32", "unrolled", "nan"])
def test_the_red_node_is_readable_on_one_screen(name):
    picture = Picture(to_svg(failing(name)))
    assert picture.is_read_at_once()
    assert len(picture.having("node")) < 30
    assert all(re.search(r"\.py:\d+", tooltip_of(box)) for box in picture.having("node"))


def test_the_layers_that_a_nan_passes_through_are_one_marked_box():
    folds = Picture(to_svg(failing("nan"))).having("folded", "path")
    assert any("layers 4–23" in text_of(fold) for fold in folds)


@pytest.mark.parametrize(("title", "call"), [("layers 0–", "decoder_layer("), ("self_attn", "self.self_attn(")])
def test_a_folds_tooltip_has_the_models_own_line_and_no_decorators(title, call):
    picture = Picture(to_svg(failing("llama32"), focus="model.layers.9", depth=0))
    _, place, code, *_ = tooltip_of(picture.box(title)).splitlines()
    assert "modeling_llama.py:" in place
    assert call in code
