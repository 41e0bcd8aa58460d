"""What a stack says: which lines are the user's, and what the process is doing."""

import functools
import os
import re
import tokenize
from collections.abc import Iterable, Sequence
from types import FrameType
from typing import NamedTuple

from fxdebug.files import STANDARD_LIBRARY, is_installed, shareable_path
from fxdebug.safety.interrupts import suppress
from fxdebug.safety.tracebacks import OWN_FOLDER, entries
from fxdebug.schema.data import Frame
from fxdebug.schema.journal import BROADCAST, Activity, Entry

_MAX_LINE = 400
_COARSE_CLOCK = 1  # seconds by which the start of a process may be off

# Each with the files in which it goes on. The first that a stack passes through counts.
_ACTIVITIES: dict[Activity, re.Pattern[str]] = {
    "debugger": re.compile(r"/(bdb|pdb|pydevd\w*)\.py$|/debugpy/.*pydevd"),
    "data": re.compile(r"/torch/utils/data/dataloader\.py"),
    "saving": re.compile(r"/torch/(serialization\.py|distributed/checkpoint/)"),
    "compiling": re.compile(r"/torch/(_dynamo/convert_frame|_inductor/compile_fx)\.py"),
    "backward": re.compile(r"/torch/autograd/(graph|__init__)\.py"),
    "forward": re.compile(r"/torch/nn/modules/module\.py"),
    "update": re.compile(r"/torch/optim/"),
}
_STARTS_A_DEBUGGER = frozenset({"run", "_run", "runcall", "main", "_exec", "<module>"})  # the program runs inside these
_COLLECTIVES = re.compile(r"/torch/distributed/(distributed_c10d|c10d_logger)\.py")
_DDP = re.compile(r"/torch/(nn/parallel/distributed|distributed/utils)\.py")
_DUMPED_LINE = re.compile(r'^  File "(.*)", line (\d{1,9}) in (.*)$', re.MULTILINE)
_ESCAPE = re.compile(r"\\(?:x(\w{2})|u(\w{4})|U(000\w{5}))")


class Place(NamedTuple):
    file: str
    line: int
    function: str


def places_of(frames: Iterable[FrameType]) -> list[Place]:
    """The places at which frames stand. Here a list of places always has the innermost first."""
    return [Place(frame.f_code.co_filename, frame.f_lineno or 0, frame.f_code.co_name) for frame in frames]


def places_in_traceback(error: BaseException) -> list[Place]:
    codes = [(entry.tb_frame.f_code, entry.tb_lineno) for entry in reversed(entries(error.__traceback__))]
    return [Place(code.co_filename, line or 0, code.co_name) for code, line in codes]


def places_in_dump(text: str) -> list[Place]:
    """The places in a dump of `faulthandler`'s: the crashed thread's, or else the main one's, which is last."""
    stacks = re.split(r"^(?=Thread 0x|Current thread 0x)", text, flags=re.MULTILINE)
    text = next((stack for stack in stacks if stack.startswith("Current") and '  File "' in stack), stacks[-1])
    return [Place(_unescaped(file), int(line), _unescaped(name)) for file, line, name in _DUMPED_LINE.findall(text)]


def activity_of(places: Sequence[Place]) -> Activity:
    files = [_slashed(place) for place in places if place.function not in _STARTS_A_DEBUGGER]
    found = (activity for activity, pattern in _ACTIVITIES.items() if any(map(pattern.search, files)))
    activity: Activity = next(found, "loop")
    return "collective" if activity != "debugger" and collective_of(places) else activity


def collective_of(places: Sequence[Place]) -> str:
    """The collective that the stack ends in, such as `barrier`, or nothing."""
    foreign = [place for place in places if not place.file.startswith(OWN_FOLDER)]
    name = ""
    for place in foreign:
        if _COLLECTIVES.search(_slashed(place)):
            name = name if place.function == "wrapper" else place.function
        elif _DDP.search(_slashed(place)) and not name:
            return BROADCAST
        elif place.function not in ("handle_torch_function", "wrapper"):
            break
    return name


def hidden_paths(torch_folder: str) -> tuple[str, ...]:
    """How the paths begin whose frames aren't the user's: ours, torch's, and the standard library's."""
    return OWN_FOLDER, torch_folder, STANDARD_LIBRARY, "<"


def users_frames(places: Sequence[Place], entry: Entry) -> tuple[Frame, ...]:
    """The innermost frame that is the user's or a library's, and before it the innermost of the user's own script."""
    shown = []
    for place in places:
        if place.function == "run" and place.file.startswith(entry.hidden[:1]) and place.file.endswith("program.py"):
            break  # what lies beyond has only launched the program
        # Installed packages may lie inside the standard library's folder.
        hidden = entry.hidden[:2] if is_installed(place.file) else entry.hidden
        if not (place.file.startswith(hidden) or place.file.endswith(".pyx")):
            shown.append(place)
    own = [place for place in shown if not is_installed(place.file)]
    return tuple(_frame(place, entry) for place in dict.fromkeys([*own[:1], *shown[:1]]))


def _frame(place: Place, entry: Entry) -> Frame:
    """A line is quoted only from a file that is older than the process, and so holds the code that runs."""
    code = "".join(_lines(place.file, entry.identity.started + _COARSE_CLOCK)[place.line - 1 : place.line])
    return Frame(shareable_path(place.file, entry.folder), place.line, place.function, code.strip()[:_MAX_LINE])


@functools.lru_cache(maxsize=64)
def _lines(file: str, before: float) -> list[str]:
    with suppress(OSError, SyntaxError, ValueError):
        if os.path.isfile(file) and os.path.getmtime(file) <= before:
            with tokenize.open(file) as source:
                return source.readlines()
    return []


def _slashed(place: Place) -> str:
    return place.file.replace("\\", "/")


def _unescaped(text: str) -> str:
    with suppress(ValueError):  # a folder on Windows may begin as an escape does
        return _ESCAPE.sub(lambda found: chr(int("".join(found.groups("")), 16)), text)
    return text
