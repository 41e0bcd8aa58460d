"""Ctrl-C, or a signal handler's exception, at every moment at which Python could deliver one."""

import contextlib
import functools
import gc
import itertools
import random
import signal
import sys
import time
import warnings
from unittest import mock

import pytest
import torch
from torch import nn
from torch._dynamo import eval_frame
from torch.utils.checkpoint import checkpoint

import fxdebug
from fxdebug.calls.recording import handlers
from fxdebug.capture.context import thread
from fxdebug.job.incidents import Incidents
from fxdebug.safety import faults, interrupts
from tests.support import Apply, around, failure_of, red

X = torch.linspace(-1, 1, 8).view(2, 4)
NAN = X * torch.nan
QUIET = {"on_nonfinite": "warn", "max_reports": 0}  # one line for a failure, and its repeats are counted

needs_timers = pytest.mark.skipif(not hasattr(signal, "setitimer"), reason="needs interval timers")


class Preempted(RuntimeError, OSError):
    """Of the types that our own code catches most."""


@pytest.fixture(autouse=True)
def as_for_users(monkeypatch):
    monkeypatch.setattr(faults, "strict", False)  # or the guard would let everything through
    yield
    fxdebug.set_debug(False)


def describe(unraisable):
    """From Python 3.14 the message names the object."""
    return f"{unraisable.err_msg} {unraisable.object!r} {getattr(unraisable.object, '__module__', '')}"


def interrupt_at(moment, kind, action):
    """Run the action with an interrupt at its nth moment. Returns what came out, or False if it has fewer."""
    moments, raised, discarded = itertools.count(), [], []

    def handler(number, frame):
        raised.append(kind())
        raise raised[0]

    def deliver(frame, event, argument):
        # These are the events after which Python looks for signals, but for the turn of a loop.
        if event in ("call", "c_return") and frame.f_code is not interrupt_at.__code__ and next(moments) == moment:
            handler(int(signal.SIGINT), sys._getframe())

    hook, sys.unraisablehook = sys.unraisablehook, lambda lost: discarded.append(describe(lost))
    gc.disable()  # the collector would run the finalisers of other tests' objects
    try:
        sys.setprofile(deliver)
        action()
    except kind as error:
        assert error is raised[0]
        return error
    finally:
        sys.setprofile(None)
        sys.unraisablehook = hook
        gc.enable()
    # Dropping an unfinished generator counts as a call for the profiler, but is no such moment.
    # And once anything was compiled, torch has a finaliser of its own on each module.
    is_excused = any("generator object" in lost or "torch._dynamo.utils" in lost for lost in discarded)
    assert not raised or is_excused, f"swallowed at {raised[0].__traceback__.tb_frame}"
    return bool(raised)


@contextlib.contextmanager
def handling(handler):
    before = signal.signal(signal.SIGALRM, handler)
    try:
        yield
    finally:
        signal.signal(signal.SIGALRM, before)


def switches():
    fields = [name for name in vars(type(thread)) if not name.startswith("_")]
    modes = torch.overrides._get_current_function_mode_stack()
    torchs = torch.is_grad_enabled(), torch._C._is_torch_function_enabled(), torch.overrides.has_torch_function
    redirected = print, random.random, torch.get_rng_state, torch._C._len_torch_dispatch_stack()
    return [getattr(thread, name) for name in fields], modes, torchs, redirected, eval_frame._stance


def each_moment(kind, action, every=1):
    """Yields each moment while its interrupt's traceback is still alive, as it stays in a notebook."""
    action()
    before, tapes = switches(), len(handlers)
    for moment in itertools.count(step=every):
        outcome = interrupt_at(moment, kind, action)
        if outcome is False:
            break
        assert switches() == before, f"left by moment {moment}"
        yield moment
        del outcome
        assert switches() == before, f"changed once the traceback of moment {moment} had gone"
    assert moment > 50
    gc.collect()
    assert len(handlers) <= tapes, "tapes were left behind"


def small():
    return nn.Sequential(nn.Linear(4, 4), nn.ReLU(), Apply(lambda x: 1 - (x * 2).add_(1) ** 2))


def train(model, x):
    model.zero_grad()
    model(x).sum().backward()


def checked_module(mode, make=small):
    return functools.partial(train, fxdebug.checked(make(), mode=mode, **QUIET))


def checked_step(mode):
    model = small()
    return fxdebug.checked(lambda x: train(model, x), mode=mode, **QUIET)


def watched_step():
    model, block = small(), fxdebug.watch(**QUIET)

    def step(x):
        with block:
            train(model, nn.Tanh()(x))  # a module that dies in each step

    return step


def debugged_step():
    model = small()
    fxdebug.set_debug(True, **QUIET)
    return functools.partial(train, model)


def probed_step():
    probe, step = fxdebug.Probe("before"), checked_module("trace", lambda: nn.Linear(4, 1))
    return lambda x: step(probe(x))


def fused_step():
    attention = nn.MultiheadAttention(4, 2, batch_first=True).eval().requires_grad_(False)
    return fxdebug.checked(lambda x: attention(*[x[None]] * 3), **QUIET)


