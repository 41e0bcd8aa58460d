"""How recording and reporting grow with the size of a call, and what importing costs."""

import contextlib
import io
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence

import torch
import transformers as hf
from torch import Tensor, nn

import fxdebug

_REPEATS = 5


class Unrolled(nn.Module):
    """A flat run of ops. It notes the time at which it fails, if it is asked to."""

    failed_at = 0.0

    def forward(self, x: Tensor, ops: int, fails: bool = False) -> Tensor:
        for _ in range(ops // 2):
            x = torch.tanh(x * 1.01)
        self.failed_at = time.perf_counter()
        return x @ x if fails else x


def _seconds(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def _fresh(code: str) -> float:
    return float(subprocess.run([sys.executable, "-c", code], check=True, capture_output=True, text=True).stdout)


def _import_seconds(module: str) -> float:
    code = f"import time; start = time.perf_counter(); import {module}; print(time.perf_counter() - start)"
    return statistics.median(_fresh(code) for _ in range(_REPEATS))


def _step_seconds_per_op(model: nn.Module, ops: int) -> float:
    x, calls = torch.ones(4, 8, requires_grad=True), 100_000 // ops
    return _seconds(lambda: [model(x, ops).sum().backward() for _ in range(calls)]) / (ops * calls)


def _seconds_to_saved(model: nn.Module, clock: Unrolled, *args: object) -> float:
    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stderr(io.StringIO()):
        with contextlib.suppress(RuntimeError):
            fxdebug.checked(model, out_dir=folder)(*args)
        return time.perf_counter() - clock.failed_at


def first_llama_failure() -> float:
    """The first failure of a process, so the time includes importing everything that draws."""
    sizes = {"vocab_size": 64, "hidden_size": 16, "intermediate_size": 32, "num_attention_heads": 2}
    model, clock = hf.LlamaForCausalLM(hf.LlamaConfig(num_hidden_layers=32, **sizes)), Unrolled()
    broken = model.model.layers[31].mlp.down_proj = nn.Linear(33, 16)
    broken.register_forward_pre_hook(lambda *_: setattr(clock, "failed_at", time.perf_counter()))
    return _seconds_to_saved(model, clock, torch.randint(64, (2, 8)))


def table() -> Iterator[Sequence[str]]:
    yield ["Scaling: medians", "ratio", "of"]
    plain, checked = Unrolled(), fxdebug.checked(Unrolled(), mode="trace")
    rounds = [
        [_step_seconds_per_op(m, ops) for m in (checked, plain) for ops in (100_000, 1000)] for _ in range(_REPEATS)
    ]
    large, small, plain_large, plain_small = map(statistics.median, zip(*rounds, strict=True))
    yield [
        "Time per op, 100,000 ops / 1,000 ops",
        f"{large / small:.2f}",
        f"{large * 1e6:.1f} / {small * 1e6:.1f} µs",
    ]
    yield [
        "The same, plain",
        f"{plain_large / plain_small:.2f}",
        f"{plain_large * 1e6:.1f} / {plain_small * 1e6:.1f} µs",
    ]

    x = torch.ones(4, 8)
    _seconds_to_saved(checked, checked, x, 10, True)  # imports what draws
    rounds = [[_seconds_to_saved(checked, checked, x, nodes, True) for nodes in (100_000, 5000)] for _ in range(3)]
    large, small = map(statistics.median, zip(*rounds, strict=True))
    yield [
        "Exception to files saved, 100,000 nodes / 5,000",
        f"{large / small:.1f}",
        f"{large:.2f} / {small:.2f} s",
    ]

    torch_import, own_import = _import_seconds("torch"), _import_seconds("fxdebug")
    code = "from benchmarks.scaling import first_llama_failure as f; print(f())"
    llama = statistics.median(_fresh(code) for _ in range(3))
    yield [
        "Exception to files saved, 32-layer Llama / import torch",
        f"{llama / torch_import:.2f}",
        f"{llama:.2f} / {torch_import:.2f} s",
    ]
    yield [
        "import fxdebug / import torch",
        f"{own_import / torch_import:.4f}",
        f"{own_import * 1000:.1f} ms / {torch_import:.2f} s",
    ]
