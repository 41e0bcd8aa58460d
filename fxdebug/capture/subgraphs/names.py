"""Finding a higher-order op's subgraphs among its arguments, and naming them as their users do."""

from collections.abc import Callable, Sequence
from typing import Any

from torch import fx, nn

from fxdebug.capture.tape import Op, Subgraph

CONDITION = "condition"
# Each op's subgraphs, in the order of its arguments
_ROLES = {
    "cond": ("true_branch", "false_branch"),
    "while_loop": (CONDITION, "body"),
    "while_loop_stack_output": (CONDITION, "body"),
    "scan": ("combine_fn",),
    "associative_scan": ("combine_fn",),
    "map_impl": ("body",),
    "flex_attention": ("score_mod", "mask_mod"),
}
_LOOPS = {
    "while_loop": "while_loop",
    "while_loop_stack_output": "while_loop",
    "scan": "scan",
    "associative_scan": "associative_scan",
    "map_impl": "map",
}


class Function(nn.Module):
    """A subgraph that is still a Python function. As a module, its calls can be noticed as a GraphModule's are."""

    def __init__(self, function: Callable[..., Any]) -> None:
        super().__init__()
        self.forward = function


def replace_subgraphs(name: str, args: Sequence[Any], change: Callable[[Any, str], Any]) -> tuple[Any, ...]:
    """An op's arguments, with `change(subgraph, role)` for each subgraph. A `mask_mod` stands within a tuple."""
    roles = iter(_ROLES.get(name, ()))

    def visit(item: Any) -> Any:
        is_subgraph = isinstance(item, fx.GraphModule) or (name in _ROLES and callable(item))
        return change(item, next(roles, "")) if is_subgraph else item

    return tuple(tuple(map(visit, item)) if type(item) is tuple else visit(item) for item in args)


def subgraph_of(caller: Op, name: str, role: str, call: int) -> Subgraph:
    """One call, counted from 0, of the op's subgraph with this role."""
    if not role:
        return Subgraph(caller, name, name)
    if name in _LOOPS:
        kind = "loop condition" if role == CONDITION else "loop body"
        return Subgraph(caller, f"{_LOOPS[name]}.{role}[{call}]", f"iteration {call}", kind)
    return Subgraph(caller, f"{name}.{role}", role.replace("_branch", " branch"))
