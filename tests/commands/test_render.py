import pytest
import torch

import fxdebug
from fxdebug.commands.inputs import make_inputs

MODELS = """
import torch
from torch import nn

class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc = nn.Linear(3, 2)

    def forward(self, x, scale=1):
        return self.fc(x) * scale

class Wide(nn.Linear):
    pass

net, size = Net(), 3

def function(x): return x.exp()
def steep(x): return x.mul_(0).sqrt()
def factory(): return Net()
def with_args(): return Net(), (torch.ones(2, 3),)
def with_kwargs(): return Net(), (), {"x": torch.ones(2, 3)}
def broken(): return 1 / 0
def forgetful(): Net()

if __name__ == "__main__":
    raise SystemExit("ran as a script")
"""


@pytest.fixture(autouse=True)
def models(tmp_path):
    (tmp_path / "zoo.py").write_text(MODELS)


def test_a_report_is_drawn_under_its_name_without_overwriting(command, save_report, tmp_path):
    save_report("saved.json", name="../Net")
    assert [command("render", "saved.json").out for _ in range(2)] == ["Net.svg\n", "Net-2.svg\n"]
    assert "failed" in (tmp_path / "Net-2.svg").read_text()


@pytest.mark.parametrize(
    ("suffix", "mark"), [("png", b"PNG"), ("pdf", b"%PDF"), ("dot", b"digraph"), ("html", b"<html")]
)
def test_the_suffix_picks_the_format(suffix, mark, command, save_report, tmp_path):
    assert command("render", save_report("Net.json"), "-o", f"out.{suffix}").status == 0
    assert mark in (tmp_path / f"out.{suffix}").read_bytes()[:300]


@pytest.mark.parametrize(
    "words",
    [
        "zoo.py:Net --input f32[2,3]",
        "zoo.py:net --input f32[2,3] --input scale=float32[]",
        "zoo:net.fc --input input=f32[2,3]",
        "zoo.py:function --input f32[2,3]",
        "zoo.py:factory --input f32[2,3]",
        "zoo.py:with_args",
        "zoo:with_kwargs",
        "torch:relu --input f32[2,3]",
    ],
)
def test_every_kind_of_model_is_run(words, command):
    assert command("render", *words.split(), "-o", "out.json").out == "out.json\n"
    report = fxdebug.load("out.json")
    assert report.failure is None and str(report.nodes[0].outputs[0]) == "f32[2,3]"


def test_a_file_in_a_package_keeps_its_relative_imports(command, tmp_path):
    package = tmp_path / "src" / "pack"
    package.mkdir(parents=True)
    for name, source in {"__init__": "", "parts": MODELS, "top": "from .parts import with_args"}.items():
        (package / f"{name}.py").write_text(source)
    assert command("render", "src/pack/top.py:with_args").out == "Net.svg\n"


def test_drawing_a_failure_is_success_and_prints_its_summary(command, tmp_path, reports):
    outcome = command("render", "zoo.py:with_args", "--input", "f32[2,5]")
    assert outcome.status == 0 and "cannot be multiplied" in outcome.out and outcome.out.endswith("\nNet.svg\n")
    assert "failed" in (tmp_path / "Net.svg").read_text() and not reports.exists()


def test_backward_also_runs_the_backward(command):
    command("render", "zoo.py:steep", "--input", "f32[2]", "-o", "forward.json")
    command("render", "zoo.py:steep", "--input", "f32[2]", "--backward", "-o", "both.json")
    assert fxdebug.load("forward.json").failure is None
    failure = fxdebug.load("both.json").failure
    assert (failure.kind, failure.phase) == ("nonfinite", "backward")


def test_the_view_options_reach_the_picture(command, tmp_path):
    layers = [torch.nn.Sequential(torch.nn.Linear(2, 2), act()) for act in (torch.nn.Tanh, torch.nn.GELU)]
    fxdebug.record(torch.nn.Sequential(*layers), (torch.ones(2),), backward=True).save("run.json")
    drawn = {}
    for flags in ("--depth 0", "--depth 0 --focus 1", "--full", "--full --backward"):
        assert command("render", "run.json", "-o", "out.dot", *flags.split()).status == 0
        drawn[flags] = (tmp_path / "out.dot").read_text()
    assert len(set(drawn.values())) == 4


