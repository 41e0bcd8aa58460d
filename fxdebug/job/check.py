"""A check: one call of a checked model, or one step of a block, with what has come of it so far."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from fxdebug.blame.blame import Blame
from fxdebug.job.incidents import Incident
from fxdebug.job.model import CheckedModel
from fxdebug.job.schedule import Plan, Schedule


@dataclass(eq=False)
class Check:
    model: CheckedModel
    number: int  # of the call, counting from 1
    plan: Plan
    presumed_repeat: Incident | None = None  # what any non-finite result is taken for, since the weights are spoiled
    is_abandoned: bool = False  # the job leaves it without an update, so the next may have the same training step
    syncs_gradients: bool = True  # False within DistributedDataParallel.no_sync
    failed: bool = False  # it has its report, so what follows from the same fault gets none
    explained: frozenset[int] = frozenset()  # the ids of the origins on its tape that have had a report
    name_inputs: Callable[[], None] | None = None  # an open `watch` block learns them only when it has to report
    # For `save_tensors`, by the module's id: the inputs and random state that its call began with
    saved_inputs: dict[int, dict[str, Tensor]] = field(default_factory=dict)

    # Of a call in a program
    is_folded: bool = False  # it is one node of the program's step, which decides whether its output is a failure
    guarded_call: Any = None  # its `GuardedCall`, until the program has taken that over

    # Of a program's step
    calls: dict[int, tuple[int, Plan]] = field(default_factory=dict)  # by a module's id: its latest number and plan
    traced_schedules: frozenset[Schedule] = frozenset()  # of the models whose calls are on its tape

    def __post_init__(self) -> None:
        self.options = self.model.options
        self.incidents = self.model.incidents

    @classmethod
    def begin(cls, model: CheckedModel, number: int, plan: Plan) -> "Check":
        """The model's next check."""
        incident = model.presume_repeat()
        return cls(model, number, plan, incident, is_abandoned=incident is not None and model.was_abandoned)

    def mark_failed(self) -> None:
        """Record that it has failed, so that nothing which follows from that gets another report."""
        self.failed = True

    def schedules(self) -> list[Schedule]:
        """The schedule of its model, and in a program's step those of the models that were traced in it."""
        return [self.model.schedule, *self.traced_schedules]

    def count_repeat(self, incident: Incident, blame: Blame | None = None, training_step: int | None = None) -> None:
        """Count its failure under an earlier incident, in the place of a report."""
        if blame is None or blame.phase != "update":
            self.mark_failed()
        self.model.finite_call = None
        self.add_to_steps_of(incident, training_step)
        self.incidents.repeats += 1
        self.incidents.note(incident, blame)
        is_incurable = blame is not None and blame.is_incurable
        if self.options.on_nonfinite == "warn" and training_step is None and not is_incurable:
            self.model.repeating = incident
            self.model.was_abandoned = self.is_abandoned

    def add_to_steps_of(self, incident: Incident, training_step: int | None = None) -> None:
        """Count one more step for the incident. It is the one under way, unless it is given."""
        if incident.optimiser is None:
            step = self.number
        else:
            incident.optimiser = self.model.optimiser or incident.optimiser
            step = training_step or incident.optimiser.under_way
        if step != incident.last or self.is_abandoned:
            incident.count += 1
        incident.last = step
