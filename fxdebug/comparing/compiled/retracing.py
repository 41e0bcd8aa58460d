"""Running a side through Dynamo alone, to get its graphs and their inputs, with no mark on Dynamo's cache.

That cache hangs on a function's code, and no single entry can be taken out. So the functions run copies of their code.
"""

import contextlib
import copy
import functools
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from types import CodeType, FunctionType
from typing import Any

import torch
from torch import Tensor, fx

from fxdebug import compat, compat_compiler
from fxdebug.comparing.compiled.graphs import Pieces, copy_of, reachable
from fxdebug.comparing.compiled.outcomes import Outcome
from fxdebug.compat_compiler import Backend, Callback
from fxdebug.safety.interrupts import Steps, Switch, ensuring, switch
from fxdebug.tensors import devices


@dataclass(eq=False)
class Traced:
    """A graph of Dynamo's, with what it takes to hand it to the user's backend."""

    graph: fx.GraphModule
    backend: Backend
    example_inputs: Sequence[Any]
    context: Callable[[], Switch[None]]


@dataclass(eq=False)
class GraphCall:
    traced: Traced
    args: tuple[Any, ...]  # as they were before it
    has_grad: bool
    is_inference: bool
    autocast: dict[str, torch.dtype]


@switch
def modes_of(call: GraphCall) -> Steps[None]:
    """Set grad mode and autocast as they were for the call."""
    with compat.grad_mode(has_grad=call.has_grad, is_inference=call.is_inference), contextlib.ExitStack() as casts:
        for kind in _kinds_of_device():
            casts.enter_context(torch.autocast(kind, call.autocast.get(kind), enabled=kind in call.autocast))
        yield


@dataclass
class Retrace:
    """A run in which each graph of Dynamo's ran eagerly."""

    outcome: Outcome = field(default_factory=Outcome)
    pieces: Pieces = field(default_factory=Pieces)
    calls: list[GraphCall] = field(default_factory=list)
    is_whole: bool = True  # nothing that the user's call runs compiled was run in another way


