"""Make a model's inputs from specifications such as `f32[2,3]` and `mask=bool[2,5]`."""

import re
from collections.abc import Sequence

import torch

from fxdebug.commands.errors import BadInput, in_brief
from fxdebug.schema.data import short_dtype

_SPECIFICATION = re.compile(r"\s*(?:(\w+)\s*=\s*)?(?:torch\.)?(\w+)\s*\[([^\[\]]*)\]\s*")

_LONG_NAMES = {name: value for name, value in vars(torch).items() if isinstance(value, torch.dtype)}
_DTYPES = {short_dtype(name): dtype for name, dtype in _LONG_NAMES.items()} | _LONG_NAMES


def make_inputs(specifications: Sequence[str]) -> tuple[tuple[torch.Tensor, ...], dict[str, torch.Tensor]]:
    """Positional and keyword inputs, with the same values on every run."""
    generator = torch.Generator().manual_seed(0)
    args, kwargs = [], {}
    for text in specifications:
        keyword, dtype, shape = _parse(text)
        if keyword in kwargs:
            raise BadInput(f"--input {text!r}: {keyword} is given twice")
        try:
            tensor = _random(dtype, shape, generator)
        except (RuntimeError, TypeError, MemoryError) as error:
            raise BadInput(f"--input {text!r}: can't make such a tensor ({in_brief(error)})") from None
        if keyword is None:
            args.append(tensor)
        else:
            kwargs[keyword] = tensor
    return tuple(args), kwargs


def _parse(text: str) -> tuple[str | None, torch.dtype, list[int]]:
    if not (match := _SPECIFICATION.fullmatch(text)):
        raise BadInput(f"--input {text!r}: expected a dtype and a shape, such as 'f32[2,3]' or 'ids=i64[1,8]'")
    keyword, dtype, inside = match.groups()
    if dtype.lower() not in _DTYPES:
        raise BadInput(f"--input {text!r}: unknown dtype {dtype!r}; try f32, f16, bf16, f64, i64, u8 or bool")
    inside = inside.strip()
    sizes = [size.strip() for size in inside.removesuffix(",").split(",")] if inside else []
    if bad := [size for size in sizes if not re.fullmatch("[0-9]{1,18}", size)]:
        raise BadInput(f"--input {text!r}: size {bad[0]!r} is not a whole number from 0 to 10^18")
    return keyword, _DTYPES[dtype.lower()], [int(size) for size in sizes]


def _random(dtype: torch.dtype, shape: list[int], generator: torch.Generator) -> torch.Tensor:
    if dtype.is_floating_point or dtype.is_complex:
        drawn = torch.complex64 if dtype.is_complex else torch.float32
        return torch.randn(shape, dtype=drawn, generator=generator).to(dtype)
    # Zeros and ones are valid as token ids, class labels and masks alike.
    return torch.randint(2, shape, generator=generator).to(dtype)
