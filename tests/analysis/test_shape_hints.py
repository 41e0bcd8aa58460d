import pytest
import torch
from torch import nn
from torch.fx.experimental.proxy_tensor import make_fx
from torch.nn import functional as F

import fxdebug
from tests.analysis.asking import Holder, Twins, check, each, hints, ids, layer, x

HEAD = nn.Sequential(nn.Flatten(), nn.Linear(12, 2))
CONV = layer(nn.Conv2d(3, 4, 3))
ATTENTION = nn.MultiheadAttention(4, 2)
F64 = torch.float64


def attend(mask_name, attention=ATTENTION):
    return Holder(lambda self, q, mask: self.attn(q, q, q, **{mask_name: mask.bool()}), attn=attention)


def down_and_up(image):
    return F.interpolate(F.avg_pool1d(image, 2), scale_factor=2) + image


def store(target, value):
    target[:, :2] = value


PRODUCTS = {
    "flattened": Twins(
        HEAD, (x(2, 3, 5),), "1 expects 12 features and got 15 = 3·5",
        (x(2, 3, 4, dtype=F64),), "expects",
    ),
    "joined": Twins(
        lambda a, b: HEAD[1](torch.cat([a, b], 1)), (x(2, 8), x(2, 3)), "got 11 = 8 + 3",
        (x(2, 8), x(2, 4)),
    ),
    "joined elsewhere": Twins(
        lambda *a: HEAD[1](torch.cat(a)), (x(2, 6),) * 2, "would make 12",
        (x(2, 6),) * 3, "would",
    ),
    "no batch": Twins(HEAD, (x(3, 2, 2),), "needs a batch dimension", (x(3, 2, 3),), "batch"),
    "features elsewhere": Twins(
        layer(nn.Linear(5, 2)), (x(2, 5, 3),), "has its 5 in dim 1",
        (x(5, 3),), "has its",
    ),
    "scalar": Twins(layer(nn.Linear(1, 2)), (x(),), "got a scalar", (x(1),)),
    "bias": Twins(F.linear, (x(2, 3), x(4, 3), x(5)), "the bias has 5", (x(2, 3), x(4, 3), x(4))),
    "bilinear": Twins(
        layer(nn.Bilinear(2, 3, 1)), (x(1, 2), x(1, 4)), "expects 3 features and got 4",
        (x(1, 2), x(1, 3)),
    ),
    "inner": Twins(
        torch.matmul, (x(2, 3), x(4, 5)), "has 3 columns",
        (x(2, 3), x(3, 5, dtype=F64)), "columns",
    ),
    "untransposed": Twins(torch.matmul, (x(2, 3), x(5, 3)), "transposed", (x(2, 3), x(5, 4)), "transposed"),
    "batches": Twins(
        torch.bmm, (x(1, 2, 3), x(4, 3, 2)), "differ: 1 against 4",
        (x(1, 2, 3), x(4, 3, 2)), None, torch.matmul,
    ),
    "bmm rank": Twins(torch.bmm, (x(2, 3), x(1, 3, 2)), "bmm needs 3 dimensions", (x(1, 2, 3), x(1, 3, 2))),
    "einsum size": Twins(
        lambda a, b: torch.einsum("...d,de", a, b), (x(2, 3), x(4, 5)), "'d' is 3",
        (x(2, 1), x(4, 5)),
    ),
    "einsum rank": Twins(
        lambda a: torch.einsum("bij->b", a), (x(2, 3),), "'bij' names 3 dimensions",
        (x(2, 3, 1),),
    ),
    "channels": Twins(
        CONV, (x(1, 5, 8, 8),), "layer expects 3 channels and got 5",
        (x(1, 3, 8, 8, dtype=F64),), "channels",
    ),
    "groups": Twins(layer(nn.Conv1d(4, 4, 1, groups=2)), (x(1, 2, 5),), "expects 4 channels", (x(1, 4, 5),)),
    "transposed": Twins(
        layer(nn.ConvTranspose1d(4, 2, 3)), (x(1, 2, 1),), "expects 4 channels",
        (x(1, 4, 1),),
    ),
    "channels last": Twins(CONV, (x(2, 8, 8, 3),), "permute(0, 3, 1, 2)", (x(3, 8, 8, 8),), "channels-last"),
    "no channel": Twins(
        layer(nn.Conv2d(1, 2, 1)), (x(4, 8, 8),), "unsqueeze(1)",
        (x(4, 2, 8, 8),), "unsqueeze",
    ),
    "conv rank": Twins(CONV, (x(8, 8),), "expects [N,3,H,W]", (x(3, 8, 8),)),
    "kernel": Twins(CONV, (x(1, 3, 8, 2),), "spans 3, but dim 3 has only 2", (x(1, 3, 8, 3),)),
    "pool": Twins(
        layer(nn.MaxPool2d(2)), (x(1, 1, 1, 4),), "spans 2, but dim 2 has only 1",
        (x(1, 1, 2, 4),),
    ),
    "pool rank": Twins(layer(nn.MaxPool2d(2)), (x(4, 4),), "expects [N,C,H,W]", (x(1, 4, 4),)),
    "lp pool": Twins(
        layer(nn.LPPool1d(1, 3)), (x(1, 1, 2),), "spans 3, but dim 2 has only 2",
        (x(1, 1, 3),),
    ),
    "adaptive pool": Twins(layer(nn.AdaptiveAvgPool2d(2)), (x(4, 4),), "layer expects [N,C,H,W]", (x(1, 4, 4),)),
    "adaptive max": Twins(
        lambda a: F.adaptive_max_pool1d(a, 2, return_indices=True), (x(1, 1, 4, 4),), "expects [N,C,L]",
        (x(1, 4, 4),),
    ),
    "cdist": Twins(torch.cdist, (x(2, 3), x(2, 4)), "points of one width", (x(2, 3), x(5, 3))),
}  # fmt: skip

