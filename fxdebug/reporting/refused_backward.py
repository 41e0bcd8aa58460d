"""A `backward` or `grad` that autograd refuses outside every recording. No graph leads from it to a checked call."""

import threading
import weakref
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from fxdebug import compat
from fxdebug.blame import cuts
from fxdebug.blame.blame import Blame, error_text
from fxdebug.blame.surroundings import Surroundings
from fxdebug.calls.errors import is_reported
from fxdebug.calls.invocation import Invocation
from fxdebug.calls.options import Options
from fxdebug.calls.recording import open_recording
from fxdebug.capture import specs
from fxdebug.capture.backward.engine import EngineCall
from fxdebug.capture.context import thread
from fxdebug.capture.recorder import Recorder
from fxdebug.capture.tape import Op, RawStack, Tape, Value
from fxdebug.job.model import Check, Ledger
from fxdebug.reporting import publish
from fxdebug.safety import faults
from fxdebug.safety.weak import WeakTable
from fxdebug.schema.wording import listed

Keep = Callable[[], Callable[[], Tape | None]]  # holds on to what gives a call's tape later

_MAX_NAMES = 4


class _Returned(NamedTuple):
    """How a model's latest call ended."""

    step: int
    caller: RawStack
    model: "weakref.ref[nn.Module] | None"
    had_grad_mode: bool
    has_graph: bool
    tape: Callable[[], Tape | None]  # kept only if it shows what cut the graph


class _Calls(threading.local):
    def __init__(self) -> None:
        self.since_backward: WeakTable[Ledger, _Returned] = WeakTable()  # the latest last


calls = _Calls()


def note_return(check: Check, invocation: Invocation, results: Sequence[Tensor | Value], keep: Keep) -> None:
    """Call it with torch functions disabled. A call that gives a target under `no_grad` doesn't hide the one before."""
    root, is_on = invocation.root, torch.is_grad_enabled()
    has_graph = is_on and any([result.requires_grad for result in results])  # noqa: C419 - a generator is slower
    if not is_on and (earlier := calls.since_backward.get(check.ledger)) and earlier.has_graph:
        return
    model, kept = None if root is None else weakref.ref(root), keep() if is_on and not has_graph else _no_tape
    calls.since_backward.pop(check.ledger)
    calls.since_backward[check.ledger] = _Returned(check.step, invocation.caller, model, is_on, has_graph, kept)


def _no_tape() -> None:
    return None


def is_refusal(error: BaseException) -> bool:
    return bool(cuts.NO_GRAPH.search(error_text(error)) or cuts.NO_WAY.search(error_text(error)))


def report(call: EngineCall, error: Exception) -> None:
    """Within a recording or a guarded call, the error is that of an op like any other."""
    recent = calls.since_backward.items()
    if thread.recorder is not None or thread.native or not recent or is_reported(error) or not is_refusal(error):
        return
    with faults.contained("follow the autograd graph"):
        # A model that gave no graph beside one that did is a teacher, or a frozen encoder.
        ledger, returned = next((pair for pair in reversed(recent) if pair[1].has_graph), recent[-1])
        tape = returned.tape()
        with compat.no_torch_function():
            _report(call, error, ledger, returned, tape)


def _report(call: EngineCall, error: Exception, ledger: Ledger, returned: _Returned, tape: Tape | None) -> None:
    model = None if returned.model is None else returned.model()
    tape = tape or _bare_tape(returned, model)
    surroundings = Surroundings(error)
    node = Op(specs.BACKWARD, tape.root, surroundings.stack())
    blame = Blame(tape, "exception", "backward", node, error_text(error), type(error).__name__, sequel=[node])
    named = (*(model.named_parameters() if model else ()), *surroundings.tensors())
    names = {id(tensor): name for name, tensor in named}
    if cuts.NO_WAY.search(blame.message):
        blame.hints += _why_unreached(call, names)
    elif tape.output is not None:
        cuts.explain_no_graph(blame, tape.output.inputs)
    else:
        blame.hints.append(_why_no_graph(ledger.name, returned, model, surroundings))
    publish.report_failure(Check(ledger, returned.step), blame, error)


def _bare_tape(returned: _Returned, model: nn.Module | None) -> Tape:
    invocation = Invocation(lambda: None, model, (), {}, returned.caller)
    tape = open_recording(Recorder(), invocation, Options(), None, readable=False)
    tape.is_partial = True
    return tape


def _why_no_graph(name: str, returned: _Returned, model: nn.Module | None, surroundings: Surroundings) -> str:
    if returned.has_graph:
        whole = [variable for variable, tensor in surroundings.tensors() if tensor.grad_fn is not None][:_MAX_NAMES]
        hint = f"the output of {name} had a graph, so the loss doesn't use it, or uses it through a cut"
        hint += ", such as detach, item, argmax or no_grad"
        return hint + f"; {listed(whole)} still {'has' if len(whole) == 1 else 'have'} one" * bool(whole)
    if not returned.had_grad_mode:
        return f"the latest call of {name} ran with gradients off, under no_grad or inference_mode"
    weights = [] if model is None else list(model.parameters())
    if weights and not any(weight.requires_grad for weight in weights):
        return f"every parameter of {name} is frozen; call requires_grad_() on those that are to be trained"
    return f"the latest call of {name} returned no tensor with a graph, so it was cut inside that call"


def _why_unreached(call: EngineCall, names: dict[int, str]) -> list[str]:
    if (found := cuts.first_unreached(call.roots, call.inputs)) is None:
        return []
    tensor = call.inputs[found[0]]
    name = names.get(id(tensor), f"inputs[{found[0]}]")
    if not tensor.requires_grad:
        return [f"{name} has requires_grad=False; set that before the result is computed from it"]
    aside = f", which {tensor.grad_fn.name()} made on the side; ask for the gradient of its operand" if found[1] else ""
    return [f"no graph leads from the result to {name}{aside}"]
