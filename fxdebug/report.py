"""The public `Report`: a run's data, and the ways to save and show it."""

import dataclasses
import os
from pathlib import Path
from typing import TYPE_CHECKING, Any

from fxdebug.schema import codec
from fxdebug.schema.data import Run

if TYPE_CHECKING:
    import pydot

_last: "Report | None" = None


# The renderers are imported on use, so that a run that stays healthy never pays for them.
@dataclasses.dataclass(frozen=True, repr=False)
class Report(Run):
    """One run of a model: its `nodes`, its `failure` if it had one, and its `lints`."""

    def save(self, path: str | os.PathLike[str]) -> Path:
        """Write one file. The suffix picks the format: svg, png, pdf, dot, html or json."""
        from fxdebug.render.save import write

        return write(self, path)

    def summary(self) -> str:
        """The text that the terminal shows, without colour."""
        from fxdebug.render.terminal import summary_text

        return summary_text(self)

    def show(self) -> None:
        """Open the viewer in the browser, or inline in a notebook. With no display, print its path."""
        from fxdebug.render import display

        display.show(self)

    def to_pydot(self) -> "pydot.Dot":
        """The picture as a pydot graph, to restyle or draw yourself."""
        from fxdebug.render.picture.dot import to_pydot
        from fxdebug.render.view.build import build_view

        return to_pydot(build_view(self))

    def __repr__(self) -> str:
        from fxdebug.render.wording import headline, plural

        return f"<Report: {headline(self)}; {plural(len(self.nodes), 'node')}>"

    def _repr_mimebundle_(self, include: object = None, exclude: object = None) -> dict[str, Any]:
        from fxdebug.render import display

        return display.mimebundle(self)


def as_report(run: Run) -> Report:
    """The same data, as a `Report`."""
    if isinstance(run, Report):
        return run
    return Report(**{field.name: getattr(run, field.name) for field in dataclasses.fields(Run)})


def load(path: str | os.PathLike[str]) -> Report:
    """Read a saved `.json` report. A file that isn't one raises a `ValueError` that says why."""
    return as_report(codec.read(path))


def last_report() -> Report | None:
    """The latest report made in this process, if any."""
    return _last


def remember(report: Report) -> None:
    """Make this the report that `last_report` gives."""
    global _last
    _last = report
