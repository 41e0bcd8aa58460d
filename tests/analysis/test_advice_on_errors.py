"""Each piece of advice on a shape, a dtype or a Python error is followed, and the error must then be gone."""

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.nn.utils import rnn

import fxdebug
from tests.analysis.asking import Holder, ids, layer, x

LINEAR, CONV, GREY = nn.Linear(4, 2), nn.Conv2d(3, 4, 3), nn.Conv2d(1, 4, 3)
HEAD = nn.Sequential(nn.Flatten(), nn.Linear(12, 2))
NORM, TABLE, LSTM, CELL = nn.BatchNorm1d(4), nn.Embedding(4, 2), nn.LSTM(3, 4), nn.LSTMCell(3, 4)
ATTENTION, BATCH_FIRST = nn.MultiheadAttention(4, 2), nn.MultiheadAttention(4, 2, batch_first=True)
attend = F.scaled_dot_product_attention
HEADS, F64 = x(2, 4, 3, 2), torch.float64


def unpack(tensor, names=3):
    if names == 3:
        _, _, _ = tensor.shape
    else:
        _, _ = tensor.shape


def thirds(split):
    _, _, _ = split(x(6))


def down_and_up(image):
    return F.interpolate(F.avg_pool1d(image, 2), scale_factor=2) + image


def store(value):
    x(3, 4)[:, :2] = value


def tag(total_length):
    packed = rnn.pack_padded_sequence(x(2, 5, 3), [4, 2], batch_first=True)
    scores, _ = rnn.pad_packed_sequence(LSTM(packed)[0], batch_first=True, total_length=total_length)
    return F.cross_entropy(LINEAR(scores).reshape(-1, 2), ids(2, 5).reshape(-1))


def with_offset(register):
    model = Holder(lambda self, a: a + self.offset)
    register(model, "offset", x(2))
    return model.to("meta")


def stack(width):
    blocks = [nn.Sequential(nn.Linear(width if at == 2 else 8, 12), nn.Linear(12, 8)) for at in range(4)]
    return nn.Sequential(*blocks)


class Forgetful(nn.Module):
    def __init__(self, returns):
        super().__init__()
        self.returns = returns

    def forward(self, a):
        result = a.relu()
        return result if self.returns else None


def given(model, *args):
    """A case whose model is a module, so that its layers have names."""
    return model, args


