"""`lint=True`: each mistake is told once, at its line, and its healthy twins are not."""

import contextlib
import copy
import linecache
import re

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import fxdebug
from fxdebug.lint import inspector
from tests.support import assert_identical, program

N = 6
WAYS = ["auto", "trace", "guard", "watch", "run", "run-guard"]


@pytest.fixture
def linted(capsys, without_pictures):
    """Run a job, which hands each model to its argument. Gives each finding's kind, line of code and message."""

    def run(job, way="run"):
        blocks = {"watch": fxdebug.watch(lint=True), "run": program(lint=True)}
        blocks["run-guard"] = program(lint=True, mode="guard")
        with blocks.get(way, contextlib.nullcontext()):
            job(lambda model: model if way in blocks else fxdebug.checked(model, lint=True, mode=way))
        lines = re.finditer(r"^fxdebug: (\S+) at (.+?):(\d+): (.*)", capsys.readouterr().err, re.MULTILINE)
        return [(m[1], linecache.getline(m[2], int(m[3])).strip(), m[4]) for m in lines]

    return run


def kinds(found):
    return [kind for kind, _, _ in found]


def mlp(*last, width=3):
    return nn.Sequential(nn.Linear(4, 5), nn.Tanh(), nn.Linear(5, width), *last)


def sgd(*models):
    return torch.optim.SGD([weight for model in models for weight in model.parameters()], 0.1)


def square(model):
    return model(torch.randn(N, 4)).square().mean()


def train(model, optimiser=None, loss=square, steps=4):
    optimiser = optimiser or sgd(model)
    for _ in range(steps):
        optimiser.zero_grad()
        loss(model).backward()
        optimiser.step()


def labels():
    return torch.arange(N) % 3


class Net(nn.Module):
    def __init__(self, forward, **parts):
        super().__init__()
        self.body, self.head, self.run = nn.Linear(4, 4), nn.Linear(4, 3), forward
        for name, part in parts.items():
            setattr(self, name, part)

    def forward(self, x, mask=None):
        return self.run(self, x)


# In every way of checking


def replaced_head(check):
    model = mlp()
    optimiser = sgd(model)
    model[2] = nn.Linear(5, 3)
    train(check(model), optimiser)


def never_zeroed(check):
    model = check(mlp())
    optimiser = sgd(model)
    for _ in range(3):
        square(model).backward()
        optimiser.step()


def column_into_mse(check):
    with pytest.warns(UserWarning, match="target size"):
        train(check(mlp(width=1)), loss=lambda model: F.mse_loss(model(torch.randn(N, 4)), torch.randn(N)))


def softmax_into_cross_entropy(check):
    train(check(mlp(nn.Softmax(-1))), loss=lambda model: F.cross_entropy(model(torch.randn(N, 4)), labels()), steps=12)


def left_in_eval(check):
    train(check(mlp(nn.Dropout())).eval())


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize(
    ("job", "kind", "code", "text"),
    [
        (replaced_head, "not-optimised", "optimiser.step()", "never updates 2.weight and 1 more weight"),
        (never_zeroed, "stale-gradient", "optimiser.step()", "in 0.weight and 3 more"),
        (column_into_mse, "loss-broadcast", "F.mse_loss", "broadcasts [6,1] against [6] to [6,6]"),
        (softmax_into_cross_entropy, "softmax-twice", "F.cross_entropy", "logits, and gets probabilities from softmax"),
        (left_in_eval, "eval-in-training", "optimiser.step()", "3 (Dropout) drops nothing"),
    ],
)
def test_each_mistake_is_told_once_at_its_line(linted, way, job, kind, code, text):
    [found] = linted(job, way)
    is_unrecorded = code.startswith("F.") and way not in ("watch", "run")
    assert found[0] == kind
    assert ("backward()" if is_unrecorded else code) in found[1]
    assert text in found[2]


@pytest.mark.parametrize("way", WAYS)
def test_a_healthy_job_is_silent_and_unchanged(linted, way):
    def job(check):
        torch.manual_seed(0)
        models.append(check(mlp(nn.BatchNorm1d(3), nn.Dropout())))
        train(models[-1], loss=lambda model: F.cross_entropy(model(torch.randn(N, 4)), labels()))

    models = []
    job(lambda model: model)
    assert linted(job, way) == []
    assert_identical(models[1].state_dict(), models[0].state_dict())


