"""Reports in TensorBoard: the summary under Text, and the picture under Images."""

import logging
import os
import socket
import textwrap
import time
from typing import Any

from fxdebug.report import Report
from fxdebug.trackers.handler import Tracker


def log_to_tensorboard(writer: Any) -> logging.Handler:
    """Send each report's summary and picture to TensorBoard, at its training step.

    `writer` is your `SummaryWriter`, or a folder. A later call takes the place of an earlier one.
    Returns the handler that it has added to the `fxdebug` logger.
    """
    return TensorBoard(writer).attach()


class TensorBoard(Tracker):
    title, package = "TensorBoard", "tensorboard"

    def __init__(self, writer: Any) -> None:
        super().__init__()
        self._pid = os.getpid()
        self._writer: Any
        if isinstance(writer, str | os.PathLike):
            self._writer, self._folder = None, lasting_folder(os.fspath(writer))
        elif all(hasattr(writer, method) for method in ("add_text", "add_image", "flush", "get_logdir")):
            self._writer, self._folder = writer, ""
        else:
            raise TypeError(f"log_to_tensorboard takes a SummaryWriter or a folder, not {type(writer).__name__}")

    def send(self, report: Report, key: str, step: int) -> None:
        import numpy as np

        writer = self._writer_for(report)
        # TensorBoard reads Markdown, and no text can end a block of code that is indented.
        writer.add_text(key, textwrap.indent(report.summary().strip("\n"), "    "), step)
        writer.flush()  # now, since the job may die while the picture is drawn
        if (picture := self.picture_of(report)) is not None:
            writer.add_image(key, np.asarray(picture), step, dataformats="HWC")
            writer.flush()

    def _writer_for(self, report: Report) -> Any:
        # A writer's thread doesn't survive a fork, and its `flush` would wait for it for ever.
        if self._writer is not None and self._pid == os.getpid():
            is_closed = getattr(self._writer, "all_writers", {}) is None
            return _EventFile(self._writer.get_logdir()) if is_closed else self._writer
        # TensorBoard may follow only the newest file in a folder, so ours must not lie beside one that still grows.
        run = "fxdebug" if report.rank is None else f"fxdebug-rank{report.rank}"
        return _EventFile(os.path.join(self._folder or self._writer.get_logdir(), run))


def lasting_folder(folder: str) -> str:
    """The folder's path, such that it holds after a change of directory."""
    if "://" in folder:
        return folder
    if not folder or os.path.isfile(folder):
        raise ValueError(f"TensorBoard needs a folder, and {folder!r} is none")
    return os.path.abspath(os.path.expanduser(folder))


class _EventFile:
    """As much of a `SummaryWriter` as a report needs. It starts no thread, which Python 3.12 forbids at exit."""

    def __init__(self, folder: str | os.PathLike[str]) -> None:
        from tensorboard.compat import tf
        from torch.utils.tensorboard import RecordWriter

        now = time.time_ns()
        name = f"events.out.tfevents.{now // 10**9}.{socket.gethostname()}.{os.getpid()}.{now}"
        tf.io.gfile.makedirs(os.fspath(folder))
        self._records = RecordWriter(tf.io.gfile.GFile(os.path.join(folder, name), "wb"))
        self._write(file_version="brain.Event:2")

    def add_text(self, tag: str, text: str, step: int) -> None:
        from torch.utils.tensorboard import summary

        self._write(summary=summary.text(tag, text), step=step)

    def add_image(self, tag: str, pixels: Any, step: int, dataformats: str) -> None:
        from torch.utils.tensorboard import summary

        self._write(summary=summary.image(tag, pixels, dataformats=dataformats), step=step)

    def flush(self) -> None:
        self._records.flush()

    def _write(self, **fields: Any) -> None:
        from tensorboard.compat.proto.event_pb2 import Event

        self._records.write(Event(wall_time=time.time(), **fields).SerializeToString())
