"""Compiled code that differs from its eager code: the stage, and the user's op."""

import functools

import pytest
import torch
from torch import nn
from torch._inductor import config, lowering

import fxdebug
from fxdebug import compat_compiler
from fxdebug.safety import faults
from tests.comparing.compiled.backends import as_it_is, aten, doubling, layers, retarget, swapping, through_aot
from tests.support import line_of, red, said

ERF_FOR_TANH = swapping(torch.tanh, torch.erf)


class Stack(nn.Sequential):
    """Dynamo skips a forward of torch's own."""

    def forward(self, x):
        return super().forward(x)


def compared(backend, **options):
    model, x = layers()
    return fxdebug.compare(model, torch.compile(model, backend=backend), (x,), **options)


def blamed(report):
    return report.comparison.stage, red(report).module, report.failure.phase


def test_a_right_backend_agrees_and_is_called_once():
    graphs = []
    backend = through_aot(lambda module, inputs: graphs.append(module) or module.forward)
    report = compared(backend, backward=True)
    assert (report.failure, report.comparison.stage, report.comparison.notes, len(graphs)) == (None, None, (), 1)


def test_a_backend_that_edits_its_graph():
    report = compared(ERF_FOR_TANH)
    assert blamed(report) == ("backend", "3", "forward")
    assert "stage backend" in report.summary() and "is erf, where Dynamo's graph has tanh" in said(report)


@pytest.mark.parametrize("form", ["lambda", "partial", "method", "in place", "submodule", "reference"])
def test_compiled_code_is_judged_however_it_is_reached(form):
    model, x = layers()
    twin = Stack(*model)
    compiled = torch.compile(twin, backend=ERF_FOR_TANH)
    if form == "in place":
        twin.compile(backend=ERF_FOR_TANH)
    sides = {
        "lambda": (model, lambda x: compiled(x)),
        "partial": (model, functools.partial(compiled)),
        "method": (model, torch.compile(twin.forward, backend=ERF_FOR_TANH)),
        "in place": (model, twin),
        "submodule": (model, nn.Sequential(*model[:3], torch.compile(model[3], backend=ERF_FOR_TANH))),
        "reference": (compiled, model),
    }
    report = fxdebug.compare(*sides[form], (x,))
    assert blamed(report) == ("backend", "3", "forward")
    assert ("is the reference" in report.summary()) == (form == "reference")


@pytest.mark.parametrize(("is_added", "words"), [(True, "mul with 2 is applied here"), (False, "silu is missing")])
def test_an_op_more_or_less(is_added, words):
    def backend(module, inputs):
        (silu,) = module.graph.find_nodes(op="call_function", target=nn.functional.silu)
        with module.graph.inserting_after(silu):
            new = module.graph.call_function(torch.mul, (silu, 2)) if is_added else silu.args[0]
        silu.replace_all_uses_with(new, lambda user: user is not new)
        module.graph.eliminate_dead_code()
        module.recompile()
        return module

    report = compared(backend)
    assert blamed(report) == ("backend", "2", "forward") and words in said(report)


def test_an_op_that_cant_be_told_is_not_guessed():
    report = compared(doubling)
    assert (report.comparison.stage, red(report).kind) == ("backend", "output")
    assert "could not be told" in said(report)


def test_a_given_tolerance_replaces_the_default():
    assert compared(ERF_FOR_TANH, tolerance=0.5).failure is None


def test_a_wrong_decomposition_beside_a_right_one():
    table = {aten.silu.default: lambda x: x * torch.sigmoid(1.7 * x), aten.tanh.default: lambda x: x.sinh() / x.cosh()}
    assert blamed(compared(through_aot(decompositions=table))) == ("aot_autograd", "2", "forward")


def test_a_backward_decomposition_that_does_nothing_is_its_own_ops_fault():
    backend = through_aot(decompositions={aten.tanh_backward.default: lambda gradient, x: gradient * 1})
    assert blamed(compared(backend, backward=True)) == ("aot_autograd", "3", "backward")