BROADCASTS = {
    "sizes": Twins(torch.mul, (x(2, 3), x(2, 4)), "has 3 in dim 1 where", (x(2, 3), x(2, 1))),
    "unsqueeze": Twins(torch.mul, (x(2, 5, 3), x(2, 5)), "[:, :, None]", (x(2, 5, 3), x(2, 4)), "None"),
    "order": Twins(torch.add, (x(2, 3), x(3, 2)), "another order", (x(2, 3), x(4, 2)), "order"),
    "rounded": Twins(
        down_and_up, (x(1, 1, 7),), "rounded 7 to 3",
        (x(1, 1, 7),), "rounded", lambda a: F.avg_pool1d(a, 2) + a,
    ),
    "in place": Twins(lambda a, b: a.add_(b), (x(2, 1), x(2, 3)), "can't grow", (x(2, 3), x(2, 1))),
    "in-place rank": Twins(lambda a, b: a.add_(b), (x(3), x(2, 3)), "to 2 dimensions", (x(2, 3), x(3))),
    "expand": Twins(lambda a: a.expand(4, -1), (x(2, 3),), "only a size of 1", (x(1, 3),)),
    "repeat": Twins(lambda a: a.repeat(2, 2), (x(1, 2, 3),), "fewer dimensions", (x(2, 3),)),
    "store": Twins(store, (x(3, 4), x(3, 4)), "doesn't fit the [3,2]", (x(3, 4), x(3, 1))),
    "cat": Twins(
        lambda *a: torch.cat(a), (x(2, 3), x(2, 4)), "join along that one",
        (x(2, 3), x(1, 4)), "would join",
    ),
    "hstack": Twins(
        lambda *a: torch.hstack(a), (x(2, 3), x(1, 3)), "joining along dim 1",
        (x(2, 3), x(2, 4)),
    ),
    "cat rank": Twins(lambda *a: torch.cat(a), (x(2, 3), x(3)), "equal ranks", (x(2, 3), x(0))),
    "stack": Twins(
        lambda *a: torch.stack(a), (x(2, 3), x(1, 3)), "stack needs equal shapes",
        (x(2, 3), x(2, 3)),
    ),
    "scalars": Twins(lambda *a: torch.cat(a), (x(), x()), "use stack", (x(), x(1)), "stack"),
    "hstack rank": Twins(lambda *a: torch.hstack(a), (x(2, 3), x(2)), "hstack needs equal ranks", (x(), x(2))),
    "vstack": Twins(
        lambda *a: torch.vstack(a), (x(2, 3), x(2)), "f32[2] as [1,2], and joining along dim 0",
        (x(2, 3), x(3)),
    ),
    "row_stack": Twins(lambda *a: torch.row_stack(a), (x(2, 3), x(2, 4)), "along dim 0", (x(2, 3), x(4, 3))),
    "dstack": Twins(lambda *a: torch.dstack(a), (x(2, 3), x(3)), "as [1,3,1]", (x(1, 3), x(3))),
    "column_stack": Twins(lambda *a: torch.column_stack(a), (x(2, 3), x(3)), "as [3,1]", (x(2, 3), x(2))),
}  # fmt: skip

