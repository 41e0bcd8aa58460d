"""Pictures and summaries of real runs with probes, pieces, lints, annotations and nodes that never ran."""

import re

import pytest
import torch
from torch import nn

import fxdebug
from fxdebug.render.picture.svg import to_svg
from fxdebug.render.terminal import headline, summary_text
from fxdebug.render.view.build import build_view, collapse
from fxdebug.render.view.repeats import stretch
from tests.render.pictures import Picture, text_of
from tests.support import Apply


def probed(width=4):
    return nn.Sequential(nn.Linear(3, 4), fxdebug.Probe("hidden"), nn.Linear(width, 2), nn.Tanh())


def rows(report):
    """The summary's table, by the word in its margin."""
    return [(line.split()[0], line) for line in summary_text(report).split("\n\n")[-1].splitlines()]


def test_a_probe_is_a_box_with_its_name_and_its_gradient():
    report = fxdebug.record(probed(), (torch.ones(2, 3),), backward=True)
    box = Picture(to_svg(report, backward=True)).box("Probe")
    assert text_of(box).splitlines() == ["hidden Probe", "f32[2,4] grad f32[2,4]"]
    assert "skipped" not in box.get("class")


def test_a_bad_gradients_path_is_unbroken_across_a_piece_and_a_probe():
    probe = fxdebug.Probe("seen")

    def spread(x):
        variance, mean = torch.var_mean(x, dim=1)
        return probe(variance).sqrt() + mean

    report = fxdebug.record(spread, (torch.ones(2, 3, requires_grad=True),), backward=True)
    visible = collapse(build_view(report))
    assert [box.title for box in visible.boxes if box.on_path] == ["x", "var_mean", "variance", "seen", "sqrt"]
    assert sum(edge.on_path for edge in visible.edges) == 4


def test_no_gradient_arrow_leaves_a_node_that_got_none():
    def forked(x):
        return x.exp() * x.detach()

    report = fxdebug.record(forked, (torch.ones(2, requires_grad=True),), backward=True)
    edges = Picture(to_svg(report, backward=True)).having("edge")
    assert sum(any(part.get("stroke-dasharray") for part in edge.iter()) for edge in edges) == 2


def test_what_the_interpreter_never_reached_is_grey():
    report = fxdebug.record(torch.fx.symbolic_trace(probed(width=5)), (torch.ones(2, 3),))
    assert [text_of(box) for box in Picture(to_svg(report)).having("node", "skipped")] == ["3 Tanh", "output"]
    assert headline(report).endswith("failed in layer 2 (Linear), forward pass")


def test_the_header_counts_the_warnings_that_it_leaves_out():
    report = fxdebug.record(lambda a, b, c, d, e, f: a + 1, tuple(torch.ones(2) for _ in range(6)))
    picture = Picture(to_svg(report))
    assert picture.header.count("warning the input") == 3 and "and 2 more warnings" in picture.header


def test_a_fold_of_two_like_named_ops_says_the_name_once():
    def twice(x):
        h = x.exp()
        h = h.tanh()
        return h

    leaves = [box for box in collapse(build_view(fxdebug.record(twice, (torch.ones(2),)))).boxes if box.title == "h"]
    assert stretch(leaves).title == "… h"


def test_operands_and_related_nodes_share_their_columns():
    table = rows(fxdebug.record(probed(width=5), (torch.ones(2, 3),)))
    assert [word for word, _ in table[:4]] == ["input", "weight", "bias", "related"]
    assert len({line.index("f32[") for _, line in table[:4]}) == 1


def test_shortened_names_keep_the_part_that_differs():
    def adapter():
        return nn.ModuleDict({"lora_A": nn.ModuleDict({"default": nn.Linear(2, 2, bias=False)})})

    model = Apply(lambda: torch.stack(list(model.parameters()), dim=9))
    model.attention = nn.ModuleDict({name: adapter() for name in ("q_proj", "k_proj", "v_proj")})
    text = str(rows(fxdebug.record(model)))
    assert all(f"…{name}.lora_A.default.weight" in text for name in ("q_proj", "k_proj", "v_proj"))


def test_a_deep_parameter_is_named_by_the_end_of_its_path():
    model = nn.Sequential()
    model.add_module("a_rather_long_name", nn.Sequential(nn.Sequential(nn.Sequential(nn.Linear(4, 2)))))
    assert dict(rows(fxdebug.record(model, (torch.ones(3),))))["weight"].split()[1] == "…0.0.weight"


def test_a_piece_has_the_same_name_in_the_summary_as_in_the_picture():
    report = fxdebug.record(lambda x: x.chunk(2)[1].view(5), (torch.ones(4),))
    assert dict(rows(report))["input"].split()[1] == "chunk[1]"
    assert Picture(to_svg(report)).box("chunk[1]") is not None


def test_the_summary_says_where_a_constant_and_a_where_came_from():
    outside = torch.ones(3)
    report = fxdebug.record(lambda x: torch.where(x > 0, x, 0) + outside, (torch.ones(2),))
    table = dict(rows(report))
    assert "from where of f32[2]" in table["input"] and "made outside the graph" in table["other"]


def test_a_warning_gives_its_place_once():
    class Cut(nn.Linear):
        def forward(self, x):
            return (x @ self.weight).detach() + self.bias

    (warning,) = rows(fxdebug.record(Cut(2, 2), (torch.ones(2),)))
    assert len(re.findall(r"\.py:\d+", warning[1])) == 1


def test_the_red_node_lists_data_before_it_spends_room_on_parameters():
    query, key, value = (torch.ones(3, 2, width) for width in (9, 8, 8))
    report = fxdebug.record(nn.MultiheadAttention(8, 2), (query, key, value), {"attn_mask": torch.zeros(3, 3)})
    assert "attn_mask f32[3,3]" in text_of(Picture(to_svg(report)).red)


@pytest.mark.parametrize(("dtype", "is_drawn"), [(torch.float32, False), (torch.float64, True)])
def test_an_exported_graphs_cast_is_drawn_only_if_it_changes_something(dtype, is_drawn):
    report = fxdebug.record(lambda x: torch.ops.aten._to_copy.default(x, dtype=dtype).exp(), (torch.ones(2),))
    assert ("to_copy" in [leaf.node.function for leaf in build_view(report).leaves.values()]) == is_drawn
