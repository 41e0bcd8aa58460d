"""Whether a pass has changed the graph's results: a cheap look after each, and `compare` where that leaves doubt."""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import nn

from fxdebug import compat
from fxdebug.capture.patching import Patch, held
from fxdebug.capture.random_state import RandomState, keeping_the_streams
from fxdebug.checking.record import with_gradients
from fxdebug.comparing.compare import compare
from fxdebug.comparing.native_runs import run_natively
from fxdebug.comparing.results import Results, errors_between
from fxdebug.comparing.sides import side_of
from fxdebug.passes import shapes
from fxdebug.passes.fault import Step
from fxdebug.passes.listing import Listing
from fxdebug.passes.snapshot import Snapshot
from fxdebug.report import Report
from fxdebug.safety.gc_pause import collector_paused
from fxdebug.safety.interrupts import suppress

# These only say when to look closer. Whether a pass is wrong is for `compare` to say.
_WIDE_ROUNDING = 1e-12
_LAST_BITS = 8  # epsilons

_QUIET = Patch(compat.GraphModuleCall, "__call__", lambda original: compat.call_quietly)


class Call:
    """Runs any module on the user's inputs and from the same state of the random streams, and leaves no mark."""

    def __init__(self, module: nn.Module, args: Any, kwargs: Any, backward: bool, tolerance: float | None) -> None:
        self.args, self.kwargs, self.backward, self.tolerance = tuple(args), dict(kwargs or {}), backward, tolerance
        if backward and not any(weight.requires_grad for weight in module.parameters()):
            self.args, self.kwargs = with_gradients(self.args, self.kwargs)
        self._streams = RandomState().add_others()

    def results(self, module: nn.Module, *, is_wide: bool = False) -> Results | None:
        """None if it raises."""
        return self._run(module, module, backward=self.backward, is_wide=is_wide)

    def shapes(self, module: nn.Module) -> shapes.Shapes:
        """Those of the nodes that run without raising."""
        found: shapes.Shapes = {}
        self._run(module, functools.partial(shapes.measure, module, found), backward=False)
        return found

    def compare(self, before: Listing, after: Listing) -> Report:
        after.make_names_unique()
        with keeping_the_streams():
            self._streams.restore()
            return compare(before.module, after.module, self.args, self.kwargs, self.backward, self.tolerance)

    def _run(self, module: nn.Module, call: Callable[..., Any], **options: Any) -> Results | None:
        side = dataclasses.replace(side_of(module, self.args, self.kwargs), model=call)
        # An exception is the graph's own, which `compare` will meet again.
        with keeping_the_streams(), collector_paused(), held(_QUIET), suppress(Exception):
            self._streams.restore()
            return run_natively(side, **options)
        return None


class Difference(NamedTuple):
    """A pass that `compare` has found wrong."""

    step: Step
    before: Listing
    after: Listing
    report: Report


class Judge:
    """A subtle fault can leave the results as they were to the last bit, and then only a run in float64 shows it.

    That costs several plain runs. So passes that change only the last bits wait, and share the next one.
    """

    def __init__(self, call: Call, module: nn.Module, snapshot: Snapshot) -> None:
        self._call = call
        self._waiting: list[tuple[Step, Snapshot]] = []
        self.notes: dict[str, str] = {}  # of what `compare` left out, each with the first pass that it holds for
        self.first = self.latest = self._plain(module, snapshot)
        self._wide = call.results(module, is_wide=True) if call.tolerance is None else None
        snapshot.undo_writes()

    def is_in_doubt_already(self, module: nn.Module, snapshot: Snapshot) -> bool:
        """Whether the graph fails to give the same finite results twice."""
        if self.first is None or _error(self._plain(module, snapshot), self.first) > 0:
            return True
        return not all(result.data.isfinite().all() for result in self.first.values() if result.is_made)

    def after_pass(self, step: Step, module: nn.Module, after: Snapshot) -> Difference | None:
        """The first wrong pass so far, unless it is still waiting."""
        earlier, self.latest = self.latest, self._plain(module, after)
        error = _error(self.latest, earlier)
        if self._call.tolerance is not None:
            return self._ask(step, after) if error > self._call.tolerance else None
        self._waiting.append((step, after))
        epsilon = _epsilon(module, self.latest or {})
        is_in_doubt = error > math.sqrt(epsilon) or (error > 0 and self._wide is None)
        # In 16 bits a fault hides easily, and a later pass may undo it. Tensors that wait would fill the memory.
        may_wait = error <= _LAST_BITS * epsilon and epsilon <= torch.finfo(torch.float32).eps and not is_in_doubt
        if may_wait and after.has_the_tensors_of(step.before):
            return None
        return self.settle(module, is_in_doubt=is_in_doubt)

    def settle(self, module: nn.Module | None = None, *, is_in_doubt: bool = False) -> Difference | None:
        """Judge the passes that wait. `module` is the last one's result, if nothing has touched it since."""
        if not self._waiting:
            return None
        (*earlier, (step, after)), self._waiting = self._waiting, []
        wide = self._call.results(module or after.rebuild().module, is_wide=True)
        after.undo_writes()
        if self._differs(wide):
            for its_step, its_result in earlier:
                its_wide = self._call.results(its_result.rebuild().module, is_wide=True)
                if self._differs(its_wide) and (difference := self._ask(its_step, its_result)):
                    return difference
                self._wide = its_wide
        is_in_doubt, self._wide = is_in_doubt or self._differs(wide), wide
        return self._ask(step, after) if is_in_doubt else None

    def overall_error(self) -> float | None:
        """The largest between a result before the first pass and after the last, if they can be paired."""
        error = _error(self.latest, self.first)
        return error if math.isfinite(error) else None

    def _plain(self, module: nn.Module, snapshot: Snapshot) -> Results | None:
        """None also for a graph that writes its weights, since only a recorded run sees what it writes."""
        results = self._call.results(module)
        return None if snapshot.undo_writes() else results

    def _differs(self, wide: Results | None) -> bool:
        if wide is None or self._wide is None:
            return wide is not self._wide
        for place, error in errors_between(wide, self._wide).items():
            # A gradient arrives rounded to its leaf's dtype, which may tip a few of its elements.
            is_rounded = place.kind == "gradient" and place in wide
            if error > max(_WIDE_ROUNDING, torch.finfo(wide[place].dtype).eps / 8 if is_rounded else 0):
                return True
        return False

    def _ask(self, step: Step, result: Snapshot) -> Difference | None:
        before, after = Listing(*step.before.rebuild()), Listing(*result.rebuild())
        report = self._call.compare(before, after)
        if report.failure is not None:
            return Difference(step, before, after, report)
        for note in report.comparison.notes if report.comparison else ():
            self.notes.setdefault(note, step.name)
        return None


def _error(mine: Results | None, theirs: Results | None) -> float:
    if mine is None or theirs is None:
        return math.inf
    return max(errors_between(mine, theirs).values(), default=math.inf)


def _epsilon(module: nn.Module, results: Results) -> float:
    """That of the coarsest dtype among the weights, the inputs and the results."""
    dtypes = {result.dtype for result in results.values()} | {weight.dtype for weight in module.parameters()}
    return max((torch.finfo(dtype).eps for dtype in dtypes if dtype.is_floating_point), default=0)
