"""Starts `fxdebug run` in a fork for each line on stdin, so that no job has to import torch."""

import atexit
import gc
import json
import os
import resource
import sys
from pathlib import Path


def serve():
    """Returns only in a job's process, with its arguments."""
    for line in sys.stdin:
        folder, name, environment, arguments = json.loads(line)
        if os.fork():
            continue
        os.chdir(folder)
        if job := os.fork():
            for suffix, number in ((".pid", lambda job=job: job), (".status", lambda job=job: _status_of(job))):
                Path("partial" + name).write_text(str(number()))
                Path("partial" + name).replace(name + suffix)
            os._exit(0)
        os.environ.update(environment)
        os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
        log = os.open("log", os.O_WRONLY | os.O_CREAT | os.O_APPEND)
        os.dup2(log, 1)
        os.dup2(log, 2)
        return arguments
    sys.exit()


def _status_of(pid):
    return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])


def _end_without_unloading(statuses):
    """As the last exit handler. Taking torch's modules apart would cost a job that returns as much as its training."""
    for status in statuses:
        sys.stdout.flush()
        sys.stderr.flush()
        os._exit(status)


if __name__ == "__main__":
    statuses = []
    atexit.register(_end_without_unloading, statuses)  # before the libraries register theirs

    import torch

    import fxdebug.monitor.lifetime
    import fxdebug.program.recorder
    from fxdebug import cli
    from fxdebug.safety import faults

    faults.strict = True
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    torch.optim.SGD([torch.zeros(1)])  # which imports Dynamo
    assert fxdebug.monitor.lifetime.current() is None
    gc.freeze()
    statuses.append(cli.main(serve()))
    sys.exit(*statuses)
