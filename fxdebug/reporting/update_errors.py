"""Blaming an exception inside an optimiser's step, with the setting or the state that the step can't use."""

from collections.abc import Iterator
from typing import Literal

from torch import Tensor
from torch.optim import Optimizer

from fxdebug.blame.blame import Blame, error_text
from fxdebug.blame.device import failed_kernel
from fxdebug.blame.exception import causes, is_out_of_memory
from fxdebug.capture import stacks
from fxdebug.job.torch_optimisers import is_torchs_own, parameters_of
from fxdebug.job.trained_models import TrainedModel
from fxdebug.reporting.update_nodes import step_node
from fxdebug.safety import tracebacks
from fxdebug.schema.circumstances import Misfit, RefusedGradients
from fxdebug.schema.wording import dtype_name, sizes
from fxdebug.text import clip

# The states of torch's own optimisers that have one element for each of the weight's.
_LIKE_THE_WEIGHT = ("exp_avg", "exp_avg_sq", "momentum_buffer", "square_avg", "sum")


def blame_exception(trained: TrainedModel, optimiser: Optimizer, error: BaseException) -> Blame:
    """Blame the step's node. Call this inside `compat.unobserved`, before the exception has left the step."""
    tape = trained.tape()
    if is_out_of_memory(error) or failed_kernel(causes(error)) is not None:
        tape.readable = False
    names = trained.weight_names()
    misfits, refused = list(_misfits(optimiser, names)), _refused_for_their_layout(optimiser, error_text(error))
    node = step_node(tape, optimiser, refused or [weight for weight, _ in misfits])
    blame = Blame(tape, "exception", "update", node, error_text(error), type(error).__name__, sequel=[node])
    blame.frames = stacks.raw(tracebacks.entries(error.__traceback__))
    if rates := list(dict.fromkeys(_unusable_rates(optimiser))):
        blame.circumstances["unusable_rates"] = rates
    if misfits:
        blame.circumstances["misfit"] = misfits[0][1]
    if refused:
        blame.circumstances["refused_gradients"] = RefusedGradients(
            optimiser=type(optimiser).__name__,
            weights=[names.get(id(weight), "a weight") for weight in refused],
            are_sparse=_has_a_sparse_gradient(refused[0]),
        )
    return blame


def _refused_for_their_layout(optimiser: Optimizer, message: str) -> list[Tensor]:
    """The weights whose gradients are sparse, or for SparseAdam dense, if that is what the error is about."""
    if "sparse" not in message.lower():
        return []
    with_gradients = [weight for weight in parameters_of(optimiser) if weight.grad is not None]
    refuses_sparse = "dense gradients" not in message
    return [weight for weight in with_gradients if _has_a_sparse_gradient(weight) == refuses_sparse]


def _has_a_sparse_gradient(weight: Tensor) -> bool:
    return weight.grad is not None and weight.grad.is_sparse


def _unusable_rates(optimiser: Optimizer) -> Iterator[tuple[Literal["complex", "string", "none"], str]]:
    for group in optimiser.param_groups:
        rate = group.get("lr")
        if isinstance(rate, complex):
            yield "complex", f"{rate:.3g}"
        elif isinstance(rate, str):
            yield "string", clip(rate, 40)
        elif rate is None and optimiser.defaults.get("lr") is not None:
            yield "none", ""


def _misfits(optimiser: Optimizer, names: dict[int, str]) -> Iterator[tuple[Tensor, Misfit]]:
    """The weights whose state has another shape, dtype or device, each with the first such difference."""
    if not is_torchs_own(optimiser):
        return  # another's may be factored, quantised or offloaded on purpose
    for weight in parameters_of(optimiser):
        state = optimiser.state.get(weight, {})
        key = next((key for key in _LIKE_THE_WEIGHT if isinstance(state.get(key), Tensor)), None)
        if key is None or weight.grad is None:
            continue
        own, held = _traits(weight), _traits(state[key])
        trait = next((trait for trait in own if own[trait] != held[trait]), None)
        if trait is not None:
            name = names.get(id(weight), "")
            yield weight, Misfit(weight=name, state=key, trait=trait, own=own[trait], held=held[trait])


def _traits(tensor: Tensor) -> dict[Literal["shape", "dtype", "device"], str]:
    return {"shape": sizes(tensor.shape), "dtype": dtype_name(tensor.dtype), "device": str(tensor.device)}
