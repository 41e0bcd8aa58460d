"""The viewer's header, search and detail panel, in a real browser."""

import re
from dataclasses import replace

import pytest
import torch
from torch import nn

import fxdebug
from fxdebug.render.display import mimebundle
from fxdebug.render.picture.svg import to_svg
from fxdebug.render.viewer.facts import TITLES
from fxdebug.schema.data import BadValues, Frame, Lint, Operand
from fxdebug.schema.facts import Facts
from tests.render.builder import Builder, classifier, tensor, tower


def test_header_says_what_failed_where_and_why(viewer):
    run = classifier()
    failure = replace(run.failure, notes=("the replay was declined",))
    viewer.open(replace(run, failure=failure, lints=(Lint("unused", "relu", "relu is never used"),), rank=1))
    assert viewer.text("h1") == "Classifier failed in head.fc (Linear), forward passrank 1"
    assert viewer.page.locator("#header dd").all_text_contents() == [
        failure.hints[0],
        "net.py:31return self.fc(features)",
        f"RuntimeError: {failure.message}",
        "the replay was declined",
        "relu is never used",
    ]
    viewer.page.locator("#header").get_by_role("button", name="relu").click()
    assert viewer.selected() == "relu"


def test_header_says_how_the_call_was_checked(viewer):
    viewer.open(replace(classifier(), plan="traced, because it has a <hook>"))
    assert viewer.text("#header .is-checked + dd") == "traced, because it has a <hook>"


def test_click_shows_a_nodes_tensors_gradients_parameters_stack_and_source(viewer):
    net = Builder()
    stack = (
        Frame("train.py", 7, "step", "out = model(x)"),
        Frame("net.py", 31, "forward", "y = f(x) + 1", (4, 8)),
    )
    arguments = {"args": ({"node": "x"}, [2, {"slice": [None, -1, None]}]), "kwargs": {"to": {"text": "inf"}}}
    gradients = (tensor(2, 5, flag="nan"),)
    net.output(net.linear(net.input(), "fc", (5, 8), shape=(2, 5), stack=stack, gradients=gradients, **arguments))
    viewer.open(net.run())
    viewer.node("linear").click()
    expected = {
        "Source": "net.py:31 in forwardy = f(x) + 1",
        "Inputs": "xf32[2,8]",
        "Parameters": "fc.weightf32[5,8]",
        "Outputs": "float32 · cpuf32[2,5]",
        "Gradients": "float32 · cpuNaNf32[2,5]",
        "Call": "torch.linear(x, [2, :-1], to=inf)",
        "Called from": "train.py:7 in stepout = model(x)",
    }
    assert {title: viewer.section(title).text_content().removeprefix(title) for title in expected} == expected
    assert viewer.section("Source").locator("mark").text_content() == "f(x)"
    viewer.section("Inputs").get_by_role("button").click()
    assert viewer.selected() == "x"


def test_panel_opens_on_the_red_node_with_its_bad_values(viewer):
    run = tower(2, nan_in=0)
    bad = BadValues(3, 16, ((0, 2),), "log(-0.37) = nan")
    viewer.open(replace(run, failure=replace(run.failure, bad_values=bad)))
    assert "3 of 16 values are not finite, at [0,2]" in viewer.section("Bad values").text_content()
    assert "log(-0.37) = nan" in viewer.text(".node.failed")


@pytest.mark.parametrize(("kind", "sent"), [("exception", "The backward pass stopped here."), ("nonfinite", "to x")])
def test_a_backward_that_raised_has_sent_nothing_though_its_input_has_a_gradient(viewer, kind, sent):
    net, reached = Builder(), {"gradients": (tensor(2, 8),)}
    x = net.input(**reached)
    net.add("add", net.add("exp", x, **reached), x, **reached)
    run = net.raised(node="exp")
    viewer.open(replace(run, failure=replace(run.failure, kind=kind, phase="backward")))
    assert viewer.section("Outgoing gradient").text_content().startswith(f"Outgoing gradient{sent}")


