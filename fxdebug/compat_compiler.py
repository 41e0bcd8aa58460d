"""Every use of the private API of Dynamo, AOTAutograd and Inductor that `compare` makes. It imports them only on use.

What a torch release lacks raises ImportError or AttributeError, and the stage of a fault then stays unknown.
"""

import contextlib
import importlib
import inspect
import sys
import threading
import traceback
from collections.abc import Callable, Iterator, Sequence
from types import CodeType, FunctionType
from typing import Any

import torch
from torch import fx

from fxdebug.capture import stacks
from fxdebug.capture.patching import Patch, held
from fxdebug.safety import tracebacks
from fxdebug.safety.interrupts import Steps, Switch, switch

Backend = Callable[[fx.GraphModule, Sequence[Any]], Callable[..., Any]]
Callback = Callable[..., Any]  # Dynamo calls it with each frame that has no compiled code yet

_EVAL_FRAME = "torch._dynamo.eval_frame"
_INDUCTOR = "torch._inductor.compile_fx"
_COMPILE_FOR_THEMSELVES = ("torch._higher_order_ops", "torch.nn.attention")  # such as `cond`, also in eager code
_AOT = "aot_module_simplified"
_HOMES_OF_AOT = ("torch._functorch.aot_autograd", "torch._dynamo.backends.common", "functorch.compile")

# Inductor's functions. The last takes one graph of AOTAutograd's through the post-grad passes to its kernels.
PRE_GRAD_PASSES = "_recursive_pre_grad_passes"
JOINT_PASSES = "_recursive_joint_graph_passes"
POST_GRAD_PASSES = "_recursive_post_grad_passes"
INNER_COMPILE = "_compile_fx_inner"


def _wrapping(owner: Any, name: str, wrapper: Callable[..., Any]) -> Switch[None]:
    """Send this thread's calls of a function to the wrapper, which gets the function before their arguments."""
    thread = threading.get_ident()

    def make(original: Any) -> Callable[..., Any]:
        def replacement(*args: Any, **kwargs: Any) -> Any:
            return wrapper(original, *args, **kwargs) if threading.get_ident() == thread else original(*args, **kwargs)

        return replacement

    return held(Patch(owner, name, make))


# Dynamo


def has_dynamo() -> bool:
    """Whether it has been imported. If not, nothing is compiled."""
    return _EVAL_FRAME in sys.modules


def has_a_backend() -> bool:
    """Whether `torch.compile` has been called since Dynamo was imported or reset."""
    return has_dynamo() and any(getattr(sys.modules[_EVAL_FRAME], "cached_backends", {0: True}).values())


def can_intercept() -> bool:
    return hasattr(sys.modules.get(_EVAL_FRAME), "_callback_from_stance")


def intercepting(on_entry: Callable[[Callback | None, Any], Callback | None]) -> Switch[None]:
    """Hear of each call of something compiled, with the callback that the stance allows and the callable inside.

    The call goes on under the callback that `on_entry` returns.
    """

    def choose(original: Callable[..., Any], callback: Any) -> Any:
        if not callback:  # it switches Dynamo off
            return original(callback)
        wrapper = sys._getframe(2)
        if wrapper.f_back is not None and wrapper.f_back.f_globals.get("__name__", "").startswith(
            _COMPILE_FOR_THEMSELVES
        ):
            return original(callback)
        return on_entry(original(callback), stacks.variables_of(wrapper).get("fn"))

    return _wrapping(sys.modules[_EVAL_FRAME], "_callback_from_stance", choose)


def enters_compiled_code(code: CodeType) -> bool:
    return code.co_name == "compile_wrapper"


def backend_of(callback: Any) -> Backend:
    while hasattr(callback, "_torchdynamo_orig_backend"):
        callback = callback._torchdynamo_orig_backend
    return callback


def is_inductor(backend: Backend) -> bool:
    return isinstance(backend, torch._TorchCompileInductorWrapper)


def callback_for(backend: Backend) -> Callback:
    return sys.modules[_EVAL_FRAME]._create_wrapped_callback(backend)


def leave_uncompiled() -> Any:
    """A callback's answer that lets the frame run as it is, and notes nothing on its code."""
    from torch._dynamo.types import ConvertFrameReturn

    return ConvertFrameReturn(_strategy(), apply_to_code=False)


def _strategy() -> Any:
    eval_frame: Any = torch._C._dynamo.eval_frame
    return eval_frame._FrameExecStrategy(eval_frame._FrameAction.DEFAULT, eval_frame._FrameAction.DEFAULT)


def has_compiled_code(code: CodeType) -> bool:
    eval_frame: Any = torch._C._dynamo.eval_frame
    count = getattr(eval_frame, "_get_total_cache_entry_count", eval_frame._debug_get_cache_entry_list)
    return bool(count(code))


def forget_compiled_code(code: CodeType) -> None:
    torch._C._dynamo.eval_frame.reset_code(code)


def compiled_graphs_in(namespace: dict[str, Any]) -> dict[str, Callable[..., Any]]:
    """What the backends made of each graph. Dynamo's code finds them among the globals of the function."""
    return {name: item for name, item in list(namespace.items()) if name.startswith("__compiled_fn")}


