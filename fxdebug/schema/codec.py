"""A report's JSON form: strict on the way out, checked field by field on the way in."""

import dataclasses
import functools
import json
import os
import sys
import types
import typing
from collections.abc import Callable
from pathlib import Path
from typing import Any, Literal, TypeVar

from fxdebug.schema.data import History, Ranges, Run
from fxdebug.schema.facts import Number

FORMAT = "fxdebug-report"
VERSION = 3  # each version has only added fields and choices, so an older file reads as it is
MAX_BYTES = 2**30  # a report of 100,000 nodes takes about a twentieth of this
MAX_DEPTH = 64  # real reports nest about ten deep

Decoder = Callable[[Any], Any]
Record = TypeVar("Record")


class ReportError(ValueError):
    """A file isn't a report that this version can read. The message is one line."""


class _BadField(Exception):
    """A value has the wrong type. `where` grows as the error passes outwards."""

    where = ""

    def inside(self, step: str) -> "_BadField":
        self.where = step + self.where
        return self


def dumps(run: Run) -> str:
    """The report as JSON, one node to a line, without the fields that hold their default."""
    head: dict[str, Any] = {"format": FORMAT, "version": VERSION, "training_step": None} | _to_json(run)
    nodes = ",\n".join(map(encode, head.pop("nodes")))
    text = f'{encode(head)[:-1]},\n"nodes": [\n{nodes}\n]}}\n'
    # A lone surrogate has no UTF-8 form, and its backslash escape is also its JSON escape.
    return text.encode("utf-8", "backslashreplace").decode()


def encode(item: Any) -> str:
    """Plain data and dataclasses as one line of JSON."""
    return _ENCODER.encode(item)


def decode(cls: type[Record], data: Any) -> Record:
    """The dataclass that parsed JSON stands for."""
    try:
        record: Record = _decoder(cls)(data)  # type: ignore[arg-type]
    except _BadField as bad:
        raise ReportError(f"is damaged: {bad.where.lstrip('.')} {bad}") from None
    return record


def read(path: str | os.PathLike[str]) -> Run:
    """Load a saved report."""
    try:
        return _to_run(parse(read_bytes(Path(path), MAX_BYTES)))
    except ReportError as error:
        shown = os.fspath(path)
        raise ReportError(f"{shown if shown.isprintable() else ascii(shown)}: {error}") from None


@functools.cache
def _defaults(cls: type) -> dict[str, object]:
    """Each field's default, which is `MISSING` for a required one."""
    return {
        field.name: field.default if field.default_factory is dataclasses.MISSING else field.default_factory()
        for field in dataclasses.fields(cls)
    }


def _to_json(item: Any) -> dict[str, Any]:
    cls: type = type(item)
    return {name: value for name, default in _defaults(cls).items() if (value := getattr(item, name)) != default}


_ENCODER = json.JSONEncoder(default=_to_json, allow_nan=False, ensure_ascii=False)


def read_bytes(path: Path, limit: int) -> bytes:
    too_large = ReportError(f"is larger than the limit of {limit >> 20:,} MiB for such a file")
    try:
        if path.stat().st_size > limit:
            raise too_large
        with path.open("rb") as file:
            raw = file.read(min(limit, os.fstat(file.fileno()).st_size or limit) + 1)  # a pipe has no size
    except FileNotFoundError:
        raise ReportError("no such file") from None
    except OSError as error:
        raise ReportError(f"can't be read: {error.strerror}") from None
    if len(raw) > limit:
        raise too_large
    return raw


def _refuse_constant(word: str) -> None:
    raise ReportError(f"is not strict JSON: it holds a bare {word}")


def parse(raw: bytes) -> Any:
    try:
        return json.loads(raw, parse_constant=_refuse_constant)
    except UnicodeDecodeError as error:
        raise ReportError(f"isn't UTF-8 or UTF-16 text: {error.reason} at byte {error.start:,}") from None
    except RecursionError:
        raise ReportError(f"is nested deeper than the limit of {MAX_DEPTH} levels") from None
    except json.JSONDecodeError as error:
        if not error.doc.strip():
            raise ReportError("is empty") from None
        if not error.doc.lstrip().startswith("{"):
            raise ReportError("is not an fxdebug report: it isn't JSON") from None
        raise ReportError(f"is truncated or damaged: {error}") from None
    except ReportError:
        raise
    except ValueError:  # Python's own limit on the digits of an integer
        raise ReportError("is damaged: it holds an absurdly long number") from None


def check_format(data: Any, name: str, latest: int) -> None:
    if not isinstance(data, dict) or data.get("format") != name:
        raise ReportError(f'is not an {name.replace("-", " ")}: it lacks "format": "{name}"')
    version = data.get("version")
    if type(version) is not int or version < 1:
        raise ReportError("is damaged: its format version is not a positive whole number")
    if version > latest:
        raise ReportError(f"has format version {version}, newer than this fxdebug reads ({latest}); upgrade it")


def _to_run(data: Any) -> Run:
    check_format(data, FORMAT, VERSION)
    run = decode(Run, data)
    _check_names(run)
    if run.history is not None:
        check_lengths(run.history)
    if run.ranges is not None:
        _check_ranges(run.ranges)
    if run.verdict is not None and any(len(line) != 2 for line in run.verdict.evidence):
        raise ReportError("is damaged: a line of its verdict's evidence is not a word and a text")
    return run


