import torch
from torch import nn
from torch.nn import functional as F

import fxdebug
from tests.analysis.asking import Holder, Twins, check, each, hints, ids, layer, leaf, values, x

LINEAR = layer(nn.Linear(3, 2))
TABLE = layer(nn.Embedding(4, 2))
F64, I64 = torch.float64, torch.int64


def longs(*numbers):
    return values(*numbers, dtype=I64)


def three_dims(hidden):
    batch, steps, width = hidden.shape
    return hidden.view(batch * steps, width)


def three_pieces(packed):
    query, key, value = packed.split(2)
    return query + key + value


def two_results(step, hidden):
    output, state = step(hidden)
    return output + state


def three_results(self, steps):
    output, hidden, cell = self.rnn(steps)
    return output, hidden, cell


def scaled(hidden, scale):
    return hidden.mean() if scale.ndim else hidden


def positions(cached, steps):
    return TABLE((torch.arange(steps) + cached).unsqueeze(0))


class Outputs(dict):
    pass


class Forgetful(nn.Module):
    def forward(self, hidden):
        hidden.relu()


DTYPES = {
    "input": Twins(
        LINEAR, (x(1, 3, dtype=F64),), "is float64 but layer.weight is float32",
        (x(1, 4),), "float32",
    ),
    "promoted": Twins(
        lambda a, b: LINEAR(a * b), (x(3), x(3, dtype=F64)), "promoted",
        (x(3, dtype=F64),) * 2, "promoted",
    ),
    "cast": Twins(
        lambda a: LINEAR(a.half().relu()), (x(3),), "the float16 comes from half at",
        (x(3),), None, LINEAR,
    ),
    "indices": Twins(TABLE, (x(2),), "layer needs int64 indices", (ids(2).int(),)),
    "labels": Twins(F.cross_entropy, (x(2, 3), x(2)), "needs int64 class numbers", (x(2, 3), x(2, 3))),
    "mask": Twins(
        lambda a, m: a.masked_fill(m, 0), (x(2), ids(2)), "needs a bool mask",
        (x(2), ids(3).bool()), "needs a bool",
    ),
    "mean": Twins(torch.mean, (ids(2),), "mean doesn't take int64", (x(2),)),
    "std": Twins(torch.std, (ids(2),), "std doesn't take int64", (x(2),)),
    "softmax": Twins(lambda a: a.softmax(0), (ids(2),), "softmax doesn't take int64", (x(2),)),
    "bool minus": Twins(lambda a: 1 - a, (ids(2).bool(),), "doesn't take bool", (ids(2),)),
    "in place": Twins(lambda a: a.div_(2), (ids(2),), "the result has to fit", (x(2),)),
    "device": Twins(torch.add, (x(2).to("meta"), x(2)), "is on cpu but", (x(2).to("meta"), x())),
    "factory": Twins(lambda a: a + torch.ones(2), (x(2).to("meta"),), "given no device", (x(3),), "device"),
    "negation": Twins(torch.neg, (ids(2).bool(),), "neg doesn't take bool", (ids(2),)),
    "inversion": Twins(lambda a: ~a, (x(2),), "doesn't take float32", (ids(2),)),
    "rnn": Twins(layer(nn.LSTM(3, 2)), (x(1, 3, dtype=F64),), "layer has float32 weights and got", (x(1, 3),)),
    "long labels": Twins(F.binary_cross_entropy_with_logits, (x(2), ids(2)), "is int64 but", (x(2), x(2))),
    "attention mask": Twins(
        F.scaled_dot_product_attention, (*[x(2, 2)] * 3, ids(2, 2)), "needs a bool or floating attn_mask",
        (*[x(2, 2)] * 3, x(2, 2, dtype=F64)), "needs",
    ),
}  # fmt: skip

