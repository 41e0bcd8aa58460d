import copy
import gc
import math
import warnings
import weakref
from unittest import mock

import pytest
import torch
from torch import nn
from torch._dynamo.utils import counters
from torch.fx.experimental.proxy_tensor import make_fx

import fxdebug
from fxdebug.capture.context import thread
from fxdebug.capture.nonfinite import positions
from fxdebug.checking import step_recorders
from tests.jobs import mlp, regress
from tests.support import (
    Apply,
    around,
    assert_identical,
    line_of,
    loaded,
    needs_torchscript,
    program,
    red,
    related,
    said,
)

pytestmark = pytest.mark.usefixtures("without_pictures")

X = torch.linspace(-1, 1, 12).view(3, 4)
ONE_BAD_ROW = X.index_fill(0, torch.tensor([2]), math.nan)


def steep(x):
    return (x * 0).sqrt()


def compiled(model):
    torch.compiler.reset()
    return torch.compile(model, backend="aot_eager")


def test_the_loss_and_the_ops_before_the_model_are_in_the_graph(reports):
    model = mlp()
    with program():
        regress(model, torch.optim.SGD(model.parameters(), 0.01), 3)
        torch.zeros(7).cos()  # this has no part in the failure
        weight = X[:, :1] * 0 / 0
        (model(X.abs()) * weight).mean().backward()
    (report,) = loaded(reports)
    assert (report.name, report.training_step, report.step) == ("Sequential", 4, 4)
    assert line_of(red(report)) == "weight = X[:, :1] * 0 / 0"
    functions = {node.function for node in report.nodes}
    assert {"abs", "tanh", "mean"} <= functions and "cos" not in functions


