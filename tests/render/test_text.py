import io
import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

from fxdebug.render.dot import to_dot, to_pydot
from fxdebug.render.drawing import Drawing
from fxdebug.render.layout import lay_out
from fxdebug.render.svg import to_svg
from fxdebug.render.terminal import print_summary
from fxdebug.render.text import file_stem, visible
from fxdebug.render.view import build_view
from fxdebug.schema.data import Frame
from tests.render.builder import Builder
from tests.render.engines import engine  # noqa: F401
from tests.render.pictures import Picture, text_of, tooltip_of

ODD = [
    *(
        "a\"b'c",
        '"',
        "\\",
        "\\N \\G \\n \\\\",
        'x\\"',
        "<b>x</b>",
        "<x>",
        "a:b:c",
        "{a|b}",
        "]",
        "]]>",
        "--> <!--",
    ),
    *("&", "&amp; &lt; &#0; &nope;", "[red]x[/red]", "[/]", ":smile:", "%s {0}", "graph", "</text></g>"),
    *("\x00\x07\x1b[31m\x7f\x85", "a\nb", "\ud800", "\uffff", "\u202eabc", "模型", "модель", "مدل", "🔥"),
]


def run_with(texts):
    net = Builder(texts[0])
    x = net.input()
    for text in texts:
        net.module(text, text, description=text)
        x = net.add("op", x, module=text, label=text, stack=(Frame(text, 1, text, text, (0, 1)),))
    return net.raised(texts[0], hints=tuple(texts[:1]))


@pytest.mark.usefixtures("engine")
def test_odd_text_stays_text_in_the_svg():
    picture = Picture(to_svg(run_with(ODD), full=True))
    for text, box in zip(ODD, picture.having("node")[1:], strict=True):
        assert visible(text) in text_of(box).splitlines()[0]
        assert f"{visible(text)}:1" in tooltip_of(box)
    assert len(picture.having("cluster")) == len(ODD)


@pytest.mark.usefixtures("engine")
@pytest.mark.parametrize("write", [lambda view: to_dot(Drawing(view)), lambda view: to_pydot(view).to_string()])
def test_odd_text_stays_text_in_dot_that_people_draw_themselves(write):
    picture = Picture(lay_out(write(build_view(run_with(ODD), full=True)), "svg", 60).decode())
    tooltips = [each.get("{http://www.w3.org/1999/xlink}title", "") for each in picture.root.iter()]
    assert [text for text in ODD if not any(f"{visible(text)}:1" in tip for tip in tooltips)] == []


@pytest.mark.usefixtures("engine")
def test_very_long_and_empty_text_is_drawn():
    assert Picture(to_svg(run_with(["<&" * 50_000, " ", ""]))).red_pixels() >= 9


@pytest.mark.parametrize("text", ODD, ids=range(len(ODD)))
def test_odd_text_stays_text_in_the_terminal(text):
    stream = io.StringIO()
    print_summary(run_with([text]), file=stream)
    assert f"fxdebug: {visible(text)} failed in {visible(text)}" in stream.getvalue()
    assert stream.getvalue().replace("\n", "").isprintable()


@given(st.text(st.characters(exclude_categories=()), max_size=300) | st.text("./\\: a-", max_size=8))
def test_any_name_gives_a_plain_file_name(name):
    stem = file_stem(name)
    assert 0 < len(stem.encode()) <= 121
    assert not re.search(r'^[.-]|\.\.|[/\\:*?"<>|\s\x00-\x1f]', stem)


@pytest.mark.parametrize(
    ("name", "stem"),
    [
        ("Net", "Net"),
        ("_Net", "_Net"),
        ("v1.2", "v1.2"),
        ("模型", "模型"),
        ("<lambda>", "lambda"),
        ("con", "_con"),
    ],
)
def test_ordinary_names_are_kept(name, stem):
    assert file_stem(name) == stem