def test_nothing_is_linted_by_default(capsys):
    never_zeroed(fxdebug.checked)
    assert not capsys.readouterr().err


def test_a_watch_in_each_step_is_one_job(capsys):
    model = mlp(nn.Softmax(-1))
    optimiser = sgd(model)
    for _ in range(3):
        with fxdebug.watch(lint=True):
            F.cross_entropy(model(torch.randn(N, 4)), labels()).backward()
        optimiser.step()
    assert re.findall(r"fxdebug: (\S+)", capsys.readouterr().err) == ["softmax-twice", "stale-gradient"]


def test_a_checked_function_has_its_loss_recorded(linted):
    def job(check):
        model, target = mlp(width=1), torch.randn(N)
        train(model, loss=check(lambda model: ((model(torch.randn(N, 4)) - target) ** 2).mean()), steps=12)

    assert kinds(linted(job, "auto")) == ["loss-broadcast"]


@pytest.mark.filterwarnings("ignore:Using a target size")
def test_under_set_debug_a_loss_module_has_the_line_of_its_call(linted):
    def job(check):
        fxdebug.set_debug(True, lint=True)
        try:
            train(mlp(width=1), loss=lambda model: nn.MSELoss()(model(torch.randn(N, 4)), torch.randn(N)), steps=12)
        finally:
            fxdebug.set_debug(False)

    [(kind, code, _)] = linted(job, "auto")
    assert kind == "loss-broadcast"
    assert "MSELoss" in code


# not-optimised


def test_a_module_in_a_plain_list_is_named(linted):
    def job(check):
        train(Net(lambda net, x: net.head(net.layers[0](net.body(x))), layers=[nn.Linear(4, 4)]))

    [(kind, _, message)] = linted(job)
    assert kind == "not-optimised"
    assert "layers is a plain list" in message


def test_an_optimiser_of_another_copy_optimises_nothing(linted):
    assert kinds(linted(lambda check: train(mlp(), sgd(mlp())))) == ["not-optimised"]


@pytest.mark.parametrize("other", ["frozen", "a later optimiser", "by hand"])
def test_weights_that_are_looked_after_are_not_left_out(linted, other):
    def job(check):
        model = mlp()
        model[0].requires_grad_(other != "frozen")
        first, second = sgd(model[2]), sgd(model[0]) if other == "a later optimiser" else None
        for step in range(10):
            train(model, first, steps=1)
            if second and step % 5 == 4:
                second.step()
                second.zero_grad()
            for weight in model[0].parameters() if other == "by hand" else ():
                weight.data -= 0.1 * weight.grad

    assert linted(job) == []


# stale-gradient


@pytest.mark.parametrize(
    ("order", "is_stale"),
    [
        ("forward backward step", True),
        ("wrong forward backward step", True),
        ("zero forward backward step forward backward step", True),
        ("zero forward backward forward backward step", False),
        ("forward backward step zero", False),
        ("forward zero backward step", False),
        ("in_place forward backward step", False),
        ("data forward backward step", False),
        ("model forward backward step", False),
        ("zero forward backward step step", False),
    ],
)
def test_a_gradient_is_stale_only_if_two_steps_use_it(linted, order, is_stale):
    def job(check):
        model, losses = mlp(), []
        optimiser = sgd(model)
        actions = {
            "forward": lambda: losses.append(square(model)),
            "backward": lambda: losses.pop().backward(),
            "step": optimiser.step,
            "zero": optimiser.zero_grad,
            "wrong": sgd(mlp()).zero_grad,
            "in_place": lambda: optimiser.zero_grad(set_to_none=False),
            "data": lambda: [weight.grad.data.zero_() for weight in model.parameters() if weight.grad is not None],
            "model": model.zero_grad,
        }
        for action in order.split() * 3:
            actions[action]()

    assert kinds(linted(job)) == ["stale-gradient"] * is_stale


@pytest.mark.parametrize("zeroes", [True, False])
def test_a_critic_is_zeroed_before_its_own_pass_which_need_not_be_checked(linted, zeroes):
    def job(check):
        generator, critic = check(mlp(width=4)), mlp(width=1)
        for_generator, for_critic = sgd(generator), sgd(critic)
        for _ in range(4):
            (for_critic if zeroes else for_generator).zero_grad(set_to_none=False)
            square(critic).backward()
            for_critic.step()
            train(generator, for_generator, lambda model: critic(model(torch.randn(N, 4))).mean(), steps=1)

    assert kinds(linted(job, "auto")) == ["stale-gradient"] * (not zeroes)


