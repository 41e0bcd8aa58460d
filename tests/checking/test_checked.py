import contextlib
import copy
import dataclasses
import functools
import gc
import inspect
import io
import pickle
import subprocess
import sys
import traceback
import warnings
import weakref
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import fxdebug
from fxdebug.capture.values import Values
from fxdebug.checking import patches
from fxdebug.render import save
from fxdebug.render.terminal import summary_text
from fxdebug.safety import faults
from tests.support import Apply, Net, around, assert_identical, failure_of, line_of, red, saved

X = torch.ones(3, 4)


def test_a_failure_is_saved_printed_and_let_through(reports, capsys):
    with pytest.raises(RuntimeError) as plain:
        Net(hidden=7)(X)
    with pytest.raises(RuntimeError) as caught:
        fxdebug.checked(Net(hidden=7))(X)
    assert str(caught.value) == str(plain.value)
    assert caught.value.__notes__ == [f"fxdebug: see {reports / 'Net.svg'}"]
    assert saved(reports, "") == ["Net.dot", "Net.html", "Net.json", "Net.svg"]
    assert "Net failed in fc2" in capsys.readouterr().err
    assert (red().module, red().target) == ("fc2", "torch.nn.functional.linear")
    assert line_of(red()) == "return self.fc2(hidden)"
    assert red().inputs == ("hidden", "fc2_weight", "fc2_bias")
    assert fxdebug.load(reports / "Net.json") == fxdebug.last_report()


def test_a_healthy_run_writes_and_prints_nothing(reports, capsys):
    fxdebug.checked(Net())(X).sum().backward()
    assert not reports.exists()
    assert capsys.readouterr() == ("", "")


def test_the_traceback_has_none_of_our_frames():
    with pytest.raises(RuntimeError) as caught:
        fxdebug.checked(Net(hidden=7))(X)
    files = [frame.filename for frame in traceback.extract_tb(caught.value.__traceback__)]
    assert any(file.endswith("linear.py") for file in files)
    assert not any(file.startswith(str(Path(fxdebug.__file__).parent)) for file in files)


def test_the_model_keeps_its_type_keys_and_signature():
    model = Net()
    before = list(model.state_dict()), inspect.signature(model.forward), repr(model), dict(vars(model))
    assert fxdebug.checked(model) is model
    assert type(model) is Net
    assert (list(model.state_dict()), inspect.signature(model.forward), repr(model)) == before[:3]
    assert fxdebug.unchecked(model) is model
    assert vars(model) == before[3]
    assert b"fxdebug" not in pickle.dumps(model)


def test_an_unchecked_model_is_silent(reports):
    model = fxdebug.unchecked(fxdebug.checked(Net(hidden=7)))
    with pytest.raises(RuntimeError):
        model(X)
    assert not reports.exists()


def through_torch_save(model):
    buffer = io.BytesIO()
    torch.save(model, buffer)
    return torch.load(io.BytesIO(buffer.getvalue()), weights_only=False)


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m)), through_torch_save])
def test_a_copy_is_checked_on_its_own_weights(clone, reports):
    model = fxdebug.checked(Net(), name="Mine")
    twin = clone(model)
    state = copy.deepcopy(model.state_dict())
    state["fc2.bias"][0] = torch.nan
    twin.load_state_dict(state)
    assert red(failure_of(twin, X)).target == "fc2.bias"
    assert model(X).isfinite().all()
    assert saved(reports) == ["Mine.json"]


def test_a_pickled_model_loads_without_fxdebug():
    script = "import pickle, sys; sys.modules['fxdebug'] = None; print(pickle.load(sys.stdin.buffer).in_features)"
    data = pickle.dumps(fxdebug.checked(nn.Linear(4, 2), out_dir=Path("somewhere")))
    assert subprocess.run([sys.executable, "-c", script], input=data, capture_output=True).stdout == b"4\n"


