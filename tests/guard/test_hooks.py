"""A model with hooks is guarded. A late fault gets the report of a trace, and no hook is seen to run twice."""

import collections
import contextlib
import copy
import functools
import gc
import io
import itertools
import logging
import pickle
import queue
import time
import types
import weakref

import pytest
import torch
from torch import nn

import fxdebug
from fxdebug.capture.isolation import reach
from fxdebug.capture.isolation.hooks import only_watches
from tests.guard.test_late_faults import checking, diagnosis
from tests.support import Apply, assert_identical, failure_of, line_of, red, related

pytestmark = pytest.mark.usefixtures("without_pictures")

LATE = 14


class Tracker(queue.Queue):
    """A client of something outside, which answers each entry with its number."""

    def log(self, number):
        self.put(float(number))

    def step(self):
        self.put("asked")
        return self.qsize()


def logs_norms(model):
    norms = collections.defaultdict(list)
    for layer in model:
        layer.register_forward_hook(lambda layer, _, out: norms[type(layer).__name__].append(out.norm().item()))
    return lambda: dict(norms)


def keeps_activations(model):
    latest = {}
    model[0].register_forward_hook(lambda layer, _, out: latest.update(out=out.detach()))
    return lambda: latest["out"].tolist()


def tells_a_tracker(model):
    tracker = Tracker()
    model[0].register_forward_hook(lambda layer, _, out: tracker.log(out.detach().sum()))
    model[2].weight.register_hook(lambda gradient: tracker.log(gradient.norm()))
    return lambda: list(tracker.queue)


def asks_a_tracker(model):
    tracker, file = Tracker(), io.StringIO()

    def hook(layer, args):
        if tracker.step() > 2 and time.time():
            file.write("x")

    model[0].register_forward_pre_hook(hook)
    return lambda: (tracker.qsize(), file.getvalue())


def logs_gradients_of_outputs(model):
    tracker = Tracker()

    def hook(layer, args, out):
        out.register_hook(lambda gradient: tracker.log(gradient.norm()))

    model[2].register_forward_hook(hook)
    return lambda: list(tracker.queue)


def tells_a_logger(model):
    logger, file = logging.Logger("hooks"), io.StringIO()
    logger.addHandler(logging.StreamHandler(file))
    model[2].register_full_backward_hook(lambda layer, _, gradients: logger.info("%f", gradients[0].norm()))
    return file.getvalue


def sums_in_tensors(model):
    forward, backward = torch.zeros(()), torch.zeros(2)
    model[0].register_forward_hook(lambda layer, _, out: (forward.add_(out.detach().mean()), None)[1])
    model[2].register_full_backward_pre_hook(lambda layer, gradients: (backward[0].add_(1), None)[1])
    return lambda: (forward.item(), backward.tolist())


def steers_by_a_count(model):
    calls = 0

    def hook(layer, args, out):
        nonlocal calls
        calls += 1
        return out + calls / 99

    model[0].register_forward_hook(hook)
    return lambda: calls


def clips_gradients(model):
    for weight in model.parameters():
        weight.register_hook(lambda gradient: gradient.clamp(-0.1, 0.1))
    return lambda: None


def reads_accumulated_gradients(model):
    norms = []
    model[2].weight.register_post_accumulate_grad_hook(lambda weight: norms.append(weight.grad.norm().item()))
    return lambda: norms


def has_a_hook_of_accelerates(model):
    hooks = pytest.importorskip("accelerate.hooks")

    class Counting(hooks.ModelHook):
        calls = 0

        def post_forward(self, module, output):
            self.calls += 1
            return output + self.calls / 99

    hooks.add_hook_to_module(model[0], hooks.AlignDevicesHook("cpu"))
    hooks.add_hook_to_module(model[1], hook := Counting())
    return lambda: hook.calls


USUAL = [
    *(logs_norms, keeps_activations, tells_a_tracker, asks_a_tracker, logs_gradients_of_outputs, tells_a_logger),
    *(sums_in_tensors, steers_by_a_count, clips_gradients, reads_accumulated_gradients, has_a_hook_of_accelerates),
]
FAULTS = {"NaN": lambda x: (x - 9).log(), "slope": lambda x: (x * 0).sqrt()}


