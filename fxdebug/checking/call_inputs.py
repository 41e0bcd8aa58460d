"""What is noted as a model's call begins: its inputs' sizes for the history, and all of them for `save_tensors`."""

from typing import Any

from torch import Tensor, nn

from fxdebug import compat
from fxdebug.capture.modules import tree_of
from fxdebug.capture.random_state import RandomState
from fxdebug.job.model import Check
from fxdebug.job.step import latest_step, open_step
from fxdebug.lint import eval_mode
from fxdebug.tensors import reading
from fxdebug.tensors.containers import Found, find_arguments, spell


def note_beginning(check: Check, model: nn.Module | None, args: Any, kwargs: Any) -> None:
    """With no model, it is a function's call. Call this with torch functions disabled."""
    if check.ledger.options.save_tensors:
        check.beginnings[id(model)] = _copies(find_arguments(args, kwargs))
    if model is not None and not tree_of(model).has_weights:
        return  # a loss module's inputs are the model's outputs
    if check.ledger.options.lint and model is not None:
        eval_mode.note_call(model)
    if check.step == 1 and latest_step().has_raised:  # another job begins, as in a notebook
        latest_step().is_over = True
    step, is_one = open_step(), _is_one_tensor(args, kwargs)
    for path, tensor, _ in [((0,), args[0], False)] if is_one else find_arguments(args, kwargs, enters_objects=False):
        if tensor.ndim and not (tensor.requires_grad or tensor.is_nested):
            step.add_input(check.ledger.usual, (id(model), path), _name(path), tensor)


def _is_one_tensor(args: Any, kwargs: Any) -> bool:
    return len(args) == 1 and not kwargs and type(args[0]) is Tensor


def _name(path: tuple[Any, ...]) -> str:
    if path == (0,):
        return "the input"
    return (f"the input {path[0]}" if isinstance(path[0], str) else f"args[{path[0]}]") + spell(path[1:])


def _copies(arguments: list[Found]) -> dict[str, Tensor]:
    """The call may yet overwrite them."""
    with compat.unobserved():
        copies = {f"random.{name}": state for name, state in RandomState().add_others().as_tensors().items()}
        for (first, *rest), tensor, _ in arguments:
            if compat.plain_data(tensor) is not None:
                name = f"kwargs.{first}" if isinstance(first, str) else f"args.{first}"
                copies[name + spell(tuple(rest))] = reading.densify(reading.local(tensor)).clone()
    return copies
