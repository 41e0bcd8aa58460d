"""The subgraphs of higher-order ops open, with the red node inside, and their results stay those of a plain run."""

import weakref

import pytest
import torch
from torch import nn
from torch._higher_order_ops.map import map_impl
from torch._higher_order_ops.scan import scan_op
from torch.fx.experimental.proxy_tensor import make_fx
from torch.nn.attention.flex_attention import flex_attention

import fxdebug
from tests.support import assert_identical, failure_of, line_of, node_named, red

cond, while_loop = torch.ops.higher_order.cond, torch.ops.higher_order.while_loop
ONES, TABLE = torch.ones(3), torch.arange(10.0)
ROWS = torch.arange(11.0, -1, -1)[:, None]  # the last is 0

pytestmark = pytest.mark.usefixtures("without_pictures")


def graph(function, *args):
    """As export would give it, in a fraction of the time."""
    return make_fx(function, tracing_mode="fake", _allow_non_fake_inputs=True)(*args or (ONES,))


def count_up(body, condition=lambda i, y, x: i < 12):
    """A loop over `i`, whose body gives the next `y`."""

    def loop(x):
        start = torch.zeros((), dtype=torch.int64), x.new_zeros(3)
        return while_loop(condition, lambda i, y, x: (i + 1, body(i, y, x)), start, (x,))[1]

    return loop


def branches(x):
    return cond(x.sum() > -20, lambda x: (x.sqrt() + 1,), lambda x: ((-x).log(),), (x,))[0] + 2


def scanned(x):
    return scan_op(lambda total, row: [total + row.sqrt(), total * 2], [x.new_zeros(3)], [x + ROWS], ())[0]


def mapped(x):
    return map_impl(lambda row: [row.sqrt()], [x + ROWS], [])[0]


looped = count_up(lambda i, y, x: y + (x + 11 - i).sqrt())
nested = count_up(lambda i, y, x: y + cond(i > 9, lambda x: (x.sqrt(),), lambda x: (x + 1,), (x,))[0])

# Each function, with where sqrt first meets a negative number for an x of -1.5, and where it meets 0 for an x of 0
PLACES = {
    "cond": (branches, "cond.true_branch", "cond.true_branch"),
    "while_loop": (looped, "while_loop.body[10]", "while_loop.body[11]"),
    "scan": (scanned, "scan.combine_fn[10]", "scan.combine_fn[11]"),
    "map": (mapped, "map.body[10]", "map.body[11]"),
    "nested": (nested, "while_loop.body[10].cond.true_branch", "while_loop.body[11].cond.true_branch"),
}


@pytest.fixture(scope="module", params=PLACES)
def case(request):
    function, *places = PLACES[request.param]
    return graph(function), *places


def test_a_nan_is_red_where_it_was_born(case):
    module, place, _ = case
    for report in (fxdebug.record(module, (-1.5 * ONES,)), failure_of(fxdebug.Interpreter(module).run, -1.5 * ONES)):
        assert (red(report).target, red(report).module) == ("aten.sqrt.default", place)


def test_a_bad_gradient_is_red_where_it_was_born(case):
    module, _, place = case
    report = failure_of(fxdebug.Interpreter(module).run(torch.zeros(3, requires_grad=True)).sum().backward)
    assert (red(report).target, red(report).module, report.failure.phase) == ("aten.sqrt.default", place, "backward")


def test_a_healthy_run_is_that_of_a_plain_call(case, reports):
    def step(call):
        x = torch.tensor([0.3, 1.0, 2.0], requires_grad=True)
        output = call(x)
        return output, torch.autograd.grad(output.square().sum(), x)

    assert_identical(step(fxdebug.Interpreter(case[0]).run), step(case[0]))
    assert not reports.exists()


def test_a_nan_in_the_untaken_branch_is_no_alarm():
    report = fxdebug.record(graph(branches), (-9 * ONES,))
    assert report.failure is None and not report.lints
    assert {node.module for node in report.nodes} == {"", "cond.false_branch"}


def test_a_subgraphs_node_leaves_its_name_to_the_outer_one():
    report = fxdebug.record(graph(branches), (ONES,))
    assert node_named(report, "add").module == ""
    assert [node.module for node in report.nodes if node.label == "add"] == ["cond.true_branch"]


def test_each_result_has_its_own_origin():
    def both(x):
        return (x - 9).sqrt(), x.nan_to_num(-1).log()

    module = graph(lambda x: cond(x[0] > 0, both, lambda x: (x + 1, x + 2), (x,))[1])
    assert fxdebug.record(module, (ONES,)).failure is None
    assert red(fxdebug.record(module, (torch.tensor([1, 1, torch.nan]),))).name == "log"


def test_a_nan_that_a_late_row_brings_in_is_the_inputs():
    rows = torch.ones(12, 3)
    rows[11] = torch.nan
    assert red(fxdebug.record(graph(lambda x: map_impl(lambda row: [row * 2], [x], []), rows), (rows,))).kind == "input"


