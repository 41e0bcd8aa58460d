"""Find the model that a command names, and record one run of it, compare it with another or check passes on it."""

import contextlib
import dataclasses
import functools
import importlib
import importlib.util
import inspect
import itertools
import os
import sys
import traceback
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple

import torch
from torch import nn

import fxdebug
from fxdebug.checking.record import with_gradients
from fxdebug.commands.errors import BadInput, in_brief
from fxdebug.commands.exported.archive import read_examples, read_program
from fxdebug.commands.inputs import make_inputs
from fxdebug.commands.sources import is_exported, named_model
from fxdebug.schema.data import Run
from fxdebug.schema.wording import count


class Call(NamedTuple):
    """A model and what to call it with."""

    model: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    name: str = ""  # if it is not that of the model


def record_source(source: str, inputs: Sequence[str], backward: bool) -> Run:
    call = _find(source, inputs)
    _check_inputs(source, call, inputs)
    model, args, kwargs, name = call
    if backward and not (hasattr(model, "parameters") and any(p.requires_grad for p in model.parameters())):
        args, kwargs = with_gradients(args, kwargs)
    run = fxdebug.record(model, args, kwargs, backward=backward)
    return dataclasses.replace(run, name=name or run.name)


def compare_sources(reference: str, candidate: str, inputs: Sequence[str], backward: bool, limit: float | None) -> Run:
    """Compare two models. Without --input, both get the reference's own inputs, or else the candidate's."""
    theirs, mine = _find(reference, inputs), _find(candidate, inputs)
    given = theirs if theirs.args or theirs.kwargs else mine
    for source, call in ((reference, theirs), (candidate, mine)):
        _check_inputs(source, call._replace(args=given.args, kwargs=given.kwargs), inputs)
    run = fxdebug.compare(theirs.model, mine.model, given.args, given.kwargs, backward, limit)
    assert run.comparison is not None
    comparison = dataclasses.replace(run.comparison, reference=theirs.name or run.comparison.reference)
    return dataclasses.replace(run, name=mine.name or run.name, comparison=comparison)


def check_passes_on(
    source: str, names: Sequence[str], inputs: Sequence[str], backward: bool, limit: float | None
) -> Run:
    """Check the named passes. A model that is no graph yet is traced symbolically."""
    load = functools.cache(_import)  # a pass may test for the model's classes, so their file is imported once
    call = _find(source, inputs, load)
    _check_inputs(source, call, inputs)
    passes = [function for name in names for function in _passes(name, load)]
    graph = call.model
    if not isinstance(graph, torch.fx.GraphModule | torch.export.ExportedProgram):
        with _users_code(f"{source}: can't be traced symbolically; name a function that returns its graph"):
            graph = torch.fx.symbolic_trace(graph)
    try:
        run = fxdebug.check_passes(graph, passes, call.args, call.kwargs, backward, limit)
    except (TypeError, ValueError) as error:  # a pass's own errors are in the report
        raise BadInput(str(error)) from None
    return dataclasses.replace(run, name=call.name or run.name)


def _passes(source: str, load: Callable[[str], ModuleType]) -> list[Any]:
    """The passes in a list, or the one pass or PassManager. A class is built without arguments."""
    place, _, name = source.rpartition(":")
    if not (place and name):
        raise BadInput(f"{source}: name the passes as file.py:name or package.module:name")
    found = _attribute(load(place), place, name)
    if isinstance(found, type):
        with _users_code(f"{source}: can't be built without arguments"):
            found = found()
    if not (callable(found) or isinstance(found, list | tuple)):
        raise BadInput(f"{source}: is {_a(found)}, not a pass, a list of passes or a PassManager")
    return [found] if callable(found) else list(found)


def _find(source: str, inputs: Sequence[str], load: Callable[[str], ModuleType] | None = None) -> Call:
    """Load a `.pt2`, or a module, class, function or factory. Its inputs are the given ones, or else its own."""
    args, kwargs = make_inputs(inputs)
    if (named := named_model(source)) is not None:
        torch.manual_seed(0)  # the same weights, and so the same picture, on every run
        place, name = named
        call = _build(_attribute((load or _import)(place), place, name), source, bool(inputs))
    elif is_exported(source):
        path = Path(source)
        program = read_program(path)
        own_args, own_kwargs = ((), {}) if inputs else read_examples(path)
        call = Call(program, own_args, own_kwargs, path.stem)
    else:
        raise BadInput(f"{source}: is no model that can be run; name a .pt2, file.py:name or package.module:name")
    return call._replace(args=args, kwargs=kwargs) if inputs else call


def _check_inputs(source: str, call: Call, inputs: Sequence[str]) -> None:
    given = len(call.args) + len(call.kwargs)
    if isinstance(call.model, torch.export.ExportedProgram) and is_exported(source):
        wanted = len(call.model.graph_signature.user_inputs)
        if wanted and not given:
            raise BadInput(f"{source}: holds no example inputs; give them with --input 'f32[2,3]'")
        if inputs and given != wanted:
            raise BadInput(f"{source}: takes {count(wanted, 'input')}, but --input gives {given}")
    elif inputs or not given:
        mismatch = _mismatch(call.model, call.args, call.kwargs)
        if mismatch is not None:
            advice = "doesn't fit --input" if inputs else "needs inputs, such as --input 'f32[2,3]'"
            raise BadInput(f"{source}: {advice} ({mismatch})")


