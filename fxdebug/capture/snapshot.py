"""Saving and restoring what a run changes: attributes, containers, buffers, gradients and inputs."""

import itertools
import operator
from collections import deque
from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from fxdebug import compat
from fxdebug.capture.backward.hooks import root_nodes, walk
from fxdebug.capture.modules import MARK
from fxdebug.safety.weak import Ref
from fxdebug.tensors.containers import ATOMS, MAX_OBJECT_DEPTH, children, is_container, is_leaf

_CONTAINERS = (list, dict, deque, set)
_FLAT_KINDS = frozenset({list, dict, set})
_LEAVES = ATOMS | {torch.dtype, torch.device}
_MUTABLE = (*_CONTAINERS, torch.Generator)
BOOKKEEPING = frozenset({*vars(nn.Module()), MARK})
_MAX_ITEMS = 64  # in one attribute, for a copy that every call has to take


class Contents:
    """Shallow copies of mutable containers and of objects' attributes, and the states of generators."""

    def __init__(self, *, is_routine: bool = False) -> None:
        """A routine one keeps no graph of an earlier call alive, and of a large attribute only its length."""
        self.tensors: list[Tensor] = []
        self.originals: dict[int, tuple[Ref, tuple[int, int] | None]] = {}  # by a detached copy's id, with their slots
        self._copies: list[tuple[Any, Any]] = []
        self._generators: dict[torch.Generator, Tensor] = {}
        self._lengths: dict[int, tuple[Any, int]] = {}  # by its id: a large container, and its length
        self._objects: dict[int, Any] = {}  # by its id: one whose attributes are among the copies
        self._is_routine = is_routine
        self._seen: set[int] = set()

    def add(self, item: Any, objects: int = 0) -> None:
        """Remember `item` and everything inside it, short of modules."""
        if isinstance(item, Tensor):
            self.tensors.append(self._held(item))
            return
        if is_leaf(item) and not isinstance(item, _MUTABLE):
            return
        if not (is_container(item) or isinstance(item, _MUTABLE)):
            objects += 1
        if id(item) in self._seen or objects > MAX_OBJECT_DEPTH:
            return
        self._seen.add(id(item))
        inside = list(children(item))
        if isinstance(item, torch.Generator):
            self._generators[item] = item.get_state()
        elif isinstance(item, list | dict | deque | set):
            self._copy(item)
        elif inside and type(attributes := getattr(item, "__dict__", None)) is dict:
            self._copy(attributes)
            self._objects[id(item)] = item
        for _, child in inside:
            if type(child) not in _LEAVES:
                self.add(child, objects)

    def add_module(self, module: nn.Module) -> None:
        """Remember a module's attributes, and the plain containers and tensors among them, unless that is done."""
        if id(module) in self._objects or issubclass(type(module), torch.jit.ScriptModule):  # whose state is in C++
            return
        state = module.__dict__
        attributes = state.copy()
        self._copies.append((state, attributes))
        self._objects[id(module)] = module
        for registry in (compat.own_buffers(module), compat.own_parameters(module)):
            if registry:
                self._copies.append((registry, registry.copy()))
        for name in itertools.filterfalse(BOOKKEEPING.__contains__, attributes):
            item = attributes[name]
            kind = type(item)
            if kind in _LEAVES:
                continue
            if kind in _MUTABLE and id(item) not in self._seen:
                self._add_attribute(item)
            elif issubclass(kind, Tensor):
                attributes[name] = self._held(item)
                self.tensors.append(attributes[name])

    def _add_attribute(self, item: Any) -> None:
        if _is_short_and_flat(item):
            self._copies.append((item, item.copy()))
        elif self._is_routine and is_large(item):
            self._lengths[id(item)] = item, len(item)
        else:
            self.add(item, MAX_OBJECT_DEPTH)
        self._seen.add(id(item))

    def changed(self) -> Iterator[tuple[Any, Any]]:
        """The containers that no longer hold what they did, each with its copy."""
        for holder, copy in self._copies:
            now, then = flat_contents(holder), flat_contents(copy)
            if len(now) != len(then) or any(map(operator.is_not, now, then)):
                yield holder, copy

    def restored(self) -> list[Any]:
        """The containers, objects and generators that `restore` puts back in full."""
        return [*(holder for holder, _ in self._copies), *self._objects.values(), *self._generators]

    def restore(self, but: Collection[int] = ()) -> None:
        """Put back what has changed, except in the containers and generators whose ids are in `but`."""
        for generator, state in self._generators.items():
            if id(generator) not in but:
                generator.set_state(state)
        for holder, copy in list(self.changed()):
            if id(holder) not in but:
                refill(holder, copy)
        for holder, length in self._lengths.values():
            if len(holder) > length and not isinstance(holder, set) and id(holder) not in but:
                shorten(holder, length)

    def _copy(self, holder: Any) -> None:
        if isinstance(holder, dict):
            self._copies.append((holder, {key: self._held(item) for key, item in holder.items()}))
        else:
            self._copies.append((holder, list(map(self._held, holder))))

    def _held(self, item: Any) -> Any:
        if self._is_routine and isinstance(item, Tensor) and not item.is_leaf:
            copy = item.detach().requires_grad_()
            self.originals[id(copy)] = Ref(item), compat.gradient_slot(item)
            return copy
        return item


