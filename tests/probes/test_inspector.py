import copy
import io
import pickle
import sys
import threading
import time

import numpy as np
import pexpect
import pytest
import torch

from fxdebug import TensorInspector

NAN = float("nan")
GRID = torch.arange(6.0).reshape(2, 3)


def test_to_string_holds_every_value_and_a_line_for_dtype_and_shape():
    *values, last = TensorInspector(torch.arange(5000).reshape(50, 100)).to_string().splitlines()
    assert eval("\n".join(values)) == torch.arange(5000).reshape(50, 100).tolist()
    assert last == "dtype int64, shape [50, 100], device cpu"


@pytest.mark.parametrize(
    ("tensor", "text"),
    [
        (torch.tensor(0.1), "0.1\ndtype float32, shape []"),
        (torch.empty(0, 3), "[]\ndtype float32, shape [0, 3]"),
        (torch.tensor([1e-9, 1000.5, NAN]), "[ 1e-09, 1000.5,    nan]"),
        (torch.tensor([True, False]), "[ True, False]\ndtype bool"),
        (torch.tensor([1.5], dtype=torch.bfloat16), "[1.5]\ndtype bfloat16"),
        (torch.tensor([1 + 2j]).conj(), "[(1-2j)]\ndtype complex64"),
        (torch.tensor([7], dtype=torch.uint8).view(torch.float4_e2m1fn_x2), "[7]\ndtype float4"),
        (torch.eye(2).to_sparse(), "[[1.0, 0.0],\n [0.0, 1.0]]"),
        (torch.empty(2, device="meta"), "(no values)\ndtype float32, shape [2], device meta"),
    ],
)
def test_print_string_shows_any_tensor(tensor, text, capsys):
    TensorInspector(tensor).print_string()
    assert capsys.readouterr().out.startswith(text)


def test_anything_but_a_tensor_is_refused():
    with pytest.raises(TypeError, match="takes a tensor, not list"):
        TensorInspector([1])


def test_a_meta_tensor_has_nothing_to_check_or_dump(tmp_path):
    with pytest.raises(ValueError, match="holds no values"):
        TensorInspector(torch.empty(2, device="meta")).dump_to_file("x")
    assert not list(tmp_path.iterdir())


def test_an_inspector_survives_copying_and_an_in_place_op():
    x = torch.tensor([-1.0, 2.0], requires_grad=True)
    hidden = x * 2
    inspector = TensorInspector(hidden)
    for twin in (copy.deepcopy(inspector), pickle.loads(pickle.dumps(inspector))):
        assert twin.check_value("negative") == [(0,)]
    hidden.relu_().sum().backward()
    assert x.grad.tolist() == [0, 2]


def test_dumps_count_per_tag_from_one_and_pass_over_existing_files(tmp_path):
    (tmp_path / "a_2.npy").write_text("precious")
    paths = [TensorInspector(GRID.T).dump_to_file(tag) for tag in "aba"]
    assert paths == [tmp_path / name for name in ("a_1.npy", "b_1.npy", "a_3.npy")]
    assert (tmp_path / "a_2.npy").read_text() == "precious"
    assert np.load(paths[2], allow_pickle=False).tolist() == GRID.T.tolist()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float8_e4m3fn, torch.float8_e5m2])
def test_narrow_floats_widen_without_loss(dtype):
    bits = torch.arange(256**dtype.itemsize).to(torch.int16 if dtype.itemsize == 2 else torch.uint8)
    loaded = np.load(TensorInspector(bits.view(dtype)).dump_to_file("all"))
    np.testing.assert_array_equal(loaded, bits.view(dtype).double().numpy())


@pytest.mark.parametrize("tag", ["../up", "/etc/x", "a\\b:c", "nul\0\n", "é" * 400])
def test_a_tag_cannot_lead_out_of_the_current_folder(tag, tmp_path):
    assert list(map(str, [TensorInspector(GRID).dump_to_file(tag)])) == list(map(str, tmp_path.iterdir()))


