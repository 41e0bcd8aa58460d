"""Learning from a model's calls whether a replay of one would be faithful, and go unnoticed."""

import os
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from fxdebug import compat
from fxdebug.calls import ranks
from fxdebug.calls.invocation import Invocation
from fxdebug.capture import context, stacks
from fxdebug.capture.isolation.reach import Reach
from fxdebug.capture.isolation.threads import shared_with_other_threads
from fxdebug.capture.recorder import Recorder
from fxdebug.capture.snapshot import BOOKKEEPING, Contents, is_large
from fxdebug.capture.tape import Op, Tape, Value
from fxdebug.guard.starting_point import StartingPoint
from fxdebug.job.guard_memory import MAX_AWAITING
from fxdebug.job.model import Check
from fxdebug.safety import faults
from fxdebug.tensors.containers import outputs_of

_LARGEST_CACHE = 1 << 30  # bytes. A call that replaces a cache's tensors can't free them while they are held.
_TORCHS_TOOLS = stacks.TORCH_FOLDER + os.path.join("nn", "utils")
_OF_NO_USER = ("torch.", "fxdebug.")  # the homes of hooks that keep no books


class Lesson:
    """One recorded call. The very first may set things up, as no later one does, so it teaches nothing."""

    _reach: Reach | None = None  # as it was before the call
    _foreign = ""

    def __init__(self, recorder: Recorder, check: Check, invocation: Invocation) -> None:
        self._recorder, self._check, self._invocation = recorder, check, invocation
        self._tape, self._first = recorder.tape, len(recorder.tape.ops)
        self._is_wanted = check.is_studied and check.step > 1 and not check.ledger.pace.obstacle
        if self._is_wanted and not check.ledger.pace.is_routine:  # such a sample can't afford it
            with faults.contained("study the model"), context.unrecorded():
                self._reach = Reach(invocation.callee, invocation.args, invocation.kwargs)
                self._foreign = _foreign_state(self._reach, invocation)

    def learn(self, result: Any) -> None:
        """The call has returned this."""
        if self._is_wanted:
            pace = self._check.ledger.pace
            pace.obstacle, earlier = "it could not be studied", pace.obstacle
            with faults.contained("study the model"), context.unrecorded():
                pace.obstacle = earlier or next(filter(None, self._obstacles(result)), "")

    def _obstacles(self, result: Any) -> Iterator[str]:
        tape = self._tape
        yield "it holds a whole training loop" * (self._recorder.tape is not tape or tape.broken)
        roots = [self._invocation.root] if self._invocation.module is not None else tape.models()
        parts = (part for root in roots if root is not None for part in root.modules())
        yield "TorchScript holds its state" * any(isinstance(part, torch.jit.ScriptModule) for part in parts)
        ops, start = tape.ops[self._first :], StartingPoint(self._check, self._invocation)
        for model in tape.models() if self._invocation.module is None else ():
            start.add_module(model)
        yield "it runs a backward pass" * any(op.spec.name == "backward" for op in ops)
        yield _hooks_on(start.modules)
        yield _cudnn_dropout(start.modules)
        yield "a weight has a hook" * any(map(compat.has_gradient_hooks, start.parameters))
        yield "it has collectives" * (ranks.has_peers() and _communicates(start, ops))
        yield "it overwrites its state or an input" * any(_overwrites(start, tape, self._first, op) for op in ops)
        yield "it hands out results that it doesn't return" * any(map(self._is_a_result, _left_behind(start, result)))
        if self._reach is not None:
            yield self._reach.obstacle or self._foreign or _what_is_not_rewound(self._reach, start)

    def _is_a_result(self, tensor: Tensor) -> bool:
        """As an auxiliary loss is, and the weight that torch's own `weight_norm` computes is not."""
        value = self._recorder.values.known(tensor)
        if value is None or value.op < self._first or not value.requires_grad:
            return False
        return not any(code.co_filename.startswith(_TORCHS_TOOLS) for code, _ in self._tape.ops[value.op].stack)


def _foreign_state(reach: Reach, invocation: Invocation) -> str:
    """A guard screens the gradients of the model's own parameters alone. A function's are all that it calls."""
    own = set(reach.modules if invocation.module is None else invocation.module.modules())
    if any(compat.own_parameters(other) or compat.own_buffers(other) for other in reach.modules if other not in own):
        return "it may call a module that is no part of it"
    held = set(map(id, _tensors_held(invocation, own)))
    others = (tensor for tensor in reach.tensors if id(tensor) not in held and not isinstance(tensor, nn.Parameter))
    if any(tensor.requires_grad for tensor in others):
        return "it may use a tensor from outside that takes a gradient"
    return ""


