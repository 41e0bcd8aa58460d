"""Mistakes across the ranks of DDP."""

import pytest

from tests.lint import ranks
from tests.support import line_of, loaded, red, said
from tests.two_ranks import run_on_two_ranks


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """One real two-process run on loopback, through every way."""
    return run_on_two_ranks(ranks, tmp_path_factory.mktemp("ranks"))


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
