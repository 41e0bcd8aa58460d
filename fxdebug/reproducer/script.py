"""Save a failing op's real inputs, and a short script that repeats the failure with torch alone."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import nn

from fxdebug.capture.context import unrecorded
from fxdebug.files import create_first, numbered
from fxdebug.reproducer.arguments import Operands
from fxdebug.reproducer.callables import constructor, function_name, parameter_names
from fxdebug.safety.faults import warn
from fxdebug.tensors import tensorfile
from fxdebug.text import visible

MAX_BYTES = 64 * 2**20

_LOAD = '''
def load(name, dtype):
    """Read one tensor from the file beside this script."""
    data = Path(__file__).with_name({file!r}).read_bytes()
    start = 8 + int.from_bytes(data[:8], "little")
    entry = json.loads(data[8:start])[name]
    begin, end = entry["data_offsets"]
    flat = torch.frombuffer(bytearray(data[start + begin : start + end]), dtype=dtype)
    is_in_pairs = dtype in (torch.complex32, torch.complex128)
    return flat.reshape(entry["shape"][:-1] if is_in_pairs else entry["shape"]).clone()
'''

_FILL = '''
def fill(tensor, values):
    """Put the values in a tensor that has the original's strides."""
    once = tuple(slice(None if stride else 1) for stride in tensor.stride())
    tensor[once] = values[once]
    return tensor
'''

_JUDGE = """
print(result)
for part in result if isinstance(result, (tuple, list)) else [result]:
    if isinstance(part, torch.Tensor):
        values = part.to_dense().cpu().cdouble()
        if not values.isfinite().all():
            raise FloatingPointError(f"{values.isnan().sum()} NaN and {values.isinf().sum()} inf")
"""


def save_beginning(stem: Path, tensors: Mapping[str, torch.Tensor]) -> tuple[Path, ...]:
    """Write `STEM-call.safetensors`, with a call's inputs and the random state in which it began."""
    return _save_tensors(stem, "call", tensors)


def save_reproducer(
    stem: Path,
    func: Any,
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
    *,
    error: BaseException | None,
    autocast: dict[str, torch.dtype],
    grad_enabled: bool,
) -> tuple[Path, ...]:
    """Write `STEM-inputs.safetensors` and `STEM-repro.py`, each if it has something to hold.

    `error` is None where the op made a NaN or an infinity. The hyphen keeps the script from being imported
    in place of a module.
    """
    with unrecorded():
        operands = Operands((args, kwargs), MAX_BYTES)
        call = _call(func, args, kwargs, operands)
        stem.parent.mkdir(parents=True, exist_ok=True)
        saved = _save_tensors(stem, "inputs", operands.saved)
    if operands.left_out:
        lack = f"did not save {', '.join(operands.left_out)}: past the cap of {MAX_BYTES / 2**20:g} MiB"
        operands.caveats.append(f"fxdebug {lack}. Made-up values stand in.")
        warn(lack)
    if call is None:
        return saved
    script = _script(operands, saved, error, _in_context(call, error, autocast, grad_enabled))
    with create_first(numbered(stem.parent, f"{stem.name}-repro", ".py")) as (path, file):
        file.write(script.encode())
    return (*saved, path)


def _save_tensors(stem: Path, kind: str, tensors: Mapping[str, torch.Tensor]) -> tuple[Path, ...]:
    if not tensors:
        return ()
    with create_first(numbered(stem.parent, f"{stem.name}-{kind}", tensorfile.SUFFIX)) as (path, file):
        tensorfile.write(file, tensors)
    return (path,)


def _call(func: Any, args: Sequence[Any], kwargs: Mapping[str, Any], operands: Operands) -> str | None:
    """Spell the arguments, and then the call, unless torch alone can't make it."""
    roles = parameter_names(func)
    words = [operands.spell(value, roles[n] if n < len(roles) else f"arg{n}") for n, value in enumerate(args)]
    for key, value in kwargs.items():
        source = operands.spell(value, key)
        words.append(f"{key}={source}" if key.isidentifier() else f"**{{{key!r}: {source}}}")
    name = _rebuild(func, operands) if isinstance(func, nn.Module) else function_name(func)
    if name is None:
        return None
    method = name.removeprefix("torch.Tensor.")
    if method == name or not args or not isinstance(args[0], torch.Tensor):
        return f"{name}({', '.join(words)})"
    receiver, rest = words[0], ", ".join(words[1:])
    attribute, _, access = method.partition(".")
    if access:
        return f"{receiver}.{attribute}" if access == "__get__" else f"setattr({receiver}, {attribute!r}, {rest})"
    if method == "__setitem__":  # it returns nothing, and what it wrote to is the result
        return f"{receiver}.__setitem__({rest}) or {receiver}"
    return f"{receiver}[{rest}]" if method == "__getitem__" else f"{receiver}.{method}({rest})"


def _rebuild(module: nn.Module, operands: Operands) -> str | None:
    if (source := constructor(module, operands.spell)) is None:
        return None
    weight = next((t for t in (*module.parameters(), *module.buffers()) if t.is_floating_point()), None)
    if weight is not None and (weight.dtype != torch.get_default_dtype() or not weight.is_cpu):
        source += f".to({str(weight.device)!r}, {weight.dtype})"
    operands.statements.append(f"module = {source}{'' if module.training else '.eval()'}")
    if operands.keep_state(module):
        state = '{key: load(f"module.{key}", t.dtype) for key, t in module.state_dict().items()}'
        operands.statements.append(f"module.load_state_dict({state})")
    return "module"


def _in_context(call: str, error: BaseException | None, autocast: dict[str, torch.dtype], grad: bool) -> str:
    contexts = [f"torch.autocast({device!r}, {dtype})" for device, dtype in autocast.items()]
    if not grad:
        contexts.append("torch.no_grad()")
    statement = f"with {', '.join(contexts)}:\n    result = {call}" if contexts else f"result = {call}"
    return statement + ("\n" + _JUDGE if error is None else "\n")


def _script(operands: Operands, data: Sequence[Path], error: BaseException | None, ending: str) -> str:
    # The user's text starts on the third line: on the first two, a comment can set the file's encoding.
    comments = [f"Repeats a failure seen with torch {torch.__version__}. Saved by fxdebug; needs only torch.", ""]
    comments += _outcome(error) + list(dict.fromkeys(operands.caveats))
    setup = list(operands.statements)
    if torch.get_default_dtype() != torch.float32:
        setup.insert(0, f"torch.set_default_dtype({torch.get_default_dtype()})")
    body = "\n".join([*setup, "", ending]).lstrip()
    imports = ["import operator"] if "operator." in body else []
    if data:
        imports = ["import json", *imports, "from pathlib import Path"]
    header = "\n".join(f"# {visible(line)}".rstrip() for line in comments)
    parts = ["\n\n".join(filter(None, [header, "\n".join(imports), "import torch"]))]
    parts += [_LOAD.format(file=path.name).strip() for path in data]
    if "fill(" in body:
        parts.append(_FILL.strip())
    return "\n\n\n".join([*parts, body])


def _outcome(error: BaseException | None) -> list[str]:
    """What the run ended in. A model may have raised its own error from the op's, so the causes follow."""
    if error is None:
        return ["The result holds NaN or inf."]
    lines: list[str] = []
    while error is not None and len(lines) < 8:
        lines += f"{'caused by ' if lines else ''}{type(error).__name__}: {error}".splitlines()[:4]
        error = error.__cause__
    return [line[:300] for line in lines]