INDICES = {
    "table": Twins(
        TABLE, (longs(1, 9, 8),), "holds 9 at [1], but layer has 4 rows (0 to 3); 2 of 3",
        (longs(3),),
    ),
    "one too high": Twins(TABLE, (longs(1, 4),), "one too high", (longs(4, 9),), "one too high"),
    "class": Twins(
        F.cross_entropy, (x(2, 3), longs(-100, 5)), "holds 5 at [1], but there are 3 classes",
        (x(2, 3), longs(-100, 2)),
    ),
    "ignore": Twins(
        F.nll_loss, (x(2, 3), longs(0, -1)), "pass ignore_index=-1",
        (x(2, 3), longs(0, 7)), "ignore_index",
    ),
    "one-hot": Twins(lambda a: F.one_hot(a, 3), (longs(5),), "there are 3 classes", (longs(2),)),
    "gather": Twins(
        lambda a, i: a.gather(1, i), (x(1, 3), longs([-1])), "holds -1 at [0,0], but dim 1",
        (x(1, 3), longs([2])),
    ),
    "gather rank": Twins(
        lambda a, i: a.gather(1, i), (x(2, 3), ids(2)), "an index of 2 dimensions",
        (x(2, 3), ids(2, 1)),
    ),
    "gather size": Twins(
        lambda a, i: a.gather(1, i), (x(2, 3), ids(3, 1)), "is larger than",
        (x(2, 3), ids(2, 5)),
    ),
    "subscript": Twins(
        lambda a, i: a[..., i], (x(9, 3), longs(-3, 5)), "holds 5 at [1], but dim 1",
        (x(9, 3), longs(-3)),
    ),
    "number": Twins(lambda a: a[:, None, 3], (x(5, 3),), "no index 3", (x(3, 5),)),
    "too many": Twins(lambda a: a[:, 0], (x(5),), "only 1 dimension to index", (x(5, 1),)),
    "mask": Twins(lambda a, m: a[m > 0], (x(2, 3), x(3)), "doesn't cover", (x(2, 3), x(2))),
    "scatter src": Twins(
        lambda a, i, s: a.scatter(1, i, s), (x(2, 3), ids(2, 2), x(2, 1)), "f32[2,1] in dim 1",
        (x(2, 3), ids(2, 2), x(2, 5)),
    ),
    "index count": Twins(
        lambda a, i, s: a.index_add(0, i, s), (x(5, 3), ids(2), x(4, 3)), "needs as many indices as s f32[4,3]",
        (x(5, 3), ids(4), x(4, 3)),
    ),
    "source": Twins(
        lambda a, i, s: a.index_copy(0, i, s), (x(5, 3), ids(2), x(2, 4)), "equal sizes outside dim 0",
        (x(5, 3), ids(2), x(2, 3)),
    ),
    "source rank": Twins(
        lambda a, i, s: a.index_add_(0, i, s), (x(5, 3), ids(2), x(2)), "a source of 2 dimensions",
        (x(5), ids(2), x(2)),
    ),
    "index rank": Twins(
        lambda a, i: a.index_select(0, i), (x(5), ids(2, 1)), "an index of 1 dimension",
        (x(5), ids(2)),
    ),
    "long sequence": Twins(
        positions, (0, 5), "longer than the table: it has 5 positions, and there is room for 4",
        (0, 5), "too high",
    ),
    "long cache": Twins(
        positions, (4, 1), "longer than the table: it has got as far as position 4",
        (longs(0, 1, 2, 3, 4),), "sequence", TABLE,
    ),
    "counted tokens": Twins(
        lambda mask: TABLE(mask.cumsum(0) * mask - 1), (ids(5) + 1,), "it has 5 positions",
        (longs(1, 1, 0, 0, 1, 1),), "sequence", lambda starts: TABLE(starts.cumsum(0)),
    ),
    "even rows": Twins(
        lambda step: TABLE(torch.arange(0, 6, step)), (1,), "sequence is longer",
        (2,), "sequence",
    ),
    "given positions": Twins(
        lambda position_ids: TABLE(position_ids), (longs([6]),), "as far as position 6",
        (longs([-1]),), "sequence",
    ),
    "positions from 1": Twins(positions, (1, 4), "if they began at 0", (1, 4), "longer"),
    "counted rows": Twins(
        lambda a: a[torch.arange(3), 0], (x(2, 2),), "holds 2 at [2]",
        (x(2, 2),), "sequence",
    ),
}  # fmt: skip

