"""The advice against NaN, bad gradients, bad indices and autograd's errors is tried, and must mend the fault."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.checkpoint import checkpoint

import fxdebug
from tests.analysis.asking import Root, leaf, values
from tests.jobs import checking, mlp, regress
from tests.support import loaded, needs_saved_tensors

INF, NAN = math.inf, math.nan
NONE, FIRST, BOTH = (torch.tensor(pair) for pair in ([False, False], [True, False], [True, True]))
IGNORED, ZERO, ONE_TWO = torch.tensor([-100]), torch.tensor([0]), torch.tensor([1, 2])
FUTURE = torch.tensor([[False, True], [False, False]])


def attend(x, **masks):
    torch.manual_seed(0)
    steps = x.expand(2, 1, 2)
    return nn.MultiheadAttention(2, 1)(steps, steps, steps, **masks)[0]


def align(x, **options):
    scores = x.expand(1, 1, 2).log_softmax(-1)
    return F.ctc_loss(scores, torch.tensor([[1, 1]]), [1], [2], **options)


def second_derivative(function, x):
    return torch.autograd.grad(function(x).sum(), x, create_graph=True)[0].square()


def fused_attention(x):
    q = x.expand(1, 1, 2, 2) * 1
    return F.scaled_dot_product_attention(q, q, q)


def plain_attention(x):
    with sdpa_kernel(SDPBackend.MATH):
        return fused_attention(x)


def add_in_place(x):
    y = x.exp()
    y += 1
    return y


def first_set(x):
    x[0] = 0
    return x


def unlearnt(x):
    with torch.no_grad():
        return x * 2


# The leaf's numbers, the broken code, words of the advice, and the code that follows it
FORWARD = {
    "log of 0": ((0.0, 1.0), lambda x: x.log().sum(), "x.clamp(min=1e-6)", lambda x: x.clamp(min=1e-6).log()),
    "log of a softmax": ((0.0, 200.0), lambda x: x.softmax(0).log().sum(), "log_softmax", lambda x: x.log_softmax(0)),
    "entropy": (
        (0.0, 200.0),
        lambda x: x.softmax(0) * x.softmax(0).log(),
        "log_softmax",
        lambda x: x.softmax(0) * x.log_softmax(0),
    ),
    "log of 1 - sigmoid": ((30.0,), lambda x: (1 - x.sigmoid()).log(), "logsigmoid", lambda x: F.logsigmoid(-x)),
    "log of a product": ((1e-30, 1e-30), lambda x: x.prod().log(), "sum the logarithms", lambda x: x.log().sum()),
    "0 log 0": ((0.0, 1.0), lambda x: x * x.log(), "x.clamp(min=1e-6)", lambda x: x * x.clamp(min=1e-6).log()),
    "root, by rounding": ((-1e-7,), lambda x: x.sqrt(), "x.clamp(min=1e-6)", lambda x: x.clamp(min=1e-6).sqrt()),
    "root, by far": ((-3.0,), lambda x: (x * 2).sqrt(), "softplus", lambda x: F.softplus(x * 2).sqrt()),
    "own variance": (
        (4101.0, 4101.25, 4101.5),
        lambda x: (x.square().mean() - x.mean().square()).sqrt(),
        "use var()",
        lambda x: x.var().sqrt(),
    ),
    "acos": (
        (1.00001,),
        lambda x: x.acos(),
        "clamp(-1 + 1e-6, 1 - 1e-6)",
        lambda x: x.clamp(-1 + 1e-6, 1 - 1e-6).acos(),
    ),
    "log twice": ((0.0, 1.0), lambda x: x.log_softmax(0).log(), "pass probabilities", lambda x: x.softmax(0).log()),
    "power": ((-2.0,), lambda x: x**0.3, "abs() and multiply by its sign()", lambda x: x.abs() ** 0.3 * x.sign()),
    "no count": ((1.0,), lambda x: x / NONE.sum(), "clamp(min=1)", lambda x: x / NONE.sum().clamp(min=1)),
    "no length": ((0.0, 0.0), lambda x: x / x.norm(), "clamp(min=1e-6)", lambda x: x / x.norm().clamp(min=1e-6)),
    "no spread": ((1.0, 1.0), lambda x: x / x.std(), "add 1e-6 to", lambda x: x / (x.std() + 1e-6)),
    "lost epsilon": (
        (0.0,),
        lambda x: x.half() / (x.half() + 1e-8),
        "raise it to 1e-4",
        lambda x: x.half() / (x.half() + 1e-4),
    ),
    "underflow": ((-200.0, -300.0), lambda x: x.exp() * 2 / (x.exp() * 2).sum(), "softmax", lambda x: x.softmax(0)),
    "underflow in half": ((1e-4,), lambda x: 1 / x.half().square(), "in float32", lambda x: 1 / x.square()),
    "mask as a product": (
        (1.0, 2.0),
        lambda x: x + FIRST * -INF,
        "masked_fill",
        lambda x: x.masked_fill(FIRST, -INF).softmax(0),
    ),
    "masked scores times 0": (
        (1.0, 2.0),
        lambda x: x.masked_fill(FIRST, -INF) * ~FIRST,
        "put 0 into",
        lambda x: x.masked_fill(FIRST, -INF).masked_fill(FIRST, 0) * ~FIRST,
    ),
    "inf - inf": (
        (1.0, 2.0),
        lambda x: x.masked_fill(FIRST, -INF) - x.masked_fill(FIRST, -INF),
        "-1e30",
        lambda x: x.masked_fill(FIRST, -1e30) - x.masked_fill(FIRST, -1e30),
    ),
    "own softmax": ((100.0, 1.0), lambda x: (e := x.exp()) / e.sum(), "use softmax", lambda x: x.softmax(0)),
    "own logsumexp": ((100.0, 1.0), lambda x: x.exp().sum().log(), "use logsumexp", lambda x: x.logsumexp(0)),
    "own softplus": ((100.0,), lambda x: (1 + x.exp()).log(), "use softplus", F.softplus),
    "exp": ((100.0,), lambda x: x.exp(), "x.clamp(max=20)", lambda x: x.clamp(max=20).exp()),
    "half": ((300.0,), lambda x: x.half().square(), "use bfloat16", lambda x: x.bfloat16().square()),
    "huge input": ((1e30, 1.0), lambda x: (x * 2).square(), "standardise x", lambda x: (x / 1e30 * 2).square()),
    "empty row": (
        (1.0, 2.0),
        lambda x: x.masked_fill(BOTH, -INF).softmax(0),
        "open it and zero its result",
        lambda x: x.masked_fill(BOTH & ~BOTH.all(), -INF).softmax(0) * ~BOTH.all(),
    ),
    "all padding": (
        (1.0, 2.0),
        lambda x: attend(x, key_padding_mask=BOTH[None]),
        "invert key_padding_mask",
        lambda x: attend(x, key_padding_mask=~BOTH[None]),
    ),
    "left padding": (
        (1.0, 2.0),
        lambda x: attend(x, key_padding_mask=FIRST[None], attn_mask=FUTURE),
        "leave its diagonal open",
        lambda x: attend(x, attn_mask=(FUTURE | FIRST).fill_diagonal_(False)),
    ),
    "empty mean": (
        (1.0, 2.0),
        lambda x: x[NONE].mean(),
        "max(count, 1)",
        lambda x: x[NONE].sum() / max(len(x[NONE]), 1),
    ),
    "std of one": ((1.0,), lambda x: x.var(), "correction=0", lambda x: x.var(correction=0)),
    "no label": (
        (1.0, 2.0),
        lambda x: F.cross_entropy(x[None], IGNORED),
        'reduction="sum"',
        lambda x: F.cross_entropy(x[None], IGNORED, reduction="sum") / max((IGNORED != -100).sum(), 1),
    ),
    "no weight": (
        (1.0, 2.0),
        lambda x: F.cross_entropy(x[None], ZERO, values(0, 1)),
        "a weight above 0",
        lambda x: F.cross_entropy(x[None], ZERO, values(0.1, 1)),
    ),
    "smoothed mask": (
        (1.0, 2.0),
        lambda x: F.cross_entropy(x.masked_fill(~FIRST, -INF)[None], ZERO, label_smoothing=0.1),
        "turn label_smoothing off",
        lambda x: F.cross_entropy(x.masked_fill(~FIRST, -INF)[None], ZERO),
    ),
    "ctc": ((1.0, 2.0), align, "zero_infinity=True", lambda x: align(x, zero_infinity=True)),
    "kl_div": (
        (-1.0, -2.0),
        lambda x: F.kl_div(x, x, reduction="sum"),
        "log_target=True",
        lambda x: F.kl_div(x, x, reduction="sum", log_target=True),
    ),
    "normalize": (
        (0.0, 0.0),
        lambda x: F.normalize(x.half(), dim=0),
        "eps=1e-4",
        lambda x: F.normalize(x.half(), dim=0, eps=1e-4),
    ),
    "missing value": ((NAN, 1.0), lambda x: x * 2, "fill in or drop missing", lambda x: x.nan_to_num() * 2),
    "behind an error": (
        (1.0, 2.0),
        lambda x: x[torch.multinomial((x / 1e-40).softmax(0), 1)],
        "take argmax",
        lambda x: x[x.argmax()],
    ),
}
BACKWARD = {
    "root of 0": ((0.0,), lambda x: x.sqrt(), "such as 1e-6, to x before sqrt", lambda x: (x + 1e-6).sqrt()),
    "acos at 1": (
        (1.0,),
        lambda x: x.acos(),
        "x.clamp(-1 + 1e-6, 1 - 1e-6)",
        lambda x: x.clamp(-1 + 1e-6, 1 - 1e-6).acos(),
    ),
    "acos at 1 in bfloat16": (
        (1.0,),
        lambda x: x.bfloat16().acos(),
        "1 - 1e-2",
        lambda x: x.bfloat16().clamp(-1 + 1e-2, 1 - 1e-2).acos(),
    ),
    "atan2": ((0.0,), lambda x: torch.hypot(x, x), "such as 1e-6, to x", lambda x: torch.hypot(x + 1e-6, x)),
    "where": (
        (-1.0, 1.0),
        lambda x: torch.where(x > 0, x.sqrt(), 0),
        "torch.where(keep, x, 1.0)",
        lambda x: torch.where(x > 0, torch.where(x > 0, x, 1.0).sqrt(), 0),
    ),
    "masked too late": (
        (NAN, 1.0),
        lambda x: x.square()[~FIRST],
        "select its good elements first",
        lambda x: x[~FIRST].square(),
    ),
    "own sigmoid": ((100.0,), lambda x: 1 / (1 + x.exp()), "use sigmoid", lambda x: (-x).sigmoid()),
    "sum of nothing": (
        (1.0, 2.0),
        lambda x: (x + torch.full((2,), -INF)).logsumexp(0).clamp(min=-5),
        "-1e30",
        lambda x: (x + torch.full((2,), -1e30)).logsumexp(0).clamp(min=-5),
    ),
    "learnt exponent": (
        (2.0,),
        lambda x: values(-3.0) ** x,
        "abs() and an epsilon",
        lambda x: (values(-3.0).abs() + 1e-6) ** x,
    ),
    "equal eigenvalues": (
        (1.0, 1.0),
        lambda x: torch.linalg.eigh(x.diag())[1],
        "diagonal whose entries all differ",
        lambda x: torch.linalg.eigh(x.diag() + values(0, 1e-4).diag())[1],
    ),
    "small divisor": ((1e-3,), lambda x: 1 / x.half(), "in float32", lambda x: 1 / x),
    "own backward": (
        (0.0,),
        lambda x: Root.apply(x, lambda g: (g / x, None)),
        "with an epsilon",
        lambda x: Root.apply(x, lambda g: (g / (x + 1e-6), None)),
    ),
}
RAISED = {
    "one too high": (
        (1.0, 2.0),
        lambda x: F.embedding(ONE_TWO, x[:, None]),
        "make room for 3 rows in the table, or subtract 1",
        lambda x: F.embedding(ONE_TWO - 1, x[:, None]),
    ),
    "padding id": (
        (1.0, 2.0),
        lambda x: F.embedding(IGNORED, x[:, None]),
        "clamp(min=0)",
        lambda x: F.embedding(IGNORED.clamp(min=0), x[:, None]),
    ),
    "label to skip": (
        (1.0, 2.0),
        lambda x: F.cross_entropy(x.expand(2, 2), ONE_TWO - 2),
        "ignore_index=-1",
        lambda x: F.cross_entropy(x.expand(2, 2), ONE_TWO - 2, ignore_index=-1),
    ),
    "label 255": (
        (1.0, 2.0),
        lambda x: F.cross_entropy(x[None], ZERO + 255),
        "map 255 to its class",
        lambda x: F.cross_entropy(x[None], (ZERO + 255) // 255),
    ),
    "positions": (
        (1.0, 2.0),
        lambda x: F.embedding(torch.arange(5), x[:, None]),
        "cut the sequence to 2 positions",
        lambda x: F.embedding(torch.arange(5)[:2], x[:, None]),
    ),
    "number": ((1.0, 2.0), lambda x: x[2], "or -1 for the last", lambda x: x[-1]),
    "gather": (
        (1.0, 2.0),
        lambda x: x[None].gather(1, ZERO),
        "unsqueeze(1)",
        lambda x: x[None].gather(1, ZERO.unsqueeze(1)),
    ),
    "index_select": (
        (1.0,),
        lambda x: x.index_select(0, ZERO[None]),
        "flatten()",
        lambda x: x.index_select(0, ZERO[None].flatten()),
    ),
    "written leaf": ((1.0, 2.0), first_set, "write to a clone()", lambda x: first_set(x.clone())),
    "+=": ((1.0,), add_in_place, "y = y + …, and not y += …", lambda x: x.exp() + 1),
    "inplace=True": ((1.0,), lambda x: F.relu(x.exp(), inplace=True), "inplace=False", lambda x: F.relu(x.exp())),
    "assignment": (
        (1.0, 2.0),
        lambda x: first_set(x.exp()),
        "write to a clone()",
        lambda x: first_set(x.exp().clone()),
    ),
    "gradient's shape": (
        (1.0, 2.0),
        lambda x: Root.apply(x, lambda g: (g.view(2, 1), None)),
        "its operand's shape",
        lambda x: Root.apply(x, lambda g: (g.view(2), None)),
    ),
    "gradients' count": (
        (1.0,),
        lambda x: Root.apply(x, lambda g: g),
        "None for those",
        lambda x: Root.apply(x, lambda g: (g, None)),
    ),
    "second derivative": (
        (1.0, 2.0),
        lambda x: second_derivative(fused_attention, x),
        "SDPBackend.MATH",
        lambda x: second_derivative(plain_attention, x),
    ),
}
REFUSED = {
    "detach": ((1.0,), lambda x: x.exp().detach(), "drop that detach", lambda x: x.exp()),
    "no_grad": ((1.0,), unlearnt, "out of the no_grad", lambda x: x * 2),
    "argmax": ((1.0, 2.0), lambda x: x.argmax().float(), "from x itself", lambda x: F.cross_entropy(x[None], ZERO)),
    "grad": (
        (1.0,),
        lambda x: torch.autograd.grad(x.exp(), x)[0],
        "create_graph=True",
        lambda x: torch.autograd.grad(x.exp(), x, create_graph=True)[0],
    ),
    "reentrant": (
        (1.0,),
        lambda x: checkpoint(x.mul, values(2.0), use_reentrant=True),
        "use_reentrant=False",
        lambda x: checkpoint(x.mul, values(2.0), use_reentrant=False),
    ),
}


def cases(table, *marks):
    return [pytest.param(*case, id=name, marks=marks) for name, case in table.items()]


def assert_mended(mended, numbers):
    x = leaf(*numbers)
    result = mended(x)
    result.sum().backward()
    assert result.isfinite().all() and x.grad.isfinite().all()


@pytest.mark.parametrize(
    ("numbers", "broken", "words", "mended"), [*cases(FORWARD | RAISED), *cases(BACKWARD, needs_saved_tensors)]
)
def test_following_the_advice_mends_the_fault(numbers, broken, words, mended):
    verdict = fxdebug.record(broken, (leaf(*numbers),), backward=True).verdict
    assert verdict.cause and words in verdict.advice, verdict
    assert_mended(mended, numbers)


@pytest.mark.filterwarnings("ignore:None of the inputs")
@pytest.mark.parametrize(("numbers", "broken", "words", "mended"), cases(REFUSED))
def test_following_the_advice_gives_the_loss_a_graph(numbers, broken, words, mended):
    verdict = fxdebug.record(lambda x: broken(x).sum().backward(), (leaf(*numbers),)).verdict
    assert words in verdict.advice, verdict
    assert_mended(mended, numbers)


@pytest.mark.usefixtures("without_pictures")
@pytest.mark.parametrize(
    ("dtype", "settings", "words", "mended_dtype", "mended_settings"),
    [
        (torch.float16, {}, "or use bfloat16", torch.bfloat16, {}),
        (torch.float32, {"eps": 0}, "such as 1e-8", torch.float32, {"eps": 1e-8}),
    ],
)
def test_following_the_advice_mends_the_update(dtype, settings, words, mended_dtype, mended_settings, reports):
    def train(dtype, settings):
        model = mlp().to(dtype)
        nn.init.zeros_(model[2].weight)  # so that the first layer's gradient is 0
        with checking("trace", model):
            regress(model, torch.optim.Adam(model.parameters(), **settings), 1)
        return all(weight.isfinite().all() for weight in model.parameters())

    assert not train(dtype, settings)
    assert words in loaded(reports)[0].verdict.advice
    assert train(mended_dtype, mended_settings)
