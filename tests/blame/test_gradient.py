import gc
import subprocess
import sys
import weakref

import pytest
import torch
from torch import nn
from torch.autograd import grad
from torch.utils.checkpoint import checkpoint

import fxdebug
from fxdebug import compat
from fxdebug.calls.recording import handlers
from tests.support import Apply, Net, around, failure_of, line_of, node_named, red, related, saved

X = torch.linspace(-1, 1, 12).view(3, 4)
both_modes = pytest.mark.parametrize("mode", ["trace", "guard"])


def steep(x):
    return (x * 0).sqrt()


def spoils(x):
    squashed = x.sigmoid()
    squashed.view(-1)[0] += 1
    return squashed


class Clip(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, gain):
        ctx.gain = gain
        return x.clamp(-1, 1) * 1

    @staticmethod
    def backward(ctx, gradient):
        return gradient * ctx.gain, None


stored_apply = Clip.apply  # bound before any patch is in


@both_modes
@pytest.mark.parametrize("start", [lambda loss, m: loss.backward(), lambda loss, m: grad(loss, m[0].weight)])
def test_a_bad_gradient_turns_the_forward_node_red(start, mode):
    model = fxdebug.checked(around(steep), mode=mode)
    report = failure_of(start, model(X).sum(), model)
    assert (report.failure.kind, report.failure.phase) == ("nonfinite", "backward")
    assert (red(report).function, red(report).module) == ("sqrt", "1")
    assert line_of(red(report)) == "return (x * 0).sqrt()"


def test_nodes_show_their_gradients_and_the_error_comes_after_the_whole_pass():
    model = fxdebug.checked(around(steep))
    report = failure_of(model(X).sum().backward)
    flags = {node.name: node.gradients[0].flag for node in report.nodes if node.gradients}
    assert (flags["sqrt"], flags["mul"], flags["0_weight"], flags["2_weight"]) == (None, "inf", "nan", None)
    assert node_named(report, "0_weight").gradients[0].shape == (4, 4)
    assert node_named(report, report.failure.path[-1]).kind == "parameter"
    assert all(parameter.grad is not None for parameter in model.parameters())


@both_modes
@pytest.mark.parametrize("function", [lambda x: x.relu().sqrt(), lambda x: steep(x.detach()) + x, torch.tanh])
def test_a_gradient_that_never_reaches_a_leaf_is_no_failure(function, mode, reports):
    fxdebug.checked(around(function), mode=mode)(X).sum().backward()
    assert not reports.exists()


def test_positions_tell_a_dropped_gradient_from_one_that_escapes():
    def function(x):
        kept = x.masked_fill(torch.tensor([True, False]), 1.0)
        harmful = kept.acos()  # steep at 1, in both elements
        return (harmful - torch.tensor([0.0, -1.0])).sqrt()  # steep only in the one that is dropped

    report = failure_of(fxdebug.checked(function)(torch.ones(2, requires_grad=True)).sum().backward)
    assert red(report).function == "acos"


@both_modes
@pytest.mark.parametrize(("function", "saver"), [(spoils, "sigmoid"), (lambda x: x.relu().add_(1), "relu")])
def test_a_spoiled_saved_tensor_blames_its_op_and_relates_the_write(function, saver, mode):
    loss = fxdebug.checked(around(function), mode=mode)(X).sum()
    report = failure_of(loss.backward, error=RuntimeError)
    assert (red(report).function, report.failure.phase) == (saver, "backward")
    assert related(report)[0].inplace


@both_modes
@pytest.mark.parametrize(("gain", "error"), [(torch.inf, fxdebug.NonFiniteError), ("oops", TypeError)])
def test_a_custom_function_is_one_node_under_its_name(gain, error, mode):
    report = failure_of(
        fxdebug.checked(around(lambda x: Clip.apply(x, gain)), mode=mode)(X).sum().backward, error=error
    )
    assert [node.target for node in report.nodes if node.module == "1"] == ["Clip.apply"]
    assert red(report).target == "Clip.apply"


@both_modes
def test_of_several_forwards_the_guilty_one_is_reported(mode, reports):
    model = fxdebug.checked(Apply(torch.sqrt), mode=mode)
    x = torch.ones(2, requires_grad=True)
    report = failure_of((model(x) + model(x * 0) + model(x)).sum().backward)
    assert (report.step, red(report).function, len(saved(reports))) == (2, "sqrt", 1)


