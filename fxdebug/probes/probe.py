"""`Probe`: an identity module that reports what passes through it, forward and backward."""

import copy
import functools
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import torch
from torch import nn

from fxdebug.capture.annotations import mark_probe
from fxdebug.capture.context import is_replay, thread, unrecorded
from fxdebug.compat import in_backward
from fxdebug.console import say
from fxdebug.files import report_folder
from fxdebug.probes.compiling import eager, is_exporting
from fxdebug.probes.gradient_hooks import on_gradient
from fxdebug.probes.listing import list_values
from fxdebug.safety.faults import contained, warn
from fxdebug.safety.interrupts import holding
from fxdebug.tensors.arrays import flag_of, has_values, short_form, statistics
from fxdebug.tensors.containers import leaves_and_held_tensors
from fxdebug.tensors.reading import local
from fxdebug.text import visible

Value = TypeVar("Value")

_counting = threading.RLock()


class Probe(nn.Module):
    """Returns its input, and prints a line for each tensor in it (`FW`) and for each gradient (`BW`).

    `print` adds the values. `plot` draws them into the report folder. `log` gets a dict for each line:
    `name`, `direction`, `step`, `min`, `max`, `mean`, `std` and the counts `nan` and `inf`. `reduce` turns
    the tensor into a number of your choice, which joins the line and the dict as `value`.

    A `BW` line has the step of its forward, or the latest for a leaf and under reentrant checkpointing. It shows the
    tensor's whole gradient, with what arrives by a path around the probe. A complex tensor is summed up by its
    magnitude, and a DTensor by this rank's shard. A checkpoint's recomputation and a replay are no visits.
    """

    def __init__(
        self,
        name: str,
        print: bool = False,
        plot: bool = False,
        *,
        log: Callable[[dict[str, Any]], object] | None = None,
        reduce: Callable[[torch.Tensor], Any] | None = None,
    ) -> None:
        super().__init__()
        if not isinstance(name, str):
            raise TypeError(f"a Probe's name must be a string, not {type(name).__name__}")
        for option, function in (("log", log), ("reduce", reduce)):
            if function is not None and not callable(function):
                raise TypeError(f"{option} must be a function, not {type(function).__name__}")
        self.name = name
        self._print, self._plot, self._log, self._reduce = print, plot, log, reduce
        self._step = 0

    def forward(self, value: Value) -> Value:
        if is_exporting():
            return value
        if isinstance(value, torch.fx.Proxy):
            tracer: Any = value.tracer
            name = None if self.name in ("", "self") else self.name  # fx would let a node shadow `self`
            return tracer.create_proxy("call_module", tracer.path_of_module(self), (value,), {}, name=name)
        eager(self._visit)(value)
        return value

    def extra_repr(self) -> str:
        return repr(self.name)

    def __deepcopy__(self, memo: dict[int, Any]) -> "Probe":
        """Copy all but the logger, which may hold an open file."""
        twin = memo[id(self)] = type(self).__new__(type(self))
        state = copy.deepcopy(self.__dict__ | {"_log": None}, memo)
        twin.__setstate__(state | {"_log": self._log})
        return twin

    def _visit(self, value: object) -> None:
        mark_probe(self.name, value)
        if is_replay():
            return
        # A reentrant checkpoint builds its graph only in the second run, so that run is hooked too.
        first_run = not in_backward()
        with holding(_counting):
            if first_run:
                self._step += 1
            step = self._step
        folder = report_folder(thread.out_dir)
        for path, leaf in leaves_and_held_tensors(value):
            report = functools.partial(self._report, self.name + path, step, folder)
            if first_run:
                report("FW", leaf)
            if isinstance(leaf, torch.Tensor) and torch.is_grad_enabled():
                with contained("watch a probe's gradient"):
                    on_gradient(leaf, self, functools.partial(report, "BW"))

    def _report(self, name: str, step: int, folder: Path, direction: str, leaf: object) -> None:
        head = f"{visible(name)} {direction}"
        if not isinstance(leaf, torch.Tensor):
            with contained("print a probe's line"):
                say(f"{head} {visible(type(leaf).__name__)}, step {step}")
            return
        with unrecorded():
            tensor = local(leaf)
            # The user's own functions run outside the guard: their errors are theirs to see.
            chosen = {} if self._reduce is None else {"value": _number(self._reduce(tensor.clone()))}
            measured = None
            with contained("read a probe's tensor"):
                measured = None if self._log is None else statistics(tensor)
                flag = (flag_of(tensor) or "finite") if has_values(tensor) else "meta"
                line = f"{head} {short_form(tensor)} {flag}, step {step}"
                if chosen:
                    line += f", value {_brief(chosen['value'])}"
                say(f"{line}\n{list_values(tensor)}" if self._print else line)
            if self._plot:
                with contained("plot a probe's tensor"):
                    self._draw(tensor, name, direction, step, folder)
            if self._log is not None and measured is not None:
                self._log({"name": name, "direction": direction, "step": step, **measured, **chosen})

    def _draw(self, tensor: torch.Tensor, name: str, direction: str, step: int, folder: Path) -> None:
        try:
            from fxdebug.probes.plots import plot
        except ImportError:
            self._plot = False
            warn(f"needs matplotlib to plot probe {self.name!r}: pip install matplotlib")
        else:
            plot(tensor, name, direction, step, folder)


def _number(result: object) -> object:
    return result.item() if isinstance(result, torch.Tensor) and result.numel() == 1 else result


def _brief(number: object) -> str:
    return f"{number:.6g}" if isinstance(number, float) else visible(str(number))
