import math

import psutil
import pytest
import torch
from torch import nn

import fxdebug
from tests.jobs import checking, every_way, mlp, regress, set_rate
from tests.support import failure_of, loaded, program, said

NAN = torch.full((16, 4), math.nan)


def diverge(way, **options):
    model = mlp()
    optimiser = torch.optim.Adam(model.parameters(), 1e-2)
    with checking(way, model, **options):
        regress(model, optimiser, 80, lambda step: set_rate(optimiser, 200 * (step - 40) if step > 40 else 1e-2))


@every_way
def test_a_divergence_is_reported_once_and_never_raised(way, reports, capsys):
    diverge(way, on_nonfinite="raise")
    (report,) = loaded(reports)
    assert report.failure.kind == "divergence" and 41 <= report.history.onset <= 43
    assert "the learning rate jumped from 0.01" in said(report) and ".weight grew first" in said(report)
    assert f"it built up from step {report.history.onset}" in capsys.readouterr().err


def test_ignore_leaves_a_divergence_out(reports):
    diverge("trace", on_nonfinite="ignore")
    assert not reports.exists()


@every_way
def test_each_step_has_its_numbers(way, reports):
    model, losses, norms = mlp(), [], []
    optimiser = torch.optim.SGD(model.parameters(), 0.05)
    with checking(way, model):
        for step in range(1, 4):
            optimiser.zero_grad()
            loss = model(torch.full((2, 4), float(step))).square().mean()
            loss.backward()
            losses.append(loss.item())
            norms.append(nn.utils.clip_grad_norm_(model.parameters(), 1e-3).item())
            optimiser.step()
        model(NAN)
    history = loaded(reports)[0].history
    assert history.steps[:3] == (1, 2, 3) and history.onset is None
    series = {name: list(curve[:3]) for name, curve in history.series.items()}
    assert series.pop("loss") == pytest.approx(losses, rel=1e-4)
    assert series.pop("grad_norm") == pytest.approx(norms, rel=1e-4)
    assert series.pop("host_memory") == pytest.approx([psutil.Process().memory_info().rss] * 3, rel=0.5)
    assert series == {"lr": [0.05] * 3, "max_norm": [1e-3] * 3, "input_max": [1, 2, 3], "input_elements": [8] * 3}
    assert history.weight_norms["0.weight"][2] == pytest.approx(model[0].weight.norm().item(), rel=1e-4)
    assert history.grad_norms["2.bias"][2] == pytest.approx(model[2].bias.grad.norm().item(), rel=1e-4)


def test_traced_calls_give_each_nodes_largest_value():
    model = fxdebug.checked(mlp(), mode="trace")
    regress(model, torch.optim.SGD(model.parameters(), 0.01), 40)
    history = failure_of(model, NAN).history
    assert history.peak_steps == (*range(1, 11), 17, 34)
    assert all(0.5 < peak <= 1 for peak in history.peaks["tanh"])


@every_way
def test_accumulation_and_evaluation_do_not_count_as_steps(way, reports):
    model = mlp()
    optimiser = torch.optim.SGD(model.parameters(), 0.01)
    with checking(way, model):
        for step in range(1, 8):
            for part in range(3):
                model(NAN if (step, part) == (6, 1) else torch.randn(2, 4)).sum().backward()
            optimiser.step()
            optimiser.zero_grad()
            with torch.no_grad():
                model(torch.ones(4))
    assert [report.training_step for report in loaded(reports)] == [6]


@pytest.mark.parametrize("spoiled", ["critic", "generator"])
def test_two_optimisers_share_their_steps_and_their_models_are_told_apart(spoiled, reports, capsys):
    generator, critic = mlp(4), mlp()
    for_generator, for_critic = (torch.optim.SGD(net.parameters(), 0.01) for net in (generator, critic))
    with program():
        for step in range(1, 8):
            noise = [NAN if (step, spoiled) == (5, who) else torch.randn(2, 4) for who in ("critic", "generator")]
            critic(noise[0]).mean().backward()
            for_critic.step()
            critic(generator(noise[1])).mean().backward()
            for_generator.step()
            for_critic.zero_grad()
    report = loaded(reports)[0]
    assert (report.training_step, report.variable) == (5, spoiled)
    assert f"fxdebug: {spoiled} (Sequential) failed" in capsys.readouterr().err


def test_a_resumed_job_goes_on_from_the_optimisers_count():
    model = mlp()
    optimiser = torch.optim.Adam(model.parameters())
    regress(model, optimiser, 10)
    regress(fxdebug.checked(model), optimiser, 2)
    assert failure_of(model, NAN).training_step == 13


def test_where_nothing_is_trained_there_is_no_step_and_no_history():
    report = failure_of(fxdebug.checked(mlp()), NAN)
    assert (report.training_step, report.history, report.variable) == (None, None, "")


def test_a_step_that_raised_leaves_nothing_to_the_next_job():
    first, second = fxdebug.checked(mlp(), max_reports=0), fxdebug.checked(mlp(), max_reports=0)
    failure_of(lambda: (first(torch.ones(4)) * torch.inf).sum().backward())
    regress(second, torch.optim.SGD(second.parameters(), 0.01), 2)
    assert 0 < failure_of(second, NAN).history.series["loss"][0] < 9


@pytest.mark.parametrize("kind", [torch.optim.Adam, torch.optim.SGD])
@pytest.mark.parametrize("clips", [False, True])
def test_the_steps_that_a_fused_optimiser_skips_leave_the_history_as_any_others_do(kind, clips):
    def history(fused):
        model = fxdebug.checked(mlp(), max_reports=0)
        optimiser = kind(model.parameters(), 1e-3, fused=fused)
        scaler = torch.amp.GradScaler("cpu", init_scale=2.0**21)
        for _ in range(10):
            with torch.autocast("cpu", torch.float16):
                loss = model(torch.randn(16, 4)).float().square().mean()
            optimiser.zero_grad()
            scaler.scale(loss).backward()
            if clips:
                scaler.unscale_(optimiser)
                nn.utils.clip_grad_value_(model.parameters(), 1.0)
            scaler.step(optimiser)
            scaler.update()
        return failure_of(model, NAN).history

    plain, fused = history(False), history(True)
    norms = plain.series["grad_norm"]
    assert norms[0] is None and norms[9] is not None
    assert fused.steps == plain.steps
    assert [norm or 0 for norm in fused.series["grad_norm"]] == pytest.approx([norm or 0 for norm in norms], rel=1e-2)