def train(way, mode, add_hooks, *, hooked_from=1, fault=None, steps=LATE):
    """The last step's report, what the hooks have noted, and the weights' gradients."""
    torch.manual_seed(0)
    model, before = nn.Sequential(nn.Linear(4, 4), Apply(torch.tanh), nn.Linear(4, 2)), fxdebug.last_report()
    with checking(way, mode, model), contextlib.suppress(RuntimeError, AssertionError):
        for step in range(1, steps + 1):
            if step == hooked_from:
                noted = add_hooks(model)
            if step == steps and fault:
                model[1].function = fault
            model.zero_grad()
            model(torch.randn(3, 4)).square().mean().backward()
    report = fxdebug.last_report()
    return None if report is before else report, noted, [weight.grad for weight in model.parameters()]


def assert_as_traced(way, add_hooks, **options):
    (found, noted, gradients), (expected, traced, wanted) = (
        train(way, mode, add_hooks, **options) for mode in ("auto", "trace")
    )
    assert found.plan.startswith("guarded")
    assert (diagnosis(found), red(found).stack[-1:]) == (diagnosis(expected), red(expected).stack[-1:])
    assert repr(noted and noted()) == repr(traced and traced())
    assert_identical([torch.ones(1), gradients], [torch.ones(1), wanted])
    return found


@pytest.mark.parametrize(("add_hooks", "way"), list(zip(USUAL, itertools.cycle(["checked", "run"]))))
def test_the_usual_hooks_are_guarded_and_happen_once(add_hooks, way):
    assert red(assert_as_traced(way, add_hooks, fault=FAULTS["slope"])).function == "sqrt"


@pytest.mark.parametrize(
    ("add_hooks", "hooked_from"), [(tells_a_tracker, LATE), (sums_in_tensors, LATE - 1), (steers_by_a_count, LATE - 2)]
)
def test_so_are_those_that_come_late(add_hooks, hooked_from):
    assert_as_traced("checked", add_hooks, hooked_from=hooked_from, fault=FAULTS["NaN"])


def at_call(number, spoil):
    """A hook that counts its calls, and hands its last argument to `spoil` in one of them."""
    count = types.SimpleNamespace(calls=0)

    def hook(*args):
        count.calls += 1
        return spoil(args[-1]) if count.calls == number else None

    return hook


def refuse(_):
    raise AssertionError("too large")


SPOILING = {
    "an output": lambda model, n: model[0].register_forward_hook(at_call(n, lambda out: (out - 9).sqrt())),
    "an input": lambda model, n: model[2].register_forward_pre_hook(at_call(n, lambda args: args[0].T)),
    "a slope": lambda model, n: model[0].register_forward_hook(at_call(n, lambda out: (out * 0).sqrt())),
    "a check": lambda model, n: model[0].register_forward_hook(at_call(n, refuse)),
    "a layer's gradient": lambda model, n: model[2].register_full_backward_pre_hook(at_call(n, lambda g: (g[0] / 0,))),
    "a check of that": lambda model, n: model[2].register_full_backward_hook(at_call(n, refuse)),
    "a weight's gradient": lambda model, n: model[0].weight.register_hook(at_call(n, lambda g: g / 0)),
    "a check of a weight's": lambda model, n: model[2].weight.register_hook(at_call(n, refuse)),
    "a check of its sum": lambda model, n: model[0].bias.register_post_accumulate_grad_hook(at_call(n, refuse)),
}


@pytest.mark.parametrize(("name", "way"), list(zip(SPOILING, itertools.cycle(["checked", "run"]))))
def test_a_fault_that_a_hook_makes_just_once_is_placed(name, way):
    hooked_from = 1 if way == "checked" else LATE

    def add_hooks(model):
        SPOILING[name](model, LATE + 1 - hooked_from)

    assert_as_traced(way, add_hooks, hooked_from=hooked_from)


def test_a_hook_that_has_removed_itself_is_in_the_replay_and_stays_removed():
    def add_hooks(model):
        def hook(layer, args, out):
            handle.remove()
            return (out * 0).sqrt()

        handle = model[0].register_forward_hook(hook)
        return lambda: model(torch.ones(4)).tolist()

    assert "sqrt" in line_of(red(assert_as_traced("checked", add_hooks, hooked_from=LATE)))


def test_a_hook_that_is_added_after_the_call_is_not_in_its_replay():
    model = fxdebug.checked(nn.Sequential(nn.Linear(4, 4), Apply(torch.tanh)))
    for function in [torch.tanh] * LATE + [FAULTS["slope"]]:
        model[1].function = function
        loss = model(torch.ones(4)).sum()
    model[0].register_forward_hook(lambda layer, args, out: (out - 9).log())
    assert red(failure_of(loss.backward)).function == "sqrt"
    assert red(failure_of(model, torch.ones(4))).function == "log"


