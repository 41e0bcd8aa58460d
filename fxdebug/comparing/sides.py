"""Running one side of a comparison, with each tensor shown to an observer as it comes."""

import abc
import contextlib
import dataclasses
import functools
import itertools
from collections import Counter
from collections.abc import Callable, Sequence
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


class Observer(abc.ABC):
    """It is handed detached tensors that live only for the call, and on any device."""

    @abc.abstractmethod
    def met(self, value: Value, data: Tensor, user: Op) -> None:
        """An input, a weight or a constant, before its first use."""

    @abc.abstractmethod
    def made(self, value: Value, data: Tensor, op: Op) -> None: ...

    @abc.abstractmethod
    def got(self, value: Value, gradient: Tensor) -> None: ...


@dataclass(eq=False)
class Output:
    path: Path
    value: Value
    data: Tensor  # on the host
    is_compiled: bool = False  # the data is what compiled code gave in its place


@dataclass
class Ran:
    tape: Tape
    blame: Blame | None  # if it failed on its own
    outputs: list[Output]
    has_numbers: bool  # of Python's among its results


@dataclass
class Side:
    model: Any
    invocation: Invocation

    @property
    def name(self) -> str:
        return name_of(self.invocation.root or self.model)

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

    def run(self, observer: Observer, paths: Sequence[Path]) -> Ran:
        """The outputs at these paths are differentiated."""
        found: list[Output] = []
        numbers: list[object] = []

        def take(result: Any) -> list[tuple[Tensor, Tensor]]:
            outputs = _outputs(result)
            numbers.extend(leaf for _, leaf in leaves(result) if type(leaf) in (int, float, complex))
            with compat.unobserved():
                values = {path: run.recorder.value_of(tensor) for path, tensor in outputs.items()}
                run.recorder.show_operands(list(values.values()), Op(specs.OUTPUT, run.recorder.scope, []))
                found.extend(Output(path, values[path], data) for path, data in _on_the_host(outputs).items())
                return [(outputs[path], _seed(at, outputs[path])) for at, path in enumerate(paths) if path in outputs]

        hooks: list[Any] = []
        recorder = functools.partial(_ShowingRecorder, observer, hooks if paths else None)
        mode = compat.grad_mode(has_grad=True, is_inference=False) if paths else contextlib.nullcontext()
        with dry_run(self.invocation, recorder) as run, mode, ensuring(lambda: [hook.remove() for hook in hooks]):
            blame = run.find_failure(take)
        tape, real = run.recorder.tape, {}
        if blame is None and self.is_compiled and not paths:
            try:
                real = self._compiled_outputs()
            except Exception as error:  # the model's own, or the compiler's
                if not is_failure(error):
                    raise
                blame = Blame(tape, "exception", "forward", None, error_text(error), type(error).__name__)
                blame.notes.append("It fails only when it is compiled, and the inside of compiled code can't be seen.")
        for output in found:
            output.data, output.is_compiled = real.get(output.path, output.data), output.path in real
        return Ran(tape, blame, found, bool(numbers))

    def _compiled_outputs(self) -> dict[Path, Tensor]:
        """A dry run is eager, and would miss what the compiler gets wrong."""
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
    """The inputs go to the device of its weights, and to their dtype unless one of them has that already."""
    call = invocation_of(model, args, kwargs)
    state: list[Tensor] = [] if call.root is None else [*call.root.parameters()] or [*call.root.buffers()]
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
    """One side may have such an op where the other has none."""
    is_a_cast = op.spec.name in ops.CASTS and result.is_floating and bool(op.inputs) and op.inputs[0].is_floating
    return is_a_cast or (op.spec.name in ops.COPIES and op.spec.kind != "rewritten" and bool(op.inputs))


def operands_of(op: Op) -> list[Value]:
    """Without those that lend only a size or a dtype."""
    return op.inputs[: ops.count_operands(op.spec.name)]


def path_of(op: Op) -> str:
    return op.scope.site.path if op.scope.site else ""


def _seed(number: int, output: Tensor) -> Tensor:
    """The gradient that an output starts with. It is random, as the sum of a norm's result has no slope."""
    drawn = torch.randn(output.shape, generator=torch.Generator().manual_seed(_SEED + number), device="cpu")
    return (drawn if output.ndim else drawn.new_ones(())).to(output.device, output.dtype)


def _outputs(result: Any) -> dict[Path, Tensor]:
    """Those inside an object, such as a cache, count if there are no others."""
    found = find_tensors(result, enters_objects=False) or find_tensors(result)
    return {item.path: item.tensor for item in found}


def _on_the_host(outputs: dict[Path, Tensor]) -> dict[Path, Tensor]:
    """One that an op made is no copy, as nothing else holds it."""
    found = {path: (_data(tensor), compat.is_op_result(tensor)) for path, tensor in outputs.items()}
    return {path: data.to("cpu", copy=not is_fresh) for path, (data, is_fresh) in found.items() if data is not None}


def _data(tensor: Tensor | None) -> Tensor | None:
    data = reading.dense(tensor)
    return torch.view_as_real(data.resolve_conj()) if data is not None and data.is_complex() else data


class _ShowingRecorder(RestoringRecorder):
    def __init__(self, observer: Observer, hooks: list[Any] | None, preserved: Preserved) -> None:
        """With a list for its hooks, it shows the gradients too."""
        super().__init__(preserved)
        self._observer, self._hooks, self._shown = observer, hooks, set[Value]()
        self.on_op = lambda _, op: self._show(op.outputs, lambda value, data: observer.made(value, data, op))

    def begin(self, spec: specs.Spec, args: Any, kwargs: Any, stack: RawStack) -> Op | None:
        op = super().begin(spec, args, kwargs, stack)
        if op is not None:
            self.show_operands(op.inputs, op)
        return op

    def show_operands(self, operands: Sequence[Value], user: Op) -> None:
        """Those that no op of the user's has made: they come from outside, or were written through a view."""

        def tell(value: Value, data: Tensor) -> None:
            if value.op == OUTSIDE:
                self._observer.met(value, data, user)
            else:
                self._observer.made(value, data, self.tape.ops[value.op])

        self._show(operands, tell)

    def _show(self, values: Sequence[Value], tell: Callable[[Value, Tensor], None]) -> None:
        for value in itertools.filterfalse(self._shown.__contains__, values):
            self._shown.add(value)
            with compat.unobserved(), torch.autocast("cpu", enabled=False):
                tensor = value.tensor()
                if tensor is None or (data := _data(tensor)) is None:
                    continue
                tell(value, data)
                if self._hooks is not None and tensor.requires_grad:
                    self._hooks.append(tensor.register_hook(functools.partial(self._show_gradient, value)))

    def _show_gradient(self, value: Value, gradient: Tensor | None) -> None:
        with faults.contained("compare a gradient"), compat.unobserved():
            if (
                gradient is not None
                and (data := _data(gradient.to_dense() if gradient.is_sparse else gradient)) is not None
            ):
                self._observer.got(value, data)
