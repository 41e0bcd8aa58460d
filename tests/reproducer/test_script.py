import ast
import operator
import runpy
import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import fxdebug
from fxdebug.reproducer import script as reproducer
from fxdebug.tensors import tensorfile

pytestmark = pytest.mark.filterwarnings("ignore:Sparse ", "ignore:The PyTorch API of nested")

ones = torch.ones


def save(stem, func, *args, kwargs=None, autocast=None, grad_enabled=True):
    """Make the call, save it, and return its error and the files."""
    error = None
    try:
        func(*args, **(kwargs or {}))
    except Exception as raised:
        error = raised
    options = {"error": error, "autocast": autocast or {}, "grad_enabled": grad_enabled}
    return error, reproducer.save_reproducer(stem, func, args, kwargs or {}, **options)


def assert_repeats(error, script):
    with pytest.raises(type(error)) as again:
        runpy.run_path(str(script))
    assert str(again.value) == str(error)


def overlapping():
    memory = torch.arange(6.0)
    return torch.Tensor.copy_, memory[1:], memory[:-1]


def packed():
    return nn.GRU(3, 4), nn.utils.rnn.pack_sequence([ones(2, 5), ones(1, 5)])


CALLS = {
    "linear": lambda: (F.linear, ones(2, 3), nn.Parameter(ones(4, 5)), None),
    "view after transpose": lambda: (torch.Tensor.view, ones(2, 3, requires_grad=True).exp().T, 6),
    "index value": lambda: (torch.Tensor.__getitem__, ones(3, 3), (..., slice(1, None), torch.tensor([9]))),
    "target value": lambda: (F.cross_entropy, ones(2, 3), torch.tensor([0, 255])),
    "complex128": lambda: (torch.mm, ones(2, 3).cdouble(), ones(()).cdouble()),
    "bfloat16": lambda: (torch.mm, ones(2, 2).bfloat16(), ones(2, 2)),
    "list": lambda: (torch.cat, [ones(2, 3), ones(0, 4), ones(())], 0),
    "linalg": lambda: (torch.linalg.cholesky, ones(3, 3)),
    "property": lambda: (torch.Tensor.mT.__get__, ones(3)),
    "aten": lambda: (torch.ops.aten.add.Tensor, ones(2), ones(3)),
    "operator": lambda: (operator.matmul, ones(2), ones(3)),
    "leaf in place": lambda: (torch.Tensor.add_, ones(2, requires_grad=True), float("inf")),
    "view of a leaf in place": lambda: (torch.Tensor.add_, ones(2, 2, requires_grad=True).T, 1),
    "result in place": lambda: (torch.Tensor.add_, ones(2, requires_grad=True) * 2, ones(3)),
    "expanded": lambda: (torch.Tensor.mul_, ones(1, 2).expand(3, 2), 2.0),
    "overlap": overlapping,
    "coo": lambda: (torch.sparse.mm, torch.eye(2).to_sparse(), ones(3, 3)),
    "csr": lambda: (torch.Tensor.view, torch.eye(2).to_sparse_csr(), torch.Size([4])),
    "meta": lambda: (torch.Tensor.item, ones((), device="meta")),
    "foreign object": lambda: (torch.relu, ones(2).numpy()),
    "none into a module": lambda: (nn.Conv2d(3, 4, 1, padding=1, bias=True), None),
    "lstm state": lambda: (
        nn.LSTM(5, 8, 2, batch_first=True).double(),
        ones(3, 2, 5).double(),
        (ones(2, 9, 8),) * 2,
    ),
    "packed": packed,
    "batch norm rank": lambda: (nn.BatchNorm2d(3).eval(), ones(2, 3)),
    "attention": lambda: (nn.MultiheadAttention(4, 2, kdim=3, bias=False), *[ones(2, 4)] * 3),
    "transformer": lambda: (nn.Transformer(4, 2, 1, 1, 8, batch_first=True), ones(1, 2, 3), ones(1, 2, 3)),
}


