"""Checking, from a model's calls, whether a replay of one would be faithful, and go unnoticed."""

import os
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from fxdebug import compat, compat_distributed
from fxdebug.calls import ranks
from fxdebug.calls.invocation import Invocation
from fxdebug.capture import context, stacks
from fxdebug.capture.isolation.hooks import OF_ACCELERATE
from fxdebug.capture.isolation.reach import Reach
from fxdebug.capture.isolation.threads import shared_with_other_threads
from fxdebug.capture.recorder import Recorder
from fxdebug.capture.snapshot import BOOKKEEPING, Contents, is_large
from fxdebug.capture.tape import Op, Tape, Value
from fxdebug.guard import collectives, hooks, whole_weights
from fxdebug.guard.starting_point import StartingPoint
from fxdebug.job.check import Check
from fxdebug.job.guard_memory import MAX_AWAITING
from fxdebug.safety import faults
from fxdebug.tensors.containers import outputs_of
from fxdebug.tensors.devices import is_distributed

_LARGEST_CACHE = 1 << 30  # bytes. A call that replaces a cache's tensors can't free them while they are held.
_TORCHS_TOOLS = stacks.TORCH_FOLDER + os.path.join("nn", "utils")
_NOT_STATE = BOOKKEEPING | {OF_ACCELERATE}  # to look into its map of offloaded weights would load them
_OVERWRITES = "it overwrites its state or an input"


class ReplayCheck:
    """Searches one recorded call for an obstacle to replays. Make it as the call begins, and `finish` it after."""

    _reach: Reach | None = None  # as it was before the call
    _foreign = ""

    def __init__(self, recorder: Recorder, check: Check, invocation: Invocation) -> None:
        self._recorder = recorder
        self._check = check
        self._invocation = invocation
        self._tape = recorder.tape
        self._first = len(recorder.tape.ops)
        self._received = collectives.received
        schedule = check.model.schedule
        # The very first call may set things up, as no later one does.
        self._is_wanted = check.number > 1 and not schedule.obstacle
        if self._is_wanted and not schedule.is_routine_sample:  # such a sample can't afford it
            with faults.contained("study the model"), context.unrecorded():
                roots = [] if invocation.root is None else [invocation.root]
                self._reach = Reach(invocation.callee, invocation.args, invocation.kwargs, logs=hooks.logs(roots))
                hooks.learn(check, self._reach.modules)
                self._of_hooks = self._reach.state_of_hooks()
                self._foreign = _foreign_state(self._reach, invocation)

    def finish(self, result: Any) -> None:
        """Keep the model traced if the call, which has returned this, showed an obstacle."""
        if not self._is_wanted:
            return
        obstacle = "it could not be studied"
        with faults.contained("study the model"), context.unrecorded():
            obstacle = next(filter(None, self._obstacles(result)), "")
        self._check.model.schedule.keep_traced(obstacle)

    def _obstacles(self, result: Any) -> Iterator[str]:
        """Each obstacle in words, the cheapest to find first. Some of the strings are empty."""
        tape, invocation = self._tape, self._invocation
        if self._recorder.tape is not tape or tape.broken:
            yield "it holds a whole training loop"
        roots = tape.models() if invocation.module is None else [invocation.module]
        if any(isinstance(part, torch.jit.ScriptModule) for root in roots for part in root.modules()):
            yield "TorchScript holds its state"
        ops = tape.ops[self._first :]
        start = StartingPoint(self._check, invocation)
        for root in roots:
            start.add_module(root)
        if self._reach is not None:
            hooks.watch(roots, self._reach, self._of_hooks)
        if any(op.spec.name == "backward" for op in ops):
            yield "it runs a backward pass"
        yield _cudnn_dropout(start.modules)
        yield _hooks_after_accumulation(start.parameters)
        if ranks.has_peers() and _communicates(start, ops):
            yield "it has collectives"
        yield whole_weights.obstacle(start.modules)
        yield collectives.obstacle(collectives.received - self._received)
        of_hooks = hooks.rewound(roots)
        if any(id(tensor) not in of_hooks for op in ops for tensor in _overwritten(start, tape, self._first, op)):
            yield _OVERWRITES
        if any(map(self._is_a_result, _left_behind(start, result))):
            yield "it leaves a result with a gradient in an attribute or an argument, and doesn't return it"
        if self._reach is not None:
            if self._reach.hooks and any(map(self._is_a_result, _left_with_hooks(start, result))):
                yield "a hook keeps a result with a gradient, which the loss may use"
            yield self._reach.obstacle
            yield self._foreign
            yield _what_is_not_rewound(self._reach, start)

    def _is_a_result(self, tensor: Tensor) -> bool:
        """Whether the call computed it for the loss, as an auxiliary one is and `weight_norm`'s weight is not."""
        value = self._recorder.values.known(tensor)
        if value is None or value.op < self._first or not value.requires_grad:
            return False
        return not any(code.co_filename.startswith(_TORCHS_TOOLS) for code, _ in self._tape.ops[value.op].stack)


def _foreign_state(reach: Reach, invocation: Invocation) -> str:
    """The obstacle, if the call may train what isn't the model's own, whose gradients no guard would screen."""
    own = set(reach.modules if invocation.module is None else invocation.module.modules())
    if any(compat.own_parameters(other) or compat.own_buffers(other) for other in reach.modules if other not in own):
        return "it may call a module that is no part of it"
    held = set(map(id, _tensors_held(invocation, own)))
    others = (tensor for tensor in reach.tensors if id(tensor) not in held and not isinstance(tensor, nn.Parameter))
    if any(tensor.requires_grad for tensor in others):
        return "it may use a tensor from outside that takes a gradient"
    return ""


