"""Device-side asserts, and the device's other errors."""

import contextlib
import json
import subprocess
import sys

import pytest
import torch
from torch import nn

import fxdebug
from fxdebug.safety import faults
from fxdebug.tensors import devices
from tests.accelerator import doomed
from tests.support import Apply, failure_of, line_of, loaded, program, red, related, said

pytestmark = pytest.mark.usefixtures("without_pictures")

LATE = 15
FOOTER = "\nCompile with `TORCH_USE_CUDA_DSA` to enable device-side assertions.\n"
FAULTS = {
    "token": ("tokens", "embedding", "holds 77 at [1,2], but tokens has 50 rows"),
    "position": ("positions", "embedding", "holds 6 at [3], but positions has 6 rows"),
    "label": ("", "cross_entropy", "holds 41 at [6], but there are 3 classes"),
}


@pytest.fixture
def report_of(device, reports):
    """Run a doomed job. The device's own error has to end it, and it has to leave one report."""

    def run(job, noticed=None, **options):
        if device == "sim":
            from tests import sim_device

            with sim_device.async_asserts(**noticed or {}), pytest.raises(RuntimeError, match="CUDA error"):
                job(device, **options)
        elif noticed:
            pytest.skip("needs the stand-in")
        else:
            words = [sys.executable, "-m", doomed.__name__, job.__name__, device, json.dumps(options)]
            ended = subprocess.run(words, capture_output=True, text=True)
            assert (ended.returncode, "CUDA error" in ended.stderr) == (1, True), ended.stderr[-3000:]
            assert loaded(reports), ended.stderr[-3000:]
        (report,) = loaded(reports)
        return report

    return run


def assert_names(report, fault):
    module, function, hint = FAULTS[fault]
    assert (red(report).module, red(report).function) == (module, function)
    assert hint in said(report)
    assert "LAUNCH_BLOCKING" not in said(report)


@pytest.mark.parametrize("fault", FAULTS)
@pytest.mark.parametrize(("steps", "mode"), [(0, "auto"), (LATE, "auto"), (LATE, "trace")])
def test_a_bad_index_is_named_with_its_value_and_limit(report_of, fault, steps, mode):
    assert_names(report_of(doomed.tagging, fault=fault, steps=steps, mode=mode), fault)


@pytest.mark.parametrize("fault", FAULTS)
@pytest.mark.parametrize("way", ["checked", "run"])
@pytest.mark.parametrize("noticed", [{"lag": 0}, {"lag": 3, "blas_text": True}, {"blocking": True}], ids=str)
def test_it_makes_no_difference_which_call_notices(report_of, fault, way, noticed):
    assert_names(report_of(doomed.tagging, noticed, fault=fault, steps=LATE, way=way), fault)


@pytest.mark.parametrize("fault", FAULTS)
@pytest.mark.parametrize("logs", [False, True])
def test_a_program_names_it_though_the_call_was_left_unread(report_of, fault, logs):
    report = report_of(doomed.tagging, fault=fault, steps=LATE, way="run", logs=logs)
    assert_names(report, fault)
    assert report.failure.phase == "forward"


def test_a_sampled_call_is_no_different(report_of):
    assert_names(report_of(doomed.tagging, fault="token", steps=10), "token")


@pytest.mark.parametrize("fault", ["token", "label"])
def test_a_program_also_gets_the_sample(report_of, fault):
    report = report_of(doomed.tagging, fault=fault, steps=LATE, way="run")
    assert_names(report, fault)
    assert f"sample {2 * LATE + 1}" in said(report)
    assert report.training_step == LATE + 1


@pytest.mark.parametrize("steps", [1, LATE])
def test_a_label_in_a_loss_that_is_not_recorded_gets_its_limit_and_blames_no_lookup(report_of, steps):
    report = report_of(doomed.tagging, {"lag": 10**9}, fault="label", steps=steps, way="loss outside")
    assert line_of(red(report)) == "loss.backward()"
    assert ("from 0 to 2" in said(report), report.lints) == (True, ())


