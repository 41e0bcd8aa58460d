"""`fxdebug run --wandb`: making the reports that are due at the program's end while its W&B run can still take them."""

import atexit
import functools
import sys
from collections.abc import Callable
from typing import Any

from fxdebug.commands.importing import after_import
from fxdebug.safety import faults


@functools.cache  # a forked worker has the patches already
def report_errors_before_a_run_finishes() -> None:
    """An error that leaves `with wandb.init()`, or passes a `finally` with `finish`, would find the run closed."""

    def patch() -> None:
        with faults.contained("follow the end of a W&B run"):
            run = sys.modules["wandb"].sdk.wandb_run.Run
            run.__exit__, run.finish = _reporting_first(run.__exit__), _reporting_first(run.finish)

    after_import("wandb", patch)


def end_the_job_before_wandb_does() -> None:
    """Some mistakes are proved only at exit, where the handler that was registered last runs first."""
    if "wandb" in sys.modules and "fxdebug.checking.checked" in sys.modules:
        from fxdebug.job.job import Job

        atexit.register(Job.current.end)


def _reporting_first(original: Callable[..., None]) -> Callable[..., None]:
    @functools.wraps(original)
    def finish(*args: Any, **kwargs: Any) -> None:
        if (error := sys.exception()) is not None and "fxdebug.checking.checked" in sys.modules:
            with faults.contained("report this failure"):
                _report(error)
        return original(*args, **kwargs)

    return finish


def _report(error: BaseException) -> None:
    from fxdebug.capture import context
    from fxdebug.monitor import lifetime
    from fxdebug.program.recorder import ProgramRecorder

    recorder = context.thread.recorder
    with context.unrecorded():
        lifetime.report_a_loaders_error(error)
        if isinstance(recorder, ProgramRecorder) and recorder.is_between_calls:
            recorder.end(error)
