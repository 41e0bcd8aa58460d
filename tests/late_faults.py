"""Training loops that go wrong late, each in a way that a healthy step's short path might miss.

Each is a step, which is told whether it is the bad one. They run on any device.
"""

import contextlib
import copy
import math
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn

from fxdebug.checking import job_lifecycle
from fxdebug.job.job import Job
from tests.jobs import checking
from tests.support import line_of, node_named

FAULTS = {}


def fault(step):
    FAULTS[step.__name__] = step
    return step


class RootLoss(nn.Module):
    def __init__(self):
        super().__init__()
        self.inner = nn.L1Loss()

    def forward(self, scores, target, shift=0.0, weight=1.0):
        if shift is None:
            raise ValueError("no shift")
        return (self.inner(scores, target) * weight + shift).sqrt()


class TwoHeads(nn.Module):
    def __init__(self):
        super().__init__()
        self.policy, self.value = nn.Linear(4, 3), nn.Linear(4, 1)

    def forward(self, x):
        return self.policy(x), self.value(x)


class Rooted(nn.Linear):
    def forward(self, x, sign):
        return (super().forward(x).square() * sign).sqrt()


class Loop:
    def __init__(self, device):
        torch.manual_seed(0)
        self.model = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 3)).to(device)
        self.scale = nn.Parameter(torch.ones(3, device=device))
        self.optimiser = torch.optim.Adam([*self.model.parameters(), self.scale], 1e-3)
        self.device, self.kept = device, None
        self.criterion, self.own_criterion = nn.MSELoss(), RootLoss()
        self.critic, self.heads = nn.Linear(3, 1).to(device), TwoHeads().to(device)
        self.rooted = Rooted(4, 4).to(device)

    def batch(self):
        x = torch.randn(8, 4).to(self.device)
        return x, x[:, :3].clone()

    def loss(self):
        x, y = self.batch()
        return F.mse_loss(self.model(x), y)

    def update(self, loss):
        self.optimiser.zero_grad()
        loss.backward()
        self.optimiser.step()


class Diagnosis(NamedTuple):
    kind: str
    phase: str
    step: int | None
    red: tuple[str, str] | None
    line: str
    cause: str


def diagnoses(step, way, bad_step, device="cpu"):
    """What each report of the job says, in their order."""
    loop, held, outer = Loop(device), [], Job.current
    Job.current = job_lifecycle.new_job()
    Job.current.held_back = held
    try:
        with contextlib.suppress(RuntimeError, IndexError, ValueError), checking(way, loop.model):
            for number in range(1, bad_step + 3):
                step(loop, number == bad_step)
    finally:
        Job.current = outer
    return [_diagnosis(one.report) for one in held]


def _diagnosis(report):
    failure = report.failure
    red = failure.node and node_named(report, failure.node)
    line = line_of(red) if red and red.stack else ""
    cause = report.verdict.cause if report.verdict else ""
    return Diagnosis(failure.kind, failure.phase, report.training_step, red and (red.module, red.target), line, cause)


@fault
def log_of_zero_in_the_loss(loop, is_bad):
    x, y = loop.batch()
    odds = loop.model(x).sigmoid() * (0.0 if is_bad else 1.0)
    loop.update(-(odds.log() * (y > 0)).mean())


@fault
def infinite_slope_in_the_loss(loop, is_bad):
    x, y = loop.batch()
    error = (loop.model(x) - y) * (0.0 if is_bad else 1.0)
    loop.update(error.square().sum().sqrt())


@fault
def infinite_slope_of_a_loose_weight(loop, is_bad):
    penalty = (loop.scale * (0.0 if is_bad else 1.0)).sqrt().sum()
    loop.update(loop.loss() + penalty)


@fault
def nan_in_the_preprocessing(loop, is_bad):
    x, y = loop.batch()
    x = x * (0.0 if is_bad else 1.0)
    x = x / x.std(0)
    loop.update(F.mse_loss(loop.model(x), y))


@fault
def nan_in_the_target(loop, is_bad):
    x, y = loop.batch()
    y = y * torch.tensor(math.nan if is_bad else 1.0)
    loop.update(F.mse_loss(loop.model(x), y))


@fault
def nan_that_is_carried_to_the_next_step(loop, is_bad):
    x, y = loop.batch()
    baseline, loop.kept = loop.kept, (y.abs() - (9 if is_bad else 0)).sqrt().mean()
    loop.update(F.mse_loss(loop.model(x), y if baseline is None else y + baseline))


