"""Everything that a call's Python can reach: only through those objects can it change anything.

The search starts from the model and the arguments. It follows the names in each function's bytecode, so it covers
the branches that no call has taken yet.
"""

import functools
import inspect
import io
import random
import sys
import types
import weakref
from collections import OrderedDict, defaultdict, deque
from collections.abc import Callable, Collection, Iterable
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from fxdebug import compat
from fxdebug.capture.isolation.data_copies import (
    Array,
    Container,
    Elements,
    Globals,
    Holder,
    LargeArray,
    SomeVariables,
    Stream,
    Variables,
)
from fxdebug.capture.isolation.hooks import OF_ACCELERATE, is_users, only_watches
from fxdebug.capture.isolation.names import Names, read_names
from fxdebug.capture.isolation.origins import Origin, is_of_a_library, module_name, origin_of, package_of
from fxdebug.capture.snapshot import BOOKKEEPING
from fxdebug.tensors.containers import ATOMS

_MAX_ITEMS = 500_000  # in all the containers together
_BYTES_PER_ITEM = 128  # of an array
_CALLED_BY_TORCH = ("forward", "backward", "setup_context")
_CONSTRUCTORS = frozenset({"__init__", "__new__", "__post_init__"})
_WRAPPERS = (types.FunctionType, types.MethodType, types.BuiltinFunctionType, functools.partial, nn.Module)
_PLAIN_CONTAINERS = (list, tuple, dict, set, deque, OrderedDict)
_OUR_STATE = tuple(f"fxdebug.{folder}" for folder in ("capture", "calls", "job", "guard", "checking", "program"))
_OF_SHARDING = tuple(f"torch.distributed.{part}" for part in ("fsdp", "tensor", "device_mesh"))
_NOT_OPENED = ("logging", compat.DYNAMO, *_OUR_STATE, *_OF_SHARDING)  # a replay mutes or passes by these
_END_OF_A_LOG = 64  # items
_IN_A_CELL = "cell_contents"
_STREAMS = (random.Random, np.random.Generator, np.random.RandomState, torch.Generator)
# A replay gets private copies of these.
_GLOBAL_STREAMS = (inspect.unwrap(random.random).__self__, inspect.unwrap(np.random.random).__self__)


