"""A graph of Dynamo's, compiled by the user's backend as far as one step. What comes out of that step runs eagerly."""

import contextlib
import enum
import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, fx

from fxdebug import compat_compiler
from fxdebug.blame.exception import is_failure
from fxdebug.calls.invocation import Invocation
from fxdebug.capture.random_state import keeping_the_streams
from fxdebug.comparing.compiled.graphs import Pieces, as_function, copy_of, interpreted
from fxdebug.comparing.compiled.outcomes import Outcome, outcome_of
from fxdebug.comparing.compiled.pass_log import PassLog
from fxdebug.comparing.compiled.retracing import GraphCall, modes_of
from fxdebug.comparing.results import Reach
from fxdebug.comparing.sides import Side
from fxdebug.safety.interrupts import Steps, Switch


class Step(enum.IntEnum):
    """In the order in which they are switched on. The hints know each by its name in lower case."""

    DYNAMO = enum.auto()
    BACKEND = enum.auto()  # all that it does outside AOTAutograd
    PRE_GRAD_PASSES = enum.auto()
    AOT_TRACING = enum.auto()
    DECOMPOSITIONS = enum.auto()
    PARTITION = enum.auto()
    COMPILERS = enum.auto()  # those of the forward and the backward graph, outside Inductor
    JOINT_PASSES = enum.auto()
    POST_GRAD_PASSES = enum.auto()
    KERNELS = enum.auto()


AOT_STEPS = (Step.AOT_TRACING, Step.DECOMPOSITIONS, Step.PARTITION)
INDUCTOR_STEPS = (Step.PRE_GRAD_PASSES, Step.JOINT_PASSES, Step.POST_GRAD_PASSES, Step.KERNELS)


class _PassesDone(BaseException):
    """Takes Inductor's graph out before it is lowered."""


