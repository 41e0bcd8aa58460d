"""An accelerator gives the CPU's report, on a first call and on a late one. Where it can't, it says so."""

import contextlib
import ctypes
import re

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import fxdebug
from tests import late_faults, models
from tests.support import Apply, around, failure_of, line_of, loaded, node_named, program, red, said

LATE = 15


def masked_row(x, off):
    return x.masked_fill(torch.tensor([[False], [off > 0]], device=x.device), -torch.inf).softmax(-1)


def decoy(x, off):
    harmless = (x.detach() * 0 - 1).log()
    return torch.cat([harmless[:1], (x * 0 + 1 - 2 * off).sqrt().detach()[1:]])[1:] + x


def through_item(x, off):
    return x * (x.detach() * 0 + 1 - 2 * off).log().mean().item()


def checkpointed(x, off):
    return checkpoint(lambda y: F.kl_div(y, y * 0 + 1 - off, reduction="none"), x, use_reentrant=True)


FAULTS = {  # each is healthy for an `off` of 0
    "log": lambda x, off: (x * 0 + 1 - 2 * off).log().t().t(),
    "exp": lambda x, off: (x * 0 + 99 * off).exp() * 0,
    "softmax": masked_row,
    "sqrt": decoy,
    "log through item": through_item,
    "div": lambda x, off: (x * 0).div_(x.detach() * 0 + 1 - off),
    "sqrt backward": lambda x, off: (x * 0 + 1 - off).t().sqrt().t(),
    "kl_div backward": checkpointed,
}


class Faulty(nn.Module):
    def __init__(self, function):
        super().__init__()
        torch.manual_seed(0)
        self.first, self.middle, self.last = nn.Linear(4, 4), Apply(function), nn.Linear(4, 2)

    def forward(self, x, off):
        return self.last(self.middle(self.first(x).to(self.last.weight.device), off))


def diagnosis(report):
    failure = report.failure
    return red(report).module, red(report).function, failure.phase, failure.hints, failure.notes, failure.bad_values


def fail_after(steps, model, x, **options):
    model = fxdebug.checked(model, **options)
    for _ in range(steps):
        model(x, 0).sum().backward()
    return failure_of(lambda: model(x, 1).sum().backward())


@pytest.mark.parametrize("name", FAULTS)
@pytest.mark.parametrize("steps", [0, 10, LATE])
def test_the_report_is_the_cpus(device, name, steps):
    expected = diagnosis(fail_after(0, Faulty(FAULTS[name]), torch.ones(2, 4), mode="trace"))
    assert expected[1] == name.split()[0]
    assert diagnosis(fail_after(steps, Faulty(FAULTS[name]).to(device), torch.ones(2, 4, device=device))) == expected


@pytest.mark.parametrize("name", ["log", "softmax", "sqrt", "log through item"])
def test_a_late_traced_call_holds_its_small_tensors_and_so_says_as_much(device, name):
    expected = diagnosis(fail_after(0, Faulty(FAULTS[name]), torch.ones(2, 4), mode="trace"))
    model, x = Faulty(FAULTS[name]).to(device), torch.ones(2, 4, device=device)
    assert diagnosis(fail_after(LATE, model, x, mode="trace")) == expected


@pytest.mark.parametrize("name", ["log", "sqrt backward", "kl_div backward"])
@pytest.mark.parametrize("steps", [0, LATE])
def test_a_model_may_span_two_devices(two_devices, name, steps):
    model = Faulty(FAULTS[name]).to(two_devices[1])
    model.first.to(two_devices[0])
    report = fail_after(steps, model, torch.ones(2, 4, device=two_devices[0]))
    assert (red(report).function, report.failure.bad_values.count) == (name.split()[0], 8)


def test_a_replay_draws_what_the_call_drew_on_each_device(two_devices):
    def noisy(x, off):
        mixed = F.dropout(x.to(two_devices[0]) * 0 + 1).to(two_devices[1]) + F.dropout(x * 0 + 1)
        return (mixed + 1 - 2 * off).log().repeat(9, 1) + F.dropout(x * 0 + 1, 0.1).repeat(9, 1).sub(off).sqrt()

    def run(wrap):
        torch.manual_seed(0)
        model, x = wrap(Faulty(noisy).to(two_devices[1])), torch.ones(8, 4, device=two_devices[1])
        for off in [0] * LATE + [1]:
            model(x, off)
        return [torch.rand(2, device=device).tolist() for device in two_devices]

    found = {}
    for mode in ("auto", "trace"):
        assert run(lambda model, mode=mode: fxdebug.checked(model, mode=mode, on_nonfinite="warn")) == run(lambda m: m)
        found[mode] = fxdebug.last_report().failure.bad_values
    assert found["auto"] == found["trace"] is not None


@pytest.mark.parametrize("steps", [0, LATE])
@pytest.mark.parametrize("where", ["model", "loss"])
def test_a_program_gets_the_cpus_report(device, reports, steps, where):
    def report(device):
        torch.manual_seed(0)
        model = Faulty(FAULTS["log"]).to(device)
        optimiser = torch.optim.SGD(model.parameters(), 0.1)
        with program():
            for off in [0] * steps + [1]:
                scores = model(torch.ones(2, 4).to(device), off * (where == "model"))
                (scores * 0 + 1 - 2 * off).sqrt().mean().backward()
                optimiser.step()
        return diagnosis(loaded(reports)[-1]), loaded(reports)[-1].training_step

    assert report(device) == report("cpu")
    assert len(loaded(reports)) == 2


def test_a_loss_that_is_not_recorded_names_its_node(device):
    model, x = fxdebug.checked(nn.Linear(4, 4).to(device)), torch.ones(2, 4, device=device)
    for _ in range(LATE):
        model(x).sum().backward()
    assert "SqrtBackward0" in said(failure_of((model(x) * 0).sqrt().sum().backward))