@pytest.mark.parametrize("zeroes", [True, False])
def test_a_closure_zeroes_inside_the_step(linted, zeroes):
    def job(check):
        model = mlp()
        optimiser = torch.optim.LBFGS(model.parameters(), 0.01, max_iter=2)

        def closure():
            if zeroes:
                optimiser.zero_grad()
            (loss := square(model)).backward()
            return loss

        for _ in range(3):
            optimiser.step(closure)

    assert kinds(linted(job)) == ["stale-gradient"] * (not zeroes)


# loss-broadcast and softmax-twice


def train_on(loss, width, n=N):
    target = torch.rand(n)
    return lambda check: train(check(mlp(width=width)), loss=lambda m: loss(m(torch.randn(n, 4)), target), steps=2)


@pytest.mark.filterwarnings("ignore:Using a target size")
@pytest.mark.parametrize(
    ("loss", "fires"),
    [
        (lambda out, y: ((out - y) ** 2).mean(), True),
        (lambda out, y: (y - out.sigmoid()).abs().sum(1).mean().sqrt(), True),
        (lambda out, y: F.l1_loss(out, y), True),
        (lambda out, y: F.huber_loss(out.squeeze(), y[:, None]), True),
        (lambda out, y: F.mse_loss(out, y + 0.9 * out.detach()), True),
        (lambda out, y: -(out * y).mean(), True),
        (lambda out, y: ((out.squeeze(1) - y) ** 2).mean(), False),
        (lambda out, y: F.mse_loss(out, y[:, None]), False),
        (lambda out, y: ((out - y[None]) ** 2).mean(), False),
        (lambda out, y: (out.squeeze()[:, None] - y).abs().mean(), False),
        (lambda out, y: (2 * out.squeeze().unsqueeze(1) - y).relu().mean(), False),
        (lambda out, y: (y.view(-1, 1) - out.view(-1)).square().mean(), False),
        (lambda out, y: (out.sum(1, keepdim=True) - y).square().mean(), False),
        (lambda out, y: (out - out.squeeze()).relu().mean(), False),
        (lambda out, y: (out - torch.linspace(0, 1, N)).square().mean(), False),
        (lambda out, y: ((out * y).sin() @ y).mean(), False),
        (lambda out, y: [(out - y).abs().mean().item(), out.mean()][1], False),
    ],
)
def test_a_column_against_a_row_counts_unless_it_was_made_for_that(linted, loss, fires):
    assert kinds(linted(train_on(loss, 1))) == ["loss-broadcast"] * fires


@pytest.mark.filterwarnings("ignore:Using a target size")
@pytest.mark.parametrize("way", ["run", "guard"])
@pytest.mark.parametrize("n", [1, N])
def test_a_batch_of_one_pairs_nothing(linted, way, n):
    assert kinds(linted(train_on(F.l1_loss, 1, n), way)) == ["loss-broadcast"] * (n > 1)


def kl(scores, target=None):
    return F.kl_div(scores, torch.full((N, 3), 1 / 3) if target is None else target, reduction="batchmean")


@pytest.mark.parametrize(
    ("loss", "fires"),
    [
        (lambda out, y: F.cross_entropy(out.softmax(1).view(2, 3, 3).flatten(0, 1).double(), labels()), True),
        (lambda out, y: F.binary_cross_entropy_with_logits(out.sigmoid()[:, 0], y), True),
        (lambda out, y: F.nll_loss(out.softmax(1), labels()), True),
        (lambda out, y: F.nll_loss(out, labels()), True),
        (lambda out, y: kl(out.softmax(1)), True),
        (lambda out, y: kl(out), True),
        (lambda out, y: F.cross_entropy(out.log_softmax(1), labels()), False),
        (lambda out, y: F.cross_entropy(out, out.softmax(1)), False),
        (lambda out, y: F.cross_entropy(out.sigmoid() * out, labels()), False),
        (lambda out, y: F.binary_cross_entropy(out.sigmoid()[:, 0], y), False),
        (lambda out, y: F.binary_cross_entropy_with_logits(out, out.sigmoid()), False),
        (lambda out, y: F.nll_loss(out.softmax(1).log(), labels()), False),
        (lambda out, y: F.nll_loss(out, labels()) + out.logsumexp(1).mean(), False),
        (lambda out, y: (1 + F.nll_loss(out.softmax(1), labels(), reduction="none")).square().mean(), False),
        (lambda out, y: kl(out.log_softmax(1), out.softmax(1)), False),
    ],
)
def test_a_loss_gets_the_scale_that_it_takes(linted, loss, fires):
    assert kinds(linted(train_on(loss, 3))) == ["softmax-twice"] * fires


