"""Taking a model's hooks, and what they keep, back to how a guarded call found them.

A hook runs in a replay as a forward does. But it may be gone by then, and it usually keeps a log or a count outside
the model. What it changes is learnt by watching a whole step, since it may run in the backward pass.
"""

import functools
import itertools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from torch import Tensor, nn

from fxdebug import compat
from fxdebug.capture.isolation.data_copies import Container, Elements, Holder
from fxdebug.capture.isolation.hooks import is_users
from fxdebug.capture.isolation.reach import Reach
from fxdebug.capture.isolation.threads import shared_with_other_threads
from fxdebug.capture.snapshot import Preserved
from fxdebug.job.check import Check
from fxdebug.safety.interrupts import Steps, ensuring, switch
from fxdebug.safety.weak import WeakTable


class _Learnt:
    """What is known of one model's hooks. It may refer to the model, so only the model may own it."""

    had_new_hooks = False  # in its latest guarded call

    def __init__(self) -> None:
        self.keys: set[int] = set()  # of the hooks that have been studied
        self.watched: list[Holder] = []  # all that they can reach, as it was when the latest call began
        self.changing: dict[int, Callable[[], Holder]] = {}  # by its id: what copies a thing that they have changed

    def __reduce__(self) -> tuple[Any, ...]:
        return type(None), ()  # no copy or pickle of the model has it


class HookState:
    """One model's hooks, and what they change, at the start of a call."""

    def __init__(self, tables: list[dict[int, Any]], kept: list[Holder]) -> None:
        self.tables = {id(table): table.copy() for table in tables}
        self.kept = kept


_of_torch: WeakTable[nn.Module, set[int]] = WeakTable()  # the keys of a model's hooks, if none is the user's


def take(check: Check, root: nn.Module, modules: list[nn.Module], parameters: list[Tensor]) -> HookState | None:
    """The state as a call begins, or None if there are no hooks. Call it with torch functions disabled."""
    tables, learnt = compat.hook_tables_in_use(modules, parameters), _learnt_of(root)
    if not tables and learnt is None:
        return None
    if not (check.plan.is_automatic and check.plan.is_guarded):
        return HookState(tables, [])
    keys = set(itertools.chain.from_iterable(tables))
    if learnt is None:
        if keys == _of_torch.get(root) or not any(is_users(hook) for table in tables for hook in table.values()):
            _of_torch[root] = keys
            return HookState(tables, [])
        learnt = _start_learning(root)
    _compare(check, learnt)
    had_new_hooks, learnt.had_new_hooks = learnt.had_new_hooks, not keys <= learnt.keys
    if learnt.had_new_hooks:
        learnt.keys, learnt.watched = keys, Reach(root, logs=logs([root])).state_of_hooks()
        check.model.schedule.sample_next_call()
        if had_new_hooks:
            check.model.schedule.trace_for_a_while("it has had new hooks in one call after another")
    return HookState(tables, [*learnt.watched, *(copy() for copy in learnt.changing.values())])


def watch(roots: Sequence[nn.Module], reach: Reach, state: list[Holder]) -> None:
    """See, when the next call begins, which of the things that the hooks can reach have changed."""
    for root in roots if reach.hooks else ():
        learnt = _learnt_of(root) or _start_learning(root)
        learnt.keys, learnt.watched = set(itertools.chain.from_iterable(reach.hook_tables)), state


def learn(check: Check, roots: Iterable[nn.Module]) -> None:
    for learnt in filter(None, map(_learnt_of, roots)):
        _compare(check, learnt)


def rewound(roots: Iterable[nn.Module]) -> set[int]:
    """The ids of the objects that a replay takes back for the hooks' sake."""
    every = list(filter(None, map(_learnt_of, roots)))
    return {id(holder.item) for learnt in every for holder in learnt.watched} | logs(roots)


def logs(roots: Iterable[nn.Module]) -> set[int]:
    """The ids of the objects that the hooks are known to change."""
    return {key for learnt in filter(None, map(_learnt_of, roots)) for key in learnt.changing}


@switch
def rewinding(
    states: Sequence[HookState], modules: Iterable[nn.Module], parameters: list[Tensor], preserved: Preserved
) -> Steps[None]:
    """Go back to these states for a block of the dry run that `preserved` undoes. The earliest has the last word."""
    kept = [holder for state in reversed(states) for holder in state.kept if id(holder.item) not in preserved.shared]
    earlier = {key: table for state in reversed(states) for key, table in state.tables.items()}
    with compat.no_torch_function():
        tables = [*compat.global_hooks(), *(table for module in modules for table in compat.hook_tables(module))]
        of_weights = [table for weight in parameters for table in compat.gradient_hooks(weight)]
        present = [*map(Container, (*tables, *of_weights)), *(holder.in_full() for holder in kept)]

        for holder in kept:
            if isinstance(holder, Elements) and holder.has_changed():
                preserved.may_write(holder.item)  # which has the last word

    def come_back() -> None:
        for holder in reversed(present):
            holder.restore()

    with ensuring(come_back):
        for holder in kept:
            holder.restore()
        for table in tables:
            _refill(table, earlier.get(id(table), {}))
        for table in of_weights:  # one that was added since has seen the backward pass
            _refill(table, earlier.get(id(table), {}) | table)
        yield


def note_failures(weights: Iterable[Tensor]) -> list[tuple[Tensor, Exception]]:
    """A list that gets each weight whose hook raises in the running replay, with the error.

    A replay takes the gradients without accumulating them, so no autograd node is running then.
    """
    failures: list[tuple[Tensor, Exception]] = []

    def run(weight: Tensor, hook: Callable[[Tensor], Any], gradient: Tensor) -> Any:
        try:
            return hook(gradient)
        except Exception as error:
            failures.append((weight, error))
            raise

    for weight in weights:
        for table in compat.gradient_hooks(weight):
            table.update({key: functools.partial(run, weight, hook) for key, hook in table.items()})
    return failures


def _refill(table: dict[int, Any], hooks: dict[int, Any]) -> None:
    if list(table) != list(hooks):
        table.clear()
        table.update(hooks)


def _compare(check: Check, learnt: _Learnt) -> None:
    watched, learnt.watched = learnt.watched, []
    changed = [holder for holder in watched if id(holder.item) not in learnt.changing and holder.has_changed()]
    shared = shared_with_other_threads() if changed else set()
    for holder in changed:
        if (copy := holder.copier()) is not None and id(holder.item) not in shared:
            learnt.changing[id(holder.item)] = copy
        else:
            check.model.schedule.keep_traced(
                f"its hooks may change a {type(holder.item).__name__} that can't be rewound"
            )


def _learnt_of(root: nn.Module) -> _Learnt | None:
    return compat.notes_on_hooks(root).get(__name__)


def _start_learning(root: nn.Module) -> _Learnt:
    learnt = compat.notes_on_hooks(root)[__name__] = _Learnt()
    return learnt
