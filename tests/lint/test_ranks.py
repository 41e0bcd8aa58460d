"""Mistakes across the ranks of DDP."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.lint import ranks
from tests.support import line_of, loaded, red, said


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """One real two-process run on loopback, through every way."""
    folder = tmp_path_factory.mktemp("ranks")
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}
    commands = [[sys.executable, "-m", ranks.__name__, str(rank), str(folder)] for rank in (0, 1)]
    processes = [subprocess.Popen(command, env=environment, cwd=Path(__file__).parents[2]) for command in commands]
    try:
        assert [process.wait(300) for process in processes] == [0, 0]
    finally:
        for process in processes:
            process.kill()
    return folder


@pytest.mark.parametrize(
    ("way", "words", "code"),
    [
        ("bypassed", "the ranks' weights drift apart", "ddp.module(x)"),
        ("same batches", "DistributedSampler", "ddp(x)"),
        ("never synced", "under DDP's no_sync", "ddp(x)"),
        ("softmax", "gets probabilities", "cross_entropy"),
    ],
)
def test_two_ranks_leave_one_report(folder, way, words, code):
    [report] = loaded(folder / way)
    assert words in said(report)
    assert code in line_of(red(report))


@pytest.mark.parametrize("way", ["healthy", "full batch", "in order", "averaged by hand", *ranks.SHARDINGS])
def test_ranks_that_stay_in_step_get_no_word(folder, way):
    assert not (folder / way).exists()