class Build:
    """It is made for one call of the graph, and serves the others too."""

    code: Callable[..., Any] | None = None
    error: Exception | None = None  # of the compiler

    def __init__(self, call: GraphCall, step: Step, *, folds_constants: bool) -> None:
        self.traced, self.step = call.traced, step
        self.pieces = Pieces()  # AOTAutograd's graphs, in the latest run
        self.passes = PassLog()
        self.reached: set[Step] = {Step.DYNAMO, Step.BACKEND}  # the steps that this backend has
        self._folds_constants = folds_constants
        self._shown: int | None = None
        self._of_inductor: fx.GraphModule | None = None
        if step is Step.DYNAMO:
            self.code = interpreted(self.traced.graph)
            return
        with Switch(self._cut_short), modes_of(call), self.traced.context(), keeping_the_streams():
            try:
                self.code = self.traced.backend(copy_of(self.traced.graph), list(self.traced.example_inputs))
            except Exception as error:
                if not is_failure(error):
                    raise
                self.error = error

    def run(self, call: GraphCall, *, is_wide: bool = False, **options: Any) -> Outcome:
        """The options are those of `outcome_of`."""
        if self.code is None:
            return Outcome(error=self.error)
        self.pieces.calls = []
        args = tuple(map(_in_float64, call.args)) if is_wide else call.args
        with Switch(self._cut_short):  # a backward graph is compiled when it is first run
            return run_on(self.code, call, args, is_wide=is_wide, **options)

    def _cut_short(self) -> Steps[None]:
        with compat_compiler.building_aside(folds_constants=self._folds_constants), contextlib.ExitStack() as hooks:
            if Step.DYNAMO < self.step < Step.KERNELS:
                hooks.enter_context(compat_compiler.wrapping_aot_autograd(self.traced.backend, self._aot_autograd))
                wrappers: dict[str, Callable[..., Any]] = {
                    compat_compiler.PRE_GRAD_PASSES: functools.partial(self._passes, Step.PRE_GRAD_PASSES),
                    compat_compiler.JOINT_PASSES: functools.partial(self._passes, Step.JOINT_PASSES),
                    compat_compiler.POST_GRAD_PASSES: self._post_grad_passes,
                    compat_compiler.INNER_COMPILE: self._inner_compile,
                }
                for name, wrapper in wrappers.items():
                    hooks.enter_context(compat_compiler.wrapping_inductor(name, wrapper))
                hooks.enter_context(compat_compiler.wrapping_each_pass(self.passes.apply))
            yield

    def _aot_autograd(self, original: Callable[..., Any], options: dict[str, Any]) -> Callable[..., Any]:
        self.reached |= {*AOT_STEPS, Step.COMPILERS}
        if self.step < Step.AOT_TRACING:
            passes = options.get("pre_grad_passes")
            return copy_of(passes(options["mod"], options["args"]) if passes else options["mod"])
        if self.step < Step.DECOMPOSITIONS:
            options["decompositions"] = None
        partition = options.get("partition_fn") if self.step >= Step.PARTITION else None
        options["partition_fn"] = functools.partial(self._partition, partition or compat_compiler.default_partition())
        for name in ("bw_compiler", "inference_compiler", "fw_compiler"):
            options[name] = functools.partial(self._compile, name, options.get(name) or options["fw_compiler"])
        return original(**options)

    def _partition(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        self._shown = kwargs.get("num_fwd_outputs")
        return original(*args, **kwargs)

    def _compile(self, role: str, compiler: Callable[..., Any], graph: fx.GraphModule, inputs: Sequence[Any]) -> Any:
        shown = self._shown if role == "fw_compiler" else None
        if self.step < Step.COMPILERS:
            code: Callable[..., Any] = copy_of(graph)
        else:
            code = compiler(graph, inputs)
            if self._of_inductor is not None and compat_compiler.is_inductor(self.traced.backend):
                code, self._of_inductor = self._of_inductor, None
            else:
                code = functools.partial(_call_boxed, code) if compat_compiler.is_boxed(code) else as_function(code)
        return compat_compiler.boxed(lambda *args: self.pieces.run(code, args, shown))

    def _passes(
        self, step: Step, original: Callable[..., Any], graph: fx.GraphModule, *args: Any, **kwargs: Any
    ) -> Any:
        self.reached.add(step)
        return original(graph, *args, **kwargs) if self.step >= step else graph

    def _inner_compile(self, original: Callable[..., Any], graph: fx.GraphModule, *args: Any, **kwargs: Any) -> Any:
        self.reached |= {Step.POST_GRAD_PASSES, Step.KERNELS}
        if self.step >= Step.POST_GRAD_PASSES:
            with contextlib.suppress(_PassesDone):
                original(graph, *args, **kwargs)
        self._of_inductor = copy_of(graph)
        return compat_compiler.boxed(interpreted(self._of_inductor))

    def _post_grad_passes(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> None:
        with compat_compiler.wrapping_inductor(compat_compiler.POST_GRAD_PASSES, lambda _, *a, **k: original(*a, **k)):
            original(*args, **kwargs)  # which calls itself for each subgraph
        raise _PassesDone


def run_on(code: Callable[..., Any], call: GraphCall, args: Sequence[Any], **options: Any) -> Outcome:
    """Run the code in the call's modes, and leave no mark."""

    def in_its_modes(*args: Any) -> Any:
        with modes_of(call):
            return code(*args)

    side = Side(in_its_modes, Invocation(in_its_modes, None, tuple(args), {}, []))
    return outcome_of(side, reach=Reach(), **options)


def _call_boxed(code: Callable[..., Any], *args: Any) -> Any:
    return code(list(args))


def _in_float64(item: Any) -> Any:
    """Autograd would round the gradient of a coarser input."""
    if not isinstance(item, Tensor) or not item.is_floating_point():
        return item
    with torch.enable_grad():
        wide = item.detach().double().requires_grad_(item.requires_grad)
        return wide if item.is_leaf else wide.view_as(wide)
