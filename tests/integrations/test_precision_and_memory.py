import copy
import functools

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import CheckpointPolicy, checkpoint, create_selective_checkpoint_contexts

import fxdebug
from fxdebug.schema.wording import dtype_name
from tests.support import Apply, Net, around, assert_identical, failure_of, needs_torchscript, red

X = torch.linspace(-1, 1, 12).view(3, 4)
both_modes = pytest.mark.parametrize("mode", ["trace", "guard"])


def gradients(model):
    return [parameter.grad for parameter in model.parameters()]


@both_modes
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_autocast_is_identical_and_a_fault_under_it_is_found(dtype, mode):
    def run(model, x):
        with torch.autocast("cpu", dtype):
            output = model(x)
        output.sum().backward()
        return output, gradients(model)

    model = around(lambda x: (x + 9).log())
    checked = fxdebug.checked(copy.deepcopy(model), mode=mode)
    assert_identical(run(checked, X), run(model, X))
    report = failure_of(run, checked, X * 999)
    assert (red(report).function, red(report).outputs[0].dtype) == ("log", dtype_name(dtype))


def save_sums(context, op, *args, **kwargs):
    saved = (torch.ops.aten.sum.default, torch.ops.aten.aminmax.default)
    return CheckpointPolicy.MUST_SAVE if op in saved else CheckpointPolicy.PREFER_RECOMPUTE


class Checkpointed(nn.Module):
    def __init__(self, function, options):
        super().__init__()
        self.lift, self.block, self.options = nn.Linear(4, 4), around(function), options

    def forward(self, x):
        return checkpoint(self.block, self.lift(x), **self.options)


@both_modes
@pytest.mark.parametrize(
    "options",
    [
        {"use_reentrant": True},
        {"use_reentrant": False},
        {
            "use_reentrant": False,
            "context_fn": functools.partial(create_selective_checkpoint_contexts, save_sums),
        },
    ],
)
def test_checkpointing_is_identical_and_a_fault_in_it_is_found(options, mode):
    def run(function, check):
        torch.manual_seed(0)
        model = check(Checkpointed(function, options))
        model(X).sum().backward()
        return gradients(model)

    def healthy(x):
        return nn.functional.dropout(x * x.sum()) + x.detach().log().nan_to_num(0, 0, 0)

    check = functools.partial(fxdebug.checked, mode=mode)
    assert_identical(run(healthy, check), run(healthy, lambda model: model))
    for fault, op in [(lambda x: (x - 9).log(), "log"), (lambda x: (x * 0).sqrt(), "sqrt")]:
        node = red(failure_of(run, fault, check))
        assert (node.module, node.function) == ("block.1", op)


@both_modes
def test_with_gradient_accumulation_the_guilty_batch_is_named(mode):
    model = fxdebug.checked(nn.Sequential(nn.Linear(4, 4, bias=False), Apply(lambda x: x.abs().sqrt())), mode=mode)
    for _ in range(2):
        model(X).sum().backward()
    report = failure_of(model(X * 0).sum().backward)
    assert (report.step, red(report).function) == (3, "sqrt")


@both_modes
@torch.inference_mode()
def test_inference_mode(mode):
    model = around(lambda x: x.add_(9).log_())
    expected = model(X)
    assert_identical(fxdebug.checked(model, mode=mode)(X), expected)
    assert red(failure_of(model, X * 999)).function == "log"


@both_modes
def test_meta_tensors(mode, reports):
    with torch.device("meta"):
        fxdebug.checked(Net(), mode=mode)(torch.empty(3, 4)).sum().backward()
        assert not reports.exists()
        report = failure_of(fxdebug.checked(Net(hidden=7), mode=mode), torch.empty(3, 4), error=RuntimeError)
    assert red(report).module == "fc2"


def per_sample_gradients(model, x):
    def loss(parameters, row):
        return torch.func.functional_call(model, parameters, (row,)).sum()

    return torch.vmap(torch.func.grad(loss), (None, 0))(dict(model.named_parameters()), x)


@both_modes
@pytest.mark.parametrize(
    "transform",
    [
        lambda model, x: torch.vmap(model)(x),
        lambda model, x: torch.func.jacrev(model)(x),
        lambda model, x: torch.func.jvp(model, (x,), (x,)),
        lambda model, x: torch.func.hessian(lambda x: model(x).sum())(x),
        per_sample_gradients,
    ],
)
@pytest.mark.parametrize("inside", [False, True])
def test_func_transforms_are_identical_and_a_fault_under_them_is_found(transform, inside, mode):
    model = around(lambda x: (x + 9).log())
    expected = transform(model, X)
    run = functools.partial(transform, model if inside else fxdebug.checked(model, mode=mode))
    run = fxdebug.checked(run, mode=mode) if inside else run
    assert_identical(run(X), expected)
    assert red(failure_of(run, X[:, :3], error=RuntimeError)).module == "0"
    if not inside:
        assert red(failure_of(run, X * 999)).function == "log"


@both_modes
@needs_torchscript
def test_a_torchscript_module_is_a_single_node(mode):
    healthy = nn.Sequential(nn.Tanh(), torch.jit.script(Net()))
    expected = healthy(X)
    assert_identical(fxdebug.checked(healthy, mode=mode)(X), expected)
    broken = fxdebug.checked(nn.Sequential(nn.Tanh(), torch.jit.script(Net(hidden=7))), mode=mode)
    node = red(failure_of(broken, X, error=RuntimeError))
    assert (node.op, node.module, node.function) == ("call_module", "1", "Net")
    nn.init.constant_(healthy[1].fc1.bias, torch.nan)
    assert red(failure_of(healthy, X)).target == "1.fc1.bias"


def test_running_out_of_memory_names_the_node_and_the_largest_tensors():
    def greedy(x):
        large = x.repeat(1000, 100)
        return large.repeat(2**20, 2**20)

    report = failure_of(fxdebug.checked(around(greedy)), X, error=RuntimeError)
    assert (red(report).function, red(report).inputs) == ("repeat", ("large",))
    assert any("large" in hint and "f32[3000,400]" in hint for hint in report.failure.hints)
