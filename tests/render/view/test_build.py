from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fxdebug.render.view.build import Group, Leaf, build_view, collapse, views, walk
from fxdebug.render.view.repeats import FAN_OUT
from fxdebug.schema.data import Failure, Lint, Operand
from tests.render.builder import Builder, classifier, tensor, tower, unrolled


def boxes(run, **options):
    return {box.title: box for box in collapse(build_view(run, **options)).boxes}


def test_like_layers_before_the_failure_fold_into_one_counted_box():
    run = tower(32, raises_in=11)
    fold = boxes(run)["layers 0–10, ×11"]
    assert fold.count == sum(n.module.startswith("layers.") and ".11" not in n.module for n in run.nodes)
    assert fold.outputs == (tensor(2, 8),)


def attention(angles_from_v=False):
    """As in Llama, the ops that turn `v` are followed at once by those that prepare `cos` and `sin`."""
    net = Builder()
    x, angles = net.input(), net.input("angles")
    for number in range(45):
        x = net.linear(x, f"layers.{number}")
    v = net.add("transpose", net.add("view", net.add("neg", projected := net.linear(x, "v_proj"))), label="v")
    source = projected if angles_from_v else angles
    cos, sin = (net.add("unsqueeze", source, label=label) for label in ("cos", "sin"))
    net.add("attend", net.add("exp", net.add("stack", v, cos, sin)), shape=None)
    return net.raised(related=(projected, "stack"))


@pytest.mark.parametrize("angles_from_v", [False, True])
def test_a_fold_joins_only_ops_that_feed_each_other_or_share_a_source(angles_from_v):
    *usual, _ = views(attention(angles_from_v))  # the very last has the red node alone
    folds = [box for view in usual for box in collapse(view).boxes if isinstance(box, Group)]
    held = [{item.title for item in walk(fold)} for fold in folds]
    assert any({"v", "cos"} <= titles and "stack" not in titles for titles in held) == angles_from_v
    assert any({"cos", "sin"} <= titles and "stack" not in titles for titles in held)


def test_a_small_model_is_shown_whole():
    assert all(isinstance(box, Leaf) for box in boxes(tower(1)).values())


def test_parameters_sit_inside_their_user_except_the_red_nodes():
    shown = boxes(tower(8, raises_in=4))
    assert [node.target for node in shown["embed"].parameters] == ["embed.weight"]
    assert shown["layers.4.mlp.down.weight"].role == "operand"


def test_a_shared_weight_is_drawn_by_the_call_that_failed():
    net = Builder()
    x, weight = net.input(), net.parameter("cell.weight")
    for _ in range(100):
        x = net.add("linear", net.add("relu", x), weight, module="cell")
    view = build_view(net.raised())
    (call,) = [group for group in view.groups.values() if group.open and group.module]
    assert [leaf.title for leaf in call.children] == ["cell.weight", "linear_99"]


def test_plumbing_is_bridged_and_the_edge_keeps_the_shape_that_arrives():
    net = Builder()
    net.add("relu", net.add("getitem", net.add("contiguous", net.input()), shape=(8,)))
    view = build_view(net.run())
    assert [leaf.title for leaf in view.leaves.values()] == ["x", "relu"]
    assert [edge.tensor for edge in view.edges] == [tensor(8)]
    assert view.homes["getitem"] == view.homes["x"]


def test_plumbing_that_feeds_the_red_node_is_shown():
    net = Builder()
    net.add("relu", net.add("getitem", net.input()))
    assert "getitem" in boxes(net.raised())


def test_edges_into_a_node_with_several_inputs_keep_their_order():
    net = Builder()
    a, b = net.input("a"), net.input("b")
    net.add("where", b, a, b)
    view = build_view(net.run())
    order = [(view.leaves[edge.source].title, edge.position) for edge in collapse(view).edges]
    assert order == [("b", 1), ("a", 2), ("b", 3)]


def test_edges_into_the_red_node_carry_the_dimensions_that_disagree():
    view = build_view(classifier())
    into_red = [(edge.role, edge.dims) for edge in view.edges if edge.target == view.failed.id]
    assert into_red == [("input", (1,)), ("weight", (1,))]


def test_among_thousands_of_operands_the_one_that_disagrees_is_shown():
    net = Builder()
    parts = [net.add("relu", net.input()) for _ in range(1000)]
    net.add("stack", *parts)
    shown = boxes(net.raised(operands=(Operand("tensors[700]", parts[700], (0,)),)))
    assert parts[700] in shown
    assert len(shown) < 30


