"""A module as it stood between two passes, from which a copy can be built later.

`deepcopy` costs more than most passes do, and drops a GraphModule's hooks and its name. A snapshot only lists the
nodes, whose arguments are immutable, and copies only the tensors that have changed since the previous one.
"""

import copy
import operator
from collections import Counter, OrderedDict, defaultdict
from collections.abc import Iterable
from dataclasses import is_dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx, nn

from fxdebug import compat, compat_fx
from fxdebug.capture.snapshot import write_back
from fxdebug.safety.interrupts import suppress
from fxdebug.safety.warning_places import ignoring_warnings
from fxdebug.tensors.containers import Attribute, children

_EMPTY: dict[type, Any] = {kind: kind() for kind in (dict, OrderedDict, list, set)}  # a module holds a dozen of these
_FIELDS = ("name", "op", "target", "args", "kwargs", "type")


class Nodes:
    """A graph's nodes as they stand."""

    def __init__(self, graph: fx.Graph) -> None:
        self.graph, self.nodes = graph, list(graph.nodes)
        # One list for each field, since a tuple for each node would keep the garbage collector busy.
        self.fields = [list(map(operator.attrgetter(field), self.nodes)) for field in _FIELDS]

    def is_as(self, other: "Nodes | None") -> bool:
        if other is None or self.nodes != other.nodes:
            return False
        return all(all(map(operator.is_, *pair)) for pair in zip(self.fields, other.fields, strict=True))


class _Tensor(NamedTuple):
    live: Tensor
    saved: Tensor  # which nothing writes


class Copy(NamedTuple):
    module: nn.Module
    origins: dict[fx.Node, fx.Node]  # for each of its nodes, the one that the passes had


class Snapshot:
    def __init__(self, root: nn.Module, previous: "Snapshot | None" = None) -> None:
        """The first one is of the user's own module, which no pass gets, so its tensors need no copies."""
        self._root = root
        self._modules: dict[nn.Module, dict[str, Any]] = {}
        self._graphs: dict[fx.GraphModule, Nodes] = {}
        self._tensors: dict[tuple[str, str], _Tensor] = {}
        tensors: dict[tuple[str, str], Tensor] = {}
        with compat.unobserved():
            for path, module in root.named_modules():
                if not isinstance(module, torch.jit.ScriptModule):  # its state lives in C++
                    self._add(module)
                    tensors |= {(path, name): tensor for name, tensor in own_tensors(module).items()}
            self.aliases = _sharing_memory(tensors.values())
            memo: dict[int, Any] = {}
            for place, tensor in tensors.items():
                if previous is None:
                    saved = tensor
                else:
                    saved = _aliased(tensor, memo) if id(tensor) in self.aliases else previous._saved(place, tensor)
                self._tensors[place] = _Tensor(tensor, saved)

    def _add(self, module: nn.Module) -> None:
        state = self._modules[module] = vars(module).copy()
        for name, item in state.items():
            if type(item) in _EMPTY:
                state[name] = item.copy() if item else _EMPTY[type(item)]
        if isinstance(module, fx.GraphModule):
            self._graphs[module] = Nodes(module.graph)

    def _saved(self, place: tuple[str, str], tensor: Tensor) -> Tensor:
        known = self._tensors.get(place)
        return known.saved if known is not None and are_alike(known.saved, tensor) else _copied(tensor, {})

    def edited_since(self, earlier: "Snapshot") -> list[fx.GraphModule]:
        """The GraphModules that are new, or whose nodes have been edited."""
        return [module for module, now in self._graphs.items() if not now.is_as(earlier._graphs.get(module))]

    def has_the_tensors_of(self, earlier: "Snapshot") -> bool:
        """Whether it holds no tensor that the earlier one doesn't."""
        known = {id(tensor) for pair in earlier._tensors.values() for tensor in pair}
        return all(id(tensor) in known for pair in self._tensors.values() for tensor in pair)

    def undo_writes(self) -> bool:
        """Give the module's tensors their values back, and say whether any had been written."""
        with compat.unobserved():
            written = [pair for pair in self._tensors.values() if _is_written(pair)]
        for live, saved in written:
            write_back(live, saved.detach().clone(), compat.version(live))
        return bool(written)

    def rebuild(self) -> Copy:
        """A copy of the module as it was, with tensors of its own. Its nodes get the meta that they have now."""
        memo: dict[int, Any] = {}
        origins: dict[fx.Node, fx.Node] = {}
        # An inference tensor could take no part in a backward pass.
        with compat.grad_mode(has_grad=False, is_inference=False), compat.unobserved(), ignoring_warnings():
            for live, saved in self._tensors.values():
                if id(live) in self.aliases:
                    memo.setdefault(id(live), _aliased(saved, memo))
                elif id(live) not in memo:
                    memo[id(live)] = _copied(saved, memo if saved is live else {})
            memo |= {id(module): _empty_like(module) for module in self._modules}
            memo |= {id(listed.graph): _rebuilt(listed, origins) for listed in self._graphs.values()}
            for module, state in self._modules.items():
                vars(memo[id(module)]).update({name: _copied_or_shared(item, memo) for name, item in state.items()})
        for module in self._graphs:
            built = memo[id(module)]
            built.graph = built.graph  # which generates its code
        return Copy(copy.deepcopy(self._root, memo), origins)


