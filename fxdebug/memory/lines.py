"""The lines behind a pile of tensors: the one that made its latest, and the one that puts them there."""

import ast
import itertools
import os
import re
from collections.abc import Iterable, Iterator
from types import CodeType, FrameType, FunctionType

from fxdebug.blame.exception import look_up
from fxdebug.capture import source, stacks
from fxdebug.capture.source import Sources
from fxdebug.capture.tape import TAG, Op, RawStack, Tape
from fxdebug.memory import graphs
from fxdebug.memory.holders import Pile
from fxdebug.schema.circumstances import Holder
from fxdebug.schema.wording import file_name

_ADDS = r"(\[.*\])?(\.(setdefault\(.*\)\.)?(append|appendleft|extend|insert|update)\(| *\+=)|\[.*\] *=[^=]"


def holder_of(pile: Pile, maker: Op | None, keeping: RawStack) -> Holder:
    made = [] if maker is None else [*maker.stack, *(place for s in maker.scope.outwards() for place in s.stack)]
    return Holder(
        name=pile.name,
        tensors=pile.count,
        bytes=pile.size,
        keeps_graphs=pile.oldest_node is not None,
        made=_text([place for place in made if stacks.is_own_script(place[0].co_filename)][:1]),
        kept=_text(keeping),
        keeper=pile.keeper,
    )


def maker_of(pile: Pile, tapes: Iterable[Tape]) -> Op | None:
    """The op that made its latest tensor, on one of these tapes or on that with which its graph is tagged."""
    if pile.latest is None:
        return None
    node = graphs.node_of(pile.latest)
    own = [node.metadata[TAG]] if node is not None and TAG in node.metadata else []
    ops = (op for tape in (*tapes, *own) for op in reversed(tape.ops))
    return next((op for op in ops if any(value.ref() is pile.latest for value in op.outputs)), None)


def line_that_keeps(pile: Pile, running: Iterable[CodeType]) -> RawStack:
    """The only line that adds to a variable of that name, in the running code or in the class of its owner."""
    name = re.sub(r"\[.*?\]", "", pile.name).rpartition(".")[2]
    escaped = re.escape(name)
    adds = re.compile(rf"\b{escaped}({_ADDS}| *= .*\b{escaped}\b)")
    if pile.count == 1 and pile.oldest_node is None:
        adds = re.compile(rf"\b{escaped} *= .*(cat|stack|concatenate|append)\(.*\b{escaped}\b")
    methods = [one for kind in type(pile.owner).__mro__ for one in vars(kind).values() if type(one) is FunctionType]
    codes = [code for top in (*running, *(method.__code__ for method in methods)) for code in _with_inner(top)]
    sources, found = Sources(), {}
    for code in dict.fromkeys(codes):
        if stacks.is_own_script(code.co_filename) and name in (
            *code.co_names,
            *code.co_varnames,
            *code.co_freevars,
            *code.co_cellvars,
        ):
            for offset, _, line in code.co_lines():
                frames = sources.frames([(code, offset)]) if line else ()
                if frames and adds.search(frames[0].code):
                    found[code.co_filename, line] = code, offset
    keys = re.findall(r"\['(\w+)'\]", pile.name)
    if len(found) > 1 and keys:
        return _only([place for place in found.values() if keys[-1] in sources.frames([place])[0].code])
    return _only(list(found.values()))


def loop_over_a_cycle(running: Iterable[FrameType]) -> str:
    """The line of a `for` that these frames are in, and that makes an `itertools.cycle`, which no variable holds."""
    for frame in running:
        variables = frame.f_globals | stacks.variables_of(frame)
        statement = source.statement(frame.f_code, frame.f_lasti)
        while statement is not None:
            calls = ast.walk(statement.iter) if isinstance(statement, ast.For) else ()
            if any(isinstance(call, ast.Call) and look_up(call.func, variables) is itertools.cycle for call in calls):
                return f"{os.path.basename(frame.f_code.co_filename)}:{statement.lineno}"
            statement = getattr(statement, "parent", None)
    return ""


def _only(places: RawStack) -> RawStack:
    return places if len(places) == 1 else []


def _with_inner(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _with_inner(constant)


def _text(stack: RawStack) -> str:
    return "".join(f"{file_name(frame)}:{frame.line}" for frame in Sources().frames(stack))
