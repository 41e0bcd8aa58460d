"""Real jobs that hang, and those that only pause."""

import dataclasses
import signal
import time

import pytest

from fxdebug.analysis import hangs
from fxdebug.schema.journal import Entry, Identity, Process
from tests.support import loaded, red

STUCK = "if index == 155: time.sleep(200)  # here"
AHEAD = """\
def ahead():
    batches = queue.Queue(2)
    threading.Thread(target=lambda: [batches.put(x) for x in DataLoader(Data(), 8)], daemon=True).start()
    while True: yield batches.get()"""
DEBUGGER = """\
import pdb
class Person:
    def readline(self): return time.sleep(2) or "continue"
def pause():
    pdb.Pdb(stdin=Person(), stdout=open("pdb", "w")).set_trace()"""
BESIDE = """\
if rank: dist.barrier()
work = dist.all_reduce(torch.ones(1), group=other, async_op=True)
if not rank: time.sleep(2.5); dist.barrier()
work.wait()"""
UNRELATED = """\
class Idle(IterableDataset):
    def __iter__(self): yield time.sleep(200)
threading.Thread(target=list, args=[DataLoader(Idle())], daemon=True).start()
(upload := threading.Timer(2, int)).start(); upload.join()"""


def place(report):
    return "{0.file}:{0.line}".format(red(report).stack[-1])


@pytest.mark.parametrize("job", [{}, {"workers": 2}, {"setup": AHEAD, "loader": "ahead()"}], ids=str)
def test_a_wait_for_a_batch_names_the_sample_and_its_line(jobs, job):
    stuck = STUCK.replace("200", "8") if "workers" in job else STUCK  # a worker outlives its parent until it returns
    (name,) = jobs.start(sample=stuck, **job)
    report = jobs.report()
    assert (report.failure.kind, report.training_step, place(report)) == ("hang", 20, jobs.here)
    assert report.failure.message.startswith("loading sample 155 doesn't return")
    assert jobs.is_running(name) and jobs.shown().count("hangs") == 1


def test_a_batch_of_slow_samples_blames_none_of_them(jobs):
    jobs.start(sample="time.sleep(0.2 * (index > 7))", loader="DataLoader(Data(), 64)")
    assert jobs.report().failure.message.startswith("its samples load slowly")


def test_a_line_that_is_slow_again_gets_no_second_report(jobs):
    assert jobs.run(sample="if index in (80, 155): time.sleep(2.5)") == [0]
    assert len(loaded(jobs.out)) == jobs.log.count("hangs again, waiting for sample 155") == 1
    assert jobs.log.count("is training again") == 2


def test_a_job_that_does_not_train_gets_a_report_for_each_line(jobs):
    sample = "if index == 8: time.sleep(2.5)\nif index == 155: time.sleep(2.5)"
    assert jobs.run(sample=sample, each="continue") == [0]
    assert len(loaded(jobs.out)) == 2


def test_a_job_that_is_killed_as_it_hangs_has_the_hang_as_its_cause(jobs):
    (name,) = jobs.start(sample="if index == 155: time.sleep(200)  # here")
    jobs.report()
    jobs.send(name, signal.SIGTERM)
    assert jobs.status_of(name) == -signal.SIGTERM
    assert "it had hung for" in jobs.shown() and "scheduler" not in jobs.shown()
    assert f"waiting for sample 155 at {jobs.here}" in jobs.shown()


def test_a_rank_that_evaluates_alone_through_ddp_is_told_of_its_module(jobs):
    setup = "model = nn.parallel.DistributedDataParallel(nn.Sequential(nn.BatchNorm1d(16), model.module))"
    jobs.start(ranks=2, setup=setup, after="if not rank: model(x)\ndist.barrier()")
    assert "model.module" in jobs.report().failure.hints[0]


@pytest.mark.parametrize(
    ("calls", "is_a_deadlock"),
    [("send send", True), ("recv recv_object_list", True), ("send barrier", False), ("barrier barrier", False)],
)
def test_ranks_that_all_send_or_all_receive_are_told_to_take_turns(calls, is_a_deadlock):
    entry = Entry("job", Identity("host", 0, 1, 0, 0), "", (), 1, 0, world_size=2, activity="collective")
    entries = [dataclasses.replace(entry, rank=rank, collective=call) for rank, call in enumerate(calls.split())]
    verdict = hangs.of_ranks([Process(one, "running") for one in entries]).verdict
    assert ("every rank waits in" in verdict.symptom) == ("isend" in verdict.advice) == is_a_deadlock