@both_modes
def test_a_retained_graph_is_watched_in_each_pass(mode, reports):
    tame, wild = fxdebug.checked(lambda x: (x * 2, steep(x)), mode=mode)(X.clone().requires_grad_())
    tame.sum().backward(retain_graph=True)
    assert not reports.exists()
    assert red(failure_of(wild.sum().backward)).function == "sqrt"


def test_a_second_backward_through_a_freed_graph_is_explained():
    loss = fxdebug.checked(Net())(X).sum()
    loss.backward()
    assert red(failure_of(loss.backward, error=RuntimeError)).module == "fc2"


def test_a_double_backward_blames_the_forward_node():
    x = torch.tensor([0.0, 1.0], requires_grad=True)
    (slope,) = grad(fxdebug.checked(lambda x: (x * 2).pow(1.5) + x)(x).sum(), x, create_graph=True)
    assert red(failure_of(slope.sum().backward)).function == "pow"


def test_a_gradient_taken_inside_the_forward_fails_only_if_it_escapes(reports):
    def force(x, clean):
        (slope,) = grad(steep(x).sum(), x)
        return slope.nan_to_num() if clean else slope

    x = X.clone().requires_grad_()
    fxdebug.checked(force)(x, True)
    assert not reports.exists()
    assert red(failure_of(fxdebug.checked(force), x, False)).function == "sqrt"


@both_modes
def test_a_gradient_that_arrives_bad_turns_the_loss_red(mode):
    report = failure_of(steep(fxdebug.checked(Net(), mode=mode)(X)).sum().backward)
    assert red(report).function == "backward"
    assert report.verdict.cause == "the gradient first went non-finite in SqrtBackward0"


def test_a_fault_before_the_checked_model_is_not_its_own(reports):
    x = X.clone().requires_grad_()
    fxdebug.checked(Net())(steep(x)).sum().backward()
    assert x.grad.isnan().any()
    assert not reports.exists()


@both_modes
@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize(
    ("function", "error", "op"), [(steep, fxdebug.NonFiniteError, "sqrt"), (spoils, RuntimeError, "sigmoid")]
)
def test_a_fault_inside_a_checkpoint_is_found_there(function, error, op, reentrant, mode):
    if function is spoils and not reentrant:
        function, error, op = lambda x: Clip.apply(x, "oops"), TypeError, "Clip"
    block = around(function)
    model = nn.Sequential(nn.Linear(4, 4), Apply(lambda x: checkpoint(block, x, use_reentrant=reentrant)))
    model.block = Apply(lambda x: x)
    model.block.inner = block
    report = failure_of(fxdebug.checked(model, mode=mode)(X).sum().backward, error=error)
    assert (red(report).function, red(report).module) == (op, "block.inner.1")


def test_float16_gradients_whose_sum_overflows_are_caught():
    weight = torch.ones(2, dtype=torch.float16, requires_grad=True)
    loss = fxdebug.checked(lambda w: (w * 4e4 - w * -4e4 * 0 + (w - 1) * 4e4).float())(weight).sum()
    assert failure_of(loss.backward).failure.phase == "backward"


@both_modes
def test_a_step_with_its_backward_inside_is_one_checked_call(mode, reports):
    model = around(steep)
    optimiser = torch.optim.SGD(model.parameters(), lr=0.1)

    @fxdebug.checked(mode=mode)
    def step(x):
        optimiser.zero_grad()
        model(x).sum().backward()
        optimiser.step()

    assert red(failure_of(step, X)).module == "1"
    assert len(saved(reports)) == 1
    assert model[0].weight.isfinite().all()


@both_modes
def test_a_forward_without_a_backward_leaks_nothing(mode):
    gc.collect()
    model, x, tapes = fxdebug.checked(Net(), mode=mode), X.clone(), handlers.items()
    alive = weakref.ref(x)
    gc.disable()
    try:
        output = model(x)
        del output, x
        assert alive() is None
        assert handlers.items() == tapes
    finally:
        gc.enable()


def test_a_model_that_keeps_its_own_output_can_be_collected():
    class Keeper(Net):
        def forward(self, x):
            self.last = super().forward(x)
            return self.last

    for mode in ("trace", "guard"):
        model = fxdebug.checked(Keeper(), mode=mode)
        model(X).sum().backward()
        alive = weakref.ref(model)
        del model
        gc.collect()
        assert alive() is None


