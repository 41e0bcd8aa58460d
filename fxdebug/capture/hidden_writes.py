"""The operands that an op writes without being spelled in place: by a rule of torch's, or as its schema declares."""

import inspect
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import torch

from fxdebug import compat
from fxdebug.schema.ops import words
from fxdebug.tensors.containers import as_sequence

Reason = Literal[
    "max_norm",  # a lookup scales its table's rows down, which makes nothing non-finite
    "statistics",  # a norm keeps its running mean and variance
    "declared",
]

_LOOKUPS = words("embedding embedding_bag")
_KEEP_STATISTICS = words("""
    batch_norm native_batch_norm native_batch_norm_legit batch_norm_impl_index batch_norm_with_update
    cudnn_batch_norm miopen_batch_norm batch_norm_update_stats batch_norm_gather_stats
    batch_norm_gather_stats_with_counts instance_norm
""")


class Parameter(NamedTuple):
    name: str
    position: int | None  # None for one that is passed only by name

    def given(self, args: Sequence[Any], kwargs: dict[str, Any] | None) -> Any:
        if self.position is not None and self.position < len(args):
            return args[self.position]
        return kwargs.get(self.name) if kwargs else None


@dataclass(frozen=True)
class HiddenWrites:
    reason: Reason
    parameters: tuple[Parameter, ...]
    switch: Parameter | None = None  # the op writes nothing if that is None or False

    def operands(self, args: Sequence[Any], kwargs: dict[str, Any] | None) -> Iterator[tuple[str, Any]]:
        """What this call passes to be written, each with its parameter's name."""
        if self.switch is not None:
            setting = self.switch.given(args, kwargs)
            if setting is None or setting is False:
                return
        for parameter in self.parameters:
            for operand in as_sequence(parameter.given(args, kwargs)):
                yield parameter.name, operand


def of_torchs(func: Any, name: str) -> HiddenWrites | None:
    """What one of torch's own ops writes on the side. `func` is any spelling of it, and `name` its bare name."""
    if name in _LOOKUPS or name in _KEEP_STATISTICS:
        named = {parameter.name: parameter for parameter in _parameters(func)}
        if "max_norm" in named:
            return HiddenWrites("max_norm", (named["weight"],), named["max_norm"])
        if "running_mean" in named:
            switch = named.get("training") or named.get("use_input_stats")
            return HiddenWrites("statistics", (named["running_mean"], named["running_var"]), switch)
    return declared(func, but="out")  # which every spelling has, and which counts as in place


def declared(func: Any, but: str = "") -> HiddenWrites | None:
    """The tensors that an operator's schema marks as written, as `mutates_args` does."""
    written = [
        _parameter(argument, position)
        for schema in compat.schemas_of(func)
        for position, argument in enumerate(schema.arguments)
        if argument.alias_info and argument.alias_info.is_write and "Tensor" in str(argument.type)
    ]
    parameters = tuple(dict.fromkeys(parameter for parameter in written if parameter.name != but))
    return HiddenWrites("declared", parameters) if parameters else None


def _parameters(func: Any) -> list[Parameter]:
    if inspect.isfunction(func):
        return [Parameter(name, position) for position, name in enumerate(inspect.signature(func).parameters)]
    schemas = compat.schemas_of(func) or compat.schemas_of(getattr(torch.ops.aten, func.__name__, None))
    arguments = max((schema.arguments for schema in schemas), key=len, default=())
    return [_parameter(argument, position) for position, argument in enumerate(arguments)]


def _parameter(argument: Any, position: int) -> Parameter:
    return Parameter(argument.name, None if argument.kwarg_only else position)
