"""A mistake's marks, and the table of weights or of own errors, in a real browser."""

import dataclasses

from fxdebug.schema.data import Comparison, Weight
from tests.render.builder import classifier
from tests.render.mistakes import CAUSE, TRY, detached, half_frozen, with_weights


def column(viewer, number):
    return viewer.page.locator(f"#table-rows td:nth-child({number})").all_text_contents()


def test_the_first_screen_has_the_cause_the_marks_and_the_table(viewer):
    viewer.open(detached())
    assert (viewer.text("#header .is-cause + dd"), viewer.text("#header .is-try + dd")) == (CAUSE, TRY)
    assert viewer.node("linear").locator(".state").text_content() == "cut off"
    assert viewer.node("relu").locator(".state").text_content() == "no gradient"
    assert "the gradient stops here" in viewer.node("detach").text_content()
    assert "cut off" in viewer.text("#legend")
    assert column(viewer, 2) == ["cut off", "learning", "learning", "learning"]
    assert viewer.is_in_view(viewer.page.locator("#table-rows"), within="body")
    viewer.press("w")
    assert viewer.page.locator("#table").is_hidden()


def test_a_column_sorts_both_ways_with_missing_values_last(viewer):
    norms = [(2, None), (2, 20), (0, 1), (2, "nan"), (None, 1), (0, 0), (2, 6)]
    weights = [Weight("w", "learning", norm=norm, grad_norm=gradient) for norm, gradient in norms]
    viewer.open(with_weights(detached(), weights))
    header = viewer.page.locator("#table th", has_text="Gradient")
    header.click()
    assert column(viewer, 4) == ["0", "3", "10", "inf", "NaN", "–", "–"]
    assert header.get_attribute("aria-sort") == "ascending"
    header.locator("button").press("Enter")
    assert column(viewer, 4) == ["NaN", "inf", "10", "3", "0", "–", "–"]
    assert viewer.page.locator("[aria-sort]").get_attribute("aria-sort") == "descending"


def test_a_row_leads_to_its_node_inside_a_fold(viewer):
    viewer.open(half_frozen())
    viewer.page.locator("#table-rows tr", has_text="layers.7.mlp.up.weight").locator("td").last.click()
    assert viewer.selected() == "up"
    assert viewer.is_in_view(viewer.page.locator(".node.selected"))
    assert viewer.section("Weights").locator(".row").text_content() == "layers.7.mlp.up.weightstuck"
    assert viewer.page.locator("#table-rows .chosen").count() == 1


def test_thousands_of_weights_sort_and_filter_and_their_names_stay_text(viewer):
    weights = [Weight(f"<b>h.{number}", "frozen") for number in reversed(range(2000))]
    viewer.open(with_weights(detached(), weights))
    viewer.page.locator("#table th", has_text="Name").click()
    assert column(viewer, 1)[9:11] == ["<b>h.9", "<b>h.10"]
    viewer.page.fill("#table-filter", "H.199")
    assert viewer.text("#table-count") == "11 of 2,000"


def test_another_failure_has_no_table(viewer):
    viewer.open(classifier())
    viewer.press("w")
    assert viewer.page.locator("#table:visible, #show-table:visible").count() == 0


def test_a_comparison_ranks_its_layers_by_their_own_errors(viewer):
    errors = {"linear": 0.001, "relu": 0, "linear_1": 0.02}
    comparison = Comparison("Net", 0.02, 0.04, errors={"linear": 0.001, "linear_1": 0.03}, own_errors=errors)
    viewer.open(dataclasses.replace(detached(), failure=None, mistake=None, comparison=comparison))
    assert (column(viewer, 3), column(viewer, 4)) == (["0.02", "0.001"], ["0.03", "0.001"])
    viewer.page.locator("#table-rows tr").first.click()
    assert viewer.page.locator("#table-rows .chosen td").nth(2).text_content() == "0.02"