# eval-in-training


@pytest.mark.parametrize(
    ("prepare", "fires"),
    [
        (lambda model: model.eval(), True),
        (lambda model: model[0].eval(), False),
        (lambda model: model.eval()[0].requires_grad_(False), False),
    ],
)
def test_only_a_whole_model_in_eval_counts_and_not_a_frozen_part(linted, prepare, fires):
    def job(check):
        model = nn.Sequential(mlp(nn.BatchNorm1d(3), nn.Dropout()), nn.Linear(3, 1))
        prepare(model)
        train(model)

    assert kinds(linted(job)) == ["eval-in-training"] * fires


def test_eval_does_no_harm_without_dropout_or_after_the_call(linted):
    def validated(model):
        loss = square(model.train())
        square(model.eval())
        return loss

    assert linted(lambda check: train(mlp(nn.Dropout(0.0)).eval())) == []
    assert linted(lambda check: train(mlp(nn.Dropout()), loss=validated)) == []


# The graph's lints


def wasteful(net, x):
    first, _second = x.chunk(2, 1)
    x.exp()
    return net.head(net.body(first.repeat(1, 2)).detach())


@pytest.mark.parametrize("way", ["auto", "watch", "run"])
def test_the_graphs_lints_are_told_for_a_first_call(linted, way):
    def job(check):
        train(check(Net(wasteful)), loss=lambda model: model(torch.randn(N, 4), torch.ones(N)).sum())

    found = {kind: code for kind, code, _ in linted(job, way)}
    assert list(found) == ["unused-input", "unused-result", "unused-piece", "no-gradient"]
    assert found["unused-result"] == "x.exp()"
    assert "detach" in found["no-gradient"]


def test_without_an_optimiser_a_weight_has_no_later_chance(linted):
    job = lambda check: square(check(Net(lambda net, x: net.head(x))))  # noqa: E731
    assert [message for _, _, message in linted(job, "auto")] == ["body.weight gets no gradient: it is not used"]


def test_with_an_optimiser_an_unused_weight_is_told_after_three_steps(linted):
    [(kind, _, message)] = linted(lambda check: train(Net(lambda net, x: net.head(x))))
    assert kind == "no-gradient" and "to the loss from body.weight and 1 more weight" in message


@pytest.mark.parametrize("way", ["auto", "run"])
def test_a_weight_may_be_used_elsewhere_or_be_frozen_by_no_grad(linted, way):
    def forward(net, x):
        with torch.no_grad():
            x = net.body(x)
        return net.head(x)

    def job(check):
        model = check(Net(forward, scale=nn.Parameter(torch.ones(()))))
        average = copy.deepcopy(model).requires_grad_(False)
        train(model, loss=lambda model: [square(average).exp(), square(model) * model.scale][1])

    assert linted(job, way) == []


def test_what_torchs_own_code_computes_for_nothing_is_not_the_users(linted):
    def job(check):
        square(check(Net(lambda net, x: net.head(net.body(net.lazy(x))), lazy=nn.LazyLinear(4))))

    assert linted(job, "auto") == []


def test_a_layers_result_that_is_dropped_is_told(linted):
    def job(check):
        square(check(Net(lambda net, x: [net.drop(x), net.head(net.body(x))][1], drop=nn.Dropout())))

    assert kinds(linted(job)) == ["unused-result"]


def test_a_job_that_makes_a_model_in_each_step_is_not_linted_for_ever(linted, monkeypatch):
    def job(check):
        for last in (nn.Identity(), nn.Identity(), nn.Identity(), nn.Softmax(-1)):
            train(mlp(last), loss=lambda model: F.cross_entropy(model(torch.randn(N, 4)), labels()), steps=10)

    monkeypatch.setattr(inspector, "MAX_MODELS", 2)
    assert linted(job) == []
