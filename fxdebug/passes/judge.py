"""Whether a pass has changed the graph's results: a cheap look after each, and `compare` where that leaves doubt."""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.fx.experimental.const_fold import FoldedGraphModule

from fxdebug import compat, compat_fx
from fxdebug.capture.patching import Patch, held
from fxdebug.capture.random_state import RandomState, keeping_the_streams
from fxdebug.checking.record import with_gradients
from fxdebug.comparing.compare import compare
from fxdebug.comparing.distance import FLOAT32
from fxdebug.comparing.native_runs import run_natively
from fxdebug.comparing.results import Results, errors_between, outputs_in
from fxdebug.comparing.sides import side_of
from fxdebug.passes import shapes
from fxdebug.passes.fault import Fault, Step
from fxdebug.passes.listing import Listing
from fxdebug.passes.outputs import PlainRun, notes_on_outputs, structure_of
from fxdebug.passes.snapshot import Snapshot
from fxdebug.report import Report
from fxdebug.safety.gc_pause import collector_paused
from fxdebug.safety.interrupts import suppress
from fxdebug.schema.wording import rough
from fxdebug.tensors.containers import Path, find_arguments

# These only say when to look closer. Whether a pass is wrong is for `compare` to say.
_FLOAT64_ROUNDING = 1e-12
_LAST_BITS = 8  # epsilons

_UNSEEN = 100  # times. An error so much larger than the one that `compare` has measured is none that it has judged.

_QUIET = Patch(compat_fx.GraphModuleCall, "__call__", lambda original: compat_fx.call_quietly)