@contextlib.contextmanager
def _users_code(failure: str) -> Iterator[None]:
    """Turn whatever the user's own code raises, or exits with, into bad input. `failure` opens the message."""
    try:
        yield
    except BadInput:
        raise
    except (Exception, SystemExit) as error:
        frames = traceback.extract_tb(error.__traceback__)
        own = [frame for frame in frames if frame.filename.startswith(os.getcwd()) and frame.filename != __file__]
        own = [frame for frame in own if "site-packages" not in frame.filename]
        where = f", at {os.path.relpath(own[-1].filename)}:{own[-1].lineno}" if own else ""
        raise BadInput(f"{failure} ({in_brief(error)}{where})") from None


def _import(place: str) -> ModuleType:
    sys.argv[:] = [place]  # a script that parses its arguments on import must not see ours
    sys.path.insert(0, os.getcwd())
    with _users_code(f"{place}: can't be imported"):
        return _import_file(Path(place)) if place.endswith(".py") else importlib.import_module(place)


def _import_file(path: Path) -> ModuleType:
    if not path.is_file():
        raise BadInput(f"{path}: no such file")
    path = Path(os.path.abspath(path))
    sys.path.insert(0, str(path.parent))
    packages = list(itertools.takewhile(lambda folder: (folder / "__init__.py").is_file(), path.parents))
    dotted = [*(folder.name for folder in reversed(packages)), path.stem]
    if packages and all(word.isidentifier() for word in dotted):  # its relative imports need the dotted name
        sys.path[:1] = [str(packages[-1].parent), str(path.parent)]
        return importlib.import_module(".".join(dotted))
    # The user's copy.py or random.py must not displace the real one.
    name = f"{path.stem}_" if path.stem in sys.modules else path.stem
    spec = importlib.util.spec_from_file_location(name, path)
    assert spec is not None and spec.loader is not None
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def _attribute(module: ModuleType, place: str, name: str) -> Any:
    with _users_code(f"{place}: can't get {name!r}"):
        try:
            return functools.reduce(getattr, name.split("."), module)
        except AttributeError:
            names = [key for key, value in vars(module).items() if _looks_like_a_model(value, module)]
            advice = f"; it has {', '.join(names[:10])}" if names else ""
            raise BadInput(f"{place}: has no {name!r}{advice}") from None


def _looks_like_a_model(value: object, home: ModuleType) -> bool:
    return isinstance(value, nn.Module) or (callable(value) and getattr(value, "__module__", "") == home.__name__)


def _build(found: Any, source: str, has_inputs: bool) -> Call:
    """Tell a model from a class or a factory that makes one, and make it."""
    if isinstance(found, nn.Module | torch.export.ExportedProgram):
        return Call(found, (), {})
    if not callable(found):
        raise BadInput(f"{source}: is {_a(found)}, not a module, a class or a function")
    mismatch = _mismatch(found, (), {})
    if isinstance(found, type) and mismatch is not None:
        raise BadInput(f"{source}: can't be built without arguments ({mismatch}); name a function that builds it")
    if mismatch is not None or (has_inputs and not isinstance(found, type) and _takes_any_inputs(found)):
        return Call(found, (), {})
    with _users_code(f"{source}: failed to build the model"):
        made = found()
    match made:
        case tuple((model, args, kwargs)):
            pass
        case tuple((model, args)):
            kwargs = None
        case tuple((model,)) | model:
            args, kwargs = (), None
    if isinstance(args, torch.Tensor):
        args = (args,)
    is_model = callable(model) or isinstance(model, torch.export.ExportedProgram)
    if not (is_model and isinstance(args, tuple | list) and isinstance(kwargs, Mapping | None)):
        raise BadInput(f"{source}: its result is {_a(made)}, not a model, (model, args) or (model, args, kwargs)")
    return Call(model, tuple(args), dict(kwargs or {}))


def _signature(model: Any) -> inspect.Signature | None:
    try:
        return inspect.signature(model.forward if isinstance(model, nn.Module) else model)
    except (TypeError, ValueError):  # a builtin, or an exported program
        return None


def _mismatch(model: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> str | None:
    """Why the model can't be called with these arguments, or None if it can."""
    try:
        if (signature := _signature(model)) is not None:
            signature.bind(*args, **kwargs)
    except TypeError as error:
        return str(error)
    return None


def _takes_any_inputs(function: Any) -> bool:
    """True for `f(*tensors)` and for builtins, which a call without arguments can't tell from a factory."""
    signature = _signature(function)
    return signature is None or any(p.kind is p.VAR_POSITIONAL for p in signature.parameters.values())


def _a(value: object) -> str:
    return "None" if value is None else f"of type {type(value).__name__}"
