"""A traced run that leaves no mark and tells nobody: the core of `record`, `trace` and guard mode's replay."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, Generic, TypeVar

import torch
from torch import Tensor
from torch.utils.checkpoint import CheckpointFunction

from fxdebug import compat
from fxdebug.blame.blame import Blame, Gradients, error_text
from fxdebug.blame.exception import is_failure, is_out_of_memory
from fxdebug.blame.gradient import gradients_of
from fxdebug.blame.output import blame_output
from fxdebug.calls.invocation import Invocation
from fxdebug.calls.options import Options
from fxdebug.calls.recording import FailureHandler, blame_for, close_recording, handlers, open_recording
from fxdebug.capture import context
from fxdebug.capture.backward.engine import EngineCall
from fxdebug.capture.backward.hooks import BackwardPass, root_nodes, walk
from fxdebug.capture.context import thread
from fxdebug.capture.random_state import keeping_the_streams
from fxdebug.capture.recorder import Recorder
from fxdebug.capture.restoring import RestoringRecorder
from fxdebug.capture.snapshot import Preserved
from fxdebug.capture.tape import Tape
from fxdebug.safety.interrupts import Steps, Switch, ensuring, let_through, switch
from fxdebug.tensors import reading, screen
from fxdebug.tensors.containers import replace

AnyRecorder = TypeVar("AnyRecorder", bound=RestoringRecorder)
# From a call's result, the tensors to differentiate and the gradient that each starts with.
Seeds = Callable[[Any], Sequence[tuple[Tensor, Tensor]]]


class _StepOver(BaseException):
    """Ends the replay of a whole training step before it reaches the optimiser."""


class DryRun(FailureHandler, Generic[AnyRecorder]):
    """Makes one call, and is the handler of its tape. The first blame stays in `held`."""

    options = Options()
    backwards_left: int | None = None  # the call is cut short after so many of its own backward passes
    host: Recorder | None = None  # on whose tape the call goes, in place of a tape of its own
    obstacle = ""  # why it proves nothing
    accumulates = False  # its backward pass fills `.grad`, so that the hooks which wait for that run too
    _tape: Tape | None = None

    def __init__(self, invocation: Invocation, recorder: AnyRecorder) -> None:
        self.invocation = invocation
        self.recorder = recorder
        self.preserved = recorder.preserved
        self.gradients: Gradients = {}  # after the latest backward pass

    def open(self) -> None:
        if self.host is None:
            self._tape = open_recording(self.recorder, self.invocation, self.options, self)
        else:
            self.recorder.join(self.host)

    def call(self) -> Any:
        """Record the call, once the run is open, and return its result or raise its exception."""
        invocation = self.invocation
        with context.recording(self.recorder, thread.out_dir):
            return self.recorder.run(invocation.call, invocation.module, invocation.args, invocation.kwargs)

    def attempt(self) -> tuple[Any, Blame | None]:
        """Record the call, and judge nothing. Returns its result, or the blame for its exception."""
        self.open()
        try:
            return self._attempt()
        except _StepOver:
            return None, self.held

    def find_failure(self, seeds: Seeds | None) -> Blame | None:
        """Record the call, and blame the first failure: of its forward pass or, with seeds, of its backward."""
        self._first_node = compat.next_sequence_nr()
        self.invocation = cut_loose(self.invocation)
        if self.invocation.root is not None:
            self.preserved.module(self.invocation.root)
        self.open()
        blame = self._first_blame(seeds)
        if blame is not None:
            blame.gradients = blame.gradients or self.gradients
        return blame

    def close(self) -> None:
        if self._tape is not None:
            close_recording(self.recorder)
            handlers.pop(self._tape)  # this handler holds the tape, so the entry would never go by itself

    def prepare(self, tape: Tape) -> None:
        tape.is_measured = True

    def take_nonfinite(self, blame: Blame, results: Any) -> None:
        self.hold(blame)

    def take_exception(self, blame: Blame, error: BaseException) -> None:
        self.held = blame

    def end_backward(self, watched: BackwardPass, blame: Blame | None) -> None:
        self.gradients = gradients_of(watched, self.recorder.tape)
        if blame is not None and blame.tape is self.recorder.tape:  # the graph may reach into a checked call's
            self.hold(blame)

    def end_step(self, call: EngineCall) -> None:
        if self.backwards_left is not None:
            self.backwards_left -= 1
            if self.backwards_left <= 0 or self.held is not None:
                raise _StepOver

    def _attempt(self) -> tuple[Any, Blame | None]:
        try:
            return self.call(), None
        except Exception as error:  # the model's own, which is what a dry run is for
            if not is_failure(error):
                raise
            return None, blame_for(self.recorder, error)

    def _first_blame(self, seeds: Seeds | None) -> Blame | None:
        try:
            result, blame = self._attempt()
        except _StepOver:
            return self.held
        if blame is not None:
            return blame
        blame = blame_output(self.recorder, result)
        if self.has_run_backward and self.held is not None and self.held.kind == "nonfinite":
            return self.held
        if blame is not None:
            return self.traced_back(blame)
        self.held = None
        if seeds is not None:
            self._differentiate(seeds(result))
        return self.held

    def _differentiate(self, seeds: Sequence[tuple[Tensor, Tensor]]) -> None:
        tape = self.recorder.tape
        try:
            differentiate(seeds, self._first_node, accumulates=self.accumulates)
        except Exception as error:  # the model's own
            let_through(error)
            blame = Blame(tape, "exception", "backward", None, error_text(error), type(error).__name__)
            if is_out_of_memory(error):
                blame.facts["out_of_memory"] = True
            self.hold(blame)


@switch
def dry_run(
    invocation: Invocation,
    make_recorder: Callable[[Preserved], AnyRecorder],
    *,
    streams: Switch[None] | None = None,
    has_tensors: bool = True,
) -> Steps[DryRun[AnyRecorder]]:
    """Within the block the call can be made eagerly, apart from any running check. Afterwards it is undone.

    `streams` gives it other random streams than the global ones.
    """
    preserved = Preserved((invocation.args, invocation.kwargs), has_tensors=has_tensors)
    run = DryRun(invocation, make_recorder(preserved))
    with (
        context.suspended(),
        context.unguarded(thread.out_dir),
        context.preserving(preserved),
        streams or keeping_the_streams(),
        compat.forced_eager(),
        compat.backward_on_this_thread(),
        ensuring(run.close),
    ):
        yield run


def differentiate(seeds: Sequence[tuple[Tensor, Tensor]], first_node: int, *, accumulates: bool = False) -> None:
    """Run the backward pass of a call that began at this autograd node. Only hooks get to see the gradients."""
    seeds = [(tensor, gradient) for tensor, gradient in seeds if tensor.requires_grad]
    if not seeds:
        return
    outputs, gradients = zip(*seeds, strict=True)
    nodes = walk(root_nodes(outputs))
    leaves = [node.variable for node in nodes if type(node) is compat.AccumulateGrad]
    # The graph may reach into the caller's, through a tensor that the model holds. Then it is retained.
    own = range(first_node, compat.next_sequence_nr())
    retains = any(type(node) is not compat.AccumulateGrad and compat.sequence_nr(node) not in own for node in nodes)
    # `grad` runs no accumulation hook, such as DDP's, but a reentrant checkpoint refuses it.
    if accumulates or any(compat.function_class(node) is CheckpointFunction for node in nodes):
        torch.autograd.backward(outputs, gradients, retain_graph=retains)
    elif leaves:
        with _keeping_only_flags(leaves):
            torch.autograd.grad(outputs, leaves, gradients, retain_graph=retains, allow_unused=True)


@switch
def _keeping_only_flags(leaves: Sequence[Tensor]) -> Steps[None]:
    """Shrink each leaf's gradient to its worst element, since a second set beside the real ones might not fit."""

    def shrink(gradient: Tensor | None) -> Tensor | None:
        with compat.no_torch_function():
            if gradient is None or reading.real(gradient) is None or (bounds := screen.read(gradient)) is None:
                return None
            return gradient.new_full((), bounds.low if bounds.flag == "-inf" else bounds.high).expand_as(gradient)

    hooks: list[Any] = []
    with ensuring(lambda: [hook.remove() for hook in hooks]):
        hooks += (leaf.register_hook(shrink) for leaf in leaves)
        yield


def cut_loose(invocation: Invocation) -> Invocation:
    """Give inputs that have a history a fresh one, so that the backward stops short of the caller's graph."""
    copies: dict[int, Tensor] = {}

    def fresh(tensor: Tensor) -> Tensor:
        if tensor.is_leaf:
            return tensor
        if id(tensor) not in copies:
            with torch.enable_grad():
                copies[id(tensor)] = _Fresh.apply(tensor.detach().requires_grad_())
        return copies[id(tensor)]

    args, kwargs = replace((invocation.args, invocation.kwargs), Tensor, fresh)
    return dataclasses.replace(invocation, args=args, kwargs=kwargs)


class _Fresh(torch.autograd.Function):
    """The same memory and strides, as a tensor that is neither a leaf nor a view and so may be written."""

    @staticmethod
    def forward(ctx: Any, leaf: Tensor) -> Tensor:
        return leaf.detach()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        return gradient
