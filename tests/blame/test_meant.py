"""Non-finite outputs that are there on purpose, each beside a look-alike that is a fault."""

import math

import numpy as np
import pytest
import torch
from torch import nn

import fxdebug
from fxdebug.capture.context import is_replay
from tests.analysis.asking import Holder
from tests.jobs import checking, every_way
from tests.support import failure_of, loaded, red, related, said

NAN, INF = math.nan, math.inf
X = torch.tensor([[1.0, -2.0, 3.0]])
BARRED = torch.tensor([0, INF, 0])
LABELS = torch.tensor([1.0, 0.0, 1.0])


def unknown_where_negative(x):
    return x.masked_fill(x < 0, NAN)


def filled_in(x, blank):
    blank[x > 0] = x[x > 0]
    return blank


def in_many_places(x):
    rows = x.repeat(8, 1)
    for row in range(8):
        rows[row, 1] = NAN
    return rows


def precision(x):
    found = x > 9
    return (found & (x > 0)).sum() / found.sum()


def entropy(counts):
    share = counts / counts.sum()
    return -(share * share.log()).sum()


def outside(x):
    return torch.where(x.sum(1) < 0, x.sum(1), -INF)


MEANT = {
    "masked_fill": unknown_where_negative,
    "where, over a NaN that it drops": lambda x: torch.where(x > 0, x.sqrt(), NAN),
    "where with a tensor": lambda x: torch.where(x > 0, x, torch.tensor(NAN)),
    "a full tensor that is filled in": lambda x: filled_in(x, torch.full_like(x, NAN)),
    "ones times NaN": lambda x: filled_in(x, torch.ones(1, 3) * NAN),
    "padding": lambda x: nn.functional.pad(x, (0, 2), value=NAN),
    "padded sequences": lambda x: nn.utils.rnn.pad_sequence([x[0], x[0, :1]], padding_value=NAN),
    "moved about": lambda x: torch.cat([unknown_where_negative(x), x]).T.double()[:2],
    "in many places": in_many_places,
    "a whole result beside others": lambda x: (x, torch.tensor(NAN)),
    "a mask that fills a batch of one": outside,
    "and a larger one": lambda x: outside(x.repeat(4, 1)),
    "a prior added to one sample": lambda x: outside(x) + x[:, 0],
    "a prior from log(0)": lambda x: (x.sum(1) < 0).float().log() + x[:, 0],
    "a +inf mask that fills a batch of one": lambda x: x[:, 0].masked_fill(x[:, 0] > 0, INF),
    "a metric": lambda x: (x.sum(), 100 * precision(x)),
    "a metric stacked with the loss": lambda x: torch.stack([x.sum(), precision(x)]),
    "a mean of no hits": lambda x: (x > 0)[x > 9].float().mean(),
    "labels that are floats": lambda x: ((x > 9) * LABELS).sum() / (x > 9).float().sum(),
    "an entropy of counts": lambda x: entropy(torch.bincount(x.argmax(1), minlength=3)),
    "a stored +inf mask": lambda x: x + BARRED,
    "a +inf mask from NumPy": lambda x: x + torch.from_numpy(np.array([0, INF, 0], "float32")),
}
FAULTS = {  # with the red node's function
    "written, then computed with": (lambda x: unknown_where_negative(x) * 2, "masked_fill"),
    "written, then summed": (lambda x: unknown_where_negative(x).sum(), "masked_fill"),
    "written everywhere": (lambda x: x.masked_fill(x < 9, NAN), "masked_fill"),
    "computed beside a written one": (lambda x: torch.cat([unknown_where_negative(x), x.sqrt()]), "sqrt"),
    "computed, and kept by where": (lambda x: torch.where(x < 0, x.sqrt(), NAN), "sqrt"),
    "computed among many written": (lambda x: torch.cat([in_many_places(x), x.sqrt()]), "sqrt"),
    "a mask that swallows a loss": (lambda x: outside(x).mean(), "where"),
    "a mask that swallows a batch": (lambda x: outside(x.repeat(4, 1)) + 1, "where"),
    "an overflow in a batch of one": (lambda x: -(x[:, 0] * 200).exp(), "exp"),
    "a masked mean of nothing": (lambda x: (x * (x > 9)).sum() / (x > 9).sum(), "div"),
    "weights from counts, on data": (lambda x: x * ((x > 9) / (x > 9).sum()), "div"),
    "pixels": (lambda x: x.abs().byte().float().sub(2).log(), "log"),
    "a function of whole numbers": (lambda x: torch.special.zeta(x.long() - 9, x.long()), "zeta"),
    "the root of a negative count": (lambda x: ((x > 0).sum() - 9).sqrt(), "sqrt"),
    "weights that are no counts": (lambda x: ((x > 9) * BARRED.sigmoid()).sum() / (x > 9).sum(), "div"),
    "positions that overflow": (lambda x: (x.long() * 1e5).half(), "half"),
    "0 times a mask": (lambda x: (x > 0) * -INF, "mul"),
    "a stored +inf among other numbers": (lambda x: x + torch.from_numpy(np.array([1, INF, 2], "float32")), ""),
}


