"""What the viewer shows at first, and a tour of its controls, in Chromium and in Firefox."""

from dataclasses import replace

import pytest

from fxdebug.schema.data import Verdict
from tests.render import failures
from tests.render.builder import classifier, tower
from tests.render.mistakes import detached
from tests.render.viewer.browser import installed_firefox, launched

SMALLEST_TEXT = """() => {
  const texts = document.createTreeWalker(document.body, NodeFilter.SHOW_TEXT);
  const sizes = [];
  while (texts.nextNode()) {
    const element = texts.currentNode.parentElement;
    if (!texts.currentNode.data.trim() || !element.getBoundingClientRect().width) continue;
    sizes.push(parseFloat(getComputedStyle(element).fontSize) * (element.getScreenCTM?.().a ?? 1));
  }
  return Math.min(...sizes);
}"""
IS_CUT = "box => box.scrollHeight > box.clientHeight + 2"


@pytest.fixture(scope="module", params=["chromium", "firefox"])
def shared_page(request):
    with launched(installed_firefox() if request.param == "firefox" else None) as browser:
        yield browser.new_page()


def explained(message="it broke"):
    run = classifier()
    failure = replace(run.failure, message=message, hints=("why; do this", "a hint", "a detail", "another"))
    verdict = Verdict("", "why", advice="do this", hints=("a hint",))
    return replace(run, failure=failure, verdict=verdict, training_step=1200, rank=1)


def shown_rows(viewer):
    words, texts = (viewer.page.locator(f"#header {part}:visible").all_text_contents() for part in ("dt", "dd"))
    return list(zip(words, texts, strict=True))


def test_the_header_gives_the_step_leads_with_the_cause_and_keeps_the_other_hints_a_click_away(viewer):
    viewer.open(explained())
    assert viewer.text("h1 small") == "rank 1, training step 1,200"
    brief = shown_rows(viewer)
    assert [word for word, _ in brief] == ["cause", "try", "at", "error", "hint"]
    assert brief[:2] == [("cause", "why"), ("try", "do this")]
    viewer.page.get_by_role("button", name="2 more hints").click()
    assert shown_rows(viewer) == [*brief, ("hint", "a detail"), ("hint", "another")]


def test_a_long_error_ends_in_an_ellipsis_until_all_is_asked_for(viewer):
    run = classifier()
    viewer.open(run)
    assert viewer.page.locator("#show-all").is_hidden()
    viewer.open(replace(run, failure=replace(run.failure, message="a long story " * 90)))
    error = viewer.page.locator(".is-error + dd")
    assert error.evaluate(IS_CUT) and viewer.style(error, "webkitLineClamp") == "2"
    viewer.page.get_by_role("button", name="Show all").click()
    assert not error.evaluate(IS_CUT)


@pytest.mark.parametrize(
    ("run", "width", "height"),
    [(failures.overflowing, 1280, 720), (failures.overflowing, 700, 500), (detached, 1280, 720), (explained, 700, 680)],
)
def test_the_text_is_legible_and_nothing_covers_the_red_node(viewer, run, width, height):
    viewer.page.set_viewport_size({"width": width, "height": height})
    viewer.open(run())
    assert viewer.is_in_view(viewer.page.locator(".node.failed .body"))
    canvas, legend = (viewer.page.locator(part).bounding_box() for part in ("#canvas", "#legend"))
    assert legend["y"] >= canvas["y"] + canvas["height"] - 1
    assert viewer.page.evaluate(SMALLEST_TEXT) >= 10.99
    assert viewer.page.evaluate("document.documentElement.scrollHeight") <= height


def test_reset_undoes_every_switch(viewer):
    def state():
        pressed = viewer.page.locator("[aria-pressed=true], [aria-expanded=true], .tinted")
        return pressed.evaluate_all("all => all.map(one => one.id)"), viewer.place(viewer.page.locator(".node.failed"))

    viewer.open(failures.overflowing())
    first = state()
    viewer.page.click("#tint")
    viewer.press("h", "+")
    assert state()[0] == ["tint", "stage"]
    viewer.page.click("#reset")
    assert state() == first


def test_search_click_fold_and_drag(viewer):
    viewer.open(tower(6, nan_in=3))
    assert viewer.search("layers.5.mlp")[0] == "layers.5.mlp"
    viewer.press("Enter")
    assert viewer.selected() == "mlp"
    viewer.press("f")
    red = viewer.page.locator(".node.failed")
    assert viewer.place(red) == (0, 0)
    red.hover()
    box = red.bounding_box()
    viewer.page.mouse.down()
    viewer.page.mouse.move(box["x"] + box["width"] / 2 + 50, box["y"] + box["height"] / 2)
    viewer.page.mouse.up()
    assert viewer.place(red) == pytest.approx((50, 0), abs=2)
    viewer.press("Backspace")
    viewer.page.locator(".fold.selected").click()
    assert red.count() == 1