def is_dynamos_graph(item: object) -> bool:
    return isinstance(item, fx.GraphModule) and "compile_subgraph_reason" in vars(item)


def compile_context() -> Callable[[], Switch[None]]:
    """Within a backend: a way to call one again later, with the same fake tensors and symbolic sizes."""
    context, flag = torch._guards.TracingContext.try_get(), torch.compiler.is_compiling()

    @switch
    def again() -> Steps[None]:
        with torch._guards.tracing(context), held(Patch(torch.compiler, "_is_compiling_flag", lambda _: flag)):
            yield

    return again


def stack_refused(error: BaseException) -> str | None:
    """The user's stack where Dynamo has raised this error as it traced. None if the error is another's."""
    errors: Any = sys.modules.get("torch._dynamo.exc")
    if errors is None or not isinstance(error, errors.TorchDynamoException) or hasattr(error, "inner_exception"):
        return None
    return "".join(traceback.format_list(getattr(error, "real_stack", None) or []))


# AOTAutograd and Inductor


@switch
def wrapping_aot_autograd(
    backend: Backend, wrapper: Callable[[Callable[..., Any], dict[str, Any]], Any]
) -> Steps[None]:
    """Hand the wrapper `aot_module_simplified` and its arguments by name, also if the backend has imported it."""
    homes = list(map(importlib.import_module, _HOMES_OF_AOT))
    function = getattr(homes[0], _AOT)
    if isinstance(own := getattr(backend, "compiler_fn", backend), FunctionType):
        homes += filter(None, [sys.modules.get(own.__module__)])

    def by_name(_: Any, *args: Any, **kwargs: Any) -> Any:
        return wrapper(function, inspect.signature(function).bind(*args, **kwargs).arguments)

    with contextlib.ExitStack() as patches:
        for home in dict.fromkeys(homes):
            if getattr(home, _AOT, None) is function:
                patches.enter_context(_wrapping(home, _AOT, by_name))
        yield


def default_partition() -> Callable[..., Any]:
    return importlib.import_module("functorch.compile").default_partition


def is_boxed(code: object) -> bool:
    """Whether AOTAutograd passes it the arguments in one list."""
    return bool(getattr(code, "_boxed_call", False))


def boxed(function: Callable[..., Any]) -> Callable[..., Any]:
    return importlib.import_module("functorch.compile").make_boxed_func(function)


def wrapping_inductor(name: str, wrapper: Callable[..., Any]) -> Switch[None]:
    return _wrapping(importlib.import_module(_INDUCTOR), name, wrapper)


@switch
def without_passes() -> Steps[None]:
    """Let Inductor lower a graph as it is."""
    with contextlib.ExitStack() as patches:
        for name in (PRE_GRAD_PASSES, JOINT_PASSES, POST_GRAD_PASSES):
            patches.enter_context(wrapping_inductor(name, lambda original, graph, *args, **kwargs: graph))
        yield


@switch
def wrapping_each_pass(wrapper: Callable[..., Any]) -> Steps[None]:
    """The wrapper's first argument after the function is the pass's observer."""
    from torch.fx.passes.graph_transform_observer import GraphTransformObserver as Observer

    with _wrapping(Observer, "apply_graph_pass", wrapper), _wrapping(Observer, "apply_gm_pass", wrapper):
        yield


def pass_of(observer: Any) -> tuple[fx.GraphModule, str, str]:
    """Its graph, its step such as `joint_passes`, and its own name."""
    return observer.gm, (observer.subsystem or "pre_grad_passes").replace("_graph_", "_"), observer.passname


@switch
def building_aside(*, folds_constants: bool) -> Steps[None]:
    """Compile past the caches of graphs, and have Inductor draw the random numbers that eager code does."""
    from torch._functorch import config as aot_config
    from torch._inductor import config

    settings = {"fx_graph_cache": False, "fx_graph_remote_cache": False, "fallback_random": True}
    if not folds_constants:
        settings["joint_graph_constant_folding"] = False
    with config.patch(settings), aot_config.patch(enable_autograd_cache=False, enable_remote_autograd_cache=False):
        yield


# Nodes


def origin_of(node: fx.Node) -> str | None:
    """The name of the node in Dynamo's graph that this one was made from, or that it differentiates."""
    stack = node.meta.get("fwd_source_fn_stack") or node.meta.get("source_fn_stack")
    return stack[-1][0] if stack else None


def is_unedited(graph: fx.GraphModule) -> bool:
    """Whether each op of a graph of Dynamo's is still the one that Dynamo traced."""
    for node in graph.graph.nodes:
        if node.op in ("call_function", "call_method") and node.users:
            name = graph.graph._target_to_str(node.target).strip("_")  # from which Dynamo made the node's
            if not node.meta or name not in (origin_of(node) or name):
                return False
    return True


def nodes_being_run(error: BaseException) -> Iterator[fx.Node]:
    """Those that an interpreter was at when the error was raised, such as AOTAutograd's or Inductor's."""
    for frame in tracebacks.frames_left_by(error):
        if frame.f_code.co_name == "run_node" and isinstance(node := frame.f_locals.get("n"), fx.Node):
            yield node
