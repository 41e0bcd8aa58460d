"""The history as a chart, and the parts of a training step."""

import math
from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from fxdebug.render.picture.svg import to_svg
from fxdebug.render.view import chart
from fxdebug.schema.data import History
from fxdebug.schema.facts import as_fact
from tests.render import failures
from tests.render.builder import classifier
from tests.render.pictures import Picture, text_of


def run_with(loss, onset=2):
    history = History(tuple(range(1, len(loss) + 1)), {"loss": tuple(map(as_fact, loss))}, onset)
    return replace(classifier(), history=history, training_step=len(loss))


@pytest.mark.parametrize(("report", "verb"), [(failures.overflowing, "failed"), (failures.diverging, "reported")])
def test_a_failure_that_built_up_has_a_chart_with_its_onset_and_its_end(report, verb):
    report = report()
    (drawn,) = Picture(to_svg(report)).having("history")
    lines = text_of(drawn).splitlines()
    assert {"loss, log scale", "gradient norm, log scale"} < set(lines)
    assert any(line.startswith("learning rate") for line in lines)
    assert f"onset, step {report.history.onset}" in lines
    assert f"{verb}, step {report.training_step}" in lines


@pytest.mark.parametrize("report", [failures.bad_sample, failures.failed_update, failures.half_overflow])
def test_one_that_came_suddenly_has_none(report):
    assert not Picture(to_svg(report())).having("history")


@pytest.mark.parametrize(
    ("loss", "is_logarithmic", "ticks"),
    [
        ([1, 2, 3, 4.5], False, ["1", "2", "3", "4"]),
        ([1, 10, 1e3, 1e9], True, ["1", "1,000", "1e+06", "1e+09"]),
        ([step / 200 for step in range(200)], False, ["0", "0.5"]),  # a warm-up spans any factor
        ([-1, -2, -1, -1e9], True, ["-1e+09", "-1"]),
        ([3, 3, 3], False, ["3"]),
    ],
)
def test_the_scale_fits_the_numbers(loss, is_logarithmic, ticks):
    (plot,) = chart.of_the_job(run_with(loss)).plots
    assert ("log scale" in plot.title, [label for _, label in plot.ticks]) == (is_logarithmic, ticks)


def test_a_value_that_is_not_finite_breaks_the_line_and_is_marked():
    (plot,) = chart.of_the_job(run_with([1, 2, math.nan, 3, math.inf])).plots
    assert plot.lines == [[(0, 1000), (250, 500)], [(750, 0)]]
    assert (plot.gaps, plot.caption) == ([500, 1000], "1 → inf")


def test_a_late_onset_is_not_lost_in_a_long_history():
    drawn = chart.of_the_job(run_with([1] * 245 + [10, 1e2, 1e3, 1e4, 1e5], onset=246))
    assert drawn.onset[0] < 0.95 * chart.SIZE


@given(st.lists(st.floats() | st.none(), min_size=2, max_size=12))
def test_any_numbers_stay_within_the_chart(loss):
    drawn = chart.of_the_job(run_with(loss))
    assert (drawn is None) == (sum(value is not None for value in loss) < 2)
    for plot in drawn.plots if drawn else ():
        places = [place for line in plot.lines for point in line for place in point]
        assert all(0 <= place <= chart.SIZE for place in [*places, *plot.gaps, *(at for at, _ in plot.ticks)])


@pytest.mark.parametrize(
    ("report", "parts"),
    [
        (failures.bad_sample, ["batch", "loss"]),
        (failures.failed_update, ["batch", "loss", "update"]),
        (failures.diverging, ["batch", "loss", "update"]),
        (failures.half_overflow, []),  # nothing is trained
    ],
)
def test_the_parts_of_a_step_are_outlined(report, parts):
    assert sorted(text_of(part) for part in Picture(to_svg(report())).having("cluster", "part")) == parts


def test_the_axis_says_whose_steps_they_are_where_another_part_is_trained_too():
    assert chart.of_the_job(failures.diverging()).axis == "training step of 4"
    frozen = replace(run_with([1, 2, 3]), nodes=())
    assert chart.of_the_job(frozen).axis == "training step"


def test_each_part_holds_its_own_nodes():
    report = failures.failed_update()
    functions = {node.name: node.function for node in report.nodes}
    held = {part.kind: [functions[name] for name in part.nodes] for part in report.parts}
    assert held == {"batch": ["randn", "to"], "loss": ["getitem", "mse_loss"], "update": ["step"]}


def test_a_loss_that_was_not_recorded_is_the_line_of_backward():
    report = failures.diverging()
    (name,) = next(part.nodes for part in report.parts if part.kind == "loss")
    assert [node.stack[-1].code for node in report.nodes if node.name == name] == ["loss.backward()"]