def detach_meta(built: Copy) -> None:
    """Give a copy's nodes and modules meta of their own, which a pass may edit in place."""
    memo: dict[int, Any] = {id(original): node for node, original in built.origins.items()}
    holders: list[Any] = [*built.origins, *(one for one in built.module.modules() if isinstance(one, fx.GraphModule))]
    originals = [(one, one.meta) for one in holders]  # kept, so that no id comes twice
    for holder, meta in originals:
        holder.meta = _copy_of_meta(meta, memo)


def _copy_of_meta(item: Any, memo: dict[int, Any]) -> Any:
    """`deepcopy` would also copy what a fake tensor or a symbolic size belongs to."""
    if id(item) in memo:
        return memo[id(item)]
    if type(item) is tuple:
        return tuple(_copy_of_meta(part, memo) for part in item)
    if isinstance(item, Tensor):
        memo[id(item)] = compat_fx.copy_of_real_or_fake(item)
    elif type(item) in (*_EMPTY, defaultdict) or (is_dataclass(item) and not isinstance(item, type)):
        own = memo[id(item)] = copy.copy(item)
        for step, part in children(item):
            put: Any = object.__setattr__ if isinstance(step, Attribute) else operator.setitem
            put(own, step, _copy_of_meta(part, memo))
    return memo.get(id(item), item)


def own_tensors(module: nn.Module) -> dict[str, Tensor]:
    """Its parameters, buffers and tensor attributes, without those of its submodules."""
    items = vars(module) | compat.own_parameters(module) | compat.own_buffers(module)
    return {name: item for name, item in items.items() if Tensor in type(item).__mro__}


def are_alike(one: Tensor, other: Tensor) -> bool:
    """Whether either could stand for the other. Those that torch can't compare are not."""
    with suppress(RuntimeError, ValueError):
        return _kind(one) == _kind(other) and all(map(_are_equal, _parts(one), _parts(other)))
    return False


def _kind(tensor: Tensor) -> tuple[Any, ...]:
    strides = tensor.stride() if tensor.layout is torch.strided else None
    return type(tensor), tensor.dtype, tensor.device, tensor.requires_grad, tensor.shape, strides


def _parts(tensor: Tensor) -> tuple[Tensor, ...]:
    if tensor.layout is torch.strided:
        return (tensor,)
    sparse = tensor.to_sparse_coo().coalesce()
    return sparse.indices(), sparse.values()


def _are_equal(one: Tensor, other: Tensor) -> bool:
    return torch.equal(one, other) or (one.shape == other.shape and torch.allclose(one, other, 0, 0, equal_nan=True))


def _is_written(pair: _Tensor) -> bool:
    return not are_alike(*pair) and are_alike(pair.saved, pair.saved)


def _copied(tensor: Tensor, memo: dict[int, Any]) -> Tensor:
    return copy.deepcopy(tensor, memo) if tensor.is_leaf else tensor.detach().clone().requires_grad_()


def _sharing_memory(tensors: Iterable[Tensor]) -> set[int]:
    """The ids of those that share their memory with another."""
    plain = (tensor for tensor in tensors if type(tensor) in (Tensor, nn.Parameter) and compat.has_storage(tensor))
    storages = {id(tensor): tensor.untyped_storage() for tensor in plain}
    holders = Counter(storages.values())
    return {key for key, storage in storages.items() if holders[storage] > 1}


def _aliased(tensor: Tensor, memo: dict[int, Any]) -> Tensor:
    """A copy that shares memory as the tensor does, among those made with this memo. A parameter's own would not."""
    data = copy.deepcopy(tensor.detach(), memo).requires_grad_(tensor.requires_grad)
    return nn.Parameter(data, tensor.requires_grad) if isinstance(tensor, nn.Parameter) else data


def _copied_or_shared(item: Any, memo: dict[int, Any]) -> Any:
    if type(item) in _EMPTY and not item:
        return item.copy()
    with suppress(Exception):  # a lock or a process group can't be copied
        return copy.deepcopy(item, memo)
    return item


def _empty_like(module: nn.Module) -> nn.Module:
    kind = type(module)
    if not isinstance(module, fx.GraphModule):
        return object.__new__(kind)
    empty = kind.__new__(kind)  # of a new class, which will hold its `forward`
    type(empty).__name__ = kind.__name__
    return empty


def _rebuilt(listed: Nodes, origins: dict[fx.Node, fx.Node]) -> fx.Graph:
    graph = compat_fx.empty_graph_like(listed.graph)
    made: dict[fx.Node, fx.Node] = {}
    for node, name, op, target, args, kwargs, annotation in zip(listed.nodes, *listed.fields, strict=True):
        args, kwargs = fx.node.map_arg((args, kwargs), made.__getitem__)
        new = made[node] = graph.create_node(op, target, args, kwargs, name, annotation)
        if new.name != name:
            new.name = name
        new.meta.update(node.meta)
        origins[new] = node
    return graph
