"""The models that are measured, each with a batch and a loss."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import transformers as hf
from torch import Tensor, nn

hf.logging.set_verbosity_error()


@dataclass
class Workload:
    model: nn.Module
    loss: Callable[[nn.Module], Tensor]

    def trainer(self) -> Callable[[], None]:
        """A function that runs one training step: forward, backward and SGD."""
        optimiser = torch.optim.SGD(self.model.parameters(), lr=1e-4)

        def step() -> None:
            optimiser.zero_grad()
            self.loss(self.model).backward()
            optimiser.step()

        return step


def mlp() -> Workload:
    model = nn.Sequential(*(layer for _ in range(8) for layer in (nn.Linear(64, 64), nn.ReLU())))
    x, target = torch.randn(32, 64), torch.randn(32, 64)
    return Workload(model, lambda model: nn.functional.mse_loss(model(x), target))


def gpt2(attention: str = "sdpa") -> Workload:
    config = hf.GPT2Config(n_layer=4, n_embd=256, n_head=4, vocab_size=8192, attn_implementation=attention)
    tokens = torch.randint(8192, (4, 128))
    return Workload(hf.GPT2LMHeadModel(config).train(), lambda model: model(tokens, labels=tokens).loss)


def _masked_attention(
    module: nn.Module, query: Tensor, key: Tensor, value: Tensor, mask: Any, dropout: float = 0.0, **_: Any
) -> tuple[Tensor, None]:
    steps = query.size(2)
    future = torch.ones(steps, steps, dtype=torch.bool).triu(1)
    scores = (query @ key.mT / query.size(-1) ** 0.5).masked_fill(future, -torch.inf)
    return (nn.functional.dropout(scores.softmax(-1), dropout) @ value).transpose(1, 2), None


def gpt2_masked() -> Workload:
    hf.AttentionInterface.register("masked_fill", _masked_attention)
    return gpt2("masked_fill")


def resnet18() -> Workload:
    sizes = {"depths": [2, 2, 2, 2], "hidden_sizes": [64, 128, 256, 512], "num_labels": 1000}
    model = hf.ResNetForImageClassification(hf.ResNetConfig(layer_type="basic", **sizes)).train()
    images, labels = torch.randn(8, 3, 64, 64), torch.randint(1000, (8,))
    return Workload(model, lambda model: model(images, labels=labels).loss)


WORKLOADS = {"MLP": mlp, "GPT-2": gpt2, "GPT-2, masked_fill(-inf)": gpt2_masked, "ResNet-18": resnet18}


def build(name: str) -> Workload:
    torch.manual_seed(0)
    return WORKLOADS[name]()
