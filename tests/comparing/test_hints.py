"""Ports and refactors: what `compare` says of each mistake, and that it passes the mended one."""

import copy
import math
import re

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import fxdebug
from tests.analysis.asking import Holder
from tests.support import line_of, red

X = torch.randn(2, 2, 6, 8, generator=torch.Generator().manual_seed(0))
FUTURE = torch.ones(6, 6, dtype=torch.bool).triu(1)


def told(reference, candidate, *args, **options):
    failure = (report := fxdebug.compare(reference, candidate, args or (X,), **options)).failure
    return failure and (red(report).function or red(report).target, "\n".join(failure.hints))


def fused(x):
    return F.scaled_dot_product_attention(x, x.cos(), x.sin(), is_causal=True).tanh()


def by_hand(x, scale=8**-0.5, mask=FUTURE, dim=-1):
    scores = x @ x.cos().mT
    scaled = scores * scale
    masked = scaled.masked_fill(mask, -1e9)
    return (masked.softmax(dim) @ x.sin()).tanh()


@pytest.mark.parametrize(
    ("mistake", "function"), [({"scale": 1 / 8}, "mul"), ({"mask": FUTURE.T}, "masked_fill"), ({"dim": -2}, "softmax")]
)
def test_hand_written_attention_is_followed_into_the_fused_one(mistake, function):
    assert told(fused, lambda x: by_hand(x, **mistake))[0] == function
    assert told(fused, by_hand, backward=True) is None
    assert told(by_hand, fused, backward=True) is None
    assert told(fused, lambda x: by_hand(x, **mistake), X.double())[0] == function


@pytest.mark.parametrize(("last", "function"), [(torch.sin, None), (torch.cos, "cos")])
def test_the_weights_of_one_attention_can_be_used_after_the_next(last, function):
    def port(x):
        weights = (x @ x.cos().mT * 8**-0.5).masked_fill(FUTURE, -1e9).softmax(-1)
        result = by_hand((weights @ x.sin()).tanh())
        weights.double().mean()  # as for a log
        return last(result)

    found = told(lambda x: fused(fused(x)).sin(), port)
    assert (found and found[0]) == function


PADDED = torch.arange(6) >= torch.tensor([[6], [4]])


def heads_by_hand(self, x, scale=0.5, padded=PADDED, order=(0, 1, 2), merge=lambda heads: heads.transpose(1, 2)):
    projected = F.linear(x, self.layer.in_proj_weight, self.layer.in_proj_bias).chunk(3, -1)
    query, key, value = (projected[at].view(2, 6, 2, 4).transpose(1, 2) for at in order)
    scores = (query @ key.mT * scale).masked_fill(FUTURE | padded[:, None, None], -math.inf)
    return self.layer.out_proj(merge(scores.softmax(-1) @ value).reshape(2, 6, 8))


@pytest.mark.parametrize(
    ("mistake", "function"),
    [
        ({}, None),
        ({"scale": 8**-0.5}, "mul"),
        ({"padded": PADDED.flip(0)}, "masked_fill"),
        ({"order": (0, 2, 1)}, "matmul"),
        ({"merge": torch.clone}, "linear"),
    ],
)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_hand_written_heads_are_followed_into_multi_head_attention(mistake, function, dtype):
    layer = nn.MultiheadAttention(8, 2, batch_first=True)
    reference = Holder(lambda self, x: self.layer(x, x, x, PADDED, attn_mask=FUTURE)[0], layer=layer)
    port = Holder(lambda self, x: heads_by_hand(self, x, **mistake), layer=copy.deepcopy(layer).to(dtype))
    found = told(reference, port, X[0] * 2, backward=True)
    assert (found and found[0]) == function


@pytest.mark.parametrize(
    ("options", "shape", "mask"),
    [
        ({}, (6, 8), FUTURE.expand(2, 6, 6)),
        ({"kdim": 4, "vdim": 4, "bias": False}, (6, 3, 8), torch.randn(6, 6, 6)),
        ({"add_bias_kv": True, "add_zero_attn": True}, (6, 3, 8), None),
    ],
)
def test_every_form_of_multi_head_attention_lets_an_earlier_mistake_be_found(options, shape, mask):
    def model(before):
        def forward(self, x):
            x = before(x)
            return self.layer(x, x[..., : layer.kdim], x[..., : layer.vdim], attn_mask=mask)

        return Holder(forward, layer=layer)

    layer, x = nn.MultiheadAttention(8, 2, **options), torch.randn(shape)
    assert told(model(torch.sin), model(torch.cos), x)[0] == "cos"
    assert told(model(torch.sin), model(lambda x: (x - math.pi / 2).cos()), x) is None


