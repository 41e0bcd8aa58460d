"""One side of a comparison: the model with its inputs, and a recorded run of it."""

import contextlib
import dataclasses
import functools
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from fxdebug import compat
from fxdebug.blame.blame import Blame, Culprit
from fxdebug.calls.dry_run import dry_run
from fxdebug.calls.invocation import Invocation, name_of
from fxdebug.capture import specs
from fxdebug.capture.random_state import RandomState
from fxdebug.capture.tape import OUTSIDE, Op, Tape, Value
from fxdebug.checking.record import invocation_of
from fxdebug.comparing import results
from fxdebug.comparing.compiled_calls import noting_compiled_code
from fxdebug.comparing.listening import Listener, ShowingRecorder
from fxdebug.comparing.results import Place, Reach, Result, Results
from fxdebug.comparing.widening import Widening, in_force
from fxdebug.safety.interrupts import ensuring
from fxdebug.tensors.containers import find_tensors, replace


@dataclass
class SideRun:
    tape: Tape = field(init=False)
    blame: Blame | None = None  # if it failed on its own
    results: Results = field(default_factory=dict)
    values: dict[Place, Value] = field(default_factory=dict)  # of the results
    reach: Reach = field(default_factory=Reach)
    has_drawn: bool = False  # random numbers
    needs_saved_tensors: bool = False  # for a backward pass
    is_compiled: bool = False  # in part at least, though this run was eager

    @property
    def is_whole(self) -> bool:
        return self.blame is None and not self.tape.broken

    def maker_of(self, result: Result) -> Culprit:
        """The op that last made or wrote a result, or else the input or the buffer itself."""
        value = self.values[result.place]
        while (op := self.tape.op_of(value)) is not None and op.spec.kind == "rewritten":
            value = op.inputs[-1]
        updating = (op for op in reversed(self.tape.ops) if any(update.old is value for update in op.updates))
        return op or (next(updating, value) if result.is_made else value)


@dataclass
class Side:
    """The reference or the candidate, with its inputs."""

    model: Any
    invocation: Invocation

    @property
    def name(self) -> str:
        return name_of(self.invocation.root or self.model)

    @property
    def model_to_call(self) -> Any:
        """The model as it was given, which may be compiled. An exported program is called through its module."""
        return self.invocation.module if isinstance(self.model, torch.export.ExportedProgram) else self.model

    @property
    def has_weights_to_train(self) -> bool:
        root = self.invocation.root
        return root is not None and any(weight.requires_grad for weight in root.parameters())

    def run(self, listener: Listener, places: Sequence[Place], widening: Widening | None = None) -> SideRun:
        """Run the model eagerly, and leave no mark. The outputs at `places` are differentiated."""
        ran, hooks, streams = SideRun(), list[Any](), RandomState()
        call = self.invocation
        if widening is not None:
            call = dataclasses.replace(call, **widening.arguments(call.args, call.kwargs))

        def take(returned: Any) -> list[tuple[Tensor, Tensor]]:
            with compat.unobserved():
                outputs = results.outputs_in(returned)
                ran.has_drawn = streams.has_moved()
                ran.reach = _reach_of(run.recorder, call)
                _take_results(ran, run.recorder, outputs | results.state_of(run.invocation, ran.reach), widening)
                return results.seeds_of(outputs, places)

        recorder = functools.partial(ShowingRecorder, listener, hooks if places else None, widening)
        with (
            noting_compiled_code(self.model) as compiled,
            dry_run(call, recorder) as run,
            compat.grad_mode(has_grad=True, is_inference=False) if places else contextlib.nullcontext(),
            contextlib.nullcontext() if widening is None else in_force(widening),
            ensuring(lambda: [hook.remove() for hook in hooks]),
        ):
            ran.blame = run.find_failure(take)
        ran.tape, ran.is_compiled = run.recorder.tape, compiled.was_entered
        ran.needs_saved_tensors = bool(places) or any(op.spec.name in ("grad", "backward") for op in ran.tape.ops)
        if widening is None:
            with compat.unobserved():
                results.note_what_was_there(ran.results, run.invocation, ran.reach)
        return ran


def side_of(model: Any, args: Any, kwargs: Any) -> Side:
    """The model, with its inputs on its weights' device, and in their dtype unless one input has that already."""
    call = invocation_of(model, args, kwargs)
    if isinstance(owner := getattr(compat.compiled_function_original(model), "__self__", None), nn.Module):
        call.owner = owner  # of a compiled method
    if call.root is None:
        return Side(model, call)
    state: list[Tensor] = [*call.root.parameters()] or [*call.root.buffers()]
    sizes: Counter[tuple[torch.device, torch.dtype]] = Counter()
    for tensor in state:
        if not nn.parameter.is_lazy(tensor) and tensor.is_floating_point() and tensor.element_size() > 1:
            sizes[tensor.device, tensor.dtype] += tensor.numel()
    if not sizes:
        return Side(model, call)
    (device, dtype), _ = sizes.most_common(1)[0]
    given = [found.tensor.dtype for found in find_tensors((call.args, call.kwargs)) if found.tensor.is_floating_point()]
    changed = () if dtype in given else given[:1]
    moved: dict[int, Tensor] = {}  # a tensor that is passed twice stays one, as self-attention may ask

    def follow(tensor: Tensor) -> Tensor:
        return moved.setdefault(id(tensor), tensor.to(device, dtype if tensor.dtype in changed else tensor.dtype))

    args, kwargs = replace((call.args, call.kwargs), Tensor, follow)
    return Side(model, dataclasses.replace(call, args=args, kwargs=kwargs))


def _reach_of(recorder: ShowingRecorder, call: Invocation) -> Reach:
    tape = recorder.tape
    updated = {update.old for op in tape.ops for update in op.updates}
    stored = ((value, value.tensor()) for value in (*tape.inputs, *tape.outsiders))
    written = [t for value, t in stored if t is not None and (value in updated or recorder.preserved.was_written(t))]
    return Reach(tape.models() if call.root is None else [call.root], written)


def _take_results(
    ran: SideRun, recorder: ShowingRecorder, tensors: dict[Place, Tensor], widening: Widening | None
) -> None:
    ran.values = {place: recorder.value_of(tensor) for place, tensor in tensors.items()}
    shown = [value for place, value in ran.values.items() if place.kind == "output" or value.op != OUTSIDE]
    recorder.show(shown, Op(specs.OUTPUT, recorder.scope, []))
    if widening is not None:
        tensors = {place: widening.stand_in(tensor) for place, tensor in tensors.items()}
    ran.results = results.on_the_host(tensors)