def test_functions_work_bare_and_as_decorators(reports):
    @fxdebug.checked
    def bare(a, b):
        return a @ b

    @fxdebug.checked(name="Named")
    def with_options(a, b):
        return a @ b

    for function in (bare, with_options, fxdebug.checked(functools.partial(torch.matmul))):
        assert red(failure_of(function, X, X, error=RuntimeError)).function == "matmul"
    assert saved(reports) == ["Named.json", "bare.json", "matmul.json"]
    assert str(inspect.signature(bare)) == "(a, b)"
    with pytest.raises(RuntimeError):
        fxdebug.unchecked(bare)(X, X)
    assert len(saved(reports)) == 3


def test_a_decorated_method_keeps_its_modules_paths():
    class Encoder(Net):
        @fxdebug.checked
        def encode(self, x):
            return self.fc2(x)

    assert red(failure_of(Encoder().encode, X, error=RuntimeError)).module == "fc2"


def test_submodules_called_from_another_method_are_covered(reports):
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.body = Net(hidden=7)

        def encode(self, x):
            return self.body(x)

    assert red(failure_of(fxdebug.checked(Model()).encode, X, error=RuntimeError)).module == "body.fc2"
    assert saved(reports) == ["Model.json"]


def test_nested_checks_give_one_report_from_the_outermost(reports):
    outer = fxdebug.checked(nn.Sequential(fxdebug.checked(Net(hidden=7))))
    assert red(failure_of(outer, X, error=RuntimeError)).module == "0.fc2"
    assert saved(reports) == ["Sequential.json"]


@pytest.mark.parametrize("mode", ["trace", "guard"])
@pytest.mark.parametrize("signal", [KeyboardInterrupt, SystemExit])
def test_an_interrupt_is_no_failure_and_leaves_nothing_switched_on(signal, mode, reports):
    def interrupted(x):
        raise signal

    with pytest.raises(signal):
        fxdebug.checked(around(interrupted), mode=mode)(X)
    assert not reports.exists()
    assert not torch.overrides.has_torch_function((X,))


def test_an_exception_that_the_model_catches_is_no_failure(reports):
    def forgiving(x):
        try:
            return x @ x
        except RuntimeError:
            return x

    fxdebug.checked(around(forgiving))(X)
    assert not reports.exists()


def test_an_op_whose_error_is_raised_again_under_another_name_is_red():
    def wrapping(x):
        try:
            return x @ x
        except RuntimeError:
            raise ValueError("no good") from None

    report = failure_of(fxdebug.checked(around(wrapping)), X, error=ValueError)
    assert (red(report).function, report.failure.message) == ("matmul", "no good")


def test_a_slip_in_the_handler_of_a_caught_error_is_red_itself():
    def fallback(x):
        try:
            return x @ x
        except RuntimeError:
            return x.no_such_method()

    node = red(failure_of(fxdebug.checked(around(fallback)), X, error=AttributeError))
    assert (node.kind, node.module, line_of(node)) == ("marker", "1", "return x.no_such_method()")
    assert node.inputs


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("check", [fxdebug.checked, lambda block: fxdebug.checked(block.forward)])
def test_a_checkpoints_recomputation_is_no_new_call(check, reentrant, reports):
    model, x = Net(), X.clone().requires_grad_()
    expected = torch.autograd.grad(model(x).sum(), x)
    checkpoint(check(model), x, use_reentrant=reentrant).sum().backward()
    assert_identical(x.grad, expected)
    assert not reports.exists()


def test_past_max_reports_a_failure_gets_one_line_and_no_files(reports, capsys):
    model = fxdebug.checked(Net(hidden=7), max_reports=2)
    for x in (X, X[:, :3], X.double()):
        capsys.readouterr()
        failure_of(model, x, error=RuntimeError)
    assert saved(reports) == ["Net-2.json", "Net.json"]
    assert capsys.readouterr().err.count("\n") == 1
    assert fxdebug.last_report().step == 3


