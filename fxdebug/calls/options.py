"""The options of a check, and the plain form in which a checked module stores them."""

import dataclasses
import difflib
import os
from collections import OrderedDict
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from fxdebug.files import report_folder

STORED_VERSION = 1

_CHOICES = {"on_nonfinite": ("raise", "warn", "ignore"), "mode": ("auto", "trace", "guard")}


@dataclass(frozen=True)
class Options:
    out_dir: str | None = None
    name: str | None = None
    on_nonfinite: str = "raise"
    mode: str = "auto"
    max_reports: int = 10
    verbose: bool = False
    save_tensors: bool = False
    lint: bool = False

    @property
    def folder(self) -> Path:
        return report_folder(self.out_dir)


_NAMES = [field.name for field in dataclasses.fields(Options)]


def parse(given: dict[str, Any], **defaults: Any) -> Options:
    """Check the user's keywords. `defaults` replace the usual ones."""
    for name, value in given.items():
        if name not in _NAMES:
            close = difflib.get_close_matches(name, _NAMES, 1)
            advice = f"did you mean {close[0]!r}?" if close else f"the options are {', '.join(_NAMES)}"
            raise TypeError(f"fxdebug has no option {name!r}; {advice}")
        if name in _CHOICES and value not in _CHOICES[name]:
            raise ValueError(f"{name} must be one of {', '.join(map(repr, _CHOICES[name]))}, not {value!r}")
    values = defaults | given
    _require(values, "out_dir", (str, os.PathLike, type(None)), "a path")
    _require(values, "name", (str, type(None)), "a string")
    _require(values, "max_reports", (int,), "a whole number")
    _require(values, "verbose", (bool,), "True or False")
    _require(values, "save_tensors", (bool,), "True or False")
    _require(values, "lint", (bool,), "True or False")
    if values.get("max_reports", 0) < 0:
        raise ValueError(f"max_reports can't be negative, and is {values['max_reports']}")
    if values.get("out_dir") is not None:
        values["out_dir"] = os.path.expanduser(values["out_dir"])
    return Options(**values)


def traced_by_default(options: Options) -> Options:
    """Turn the default mode into "trace", for a graph that is run node by node in any case."""
    return dataclasses.replace(options, mode="trace") if options.mode == "auto" else options


def store(options: Options, model_name: str) -> OrderedDict[str, Any]:
    """The options as plain data, so that a pickled model loads without fxdebug. A dict takes no weak reference."""
    return OrderedDict(version=STORED_VERSION, model=model_name, options=dataclasses.asdict(options))


def is_stored(item: object) -> bool:
    return type(item) is OrderedDict and "options" in item and item.keys() >= {"version", "model"}


def restore(stored: dict[str, Any]) -> Options:
    """The stored options. Those that a later release added are passed over, so that its pickles still run."""
    return Options(**{name: value for name, value in stored["options"].items() if name in _NAMES})


def _require(values: dict[str, Any], name: str, types: tuple[type, ...], wanted: str) -> None:
    if name in values and not isinstance(values[name], types):
        raise TypeError(f"{name} must be {wanted}, not {type(values[name]).__name__}")
