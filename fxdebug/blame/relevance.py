"""Which ops of a program's step a report shows. The rest is set-up, logging, and calls that played no part."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from typing import Any

from fxdebug.blame.blame import Blame
from fxdebug.capture.modules import Tree
from fxdebug.capture.tape import OUTSIDE, Op, Scope, Tape, Value

_MAX_CALLS = 4  # of one model. Each token that is generated depends on all the calls before it.


def relevant_ops(tape: Tape, blame: Blame | None) -> list[Op]:
    """All that led to the failure or to the loss, and the whole of each module call that did."""
    if blame is None or not tape.is_of_a_program:
        return tape.ops
    calls: dict[Scope, list[Op]] = defaultdict(list)
    for op in tape.ops:
        if op.scope is not tape.root:
            calls[_outermost(op.scope)].append(op)
    named = [blame.red, blame.leaf, *blame.reads.ops[:1], *blame.related, *blame.path, *blame.candidates]
    certain = set(_ops_in(tape, [*named, *blame.facts.values()]))
    wanted = certain | set(_ops_in(tape, list(tape.losses)))
    shown: Counter[Tree] = Counter()
    kept: list[Op] = []
    units = dict.fromkeys(op if op.scope is tape.root else _outermost(op.scope) for op in tape.ops)
    for unit in reversed(units):
        ops = [unit] if isinstance(unit, Op) else calls[unit]
        if wanted.isdisjoint(ops):
            continue
        if isinstance(unit, Scope) and unit.site is not None:
            shown[unit.site.tree] += 1
            if shown[unit.site.tree] > _MAX_CALLS and certain.isdisjoint(ops):
                continue
        kept += reversed(ops)
        wanted.update(_ops_in(tape, [value for op in ops for value in op.inputs]))
    return kept[::-1]


def _outermost(scope: Scope) -> Scope:
    while scope.parent is not None and scope.parent.parent is not None:
        scope = scope.parent
    return scope


def _ops_in(tape: Tape, item: Any) -> Iterator[Op]:
    if isinstance(item, list):
        for entry in item:
            yield from _ops_in(tape, entry)
    elif isinstance(item, Op):
        yield item
    elif isinstance(item, Value) and item.op != OUTSIDE:
        yield tape.ops[item.op]
