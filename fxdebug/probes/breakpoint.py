"""`Breakpoint`: a transparent container that stops in the user's debugger around its child."""

import functools
from collections.abc import Callable, Iterator
from typing import Any, Literal

import torch
from torch import nn

from fxdebug.capture.context import is_replay, unrecorded
from fxdebug.compat import in_backward, module_versions
from fxdebug.console import floor, say
from fxdebug.probes.compiling import eager, is_exporting
from fxdebug.probes.gradient_hooks import on_gradient
from fxdebug.safety.faults import contained
from fxdebug.safety.interrupts import holding
from fxdebug.tensors.arrays import flag_of
from fxdebug.tensors.containers import leaves
from fxdebug.tensors.reading import local
from fxdebug.text import visible

_CHILD = "module."


class Breakpoint(nn.Module):
    """Calls `breakpoint()` before `module` runs and, with `backward`, when its output's gradient arrives.

    `when` is a predicate that takes the call's arguments, or "nonfinite", which stops only at inputs or
    gradients that hold a NaN or an infinity. The `state_dict` keys are those of the bare module, and
    attributes and indexing reach it too.
    """

    def __init__(
        self,
        module: nn.Module,
        when: Callable[..., object] | Literal["nonfinite"] | None = None,
        backward: bool = False,
    ) -> None:
        if not isinstance(module, nn.Module):
            raise TypeError(f"Breakpoint wraps an nn.Module, not {type(module).__name__}")
        if not (when is None or callable(when) or when == "nonfinite"):
            raise ValueError(f'when must be a function of the inputs, "nonfinite" or None, not {when!r}')
        super().__init__()
        self.__dict__.update(_when=when, _stops_backward=backward, _load_prefix="", training=module.training)
        self.module = module
        self.register_state_dict_post_hook(_save_as_bare)
        self.register_load_state_dict_pre_hook(_load_as_bare)
        self.register_load_state_dict_post_hook(_complain_as_bare)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        if is_exporting() or isinstance(next(iter(args), None), torch.fx.Proxy):
            return self.module(*args, **kwargs)
        follow = eager(self._arrive)(args, kwargs)
        output = self.module(*args, **kwargs)
        if follow:
            eager(self._await_gradients)(output)
        return output

    def _arrive(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
        """Stop if this call asks for it. True if its gradient may ask for a stop too."""
        if is_replay():
            return False
        with unrecorded():
            if self._when == "nonfinite":
                wanted = _holds_nonfinite((args, kwargs))
            else:
                wanted = self._when is None or bool(self._when(*args, **kwargs))
            if wanted and not in_backward():  # a checkpoint's recomputation is no new call
                _stop_before_forward(self.module, args, kwargs)
        return self._stops_backward and (wanted or self._when == "nonfinite") and torch.is_grad_enabled()

    def _await_gradients(self, output: object) -> None:
        with contained("watch a breakpoint's gradient"):
            for path, leaf in leaves(output):
                if isinstance(leaf, torch.Tensor):
                    on_gradient(leaf, self, functools.partial(self._gradient_arrives, f"output{path}"))

    def _gradient_arrives(self, of: str, gradient: torch.Tensor) -> None:
        with unrecorded():
            if self._when != "nonfinite" or _holds_nonfinite(gradient):
                _stop_before_backward(self.module, of, gradient)

    def __getattr__(self, name: str) -> Any:
        try:
            return super().__getattr__(name)
        except AttributeError:
            # The child's __deepcopy__ or __reduce__ would copy the child in place of this container.
            if name == "module" or name.startswith("__"):
                raise
        return getattr(self.module, name)

    def __setattr__(self, name: str, value: Any) -> None:
        if self._is_own(name):
            super().__setattr__(name, value)
        else:
            setattr(self.module, name, value)

    def __delattr__(self, name: str) -> None:
        if self._is_own(name):
            super().__delattr__(name)
        else:
            delattr(self.module, name)

    def _is_own(self, name: str) -> bool:
        return name == "module" or name in self.__dict__ or hasattr(type(self), name)

    def __getitem__(self, key: Any) -> Any:
        return self.module[key]  # type: ignore[index]

    def __iter__(self) -> Iterator[Any]:
        return iter(self.module)  # type: ignore[call-overload]

    def __len__(self) -> int:
        return len(self.module)  # type: ignore[arg-type]

    def __bool__(self) -> bool:
        return bool(self.module)


def _stop_before_forward(module: nn.Module, inputs: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    with holding(floor()):
        say(f"fxdebug: stopped before {visible(type(module).__name__)}; see inputs, kwargs and module")
        breakpoint()
        return  # `c` runs the module; `up` leads to its caller


def _stop_before_backward(module: nn.Module, of: str, gradient: torch.Tensor) -> None:
    with holding(floor()):
        place = visible(f"{type(module).__name__}'s {of}")
        say(f"fxdebug: stopped in backward at {place}; see gradient and module")
        breakpoint()
        return  # `c` goes on with the backward pass


def _holds_nonfinite(value: object) -> bool:
    with contained("read a breakpoint's tensors"):
        return any(flag_of(local(leaf)) for _, leaf in leaves(value) if isinstance(leaf, torch.Tensor))
    return False


def _swap_prefix(key: str, old: str, new: str) -> str:
    return new + key.removeprefix(old) if key.startswith(old) else key


def _rename(entries: dict[str, Any], old: str, new: str) -> None:
    # All come out before any goes back in: the child may have a child named "module" of its own.
    moved = {key: entries.pop(key) for key in list(entries) if key.startswith(old)}
    entries.update((_swap_prefix(key, old, new), value) for key, value in moved.items())


def _save_as_bare(container: Breakpoint, state: dict[str, Any], prefix: str, metadata: object) -> None:
    _rename(state, prefix + _CHILD, prefix)
    # A checkpoint also lists each module's format version by path, and the bare model looks under its own.
    versions = module_versions(state)
    for path, version in list(versions.items()):
        if f"{path}.".startswith(prefix + _CHILD):
            versions[_swap_prefix(f"{path}.", prefix + _CHILD, prefix)[:-1]] = version


def _load_as_bare(container: Breakpoint, state: dict[str, Any], prefix: str, *rest: object) -> None:
    container._load_prefix = prefix
    _rename(state, prefix, prefix + _CHILD)


def _complain_as_bare(container: Breakpoint, missing_and_unexpected: tuple[list[str], list[str]]) -> None:
    prefix = container._load_prefix
    for keys in missing_and_unexpected:
        keys[:] = [_swap_prefix(key, prefix + _CHILD, prefix) for key in keys]
