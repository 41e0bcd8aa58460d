"""A stand-in accelerator: import this, then use the devices "sim:0" and "sim:1".

Its memory is the host's and its kernels are the CPU's, but torch treats it as it does a GPU. The first import builds
sim_device.cpp with g++, in under a minute. A pass on it is no claim about a GPU.

- Real: a device type that isn't `cpu`, two devices with a random stream each, generators of their own type, autograd's
  worker threads, and storage that can be freed.
- Imitated, after CUDA's sources and users' logs: late and sticky device-side asserts (or MPS's, which are raised once),
  graph capture, pinned memory, out-of-memory, and the error for mixed devices. Within `unfinished_work`, also streams
  and non-blocking copies that have to be waited for.
- Counted: kernel launches, host syncs, allocations and bytes. Launches only approximate CUDA's, a kernel's workspace
  takes no device memory, and a blocking copy from the host is a launch here but a sync there.
- Missing: real asynchrony, the reuse of memory across streams, autocast, sparse tensors, CUDA's numerics and timing,
  and NCCL.

Import it before the process's first backward pass, which is when autograd counts the devices. From then on "sim" is
torch's current accelerator, and that can't be undone. As on a machine with a GPU, CPU-only code then differs: a child
that is forked after a backward pass can't run one, `fully_shard` needs a CPU mesh and `init_process_group` a backend,
`pin_memory` pins, and Accelerate picks "sim", so a `Trainer` needs `use_cpu=True`.
"""

import contextlib
import ctypes
import fcntl
import hashlib
import subprocess
import sys
import types
from collections.abc import Iterator
from pathlib import Path
from typing import Literal

import torch

_DeviceLike = torch.device | str | int | None