PYTHON = {
    "shape": Twins(three_dims, (x(2, 3),), "hidden f32[2,3] has 2 dimensions, for 3 names", (x(1, 2, 3),)),
    "axis": Twins(
        lambda a: three_dims(a[None]), (x(1, 2, 3),), "added an axis",
        (x(1, 2, 3, 4),), "axis", three_dims,
    ),
    "too many pieces": Twins(three_pieces, (x(8),), "made 4 pieces for 3 names", (x(6),)),
    "too few pieces": Twins(three_pieces, (x(4),), "made 2 pieces for 3 names", (x(6),)),
    "one tensor": Twins(
        two_results, (torch.relu, x(3, 2)), "its 3 rows were unpacked into 2 names",
        (torch.sort, x(3, 2)),
    ),
    "results": Twins(
        Holder(three_results, rnn=nn.LSTM(2, 2)), (x(3, 2),), "gave 2 values for 3 names",
        (x(3, 5),), "names",
    ),
    "pair to a layer": Twins(
        lambda a: LINEAR(a.max(0)), (x(2, 3),), "is a tuple, not a tensor",
        (x(2, 4),), "tuple", LINEAR,
    ),
    "pair to an op": Twins(
        lambda a: F.relu(layer(nn.GRU(2, 2))(a)), (x(3, 2),), "returns (output, state)",
        (x(2),), "state", lambda a: F.relu(a.sort()),
    ),
    "output object": Twins(
        lambda a: LINEAR(Outputs(hidden=a)), (x(3),), "of type Outputs",
        (x(4),), "type", LINEAR,
    ),
    "none": Twins(scaled, (x(2), None), "scale is None", (x(2), 2.0)),
    "no return": Twins(
        nn.Sequential(Forgetful(), nn.Tanh()), (x(2),), "0 (Forgetful) returned None",
        (x(2),), "None", Holder(lambda self, a: (self.log(a), a.view(5)), log=Forgetful()),
    ),
    "input count": Twins(torch.fx.symbolic_trace(nn.Tanh()), (x(2), x(2)), "expected 1 input", (x(2),)),
}  # fmt: skip

REFUSALS = {
    "nan": Twins(
        lambda a: a.sqrt().multinomial(1), (values(1, -1),), "holds NaN, born in sqrt",
        (values(1, 0),),
    ),
    "nan by the way": Twins(
        lambda a: torch.distributions.Normal(a.log(), 1), (values(-1),), "born in log",
        (values(-1),), "NaN", lambda a: a.log().view(3),
    ),
    "constraint": Twins(
        lambda a: torch.distributions.Normal(0, a * 2), (values(-1),), "must be above 0, but mul",
        (values(1),),
    ),
    "logits": Twins(F.binary_cross_entropy, (values(-2, 3), x(2)), "from -2 to 3", (values(0, 1), x(2))),
    "targets": Twins(
        F.binary_cross_entropy, (values(3), x(1)), "with_logits",
        (x(1), values(255)), "with_logits",
    ),
    "zero row": Twins(lambda a: a.multinomial(1), (values([1, 0], [0, 0]),), "row [1] of", (values([1, 0]),)),
    "equal rows": Twins(torch.linalg.inv, (x(2, 2),), "rows 0 and 1", (values([1, 2], [2, 4]),), "rows"),
    "indefinite": Twins(
        torch.linalg.cholesky, (values([1, 2], [2, 1]),), "run from -1 to 3",
        (torch.eye(2),),
    ),
    "jitter": Twins(torch.linalg.cholesky, (x(2, 2),), "identity", (values([1, 2], [2, 1]),), "identity"),
    "asymmetric": Twins(
        torch.linalg.cholesky, (values([1, 0], [2, 1]),), "not symmetric",
        (x(2, 2),), "symmetric",
    ),
    "leaf": Twins(lambda a: a[:1].mul_(2), (leaf(1, 2),), "a leaf that needs a gradient", (values(1, 2),)),
    "piece": Twins(lambda a: (a * 2).chunk(2)[0].relu_(), (leaf(1, 2),), "a piece of chunk", (values(1, 2),)),
}  # fmt: skip


@each(DTYPES)
def test_the_odd_dtype_or_device(twins):
    check(twins)


@each(INDICES)
def test_indices_out_of_range(twins):
    check(twins)


@each(PYTHON)
def test_plain_python_that_fails(twins):
    check(twins)


@each(REFUSALS)
def test_values_that_an_op_refuses(twins):
    check(twins)


def test_the_one_half_layer_is_the_odd_one():
    model = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2), nn.Linear(2, 2).half())
    assert hints(model, x(2)).startswith("2.weight is float16 but")


def test_a_shape_error_under_autocast_says_nothing_of_dtypes():
    with torch.autocast("cpu"):
        assert "float" not in hints(nn.Sequential(nn.Linear(2, 3), nn.Linear(2, 2)), x(1, 2))


def test_a_plain_attribute_is_said_to_stay_behind():
    model = Holder(lambda self, a: self.fc(a) + self.offset, fc=nn.Linear(2, 2), offset=x(2)).to("meta")
    assert "the plain attribute offset; register it with register_buffer" in hints(model, x(2).to("meta"))


def test_out_of_memory_lists_the_largest_tensors_but_no_views():
    def outer(points):
        wide = points.expand(2**22, -1, -1)
        return wide * wide.transpose(0, 1)

    failure = fxdebug.record(outer, (x(1, 1, 256),)).failure
    assert failure.hints[0] == "the result would be f32[4194304,4194304,256], 16 PiB"
    assert failure.hints[1].splitlines()[1:] == ["  f32[1,1,256], 1 KiB, from the input points"]
