"""A real Llama in the viewer."""

import functools

import torch
from torch import nn

import fxdebug
from tests import models


@functools.cache
def llama(*, is_broken=False):
    torch.manual_seed(0)
    model, args, kwargs = models.llama(12)
    if is_broken:
        mlp = model.model.layers[6].mlp
        mlp.up_proj = nn.Linear(mlp.hidden_size, mlp.intermediate_size - 1, bias=False)
    return fxdebug.record(model, args, kwargs)


def test_a_healthy_one_opens_on_its_layers_and_the_view_follows_what_is_unfolded(viewer):
    viewer.page.set_viewport_size({"width": 1280, "height": 720})
    viewer.open(llama())
    layers = viewer.fold("layers 0–11, ×12")
    assert viewer.is_in_view(layers)
    assert viewer.heading("rotary_emb").count() == 0
    layers.click()
    viewer.fold("layers.5").click()
    assert all(viewer.is_in_view(viewer.fold(title)) for title in ("input_layernorm", "self_attn", "mlp"))


def test_a_fold_gives_the_models_own_line_and_no_decorators(viewer):
    viewer.open(llama(is_broken=True))
    viewer.press("0")
    for title, call in (("layers 0–5, ×6", "decoder_layer("), ("self_attn", "self.self_attn(")):
        _, place, code = viewer.fold(title).locator("title").text_content().splitlines()
        assert "modeling_llama.py:" in place
        assert call in code


def test_the_panel_calls_nodes_as_their_boxes_do(viewer):
    viewer.open(llama(is_broken=True))
    assert "up_proj" in viewer.section("Related").get_by_role("button").all_text_contents()
    assert viewer.section("Inputs").get_by_role("button").all_text_contents() == ["act_fn", "up_proj"]


def test_in_a_notebooks_frame_a_nodes_tensors_and_the_hints_are_in_view(viewer):
    viewer.page.set_viewport_size({"width": 700, "height": 680})
    viewer.open(llama(is_broken=True))
    viewer.page.locator('.node[data-title="up_proj"]').click()
    assert all(viewer.is_in_view(viewer.section(title), "#panel") for title in ("Inputs", "Parameters", "Outputs"))
    assert viewer.is_in_view(viewer.page.locator("#header dd").last, "#header")
