import re
from dataclasses import replace

import pytest

from fxdebug.render.picture.svg import to_svg
from fxdebug.schema.data import BadValues, Failure, Frame, Lint, Run
from tests.render.builder import Builder, classifier, tensor, tower, unrolled
from tests.render.engines import engine  # noqa: F401
from tests.render.pictures import SVG, Picture, bold_in, text_of, tooltip_of

both_engines = pytest.mark.usefixtures("engine")


@both_engines
def test_the_red_node_shows_its_inputs_and_the_error_in_white():
    red = Picture(to_svg(classifier())).red
    assert "input f32[8,1568]" in text_of(red)
    assert "mat1 and mat2 shapes" in text_of(red)
    assert {each.get("fill") for each in red.iter(f"{SVG}text")} == {"#ffffff"}


@both_engines
def test_the_header_says_what_failed_where_and_why():
    header = Picture(to_svg(classifier())).header
    assert "Classifier failed in head.fc (Linear), forward pass" in header
    assert "net.py:31 return self.fc(features)" in header
    assert "cause head.fc expects 784 features" in header
    assert "× failed" in header


@both_engines
def test_edges_into_the_red_node_have_the_disagreeing_dimensions_in_bold():
    edges = Picture(to_svg(classifier())).having("edge")
    labels = {text_of(edge): bold_in(edge) for edge in edges if text_of(edge)}
    assert labels == {"1: f32[8,1568]": ["1568"], "2: f32[10,784]": ["784"]}


@both_engines
def test_every_box_has_a_tooltip_with_a_file_and_line():
    run = tower(12, nan_in=3)
    bare = tuple(node if node.kind == "op" else replace(node, stack=()) for node in run.nodes)
    picture = Picture(to_svg(replace(run, nodes=bare)))
    assert all(re.search(r"net\.py:\d+", tooltip_of(box)) for box in picture.having("node"))
    assert "x = log(x)" in tooltip_of(picture.red)
    assert "module layers.3.mlp" in tooltip_of(picture.red)


@both_engines
def test_a_repeat_of_the_run_gives_the_same_bytes():
    again = replace(tower(12, nan_in=3), step=7, time="2001-02-03T04:05:06Z")
    assert to_svg(tower(12, nan_in=3)) == to_svg(again)


def test_modules_are_nested_clusters():
    clusters = Picture(to_svg(tower(8, raises_in=4))).having("cluster")
    assert [text_of(cluster) for cluster in clusters] == ["layers.4 Block", "mlp MLP", "down Linear"]


def test_the_nan_path_is_marked_through_a_fold():
    picture = Picture(to_svg(tower(24, nan_in=3)))
    (fold,) = picture.having("node", "folded", "path")
    assert "NaN · 160 nodes" in text_of(fold)
    assert picture.having("edge", "path")


def test_looks_differ_by_more_than_colour():
    picture = Picture(to_svg(replace(run := tower(1, nan_in=0), failure=replace(run.failure, related=("mul",)))))
    outlines = [picture.having("node", name)[-1].find(f"{SVG}path") for name in ("failed", "related", "healthy")]
    outlines.append(picture.box("output").find(f"{SVG}path"))
    assert len({(each.get("stroke-width"), each.get("stroke-dasharray")) for each in outlines}) == 4


def test_a_healthy_run_and_an_unknown_node_have_nothing_red():
    unknown = replace(classifier(), failure=replace(classifier().failure, node=None))
    for run, words in ((tower(3), "ran without a failure"), (unknown, "at an unknown node")):
        picture = Picture(to_svg(run))
        assert not picture.having("failed")
        assert words in picture.header


@both_engines
def test_a_report_with_no_nodes_still_gives_its_error():
    failure = Failure("exception", "forward", None, (), "TypeError", "missing argument", ())
    assert "TypeError: missing argument" in Picture(to_svg(Run("Net", failure, ()))).header


def test_nodes_that_never_ran_are_greyed():
    net = Builder()
    red = net.add("view", net.input(), shape=None)
    net.output(net.add("relu", red, shape=None, ran=False), shape=None, ran=False)
    picture = Picture(to_svg(net.raised(node=red)))
    assert [text_of(box) for box in picture.having("node", "skipped")] == ["relu", "output"]


def test_a_lint_is_a_warning_on_its_node():
    picture = Picture(to_svg(replace(tower(1), lints=(Lint("dead", "log", "its result is never used"),))))
    (box,) = picture.having("node", "warning")
    assert "warning: its result is never used" in text_of(box)


def backward_failure():
    net = Builder()
    bad = (tensor(2, 8, flag="nan"),)
    weight = net.parameter("scale", gradients=bad)
    scaled = net.add("mul", net.input(), weight, gradients=bad)
    root = net.add("sqrt", scaled, gradients=(tensor(2, 8),))
    net.output(root)
    failure = Failure("nonfinite", "backward", root, (), "NonFiniteError", "NaN", (), path=(root, scaled, weight))
    return net.run(replace(failure, bad_values=BadValues(3, 16, ((0, 2),))))


def test_a_backward_failure_shows_the_gradients_down_to_the_leaf():
    picture = Picture(to_svg(backward_failure()))
    assert "3 of 16 gradient values are not finite" in text_of(picture.red)
    assert "grad f32[2,8] NaN" in text_of(picture.box("scale"))
    assert len(picture.having("edge", "path")) == 2


def test_the_backward_view_greys_what_got_no_gradient():
    picture = Picture(to_svg(backward_failure(), backward=True))
    assert picture.box("x input") in picture.having("skipped")
    assert "arrows follow the gradient" in picture.header


