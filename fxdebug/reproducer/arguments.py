"""Turn a call's arguments into source code that rebuilds them, and the tensors which that code loads."""

import keyword
import math
import re
from collections import Counter
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import nn

from fxdebug.compat import base_of
from fxdebug.reproducer.callables import constructor, function_name
from fxdebug.schema.ops import words
from fxdebug.tensors.arrays import SPARSE_LAYOUTS, has_values, short_form
from fxdebug.tensors.containers import leaves
from fxdebug.tensors.reading import densify, local
from fxdebug.tensors.tensorfile import DTYPES

_SCRIPT_NAMES = words("""
    torch json operator Path load fill module result type float slice int bytearray tuple list range complex print
    isinstance sum
""")


class Operands:
    """Collects, as `spell` is called, the statements that make each tensor and the data that they need."""

    def __init__(self, arguments: object, max_bytes: int) -> None:
        self.statements: list[str] = []
        self.saved: dict[str, torch.Tensor] = {}
        self.caveats: list[str] = []
        self.left_out: list[str] = []
        self._names: dict[int, str] = {}
        self._taken = set(_SCRIPT_NAMES)
        self._buffers: dict[tuple[int, torch.dtype], str] = {}
        self._room = max_bytes
        tensors = {id(leaf): leaf for _, leaf in leaves(arguments) if isinstance(leaf, torch.Tensor)}
        self._shared = Counter(filter(None, (_memory_of(local(t)) for t in tensors.values())))
        # Small tensors go first: indices, masks and targets are what most errors hang on.
        self._fits: set[int] = set()
        for tensor in sorted(tensors.values(), key=_size):
            if _size(tensor) <= self._room:
                self._room -= _size(tensor)
                self._fits.add(id(tensor))

    def spell(self, value: Any, role: str = "value") -> str:
        """An expression for the value. `role` names the variable if it needs one."""
        if isinstance(value, torch.Tensor):
            return self._variable(value, role)
        if isinstance(value, torch.Size):
            return f"torch.Size({list(value)})"
        if isinstance(value, list | tuple):
            return self._sequence(value, role)
        if type(value) is dict:
            pairs = (f"{self.spell(key)}: {self.spell(item, f'{role}_{key}')}" for key, item in value.items())
            return f"{{{', '.join(pairs)}}}"
        if isinstance(value, slice):
            return f"slice({', '.join(self.spell(v, role) for v in (value.start, value.stop, value.step))})"
        if isinstance(value, nn.Module):
            return constructor(value, self.spell) or self._stand_in(value)
        return _literal(value) or self._stand_in(value)

    def keep_state(self, module: nn.Module) -> bool:
        """Save the module's parameters and buffers too, if all of them can be."""
        state = {f"module.{name}": value for name, value in module.state_dict().items()}
        if not all(isinstance(t, torch.Tensor) and _memory_of(t) and t.dtype in DTYPES for t in state.values()):
            return False
        if sum(map(_size, state.values())) > self._room:
            self.left_out.append("the module's weights")
            return False
        self.saved |= state
        return bool(state)

    def _sequence(self, items: list[Any] | tuple[Any, ...], role: str) -> str:
        inside = ", ".join(self.spell(item, f"{role}_{index}") for index, item in enumerate(items))
        if isinstance(items, nn.utils.rnn.PackedSequence):
            return f"torch.nn.utils.rnn.PackedSequence({inside})"
        if isinstance(items, list):
            return f"[{inside}]"
        return f"({inside},)" if len(items) == 1 else f"({inside})"

    def _stand_in(self, value: object) -> str:
        """An empty object of the same type name, which is all that torch's argument errors quote."""
        name = "numpy.ndarray" if type(value) is np.ndarray else type(value).__name__
        self.caveats.append(f"An empty object stands in for an argument of type {name}.")
        return f"type({name!r}, (), {{}})()"

    def _fresh(self, role: str) -> str:
        stem = re.sub(r"[^0-9A-Za-z]+", "_", role).strip("_")[:40]
        if not stem.isidentifier() or keyword.iskeyword(stem):
            stem = f"arg_{stem}"
        name, number = stem, 1
        while name in self._taken:
            number += 1
            name = f"{stem}_{number}"
        self._taken.add(name)
        return name

    def _variable(self, tensor: torch.Tensor, role: str) -> str:
        if id(tensor) in self._names:
            return self._names[id(tensor)]
        name = self._names[id(tensor)] = self._fresh(role)
        plain, fits = local(tensor), id(tensor) in self._fits
        if not fits:
            self.left_out.append(name)
        if plain.is_quantized or (type(tensor) not in (torch.Tensor, nn.Parameter) and not plain.is_nested):
            was = "quantized tensor" if plain.is_quantized else type(tensor).__name__
            self.caveats.append(f"{name} was a {was}; here it is a plain tensor.")
        source = self._contents(plain, name, fits)
        self.statements.append(f"{name} = {_with_autograd_role(tensor, source)}  # {short_form(plain)}")
        return name

    def _contents(self, tensor: torch.Tensor, name: str, fits: bool) -> str:
        if tensor.is_nested:
            rows = ", ".join(self._values(row, f"{name}.{n}", fits) for n, row in enumerate(tensor.unbind()))
            return f"torch.nested.nested_tensor([{rows}], layout={tensor.layout})"
        if tensor.layout in SPARSE_LAYOUTS:
            return self._sparse(tensor, name, fits)
        values = self._values(densify(tensor), name, fits)
        if tensor.is_mkldnn:
            return f"{values}.to_mkldnn()"
        if (memory := _memory_of(tensor)) and self._shared[memory] > 1 and fits:
            place = f"{tuple(tensor.shape)}, {tensor.stride()}, {tensor.storage_offset()}"
            return f"fill({self._buffer(tensor, memory)}.as_strided({place}), {values})"
        if tensor.is_contiguous():
            return values
        empty = f"torch.empty_strided({tuple(tensor.shape)}, {tensor.stride()}, {_options(densify(tensor))})"
        return f"fill({empty}, {values})"

    def _buffer(self, tensor: torch.Tensor, memory: tuple[int, torch.dtype]) -> str:
        """The variable for memory that several operands share. It stays shared, since torch refuses some overlaps."""
        if memory not in self._buffers:
            name = self._buffers[memory] = self._fresh("memory")
            count = tensor.untyped_storage().nbytes() // tensor.element_size()
            self.statements.append(f"{name} = torch.zeros({count}, {_options(tensor)})")
        return self._buffers[memory]

    def _sparse(self, tensor: torch.Tensor, name: str, fits: bool) -> str:
        if not fits:
            empty = f"torch.zeros({tuple(tensor.shape)}, {_options(tensor)}, layout=torch.sparse_coo)"
            blocks = f", blocksize={tuple(tensor.values().shape[1:3])}" if "bs" in str(tensor.layout) else ""
            return empty if tensor.is_sparse else f"{empty}.to_sparse(layout={tensor.layout}{blocks})"
        parts = ", ".join(self._values(part, f"{name}.{key}", True) for key, part in _sparse_parts(tensor).items())
        coalesced = ", is_coalesced=True" if tensor.is_sparse and tensor.is_coalesced() else ""
        return f"{tensor.layout}_tensor({parts}, {tuple(tensor.shape)}{coalesced})"

    def _values(self, tensor: torch.Tensor, key: str, fits: bool) -> str:
        shape = tuple(tensor.shape)
        if not has_values(tensor) or not tensor.numel() or tensor.dtype not in DTYPES:
            return f"torch.empty({shape}, {_options(tensor)})"
        if not fits:
            random = tensor.dtype.is_floating_point and tensor.dtype.itemsize > 1
            return f"torch.{'rand' if random else 'zeros'}({shape}, {_options(tensor)})"
        self.saved[key] = tensor
        moved = "" if tensor.is_cpu else f".to({str(tensor.device)!r})"
        return f'load("{key}", {tensor.dtype}){moved}'


