"""Every use of the private API of torch.distributed, but for FSDP's."""

import functools
import json
import sys
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from fxdebug.compat import hide_from_dynamo
from fxdebug.safety.interrupts import suppress

_C: Any = torch._C
_GLOO_RECORD = "_dump_fr_trace_json"
# Torch's custom Functions that run no collective, or only `collectives_of_dtensors`
WITHOUT_HIDDEN_COLLECTIVES = frozenset(
    {
        "_DDPSink",
        "BackwardHookFunction",
        "RegisterPostBackwardFunction",
        "Redistribute",
        "_FromTorchTensor",
        "_ToTorchTensor",
    }
)


def running_ddp() -> Any:
    """The DistributedDataParallel whose forward is running, or None."""
    return nn.parallel.DistributedDataParallel._active_ddp_module


def reduced_parameters(ddp: Any) -> list[Tensor]:
    """The parameters whose gradients a DDP makes the same on all ranks. With a comm hook or `Join` it may not."""
    if ddp._comm_hooks or ddp._join_config.enable:
        return []
    return [parameter for parameter in ddp._module_parameters if parameter.requires_grad]


def default_store() -> Any:
    """The key-value store through which the ranks found each other."""
    return torch.distributed.distributed_c10d._get_default_store()


def meeting_place() -> tuple[str, str]:
    """The host and the port of the ranks' store, or else its file. It asks nothing of the store."""
    store = default_store()
    while hasattr(store, "underlying_store"):
        store = store.underlying_store
    return getattr(store, "host", ""), str(getattr(store, "port", "") or getattr(store, "path", ""))


def collectives_begun() -> int | None:
    """How many this rank has begun. Without the Flight Recorder, only those of the default group count."""
    groups = [status for record in _flight_records().values() for status in record.get("pg_status", {}).values()]
    if groups:
        return sum(max(int(status["last_enqueued_collective"]), 0) for status in groups)
    with suppress(RuntimeError):  # from a backend that doesn't count
        return torch.distributed.group.WORLD._get_sequence_number_for_group()  # type: ignore[union-attr]
    return None


def has_an_unfinished_collective() -> bool | None:
    """None where the Flight Recorder is off."""
    statuses = {name: record.get("pg_status", {}).values() for name, record in _flight_records().items()}
    if not any(statuses.values()):
        return None
    behind = {
        name
        for name, groups in statuses.items()
        for status in groups
        if int(status["last_enqueued_collective"]) > max(int(status["last_completed_collective"]), 0)
    }
    if behind == {_GLOO_RECORD}:  # its threads finish in any order, so the last that has may not be the latest
        entries = json.loads(getattr(_C._distributed_c10d, _GLOO_RECORD)(includeCollectives=True)).get("entries", ())
        return not all(entry["retired"] for entry in entries if not entry["is_p2p"])
    return bool(behind)


def _flight_records() -> dict[str, Any]:
    """The state of each process group, as the Flight Recorders of gloo and of NCCL have it. It asks no device."""
    dumps = {name: getattr(_C._distributed_c10d, name, None) for name in (_GLOO_RECORD, "_dump_nccl_trace_json")}
    return {name: json.loads(dump(includeCollectives=False)) for name, dump in dumps.items() if dump is not None}


def has_imported_dtensor() -> bool:
    return "torch.distributed.tensor" in sys.modules


def is_a_dtensor(kind: type) -> bool:
    return has_imported_dtensor() and issubclass(kind, sys.modules["torch.distributed.tensor"].DTensor)


def collectives_of_dtensors() -> list[Any]:
    """Those with which a DTensor is redistributed. Each takes one tensor, and returns a new one."""
    names = "all_reduce", "all_gather_into_tensor", "reduce_scatter_tensor", "all_to_all_single"
    functional = [getattr(torch.ops._c10d_functional, name).default for name in names]
    return [*functional, torch.ops._dtensor.shard_dim_alltoall.default]


def is_a_collective(operator: Any) -> bool:
    """Whether the op has other ranks take part. To wait for a result, or to wrap one, doesn't."""
    name = str(operator.name())
    return ("c10d" in name or "alltoall" in name) and not name.endswith(("wait_tensor", "_wrap_tensor_autograd"))


def wait_for_result(result: Tensor) -> None:
    """Let what follows wait for a functional collective. With NCCL only the stream does, and not the host."""
    torch.ops._c10d_functional.wait_tensor(result)


def put_above(operator: Any, kernel: Callable[[Any, Callable[[], Any], Tensor], Any]) -> Any:
    """Hand an op's calls to `kernel`, with the op, what makes the real call, and the first operand."""
    key = _C.DispatchKey.BackendSelect

    def call(keys: Any, *args: Any, **kwargs: Any) -> Any:
        below = keys & _C._dispatch_keyset_full_after(key)
        return kernel(operator, functools.partial(operator.redispatch, below, *args, **kwargs), args[0])

    hide_from_dynamo(call, callees_too=True)
    library = torch.library.Library(operator.namespace, "IMPL")
    library.impl(operator, call, key.name, with_keyset=True)
    return library


def take_away(library: Any) -> None:
    library._destroy()
