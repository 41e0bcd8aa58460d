"""`fxdebug passes`."""

import shutil
from pathlib import Path

import pytest

PROJECT = Path(__file__).parents[2]
INPUT = ("--input", "f32[4,16]")
MORE = """
class Layers:
    def __call__(self, module):
        assert type(module.drop) is Own

class Own(nn.Identity):
    __module__ = "torch.nn"

def graph():
    model = Block()
    model.drop = Own()
    return fx.symbolic_trace(model), (torch.ones(16),)

def branching(x):
    return x if x.sum() else -x

NAMES = ["fuse"]
"""


@pytest.fixture(autouse=True)
def sample(tmp_path):
    shutil.copytree(PROJECT / "samples", tmp_path / "samples")
    (tmp_path / "own.py").write_text((PROJECT / "samples" / "broken_pass.py").read_text() + MORE)


def test_the_sample_gets_a_summary_and_a_picture(command):
    outcome = command("passes", "samples/broken_pass.py:Block", "samples/broken_pass.py:PASSES", *INPUT)
    assert outcome.status == 1 and outcome.out.endswith("Block.svg\n") and Path("Block.svg").exists()
    assert "broken by lower_add" in outcome.out


def test_right_passes_exit_with_0_and_share_their_files_classes_with_the_graph(command):
    outcome = command("passes", "own.py:graph", "own.py:Layers", "own.py:relu_as_clamp")
    assert outcome.status == 0 and "came through 2 passes" in outcome.out and not list(Path().glob("*.svg"))


@pytest.mark.parametrize(
    ("graph", "passes", "cause"),
    [
        ("Block", "own.py", "name the passes as"),
        ("Block", "own.py:fuse", "has no 'fuse'"),
        ("Block", "own.py:torch", "not a pass"),
        ("Block", "own.py:NAMES", "pass 1 must be callable"),
        ("branching", "own.py:PASSES", "can't be traced symbolically"),
    ],
)
def test_bad_input_gets_one_line(command, graph, passes, cause):
    assert command("passes", f"own.py:{graph}", passes, *INPUT).refused(cause)