@pytest.mark.parametrize(
    ("name", "hint"), [("log", "log needs"), ("exp", "exp overflowed float32"), ("softmax", ""), ("sqrt backward", "")]
)
def test_flags_alone_find_the_origin_and_say_that_they_are_alone(device, large, name, hint):
    report = fail_after(LATE, Faulty(FAULTS[name]).to(device), torch.ones(2, 4, device=device), mode="trace")
    assert red(report).function == name.split()[0]
    assert hint in said(report)
    assert ["Only flags" in note for note in report.failure.notes] == [True]
    assert not report.failure.candidates
    assert not re.search("[Rr]un (it )?(again|on)", said(report))


def test_flags_alone_name_the_rival_of_a_nan_that_may_have_been_dropped(device, large):
    def mixed(x, off):
        table = torch.cat([(x.detach() * 0 - 1).log()[:1], x[1:] * 0 + 1 - 2 * off])
        return table.sqrt()[1:].detach() + x

    report = fail_after(LATE, Faulty(mixed).to(device), torch.ones(2, 4, device=device), mode="trace")
    assert [node_named(report, name).function for name in report.failure.candidates] == ["sqrt"]
    assert "getitem may have dropped" in said(report)


@pytest.mark.parametrize("mode", ["auto", "trace"])
def test_a_late_bad_parameter_or_input_is_found(device, large, mode):
    model, x = fxdebug.checked(around(torch.relu).to(device), mode=mode), torch.ones(2, 4, device=device)
    for spoil, target in [
        (lambda: x / 0, "input"),
        (lambda: (nn.init.constant_(model[2].bias, torch.nan), x)[1], "2.bias"),
    ]:
        for _ in range(LATE):
            model(x)
        assert red(failure_of(model, spoil())).target == target


@pytest.mark.parametrize("mode", ["auto", "trace"])
@pytest.mark.parametrize("function", [lambda x: x.relu().sqrt(), lambda x: x + x.detach().log().nan_to_num(0, 0, 0)])
def test_what_is_masked_away_raises_no_alarm(device, function, mode, reports):
    model = fxdebug.checked(around(function).to(device), mode=mode)
    for _ in range(LATE):
        model(torch.ones(2, 4, device=device)).sum().backward()
    assert not reports.exists()


@pytest.mark.parametrize("name", ["gpt2", "t5", "transformer"])
@pytest.mark.parametrize("way", ["auto", "trace", "run"])
def test_real_models_are_silent_and_unchanged(device, name, way, reports):
    def losses(way):
        model, args, kwargs = models.build(name, layers=1)
        args, kwargs = [t.to(device) for t in args], {key: t.to(device) for key, t in kwargs.items()}
        model = fxdebug.checked(model.to(device), mode=way) if way in ("auto", "trace") else model.to(device)
        found = []
        with program() if way == "run" else contextlib.nullcontext():
            for _ in range(13):
                found.append(models.loss_of(model(*args, **kwargs)))
                found[-1].backward()
        return torch.stack(found).tolist()

    assert losses(way) == losses("plain")
    assert not reports.exists()


def write_nan(x, off, blank=torch.empty_like):
    out = blank(x)
    ctypes.memmove(out.data_ptr(), x.data_ptr(), x.nbytes)
    ctypes.c_float.from_address(out.data_ptr()).value = torch.nan if off else 0
    return out + x


@pytest.mark.parametrize("blank", [torch.empty_like, torch.zeros_like])
@pytest.mark.parametrize(("steps", "mode"), [(0, "auto"), (LATE, "auto"), (LATE, "trace")])
def test_a_raw_kernels_nan_is_blamed_on_its_line(sim, blank, steps, mode):
    model = Faulty(lambda x, off: write_nan(x, off, blank)).to("sim")
    report = fail_after(steps, model, torch.ones(2, 4, device="sim"), mode=mode)
    assert line_of(red(report)).startswith("ctypes.memmove")
    assert "outside torch" in said(report)
    assert "zeros" not in said(report)


def test_a_raw_kernel_that_only_hands_a_nan_on_is_not_blamed(sim):
    model = Faulty(lambda x, off: write_nan((x - 9 * off).sqrt() if off else x, 0)).to("sim")
    assert red(fail_after(0, model, torch.ones(2, 4, device="sim"))).function == "sqrt"


@pytest.mark.parametrize("steps", [0, LATE])
def test_a_triton_kernels_nan_is_blamed_on_its_line(cuda, steps):
    triton = pytest.importorskip("triton")
    tl = globals()["tl"] = triton.language  # its compiler looks names up there

    @triton.jit
    def logarithm(source, target, shift):
        places = tl.arange(0, 8)
        tl.store(target + places, tl.log(tl.load(source + places) * 0 + shift))

    def launch(x, off):
        out = torch.empty_like(x)
        logarithm[(1,)](x, out, 1.0 - 2 * off)
        return out + x

    report = fail_after(steps, Faulty(launch).to(cuda), torch.ones(2, 4, device=cuda))
    assert any(frame.code.strip().startswith("logarithm[") for frame in red(report).stack)
    assert (red(report).function, "zeros" in said(report)) == ("raw_kernel", False)


@pytest.mark.parametrize("name", [name for name in late_faults.FAULTS if "nan" in name or "slope" in name])
def test_a_program_whose_reads_wait_for_the_gradients_gets_the_reports_of_a_trace(device, name):
    step = late_faults.FAULTS[name]
    expected = late_faults.diagnoses(step, "run trace", 13, device)
    assert expected and late_faults.diagnoses(step, "run auto", 13, device) == expected
