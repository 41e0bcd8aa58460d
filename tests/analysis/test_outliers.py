"""One layer of many has a wrong size, and gets the blame. Layers that rightly differ get none."""

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import fxdebug
from tests.analysis.asking import Holder, hints, ids, x

ODD = "is the odd one out"


class Transposed(nn.Module):
    """A linear layer that stores its weight as [in,out], as GPT-2's do."""

    def __init__(self, inputs, outputs):
        super().__init__()
        self.weight, self.bias = nn.Parameter(x(inputs, outputs)), nn.Parameter(x(outputs))

    def forward(self, a):
        return torch.addmm(self.bias, a.flatten(0, 1), self.weight).view(*a.shape[:2], -1)


class Scale(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.weight = nn.Parameter(x(width))

    def forward(self, a):
        return a * (1 + self.weight.float())


def expanded(heads):
    return heads[:, :, None].expand(-1, -1, 2, -1, -1).reshape(len(heads), -1, *heads.shape[2:])


def by_hand(query, key, value):
    return (query @ expanded(key).mT).softmax(-1) @ expanded(value)


def interleaved(query, key, value):
    return F.scaled_dot_product_attention(query, key.repeat_interleave(2, 1), value.repeat_interleave(2, 1))


def grouped(query, key, value):
    return F.scaled_dot_product_attention(query, key, value, enable_gqa=True)


def rotated(heads):
    return heads * x(5, 4) + torch.cat([-heads[..., 2:], heads[..., :2]], -1) * x(5, 4)


class Block(nn.Module):
    """Four query heads of 4, and two heads of keys and values."""

    def __init__(self, attend):
        super().__init__()
        self.attend, self.norm, self.scale = attend, nn.LayerNorm(16), Scale(16)
        self.q, self.k, self.v, self.o = (nn.Linear(16, width) for width in (16, 8, 8, 16))
        self.up, self.down = Transposed(16, 32), Transposed(32, 16)

    def forward(self, a):
        normed = self.norm(a)
        query, key, value = (layer(normed).view(2, 5, -1, 4).transpose(1, 2) for layer in (self.q, self.k, self.v))
        key, value = (torch.cat([torch.tensor([]), new], -2) for new in (rotated(key), value))
        a = a + self.o(self.attend(rotated(query), key, value).transpose(1, 2).flatten(2))
        return a + self.down(self.up(self.scale(a)).relu())


def transformer(depth=3, attend=by_hand):
    members = {"embed": nn.Embedding(50, 16), "blocks": nn.Sequential(*(Block(attend) for _ in range(depth)))}
    return Holder(lambda self, a: self.head(self.blocks(self.embed(a))), **members, head=nn.Linear(16, 50))


class Residual(nn.Module):
    def __init__(self, inputs, width):
        super().__init__()
        self.conv1, self.norm = nn.Conv2d(inputs, width, 3, padding=1), nn.BatchNorm2d(width)
        self.conv2 = nn.Conv2d(width, width, 3, padding=1)
        self.shortcut = nn.Identity() if inputs == width else nn.Conv2d(inputs, width, 1)

    def forward(self, a):
        return self.conv2(self.norm(self.conv1(a))) + self.shortcut(a)


def resnet(*widths):
    blocks = nn.Sequential(*map(Residual, widths, widths[1:]))
    return Holder(lambda self, a: self.blocks(self.stem(a)), stem=nn.Conv2d(3, widths[0], 1), blocks=blocks)


def stack(*sizes):
    return nn.Sequential(*(nn.Linear(*pair) for pair in sizes))


def swapped(model, path, layer):
    model.set_submodule(path, layer)
    return model


def blamed(model, *args):
    """The weights that the hints call odd, which must lead the related nodes."""
    report = fxdebug.record(model, args)
    targets = {node.name: node.target for node in report.nodes}
    odd = [hint.split()[0] for hint in report.failure.hints if ODD in hint]
    assert not odd or targets[report.failure.related[0]] == odd[0]
    return odd


IN_A_BLOCK = {
    "input side": ("k", nn.Linear(20, 8)),
    "input side, twice as wide": ("o", nn.Linear(32, 16)),
    "output into a view": ("q", nn.Linear(16, 17)),
    "output into the residual": ("o", nn.Linear(16, 20)),
    "output into the next layer": ("up", Transposed(16, 40)),
    "transposed layer": ("down", Transposed(40, 16)),
    "sides swapped": ("down", Transposed(16, 32)),
    "norm": ("norm", nn.LayerNorm(20)),
    "norm by hand": ("scale", Scale(20)),
}


@pytest.mark.parametrize(("depth", "index"), [(3, 0), (2, 0), (2, 1)])
@pytest.mark.parametrize(("name", "layer"), IN_A_BLOCK.values(), ids=IN_A_BLOCK)
def test_the_odd_weight_is_blamed_and_not_the_embedding(name, layer, depth, index):
    model = swapped(transformer(depth), f"blocks.{index}.{name}", layer)
    assert blamed(model, ids(2, 5)) == [f"blocks.{index}.{name}.weight"]
    assert "embed" not in hints(model, ids(2, 5))


def test_the_hint_gives_the_shape_that_the_others_have():
    assert hints(swapped(transformer(), "blocks.1.k", nn.Linear(20, 8)), ids(2, 5)).splitlines() == [
        f"blocks.1.k.weight {ODD}: it is [8,20], where blocks.0.k.weight and 1 more like it are [8,16]"
        "; build blocks.1.k like the others, with a size of 16 in the place of 20",
        "blocks.1.k expects 20 features and got 16",
    ]


@pytest.mark.parametrize("attend", [by_hand, interleaved, grouped])
@pytest.mark.parametrize("name", "qkv")
def test_a_wrong_number_of_heads_is_marked_and_traced_to_its_projection(name, attend):
    model = swapped(transformer(2, attend), f"blocks.0.{name}", nn.Linear(16, 12))
    failure = fxdebug.record(model, (ids(2, 5),)).failure
    assert [operand.dims for operand in failure.operands if operand.dims] == [(1,), (1,)]
    assert blamed(model, ids(2, 5)) == [f"blocks.0.{name}.weight"]
    assert "whose 12 features become 3·4 in view" in failure.hints[-1]


def test_a_lone_head_is_traced_through_its_repeat():
    assert blamed(swapped(transformer(), "blocks.1.k", nn.Linear(16, 4)), ids(2, 5)) == ["blocks.1.k.weight"]


def test_keys_and_values_that_are_both_wrong_are_still_odd():
    model = swapped(transformer(), "blocks.1.k", nn.Linear(16, 12))
    assert "blocks.1.k.weight" in blamed(swapped(model, "blocks.1.v", nn.Linear(16, 12)), ids(2, 5))


@pytest.mark.parametrize("attend", [by_hand, interleaved, grouped])
def test_without_like_layers_the_projection_is_still_related(attend):
    report = fxdebug.record(swapped(transformer(1, attend), "blocks.0.k", nn.Linear(16, 12)), (ids(2, 5),))
    assert "blocks.0.k" in [node.module for node in report.nodes if node.name in report.failure.related]
    assert any("comes from blocks.0.k (Linear)" in hint for hint in report.failure.hints)
    assert not any(ODD in hint for hint in report.failure.hints)


def test_new_keys_are_followed_past_those_of_a_cache():
    def attend(self, a, past):
        key = torch.cat([past, self.k(a).view(2, 5, -1, 4).transpose(1, 2)], 2)
        return x(2, 4, 5, 4) @ expanded(key).mT

    assert "comes from k (Linear)" in hints(Holder(attend, k=nn.Linear(16, 12)), x(2, 5, 16), x(2, 3, 7, 4))


IN_A_RESNET = {
    "channels taken": ("blocks.0.conv1", nn.Conv2d(6, 4, 3, padding=1)),
    "channels made": ("blocks.1.conv2", nn.Conv2d(4, 6, 3, padding=1)),
    "channels made for a norm": ("blocks.3.conv1", nn.Conv2d(8, 6, 3, padding=1)),
    "kernel": ("blocks.1.conv2", nn.Conv2d(4, 4, 5, padding=1)),
    "norm": ("blocks.4.norm", nn.BatchNorm2d(4)),
}


@pytest.mark.parametrize(("path", "layer"), IN_A_RESNET.values(), ids=IN_A_RESNET)
def test_a_layer_is_compared_with_those_of_its_own_stage(path, layer):
    assert blamed(swapped(resnet(4, 4, 4, 8, 8, 8), path, layer), x(2, 3, 7, 7)) == [f"{path}.weight"]


@pytest.mark.parametrize("odd", [(12, 8), (16, 8), (8, 12), (12, 12)])
def test_a_bare_layer_is_odd_between_like_ones(odd):
    assert blamed(stack((5, 8), (8, 8), odd, (8, 8), (8, 3)), x(2, 5)) == ["2.weight"]


def test_the_last_of_parallel_layers_is_odd_where_their_results_meet():
    model = Holder(lambda self, a: torch.stack([head(a) for head in self.heads]), heads=stack((5, 8), (5, 8), (5, 9)))
    assert blamed(model, x(2, 5)) == ["heads.2.weight"]


def test_a_whole_block_of_another_width_is_odd():
    assert blamed(swapped(resnet(4, 4, 4, 4), "blocks.1", Residual(6, 6)), x(2, 3, 7, 7)) == ["blocks.1.conv1.weight"]


@pytest.mark.parametrize(("path", "layer"), [("head", nn.Linear(20, 50)), ("blocks.0.k", nn.Linear(20, 8))])
def test_a_layer_without_a_like_is_odd_among_the_readers_of_its_input(path, layer):
    assert blamed(swapped(transformer(1), path, layer), ids(2, 5)) == [f"{path}.weight"]


def test_a_stock_attention_layer_is_odd_by_its_last_projection():
    encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(8, 2, 16, batch_first=True), 3)
    model = swapped(encoder, "layers.1.self_attn.out_proj", nn.Linear(8, 12))
    assert blamed(model, x(2, 5, 8)) == ["layers.1.self_attn.out_proj.weight"]