# The broken code, words of the advice, and the code that follows it
SHAPES = {
    "rebuild": (given(layer(LINEAR), x(2, 5)), "in_features=5", lambda: nn.Linear(5, 2)(x(2, 5))),
    "refit": (given(layer(LINEAR), x(2, 5)), "have 4", lambda: LINEAR(x(2, 4))),
    "channels": (given(layer(CONV), x(1, 5, 8, 8)), "in_channels=5", lambda: nn.Conv2d(5, 4, 3)(x(1, 5, 8, 8))),
    "norm": (given(layer(NORM), x(2, 5)), "num_features=5", lambda: nn.BatchNorm1d(num_features=5)(x(2, 5))),
    "layer norm": (
        given(layer(nn.LayerNorm(4)), x(2, 5)), "normalized_shape=5", lambda: nn.LayerNorm(normalized_shape=5)(x(2, 5)),
    ),
    "group norm": (
        given(layer(nn.GroupNorm(2, 4)), x(2, 6)), "num_channels=6", lambda: nn.GroupNorm(2, num_channels=6)(x(2, 6)),
    ),
    "cell": (given(layer(CELL), x(2, 5)), "input_size=5", lambda: nn.LSTMCell(input_size=5, hidden_size=4)(x(2, 5))),
    "image size": (given(HEAD, x(2, 3, 5)), "inputs of the size", lambda: HEAD(x(2, 3, 4))),
    "odd layer": (given(stack(9), x(2, 8)), "a size of 8 in the place of 9", lambda: stack(8)(x(2, 8))),
    "cat": (lambda: LINEAR(torch.cat([x(3, 2)] * 2)), "dim=-1", lambda: LINEAR(torch.cat([x(3, 2)] * 2, dim=-1))),
    "no batch": (given(HEAD, x(3, 2, 2)), "unsqueeze(0)", lambda: HEAD(x(3, 2, 2).unsqueeze(0))),
    "features": (lambda: LINEAR(x(2, 4, 3)), "movedim(1, 2)", lambda: LINEAR(x(2, 4, 3).movedim(1, 2))),
    "NHWC": (lambda: CONV(x(2, 8, 8, 3)), "permute(0, 3, 1, 2)", lambda: CONV(x(2, 8, 8, 3).permute(0, 3, 1, 2))),
    "no channel": (lambda: GREY(x(4, 8, 8)), "unsqueeze(1)", lambda: GREY(x(4, 8, 8).unsqueeze(1))),
    "too few dims": (lambda: GREY(x(8, 8)), "missing of [N,1,H,W]", lambda: GREY(x(8, 8)[None, None])),
    "a dim too many": (lambda: CONV(x(2, 1, 3, 8, 8)), "squeeze", lambda: CONV(x(2, 1, 3, 8, 8).squeeze(1))),
    "video": (lambda: CONV(x(2, 5, 3, 8, 8)), "into the batch", lambda: CONV(x(2, 5, 3, 8, 8).flatten(0, 1))),
    "kernel": (lambda: CONV(x(1, 3, 2, 2)), "more padding", lambda: nn.Conv2d(3, 4, 3, padding=1)(x(1, 3, 2, 2))),
    "scalar": (lambda: F.linear(x(), x(2, 1)), "unsqueeze(-1)", lambda: F.linear(x().unsqueeze(-1), x(2, 1))),
    "bmm": (lambda: torch.bmm(x(2, 3), x(1, 3, 2)), "use matmul", lambda: torch.matmul(x(2, 3), x(1, 3, 2))),
    "transpose": (lambda: x(2, 3) @ x(5, 3), "transpose(-2, -1)", lambda: x(2, 3) @ x(5, 3).transpose(-2, -1)),
    "einsum": (lambda: torch.einsum("ij->i", x(2, 3, 4)), "...", lambda: torch.einsum("...ij->...i", x(2, 3, 4))),
    "two sizes": (given(torch.add, x(3), x(4)), "change the 3 of the input input_0 to 4", lambda: x(4) + x(4)),
    "subscript": (lambda: x(2, 5, 3) * x(2, 5), "[:, :, None]", lambda: x(2, 5, 3) * x(2, 5)[:, :, None]),
    "order": (lambda: x(2, 3) + x(3, 2), "transpose or permute", lambda: x(2, 3) + x(3, 2).T),
    "rounded": (lambda: down_and_up(x(1, 1, 7)), "halve evenly", lambda: down_and_up(x(1, 1, 8))),
    "in place": (lambda: x(2, 1).add_(x(2, 3)), "out of place", lambda: x(2, 1).add(x(2, 3))),
    "repeat": (lambda: x(1, 2, 3).repeat(2, 2), "each of the 3", lambda: x(1, 2, 3).repeat(1, 2, 2)),
    "expand": (lambda: x(2, 3).expand(4, -1), "use repeat", lambda: x(2, 3).repeat(2, 1)),
    "store": (lambda: store(x(3, 4)), "cut the value to [3,2]", lambda: store(x(3, 4)[:, :2])),
    "scalars": (lambda: torch.cat([x(), x()]), "use stack", lambda: torch.stack([x(), x()])),
    "ranks": (lambda: torch.cat([x(2, 3), x(3)]), "to 2 dimensions", lambda: torch.cat([x(2, 3), x(3).unsqueeze(0)])),
    "flatten": (lambda: x(2, 3, 3).view(-1, 8), "flatten(1)", lambda: nn.Linear(9, 2)(x(2, 3, 3).flatten(1))),
    "batch remade": (
        lambda: F.cross_entropy(x(2, 4, 3, 3).view(-1, 12), ids(2)), "for 36 features",
        lambda: F.cross_entropy(nn.Linear(36, 2)(x(2, 4, 3, 3).flatten(1)), ids(2)),
    ),
    "steps merged on purpose": (
        lambda: F.cross_entropy(x(2, 4, 3).view(-1, 3), ids(2)), "change the 8 of view",
        lambda: F.cross_entropy(x(2, 4, 3).view(-1, 3), ids(8)),
    ),
    "no flatten": (lambda: HEAD[1](x(2, 3, 2, 2)), "flatten(1) it", lambda: HEAD[1](x(2, 3, 2, 2).flatten(1))),
    "pooled": (lambda: LINEAR(x(2, 4, 1, 1)), "flatten(1) it", lambda: LINEAR(x(2, 4, 1, 1).flatten(1))),
    "all flat": (lambda: HEAD[1](x(2, 3, 4).flatten()), "keeps the batch", lambda: HEAD[1](x(2, 3, 4).flatten(1))),
    "grey, channel last": (lambda: GREY(x(8, 8, 1)), "movedim(-1, 0)", lambda: GREY(x(8, 8, 1).movedim(-1, 0))),
    "no dim": (lambda: torch.cat([x(2, 3), x(2, 4)]), "dim=1", lambda: torch.cat([x(2, 3), x(2, 4)], dim=1)),
    "a dim": (given(lambda *a: torch.cat(a, 0), x(2, 3), x(2, 4)), "change the 3", lambda: torch.cat([x(2, 4)] * 2, 0)),
    "swapped": (lambda: F.cross_entropy(ids(5), x(5, 3)), "swap the two", lambda: F.cross_entropy(x(5, 3), ids(5))),
    "shifted": (
        lambda: F.cross_entropy(x(2, 5, 3)[:, 1:].flatten(0, 1), ids(2, 5).flatten()), "change the 4 of indexing",
        lambda: F.cross_entropy(x(2, 5, 3).flatten(0, 1), ids(2, 5).flatten()),
    ),
    "unpacked": (lambda: tag(None), "total_length=5", lambda: tag(5)),
    "last batch": (lambda: x(3, 8).view(5, 2, 4), "which has 3", lambda: x(3, 8).view(3, 2, 4)),
    "strides": (lambda: x(2, 3).t().view(6), "reshape()", lambda: x(2, 3).t().reshape(6)),
    "unflatten": (lambda: x(6).unflatten(0, (2, 2)), "product is 6", lambda: x(6).unflatten(0, (2, 3))),
    "split": (lambda: x(5).split([2, 2]), "add up to 5", lambda: x(5).split([2, 3])),
    "topk": (lambda: x(2).topk(3), "min(k, size(-1))", lambda: x(2).topk(min(3, x(2).size(-1)))),
    "narrow": (lambda: x(4).narrow(0, 2, 3), "within 4", lambda: x(4).narrow(0, 1, 3)),
    "permute": (lambda: x(1, 2, 3).permute(1, 0), "name all 3", lambda: x(1, 2, 3).permute(1, 0, 2)),
    "t": (lambda: x(1, 2, 3).t(), "mT", lambda: x(1, 2, 3).mT),
    "resize": (
        lambda: F.interpolate(x(3, 2, 2), (4, 4)), "and a channel", lambda: F.interpolate(x(1, 3, 2, 2), (4, 4)),
    ),
    "squeeze": (lambda: x(1, 3, 1).squeeze().softmax(1), "squeeze a dim", lambda: x(1, 3, 1).squeeze(2).softmax(1)),
    "item": (lambda: x(2).item(), "mean()", lambda: x(2).mean().item()),
    "truth": (lambda: bool(x(2) > 0), "any()", lambda: bool((x(2) > 0).any())),
    "empty": (lambda: x(0).max(), "numel() is 0", lambda: x(0).numel() and x(0).max()),
    "groups": (lambda: F.group_norm(x(2, 3), 2), "divides 3", lambda: F.group_norm(x(2, 3, 2), 3)),
    "batch of one": (lambda: NORM(x(1, 4)), "eval()", lambda: nn.BatchNorm1d(4).eval()(x(1, 4))),
    "norm's rank": (lambda: nn.BatchNorm2d(4)(x(2, 4)), "meant for 2", lambda: nn.BatchNorm1d(4)(x(2, 4))),
    "key heads": (
        lambda: attend(HEADS, HEADS[:, :2], HEADS[:, :2]), "enable_gqa=True",
        lambda: attend(HEADS, HEADS[:, :2], HEADS[:, :2], enable_gqa=True),
    ),
    "padding mask": (
        lambda: attend(HEADS, HEADS, HEADS, x(2, 3)), "[:, None, None, :]",
        lambda: attend(HEADS, HEADS, HEADS, x(2, 3)[:, None, None, :]),
    ),
    "mask without heads": (
        lambda: attend(HEADS, HEADS, HEADS, x(2, 3, 3)), "[:, None]",
        lambda: attend(HEADS, HEADS, HEADS, x(2, 3, 3)[:, None]),
    ),
    "batch first": (
        lambda: ATTENTION(x(2, 3, 4), x(2, 5, 4), x(2, 5, 4)), "batch_first=True",
        lambda: BATCH_FIRST(x(2, 3, 4), x(2, 5, 4), x(2, 5, 4)),
    ),
    "state": (
        given(layer(LSTM), x(5, 2, 3), (x(1, 7, 4),) * 2), "make the state [1,2,4]",
        lambda: LSTM(x(5, 2, 3), (x(1, 2, 4),) * 2),
    ),
    "state by steps": (
        given(layer(LSTM), x(5, 2, 3), (x(1, 5, 4),) * 2), "batch_first=True",
        lambda: nn.LSTM(3, 4, batch_first=True)(x(5, 2, 3), (x(1, 5, 4),) * 2),
    ),
    "lone state": (given(layer(CELL), x(2, 3), x(2, 4)), "pass both", lambda: CELL(x(2, 3), (x(2, 4), x(2, 4)))),
    "classes last": (
        lambda: F.cross_entropy(x(2, 5, 3), ids(2, 5)), "movedim(-1, 1)",
        lambda: F.cross_entropy(x(2, 5, 3).movedim(-1, 1), ids(2, 5)),
    ),
    "column": (lambda: F.cross_entropy(x(4, 3), ids(4, 1)), "squeeze", lambda: F.cross_entropy(x(4, 3), ids(4))),
    "one-hot": (lambda: F.cross_entropy(x(4, 3), ids(4, 3)), "as floats", lambda: F.cross_entropy(x(4, 3), x(4, 3))),
    "binary": (
        lambda: F.binary_cross_entropy(x(4, 1), x(4)), "squeeze that dimension",
        lambda: F.binary_cross_entropy(x(4, 1).squeeze(1), x(4)),
    ),
    "class numbers": (
        lambda: F.binary_cross_entropy(x(4, 3), x(4)), "use cross_entropy", lambda: F.cross_entropy(x(4, 3), ids(4)),
    ),
}  # fmt: skip
OTHERS = {
    "double": (lambda: LINEAR(x(4, dtype=F64)), "call float()", lambda: LINEAR(x(4, dtype=F64).float())),
    "promoted": (
        given(lambda a, table: LINEAR(a + table), x(4), x(4, dtype=F64)), "float() on the input table",
        lambda: LINEAR(x(4) + x(4, dtype=F64).float()),
    ),
    "half a model": (
        given(nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4), nn.Linear(4, 4).double()), x(4)),
        "float() on the module that holds 2.weight", lambda: nn.Linear(4, 4).double().float()(x(4)),
    ),
    "indices": (lambda: TABLE(x(2)), "call long()", lambda: TABLE(x(2).long())),
    "mask": (lambda: x(2).masked_fill(ids(2), 0), "call bool()", lambda: x(2).masked_fill(ids(2).bool(), 0)),
    "inversion": (lambda: ~x(2), "call bool()", lambda: ~x(2).bool()),
    "mean": (lambda: ids(2).mean(), "call float()", lambda: ids(2).float().mean()),
    "narrow result": (lambda: ids(2).div_(2), "out of place", lambda: ids(2).div(2)),
    "device": (given(torch.add, x(2).to("meta"), x(2)), 'to("meta")', lambda: x(2).to("meta") + x(2).to("meta")),
    "factory": (
        given(lambda a: a + torch.ones(2), x(2).to("meta")), "device=",
        lambda: x(2).to("meta") + torch.ones(2, device="meta"),
    ),
    "attribute": (
        given(with_offset(setattr), x(2).to("meta")), "register_buffer",
        lambda: with_offset(nn.Module.register_buffer)(x(2).to("meta")),
    ),
    "shape": (given(unpack, x(2, 3)), "as many names", lambda: unpack(x(2, 3), 2)),
    "pieces": (lambda: thirds(lambda a: a.split(3)), "as many", lambda: thirds(lambda a: a.chunk(3))),
    "recurrent pair": (lambda: F.relu(LSTM(x(2, 3))), "take [0]", lambda: F.relu(LSTM(x(2, 3))[0])),
    "attention pair": (
        lambda: F.relu(ATTENTION(*[x(2, 4)] * 3)), "take [0]", lambda: F.relu(ATTENTION(*[x(2, 4)] * 3)[0]),
    ),
    "max": (lambda: LINEAR(x(2, 4).max(0)), ".values", lambda: LINEAR(x(2, 4).max(0).values)),
    "comma": (lambda: LINEAR((x(4).relu(),)), "remove the comma", lambda: LINEAR(x(4).relu())),
    "list": (lambda: LINEAR([x(4), x(4)]), "torch.stack", lambda: LINEAR(torch.stack([x(4), x(4)]))),
    "array": (lambda: LINEAR(np.ones(4, "f")), "as_tensor", lambda: LINEAR(torch.as_tensor(np.ones(4, "f")))),
    "no return": (
        given(nn.Sequential(Forgetful(False), LINEAR), x(4)), "each branch", lambda: LINEAR(Forgetful(True)(x(4))),
    ),
    "logits": (
        lambda: F.binary_cross_entropy(3 * x(2), x(2)), "with_logits",
        lambda: F.binary_cross_entropy_with_logits(3 * x(2), x(2)),
    ),
    "targets": (
        lambda: F.binary_cross_entropy(x(2), -x(2)), "map the targets", lambda: F.binary_cross_entropy(x(2), 0 * x(2)),
    ),
    "scores": (lambda: torch.multinomial(-x(2), 1), "softmax", lambda: torch.multinomial((-x(2)).softmax(0), 1)),
    "no choice": (lambda: torch.multinomial(0 * x(2), 1), "one choice", lambda: torch.multinomial(torch.eye(2)[0], 1)),
    "jitter": (
        lambda: torch.linalg.cholesky(x(2, 2)), "multiple of the identity",
        lambda: torch.linalg.cholesky(x(2, 2) + 1e-3 * torch.eye(2)),
    ),
}  # fmt: skip
CASES = SHAPES | OTHERS


@pytest.mark.parametrize(("broken", "words", "mended"), CASES.values(), ids=CASES)
def test_code_that_follows_the_advice_runs(broken, words, mended):
    model, args = broken if isinstance(broken, tuple) else (broken, ())
    summary = fxdebug.record(model, args).summary()
    (advice,) = [line for line in summary.splitlines() if line.startswith("  try ")]
    assert words in advice
    assert fxdebug.record(mended, ()).failure is None
