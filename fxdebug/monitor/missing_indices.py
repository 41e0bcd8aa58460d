"""Whether a data set raised because its data has no entry for the very index that it was asked for."""

import ast
import dis
import numbers
from collections.abc import Sequence
from types import CodeType, FrameType
from typing import Any

from torch.utils.data import TensorDataset

from fxdebug.capture import source
from fxdebug.capture.stacks import is_users, variables_of
from fxdebug.safety import tracebacks
from fxdebug.schema.journal import MissingIndex
from fxdebug.text import clip


def missing_index(error: BaseException, data: Any, index: Any) -> MissingIndex | None:
    """The lookup that failed, if it is one of `data.__getitem__` by its own argument, or by that plus something."""
    if not isinstance(error, KeyError | IndexError) or not isinstance(index, numbers.Integral):
        return None
    if type(data) is TensorDataset:
        return MissingIndex("its tensors' row", len(data), is_a_key=False)
    entries = [one for one in tracebacks.entries(error.__traceback__) if is_users(one.tb_frame.f_code.co_filename)]
    asked = next((one for one in entries if _is_asked(one.tb_frame, data)), None)
    if asked is None:
        return None
    code = asked.tb_frame.f_code
    lookup = source.expression(code, asked.tb_lasti)
    if not isinstance(lookup, ast.Subscript):
        return None
    key = lookup.slice
    # It may be a column that is missing, or something that the container's own code has looked for.
    if (isinstance(key, ast.Tuple) or asked is not entries[-1]) and not _names(error, index):
        return None
    if isinstance(key, ast.Tuple) and key.elts:
        key = key.elts[0]
    terms: Sequence[ast.AST] = [key]
    if isinstance(key, ast.BinOp) and isinstance(key.op, ast.Add) and isinstance(error, IndexError):
        terms = [key.left, key.right]
    if not any(isinstance(term, ast.Name) and term.id == code.co_varnames[1] for term in terms):
        return None
    if not hasattr(type(data), "__len__"):
        return None
    return MissingIndex(clip(ast.unparse(lookup), 80), len(data), is_a_key=isinstance(error, KeyError))


def assigns(code: CodeType, name: str) -> bool:
    stores = (one.argval for one in dis.get_instructions(code) if one.opname.startswith("STORE_"))
    return any(name == stored or (isinstance(stored, tuple) and name in stored) for stored in stores)


def _is_asked(frame: FrameType, data: Any) -> bool:
    """Whether the frame is that of the data set's `__getitem__`, which has left its index as it was."""
    code = frame.f_code
    if code.co_name != "__getitem__" or code.co_argcount < 2 or assigns(code, code.co_varnames[1]):
        return False
    return variables_of(frame).get(code.co_varnames[0]) is data


def _names(error: BaseException, index: Any) -> bool:
    first = error.args[0] if error.args else None
    if isinstance(first, str):
        return first.startswith(f"index {index} is out of bounds") and " 0 with size" in first
    return isinstance(first, numbers.Integral) and first == index