class Call:
    """Runs any module on the user's inputs and from the same state of the random streams, and leaves no mark."""

    def __init__(self, module: nn.Module, args: Any, kwargs: Any, backward: bool, tolerance: float | None) -> None:
        self.args, self.kwargs, self.backward, self.tolerance = tuple(args), dict(kwargs or {}), backward, tolerance
        if backward and not any(weight.requires_grad for weight in module.parameters()):
            self.args, self.kwargs = with_gradients(self.args, self.kwargs)
        self._streams = RandomState().add_others()

    def plain(self, module: nn.Module, snapshot: Snapshot) -> PlainRun:
        run = PlainRun(unflattens=compat_fx.unflattens_its_outputs(module))

        def call(*args: Any, **kwargs: Any) -> Any:
            returned = module(*args, **kwargs)
            with compat.unobserved():
                run.structure, run.aliases = structure_of(returned), _aliases(returned, args, kwargs)
            return returned

        run.results = self._run(module, call, backward=self.backward) or {}
        run.has_written_weights = snapshot.undo_writes()
        return run

    def in_float64(self, module: nn.Module) -> Results | None:
        """None if it raises."""
        return self._run(module, module, backward=self.backward, is_wide=True)

    def shapes(self, module: nn.Module) -> shapes.Shapes:
        """Those of the nodes that run without raising."""
        found: shapes.Shapes = {}
        self._run(module, functools.partial(shapes.measure, module, found), backward=False)
        return found

    def compare(self, before: Listing, after: Listing, tolerance: float | None) -> Report:
        after.make_names_unique()
        for module in (before.module, after.module):
            if isinstance(module, FoldedGraphModule) and not module.has_folding_been_run:
                with torch.enable_grad():
                    module.run_folding()  # its `__call__` would, which a recorded run goes past
        with keeping_the_streams():
            self._streams.restore()
            return compare(before.module, after.module, self.args, self.kwargs, self.backward, tolerance)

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
        self._waiting: list[tuple[Step, Snapshot]] = []  # each with the module that it left
        self._measured: dict[Step, float] = {}  # the error that `compare` found, and let pass
        self.notes: dict[str, str] = {}  # each with the first pass that it holds for
        self.first = self.latest = call.plain(module, snapshot)
        # The results before the passes that wait. A tolerance of the user's needs no runs in float64.
        self._float64 = call.in_float64(module) if call.tolerance is None else None
        snapshot.undo_writes()

    def is_in_doubt_already(self, module: nn.Module, snapshot: Snapshot) -> bool:
        """Whether the graph fails to give the same finite results twice."""
        if _error(self._call.plain(module, snapshot), self.first) > 0:
            return True
        return not all(result.data.isfinite().all() for result in self.first.results.values() if result.is_made)

    def after_pass(self, step: Step, module: nn.Module, after: Snapshot) -> Difference | None:
        """Run the module that the pass has left. Returns the first wrong pass so far, unless that is still waiting."""
        earlier, self.latest = self.latest, self._call.plain(module, after)
        for note in notes_on_outputs(earlier, self.latest):
            self.notes.setdefault(note, step.name)
        error, epsilon = _error(self.latest, earlier), _epsilon(module, self.latest.results)
        if self._call.tolerance is not None:
            return self._ask(step, after, self._call.tolerance) if error > self._call.tolerance else None
        self._waiting.append((step, after))
        gross = math.sqrt(epsilon)
        if error > gross or (error > 0 and self._float64 is None):
            return self.settle(module, must_ask=True)
        is_rounding = error <= _LAST_BITS * epsilon
        is_coarse = epsilon > FLOAT32  # a fault hides easily, and a later pass may undo it
        has_new_tensors = not after.has_the_tensors_of(step.before)  # which would fill the memory as they wait
        return self.settle(module) if is_coarse or has_new_tensors or not is_rounding else None

    def settle(self, module: nn.Module | None = None, *, must_ask: bool = False) -> Difference | None:
        """Judge the passes that wait, all by one run in float64, and one by one only if that differs.

        `module` is the last one's result, if nothing has touched it since. With `must_ask`, `compare` is asked about
        the last one whatever that run shows.
        """
        if not self._waiting:
            return None
        (*earlier, (last, after)), self._waiting = self._waiting, []
        results = self._call.in_float64(module or after.rebuild().module)
        after.undo_writes()
        if self._differs(results):
            for step, snapshot in earlier:
                between = self._call.in_float64(snapshot.rebuild().module)
                if self._differs(between) and (difference := self._ask(step, snapshot)):
                    return difference
                self._float64 = between
        must_ask = must_ask or self._differs(results)
        self._float64 = results
        return self._ask(last, after) if must_ask else None

    def find_unseen_change(self, step: Step, module: nn.Module, earlier: PlainRun) -> Fault | None:
        """A gross change between the plain runs that `compare` didn't meet, since it works on copies."""
        error = _error_of_outputs(self.latest, earlier) or 0
        rounding = max(math.sqrt(_epsilon(module, self.latest.results)), self._call.tolerance or 0) if error else 0
        if error <= max(rounding, _UNSEEN * self._measured.get(step, math.inf)):
            return None
        return Fault("unseen", f"an output is off by {rough(error)} of its size, though copies of the two graphs agree")

    def overall_error(self) -> float | None:
        return _error_of_outputs(self.latest, self.first)

    def _differs(self, results: Results | None) -> bool:
        """Whether these results in float64 differ from the last ones that were found right."""
        if results is None or self._float64 is None:
            return results is not self._float64
        for place, error in errors_between(results, self._float64).items():
            # A gradient arrives rounded to its leaf's dtype, which may tip a few of its elements.
            is_rounded = place.kind == "gradient" and place in results
            if error > max(_FLOAT64_ROUNDING, torch.finfo(results[place].dtype).eps / 8 if is_rounded else 0):
                return True
        return False

    def _ask(self, step: Step, result: Snapshot, tolerance: float | None = None) -> Difference | None:
        before, after = Listing(*step.before.rebuild()), Listing(*result.rebuild())
        report = self._call.compare(before, after, tolerance)
        if report.failure is not None:
            return Difference(step, before, after, report)
        assert report.comparison is not None
        self._measured[step] = float(report.comparison.error or 0)
        for note in report.comparison.notes:
            self.notes.setdefault(note, step.name)
        return None


def _aliases(returned: Any, args: Any, kwargs: Any) -> set[Path]:
    inputs = [found.tensor for found in find_arguments(args, kwargs)]
    outputs = outputs_in(returned).items()
    return {place.path for place, tensor in outputs if any(compat.shares_memory(tensor, given) for given in inputs)}


def _error(mine: PlainRun, theirs: PlainRun) -> float:
    """Infinite where plain runs can't tell: if one has raised, or has written weights, which only `compare` follows."""
    if mine.has_written_weights or theirs.has_written_weights:
        return math.inf
    return max(errors_between(mine.results, theirs.results).values(), default=math.inf)


def _error_of_outputs(mine: PlainRun, theirs: PlainRun) -> float | None:
    """The largest, if they can be paired. A gradient or a running mean may be nothing but rounding."""
    outputs = ({place: one for place, one in run.results.items() if place.kind == "output"} for run in (mine, theirs))
    error = max(errors_between(*outputs).values(), default=math.inf)
    return error if math.isfinite(error) else None


def _epsilon(module: nn.Module, results: Results) -> float:
    """That of the coarsest dtype among the weights, the inputs and the results."""
    dtypes = {result.dtype for result in results.values()} | {weight.dtype for weight in module.parameters()}
    return max((torch.finfo(dtype).eps for dtype in dtypes if dtype.is_floating_point), default=0)