def test_a_long_nan_path_folds_and_stays_marked():
    shown = boxes(tower(24, nan_in=3))
    assert (shown["layers 4–23, ×20"].on_path, shown["layers 4–23, ×20"].flag) == (True, "nan")
    assert (shown["layers 0–2, ×3"].on_path, shown["layers 0–2, ×3"].flag) == (False, None)
    assert shown["output"].on_path


def test_an_unrolled_loop_folds_and_unfolds_a_little_at_a_time():
    view = build_view(unrolled(2000))
    assert len(collapse(view).boxes) < 20
    assert any(group.title.startswith("loop, ×1,99") for group in view.groups.values())
    assert max(len(group.children) for group in view.groups.values()) <= FAN_OUT


def test_modules_nested_thousands_deep_need_no_deep_recursion():
    net = Builder()
    x, path = net.input(), "m"
    for _ in range(1500):
        net.module(path, "Wrap")
        x, path = net.add("relu", x, module=path), f"{path}.m"
    view = build_view(net.raised())
    assert view.failed in collapse(view).boxes


def test_depth_opens_modules_down_to_that_level():
    assert isinstance(boxes(tower(4), depth=0)["layers.2"], Group)
    assert isinstance(boxes(tower(4), depth=1)["mlp"], Group)
    assert "log_2" in boxes(tower(4), depth=2)


def test_depth_never_hides_the_red_node():
    assert any(getattr(box, "role", "") == "failed" for box in boxes(tower(4, raises_in=2), depth=0).values())


def test_focus_opens_one_module_and_keeps_the_failure():
    shown = boxes(tower(32, raises_in=20), focus="layers.5")
    assert {"log_5", "log_20", "layers 0–4, ×5"} <= set(shown)
    assert "log_6" not in shown


def test_an_unknown_focus_suggests_a_module():
    with pytest.raises(ValueError, match=r"no module 'layer\.1' .* did you mean 'layers\.1'"):
        build_view(tower(4), focus="layer.1")


def test_full_shows_every_op():
    run = tower(30)
    shown = {box.node.name for box in collapse(build_view(run, full=True)).boxes}
    assert shown == {node.name for node in run.nodes if node.kind != "parameter"}


def test_a_lint_deep_in_a_healthy_model_is_shown():
    shown = boxes(replace(tower(24), lints=(Lint("dead", "log_9", "its result is never used"),)))
    assert shown["log_9"].lints


def test_collapse_follows_the_viewers_own_open_groups():
    view = build_view(tower(24))
    assert len(collapse(view, set(view.groups)).boxes) == len(view.leaves)
    assert list(collapse(view, set()).boxes) == view.root.children


@st.composite
def random_runs(draw):
    random, net = draw(st.randoms(use_true_random=True)), Builder()
    random.seed(draw(st.integers(0, 10**6)))
    names, module = [net.input()], ""
    paths = ["", "a", "a.b", "a.b.c", "a.d", "e.0", "e.1", "e.2"]
    for path in paths[1:]:
        net.module(path, "Block")
    for number in range(draw(st.integers(1, 150))):
        module = random.choice(paths) if random.random() < 0.3 else module
        if random.random() < 0.15:
            names.append(net.parameter(f"{random.choice(paths[1:])}.w{number}"))
        inputs = [random.choice(names[-4:] if random.random() < 0.8 else names) for _ in range(random.randint(0, 3))]
        names.append(net.add(random.choice(["add", "getitem", "relu"]), *inputs, module=module))
    related = tuple(random.sample(names, 2))
    failure = Failure("exception", "forward", random.choice([*names, None]), related, "E", "", ())
    return net.run(random.choice([failure, failure, None]))


@settings(max_examples=150)
@given(random_runs(), st.sampled_from([{}, {}, {"depth": 1}, {"full": True}]))
def test_every_view_holds_each_leaf_once_and_shows_what_matters(run, options):
    for view in views(run, **options):
        assert [item for item in walk(view.root) if isinstance(item, Leaf)] == list(view.leaves.values())
        visible = collapse(view)
        places = {box.id: index for index, box in enumerate(visible.boxes)}
        assert all(places[edge.source] < places[edge.target] for edge in visible.edges)
        assert sum(box.count for box in visible.boxes if isinstance(box, Group)) <= len(run.nodes)
        if run.failure:
            names = {box.node.name for box in visible.boxes if isinstance(box, Leaf)}
            related = () if view.is_a_last_resort else run.failure.related
            assert {run.failure.node, *related} - {None} <= names
