"""Write a report's files: one by its suffix, or the whole set after a failure."""

import functools
import itertools
import os
import tempfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from fxdebug.files import claim_stem, file_stem, put, remove, suffixed
from fxdebug.render import index
from fxdebug.render.picture.dot import to_dot
from fxdebug.render.picture.drawing import Drawing
from fxdebug.render.picture.image import to_image
from fxdebug.render.picture.run_graphviz import LayoutError
from fxdebug.render.picture.svg import svg_of, to_svg
from fxdebug.render.view.build import build_view, views
from fxdebug.render.view.tree import View
from fxdebug.render.viewer.html import html_of, to_html
from fxdebug.safety import faults
from fxdebug.safety.gc_pause import collector_paused
from fxdebug.safety.interrupts import let_through, suppress
from fxdebug.schema import codec
from fxdebug.schema.data import Run
from fxdebug.text import clip, visible

_FORMATS: dict[str, Callable[..., str | bytes]] = {
    ".svg": to_svg,
    ".png": functools.partial(to_image, format="png"),
    ".pdf": functools.partial(to_image, format="pdf"),
    ".dot": lambda run, **view_options: to_dot(Drawing(build_view(run, **view_options))),
    ".html": to_html,
    ".json": lambda run, **view_options: codec.dumps(run),
}
_SET = (".json", ".svg", ".html", ".dot")


@dataclass(frozen=True, slots=True)
class Saved:
    """What `save_all` left on the disk."""

    stem: Path | None = None  # the folder and the name without a suffix; None if nothing was saved
    paths: tuple[Path, ...] = ()  # the picture first
    trouble: str = field(default="", compare=False)  # why some or all of the files are missing
    is_folder_at_fault: bool = field(default=False, compare=False)  # and not Graphviz


def write(run: Run, path: str | os.PathLike[str], **view_options: Any) -> Path:
    """Write one file in the format of its suffix. A file already there is replaced only by a whole one."""
    path = Path(path)
    if path.suffix.lower() not in _FORMATS:
        raise ValueError(f"can't tell the format of {path.name!r}: end it in one of {', '.join(_FORMATS)}")
    with collector_paused():
        put(path, _FORMATS[path.suffix.lower()](run, **view_options))
    return path


def save_all(run: Run, folder: str | os.PathLike[str]) -> Saved:
    """Save the files under a name of their own, in a temporary folder if this one can't be written.

    Trouble costs one warning, and never raises.
    """
    with faults.contained("save the report"), collector_paused():
        saved = _save_in(run, Path(folder))
        trouble = saved.trouble
        if saved.is_folder_at_fault and (moved := _move_to_temporary_folder(run, saved)):
            saved = moved
            trouble += f"; the report is at {visible(str(moved.paths[0]))} instead"
        if trouble:
            faults.warn(trouble)
        elif saved.stem is not None:
            with faults.contained("write the folder's index"):
                index.update(saved.stem.parent)
        return saved
    return Saved()


def _move_to_temporary_folder(run: Run, first: Saved) -> Saved | None:
    """Save the report anew. None if no more of it fits there, as when both folders are on one full disk."""
    with suppress(OSError):
        folder = Path(tempfile.mkdtemp(prefix="fxdebug-reports-"))
        second = _save_in(run, folder)
        if len(second.paths) > len(first.paths):
            for path in first.paths:
                remove(path)
            return second
        for path in second.paths:
            remove(path)
        folder.rmdir()
    return None


def _save_in(run: Run, folder: Path) -> Saved:
    name = file_stem(run.name)
    if run.rank is not None:
        name += f"-rank{run.rank}"
    elif name.lower() == index.NAME:
        name += "-1"
    try:
        stem = claim_stem(folder, name, _SET)
    except (OSError, ValueError) as error:  # ValueError: a null byte in the path
        let_through(error)
        trouble = f"could not save the report in {visible(str(folder))}: {_reason(error)}"
        return Saved(trouble=trouble, is_folder_at_fault=True)
    saved: list[Path] = []
    troubles: dict[str, str] = {}
    is_folder_at_fault = False
    try:
        for suffix, make in _contents(run):
            with faults.contained("draw the report"):
                try:
                    put(suffixed(stem, suffix), make())
                    saved.insert(0, suffixed(stem, suffix))
                except (OSError, LayoutError) as error:
                    let_through(error)
                    troubles[suffix] = _reason(error)
                    is_folder_at_fault |= not isinstance(error, LayoutError)
    finally:
        if suffixed(stem, ".json") not in saved:
            remove(suffixed(stem, ".json"))
    reasons = "; ".join(dict.fromkeys(troubles.values()))
    trouble = f"could not save {visible(str(stem))}{', '.join(troubles)}: {reasons}" if troubles else ""
    return Saved(stem if saved else None, tuple(saved), trouble, is_folder_at_fault)


def _contents(run: Run) -> Iterator[tuple[str, Callable[[], str]]]:
    """Each file's suffix, with the function that makes its text.

    The data comes first, since the rest can be made again from it. The layout may hang, so it is last.
    """
    choices = views(run)
    first: Callable[[], View] = functools.cache(lambda: next(choices, None) or build_view(run))
    yield ".json", lambda: codec.dumps(run)
    yield ".dot", lambda: to_dot(Drawing(first()))
    yield ".html", lambda: html_of(first())
    yield ".svg", lambda: svg_of(itertools.chain([first()], choices))


def _reason(error: Exception) -> str:
    if isinstance(error, FileExistsError):
        return "a file is in the way"
    return clip(getattr(error, "strerror", None) or str(error), 600)
