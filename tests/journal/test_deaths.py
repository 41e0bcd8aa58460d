"""Real processes that are killed, and those that end in good order."""

import signal

import pytest

from fxdebug import cli
from tests.support import loaded, red

WAIT = "if step == 20: time.sleep(200)  # here"
KERNEL = """\
class Kernel(nn.Module):
    def forward(self, x):
        return x.add(ctypes.string_at(0) if step == 20 else 0)  # here
model.insert(1, Kernel())"""


def waiting(jobs, **job):
    (name,) = jobs.start(each=WAIT, **job)
    jobs.wait_for(lambda: jobs.out.exists() and f"in the script at {jobs.here}" in jobs.shown())
    return name


def test_a_job_is_running_until_it_is_killed_and_the_next_run_says_so_once(jobs):
    name = waiting(jobs)
    assert "job is running, at training step 20" in jobs.shown()
    jobs.send(name, signal.SIGKILL)
    assert jobs.status_of(name) == -signal.SIGKILL
    shown = jobs.shown()
    assert "job was killed without warning (training step 20)" in shown and "running" not in shown
    assert jobs.here in shown and "steps 1 to 19" in shown and "MiB on the host" in shown

    assert jobs.run() == jobs.run() == [0]
    assert jobs.log.splitlines() == [
        "fxdebug: an earlier job died here: job was killed without warning (training step 20); see out/job.svg"
    ]
    assert loaded(jobs.out)[0].failure.kind == "killed" and not (jobs.out / "journals").exists()


@pytest.mark.parametrize("sent", [signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1])
def test_a_signal_is_named_and_still_ends_the_job(jobs, sent):
    assert jobs.run(each=f"if step == 20: os.kill(os.getpid(), {sent:d})  # here") == [-sent]
    assert f"killed by {sent.name} (training step 20)" in jobs.shown() and jobs.here in jobs.shown()


def test_a_signal_is_named_after_the_job_has_put_back_its_default(jobs):
    assert jobs.run(each="signal.signal(15, signal.signal(15, print))", after="os.kill(os.getpid(), 15)") == [-15]
    assert "killed by SIGTERM" in jobs.shown()


def test_a_crash_on_a_native_thread_gives_the_jobs_line(jobs):
    setup = "libc, thread = ctypes.CDLL(None), ctypes.byref(ctypes.c_long())"
    assert jobs.run(
        setup=setup, after="libc.pthread_create(thread, None, libc.abort, None); time.sleep(9)  # here"
    ) == [-signal.SIGABRT]
    assert "SIGABRT" in jobs.shown() and jobs.here in jobs.shown()


def test_a_crash_turns_its_line_red_in_the_models_graph(jobs, tmp_path):
    assert jobs.run(setup=KERNEL) == [-signal.SIGSEGV]
    assert "SIGSEGV, a segmentation fault (training step 20)" in jobs.shown()
    assert cli.main(["render", str(jobs.out), "-o", str(tmp_path / "death.json")]) == 0
    (report,) = loaded(tmp_path)
    assert (red(report).module, red(report).function, report.failure.phase) == ("1", "add", "forward")
    assert report.history.steps == tuple(range(1, 20))


def test_an_exit_past_all_handlers_is_a_death_only_with_an_error(jobs):
    assert jobs.run(after="os._exit(0)") == [0] and jobs.left_nothing
    assert jobs.run(after="os.execv('/bin/sh', ['sh', '-c', ''])") == [0] and jobs.left_nothing
    assert jobs.run(after="os._exit(3)  # here") == [3]
    assert f"it called os._exit(3) at {jobs.here}" in jobs.shown()


def test_growth_is_told_of_a_job_that_was_killed_and_only_if_it_grew(jobs):
    keep = "kept.append(torch.ones(2**20))\n"
    jobs.run(setup="kept = []", each=keep + "if step == 28: os.kill(os.getpid(), 9)")
    assert "its memory had grown by 4" in jobs.shown()
    jobs.run(setup="kept = [torch.ones(2**25)]", each="if step == 28: os.kill(os.getpid(), 9)")
    assert jobs.shown().count("was killed") == 2 and jobs.shown().count("had grown") == 1


@pytest.mark.parametrize(
    ("job", "status"),
    [
        ({}, 0),
        ({"workers": 2}, 0),
        ({"after": "raise SystemExit(4)"}, 4),
        ({"after": "open('missing')"}, 1),
        ({"after": "raise KeyboardInterrupt"}, -signal.SIGINT),
        ({"after": "os.chdir('/')"}, 0),
        ({"after": "import shutil; shutil.rmtree('out'); time.sleep(0.6); assert os.path.exists('out')"}, 0),
        ({"after": "[t.join() for t in threading.enumerate() if t is not threading.current_thread()]"}, 0),
        ({"setup": "signal.signal(15, lambda *_: exit(0))", "after": "os.kill(os.getpid(), 15); time.sleep(60)"}, 0),
        ({"setup": "signal.signal(15, lambda *_: os._exit(143))", "after": "os.kill(os.getpid(), 15)"}, 143),
        (
            {
                "setup": "import faulthandler; faulthandler.register(10, open(os.devnull, 'w'))",
                "after": "os.kill(os.getpid(), 10)",
            },
            0,
        ),
        ({"setup": "os.mkdir('out'); os.rmdir('out')"}, 0),
        ({"after": "assert signal.getsignal(15) == signal.SIG_DFL"}, 0),
        (
            {"after": "import multiprocessing\nwith multiprocessing.get_context('fork').Pool(2) as p: p.map(abs, [1])"},
            0,
        ),
        ({"ranks": 2, "after": "time.sleep(rank / 2)"}, 0),
    ],
    ids=str,
)
def test_a_job_that_ends_in_good_order_leaves_nothing(jobs, job, status):
    assert set(jobs.run(**job)) == {status}, jobs.log
    assert jobs.left_nothing, jobs.log


def test_a_forked_childs_end_is_not_its_parents(jobs):
    fork = "if not (child := os.fork()): os.kill(os.getpid(), 15)\nos.waitpid(child, 0)\nos.kill(os.getpid(), 9)"
    assert jobs.run(after=fork) == [-signal.SIGKILL]
    assert "killed without warning" in jobs.shown() and "SIGTERM" not in jobs.shown()


@pytest.mark.parametrize(
    "setup", ["", "import resource; signal.signal(signal.SIGXFSZ, signal.SIG_IGN); resource.setrlimit(1, (400, 400))"]
)
def test_a_journal_that_cannot_be_written_costs_one_warning(jobs, setup):
    if not setup:
        jobs.out.write_text("a file")
    assert jobs.run(setup=setup, after="time.sleep(1)") == [0]
    assert jobs.log.count("fxdebug can't keep its journal") == len(jobs.log.splitlines()) == 1
    assert not jobs.out.is_dir()


def test_a_rank_that_is_killed_is_the_cause_and_not_those_that_lose_it(jobs):
    assert jobs.run(ranks=3, each="if (rank, step) == (1, 20): os.kill(os.getpid(), 9)") == [1, -9, 1]
    shown = jobs.shown()
    assert shown.startswith("fxdebug: job was killed without warning (rank 1 of 3, training step 20)")
    assert "ranks 0, 2  in backward pass 20" in shown and shown.count("fxdebug: ") == 1
