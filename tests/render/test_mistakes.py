"""A mistake in the terminal, the view and the picture."""

import re
from dataclasses import replace

import pytest

from fxdebug.analysis.conclusion import conclude
from fxdebug.analysis.finding import Finding
from fxdebug.render.picture.svg import to_svg
from fxdebug.render.terminal import summary_text
from fxdebug.render.view.chart import SIZE, of_the_job
from fxdebug.render.view.mistakes import behind_the_cut
from fxdebug.render.viewer.html import to_html
from fxdebug.schema.data import History, Lint
from tests.render.builder import Builder, tower
from tests.render.mistakes import CAUSE, TRY, as_mistake, detached, flat_history, half_frozen
from tests.render.pictures import Picture, text_of


def test_the_summary_gives_the_line_the_cause_and_then_the_evidence():
    run = replace(detached(), lints=(Lint("no-gradient", "body_weight", "body.weight gets no gradient"),))
    *lines, loss = summary_text(run).splitlines()
    assert lines == [
        "fxdebug: Net is not learning (training step 150)",
        "",
        "  net.py:14 in forward",
        "    14 │ x = detach(x)",
        "       │     ^^^^^^^^^",
        "",
        f"  cause    {CAUSE}",
        f"  try      {TRY}",
        "",
        "  weights  3 learning, 1 cut off",
    ]
    assert re.fullmatch(r"  loss     █{24}   2\.\d+ → 2\.\d+, steps 1 to 150", loss)


def test_a_stored_mistake_without_a_verdict_still_leads_with_its_cause():
    assert f"  cause    {CAUSE}" in summary_text(replace(detached(), verdict=None))


def test_the_summary_has_two_more_hints_at_most():
    run = detached()
    run = replace(run, failure=replace(run.failure, notes=("c",) * 9))
    run = conclude(run, [Finding(f"a\n{number}") for number in range(9)])
    assert summary_text(run).count("  hint ") == 2
    assert len(summary_text(run).splitlines()) < 25


def test_a_rate_that_varies_and_a_loss_that_falls_both_show():
    falling = tuple(1 - step / 150 for step in range(150))
    text = summary_text(replace(detached(), history=flat_history(loss=falling, lr=falling)))
    assert re.search(r"loss +█.*▁ ", text)
    assert re.search(r"lr +█.*▁   1 → 0.00667", text)


def test_one_noisy_step_sets_neither_the_ends_nor_the_scale_of_the_chart():
    history = flat_history(loss=(2.2, 1.8) * 75)
    (plot,) = of_the_job(replace(detached(), history=history)).plots
    assert plot.caption == "2.01 → 1.99"
    assert max(down for _, down in plot.lines[0]) < SIZE / 5


def test_only_what_has_no_way_around_the_cut_is_behind_it():
    assert behind_the_cut(detached()) == {"body_weight", "linear", "relu"}


@pytest.mark.parametrize("red", ["mean", "step", None])
def test_a_red_node_that_stops_no_gradient_has_nothing_behind_it(red):
    assert behind_the_cut(detached(red)) == set()


def test_the_picture_marks_each_weight_by_colour_and_word():
    picture = Picture(to_svg(detached(side_weight="outside", head_bias="frozen")))
    words = {
        "cut_off": "cut off",
        "outside": "outside the optimiser",
        "learning": "weight learning bias frozen",
    }
    for state, word in words.items():
        (box,) = picture.having("node", state)
        assert word in text_of(box).replace("\n", " ")
    assert "no gradient" in text_of(picture.box("relu"))
    assert "the gradient stops here" in text_of(picture.red)
    assert CAUSE in picture.header and TRY in picture.header
    assert not re.search("Mistake|failed", text_of(picture.root))


def test_a_fold_counts_its_states():
    picture = Picture(to_svg(half_frozen()))
    assert "12 frozen 12 stuck" in text_of(picture.box("×12"))


def test_a_deep_model_folds_until_its_text_can_be_read():
    run = as_mistake(tower(24), "log_12", lambda path: "cut_off")
    assert Picture(to_svg(run)).is_read_at_once()


@pytest.mark.parametrize("history", [None, History((), {}, None), flat_history(4, loss=("nan", 0, None, "inf"))])
@pytest.mark.parametrize("red", [None, "load_state_dict"])
def test_a_mistake_needs_no_graph_no_weights_and_no_history(red, history):
    net = Builder()
    if red:
        net.add(red, shape=None)
    run = replace(as_mistake(net.run(), red, None), history=history)
    for text in (summary_text(run), Picture(to_svg(run)).header, to_html(run)):
        assert CAUSE in text