VIEWS = {
    "count": Twins(
        lambda a: a.view(2, 8), (x(2, 3, 3),), "dims 1 to 2 make 9 = 3·3",
        (x(2, 2, 4).mT,), "elements",
    ),
    "multiple": Twins(lambda a: a.reshape(-1, 8), (x(2, 9),), "no multiple of the 8", (x(4, 6),)),
    "strides": Twins(
        lambda a: a.t().relu().view(6), (x(2, 3),), "not contiguous since t at",
        (x(2, 4),), "contiguous",
    ),
    "unflatten": Twins(
        lambda a: a.unflatten(1, (2, -1)), (x(1, 5),), "can't be split into [2,-1]",
        (x(1, 6),),
    ),
    "split": Twins(lambda a: a.split([2, 2]), (x(5),), "add up to 4", (x(4),)),
    "topk": Twins(lambda a: a.topk(3), (x(2),), "wants 3 of only 2", (x(3),)),
    "permute": Twins(lambda a: a.permute(1, 0), (x(1, 2, 3),), "permute names 2 dims", (x(2, 3),)),
    "no such dim": Twins(
        lambda a: a.squeeze().softmax(1), (x(1, 3),), "dropped an axis: f32[1,3] → f32[3]",
        (x(2, 3),),
    ),
    "resample": Twins(
        lambda a: F.interpolate(a, (4, 4)), (x(3, 2, 2),), "and 1 spatial dimension",
        (x(1, 3, 2, 2),),
    ),
    "square": Twins(torch.linalg.inv, (x(2, 3),), "needs square matrices", (x(2, 2),), "square"),
    "empty": Twins(lambda a: a[a > 1].max(), (x(3),), "is all False", (2 * x(3),)),
    "narrow": Twins(lambda a: a.narrow(-1, 2, 3), (x(9, 4),), "takes 3 from index 2 on, but dim 1", (x(1, 5),)),
    "t": Twins(torch.t, (x(1, 2, 3),), "t() takes a matrix", (x(2, 3),)),
    "item": Twins(lambda a: a.item(), (x(2),), "2 elements where one is needed", (x(1, 1),)),
    "truth": Twins(lambda a: a if a > 0 else -a, (x(2),), "any() or all()", (x(1),)),
}  # fmt: skip