@pytest.mark.parametrize(
    ("function", "place"),
    [
        (count_up(lambda i, y, x: y + x[i.view(1)]), "while_loop.body[10]"),
        (count_up(lambda i, y, x: y + 1, lambda i, y, x: x[i.view(1)].sum() < 99), "while_loop.condition[10]"),
        (lambda x: cond(x[0] > 0, lambda x: (x + 1,), lambda x: (x[x.long() + 9],), (x,)), "cond.false_branch"),
    ],
)
def test_an_exception_is_red_where_it_was_raised(function, place):
    module = graph(function, TABLE)
    with pytest.raises(IndexError) as plain:
        module(TABLE)
    report = failure_of(fxdebug.checked(module), TABLE, error=IndexError)
    assert (red(report).function, red(report).module, report.failure.message) == ("index", place, str(plain.value))
    assert not node_named(report, place.partition(".")[0]).ran


def test_a_masked_nan_in_an_earlier_iteration_is_not_blamed():
    def stacked(rows, keep):
        return torch.where(keep, map_impl(lambda row: [row.log()], [rows], [])[0], 0)

    def carried(rows, keep):
        total = scan_op(lambda total, row: [total + row.log(), total * 2], [rows.new_zeros(2)], [rows], ())[0]
        return torch.where(keep.all(0), total, 0)

    for function in (stacked, carried):
        module = graph(function, torch.ones(12, 2), torch.ones(12, 2, dtype=torch.bool))
        for masked in (2, 9):
            rows = torch.ones(12, 2)
            rows[masked, 0] = -1
            keep = rows > 0
            assert fxdebug.record(module, (rows, keep)).failure is None
            rows[masked + 1, 1] = -5
            report = fxdebug.record(module, (rows, keep))
            assert red(report).module.endswith(f"[{masked + 1}]") and not report.failure.candidates


def test_the_iterations_long_before_a_failure_are_not_related():
    report = fxdebug.record(graph(looped), (-1.5 * ONES,))
    assert "while_loop.body[7]" not in {node_named(report, name).module for name in report.failure.related}


def test_a_long_loop_leaves_a_short_tape():
    module = graph(count_up(lambda i, y, x: y + x, lambda i, y, x: i < x[0]))
    assert len(fxdebug.record(module, (500 * ONES,)).nodes) == len(fxdebug.record(module, (10 * ONES,)).nodes)


def test_an_iteration_that_is_run_again_draws_nothing_more():
    def seeded(call):
        torch.manual_seed(0)
        return call(-1.5 * ONES), torch.rand(1)

    module = graph(count_up(lambda i, y, x: torch.cat([(x[:1] + 11 - i).log(), torch.rand_like(y[1:]) + y[1:]])))
    assert_identical(seeded(fxdebug.Interpreter(module, on_nonfinite="warn").run), seeded(module))
    assert red().module == "while_loop.body[11]"  # which overwrites the NaN of the one before


def test_an_operand_is_freed_at_once():
    run, x = fxdebug.Interpreter(graph(branches)).run, ONES + 1
    operand = weakref.ref(x)
    with torch.no_grad():
        run(x)
    del x
    assert operand() is None


def test_a_difference_is_red_inside_the_branch():
    changed = graph(branches)
    changed.true_graph_0.graph.find_nodes(op="call_function", target=torch.ops.aten.sqrt.default)[
        0
    ].target = torch.ops.aten.exp.default
    changed.true_graph_0.recompile()
    assert fxdebug.compare(graph(branches), graph(branches), (2 * ONES,)).failure is None
    node = red(fxdebug.compare(graph(branches), changed, (2 * ONES,)))
    assert (node.function, node.module) == ("exp", "cond.true_branch")


def test_a_recorded_eager_branch_gives_a_gradient_to_what_it_closes_over():
    weight = nn.Parameter(torch.zeros(3))

    def model(x):
        return torch.cond(x.sum() > 0, lambda x: (x * weight).sqrt(), lambda x: x + 1, (x,))

    report = fxdebug.record(model, (ONES,), backward=True)
    assert (red(report).function, red(report).module, report.failure.phase) == ("sqrt", "cond.true_branch", "backward")
    assert fxdebug.record(model, (-ONES,), backward=True).failure is None


class Attention(nn.Module):
    def forward(self, query, shift):
        with torch.no_grad():
            shift = shift.sqrt() - 1
        return flex_attention(query, query, query, score_mod=lambda score, b, h, i, j: score + (j + shift).log())


@pytest.mark.filterwarnings("ignore:flex_attention called without")
def test_an_exported_score_mod_and_block_are_clusters_with_the_users_line():
    query = torch.ones(1, 1, 4, 16)
    module = torch.export.export(Attention(), (query, torch.tensor(4.0))).module()
    assert fxdebug.record(module, (query, torch.tensor(1.0))).failure is None  # log(0) is a mask
    report = fxdebug.record(module, (query, torch.tensor(0.25)))
    assert (report.name, red(report).name, red(report).module) == ("Attention", "log", "flex_attention.score_mod")
    assert "score_mod=" in line_of(red(report)) and "log = torch.ops.aten.log" in report.summary()
    assert "score_mod" in [info.label for info in report.modules]
    node = red(fxdebug.record(module, (query, torch.tensor(-1.0))))
    assert (node.target, node.module, line_of(node)) == ("aten.sqrt.default", "no_grad", "shift = shift.sqrt() - 1")
