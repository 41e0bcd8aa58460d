"""Where a failure happened, as a key that is the same for its repeats and for no other failure."""

import re
import weakref
from collections.abc import Hashable

from fxdebug.blame.blame import Blame
from fxdebug.capture import source, stacks
from fxdebug.capture.modules import Site, Tree
from fxdebug.capture.tape import OUTSIDE, Op, Tape, Value

_LINES = 2  # of a stack: an op's own, and the one that called it, since the first may be in a shared function
_PARTICULARS = re.compile(r"""-?\d[\d.]*(e[-+]?\d+)?|'[^']*'|"[^"]*\"""")  # numbers and quoted text
_END_OF_A_SENTENCE = re.compile(r"\. |\n")


def key_of(blame: Blame, *, is_raised: bool) -> Hashable:
    """The model, the module's path, the line or the input, and for an exception what it says."""
    red, tape = blame.red, blame.tape
    if isinstance(red, Value) and red.op != OUTSIDE:
        red = tape.ops[red.op]
    where = None
    if isinstance(red, Op):
        where = _of_op(red)
    elif red is not None:
        where = _of_outsider(red, tape)
    # A program's tape has no main model, and that of a guarded call in the same program has.
    is_in_a_module = isinstance(red, Op) and red.scope.site is not None
    model = None if blame.phase == "update" or is_in_a_module or tape.main is None else _of_model(tape.main)
    detail = red.facts.get("bad_state") if isinstance(red, Op) and red.facts else None
    if blame.kind == "exception":
        detail = _PARTICULARS.sub("", _END_OF_A_SENTENCE.split(blame.message, maxsplit=1)[0])
    elif blame.mistake is not None:
        detail = blame.mistake.rule
    elif blame.is_in_unrecorded_loss:
        detail = blame.facts.get("autograd_node")
    return blame.kind, blame.phase, blame.error_type, is_raised, model, where, detail


def _of_op(op: Op) -> Hashable:
    stack = list(op.stack)
    for scope in op.scope.outwards():
        is_outermost = scope.parent is not None and scope.parent.parent is None
        if not (is_outermost and scope.site and scope.site.tree.has_weights):  # a model is one, whoever calls it
            stack += scope.stack
    own = [(code, offset) for code, offset in stack if stacks.is_users(code.co_filename)]
    lines = tuple((code, source.position(code, offset)) for code, offset in own[:_LINES])
    inputs = tuple(value.path[0] for value in op.inputs if value.path)
    node = op.graph_node and (op.graph_node.name, op.graph_stack)  # each subgraph has names of its own
    return op.spec.name, node, op.scope.site and _of_site(op.scope.site), lines, inputs


def _of_outsider(value: Value, tape: Tape) -> Hashable:
    """The key of a tensor that no recorded op made. One without a name is known by its first use."""
    if value.samples is not None:
        return value.samples.path
    if value.path is not None:
        return value.path
    if value.is_parameter:
        return id(value.tensor())
    if value.owner is not None:
        return _of_site(value.owner[0]), value.owner[1]
    user = next((op for op in tape.ops if value in op.inputs), None)
    return user and (_of_op(user), user.inputs.index(value))


def _of_site(site: Site) -> Hashable:
    return _of_model(site.tree), site.path


def _of_model(tree: Tree) -> Hashable:
    """A model's key. One without weights goes by its class, since a loss module may be made anew for each step."""
    return weakref.ref(tree) if tree.has_weights else tree.top.type
