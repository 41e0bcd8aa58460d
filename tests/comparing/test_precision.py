"""No dtype hides a wrong op, and no rewrite that keeps the function is taken for one."""

import copy
import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import fxdebug
from tests.analysis.asking import Holder
from tests.support import Apply, red

X = torch.randn(2, 12, 16, generator=torch.Generator().manual_seed(0))
DTYPES = [torch.float32, torch.bfloat16]


def found(reference, candidate, x=X, **options):
    report = fxdebug.compare(reference, candidate, (x,), **options)
    return report.failure and (red(report).function or red(report).target)


def drowned(step):
    """Next to nothing of the step reaches the output."""
    return lambda x: x + step(x) / 1000


def attention(x, scale=0.25, window=12):
    scores = (x @ x.cos().mT * scale).masked_fill(~torch.ones(12, 12, dtype=torch.bool).tril().triu(1 - window), -1e9)
    return scores.softmax(-1) @ x


WRONG = {
    "silu": (F.gelu, F.silu),
    "gelu": (F.gelu, lambda x: F.gelu(x, approximate="tanh")),
    "layer_norm": (lambda x: F.layer_norm(x, [16], eps=1e-5), lambda x: F.layer_norm(x, [16], eps=1e-6)),
    "mul": (attention, lambda x: attention(x, scale=0.252)),
    "triu": (attention, lambda x: attention(x, window=11)),
    "index_fill": (torch.tanh, lambda x: x.tanh().index_fill(-1, torch.tensor([15]), 0)),
}


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("function", WRONG)
def test_a_wrong_op_is_red_though_it_drowns_in_the_outputs_rounding(function, dtype):
    reference, candidate = map(drowned, WRONG[function])
    assert found(reference, candidate, X.to(dtype)) == function


def test_a_last_cast_excuses_nothing_before_it():
    assert found(lambda x: x.exp().half(), lambda x: (x.exp() * 1.001).half()) == "mul"
    assert found(lambda x: x.exp().half(), lambda x: (math.e**x).bfloat16()) is None


def test_a_drowned_difference_is_given_as_it_is_in_float64():
    report = fxdebug.compare(*map(drowned, WRONG["silu"]), (X.bfloat16(),))
    assert report.comparison.error < report.comparison.tolerance
    assert "with both sides in float64" in report.failure.message


def layers(*modules):
    torch.manual_seed(0)
    model = nn.Sequential(*modules)
    for weight in model.state_dict().values():
        if weight.is_floating_point():
            weight.uniform_(0.5, 1.5) if weight.ndim == 1 else weight.normal_(0, 0.3)
    return model.eval()


def fold_a_norms_scale(model):
    model[1].weight.mul_(model[0].weight)
    model[0].bias.div_(model[0].weight)
    model[0].weight.fill_(1)


def permute_channels(model):
    order = torch.arange(8).flip(0)
    for tensor in (*model[0].parameters(), *model[1].parameters(), model[1].running_mean, model[1].running_var):
        tensor.copy_(tensor[order])
    model[3].weight.copy_(model[3].weight[:, order])


def fuse_batch_norm(model):
    model[0], model[1] = nn.utils.fuse_conv_bn_eval(model[0], model[1]), nn.Identity()


def move_a_scale(model):
    model[0].weight.mul_(0.3)
    model[1] = nn.Identity()


def scale_before_a_norm(model):
    model[0].weight.mul_(2)


def balance_queries_and_keys(model):
    model[0].queries.weight.mul_(3)
    model[0].keys.weight.div_(3)


def attending():
    def forward(self, x):
        return F.scaled_dot_product_attention(self.queries(x) / 4, self.keys(x), x)

    return layers(Holder(forward, queries=nn.Linear(16, 16, bias=False), keys=nn.Linear(16, 16, bias=False)))


def move_a_bias(model):
    model[1].bias.add_(model[1].weight @ model[0].bias)
    model[0].bias.zero_()


def convolutions():
    return layers(nn.Conv1d(12, 8, 3), nn.BatchNorm1d(8), nn.ReLU(), nn.Conv1d(8, 4, 3))


REWRITES = [
    (lambda: layers(nn.LayerNorm(16), nn.Linear(16, 8)), fold_a_norms_scale),
    (convolutions, permute_channels),
    (lambda: convolutions().train(), permute_channels),
    (convolutions, fuse_batch_norm),
    (lambda: nn.Sequential(nn.Conv1d(12, 8, 3), nn.BatchNorm1d(8), nn.ReLU()).eval(), fuse_batch_norm),
    (attending, balance_queries_and_keys),
    (lambda: layers(nn.Linear(16, 8), nn.Linear(8, 8)), move_a_bias),
    (lambda: layers(nn.Linear(16, 8, bias=False), Apply(lambda x: x * 0.3), nn.Tanh()), move_a_scale),
    (lambda: layers(nn.Linear(16, 8, bias=False), nn.RMSNorm(8, 1e-6)), scale_before_a_norm),
]


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(("build", "rewrite"), REWRITES)
def test_a_rewrite_agrees_and_hides_no_mistake_before_or_after_it(build, rewrite, dtype):
    model = build().to(dtype)
    rewritten = copy.deepcopy(model)
    with torch.no_grad():
        rewrite(rewritten)
    assert found(model, rewritten, backward=True) is None
    assert found(nn.Sequential(model, nn.GELU()), nn.Sequential(rewritten, nn.SiLU())) == "silu"
    assert found(nn.Sequential(nn.GELU(), model), nn.Sequential(nn.SiLU(), rewritten)) == "silu"


