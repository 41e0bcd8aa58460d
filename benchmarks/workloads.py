"""The models that are measured, each with one step of its loop."""

import random
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import transformers as hf
from torch import Tensor, nn
from torch.distributed.fsdp import fully_shard

hf.logging.set_verbosity_error()


@dataclass(frozen=True)
class Workload:
    models: list[nn.Module]
    step: Callable[[], object]


def build(make: Callable[[], Workload], device: str = "cpu") -> Workload:
    """The same weights and batch in every process. Only building has a default device, which slows each op."""
    torch.manual_seed(0)
    with torch.device(device):
        return make()


def training(model: nn.Module, loss: Callable[[], Tensor], kind: Callable[..., Any] = torch.optim.SGD) -> Workload:
    """A step is forward, backward and the update."""
    optimiser = kind(model.parameters(), lr=1e-4)

    def step() -> None:
        optimiser.zero_grad()
        loss().backward()
        optimiser.step()

    return Workload([model], step)


def linear() -> Workload:
    model, x, target = nn.Linear(8, 8), torch.randn(4, 8), torch.randn(4, 8)
    return training(model, lambda: nn.functional.mse_loss(model(x), target))


def mlp(*, trains: bool = True) -> Workload:
    model = nn.Sequential(*(layer for _ in range(8) for layer in (nn.Linear(64, 64), nn.ReLU())))
    x, target = torch.randn(32, 64), torch.randn(32, 64)

    def loss() -> Tensor:
        return nn.functional.mse_loss(model(x), target)

    return training(model, loss) if trains else Workload([model], loss)


def hooked_mlp() -> Workload:
    """Each layer logs the norm of its output, and each weight's gradient is clipped."""
    workload, norms = mlp(), {}
    for layer in workload.models[0][::2]:
        layer.register_forward_hook(lambda layer, _, output: norms.update({layer: output.detach().norm()}))
        layer.weight.register_hook(lambda gradient: gradient.clamp(-1, 1))
    return workload


def gpt2(attention: str = "sdpa", *, is_sharded: bool = False) -> Workload:
    config = hf.GPT2Config(n_layer=4, n_embd=256, n_head=4, vocab_size=8192, attn_implementation=attention)
    model, tokens = hf.GPT2LMHeadModel(config).train(), torch.randint(8192, (4, 128))
    if is_sharded:
        for unit in (*model.transformer.h, model):
            fully_shard(unit)
    return training(model, lambda: model(tokens, labels=tokens).loss)


def sharded_gpt2() -> Workload:
    return gpt2(is_sharded=True)


def _masked_attention(
    module: nn.Module, query: Tensor, key: Tensor, value: Tensor, mask: Any, dropout: float = 0.0, **_: Any
) -> tuple[Tensor, None]:
    steps = query.size(2)
    future = torch.ones(steps, steps, dtype=torch.bool, device=query.device).triu(1)
    scores = (query @ key.mT / query.size(-1) ** 0.5).masked_fill(future, -torch.inf)
    return (nn.functional.dropout(scores.softmax(-1), dropout) @ value).transpose(1, 2), None


def gpt2_masked() -> Workload:
    hf.AttentionInterface.register("masked_fill", _masked_attention)
    return gpt2("masked_fill")


def gpt2_small() -> Workload:
    # The same GELU as one op. Written out, it keeps 4 GB more, and five contestants wouldn't fit on one GPU.
    config = hf.GPT2Config(n_layer=12, n_embd=768, n_head=12, activation_function="gelu_pytorch_tanh")
    model, tokens = hf.GPT2LMHeadModel(config).train(), torch.randint(config.vocab_size, (8, 1024))

    def loss() -> Tensor:
        with torch.autocast(tokens.device.type, torch.bfloat16):
            return model(tokens, labels=tokens, use_cache=False).loss

    return training(model, loss, torch.optim.AdamW)


def resnet18(batch: int = 8, side: int = 64) -> Workload:
    sizes = {"depths": [2, 2, 2, 2], "hidden_sizes": [64, 128, 256, 512], "num_labels": 1000}
    model = hf.ResNetForImageClassification(hf.ResNetConfig(layer_type="basic", **sizes)).train()
    images, labels = torch.randn(batch, 3, side, side), torch.randint(1000, (batch,))
    return training(model, lambda: model(images, labels=labels).loss)


def llama(width: int, vocabulary: int) -> nn.Module:
    sizes = {"hidden_size": width, "intermediate_size": 2 * width, "vocab_size": vocabulary}
    return hf.LlamaForCausalLM(hf.LlamaConfig(num_hidden_layers=8, num_attention_heads=4, **sizes))


def generate() -> Workload:
    """A step is 32 new tokens."""
    model, prompt = llama(256, 8192).eval(), torch.randint(8192, (1, 8))
    return Workload([model], lambda: model.generate(prompt, max_new_tokens=32, min_new_tokens=32, do_sample=False))


def policy_gradient() -> Workload:
    """A step is an episode of 100 states and its update. The task is to keep a drifting point at the origin."""
    actor, critic = (
        nn.Sequential(nn.Linear(4, 64), nn.Tanh(), nn.Linear(64, 64), nn.Tanh(), nn.Linear(64, outputs))
        for outputs in (4, 1)
    )
    log_std, drift = nn.Parameter(torch.zeros(4)), random.Random(0)
    optimiser, device = torch.optim.Adam([*actor.parameters(), *critic.parameters(), log_std], 3e-4), log_std.device

    def episode() -> None:
        point, log_probs, values, returns = [0.0] * 4, [], [], []
        for _ in range(100):
            state = torch.tensor(point, device=device)
            policy = torch.distributions.Normal(actor(state), log_std.exp())
            action = policy.sample()
            log_probs.append(policy.log_prob(action).sum())
            values.append(critic(state))
            point = [0.9 * x + 0.1 * push + drift.gauss(0, 0.1) for x, push in zip(point, action.tolist(), strict=True)]
            returns.append(-sum(x * x for x in point))
        for index in reversed(range(len(returns) - 1)):
            returns[index] += 0.9 * returns[index + 1]
        advantage = torch.tensor(returns, device=device) - torch.cat(values)
        loss = -(torch.stack(log_probs) * advantage.detach()).mean() + advantage.square().mean()
        optimiser.zero_grad()
        loss.backward()
        optimiser.step()

    return Workload([actor, critic], episode)
