"""The SVG, opened on its own in a real browser."""

import pytest

from fxdebug.render.picture.svg import to_svg
from tests.render import failures
from tests.render.builder import Builder, classifier, tower


def long_headline():
    net = Builder("A" + "VeryLongName" * 6)
    net.linear(net.input(), ".".join(["encoder_block"] * 7))
    return net.raised()


@pytest.fixture
def shown(page, tmp_path):
    def show(svg, width=1440, height=900):
        (path := tmp_path / "picture.svg").write_text(svg, encoding="utf-8")
        page.set_viewport_size({"width": width, "height": height})
        page.goto(path.as_uri())
        return page

    return show


def is_inside(box, width, height):
    return 0 <= box["x"] <= width - box["width"] and 0 <= box["y"] <= height - box["height"]


@pytest.mark.parametrize("run", [classifier, lambda: tower(24, raises_in=20), failures.overflowing, long_headline])
def test_the_whole_picture_is_inside_the_window(shown, run):
    svg = to_svg(run())
    for window in [(1920, 1080), (1440, 900), (700, 400)]:
        page = shown(svg, *window)
        assert is_inside(page.locator(".node.failed").bounding_box(), *window)
        assert all(is_inside(part.bounding_box(), *window) for part in page.locator(".history, .graph > text").all())


def test_a_long_headline_wraps(shown):
    first, second, *_ = shown(to_svg(long_headline())).locator(".graph > text").all()
    assert first.get_attribute("font-size") == second.get_attribute("font-size") == "21.00"
    assert first.bounding_box()["width"] < 1100


def test_a_view_without_the_limit_of_one_screen_is_not_shrunk(shown):
    page = shown(to_svg(tower(12), full=True))
    assert page.locator("svg").bounding_box()["height"] > 3000
    assert page.locator(".node text").first.bounding_box()["height"] >= 14
