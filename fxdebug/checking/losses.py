"""The loss of a watched backward pass: adding it to the training step, and judging it."""

import math
import sys
from typing import Any

import torch
from torch import Tensor

from fxdebug import compat
from fxdebug.blame.blame import Blame
from fxdebug.calls.recording import handlers, judge_loss
from fxdebug.capture import stacks
from fxdebug.capture.backward.hooks import BackwardPass
from fxdebug.capture.backward.scale import scale_of
from fxdebug.capture.context import ActiveRecorder, thread
from fxdebug.guard.backward import Guards
from fxdebug.job import history
from fxdebug.job.job import Job, latest_step, open_step
from fxdebug.job.step import Step
from fxdebug.job.trained_models import PassedCall
from fxdebug.reporting import publish
from fxdebug.safety import faults
from fxdebug.tensors import screen


def add_to_the_step(watched: BackwardPass, passed: list[PassedCall]) -> None:
    step = open_step()
    step.backward_line = stacks.nearest_user_frame(sys._getframe(1))
    with compat.no_torch_function():
        scale = scale_of(watched.roots)
        for loss in watched.call.losses:
            step.add_loss(loss, scale, watched.multipliers)
    step.trained.add(passed, Job.current.latest_tapes)
    for call in reversed(passed):
        if call.tape is not None and call.tape.is_measured:
            step.peaks |= history.peaks_of(call.tape)


def judge_recorded_loss(recorder: ActiveRecorder, watched: BackwardPass) -> None:
    if losses := unscaled_losses(watched):
        judge_loss(recorder, losses)
    handlers[recorder.tape].has_run_backward = True


def reads_the_loss_late(watched: BackwardPass, guards: Guards | None) -> bool:
    """Whether the step's one read of the device is that of its gradients."""
    recorder = thread.recorder
    if recorder is None or recorder.backlog is not None or guards is None or not watched.call.accumulates:
        return False
    return handlers[recorder.tape].has_an_unread_call


def judge_loss_late(watched: BackwardPass, guards: Guards, result: Any) -> None:
    """Read the gradients, and with them every screen of the step. The loss is still judged before them."""
    recorder = thread.recorder
    assert recorder is not None
    with faults.contained("judge the loss"), compat.no_torch_function():
        recorder.values.tracker.queue.send_along()
        watched.send_along()
        guards.first_bad(result)
        recorder.values.tracker.settle()
        recorder.tape.losses = list(map(recorder.value_of, watched.call.losses))
    handlers[recorder.tape].has_run_backward = True
    if any(loss.taint for loss in recorder.tape.losses) or not math.isfinite(latest_step().latest_loss()):
        judge_recorded_loss(recorder, watched)


def unscaled_losses(watched: BackwardPass) -> list[Tensor]:
    """The losses to judge. A GradScaler's was judged before, and a scale by hand may overflow a float16 one."""
    if scale_of(watched.nodes) is not None:
        return []
    with compat.no_torch_function():
        losses = watched.call.losses
        narrow = [loss for loss in losses if watched.multipliers and loss.dtype is torch.float16]
    flags = [bounds.flag for bounds in screen.read_nonfinite(narrow).values()]
    return [] if flags and "nan" not in flags and watched.scale is not None else losses


def judge_unrecorded_loss(step: Step) -> None:
    """Report a non-finite loss whose gradients were finite or will be skipped. A job survives it, so none raises."""
    loss = step.latest_loss()
    if math.isfinite(loss):
        return
    with faults.contained("judge the loss"):
        trained = step.trained.latest_first()[0]
        message = f"the loss is {'NaN' if math.isnan(loss) else loss}"
        blame = Blame(trained.tape(), "nonfinite", "forward", None, message, is_in_unrecorded_loss=True)
        publish.report_nonfinite(trained.check, blame, may_raise=False)
