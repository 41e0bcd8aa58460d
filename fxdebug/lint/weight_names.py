"""The names of the weights of a step's models, also of those that `parameters()` misses."""

from collections.abc import Iterator, Sequence
from typing import Any, Literal, NamedTuple

from torch import Tensor, nn

from fxdebug import compat
from fxdebug.blame.surroundings import Surroundings
from fxdebug.calls.invocation import name_of
from fxdebug.capture.backward.hooks import leaves_behind
from fxdebug.capture.module_paths import join
from fxdebug.capture.snapshot import BOOKKEEPING, is_large
from fxdebug.schema.wording import count, sizes
from fxdebug.tensors.containers import children, spell

# How a module holds a weight: as torch knows it, in a plain list or dict, only as a result made from it, or as a
# tensor that is no Parameter.
Holding = Literal["registered", "container", "converted", "tensor"]


class Named(NamedTuple):
    weight: Tensor
    name: str
    module: nn.Module  # the nearest around it
    holding: Holding = "registered"
    attribute: str = ""  # that hides it
    container: str = ""  # that attribute's type


class WeightNames:
    def __init__(self, models: Sequence[nn.Module]) -> None:
        """A lone model's weights go by their paths. Of several, each gets its variable or class in front."""
        self.by_id: dict[int, Named] = {}
        parts = {id(part) for model in models for part in model.modules() if part is not model}
        models = [model for model in models if id(model) not in parts]
        variables = Surroundings().model_names() if len(models) > 1 else {}
        for model in models:
            prefix = variables.get(id(model), name_of(model)) if len(models) > 1 else ""
            for named in _weights_of(compat.compiled_original(model) or model, prefix):
                self.by_id.setdefault(id(named.weight), named)

    def of(self, weight: Tensor) -> str:
        named = self.by_id.get(id(weight))
        return f"a parameter of size {sizes(weight.shape)}" if named is None else named.name

    def are_in_train_mode(self, weights: Sequence[Tensor]) -> bool:
        """False if the module of any is in `eval()`, which says that it isn't meant to be trained."""
        return all(self.by_id[id(weight)].module.training for weight in weights if id(weight) in self.by_id)

    def listed(self, weights: Sequence[Tensor]) -> str:
        """Such as `body.0.weight and 3 more weights`."""
        order = {key: at for at, key in enumerate(self.by_id)}
        first = self.of(min(weights, key=lambda weight: order.get(id(weight), len(order))))
        return first if len(weights) == 1 else f"{first} and {count(len(weights) - 1, 'more weight')}"


def _weights_of(model: nn.Module, prefix: str) -> Iterator[Named]:
    modules = list(model.named_modules(prefix=prefix))
    for path, module in modules:
        yield from (Named(weight, name, module) for name, weight in module.named_parameters(path, recurse=False))
    for path, module in modules:
        for key, item in vars(module).items():
            if key not in BOOKKEEPING:
                yield from _hidden_in(item, join(path, key), module)


def _hidden_in(item: Any, attribute: str, module: nn.Module) -> Iterator[Named]:
    if isinstance(item, Tensor) and item.requires_grad:
        leaves = leaves_behind(item)
        if len(leaves) == 1:
            holding: Holding = "converted" if isinstance(leaves[0], nn.Parameter) else "tensor"
            yield Named(leaves[0], attribute, module, holding, attribute)
    elif type(item) in (list, tuple, dict) and not is_large(item):
        for path, weight, owner in _inside(item, attribute, module):
            yield Named(weight, path, owner, "container", attribute, type(item).__name__)


def _inside(item: Any, path: str, module: nn.Module) -> Iterator[tuple[str, Tensor, nn.Module]]:
    if isinstance(item, nn.Module):
        yield from ((name, weight, item) for name, weight in item.named_parameters(path))
    elif isinstance(item, nn.Parameter):
        yield path, item, module
    elif type(item) in (list, tuple, dict):
        for key, child in children(item):
            yield from _inside(child, path + spell((key,)), module)