@fault
def nan_that_is_made_after_the_update(loop, is_bad):
    loss = loop.loss() * (1 if loop.kept is None else loop.kept)
    loop.update(loss)
    loop.kept = (loss.detach() - (99 if is_bad else 0)).sqrt().clamp(0.5, 1)


@fault
def nan_after_a_write_in_place(loop, is_bad):
    loss = loop.loss()
    loss += (loop.scale - (9 if is_bad else 0)).log().mean()
    loop.update(loss)


@fault
def nan_in_a_list_that_is_cleared(loop, is_bad):
    terms = [(loop.loss() - (9 if is_bad and at == 1 else 0)).sqrt() for at in range(3)]
    loss = torch.stack(terms).sum()
    terms.clear()
    loop.update(loss)


@fault
def nan_without_gradients(loop, is_bad):
    x, y = loop.batch()
    with torch.no_grad():
        target = (loop.model(x).abs() - (9 if is_bad else 0)).sqrt()
    loop.update(F.mse_loss(loop.model(x), target + y))


@fault
def nan_beside_a_harmless_one(loop, is_bad):
    x, y = loop.batch()
    y = torch.where(y > 0, y.log(), y)
    loop.update((F.mse_loss(loop.model(x), y) - (99 if is_bad else 0)).sqrt())


@fault
def nan_loss_that_is_skipped(loop, is_bad):
    loss = (loop.loss() - (9 if is_bad else 0)).log()
    if loss.isfinite():
        loop.update(loss)


@fault
def nan_output_that_is_skipped(loop, is_bad):
    x, y = loop.batch()
    loss = F.mse_loss(loop.model(x / (0 if is_bad else 1)), y)
    if math.isfinite(loss.item()):
        loop.update(loss)


@fault
def nan_in_an_evaluation(loop, is_bad):
    loop.update(loop.loss())
    with torch.no_grad():
        loop.model(loop.batch()[0] * (math.nan if is_bad else 1)).sum().item()


@fault
def wrong_shape_in_the_loss(loop, is_bad):
    x, y = loop.batch()
    loop.update((loop.model(x) - (y.T if is_bad else y)).square().mean())


@fault
def wrong_shape_in_the_model(loop, is_bad):
    x, y = loop.batch()
    x = torch.cat([x, x], 1) if is_bad else x
    loop.update(F.mse_loss(loop.model(x), y))


@fault
def assertion_on_the_output(loop, is_bad):
    x, y = loop.batch()
    scores = loop.model(x[:5] if is_bad else x)
    if scores.shape != y.shape:
        raise ValueError(f"got {scores.shape}")
    loop.update(F.mse_loss(scores, y))


@fault
def saved_tensor_overwritten_in_the_loss(loop, is_bad):
    x, y = loop.batch()
    odds = loop.model(x).sigmoid()
    loss = F.mse_loss(odds, y)
    if is_bad:
        odds.mul_(2)
    loop.update(loss)


@fault
def second_backward(loop, is_bad):
    loss = loop.loss()
    loop.update(loss)
    if is_bad:
        loss.backward()


@fault
def missing_detach_among_three_passes(loop, is_bad):
    x, y = loop.batch()
    fake = loop.model(x)
    loop.critic(y).mean().backward()
    loop.critic(fake if is_bad else fake.detach()).mean().backward()
    loop.update(loop.critic(fake).mean())


@fault
def infinite_slope_from_two_passes_before(loop, is_bad):
    x, y = loop.batch()
    fake = (loop.model(x).square() * (0.0 if is_bad else 1.0)).sqrt()
    loop.critic(y).mean().backward()
    loop.critic(fake.detach()).mean().backward()
    loop.update(loop.critic(fake).mean())


@fault
def infinite_slope_of_a_loose_weight_from_the_pass_before(loop, is_bad):
    penalty = (loop.scale * (0.0 if is_bad else 1.0)).sqrt().sum()
    loop.critic(loop.batch()[1]).mean().backward()
    loop.update(loop.loss() + penalty)


@fault
def infinite_slope_behind_the_second_head(loop, is_bad):
    x, y = loop.batch()
    scores, value = loop.heads(x)
    loss = (scores.square() * (0.0 if is_bad else 1.0)).sqrt().mean()
    value.mean().backward()
    loop.critic(y).mean().backward()
    loop.update(loss + loop.loss())


