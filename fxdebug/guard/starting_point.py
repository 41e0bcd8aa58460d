"""The state in which a guarded call began, from which it can be replayed."""

import itertools
import operator
from collections.abc import Collection, Sequence

import torch
from torch import Tensor, nn

from fxdebug import compat
from fxdebug.calls.invocation import Invocation
from fxdebug.calls.recording import inputs_only
from fxdebug.capture.nonfinite.taint import autocast_state
from fxdebug.capture.random_state import RandomState
from fxdebug.capture.snapshot import Contents, Preserved, write_back
from fxdebug.capture.tape import Tape
from fxdebug.guard import hooks
from fxdebug.guard.hooks import HookState
from fxdebug.job.check import Check
from fxdebug.tensors import devices, host_copies

_MAX_COPIED = 16_384  # elements. A smaller buffer is copied on every call; of a larger, only writes are noticed.
_requires_grad = operator.attrgetter("requires_grad")


class StartingPoint:
    """A call's inputs, modules, small buffers and random state. Taking these is the hot path of a guarded call."""

    backwards = 0  # how many backward passes the call itself has run
    has_returned = False
    end_node = 0  # the sequence number of the first autograd node after the call
    # Most calls have none of these, and many calls may wait for one backward pass. So they start with no lists.
    hooks: Sequence[HookState] = ()
    _copies: Sequence[tuple[Tensor, Tensor, int]] = ()  # each small buffer, its copy and its version
    _large_buffers: Sequence[tuple[Tensor, int]] = ()  # with their versions
    _from_numpy: Sequence[tuple[Tensor, Tensor]] = ()  # each small input in NumPy's memory, and its copy
    _host_bytes = 0

    def __init__(self, check: Check, invocation: Invocation) -> None:
        self.check = check
        self.invocation = invocation
        self.roots: list[nn.Module] = []
        self._was_training: dict[nn.Module, bool] = {}
        self.parameters: list[Tensor] = []
        self.on_the_host: dict[int, Tensor] = {}  # copies of small integer tensors, by the id of each
        self.autocast = autocast_state()
        self.has_grad, self.is_inference = torch.is_grad_enabled(), torch.is_inference_mode_enabled()
        self.random = RandomState()
        self._contents = Contents(is_routine=True)
        self._parameter_versions: list[int] = []
        self._answers: dict[torch.device, int] = {}  # of the devices that those copies come from
        with compat.no_torch_function():
            for item in (*invocation.args, *invocation.kwargs.values()):
                self._contents.add(item)
            self.inputs = self._contents.tensors.copy()
            self._input_versions = compat.versions(self.inputs)
            self._copy_to_the_host(self.inputs)
            if self.has_grad and (foreign := list(filter(_may_change_unseen, self.inputs))):
                self._from_numpy = compat.call_unobserved(_with_copies, foreign)
        if invocation.module is None:
            self.random.add_others(quickly=True)
        if (root := invocation.root) is not None:
            self.add_module(root)
        self.first_node = compat.next_sequence_nr()

    @property
    def modules(self) -> Collection[nn.Module]:
        return self._was_training.keys()

    def add_module(self, root: nn.Module) -> None:
        """Take in a module's state, before its first call. What it shares with an earlier one stays as that was."""
        if root in self._was_training:
            return
        self.roots.append(root)
        first = len(self._contents.tensors)
        modules, custom, buffers, parameters = compat.survey(root)
        for module in modules:
            self._was_training.setdefault(module, module.training)
        self.parameters += parameters
        with compat.no_torch_function():
            self._parameter_versions += compat.versions(parameters)
            if (of_hooks := hooks.take(self.check, root, modules, parameters if self.has_grad else [])) is not None:
                self.hooks = [*self.hooks, of_hooks]
            for module in custom:
                self._contents.add_module(module)
        if custom:
            self.random.add_others(quickly=True)
        if state := buffers + self._contents.tensors[first:]:
            compat.call_unobserved(self._keep, state)

    def add_parameters(self, parameters: list[Tensor]) -> None:
        """Take in weights that its modules didn't hold as the call began. Call this with torch functions disabled."""
        self.parameters += parameters
        self._parameter_versions += compat.versions(parameters)

    def has_history(self) -> bool:
        """Whether a gradient may flow on from the call into an input or an attribute."""
        return any(map(_requires_grad, self._contents.tensors))

    def restore_histories(self, tape: Tape) -> None:
        """Point a replay's tape at the attributes that had a graph, of which the replay saw detached copies."""
        for value in (*tape.inputs, *tape.outsiders):
            if (original := self._contents.originals.get(id(value.tensor()))) is not None:
                value.ref, value.gradient_slot = original

    def uncopied(self) -> list[Tensor]:
        """The inputs and the large buffers."""
        return [*self.inputs, *(tensor for tensor, _ in self._large_buffers)]

    def has_a_copy_of(self, tensor: Tensor) -> bool:
        return any(kept is tensor for kept, _, _ in self._copies)

    def rewound(self) -> set[int]:
        """The ids of the objects that `rewind` takes back."""
        return set(map(id, (*self._contents.restored(), *self.modules)))

    def overwritten(self) -> str:
        """What has been written in place since, of all that there is no copy of."""
        with compat.no_torch_function():
            if compat.versions(self.parameters) != self._parameter_versions:
                return "a parameter"
            if compat.versions(self.inputs) != self._input_versions:
                return "an input"
            for tensor, version in self._large_buffers:
                if compat.version(tensor) != version:
                    return "a large buffer"
        return ""

    def holds_more_than(self, size: int) -> bool:
        """Whether its inputs have more bytes, and their holders have let go of some, as a cache does when it grows."""
        held = sum([tensor.numel() * tensor.itemsize for tensor in self.inputs])
        return held > size and any(self._contents.changed())

    def wait(self) -> None:
        """Let an assert be raised while this call's own copies can explain it, if nothing has read the device since."""
        for device, answers in self._answers.items():
            if devices.answers[device] == answers:
                devices.wait(device)

    def rewind(self, preserved: Preserved, *, has_tensors: bool = True) -> None:
        """Go back to it, for a dry run that undoes this afterwards."""
        for root in self.roots:
            preserved.module(root)
        self._contents.restore(but=preserved.shared)
        for module, was_training in self._was_training.items():
            module.training = was_training
        if not has_tensors:
            return
        for tensor, copy, version in reversed(self._copies):
            preserved.may_write(tensor)
            write_back(tensor, copy, version)
        for tensor, copy in self._from_numpy:  # whose own memory may be read-only, or another process's too
            preserved.may_reshape(tensor)
            with compat.unobserved():
                tensor.data = copy.clone()

    def bare_tape(self) -> Tape:
        """A tape that holds the call's inputs and nothing else."""
        return inputs_only(self.invocation)

    def _keep(self, tensors: list[Tensor]) -> None:
        copies, large = [], []
        for tensor in itertools.filterfalse(nn.parameter.is_lazy, tensors):
            if tensor.numel() <= _MAX_COPIED and type(tensor) is Tensor and not tensor.requires_grad:
                copies.append((tensor, tensor.clone(), compat.version(tensor)))
            else:
                large.append((tensor, compat.version(tensor)))
        self._copies, self._large_buffers = [*self._copies, *copies], [*self._large_buffers, *large]
        self._copy_to_the_host([tensor for tensor, _, _ in copies])

    def _copy_to_the_host(self, tensors: list[Tensor]) -> None:
        if not devices.in_use():
            return
        for tensor in tensors:
            if id(tensor) in self.on_the_host or not host_copies.is_small_and_whole(tensor):
                continue
            has_room = self._host_bytes + tensor.nbytes <= host_copies.BUDGET
            if has_room and (copy := host_copies.start(tensor)) is not None:
                self.on_the_host[id(tensor)] = copy
                self._host_bytes += tensor.nbytes
                self._answers[tensor.device] = devices.answers[tensor.device]


def _may_change_unseen(tensor: Tensor) -> bool:
    """Whether it is a small input in NumPy's memory, which an environment may fill anew before the backward pass."""
    if type(tensor) is not Tensor or not tensor.is_cpu or tensor.numel() > _MAX_COPIED:
        return False
    return compat.has_foreign_memory(tensor) and tensor.is_contiguous()  # or else a copy would have other strides


def _with_copies(tensors: list[Tensor]) -> list[tuple[Tensor, Tensor]]:
    return [(tensor, tensor.clone()) for tensor in tensors]