def test_ranks_that_are_stopped_after_a_timeout_do_not_blame_a_scheduler(jobs):
    busy, waiting = jobs.start(ranks=2, timeout=3, after="if not rank: time.sleep(200)\ndist.barrier()")
    assert jobs.status_of(waiting) == 1
    jobs.send(busy, signal.SIGTERM)
    jobs.status_of(busy)
    assert "because rank 0 didn't come in time" in jobs.log
    assert "rank 1 had given up waiting in barrier" in jobs.shown() and "scheduler" not in jobs.shown()


@pytest.mark.parametrize(
    "job",
    [
        {"each": "if step == 20: time.sleep(2)"},
        {"sample": "time.sleep(0.008)"},
        {"after": "for index in range(200): Subset(Data(), [0])[0]; time.sleep(0.01)"},
        {"sample": "if index == 155: pause()", "setup": DEBUGGER},
        {"ranks": 2, "setup": "other = dist.new_group()", "after": BESIDE},
        {"after": UNRELATED},
        {"ranks": 2, "each": "if step == 20: time.sleep(2.5 * rank); dist.barrier()"},
        {"ranks": 2, "each": "if (rank, step) == (0, 20): time.sleep(2.5)"},
        {"ranks": 2, "setup": "model.module[0].weight.register_hook(lambda _: time.sleep(2.5 * (step == 20)))"},
    ],
    ids=["pause", "slow loader", "data set alone",
         "debugger", "async", "unrelated", "checkpoint", "slow rank", "slow backward"],
)  # fmt: skip
def test_a_pause_is_no_hang(jobs, job):
    assert set(jobs.run(**job)) == {0}, jobs.log
    assert jobs.left_nothing, jobs.log


def test_a_suspended_job_does_not_hang(jobs):
    (name,) = jobs.start(sample="if index == 155: pathlib.Path('there').touch(); time.sleep(0.4); time.sleep(0.1)")
    jobs.wait_for((jobs.folder / "there").exists)
    time.sleep(0.3)
    jobs.send(name, signal.SIGSTOP)
    time.sleep(1.5)
    jobs.send(name, signal.SIGCONT)
    assert jobs.status_of(name) == 0 and jobs.left_nothing


def test_the_rank_that_skipped_a_backward_pass_is_named_while_the_job_hangs(jobs):
    names = jobs.start(ranks=4, each="if (rank, step) == (2, 10): continue", after="dist.barrier()  # here")
    report = jobs.report()
    assert (report.failure.kind, report.rank, place(report)) == ("hang", 2, jobs.here)
    (odd, own), (others, theirs) = report.verdict.evidence
    assert (odd, others) == ("rank 2", "ranks 0, 1, 3")
    assert own.startswith("29 backward passes") and own.endswith(f"waiting in barrier at {jobs.here}")
    assert theirs.startswith("in backward pass 30") and "all-reduce" in theirs
    assert all(map(jobs.is_running, names)) and jobs.shown().count("hangs") == 1


def test_ranks_that_wait_for_one_whose_loader_hangs_leave_that_one_report(jobs):
    jobs.start(ranks=2, sample="if (rank, index) == (1, 155): time.sleep(200)")
    assert jobs.report().rank == 1 and "sample 155" in jobs.report().failure.message
    time.sleep(1)
    assert len(loaded(jobs.out)) == 1


@pytest.mark.parametrize(
    ("each", "reason"),
    [
        ("if (rank, step) == (1, 20): time.sleep(8)", "rank 1 didn't come in time"),
        ("if (rank, step) == (1, 30): break", "rank 1 is behind by 1 backward pass"),
    ],
)
def test_a_collective_that_gives_up_blames_the_rank_that_it_waited_for(jobs, each, reason):
    first, _ = jobs.start(ranks=2, timeout=3, each=each, options=["--stall-after", "100"])
    assert jobs.status_of(first) == 1
    assert jobs.shown().startswith(f"fxdebug: job failed, because {reason}")
    assert "gave up waiting for another rank (rank 0 of 2" in jobs.log and "unknown node" not in jobs.log