@pytest.mark.parametrize(
    ("line", "answer"),
    [
        ("1,2", "5.0\n"),
        ("(-1, 0)", "3.0\n"),
        ("1", "[3.0, 4.0, 5.0]\ndtype float32, shape [3]"),
        (":, 1:", "[[1.0, 2.0],\n [4.0, 5.0]]"),
        ("e", "[[0.0, 1.0, 2.0],\n [3.0, 4.0, 5.0]]"),
        ("d", "saved grid_1.npy"),
        ("0,3", "bad index: 3 is out of range for dimension 1, of size 3"),
        ("0,0,0", "bad index: too many indices (3) for 2 dimensions"),
        ("1.5", "bad index: '1.5' is no integer"),
        (",1", "bad index: '' is no integer"),
    ],
)
@pytest.mark.parametrize("tensor", [GRID, GRID.to_sparse()], ids=["dense", "sparse"])
def test_the_prompt_answers_and_asks_again(tensor, line, answer, type_in, capsys):
    type_in(line, "b")
    TensorInspector(tensor).interactive_print("grid")
    _, given, rest = capsys.readouterr().out.split("inspect> ")
    assert given.startswith(answer) and not rest


def test_visits_count_per_tag_and_per_kind(type_in, capsys):
    type_in()
    inspector = TensorInspector(GRID)
    inspector.interactive_print("a")
    inspector.interactive_print("b")
    inspector.check_value("zero", interactive=True, tag="a")
    TensorInspector(GRID).interactive_print("a")
    heads = [line.split(":")[0] for line in capsys.readouterr().out.splitlines() if "visit" in line]
    assert heads == ["a, visit 1", "b, visit 1", "a, visit 1", "a, visit 2"]
    assert inspector.dump_to_file("a").name == "a_1.npy"


def test_skip_silences_later_stops_of_its_kind_only(type_in, capsys):
    type_in("s", "b")
    TensorInspector(GRID).interactive_print("a")
    capsys.readouterr()
    TensorInspector(GRID).interactive_print("b")
    assert not capsys.readouterr().out
    assert TensorInspector(GRID).check_value("zero", interactive=True) == [(0, 0)]
    assert "1 matching value\n" in capsys.readouterr().out


def test_the_prompt_goes_on_when_stdin_is_missing_closed_or_captured(monkeypatch, capsys):
    closed = io.StringIO()
    closed.close()
    for stdin in (sys.stdin, None, closed):
        monkeypatch.setattr(sys, "stdin", stdin)
        TensorInspector(GRID).interactive_print("\x1b[31m")
    out = capsys.readouterr().out
    assert "\\x1b[31m, visit 3" in out and "\x1b" not in out


def test_threads_never_interleave_their_prompts(monkeypatch, capsys):
    typed = threading.local()

    def slow_typist(prompt):
        time.sleep(0.01)
        typed.count = getattr(typed, "count", 0) + 1
        return "0" if typed.count < 4 else "b"

    monkeypatch.setattr("builtins.input", slow_typist)
    inspectors = {str(n): TensorInspector(torch.tensor([n])) for n in range(4)}
    threads = [threading.Thread(target=i.interactive_print, args=[tag]) for tag, i in inspectors.items()]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    speakers = [line[0] for line in capsys.readouterr().out.splitlines() if line[0].isdigit()]
    assert len(speakers) == 16 and all(len(set(speakers[n : n + 4])) == 1 for n in range(0, 16, 4))


def test_a_session_on_a_real_terminal(terminal, tmp_path):
    child = terminal(
        "import torch, fxdebug\n"
        "look = fxdebug.TensorInspector(torch.tensor([[1.5, float('nan')], [-2.5, 4.0]]))\n"
        "look.interactive_print('first')\n"
        "print('found', look.check_value('nan', interactive=True, tag='hunt'))\n"
        "look.interactive_print('first')\n"
        "look.interactive_print('skipped')\n"
    )
    child.expect_exact("first, visit 1")
    for typed, shown in [
        ("1,0", "-2.5"),
        ("9", "out of range"),
        ("e", "shape [2, 2]"),
        ("d", "saved first_1.npy"),
        ("b", "1 matching value"),
        ("p", "(0, 1)"),
    ]:
        child.expect_exact("inspect> ")
        child.sendline(typed)
        child.expect_exact(shown)
    child.expect_exact("inspect> ")
    child.sendeof()
    for shown in ("found [(0, 1)]", "first, visit 2", "inspect> "):
        child.expect_exact(shown)
    child.sendline("s")
    child.expect(pexpect.EOF)
    assert "skipped" not in child.before and child.wait() == 0
    assert np.load(tmp_path / "first_1.npy")[1, 1] == 4


@pytest.mark.parametrize(("tag", "name"), [("nul.x", "_nul.x_1.npy"), ("a b", "a_b_1.npy"), ("", "tensor_1.npy")])
def test_a_tag_makes_a_file_name_as_a_reports_name_does(tag, name):
    assert TensorInspector(GRID).dump_to_file(tag).name == name