class Tagged(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl


def subclass_step():
    step = checked_module("trace")
    return lambda x: step(x.as_subclass(Tagged))


def checkpointed_step():
    block = Apply(lambda x: checkpoint(lambda x: 1 - x**2, x, use_reentrant=True, preserve_rng_state=False))
    return checked_module("trace", lambda: nn.Sequential(nn.Linear(4, 4), block))


class Through(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, layer):
        return layer(x * 2)

    @staticmethod
    def backward(ctx, gradient):
        return gradient, None


def function_step():
    layer = nn.ReLU()
    return checked_module("trace", lambda: nn.Sequential(nn.Linear(4, 4), Apply(lambda x: Through.apply(x, layer))))


STEPS = {
    "trace": lambda: checked_module("trace"),
    "guard": lambda: checked_module("guard"),
    "traced function": lambda: checked_step("trace"),
    "guarded function": lambda: checked_step("guard"),
    "watch": watched_step,
    "set_debug": debugged_step,
    "probe": probed_step,
    "fused": fused_step,
    "subclass": subclass_step,
    "checkpoint": checkpointed_step,
    "layer in a Function": function_step,
}


def is_noticed(failing_step, capsys):
    with mock.patch.object(Incidents, "note") as note:
        failing_step()
    capsys.readouterr()
    return note.called


@pytest.mark.parametrize(("kind", "every"), [(KeyboardInterrupt, 7), (Preempted, 1)])
@pytest.mark.parametrize("name", STEPS)
def test_an_interrupt_arrives_is_no_failure_and_leaves_checking_on(name, kind, every, capsys):
    """`Preempted` is the harder of the two: whatever catches Ctrl-C catches it too, and its type says nothing."""
    step = STEPS[name]()
    for moment in each_moment(kind, lambda: step(X), every):
        assert not capsys.readouterr().err
        if moment % 25 == 0:  # a failure takes much longer than a look at the switches
            assert is_noticed(lambda: step(NAN), capsys)


def test_an_interrupt_while_a_warning_is_put_in_its_place_arrives():
    def warn(x):
        warnings.warn("careful", stacklevel=2)

    checked = fxdebug.checked(warn, mode="guard")
    with warnings.catch_warnings(action="ignore"):
        before = list(warnings.filters)
        for _ in each_moment(KeyboardInterrupt, lambda: checked(X)):
            assert warnings.filters == before


def test_an_interrupt_that_is_caught_inside_a_block_leaves_the_block_watching(capsys):
    model = small()
    with fxdebug.watch(**QUIET):
        model(X).sum().backward()
        for moment in itertools.count():
            if interrupt_at(moment, Preempted, lambda: model(X).sum().backward()) is False:
                break
            assert not capsys.readouterr().err
            assert is_noticed(lambda: (model(X) - 9).log().sum().backward(), capsys), moment
    assert moment > 50


def test_an_interrupt_in_a_replay_leaves_the_state_as_the_real_call_left_it():
    class Counting(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("calls", torch.zeros(()))

        def forward(self, x):
            real_calls[0] += not thread.replaying
            self.calls += 1
            return x

    real_calls, model = [0], fxdebug.checked(Counting(), mode="guard", **QUIET)
    lost = []
    for _ in each_moment(KeyboardInterrupt, lambda: model(NAN), every=7):
        lost.append(real_calls[0] - int(model.calls))
    assert set(lost) <= {0, 1}  # the one moment between the two counts


@needs_timers
@pytest.mark.parametrize("mode", ["trace", "guard"])
@pytest.mark.parametrize("habit", ["plain", "uninstalls itself", "deletes its arguments"])
def test_a_real_handlers_exception_gets_no_report_and_no_replay(habit, mode, reports):
    def handler(number, frame):
        if habit == "uninstalls itself":
            signal.signal(number, signal.SIG_DFL)
        if habit == "deletes its arguments":
            del number, frame
        raise TimeoutError

    def hang(x):
        calls.append(x)
        signal.setitimer(signal.ITIMER_REAL, 0.001)
        time.sleep(30)

    calls = []
    with handling(handler), pytest.raises(TimeoutError):
        fxdebug.checked(around(hang), mode=mode)(X)
    assert (len(calls), reports.exists()) == (1, False)


@needs_timers
@pytest.mark.parametrize("kind", [KeyboardInterrupt, TimeoutError])
def test_an_interrupt_at_the_turn_of_a_loop_arrives(kind):
    def spin(x):
        signal.setitimer(signal.ITIMER_REAL, 0.01)
        for count in itertools.count():
            if count < 0:
                x = x + 1

    def handler(*_):
        raise kind

    with handling(handler), pytest.raises(kind), fxdebug.watch():
        spin(X)


@needs_timers
@pytest.mark.parametrize("mode", ["trace", "guard"])
@pytest.mark.parametrize("arguments", [lambda x: (14, x), lambda x: (False, sys._getframe(1))], ids=["number", "frame"])
def test_the_models_own_exception_is_a_failure_however_like_a_handler_it_looks(mode, arguments):
    @torch.no_grad()
    def handler(number, frame):
        pass

    def give_up(first, second):
        raise TimeoutError

    @torch.no_grad()
    def forward(x):
        give_up(*arguments(x))

    with handling(handler):
        report = failure_of(fxdebug.checked(around(forward), mode=mode), X, error=TimeoutError)
    assert red(report).kind == "marker"


def test_ctrl_c_while_an_errors_message_is_read_arrives():
    class Slow(Exception):
        def __str__(self):
            raise KeyboardInterrupt

    def fail(x):
        raise Slow

    with pytest.raises(KeyboardInterrupt):
        fxdebug.checked(fail)(X)


def test_an_undo_that_is_interrupted_is_finished_all_the_same():
    def action():
        with interrupts.ensuring(undo):
            state.update("ab")

    def undo():
        state.discard("a")
        state.discard("b")

    state = set()
    for moment in itertools.count():
        outcome = interrupt_at(moment, KeyboardInterrupt, action)
        assert not state
        if outcome is False:
            break
    assert moment > 10
