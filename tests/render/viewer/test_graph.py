"""Looking at the graph and moving through it, in a real browser."""

from dataclasses import replace
from itertools import combinations

import pytest

from fxdebug.schema.data import Run
from tests.render.builder import Builder, classifier, tower, unrolled
from tests.render.viewer.browser import is_firefox


def test_opens_centred_on_the_one_red_node(viewer):
    run = tower(24, raises_in=11)
    viewer.open(run)
    red = viewer.page.locator(".node.failed")
    assert red.get_attribute("data-name") == run.failure.node
    assert viewer.place(red) == (0, 0)


@pytest.mark.parametrize("steps_between", [4, 40])
def test_opens_with_a_related_node_in_view_if_that_fits_with_the_red_one(viewer, steps_between):
    net = Builder()
    x = net.add("exp", net.input())
    for _ in range(steps_between):
        x = net.add("tanh", x)
    net.add("log", x, shape=None)
    run = net.raised()
    viewer.open(replace(run, failure=replace(run.failure, related=("exp",))), full=True)
    red = viewer.page.locator(".node.failed")
    assert viewer.is_in_view(red)
    assert viewer.place(red)[1] > 0
    assert viewer.is_in_view(viewer.node("exp" if steps_between == 4 else "tanh_35"))


def test_red_node_marks_the_dimensions_that_disagree(viewer):
    viewer.open(classifier())
    assert viewer.page.locator(".failed .clash").all_text_contents() == ["1568", "784"]
    assert viewer.style(viewer.page.locator(".failed > text").first, "fill") == "rgb(255, 255, 255)"


def test_states_differ_by_outline_and_are_in_the_legend(viewer):
    run = tower(3, nan_in=1)
    viewer.open(replace(run, failure=replace(run.failure, related=("mul_1",))))
    bodies = [viewer.node(name).locator(".body") for name in ("mul_1", "add_1", "linear_3")]
    outlines = {(viewer.style(body, "strokeWidth"), viewer.style(body, "strokeDasharray")) for body in bodies}
    assert len(outlines) == 3
    assert "✕" in viewer.text(".failed .headline")
    legend = viewer.text("#legend")
    assert all(word in legend for word in ("failed", "related", "holds NaN or inf", "ran", "folded"))


def test_click_unfolds_a_group_in_place_and_its_heading_folds_it(viewer):
    viewer.open(tower(6, nan_in=3))
    viewer.press("0")
    run = viewer.fold("layers 0–2, ×3")
    assert "24 nodes" in run.text_content()
    before = viewer.place(run)
    run.click()
    viewer.heading("layers 0–2, ×3").click()
    assert viewer.place(run) == before
    run.click()
    viewer.fold("layers.1").click()
    assert viewer.node("mul_1").is_visible()
    viewer.heading("layers 0–2, ×3").click()
    assert viewer.node("mul_1").count() == 0


def test_folding_the_red_nodes_module_says_so_and_f_brings_it_back(viewer):
    viewer.open(classifier())
    viewer.heading("head").click()
    assert viewer.page.locator(".node.failed").count() == 0
    assert "failed inside" in viewer.fold("head").text_content()
    viewer.press("f")
    assert viewer.place(viewer.page.locator(".node.failed")) == (0, 0)


def test_no_two_boxes_overlap_and_every_arrow_lands_on_one(viewer):
    viewer.open(tower(8), full=True)
    viewer.press("0")
    boxes = viewer.page.evaluate(
        "[...document.querySelectorAll('.body')].map(body => body.getBoundingClientRect().toJSON())"
    )
    tips = viewer.page.evaluate(
        "[...document.querySelectorAll('.tip')].map(tip => tip.getBoundingClientRect().toJSON())"
    )
    for a, b in combinations(boxes, 2):
        assert a["right"] < b["left"] or b["right"] < a["left"] or a["bottom"] < b["top"] or b["bottom"] < a["top"]
    landed = [t for t in tips for b in boxes if abs(t["bottom"] - b["top"]) < 1 and b["left"] < t["x"] < b["right"]]
    used = [name for node in tower(8).nodes for name in node.inputs if not name.endswith("weight")]
    assert len(landed) == len(tips) == len(used)


def test_far_use_of_a_shared_tensor_gets_a_stub_that_leads_to_it(viewer):
    viewer.open(tower(12), full=True)
    viewer.search("mul_10")
    viewer.press("Enter")
    stubs = viewer.page.locator(".stub").all()
    min(stubs, key=lambda stub: abs(viewer.place(stub)[1])).click()
    assert viewer.selected() == "mask"


def test_drag_and_wheel_pan_and_ctrl_wheel_zooms(viewer):
    viewer.open(classifier())
    red, mouse = viewer.page.locator(".node.failed"), viewer.page.mouse
    width = viewer.width(red)
    box = viewer.node("flatten").locator(".ring").bounding_box()
    x, y = box["x"] + 30, box["y"] + 20
    mouse.move(x, y)
    mouse.down()
    mouse.move(x + 100, y + 40, steps=4)
    mouse.up()
    assert viewer.place(red) == (100, 40)
    assert viewer.selected() == "linear"
    mouse.wheel(0, 60)
    assert viewer.place(red) == (100, -20)
    viewer.page.keyboard.down("Control")
    mouse.wheel(0, -100)
    assert viewer.width(red) > 1.2 * width


