"""Telling, from where an object is defined, what a second run of the code that uses it may do with it."""

import enum
import functools
import inspect
import sys
import types
from typing import Any

import torch
from torch import nn

from fxdebug.files import is_installed
from fxdebug.schema.ops import words


class Origin(enum.Enum):
    READABLE = enum.auto()  # the user's code or a model library's, whose bytecode shows what it can reach
    TRUSTED = enum.auto()  # it only computes, or what it tells is muted
    UNREPEATABLE = enum.auto()  # it does no harm, but gives another answer the second time
    OUTSIDE = enum.auto()  # all else: a file, a queue, a socket, an iterator, a tracker's client


_TRUSTED = words("""
    abc argparse bisect builtins cmath collections contextlib copy dataclasses decimal enum fractions functools heapq
    inspect itertools json logging math numbers operator random re statistics string textwrap types typing
    typing_extensions warnings weakref
    accelerate diffusers einops flash_attn fxdebug numpy peft scipy timm torch torchaudio torchvision transformers
    triton xformers
""")
_OF_BARE_CLASSES = words("abc argparse builtins enum types typing typing_extensions")
_UNREPEATABLE = words("datetime secrets time uuid")
# The parts of trusted packages that do more than compute.
_OUTSIDE_PARTS = ("torch.hub", "torch.multiprocessing", "torch.serialization", "torch.utils.tensorboard")
_OUTSIDE_FUNCTIONS = {"builtins": words("breakpoint input"), "numpy": words("save savetxt savez savez_compressed")}
_UNREPEATABLE_FUNCTIONS = {"builtins": words("__import__ eval exec globals"), "numpy": words("default_rng")}
_COMPILED_FUNCTIONS = ("builtin_function_or_method", "cython_function_or_method", "_ArrayFunctionDispatcher")
_COLLECTIVES = "torch.distributed.distributed_c10d"  # a replay stops at one


def origin_of(item: Any) -> Origin:
    """The origin of a module, a function, a class or an object."""
    kind = type(item)
    if issubclass(kind, types.ModuleType):
        origin = _origin_of_module(module_name(item))
        is_a_package = origin is Origin.OUTSIDE and _is_installed(module_name(item))
        return Origin.READABLE if is_a_package else origin  # each of its functions is judged when it is named
    if issubclass(kind, type):
        return _origin_of_class(item)
    if kind is types.FunctionType or kind.__name__ in _COMPILED_FUNCTIONS:
        return _origin_of_function(item)
    if hasattr(kind, "__next__") or kind is memoryview:
        return Origin.OUTSIDE
    return _origin_of_class(kind)


def is_of_a_library(kind: type) -> bool:
    """Whether trusted code manages its attributes, as that of a `UserDict` or a key-value cache does."""
    packages = {package_of(module_name(base)) for base in kind.__mro__ if base is not nn.Module}
    return bool((packages & _TRUSTED) - _OF_BARE_CLASSES)


def module_name(item: Any) -> str:
    """The name of the module that defines it. A decorator's wrapper belongs to the decorator."""
    kind = type(item)
    if kind is types.FunctionType:
        return str(item.__globals__.get("__name__", ""))
    if issubclass(kind, types.ModuleType):
        return str(vars(item).get("__name__", ""))
    if issubclass(kind, type) or kind.__name__ in _COMPILED_FUNCTIONS:
        return str(item.__module__)
    return str(kind.__module__)


def package_of(home: str) -> str:
    """The top package of a module. For a C part such as `_operator`, that is `operator`."""
    top = home.partition(".")[0]
    return top.lstrip("_") if top in sys.stdlib_module_names else top


def _origin_of_function(function: Any) -> Origin:
    home, name = module_name(function), getattr(function, "__name__", "")
    if name in _OUTSIDE_FUNCTIONS.get(package_of(home), ()):
        return Origin.OUTSIDE
    is_a_collective = home == _COLLECTIVES and not name.startswith(("get_", "is_"))
    if is_a_collective or name in _UNREPEATABLE_FUNCTIONS.get(package_of(home), ()):
        return Origin.UNREPEATABLE
    origin = _origin_of_module(home)
    return Origin.OUTSIDE if origin is Origin.READABLE and not inspect.isfunction(function) else origin


def _origin_of_class(kind: type) -> Origin:
    """The origin of a class. One that is built on `Queue`, or written in C, is no more readable than those."""
    for base in kind.__mro__:
        origin = _origin_of_module(module_name(base))
        if origin is Origin.TRUSTED:
            return origin if base is kind else Origin.READABLE
        if origin is not Origin.READABLE:
            return origin
        if type(vars(base).get("__new__")) is types.BuiltinFunctionType:
            return Origin.OUTSIDE
    return Origin.READABLE


@functools.lru_cache(maxsize=4096)
def _origin_of_module(home: str) -> Origin:
    package = package_of(home)
    if home.startswith(_OUTSIDE_PARTS):
        return Origin.OUTSIDE
    if package in _TRUSTED:
        return Origin.TRUSTED
    if package in _UNREPEATABLE:
        return Origin.UNREPEATABLE
    if home.partition(".")[0] in sys.stdlib_module_names or (_is_installed(home) and not _defines_models(package)):
        return Origin.OUTSIDE
    return Origin.READABLE


def _is_installed(home: str) -> bool:
    file = getattr(sys.modules.get(home), "__dict__", {}).get("__file__")
    return isinstance(file, str) and is_installed(file)


def _defines_models(package: str) -> bool:
    """Whether the package has layers or autograd Functions of its own, as no tracker or database client does."""
    classes: list[type] = [nn.Module, torch.autograd.Function]
    for kind in classes:
        if package_of(module_name(kind)) == package:
            return True
        classes += type.__subclasses__(kind)
    return False