class Retracer:
    """Runs a side whose compiled code has run before."""

    def __init__(self, run: Callable[[], Outcome]) -> None:
        self._run = run
        self._functions: dict[FunctionType, CodeType] = {}  # that Dynamo has compiled, each with its own code
        self._namespaces: dict[int, dict[str, Any]] = {}  # their globals
        self._copies: dict[int, CodeType] = {}  # by the original's id
        self._traced: dict[int, CodeType] = {}  # those, and code that had never been compiled
        self._held: list[list[Any]] = []  # by Dynamo's code, which is freed only once these are empty
        self._entered: Any = None

    def afresh(self) -> Retrace:
        """Have Dynamo trace the side again."""
        retrace = Retrace()
        callbacks: dict[int, Callback] = {}

        def enter(callback: Callback | None, inside: Any) -> Callback | None:
            if not callback:
                return callback
            self._take(inside)
            backend = compat_compiler.backend_of(callback)
            return callbacks.setdefault(id(backend), self._tracing(backend, retrace))

        def noting_a_gap(compiled: Callable[..., Any], *args: Any) -> Any:
            retrace.is_whole = False
            return compiled(*args)

        with ensuring(self._put_back):
            with compat.forced_eager(), compat_compiler.intercepting(self._enter_to_search):
                self._run()
            with _calling_graphs_through(self._namespaces.values(), noting_a_gap), compat_compiler.intercepting(enter):
                retrace.outcome = self._run()
        return retrace

    def as_cached(self) -> Retrace:
        """Run the code that Dynamo made earlier, whose guards may have missed a change. It comes after `afresh`."""
        retrace = Retrace()

        def run_its_graph(compiled: Callable[..., Any], *args: Any) -> Any:
            graph = next(filter(compat_compiler.is_dynamos_graph, reachable([compiled])), None)
            if graph is None or not compat_compiler.is_unedited(graph):
                retrace.is_whole = False
                return compiled(*args)
            return retrace.pieces.run(graph, args)

        with _calling_graphs_through(self._namespaces.values(), run_its_graph):
            retrace.outcome = self._run()
        return retrace

    def _enter_to_search(self, callback: Callback | None, inside: Any) -> Callback:
        self._entered = inside
        self._take(inside)
        return self._search

    def _search(self, frame: Any, *_: Any) -> Any:
        """Find the function of a frame that has compiled code."""
        if compat_compiler.has_compiled_code(frame.f_code):
            near = reachable([self._entered, *frame.f_locals.values(), *frame.f_globals.values()])
            alike = (item for item in near if type(item) is FunctionType and item.__code__ is frame.f_code)
            self._take(next((one for one in alike if one.__closure__ is (frame.closure or None)), None))
        return compat_compiler.leave_uncompiled()

    def _take(self, function: Any) -> None:
        """Give it a copy of its code, if that has been compiled."""
        function = getattr(function, "__func__", function)
        if type(function) is not FunctionType or id(function.__code__) in self._traced:
            return
        if compat_compiler.has_compiled_code(function.__code__):
            self._functions[function] = function.__code__
            self._namespaces[id(function.__globals__)] = function.__globals__
            function.__code__ = self._copy(function.__code__)

    def _copy(self, code: CodeType) -> CodeType:
        if id(code) not in self._copies:
            inner = tuple(self._copy(item) if isinstance(item, CodeType) else item for item in code.co_consts)
            self._copies[id(code)] = code.replace(co_consts=inner)
        return self._copies[id(code)]

    def _put_back(self) -> None:
        for function, code in self._functions.items():
            function.__code__ = code
        for code in self._traced.values():
            compat_compiler.forget_compiled_code(code)
        for held in self._held:
            held.clear()
        self._functions, self._copies, self._traced, self._held = {}, {}, {}, []

    def _tracing(self, backend: Backend, retrace: Retrace) -> Callback:
        def keep(graph: fx.GraphModule, example_inputs: Sequence[Any]) -> Callable[..., Any]:
            traced = Traced(copy_of(graph), backend, list(example_inputs), compat_compiler.compile_context())
            held: list[Any] = [traced, retrace]
            self._held.append(held)
            return lambda *args: _run_eagerly(*held, *args)

        convert = compat_compiler.callback_for(keep)

        def callback(frame: Any, *rest: Any) -> Any:
            code = frame.f_code
            if compat_compiler.has_compiled_code(code) and id(code) not in self._traced:
                retrace.is_whole = False
                return compat_compiler.leave_uncompiled()
            self._traced[id(code)] = code
            return convert(frame, *rest)

        return callback


@switch
def _calling_graphs_through(namespaces: Iterable[dict[str, Any]], wrapper: Callable[..., Any]) -> Steps[None]:
    """Send the calls of the graphs that are compiled by now to the wrapper."""
    found = [(names, compat_compiler.compiled_graphs_in(names)) for names in namespaces]

    def replace(change: Callable[[Any], Any]) -> None:
        for names, graphs in found:
            names.update({name: change(compiled) for name, compiled in graphs.items() if name in names})

    with ensuring(lambda: replace(lambda compiled: compiled)):
        replace(lambda compiled: torch.compiler.disable(functools.partial(wrapper, compiled)))
        yield


def _run_eagerly(traced: Traced, retrace: Retrace, *args: Any) -> Any:
    autocast = {kind: torch.get_autocast_dtype(kind) for kind in _kinds_of_device() if torch.is_autocast_enabled(kind)}
    modes = torch.is_grad_enabled(), torch.is_inference_mode_enabled(), autocast
    retrace.calls.append(GraphCall(traced, _copies_of(args), *modes))
    return retrace.pieces.run(traced.graph, args)


def _kinds_of_device() -> list[str]:
    return ["cpu"] if (found := devices.in_use()) is None else ["cpu", found[0]]


def _copies_of(args: Sequence[Any]) -> tuple[Any, ...]:
    """With the same strides and the same memory in common, and no history. Parameters are too large to copy."""
    memo: dict[Any, Any] = {}
    detached = {at: item.detach() for at, item in enumerate(args) if type(item) is Tensor}
    copies = list(args)
    for at, data in detached.items():
        copies[at] = copy.deepcopy(data, memo).requires_grad_(args[at].requires_grad)
        if not args[at].is_leaf:
            copies[at] = copies[at].view_as(data)  # a leaf would refuse to be written
    return tuple(copies)
