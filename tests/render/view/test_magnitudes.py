"""Ranges on the way to a failure of values, and the marks where they have left their course."""

import re
from dataclasses import replace

import pytest
import torch
from torch import nn

import fxdebug
from fxdebug.render.picture.svg import to_svg
from fxdebug.render.terminal import summary_text
from fxdebug.render.view.build import build_view
from fxdebug.render.view.magnitudes import Magnitudes, Norms, together
from fxdebug.schema.data import History, Ranges
from tests.jobs import every_way
from tests.render import failures
from tests.render.builder import classifier
from tests.render.pictures import Picture, text_of
from tests.support import Apply, red


def marks(report, of="magnitude"):
    """Whether each module that shows a range is marked."""
    leaves = build_view(report).leaves.values()
    return {leaf.node.module: size.is_far for leaf in leaves if (size := getattr(leaf, of)) and leaf.node.kind == "op"}


def test_a_range_is_that_of_the_real_tensor():
    x = torch.tensor([-2.0, 0.5, 3])
    report = fxdebug.record(lambda x: (x * 2).log(), (x,))
    assert report.ranges.values == {"x": (-2, 3), "mul": (-4, 6)}
    assert re.search(r"input +mul +f32\[3\] +-4 to 6 ", summary_text(report))
    assert "-4 to 6" in text_of(Picture(to_svg(report)).box("mul"))


def test_an_overflow_is_marked_from_where_its_numbers_grew():
    assert marks(failures.half_overflow()) == {"0": False, "1": False, "2": True, "3": True}
    assert "far too large" in Picture(to_svg(failures.half_overflow())).header


def test_a_wrong_size_shows_no_ranges():
    report = fxdebug.record(nn.Sequential(nn.Linear(2, 3), nn.Linear(4, 1)), (torch.full((2,), 1e30),))
    assert marks(report) == {}
    assert " to " not in summary_text(report)


def test_a_mask_and_a_branch_that_played_no_part_are_not_marked():
    def run(x):
        aside = x * 1e30
        weights = x.masked_fill(x < 0, torch.finfo(x.dtype).min).softmax(0)
        return (weights - 1).log(), aside

    view = build_view(fxdebug.record(run, (torch.tensor([-1.0, 2, 3]),)))
    sizes = {leaf.title: leaf.magnitude for leaf in view.leaves.values()}
    assert sizes["aside"] is None
    assert not sizes["masked_fill"].is_far


@every_way
def test_a_late_failure_shows_the_usual_size_beside_each(way):
    gain = Apply(lambda x: x * 2)
    model = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), gain, nn.Linear(8, 1), Apply(lambda x: (x * x).exp()))

    def spoil(step, x):
        gain.function = lambda x: x * (2 if step < 15 else 2e4)

    report = failures.train(model, torch.optim.SGD(model.parameters(), 0.01), 15, spoil, way)
    assert red(report).function == "exp"
    assert marks(report)["4"]
    if "guard" not in way:  # which keeps no node's history
        assert re.search(r"input .* to .*e\+0\d, usually ±", summary_text(report))
    if way == "run auto":  # whose replay measures every node
        assert marks(report) == {"": False, "0": False, "1": False, "2": True, "3": True, "4": True}


def test_an_input_far_above_its_usual_size_is_marked():
    model = nn.Sequential(nn.Linear(4, 1), Apply(torch.square))
    optimiser = torch.optim.SGD(model.parameters(), 0.001)
    view = build_view(failures.train(model, optimiser, 15, lambda step, x: step < 15 or x[3].fill_(1e36), "auto"))
    sizes = [leaf.magnitude for leaf in view.leaves.values() if leaf.node.kind == "input"]
    assert [size.is_far for size in sizes] == [True]
    assert re.fullmatch(r"\S+ to 1e\+36, usually ±[1-4]\.\d+", sizes[0].text)


class Priced(nn.Linear):
    turns, power = 3, 0

    def forward(self, x):
        small = super().forward(x)
        for _ in range(self.turns):
            small = small * 0.1
        price, cost = (x * 300).chunk(2, 1)
        return small + ((price + cost) * self.power).exp().mean()


def test_each_result_keeps_its_own_history_though_a_loop_before_it_changes():
    model = Priced(4, 1)

    def spoil(step, x):
        model.turns, model.power = (3, 0) if step < 7 else (2, 9)

    view = build_view(failures.train(model, torch.optim.SGD(model.parameters(), 0.01), 7, spoil, "auto"), full=True)
    sizes = [leaf.magnitude for leaf in view.leaves.values() if leaf.title in ("mul", "price", "cost")]
    assert [("usually ±" in size.text, size.is_far) for size in sizes] == [(True, False)] * 3


def test_a_sudden_rise_just_before_the_failure_is_not_taken_for_the_usual_size():
    history = History((1, 2, 3, 4), {}, None, peak_steps=(1, 2, 3, 4), peaks={"relu": (2, 3, 2.5, 1e6)})
    run = replace(classifier(), history=history, training_step=5, ranges=Ranges({"relu": (0, 1e9)}))
    assert Magnitudes(run).of_value(run.nodes[1]).text == "0 to 1e+09, usually ±2.5"


def test_a_layers_growth_is_that_of_all_its_weights_and_not_of_a_bias_that_began_near_0():
    assert together([Norms(4, 4), Norms(0.01, 30)]).growth == 0
    assert together([Norms(4, 400), Norms(0.01, 30)]).growth == pytest.approx(100, 0.01)


def test_a_backward_failure_shows_the_gradients_on_their_way_to_the_red_node():
    report = failures.steep_gradient()
    assert marks(report, "gradient_magnitude") == {"1": True, "2": True, "3": False}
    assert re.search(r"gradient +arrives as .*e\+(29|30)", summary_text(report))
    assert "inf grad" in text_of(Picture(to_svg(report)).red)


@pytest.mark.parametrize(("report", "grown"), [(failures.overflowing, {"2", "4"}), (failures.diverging, {"4"})])
def test_only_the_weights_that_grew_are_marked(report, grown):
    assert {leaf.node.module for leaf in build_view(report()).leaves.values() if leaf.norms.growth} == grown


def test_a_divergence_dates_the_sizes_that_it_takes_from_the_history():
    report = failures.diverging()
    assert report.ranges is None
    assert marks(report) == {"0": False, "1": False, "2": False, "3": False, "4": True}
    assert re.search(r"±\S+ at step \d+, usually ±", text_of(Picture(to_svg(report)).root))