def test_a_bug_in_the_recorder_costs_one_warning_and_nothing_else(monkeypatch):
    monkeypatch.setattr(faults, "strict", False)
    monkeypatch.setattr(Values, "made", lambda *_: 1 / 0)
    model = Net()
    expected = model(X)
    with pytest.warns(RuntimeWarning, match="fxdebug could not record") as warned:
        results = [fxdebug.checked(model)(X) for _ in range(2)]
    assert len(warned) == 1
    assert_identical(results, [expected, expected])


@pytest.mark.parametrize("trouble", ["a file in the way", "a deleted working folder"])
def test_an_unwritable_folder_costs_one_warning_and_the_report_goes_elsewhere(
    trouble, tmp_path, temporary, monkeypatch, capsys
):
    (tmp_path / "work").mkdir()
    monkeypatch.chdir(tmp_path / "work")
    if trouble == "a file in the way":
        (tmp_path / "work" / "out").touch()
    else:
        (tmp_path / "work").rmdir()
    with (
        pytest.warns(RuntimeWarning, match="could not save") as warned,
        pytest.raises(RuntimeError, match="mat1") as caught,
    ):
        fxdebug.checked(Net(hidden=7), out_dir="out")(X)
    (picture,) = temporary.glob("fxdebug-reports-*/Net.svg")
    assert len(warned) == 1 and caught.value.__notes__ == [f"fxdebug: see {picture}"]
    assert f"saved {picture}" in capsys.readouterr().err


def test_the_summary_is_out_before_anything_is_drawn(monkeypatch, capsys, reports):
    def save_all(*args):
        early.append(capsys.readouterr().err)
        return real(*args)

    early, real = [], save.save_all
    monkeypatch.setattr(save, "save_all", save_all)
    report = failure_of(fxdebug.checked(Net(hidden=7)), X, error=RuntimeError)
    assert early == [summary_text(report)]
    paths = [reports / f"Net.{suffix}" for suffix in ("svg", "html", "dot", "json")]
    assert early[0] + capsys.readouterr().err == summary_text(report, paths)


def test_an_exception_that_cannot_be_printed_arrives_intact():
    class Unprintable(Exception):
        def __str__(self):
            raise TypeError

    def fail(x):
        raise Unprintable

    assert failure_of(fxdebug.checked(Apply(fail)), X, error=Unprintable).failure.error_type == "Unprintable"


@pytest.mark.parametrize("mode", ["trace", "guard"])
def test_a_failure_keeps_no_tensor_alive(mode):
    x = X.clone()
    alive = weakref.ref(x)
    failure_of(fxdebug.checked(Net(hidden=7), mode=mode), x, error=RuntimeError)
    del x
    gc.collect()
    assert alive() is None


def test_verbose_prints_each_node_as_it_runs(capsys):
    fxdebug.checked(Net(), verbose=True)(X)
    plan, *ops = capsys.readouterr().err.splitlines()
    assert plan == "fxdebug: call 1 of Net is traced, because its first 10 calls always are"
    lines = [line.split()[1:4] for line in ops]
    assert lines == [["fc1", "linear", "f32[3,8]"], ["-", "relu", "f32[3,8]"], ["fc2", "linear", "f32[3,2]"]]


@pytest.mark.parametrize(
    ("call", "error", "text"),
    [
        (lambda: fxdebug.checked(Net(), outdir="x"), TypeError, "did you mean 'out_dir'"),
        (lambda: fxdebug.checked(Net(), mode="fast"), ValueError, "'trace', 'guard', not 'fast'"),
        (lambda: fxdebug.checked(Net(), max_reports=-1), ValueError, "can't be negative"),
        (lambda: fxdebug.checked(Net(), out_dir=3), TypeError, "must be a path"),
        (lambda: fxdebug.checked(Net), TypeError, "make an instance"),
        (lambda: fxdebug.checked(X), TypeError, "not Tensor"),
        (lambda: fxdebug.set_debug(Net()), TypeError, "use checked"),
        (lambda: fxdebug.watch(mode="guard"), ValueError, "can't be replayed"),
    ],
)
def test_bad_arguments_are_named(call, error, text):
    with pytest.raises(error, match=text):
        call()