def _what_is_not_rewound(reach: Reach, start: StartingPoint) -> str:
    """The obstacle, if the call has changed an object that a replay couldn't take back first."""
    changed = [holder.item for holder in reach.holders if holder.has_changed()]
    if not changed:
        return ""
    rewound = start.rewound() | hooks.rewound(start.roots) | whole_weights.rewound(start.modules)
    rewound -= shared_with_other_threads()
    for item in changed:
        if id(item) not in rewound:
            return f"it may change a {type(item).__name__} that can't be rewound"
    return ""


def _left_behind(start: StartingPoint, result: Any) -> list[Tensor]:
    """The tensors that the call's arguments and modules now hold, and that are not among its outputs."""
    returned = set(map(id, outputs_of(result)))
    return [tensor for tensor in _tensors_held(start.invocation, start.modules) if id(tensor) not in returned]


def _left_with_hooks(start: StartingPoint, result: Any) -> list[Tensor]:
    """Likewise, all that its code can now reach."""
    returned = set(map(id, outputs_of(result)))
    reach = Reach(start.invocation.callee, logs=hooks.logs(start.roots))
    return [tensor for tensor in reach.tensors if id(tensor) not in returned]


def _tensors_held(invocation: Invocation, modules: Iterable[nn.Module]) -> list[Tensor]:
    contents = Contents()
    contents.add((invocation.args, invocation.kwargs))
    for module in modules:
        contents.add([item for name, item in vars(module).items() if name not in _NOT_STATE and not is_large(item)])
    return contents.tensors


def after_a_backward(start: StartingPoint) -> None:
    if start.overwritten():
        start.check.model.schedule.keep_traced("its inputs or weights are overwritten before its backward")


def after_a_guarded_call(start: StartingPoint) -> None:
    """Look for the obstacles that show without a tape. Call this with torch functions disabled."""
    model = start.check.model
    expects_a_backward = start.has_grad and model.finite_call is not None  # which looks for that too
    if not expects_a_backward and start.overwritten():
        model.schedule.keep_traced(_OVERWRITES)
    if collectives.has_results(start):
        model.schedule.keep_traced(collectives.obstacle(collectives.size_held()))
    if len(model.guard.awaiting_backward) >= MAX_AWAITING:
        model.schedule.trace_for_a_while(f"{MAX_AWAITING} of its calls have waited for one backward pass")
    elif start.holds_more_than(_LARGEST_CACHE):
        model.schedule.trace_for_a_while("it has replaced a cache that is too large to keep for a replay")


def _cudnn_dropout(modules: Iterable[nn.Module]) -> str:
    """The obstacle, if cuDNN draws an RNN's dropout. It has a stream of its own, which a replay would move on."""
    layers = (module for module in modules if isinstance(module, nn.RNNBase))
    if any(layer.dropout and layer.training and next(layer.parameters()).is_cuda for layer in layers):
        return "it has an RNN with dropout"
    return ""


def _hooks_after_accumulation(weights: Iterable[Tensor]) -> str:
    """The obstacle, if such a hook may use up or mend a gradient before it is screened, or can't be run again."""
    found = [hook for weight in weights for hook in compat.hooks_after_accumulation(weight)]
    if not found:
        return ""
    if is_distributed():  # to accumulate a gradient would start a reduction
        return "a weight has a hook that runs after its gradient is accumulated"
    names = Reach(*found, is_of_a_model=False).attributes
    has_in_place_ops = any(name.endswith("_") and not name.endswith("__") for name in names.used)
    may_write = has_in_place_ops or "grad" in names.assigned or not names.used.isdisjoint(("step", "zero_grad"))
    return "a weight has a hook that may change its `.grad`" if may_write else ""


def _communicates(start: StartingPoint, ops: Sequence[Op]) -> bool:
    """Whether the call may have run a collective that no replay has an answer to.

    A custom Function can hide one, as SyncBatchNorm's does, and so can a subclass of tensors.
    """
    for kind in set(map(type, start.parameters)):
        if not (issubclass(kind, nn.Parameter) or kind is Tensor or compat_distributed.is_a_dtensor(kind)):
            return True
    doubtful = (
        op for op in ops if op.spec.role == "opaque" or "c10d" in op.spec.target or "distributed" in op.spec.target
    )
    return any(op.spec.name not in compat_distributed.WITHOUT_HIDDEN_COLLECTIVES for op in doubtful)


def _overwritten(start: StartingPoint, tape: Tape, first: int, op: Op) -> list[Tensor]:
    """The tensors from before the call that the op wrote to, and of which there is no copy."""
    is_a_norm = op.spec.hidden_writes is not None and op.spec.hidden_writes.reason == "statistics"
    written = [] if op.spec.role == "view" else list(op.targets)
    if not is_a_norm:
        written += [update.old for update in op.updates]
    bases = [_base(tape, first, value) for value in written]
    outside = [tensor for base in bases if base.op < first and (tensor := base.tensor()) is not None]
    return [tensor for tensor in outside if not start.has_a_copy_of(tensor) and not _counts_batches(op, tensor)]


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
