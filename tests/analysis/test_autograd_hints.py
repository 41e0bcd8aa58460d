"""The autograd graph's own failures: it is cut, leads elsewhere, is recomputed otherwise, or has no derivative."""

import contextlib
import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.checkpoint import checkpoint

import fxdebug
from tests.analysis.asking import Holder, hints, leaf, related_lines, x
from tests.jobs import checking, every_way
from tests.support import failure_of, line_of, loaded, red, related, said

pytestmark = pytest.mark.filterwarnings("ignore:None of the inputs", "ignore:Converting a tensor")


def model_of(run):
    return Holder(run, fc=nn.Linear(3, 3), frozen=nn.Linear(3, 3).requires_grad_(False))


def without_grad(self, a):
    with torch.no_grad():
        return self.fc(a)


def reentrant(self, a):
    hidden = checkpoint(self.fc, self.frozen(a), use_reentrant=True)
    return hidden * 2


def slope(self, a):
    a = a.detach().requires_grad_()
    return torch.autograd.grad(self.fc(a).tanh().sum(), a)[0]


def logs_and_gives_up(self, a):
    self.fc(a).sum().item()
    return torch.tensor(0.0)


CUTS = {
    "create_graph": (slope, "without create_graph=True"),
    "a constant": (logs_and_gives_up, "is a constant"),
    "a checkpoint under no_grad": (torch.no_grad()(reentrant), "ran with gradients off"),
    "detach": (lambda self, a: self.fc(a).detach() * 2, "detach at"),
    "no_grad": (without_grad, "ran with gradients off"),
    "reentrant": (reentrant, "pass use_reentrant=False"),
    "argmax": (lambda self, a: self.fc(a).argmax(1).float(), "those have no gradient"),
    "item": (lambda self, a: torch.tensor(self.fc(a).sum().item()), "had taken a result out of its graph"),
    "NumPy": (lambda self, a: torch.from_numpy(self.fc(a).detach().numpy() * 2), "had taken a result out"),
    "a copy": (lambda self, a: torch.tensor([self.fc(a).sum(), self.fc(a).mean()]), "use torch.stack"),
    "frozen": (lambda self, a: self.frozen(a), "is frozen, such as frozen.weight"),
}


@pytest.mark.parametrize("name", CUTS)
@pytest.mark.parametrize("is_inside", [True, False])
def test_a_loss_without_a_graph_is_told_what_cut_it_and_nothing_else(name, is_inside):
    run, phrase = CUTS[name]
    model = model_of((lambda self, a: run(self, a).sum().backward()) if is_inside else run)
    fxdebug.checked(model, max_reports=0)
    report = failure_of(lambda: model(x(2, 3)).sum().backward(), error=RuntimeError)
    assert red(report).function == "backward"
    assert len(report.failure.hints) == 1
    assert phrase in report.failure.hints[0]


@pytest.mark.parametrize("name", ["detach", "no_grad", "reentrant", "NumPy"])
@pytest.mark.parametrize("way", ["auto", "run auto"])
def test_a_cut_within_a_guarded_call_is_named_too(name, way):
    run, phrase = CUTS[name]
    model = Holder(lambda self, a, is_cut: run(self, a) if is_cut else self.fc(a), **model_of(run)._modules)

    def job():
        with checking(way, model, max_reports=0):
            for step in range(15):
                model(x(2, 3), step == 14).sum().backward()

    assert phrase in said(failure_of(job, error=RuntimeError))


def test_a_frozen_student_is_named_beside_its_teachers_cut():
    def learn(student, target):
        return hints(model_of(lambda self, a: (student(self, a) - target(self, a)).sum().backward()), x(2, 3))

    assert "frozen, such as frozen.weight" in learn(lambda self, a: self.frozen(a), without_grad)
    assert "frozen" not in learn(CUTS["detach"][0], torch.no_grad()(lambda self, a: self.frozen(a)))


