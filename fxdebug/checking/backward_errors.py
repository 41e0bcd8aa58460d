"""Reporting an exception that a watched backward pass has raised."""

from fxdebug.blame.blame import Blame, error_text
from fxdebug.blame.device import blame_kernel, failed_kernel
from fxdebug.blame.exception import causes
from fxdebug.blame.gradient import INNER, blame_backward_exception
from fxdebug.calls.recording import handlers
from fxdebug.capture.backward.hooks import BackwardPass
from fxdebug.capture.context import thread
from fxdebug.guard.backward import Guards
from fxdebug.reporting import publish, unrecorded_loss
from fxdebug.reporting.reporter import checks_of
from fxdebug.safety import device_errors


def on_exception(watched: BackwardPass, guards: Guards | None, error: Exception) -> None:
    if (lost := failed_kernel(causes(error))) is not None:
        if watched.outer is None:
            _on_failed_kernel(watched, guards, error, lost)
        return
    blame = if_wanted(blame_backward_exception(watched, error)) if watched.tapes else None
    is_placed = blame is not None and blame.red is not None and not blame.is_in_unrecorded_loss
    if not is_placed and guards is not None and watched.outer is None:
        blamed = guards.explain_exception(error)
        may_be_in_the_loss = blame is not None and blame.is_in_unrecorded_loss
        if blamed is not None and (blamed.blame.red is not None or not may_be_in_the_loss):
            publish.report_failure(*blamed, error)
            return
    if blame is None:
        return
    blame.error_id = id(error)
    if watched.outer is not None:
        watched.outer.metadata[INNER] = blame
    elif thread.recorder is not None and not thread.recorder.is_between_calls:
        handlers[thread.recorder.tape].held = blame
    else:
        handlers[blame.tape].take_exception(blame, error)


def _on_failed_kernel(watched: BackwardPass, guards: Guards | None, error: Exception, lost: BaseException) -> None:
    """Report a kernel that failed after the forward passes, or in one that was left unread."""
    recorder = thread.recorder
    if recorder is not None and (handler := handlers[recorder.tape]).has_an_unread_call:
        blame = handler.blame_unread_call(error)
        if blame is None:
            blame = Blame(recorder.tape, "exception", "forward", None, error_text(error), type(error).__name__)
            blame_kernel(blame, lost, recorder.values.launches.open())
        handler.take_exception(blame, error)
        return
    if traced := checks_of(watched.tapes):
        tape, check = next(iter(traced.items()))
    elif guards is not None:
        check, tape = guards.bare()
    else:
        return
    blame = Blame(tape, "exception", "backward", None, error_text(error), type(error).__name__)
    blame_kernel(blame, lost, ())
    if not tape.losses and device_errors.is_assert(lost):
        unrecorded = [node for node in watched.nodes if node not in watched.owners.of]
        of_the_loss = [node for node in unrecorded if guards is None or not guards.is_inside(node)]
        unrecorded_loss.suspect_labels(blame, of_the_loss)
    publish.report_failure(check, blame, error)


def if_wanted(blame: Blame | None) -> Blame | None:
    """The blame, unless nothing takes its tape's any more. A graph may reach into that of an old dry run."""
    return blame if blame is not None and blame.tape in handlers and handlers[blame.tape].wants(blame) else None
