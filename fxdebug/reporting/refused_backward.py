"""A `backward` or `grad` that autograd refuses outside every recording. No graph leads from it to a checked call."""

import weakref
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from fxdebug import compat
from fxdebug.blame import graph_cuts
from fxdebug.blame.blame import Blame, error_text
from fxdebug.blame.surroundings import Surroundings
from fxdebug.calls.errors import is_reported
from fxdebug.calls.invocation import Invocation
from fxdebug.calls.recording import inputs_only
from fxdebug.capture import specs
from fxdebug.capture.backward.engine import EngineCall
from fxdebug.capture.context import thread
from fxdebug.capture.tape import Op, RawStack, Tape, Value
from fxdebug.job.check import Check
from fxdebug.job.job import Job
from fxdebug.job.model import CheckedModel
from fxdebug.job.schedule import Plan
from fxdebug.reporting import publish
from fxdebug.safety import faults
from fxdebug.schema.circumstances import LatestCall, Unreached

Keep = Callable[[], Callable[[], Tape | None]]  # holds on to what gives a call's tape later

_MAX_NAMES = 4


class _Returned(NamedTuple):
    """How a model's latest call ended."""

    number: int
    plan: Plan
    caller: RawStack
    module: "weakref.ref[nn.Module] | None"
    had_grad_mode: bool
    has_graph: bool
    tape: Callable[[], Tape | None]  # kept only if it shows what cut the graph


def note_return(check: Check, invocation: Invocation, results: Sequence[Tensor | Value], keep: Keep) -> None:
    """Remember whether a call gave a graph. Call this with torch functions disabled."""
    calls = Job.current.loop.calls_since_backward
    has_grad = torch.is_grad_enabled()
    has_graph = has_grad and any([result.requires_grad for result in results])  # noqa: C419 - a generator is slower
    if not has_grad and (earlier := calls.get(check.model)) and earlier.has_graph:
        return  # a call that gives a target under `no_grad` must not hide the one before
    module = None if invocation.root is None else weakref.ref(invocation.root)
    tape = keep() if has_grad and not has_graph else _no_tape
    calls.pop(check.model)
    calls[check.model] = _Returned(check.number, check.plan, invocation.caller, module, has_grad, has_graph, tape)


def _no_tape() -> None:
    return None


def is_refusal(error: BaseException) -> bool:
    return bool(graph_cuts.NO_GRAPH.search(error_text(error)) or graph_cuts.NO_WAY.search(error_text(error)))


def report(call: EngineCall, error: Exception) -> None:
    """Report a refusal under the latest checked call."""
    if thread.recorder is not None or thread.native:
        return  # within a recording or a guarded call, the error is that of an op like any other
    recent = Job.current.loop.calls_since_backward.items()
    if not recent or is_reported(error) or not is_refusal(error):
        return
    with faults.contained("follow the autograd graph"):
        # A model that gave no graph beside one that did is a teacher, or a frozen encoder.
        model, returned = next((pair for pair in reversed(recent) if pair[1].has_graph), recent[-1])
        tape = returned.tape()
        with compat.no_torch_function():
            blame = _blame(call, error, model, returned, tape)
            publish.report_failure(Check(model, returned.number, returned.plan), blame, error)


def _blame(call: EngineCall, error: Exception, model: CheckedModel, returned: _Returned, tape: Tape | None) -> Blame:
    module = None if returned.module is None else returned.module()
    tape = tape or inputs_only(Invocation(lambda: None, module, (), {}, returned.caller))
    surroundings = Surroundings(error)
    node = Op(specs.BACKWARD, tape.root, surroundings.stack())
    blame = Blame(tape, "exception", "backward", node, error_text(error), type(error).__name__, sequel=[node])
    if graph_cuts.NO_WAY.search(blame.message):
        named = (*(module.named_parameters() if module else ()), *surroundings.tensors())
        _add_unreached(blame, call, {id(tensor): name for name, tensor in named})
    elif tape.output is not None:
        graph_cuts.explain_no_graph(blame, tape.output.inputs)
    else:
        blame.circumstances["latest_call"] = _latest_call(model.name, returned, module, surroundings)
    return blame


def _latest_call(name: str, returned: _Returned, module: nn.Module | None, surroundings: Surroundings) -> LatestCall:
    found = LatestCall(model=name, ended="without_graph", variables_with_graph=[])
    weights = [] if module is None else list(module.parameters())
    if returned.has_graph:
        variables = [variable for variable, tensor in surroundings.tensors() if tensor.grad_fn is not None]
        found["ended"] = "with_graph"
        found["variables_with_graph"] = variables[:_MAX_NAMES]
    elif not returned.had_grad_mode:
        found["ended"] = "under_no_grad"
    elif weights and not any(weight.requires_grad for weight in weights):
        found["ended"] = "frozen"
    return found


def _add_unreached(blame: Blame, call: EngineCall, names: dict[int, str]) -> None:
    if (found := graph_cuts.first_unreached(call.roots, call.inputs)) is None:
        return
    index, is_an_offshoot = found
    tensor = call.inputs[index]
    blame.circumstances["unreached"] = Unreached(
        name=names.get(id(tensor), f"inputs[{index}]"),
        requires_grad=tensor.requires_grad,
        offshoot_of=tensor.grad_fn.name() if is_an_offshoot else "",
    )
