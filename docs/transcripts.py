"""The manual's `console` blocks: finding them, running their commands, and comparing what those print.

`python -m docs.transcripts FOLDER` runs every page's blocks in order, in a folder of the page's own with a copy of the
samples. A `diff` block edits that copy for the blocks after it. FOLDER/PAGE/N.txt is then what block N should show.
"""

import gc
import importlib
import math
import os
import re
import runpy
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

PROJECT = Path(__file__).resolve().parent.parent
PAGES = [PROJECT / "README.md", *sorted((PROJECT / "docs").glob("*.md"))]
BLOCK = re.compile(r"^```(\w*)\n(.*?)^```$", re.DOTALL | re.MULTILINE)

_BARS = "▁▂▃▄▅▆▇█"
_SECONDS = r"\d+(?= s\b)"
_FLOAT = r"\d+(?:\.\d+)?e[+-]\d+|\d+\.\d+|(?<=[ ±-])\d+(?:,\d\d\d)+"  # the last is 14,710, and no shape
_VARYING = re.compile(f"({_SECONDS}|{_FLOAT}|[{_BARS}])")
_LAST_DIGITS = 0.02  # relative, as a summary gives three
_ROUNDING = 1e-6  # an error below this is the processor's own


def blocks(page: Path, language: str) -> list[str]:
    return [text for found, text in BLOCK.findall(page.read_text("utf-8")) if found == language]


def run_all(folder: Path) -> dict[Path, list[str]]:
    """For each page, what its `console` blocks should show."""
    paths = os.pathsep.join(filter(None, [str(PROJECT), os.environ.get("PYTHONPATH")]))
    environment = os.environ | {"PYTHONPATH": paths, "OMP_NUM_THREADS": "1", "PYTHONUTF8": "1", "PYTHONUNBUFFERED": "1"}
    environment.pop("FXDEBUG_DIR", None)
    command = [sys.executable, "-m", "docs.transcripts", str(folder)]
    subprocess.run(command, env=environment, stdin=subprocess.DEVNULL, check=True, timeout=900)
    return {page: [path.read_text("utf-8") for path in _files_of(page, folder)] for page in PAGES}


def agree(shown: str, printed: str) -> bool:
    """Whether the two differ only as machines do: in seconds, in a float's last digits, and so in a bar's height."""
    left, right = (_VARYING.split(re.sub(" +", " ", text)) for text in (shown, printed))
    return left[::2] == right[::2] and all(map(_is_close, left[1::2], right[1::2]))


def _is_close(shown: str, printed: str) -> bool:
    if shown in _BARS or printed in _BARS:
        return shown in _BARS and printed in _BARS and abs(_BARS.index(shown) - _BARS.index(printed)) <= 1
    if shown.isdigit() and printed.isdigit():  # seconds
        return True
    left, right = (float(number.replace(",", "")) for number in (shown, printed))
    return math.isclose(left, right, rel_tol=_LAST_DIGITS, abs_tol=_ROUNDING)


def _files_of(page: Path, folder: Path) -> list[Path]:
    return [folder / page.stem / f"{number}.txt" for number in range(len(blocks(page, "console")))]


def _run_page(page: Path, folder: Path) -> None:
    shutil.copytree(PROJECT / "samples", folder / page.stem / "samples")
    os.chdir(folder / page.stem)
    files = iter(_files_of(page, folder))
    for language, text in BLOCK.findall(page.read_text("utf-8")):
        if language == "diff":
            _apply(text)
        elif language == "console":
            transcript = next(files)
            for line in text.splitlines():
                if line.startswith("$ "):
                    _run_in_a_fork(line, transcript)


def _apply(diff: str) -> None:
    """Make a change of one line, given as the file's name, the old line and the new."""
    header, old, new = diff.splitlines()
    file = Path(header.removeprefix("--- "))
    before, found, after = file.read_text("utf-8").partition(old[1:])
    if not found:
        raise ValueError(f"{file} has no line {old[1:]!r}")
    file.write_text(before + new[1:] + after, "utf-8")


def _run_in_a_fork(line: str, transcript: Path) -> None:
    """Add the command and its output to the transcript. A fork saves importing torch again."""
    if child := os.fork():
        os.waitpid(child, 0)
        return
    output = os.open(transcript, os.O_WRONLY | os.O_CREAT | os.O_APPEND)
    os.dup2(output, sys.stdout.fileno())
    os.dup2(output, sys.stderr.fileno())
    print(line)
    program, *arguments = shlex.split(line.removeprefix("$ "))
    if program == "fxdebug":
        sys.argv = [program, *arguments]
        runpy.run_module("fxdebug", run_name="__main__")
    elif program == "python":
        sys.argv = arguments
        runpy.run_path(str(Path(arguments[0]).resolve()), run_name="__main__")
    else:
        raise ValueError(f"a console block can run fxdebug or python, and not {program}")
    sys.exit()  # which runs the exit handlers, as the end of the command would


def main(folder: Path) -> None:
    importlib.import_module("torch._dynamo")  # which every optimiser imports
    gc.freeze()
    for page in PAGES:
        _run_page(page, folder)


if __name__ == "__main__":
    main(Path(sys.argv[1]).resolve())
