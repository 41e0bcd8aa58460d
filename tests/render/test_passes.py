"""The picture and the viewer of a graph that a pass has broken."""

import json

import pytest
import torch
from torch import fx

import fxdebug
from fxdebug.render.picture.svg import to_svg
from tests.passes.graphs import as_expit, check, forget_alpha, node, replace
from tests.render.pictures import Picture, text_of


@pytest.fixture(scope="module")
def report():
    def both(module):
        as_expit(module)
        replace(module, "mean", torch.mean, called="average")
        return forget_alpha(module)

    return check(both)


def test_each_kind_of_edit_has_its_class_its_word_and_its_place_in_the_legend(report):
    picture = Picture(to_svg(report))
    assert "difference" in text_of(picture.red) and "added" in picture.red.get("class")
    for kind, code in (("added", "torch.mean(x)"), ("removed", "alpha = 3"), ("changed", "expit")):
        boxes = [text_of(box) for box in picture.having("node", kind)]
        assert all(kind in text for text in boxes) and any(code in text for text in boxes)
    assert all(words in picture.header for words in ("+ added", "− removed", "± changed", "broken by both"))


def test_a_saved_report_draws_the_same_and_a_damaged_one_is_refused(report, tmp_path):
    path = report.save(tmp_path / "report.json")
    assert to_svg(fxdebug.load(path)) == to_svg(report)
    data = json.loads(path.read_text())
    data["edits"]["truediv"]["former_inputs"] = ["gone"]
    path.write_text(json.dumps(data))
    with pytest.raises(ValueError, match="names a node 'gone'"):
        fxdebug.load(path)


def test_a_long_graph_shows_the_edits_around_the_red_node_and_counts_the_others():
    def chain(x):
        for _ in range(150):
            x = torch.sigmoid(x) + x
        return x

    def lower(module):
        for each in module.graph.find_nodes(op="call_function", target=torch.sigmoid):
            each.target = torch.special.expit
        node(module, "sigmoid_70").prepend(node(module, "add_70"))

    picture = Picture(to_svg(check(lower, graph=fx.symbolic_trace(chain))))
    assert len(picture.having("node")) < 25 and "add_70" in text_of(picture.red)
    assert any("sigmoid_69" in text_of(box) for box in picture.having("node", "changed"))
    assert all("changed" in text_of(box) for box in picture.having("node", "folded"))


def test_the_viewer_marks_the_edits_and_shows_a_nodes_code_before_and_after(viewer, report):
    viewer.open(report)
    assert all(word in viewer.text("#legend") for word in ("added", "removed", "changed"))
    assert "− removed" in viewer.node("sub").text_content()
    assert viewer.style(viewer.page.locator(".link.removed .line").first, "stroke-dasharray") != "none"
    viewer.press("0")
    viewer.node("truediv").click()
    assert "truediv = sub / 7" in viewer.text("#panel") and "truediv = difference / 7" in viewer.text("#panel")