@pytest.mark.parametrize(
    ("fault", "module", "value"),
    [("token", "transformer.wte", 77), ("position", "transformer.wpe", 8), ("label", "", 77)],
)
def test_a_real_architecture_is_replayed_without_its_weights(report_of, device, fault, module, value):
    report = report_of(doomed.language_model, fault=fault, steps=LATE)
    assert (red(report).module, f"holds {value}" in said(report)) == (module, True)
    assert {output.device for node in report.nodes for output in node.outputs} == {f"{device}:0"}


@pytest.mark.parametrize("steps", [0, LATE])
def test_an_assert_on_values_blames_no_index(report_of, steps):
    report = report_of(doomed.probabilities, steps=steps)
    assert red(report).function == "binary_cross_entropy"
    assert ("born in log" in said(report)) == (steps == 0)


def test_of_several_that_can_have_asserted_none_is_red(report_of):
    report = report_of(doomed.probabilities, steps=LATE, losses=2)
    assert report.failure.node is None
    assert [node.function for node in related(report)] == ["binary_cross_entropy"] * 2


@pytest.mark.parametrize("name", [name for name in doomed.SECOND_OPS if name != "raw"])
@pytest.mark.parametrize(("steps", "mode"), [(0, "auto"), (LATE, "trace"), (0, "guard")])
def test_the_only_op_that_can_have_asserted_is_red(report_of, name, steps, mode):
    report = report_of(doomed.second_op, name=name, steps=steps, mode=mode, is_alone=True)
    assert name in red(report).function
    assert "no other recorded op can have failed" in said(report)


@pytest.mark.parametrize("name", doomed.SECOND_OPS)
@pytest.mark.parametrize(("steps", "mode"), [(LATE, "trace"), (0, "guard")])
def test_an_innocent_op_is_not_proved_guilty(report_of, name, steps, mode):
    report = report_of(doomed.second_op, name=name, steps=steps, mode=mode)
    assert report.failure.node is None
    assert "no other recorded op" not in said(report)


@pytest.fixture
def mps(sim, monkeypatch, recwarn):
    """The stand-in raises an assert once and is taken for MPS. A fault of ours is a warning, as it is for users."""
    monkeypatch.setattr(devices, "_MPS", "sim")
    monkeypatch.setattr(faults, "strict", False)
    with sim.asserts_raised_once():
        yield "sim"
    assert not [warning for warning in recwarn if "fxdebug" in str(warning.message)]


@pytest.mark.parametrize("fault", ["token", "label"])
@pytest.mark.parametrize("steps", [0, LATE])
@pytest.mark.parametrize("way", ["checked", "run"])
def test_an_error_that_is_raised_once_reaches_the_caller(mps, reports, fault, steps, way):
    with pytest.raises(torch.AcceleratorError, match="out of"):
        doomed.tagging(mps, fault, steps, way=way)
    (report,) = loaded(reports)
    assert_names(report, fault)


@pytest.mark.parametrize(("way", "steps"), [("auto", 0), ("trace", 11), ("guard", 0), ("run", 11)])
@pytest.mark.parametrize("before", ["forward", "loss", "backward", "clipping", "update"])
def test_it_does_so_whichever_read_of_ours_meets_it(mps, way, steps, before):
    model = nn.Linear(4, 4).to(mps)
    optimiser, x = torch.optim.SGD(model.parameters(), 0.1), torch.ones(2, 4, device=mps)

    def step(failing):
        def reach(phase):
            if phase == failing:
                x[torch.tensor([7]).to(mps)]

        reach("forward")
        output = model(x)
        reach("loss")
        loss = output.sum()
        reach("backward")
        loss.backward()
        reach("clipping")
        nn.utils.clip_grad_norm_(model.parameters(), 1)
        reach("update")
        optimiser.step()
        torch.accelerator.synchronize()

    if way != "run":
        fxdebug.checked(model, mode=way)
    with program() if way == "run" else contextlib.nullcontext():
        for _ in range(steps):
            step(None)
        with pytest.raises(torch.AcceleratorError, match="out of bounds"):
            step(before)
        step(None)


def test_a_replay_of_another_exception_does_not_swallow_it(mps):
    def forward(x):
        x[torch.tensor([7]).to(mps)]
        raise ValueError("no good")

    with pytest.raises(torch.AcceleratorError) as caught:
        fxdebug.checked(Apply(forward), mode="guard")(torch.ones(2, device=mps))
    assert isinstance(caught.value.__context__, ValueError)


