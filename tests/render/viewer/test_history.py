"""Ranges, curves and growth in the viewer, in a real browser."""

import re

import torch

import fxdebug
from tests.render import failures


def test_the_chart_stands_beside_the_graph_and_can_be_put_away(viewer):
    report = failures.overflowing()
    viewer.open(report)
    assert viewer.page.locator("#history polyline").count() == 3
    assert viewer.text("#history .onset") == f"onset, step {report.history.onset}"
    assert viewer.text("#history .end") == f"failed, step {report.training_step}"
    assert viewer.is_in_view(viewer.page.locator(".node.failed"))
    viewer.page.click("#show-history")
    assert viewer.page.locator("#history").is_hidden()


def test_in_a_narrow_frame_the_chart_waits_to_be_asked_for(viewer):
    viewer.page.set_viewport_size({"width": 700, "height": 680})
    viewer.open(failures.overflowing())
    assert viewer.page.locator("#history").is_hidden()
    viewer.press("h")
    assert viewer.page.locator("#history").is_visible()


def test_a_sudden_failure_has_no_chart_and_no_tint(viewer):
    viewer.open(failures.bad_sample())
    viewer.press("h", "g")
    assert viewer.page.locator("#history:visible, #show-history:visible, #tint:visible, .tinted").count() == 0


def test_a_node_and_a_parameter_each_show_their_own_curve(viewer):
    viewer.open(failures.overflowing())
    viewer.search("linear_1")
    viewer.press("Enter")
    assert viewer.section("History").locator(".name").first.text_content() == "largest magnitude, log scale"
    assert "usually ±" in viewer.section("Outputs").text_content()
    viewer.search("4.weight")
    viewer.press("Enter")
    titles = viewer.section("History").locator(".name").all_text_contents()
    assert titles == ["weight norm, log scale", "gradient norm, log scale"]


def test_growth_tints_the_modules_whose_weights_grew(viewer):
    viewer.open(failures.diverging())
    viewer.press("g")
    fills = [viewer.style(viewer.node(name).locator(".body"), "fill") for name in ("linear", "relu", "linear_2")]
    assert fills[0] == fills[1] != fills[2]
    assert "how much its weights grew" in viewer.page.locator("#legend").inner_text()
    assert viewer.page.locator(".heading.part").evaluate_all("all => all.map(each => each.dataset.title)") == [
        "batch",
        "loss",
        "update",
    ]


def test_boxes_show_their_ranges_and_mark_those_that_are_far(viewer):
    viewer.open(failures.half_overflow())
    viewer.press("0")
    assert re.search(r"▲ \S+ to [\d,]{5}", viewer.node("linear_1").text_content())
    assert re.search(r"\]0 to \S+$", viewer.node("relu").text_content())


def test_the_red_node_of_a_backward_failure_shows_both_gradients(viewer):
    viewer.open(failures.steep_gradient())
    incoming, outgoing = (viewer.section(f"{way} gradient").inner_text() for way in ("Incoming", "Outgoing"))
    assert re.search(r"f32\[2,4\]\s+▲ .*e\+(29|30)", incoming)
    assert re.search(r"to 0\s+inf\s+f32\[2,4\]", outgoing)
    assert viewer.section("Inputs").locator(".tag").all_text_contents() == ["grad inf"]


def test_a_comparison_shows_the_references_line_and_each_nodes_error(viewer):
    def reference(x):
        return x.sin().mul(2).cos()

    viewer.open(fxdebug.compare(reference, lambda x: x.sin().mul(3).cos(), (torch.linspace(0, 1, 8),)))
    assert "mul(2)" in viewer.text("#header .is-reference + dd")
    assert [viewer.node(name).locator(".far").count() for name in ("sin", "mul", "cos")] == [0, 1, 1]
    assert "error 0" in viewer.node("sin").text_content()
    assert "differs" in viewer.text("#legend")