LAYERS = {
    "batch norm": Twins(layer(nn.BatchNorm1d(4)), (x(2, 5, 4),), "permute(0, 2, 1)", (x(2, 4, 5),)),
    "batch of one": Twins(layer(nn.BatchNorm1d(4)), (x(1, 4),), "one value per channel", (x(1, 4, 2),)),
    "norm rank": Twins(layer(nn.BatchNorm2d(4)), (x(4, 5, 5),), "no batch dimension", (x(2, 5, 5),), "batch"),
    "instance norm": Twins(
        layer(nn.InstanceNorm1d(4, affine=True)), (x(2, 3, 5),), "expects 4 channels",
        (x(2, 4, 5),),
    ),
    "group count": Twins(lambda a: F.group_norm(a, 2), (x(2, 3, 2),), "divide into 2 groups", (x(2, 4, 2),)),
    "layer norm": Twins(layer(nn.LayerNorm(4)), (x(2, 5),), "expects 4 features and got 5", (x(2, 4),)),
    "layer norm 2d": Twins(layer(nn.LayerNorm([3, 4])), (x(2, 4),), "normalises over [3,4]", (x(3, 4),)),
    "key width": Twins(
        F.scaled_dot_product_attention, (x(2, 4), x(3, 5), x(3, 4)), "one width",
        (x(2, 4), x(3, 4), x(3, 5)),
    ),
    "value length": Twins(
        F.scaled_dot_product_attention, (x(2, 4), x(3, 4), x(2, 4)), "one length",
        (x(2, 4), x(3, 4), x(3, 4)),
    ),
    "heads": Twins(
        F.scaled_dot_product_attention, (x(1, 4, 3, 2), *[x(1, 2, 3, 2)] * 2), "enable_gqa",
        (x(1, 4, 3, 2), *[x(1, 3, 3, 2)] * 2), "enable_gqa",
    ),
    "mask": Twins(
        F.scaled_dot_product_attention, (*[x(2, 1, 3, 4)] * 3, x(2, 3)), "to the scores [2,1,3,3]",
        (*[x(2, 1, 3, 4)] * 3, x(2, 1, 1, 3)),
    ),
    "embed dim": Twins(
        layer(ATTENTION), (x(3, 2, 5),) * 3, "layer expects 4 features and got 5",
        (x(3, 2, 4),) * 3,
    ),
    "attention rank": Twins(layer(ATTENTION), (x(1, 3, 2, 4),) * 3, "expects 3 dimensions", (x(3, 4),) * 3),
    "memory batch": Twins(
        layer(ATTENTION), (x(2, 3, 4), *[x(2, 5, 4)] * 2), "unless batch_first=True",
        (x(3, 2, 4), *[x(5, 3, 4)] * 2), "batch_first",
    ),
    "padding mask": Twins(
        attend("key_padding_mask"), (x(2, 5, 4), ids(2, 5)),
        "it reads [steps,batch",
        (x(2, 5, 4), ids(5, 2)), "it reads",
        attend("key_padding_mask", nn.MultiheadAttention(4, 2, batch_first=True)),
    ),
    "attention mask": Twins(
        attend("attn_mask"), (x(5, 2, 4), ids(4, 4)), "[queries,keys] = [5,5]",
        (x(5, 2, 4), ids(4, 5, 5)),
    ),
    "rnn input": Twins(
        layer(nn.GRU(3, 4)), (x(5, 2, 6),), "layer expects 3 features and got 6",
        (x(5, 2, 3),),
    ),
    "rnn state": Twins(
        layer(nn.GRU(3, 4, bidirectional=True)), (x(5, 2, 3), x(1, 2, 4)), "= [2,2,4] and got f32[1,2,4]",
        (x(5, 2, 3), x(2, 2, 4)),
    ),
    "rnn batch": Twins(
        layer(nn.GRU(3, 4)), (x(5, 2, 3), x(1, 5, 4)), "batch_first=False",
        (x(5, 2, 3), x(1, 7, 4)), "batch_first",
    ),
    "cell input": Twins(layer(nn.GRUCell(3, 4)), (x(2, 5),), "expects 3 features and got 5", (x(2, 3),)),
    "cell state": Twins(
        layer(nn.GRUCell(3, 4)), (x(2, 3), x(1, 4)), "[batch,hidden] = [2,4]",
        (x(2, 3), x(2, 4)),
    ),
    "cell state rank": Twins(
        layer(nn.LSTMCell(3, 4)), (x(2, 3), (x(2, 4), x(1, 2, 4))), "[batch,hidden] = [2,4] and got f32[1,2,4]",
        (x(2, 3), (x(2, 4), x(2, 4))),
    ),
    "cell function": Twins(
        torch.gru_cell, (x(2, 3), x(2, 5), x(12, 3), x(12, 4)), "[batch,hidden] = [2,4]",
        (x(2, 3), x(2, 4), x(12, 3), x(12, 4)),
    ),
    "cell pair": Twins(layer(nn.LSTMCell(3, 4)), (x(2, 3), x(2, 4)), "a pair (h, c)", (x(2, 3), (x(2, 4),) * 2)),
    "lstm pair": Twins(
        layer(nn.LSTM(3, 4, 2)), (x(5, 2, 3), x(2, 2, 4)), "a pair (h, c)",
        (x(5, 2, 3), (x(2, 4),) * 2), "pair",
    ),
    "one-layer pair": Twins(
        layer(nn.LSTM(3, 4)), (x(5, 2, 3), x(1, 2, 4)), "layer expects its state as a pair",
        (x(1, 2, 4),), "pair", lambda state: state[1],
    ),
    "prelu": Twins(layer(nn.PReLU(3)), (x(2, 4),), "layer expects 3 channels and got 4", (x(2, 3, 4),)),
    "prelu rank": Twins(F.prelu, (x(3), x(3)), "expects [N,3,…]", (x(3), x(1))),
    "prelu slopes": Twins(F.prelu, (x(2, 3), x(1, 3)), "slopes as a vector", (x(2, 3), x(3))),
    "rms norm": Twins(layer(nn.RMSNorm(4)), (x(2, 5),), "layer expects 4 features and got 5", (x(2, 4),)),
    "rms weight": Twins(
        lambda a, w: F.rms_norm(a, a.shape[-1:], w), (x(2, 5), x(4)), "over [5], but its weight is f32[4]",
        (x(2, 4), x(4)),
    ),
    "shared heads": Twins(
        lambda q, k: F.scaled_dot_product_attention(q, k, k, enable_gqa=True), (x(1, 4, 3, 2), x(1, 3, 3, 2)),
        "4 query heads can't share 3",
        (x(1, 4, 3, 2), x(1, 2, 3, 2)),
    ),
}  # fmt: skip