@pytest.mark.parametrize(
    ("error", "is_the_jobs"),
    [
        (torch.AcceleratorError("CUDA error: invalid configuration argument"), True),
        (torch.OutOfMemoryError("MPS command buffer execution failed: Insufficient Memory"), True),
        (torch.AcceleratorError("CUDA error: out of memory"), False),
        (RuntimeError("index 7 is out of bounds for dimension 0 with size 2"), False),
    ],
    ids=str,
)
def test_only_the_devices_errors_pass_the_guard(monkeypatch, recwarn, error, is_the_jobs):
    monkeypatch.setattr(faults, "strict", False)
    with pytest.raises(type(error)) if is_the_jobs else contextlib.nullcontext(), faults.contained("read"):
        raise error


@pytest.mark.parametrize("course", ["branch", "selection"])
def test_a_label_behind_a_branch_on_values_is_found(report_of, course):
    assert "holds 7" in said(report_of(doomed.routing, course=course))


def test_a_replay_that_can_not_go_on_blames_nothing_before_that(report_of):
    report = report_of(doomed.routing, course="number")
    assert (report.failure.node, "not all its indices could be checked" in said(report)) == (None, True)


def test_an_assert_before_the_call_blames_nothing_in_it(report_of):
    report = report_of(doomed.before_the_call, {"lag": 10**9})
    assert (report.failure.node, "before this call" in said(report)) == (None, True)


@pytest.mark.parametrize("steps", [0, LATE])
def test_a_call_that_returns_only_integers_still_notices(report_of, steps):
    assert "holds 7" in said(report_of(doomed.labelling, steps=steps))


def test_the_devices_error_is_not_taken_for_a_fault_of_ours(report_of, monkeypatch, recwarn):
    monkeypatch.setattr(faults, "strict", False)
    assert_names(report_of(doomed.tagging, fault="token", steps=0), "token")
    assert not [warning for warning in recwarn if "fxdebug" in str(warning.message)]


@pytest.mark.parametrize("mode", ["trace", "guard"])
@pytest.mark.parametrize(
    ("text", "module"), [("invalid configuration argument", "1"), ("an illegal memory access was encountered", None)]
)
def test_other_errors_blame_no_index(device, mode, text, module):
    def fail(x):
        raise RuntimeError(f"CUDA error: {text}{FOOTER}")

    model = fxdebug.checked(nn.Sequential(nn.Embedding(5, 4), Apply(fail)).to(device), mode=mode)
    report = failure_of(model, torch.tensor([1], device=device), error=RuntimeError)
    assert (report.failure.node and red(report).module) == module
    assert not report.failure.hints


@pytest.mark.parametrize(
    ("text", "is_of_memory"),
    [
        ("CUDA out of memory. Tried to allocate 2.00 GiB", True),
        (f"CUDA error: out of memory{FOOTER}", True),
        ("CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`", True),
        ("MPS backend out of memory (MPS allocated: 9.01 GB, other allocations: 1.20 GB)", True),
        ("the cache is full\nCUDA out of memory might follow", False),
    ],
)
def test_running_out_of_memory_is_known_by_its_first_line(device, text, is_of_memory):
    def fail(x):
        raise RuntimeError(text)

    model = fxdebug.checked(nn.Sequential(nn.Linear(4, 4), Apply(fail)).to(device))
    report = failure_of(model, torch.ones(2, 4, device=device), error=RuntimeError)
    assert ("the largest tensors" in said(report)) == is_of_memory


@pytest.mark.parametrize("steps", [0, LATE])
def test_running_out_of_memory_names_the_op_and_the_size(device, steps):
    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.fc = nn.Linear(4, 4)

        def forward(self, x, copies):
            column = self.fc(x)[:1, :1].expand(copies, 1)
            return (column - column.T).sum()

    model, x = fxdebug.checked(Net().to(device)), torch.ones(2, 4, device=device)
    for _ in range(steps):
        model(x, 2)
    report = failure_of(model, x, 2**24, error=RuntimeError)
    assert (red(report).function, "f32[16777216,16777216]" in said(report)) == ("sub", True)
