"""Passes that raise, or leave a malformed graph, stale code or stale meta."""

import copy

import pytest
import torch
from torch import fx, nn
from torch._subclasses import FakeTensorMode
from torch.fx._lazy_graph_module import _LazyGraphModule
from torch.fx.passes.fake_tensor_prop import FakeTensorProp

import fxdebug
from tests.passes.graphs import as_expit, blamed, check, node, replace, traced
from tests.support import node_named


def too_early(module):
    node(module, "first").prepend(node(module, "sigmoid"))


def from_another_graph(module):
    node(module, "sigmoid").args = (node(traced(), "norm"),)


def erased_and_used(module):
    norm = node(module, "norm")
    norm.replace_all_uses_with(node(module, "first"))
    module.graph.erase_node(norm)
    node(module, "sigmoid").args = (norm,)


def own_input(module):
    with module.graph.inserting_after(node(module, "norm")):
        node(module, "norm").replace_all_uses_with(module.graph.call_function(torch.clone, (node(module, "norm"),)))


def no_submodule(module):
    module.delete_submodule("norm")


def no_attribute(module):
    del module.calls


def no_output(module):
    module.graph.erase_node(node(module, "output"))


def same_name(module):
    node(module, "sub").name = "norm"


def named_function(module):
    node(module, "sigmoid").target = "relu"


def function_as_method(module):
    node(module, "mean").target = torch.mean


@pytest.mark.parametrize(
    ("function", "red", "words"),
    [
        (too_early, "sigmoid", "uses norm before that is defined"),
        (from_another_graph, "sigmoid", "a node of another graph"),
        (erased_and_used, "sigmoid", "which has been erased"),
        (own_input, "clone", "uses its own result"),
        (no_submodule, "norm", "no such submodule"),
        (no_attribute, "calls", "no such attribute"),
        (no_output, "output", "no output node"),
        (same_name, "norm_again", "two nodes are named norm"),
        (named_function, "sigmoid", "must be a function"),
        (function_as_method, "mean", "must be a name"),
    ],
)
def test_a_malformed_graph_is_the_fault_of_its_pass_or_of_none(function, red, words, tmp_path):
    report = check(lambda module: None, function)
    assert blamed(report) == (function.__name__, red) and words in report.failure.message
    assert fxdebug.load(report.save(tmp_path / "report.json")) == report
    graph = traced()
    function(graph)
    report = check(as_expit, graph=graph)
    assert blamed(report)[0] is None and words in report.summary()


def test_a_node_that_is_used_too_early_keeps_its_own_line():
    report = check(too_early)
    assert "norm = self.norm(first)" in node_named(report, "norm").stack[-1].code
    assert node_named(report, "calls").kind == "buffer"


def in_a_loop(module):
    for each in module.graph.nodes:
        if each.target is torch.sub:
            {}["sub"]


def after_a_loop(module):
    for each in module.graph.nodes:
        each.meta["seen"] = True
    raise KeyError("sub")


def on_a_copy(module):
    other = copy.deepcopy(module)
    other.graph.erase_node(node(other, "norm"))


def linted(module):
    too_early(module)
    module.graph.lint()


class Unfinished(fx.Transformer):
    def call_method(self, target, args, kwargs):
        raise NotImplementedError(target)


@pytest.mark.parametrize(
    ("function", "red", "line"),
    [
        (in_a_loop, "sub", '{}["sub"]'),
        (after_a_loop, None, 'raise KeyError("sub")'),
        (on_a_copy, "norm", "other.graph.erase_node"),
        (linted, "sigmoid", "module.graph.lint()"),
        (lambda module: Unfinished(module).transform(), "mean", "raise NotImplementedError(target)"),
    ],
)
def test_a_pass_that_raises_has_its_line_quoted_and_its_node_red_if_that_can_be_told(function, red, line):
    report = check(as_expit, function)
    assert (blamed(report)[1], report.failure.kind) == (red, "exception")
    assert line in report.summary() and "pass 2 of 2" in report.summary()


def test_an_interrupt_in_a_pass_goes_on_to_the_caller():
    def interrupted(module):
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        check(interrupted)


def edit_after_recompiling(module):
    as_expit(module)
    node(module, "sub").target = torch.subtract


def remove_without_recompiling(module):
    module.graph.erase_node(node(module, "add_"))


