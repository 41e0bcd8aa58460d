"""`check_passes`: run the passes on a copy of the graph, and look at it after each."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NoReturn

import torch
from torch import fx, nn

from fxdebug import compat_fx
from fxdebug.calls.invocation import name_of
from fxdebug.capture.random_state import keeping_the_streams
from fxdebug.checking.record import invocation_of
from fxdebug.comparing.compare import check_tolerance
from fxdebug.passes.fault import Fault, Step
from fxdebug.passes.judge import Call, Difference, Judge
from fxdebug.passes.listing import Listing
from fxdebug.passes.lost_gradients import find_lost_gradient
from fxdebug.passes.outputs import find_other_structure
from fxdebug.passes.reporting import Reporter
from fxdebug.passes.schedule import Pass, Schedule, module_in, name_of_pass
from fxdebug.passes.shapes import MetaWatch, claims_in
from fxdebug.passes.snapshot import Snapshot, detach_meta
from fxdebug.passes.stale_code import find_stale_code, noting_recompiles
from fxdebug.passes.structure import find_malformed, graph_modules_in
from fxdebug.report import Report
from fxdebug.safety.gc_pause import collector_paused
from fxdebug.safety.interrupts import let_through


def check_passes(
    graph: fx.GraphModule | torch.export.ExportedProgram,
    passes: Iterable[Callable[..., Any]] | Callable[..., Any],
    args: Sequence[Any] = (),
    kwargs: Mapping[str, Any] | None = None,
    backward: bool = False,
    tolerance: float | None = None,
) -> Report:
    """Run a list of passes or a `PassManager` on a copy of the graph, and report the first that raises or breaks it.

    That pass is named in `comparison.stage`, and `failure` is None if there is none. The other arguments are those of
    `compare`. It saves nothing, and leaves the graph, the inputs and the random streams as they were.
    """
    if not isinstance(graph, fx.GraphModule | torch.export.ExportedProgram):
        advice = "; make one with fxdebug.trace or torch.export.export" if isinstance(graph, nn.Module) else ""
        raise TypeError(f"graph must be a GraphModule or an ExportedProgram, not {type(graph).__name__}{advice}")
    check_tolerance(tolerance)  # right passes may never come to `compare`
    module = graph if isinstance(graph, fx.GraphModule) else compat_fx.unguarded_module(graph)
    invocation_of(module, args, kwargs)
    with keeping_the_streams(), noting_recompiles():
        checker = _Checker(name_of(module), Call(module, args, kwargs, backward, tolerance))
        try:
            return checker.check(module, Schedule(passes, checker.run_pass))
        except _Leaving as leaving:
            outcome = leaving.outcome
    if isinstance(outcome, Exception):
        raise outcome
    return outcome


class _Leaving(BaseException):
    """Carries the report, or an error that is not the pass's, out of a PassManager, which would catch an Exception."""

    def __init__(self, outcome: Report | Exception) -> None:
        self.outcome = outcome


class _Checker:
    """A pass is judged when the next one is about to start, by the module that this one is handed."""

    _module: nn.Module  # the passes' own copy, or what they have made of it
    _snapshot: Snapshot  # of that module, as it was last found sound

    def __init__(self, name: str, call: Call) -> None:
        self._call = call
        self._reporter = Reporter(name, call)
        self._step: Step | None = None  # the latest

    def check(self, given: nn.Module, schedule: Schedule) -> Report:
        origins = self._begin(given)
        try:
            result = schedule.run(self._module)
        except Exception as error:  # from a PassManager's own work between two passes, such as its checks
            cause = error.__cause__ if type(error) is Exception and isinstance(error.__cause__, Exception) else error
            let_through(cause)
            self._fail(find_malformed(self._module) or Fault("refused", "", error=cause))
        self._finish_step(module_in(result, self._module))
        self._stop_at(self._judge.settle(self._module))
        with collector_paused():
            before = Listing(given, {original: copy for copy, original in origins.items()})
            return self._reporter.of_right_passes(before, Listing(self._module), len(schedule), self._judge)

    def run_pass(self, function: Pass, place: str, module: Any) -> Any:
        try:
            return self._run_pass(function, place, module)
        except Exception as error:
            let_through(error)
            raise _Leaving(error) from None

    def _run_pass(self, function: Pass, place: str, module: Any) -> Any:
        self._finish_step(module)
        step = self._step = Step(function, name_of_pass(function), place, self._snapshot)
        try:
            result = step.lines.run(function, module)
        except Exception as error:
            let_through(error)
            self._fail(Fault("raised", "", error=error))
        if isinstance(returned := module_in(result, module), nn.Module):
            self._module = returned
        return result

    def _begin(self, given: nn.Module) -> dict[fx.Node, fx.Node]:
        """Make the copy that the passes get, and see that it is sound. Returns the original of each of its nodes."""
        if fault := find_malformed(given) or find_stale_code(graph_modules_in(given)):
            raise _Leaving(self._reporter.of_fault(None, given, fault))
        users = Snapshot(given)
        module, origins = built = users.rebuild()
        detach_meta(built)
        self._module = module
        snapshot = self._snapshot = Snapshot(module, users)
        self._judge = Judge(self._call, module, snapshot)
        if self._judge.is_in_doubt_already(module, snapshot):
            one, other = Listing(*snapshot.rebuild()), Listing(*snapshot.rebuild())
            if (report := self._call.compare(one, other, self._call.tolerance)).failure is not None:
                raise _Leaving(self._reporter.of_comparison(None, one, other, report))
        claims = claims_in(module)
        self._meta = MetaWatch(claims, self._call.shapes(module) if claims else {})
        snapshot.undo_writes()
        return origins

    def _finish_step(self, module: Any) -> None:
        if (step := self._step) is None:
            return
        if not isinstance(module, nn.Module):
            kind = "None" if module is None else f"an object of type {type(module).__name__}"
            self._fail(Fault("returned", f"it hands on {kind} in the place of a module"))
        self._module = module
        self._fail_on(find_malformed(module))
        after = self._snapshot = Snapshot(module, step.before)
        edited = after.edited_since(step.before)
        for lazy in filter(compat_fx.is_lazy_graph_module, edited):
            lazy.recompile()  # but for our runs it would have yet to generate its code
        self._fail_on(find_stale_code(edited))
        earlier = self._judge.latest
        self._stop_at(self._judge.after_pass(step, module, after))
        self._fail_on(find_other_structure(earlier, self._judge.latest, module))
        self._fail_on(find_lost_gradient(earlier, self._judge.latest, step.before, module))
        self._fail_on(self._judge.find_unseen_change(step, module, earlier))
        claims = claims_in(module)
        if claims and (edited or not after.has_the_tensors_of(step.before) or not self._meta.has_seen(claims)):
            shapes = self._call.shapes(module)
            after.undo_writes()
            self._fail_on(self._meta.find_newly_stale(claims, shapes))

    def _fail_on(self, fault: Fault | None) -> None:
        if fault is not None:
            self._fail(fault)

    def _fail(self, fault: Fault) -> NoReturn:
        self._stop_at(self._judge.settle())  # an earlier pass may still turn out wrong
        raise _Leaving(self._reporter.of_fault(self._step, self._module, fault))

    def _stop_at(self, difference: Difference | None) -> None:
        if difference is not None:
            raise _Leaving(self._reporter.of_comparison(*difference))
