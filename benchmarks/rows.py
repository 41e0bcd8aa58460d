"""The rows of the timing tables: what runs, for how long, and against whom."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from benchmarks import workloads
from benchmarks.contestants import FIRST_STEPS

_OURS = ("plain", "control", "floor", "run-floor", "default", "trace", "guard", "run")


@dataclass(frozen=True)
class Row:
    title: str
    make: Callable[[], workloads.Workload]
    steps: int  # at least one period of the samples in a row that trains, so that they have their true share
    first_steps: int = FIRST_STEPS  # untimed
    contestants: tuple[str, ...] = (*_OURS, "detect_anomaly", "DebugUnderflowOverflow")
    seconds: float = math.inf  # after this long the row ends, with the steps that it has had
    ranks: int = 1  # the processes of each contestant


CPU = {
    "mlp": Row("MLP", workloads.mlp, 1000),
    "gpt2": Row("GPT-2", workloads.gpt2, 200),
    "gpt2-masked": Row("GPT-2, masked_fill(-inf)", workloads.gpt2_masked, 200, contestants=_OURS),
    "resnet": Row("ResNet-18", workloads.resnet18, 200),
    "generate": Row(
        "generate, 32 tokens", workloads.generate, 25, first_steps=2, contestants=(*_OURS, "detect_anomaly")
    ),
    "policy": Row(
        "Policy gradient, an episode",
        workloads.policy_gradient,
        200,
        first_steps=2,
        contestants=(*_OURS, "watch", "detect_anomaly"),
    ),
    "linear": Row("Linear(8, 8)", workloads.linear, 5000),
    "hooks": Row("MLP with hooks", workloads.hooked_mlp, 1000, contestants=(*_OURS, "detect_anomaly")),
    "fsdp": Row(
        "GPT-2 under FSDP2, two gloo ranks",
        workloads.sharded_gpt2,
        200,
        contestants=("plain", "default", "trace", "run", "detect_anomaly"),
        ranks=2,
    ),
}

# Every contestant holds a row's memory at the same time, and GPT-2 small should take about 11 GB for each.
_on_a_gpu = partial(Row, contestants=("plain", "default", "trace", "run", "detect_anomaly"))
GPU = {
    "mlp": _on_a_gpu("MLP", workloads.mlp, 300, seconds=8),
    "generate": _on_a_gpu("generate, 32 tokens", workloads.generate, 25, first_steps=2, seconds=15),
    "resnet": _on_a_gpu("ResNet-18, 128 × 224²", partial(workloads.resnet18, 128, 224), 100, seconds=20),
    "gpt2": _on_a_gpu("GPT-2 small, 8 × 1024", workloads.gpt2_small, 100, seconds=45),
}
