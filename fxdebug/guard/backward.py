"""Guard mode's backward pass: screen the leaves' gradients, and replay the call if one isn't finite."""

import functools
import itertools
import operator
from collections.abc import Iterable, Sequence
from typing import Any

from torch import Tensor, nn

from fxdebug import compat
from fxdebug.blame.blame import Blame, error_text
from fxdebug.blame.exception import is_out_of_memory
from fxdebug.blame.gradient import blame_received, fails_to_unpack
from fxdebug.blame.old_graphs import FREED, explain_old_graph
from fxdebug.capture.backward.hooks import BackwardPass, walk
from fxdebug.capture.backward.scale import Scale, is_a_usual_scale
from fxdebug.capture.context import thread
from fxdebug.capture.tape import SHALLOW, Tape
from fxdebug.guard import collectives, explanations, replay_check, whole_weights
from fxdebug.guard.calls import SPENT, TAGS, GuardedCall, are_any_tagged
from fxdebug.guard.doubtful_results import complaint, doubtful_results
from fxdebug.job.check import Check
from fxdebug.job.job import latest_step
from fxdebug.job.trained_models import PassedCall
from fxdebug.reporting import policy
from fxdebug.reporting.policy import BackwardResult, Blamed
from fxdebug.safety import faults
from fxdebug.schema.wording import flag_name
from fxdebug.tensors import screen

Arrived = dict[GuardedCall, dict[int, Tensor]]  # the gradients of each call's outputs

_LEAST_DIVISOR = 1024  # of gradients that have overflowed, so that they are sure not to do so again
_first_node = operator.attrgetter("start.first_node")