@pytest.mark.parametrize(("function", "red"), [(edit_after_recompiling, "sub"), (remove_without_recompiling, "add_")])
def test_stale_code_is_a_fault_though_the_next_pass_recompiles(function, red):
    report = check(function, fx.GraphModule.recompile)
    assert blamed(report) == (function.__name__, red) and "recompile()" in report.failure.hints[0]


def test_code_is_stale_if_a_function_gives_way_to_its_namesake():
    def swap(module):
        node(module, "new").target = lambda x: x.tanh()

    report = check(lambda module: replace(module, "sigmoid", lambda x: x.sigmoid()), swap)
    assert blamed(report) == ("swap", "new") and "recompile()" in report.failure.hints[0]


def test_an_edit_that_leaves_the_code_as_it_is_needs_no_recompile():
    def touch(module):
        node(module, "sub").args = tuple(node(module, "sub").args)

    assert check(touch).failure is None


def test_a_lazy_module_needs_no_recompile_and_its_edit_is_judged():
    def retarget(function):
        return lambda module: setattr(node(module, "sigmoid"), "target", function)

    graph = _LazyGraphModule.from_graphmodule(traced())
    assert check(retarget(torch.special.expit), graph=graph).failure is None
    assert "changed the results at sigmoid" in check(retarget(torch.tanh), graph=graph).summary()


class Centred(nn.Module):
    def __init__(self):
        super().__init__()
        self.scale = nn.Parameter(torch.ones(6))

    def forward(self, x, *, shift):
        return (x - x.amax(0)) * self.scale + shift


@pytest.fixture(scope="module")
def exported():
    shapes = {"x": {0: torch.export.Dim("batch")}, "shift": None}
    return torch.export.export(Centred(), (torch.randn(3, 6),), {"shift": torch.ones(6)}, dynamic_shapes=shapes)


def check_exported(graph, *passes):
    return fxdebug.check_passes(graph, passes, (torch.randn(5, 6),), {"shift": torch.ones(6)})


def keep_dim(module):
    node(module, "amax").insert_arg(2, True)
    module.recompile()


def test_meta_that_a_pass_makes_stale_is_a_fault_and_the_program_stays_as_it_was(exported):
    before = str(exported)
    report = check_exported(exported, copy.deepcopy, keep_dim)
    assert blamed(report) == ("keep_dim", "amax") and report.name == "Centred"
    assert report.failure.message == 'amax gives f32[1,6], but its meta["val"] says f32[6]'
    assert str(exported) == before


def test_meta_that_a_pass_edits_in_place_is_its_own(exported):
    def edit(module):
        keep_dim(module)
        node(module, "amax").meta["val"].unsqueeze_(0)
        node(module, "amax").meta["custom"]["tags"].append(1)

    graph = exported.module(check_guards=False)
    meta = node(graph, "amax").meta
    meta["custom"] = {"tags": []}
    assert check_exported(graph, edit).failure is None
    assert (meta["val"].shape, meta["custom"]) == ((6,), {"tags": []})


def test_meta_of_another_dtype_is_stale_with_no_edit_of_the_graph(exported):
    def halve(module):
        node(module, "sub").meta["val"] = node(module, "sub").meta["val"].half()

    assert blamed(check_exported(exported, halve)) == ("halve", "sub")


def test_meta_that_is_renewed_or_dropped_or_was_stale_before_is_no_fault(exported):
    def renew(module):
        keep_dim(module)
        FakeTensorProp(module, FakeTensorMode(allow_non_fake_inputs=True)).propagate(torch.randn(5, 6), torch.ones(6))

    def drop(module):
        keep_dim(module)
        del node(module, "amax").meta["val"]

    assert check_exported(exported, drop).failure is None
    stale = exported.module(check_guards=False)
    assert check_exported(stale, renew).failure is None
    keep_dim(stale)
    assert check_exported(stale, copy.deepcopy).failure is None


def test_an_exported_graph_that_is_only_left_flat_gets_a_note(exported):
    def flatten(module):
        module.graph.set_codegen(fx.graph.CodeGen())
        module.recompile()

    report = check_exported(exported, flatten)
    assert report.failure is None and "no longer nested" in report.summary()


def test_a_pass_may_return_an_exported_program(exported):
    assert check_exported(exported, lambda module: exported).failure is None