def test_a_wrong_backward_compiler_is_the_backends_fault():
    backend = through_aot(backward=swapping(aten.tanh_backward.default, aten.sigmoid_backward.default))
    assert compared(backend).failure is None
    report = compared(backend, backward=True)
    assert blamed(report) == ("backend", "1", "backward") and "the gradient of 0." in report.failure.message


def test_the_second_graph_after_a_break():
    def model(x):
        x = x.sin()
        torch._dynamo.graph_break()
        return torch.tanh(x).sin()

    report = fxdebug.compare(model, torch.compile(model, backend=ERF_FOR_TANH), (torch.randn(4),))
    assert (report.comparison.stage, red(report).function) == ("backend", "tanh")


@pytest.mark.parametrize(("compiled_op", "stage"), [(torch.erf, "dynamo"), (lambda x: x.sinh() / x.cosh(), None)])
def test_another_branch_while_compiling(compiled_op, stage):
    def model(x):
        return (compiled_op if torch.compiler.is_compiling() else torch.tanh)(x.sin()) * 3

    report = fxdebug.compare(model, torch.compile(model, backend="eager"), (torch.randn(8),))
    assert report.comparison.stage == stage
    assert red(report).function == "tanh" if stage else report.failure is None


def test_a_value_that_dynamo_has_baked_in():
    scales = [2.0]
    scale = torch.compiler.assume_constant_result(lambda: scales[0])

    def model(x):
        return (x.sin() * scale()).cos()

    compiled, x = torch.compile(model, backend="eager"), torch.randn(8)
    assert fxdebug.compare(model, compiled, (x,)).failure is None
    scales[0] = 3.0
    report = fxdebug.compare(model, compiled, (x,))
    assert (report.comparison.stage, red(report).function) == ("dynamo", "mul")
    assert "mul with 2, where eager code has mul with 3" in said(report) and "no guard" in said(report)


def test_code_from_settings_that_are_gone_has_no_stage():
    backends = [doubling]
    model, x = layers()
    compiled = torch.compile(model, backend=lambda module, inputs: backends[0](module, inputs))
    compiled(x)
    backends[0] = as_it_is
    report = fxdebug.compare(model, compiled, (x,))
    assert report.comparison.stage is None and "other settings" in said(report)


def test_a_dropped_write_blames_the_op_that_writes():
    def model(x):
        x.mul_(2)
        return x + 1

    def on_copies(module, inputs):
        return lambda *args: module(*map(torch.clone, args))

    report = fxdebug.compare(model, torch.compile(model, backend=on_copies), (torch.randn(4),))
    assert (report.comparison.stage, line_of(red(report))) == ("backend", "x.mul_(2)")
    assert "writes to the input x" in report.failure.message


@pytest.mark.parametrize(("op", "kind"), [(torch.linalg.inv, "exception"), (torch.log, "nonfinite")])
def test_a_failure_that_comes_only_when_compiled(op, kind):
    report = compared(swapping(torch.tanh, op))
    assert (report.failure.kind, *blamed(report)) == (kind, "backend", "3", "forward")


def test_dynamos_own_refusal():
    def model(x):
        return x * len(x.tolist()) if x.sum() > 0 else x

    report = fxdebug.compare(model, torch.compile(model, backend="eager", fullgraph=True), (torch.ones(4),))
    assert (report.failure.kind, report.comparison.stage) == ("exception", "dynamo")


@pytest.mark.parametrize(("op", "stage"), [(torch.erf, "backend"), (torch.Tensor.tanh, None)])
def test_a_fault_that_drowns_in_bfloat16(op, stage):
    def model(x):
        return x + 0.01 * torch.tanh(x)

    compiled, x = torch.compile(model, backend=swapping(torch.tanh, op)), torch.randn(128).bfloat16()
    torch.testing.assert_close(compiled(x), model(x))
    report = fxdebug.compare(model, compiled, (x,))
    assert report.comparison.stage == stage
    assert red(report).function == "tanh" if stage else report.failure is None


def test_a_constant_that_tracing_bakes_in_is_no_fault_in_bfloat16():
    def model(x):
        return x * x.new_tensor([0.3] * 8)

    assert (
        fxdebug.compare(model, torch.compile(model, backend="aot_eager"), (torch.randn(8).bfloat16(),)).failure is None
    )


