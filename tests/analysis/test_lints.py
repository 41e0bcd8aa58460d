import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

import fxdebug
from tests import models
from tests.analysis.asking import Holder, x


def lints(model, *args):
    return [(lint.kind, lint.message) for lint in fxdebug.record(model, args).lints]


def two_layers(run):
    return Holder(run, body=nn.Linear(2, 2, bias=False), head=nn.Linear(2, 2, bias=False))


def forgets_to_assign(a):
    a.relu().mul(2).tanh()
    return a + 1


def forgets_a_piece(a):
    mean, spread, gate = a.chunk(3)  # noqa: RUF059
    return mean * spread


def discards_a_piece(a):
    mean, spread, _ = a.chunk(3)
    return mean * spread


def fills_columns(a):
    table = torch.zeros(2, 2) * a
    table[0].add_(a)
    table[1].add_(a)
    return table


def stops_early(a):
    for row in a:
        return row


def under_no_grad(self, a):
    with torch.no_grad():
        hidden = self.body(a)
    return self.head(hidden)


def keeps_a_side_loss(self, a):
    self.side_loss = self.body(a).sum()
    return self.head(a)


def test_an_unused_input_is_named():
    assert lints(lambda a, mask: a + 1, x(2), x(2)) == [("unused-input", "the input mask is never used")]


def test_a_dead_chain_is_reported_once_at_its_end():
    assert lints(forgets_to_assign, x(2)) == [("unused-result", "the result of tanh reaches no output")]


def test_a_dead_in_place_op_is_reported():
    assert lints(lambda a: ((a * 2).relu_(), a)[1], x(2))[0][0] == "unused-result"


def test_a_loop_of_dead_ends_is_one_warning():
    def loop(a):
        for _ in range(4):
            a.sin()
        return a

    assert lints(loop, x(2)) == [("unused-result", "the result of sin reaches no output (and 3 more like it)")]


def test_an_unused_piece_is_named():
    assert lints(forgets_a_piece, x(3)) == [("unused-piece", "gate, piece 2 of the 3 from chunk, is never used")]


def test_a_split_with_no_piece_used_is_one_dead_end():
    assert [kind for kind, _ in lints(lambda a: (a.chunk(2), a)[1], x(2))] == ["unused-result"]


@pytest.mark.parametrize(
    ("run", "why", "related"),
    [
        (lambda self, a: self.head(self.body(a).detach()), "detach at", "detach"),
        (lambda self, a: self.head(self.body(a).relu().data), ".data at", "data"),
        (under_no_grad, "no_grad", "linear"),
        (lambda self, a: self.head(a) * self.body(a).argmax(), "no gradient to pass back", "argmax"),
        (lambda self, a: self.head(a) * self.body(a).sum().item(), "no gradient to pass back", "item"),
        (lambda self, a: self.head(a), "it is not used", None),
    ],
)
def test_a_parameter_without_a_gradient_says_what_cut_it_off(run, why, related):
    report = fxdebug.record(two_layers(run), (x(2),))
    functions = {node.name: node.function for node in report.nodes}
    (lint,) = report.lints
    assert lint.kind == "no-gradient"
    assert lint.message.startswith("body.weight gets no gradient")
    assert why in lint.message
    assert [functions[name] for name in lint.related] == ([related] if related else [])


def test_many_parameters_behind_one_detach_are_abridged():
    body = nn.Sequential(*(nn.Linear(2, 2) for _ in range(10)))
    found = lints(Holder(lambda self, a: self.body(a).detach(), body=body), x(2))
    assert len(found) == 8
    assert found[-1][1].endswith("(and 12 more like it)")


@pytest.mark.parametrize(
    ("model", "args"),
    [
        (lambda a, b: a.view(b.shape), (x(2), x(2))),
        (lambda a, b: a * b.sum().item(), (x(2), x(2))),
        (lambda a: a.max(0)[0], (x(2),)),
        (lambda a, b: (b.add_(1), a)[1], (x(2), x(2))),
        (discards_a_piece, (x(3),)),
        (lambda a: sum(a.split([0, 2])[1:]), (x(2),)),
        (fills_columns, (x(2),)),
        (stops_early, (x(3),)),
        (lambda a: torch.distributions.Normal(a, 1).sample(), (x(2),)),
        (Holder(lambda self, a: self.rnn(a)[0], rnn=nn.LSTM(2, 2)), (x(3, 1, 2),)),
        (Holder(lambda self, a: self.rnn(a)[0], rnn=nn.LSTM(2, 2)), (x(3, 2),)),
        (
            Holder(lambda self, a: self.attn(a, a, a)[1], attn=nn.MultiheadAttention(2, 1, batch_first=True)),
            (x(1, 3, 2),),
        ),
        (nn.BatchNorm1d(2), (x(3, 2),)),
        (nn.utils.parametrizations.spectral_norm(nn.Linear(2, 2)), (x(2),)),
        (two_layers(lambda self, a: self.head((h := self.body(a)) + (h.round() - h).detach())), (x(2),)),
        (two_layers(keeps_a_side_loss), (x(2),)),
        (two_layers(lambda self, a: self.head(self.body(a).detach())).requires_grad_(False), (x(2),)),
        (
            two_layers(lambda self, a: self.head(checkpoint(self.body, a, use_reentrant=True))),
            (x(2).requires_grad_(),),
        ),
        (two_layers(lambda self, a: self.head(checkpoint(self.body, a, use_reentrant=False))), (x(2),)),
    ],
)
def test_ordinary_code_gets_no_warning(model, args):
    assert lints(model, *args) == []


def test_nothing_is_said_of_gradients_under_no_grad():
    model = two_layers(lambda self, a: F.linear(self.body(a).detach(), self.head.weight.t()))
    with torch.no_grad():
        assert lints(model, x(2)) == []


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_what_unrecorded_code_may_have_used_is_not_reported():
    scripted = torch.jit.CompilationUnit("def double(a):\n    return a * 2\n").double
    assert lints(two_layers(lambda self, a: self.head(scripted(self.body(a)))), x(2)) == []


def test_a_run_that_raised_has_no_lints():
    assert lints(lambda a, unused: a.view(5), x(2), x(2)) == []


def test_a_watched_block_is_judged_by_its_backward():
    model = two_layers(lambda self, a: self.head(self.body(a).detach()))
    with pytest.raises(fxdebug.NonFiniteError), fxdebug.watch():
        (model(x(2)) * 0).sum().sqrt().backward()
    assert [lint.message.split()[0] for lint in fxdebug.last_report().lints] == ["body.weight"]


@pytest.mark.parametrize("name", models.NAMES)
@pytest.mark.parametrize("training", [True, False])
def test_real_models_get_only_true_warnings(name, training):
    model, args, kwargs = models.build(name)
    found = fxdebug.record(model.train(training), args, kwargs).lints
    # Mamba's mixer computes A for a fused kernel, and its fallback computes it again.
    assert [lint.message for lint in found if not (name == "mamba" and lint.message.startswith("A "))] == []
