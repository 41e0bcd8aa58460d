import torch

import fxdebug
from fxdebug.analysis.conclusion import conclude
from fxdebug.analysis.finding import Finding, Rank
from fxdebug.render import wording
from fxdebug.schema.data import Failure, Run


def concluded(*findings):
    return conclude(Run("Net", Failure("exception", "forward", None, (), "Error", "it broke", ()), ()), findings)


def test_the_root_leads_with_its_advice_and_two_hints_follow():
    run = concluded(
        Finding("small print", rank=Rank.DETAIL),
        Finding("one", advice="do one"),
        Finding("root", advice="do root", rank=Rank.ROOT),
        Finding("two"),
        Finding("three"),
    )
    assert wording.advice(run) == [("cause", "root"), ("try", "do root"), ("hint", "one; do one"), ("hint", "two")]
    assert run.failure.hints == ("root; do root", "one; do one", "two", "three", "small print")
    assert wording.more_hints(run) == ["three", "small print"]


def test_the_reason_for_the_advice_is_shown_however_late_it_comes():
    run = concluded(Finding("cause"), Finding("one"), Finding("two"), Finding("reason", advice="do it"))
    assert wording.advice(run) == [("cause", "cause"), ("try", "do it"), ("hint", "reason"), ("hint", "one")]


def test_advice_without_a_statement_is_the_last_resort():
    general = Finding("cause"), Finding(advice="in general")
    assert wording.advice(concluded(*general)) == [("cause", "cause"), ("try", "in general")]
    assert concluded(*general, Finding("reason", advice="do it")).failure.hints == ("cause", "reason; do it")


def test_nothing_is_said_twice_and_nothing_is_made_up():
    assert wording.advice(concluded(Finding("cause"), Finding("cause", advice="do it"))) == [
        ("cause", "cause"),
        ("try", "do it"),
    ]
    assert wording.advice(concluded(Finding())) == []


def test_a_hint_names_a_node_as_the_picture_does():
    report = fxdebug.record(lambda a: a.transpose(0, 1).transpose(0, 1).transpose(0, 1).view(6), (torch.ones(2, 3),))
    assert report.failure.related == ("transpose_2",)
    assert "since transpose_2 at" in report.failure.hints[0]


def test_an_error_that_was_not_raised_is_not_named():
    summary = fxdebug.record(torch.log, (-torch.ones(1),)).summary()
    assert "the output holds NaN" in summary and "Error" not in summary and "its value" not in summary


def test_torchs_advice_to_run_again_is_left_out():
    report = fxdebug.record(lambda a: a.exp().add_(1).sum(), (torch.ones(2, requires_grad=True),), backward=True)
    assert "anomaly" in report.failure.message and "anomaly" not in report.summary()
