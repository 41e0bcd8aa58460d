"""Device-side asserts, and the device's other errors."""

import json
import subprocess
import sys

import pytest
import torch
from torch import nn

import fxdebug
from fxdebug import faults
from tests.accelerator import doomed
from tests.support import Apply, failure_of, line_of, loaded, red, related, said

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