def test_torchs_own_tracers_pass_through_a_checked_model(reports):
    model = fxdebug.checked(Net())
    graphs = [
        torch.fx.symbolic_trace(model),
        torch.export.export(model, (X,)).module(),
        getattr(torch.jit, "script", lambda model: model)(model),
    ]
    assert_identical([graph(X) for graph in graphs], [model(X)] * 3)
    assert not reports.exists()


def test_a_lazy_module_initialises_as_usual():
    torch.manual_seed(0)
    expected = nn.LazyLinear(2)(X)
    torch.manual_seed(0)
    assert_identical(fxdebug.checked(nn.LazyLinear(2))(X), expected)


def test_a_frozen_exception_arrives_intact():
    @dataclasses.dataclass(frozen=True)
    class Frozen(Exception):
        code: int

    def fail(x):
        raise Frozen(3)

    assert failure_of(fxdebug.checked(Apply(fail)), X, error=Frozen).failure.error_type == "Frozen"


@pytest.mark.parametrize("mode", ["trace", "guard"])
@pytest.mark.parametrize("options", [{}, {"max_reports": 0}, {"verbose": True}], ids=str)
@pytest.mark.parametrize("warning_action", ["default", "error"])
def test_with_stderr_closed_the_right_exception_arrives(mode, options, warning_action, monkeypatch):
    def show(message, *_):  # as Python does, outside pytest
        sys.stderr.write(str(message))

    monkeypatch.setattr(faults, "strict", False)
    monkeypatch.setattr(faults, "_warned", set())
    with contextlib.redirect_stderr(io.StringIO()) as stderr, warnings.catch_warnings(action=warning_action):
        warnings.showwarning = show
        stderr.close()
        wrong_size = failure_of(fxdebug.checked(Net(hidden=7), mode=mode, **options), X, error=RuntimeError)
        not_finite = failure_of(fxdebug.checked(lambda x: (x - 9).log(), mode=mode, **options), X)
    assert (red(wrong_size).module, red(not_finite).function) == ("fc2", "log")


def test_checking_a_new_function_in_every_step_adds_no_hold_on_the_patches():
    holders = set()
    for _ in range(3):
        fxdebug.checked(lambda x: x + 1)(X)
        holders.add(len(patches._MODULE_CALL.holders))
    assert len(holders) == 1


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m))])
def test_a_copy_with_a_checked_forward_is_checked_on_its_own_weights(clone):
    model, x = Net(), torch.ones(4)
    model.forward = fxdebug.checked(model.forward, name="Bound", max_reports=0)
    twin = clone(model)
    assert inspect.iscode(twin.forward.__code__)
    nn.init.constant_(twin.fc2.bias, torch.nan)
    assert model(x).isfinite().all()
    report = failure_of(twin, x)
    assert (report.name, report.step, red(report).target) == ("Bound", 1, "fc2.bias")
    assert fxdebug.unchecked(twin.forward).__self__ is twin
    assert clone(twin)(x).isnan().all()


def test_a_model_with_a_checked_forward_is_freed():
    model = Net()
    model.forward = fxdebug.checked(model.forward)
    model(torch.ones(4))
    ref = weakref.ref(model)
    del model
    gc.collect()
    assert ref() is None


def test_guard_mode_finds_the_node_in_the_call_that_initialises_a_lazy_module():
    model = fxdebug.checked(nn.Sequential(nn.LazyLinear(2), Apply(lambda x: (x * 0) / 0)), mode="guard", max_reports=0)
    assert red(failure_of(model, torch.ones(3))).function == "div"
