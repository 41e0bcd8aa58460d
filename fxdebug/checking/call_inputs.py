"""What is noted as a model's call begins: its inputs' sizes for the history, and all of them for `save_tensors`."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor, nn

from fxdebug import compat
from fxdebug.capture.modules import tree_of
from fxdebug.capture.random_state import RandomState
from fxdebug.job.check import Check
from fxdebug.job.job import Job, latest_step, open_step
from fxdebug.safety import faults
from fxdebug.tensors import reading
from fxdebug.tensors.containers import Found, find_arguments, spell


def note_inputs(check: Check, model: nn.Module | None, args: Any, kwargs: Any) -> None:
    """Note the inputs of a model's call, or with no model of a function's."""
    try:
        with compat.no_torch_function():
            if check.options.save_tensors:
                check.saved_inputs[id(model)] = _copies(find_arguments(args, kwargs))
            if model is None or tree_of(model).has_weights:  # a loss module's inputs are the model's outputs
                _measure(check, model, args, kwargs)
    except Exception as fault:
        faults.contain(fault, "note this call's inputs")


def _measure(check: Check, model: nn.Module | None, args: Any, kwargs: Any) -> None:
    if check.number == 1 and latest_step().has_raised:  # another training run begins, as in a notebook
        latest_step().is_over = True
    step, memory = open_step(), Job.current.memory
    memory.begin_call(model)
    inputs: Sequence[tuple[Any, Tensor, Any]]
    if len(args) == 1 and not kwargs and type(args[0]) is Tensor:  # the usual case needs no search
        inputs = [((0,), args[0], False)]
    else:
        inputs = find_arguments(args, kwargs, enters_objects=False)
    for path, tensor, _ in inputs:
        if tensor.ndim and not (tensor.requires_grad or tensor.is_nested):
            step.add_input(check.model.input_ranges, (id(model), path), _name(path), tensor)
            memory.note_input(tensor.shape)


def _name(path: tuple[Any, ...]) -> str:
    if path == (0,):
        return "the input"
    argument = f"the input {path[0]}" if isinstance(path[0], str) else f"args[{path[0]}]"
    return argument + spell(path[1:])


def _copies(arguments: list[Found]) -> dict[str, Tensor]:
    """Copies of the inputs and the random state, by their names in the saved file."""
    with compat.unobserved():
        copies = {f"random.{name}": state for name, state in RandomState().add_others().as_tensors().items()}
        for (first, *rest), tensor, _ in arguments:
            if compat.plain_data(tensor) is not None:
                name = f"kwargs.{first}" if isinstance(first, str) else f"args.{first}"
                copies[name + spell(tuple(rest))] = reading.densify(reading.local(tensor)).clone()
    return copies
