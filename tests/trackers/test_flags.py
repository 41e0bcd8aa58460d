"""`fxdebug run --tensorboard FOLDER --wandb`."""

import subprocess
import sys

import pytest

from fxdebug import cli
from fxdebug.commands import checking
from tests.trackers.reading import history, images, texts

# Its first W&B run waits for a batch until that is reported as a hang, and ends in an error outside the model. The
# second is never finished, and has a mistake that is proved only at exit.
JOB = """
import contextlib, pathlib, random, sys, time
assert not {"torch", "tensorboard", "wandb"} & set(sys.modules)
import numpy, torch, wandb

def streams():
    return random.getstate(), numpy.random.get_state()[1].tolist(), torch.get_rng_state().tolist()

class Data(torch.utils.data.Dataset):
    def __len__(self):
        return 9

    def __getitem__(self, index):
        deadline = time.monotonic() + 100
        while index == 2 and time.monotonic() < deadline and not list(pathlib.Path().rglob("picture_*.png")):
            time.sleep(0.05)
        return torch.ones(5 if index == 5 else 4)

model = torch.nn.Linear(4, 1)
optimiser = torch.optim.SGD(model.parameters(), 0.1)

def train(batches):
    for step, x in enumerate(batches, 1):
        optimiser.zero_grad()
        model(x.view(1, 4)).square().sum().backward()
        optimiser.step()
        wandb.log({"loss": step}, step=step)

batches = iter(torch.utils.data.DataLoader(Data()))
before = streams()
with contextlib.suppress(RuntimeError), wandb.init(dir="first"):
    train(batches)
print(streams() == before)

wandb.init(dir="second")
model = torch.nn.Linear(4, 1)
optimiser = torch.optim.SGD(model.parameters(), 0.01)
for step in range(8):
    model(torch.randn(2, 4)).sum().backward()
    optimiser.step()
"""


def steps_reported_in(folder):
    return [step for row in history(folder) for key, step in row.items() if key.endswith("/training_step")]


def test_a_hang_an_error_and_a_mistake_reach_both_trackers_and_draw_no_random_number(tmp_path):
    (tmp_path / "job.py").write_text(JOB)
    flags = ["--tensorboard", "board", "--wandb", "--stall-after", "1"]
    command = [sys.executable, "-m", "fxdebug", "run", *flags, "job.py"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=300)
    assert (done.returncode, done.stdout) == (0, "True\n") and "could not" not in done.stderr, done.stderr
    hang, error, mistake = texts(tmp_path / "board" / "fxdebug")
    assert (hang[1], error[1], mistake[1]) == (3, 6, 8)
    assert "hangs" in hang[2] and "RuntimeError" in error[2] and "pile up" in mistake[2]
    assert images(tmp_path / "board" / "fxdebug") == [hang[:2], error[:2], mistake[:2]]
    assert [row["loss"] for row in history(tmp_path / "first")] == [1, 2, 3, 4, 5]
    assert (steps_reported_in(tmp_path / "first"), steps_reported_in(tmp_path / "second")) == ([3, 6], [8])


def test_a_launched_rank_gets_the_flags():
    command = checking._under_run([sys.executable, "train.py"], checking.Settings({}, "train", 9, "/runs/a b", True))
    assert command[4:] == ["--stall-after=9", "--tensorboard=/runs/a b", "--wandb", "train.py"]


@pytest.mark.parametrize(
    ("flags", "missing", "cause"),
    [
        (["--wandb"], "wandb", "fxdebug[wandb]"),
        (["--tensorboard", "board"], "PIL", "fxdebug[tensorboard]"),
        (["--tensorboard", __file__], "wandb", "needs a folder"),
    ],
    ids=["wandb", "pillow", "file"],
)
def test_what_cannot_work_is_refused_before_the_program_starts(flags, missing, cause, monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, missing, None)
    assert cli.main(["run", *flags, __file__]) == 2
    assert cause in capsys.readouterr().err