@fault
def infinite_slope_on_a_side_branch_of_a_loose_weight(loop, is_bad):
    shifted = loop.scale + 1
    penalty = (shifted * (0.0 if is_bad else 1.0)).sqrt().sum()
    (loop.critic(loop.batch()[1]).mean() + shifted.sum()).backward()
    loop.critic(loop.batch()[1]).mean().backward()
    loop.update(loop.loss() + penalty)


@fault
def nan_in_the_model_of_the_second_loss(loop, is_bad):
    x, y = loop.batch()
    first = loop.critic(y).mean()
    second = F.mse_loss(loop.rooted(x, -1 if is_bad else 1), x) + loop.loss()
    first.backward()
    loop.update(second)


@fault
def nan_in_the_target_of_the_third_loss(loop, is_bad):
    x, y = loop.batch()
    with torch.no_grad():
        target = loop.rooted(x, -1 if is_bad else 1)
    loop.critic(y).mean().backward()
    loop.critic(y).mean().backward()
    loop.update(F.mse_loss(loop.model(x), target[:, :3]))


@fault
def loss_of_the_step_before(loop, is_bad):
    loss = loop.loss()
    loop.update(loss + loop.kept if is_bad else loss)
    loop.kept = loss


@fault
def loss_without_a_graph(loop, is_bad):
    loss = loop.loss()
    loop.update(loss.detach() if is_bad else loss)


@fault
def rate_turns_nan(loop, is_bad):
    if is_bad:
        loop.optimiser.param_groups[0]["lr"] = math.nan
    loop.update(loop.loss())


@fault
def eps_turns_zero(loop, is_bad):
    if is_bad:
        loop.optimiser.param_groups[0]["eps"] = 0
    loop.update(loop.loss() + 0 * loop.scale.sum())


@fault
def bad_state_is_loaded(loop, is_bad):
    if is_bad:
        state = copy.deepcopy(loop.optimiser.state_dict())
        state["state"][0]["exp_avg_sq"].fill_(-1)
        loop.optimiser.load_state_dict(state)
    loop.update(loop.loss())


@fault
def gradient_too_large_for_the_state(loop, is_bad):
    loop.update(loop.loss() * (1e25 if is_bad else 1))


@fault
def gradients_are_normalised_through_data(loop, is_bad):
    loop.optimiser.zero_grad()
    loop.loss().backward()
    for weight in loop.model.parameters():
        weight.grad.data.div_(0.0 if is_bad else 2.0)
    loop.optimiser.step()


@fault
def state_is_written_in_place(loop, is_bad):
    if is_bad:
        loop.optimiser.state[loop.model[0].weight]["exp_avg_sq"].fill_(-1)
    loop.update(loop.loss())


@fault
def one_gradient_is_written_through_data(loop, is_bad):
    loop.optimiser.zero_grad()
    loop.loss().backward()
    if is_bad:
        loop.model[0].weight.grad.data.div_(0)
    loop.optimiser.step()


@fault
def numpy_buffer_is_used_again(loop, is_bad):
    buffer = np.full(3, -1 if is_bad else 1, dtype=np.float32)
    weights = torch.from_numpy(buffer).log().to(loop.device)
    buffer[:] = 1
    loop.update(loop.loss() * weights.sum())


@fault
def numpy_writes_to_a_result(loop, is_bad):
    weights = torch.rand(3) * 2
    weights.numpy()[0] = math.inf if is_bad else 1
    loop.update(loop.loss() * weights.to(loop.device).sum())


@fault
def wrong_shape_in_a_loss_module(loop, is_bad):
    x, y = loop.batch()
    loop.update(loop.criterion(loop.model(x), y[:, :2] if is_bad else y))


@fault
def nan_in_a_loss_module(loop, is_bad):
    x, y = loop.batch()
    loop.update(loop.own_criterion(loop.model(x), y, shift=-9 if is_bad else 0))


@fault
def infinite_slope_in_a_loss_module(loop, is_bad):
    x, y = loop.batch()
    loop.update(loop.own_criterion(loop.model(x), y, weight=0 if is_bad else 1))


@fault
def assertion_in_a_loss_module(loop, is_bad):
    x, y = loop.batch()
    loop.update(loop.own_criterion(loop.model(x), y, shift=None if is_bad else 0))


@fault
def nan_after_a_new_loss_module(loop, is_bad):
    x, y = loop.batch()
    loop.update((nn.MSELoss()(loop.model(x), y) - (99 if is_bad else 0)).sqrt())