def test_search_by_name_marks_the_fold_and_then_opens_it(viewer):
    viewer.open(tower(24, nan_in=3))
    assert viewer.search("LOG_1")[:3] == ["log_1", "log_10", "log_11"]
    assert viewer.node("log_10").count() == 0
    assert "hit" in viewer.fold("layers 4–23, ×20").get_attribute("class")
    viewer.press("ArrowDown", "Enter")
    assert viewer.place(viewer.node("log_10")) == (0, 0)
    viewer.press(".")
    assert viewer.selected() == "log_11"


def test_search_by_module_puts_the_module_first(viewer):
    viewer.open(tower(24, nan_in=3))
    assert viewer.search("layers.17.mlp")[0] == "layers.17.mlp"
    viewer.page.locator("#results [role=option]").first.click()
    assert viewer.selected() == "mlp"
    assert "layers.17" in viewer.text(".crumbs")


@pytest.mark.parametrize(
    ("query", "found"), [("self.fc(feat", ["linear"]), ("net.py:31", ["linear"]), ("net.py:3", [])]
)
def test_search_by_source_line(viewer, query, found):
    viewer.open(classifier())
    assert viewer.search(query) == found


def test_search_finds_a_parameter_inside_the_node_that_uses_it(viewer):
    viewer.open(tower(24))
    viewer.press("/")
    viewer.page.keyboard.type("layers.9.mlp.up.weight")
    viewer.press("Enter")
    assert viewer.text("#panel h2") == "layers.9.mlp.up.weight"
    assert viewer.selected() == "up"


@pytest.mark.parametrize(
    ("text", "shown"),
    [
        ("<img src=x onerror=alert(1)>", None),
        ("</script><b>&amp;<!--", None),
        ("__proto__", None),
        ("a\x00\x1b\ud800\u202e😀", r"a\x00\x1b\ud800\u202e😀"),
    ],
    ids=["markup", "end of script", "prototype", "unprintable"],
)
def test_users_text_stays_text(viewer, text, shown):
    shown = shown or text
    net = Builder(text)
    net.module(text, text, description=text)
    words = {"module": text, "label": text, "description": text, "stack": (Frame(text, 1, text, text),)}
    x = net.add(text, net.input(), **words)
    net.add("relu", x, args=(text, {text: 1}), kwargs={text: 1}, facts={text: text}, **words)
    viewer.open(net.raised(text, hints=(text,), notes=(text,), operands=(Operand(text, x),)))
    assert viewer.page.title().startswith(shown)
    assert shown in viewer.text(".heading .title")
    assert viewer.text("#panel h2").startswith(shown)
    assert viewer.section("Facts").text_content() == f"Facts{shown}{shown}"
    assert viewer.page.locator(":is(.is-cause, .is-note) + dd").all_text_contents() == [shown, shown]
    assert viewer.search(shown)[0] == shown
    assert viewer.page.locator("img, #header b, #panel b").count() == 0


def test_notebook_output_runs_the_viewer_in_its_sandbox(viewer):
    viewer.load(f"<meta charset=utf-8>{mimebundle(classifier())['text/html']}")
    frame = viewer.page.frame_locator("iframe")
    frame.locator('.node[data-name="flatten"]').click()
    assert frame.locator("#panel h2").text_content().startswith("features")
    assert viewer.page.evaluate("document.querySelector('iframe').contentDocument") is None
    assert viewer.page.locator("img").is_hidden()


def test_notebook_that_strips_the_iframe_shows_the_picture(viewer):
    viewer.load(f"<meta charset=utf-8>{mimebundle(classifier())['text/html']}")
    viewer.page.evaluate("document.querySelector('iframe').remove()")
    assert viewer.page.locator("img").is_visible()
    assert viewer.page.evaluate("document.querySelector('img').naturalWidth") > 100


def test_a_failed_line_of_python_has_the_pictures_title(viewer):
    net = Builder()
    net.add("python", net.input(), kind="marker", shape=None)
    viewer.open(net.raised())
    assert viewer.selected() == "Python code"


