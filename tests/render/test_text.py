import io

import pytest

from fxdebug.render.picture.dot import to_dot, to_pydot
from fxdebug.render.picture.drawing import Drawing
from fxdebug.render.picture.run_graphviz import lay_out
from fxdebug.render.picture.svg import to_svg
from fxdebug.render.terminal import print_summary
from fxdebug.render.view.build import build_view
from fxdebug.schema.data import Frame
from fxdebug.text import visible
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
    assert Picture(to_svg(run_with(["<&" * 50_000, " ", ""]))).is_read_at_once()


@pytest.mark.parametrize("text", ODD, ids=range(len(ODD)))
def test_odd_text_stays_text_in_the_terminal(text):
    stream = io.StringIO()
    print_summary(run_with([text]), file=stream)
    assert f"fxdebug: {visible(text)} failed in {visible(text)}" in stream.getvalue()
    assert stream.getvalue().replace("\n", "").isprintable()
