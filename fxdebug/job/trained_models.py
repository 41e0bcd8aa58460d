"""The checks that the backward passes of the current step went through. Its update is judged under them."""

import sys
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from torch import Tensor, nn

from fxdebug import compat
from fxdebug.capture import stacks
from fxdebug.capture.backward.hooks import BackwardPass
from fxdebug.capture.backward.scale import scale_of
from fxdebug.capture.modules import tree_of
from fxdebug.capture.tape import Scope, Tape
from fxdebug.job import history
from fxdebug.job.model import Check, Ledger
from fxdebug.job.step import Step, latest_step, open_step
from fxdebug.safety.weak import WeakTable

_MAX_LEDGERS = 16

Passed = tuple[Check, list[nn.Module], Tape | None]  # a check with its models, and its tape unless it is guarded


@dataclass
class Trained:
    """A ledger's latest call that got a backward pass."""

    check: Check
    models: list[weakref.ref[nn.Module]]
    recorded: Callable[[], Tape | None]  # a weak reference; a guarded call has no tape
    stand_in: Callable[[], Tape | None] = lambda: None  # of an earlier call, if the step's largest model was guarded
    others: list[Check] = field(default_factory=list)  # the ledger's other calls in that pass, and earlier failed ones

    @property
    def has_failed(self) -> bool:
        return any(check.failed for check in (self.check, *self.others))

    def live_models(self) -> list[nn.Module]:
        return [model for ref in self.models if (model := ref()) is not None]

    def tape(self) -> Tape:
        """Its graph, or else a tape that can do no more than name its weights."""
        if (tape := self.stand_in() or self.recorded()) is not None and not tape.broken:
            return tape
        tape = Tape(Scope(None, None, []), [])
        tape.main = max(map(tree_of, self.live_models()), key=lambda tree: len(tree.sites), default=None)
        return tape

    def holds_any(self, weights: Sequence[Tensor]) -> bool:
        wanted = set(map(id, weights))
        tape = self.recorded()
        used = (value.tensor() for value in (*tape.outsiders, *tape.inputs)) if tape and not tape.broken else ()
        held = (parameter for model in self.live_models() for parameter in model.parameters())
        return not (wanted.isdisjoint(map(id, held)) and wanted.isdisjoint(map(id, used)))


_of_step: WeakTable[Step, dict[Ledger, Trained]] = WeakTable()
# An update's report shows the step's graph, which autograd has let go by then. A module's tape holds its weights,
# so it is kept only for as long as that module lives.
_kept: WeakTable[nn.Module | Trained, Tape] = WeakTable()


def note_backward(watched: BackwardPass, passed: Sequence[Passed]) -> None:
    """A `backward` is about to run through these checks."""
    step = open_step()
    step.backward_line = stacks.nearest_user_frame(sys._getframe())
    with compat.no_torch_function():
        scale = scale_of(watched.roots)
        for loss in watched.call.losses:
            step.add_loss(loss, scale, watched.multipliers)
    known = _of_step.get(step) or _of_step.setdefault(step, {})
    for earlier in known.values():
        earlier.others = [check for check in earlier.others if check.failed][:1]
    guarded = [model for check, models, _ in passed if check.is_guarded for model in models if model in _kept]
    for check, models, tape in reversed(passed):
        before = known.pop(check.ledger, None)
        recorded = weakref.ref(tape) if tape else lambda: None
        trained = known[check.ledger] = Trained(check, list(map(weakref.ref, models)), recorded)
        if before is not None:
            trained.others = before.others
            trained.others.append(before.check)
            trained.models += [ref for ref in before.models if ref() is not None and ref not in trained.models]
        if len(known) > _MAX_LEDGERS:  # a job that never updates may make a new module for each call
            del known[next(iter(known))]
        if tape is not None:
            _kept[(tape.main and tape.main.root()) or trained] = tape
            step.peaks |= history.peaks_of(tape) if tape.is_measured else {}
        if guarded and (tape is None or tape.is_of_a_program):
            trained.stand_in = weakref.ref(_kept[max(guarded, key=lambda model: len(tree_of(model).sites))])


def trained_in_this_step() -> list[Trained]:
    """The one nearest to the latest loss comes first."""
    return list((_of_step.get(latest_step()) or {}).values())[::-1]