@pytest.mark.parametrize(("noise", "is_fault"), [(1e-7, False), (1e-3, True)])
def test_a_model_that_makes_much_of_a_rounding_may_be_far_off(noise, is_fault):
    def model(x):
        return (x.sqrt() - 1.5) * 1e4

    def backend(module, inputs):
        return lambda x: module(x * (1 + 2 * noise))

    # By luck the eager call has next to no rounding of its own.
    x = torch.full((4,), 1.5 + 2**-11) ** 2
    compiled = torch.compile(model, backend=backend)
    assert not torch.allclose(compiled(x), model(x), rtol=1e-4)
    assert (fxdebug.compare(model, compiled, (x,)).failure is not None) == is_fault


@pytest.mark.parametrize("draws_first", [False, True])
def test_other_random_numbers_are_no_fault_and_hide_no_claim(draws_first):
    def backend(module, inputs):
        wrong = ERF_FOR_TANH(module, inputs)
        return lambda *args: (torch.rand(1), wrong(*args))[1] if draws_first else wrong(*args)

    model = nn.Sequential(nn.Dropout(), nn.Tanh())
    report = fxdebug.compare(model, torch.compile(model, backend=backend), (torch.randn(128),))
    if draws_first:
        assert report.failure is None and "only roughly" in report.summary()
    else:
        assert blamed(report) == ("backend", "1", "forward")


def test_without_a_hook_the_verdict_stands_and_the_stage_is_unknown(monkeypatch):
    monkeypatch.setattr(compat_compiler, "JOINT_PASSES", "gone")
    monkeypatch.setattr(faults, "strict", False)
    monkeypatch.setattr(faults, "_warned", set())
    with pytest.warns(RuntimeWarning, match="could not find the stage"):
        report = compared(ERF_FOR_TANH)
    assert report.comparison.stage is None and "The stage could not be told" in said(report)


def scans(x):
    """Inductor calls torch's own kernels for these, so it needs no C++."""
    return torch.cumsum(torch.cumprod(x, 0), 1)


@pytest.mark.parametrize(
    ("setting", "step"),
    [
        ("pre_grad_custom_pass", "pre-grad graph passes"),
        ("joint_custom_post_pass", "joint graph passes"),
        ("post_grad_custom_post_pass", "post-grad graph passes"),
        (None, "generated kernels"),
    ],
)
def test_inductors_passes_are_told_from_its_kernels(setting, step, monkeypatch):
    def wrong_pass(graph):
        retarget(graph, torch.cumsum, torch.cumprod)
        retarget(graph, aten.cumsum.default, aten.cumprod.default)

    if setting is None:
        monkeypatch.setitem(lowering.lowerings, aten.cumsum.default, lowering.lowerings[aten.cumprod.default])
    with config.patch({"fx_graph_cache": False} | ({setting: wrong_pass} if setting else {})):
        report = fxdebug.compare(scans, torch.compile(scans), (torch.randn(3, 4),))
    assert (report.comparison.stage, red(report).function) == ("inductor", "cumsum")
    assert step in report.failure.hints[0]
    if setting != "pre_grad_custom_pass":  # which torch 2.9 runs past its hook
        assert (setting or "aten.cumsum.default") in report.failure.hints[-1]


@pytest.mark.parametrize(("lowered_as", "stage"), [(aten.erf.default, "inductor"), (aten.tanh.default, None)])
def test_a_wrong_lowering_that_drowns_in_bfloat16(lowered_as, stage, monkeypatch):
    def model(x, weight):
        return torch.addmm(x, torch.tanh(x), weight)

    kernel = lowering.fallback_handler(lowered_as, add_to_fallback_set=False)
    monkeypatch.setitem(lowering.lowerings, aten.tanh.default, kernel)
    args = torch.randn(8, 32).bfloat16(), torch.randn(32, 32).bfloat16() / 1000
    with config.patch(fx_graph_cache=False):
        compiled = torch.compile(model)
        torch.testing.assert_close(compiled(*args), model(*args), rtol=0.01, atol=0.01)
        report = fxdebug.compare(model, compiled, args)
    assert report.comparison.stage == stage
    assert red(report).function == "tanh" if stage else report.failure is None
