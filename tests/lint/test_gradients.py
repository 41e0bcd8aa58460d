"""The gradient doesn't arrive, or arrives as zero."""

import copy

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

from tests.lint.jobs import Net, adam, batch, classify, states, train
from tests.support import node_named, red


@pytest.mark.parametrize(
    ("between", "words", "code"),
    [
        (lambda x: x.detach(), "detach at test_gradients.py", "detach"),
        (lambda x: x.data, ".data at", ".data"),
        (lambda x: x.detach().requires_grad_(), "detach at", "detach"),
        (lambda x: F.one_hot(x.argmax(1), 3).float(), "argmax at", "argmax"),
        (lambda x: torch.from_numpy(x.detach().numpy() * 2), "as plain numbers", "numpy"),
        (lambda x: torch.tensor(x.tolist()), "the loss is made from torch.tensor", "tolist"),
        (lambda x: torch.tensor([row.tolist() for row in x]), "as plain numbers", "tolist"),
        (lambda x: nn.Parameter(2 * x), "a new leaf tensor", "2 * x"),
        (lambda x: x.round(), "round at", "round"),
        (lambda x: x + (x.round() - x).detach(), "", ""),
        (lambda x: x * (x > 0), "", ""),
        (lambda x: [x.detach().numpy(), x.mean().item(), x * torch.tensor([float(len(x))])][-1], "", ""),
    ],
)
def test_red_is_the_op_that_stops_the_gradient(expect, between, words, code):
    expect(lambda: train(Net(between)), words, code)


def test_a_backbone_may_be_frozen_by_detach_as_long_as_the_job_learns(expect):
    model = Net(forward=lambda net, x: net.head(net.body(x).detach() + 3 * x[:, :3]))
    expect(lambda: train(model, adam(model, 0.1), steps=90))


def test_the_report_has_each_weights_state_and_the_loss(expect):
    def job():
        model = Net(torch.Tensor.detach, spare=nn.Linear(1, 1, bias=False))
        model.body[0].requires_grad_(False)
        train(model)

    report = expect(job, "no gradient reaches body.2.weight and 1 more weight, which Adam is to train")
    expected = {"body.0.weight": "frozen", "body.2.weight": "cut_off", "head.weight": "learning"}
    assert states(report).items() >= (expected | {"spare.weight": "unused"}).items()
    head = next(weight for weight in report.mistake.weights if weight.name == "head.weight")
    assert node_named(report, head.node).target == "head.weight"
    assert head.grad_norm > 0 and 0 < head.update_norm <= 0.05 * 3 * 1.5  # nine elements, each moved by about lr
    assert len(report.history.series["loss"]) == report.training_step == 45


@pytest.mark.parametrize(
    "rebuild",
    [
        lambda loss: torch.tensor(loss.item(), requires_grad=True),
        lambda loss: torch.autograd.Variable(loss.data, requires_grad=True),
        lambda loss: loss.detach().requires_grad_(),
        lambda loss: torch.tensor([loss, 2 * loss], requires_grad=True).mean(),
    ],
)
@pytest.mark.filterwarnings("ignore:Converting a tensor with requires_grad")
def test_a_loss_that_no_weight_is_behind_is_reported_after_the_first_steps(run, rebuild):
    report = run(lambda: train(Net(), loss=lambda model: rebuild(classify(model))))
    assert (report.mistake.rule, report.training_step) == ("no-gradient", 10)


@pytest.mark.filterwarnings("ignore:Converting a tensor with requires_grad")
def test_a_copy_of_the_losses_that_only_weighs_them_is_no_cut(expect):
    def loss(model):
        terms = [classify(model), classify(model)]
        return (torch.tensor(terms).softmax(0) * torch.stack(terms)).sum()

    expect(lambda: train(Net(), loss=loss, steps=12), "")


@pytest.mark.parametrize("is_cut", [True, False])
def test_a_draw_without_a_graph_is_told_of_rsample(expect, is_cut):
    def loss(model):
        normal = torch.distributions.Normal(model(batch()[0]), 1)
        drawn = normal.sample() if is_cut else normal.rsample()
        return drawn.square().mean() + torch.zeros((), requires_grad=True)

    expect(lambda: train(Net(), loss=loss, steps=12), "rsample()" if is_cut else "")


@pytest.mark.parametrize("is_cut", [True, False])
def test_a_penalty_on_the_weights_hides_no_cut(expect, is_cut):
    def loss(model):
        penalty = 1e-6 * sum(weight.square().sum() for weight in model.parameters())
        return (classify(model).detach() if is_cut else classify(model)) + penalty

    model = Net()
    expect(lambda: train(model, torch.optim.SGD(model.parameters(), 0.1), loss), "but a penalty's" if is_cut else "")


def test_a_frozen_judge_under_no_grad_cuts_off_the_model_before_it(expect):
    def loss(model):
        made = model(batch(256)[0])
        with torch.no_grad():
            judged = judge(made).square().mean()
        return judged + 1e-6 * model.head.weight.square().sum()

    model, judge = Net(), nn.Linear(3, 3).requires_grad_(False)
    expect(lambda: train(model, torch.optim.SGD(model.parameters(), 0.1), loss), "under no_grad", "judge(made)")


@pytest.mark.filterwarnings("ignore:None of the inputs")
@pytest.mark.parametrize(("reentrant", "needs_grad"), [(True, False), (True, True), (False, False)])
def test_a_reentrant_checkpoint_needs_an_input_with_a_gradient(expect, reentrant, needs_grad):
    def forward(net, x):
        return net.head(checkpoint(net.body, x.requires_grad_(needs_grad), use_reentrant=reentrant))

    expect(lambda: train(Net(forward=forward)), "use_reentrant=False" if reentrant and not needs_grad else "", "checkp")


