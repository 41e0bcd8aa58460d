"""Blaming an exception inside an optimiser's step, with the setting or the state that the step can't use."""

from collections.abc import Iterator

from torch import Tensor
from torch.optim import Optimizer

from fxdebug.blame.blame import Blame, error_text
from fxdebug.blame.device import failed_kernel
from fxdebug.blame.exception import causes, is_out_of_memory
from fxdebug.capture import stacks
from fxdebug.job.optimiser import parameters_of
from fxdebug.job.trained_models import Trained
from fxdebug.observers.bad_updates import step_node
from fxdebug.safety import tracebacks
from fxdebug.schema.wording import dtype_name, sizes
from fxdebug.text import clip

# The states of torch's own optimisers that have one element for each of the weight's.
_LIKE_THE_WEIGHT = ("exp_avg", "exp_avg_sq", "momentum_buffer", "square_avg", "sum")


def blame_exception(trained: Trained, optimiser: Optimizer, error: BaseException) -> Blame:
    """Call this inside `compat.unobserved`, before the exception has left the step."""
    tape = trained.tape()
    if is_out_of_memory(error) or failed_kernel(causes(error)) is not None:
        tape.readable = False
    misfits = _misfits(optimiser)
    node = step_node(tape, optimiser, [weight for weight, _ in misfits])
    blame = Blame(tape, "exception", "update", node, error_text(error), type(error).__name__, sequel=[node])
    blame.frames = stacks.raw(tracebacks.entries(error.__traceback__))
    blame.hints += dict.fromkeys(_unusable_rates(optimiser))
    if misfits:
        weight, how = misfits[0]
        names = {id(held): name for model in trained.live_models() for name, held in model.named_parameters()}
        blame.hints.append(
            f"{names.get(id(weight), 'a weight')} {how}: the weight was changed after that state was made,"
            " or the state was loaded from another model"
        )
    return blame


def _unusable_rates(optimiser: Optimizer) -> Iterator[str]:
    for group in optimiser.param_groups:
        rate = group.get("lr")
        if isinstance(rate, complex):
            yield (
                f"the learning rate is complex, {rate:.3g}, as a negative number to a fractional power is;"
                " look at the schedule that sets it, which may have run past its last step"
            )
        elif isinstance(rate, str):
            yield f"the learning rate is the string {clip(rate, 40)!r}; convert it with float()"
        elif rate is None and optimiser.defaults.get("lr") is not None:
            yield "the learning rate is None; look at the code that sets it"


def _misfits(optimiser: Optimizer) -> list[tuple[Tensor, str]]:
    """The weights whose state has another shape, dtype or device, each with the difference in words."""
    if not type(optimiser).__module__.startswith("torch.optim."):
        return []  # another's may be factored, quantised or offloaded on purpose
    found = []
    for weight in parameters_of(optimiser):
        state = optimiser.state.get(weight, {}) if weight.grad is not None else {}
        key = next((key for key in _LIKE_THE_WEIGHT if isinstance(state.get(key), Tensor)), None)
        if key is None:
            continue
        for own, held in zip(_traits(weight), _traits(state[key]), strict=True):
            if own != held:
                found.append((weight, f"is {own}, but its {key} is {held}"))
                break
    return found


def _traits(tensor: Tensor) -> tuple[str, str, str]:
    return f"of shape {sizes(tensor.shape)}", dtype_name(tensor.dtype), f"on {tensor.device}"