def test_an_op_without_a_derivative_is_red():
    report = failure_of(fxdebug.checked(around(lambda x: x // 2))(X).sum().backward, error=RuntimeError)
    assert red(report).function == "floor_divide"


def test_a_state_carried_over_from_a_freed_graph_is_red():
    state = Net()(X).exp()
    state.sum().backward()
    loss = fxdebug.checked(nn.Linear(2, 2))(state).sum()
    assert red(failure_of(loss.backward, error=RuntimeError)).op == "placeholder"


def test_parameters_are_named_though_the_model_is_gone():
    loss = fxdebug.checked(around(steep))(X).sum()
    gc.collect()
    assert failure_of(loss.backward).failure.message.startswith("the gradient of 0.")


def test_a_stored_apply_is_blamed_in_its_module():
    report = failure_of(fxdebug.checked(around(lambda x: stored_apply(x, torch.inf)))(X).sum().backward)
    assert (red(report).module, red(report).function) == ("1", "mul" if compat.APPLY_IS_NATIVE else "Clip")


@both_modes
def test_under_detect_anomaly_the_origin_is_still_red(mode):
    with torch.autograd.set_detect_anomaly(True):
        report = failure_of(fxdebug.checked(around(steep), mode=mode)(X).sum().backward, error=RuntimeError)
    assert red(report).function == "sqrt"


@both_modes
def test_an_output_that_is_a_view_may_be_written_in_place(mode):
    logits = fxdebug.checked(nn.Linear(4, 2), mode=mode)(X[None])
    logits /= 2
    assert red(failure_of(steep(logits).sum().backward)).function == "backward"


def test_a_running_total_of_losses_keeps_only_the_last_few_tapes():
    gc.collect()
    model, total, before = fxdebug.checked(Net()), 0, len(handlers)
    for _ in range(30):
        loss = model(X).sum()
        loss.backward()
        total = total + loss
    assert 0 < len(handlers) - before <= 8


def test_deleting_a_model_frees_its_parameters_at_once():
    model = fxdebug.checked(Net())
    model(X).sum().backward()
    alive = weakref.ref(model.fc1.weight)
    gc.disable()
    try:
        del model
        assert alive() is None
    finally:
        gc.enable()


def test_a_loss_that_outlives_its_model_keeps_no_frozen_weight():
    model = fxdebug.checked(Net())
    alive = weakref.ref(model.fc1.requires_grad_(False).weight)
    loss = model(X).sum()
    loss.backward()
    del model
    assert alive() is None


@pytest.mark.parametrize("losses", ["[states[-1]]", "[torch.stack(states).sum()]", "states[:]"])
def test_a_very_deep_loss_is_freed_without_a_crash(losses):
    script = f"""
import threading, torch, fxdebug

def main():
    model = fxdebug.checked(torch.nn.Linear(2, 2), mode="guard")
    states = [model(torch.ones(2)).sum()]
    for _ in range(4_000):
        states.append(states[-1].sin())
    losses = {losses}
    states.clear()
    torch.autograd.backward(losses)
    last = losses[-1]
    del losses, last
    print("survived")

threading.stack_size(1 << 17)
threading.Thread(target=main).start()
"""
    assert subprocess.run([sys.executable, "-c", script], capture_output=True, text=True).stdout == "survived\n"


def test_a_very_deep_graph_is_freed_without_a_crash():
    script = """
import atexit, gc, threading, torch, fxdebug

gc.set_threshold(700)  # undo quick_start, since the collector has a part in freeing these graphs
atexit.unregister(gc.freeze)

def chain(x, steps):
    for _ in range(steps):
        x = torch.tanh(x * 1.01)
    return x

def main():
    x = torch.ones(2, requires_grad=True)
    for mode in ("trace", "guard"):
        long, short = fxdebug.checked(chain, mode=mode), fxdebug.checked(chain, mode=mode)
        long(x, 2_000)
        long(x, 2_000).sum().backward()
        for backward in (False, True):
            y = x
            for _ in range(135):
                y = short(y, 15)
            if backward:
                y.sum().backward()
            del y
    print("survived")

threading.stack_size(1 << 17)  # a sixty-fourth of the usual, so that a shallower graph is enough
threading.Thread(target=main).start()
"""
    assert subprocess.run([sys.executable, "-c", script], capture_output=True, text=True).stdout == "survived\n"
