"""The events of a job, and the class to derive from in order to hear of them."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from torch import nn
from torch.optim import Optimizer

from fxdebug.blame.blame import Gradients
from fxdebug.calls.tape_excerpt import Excerpt
from fxdebug.capture.backward.engine import EngineCall
from fxdebug.capture.tape import Tape
from fxdebug.job.check import Check
from fxdebug.job.incidents import Incident
from fxdebug.job.model import CheckedModel
from fxdebug.job.optimiser import TrackedOptimiser
from fxdebug.job.spoiled_weights import Spoiled
from fxdebug.job.step import Step
from fxdebug.job.trained_models import PassedCall, TrainedModel
from fxdebug.job.update_norms import UpdateNorms
from fxdebug.safety import faults

_HUGE_NORM = 1e8


class ReturnedCall(NamedTuple):
    """A call of a model that was recorded, and has returned."""

    check: Check
    model: nn.Module | None  # None for a function
    tape: Tape
    first_op: int | None = None  # of the call, if it is a part of a longer tape
    excerpt: Excerpt | None = None  # that part, with `lint=True`


class Backward(NamedTuple):
    """A `backward` that went through checked calls."""

    calls: Sequence[PassedCall]
    engine_call: EngineCall  # with the losses
    roots: Sequence[Any]  # the losses' autograd nodes
    gradients: Callable[[Tape], Gradients]  # works out what was measured of a tape's


class Load(NamedTuple):
    """A `load_state_dict` that has returned."""

    module: nn.Module
    given: Mapping[str, Any]
    missing: Sequence[str]
    unexpected: Sequence[str]


class Update(NamedTuple):
    """An optimiser's step. If it trains nothing that is checked, only the first four fields are filled."""

    optimiser: Optimizer
    tracked: TrackedOptimiser
    is_skipped: bool  # by a GradScaler, or through an exception
    step: Step  # what led up to it
    number: int = 0  # of the training step
    series: dict[str, float] = {}  # noqa: RUF012 - the loss, the gradients' norm and so on, as `History` lists them
    norms: UpdateNorms | None = None  # None if it was skipped
    spoiled: Spoiled | None = None
    trained: TrainedModel | None = None  # whose weights it updates, if a backward pass of this step has shown that
    follows_a_failure: bool = False  # a call or a backward pass of this step has failed

    @property
    def is_explained(self) -> bool:
        """Whether a failure earlier in the step accounts for whatever this update makes of its gradients."""
        return self.follows_a_failure and (self.is_skipped or not self.series["grad_norm"] < _HUGE_NORM)

    @property
    def is_zeroed(self) -> bool:
        """Whether clipping has set every gradient to 0, because their norm overflowed."""
        was_clipped = self.step.clipping is not None and self.norms is not None and self.norms.grad_norm == 0
        return was_clipped and self.series["grad_norm"] == float("inf")


class Observer:
    """Watches a job. Override the events that you need, and add the class to the table in checking/job_lifecycle.py."""

    def call_begins(self, model: CheckedModel, module: nn.Module | None, args: Sequence[Any]) -> None:
        """A checked call is about to be planned, so the model's schedule can still be asked to trace it."""

    def call_ended(self, call: ReturnedCall) -> None:
        """A checked call that was traced or sampled has returned."""

    def backward_begins(self) -> None:
        """Any `backward` is about to run. The gradients are still as the job left them."""

    def backward_ended(self, backward: Backward) -> None:
        """A `backward` through checked calls has returned or raised."""

    def update_ended(self, update: Update) -> None:
        """An optimiser has taken a step, or a step was skipped. Torch's modes and autograd are off."""

    def batch_loaded(self, loader: Any, batch: Any) -> None:
        """A DataLoader's iterator has returned a batch."""

    def state_loaded(self, load: Load) -> None:
        """A module has loaded a state dict."""

    def eval_called(self, model: nn.Module) -> None:
        """A model that has been called before is being put in `eval()`."""

    def job_ended(self, reported: Sequence[Incident]) -> None:
        """The job is over, and has had a report of each of these incidents."""


class Observers(Observer):
    """Hands each event to several observers, in their order. A fault in one costs a warning, and stops no other."""

    def __init__(self, observers: Sequence[Observer]) -> None:
        self._connect(observers)

    def add(self, observer: Observer) -> None:
        self._connect([*self._observers, observer])

    def remove(self, observer: Observer) -> None:
        self._connect([other for other in self._observers if other is not observer])

    def _connect(self, observers: Sequence[Observer]) -> None:
        self._observers = observers
        for event in [name for name in vars(Observer) if not name.startswith("_")]:
            listeners = [getattr(observer, event) for observer in observers if _overrides(observer, event)]
            setattr(self, event, functools.partial(_tell, listeners))


def _tell(listeners: Sequence[Callable[..., None]], *data: object) -> None:
    for listener in listeners:
        try:
            listener(*data)
        except Exception as fault:
            faults.contain(fault, f"run {listener.__qualname__}")


def _overrides(observer: Observer, event: str) -> bool:
    return getattr(type(observer), event) is not getattr(Observer, event)