@pytest.mark.parametrize("make", CALLS.values(), ids=CALLS)
def test_the_script_raises_the_same_error_with_torch_alone(make, reports):
    call = make()
    random_state = torch.get_rng_state()
    error, (*_, script) = save(reports / "Net", *call)
    assert error is not None and torch.equal(torch.get_rng_state(), random_state)
    tree = ast.parse(script.read_text())
    imports = [ast.unparse(n) for n in ast.walk(tree) if isinstance(n, ast.Import | ast.ImportFrom)]
    assert set(imports) <= {"import json", "import operator", "import torch", "from pathlib import Path"}
    assert_repeats(error, script)


def test_a_non_finite_result_is_shown_and_fails_the_script(reports, capsys):
    _, (data, script) = save(reports / "Net", torch.log, torch.tensor([-1.0, 0.0, 1.0]))
    with pytest.raises(FloatingPointError, match="1 NaN and 1 inf"):
        runpy.run_path(str(script))
    assert "nan, -inf" in capsys.readouterr().out
    assert tensorfile.read(data)["input"].tolist() == [-1, 0, 1]


def test_autocast_and_grad_mode_are_repeated(reports):
    large = torch.full((2, 2), 300.0, requires_grad=True)
    options = {"autocast": {"cpu": torch.float16}, "grad_enabled": False}
    _, (_, script) = save(reports / "Net", torch.mm, large, large, **options)
    assert "torch.no_grad()" in script.read_text()
    with pytest.raises(FloatingPointError, match="4 inf"):
        runpy.run_path(str(script))


def test_past_the_cap_small_tensors_are_kept_and_the_rest_is_made_up(reports, monkeypatch):
    monkeypatch.setattr(reproducer, "MAX_BYTES", 100)
    with pytest.warns(RuntimeWarning, match="did not save weight: past the cap"):
        error, (data, script) = save(reports / "Net", F.embedding, torch.tensor([50]), ones(50, 8))
    assert list(tensorfile.read(data)) == ["input"] and "past the cap" in script.read_text()
    assert_repeats(error, script)


def test_a_function_that_torch_alone_lacks_leaves_the_tensors_only(reports):
    class Own(torch.autograd.Function):
        @staticmethod
        def forward(context, x):
            raise ValueError("own")

    _, [data] = save(reports / "Net", Own.apply, ones(2))
    assert [t.tolist() for t in tensorfile.read(data).values()] == [[1, 1]]


def test_the_users_text_stays_text_and_nothing_is_overwritten(reports):
    text = '# coding: rot13\r"""\nraise SystemExit\0\udc80 é\\'
    arguments = (reports / "torch'\"", F.gelu, (ones(1),), {"approximate": text, "not a name": 1})
    saved = [
        reproducer.save_reproducer(*arguments, error=ValueError(text), autocast={}, grad_enabled=True) for _ in range(2)
    ]
    assert [path.name[7:] for path in saved[1]] == ["-inputs-2.safetensors", "-repro-2.py"]
    tree = ast.parse(saved[1][1].read_bytes())
    assert text in [node.value for node in ast.walk(tree) if isinstance(node, ast.Constant)]
    assert not any(isinstance(node, ast.Raise) for node in ast.walk(tree))


class Heads(nn.Module):
    def __init__(self):
        super().__init__()
        self.project = nn.Linear(4, 6)

    def forward(self, x):
        return self.project(x).transpose(0, 1).view(-1)


class Forgetful(nn.Module):
    def forward(self, x):
        x.relu()


@pytest.mark.parametrize(
    "build",
    [Heads, lambda: nn.Sequential(Forgetful(), nn.Conv1d(3, 3, 1)), lambda: nn.Sequential(nn.LSTM(5, 2))],
)
def test_save_tensors_leaves_a_script_beside_the_report(build, reports):
    with pytest.raises((RuntimeError, TypeError)) as caught:
        fxdebug.checked(build(), name="Net", save_tensors=True)(ones(3, 4))
    assert_repeats(caught.value, reports / "Net-repro.py")


def test_the_script_runs_in_a_fresh_process_after_a_move(reports, tmp_path):
    with pytest.raises(RuntimeError) as caught:
        fxdebug.checked(Heads(), save_tensors=True)(ones(3, 4))
    script = reports.rename(tmp_path / "attached") / "Heads-repro.py"
    run = subprocess.run([sys.executable, script], capture_output=True, text=True, cwd=tmp_path)
    assert run.stderr.splitlines()[-1] == f"RuntimeError: {caught.value}"
