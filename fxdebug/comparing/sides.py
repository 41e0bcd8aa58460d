"""Running one side of a comparison, with each tensor shown to a listener as it comes."""

import abc
import contextlib
import dataclasses
import functools
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from fxdebug import compat
from fxdebug.blame.blame import Blame, error_text
from fxdebug.blame.exception import is_failure
from fxdebug.calls.dry_run import dry_run
from fxdebug.calls.invocation import Invocation, name_of
from fxdebug.capture import context, specs
from fxdebug.capture.random_state import keeping_the_streams
from fxdebug.capture.restoring import RestoringRecorder
from fxdebug.capture.snapshot import Preserved
from fxdebug.capture.tape import OUTSIDE, Op, RawStack, Tape, Value
from fxdebug.checking.record import invocation_of
from fxdebug.safety import faults
from fxdebug.safety.interrupts import ensuring
from fxdebug.schema import ops
from fxdebug.tensors import reading
from fxdebug.tensors.containers import Path, find_tensors, leaves, replace

_SEED = 60_221  # with a common one, a gradient could be the very input, along which a norm has no slope


class Listener(abc.ABC):
    """Is shown a run's tensors. They are detached, live only for the call, and may be on any device."""

    @abc.abstractmethod
    def on_outsider(self, value: Value, data: Tensor, user: Op) -> None:
        """Take an input, a weight or a constant, before its first use."""

    @abc.abstractmethod
    def on_result(self, value: Value, data: Tensor, op: Op) -> None: ...

    @abc.abstractmethod
    def on_gradient(self, value: Value, gradient: Tensor) -> None: ...


@dataclass(eq=False)
class Output:
    path: Path
    value: Value
    data: Tensor  # on the host
    is_compiled: bool = False  # the data is what compiled code gave in its place


@dataclass
class SideRun:
    tape: Tape
    blame: Blame | None  # if it failed on its own
    outputs: list[Output]
    has_numbers: bool  # of Python's among its results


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

    @property
    def is_compiled(self) -> bool:
        root = self.model if isinstance(self.model, nn.Module) else self.invocation.root
        parts = () if root is None else root.modules()
        is_wrapped = any(compat.compiled_original(part) or compat.is_compiled_in_place(part) for part in parts)
        return is_wrapped or compat.compiled_function_original(self.model) is not None

    def run(self, listener: Listener, paths: Sequence[Path]) -> SideRun:
        """Run the model and leave no mark. The outputs at `paths` are differentiated."""
        found: list[Output] = []
        numbers: list[object] = []

        def take(result: Any) -> list[tuple[Tensor, Tensor]]:
            outputs = _outputs(result)
            numbers.extend(leaf for _, leaf in leaves(result) if type(leaf) in (int, float, complex))
            with compat.unobserved():
                values = {path: run.recorder.value_of(tensor) for path, tensor in outputs.items()}
                run.recorder.show(list(values.values()), Op(specs.OUTPUT, run.recorder.scope, []))
                found.extend(Output(path, values[path], data) for path, data in _on_the_host(outputs).items())
                return [(outputs[path], _seed(at, outputs[path])) for at, path in enumerate(paths) if path in outputs]

        hooks: list[Any] = []
        recorder = functools.partial(_ShowingRecorder, listener, hooks if paths else None)
        mode = compat.grad_mode(has_grad=True, is_inference=False) if paths else contextlib.nullcontext()
        with dry_run(self.invocation, recorder) as run, mode, ensuring(lambda: [hook.remove() for hook in hooks]):
            blame = run.find_failure(take)
        tape = run.recorder.tape
        compiled: dict[Path, Tensor] = {}
        if blame is None and self.is_compiled and not paths:
            try:
                compiled = self._compiled_outputs()
            except Exception as error:  # the model's own, or the compiler's
                if not is_failure(error):
                    raise
                blame = Blame(tape, "exception", "forward", None, error_text(error), type(error).__name__)
                blame.notes.append("It fails only when it is compiled, and the inside of compiled code can't be seen.")
        for output in found:
            if output.path in compiled:
                output.data, output.is_compiled = compiled[output.path], True
        return SideRun(tape, blame, found, bool(numbers))

    def _compiled_outputs(self) -> dict[Path, Tensor]:
        """Run the compiled code itself. A dry run is eager, and would miss what the compiler gets wrong."""
        call = self.invocation
        args, kwargs = replace((call.args, call.kwargs), Tensor, Tensor.clone)
        preserved = Preserved((args, kwargs))
        with context.suspended(), context.guarding(None, None), context.preserving(preserved), keeping_the_streams():
            if call.root is not None:
                preserved.module(call.root)
            outputs = _outputs(self.model(*args, **kwargs))
            with compat.unobserved():
                return _on_the_host(outputs)