def test_steps_along_the_nans_path_into_folded_layers(viewer):
    run = tower(8, nan_in=1)
    viewer.open(run)
    path = run.failure.path
    for step, name in enumerate(path[:9], 1):
        assert viewer.text("#trail-step") == f"NaN path {step} / {len(path)}"
        assert viewer.text("#panel .identity").startswith(f"{name} ·")
        assert viewer.place(viewer.page.locator(".node.selected")) == (0, 0)
        viewer.page.click("#trail-on")
    viewer.press(*"p" * 12)
    assert viewer.selected() == path[0]


def test_exception_has_no_path_to_step_along(viewer):
    viewer.open(classifier())
    viewer.press("n")
    assert viewer.page.locator("#trail").is_hidden()
    assert viewer.selected() == "linear"


def test_keyboard_alone_walks_folds_and_unfolds(viewer):
    viewer.open(tower(6, nan_in=3))
    viewer.press("ArrowUp")
    assert viewer.selected() == "up"
    viewer.press("Backspace")
    assert viewer.selected() == "mlp"
    viewer.press("ArrowLeft", "ArrowLeft")
    assert viewer.selected() == "layers 0–2, ×3"
    viewer.press("Enter", "ArrowDown")
    assert viewer.selected() == "layers.0"
    viewer.press("e", "ArrowRight", "ArrowDown", "ArrowDown")
    assert viewer.selected() == "log"
    viewer.press("r")
    assert viewer.selected() == "log_3"
    assert viewer.heading("layers.0").count() == 0


def test_keyboard_pans_zooms_and_lists_its_keys(viewer):
    viewer.open(classifier())
    red = viewer.page.locator(".node.failed")
    width = viewer.width(red)
    viewer.press("+")
    assert viewer.width(red) > 1.2 * width
    viewer.press("Shift+ArrowDown")
    assert viewer.place(red) == (0, -120)
    viewer.press("?")
    assert viewer.page.locator("#help").is_visible()
    viewer.press("Escape")
    assert viewer.page.locator("#help").is_hidden()


@pytest.mark.parametrize("scheme", ["light", "dark"])
def test_follows_the_systems_theme_until_switched(viewer, scheme):
    def is_dark():
        return int(viewer.style(viewer.page.locator("body"), "backgroundColor")[4:].split(",")[0]) < 128

    if scheme == "dark" and is_firefox(viewer.page):
        pytest.skip("Playwright can't imitate a dark desktop in a stock Firefox")
    viewer.page.emulate_media(color_scheme=scheme)
    viewer.open(classifier())
    assert is_dark() == (scheme == "dark")
    viewer.page.click("#theme")
    assert is_dark() != (scheme == "dark")


@pytest.mark.parametrize(
    "run",
    [tower(3), Run("Empty", None, ()), replace(tower(3), failure=replace(classifier().failure, node=None))],
    ids=["healthy", "empty", "unknown node"],
)
def test_report_with_no_red_node_opens_and_takes_every_key(viewer, run):
    viewer.open(run)
    assert viewer.page.locator("#go-failure").is_hidden()
    viewer.press(*"fnpe0r.,", "ArrowDown", "ArrowUp", "ArrowRight", "Enter", "Backspace", "Escape")
    assert viewer.page.locator(".failed").count() == 0
    assert viewer.text("#panel h2") == run.name


def test_op_with_thousands_of_inputs_stays_small(viewer):
    net = Builder()
    x = net.input()
    net.add("stack", *[x := net.add("tanh", x) for _ in range(3000)], shape=None)
    viewer.open(net.raised(), full=True)
    assert viewer.is_in_view(viewer.page.locator(".node.failed"))
    viewer.press("f")
    assert viewer.place(viewer.page.locator(".node.failed")) == (0, 0)
    assert "2,988 more" in viewer.section("Inputs").text_content()


def test_twenty_thousand_nodes_unfolded_draw_only_what_is_near(viewer):
    viewer.open(unrolled(5000))
    assert viewer.place(viewer.page.locator(".node.failed")) == (0, 0)
    viewer.press("Escape")
    viewer.page.get_by_role("button", name="Unfold everything").click()
    assert viewer.search("tanh_2500") == ["tanh_2500"]
    viewer.press("Enter")
    assert viewer.place(viewer.node("tanh_2500")) == (0, 0)
    assert viewer.page.locator(".fold").count() == 0
    assert viewer.page.locator(".node").count() < 100
    viewer.press("0")
    assert viewer.page.locator(".node").count() < 2000


@pytest.mark.parametrize("button", ["#reset", "#go-failure"])
def test_after_a_button_and_the_arrows_enter_unfolds(viewer, button):
    viewer.open(tower(24, raises_in=11))
    viewer.page.click(button)
    while not viewer.page.locator(".fold.selected").count():
        viewer.press("ArrowLeft")
    title = viewer.selected()
    viewer.press("Enter")
    assert viewer.heading(title).is_visible()
