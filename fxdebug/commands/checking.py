"""Checking the process that `fxdebug run` starts, and the workers that it starts in turn."""

import contextlib
import functools
import os
import subprocess
import sys
import threading
from collections.abc import Callable
from dataclasses import dataclass
from multiprocessing.process import BaseProcess
from typing import Any

import fxdebug
from fxdebug.commands import wandb_runs
from fxdebug.commands.importing import after_import
from fxdebug.journal import last_words
from fxdebug.safety import warning_places
from fxdebug.safety.interrupts import Steps, switch
from fxdebug.trackers.tensorboard import log_to_tensorboard
from fxdebug.trackers.wandb import log_to_wandb


@dataclass(frozen=True)
class Settings:
    """What the command line has said, for the program and for each of its workers."""

    options: dict[str, Any]
    program: str  # its name
    stall_after: float
    tensorboard: str | None = None  # the folder
    wandb: bool = False

    def flags(self) -> list[str]:
        """The same, for another `fxdebug run`."""
        given = self.options | {"stall_after": self.stall_after}
        if self.tensorboard is not None:
            given["tensorboard"] = self.tensorboard
        if self.wandb:
            given["wandb"] = True
        return [f"--{name.replace('_', '-')}" + ("" if value is True else f"={value}") for name, value in given.items()]

    def attach_trackers(self) -> None:
        if self.tensorboard is not None:
            log_to_tensorboard(self.tensorboard)
        if self.wandb:
            log_to_wandb()
            wandb_runs.report_errors_before_a_run_finishes()


@switch
def checking_this_process(settings: Settings, *, is_a_child: bool = False) -> Steps[None]:
    """Check the block, from the moment that it has imported torch."""
    thread, program = threading.current_thread(), contextlib.ExitStack()

    def begin() -> None:
        from fxdebug.calls.options import parse
        from fxdebug.job.job import Job
        from fxdebug.monitor import lifetime
        from fxdebug.program.recorder import checking_the_program

        fxdebug.set_debug(True, **settings.options)
        Job.current.seeks_mistakes = True
        if thread is None:
            return
        lifetime.start(settings.program, parse(settings.options), settings.stall_after, is_a_child=is_a_child)
        program.push(lambda kind, error, traceback: lifetime.end(error))
        if threading.current_thread() is thread:
            program.enter_context(checking_the_program())
        for _ in range(2):  # torch may raise for a worker's death during the first, and the second then gets that
            program.push(lambda kind, error, traceback: lifetime.report_a_loaders_error(error))

    warning_places.put_in()  # our frames are on the stack from the program's first line
    last_words.listen_for_signals()
    settings.attach_trackers()
    _check_workers(settings)
    after_import("torch", begin)
    error = yield
    thread = None  # type: ignore[assignment]  # an exit handler may be the first to import torch
    if settings.wandb:
        wandb_runs.end_the_job_before_wandb_does()
    program.__exit__(None if error is None else type(error), error, None)


class _Worker:
    """Stands in for the `run` of a process. It is pickled along with that, if the process is spawned."""

    def __init__(self, process: BaseProcess, settings: Settings) -> None:
        self._process, self._settings = process, settings

    def __call__(self) -> None:
        del self._process.run
        _forget_the_parent()
        self._run()

    def _run(self) -> None:
        try:
            with checking_this_process(self._settings, is_a_child=True):
                self._process.run()
        finally:  # a worker runs no exit handlers
            if "fxdebug.checking.checked" in sys.modules:
                from fxdebug.job.job import Job

                Job.current.end()


class _LoadersWorker(_Worker):
    """Nothing in it is checked. It only says which sample it is stuck on, or which has raised."""

    def __init__(self, process: BaseProcess, settings: Settings) -> None:
        from fxdebug.monitor import lifetime

        super().__init__(process, settings)
        keeper = lifetime.current()
        self._parent = None if keeper is None else (keeper.journal, keeper.entry)

    def _run(self) -> None:
        from fxdebug.monitor.loader_workers import watching_this_worker

        with contextlib.nullcontext() if self._parent is None else watching_this_worker(*self._parent):
            self._process.run()


def _forget_the_parent() -> None:
    """Stop the recording in whose middle a forked process is born."""
    if "fxdebug.checking.checked" in sys.modules:
        from fxdebug.capture.context import drop_recorder

        drop_recorder()
        fxdebug.set_debug(False)


def _check_workers(settings: Settings) -> None:
    if not hasattr(BaseProcess.start, "__wrapped__"):
        BaseProcess.start = _starting_checked(BaseProcess.start, settings)  # type: ignore[method-assign]
        subprocess.Popen.__init__ = _launching_checked(subprocess.Popen.__init__, settings)  # type: ignore[method-assign]


def _starting_checked(original: Callable[..., None], settings: Settings) -> Callable[..., None]:
    @functools.wraps(original)
    def start(self: BaseProcess) -> None:
        if "run" in vars(self):
            return original(self)
        loads_data = str(getattr(vars(self).get("_target"), "__module__", "")).startswith("torch.utils.data.")
        self.run = (_LoadersWorker if loads_data else _Worker)(self, settings)  # type: ignore[method-assign]
        try:
            return original(self)
        finally:
            vars(self).pop("run", None)

    return start


def _launching_checked(original: Callable[..., None], settings: Settings) -> Callable[..., None]:
    """Check the ranks that Lightning and torchrun start as commands of their own, each with its LOCAL_RANK."""

    @functools.wraps(original)
    def __init__(self: Any, args: Any, *more: Any, **kwargs: Any) -> None:
        rank = (kwargs.get("env") or {}).get("LOCAL_RANK")
        if rank not in (None, os.environ.get("LOCAL_RANK")) and isinstance(args, list | tuple):
            args = _under_run(list(args), settings)
        original(self, args, *more, **kwargs)

    return __init__


def _under_run(command: list[Any], settings: Settings) -> list[Any]:
    start = 2 if command[1:2] == ["-u"] else 1
    program = [str(word) for word in command[start : start + 2]]
    is_a_program = bool(program) and (program[0] == "-m" or not program[0].startswith("-"))
    if command[:1] != [sys.executable] or not is_a_program or program == ["-m", "fxdebug"]:
        return command
    return [*command[:start], "-m", "fxdebug", "run", *settings.flags(), *command[start:]]