def _build() -> str:
    source, home = Path(__file__).with_name("sim_device.cpp"), Path(torch.__file__).parent
    flags = ["-std=c++20", "-O1", "-shared", "-fPIC", "-w", f"-I{home}/include"]
    flags += [f"-L{home}/lib", "-lc10", "-ltorch_cpu", f"-Wl,-rpath,{home}/lib"]
    flags += [f"-I{sys.prefix}/include", f"-L{sys.prefix}/lib"]  # where conda keeps torch's headers and libraries
    key = hashlib.sha256(source.read_bytes() + repr((flags, torch.__version__)).encode()).hexdigest()[:16]
    library = source.parents[2] / "build" / "sim_device" / f"{key}.so"
    library.parent.mkdir(parents=True, exist_ok=True)
    with library.with_suffix(".lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)  # one process builds, and the others wait for it
        if not library.exists():
            partial = library.with_suffix(".partial")  # so that an interrupted build isn't taken for a library
            subprocess.run(["g++", source, "-o", partial, *flags], check=True)
            partial.replace(library)
    return str(library)


def _variable(name: str) -> ctypes.c_long:
    return ctypes.c_long.in_dll(_library, f"sim_{name}")


@contextlib.contextmanager
def counted() -> Iterator[dict[str, int]]:
    """Fills the dict, when the block ends, with its "launches", "syncs", "allocs" and more.

    "device_syncs" are those of the syncs that wait for every stream.
    "reseeds" counts how often a device's own generator had its state or seed set.
    "peak" is the highest number of live bytes above that at the block's start, on both devices together.
    """
    before = {name: _variable(name).value for name in ("launches", "syncs", "device_syncs", "allocs", "reseeds")}
    peak = _variable("peak")
    outer_peak = peak.value
    before["peak"] = peak.value = _variable("live").value
    counts: dict[str, int] = {}
    try:
        yield counts
    finally:
        counts |= {name: _variable(name).value - start for name, start in before.items()}
        peak.value = max(peak.value, outer_peak)


@contextlib.contextmanager
def memory_limit(n_bytes: int) -> Iterator[None]:
    """The two devices together have room for `n_bytes` more than is live now. Beyond it is `OutOfMemoryError`."""
    capacity = _variable("capacity")
    outer, inner = capacity.value, _variable("live").value + n_bytes
    capacity.value = inner if outer < 0 else min(outer, inner)
    try:
        yield
    finally:
        capacity.value = outer


@contextlib.contextmanager
def async_asserts(lag: int = 10**9, *, blas_text: bool = False, blocking: bool = False) -> Iterator[None]:
    """A bad index or probability raises nothing. The next sync, or the launch `lag` later, does, and all that follows.

    `blas_text` gives a product cuBLAS's message. `blocking` is CUDA_LAUNCH_BLOCKING=1.
    """
    _variable("lag").value, _variable("blas_text").value, _variable("blocking").value = lag, blas_text, blocking
    try:
        yield
    finally:
        _variable("lag").value = _variable("poison").value = -1
        _variable("blas_text").value = _variable("blocking").value = 0


@contextlib.contextmanager
def asserts_raised_once() -> Iterator[None]:
    """As on MPS: the next sync raises the kernel's own message as an `AcceleratorError`, and the device works on."""
    _variable("raises_once").value = 1
    try:
        with async_asserts():
            yield
    finally:
        _variable("raises_once").value = 0


@contextlib.contextmanager
def unfinished_work(reads_as: Literal["nan", "zero"]) -> Iterator[None]:
    """Floats read as garbage on a stream that hasn't waited for their writer, and in a copy that is on its way."""
    _variable("garbage").value = {"nan": 1, "zero": 2}[reads_as]
    try:
        yield
    finally:
        _variable("garbage").value = 0
        torch.ops.sim.finish()


@contextlib.contextmanager
def capturing() -> Iterator[None]:
    """As `torch.cuda.graph`: a sync raises, and spoils the capture."""
    _variable("capturing").value = 1
    try:
        yield
    finally:
        spoiled, _variable("capturing").value = _variable("capturing").value == 2, 0
    if spoiled:
        raise torch.AcceleratorError(
            "CUDA error: operation failed due to a previous error during capture\n"
            "CUDA kernel errors might be asynchronously reported at some other API call, so the stacktrace below might "
            "be incorrect.\nFor debugging consider passing CUDA_LAUNCH_BLOCKING=1\n"
            "Compile with `TORCH_USE_CUDA_DSA` to enable device-side assertions.\n"
        )


def _index(device: _DeviceLike) -> int:
    if isinstance(device, str):
        device = torch.device(device)
    index = device.index if isinstance(device, torch.device) else device
    return torch.accelerator.current_device_index() if index is None else index


def _seed_all(seed: int) -> None:
    for generator in _generators:
        generator.manual_seed(seed)


def _gru_cell(x, h, state, x_bias=None, h_bias=None):
    x_reset, x_update, x_new = (x if x_bias is None else x + x_bias).chunk(3, 1)
    h_reset, h_update, h_new = (h if h_bias is None else h + h_bias).chunk(3, 1)
    new = (x_new + (x_reset + h_reset).sigmoid() * h_new).tanh()
    return new + (x_update + h_update).sigmoid() * (state - new), state.new_empty(0)


def _lstm_cell(x, h, cell, x_bias=None, h_bias=None):
    admit, forget, new, emit = (x + h if x_bias is None else x + h + x_bias + h_bias).chunk(4, 1)
    cell = forget.sigmoid() * cell + admit.sigmoid() * new.tanh()
    return emit.sigmoid() * cell.tanh(), cell, cell.new_empty(0)


_path = _build()
torch.ops.load_library(_path)
_library = ctypes.CDLL(_path)
torch.utils.rename_privateuse1_backend("sim")
_generators = tuple(torch.Generator(f"sim:{number}").manual_seed(0) for number in range(2))
for _number, _generator in enumerate(_generators):
    torch.ops.sim.set_generator(_number, _generator)

_module = types.ModuleType("torch.sim")
vars(_module).update(
    _initialized=True,
    _is_in_bad_fork=lambda: False,
    is_available=lambda: True,
    is_initialized=lambda: True,
    is_current_stream_capturing=lambda: bool(_variable("capturing").value),
    device_count=lambda: len(_generators),
    current_device=torch.accelerator.current_device_index,
    device=lambda device: torch.accelerator.device_index(_index(device)),
    synchronize=lambda device=None: torch.accelerator.synchronize(_index(device)),
    default_generators=_generators,
    manual_seed_all=_seed_all,
    get_rng_state=lambda device="sim": _generators[_index(device)].get_state(),
    set_rng_state=lambda new_state, device="sim": _generators[_index(device)].set_state(new_state),
    get_amp_supported_dtype=lambda: [torch.float16, torch.bfloat16],
)
torch._register_device_module("sim", _module)

_aten = torch.library.Library("aten", "IMPL")  # off the CPU, RNNs call fused cells that have no CPU kernel
_aten.impl("_thnn_fused_gru_cell", _gru_cell, "AutogradPrivateUse1")
_aten.impl("_thnn_fused_lstm_cell", _lstm_cell, "AutogradPrivateUse1")
