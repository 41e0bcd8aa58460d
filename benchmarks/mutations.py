"""How often `compare` finds one changed op in a real model, and whether it ever faults a right copy."""

import copy
import random
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
import transformers as hf
from torch import Tensor, fx, nn

import fxdebug

aten = torch.ops.aten

_MUTATIONS = 100
_ROUNDING = 1e-7  # of the output in float64. These models cast to float32 inside.
_TEXT = {"vocab_size": 128, "hidden_size": 64, "intermediate_size": 128, "num_attention_heads": 4}


class Logits(nn.Module):
    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, batch: Tensor) -> Tensor:
        return self.model(batch).logits


def _build(name: str, dtype: torch.dtype) -> tuple[nn.Module, Tensor]:
    """Norms and biases are moved off their first values, at which a wrong use of one would change nothing."""
    torch.manual_seed(0)
    batch = torch.randint(128, (2, 16))
    if name == "Llama":
        model: nn.Module = hf.LlamaForCausalLM(
            hf.LlamaConfig(num_hidden_layers=3, num_key_value_heads=2, use_cache=False, **_TEXT)
        )
    elif name == "GPT-2":
        sizes = {"vocab_size": 128, "n_embd": 64, "n_layer": 3, "n_head": 4, "bos_token_id": 1, "eos_token_id": 2}
        model = hf.GPT2LMHeadModel(hf.GPT2Config(use_cache=False, **sizes))
    elif name == "BERT":
        model = hf.BertForMaskedLM(hf.BertConfig(num_hidden_layers=3, **_TEXT))
    else:
        sizes = {"embedding_size": 16, "hidden_sizes": [16, 32, 32], "depths": [1, 2, 1], "num_labels": 10}
        model = hf.ResNetForImageClassification(hf.ResNetConfig(layer_type="basic", **sizes))
        batch = torch.randn(4, 3, 32, 32).to(dtype)
    for path, tensor in model.state_dict().items():
        if tensor.ndim == 1 and tensor.is_floating_point() and "inv_freq" not in path:
            tensor.add_(0.2 * torch.rand_like(tensor) - 0.1)
    return Logits(model).eval().to(dtype), batch


# Each mutation edits one node, and returns the nodes that may rightly be red.
Mutation = Callable[[fx.Node], list[fx.Node]]


def _call(target: Any) -> Mutation:
    def mutate(node: fx.Node) -> list[fx.Node]:
        node.target, node.kwargs = target, {}
        return [node]

    return mutate


def _argument(position: int, change: Callable[[Any], Any]) -> Mutation:
    def mutate(node: fx.Node) -> list[fx.Node]:
        given = node.args[position] if position < len(node.args) else None
        node.args = (*node.args[:position], change(given), *node.args[position + 1 :])
        return [node]

    return mutate


def _keyword(**changes: Any) -> Mutation:
    def mutate(node: fx.Node) -> list[fx.Node]:
        node.kwargs = dict(node.kwargs) | changes
        return [node]

    return mutate


def _followed_by(make: Callable[[fx.Graph, fx.Node], fx.Node]) -> Mutation:
    def mutate(node: fx.Node) -> list[fx.Node]:
        users = list(node.users)
        with node.graph.inserting_after(node):
            added = make(node.graph, node)
        for user in users:
            user.replace_input_with(node, added)
        return [added]

    return mutate


def _left_out(node: fx.Node) -> list[fx.Node]:
    """The node is gone, so the right op is one that computes from what it should have got."""
    users = list(node.users)
    node.replace_all_uses_with(node.args[0])
    node.graph.erase_node(node)
    for user in users:
        if user.target.__name__.split(".")[0] in ("view", "reshape", "to", "dropout", "flatten", "unsqueeze"):
            users += [later for later in user.users if later.op != "output"]
    return users


_SCALED = _followed_by(lambda graph, node: graph.call_function(aten.mul.Tensor, (node, 1.02)))
_ROLLED = _followed_by(lambda graph, node: graph.call_function(aten.roll.default, (node, [1], [-1])))
_ZEROED = _followed_by(lambda graph, node: graph.call_function(_without_the_last_column, (node,)))
_LARGER = _argument(1, lambda number: number * 1.05 if isinstance(number, float) else number)


def _without_the_last_column(values: Tensor) -> Tensor:
    return values.index_fill(-1, torch.tensor([values.shape[-1] - 1]), 0)


