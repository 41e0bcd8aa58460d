"""Opening and closing a recording, and the handler that takes the blames of its tape."""

import abc
from collections.abc import Sequence
from typing import Any

from torch import Tensor

from fxdebug import compat
from fxdebug.blame.blame import Blame
from fxdebug.blame.exception import blame_exception, causes
from fxdebug.blame.output import blame_loss, is_from_a_backward
from fxdebug.calls.invocation import Invocation
from fxdebug.calls.options import Options
from fxdebug.capture.backward.engine import EngineCall
from fxdebug.capture.backward.hooks import BackwardPass
from fxdebug.capture.context import ActiveRecorder
from fxdebug.capture.modules import signature_of, tree_of
from fxdebug.capture.recorder import Recorder
from fxdebug.capture.tape import Scope, Tape
from fxdebug.safety import faults
from fxdebug.safety.weak import WeakTable
from fxdebug.tensors.containers import find_arguments


class FailureHandler(abc.ABC):
    """Takes one tape's blames. That of a check reports them, and that of a dry run keeps the first."""

    # A blame that isn't passed on yet. A check holds one only from a backward pass inside the recorded code,
    # which may yet catch the error or mask the value. It holds its tape, so closing the recording drops it.
    held: Blame | None = None
    has_run_backward = False  # the recorded code has, as a step of training

    has_an_unread_call = False  # whose output, and so the loss, is read only with the gradients

    def blame_unread_call(self, error: Exception) -> Blame | None:
        """The blame for the device's error, if the kernel that has failed may be that call's."""
        return None

    def prepare(self, tape: Tape) -> None:  # noqa: B027 - a dry run's needs nothing
        """Say how closely this new tape is to be screened."""

    def wants(self, blame: Blame) -> bool:
        """False for the blame from a backward pass that another check will make more of."""
        return True

    @abc.abstractmethod
    def take_nonfinite(self, blame: Blame, results: Any) -> BaseException | None:
        """Take a value that escaped from the forward pass into these results. Returns what to raise."""

    @abc.abstractmethod
    def take_exception(self, blame: Blame, error: BaseException) -> None:
        """Take an exception that is on its way to the caller."""

    @abc.abstractmethod
    def end_backward(self, watched: BackwardPass, blame: Blame | None) -> BaseException | None:
        """Take the end of a backward pass that came to this tape before any other. Returns what to raise."""

    @abc.abstractmethod
    def end_step(self, call: EngineCall) -> None:
        """Note that the recorded code is about to go on from its backward pass to the optimiser."""

    def hold(self, blame: Blame) -> None:
        """Keep a blame for later, unless there is an earlier one."""
        self.held = self.held or blame

    def traced_back(self, blame: Blame) -> Blame:
        """The blame for a value, or that of the inner backward pass which made the value."""
        return self.held if self.held is not None and is_from_a_backward(blame) else blame


handlers: WeakTable[Tape, FailureHandler] = WeakTable()  # of the tapes that a backward pass is watched for


def open_recording(
    recorder: Recorder,
    invocation: Invocation,
    options: Options,
    handler: FailureHandler | None,
    *,
    readable: bool = True,
) -> Tape:
    """Give the recorder a new tape that holds the call's inputs. Without a handler, no backward is watched for it."""
    tape = _blank_tape(invocation)
    tape.readable = readable
    if handler is not None:
        handler.prepare(tape)
    recorder.load(tape, saves_calls=options.save_tensors)
    if options.verbose:
        from fxdebug.calls.verbose import print_op  # which loads the reading of source files

        recorder.on_op = print_op
    with compat.no_torch_function():
        recorder.values.add_inputs(find_arguments(invocation.args, invocation.kwargs))
    if handler is not None:
        handlers[tape] = handler
    return tape


def inputs_only(invocation: Invocation) -> Tape:
    """A tape that holds the call's inputs and nothing else, for a failure that no recording explains."""
    tape = open_recording(Recorder(), invocation, Options(), None, readable=False)
    tape.is_partial = True
    return tape


def close_recording(recorder: Recorder) -> None:
    if (handler := handlers.get(recorder.tape)) is not None:
        handler.held = None
    recorder.values.close()


def judge_loss(recorder: ActiveRecorder, losses: Sequence[Tensor]) -> None:
    """Report a recorded step's loss if it isn't finite, and raise if the options say so."""
    handler, error = handlers[recorder.tape], None
    with faults.contained("judge the loss"):
        if (blame := blame_loss(recorder, losses)) is not None:
            error = handler.take_nonfinite(blame, losses)
    handler.has_run_backward = True
    if error is not None:
        raise error


def blame_for(recorder: Recorder, error: BaseException) -> Blame:
    """The blame for an exception that ended a recording, be it from the forward or from a backward within it."""
    held = handlers[recorder.tape].held
    if held is not None and any(id(cause) == held.error_id for cause in causes(error)):
        return held
    return blame_exception(recorder, error)


def _blank_tape(invocation: Invocation) -> Tape:
    root = invocation.root
    tree = None if root is None else tree_of(root)
    is_method = invocation.module is None
    # A module's call opens its own scope. A method of it runs there from the start.
    tape = Tape(Scope(None, tree.top if tree and is_method else None, []), invocation.caller)
    tape.main, tape.prefix = tree, invocation.prefix
    if tree is not None and (not is_method or tree.top.is_graph):
        tape.signature = tree.signature
    else:
        tape.signature = signature_of(invocation.call)
    return tape
