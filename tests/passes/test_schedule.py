"""The forms in which passes are given, and bad input."""

import functools

import pytest
import torch
from torch import nn
from torch.fx.passes import pass_manager as legacy
from torch.fx.passes.infra.pass_base import PassBase, PassResult
from torch.fx.passes.infra.pass_manager import PassManager, pass_result_wrapper, this_before_that_pass_constraint

import fxdebug
from fxdebug.passes.judge import Judge
from tests.passes.graphs import as_expit, blamed, check, forget_alpha, node, traced


class Failing(PassBase):
    def call(self, module):
        raise ValueError("no")


@pytest.mark.parametrize(
    ("function", "name"),
    [
        (Failing(), "Failing"),
        (Failing().call, "call"),
        (functools.partial(Failing.call, None), "call"),
        (pass_result_wrapper(functools.partial(Failing.call, None)), "call"),
        (legacy.inplace_wrapper(Failing()), "Failing"),
        (lambda module: 1 / 0, "lambda"),
        (PassManager([Failing()]), "Failing"),
    ],
)
def test_each_form_of_pass_has_a_name(function, name):
    assert blamed(check(as_expit, function))[0] == name


def test_a_pass_may_return_a_result_or_tell_of_its_edits_but_not_hand_on_something_else():
    assert check(lambda module: PassResult(module, False), lambda module: False, lambda module: []).failure is None
    report = check(lambda module: module.graph, as_expit)
    assert "pass 1 of 2" in report.summary() and "type Graph in the place of a module" in report.failure.message


def retarget(module):
    node(module, "sigmoid").target = torch.special.expit
    return module


def test_only_the_manager_that_recompiles_spares_a_pass_that():
    assert check(PassManager([pass_result_wrapper(retarget)])).failure is None
    assert "recompile()" in check(legacy.PassManager([retarget])).summary()
    assert blamed(check(legacy.PassManager([legacy.inplace_wrapper(as_expit), forget_alpha])))[0] == "forget_alpha"


@pytest.mark.parametrize(("steps", "is_modified", "calls"), [(2, True, 2), (5, False, 1), (5, True, 3)])
def test_a_manager_takes_its_steps_and_each_pass_runs_once_in_each(steps, is_modified, calls):
    seen = []

    def wrong_the_third_time(module):
        seen.append(module)
        return PassResult(forget_alpha(module) if len(seen) == 3 else module, is_modified)

    report = check(PassManager([wrong_the_third_time], steps=steps))
    assert len(seen) == calls and ("round 3" in report.summary()) == (report.failure is not None) == (calls == 3)


def test_constraints_order_the_passes_and_the_manager_stays_as_it_was():
    passes = [Failing(), pass_result_wrapper(forget_alpha)]
    manager = PassManager(list(passes), [this_before_that_pass_constraint(passes[1], passes[0])])
    assert blamed(check(manager))[0] == "forget_alpha" and manager.passes == passes
    with pytest.raises(ValueError, match="constraints can't be met"):
        check(legacy.PassManager(passes, [legacy.this_before_that_pass_constraint(passes[1], passes[0])]))


def test_what_a_manager_refuses_is_the_fault_of_the_pass_before():
    def has_a_sigmoid(module):
        assert node(module, "sigmoid").target is torch.sigmoid

    manager = PassManager([pass_result_wrapper(as_expit)], run_checks_after_each_pass=True)
    manager.add_checks(has_a_sigmoid)
    report = check(manager)
    assert (blamed(report)[0], report.failure.error_type) == ("as_expit", "AssertionError")
    assert blamed(check(manager, graph=as_graph(retarget)))[0] is None
    assert "should be type PassResult" in check(PassManager([as_expit])).failure.message


def as_graph(function):
    graph = function(traced())
    graph.recompile()
    return graph


def test_a_fault_of_our_own_is_raised_and_blames_no_pass(monkeypatch):
    monkeypatch.setattr(Judge, "after_pass", lambda *args: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        check(PassManager([pass_result_wrapper(as_expit)] * 2))


@pytest.mark.parametrize(
    ("changes", "error", "words"),
    [
        ({"graph": nn.ReLU()}, TypeError, "not ReLU; make one with"),
        ({"passes": as_expit}, TypeError, "put a single pass in a list"),
        ({"passes": [as_expit, "fuse"]}, TypeError, "pass 2 must be callable, not str"),
        ({"passes": [Failing]}, TypeError, "pass 1 is the class Failing"),
        ({"args": torch.ones(6)}, TypeError, "args must be a tuple"),
        ({"kwargs": [1]}, TypeError, "kwargs must be a dict"),
        ({"tolerance": "1"}, TypeError, "tolerance must be a number"),
        ({"tolerance": -1}, ValueError, "0 or more"),
    ],
)
def test_bad_input_is_refused_by_name(changes, error, words):
    with pytest.raises(error, match=words):
        fxdebug.check_passes(**{"graph": traced(), "passes": [], "args": (torch.ones(6),)} | changes)
