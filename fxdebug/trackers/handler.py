"""The `fxdebug` logger, and what the handlers of all trackers have in common."""

import importlib.util
import io
import logging
import tempfile
from pathlib import Path
from typing import TYPE_CHECKING

from fxdebug.files import file_stem
from fxdebug.report import Report
from fxdebug.safety import faults

if TYPE_CHECKING:
    from PIL.Image import Image

LOGGER = logging.getLogger("fxdebug")
LOGGER.addHandler(logging.NullHandler())


class Tracker(logging.Handler):
    """Sends the report of each record to a tracker. Its library is not imported before the first."""

    title: str  # the tracker's name, as users know it
    package: str  # its library, and our extra that installs it

    def attach(self) -> logging.Handler:
        """Take the place of any earlier handler of this tracker, so that no report is sent twice."""
        self.require_library()
        for earlier in trackers():
            if type(earlier) is type(self):
                LOGGER.removeHandler(earlier)
        LOGGER.addHandler(self)
        return self

    @classmethod
    def require_library(cls) -> None:
        for module in (cls.package, "PIL"):
            found = importlib.util.find_spec(module)
            if found is None or found.origin is None:  # such as the folder `wandb`, which holds a user's runs
                install = f'pip install "fxdebug[{cls.package}]"'
                raise ModuleNotFoundError(f"{cls.title} needs {module}, which is missing: {install}", name=module)

    def emit(self, record: logging.LogRecord) -> None:
        report = getattr(record, "report", None)
        if not isinstance(report, Report):
            return
        # A tracker keeps one entry for a name and a step, so each report goes by the name of its own files.
        name = Path(getattr(record, "picture", "")).stem or file_stem(report.name)
        with faults.contained(f"send the report to {self.title}"):
            self.send(report, f"fxdebug/{name}", report.training_step or report.step or 0)

    def send(self, report: Report, key: str, step: int) -> None:
        raise NotImplementedError

    def picture_of(self, report: Report) -> "Image | None":
        """None if it can't be drawn, which must not keep the summary back."""
        import PIL.Image

        with faults.contained(f"draw the picture for {self.title}"), tempfile.TemporaryDirectory() as folder:
            png = report.save(Path(folder, "picture.png")).read_bytes()
            return PIL.Image.open(io.BytesIO(png)).convert("RGB")
        return None


def trackers() -> list[Tracker]:
    return [handler for handler in LOGGER.handlers if isinstance(handler, Tracker)]
