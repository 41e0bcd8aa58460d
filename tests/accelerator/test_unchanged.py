"""On an accelerator too, a check changes nothing, and a healthy step costs next to nothing."""

import contextlib

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import fxdebug
from fxdebug.job import weight_reads
from fxdebug.tensors import screen
from tests.support import Apply, failure_of, program, red, said

LATE = 15


def checking(way, model):
    if way in ("auto", "trace", "guard"):
        fxdebug.checked(model, mode=way)
    return program() if way == "run" else contextlib.nullcontext()


def deep_model(device):
    def attend(x):
        return (x @ x.mT).masked_fill(torch.ones(4, 4, device=x.device).triu(1) > 0, -torch.inf).softmax(-1) @ x

    return nn.Sequential(*(layer for _ in range(40) for layer in (nn.Linear(4, 4), Apply(attend)))).to(device)


def cost_of_a_step(sim, way, steps=8, clips=True, first_steps=LATE):
    model = deep_model("sim")
    optimiser, x = torch.optim.SGD(model.parameters(), 1e-3), torch.ones(4, 4, device="sim")

    def train(steps):
        for _ in range(steps):
            optimiser.zero_grad()
            model(x).square().mean().backward()
            if clips:
                nn.utils.clip_grad_norm_(model.parameters(), 1)
            optimiser.step()

    with checking(way, model):
        train(first_steps)
        with sim.counted() as counts:
            train(steps)
    return counts["launches"] / steps, counts["syncs"] / steps


@pytest.mark.parametrize("clips", [False, True])
@pytest.mark.parametrize(("way", "reads"), [("auto", 2), ("run", 1)])
def test_a_healthy_step_launches_next_to_nothing(sim, way, reads, clips, monkeypatch):
    """A call that may raise `NonFiniteError` has to wait for its own output."""
    monkeypatch.setattr(weight_reads, "_FIRST_STEPS", 2)
    plain = cost_of_a_step(sim, "plain", 1, clips, first_steps=1)
    launches, syncs = cost_of_a_step(sim, way, 8, clips, first_steps=20)
    assert launches < 1.015 * plain[0]
    assert syncs - plain[1] <= reads + 1 / 8  # the weights are read now and then


def test_a_late_traced_step_reads_once_for_each_pass_and_once_for_the_update(sim):
    assert cost_of_a_step(sim, "trace", 2)[1] - cost_of_a_step(sim, "plain", 1)[1] == 3


def test_a_replay_leaves_gradients_alone(device):
    first, second = nn.Linear(4, 4).to(device), nn.Linear(4, 4).to(device)

    @fxdebug.checked(mode="guard", on_nonfinite="warn")
    def step(x):
        checkpoint(second, (first(x) * 0).sqrt(), use_reentrant=True).sum().backward()

    step(torch.ones(2, 4, device=device))
    assert (red().function, second.bias.grad.tolist()) == ("sqrt", [2.0] * 4)


def test_record_leaves_the_random_stream_alone(device):
    draws = []
    for run in (lambda: None, lambda: fxdebug.record(nn.Dropout(), (torch.ones(8, device=device),))):
        torch.manual_seed(0)
        run()
        draws.append(torch.rand(1, device=device).item())
    assert draws[0] == draws[1]


@pytest.mark.parametrize("way", ["auto", "trace", "guard", "run"])
@pytest.mark.parametrize("has_nan", [False, True], ids=["finite", "masked NaN"])
def test_a_healthy_job_never_has_its_random_state_set(sim, reports, way, has_nan):
    """On CUDA that would make cuDNN seed an RNN's dropout anew, even if the state were the same."""

    def noisy(x):
        y = F.dropout((x if has_nan else x.abs()).sqrt(), 0.2) + F.rrelu(x, training=True)
        y = F.scaled_dot_product_attention(x[None], x[None], y[None], dropout_p=0.2)[0] + y
        return torch.where(y.isnan(), 0, y)

    model = nn.Sequential(Apply(noisy), nn.Linear(4, 4), nn.Dropout()).to("sim")
    optimiser, x = torch.optim.SGD(model.parameters(), 0.01), torch.tensor([[1.0, -1, 2, 3]] * 4).to("sim")
    with sim.counted() as counts, checking(way, model):
        for _ in range(LATE):
            optimiser.zero_grad()
            model(x).sum().backward()
            optimiser.step()
    assert counts["reseeds"] == 0
    assert not reports.exists()