GAIN, SHIFT = torch.linspace(0.8, 1.2, 8), torch.linspace(-0.2, 0.3, 8)


def layer_norm(x):
    return F.layer_norm(x.exp(), x.shape[-1:], GAIN.to(x), SHIFT.to(x)).tanh()


def layer_norm_by_hand(x, dim=-1, correction=0, eps=1e-5, root=torch.sqrt, last=torch.tanh):
    x = x.exp()
    weighted = GAIN.to(x) * (x - x.mean(dim, keepdim=True))
    return last(weighted / root(x.var(-1, keepdim=True, correction=correction) + eps) + SHIFT.to(x))


@pytest.mark.parametrize(
    ("mistake", "function", "hint"),
    [
        ({"dim": -2}, "mean", "^$"),
        ({"correction": 1}, "var", r"^var divides by 7, where the reference divides by 8"),
        ({"eps": 0.01}, "add", r"^this adds 0\.01 to the variance of .*, where the reference has eps 1e-05; use"),
        ({"root": torch.log1p}, "log1p", "^$"),
        ({"last": torch.sin}, "sin", "^$"),
    ],
)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_a_hand_written_layer_norm_is_followed_into_the_fused_one(mistake, function, hint, dtype):
    found, said = told(layer_norm, lambda x: layer_norm_by_hand(x, **mistake), X.to(dtype))
    assert found == function
    assert re.search(hint, said)
    assert told(layer_norm, layer_norm_by_hand, X.to(dtype), backward=True) is None


@pytest.mark.parametrize(("eps", "spelled"), [(1e-6, "1e-06"), (None, "its default")])
def test_a_hand_written_rms_norm_with_another_eps_is_told_so(eps, spelled):
    def port(added):
        return lambda x: x * (x.pow(2).mean(-1, keepdim=True) + added).rsqrt()

    norm = nn.RMSNorm(8, eps)
    function, hint = told(norm, port(0.01))
    assert function == "add"
    assert re.fullmatch(rf"this adds 0\.01 to the mean square of .*, where the reference has eps {spelled}; .*", hint)
    assert told(norm, port(1e-6)) is None


def test_a_wrong_scale_is_given_as_a_factor_of_the_fused_ops_own():
    assert "is 0.3536 times the scaled scores of" in told(fused, lambda x: by_hand(x, scale=1 / 8))[1]


def test_a_fused_op_that_differs_from_the_hand_written_one_is_red():
    def without_mask(x):
        return F.scaled_dot_product_attention(x, x.cos(), x.sin()).tanh()

    assert told(by_hand, without_mask) == ("scaled_dot_product_attention", "")


OPS = {
    "an argument": (lambda x: x.softmax(-1), lambda x: x.softmax(2), "softmax has dim 2, where the reference has 3"),
    "a default": (F.leaky_relu, lambda x: F.leaky_relu(x, 0.2), "has negative_slope 0.2, where the reference has 0.01"),
    "a slice": (lambda x: x[..., :4], lambda x: x[..., 4:], "has index [Ellipsis, 4:], where the reference has"),
    "a factor": (lambda x: x.mean(-1), lambda x: x.sum(-1), "this is 8 times the result of mean"),
    "another op": (F.gelu, F.silu, "the reference has gelu where this has silu"),
    "one more": (torch.sin, lambda x: x.sin().clamp(-0.9), "the reference has no clamp here"),
    "one less": (lambda x: x.sin().relu().cos(), lambda x: x.sin().cos(), "this op takes the result of relu"),
    "a dropout": (torch.sin, lambda x: F.dropout(x.sin(), 0.02), "call eval() on both"),
}


@pytest.mark.parametrize("name", OPS)
def test_each_mistake_gets_its_own_hint_and_no_others(name):
    reference, candidate, phrase = OPS[name]
    _, said = told(lambda x: reference(x).exp(), lambda x: candidate(x).exp())
    assert phrase in said
    others = ["times the", "where the reference has", "this op takes", "eval()", "rounding"]
    assert [other for other in others if other in said and other not in phrase] == []


def test_an_extra_op_is_red_though_the_data_comes_from_a_closure():
    layer = nn.Linear(8, 8)
    report = fxdebug.compare(lambda: layer(X.sin()).tanh(), lambda: layer(X.sin() + 1).tanh())
    assert red(report).function == "add"