def _check_names(run: Run) -> None:
    """Check that each name is that of one node, and each input an earlier one. Readers rely on both."""
    known: set[str] = set()
    for node in run.nodes:
        if node.name in known:
            raise ReportError(f"is damaged: two nodes are named {node.name[:80]!r}")
        if missing := [name for name in node.inputs if name not in known]:
            raise ReportError(f"is damaged: input {missing[0][:80]!r} of {node.name[:80]!r} is no earlier node")
        known.add(node.name)
    named = [name for lint in run.lints for name in (lint.node, *lint.related)]
    named += [name for part in run.parts for name in part.nodes]
    named += [name for own, edit in (run.edits or {}).items() for name in (own, *edit.former_inputs)]
    if run.mistake is not None:
        named += [weight.node for weight in run.mistake.weights if weight.node]
    if failure := run.failure:
        named += [*failure.related, *failure.path, *failure.candidates, *(o.node for o in failure.operands)]
        if failure.node is not None:
            named.append(failure.node)
    if missing := [name for name in named if name not in known]:
        raise ReportError(f"is damaged: it names a node {missing[0][:80]!r} that it doesn't hold")


def check_lengths(history: History) -> None:
    tables = [(history.steps, table) for table in (history.series, history.weight_norms, history.grad_norms)]
    for steps, table in [*tables, (history.peak_steps, history.peaks)]:
        for name, curve in table.items():
            if len(curve) != len(steps):
                raise ReportError(f"is damaged: the history of {name[:80]!r} doesn't have one number per step")


def _check_ranges(ranges: Ranges) -> None:
    for name, ends in (*ranges.values.items(), *ranges.gradients.items()):
        if len(ends) != 2 or not all(type(end) in (int, float) for end in ends):
            raise ReportError(f"is damaged: the range of {name[:80]!r} is not two finite numbers")


@functools.cache
def _decoder(hint: Any) -> Decoder:
    """Build the function that checks and converts a JSON value of the annotated type."""
    origin, arguments = typing.get_origin(hint), typing.get_args(hint)
    if hint is Any:
        return _free_form
    if hint == Number:
        return _number
    if hint is float:
        return _finite
    if dataclasses.is_dataclass(hint):
        return _record_decoder(hint)
    if typing.is_typeddict(hint):  # unknown keys are kept
        return _decoder(dict[str, Any])
    if origin in (typing.Union, types.UnionType):
        present = _decoder(arguments[0])
        return lambda value: None if value is None else present(value)
    if origin is Literal:
        return functools.partial(_one_of, arguments)
    if origin is tuple:
        return functools.partial(_sequence, _decoder(arguments[0]))
    if origin is dict:
        entry = _decoder(arguments[1])
        return lambda value: {key: entry(item) for key, item in _exactly(dict, value).items()}
    return functools.partial(_exactly, hint)


def _record_decoder(cls: Any) -> Decoder:
    decoders = {name: _decoder(hint) for name, hint in typing.get_type_hints(cls).items()}
    defaults = _defaults(cls)

    def decode(value: Any) -> Any:
        _exactly(dict, value)
        given = {}
        for name, decoder in decoders.items():
            try:
                if name in value:
                    given[name] = decoder(value[name])
                elif defaults[name] is dataclasses.MISSING:
                    raise _BadField("is missing")
            except _BadField as bad:
                raise bad.inside(f".{name}") from None
        return cls(**given)

    return decode


_TYPE_NAMES = {str: "text", int: "a whole number", bool: "true or false", dict: "an object", list: "a list"}


def _exactly(cls: type, value: Any) -> Any:
    if type(value) is not cls:
        raise _BadField(f"should be {_TYPE_NAMES[cls]}")
    return value


def _number(value: Any) -> Any:
    is_finite = type(value) in (int, float) and abs(value) <= sys.float_info.max
    if not is_finite and value not in (None, "nan", "inf", "-inf"):
        raise _BadField("should be a number")
    return value


def _finite(value: Any) -> float:
    if type(value) not in (int, float) or abs(value) > sys.float_info.max:
        raise _BadField("should be a finite number")
    return float(value)


def _one_of(choices: tuple[str, ...], value: Any) -> Any:
    if value not in choices:
        raise _BadField(f"should be one of {', '.join(choices)}")
    return value


def _sequence(decoder: Decoder, value: Any) -> tuple[Any, ...]:
    items: list[Any] = []
    for item in _exactly(list, value):
        try:
            items.append(decoder(item))
        except _BadField as bad:
            raise bad.inside(f"[{len(items)}]") from None
    return tuple(items)


def _free_form(value: Any, depth: int = 0) -> Any:
    if isinstance(value, list | dict):
        if depth >= MAX_DEPTH:
            raise ReportError(f"is nested deeper than the limit of {MAX_DEPTH} levels")
        items = value.values() if isinstance(value, dict) else value
        for item in items:
            _free_form(item, depth + 1)
    elif value in (float("inf"), float("-inf")):  # 1e999 parses, but couldn't be written again
        raise _BadField("holds a number that is out of range")
    return value