def _is_short_and_flat(item: Any) -> bool:
    """Whether it is a plain container of a few numbers or texts, as most of a model's are."""
    kind = type(item)
    if kind not in _FLAT_KINDS or len(item) > _MAX_ITEMS:
        return False
    return ATOMS.issuperset(map(type, item.values() if kind is dict else item))


def is_large(item: Any) -> bool:
    """Whether it is a plain container that holds many items, those of the containers in it included."""
    if type(item) not in _CONTAINERS:
        return False
    holders, count = [item], 0
    for holder in holders:
        count += len(holder)
        if count > _MAX_ITEMS:
            return True
        holders += [inner for _, inner in children(holder) if type(inner) in (*_CONTAINERS, tuple)]
    return False


def flat_contents(holder: Any) -> list[Any]:
    """A container's items, or a dict's keys and then its values."""
    return [*holder, *holder.values()] if isinstance(holder, dict) else list(holder)


def refill(holder: Any, contents: Any) -> None:
    """Make a container hold just these, past the overrides with which a ModelOutput forbids changes."""
    kind: Any = next(cls for cls in type(holder).__mro__ if cls.__module__ in ("builtins", "collections"))
    if isinstance(holder, dict):
        for key in holder.keys() - contents.keys():  # never emptied, since another thread may be reading it
            kind.__delitem__(holder, key)
        for key, item in contents.items():
            kind.__setitem__(holder, key, item)
    else:
        add_all = kind.update if isinstance(holder, set) else kind.extend
        kind.clear(holder)
        add_all(holder, contents)


def shorten(holder: Any, length: int) -> None:
    """Take away what has been appended to a container since it had this length."""
    if isinstance(holder, dict):
        refill(holder, dict(itertools.islice(holder.items(), length)))
    else:
        refill(holder, list(itertools.islice(holder, length)))


def write_back(tensor: Tensor, copy: Tensor, version: int) -> None:
    """Give a tensor its earlier values and count of writes."""
    with compat.unobserved(), compat.grad_mode(has_grad=False, is_inference=tensor.is_inference()):
        is_expanded = tensor.layout is torch.strided and 0 in tensor.stride()
        if tensor.shape != copy.shape or tensor.layout is not torch.strided:
            tensor.data = copy
        elif not is_expanded:
            tensor.data.copy_(copy)
        compat.set_version(tensor, version)


class Preserved:
    """Leaves a run without a mark. The recorder tells it of each module and each write as they come."""

    shared: Collection[int] = ()  # the ids of the containers that other threads use, which are left alone

    def __init__(self, arguments: Iterable[Any], *, has_tensors: bool = True) -> None:
        """Without `has_tensors` the run touches no real tensor, and neither does this."""
        self._has_tensors = has_tensors
        self.contents = Contents()
        self._copies: dict[int, tuple[Tensor, Tensor, int]] = {}  # by its id: a tensor, its copy and its version
        self._written: list[Tensor] = []
        self._layouts: dict[int, tuple[Tensor, Tensor]] = {}  # by its id: a tensor, and a view in its old shape
        self._modules: set[nn.Module] = set()
        self._gradients: dict[int, tuple[Tensor, Tensor | None]] = {}
        for item in arguments:
            self.contents.add(item)

    def module(self, root: nn.Module) -> None:
        """Save the state of a module and of all those under it."""
        if root in self._modules:
            return
        for module in root.modules():
            self._modules.add(module)
            if isinstance(module, nn.modules.lazy.LazyModuleMixin) and module.has_uninitialized_params():
                continue  # its first call changes its class, and half an undo would break it
            self.contents.add_module(module)
            for buffer in module.buffers(recurse=False):
                self.may_write(buffer)  # TorchScript or an extension may write it unannounced

    def gradient(self, leaf: Tensor) -> None:
        """Give a leaf a copy of its gradient, for the run to replace or add to."""
        if id(leaf) not in self._gradients:
            with compat.unobserved():
                self._gradients[id(leaf)] = (leaf, leaf.grad)
                leaf.grad = None if leaf.grad is None else leaf.grad.clone()

    def leaves_below(self, roots: Sequence[Any]) -> None:
        """Save the gradients that a backward pass from these roots is about to add to."""
        for node in walk(root_nodes(roots)):
            if type(node) is compat.AccumulateGrad:
                self.gradient(node.variable)

    def may_write(self, tensor: Tensor) -> None:
        """Save a tensor's values, before they may be written in place."""
        if not self._has_tensors or id(tensor) in self._copies:
            return
        if not nn.parameter.is_lazy(tensor) and not compat.is_freed(tensor):
            with compat.unobserved():
                self._copies[id(tensor)] = (tensor, tensor.detach().clone(), compat.version(tensor))

    def may_reshape(self, tensor: Tensor) -> None:
        """Save a tensor's sizes and strides, before an op such as `t_` changes them."""
        if self._has_tensors and id(tensor) not in self._layouts:
            with compat.unobserved():
                self._layouts[id(tensor)] = tensor, tensor.data

    def has_written(self, tensor: Tensor) -> None:
        self._written.append(tensor)

    def was_written(self, tensor: Tensor) -> bool:
        with compat.no_torch_function():
            return any(other is tensor or compat.shares_memory(other, tensor) for other in self._written)

    def restore(self) -> None:
        for tensor, copy, version in reversed(self._copies.values()):
            write_back(tensor, copy, version)
        with compat.unobserved():
            for tensor, view in self._layouts.values():
                tensor.data = view
        self.contents.restore(but=self.shared)
        for leaf, gradient in self._gradients.values():
            leaf.grad = gradient
