"""Noticing that a side has compiled code, wherever in its call that is."""

import contextlib
from dataclasses import dataclass
from typing import Any

from torch import nn

from fxdebug import compat, compat_compiler
from fxdebug.safety.interrupts import Steps, switch


@dataclass
class CompiledCode:
    was_entered: bool = False


@switch
def noting_compiled_code(model: Any) -> Steps[CompiledCode]:
    """Stand around an eager run of the model. Where torch can't tell, its code counts as compiled."""
    # A recorded run goes past the wrapper of a compiled model.
    is_module = isinstance(model, nn.Module)
    noted = CompiledCode(
        is_module and (compat.compiled_original(model) is not None or compat.is_compiled_in_place(model))
    )

    def note(callback: Any, inside: Any) -> Any:
        noted.was_entered = True
        return callback

    is_heard = compat_compiler.can_intercept()
    noted.was_entered |= compat_compiler.has_dynamo() and not is_heard
    with compat_compiler.intercepting(note) if is_heard else contextlib.nullcontext():
        yield noted