def test_a_nan_from_the_set_up_is_traced_to_its_origin_many_steps_later(reports):
    with program():
        table = torch.tensor([1.0, 0.0]) / torch.tensor([1.0, 0.0])
        model = mlp()
        for step in range(30):
            (model(X).sum() * table[step // 25]).backward()
    assert [line_of(red(report))[:7] for report in loaded(reports)] == ["table ="]


@pytest.mark.parametrize(
    "sample", [lambda p: torch.multinomial(p.softmax(-1), 1), lambda p: torch.distributions.Normal(p, 1)]
)
def test_a_sampler_that_refuses_a_nan_gets_one_report_with_the_origin_and_its_cause(sample, reports):
    with pytest.raises((RuntimeError, ValueError)), program():
        sample(around(lambda x: (x - 9).log())(X))
    (report,) = loaded(reports)
    assert report.failure.kind == "exception" and "log" in [node.function for node in related(report)]
    assert "log needs values above 0" in said(report)


@pytest.mark.parametrize(
    "fail",
    [lambda x: x.view(5), lambda x: nn.functional.mse_loss(x, x.T), lambda x: [x].pop(2), lambda x: x.sum().backward()],
)
@pytest.mark.parametrize("mode", ["trace", "guard"])
@pytest.mark.filterwarnings("ignore:Using a target size")
def test_an_uncaught_exception_that_involves_tensors_gets_a_report(fail, mode, reports):
    with pytest.raises((RuntimeError, IndexError)) as caught, program(mode=mode):
        fail(X)
    assert [report.failure.message for report in loaded(reports)] == [str(caught.value)]


def test_an_error_in_a_late_backward_pass_of_a_guarded_model_has_its_node(reports):
    class Fragile(torch.autograd.Function):
        is_broken = False

        @staticmethod
        def forward(ctx, x):
            return x.clone()

        @staticmethod
        def backward(ctx, gradient):
            return gradient.view(-7) if Fragile.is_broken else gradient

    model = around(lambda x: Fragile.apply(x))
    with pytest.raises(RuntimeError), program():
        for step in range(30):
            Fragile.is_broken = step == 25
            model(X).square().mean().backward()
    (report,) = loaded(reports)
    assert report.failure.phase == "backward" and "Fragile.apply" in line_of(red(report))


@pytest.mark.parametrize("mistake", ["folder", "file", "flag", "exit"])
def test_a_missing_file_or_a_bad_flag_gets_none(mistake, reports, tmp_path):
    with pytest.raises((OSError, RuntimeError, ValueError, SystemExit)), program():
        result = mlp()(X)
        if mistake == "folder":
            torch.save(result, tmp_path / "absent" / "result.pt")
        if mistake == "file":
            result = torch.load(tmp_path / "tensor.pt")
        if mistake == "flag":
            float("--lr")
        raise SystemExit(2)
    assert not reports.exists()


def test_an_exception_between_the_calls_that_the_program_catches_gets_none(reports):
    with program(), pytest.raises(RuntimeError):
        X.view(5)
    assert not reports.exists()


@pytest.mark.parametrize("wrap", [lambda model: model, compiled], ids=["traced", "compiled"])
@pytest.mark.parametrize(
    ("use", "counts"),
    [
        (lambda y: y[:2].sum().item(), False),
        (lambda y: torch.where(y.isnan(), 0, y).sum().item(), False),
        (lambda y: y.nan_to_num_().tolist(), False),
        (lambda y: y.mean().item(), True),
        (lambda y: y.argmax(), True),
        (lambda y: None, True),
    ],
)
def test_a_models_nan_counts_unless_the_caller_masks_it(wrap, use, counts, reports):
    model = wrap(around(lambda x: x * (torch.arange(3.0)[:, None] - 1.5).neg().sqrt()))
    with program(), torch.no_grad():
        for _ in range(3):
            use(model(X))
    assert [(red(report).function, red(report).module) for report in loaded(reports)] == [("sqrt", "1")] * counts


@pytest.mark.parametrize(("used", "counts"), [(0, False), (1, True)])
def test_a_result_that_the_caller_passes_over_does_not_count(used, counts, reports):
    with program():
        Apply(lambda x: (x, x.log()))(X)[used].sum().item()
    assert len(loaded(reports)) == counts


def test_a_nan_metric_is_silent(reports):
    precision = Apply(lambda hits: (hits & hits).sum() / hits.sum())
    with program():
        (X * 0 / 0).mean().item()
        precision(mlp()(X) > 9).item()
    assert not reports.exists()


@pytest.mark.parametrize("stop", [SystemExit(1), ValueError("stopping")])
@pytest.mark.parametrize(("shift", "fails"), [(-9, True), (9, False)])
def test_a_program_that_stops_itself_on_its_loss_gets_the_origin(stop, shift, fails, reports):
    with pytest.raises(type(stop)), program():
        (X * 0 / 0).mean().item()  # a metric
        (mlp()(X) + shift).log().mean().item()
        raise stop
    assert [red(report).function for report in loaded(reports)] == ["log"] * fails


def test_a_crash_after_logging_a_nan_is_not_put_down_to_it(reports):
    with pytest.raises(ZeroDivisionError), program():
        logged, batches = mlp()(X)[:0].mean().item(), 0
        print(logged / batches)
    assert not reports.exists()


def test_a_write_to_a_view_of_a_weight_is_recorded_like_any_other(reports):
    with program():
        steep(nn.Embedding(4, 2, padding_idx=0)(torch.tensor([1]))).sum().backward()
    assert [red(report).function for report in loaded(reports)] == ["sqrt"]


def test_a_fault_of_ours_costs_the_program_one_step(reports):
    with program():
        thread.recorder.tape.broken = True
        steep(mlp()(X)).sum().backward()
    assert [red(report).function for report in loaded(reports)] == ["sqrt"]


def test_of_several_models_none_is_named_for_a_failure_outside_them(reports):
    actor, critic = mlp(), mlp()
    with program():
        steep(actor(X) - critic(X)).sum().backward()
    assert [(report.name, report.variable) for report in loaded(reports)] == [("test_program", "")]


def test_raise_stops_at_the_call():
    with pytest.raises(fxdebug.NonFiniteError), program(on_nonfinite="raise"):
        mlp()(ONE_BAD_ROW)
        pytest.fail("it went on")


@pytest.mark.parametrize("as_function", [False, True])
@pytest.mark.parametrize(("inside", "phase"), [(lambda x: (x - 9).log(), "forward"), (steep, "backward")])
def test_a_compiled_call_is_opened_when_it_is_to_blame(as_function, inside, phase, reports):
    model = around(inside)
    with program():
        compiled((lambda x: model(x)) if as_function else model)(X).sum().backward()
    (report,) = loaded(reports)
    assert (report.failure.phase, red(report).module) == (phase, "1")


def test_it_stays_one_node_when_the_loss_is_to_blame(reports):
    with program():
        steep(compiled(mlp())(X)).sum().backward()
    (report,) = loaded(reports)
    assert red(report).function == "sqrt" and "tanh" not in [node.function for node in report.nodes]


@pytest.mark.parametrize("mode", ["trace", "guard"])
@pytest.mark.parametrize(
    ("inside", "loss", "culprit"),
    [
        (torch.log, torch.sin, "log"),
        (steep, torch.sin, "sqrt"),
        (torch.sin, steep, "sqrt"),
        (torch.sin, lambda y: y / 0, "div"),
    ],
)
def test_a_model_that_the_program_checks_itself_keeps_its_options(mode, inside, loss, culprit, reports, tmp_path):
    model = fxdebug.checked(around(inside), mode=mode, out_dir=tmp_path / "own")
    with pytest.raises(fxdebug.NonFiniteError), program():
        loss(model(X)).sum().backward()
    assert [red(report).function for report in loaded(tmp_path / "own")] == [culprit]
    assert not reports.exists()


def test_so_do_a_checked_function_and_a_watch(reports):
    with program():
        with pytest.raises(fxdebug.NonFiniteError):
            fxdebug.checked(torch.log, name="function")(X)
        with pytest.raises(fxdebug.NonFiniteError), fxdebug.watch():
            X.log()
    assert [report.name for report in loaded(reports)] == ["function", "watch"]


def test_the_program_can_switch_checking_off_or_change_its_options(reports):
    with program():
        fxdebug.set_debug(True, name="renamed")
        mlp()(ONE_BAD_ROW).tolist()
        fxdebug.set_debug(False)
        steep(mlp()(X)).sum().backward()
    assert [report.name for report in loaded(reports)] == ["renamed"]


def compile_and_count():
    counters.clear()
    inner = compiled(lambda x: x.sin() * 2)
    outer = torch.compile(backend="eager", fullgraph=True)(lambda x: inner(x) + 1)
    results = [(outer(X + n).tolist(), torch.compile(inner, backend="eager")(X).tolist()) for n in range(3)]
    return results, counters["stats"]["unique_graphs"]


def convert():
    model = mlp()
    model(X).sum().backward()
    torch.__future__.set_swap_module_params_on_conversion(True)
    try:
        return copy.deepcopy(model.double())(X.double()).tolist()
    finally:
        torch.__future__.set_swap_module_params_on_conversion(False)


@pytest.mark.parametrize("checking", [program, fxdebug.watch])
@pytest.mark.parametrize(
    "action",
    [
        compile_and_count,
        convert,
        lambda: str(torch.export.export(mlp(), (X,)).graph),
        lambda: [make_fx(f)(X).code for f in (mlp(), lambda x: x.exp().sum())],
        lambda: torch.fx.symbolic_trace(mlp()).code,
        pytest.param(lambda: torch.jit.trace(mlp(), X)(X).tolist(), marks=needs_torchscript),
    ],
)
def test_what_a_program_may_do_works_as_it_does_plain(checking, action, reports):
    def outcome():
        with warnings.catch_warnings(record=True) as seen:
            warnings.simplefilter("always")
            return action(), [str(w.message) for w in seen if w.category is torch.jit.TracerWarning]

    plain = outcome()
    with checking():
        assert outcome() == plain
    assert not reports.exists()


@pytest.mark.parametrize("has_an_optimiser", [True, False])
def test_a_checked_function_that_holds_the_loop_keeps_a_short_tape(has_an_optimiser):
    def train(model):
        optimiser = torch.optim.SGD(model.parameters(), 0.01)
        for _ in range(50 if has_an_optimiser else 700):
            model(X).square().mean().backward()
            optimiser.step() if has_an_optimiser else model.zero_grad()
        return model.state_dict(), thread.recorder and len(thread.recorder.tape.ops)

    weights, length = fxdebug.checked(train)(mlp())
    assert_identical(weights, train(mlp())[0])
    assert length < (20 if has_an_optimiser else 2100)


def test_a_checked_function_that_loops_without_a_backward_is_bounded(monkeypatch):
    monkeypatch.setattr(step_recorders.FunctionRecorder, "longest", 100)

    @fxdebug.checked
    def evaluate(model):
        for _ in range(400):
            model(X).sum()
        return len(thread.recorder.tape.ops)

    assert 0 < evaluate(mlp()) < 110


def test_a_model_that_the_program_deletes_is_freed():
    with program():
        model = mlp()
        regress(model, torch.optim.SGD(model.parameters(), 0.01), 2)
        model(X)
        alive = weakref.ref(model[0].weight)
        del model
        gc.collect()
        assert alive() is None


def test_with_every_weight_nan_the_first_one_used_is_red():
    block = [nn.LayerNorm(4), nn.Linear(4, 4)]
    for _ in range(3):
        model = nn.Sequential(nn.Linear(4, 4), *(copy.deepcopy(layer) for layer in block * 4))
        for weight in model.parameters():
            weight.data.fill_(math.nan)
        with mock.patch.object(positions, "split", side_effect=positions.split) as split:
            assert red(fxdebug.record(model, (X,))).target == "0.weight"
        assert split.call_count == 1  # each runs its op several times more
