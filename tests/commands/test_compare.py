"""`fxdebug compare`."""

import sys

import pytest
import torch

from fxdebug import cli

NETS = """
import torch
from torch import nn

def old(eps=1e-5):
    return nn.Sequential(nn.Linear(3, 4), nn.LayerNorm(4, eps=eps))

def new():
    return old(1e-2)

def with_inputs():
    return old(), torch.ones(2, 3)

def double(x):
    return x * 2
"""


@pytest.fixture
def compare(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "argv", list(sys.argv))
    monkeypatch.setattr(sys, "path", list(sys.path))
    (tmp_path / "nets.py").write_text(NETS)

    def run(*words):
        status = cli.main(["compare", *words])
        return status, "".join(capsys.readouterr()), [path.name for path in tmp_path.glob("*.svg")]

    return run


def test_a_mismatch_is_told_and_drawn_and_exits_with_1(compare):
    status, said, pictures = compare("nets.py:old", "nets.py:new", "--input", "f32[2,3]")
    assert (status, pictures) == (1, ["Sequential.svg"])
    assert "has eps 0.01, where the reference has 1e-05" in said


def test_two_that_agree_exit_with_0_and_are_drawn_only_on_request(compare):
    status, said, pictures = compare("nets.py:old", "nets.py:with_inputs", "--backward")
    assert (status, "agrees with the reference" in said, pictures) == (0, True, [])
    assert compare("nets.py:with_inputs", "nets.py:new", "--tolerance", "0.5", "-o", "a.svg")[::2] == (0, ["a.svg"])


def test_an_exported_program_is_compared_on_its_own_examples(compare):
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(3, 4), torch.nn.LayerNorm(4))
    torch.export.save(torch.export.export(model, (torch.randn(2, 3),)), "net.pt2")
    assert compare("net.pt2", "nets.py:old")[0] == 0
    status, said, _ = compare("net.pt2", "nets.py:new")
    assert (status, "differs from the reference net in layer 1" in said) == (1, True)


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        (["nets.py:old", "nets.py:new"], "nets.py:old: needs inputs"),
        (["nets.py:old", "report.json"], "report.json: is no model that can be run"),
        (["nets.py:double", "nets.py", "--input", "f32[2]"], "nets.py: name the model in it"),
        (["nets.py:double", "nets.py:old", "--input", "y=f32[2]"], "nets.py:double: doesn't fit --input"),
        (["nets.py:old", "nets.py:new", "--tolerance", "-1"], "'-1' is not a finite number of 0 or more"),
    ],
)
def test_bad_input_gets_one_line_and_status_2(compare, words, cause):
    status, said, pictures = compare(*words)
    assert (status, cause in said, said.count("\n"), pictures) == (2, True, 1, [])
