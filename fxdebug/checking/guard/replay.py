"""Replaying a guarded call that failed, under the tracer and from the state in which it began."""

import contextlib
import dataclasses
from typing import Any, Literal

import torch
from torch import Tensor, nn

from fxdebug import compat, tracebacks
from fxdebug.blame.blame import Blame, error_text
from fxdebug.blame.exception import causes, is_asynchronous, is_out_of_memory
from fxdebug.capture import context, specs, stacks
from fxdebug.capture.nonfinite.taint import autocast_state
from fxdebug.capture.random_state import RandomState
from fxdebug.capture.recorder import Recorder
from fxdebug.capture.restoring import RestoringRecorder
from fxdebug.capture.snapshot import Contents, Preserved, write_back
from fxdebug.capture.tape import Op, Scope, Tape
from fxdebug.checking import ranks
from fxdebug.checking.dry_run import Seeds, dry_run
from fxdebug.checking.invocation import Invocation
from fxdebug.checking.ledger import Check
from fxdebug.checking.options import Options
from fxdebug.checking.recording import open_recording
from fxdebug.interrupts import Steps, switch
from fxdebug.tensors.containers import outputs_of

Phase = Literal["forward", "backward"]

_MAX_COPIED = 16_384  # elements. A smaller buffer is copied on every call; of a larger, only writes are noticed.


