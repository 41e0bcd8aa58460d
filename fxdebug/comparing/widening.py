"""Running a model in float64 whatever its own dtypes are, without changing the model."""

import contextlib
import functools
from collections.abc import Callable, Collection
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.graph import get_gradient_edge
from torch.overrides import TorchFunctionMode

from fxdebug import compat
from fxdebug.capture import specs
from fxdebug.safety.interrupts import Steps, suppress, switch
from fxdebug.schema import ops
from fxdebug.tensors.containers import ATOMS, as_sequence, replace

_NAMED_CASTS = ops.words("float half bfloat16")
_IN_THE_DEFAULT_DTYPE = ops.words("rand randn linspace logspace")  # and not the same numbers in another
_LEAST_SHAKE = 2e-6  # as a weight that was computed in float32 has been through many roundings


class Widening(TorchFunctionMode):
    """Hands each op a float64 stand-in for every floating operand, and turns each floating cast into one to float64."""

    foreign_calls = 0  # so far, of kernels that may round as they like
    narrowest = torch.float32  # of the dtypes that the model gives its foreign kernels
    shaken: Collection[int] = ()  # the ids of the stored tensors that are to be off by several roundings
    seed = 0  # for that

    def __init__(
        self,
        stored_as: Callable[[Tensor], torch.dtype] = lambda tensor: tensor.dtype,
        written: Collection[Tensor] = (),
        *,
        saves_tensors: bool = True,
    ) -> None:
        """`stored_as` gives the dtype to round a tensor to first. `written` are the weights that the model writes."""
        self._stored_as, self.saves_tensors = stored_as, saves_tensors
        self._written = set(map(id, written))
        self._stand_ins: dict[int, tuple[Tensor, Tensor]] = {}  # by its id: a tensor, and its stand-in

    def arguments(self, args: Any, kwargs: Any) -> dict[str, Any]:
        """A call's arguments with stand-ins. Given those from the start, a recorder sees writes through their views."""
        with compat.no_torch_function():
            return dict(zip(("args", "kwargs"), replace((args, kwargs), Tensor, self.stand_in), strict=True))

    def rounded(self, tensor: Tensor) -> Tensor:
        return tensor.to(self._stored_as(tensor))

    def stand_in(self, tensor: Tensor) -> Tensor:
        """The tensor in float64. Those of parameters are made anew for each use, as together they might not fit."""
        if id(tensor) in self._stand_ins:
            return self._stand_ins[id(tensor)][1]
        wide = _wide(tensor.dtype)
        if tensor.dtype is wide and self._stored_as(tensor) is wide:
            return tensor
        with torch.enable_grad():
            made = self.rounded(tensor).to(wide)
            if id(tensor) in self.shaken:
                made = made * _near_one(made, torch.finfo(self._stored_as(tensor)).eps, self.seed)
        if id(tensor) in self._written or not isinstance(tensor, nn.Parameter):
            self._stand_ins[id(tensor)] = tensor, made
        return made

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is torch.autograd.grad:
            return self._grad(*args, **kwargs)
        spec = specs.describe(func)
        if spec.role in ("size", "ignored"):
            result = func(*args, **kwargs)
            return _wide(result) if isinstance(result, torch.dtype) else result
        if spec.is_foreign or spec.role == "address":
            self.foreign_calls += 1
        if spec.name in _NAMED_CASTS and spec.role == "view":
            func, args = Tensor.to, (args[0], torch.float64)
        if spec.name in _IN_THE_DEFAULT_DTYPE:
            kwargs = kwargs | {"dtype": kwargs.get("dtype") or torch.float64}
        widened = self._widened(args)
        result = self._call(spec, func, widened, {key: self._widened(item) for key, item in kwargs.items()})
        if args and result is widened[0]:  # an op in place, or one that changes nothing
            return args[0]
        is_new = isinstance(result, Tensor) and spec.role != "view"
        return result.to(_wide(result.dtype)) if is_new else result

    def _call(self, spec: specs.Spec, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """A kernel that takes no float64 gets float32, or a foreign one the model's own dtype, unless it writes."""
        narrower = [] if spec.inplace or spec.hidden_writes else [torch.float32]
        if narrower and spec.is_foreign:
            narrower.append(self.narrowest)
        given = args, kwargs
        for dtype in narrower:
            with suppress(RuntimeError, TypeError, ValueError, AssertionError):
                return func(*given[0], **given[1])
            given = replace((args, kwargs), Tensor, functools.partial(_narrowed, dtype))
        return func(*given[0], **given[1])

    def _widened(self, item: Any) -> Any:
        if type(item) in ATOMS:
            return item
        if isinstance(item, Tensor):
            return self.stand_in(item)
        if type(item) in (list, tuple):
            return type(item)(map(self._widened, item))
        return _wide(item) if isinstance(item, torch.dtype) else item

    def _grad(self, outputs: Any, inputs: Any, **options: Any) -> Any:
        """Keep the mode on in the backward pass, for custom Functions. Given edges, `grad` doesn't take it off."""
        roots, leaves = (tuple(map(get_gradient_edge, as_sequence(tensors))) for tensors in (outputs, inputs))
        with compat.with_mode(self):
            return torch.autograd.grad(roots, leaves, **options)


@switch
def in_force(widening: Widening) -> Steps[None]:
    """Widen the block's ops. With no backward pass to come, autograd keeps nothing: it would keep every stand-in."""
    with compat.with_mode(widening), contextlib.nullcontext() if widening.saves_tensors else compat.saving_nothing():
        yield


def _narrowed(dtype: torch.dtype, tensor: Tensor) -> Tensor:
    return tensor.to(dtype) if tensor.is_floating_point() else tensor


def _near_one(like: Tensor, eps: float, seed: int) -> Tensor:
    """Factors that are off by four or five roundings. Equal elements were rounded alike, and so get one factor."""
    generator = torch.Generator().manual_seed(seed + like.numel())
    signs = 2 * torch.randint(2, like.shape, generator=generator, device="cpu", dtype=torch.float64) - 1
    is_constant = bool((like == like.flatten()[0]).all())
    return (1 + max(eps, _LEAST_SHAKE) * (2 * signs.abs() if is_constant else signs)).to(like.device)


def _wide(dtype: torch.dtype) -> torch.dtype:
    if dtype.is_complex:
        return torch.complex128
    return torch.float64 if dtype.is_floating_point else dtype