def test_a_models_call_for_a_target_does_not_hide_the_one_before():
    model = fxdebug.checked(nn.Linear(3, 1), max_reports=0)
    guess = model(x(3))
    with torch.no_grad():
        target = model(x(3))
    with pytest.raises(RuntimeError):
        (guess.detach() - target).backward()
    assert "guess still has one" in said(fxdebug.last_report())


@pytest.mark.parametrize("mode", ["trace", "guard"])
def test_the_checkpoints_own_line_is_related(mode):
    step = model_of(lambda self, a: reentrant(self, a).sum().backward())
    report = failure_of(fxdebug.checked(step, mode=mode, max_reports=0), x(2, 3), error=RuntimeError)
    assert "use_reentrant=True" in line_of(related(report)[0])
    assert not hints(step, x(2, 3).requires_grad_())


def test_a_mask_beside_the_real_cut_is_not_blamed():
    def run(self, a):
        scores = self.fc(a)
        (scores.detach() * (scores > 0) * torch.ones_like(scores)).sum().backward()

    assert hints(model_of(run), x(2, 3)).startswith("detach at")
    assert "\n" not in hints(model_of(run), x(2, 3))


@every_way
@pytest.mark.parametrize("cut", ["no_grad", "detach", "frozen"])
def test_a_cut_by_the_caller_is_reported_at_the_line_of_backward(way, cut, reports):
    model = nn.Sequential(nn.Linear(3, 1)).requires_grad_(cut != "frozen")

    def job():
        with checking(way, model):
            with torch.set_grad_enabled(cut != "no_grad"):
                scores = model(x(2, 3))
            loss = (scores.detach() if cut == "detach" else scores).sum()
            loss.backward()

    failure_of(job, error=RuntimeError)
    (report,) = loaded(reports)
    assert line_of(red(report)) == "loss.backward()"
    assert cut in said(report)
    assert ("frozen" in said(report)) == (cut == "frozen")


def test_a_backward_long_after_the_last_checked_call_is_not_ours(reports):
    model = fxdebug.checked(nn.Linear(3, 1))
    model(x(3)).backward()
    with pytest.raises(RuntimeError):
        x(1).backward()
    assert not reports.exists()


def test_a_teacher_without_a_graph_is_not_blamed():
    student, teacher = (fxdebug.checked(nn.Linear(3, 1), name=name, max_reports=0) for name in ("student", "teacher"))
    guess = student(x(3))
    with torch.no_grad():
        target = teacher(x(3))
    with pytest.raises(RuntimeError):
        (guess.detach() - target).backward()
    report = fxdebug.last_report()
    assert "the output of student had a graph" in said(report)
    assert "guess still has one" in said(report)


def of_a_slice(self, a):
    result, column = self.fc(a), a[:, 1]
    torch.autograd.grad(result.sum(), column)


def asked_too_late(self, a):
    a = a.detach()
    torch.autograd.grad(self.fc(a).sum(), a.requires_grad_())


UNREACHED = {
    "a slice": (of_a_slice, "not computed from column, which indexing"),
    "too late": (asked_too_late, "was used before requires_grad_"),
    "never": (lambda self, a: torch.autograd.grad(self.fc(a).sum(), self.frozen.bias), "has requires_grad=False"),
    "unused": (lambda self, a: torch.autograd.grad(a.sum(), [a, self.fc.bias]), "from fc.bias; if that is as it"),
    "cut": (lambda self, a: torch.autograd.grad(self.fc(a.detach()).sum(), a), "graph between them is cut"),
}


@pytest.mark.parametrize("name", UNREACHED)
def test_a_gradient_for_a_tensor_that_the_result_does_not_use(name):
    said = hints(model_of(UNREACHED[name][0]), x(2, 3).requires_grad_())
    assert [other for other, (_, phrase) in UNREACHED.items() if phrase in said] == [name]


@pytest.mark.parametrize("mode", ["trace", "guard"])
def test_such_a_gradient_outside_the_model_blames_none_of_its_ops(mode):
    model, points = fxdebug.checked(nn.Linear(3, 1), mode=mode, max_reports=0), x(2, 3).requires_grad_()
    result, column = model(points).sum(), points[:, 1]
    with pytest.raises(RuntimeError):
        torch.autograd.grad(result, [points, column])
    report = fxdebug.last_report()
    assert red(report).function == "backward"
    assert "no graph leads from the result to column, which SelectBackward0 made on the side" in said(report)


