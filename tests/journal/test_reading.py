"""Reading journals, without the processes that wrote them."""

import dataclasses
import shutil
import subprocess
import sys
import time

import pytest

from fxdebug import cli
from fxdebug.journal import folder, launches, processes, reports
from fxdebug.schema.data import Frame
from fxdebug.schema.journal import Entry, Identity, Memory
from tests.support import STORED

BACKWARD = {"activity": "backward", "collective": "the gradients' all-reduce", "passes": 100, "collectives": 105}
BARRIER = {"activity": "collective", "collective": "barrier", "passes": 99, "collectives": 105}
BUSY = {"activity": "saving", "passes": 99, "collectives": 104}


def write(out, rank=None, size=None, age=0, began=1000, **fields):
    """The journal of a process on another host, which was written so many seconds ago."""
    now = time.time()
    identity = Identity(f"node{rank}", 1.0, 7, now - began, 1)
    line = Frame("train.py", len(fields.get("collective", "")), "main")
    fields = {"waited": 400.0, "stack": (line,), "step": 100, "group": "node0:29500"} | fields
    journal = folder.path_of(out, identity)
    folder.make_room(journal)
    folder.write(
        journal, Entry("train", identity, "/", (), 300.0, now - age, rank=rank, world_size=size, **fields), "null"
    )
    return journal


def hang_of(out, *ranks):
    for rank, fields in enumerate(ranks):
        if fields is not None:
            write(out, rank, len(ranks), **fields)
    (launch,), _ = launches.read(out)
    return reports.of_a_hang(launch)


@pytest.fixture
def show(capsys, tmp_path):
    def show():
        cli.main(["show", str(tmp_path)])
        return capsys.readouterr()

    return show


@pytest.mark.parametrize(
    ("ranks", "odd", "reason"),
    [
        ([BACKWARD, BARRIER], 1, "rank 1 is in another collective"),
        ([BARRIER, BACKWARD, BARRIER], 1, "rank 1 is ahead by 1 backward pass"),
        ([BARRIER | {"passes": 100}, BACKWARD], 0, "rank 0 is in another collective"),
        ([BARRIER, BARRIER, BARRIER | {"collectives": 106}], 2, "rank 2 is out of step"),
        ([BACKWARD, BACKWARD | {"age": 100}, BACKWARD], 1, "rank 1 was killed"),
        ([BACKWARD, BUSY | {"ending": "returned"}], 1, "rank 1 is behind by 1 backward pass"),
        ([BACKWARD, BUSY | {"ending": "raised", "error": "KeyError: 3"}], 1, "rank 1 has failed"),
        ([BARRIER, BARRIER | {"collective": "all_reduce"}], None, "its ranks wait for each other"),
        ([BARRIER, BARRIER], None, "a collective doesn't finish"),
    ],
)
def test_the_odd_rank_is_the_one_that_differs(tmp_path, ranks, odd, reason):
    run = hang_of(tmp_path, *ranks)
    assert (run.rank, run.verdict.symptom) == (odd, f"hangs, because {reason}")


@pytest.mark.parametrize("other", [BUSY, BARRIER | {"waited": 299.0}, None], ids=["busy", "not yet", "no journal"])
def test_ranks_do_not_hang_while_one_may_be_at_work(tmp_path, other):
    assert hang_of(tmp_path, BARRIER, other) is None


def test_a_thousand_ranks_read_as_two_lines(tmp_path):
    run = hang_of(tmp_path, *[BARRIER if rank == 617 else BACKWARD for rank in range(1024)])
    assert [ranks for ranks, _ in run.verdict.evidence] == ["rank 617", "ranks 0-616, 618-1023"]


def test_ranks_that_are_all_apart_take_a_few_lines(tmp_path):
    assert len(hang_of(tmp_path, *[BARRIER | {"passes": rank} for rank in range(100)]).verdict.evidence) == 6


def test_a_process_on_another_host_lives_while_it_writes(tmp_path, show):
    journal = write(tmp_path, age=launches.SILENCE / 2)
    assert "train is running" in show().out
    journal.unlink()
    write(tmp_path, age=2 * launches.SILENCE)
    assert "it has left no word from nodeNone for 60 s" in show().out