def test_the_entry_of_the_first_block_that_widens_and_narrows_is_odd():
    model = nn.Sequential(nn.Embedding(9, 8), stack((16, 32), (32, 8)), stack((8, 32), (32, 8)))
    assert blamed(model, ids(2, 5)) == ["1.0.weight"]


def test_blocks_may_differ_in_other_sizes():
    model = swapped(swapped(transformer(2), "blocks.1.up", Transposed(16, 24)), "blocks.1.down", Transposed(24, 16))
    assert blamed(swapped(model, "blocks.1.k", nn.Linear(32, 8)), ids(2, 5)) == ["blocks.1.k.weight"]


def test_too_few_features_are_found_behind_a_length_that_made_up_for_them():
    def attend(self, a):
        return self.out(x(2, 2, 6, 6) @ self.v(a).view(2, -1, 2, 4).transpose(1, 2))

    blocks = (Holder(attend, v=nn.Linear(8, width), out=nn.Linear(4, 8)) for width in (4, 8))
    assert blamed(nn.Sequential(*blocks), x(2, 6, 8)) == ["0.v.weight"]


def test_a_layer_is_odd_when_the_norm_after_it_refuses_its_result():
    blocks = (nn.Sequential(nn.Linear(8, width), nn.LayerNorm(16), nn.Linear(16, 8)) for width in (16, 12))
    assert blamed(nn.Sequential(*blocks), x(2, 8)) == ["1.0.weight"]


