"""The shape and dtype that each node really gives, and the `meta["val"]` that no longer says so."""

import operator
from typing import Any

from torch import Tensor, fx, nn

from fxdebug.capture.graph_modules import RecordingInterpreter, run_module
from fxdebug.passes.fault import Fault
from fxdebug.passes.structure import graph_modules_in
from fxdebug.schema.data import TensorInfo
from fxdebug.schema.wording import count, dtype_name
from fxdebug.tensors.reading import known_sizes, shape_of

Shapes = dict[fx.Node, Any]  # a `_Shape` for a tensor, a list for a sequence, and None for anything else


class _Shape(tuple[Any, ...]):
    """A tensor's sizes, dtype, device and `requires_grad`."""


class _Measuring(RecordingInterpreter):
    def __init__(self, module: fx.GraphModule, shapes: Shapes) -> None:
        super().__init__(module)
        self._shapes = shapes

    def run_node(self, node: fx.Node) -> Any:
        args, kwargs = fx.node.map_arg((node.args, node.kwargs), self.env.__getitem__)
        result = getattr(self, node.op)(node.target, args, kwargs)
        self._shapes.setdefault(node, _measured(result))
        return result

    def call_module(self, target: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        return measure(self.fetch_attr(target), self._shapes, *args, **kwargs)


def measure(module: Any, shapes: Shapes, /, *args: Any, **kwargs: Any) -> Any:
    """Call the module, and note what each node of its graph and its subgraphs gives."""
    if not isinstance(module, fx.GraphModule):
        return module(*args, **kwargs)
    return run_module(operator.call, module, args, kwargs, _Measuring(module, shapes))


def infos_of(measured: Any) -> tuple[TensorInfo, ...]:
    """The tensors among what a node gave."""
    if isinstance(measured, _Shape):
        shape, dtype, device, requires_grad = measured
        return (TensorInfo(known_sizes(shape), dtype_name(dtype), str(device), None, requires_grad),)
    return tuple(info for item in measured or () for info in infos_of(item))


def _measured(item: Any) -> Any:
    if isinstance(item, Tensor):
        return _Shape((shape_of(item) if item.is_nested else item.shape, item.dtype, item.device, item.requires_grad))
    return list(map(_measured, item)) if isinstance(item, tuple | list) else None


def claims_in(root: nn.Module) -> dict[fx.Node, Any]:
    """Each node's `meta["val"]`, where it has one."""
    nodes = (node for module in graph_modules_in(root) for node in module.graph.nodes if node.op != "output")
    return {node: claim for node in nodes if (claim := node.meta.get("val")) is not None}


class MetaWatch:
    """Tells the `meta["val"]` that a pass has made stale from those that were stale before it."""

    def __init__(self, claims: dict[fx.Node, Any], shapes: Shapes) -> None:
        self._claims = claims
        self._stale = _stale_among(claims, shapes)

    def has_seen(self, claims: dict[fx.Node, Any]) -> bool:
        return len(claims) == len(self._claims) and all(map(operator.is_, claims.values(), self._claims.values()))

    def find_newly_stale(self, claims: dict[fx.Node, Any], shapes: Shapes) -> Fault | None:
        """The first such node. A pass may rename nodes and copy their meta, or work out new meta from stale one."""
        stale = _stale_among(claims, shapes)
        names = {node.name for node in self._stale}
        stale_claims = {id(self._claims[node]) for node in self._stale}
        old_claims = set(map(id, self._claims.values()))
        for node, message in stale.items():
            is_new = id(claims[node]) not in old_claims
            is_inherited = is_new and any(used in stale for used in node.all_input_nodes)
            if not (node.name in names or id(claims[node]) in stale_claims or is_inherited):
                return Fault("stale meta", message, node)
        self._claims, self._stale = claims, stale
        return None


def _stale_among(claims: dict[fx.Node, Any], shapes: Shapes) -> dict[fx.Node, str]:
    stale = {}
    for node, claim in claims.items():
        if node in shapes and not _fits(claim, shapes[node]):
            said, real = _spelled(_measured(claim)), _spelled(shapes[node])
            stale[node] = f'{node.name} gives {real}, but its meta["val"] says {said}'
    return stale


def _fits(claim: Any, measured: Any) -> bool:
    """A symbolic size fits any. Of a sequence only the length counts: its items that are used have their own nodes."""
    if isinstance(claim, Tensor) and isinstance(measured, _Shape):
        shape, dtype = measured[:2]
        if claim.is_nested:
            return claim.dtype == dtype
        said = claim.shape
        is_alike = (type(size) is not int or size == real for size, real in zip(said, shape, strict=True))
        return claim.dtype == dtype and len(said) == len(shape) and all(is_alike)
    if isinstance(claim, tuple | list) and isinstance(measured, list):
        return len(claim) == len(measured)
    return measured is None or not isinstance(claim, Tensor | tuple | list)


def _spelled(measured: Any) -> str:
    return str(infos_of(measured)[0]) if isinstance(measured, _Shape) else count(len(measured), "result")