@pytest.mark.parametrize("detaches", [True, False])
def test_a_gans_generator_is_cut_by_the_detach_in_its_own_step(expect, detaches):
    def job():
        generator, critic = nn.Linear(2, 4), Net()
        optimisers = adam(generator), adam(critic)
        for _ in range(45):
            fake = generator(torch.randn(8, 2))
            train(critic, optimisers[1], lambda critic, fake=fake: critic(fake.detach()).mean(), 1)
            given = fake.detach() if detaches else fake
            train(generator, optimisers[0], lambda _, given=given: -critic(given).mean(), 1)

    expect(job, "cuts the graph" if detaches else "", "given =")


def test_a_warm_up_a_teacher_and_a_backbone_under_no_grad_are_meant(expect):
    def job():
        thawed = []
        train(Net(lambda x: x if thawed else x.detach()), after=lambda step: step == 40 and thawed.append(True))
        taught = Net(forward=lambda net, x: net.body(x) - net.teacher(x).detach(), teacher=nn.Linear(4, 3))
        train(taught, loss=lambda model: model(batch()[0]).square().mean())
        train(Net(forward=lambda net, x: net.head(torch.no_grad()(net.body)(x))))

    expect(job)


def test_a_whole_model_under_no_grad_is_not_meant(expect):
    loss = lambda model: torch.no_grad()(classify)(model).requires_grad_()  # noqa: E731
    expect(lambda: train(Net(), loss=loss), "runs under no_grad")


@pytest.mark.parametrize("thaws", [True, False])
def test_an_optimiser_with_only_frozen_weights(expect, thaws):
    def job():
        model = Net().requires_grad_(False)
        loss = lambda model: classify(model).requires_grad_()  # noqa: E731
        train(model, loss=loss, after=lambda step: thaws and step == 20 and model.requires_grad_())

    expect(job, "" if thaws else "is frozen", "step()")


@pytest.mark.parametrize(
    ("between", "words"),
    [
        (lambda x: F.relu(x - 100), "relu at test_gradients.py"),
        (lambda x: (x + 100).clamp(0, 1), "at its limit of 1"),
        (lambda x: x * torch.zeros(3), "passes only zero on"),
        (lambda x: x + F.relu(x - 100), ""),
        (lambda x: F.leaky_relu(x - 1), ""),
    ],
)
def test_an_op_that_passes_back_only_zero(expect, between, words):
    expect(lambda: train(Net(between)), words, "lambda x")


def test_a_relu_that_dies_late_is_found(expect):
    shift = [0]
    model = Net(lambda x: F.relu(x + 3 - shift[-1]))
    expect(lambda: train(model, steps=90, after=lambda step: step == 50 and shift.append(1000)), "is dead")


def test_a_hinge_that_reaches_zero_and_a_dead_side_branch_are_harmless(expect):
    def job():
        train(Net(), loss=lambda model: F.relu(model(batch()[0]) - 100).mean())
        train(Net(forward=lambda net, x: net.body(x) + F.relu(net.side(x) - 100), side=nn.Linear(4, 3)), steps=90)

    expect(job)


@pytest.mark.parametrize("zeroed", [1, 2])
def test_one_factor_may_start_at_zero(expect, zeroed):
    model = Net(forward=lambda net, x: net.body(x) + net.low(x))
    model.low = nn.Sequential(nn.Linear(4, 2, bias=False), nn.Linear(2, 3, bias=False))
    for layer in model.low[-zeroed:]:
        nn.init.zeros_(layer.weight)
    expect(lambda: train(model), "both factors of low.1 (Linear)" if zeroed == 2 else "")


@pytest.mark.parametrize("squash", [lambda x: x.softmax(1), torch.sigmoid])
def test_a_softmax_of_one_logit_is_constant(expect, squash):
    def loss(model):
        x = batch()[0]
        return F.mse_loss(squash(model(x)), (x[:, :1] > 0).float())

    expect(lambda: train(nn.Linear(4, 1), loss=loss), "" if squash is torch.sigmoid else "dimension of size 1")


@pytest.mark.parametrize("are_equal", [True, False])
def test_a_preference_needs_two_different_answers(expect, are_equal):
    def loss(model):
        chosen = batch()[0]
        rejected = chosen.clone() if are_equal else chosen - 1
        return -F.logsigmoid(model(chosen) - model(rejected)).mean()

    expect(lambda: train(nn.Linear(4, 1), loss=loss), "are identical" if are_equal else "", "logsigmoid")


@pytest.mark.parametrize(("scale", "is_normalised"), [(1, False), (1e4, False), (1e4, True)])
def test_an_unscaled_input_saturates_the_first_tanh(expect, scale, is_normalised):
    def loss(model):
        x, y = batch()
        return F.cross_entropy(model(scale * x + scale), y)

    model = nn.Sequential(nn.BatchNorm1d(4) if is_normalised else nn.Identity(), Net())
    is_saturated = scale > 1 and not is_normalised
    report = expect(lambda: train(model, adam(model, 1e-3), loss), "the input is unscaled" if is_saturated else "")
    assert report is None or red(report).module == "1.body.1"


@pytest.mark.parametrize("is_hidden", [True, False])
def test_saturation_counts_within_a_model_and_not_in_its_answers(expect, is_hidden):
    model = Net(lambda x: (1e5 * x).sigmoid()) if is_hidden else Net(forward=lambda n, x: (1e5 * n.body(x)).sigmoid())
    target = copy.deepcopy(model)

    def loss(model):
        x = batch()[0]
        return F.mse_loss(model(x), target(x).detach() + torch.randn(32, 3))

    expect(lambda: train(model, torch.optim.SGD(model.parameters(), 1e-6), loss), "its operand" if is_hidden else "")