def test_a_drowned_difference_is_not_lost_in_a_later_folded_weight():
    def model(step):
        return layers(Apply(lambda x: x + step(x) / 30), nn.LayerNorm(16), nn.Linear(16, 16)).bfloat16()

    folded = model(F.silu)
    with torch.no_grad():
        fold_a_norms_scale(folded[1:])
    assert found(model(F.gelu), folded) == "silu"


def test_a_weight_that_is_off_by_a_hundredth_is_no_rounding_of_bfloat16():
    model = attending().bfloat16()
    other = copy.deepcopy(model)
    other[0].keys.weight.data.mul_(1.01)
    assert found(model, other) == "0.keys.weight"


def test_a_fold_that_forgets_the_bias_is_a_mismatch():
    model = layers(nn.LayerNorm(16), nn.Linear(16, 8))
    folded = copy.deepcopy(model)
    folded[1].weight.data.mul_(folded[0].weight.data)
    folded[0].weight.data.fill_(1)
    assert found(model, folded) is not None


@pytest.mark.parametrize(("base", "is_right"), [(100, True), (200, False)])
def test_a_table_that_one_side_stores_in_bfloat16_hides_no_wrong_rope(base, is_right):
    def angles(base):
        return torch.arange(12)[:, None] / base ** (torch.arange(16) / 16)

    def attend(x, cosines):
        turned = (x * cosines).roll(1, -1) / 20  # such small scores let little through
        return F.scaled_dot_product_attention(turned, turned, x)

    def reference(x):
        turned = x.roll(1, -1) / 20 * angles(100).cos().roll(1, -1).to(x.dtype)
        return F.scaled_dot_product_attention(turned, turned, x)

    table = angles(base).cos().bfloat16()
    assert (found(reference, lambda x: attend(x, table), X.bfloat16()) is None) == is_right


class Kernel(torch.autograd.Function):
    """It takes only bfloat16, and may leave the last columns out."""

    @staticmethod
    def forward(ctx, x, columns):
        assert x.dtype is torch.bfloat16, "only bfloat16"
        return F.pad(x[..., :columns].float().tanh().bfloat16(), (0, x.shape[-1] - columns))


def test_a_kernel_that_takes_no_float64_is_judged_by_its_own_error():
    x = torch.randn(8, 1024).bfloat16()
    report = fxdebug.compare(torch.tanh, lambda x: Kernel.apply(x, 1023), (x,))
    assert (red(report).function, "all of them in [:, 1023]" in report.summary()) == ("Kernel", True)
    report = fxdebug.compare(torch.tanh, lambda x: Kernel.apply(x, 1024), (x,))
    assert report.failure is None
    assert "doesn't run in float64 (AssertionError: only bfloat16" in report.summary()


@pytest.mark.parametrize(("factor", "function"), [(1.0, None), (1.1, "mul")])
def test_a_branch_that_only_bfloat16_takes_is_judged(factor, function):
    def candidate(x):
        return x.tanh() * factor if x.dtype is torch.bfloat16 else x.tanh()

    assert found(drowned(torch.tanh), drowned(candidate), X.bfloat16()) == function


def test_errors_in_scattered_elements_get_no_hint_of_a_place():
    hints = fxdebug.compare(torch.sin, lambda x: x.sin().clamp(max=0.9), (X,)).failure.hints
    assert not any("far off" in hint for hint in hints)


class Tanh(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, slope):
        ctx.slope = slope
        ctx.save_for_backward(x)
        return x.tanh()

    @staticmethod
    def backward(ctx, gradient):
        return (ctx.slope * gradient.float() / ctx.saved_tensors[0].float().cosh() ** 2).bfloat16(), None


@pytest.mark.parametrize(("slope", "function"), [(1, None), (1.03, "Tanh")])
def test_bfloat16_hides_no_wrong_gradient(slope, function):
    reference = layers(nn.Linear(16, 16), nn.Tanh(), nn.Linear(16, 4)).bfloat16()
    candidate = copy.deepcopy(reference)
    candidate[1] = Apply(lambda x: Tanh.apply(x, slope))
    assert found(reference, candidate, backward=True) == function


def test_what_only_float64_would_see_is_no_difference():
    """In float32 a mask of -1e9 swallows the scores of a row that it hides wholly."""
    hidden = torch.arange(12)[:, None] == 0
    assert found(lambda x: x.masked_fill(hidden, -1e9).softmax(-1), lambda x: (x - 1e9 * hidden).softmax(-1)) is None