class Guards:
    """The guarded calls that one backward pass runs through, or inside of."""

    step: GuardedCall | None = None  # the one that has started this pass itself
    _born_in = ""  # the first autograd node of the loss that made a non-finite gradient
    _unwatched: Any = None  # its last, which needs no hook
    _bad: tuple[Tensor, screen.Bounds] | None = None
    _is_screened = False

    def __init__(self, watched: BackwardPass) -> None:
        self._watched = watched
        self._call = watched.call
        self._hooks: list[Any] = []
        self._arrived: Arrived = {}
        self._outputs: list[Any] = []
        self._nearest: list[Any] = []  # the first autograd nodes from the roots on
        self._loss_screens: screen.Queue[str] = screen.Queue()
        self.passed: list[PassedCall] = []
        self.checks: list[Check] = []
        self.modules: list[nn.Module] = []
        self._ends: set[Any] = set()  # the outputs below which lies nothing but the call itself
        self._is_whole = True  # the leaves are the calls' parameters, so their graphs need no walk

    @classmethod
    def find(cls, watched: BackwardPass) -> "Guards | None":
        has_tags = are_any_tagged()
        if thread.guarded is None and not has_tags:
            return None
        guards = cls(watched)
        if isinstance(thread.guarded, GuardedCall) and watched.call.accumulates and not compat.in_backward():
            guards._add_step(thread.guarded)
        if has_tags:
            watched.stop_short(guards._is_an_end)
        for call in guards._arrived:
            guards.passed.append(PassedCall(call.check, call.start.roots, call.tape))
            guards.checks.append(call.check)
            guards.modules += call.start.roots
        return guards if guards._arrived else None

    def watch_the_loss(self) -> None:
        """Screen the gradients in the first nodes of a loss that nothing has recorded."""
        first = min(map(_first_node, self._arrived))
        of_the_loss = []
        for node in self._nearest:
            if node not in self._ends and compat.sequence_nr(node) >= first and not self.is_inside(node):
                of_the_loss.append(node)
        if of_the_loss and len(self._nearest) < SHALLOW and self._feeds_only_calls(of_the_loss[-1]):
            self._unwatched = of_the_loss.pop()  # a bad gradient that arrives, and that no other has made, is its
        for node in of_the_loss:
            self._hooks.append(node.register_hook(self._screen_in_the_loss))

    def _feeds_only_calls(self, node: Any) -> bool:
        return {None, *self._ends}.issuperset(map(operator.itemgetter(0), node.next_functions))

    def is_inside(self, node: Any) -> bool:
        """Whether one of the calls made this autograd node."""
        return self._maker(node) is not None

    def _maker(self, node: Any) -> GuardedCall | None:
        number = compat.sequence_nr(node)
        for call in self._arrived:
            if call.start.first_node <= number < call.start.end_node:
                return call
        return None

    def judge_loss(self, losses: Sequence[Tensor]) -> None:
        """Judge the loss of a backward inside a guarded step, while the weights are still those that made it."""
        step, error = self.step, None
        if step is None:
            return
        with faults.contained("judge the loss"):
            message = complaint(doubtful_results(losses, screen.read_nonfinite(losses)), "the loss")
            if message:
                blame = explanations.explain_nonfinite(step.start, message, "forward")
                error = None if blame is None else policy.end_forward(step.check, blame, losses)
        if error is not None:
            raise error

    def bare(self) -> tuple[Check, Tape]:
        """The call that is nearest to the loss, for a failure that no replay can explain."""
        call = next(iter(self._arrived))
        return call.check, call.start.bare_tape()

    def explain_exception(self, error: Exception) -> Blamed | None:
        reached = {call: arrived for call, arrived in self._arrived.items() if arrived or call is self.step}
        if not reached:
            return self._blame_the_loss(error)
        blamed = _best(
            (call, explanations.explain_backward_exception(call.start, error, got)) for call, got in reached.items()
        )
        if is_out_of_memory(error) or (blamed is not None and blamed.blame.red is not None):
            return blamed
        return self._explain_node(error) or blamed

    def _blame_the_loss(self, error: Exception) -> Blamed:
        check, tape = self.bare()
        blame = Blame(
            tape, "exception", "backward", None, error_text(error), type(error).__name__, is_in_unrecorded_loss=True
        )
        tape.readable = not is_out_of_memory(error)
        failed = next((node for node in self._nearest if fails_to_unpack(node, error)), None)
        if failed is not None:
            blame.circumstances["failed_outside"] = failed.name()
            explain_old_graph(blame, self._watched, failed)
        return Blamed(check, blame)

    def _explain_node(self, error: Exception) -> Blamed | None:
        """Blame the node whose saved tensor the caller has overwritten or freed, which no replay would show."""
        oldest = min(self._arrived, key=lambda call: call.start.first_node)
        for node in self._watched.owners.order:
            maker = self._maker(node)
            call = maker or (oldest if compat.sequence_nr(node) < oldest.start.first_node else None)
            is_freed_by_this_pass = maker is not None and not maker.is_finished and FREED in error_text(error)
            if call is not None and not is_freed_by_this_pass and fails_to_unpack(node, error):
                blame = explanations.explain_node(call.start, error, node, self._watched.owners.order)
                if blame is None:
                    return None
                explain_old_graph(blame, self._watched, node)
                return Blamed(call.check, blame)
        return None

    def first_bad(self, results: Any) -> tuple[Tensor, screen.Bounds] | None:
        """Screen the leaves' gradients, or the `results` of `grad`, unless that is done."""
        if not self._is_screened:
            self._bad = self._first_bad_leaf() if self._call.accumulates else _first_bad_result(results)
            self._is_screened = True
        return self._bad

    def result(self, results: Any) -> BackwardResult:
        """Explain a gradient that isn't finite."""
        for call in self._arrived:
            if call.check.plan.is_automatic and not call.is_finished:
                replay_check.after_a_backward(call.start)
        result = BackwardResult(self.checks, self.modules, self._call.accumulates)
        bad = self.first_bad(results)
        if bad is None:
            return result
        result.note_nonfinite(self._watched)
        if not result.is_news:  # so it isn't worth a replay
            return result
        if result.scale is None:
            result.blamed = self._explain_leaf(result, *bad) if result.accumulates else self._explain(bad[1])
        else:
            result.blamed = self._explain_under_a_scale(result.scale, bad[1])
            result.explain = functools.partial(self._explain, bad[1])
        return result

    def uncount(self) -> None:
        """Forget a pass that autograd has refused, so that the step which started it can still be replayed."""
        if self.step is not None:
            self.step.start.backwards -= 1

    def release(self) -> None:
        for hook in self._hooks:
            hook.remove()
        if self._call.retains_graph:
            return
        for call in self._arrived:
            call.end_backward()
        if not self._call.inputs:
            for node in self._outputs:
                node.metadata[SPENT] = True

    def _add_step(self, step: GuardedCall) -> None:
        step.start.backwards += 1
        self.step = step
        self._arrived[step] = {}
        self._outputs = list(self._watched.roots)
        self._is_whole = False

    def _is_an_end(self, node: Any) -> bool:
        """Take in the next node from the roots on. True for an output below which nothing needs to be looked at."""
        if len(self._nearest) < SHALLOW:
            self._nearest.append(node)
        if TAGS in node.metadata and self._await(node):
            self._ends.add(node)
            return True
        return False

    def _screen_in_the_loss(self, produced: Sequence[Tensor | None], incoming: Sequence[Tensor | None]) -> None:
        """Note the loss's node in which a gradient goes bad, since no replay repeats the loss."""
        if self._born_in or screen.are_gradients_surely_finite(produced):
            return
        with faults.contained("screen a gradient"), compat.no_torch_function():
            name, gradients = compat.running_autograd_node().name(), [g for g in produced if g is not None]
            if not all(gradient.is_cpu for gradient in gradients):
                for gradient in gradients:
                    self._loss_screens.put(name, gradient)
            elif screen.read_nonfinite(gradients):
                self._born_in = name

    def _await(self, node: Any) -> bool:
        """Keep the gradient that reaches an output. True if nothing below it needs to be looked at."""
        is_whole = False
        for tag, index, slot in node.metadata[TAGS]:
            if (call := tag.call()) is not None:
                keep = functools.partial(_keep, self._arrived.setdefault(call, {}), index, slot)
                self._hooks.append(node.register_prehook(keep))
                self._outputs.append(node)
                is_whole = call.memory.only_parameters_are_leaves and not call.start.has_history()
                self._is_whole &= is_whole
        return is_whole

    def _first_bad_leaf(self) -> tuple[Tensor, screen.Bounds] | None:
        bad_before_the_reduction = whole_weights.screens()
        measured, bad = screen.read_gradients(self._leaves())
        latest_step().note_gradients(measured if bad is None else None)
        return bad or bad_before_the_reduction()

    def _leaves(self) -> list[Tensor]:
        """The calls' parameters and the graph's leaves. The graph lacks FSDP's shards and a reentrant checkpoint's."""
        if self._is_whole and len(self._arrived) == 1:
            return next(iter(self._arrived)).start.parameters
        parameters = list(itertools.chain.from_iterable(call.start.parameters for call in self._arrived))
        leaves = dict(zip(map(id, parameters), parameters, strict=True))
        if self._is_whole:
            return list(leaves.values())
        count = len(leaves)
        leaves |= {
            id(node.variable): node.variable for node in walk(self._outputs) if type(node) is compat.AccumulateGrad
        }
        for call in self._arrived:
            call.memory.only_parameters_are_leaves = len(leaves) == count and len(call.start.roots) == 1
        return list(leaves.values())

    def _owner(self, leaf: Tensor) -> GuardedCall | None:
        """The call whose parameter this is. Those come first among the leaves."""
        return next((call for call in self._arrived if any(p is leaf for p in call.start.parameters)), None)

    def _explain_leaf(self, result: BackwardResult, leaf: Tensor, bounds: screen.Bounds) -> Blamed | None:
        """Blame a bad `.grad`, which need not be from this pass, from these calls, or even from this rank."""
        if result.has_unsynced_failure or (blamed := self._explain(bounds)) is None:
            return None
        check, blame = blamed
        if blame.red is not None or blame.is_in_unrecorded_loss:
            return blamed
        if any(other.model.gradients_are_bad for other in result.checks):
            return None  # an earlier backward left it there
        if not blame.replayed:
            return blamed
        owner = self._owner(leaf)
        if owner is None and any(call.start.has_history() for call in self._arrived):
            return None  # it was born in the code before the call
        if owner is not None and result.has_peers:
            in_order = [weight for root in owner.start.roots for weight in root.parameters()]  # as a trace has them
            first = screen.read_gradients(in_order)[1] or (leaf, bounds)
            return Blamed(owner.check, blame_received(owner.start.bare_tape(), *first))
        check.model.schedule.trace_for_a_while()
        blame.notes.append("It may also have come into `.grad` from other code that uses these weights.")
        return blamed

    def _explain_under_a_scale(self, scale: Scale, bounds: screen.Bounds) -> Blamed | None:
        """Replay with small gradients, to find one that no scale would cure. A routine overflow gets no replay."""
        first = next(iter(self._arrived))
        may_be_a_weight = not (scale.is_a_scalers or is_a_usual_scale(scale.value))
        keeps_falling = first.memory.overflows.keep_falling(scale.value, first.check.model.finite_call is not None)
        if not (may_be_a_weight or (keeps_falling and not first.check.plan.is_automatic)):
            return None
        if any(collectives.has_results(call.start) for call in self._arrived):  # which would not shrink
            return None
        divisor = max(scale.value, _LEAST_DIVISOR)
        with compat.unobserved():
            shrunk = {call: {at: g / divisor for at, g in got.items()} for call, got in self._arrived.items()}
        blamed = self._explain(bounds, shrunk)
        if blamed is None or blamed.blame.red is None or blamed.blame.is_in_unrecorded_loss:
            return None
        blamed.blame.is_incurable |= self.step is None  # a step scales its own loss in the replay too
        return blamed

    def _explain(self, bounds: screen.Bounds, gradients: Arrived | None = None) -> Blamed | None:
        if all(call.check.options.on_nonfinite == "ignore" for call in self._arrived):
            return None
        message = f"a leaf's gradient holds {flag_name(bounds.flag)}"
        calls = (gradients or self._arrived).items()
        blamed = _best(
            (call, explanations.explain_nonfinite(call.start, message, "backward", got)) for call, got in calls
        )
        born_in = next((name for name, bounds in self._loss_screens.settle() if bounds.flag), self._born_in)
        if blamed is None:
            return None
        blame = blamed.blame
        if born_in and blame.replayed:  # in a term of the loss that uses the weights
            blame.is_in_unrecorded_loss = True
            blame.notes = []
        if blame.is_in_unrecorded_loss:  # the replay knows only its own first node
            blame.facts = {"autograd_node": born_in or (self._unwatched.name() if self._unwatched else "")}
            blame.bad_values = None
        return blamed


def _keep(arrived: dict[int, Tensor], index: int, slot: int, gradients: Sequence[Tensor | None]) -> None:
    if (gradient := gradients[slot]) is not None:
        arrived[index] = gradient


def _first_bad_result(results: Sequence[Any]) -> tuple[Tensor, screen.Bounds] | None:
    return next(((results[index], bounds) for index, bounds in screen.read_nonfinite(results).items()), None)


def _best(replays: Iterable[tuple[GuardedCall, Blame | None]]) -> Blamed | None:
    """Of several calls, the one in which the failure began, or may have, rather than one that it passed through."""
    weaker: list[Blamed] = []
    for call, blame in replays:
        if blame is None:
            continue
        if blame.red is not None and blame.red is not blame.tape.output:
            return Blamed(call.check, blame)
        weaker.append(Blamed(call.check, blame))
    return min(weaker, key=lambda blamed: (blamed.blame.replayed, blamed.blame.red is not None), default=None)
