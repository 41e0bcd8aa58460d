from math import inf, nan

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import fxdebug
from tests.analysis.asking import Holder, Root, Twins, check, each, hints, values, x

F16, I64 = torch.float16, torch.int64
ATTENTION = Holder(
    lambda self, q, padded, future: self.attn(q, q, q, key_padding_mask=padded > 0, attn_mask=future > 0),
    attn=nn.MultiheadAttention(2, 1),
)


def longs(*numbers):
    return values(*numbers, dtype=I64)


def masked(scores):
    return scores.masked_fill(scores < 0, -inf)


def ctc(frames, labels):
    return F.ctc_loss(x(4, 1, 3).log_softmax(-1), labels, frames, longs(labels.shape[1]))


def with_variance(variance):
    return F.batch_norm(x(2, 1), x(1), variance)


def stored(value):
    return Holder(lambda self, a: a * self.gain, gain=value)


def root(*args):
    return Root.apply(*args)  # looked up in the call, so that it is one node on every torch


FORWARD = {
    "log": Twins(
        torch.log, (values(1, -0.37),), "log needs values above 0, and",
        (values(1, nan),), "log needs",
    ),
    "log of zero": Twins(torch.log, (values(0, 0),), "holds 0", (values(0, 1),)),
    "sqrt": Twins(torch.sqrt, (values(-1e-9),), "clamp(min=", (values(-3),), "clamp(min="),
    "acos": Twins(torch.acos, (values(1.0000001),), "holds 1.00000012", (values(1),)),
    "pow": Twins(lambda a: a**0.5, (values(-2),), "is not real", (values(-1e30),), "real", lambda a: a**2),
    "pow of zero": Twins(lambda a: a**-0.5, (values(0),), "divides by zero", (values(-1),), "zero"),
    "0/0": Twins(
        lambda a: a / a.sum(), (values(0, 0),), "0/0: the result of sum at",
        (values(1, -1),), "0/0",
    ),
    "1/0": Twins(lambda a: 2 / a, (values(0),), "division by zero: a holds 0", (values(1e-39),), "zero"),
    "epsilon": Twins(
        lambda a: a / (a.sum() + 1e-9), (values(0, dtype=F16),), "the epsilon 1e-09", (values(0),),
    ),
    "inf - inf": Twins(
        lambda a: masked(a) - masked(a).max(), (values(-1, -2),), "inf − inf",
        (values(-1, 2),),
    ),
    "0 * inf": Twins(
        lambda p: p * p.log(), (values(0, 1),), "xlogy",
        (values(-1, 1),), "xlogy", lambda a: masked(a) * (a > 0),
    ),
    "0 * mask": Twins(lambda a: (a > 0) * masked(a), (values(-1, 1),), "0 × inf", (values(1, 1),)),
    "exp": Twins(torch.exp, (values(12, dtype=F16),), "ends at 65504 = exp(11.1)", (values(12),)),
    "cast": Twins(
        lambda a: a.half(), (values(1, 7e4),), "overflowed float16",
        (values(1, inf),), "overflowed",
    ),
    "sum": Twins(lambda a: a @ a, (values(300, 1, dtype=F16),), "a reaches 300", (values(300, 1),)),
    "became nan": Twins(
        lambda a: a.exp() * 0, (values(99),), "became NaN in mul",
        (values(99),), "NaN", torch.exp,
    ),
    "row": Twins(
        lambda a: masked(a).softmax(0), (values([1, -1], [1, -1]),), "row [:,1] of",
        (values([1, nan], [-1, 1]),), "row",
    ),
    "all padding": Twins(
        ATTENTION, (x(2, 1, 2), x(1, 2), 0 * x(2, 2)), "for that whole sample",
        (x(2, 1, 2), values([1, 0]), x(2, 2).triu(1)), "whole sample",
    ),
    "only padding": Twins(
        ATTENTION, (x(2, 1, 2), values([1, 0]), x(2, 2).triu(1)), "query 0 of sample 0 (1 of 2",
        (x(2, 1, 2), values([0, 1]), x(2, 2).triu(1)),
    ),
    "all masked": Twins(lambda a: masked(a).amax(), (values(-1, -1),), "left every element -inf", (values(-1, 1),)),
    "mean": Twins(lambda a: a[a > 9].mean(), (values(1, 2),), "a mean of nothing", (values(1, 20),)),
    "std": Twins(
        lambda a: a.std(0), (x(1, 3),), "std of 1 element",
        (x(1, 3),), None, lambda a: a.std(0, correction=0),
    ),
    "ignored": Twins(
        F.cross_entropy, (x(2, 3), longs(-100, -100)), "every target is ignore_index",
        (x(2, 3), longs(-100, 0)),
    ),
    "weightless": Twins(
        F.cross_entropy, (x(1, 2), longs(0), values(0, 1)), "weight 0",
        (x(1, 2), longs(1), values(0, 1)),
    ),
    "masked target": Twins(
        lambda a, t: F.cross_entropy(masked(a), t), (values([-1, 1]), longs(0)), "own score is -inf",
        (values([-1, 1]), longs(1)),
    ),
    "frames": Twins(
        ctc, (longs(2), longs([1, 1])), "has 2 frames and its target needs 3",
        (longs(2), longs([1, 2])),
    ),
    "kl": Twins(
        lambda t: F.kl_div(x(2), t, reduction="sum"), (values(-1, 1),), "log_target=True",
        (values(0, 1),),
    ),
    "variance": Twins(with_variance, (values(-1),), "must hold a variance", (values(0),)),
    "normalize": Twins(
        F.normalize, (values([0, 0], dtype=F16),), "eps=1e-12 is 0 in float16",
        (values([0, 0]),),
    ),
    "input": Twins(
        torch.tanh, (values(nan),), "when it was passed in",
        (values(-1),), "passed in", torch.sqrt,
    ),
    "parameter": Twins(
        stored(nn.Parameter(values(nan))), (x(1),), "gain already held NaN before",
        (values(nan),), "gain", stored(x(1)),
    ),
    "buffer": Twins(
        stored(nn.Buffer(values(inf))), (x(1),), "from an earlier batch",
        (x(1),), "batch", stored(values(inf)),
    ),
    "function": Twins(root, (values(-1), None), "Root.forward got finite", (values(nan), None), "Root"),
}  # fmt: skip


@each(FORWARD)
@pytest.mark.filterwarnings("ignore:std")
def test_why_a_value_went_non_finite(twins):
    check(twins)


def test_leftover_memory_is_told_from_a_computed_nan():
    def half_filled(a):
        table = torch.empty(2)
        table[0] = a[0]
        return table

    before = torch.are_deterministic_algorithms_enabled()
    torch.use_deterministic_algorithms(True)  # which fills new memory with NaN
    try:
        assert "leftover memory" in hints(half_filled, x(1))
        assert "leftover memory" not in hints(lambda a: torch.empty(1).copy_(a).log(), values(-1))
    finally:
        torch.use_deterministic_algorithms(before)


def test_label_smoothing_is_named_when_no_target_is_masked():
    def loss(scores, target):
        return F.cross_entropy(scores.masked_fill(scores < 0, -torch.inf), target, label_smoothing=0.1)

    hints = fxdebug.record(loss, (torch.tensor([[-1.0, 1.0]]), torch.tensor([1]))).failure.hints
    assert "label_smoothing" in hints[0]
    assert not any("own score" in hint for hint in hints)