@pytest.mark.parametrize("way", ["auto", "trace", "guard", "run"])
@pytest.mark.parametrize("warm", [3, LATE])
def test_a_graph_capture_is_left_alone(device, way, warm, reports):
    model = nn.Sequential(nn.Embedding(5, 4), nn.Linear(4, 3)).to(device)
    optimiser, ids = torch.optim.SGD(model.parameters(), 0.1), torch.tensor([1, 2]).to(device)

    def step():
        optimiser.zero_grad()
        F.cross_entropy(model(ids), ids).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1)
        optimiser.step()

    with checking(way, model):
        if device == "sim":
            from tests import sim_device

            for _ in range(warm):
                step()
            before = model[1].bias.tolist()
            with sim_device.capturing():
                step()
        else:
            side, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
            side.wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(side):
                for _ in range(warm):
                    step()
            torch.cuda.synchronize()
            before = model[1].bias.tolist()
            with torch.cuda.graph(graph, stream=side):
                step()
            graph.replay()
        assert model[1].bias.tolist() != before
        step()
    assert not reports.exists()


def peak_of(device, call):
    torch.accelerator.reset_peak_memory_stats(device)
    before = torch.accelerator.memory_allocated(device)
    call()
    return torch.accelerator.max_memory_allocated(device) - before


@pytest.mark.parametrize(
    "view",
    [lambda x: x[:1, :1].expand(99, *x.shape[1:]), lambda x: x.permute(2, 0, 1), lambda x: x[:, 1:, ::2]],
    ids=["expanded", "permuted", "sliced"],
)
def test_a_screen_makes_no_large_copy(device, view):
    x = torch.zeros(16, 256, 1024, device=device)
    x[0, :2, 2] = torch.tensor([torch.inf, torch.inf])
    assert peak_of(x.device, lambda: screen.read(view(x))) < x.nbytes / 16
    assert screen.read(view(x)) == (0, torch.inf)


def wide_model(device):
    layers = [layer for _ in range(30) for layer in (nn.Linear(32, 32), nn.Tanh())]
    return nn.Sequential(Apply(lambda x: x), *layers, Apply(lambda x: x)).to(device)


@pytest.mark.parametrize("last", [lambda x: (x - 9).log(), lambda x: (x * 0).sqrt()], ids=["forward", "backward"])
def test_a_failing_step_needs_little_more_memory(device, last):
    model = fxdebug.checked(wide_model(device), mode="guard", on_nonfinite="warn")
    x = torch.ones(8192, 32, device=device)
    peaks = [peak_of(x.device, lambda: model(x).sum().backward()) for _ in range(2)]
    model[-1].function = last
    assert peak_of(x.device, lambda: model(x).sum().backward()) < 1.3 * peaks[1]
    assert red().module == "61"


def test_a_replay_that_does_not_fit_gives_way(sim):
    model = fxdebug.checked(wide_model("sim"), mode="guard")
    model[-1].function = lambda x: (x * 0).sqrt()
    x = torch.ones(8192, 32, device="sim")
    loss = model(x).sum()
    with contextlib.ExitStack() as stack:
        model[1].weight.register_post_accumulate_grad_hook(
            lambda _: stack.enter_context(sim.memory_limit(3 << 20)) and None
        )
        report = failure_of(loss.backward)
    assert (report.failure.kind, report.failure.node) == ("nonfinite", None)
    assert "did not fit" in said(report)