def test_the_references_line_is_quoted():
    def reference(x):
        return F.layer_norm(x, [8], eps=1e-6)

    report = fxdebug.compare(reference, lambda x: F.layer_norm(x, [8], eps=1e-5), (X,))
    assert report.comparison.line.code == "return F.layer_norm(x, [8], eps=1e-6)"
    assert "eps=1e-5" in line_of(red(report))


def test_a_last_op_that_is_missing_turns_the_output_red():
    function, said = told(lambda x: x.sin().softmax(-1), torch.sin)
    assert function == "output"
    assert "but it returns the result of softmax" in said


REFACTORS = {
    "a scale that has moved": (lambda x: (x * 0.3) @ x.mT, lambda x: (x @ x.mT) * 0.3),
    "another mask": (
        lambda x: by_hand(x),
        lambda x: (x @ x.cos().mT / 8**0.5).masked_fill(FUTURE, -math.inf).softmax(-1).matmul(x.sin()).tanh(),
    ),
    "another layout": (lambda x: x.cumsum(2).tanh(), lambda x: x.transpose(0, 2).cumsum(0).tanh().transpose(0, 2)),
    "written out": (
        lambda x: F.layer_norm(x, [8]),
        lambda x: (x - x.mean(-1, True)) / (x.var(-1, False, True) + 1e-5).sqrt(),
    ),
    "a loop": (lambda x: x.sum(2), lambda x: sum(x.unbind(2))),
    "in place": (lambda x: (x * 2).add(1).relu(), lambda x: (x * 2).add_(1).relu_()),
    "a dim from the other end": (lambda x: x.softmax(-1), lambda x: x.softmax(3)),
    "a shift that a softmax undoes": (lambda x: x.softmax(-1), lambda x: (x - x.amax(-1, True)).softmax(-1)),
}


@pytest.mark.parametrize(("reference", "candidate"), REFACTORS.values(), ids=REFACTORS)
def test_a_refactor_agrees_and_hides_no_later_mistake(reference, candidate):
    assert told(reference, candidate, backward=True) is None
    assert told(lambda x: reference(x).add(1), lambda x: candidate(x).add(1.1))[0] == "add"


def ported(change):
    """The reference multiplies by its weights, and the port has them in layers under other names."""
    first, second = nn.Parameter(torch.randn(8, 8) / 3), nn.Parameter(torch.randn(8, 8) / 3)
    reference = Holder(lambda self, x: ((x @ self.first).tanh() @ self.second).sin(), first=first, second=second)
    port = nn.Sequential(
        nn.Linear(8, 8, bias=False), nn.Tanh(), nn.Linear(8, 8, bias=False), Holder(lambda _, x: x.sin())
    )
    port[0].weight.data = first.data.T.clone()
    port[2].weight.data = change(first.data, second.data, port[2].weight.data).clone()
    return reference, port


LOADS = {
    "is transposed": lambda first, second, own: second,
    "as if it had never been loaded": lambda first, second, own: own,
    "is 2 times": lambda first, second, own: second.T * 2,
    "in 8 of 64 elements: at [3,0]": lambda first, second, own: second.T.index_fill(0, torch.tensor(3), 0),
    "holds the reference's first": lambda first, second, own: first.T,
    "in another order": lambda first, second, own: second.T.roll(1, 0),
}


@pytest.mark.parametrize("phrase", LOADS)
def test_a_weight_that_was_loaded_wrongly_is_red(phrase):
    target, said = told(*ported(LOADS[phrase]))
    assert (target, [other for other in LOADS if other in said]) == ("2.weight", [phrase])


def test_a_weight_that_was_trained_a_little_gets_no_guess_and_a_right_one_no_blame():
    advice = "copy the reference's second into it, unchanged"
    assert told(*ported(lambda first, second, own: second.T + own / 9)) == ("2.weight", advice)
    assert told(*ported(lambda first, second, own: second.T), backward=True) is None


def test_a_transposed_weight_is_still_called_that_after_a_little_training():
    assert "is transposed" in told(*ported(lambda first, second, own: second + own / 20))[1]


@pytest.mark.parametrize("product", [lambda x, w: x @ w.T, lambda x, w: torch.einsum("...i,oi->...o", x, w)])
def test_a_right_weight_is_not_blamed_for_another_ops_way_of_using_it(product):
    weight = nn.Parameter(torch.randn(8, 8))
    reference = Holder(lambda self, x: product(x.tanh(), self.weight), weight=weight)
    assert told(reference, Holder(lambda self, x: F.linear(x.relu(), self.weight), weight=weight)) == ("relu", "")
    assert told(reference, Holder(lambda self, x: F.linear(x.tanh(), self.weight), weight=weight)) is None