def side_of(model: Any, args: Any, kwargs: Any) -> Side:
    """The model, with its inputs on its weights' device, and in their dtype unless one input has that already."""
    call = invocation_of(model, args, kwargs)
    if call.root is None:
        return Side(model, call)
    state: list[Tensor] = [*call.root.parameters()] or [*call.root.buffers()]
    sizes: Counter[tuple[torch.device, torch.dtype]] = Counter()
    for tensor in state:
        if tensor.is_floating_point() and tensor.element_size() > 1 and not nn.parameter.is_lazy(tensor):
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


def on_the_host(data: Tensor) -> Tensor:
    return data.to("cpu", copy=True)


def only_passes_on(op: Op, result: Value) -> bool:
    """Whether the op is a copy or a floating cast, which one side may have where the other has none."""
    if not op.inputs:
        return False
    is_a_cast = op.spec.name in ops.CASTS and result.is_floating and op.inputs[0].is_floating
    return is_a_cast or (op.spec.name in ops.COPIES and op.spec.kind != "rewritten")


def operands_of(op: Op) -> list[Value]:
    """The op's inputs, without those that lend only a size or a dtype."""
    return op.inputs[: ops.count_operands(op.spec.name)]


def path_of(op: Op) -> str:
    return op.scope.site.path if op.scope.site else ""


def _seed(number: int, output: Tensor) -> Tensor:
    """The gradient that an output starts with. It is random, as the sum of a norm's result has no slope."""
    if not output.ndim:
        return torch.ones((), device=output.device, dtype=output.dtype)
    drawn = torch.randn(output.shape, generator=torch.Generator().manual_seed(_SEED + number), device="cpu")
    return drawn.to(output.device, output.dtype)


def _outputs(result: Any) -> dict[Path, Tensor]:
    """The result's tensors by path. Those inside an object, such as a cache, count if there are no others."""
    found = find_tensors(result, enters_objects=False) or find_tensors(result)
    return {item.path: item.tensor for item in found}


def _on_the_host(outputs: dict[Path, Tensor]) -> dict[Path, Tensor]:
    """The outputs' data on the host. One that an op made needs no copy, as nothing else holds it."""
    found = {}
    for path, tensor in outputs.items():
        if (data := _data(tensor)) is not None:
            found[path] = data.to("cpu", copy=not compat.is_op_result(tensor))
    return found


def _data(tensor: Tensor) -> Tensor | None:
    data = reading.dense(tensor)
    return torch.view_as_real(data.resolve_conj()) if data is not None and data.is_complex() else data


class _ShowingRecorder(RestoringRecorder):
    """Shows each tensor to the listener. Given a list for its hooks, it shows the gradients too."""

    def __init__(self, listener: Listener, hooks: list[Any] | None, preserved: Preserved) -> None:
        super().__init__(preserved)
        self._listener, self._hooks = listener, hooks
        self._shown: set[Value] = set()
        self.on_op = lambda _, op: self.show(op.outputs, op)

    def begin(self, spec: specs.Spec, args: Any, kwargs: Any, stack: RawStack) -> Op | None:
        op = super().begin(spec, args, kwargs, stack)
        if op is not None:
            self.show(op.inputs, op)
        return op

    def show(self, values: Sequence[Value], op: Op) -> None:
        """Show those of an op's operands or results that are new."""
        for value in values:
            if value in self._shown:
                continue
            self._shown.add(value)
            with compat.unobserved(), torch.autocast("cpu", enabled=False):
                tensor = value.tensor()
                if tensor is None or (data := _data(tensor)) is None:
                    continue
                if value.op == OUTSIDE:
                    self._listener.on_outsider(value, data, op)
                else:  # a result, or an operand that was written through a view
                    self._listener.on_result(value, data, self.tape.ops[value.op])
                if self._hooks is not None and tensor.requires_grad:
                    self._hooks.append(tensor.register_hook(functools.partial(self._show_gradient, value)))

    def _show_gradient(self, value: Value, gradient: Tensor | None) -> None:
        if gradient is None:
            return
        with faults.contained("compare a gradient"), compat.unobserved():
            data = _data(gradient.to_dense() if gradient.is_sparse else gradient)
            if data is not None:
                self._listener.on_gradient(value, data)