def _with_autograd_role(tensor: torch.Tensor, source: str) -> str:
    """Make the source a leaf, a view of one or an op's result, as the tensor was. In-place ops tell them apart."""
    if isinstance(tensor, nn.Parameter):
        return f"torch.nn.Parameter({source}{'' if tensor.requires_grad else ', requires_grad=False'})"
    if not tensor.requires_grad:
        return source
    if (base := base_of(tensor)) is not None and (base.is_leaf or tensor.is_leaf) and not tensor.is_nested:
        return f"{source}.requires_grad_()[...]"
    if tensor.is_leaf:
        return f"{source}.requires_grad_()"
    if source.startswith("fill("):  # a clone would lose the strides
        return f"{source.removesuffix(')')}.requires_grad_())"
    return f"{source}.requires_grad_().clone()"


def _options(tensor: torch.Tensor) -> str:
    return f"dtype={tensor.dtype}" + ("" if tensor.is_cpu else f", device={str(tensor.device)!r}")


def _memory_of(tensor: torch.Tensor) -> tuple[int, torch.dtype] | None:
    plain = type(tensor) is torch.Tensor and tensor.layout == torch.strided
    if not plain or tensor.is_nested or tensor.is_quantized or tensor.is_meta or not tensor.numel():
        return None
    return tensor.untyped_storage().data_ptr(), tensor.dtype


def _sparse_parts(tensor: torch.Tensor) -> Mapping[str, torch.Tensor]:
    if tensor.is_sparse:
        tensor = tensor.coalesce()
        return {"indices": tensor.indices(), "values": tensor.values()}
    if tensor.layout in (torch.sparse_csr, torch.sparse_bsr):
        return {"crow_indices": tensor.crow_indices(), "col_indices": tensor.col_indices(), "values": tensor.values()}
    return {"ccol_indices": tensor.ccol_indices(), "row_indices": tensor.row_indices(), "values": tensor.values()}


def _size(tensor: torch.Tensor) -> int:
    tensor = local(tensor)
    if not has_values(tensor):
        return 0
    if tensor.layout in SPARSE_LAYOUTS:
        return sum(part.nbytes for part in _sparse_parts(tensor).values())
    return tensor.numel() * (4 if tensor.is_quantized else tensor.element_size())


def _literal(value: Any) -> str | None:
    if isinstance(value, np.number | np.bool_):
        value = value.item()
    if value is Ellipsis:
        return "..."
    if value is None or type(value) in (bool, int, str, bytes, range):
        return repr(value)
    if type(value) is float:
        return repr(value) if math.isfinite(value) else f'float("{value}")'
    if type(value) is complex:
        return f"complex({_literal(value.real)}, {_literal(value.imag)})"
    if isinstance(value, torch.dtype | torch.layout | torch.memory_format):
        return str(value)
    if isinstance(value, torch.device):
        return f"torch.device({str(value)!r})"
    if isinstance(value, torch.Generator):
        return f"torch.Generator({str(value.device)!r})"
    return function_name(value) if callable(value) else None
