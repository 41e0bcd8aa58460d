"""See where and why a PyTorch model failed. The public names load lazily, so this imports no torch."""

from importlib import import_module as _import_module

TYPE_CHECKING = False
if TYPE_CHECKING:
    from fxdebug.calls.errors import NonFiniteError
    from fxdebug.capture.annotations import annotate, annotate_nodes
    from fxdebug.checking.checked import checked, set_debug, unchecked
    from fxdebug.checking.interpreter import Interpreter
    from fxdebug.checking.record import record
    from fxdebug.checking.watch import watch
    from fxdebug.comparing.compare import compare
    from fxdebug.passes.check import check_passes
    from fxdebug.probes.breakpoint import Breakpoint
    from fxdebug.probes.inspector import TensorInspector
    from fxdebug.probes.probe import Probe
    from fxdebug.report import Report, last_report, load
    from fxdebug.tracing.trace import trace
    from fxdebug.trackers.tensorboard import log_to_tensorboard
    from fxdebug.trackers.wandb import log_to_wandb
del TYPE_CHECKING

_HOMES = {
    "Breakpoint": "probes.breakpoint",
    "Interpreter": "checking.interpreter",
    "NonFiniteError": "calls.errors",
    "Probe": "probes.probe",
    "Report": "report",
    "TensorInspector": "probes.inspector",
    "annotate": "capture.annotations",
    "annotate_nodes": "capture.annotations",
    "check_passes": "passes.check",
    "checked": "checking.checked",
    "compare": "comparing.compare",
    "last_report": "report",
    "load": "report",
    "log_to_tensorboard": "trackers.tensorboard",
    "log_to_wandb": "trackers.wandb",
    "record": "checking.record",
    "set_debug": "checking.checked",
    "trace": "tracing.trace",
    "unchecked": "checking.checked",
    "watch": "checking.watch",
}

__all__ = [
    "Breakpoint",
    "Interpreter",
    "NonFiniteError",
    "Probe",
    "Report",
    "TensorInspector",
    "annotate",
    "annotate_nodes",
    "check_passes",
    "checked",
    "compare",
    "last_report",
    "load",
    "log_to_tensorboard",
    "log_to_wandb",
    "record",
    "set_debug",
    "trace",
    "unchecked",
    "watch",
]


def __getattr__(name: str) -> object:
    if name not in _HOMES:
        raise AttributeError(f"module 'fxdebug' has no attribute {name!r}")
    if _HOMES[name] not in ("report", "calls.errors"):
        _import_module("torch")  # first, since under `fxdebug run` that import goes on to import our modules
    value = globals()[name] = getattr(_import_module(f"fxdebug.{_HOMES[name]}"), name)
    return value


def __dir__() -> list[str]:
    return list(__all__)