class Reach:
    """What the roots lead to, as it is now."""

    is_whole = True  # False if something was too large to follow
    obstacle = ""  # the first thing that a replay could not use as the call did
    _takes_any_name = False  # some of the code may put an attribute's name together, as for `getattr`
    _is_watching = False  # the hooks that only watch are being followed

    def __init__(self, *roots: Any, is_of_a_model: bool = True, logs: Collection[int] = ()) -> None:
        """With `is_of_a_model` the code runs under torch, which calls its `forward` and its hooks.

        `logs` are the ids of containers that someone else puts back. Of a long one only the end is followed.
        """
        self.holders: list[Holder] = []  # all that the call could change
        self.modules: list[nn.Module] = []
        self.tensors: list[Tensor] = []
        self.hooks: list[Any] = []  # the user's
        self.hook_tables: list[dict[int, Any]] = []
        self.attributes = Names()  # that any of the code mentions, on whichever object
        self._hooked: list[nn.Module] = []
        self._of_hooks: set[int] = set()  # the ids of all that the hooks lead to
        self._logs = logs
        self._seen: dict[int, Any] = {}
        self._unnamed: dict[str, list[Any]] = defaultdict(list)  # what attributes hold that none has mentioned yet
        self._own_names: set[str] = set()  # of the attributes of all but trusted classes and modules
        self._globals: dict[int, Globals] = {}
        self._classes: set[type] = set()
        self._room = _MAX_ITEMS
        self._queue = deque(roots)
        if is_of_a_model:
            self._mention(_CALLED_BY_TORCH)
            self._queue.append(compat.active_modes_and_hooks())
            self._add_hooks(compat.global_hooks())
        self._follow(set())
        self._own_tensors, own_holders = len(self.tensors), len(self.holders)
        self._queue += [module for module in self._hooked if not any(module is root for root in roots)]
        self._follow_hooks()
        self._of_hooks.update(id(holder.item) for holder in self.holders[own_holders:])

    def state_of_hooks(self) -> list[Holder]:
        """Holders of all that the hooks could change. Ask before anything has."""
        holders = [holder for holder in self.holders if id(holder.item) in self._of_hooks]
        state = [holder for holder in holders if not isinstance(holder, Variables)]
        for holder in holders:
            if isinstance(holder, Variables) and (names := set(holder.assignable()) - BOOKKEEPING):
                state.append(SomeVariables(holder.item, names))
        tensors = self.tensors[self._own_tensors :]
        return state + [Elements(tensor) for tensor in tensors if not isinstance(tensor, nn.Parameter)]

    def _follow(self, met: set[int]) -> None:
        """Open all that the queue leads to, and note its ids."""
        while self._queue:
            item = self._queue.popleft()
            if type(item) in ATOMS:
                continue
            met.add(id(item))
            if id(item) in self._seen:
                continue
            self._seen[id(item)] = item
            if id(item) in self._logs and isinstance(item, list) and len(item) > _END_OF_A_LOG:
                self._queue += item[-_END_OF_A_LOG:]
            elif self._has_room(1 + len(item) if type(item) in _PLAIN_CONTAINERS else 1):
                self._open(item)
            else:
                self._give_up()

    def _follow_hooks(self) -> None:
        """Follow the hooks last, and among them those that only watch, since more is allowed to those."""
        done = 0
        while hooks := self.hooks[done:]:
            done = len(self.hooks)
            for is_watching in (False, True):
                self._is_watching = is_watching
                self._queue += [hook for hook in hooks if only_watches(hook) == is_watching]
                self._follow(self._of_hooks)

    def _add_hooks(self, tables: Iterable[dict[int, Any]]) -> None:
        for table in filter(None, tables):
            self.hook_tables.append(table)
            self.holders.append(Container(table))
            for hook in table.values():
                (self.hooks if is_users(hook) else self._queue).append(hook)

    def _give_up(self) -> None:
        self.is_whole, self.obstacle = False, "it refers to more data than can be copied"

    def _has_room(self, items: int) -> bool:
        """Take the room for a copy of so many items, if there is that much."""
        if items > self._room:
            return False
        self._room -= items
        return True

    def has_read(self, variables: dict[str, Any] | None) -> bool:
        """Whether these are the globals of a function whose code was followed."""
        return id(variables) in self._globals

    def _open(self, item: Any) -> None:
        kind = type(item)
        if is_outside(item) or origin_of(item) is Origin.UNREPEATABLE:
            if not (self._is_watching and _only_takes_notes(item)):
                self.obstacle = self.obstacle or f"it may use {_describe(item)}"
        elif issubclass(kind, Tensor):
            self.tensors.append(item)
            self._add_hooks(compat.gradient_hooks(item))
            if kind not in (Tensor, nn.Parameter):
                self._open_object(item)
        elif issubclass(kind, np.ndarray):
            self._open_array(item)
        elif issubclass(kind, _STREAMS):
            if not any(item is stream for stream in _GLOBAL_STREAMS):
                self.holders.append(Stream(item))
        elif kind is types.FunctionType:
            self._open_function(item)
        elif issubclass(kind, types.ModuleType):
            self._open_python_module(item)
        elif issubclass(kind, type):
            self._open_class(item)
            self._queue += [vars(base).get(name) for base in item.__mro__ for name in _CONSTRUCTORS]
        elif (parts := _parts_of(item)) is not None:
            self._queue += parts
        else:
            self._open_object(item)

    def _open_array(self, array: np.ndarray) -> None:
        if not array.flags.writeable:
            return
        if self._has_room(array.nbytes // _BYTES_PER_ITEM):
            self.holders.append(Array(array))
        elif array.flags.owndata:  # any other might not become writeable again
            self.holders.append(LargeArray(array))
        else:
            self._give_up()

    def _open_function(self, function: types.FunctionType) -> None:
        cells = dict(zip(function.__code__.co_freevars, function.__closure__ or (), strict=True))
        if origin_of(function) is Origin.TRUSTED:  # it may be a decorator around the user's code
            enclosed = [cell.cell_contents for cell in cells.values() if cell != types.CellType()]
            enclosed += [item for table in enclosed if type(table) is dict for item in table.values()]
            self._queue += [item for item in enclosed if issubclass(type(item), _WRAPPERS) and not is_outside(item)]
            return
        code = read_names(function.__code__)
        cells.pop("__class__", None)  # which only `super()` uses
        for name, cell in cells.items():
            assigned = {_IN_A_CELL} if name in code.assigned_cells else set()
            self._add(Variables(cell, Names({_IN_A_CELL}, assigned)))
        self._add(Variables(function, Names({"__defaults__", "__kwdefaults__"})))
        self._open_globals(function.__globals__, code.variables)
        self._open_attributes(vars(function))
        self._queue += map(sys.modules.get, code.imports)
        self.attributes.may_assign_any |= code.attributes.may_assign_any
        if code.may_compute_names:
            self._takes_any_name = True
            self._mention(self._own_names)
        self.attributes.assigned |= code.attributes.assigned
        self._mention(code.attributes.used)

    def _open_globals(self, variables: dict[str, Any], names: Names) -> None:
        if id(variables) not in self._globals:
            self._globals[id(variables)] = Globals(variables)
            self.holders.append(self._globals[id(variables)])
        known = self._globals[id(variables)]
        known.names.update(names)
        if names.assigned:
            self._of_hooks.add(id(variables))  # one holder stands for all the code of a file
        self._queue += map(known.held.get, names.used)

    def _open_python_module(self, module: types.ModuleType) -> None:
        package = package_of(module_name(module))

        def is_its_own(item: Any) -> bool:
            """Whether the package defines it. A function of its global random stream doesn't count."""
            return package_of(module_name(item)) == package and not _is_a_method(item)

        self._open_attributes(vars(module), is_its_own if origin_of(module) is Origin.TRUSTED else None)

    def _open_class(self, kind: type) -> None:
        """Follow a class's attributes. Trusted code calls its special methods, and those that override its own."""
        if kind in self._classes:
            return
        self._classes.add(kind)
        libraries = [base for base in kind.__mro__ if origin_of(base) is Origin.TRUSTED]
        for base in kind.__mro__:
            if base in libraries:  # where the user may have put a function of their own
                self._open_attributes(base, _is_a_readable_function)
                continue
            self._open_attributes(base)
            for name, item in vars(base).items():
                overrides = any(name in vars(library) for library in libraries if library is not nn.Module)
                is_implicit = (overrides or name.startswith("__")) and name not in _CONSTRUCTORS
                if is_implicit and issubclass(type(item), _WRAPPERS):
                    self._queue.append(item)

    def _open_object(self, item: Any) -> None:
        kind = type(item)
        if issubclass(kind, list | dict | set | deque | bytearray):
            self._add(Container(item))
        elif issubclass(kind, tuple | frozenset):
            self._queue += item
        elif issubclass(kind, nn.Module):
            self._open_module(item)
        home = module_name(kind)
        is_a_sharded_layer = issubclass(kind, nn.Module) and home.startswith(_OF_SHARDING)  # FSDP makes its class
        if kind in _PLAIN_CONTAINERS or (home.startswith(_NOT_OPENED) and not is_a_sharded_layer):
            return
        self._open_class(kind)
        variables = self._open_attributes(item)
        self._mention(name for name, held in variables.held.items() if _may_be_called_unnamed(held))
        if is_of_a_library(kind):
            variables.is_of_a_library = True
            own = (held for name, held in variables.held.items() if name not in BOOKKEEPING)
            self._queue += [held for held in own if not is_outside(held)]

    def _open_module(self, module: nn.Module) -> None:
        self.modules.append(module)
        self._queue += compat.registries_of(module)
        count = len(self.hooks)
        self._add_hooks(compat.hook_tables(module))
        if (accelerates := vars(module).get(OF_ACCELERATE)) is not None:  # whose methods its `forward` calls
            self.hooks += [accelerates, compat.own_parameters(module), compat.own_buffers(module)]
        if len(self.hooks) > count:
            self._hooked.append(module)

    def _open_attributes(self, item: Any, is_wanted: Callable[[Any], bool] | None = None) -> Variables:
        variables = Variables(item, self.attributes, is_wanted)
        if is_wanted is None:
            own = {name for name in variables.held if not (name.startswith("__") or name in BOOKKEEPING)}
            self._own_names |= own
            if self._takes_any_name:
                self._mention(own)
        self._add(variables)
        for name, held in variables.held.items():
            if name not in self.attributes.used:
                self._unnamed[name].append(held)
        return variables

    def _add(self, holder: Container | Variables) -> None:
        self.holders.append(holder)
        self._queue += holder.values()

    def _mention(self, names: Iterable[str]) -> None:
        for name in names:
            self.attributes.used.add(name)
            self._queue += self._unnamed.pop(name, ())


def is_outside(item: Any) -> bool:
    """Whether what is done with it may be seen outside the process's plain data, and so can't be undone."""
    kind = type(item)
    if kind in ATOMS:
        return False
    if _is_a_method(item):
        return is_outside(item.__self__)
    return kind in (random.SystemRandom, np.memmap) or origin_of(item) is Origin.OUTSIDE


def _only_takes_notes(item: Any) -> bool:
    """Whether a hook that only watches can do without it in a replay: a file, a tracker, a queue or the clock.

    An iterator or a source of chance may well decide what the hook does.
    """
    owner = item.__self__ if _is_a_method(item) else item
    if hasattr(type(owner), "__next__"):
        return isinstance(owner, io.IOBase)
    return is_outside(owner) or package_of(module_name(owner)) in ("datetime", "time")


def _is_a_method(item: Any) -> bool:
    is_built_in = type(item) is types.BuiltinMethodType and item.__module__ is None
    return is_built_in or type(item) is types.MethodType


def _parts_of(item: Any) -> Iterable[Any] | None:
    """What a method or another wrapper holds. None for anything else."""
    kind = type(item)
    if _is_a_method(item):
        return item.__self__, getattr(item, "__func__", None)
    if kind is types.BuiltinFunctionType:
        return ()
    if issubclass(kind, classmethod | staticmethod):
        return (item.__func__,)
    if kind is property:
        return item.fget, item.fset
    if issubclass(kind, functools.partial):
        return item.func, item.args, item.keywords
    return (item(),) if issubclass(kind, weakref.ref) else None


def _may_be_called_unnamed(item: Any) -> bool:
    """Whether trusted code may call it with no name in any bytecode, as a layer does its activation function."""
    if issubclass(type(item), type):
        return False
    return issubclass(type(item), _WRAPPERS) or (callable(item) and origin_of(item) is Origin.READABLE)


def _is_a_readable_function(item: Any) -> bool:
    return type(item) is types.FunctionType and origin_of(item) is Origin.READABLE


def _describe(item: Any) -> str:
    if _is_a_method(item):
        return _describe(item.__self__)
    is_named = inspect.isroutine(item) or issubclass(type(item), type | types.ModuleType)
    return getattr(item, "__name__", "a function") if is_named else f"a {type(item).__name__}"