def test_a_log_that_has_outgrown_what_can_be_copied_is_no_obstacle(monkeypatch):
    monkeypatch.setattr(reach, "_MAX_ITEMS", 5000)

    def add_hooks(model):
        log = []
        model[0].register_forward_hook(lambda *_: log.extend(range(400)))
        return lambda: len(log)

    assert_as_traced("checked", add_hooks, fault=FAULTS["NaN"])


def keeps_a_feature(model):
    features = []
    model[0].register_forward_hook(lambda layer, args, out: features.append(out))


def steers_by_an_iterator(model):
    numbers = itertools.count()
    model[0].register_forward_hook(lambda layer, args, out: (out.add_(next(numbers) / 99), None)[1])


def steers_by_a_tracker(model):
    tracker = Tracker()
    model[0].register_forward_hook(lambda layer, args, out: out / tracker.step())


def sums_in_a_large_tensor(model):
    total = torch.zeros(20_000)
    model[0].weight.register_hook(lambda gradient: gradient + total.add_(1)[0])


def updates_in_the_backward_pass(model):
    optimiser = torch.optim.SGD([model[2].bias], 0.1)
    model[2].bias.register_post_accumulate_grad_hook(lambda _: (optimiser.step(), optimiser.zero_grad())[1])


@pytest.mark.parametrize(
    ("add_hooks", "reason"),
    [
        (keeps_a_feature, "a hook keeps a result with a gradient"),
        (steers_by_an_iterator, "it may use a count"),
        (steers_by_a_tracker, "it may use a Tracker"),
        (sums_in_a_large_tensor, "its hooks may change a Tensor"),
        (updates_in_the_backward_pass, "a weight has a hook that may change its `.grad`"),
    ],
)
def test_a_hook_that_no_replay_could_repeat_has_its_model_traced(add_hooks, reason):
    report, _, _ = train("checked", "auto", add_hooks, hooked_from=LATE - 3, fault=FAULTS["NaN"])
    assert (red(report).function, report.plan.startswith(f"traced, because {reason}")) == ("log", True)


def test_healthy_hooks_raise_no_alarm_and_their_model_can_be_copied_and_freed():
    class Noting(nn.Linear):
        def note(self, *_):
            self.seen.layers[self] += 1

    model = Noting(4, 4)
    model.seen = types.SimpleNamespace(layers=collections.Counter())
    handle, before = model.register_forward_hook(model.note), fxdebug.last_report()
    with checking("run", "auto", model):
        for _ in range(LATE):
            model(torch.ones(4)).sum().backward()
        assert (model.seen.layers[model], fxdebug.last_report()) == (LATE, before)
        assert not any(pickle.loads(pickle.dumps(vars(handle.hooks_dict_ref()))).values())
        assert copy.deepcopy(model)(torch.ones(4)).shape == (4,)
        alive = weakref.ref(model)
    del model
    gc.collect()
    assert alive() is None


def hands_back(gradient):
    print(gradient)
    return gradient


def reassigns(gradient):
    gradient = gradient * 2
    return gradient


@pytest.mark.parametrize(
    ("hook", "watches"),
    [
        (hands_back, True),
        (functools.partial(Tracker.log, None), True),
        (lambda g: Tracker.log(None, g), True),
        (lambda g: Tracker.step(g), False),
        (lambda g: hands_back(g * 2), False),
        (lambda g: g * 2 if g.ndim else None, False),
        (lambda g: g.clamp(-1, 1), False),
        (reassigns, False),
    ],
)
def test_a_hook_only_watches_if_it_can_return_no_new_tensor(hook, watches):
    assert only_watches(hook) is watches


@pytest.mark.parametrize("way", ["checked", "run"])
@pytest.mark.parametrize("is_nan", [True, False])
def test_a_hook_that_does_not_raise_again_in_the_replay_keeps_its_cause(way, is_nan):
    model, seen = nn.Sequential(Apply(torch.log), nn.Linear(4, 4), nn.Tanh()), []

    def raise_once(layer, inputs, output):
        if not seen and not output.abs().max() < 9:
            seen.append(layer)
            raise ValueError("bad activation")

    model[1].register_forward_hook(raise_once)
    with pytest.raises(ValueError, match="bad activation"), checking(way, "auto", model):
        for x in [2.0] * LATE + [-1.0 if is_nan else 1e38]:
            model(torch.full((4,), x)).sum().backward()
    report = fxdebug.last_report()
    assert (red(report).module, line_of(red(report))) == ("1", 'raise ValueError("bad activation")')
    assert ("log" in [node.function for node in related(report)]) == is_nan and "hardware" not in report.summary()
