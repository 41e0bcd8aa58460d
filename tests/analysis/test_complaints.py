"""A hint explains the error that was raised, and no other oddity of the operands."""

import dataclasses
import functools

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import fxdebug
from fxdebug.analysis import diagnose
from fxdebug.analysis.hints import broadcasting, dtypes, indices, layers, losses, products, views
from fxdebug.analysis.hints.error_messages import Explanation
from tests.analysis.asking import hints, ids, layer, x

F64 = torch.float64
SDPA = F.scaled_dot_product_attention
ATTENTION = nn.MultiheadAttention(4, 2)


def inverse_stft(spectrum):
    return torch.istft(spectrum, 8, 2, window=torch.hann_window(8), center=False)


# Each call has an oddity that torch didn't complain of. The last two items are what must be said, and what must not.
TWO_AT_ONCE = {
    "window": (inverse_stft, (x(5, 4, dtype=torch.complex64),), "", "complex64"),
    "stride": (lambda a, w: F.conv1d(a, w, stride=-1), (x(1, 1, 4), x(1, 2, 2)), "", "channel"),
    "kernel": (layer(nn.Conv1d(2, 2, 5)), (x(1, 3, 2),), "channels", "kernel"),
    "scatter": (lambda a, i: a.scatter(0, i, 1), (x(2, 2), ids(2) + 7), "an index of 2 dimensions", "holds"),
    "gather": (lambda a, i: a.gather(1, i), (x(1, 1), ids(2, 2) + 7), "is larger than", "holds"),
    "dot": (torch.dot, (x(2), x(3, dtype=F64)), "float64", "inner sizes"),
    "batches": (torch.matmul, (x(2, 4, 5), x(3, 6, 7)), "2 against 3", "inner sizes"),
    "third operand": (torch.addcmul, (x(2, 4), x(3, 4), x(2, 5)), "has 2 in dim 0", "has 5"),
    "mask dtype": (lambda a, m: a.masked_fill(m, "0"), (x(2), ids(3)), "", "broadcast"),
    "weight dtype": (F.cross_entropy, (x(2, 3), ids(2), x(3, dtype=F64)), "is float64", "int64"),
    "reduction": (lambda a, b: F.l1_loss(a, b, reduction="avg"), (x(2), x(2, 1)), "", "shapes"),
    "smoothing": (lambda a, t: F.cross_entropy(a, t, label_smoothing=2), (x(2, 3), ids(5)), "", "target"),
    "statistics": (layer(nn.BatchNorm1d(4)), (x(1, 5),), "one value per channel", "expects"),
    "groups": (lambda a, w: F.group_norm(a, 2, w), (x(2, 3, 2), x(5)), "don't divide", "expects"),
    "heads": (SDPA, (x(1, 4, 3, 2), x(1, 3, 3, 5), x(1, 3, 3, 5)), "head dimensions", "width"),
    "attention mask": (
        lambda q, k: ATTENTION(q, k, k, attn_mask=x(9, 9)), (x(3, 2, 4), x(3, 5, 4)), "attn_mask", "a batch of",
    ),
    "rnn dtype": (layer(nn.GRU(3, 4)), (x(5, 2, 6, dtype=F64),), "float32 weights", "features"),
    "rnn state": (layer(nn.GRU(3, 4)), (x(5, 2, 6), x(2, 4)), "expects a state", "features"),
    "split": (lambda a: a.split([-1, 2]), (x(5),), "", "add up"),
    "mode": (lambda a: F.interpolate(a, 2, mode="cubic"), (x(1, 1, 4, 4),), "", "spatial"),
    "empty batch": (layer(nn.MaxPool2d(2)), (x(0, 4),), "expects [N,C,H,W]", "empty"),
}  # fmt: skip