def test_an_exported_program_runs_on_its_examples_or_on_the_given_inputs(command):
    torch.export.save(torch.export.export(torch.nn.Linear(3, 2), (torch.ones(4, 3),)), "small.pt2")
    assert command("render", "small.pt2").out == "small.svg\n"
    assert command("render", "small.pt2", "--input", "f64[4,3]", "-o", "out.json").status == 0
    assert "dtype" in fxdebug.load("out.json").failure.message
    assert command("render", "small.pt2", *["--input", "f32[1]"] * 2).refused("takes 1 input, but --input gives 2")


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ("none.py:Net", "none.py: no such file"),
        ("no.such:Net", "No module named 'no'"),
        ("zoo.py", "name the model in it"),
        ("zoo.py:Nett", "has no 'Nett'; it has Net, Wide, net"),
        ("zoo.py:size", "is of type int, not a module"),
        ("zoo.py:Wide", "can't be built without arguments (missing a required argument: 'in_features')"),
        ("zoo.py:broken", "ZeroDivisionError: division by zero, at zoo.py:23"),
        ("zoo.py:forgetful", "its result is None"),
        ("zoo.py:Net", "needs inputs, such as --input"),
        ("zoo.py:Net --input y=f32[1]", "doesn't fit --input"),
        ("zoo.py:Net --input 2,3", "expected a dtype and a shape"),
        ("zoo.py:Net --input f33[2]", "unknown dtype 'f33'"),
        ("zoo.py:Net --input f32[2,-1]", "size '-1' is not"),
        ("zoo.py:Net --input f32[99999999999,99999999999]", "can't make such a tensor"),
        ("zoo.py:Net --input x=f32[1] --input x=f32[1]", "x is given twice"),
        ("none.pt2", "none.pt2: no such file"),
        ("Net.json --input f32[1]", "is a saved report"),
        ("Net.json -o out.gif", "the suffix must be one of .svg"),
        ("Net.json -o nowhere/out.dot", "nowhere/out.dot: can't be written"),
        ("Net.json --focus nothing", "nothing"),
    ],
)
def test_bad_input_gets_one_line_and_leaves_no_file(words, cause, command, save_report, tmp_path):
    save_report("Net.json")
    assert command("render", *words.split()).refused(cause)
    assert {path.name for path in tmp_path.iterdir()} - {"__pycache__"} == {"zoo.py", "Net.json"}


@pytest.mark.parametrize(
    ("source", "cause"),
    [("def f(:", "SyntaxError"), ("import sys; sys.exit(3)", "SystemExit: 3"), ("import absent", "'absent'")],
)
def test_a_file_that_cannot_be_imported_is_explained(source, cause, command, tmp_path):
    (tmp_path / "bad.py").write_text(source)
    assert command("render", "bad.py:Net").refused(cause)


def test_a_file_that_is_no_exported_program_is_explained(command, tmp_path):
    torch.save({}, "weights.pt2")
    (tmp_path / "cut.pt2").write_bytes((tmp_path / "weights.pt2").read_bytes()[:100])
    assert command("render", "weights.pt2").refused("is not an exported program")
    assert command("render", "cut.pt2").refused("is truncated")


def test_inputs_take_short_and_long_dtypes_and_are_seeded():
    names = ["bf16", "f8_e4m3fn", "u8", "i64", "c64", "bool", "long", "torch.float16", "F64"]
    args, _ = make_inputs([f" {name}[2, 3] " for name in names])
    expected = "bfloat16 float8_e4m3fn uint8 int64 complex64 bool int64 float16 float64"
    assert [t.dtype for t in args] == [getattr(torch, name) for name in expected.split()]
    assert torch.equal(make_inputs(["bf16[2,3]"])[0][0], args[0])