@pytest.mark.parametrize(("scale", "correction", "is_told"), [(1, 1, True), (1.5, 0, False)])
def test_a_channels_first_norm_is_followed_into_the_fused_one_and_told_its_correction(scale, correction, is_told):
    def by_hand(x):
        variance = x.var(1, keepdim=True, correction=correction)
        return (x - x.mean(1, keepdim=True)) / (scale * variance + 1e-5).sqrt()

    op, said = told(lambda x: F.layer_norm(x.mT, (8,)).mT, by_hand, torch.randn(2, 8, 5))
    assert (op == "var") == ("give var correction=0" in said) == is_told


@pytest.mark.parametrize("is_swapped", [True, False])
def test_an_op_that_takes_the_other_half_of_a_fused_projection_is_told_so(is_swapped):
    gate, up, down = torch.randn(3, 8, 8)
    both = torch.cat([gate, up])

    def fused_mlp(x):
        halves = F.linear(x, both).chunk(2, -1)
        gated, other = halves[::-1] if is_swapped else halves
        return F.linear(F.silu(gated) * (other if is_swapped else other.abs()), down)

    _, said = told(lambda x: F.linear(F.silu(F.linear(x, gate)) * F.linear(x, up), down), fused_mlp, torch.randn(4, 8))
    assert bool(re.search(r"takes the result of linear at \S+, and not the result of linear_1", said)) == is_swapped


def test_a_difference_that_is_taken_the_other_way_round_is_told_so():
    assert "the other way round; swap them" in told(lambda x: (1 - x).tanh(), lambda x: (x - 1).tanh())[1]


@pytest.mark.parametrize("is_wrong", [True, False])
def test_a_shuffle_by_hand_is_blamed_and_not_the_op_after_it(is_wrong):
    def by_hand(x):
        order = (0, 3, 4, 1, 5, 2) if is_wrong else (0, 1, 4, 2, 5, 3)
        moved = x.view(1, 2, 2, 2, 3, 3).permute(order).reshape(1, 2, 6, 6)
        return (moved * moved.sigmoid()).cumsum(-1)

    found = told(lambda x: F.silu(F.pixel_shuffle(x, 2)).cumsum(-1), by_hand, torch.randn(1, 8, 3, 3))
    assert found[0] in ("view", "permute", "reshape") if is_wrong else found is None


def test_a_bias_that_one_side_lacks_is_named():
    biased, plain = nn.Linear(8, 8), nn.Linear(8, 8, bias=False)
    plain.weight = biased.weight
    hint = "the reference's linear has a bias, and this has none; give it the reference's bias"
    assert told(biased, plain) == ("linear", hint)
    hint = "this linear has a bias, and the reference's has none; build it without a bias"
    assert told(plain, biased) == ("linear", hint)
    biased.bias.data.zero_()
    assert told(biased, plain) is None


def test_a_ports_far_off_weight_is_red_though_little_of_it_reaches_the_output():
    def damped(model):
        return Holder(lambda self, x: x + self.model(x) / 30, model=model)

    reference, port = ported(lambda first, second, own: second)
    report = fxdebug.compare(damped(reference), damped(port).bfloat16(), (X,))
    assert (red(report).target, report.comparison.error < report.comparison.tolerance) == ("model.2.weight", True)
    reference, port = ported(lambda first, second, own: second.T)
    assert told(damped(reference), damped(port).bfloat16()) is None


def test_the_ops_that_build_a_mask_are_the_last_suspects():
    def reference(x, lengths):
        return (x + 1e9 * (lengths[:, None] - 1 - torch.arange(8)).clamp(max=0)).softmax(-1)

    def port(x, lengths, fill=-1e9):
        return x.where(torch.arange(8) < lengths[:, None], fill).softmax(-1)

    given = X[0, 0, :2], torch.tensor([8, 5])
    assert told(reference, lambda *args: port(*args, fill=0), *given)[0] == "where"
    assert told(reference, port, *given) is None


def test_large_negative_numbers_are_masks_only_where_they_stand_apart():
    assert told(lambda x: x.sign() * 1e10, lambda x: torch.where(x < 0, -3e10, x.sign() * 1e10)) is not None
    assert told(lambda x: x.abs().sum() * -1e9, lambda x: x.abs().sum() * -2e9)[0] == "mul"
    assert told(lambda x: x.masked_fill(x < 0, -1e9), lambda x: x.masked_fill(x < 0, -3e10)) is None


