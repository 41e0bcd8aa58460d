"""A call of a module or a function, as data."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch import fx, nn

from fxdebug import compat
from fxdebug.capture.tape import RawStack


@dataclass
class Invocation:
    """A call of a module or function, with what it takes to make it again."""

    call: Callable[..., Any]  # the function; for a module, torch's own way of calling one
    module: nn.Module | None
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    caller: RawStack
    owner: nn.Module | None = None  # for a function: the module whose method it is
    prefix: str = ""  # for a part of a checked model: its path

    def run(self) -> Any:
        if self.module is None:
            return self.call(*self.args, **self.kwargs)
        return self.call(self.module, *self.args, **self.kwargs)

    @property
    def callee(self) -> Callable[..., Any]:
        return self.call if self.module is None else self.module

    @property
    def root(self) -> nn.Module | None:
        return self.owner if self.module is None else self.module


def name_of(target: Any) -> str:
    if isinstance(target, fx.GraphModule) and type(target).__name__ == "GraphModule":
        # An exported graph's nodes remember the class that they came from.
        modules = (entry for node in target.graph.nodes for entry in (node.meta.get("nn_module_stack") or {}).values())
        roots = (kind.rpartition(".")[2] for path, kind in modules if not path and isinstance(kind, str))
        return next(roots, "GraphModule")
    if isinstance(target, nn.Module):
        return type(compat.compiled_original(target) or target).__name__
    name = getattr(target, "__name__", None) or getattr(getattr(target, "func", None), "__name__", None)
    return str(name or type(target).__name__).strip("<>")
