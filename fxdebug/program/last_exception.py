"""What a program's step shows of the exception, or the exit, that has ended the program."""

import re

import torch
from torch.multiprocessing import ProcessExitedException, ProcessRaisedException

from fxdebug.blame.blame import Blame, error_text
from fxdebug.blame.exception import is_out_of_memory
from fxdebug.blame.offending_values import faulty_behind
from fxdebug.blame.output import judge
from fxdebug.capture import specs
from fxdebug.capture.recorder import Recorder
from fxdebug.capture.tape import Op
from fxdebug.safety import tracebacks

_LAST_OPS = 64  # room for the logging between a look at the loss and the exit
_OF_TENSORS = re.compile(r"\btensors?\b|torch\.Size", re.IGNORECASE)
# A file, an import or a worker's death is the cause, whatever tensors the line names.
_OF_SOMETHING_ELSE = (OSError, ImportError, ProcessExitedException, ProcessRaisedException)


def involves_tensors(blame: Blame, error: BaseException) -> bool:
    red = blame.red
    if not isinstance(red, Op) or red.spec is not specs.MARKER or is_out_of_memory(error):
        return True
    files = [entry.tb_frame.f_code.co_filename for entry in tracebacks.entries(error.__traceback__)]
    if isinstance(error, _OF_SOMETHING_ELSE) or torch.serialization.__file__ in files:
        return False
    return bool(red.inputs) or bool(_OF_TENSORS.search(error_text(error)))


def blame_last_read(recorder: Recorder) -> Blame | None:
    """Blame a non-finite loss that the program read just before it stopped itself, short of the backward pass."""
    tape = recorder.tape
    recorder.values.tracker.settle()
    reads = [op for op in tape.ops[-_LAST_OPS:] if op.spec.role == "read" and op.scope is tape.root]
    faulty = filter(None, (faulty_behind(tape, read) for read in reads))
    losses = [value for value in faulty if value.requires_grad and not value.shape]
    return judge(tape, losses, "the program stopped after reading a number that", None)