def test_a_pid_that_has_come_round_again_is_another_process():
    own = processes.own_identity()
    assert processes.is_on_this_host(own) and processes.is_alive(own)
    assert not processes.is_alive(dataclasses.replace(own, started=own.started - 60))
    assert not processes.is_on_this_host(dataclasses.replace(own, host_started=own.host_started - 60))


def test_a_launch_is_told_from_an_earlier_one_and_from_one_beside_it(tmp_path):
    for rank in (0, 1):
        write(tmp_path, rank, 2, age=1500, began=2000)
        write(tmp_path, rank, 2)
        write(tmp_path, rank, 2, began=900, group="node0:29501")
    found, _ = launches.read(tmp_path)
    assert [(len(launch.journals), launch.has_died) for launch in found] == [(2, True), (2, False), (2, False)]


def test_the_stored_journal_opens_without_torch():
    program = "import sys; from fxdebug import cli; cli.main(sys.argv[1:]); assert 'torch' not in sys.modules"
    command = [sys.executable, "-X", "utf8", "-c", program, "show", STORED / "journal-v1"]
    shown = subprocess.run(command, capture_output=True, encoding="utf-8", check=True).stdout
    assert "train was killed by SIGSEGV, a segmentation fault (training step 20)" in shown
    assert "train.py:18 in forward" in shown and "steps 1 to 19" in shown


def test_a_history_that_is_older_than_its_entry_loses_no_step(tmp_path, show):
    shutil.copytree(STORED / "journal-v1", tmp_path, dirs_exist_ok=True)
    (path,) = folder.journals_in(tmp_path)
    path.write_text(path.read_text().replace('"updates": 12,', '"updates": 19,'))
    assert "steps 1 to 19" in show().out


@pytest.mark.parametrize("suffix", [folder.JOURNAL, folder.LAST_WORDS, folder.GRAPH])
def test_a_journal_that_was_cut_off_opens_or_is_named(tmp_path, show, suffix):
    shutil.copytree(STORED / "journal-v1", tmp_path, dirs_exist_ok=True)
    (path,) = (tmp_path / "journals").glob(f"*{suffix}")
    whole = path.read_bytes()
    for length in [*range(0, min(len(whole), 2000), 97), *range(max(len(whole) - 1500, 0), len(whole), 97)]:
        path.write_bytes(whole[:length])
        shown = show()
        if suffix == folder.JOURNAL and length < whole.index(b"\n"):
            assert f"skipped {path}" in shown.err
        else:
            assert "train was killed" in shown.out


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [('"version": 1', '"version": 2', "newer than this fxdebug"), ('"step": 100', '"step": "a"', "step should be")],
)
def test_a_journal_that_cannot_be_read_says_why_and_hides_no_other(tmp_path, show, old, new, cause):
    write(tmp_path, age=100)
    bad = write(tmp_path, began=500)
    bad.write_text(bad.read_text().replace(old, new))
    shown = show()
    assert cause in shown.err and "was killed" in shown.out


@pytest.mark.parametrize("seconds", ["0", "-1", "nan", "soon"])
def test_the_time_that_makes_a_hang_is_a_number_above_zero(capsys, seconds):
    assert cli.main(["run", f"--stall-after={seconds}", "train.py"]) == 2
    assert "is not a number of seconds above 0" in capsys.readouterr().err


@pytest.mark.parametrize(("waited", "free", "is_stuck"), [(120.0, 9, True), (5.0, 9, False), (120.0, 0, False)])
def test_a_job_that_stood_still_before_it_was_killed_has_that_as_its_cause(tmp_path, show, waited, free, is_stuck):
    write(tmp_path, age=100, activity="loop", waited=waited, memory=Memory(1, 0, 10, free))
    said = show().out
    assert "was killed" in said and ("it had stood still for 2 min by then at train.py" in said) == is_stuck


@pytest.mark.parametrize(("collective", "first"), [("barrier", "give every rank"), ("all_reduce", "if that line")])
def test_the_likelier_advice_for_a_rank_in_another_collective_comes_first(tmp_path, collective, first):
    assert hang_of(tmp_path, BACKWARD, BARRIER | {"collective": collective}).verdict.advice.startswith(first)