def _what_is_not_rewound(reach: Reach, start: StartingPoint) -> str:
    """A replay would find that as the call has left it, and not as the call found it."""
    changed = [holder.item for holder in reach.holders if holder.has_changed()]
    rewound = start.rewound() - shared_with_other_threads() if changed else set()
    for item in changed:
        if id(item) not in rewound:
            return f"it may change a {type(item).__name__} that can't be rewound"
    return ""


def _left_behind(start: StartingPoint, result: Any) -> list[Tensor]:
    """The tensors that the call's arguments and modules now hold, and that are not among its outputs."""
    returned = set(map(id, outputs_of(result)))
    return [tensor for tensor in _tensors_held(start.invocation, start.modules) if id(tensor) not in returned]


def _tensors_held(invocation: Invocation, modules: Iterable[nn.Module]) -> list[Tensor]:
    contents = Contents()
    contents.add((invocation.args, invocation.kwargs))
    for module in modules:
        contents.add([item for name, item in vars(module).items() if name not in BOOKKEEPING and not is_large(item)])
    return contents.tensors


def after_a_backward(start: StartingPoint) -> None:
    if start.overwritten():
        start.check.ledger.pace.obstacle = "its inputs or weights are overwritten before its backward"


def after_a_guarded_call(start: StartingPoint) -> None:
    """What shows without a tape, in case the model has changed its ways. Call it with torch functions disabled."""
    ledger = start.check.ledger
    if obstacle := _hooks_on(start.hooked) or "it overwrites its state or an input" * bool(start.overwritten()):
        ledger.pace.obstacle = obstacle
    is_crowded = len(ledger.guard.awaiting_backward) >= MAX_AWAITING
    if is_crowded or start.holds_more_than(_LARGEST_CACHE):
        ledger.pace.distrust_replays()


def _cudnn_dropout(modules: Iterable[nn.Module]) -> str:
    """cuDNN draws an RNN's dropout from a stream of its own, which a replay would move on."""
    layers = (module for module in modules if isinstance(module, nn.RNNBase))
    if any(layer.dropout and layer.training and next(layer.parameters()).is_cuda for layer in layers):
        return "it has an RNN with dropout"
    return ""


def _hooks_on(modules: Iterable[nn.Module]) -> str:
    hooks = (hook for module in modules for hook in compat.hooks_of(module))
    return "it has a hook" * any(not _home(hook).startswith(_OF_NO_USER) for hook in hooks)


def _home(hook: Any) -> str:
    return str(getattr(hook, "__module__", None))


def _communicates(start: StartingPoint, ops: Sequence[Op]) -> bool:
    """A custom Function may hide a collective, as SyncBatchNorm's and those of tensor parallelism do."""
    has_shards = any(type(parameter) is not nn.Parameter for parameter in start.parameters)
    doubtful = (
        op for op in ops if op.spec.role == "opaque" or "c10d" in op.spec.target or "distributed" in op.spec.target
    )
    return (
        has_shards or any(map(ranks.communicates, start.modules)) or any(op.spec.name != "_DDPSink" for op in doubtful)
    )


def _overwrites(start: StartingPoint, tape: Tape, first: int, op: Op) -> bool:
    is_a_norm = op.spec.hidden_writes is not None and op.spec.hidden_writes.reason == "statistics"
    written = [*(() if op.spec.role == "view" else op.targets), *(u.old for u in op.updates if not is_a_norm)]
    bases = [_base(tape, first, value) for value in written]
    outside = [tensor for base in bases if base.op < first and (tensor := base.tensor()) is not None]
    return any(not start.has_a_copy_of(tensor) and not _counts_batches(op, tensor) for tensor in outside)


def _counts_batches(op: Op, tensor: Any) -> bool:
    return getattr(op.scope.site and op.scope.site.ref(), "num_batches_tracked", None) is tensor


def _base(tape: Tape, first: int, value: Value) -> Value:
    """The value in which this one's memory was made, or came into the call."""
    while value.op >= first:
        op = tape.ops[value.op]
        if op.targets:
            value = op.targets[op.outputs.index(value)]
        elif op.spec.role == "view" and value.memory is not None and op.inputs:
            value = op.inputs[0]
        else:
            break
    return value