def attend(is_reentrant, *, has_mask=False, keeps=True):
    def run(self, a):
        cache = {"keys": torch.zeros(0, 3)}

        def block(hidden):
            keys = torch.cat([cache["keys"], hidden])
            cache["keys"] = keys if keeps else cache["keys"]
            return (hidden @ keys.T + (x(2, 2) if has_mask else 0)).softmax(-1) @ keys

        return checkpoint(block, self.fc(a), use_reentrant=is_reentrant).sum()

    return model_of(run)


@pytest.mark.parametrize(("is_reentrant", "has_mask"), [(False, False), (False, True), (True, True)])
def test_a_recomputation_that_differs_relates_the_cache(is_reentrant, has_mask):
    model = attend(is_reentrant, has_mask=has_mask)
    assert "recomputation did not do what forward did" in hints(model, x(2, 3), backward=True)
    assert "torch.cat" in related_lines(model, x(2, 3), backward=True)[0]
    assert not hints(attend(is_reentrant, has_mask=has_mask, keeps=False), x(2, 3), backward=True)


@pytest.mark.parametrize("is_reentrant", [False, True])
def test_another_error_in_a_checkpoint_is_not_put_down_to_its_recomputation(is_reentrant):
    def run(a):
        return checkpoint(lambda b: b.unique(), a, use_reentrant=is_reentrant).sum()

    assert hints(run, leaf(1, 2), backward=True).startswith("unique has no derivative")


class Once(torch.autograd.Function):
    @staticmethod
    def forward(ctx, a):
        return a * 2

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx, gradient):
        return gradient * 2


def attention(a, context=contextlib.nullcontext):
    with context():
        return F.scaled_dot_product_attention(*[a[None, None]] * 3)


SECOND = {  # each with the way round it that the hint gives
    "attention": (attention, "SDPBackend.MATH", lambda a: attention(a, lambda: sdpa_kernel(SDPBackend.MATH))),
    "cdist": (
        lambda a: torch.cdist(a, a * 2),
        "use_mm_for_euclid_dist",
        lambda a: torch.cdist(a, a * 2, compute_mode="use_mm_for_euclid_dist"),
    ),
    "once": (lambda a: Once.apply(a), "drop the mark", lambda a: a * 2),
}


@pytest.mark.parametrize(("function", "phrase", "mended"), SECOND.values(), ids=SECOND)
def test_a_missing_second_derivative_comes_with_the_way_round_it(function, phrase, mended):
    def penalty(function, a):
        return torch.autograd.grad(function(a).square().sum(), a, create_graph=True)[0].square().sum()

    if phrase == "use_mm_for_euclid_dist" and torch.__version__ >= "2.14":
        pytest.skip("this torch has cdist's second derivative")
    a = torch.rand(2, 4, requires_grad=True)
    assert phrase in hints(penalty, function, a, backward=True)
    assert fxdebug.record(penalty, (mended, a), backward=True).failure is None


def test_a_sum_of_nothing_is_not_put_down_to_a_slice():
    def align(a, never):
        start = torch.cat([a[:1], torch.full((2,), never)]) + a
        reached = torch.stack([start, start.roll(1)]).logsumexp(0)
        return reached[:2].sum() + reached[0]

    said = hints(align, leaf(1, 2, 3), -math.inf, backward=True)
    assert "all that logsumexp adds up for one element is -inf, from full" in said
    assert "drops it" not in said
    assert not hints(align, leaf(1, 2, 3), -1e30, backward=True)


def test_a_slice_of_the_finite_part_is_not_said_to_drop_a_nan():
    def run(a):
        root = a.sqrt()
        first = root[0]
        return first + torch.where(a > 0, root, 0).sum()

    said = hints(run, leaf(1, -1), backward=True)
    assert "where at" in said
    assert "indexing" not in said
