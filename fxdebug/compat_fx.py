"""The private API of fx's graphs, and of those that Dynamo, AOTAutograd and export make."""

import copy
import sys
from typing import Any

import torch
from torch import Tensor, nn
from torch.fx import _pytree as fx_pytree


def is_compilers_graph(module: nn.Module) -> bool:
    """Whether it is a piece of compiled code, which takes its arguments in one list and empties that."""
    return isinstance(module, torch.fx.GraphModule) and type(module.graph._codegen).__name__ == "_BoxedCodeGen"


def state_path(placeholder: torch.fx.Node) -> str:
    """The path of the parameter or buffer that Dynamo passes in here, or nothing for any other input."""
    name = getattr(getattr(placeholder.meta.get("grapharg"), "source", None), "name", "")
    source = str(name() if callable(name) else name)  # L['self']._modules['fc']._parameters['weight']
    if "._parameters[" not in source and "._buffers[" not in source:
        return ""
    return plain_path(source.replace("._parameters", "").replace("._buffers", ""))


def plain_path(path: str) -> str:
    """`layers.0.fc` for Dynamo's `L['self']._modules['layers'][0].fc`."""
    if path.partition(".")[0] == "_export_root":  # as in a subgraph of a strict export
        return path.partition(".")[2]
    if not path.startswith(("L[", "G[", "getattr(")):
        return path
    path = path.replace("L['args'][0]", "L['self']")  # a forward behind a decorator
    for noise in ("getattr(", "._modules", ")", "'", '"', "]"):
        path = path.replace(noise, "")
    return ".".join(path.replace("[", ".").replace(", ", ".").split(".")[2:])


def flatten_graph_inputs(graph: torch.fx.Graph, values: list[Any]) -> list[Any] | None:
    """One value per placeholder, if the graph takes nested inputs as an exported one does; else None."""
    info = getattr(graph._codegen, "pytree_info", None)
    if info is None:
        return None
    spec = info.in_spec
    parts = [spec.child(i) if hasattr(spec, "child") else spec.children_specs[i] for i in range(spec.num_children)]
    if spec.type is tuple and [part.type for part in parts] == [tuple, dict]:
        positional = parts[0].num_children
        named = dict(zip(parts[1].context, values[positional:], strict=False))
        return list(fx_pytree.tree_flatten_spec((tuple(values[:positional]), named), spec))
    return list(fx_pytree.tree_flatten_spec(values, spec))


def saved_for_backward(graph: torch.fx.Graph) -> list[bool]:
    """For each result of one of AOTAutograd's forward graphs, whether only the backward graph takes it."""
    outputs = graph.find_nodes(op="output")
    described = outputs[0].meta.get("desc") if outputs else None
    return [type(one).__name__.startswith("SavedForBackwards") for one in described or ()]


def takes_a_list(function: Any) -> Any:
    """Tell AOTAutograd that a function takes its arguments in one list."""
    function._boxed_call = True
    return function


def unguarded_module(program: torch.export.ExportedProgram) -> nn.Module:
    """An exported program's module, without its checks of the inputs' sizes."""
    module: Any = program.module(check_guards=False)
    module.validate_inputs = False
    return module


def empty_graph_like(graph: torch.fx.Graph) -> torch.fx.Graph:
    """A graph without nodes that takes its inputs, returns its outputs and generates its code as this one does."""
    empty = torch.fx.Graph(tracer_cls=graph._tracer_cls, tracer_extras=graph._tracer_extras)
    empty.set_codegen(copy.copy(graph._codegen))
    return empty


def copy_of_real_or_fake(tensor: Tensor) -> Tensor:
    """A fake tensor has no values to copy, and stays in its mode."""
    from torch.fx.experimental.proxy_tensor import snapshot_fake

    is_fake = isinstance(tensor, torch._subclasses.FakeTensor)
    copied: Any = snapshot_fake(tensor) if is_fake else tensor.detach().clone()
    return copied.requires_grad_() if tensor.requires_grad else copied


def unflattens_its_outputs(module: nn.Module) -> bool:
    """Whether its generated code nests what its graph returns, as that of an exported program does."""
    return isinstance(module, torch.fx.GraphModule) and hasattr(module.graph._codegen, "pytree_info")


def is_lazy_graph_module(module: torch.fx.GraphModule) -> bool:
    """Whether it generates its code only when that is first needed."""
    return isinstance(module, torch.fx._lazy_graph_module._LazyGraphModule)


GraphModuleCall = torch.fx.graph_module._WrappedCall  # which prints a traceback if the generated code raises


def call_quietly(wrapper: Any, module: torch.fx.GraphModule, /, *args: Any, **kwargs: Any) -> Any:
    """What a `GraphModuleCall` does, but for that."""
    if wrapper.cls_call is None:
        return super(wrapper.cls, module).__call__(*args, **kwargs)
    return wrapper.cls_call(module, *args, **kwargs)


def generate_code(module: torch.fx.GraphModule) -> torch.fx.graph.PythonCode | None:
    """What `recompile` would generate now. None where it would add marks for the profiler, which can't be foretold."""
    config = sys.modules.get("torch.fx.experimental._config")
    return None if getattr(config, "enrich_profiler_metadata", False) else module.graph.python_code("self")