def test_whole_numbers_that_no_rounding_touched_must_all_agree():
    ids = torch.arange(100_000)
    assert told(lambda ids: ids.clamp(max=99_999), lambda ids: ids.clamp(max=99_998), ids)[0] == "clamp"
    x = ids.double()
    assert told(lambda x: (x > 0).long(), lambda x: (x.float() + 1e-9 > 0).long(), x) is None


def test_rows_of_a_table_that_are_never_looked_up_make_no_difference():
    table = nn.Embedding(9, 4)
    other = copy.deepcopy(table)
    other.weight.data[8] = 0
    assert told(table, other, torch.arange(8)) is None
    assert told(table, other, torch.arange(9))[0] == "weight"


def variance(self, x):
    x = x * self.gain
    return (x * x).mean(-1) - x.mean(-1) ** 2


def test_cancellation_in_low_precision_is_red_where_the_error_jumps():
    model = Holder(variance, gain=nn.Parameter(torch.ones(8)))
    function, said = told(model, copy.deepcopy(model).bfloat16(), X + 30)
    assert (function, said.partition(":")[0]) == ("sub", "cancellation")
    assert told(model, copy.deepcopy(model).bfloat16(), X) is None


class Square(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, slope):
        ctx.save_for_backward(x)
        ctx.slope = slope
        return x * x

    @staticmethod
    def backward(ctx, gradient):
        return ctx.slope * ctx.saved_tensors[0] * gradient, None


def test_a_wrong_custom_backward_is_found_only_with_backward():
    def reference(x):
        return x.sin().square().exp()

    def candidate(x, slope=1):
        return Square.apply(x.sin(), slope).exp()

    assert told(reference, candidate) is None
    assert told(reference, lambda x: candidate(x, 2), backward=True) is None
    function, said = told(reference, candidate, backward=True)
    assert function == "Square"
    assert "is 0.5 times the reference's" in said
    assert "Square.backward" in said


def test_a_rounding_that_crosses_a_kink_is_called_that():
    def run(x, nudge):
        return ((x + nudge) - 1).relu() + x

    x = torch.tensor([1.0, 2.0])
    function, said = told(lambda x: run(x, 0.0), lambda x: run(x, 1e-7), x, backward=True)
    assert (function, "has tipped some" in said) == ("relu", True)
    assert told(lambda x: run(x, 0.0), lambda x: run(x, 1e-7), x + 1, backward=True) is None


def test_a_gradient_that_the_reference_stops_is_a_mismatch():
    def run(x, cut=torch.clone):
        return x.cos() * cut(x.sin())

    assert "look for a detach" in told(lambda x: run(x, torch.detach), run, backward=True)[1]
    assert told(lambda x: run(x, torch.detach), lambda x: x.cos() * x.detach().sin(), backward=True) is None


def test_of_a_tensors_users_the_one_that_cuts_the_graph_is_red():
    def run(x, cut=torch.clone):
        hidden = x.sin()
        return hidden.cos() * cut(hidden)

    function, said = told(run, lambda x: run(x, torch.detach), backward=True)
    assert (function, "without a graph" in said) == ("detach", True)


@pytest.mark.parametrize("cut", [torch.clone, torch.detach])
def test_a_state_that_an_rnn_by_hand_detaches_is_red(cut):
    def by_hand(self, x):
        states = [torch.zeros(6, 8)]
        for step in x:
            taken = F.linear(step, self.rnn.weight_ih_l0) + F.linear(cut(states[-1]), self.rnn.weight_hh_l0)
            states.append(taken.tanh())
        return torch.stack(states[1:])

    rnn = nn.RNN(8, 8, bias=False)
    found = told(Holder(lambda self, x: self.rnn(x)[0], rnn=rnn), Holder(by_hand, rnn=rnn), X[0], backward=True)
    assert found is None if cut is torch.clone else (found[0], "without a graph" in found[1]) == ("detach", True)


@pytest.mark.parametrize(("slope", "function"), [(1, "Square"), (2, None)])
def test_a_custom_backward_is_asked_for_the_inputs_gradient(slope, function):
    layer = nn.Linear(8, 8)
    reference = Holder(lambda self, x: self.layer(x * x), layer=layer)
    found = told(reference, Holder(lambda self, x: self.layer(Square.apply(x, slope)), layer=layer), backward=True)
    assert (found and found[0]) == function


def test_a_built_ins_argument_is_named_as_aten_names_it():
    assert "has count_include_pad False" in told(nn.AvgPool2d(3, 2, 1), nn.AvgPool2d(3, 2, 1, False, False))[1]