def test_a_guarded_call_knows_the_layers_that_did_not_run():
    model = swapped(transformer(), "blocks.0.norm", nn.LayerNorm(20))
    with pytest.raises(RuntimeError):
        fxdebug.checked(model, mode="guard", max_reports=0)(ids(2, 5))
    assert f"blocks.0.norm.weight {ODD}" in fxdebug.last_report().failure.hints[0]


def test_a_lazy_layer_that_did_not_run_is_no_peer():
    assert blamed(nn.Sequential(nn.Linear(4, 8), nn.LazyLinear(8), nn.LazyLinear(8)), x(2, 8)) == []


def pairs(*sizes):
    return nn.Sequential(*(nn.Sequential(nn.Conv2d(a, b, 1), nn.Conv2d(b, b, 1)) for a, b in sizes))


def without_its_skip(self, a):
    return self.ups(self.downs(a))


def with_a_wrong_mask(self, a):
    return self.out(self.table(a)[:, :5] + x(2, 6))


def all_alike_and_wrong():
    model = transformer()
    for block in model.blocks:
        block.k = nn.Linear(20, 8)
    return model


RIGHTLY_UNLIKE = {
    "the embedding is wrong": (swapped(transformer(), "embed", nn.Embedding(50, 20)), ids(2, 5)),
    "the sequence is too long": (transformer(), ids(2, 6)),
    "every block has the mistake": (all_alike_and_wrong(), ids(2, 5)),
    "an input as wide as the hidden layers": (stack((5, 8), (8, 8), (8, 8)), x(2, 8)),
    "a channels-last image": (pairs((3, 8), (8, 8), (8, 8)), x(2, 8, 8, 3)),
    "an MLP that narrows": (stack((32, 16), (16, 8), (12, 4), (4, 2)), x(2, 32)),
    "an MLP that narrows at its end": (stack((8, 8), (8, 8), (8, 6), (8, 2)), x(2, 8)),
    "an MLP that narrows too early": (stack((8, 8), (8, 8), (6, 6)), x(2, 8)),
    "a bottleneck that lost a layer": (stack((8, 8), (8, 8), (3, 8), (8, 8), (8, 3)), x(2, 8)),
    "a stage that is run twice": (
        Holder(lambda self, a: self.stage(self.stage(a)), stage=resnet(4, 8, 8, 8).blocks),
        x(2, 4, 7, 7),
    ),
    "a stage without its shortcut": (swapped(resnet(4, 4, 4, 8, 8), "blocks.2.shortcut", nn.Identity()), x(2, 3, 7, 7)),
    "a U-Net without its skip": (
        Holder(without_its_skip, downs=pairs((3, 4), (4, 8)), ups=pairs((16, 8), (8, 8), (8, 8))),
        x(2, 3, 5, 5),
    ),
    "an input that was to be joined on again": (stack((5, 8), (8, 8), (13, 8), (8, 8)), x(2, 5)),
    "the wrong variable": (
        Holder(lambda self, a: (self.first(a), self.second(a)), first=nn.Linear(8, 12), second=nn.Linear(12, 2)),
        x(2, 8),
    ),
    "heads for tasks of their own, and a wrong target": (
        Holder(lambda self, a: self.heads[1](a) - x(2, 6), heads=stack((8, 4), (8, 5), (8, 4))),
        x(2, 8),
    ),
    "a narrow last layer that gets the wrong width": (
        Holder(lambda self, a: self.layers[3](self.layers[0](a)[:, :5]), layers=stack((8, 8), (8, 8), (8, 8), (8, 3))),
        x(2, 8),
    ),
    "a last block that ends narrower, and a wrong view in it": (
        nn.Sequential(stack((8, 8), (8, 8)), stack((8, 8), (8, 6)).append(Holder(lambda _, a: a.view(2, 5)))),
        x(2, 8),
    ),
    "either of two layers may be the one from another stage": (
        nn.Sequential(*(stack((8, made)).append(nn.LayerNorm(normed)) for made, normed in [(8, 4), (8, 8), (4, 4)])),
        x(2, 8),
    ),
    "a longer table in one block, of which only the start is used": (
        nn.Sequential(*(Holder(with_a_wrong_mask, table=nn.Linear(8, n), out=nn.Linear(5, 8)) for n in (12, 16))),
        x(2, 8),
    ),
    "a wrong dtype": (swapped(transformer(), "blocks.1.o", nn.Linear(16, 20).double()), ids(2, 5)),
}


@pytest.mark.parametrize(("model", "given"), RIGHTLY_UNLIKE.values(), ids=RIGHTLY_UNLIKE)
def test_no_layer_is_called_odd_when(model, given):
    assert blamed(model, given) == []