@pytest.mark.parametrize("case", TWO_AT_ONCE.values(), ids=TWO_AT_ONCE)
def test_only_the_mistake_that_was_raised_is_explained(case):
    model, args, wanted, unwanted = case
    failure = fxdebug.record(model, args).failure
    said = "\n".join(failure.hints)
    assert wanted in said if wanted else not said, (failure.message, said)
    assert unwanted not in said, (failure.message, said)


@pytest.fixture
def hints_if_it_said(monkeypatch):
    """The hints for a failed call, had its error been worded another way."""
    real = diagnose.diagnose

    def reworded(message, run, **options):
        return real(dataclasses.replace(run, failure=dataclasses.replace(run.failure, message=message)), **options)

    def ask(message, model, *args):
        monkeypatch.setattr(diagnose, "diagnose", functools.partial(reworded, message))
        return hints(model, *args)

    return ask


@pytest.mark.parametrize(
    ("message", "model", "args", "hint"),
    [
        (
            "\"nll_loss_forward_reduce_cuda_kernel_2d_index\" not implemented for 'Float'",
            F.cross_entropy, (x(2, 3), x(2)), "cross_entropy needs int64 class numbers",
        ),
        (
            "input and target batch or spatial sizes don't match: target [2, 4, 5], input [2, 3, 4, 4]",
            F.nll_loss, (x(2, 3, 4, 4), ids(2, 4, 5)), "for scores f32[2,3,4,4] the target must be [2,4,4]",
        ),
        (
            "Input type (torch.cuda.DoubleTensor) and weight type (torch.cuda.FloatTensor) should be the same",
            layer(nn.Conv1d(1, 1, 1)), (x(1, 2, dtype=F64),), "is float64 but layer.weight is float32",
        ),
        (
            "invalid dtype for bias - should match query's dtype",
            SDPA, (*[x(2, 2)] * 3, x(2, 2, dtype=F64)), "is float64 but",
        ),
        (
            "input must have the type torch.float32, got type torch.float64",
            layer(nn.GRU(3, 2)), (x(1, 3, dtype=F64),), "layer has float32 weights",
        ),
    ],
)  # fmt: skip
def test_the_words_of_a_gpu_or_an_older_release_get_the_same_hint(hints_if_it_said, message, model, args, hint):
    said = hints_if_it_said(message, model, *args)
    assert hint in said
    assert "doesn't take" not in said
    assert not hints_if_it_said("CUDA error: invalid configuration argument", model, *args)


@pytest.mark.parametrize(
    ("model", "shapes", "hint"),
    [
        (torch.add, [(2, 3), (2, 4)], "can't broadcast"),
        (F.linear, [(2, 3), (5, 4)], "expects 4 features"),
        (F.conv1d, [(1, 2, 4), (1, 3, 1)], "expects 3 channels"),
        (lambda *a: torch.stack(a), [(2, 3), (2, 4)], "stack needs equal shapes"),
        (lambda a: a.topk(3), [(2,)], "wants 3 of only 2"),
    ],
)
def test_tensors_without_data_get_the_same_hint(model, shapes, hint):
    assert hint in hints(model, *(torch.empty(shape, device="meta") for shape in shapes))


def test_an_error_that_is_raised_from_the_ops_own_keeps_its_hint():
    def fuse(a, b):
        try:
            return a @ b
        except RuntimeError as error:
            raise ValueError("mat1 and mat2 shapes cannot be multiplied") from error

    assert "has 3 columns" not in hints(fuse, x(2, 2, 3), x(3, 4, 5))
    assert "2 against 3" in hints(fuse, x(2, 2, 3), x(3, 4, 5))


def test_autocast_hides_no_odd_dtype():
    with torch.autocast("cpu"):
        assert "is float64 but layer.weight is float32" in hints(layer(nn.Linear(2, 2)), x(1, 2, dtype=F64))


@pytest.mark.parametrize("rules", [broadcasting, dtypes, indices, layers, losses, products, views])
def test_every_rule_declares_its_errors(rules):
    assert all(isinstance(rule, Explanation) and not rule.errors.search("") for _, rule in rules.RULES)
