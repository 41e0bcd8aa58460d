"""The Python state that a call can reach and a replay would not rewind, and whether the call changes it."""

import dis
import functools
import operator
import random
import types
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from torch import Tensor, nn

from fxdebug import compat
from fxdebug.capture import stacks
from fxdebug.capture.snapshot import BOOKKEEPING, is_large
from fxdebug.checking.invocation import Invocation
from fxdebug.schema.ops import words
from fxdebug.tensors.containers import ATOMS

# In the user's own code, each of these reaches something that no state of the process shows.
_UNREPEATABLE = words("""
    print open register_hook urandom default_rng SystemRandom token_bytes uuid4 time time_ns perf_counter monotonic
    all_reduce all_gather all_gather_into_tensor all_gather_object all_to_all all_to_all_single barrier broadcast
    reduce_scatter reduce_scatter_tensor send recv isend irecv
""")
_MAX_DEPTH = 6
_MAX_OBJECTS = 20_000
_MAX_ARRAY = 1 << 16  # bytes


class PythonState:
    """Taken before a call, from the model's attributes and from what the user's functions among them refer to."""

    obstacle = ""  # that shows without any change

    def __init__(self, invocation: Invocation) -> None:
        self._watched: list[tuple[str, Callable[[], list[Any]], list[Any]]] = []
        self._is_a_function = invocation.module is None  # so a replay rewinds whichever modules it calls
        self._own = set(invocation.root.modules()) if invocation.root is not None else set()
        self._queue: deque[tuple[Any, bool, int]] = deque((module, True, 0) for module in self._own)
        self._queue.append((invocation.call if self._is_a_function else None, False, 0))
        for item in (*invocation.args, *invocation.kwargs.values()):
            if callable(item) or _source(item):  # the others are rewound
                self._queue.append((item, False, 0))
        seen: dict[int, Any] = {}
        while self._queue and len(seen) < _MAX_OBJECTS:
            item, is_rewound, depth = self._queue.popleft()
            if id(item) not in seen and depth <= _MAX_DEPTH:
                seen[id(item)] = item
                inside, are_rewound = self._open(item, is_rewound)
                self._queue += [(inner, are_rewound, depth + 1) for inner in inside if type(inner) not in ATOMS]

    def changed(self) -> str:
        for what, read, before in self._watched:
            now = read()
            if len(now) != len(before) or not all(map(_is_the_same, now, before)):
                return f"it changes {what}"
        return ""

    def _open(self, item: Any, is_rewound: bool) -> tuple[list[Any], bool]:
        """Watch one object. Returns what it leads to, and whether a replay rewinds the plain containers among that."""
        kind = type(item)
        if issubclass(kind, nn.Module):
            return self._open_module(item)
        if issubclass(kind, Tensor):
            if item.requires_grad and not (is_rewound or issubclass(kind, nn.Parameter)):
                self.obstacle = "it may use a tensor from outside that takes a gradient"
            return [], False
        if (read := _source(item)) is not None:
            self._watch(f"a {kind.__name__}", read)
            return [], False
        if issubclass(kind, list | tuple | dict | set | deque):
            contents = functools.partial(_contents, item)
            if is_rewound and kind in (list, dict, set, deque) and not is_large(item):
                return contents(), True
            return self._watch(f"a {kind.__name__}", contents), False
        if kind is types.FunctionType:
            return self._open_function(item), False
        return self._open_object(item), False

    def _open_module(self, module: nn.Module) -> tuple[list[Any], bool]:
        def attributes() -> list[Any]:
            return [type(module), *(item for name, item in vars(module).items() if name not in BOOKKEEPING)]

        if module in self._own or self._is_a_function:
            return [*attributes(), *module.children()], True
        if not self._own.issuperset(part for part in module.modules() if _has_state(part)):
            self.obstacle = "it may call a module that is no part of it"
        return self._watch(f"a {type(module).__name__}", attributes), False

    def _open_function(self, function: types.FunctionType) -> list[Any]:
        if not stacks.is_own_script(function.__code__.co_filename):
            return [getattr(function, "__wrapped__", None)]
        codes = list(_codes(function.__code__))
        if names := _UNREPEATABLE.intersection(name for code in codes for name in code.co_names):
            self.obstacle = f"it may call {min(names)}"
        used = {one.argval for code in codes for one in dis.get_instructions(code) if "GLOBAL" in one.opname}

        def variables() -> list[Any]:
            cells = [cell.cell_contents for cell in function.__closure__ or () if cell != types.CellType()]
            return [*cells, *map(function.__globals__.get, used), *(function.__defaults__ or ())]

        return self._watch(f"a variable outside {function.__name__}", variables)

    def _open_object(self, item: Any) -> list[Any]:
        kind = type(item)
        if issubclass(kind, types.MethodType | classmethod | staticmethod):
            return [item.__func__, getattr(item, "__self__", None)]
        if kind is types.BuiltinMethodType:
            return [item.__self__]
        if kind is functools.partial:
            return [item.func, *item.args, *item.keywords.values()]
        if issubclass(kind, type):
            own = [cls for cls in item.__mro__ if stacks.is_own_script(stacks.home_of(cls))]
            return self._watch(f"the class {item.__name__}", lambda: [x for cls in own for x in vars(cls).values()])
        if kind is types.ModuleType or type(attributes := getattr(item, "__dict__", None)) is not dict:
            return []
        return [kind, *self._watch(f"a {kind.__name__}", functools.partial(_contents, attributes))]

    def _watch(self, what: str, read: Callable[[], list[Any]]) -> list[Any]:
        self._watched.append((what, read, before := read()))
        return before


def _source(item: Any) -> Callable[[], list[Any]] | None:
    """For what hands out new values, a way to read its state. That of an iterator can't be read, and always differs."""
    kind = type(item)
    if issubclass(kind, random.Random):
        return lambda: [object() if kind is random.SystemRandom else repr(item.getstate())]
    if issubclass(kind, np.random.Generator | np.random.RandomState):
        return lambda: [repr(item.bit_generator.state if kind is np.random.Generator else item.get_state())]
    if kind is np.ndarray:
        return lambda: [item.tobytes() if item.nbytes <= _MAX_ARRAY else None]
    return (lambda: [object()]) if hasattr(kind, "__next__") and not hasattr(kind, "write") else None


def _has_state(module: nn.Module) -> bool:
    return bool(compat.own_parameters(module) or compat.own_buffers(module))


def _contents(holder: Any) -> list[Any]:
    return list(dict.values(holder) if isinstance(holder, dict) else holder)


def _is_the_same(now: Any, before: Any) -> bool:
    return now is before or (type(now) is type(before) and type(now) in ATOMS and operator.eq(now, before))


def _codes(code: types.CodeType) -> Iterator[types.CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _codes(constant)