_BY_OP: dict[str, list[Mutation]] = {
    "gelu": [_call(aten.silu.default), _call(aten.relu.default), _keyword(approximate="tanh"), _left_out],
    "silu": [_call(aten.gelu.default), _call(aten.hardswish.default), _call(aten.mish.default), _left_out],
    "relu": [_call(aten.leaky_relu.default), _call(aten.gelu.default), _left_out],
    "tanh": [_call(aten.erf.default), _call(aten.sigmoid.default), _left_out],
    "cos": [_call(aten.sin.default)],
    "sin": [_call(aten.tanh.default)],
    "neg": [_call(aten.abs.default), _left_out],
    "rsqrt": [_call(aten.reciprocal.default)],
    "pow": [_argument(1, lambda power: power + 2)],
    "mean": [_call(aten.sum.dim_IntList), _call(aten.amax.default)],
    "add": [_call(aten.sub.Tensor), _argument(1, lambda other: other * 10 if isinstance(other, float) else other)],
    "add_": [_call(aten.sub_.Tensor), _keyword(alpha=0.98)],
    "mul": [_LARGER, _call(aten.add.Tensor)],
    "cat": [_argument(0, lambda tensors: tensors[::-1])],
    "linear": [_argument(2, lambda bias: None), _SCALED, _ZEROED, _ROLLED],
    "addmm": [_keyword(beta=0), _keyword(alpha=1.02), _ZEROED],
    "conv2d": [_SCALED, _ZEROED, _ROLLED],
    "embedding": [_SCALED, _ZEROED],
    "layer_norm": [_argument(4, lambda eps: 1e-3), _argument(4, lambda eps: 1e-6), _argument(3, lambda bias: None)],
    "batch_norm": [_argument(7, lambda eps: 1e-3), _argument(2, lambda bias: None), _left_out],
    "max_pool2d": [_call(aten.avg_pool2d.default)],
    "scaled_dot_product_attention": [_keyword(scale=1 / 16), _keyword(scale=0.26), _SCALED],
}


class Subject(NamedTuple):
    model: nn.Module
    batch: Tensor
    program: torch.export.ExportedProgram


def _subject(name: str, dtype: torch.dtype) -> Subject:
    model, batch = _build(name, dtype)
    return Subject(model, batch, torch.export.export(model, (batch,)))


def _sites(graph: fx.Graph) -> dict[tuple[str, int], fx.Node]:
    """The floating ops that can be mutated, each by its name and its rank among those of that name."""
    sites, seen = {}, Counter[str]()
    for node in graph.nodes:
        function = getattr(node.target, "__name__", "").split(".")[0]
        if function in _BY_OP and node.meta["val"].is_floating_point():
            sites[function, seen[function]] = node
            seen[function] += 1
    return sites


def _mutant(subject: Subject, site: tuple[str, int], mutation: Mutation) -> tuple[nn.Module, list[str]]:
    module = subject.program.module()
    right = mutation(_sites(module.graph)[site])
    module.recompile()
    return module, [node.name for node in right]


def _draw(wide: dict[str, Subject]) -> Iterator[tuple[str, tuple[str, int], Mutation]]:
    """Different mutations that run, and that change the output in float64. The models take turns."""
    generator, left = random.Random(0), {}
    for name, subject in wide.items():
        sites = _sites(subject.program.module().graph)
        left[name] = [(site, mutation) for site in sites for mutation in _BY_OP[site[0]]]
        generator.shuffle(left[name])
    while True:
        for name, subject in wide.items():
            expected = subject.model(subject.batch)
            while True:
                site, mutation = left[name].pop()
                try:
                    got = _mutant(subject, site, mutation)[0](subject.batch)
                except RuntimeError:
                    continue
                if got.shape == expected.shape and _ROUNDING < (got - expected).norm() / expected.norm() < torch.inf:
                    yield name, site, mutation
                    break


def _false_alarms(names: Sequence[str], dtype: torch.dtype) -> Iterator[bool]:
    for name in names:
        torch.compiler.reset()  # past its limit of recompiles, Dynamo would run the model eagerly
        model, batch = _build(name, dtype)
        others = [_build(name, other)[0] for other in (torch.float64, torch.float32, torch.bfloat16, torch.float16)]
        exported, compiled = torch.export.export(model, (batch,)), torch.compile(copy.deepcopy(model))
        for candidate in (*others, exported, compiled):
            for backward in (False, True):
                yield fxdebug.compare(model, candidate, (batch,), backward=backward).failure is not None


def table(mutations: int = _MUTATIONS) -> Iterator[Sequence[str]]:
    yield "Both sides in", "Mutations", "Found", "At the right op", "Right copies", "Called a mismatch"
    names = ("Llama", "GPT-2", "BERT", "ResNet")
    drawn = _draw({name: _subject(name, torch.float64) for name in names})
    chosen = [next(drawn) for _ in range(mutations)]
    for dtype in (torch.float32, torch.bfloat16):
        subjects = {name: _subject(name, dtype) for name in names}
        found = placed = 0
        for name, site, mutation in chosen:
            subject = subjects[name]
            mutant, right = _mutant(subject, site, mutation)
            failure = fxdebug.compare(subject.model, mutant, (subject.batch,)).failure
            found += failure is not None
            placed += failure is not None and failure.node in right
        alarms = list(_false_alarms(names, dtype))
        yield str(dtype).removeprefix("torch."), *map(str, (mutations, found, placed, len(alarms), sum(alarms)))
