"""One thing is changed in a random model, or in a real one, and `compare` must blame exactly that."""

import copy

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

import fxdebug
from tests import models
from tests.support import red

WIDTH = 16
# Each step, a changed one, and the op that is to be red.
STEPS = [
    (torch.tanh, torch.sigmoid, "sigmoid"),
    (F.gelu, lambda x: F.gelu(x, approximate="tanh"), "gelu"),
    (F.relu, lambda x: F.leaky_relu(x), "leaky_relu"),
    (F.silu, lambda x: F.silu(x) * 1.01, "mul"),
    (lambda x: x.softmax(-1) * 4, lambda x: x.softmax(1) * 4, "softmax"),
    (lambda x: F.layer_norm(x, [WIDTH]), lambda x: F.layer_norm(x, [WIDTH], eps=1e-3), "layer_norm"),
    (lambda x: x - x.mean(1, keepdim=True) / 2, lambda x: x - x.mean(1, keepdim=True) / 3, "div"),
    (lambda x: x.roll(1, 1), lambda x: x.roll(2, 1), "roll"),
    (lambda x: x.view(2, 4, 4, 4).mT.flatten(2), lambda x: x.view(2, 4, 4, 4).transpose(1, 2).flatten(2), "transpose"),
    (lambda x: x.clone().mul_(0.5), lambda x: x.clone().mul_(0.6), "mul"),
    (lambda x: F.dropout(x, 0.25), lambda x: F.dropout(x, 0.5), "dropout"),
    (
        lambda x: F.scaled_dot_product_attention(x, x, x),
        lambda x: F.scaled_dot_product_attention(x, x, x, scale=1),
        "scaled_dot_product_attention",
    ),
]
WEIGHTS = [lambda w: w.mul_(1.01), lambda w: w.copy_(w.T.clone()), nn.init.xavier_normal_, lambda w: w[3, 5].add_(0.2)]


class Block(nn.Module):
    def __init__(self, step, is_residual):
        super().__init__()
        self.mix, self.step, self.is_residual = nn.Linear(WIDTH, WIDTH), STEPS[step][0], is_residual
        nn.init.xavier_normal_(self.mix.weight)

    def forward(self, x):
        result = self.step(self.mix(x))
        return x + result if self.is_residual else result


plans = st.lists(st.tuples(st.integers(0, len(STEPS) - 1), st.booleans()), min_size=1, max_size=6)
seeds = st.integers(0, 999)


def twins(plan, seed, *, renames=False):
    torch.manual_seed(seed)
    reference = nn.Sequential(*(Block(*block) for block in plan))
    blocks = list(copy.deepcopy(reference))
    candidate = nn.Sequential(nn.Sequential(*blocks)) if renames else nn.Sequential(*blocks)
    return reference, candidate, blocks, (torch.randn(2, 4, WIDTH),)


@settings(max_examples=60)
@given(plans, seeds, st.integers(0, 5), st.none() | st.sampled_from(WEIGHTS), st.booleans())
def test_one_changed_op_or_weight_is_blamed_exactly(plan, seed, place, change, renames):
    reference, candidate, blocks, args = twins(plan, seed, renames=renames)
    place %= len(plan)
    _, changed, function = STEPS[plan[place][0]]
    if change is None:
        blocks[place].step = changed
    else:
        change(blocks[place].mix.weight.data)
    node, path = red(fxdebug.compare(reference, candidate, args)), f"{'0.' * renames}{place}"
    assert (node.target == f"{path}.mix.weight") if change else ((node.module, node.function) == (path, function))


@settings(max_examples=40)
@given(plans, seeds, st.sampled_from([torch.float32, torch.bfloat16, torch.float64]), st.booleans(), st.booleans())
def test_with_nothing_changed_nothing_is_found(plan, seed, dtype, renames, backward):
    reference, candidate, _, args = twins(plan, seed, renames=renames)
    assert fxdebug.compare(reference, candidate.to(dtype), args, backward=backward).failure is None


@pytest.mark.parametrize("name", models.NAMES)
def test_a_real_architecture(name):
    reference, args, kwargs = models.build(name, layers=2)

    def compared(change, **options):
        candidate = copy.deepcopy(reference)
        change(candidate)
        return fxdebug.compare(reference, candidate, args, kwargs, **options)

    assert compared(lambda model: None).comparison.error == 0  # in training, with its dropout
    reference.eval()
    assert compared(nn.Module.bfloat16).failure is None
    if name in ("gpt2", "llama", "bert", "vit"):
        assert compared(lambda model: model.set_attn_implementation("eager"), backward=True).failure is None
    weights = [path for path, weight in reference.named_parameters() if weight.ndim > 1]
    path = weights[len(weights) // 2]
    assert red(compared(lambda model: model.get_parameter(path).data.mul_(1.1))).target == path
    norms = [(path, key) for path, part in reference.named_modules() for key in vars(part) if "eps" in key]
    if name in ("bert", "llama", "resnet"):  # one for each kind of norm
        path, key = norms[len(norms) // 2]
        assert red(compared(lambda model: setattr(model.get_submodule(path), key, 1e-4))).module == path