LOSSES = {
    "batch": Twins(F.cross_entropy, (x(4, 3), ids(5)), "the target must be [4]", (x(4, 3), ids(4))),
    "classes last": Twins(
        F.cross_entropy, (x(2, 5, 3), ids(2, 5)), "has them last",
        (x(2, 5, 3), ids(2, 4)), "last",
    ),
    "column": Twins(F.cross_entropy, (x(4, 3), ids(4, 1)), "squeeze", (x(4, 3), ids(4, 2)), "squeeze"),
    "one-hot": Twins(F.cross_entropy, (x(4, 3), ids(4, 3)), "one-hot rows as floats", (x(4, 3), x(4, 3))),
    "weights": Twins(
        F.cross_entropy, (x(4, 3), ids(4), x(2)), "2 class weights for 3 classes",
        (x(4, 3), ids(4), x(3)),
    ),
    "binary": Twins(
        F.binary_cross_entropy, (x(4, 1), x(4)), "only by a dimension of size 1",
        (x(4, 2), x(4)), "only by",
    ),
    "sizes": Twins(
        F.binary_cross_entropy_with_logits, (x(4, 2), x(4, 1)), "has 2 in dim 1",
        (x(4, 2), x(4, 2)),
    ),
    "probabilities": Twins(F.cross_entropy, (x(4, 3), x(4, 5)), "as probabilities", (x(4, 3), x(4)), "probabilities"),
    "pos_weight": Twins(
        layer(nn.BCEWithLogitsLoss(pos_weight=x(3))), (x(4, 2),) * 2, "the pos_weight has to broadcast",
        (x(4, 3),) * 2,
    ),
    "ranking": Twins(
        layer(nn.MarginRankingLoss()), (x(4), x(4), x(4, 1)), "only by a dimension of size 1",
        (x(4), x(4), x(1)),
    ),
    "ranking sizes": Twins(F.margin_ranking_loss, (x(4), x(4), x(5)), "has 4 in dim 0", (x(4),) * 3),
    "multi margin": Twins(layer(nn.MultiMarginLoss()), (x(4, 3), ids(5)), "must be [4]", (x(4, 3), ids(4))),
    "margin rank": Twins(F.multi_margin_loss, (x(4, 3, 2), ids(4)), "scores of [N,C]", (x(3), ids())),
    "multilabel": Twins(F.multilabel_margin_loss, (x(4, 3), ids(4, 2)), "has 3 in dim 1", (x(4, 3), ids(4, 3))),
    "multilabel soft": Twins(
        layer(nn.MultiLabelSoftMarginLoss()), (x(4, 3), x(4)), "needs equal shapes",
        (x(4, 3), x(3)),
    ),
    "hinge": Twins(F.hinge_embedding_loss, (x(4), x(5)), "needs equal shapes", (x(4), x(1))),
    "soft margin": Twins(layer(nn.SoftMarginLoss()), (x(4, 1), x(4)), "needs equal shapes", (x(4), x(4))),
    "cosine": Twins(
        layer(nn.CosineEmbeddingLoss()), (x(4, 3), x(4, 3), x(3)), "one target for each row",
        (x(4, 3), x(4, 2), x(3)), "target",
    ),
    "cosine rank": Twins(F.cosine_embedding_loss, (x(4, 3), x(3), x(4)), "inputs of [N,D]", (x(3), x(3), x())),
    "triplet": Twins(
        layer(nn.TripletMarginLoss()), (x(4, 3), x(4, 3), x(5, 3)), "has 4 in dim 0",
        (x(4, 3), x(4, 3), x(1, 3)),
    ),
    "triplet rank": Twins(
        F.triplet_margin_with_distance_loss, (x(4, 3), x(3), x(4, 3)), "needs equal shapes",
        (x(3),) * 3,
    ),
    "gaussian": Twins(F.gaussian_nll_loss, (x(4, 3), x(4, 2), x(4, 3)), "has 3 in dim 1", (x(4, 3), x(4, 1), x(4))),
    "variance": Twins(
        layer(nn.GaussianNLLLoss()), (x(4, 3), x(4, 3), x(3)), "the variance",
        (x(4, 3), x(4, 3), x(4, 1)),
    ),
}  # fmt: skip


