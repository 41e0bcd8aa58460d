"""The call with which `backward` and `grad` start the autograd engine."""

from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor


class EngineCall:
    def __init__(self, engine: Callable[..., Any], roots: Sequence[Any], args: Any, kwargs: Any) -> None:
        self.roots = roots  # tensors or gradient edges
        self.gradients, retains_graph, creates_graph, inputs, *_ = args
        self.retains_graph = bool(retains_graph)
        self.creates_graph = bool(creates_graph)
        self.inputs: Sequence[Any] = inputs or ()  # whose gradients are wanted; none stands for every leaf
        self.accumulates = bool(kwargs.get("accumulate_grad"))  # it is `backward`, not `grad`
        self._engine, self._args, self._kwargs = engine, args, kwargs

    @property
    def losses(self) -> list[Tensor]:
        return [root for root in self.roots if isinstance(root, Tensor)]

    def run(self) -> Any:
        return self._engine(self.roots, *self._args, **self._kwargs)