@pytest.mark.parametrize("model", MEANT.values(), ids=MEANT)
@pytest.mark.parametrize("mode", ["trace", "guard"])
def test_a_value_that_is_meant_is_no_failure(model, mode, reports):
    torch.testing.assert_close(fxdebug.checked(model, mode=mode)(X), model(X), equal_nan=True)
    assert not reports.exists()


@pytest.mark.parametrize(("model", "function"), FAULTS.values(), ids=FAULTS)
@pytest.mark.parametrize("mode", ["trace", "guard"])
def test_its_look_alike_is_one(model, function, mode):
    assert red(failure_of(fxdebug.checked(model, mode=mode, max_reports=0), X)).function == function


def test_the_op_that_makes_nan_of_a_stored_mask_is_red():
    report = fxdebug.record(lambda x: (x + BARRED).softmax(1), (X,))
    assert red(report).function == "softmax"
    assert "constant" in [node.kind for node in related(report)]


def test_a_written_nan_stays_meant_across_a_generators_yields():
    def fill_in(scale):
        found = torch.full((3,), NAN)
        for index in range(3):
            found[index] = 1
            yield found * scale if index and scale else found

    assert len(list(fxdebug.checked(fill_in)(0))) == 3
    assert red(failure_of(list, fxdebug.checked(fill_in, max_reports=0)(2))).function == "full"


@pytest.mark.parametrize("mode", ["trace", "guard"])
@pytest.mark.parametrize("in_place", [True, False])
def test_counts_may_be_kept_as_floats_between_calls(mode, in_place, reports):
    def recall(self, x):
        if in_place:
            self.seen += x[0] > 0
        else:
            self.seen = self.seen + (x[0] > 0)
        return self.hits / self.seen

    model = Holder(recall)
    model.hits, model.seen = torch.zeros(3), torch.zeros(3)
    fxdebug.checked(model, mode=mode)
    assert all(model(X)[1].isnan() for _ in range(2))
    assert not reports.exists()


def test_a_norms_untrained_weight_brings_its_nan_in():
    def run(x, weight):
        return torch.native_batch_norm(x, weight, None, torch.zeros(3), torch.ones(3), True, 0.1, 1e-5)

    assert red(fxdebug.record(run, (torch.randn(4, 3), torch.tensor([1, NAN, 1])))).name == "weight"


def test_running_statistics_are_no_mask():
    norm = nn.BatchNorm1d(3).eval()
    norm.running_mean[1] = INF
    assert red(fxdebug.record(nn.Sequential(norm, nn.Linear(3, 1)), (X.repeat(2, 1),))).target == "0.running_mean"


def tracker(runs):
    def run(self, x):
        runs.append(is_replay())
        return self.layer(x).masked_fill(x == 0, NAN), precision(x)

    return Holder(run, layer=nn.Linear(3, 3)).eval()


@every_way
@pytest.mark.parametrize("first", [0, 12])
def test_meant_values_cost_at_most_one_replay_and_hide_no_fault(way, first, reports):
    runs = []
    model = tracker(runs)
    with checking(way, model), torch.no_grad():
        for step in range(16):
            model(X * 20 if step < first else X.relu())[0].tolist()
        assert not reports.exists()
        assert sum(runs) <= 1
        model.layer.bias.fill_(NAN)
        model(X.relu())
    (report,) = loaded(reports)
    assert "bias" in red(report).target or red(report).function == "fill"


def test_a_failure_outside_training_names_the_option_for_values_that_are_meant():
    def psnr(self, x):
        return -(self.layer(x) * 0).square().mean().log10()

    model = fxdebug.checked(Holder(psnr, layer=nn.Linear(3, 3)), max_reports=0)
    assert "on_nonfinite" not in said(failure_of(model, X))
    assert "on_nonfinite" in said(failure_of(model.eval(), X))