def test_an_op_that_raised_in_the_backward_pass_is_not_shown_to_send_a_gradient():
    net, arrived = Builder(), {"gradients": (tensor(2, 8, flag="nan"),)}
    x = net.add("relu", net.input(), **arrived)  # from the residual connection
    gate = net.add("sigmoid", x, **arrived)
    net.output(net.add("add", gate, x, **arrived))
    raised = Failure("exception", "backward", gate, (), "RuntimeError", "modified by an inplace operation", ())
    for failure, is_sent in ((raised, False), (replace(raised, kind="nonfinite"), True)):
        picture = Picture(to_svg(net.run(failure), backward=True))
        (edge,) = (edge for edge in picture.having("edge") if "f32[2,8]" in text_of(edge))
        assert (edge.find(f"{SVG}polygon") is not None) == is_sent  # the arrow's head
        assert ("in f32[2,8] NaN grad" in text_of(picture.red)) == is_sent


def test_the_header_gives_the_training_step_and_the_rank():
    run = replace(classifier(), training_step=1200, rank=1, world_size=4)
    assert "rank 1 of 4, training step 1,200" in Picture(to_svg(run)).header


@pytest.mark.parametrize("message", ["a long error " * 90, "line\n" * 30, "x" * 2000], ids=len)
def test_an_error_that_is_cut_ends_in_an_ellipsis(message):
    picture = Picture(to_svg(replace(run := classifier(), failure=replace(run.failure, message=message))))
    assert text_of(picture.having("error")[0]).endswith("…")
    assert text_of(picture.red).endswith("…")
    assert "…" not in Picture(to_svg(run)).header


def test_pieces_are_told_apart_and_say_where_the_split_was_made():
    net = Builder()
    frame = Frame("attention.py", 7, "forward", "q, k = x.chunk(2)")
    split = net.add("chunk", net.input(), outputs=(tensor(2, 4),) * 2, stack=(frame,))
    net.add("matmul", *(net.add("getitem", split, kind="piece", piece=n, label="qk"[n]) for n in (0, 1)))
    piece = Picture(to_svg(net.run())).box("k piece 1")
    assert "split at attention.py:7" in tooltip_of(piece)


def annotated(attributes):
    net = Builder()
    net.module("enc", "Encoder", label="the encoder", description="reads it", attributes=attributes)
    x = net.add("relu", net.input(), module="enc", label="hidden", description="after it", attributes=attributes)
    net.add("view", x, attributes=attributes)
    return Picture(to_svg(net.raised()))


@both_engines
def test_the_users_names_styles_and_tooltips_are_used_but_red_stays_red():
    picture = annotated({"fillcolor": "#00ff00", "shape": "ellipse", "tooltip": "my own"})
    box, (cluster,) = picture.box("hidden"), picture.having("cluster")
    assert (box.find(f"{SVG}ellipse").get("fill"), tooltip_of(box)) == ("#00ff00", "my own")
    assert "after it" in text_of(box)
    assert (text_of(cluster), tooltip_of(cluster)) == ("the encoder Encoder\nreads it", "my own")
    assert picture.red.find(f"{SVG}path").get("fill") == "#c62828"


@both_engines
def test_attributes_can_only_restyle(tmp_path):
    (tmp_path / "own.svg").write_text('<svg xmlns="http://www.w3.org/2000/svg" width="9pt" height="9pt"/>')
    attributes = dict.fromkeys(("image", "shapefile", "URL", "href", "fontname"), str(tmp_path / "own.svg"))
    attributes |= {"id": "own", "class": "failed", "color": 'red" onclick="own', "label": "<<B>bold</B>>"}
    picture = annotated(attributes)
    assert "<<B>bold</B>>" in text_of(picture.red)
    assert not any("own" in value for each in picture.root.iter() for value in each.attrib.values())
    assert not {f"{SVG}a", f"{SVG}image"} & {each.tag for each in picture.root.iter()}


def scattered():
    """Five related nodes and the red one, each ten modules deep in a branch of its own."""
    net, ends = Builder(), []
    x = net.input()
    for path in "abcdef":
        for _ in range(10):
            net.module(path, "Wrap")
            x, path = net.add("relu", net.add("mul", x, module=path), module=path), f"{path}.m"
        ends.append(x)
    return net.raised("a long message " * 50, related=tuple(ends[:-1]), hints=("a long hint " * 50,) * 3)


@both_engines
@pytest.mark.parametrize("make", [scattered, lambda: unrolled(2000), lambda: tower(24, nan_in=3)])
def test_the_red_node_is_readable_on_one_screen(make):
    assert Picture(to_svg(make())).is_read_at_once()


def test_related_nodes_are_folded_only_when_the_red_node_has_no_room_otherwise():
    net = Builder()
    chain = [net.input()]
    for _ in range(40):
        chain.append(net.add("relu", chain[-1], description="a few words " * 9 if len(chain) % 7 == 0 else ""))
    crowded, roomy = (Picture(to_svg(net.raised(related=tuple(chain[7:36:step])))) for step in (7, 28))
    assert crowded.is_read_at_once() and roomy.is_read_at_once()
    assert 0 < len(crowded.having("related")) < 5 and len(roomy.having("related")) == 2


def test_far_uses_of_one_tensor_get_local_stubs_in_a_large_picture():
    picture = Picture(to_svg(tower(40), full=True))
    assert {text_of(stub) for stub in picture.having("stub")} == {"from mask"}