def test_own_errors_rank_the_layers_and_the_worst_is_red():
    model = layers(*(layer for _ in range(3) for layer in (nn.Linear(16, 16), nn.Tanh())))
    model[2].weight.data[0, 0] = 30
    rounded = copy.deepcopy(model)
    for layer in rounded[::2]:
        unit = layer.weight.data.abs().max() / 127
        layer.weight.data.div_(unit).round_().mul_(unit)
    report = fxdebug.compare(model, rounded, (X,))
    own, carried = report.comparison.own_errors, report.comparison.errors
    assert (red(report).target, max(own, key=own.get)) == ("2.weight", "linear_1")
    assert own["tanh_1"] == 0 < own["linear_2"] < carried["linear_2"] / 4
    assert "own errors are 0.0" in fxdebug.compare(model, rounded, (X,), tolerance=1).summary()


def test_the_tensor_that_a_kernel_returns_is_left_as_it_was():
    kept = X.sin() * 1.5
    before = kept.clone()

    class Cached(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return kept.view_as(kept)

    holder = Holder(lambda self, x: Cached.apply(x).exp())
    assert found(lambda x: x.sin().exp(), holder) == "Cached"
    assert torch.equal(kept, before)


def test_an_exported_op_is_held_against_the_function_by_the_names_of_its_arguments():
    model = convolutions()
    other = copy.deepcopy(model)
    assert found(model, torch.export.export(other, (X,))) is None
    other[1].eps = 1e-3
    hints = fxdebug.compare(model, torch.export.export(other, (X,)), (X,)).failure.hints
    assert hints == ("layer 1 has eps 0.001, where the reference has 1e-05; make eps 1e-05",)


def test_rounding_that_the_reference_has_as_much_of_is_no_difference():
    def variance(x):
        return (x * x).mean(-1) - x.mean(-1) ** 2

    def reordered(x):
        return (x * x).sum(-1) / 16 - x.flip(-1).cumsum(-1)[..., -1].square() / 256

    report = fxdebug.compare(variance, reordered, (X + 100,), backward=True)
    assert (report.failure, report.comparison.error > report.comparison.tolerance) == (None, True)
    assert "In float64 the two agree" in report.summary()
    assert report.comparison.gradient_errors
    assert found(lambda x: x.var(-1, correction=0), variance, X + 100) is not None


def test_a_kernel_without_float64_gets_its_own_dtype_and_hides_nothing():
    @torch.library.custom_op("fxdebug_tests::narrow_tanh", mutates_args=())
    def narrow_tanh(x: torch.Tensor) -> torch.Tensor:
        assert x.dtype is torch.bfloat16
        return x.tanh()

    def model(step):
        return lambda x: narrow_tanh(x + step(x) / 10)

    assert found(model(F.gelu), model(lambda x: F.gelu(x) * 1.02), X.bfloat16()) == "mul"
    report = fxdebug.compare(torch.tanh, narrow_tanh, (X.bfloat16(),))
    assert (report.failure, report.comparison.notes) == (None, ())


def test_a_weight_that_is_made_from_two_has_no_gradient_to_compare():
    model = layers(nn.Linear(16, 8), nn.Tanh())
    normed = copy.deepcopy(model)
    nn.utils.parametrizations.weight_norm(normed[0])
    report = fxdebug.compare(model, normed, (X,), backward=True)
    assert report.failure is None
    assert "are rewritten, so no gradient was compared there" in report.summary()


def test_uninitialised_memory_counts_only_if_it_is_read():
    def by_halves(x, last=torch.exp):
        result = torch.empty_like(x)
        result[0], result[1] = x[0].sin(), x[1].sin()
        return last(result)

    assert found(by_halves, lambda x: by_halves(x, torch.expm1)) == "expm1"
    assert found(torch.sin, lambda x: torch.empty_like(x).add_(x.sin())) == "add"


def test_a_small_difference_in_stored_frequencies_is_not_taken_for_their_rounding():
    def model(base):
        def forward(self, x):
            turned = x * (torch.arange(12)[:, None] * self.frequencies).cos().to(x.dtype) / 9
            return F.scaled_dot_product_attention(turned, turned, x)

        return Holder(forward, frequencies=nn.Parameter(base ** -(torch.arange(16) / 16))).bfloat16()

    assert found(model(1e4), model(1.05e4)) == "frequencies"


@pytest.mark.parametrize(("step", "has_a_note"), [(F.silu, True), (lambda x: x * (1 + (x / 2**0.5).erf()) / 2, False)])
def test_a_wrong_op_behind_a_gate_of_zero_gets_a_note(step, has_a_note):
    report = fxdebug.compare(lambda x: x + 0 * F.gelu(x).exp(), lambda x: x + 0 * step(x).exp(), (X,))
    assert (report.failure, "none of it reaches an output" in report.summary()) == (None, has_a_note)


def test_an_op_does_not_own_the_error_of_a_layer_that_is_spelled_otherwise():
    model = layers(nn.Linear(16, 16, bias=False), nn.ReLU())
    rounded = (model[0].weight.T * 8).round() / 8
    own = fxdebug.compare(model, lambda x: (x @ rounded).relu(), (X,)).comparison.own_errors
    assert own["relu"] == 0 < own["matmul"]
