"""The search for the first step of `torch.compile` after which a side's results are wrong."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from torch import Tensor, fx

from fxdebug import compat_compiler
from fxdebug.capture.tape import Op
from fxdebug.comparing import results
from fxdebug.comparing.compiled import locating
from fxdebug.comparing.compiled.against_eager import AgainstEager
from fxdebug.comparing.compiled.builds import AOT_STEPS, INDUCTOR_STEPS, Build, Step
from fxdebug.comparing.compiled.kernels import PointwiseOps
from fxdebug.comparing.compiled.locating import Located
from fxdebug.comparing.compiled.outcomes import Outcome, outcome_of
from fxdebug.comparing.compiled.parting import Compare
from fxdebug.comparing.compiled.retracing import GraphCall, Retrace, Retracer, Traced
from fxdebug.comparing.compiled.rounding import Baseline, Difference
from fxdebug.comparing.compiled.subject import Subject
from fxdebug.comparing.compiled.user_ops import UserOps
from fxdebug.safety import faults
from fxdebug.schema.facts import Facts

_APPROXIMATE = 1e-3  # how far off a quick formula for one op may be


@dataclass(frozen=True)
class Fault:
    stage: str | None
    step: str  # a `Step` in lower case, "stale" for Dynamo's cached code, or nothing if it isn't known
    difference: Difference
    op: Op | None = None
    facts: Facts = dataclasses.field(default_factory=Facts)
    is_drowned: bool = False  # only a run in float64 shows it
    notes: tuple[str, ...] = ()


class Search:
    """Each graph is judged on the inputs that it gets when all graphs run eagerly."""

    is_partial = False  # something could not be judged

    def __init__(self, subject: Subject, real: Outcome, compare: Compare) -> None:
        self._subject, self._compare = subject, compare
        self._has_raised = real.error is not None
        self._against_eager = AgainstEager(subject.side)
        run = functools.partial(
            outcome_of, self._against_eager.watched, backward=subject.backward, reach=subject.ran.reach
        )
        self._retracer = Retracer(run)
        self._builds: dict[tuple[Traced, Step, bool], Build] = {}

    @functools.cached_property
    def user_ops(self) -> UserOps:
        return UserOps(self._subject.ran.tape)

    @property
    def has_kernels(self) -> bool:
        return any(Step.KERNELS in build.reached for build in self._builds.values())

    def first_fault(self, *, has_agreed: bool, builds_kernels: bool) -> Fault | None:
        """If the real call has agreed, only a fault that drowns is sought."""
        self._retrace = retrace = self._retracer.afresh()
        if not retrace.is_whole:
            self.is_partial = True
            return None
        if fault := self._in_dynamo(retrace, "dynamo"):
            return fault
        tries = [] if has_agreed else [(Step.POST_GRAD_PASSES, False)]
        if self._subject.rounding.can_drown_a_fault:
            tries.append((Step.POST_GRAD_PASSES, True))
        if builds_kernels:
            tries.append((Step.KERNELS, False))
        for step, is_wide in tries:
            for call in retrace.calls:
                if fault := self._in_a_graph(call, step, is_wide):
                    return fault
        if not builds_kernels and (fault := self._in_a_pointwise_kernel(is_wide=tries[-1][1])):
            return fault
        cached = self._retracer.as_cached()
        return self._in_dynamo(cached, "stale") if cached.is_whole else None

    def _in_dynamo(self, retrace: Retrace, step: str) -> Fault | None:
        subject, outcome = self._subject, retrace.outcome
        if (outcome.error is not None and not self._has_raised) or not outcome.draws_like(subject.eager):
            self.is_partial = True
            return None
        difference = subject.baseline.difference(outcome)
        if not difference.is_fault and not (difference.error and self._may_have_drowned(retrace)):
            return None
        fault = Fault("dynamo", step, difference, is_drowned=not difference.is_fault)
        with faults.contained("find the op that Dynamo got wrong"):
            if outcome.error is None:
                backward = subject.backward and (difference.phase == "backward" or fault.is_drowned)
                parting = self._against_eager.parting(self._compare, retrace.pieces.calls, backward=backward)
                if parting.before is not None and len(parting.before) == 1:
                    op = self.user_ops.of_reported_node(parting.before[0], parting.nodes_before)
                    fault = dataclasses.replace(fault, op=op, facts=parting.facts)
        return None if fault.is_drowned and fault.op is None else fault

    def _may_have_drowned(self, retrace: Retrace) -> bool:
        subject = self._subject
        given: Sequence[Tensor] = list(results.state_of(subject.side.invocation, subject.ran.reach).values())
        return subject.rounding.can_drown_a_fault and self._against_eager.is_all_in_graphs(retrace.pieces.calls, given)

    def _in_a_graph(self, call: GraphCall, last: Step, is_wide: bool, first: Step = Step.DYNAMO) -> Fault | None:
        """Go back from the last step for as long as the graph is wrong. The first step counts as right."""
        reached = self._build(call, Step.POST_GRAD_PASSES, is_wide).reached
        if last is Step.KERNELS and last not in reached:
            return None
        judge = self._judge(call, first, is_wide)
        difference = judge(last)
        self.is_partial |= difference is None
        if difference is None or not difference.is_fault:
            return None
        steps = sorted(step for step in reached if first <= step <= last)
        suspects, built = [steps.pop()], last
        while (step := steps.pop()) is not first:
            if (earlier := judge(step)) is None:
                suspects.append(step)
            elif earlier.is_fault:
                difference, suspects, built = earlier, [step], step
            else:
                break
        if is_wide and Step.AOT_TRACING in suspects:  # it bakes in constants that go by the dtype, such as an eps
            return self._in_a_graph(call, last, is_wide, first=Step.AOT_TRACING)
        located = Located()
        with faults.contained("find the op that was compiled wrongly"):
            located = self._locate(call, step, built, difference, is_wide)
        op = self._user_op(call, located)
        if is_wide and op is None:  # code that can't be seen into may have rounded on its own
            self.is_partial = True
            return None
        stages = {_stage_of(each, call.traced) for each in suspects}
        name = suspects[0].name.lower() if len(suspects) == 1 else ""
        return Fault(stages.pop() if len(stages) == 1 else None, name, difference, op, located.facts, is_wide)

    def _in_a_pointwise_kernel(self, *, is_wide: bool) -> Fault | None:
        """Rounding or other draws hide what the real kernels do, and to build them all again would be slow."""
        ops, places = PointwiseOps(), {}
        for call in self._retrace.calls:
            build = self._build(call, Step.POST_GRAD_PASSES, is_wide)
            if Step.KERNELS in build.reached and build.run(call, backward=self._subject.backward).error is None:
                for number, piece in enumerate(build.pieces.calls):
                    if isinstance(piece.code, fx.GraphModule):
                        ops.add(piece.code, piece.args)
                        places[piece.code.graph] = call, number
        if not places:
            return None
        rounding = self._subject.rounding
        tolerance = max(2 * rounding.precision, _APPROXIMATE, rounding.given or 0)
        found = ops.first_wrong(next(iter(places.values()))[0].traced.backend, tolerance)
        if found is None:
            return None
        (call, number), located = places[found.node.graph], locating.at_a_kernel(found.node)
        difference = Difference("mismatch", "backward" if number else "forward", None, found.error, tolerance)
        return Fault("inductor", "kernels", difference, self._user_op(call, located), located.facts)

    def _judge(self, call: GraphCall, first: Step, is_wide: bool) -> Callable[[Step], Difference | None]:
        """How each step's build differs from the first one's. None for one that can't be held against it."""
        backward, rounding = self._subject.backward, self._subject.rounding
        run = functools.partial(self._build(call, first, is_wide).run, call, backward=backward, is_wide=is_wide)
        baseline = Baseline(run, rounding.in_float64() if is_wide else rounding)
        expected = baseline.outcome

        def judge(step: Step) -> Difference | None:
            outcome = self._build(call, step, is_wide).run(call, backward=backward, is_wide=is_wide)
            is_broken = outcome.error is not None and (is_wide or not self._has_raised)
            if expected.error is not None or is_broken or not outcome.draws_like(expected):
                return None
            return baseline.difference(outcome)

        return judge

    def _build(self, call: GraphCall, step: Step, is_wide: bool) -> Build:
        """A constant that is folded is rounded to the graph's dtype, which would show in float64."""
        key = (call.traced, step, is_wide)
        if key not in self._builds:
            self._builds[key] = Build(call, step, folds_constants=not is_wide)
            if is_wide and self._subject.backward:
                self._builds[key].run(call, backward=True)  # so that the backward graph is compiled for its own dtypes
        return self._builds[key]

    def _locate(self, call: GraphCall, right: Step, wrong: Step, difference: Difference, is_wide: bool) -> Located:
        if wrong is Step.KERNELS:
            right = Step.JOINT_PASSES
        before, after = self._build(call, right, is_wide), self._build(call, wrong, is_wide)
        backward = self._subject.backward
        if (error := after.run(call, backward=backward).error) is not None:
            return locating.node_that_raised(error, call, after)
        if before.run(call, backward=backward).error is not None:
            return Located()
        if wrong is Step.KERNELS:
            return locating.in_the_kernels(call, before, difference, self._subject.rounding)
        located = locating.between_builds(self._compare, call, before, after, difference)
        if located.origin is not None:
            located.facts["inductor_passes"] = after.passes.that_changed(located.origin, wrong.name.lower())
        return located

    def _user_op(self, call: GraphCall, located: Located) -> Op | None:
        if located.origin is None:
            return None
        pieces = self._retrace.pieces.calls
        piece, inside = pieces[self._retrace.calls.index(call)], located.facts.get("op_before") or [""]
        return self.user_ops.of_dynamos_node(located.origin, piece, pieces, inside[0])


def _stage_of(step: Step, traced: Traced) -> str:
    if step in AOT_STEPS:
        return "aot_autograd"
    return "inductor" if step in INDUCTOR_STEPS or compat_compiler.is_inductor(traced.backend) else "backend"