def test_the_red_box_shows_the_operands_that_the_picture_does(viewer):
    net = Builder()
    parts = [net.input(f"part{size}", shape=(size,)) for size in range(11, 19)]
    net.add("stack", *parts, shape=None)
    operands = tuple(Operand(name, name, (0,) * (name == "part18")) for name in parts)
    run = net.raised(operands=operands, related=("part17",))
    viewer.open(run)
    box = viewer.node("stack").text_content()
    shown = ["part11", "part12", "part13", "part17", "part18"]
    assert (re.findall(r"part\d\d", box), "and 3 more" in box) == (shown, True)
    assert re.findall(r"(part\d\d) f32", to_svg(run).replace("\xa0", " ")) == shown


def test_a_dict_argument_reads_as_it_was_written(viewer):
    net = Builder()
    net.output(net.add("f", net.input(), args=({"dict": {"image": {"node": "x"}, "dict": 1}},)))
    viewer.open(net.run())
    viewer.node("f").click()
    assert viewer.section("Call").text_content() == "Calltorch.f({'image': x, 'dict': 1})"


def test_a_long_error_is_cut_between_two_lines_and_leaves_room_for_the_hints(viewer):
    run = classifier()
    viewer.page.set_viewport_size({"width": 700, "height": 680})
    viewer.open(replace(run, failure=replace(run.failure, message="too many words " * 80)))
    error = viewer.page.locator("#header .is-error + dd")
    lines = error.bounding_box()["height"] / float(viewer.style(error, "lineHeight").removesuffix("px"))
    assert lines == pytest.approx(2, abs=0.02)
    assert viewer.is_in_view(viewer.page.locator("#header dd").last, "#header")


def test_search_takes_a_place_as_a_traceback_gives_it(viewer):
    net = Builder()
    net.add("relu", net.input(), stack=(Frame("src/net.py", 44, "forward", "y = relu(", last_line=46),))
    viewer.open(net.run())
    places = ["/home/me/src/net.py:44", "./src/net.py:44", "net.py:45", r"C:\me\src\net.py:46", "net.py:44: in forward"]
    for query in [*places, 'File "/home/me/src/net.py", line 44, in forward']:
        assert viewer.search(query) == ["relu"], query
    for query in ["net.py:47", "net.py:4", "/home/me/other/net.py:44", "/home/me/mysrc/net.py:44"]:
        assert viewer.search(query) == [], query


def test_reset_takes_the_marks_of_a_search_away(viewer):
    viewer.open(tower(24, nan_in=3))
    viewer.search("log_1")
    assert viewer.page.locator(".hit").count() > 0
    viewer.page.click("#reset")
    assert (viewer.page.locator(".hit").count(), viewer.page.input_value("#search")) == (0, "")


def test_facts_are_words_and_links(viewer):
    net = Builder()
    gate = net.add("sigmoid", net.input(), label="gate")
    facts = {"spoiled": {"node": gate}, "gradient_slot": 0, "on_arrival": True, "saved_values": [["result", 0.5]]}
    net.add("mul", gate, facts=facts | {"offenders": [[{"node": gate}, [0, 1], "nan"]], "is_symmetric": False})
    viewer.open(net.raised())
    assert viewer.section("Facts").locator(".row").all_text_contents() == [
        "Saved tensor that was overwrittengate",
        "The gradient was bad before its formula ran",
        "Saved values at that placeresult 0.5",
        "Failed the checkgate at [0,1] nan",
    ]
    viewer.section("Facts").get_by_role("button").first.click()
    assert viewer.selected() == "gate"


def test_every_fact_has_a_title_or_is_left_out_on_purpose():
    assert TITLES.keys() == Facts.__annotations__.keys()


def test_a_very_long_module_name_leaves_the_details_in_view(viewer):
    net, name = Builder(), "encoder" * 60
    net.module(name, "Block")
    net.module(f"{name}.{name}", "Block")
    net.add("relu", net.add("tanh", net.input(), module=f"{name}.{name}"), module=f"{name}.{name}")
    viewer.open(net.raised())
    assert len(viewer.text(".crumbs")) < 50
    assert viewer.is_in_view(viewer.section("Outputs"), "#panel")


def test_a_nan_input_to_a_sequential_has_a_plain_headline(viewer):
    viewer.open(fxdebug.record(nn.Sequential(nn.Tanh()), (torch.tensor(torch.nan),)))
    assert viewer.text("h1") == "Sequential failed with NaN in its input, forward pass"