class StartingPoint:
    """The state in which a call began. Taking it is the hot path of guard mode."""

    backwards = 0  # how many backward passes the call itself has run
    has_returned = False

    def __init__(self, check: Check, invocation: Invocation) -> None:
        self.check = check
        self.invocation = invocation
        self.roots: list[nn.Module] = []
        self.parameters: list[Tensor | None] = []
        self._random = RandomState()
        self._autocast = autocast_state()
        self._has_grad, self._is_inference = torch.is_grad_enabled(), torch.is_inference_mode_enabled()
        self._contents = Contents(detaches=True)
        self._modules: set[nn.Module] = set()
        self._copies: list[tuple[Tensor, Tensor, int]] = []
        with compat.no_torch_function():
            for item in (*invocation.args, *invocation.kwargs.values()):
                self._contents.add(item)
            self._versions = [(tensor, compat.version(tensor), "an input") for tensor in self._contents.tensors]
        if invocation.module is None:
            self._random.add_others(quickly=True)
        if (root := invocation.root) is not None:
            self.add_module(root)

    def add_module(self, root: nn.Module) -> None:
        """Take in a module's state, before its first call."""
        if root in self._modules:
            return
        self.roots.append(root)
        first = len(self._contents.tensors)
        modules, custom, buffers, parameters = compat.survey(root)
        self.parameters += parameters
        self._modules.update(modules)
        for module in custom:
            self._contents.add_module(module)
        if custom:
            self._random.add_others(quickly=True)
        if state := buffers + self._contents.tensors[first:]:
            self._keep(state)

    def has_history(self) -> bool:
        """Whether a gradient may flow on from the call into an input or an attribute."""
        return any([tensor.requires_grad for tensor in self._contents.tensors])  # noqa: C419 - faster

    def explain_exception(self, error: Exception, phase: Phase, gradients: dict[int, Tensor] | None = None) -> Blame:
        replayed, obstacle = None, self._obstacle(error, phase)
        if not obstacle:
            replayed, obstacle = self._replay(gradients)
        kind, message = type(error).__name__, error_text(error)
        if replayed is not None and replayed.kind == "exception":
            if (replayed.error_type, replayed.message) == (kind, message):
                return replayed
            if self._is_compiled():
                replayed.notes.append(f"This is the error of an eager replay. The compiled call raised {kind}.")
                return replayed
        blame = self._by_traceback(error, phase)
        blame.notes.append(
            f"{obstacle or 'The replay did not fail in the same way'}, so this shows only the traceback."
        )
        return blame

    def explain_nonfinite(
        self,
        message: str,
        phase: Phase,
        gradients: dict[int, Tensor] | None = None,
    ) -> Blame | None:
        """With no message the value may be harmless, and only a replay that fails makes it a failure."""
        replayed, obstacle = None, self._obstacle(None, phase)
        if self.check.presumed is not None:
            obstacle = "The call was taken for a repeat"
        if not obstacle:
            replayed, obstacle = self._replay(gradients)
        if replayed is not None and replayed.kind == "nonfinite":
            return replayed
        if not message:
            return None
        blame = Blame(self.bare_tape(), "nonfinite", phase, None, message, replayed=not obstacle)
        blame.notes.append(f"{obstacle or 'The replay did not fail in the same way'}, so the origin is not known.")
        return blame

    def bare_tape(self) -> Tape:
        """A tape that holds the call's inputs and nothing else."""
        return open_recording(Recorder(), self.invocation, Options(), None, readable=False)

    def _keep(self, tensors: list[Tensor]) -> None:
        with compat.unobserved():
            for tensor in tensors:
                if nn.parameter.is_lazy(tensor):
                    continue
                if tensor.numel() <= _MAX_COPIED and type(tensor) is Tensor and not tensor.requires_grad:
                    self._copies.append((tensor, tensor.clone(), compat.version(tensor)))
                else:
                    self._versions.append((tensor, compat.version(tensor), "a large buffer"))

    def _is_compiled(self) -> bool:
        wrapped = any(compat.compiled_original(m) or compat.is_compiled_in_place(m) for m in self._modules)
        return wrapped or self.check.is_compiled

    def _obstacle(self, error: BaseException | None, phase: Phase) -> str:
        chain = list(causes(error)) if error else []
        if any(map(is_asynchronous, chain)):
            return "The device can't be used after this asynchronous error, and the call was not replayed"
        if any(map(is_out_of_memory, chain)):
            return "A replay would need the memory that just ran out"
        is_in_a_backward = not self.has_returned and (error is None or phase == "backward")
        if self.backwards > int(is_in_a_backward):  # the one that is under way is counted already
            return "The call was not replayed: it had finished a backward pass, and may have updated its weights since"
        if any(map(ranks.communicates, self._modules)):
            return "The call was not replayed: it has collectives in it, and the other ranks would not join them"
        for tensor, version, what in self._versions:
            if compat.version(tensor) != version:
                return f"The call could not be replayed: {what} was overwritten in place"
        return ""

    def _replay(self, gradients: dict[int, Tensor] | None) -> tuple[Blame | None, str]:
        """The replay's first failure, or else why the replay proves nothing."""
        invocation = self.invocation
        if invocation.module is not None:
            invocation = dataclasses.replace(invocation, module=ranks.unwrapped(invocation.module))
        with context.replaying(), dry_run(invocation, RestoringRecorder) as run:
            run.options, run.backwards_left = self.check.ledger.options, self.backwards
            self._rewind(run.preserved)
            with _modes(self._has_grad, self._is_inference, self._autocast), ranks.NoCollectives() as barrier:
                blame = run.find_failure(_seeds(gradients) if gradients else None)
            if barrier.was_hit:
                return None, "The replay stopped at a collective, which the other ranks would not have joined"
            was_written = run.preserved.was_written
            if any(version < 0 and was_written(tensor) for tensor, version, _ in self._versions):
                return None, "The call could not be replayed: it overwrites an input or a large buffer in place"
            if any(parameter is not None and was_written(parameter) for parameter in self.parameters):
                return None, "The call could not be replayed: it writes to its own parameters"
        return blame, ""

    def _rewind(self, preserved: Preserved) -> None:
        for root in self.roots:
            preserved.module(root)
        self._contents.restore()
        for tensor, copy, version in self._copies:
            preserved.may_write(tensor)
            write_back(tensor, copy, version)
        self._random.restore()

    def _by_traceback(self, error: Exception, phase: Phase) -> Blame:
        tape = self.bare_tape()
        blame = Blame(tape, "exception", phase, None, error_text(error), type(error).__name__)
        found = tracebacks.entries(error.__traceback__)
        if phase == "backward" or any(map(is_asynchronous, causes(error))):
            blame.frames = stacks.raw(found)  # where it was noticed, which proves nothing about a node
            return blame
        selves = (entry.tb_frame.f_locals.get("self") for entry in reversed(found))
        sites = (tape.main.find(m) for m in selves if tape.main and isinstance(m, nn.Module))
        marker = Op(specs.MARKER, Scope(tape.root, next(filter(None, sites), None), []), stacks.raw(found))
        tape.ops.append(marker)
        blame.red = marker
        return blame


@switch
def _modes(has_grad: bool, is_inference: bool, autocast: dict[str, torch.dtype]) -> Steps[None]:
    with compat.grad_mode(has_grad=has_grad, is_inference=is_inference), contextlib.ExitStack() as stack:
        for device in {*autocast, *autocast_state()}:
            dtype = autocast.get(device)
            # A cast that the replay cached would tie the next real call to the replay's graph.
            stack.enter_context(torch.autocast(device, dtype, dtype is not None, cache_enabled=False))
        yield


def _seeds(gradients: dict[int, Tensor]) -> Seeds:
    def seeds(result: Any) -> list[tuple[Tensor, Tensor]]:
        pairs = []
        for index, tensor in enumerate(outputs_of(result)):
            # After a write to a view, its gradient arrives at its base instead.
            start = tensor if index in gradients else compat.base_of(tensor)
            given = gradients.get(index, gradients.get(~index))
            if start is not None and given is not None and given.shape == start.shape:
                pairs.append((start, given))
        return pairs

    return seeds
