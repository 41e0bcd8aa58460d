"""The SVG of each kind of report, opened in a real browser."""

from dataclasses import replace
from pathlib import Path

import pytest
import torch
from torch import nn

import fxdebug
from fxdebug.analysis import hangs, loaders
from fxdebug.journal import launches, reports
from fxdebug.render import wording
from fxdebug.render.picture.svg import to_svg
from fxdebug.schema.data import Frame
from fxdebug.schema.journal import Batch
from tests.passes.graphs import check, forget_alpha
from tests.render import failures
from tests.render.builder import Builder, classifier, tower
from tests.render.mistakes import detached
from tests.render.pictures import Picture
from tests.support import Apply

BATCH = Batch(("4", "5"), "5", worker=1, stack=(Frame("data.py", 9, "__getitem__", "return read(self.paths[index])"),))
MEASURE = """() => {
    const boxes = selector => [...document.querySelectorAll(selector)].map(each => each.getBoundingClientRect());
    const edge = (selector, side) => Math.max(...boxes(selector).map(box => box[side]));
    const size = text => parseFloat(getComputedStyle(text).fontSize) * text.getScreenCTM().a;
    const lead = ".headline, .moment, .source, .error, .cause, .try, .history, .node.failed";
    return {
        smallest: Math.min(...[...document.querySelectorAll("text, tspan")].map(size)),
        right: edge(lead, "right"),
        bottom: edge(lead, "bottom"),
        gutter: boxes(".graph")[0].left - edge(".header", "right"),
    };
}"""


def killed():
    (launch,), _ = launches.read(Path(__file__).parents[2] / "samples" / "journal-v1")
    return reports.of_a_death(launch)


def hang():
    (launch,), _ = launches.read(Path(__file__).parents[2] / "samples" / "journal-v1")
    process = launch.processes[0]
    return hangs.of_a_loader(replace(process, entry=replace(process.entry, batch=BATCH, waited=600)))


def loader_error():
    return loaders.report("train", BATCH, (), "FileNotFoundError", "No such file or directory: '5.wav'")


def raised_by(function):
    model = nn.Sequential(nn.Linear(4, 4), Apply(function))
    with pytest.raises(RuntimeError):
        fxdebug.checked(model, max_reports=0)(torch.ones(2, 4)).sum().backward()
    return fxdebug.last_report()


def overwritten():
    return raised_by(lambda x: x.sigmoid().mul_(2))


def out_of_memory():
    run = raised_by(lambda x: x.repeat(10**15, 1))
    assert wording.is_short_of_memory(run)
    return run


def update_error():
    net = Builder()
    net.add("step", net.parameter("weight"), target="Adam.step", shape=None)
    return replace(run := net.raised(), failure=replace(run.failure, phase="update"))


def mismatch():
    port = failures.layers()
    port[3] = nn.Tanh()
    return fxdebug.compare(failures.layers(), port, (torch.ones(2, 4),))


def broken_pass():
    return check(forget_alpha)


def wordy():
    """Three curves below a long cause, long advice and long hints."""
    run = failures.overflowing()
    cause, advice = "the learning rate of WORDY_MODEL rose " * 6, "a lower peak, or clipping " * 5
    return replace(run, verdict=replace(run.verdict, cause=cause, advice=advice, hints=(cause, cause)))


def long_names():
    net = Builder("A" + "VeryLongName" * 6)
    net.linear(net.input(), ".".join(["encoder_block"] * 7))
    return net.raised("模型 " * 300)


def deep_error():
    return tower(24, raises_in=20)


KINDS = [classifier, deep_error, overwritten, update_error, failures.bad_sample, failures.steep_gradient]
KINDS += [failures.failed_update, failures.overflowing, failures.diverging, detached, hang, killed, out_of_memory]
KINDS += [loader_error, mismatch, broken_pass, wordy, long_names]


@pytest.fixture
def shown(page, tmp_path):
    def show(svg, width=1440, height=900):
        (path := tmp_path / "picture.svg").write_text(svg, encoding="utf-8")
        page.set_viewport_size({"width": width, "height": height})
        page.goto(path.as_uri())
        return page

    return show


@pytest.mark.parametrize("make", KINDS)
def test_the_first_screen_has_the_cause_the_curves_and_the_red_node_in_legible_text(shown, make):
    run = make()
    page = shown(svg := to_svg(run))
    for width, height in (1440, 900), (1280, 720):
        page.set_viewport_size({"width": width, "height": height})
        found = page.evaluate(MEASURE)
        assert found["smallest"] >= 11 and found["gutter"] >= 0
        assert found["right"] <= width and found["bottom"] <= height
    picture = Picture(svg)
    assert len(picture.having("node", "failed")) == (run.failure.node is not None)
    whole = [" ".join([word, *text.split()]) for word, text in wording.advice(run) if word in ("cause", "try")]
    assert all(text in picture.header for text in whole)


@pytest.mark.parametrize("window", [(700, 400), (720, 450)], ids=["narrow", "at a zoom of 200%"])
def test_a_small_window_neither_shrinks_the_text_nor_puts_the_legend_on_the_graph(shown, window):
    found = shown(to_svg(failures.overflowing()), *window).evaluate(MEASURE)
    assert found["smallest"] >= 11 and found["gutter"] >= 0


def test_as_an_image_it_takes_the_width_that_the_page_gives_it(shown, tmp_path):
    page = shown(svg := to_svg(classifier()))
    (tmp_path / "page.html").write_text('<img src="picture.svg" width="632">')
    page.goto((tmp_path / "page.html").as_uri())
    root = Picture(svg).root
    expected = 632 * int(root.get("height")) / int(root.get("width"))
    assert page.locator("img").bounding_box()["height"] == pytest.approx(expected, abs=1)


def test_a_view_without_the_limit_of_one_screen_is_not_shrunk(shown):
    page = shown(to_svg(tower(12), full=True))
    assert page.locator("svg").bounding_box()["height"] > 3000
    assert page.locator(".node text").first.bounding_box()["height"] >= 14