@each(PRODUCTS)
def test_sizes_that_dont_fit_a_product(twins):
    check(twins)


@each(BROADCASTS)
def test_shapes_that_dont_line_up(twins):
    check(twins)


@each(VIEWS)
def test_views_that_cant_be_taken(twins):
    check(twins)


@each(LAYERS)
def test_sizes_that_dont_fit_a_layer(twins):
    check(twins)


@each(LOSSES)
def test_targets_that_dont_fit_a_loss(twins):
    check(twins)


def test_operands_have_roles_and_the_dims_that_disagree():
    operands = fxdebug.record(CONV, (x(1, 5, 8, 8),)).failure.operands
    assert [(operand.role, operand.dims) for operand in operands] == [
        ("input", (1,)),
        ("weight", (1,)),
        ("bias", ()),
    ]


@pytest.mark.parametrize(
    ("run", "dims"),
    [
        (lambda wide, a: torch.vstack([wide, a[0]]), [(1,), (0,)]),
        (lambda wide, a: torch.dstack([wide, a]), [(1,), (1,)]),
        (lambda wide, a: wide.narrow(1, 4, 3), [(1,)]),
        (lambda wide, a: F.prelu(wide, a[0]), [(1,), (0,)]),
        (lambda wide, a: F.rms_norm(wide, (6,), a[0]), [(1,), (0,)]),
        (lambda wide, a: F.triplet_margin_loss(a, a, wide), [(1,), (1,)]),
        (lambda wide, a: F.gaussian_nll_loss(a, a, wide.exp()), [(1,), (1,)]),
        (lambda wide, a: F.multilabel_soft_margin_loss(wide, a), [(1,), (1,)]),
        (lambda wide, a: a.index_add(0, ids(2), wide), [(1,), (), (1,)]),
        (lambda wide, a: torch.gru_cell(a, wide, x(12, 4), x(12, 4)), [(), (1,), (), ()]),
    ],
)
def test_the_layer_that_set_the_size_is_related_and_its_dim_marked(run, dims):
    report = fxdebug.record(Holder(lambda self, a: run(self.fc(a), a), fc=nn.Linear(4, 6)), (x(2, 4),))
    assert "fc" in {node.module for node in report.nodes if node.name in report.failure.related}
    assert [operand.dims for operand in report.failure.operands] == dims


def test_a_failed_multiply_names_both_projections():
    model = Holder(lambda self, a: F.silu(self.gate(a)) * self.up(a), gate=nn.Linear(4, 6), up=nn.Linear(4, 8))
    said = hints(model, x(2, 4))
    assert "the 6 comes from gate (Linear)" in said
    assert "the 8 from up (Linear)" in said


def test_a_symbolic_trace_gets_the_same_hint():
    assert "1 expects 12 features and got 15 = 3·5" in hints(torch.fx.symbolic_trace(HEAD), x(2, 3, 5))


@pytest.mark.parametrize(
    ("model", "good", "bad", "hint"),
    [
        (layer(nn.Linear(4, 2)), x(3, 4), x(3, 5), "expects 4 features and got 5"),
        (CONV, x(1, 3, 8, 8), x(1, 8, 8, 3), "expects 3 channels and got 8"),
        (HEAD, x(2, 3, 4), x(2, 3, 5), "has 30 elements, and [2,12] needs 24"),
        (layer(nn.LayerNorm(4)), x(3, 4), x(3, 5), "expects 4 features and got 5"),
        (layer(nn.Embedding(4, 2)), ids(3), ids(3) + 7, "holds 7 at [0]"),
    ],
)
def test_aten_ops_get_hints_too(model, good, bad, hint):
    graph = make_fx(model)(good)
    assert hint in hints(graph, bad)
