"""What `compare` measures is plain data on the red node, from which `analysis` alone words the hints."""

import copy
import dataclasses

import pytest
import torch
from torch import nn

import fxdebug
from fxdebug.analysis.diagnose import diagnose
from tests.analysis.asking import Holder

X = torch.randn(64, 8, generator=torch.Generator().manual_seed(0))


def with_weight(change):
    reference = nn.Linear(8, 8)
    candidate = copy.deepcopy(reference)
    candidate.weight.data = change(reference.weight.data).clone()
    return reference, candidate


def ported_without_a_transpose():
    port = nn.Linear(8, 8, bias=False)
    return Holder(lambda self, x: x @ self.weight, weight=port.weight), port


def in_bfloat16(function):
    return function, lambda x: function(x.bfloat16())


CASES = {
    "weight is all 0, unlike the reference's weight": lambda: with_weight(torch.zeros_like),
    "in 1 of 64 elements: at [0,0], 9 against": lambda: with_weight(
        lambda w: w.put(torch.tensor(0), torch.tensor(9.0))
    ),
    "; linear takes the transpose of what a matrix product takes": ported_without_a_transpose,
    "cancellation: numbers of about": lambda: in_bfloat16(lambda x: (x + 100).var(-1)),
    "is enough to tip near ties in argsort": lambda: in_bfloat16(lambda x: x.flatten().argsort()),
    "what it makes of the rounding of bfloat16": lambda: in_bfloat16(lambda x: (x * 300).sin()),
    "has index [Ellipsis, 4:]": lambda: (lambda x: x[..., :4].exp(), lambda x: x[..., 4:].exp()),
}


@pytest.mark.parametrize("phrase", CASES)
def test_a_saved_report_holds_all_that_its_hints_need(phrase, tmp_path):
    report = fxdebug.compare(*CASES[phrase](), (X,))
    assert phrase in "\n".join(report.failure.hints)
    loaded = fxdebug.load(report.save(tmp_path / "report.json"))
    assert loaded == report
    without_hints = dataclasses.replace(loaded, failure=dataclasses.replace(loaded.failure, hints=()))
    assert diagnose(without_hints).failure.hints == report.failure.hints
