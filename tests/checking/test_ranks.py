import json

import pytest

import fxdebug
from fxdebug.cli import main
from tests.checking import ranks
from tests.guard import sharded
from tests.guard.test_late_faults import diagnosis
from tests.support import loaded, red, said, saved
from tests.two_ranks import run_on_two_ranks


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """One real two-process run on loopback, through every case."""
    return run_on_two_ranks(ranks, tmp_path_factory.mktemp("ranks"))


def results(folder, name):
    return [json.loads((folder / f"rank{rank}.txt").read_text())[name] for rank in (0, 1)]


@pytest.mark.parametrize("name", ["-".join(case) for case in ranks.CASES if case[2] == "none"])
def test_healthy_ranks_are_silent_and_identical(folder, name):
    assert all(rank["losses"] == rank["plain"] and len(rank["plain"]) == ranks.STEPS for rank in results(folder, name))
    assert not (folder / name).exists()


@pytest.mark.parametrize(("setup", "mode", "fault"), [case for case in ranks.CASES if case[2] != "none"])
def test_every_rank_or_none_raises_in_the_step_that_spreads_rank_1s_nan(folder, setup, mode, fault, capsys):
    """Under FSDP no rank can know that the others' shards hold it too."""
    name = f"{setup}-{mode}-{fault}"
    step = None if setup == "fsdp" else ranks.FAULTY_STEP + (setup == "ddp-accumulating")
    assert [rank["raised_in"] for rank in results(folder, name)] == [step, step]
    assert saved(folder / name) == ["Model-rank0.json", "Model-rank1.json"]
    receiver, source = (fxdebug.load(folder / name / f"Model-rank{rank}.json") for rank in (0, 1))
    assert (source.rank, source.step, source.failure.phase, bool(source.time)) == (
        1,
        ranks.FAULTY_STEP,
        fault,
        True,
    )
    assert red(source).function == "sqrt"
    assert receiver.failure.received
    assert main(["show", str(folder / name)]) == 0
    shown = capsys.readouterr().out
    assert "born on rank 1" in shown
    assert "rank 0" in shown


@pytest.mark.parametrize("sharding", ranks.SHARDINGS)
@pytest.mark.parametrize(("shift", "phase"), [(-1.0, "forward"), (0.0, "backward")])
def test_a_sharded_models_nan_is_blamed_on_its_block(folder, sharding, shift, phase):
    assert not (folder / f"{sharding} 2.0").exists()
    reports = loaded(folder / f"{sharding} {shift}")
    assert [(red(r).module, red(r).function, r.failure.phase) for r in reports] == [("1", "sqrt", phase)] * 2


def by_rank(folder):
    return sorted(loaded(folder), key=lambda report: report.rank)


@pytest.mark.parametrize("case", sharded.CASES)
def test_a_guarded_sharded_model_gets_the_reports_of_a_trace_and_runs_no_more_collectives(folder, case):
    found, expected = (by_rank(folder / f"{case} {mode}") for mode in ("auto", "trace"))
    assert list(map(diagnosis, found)) == list(map(diagnosis, expected))
    assert (found[-1].rank, red(found[-1]).stack[-1:]) == (1, red(expected[-1]).stack[-1:])
    assert all(report.plan.startswith("guarded") for report in found)
    assert all(plain == guarded for plain, guarded, _ in results(folder, case))


@pytest.mark.parametrize("kept", ["weights", "results"])
def test_a_sharded_model_stays_traced_if_there_is_no_room_for_what_a_replay_needs(folder, kept):
    report = by_rank(folder / f"no room for {kept}")[-1]
    assert (red(report).function, report.plan.startswith("traced"), "no room" in report.plan) == ("sqrt", True, True)


def test_a_replay_without_data_gets_past_the_collectives_of_dtensors(folder):
    report = by_rank(folder / "out of memory")[-1]
    assert (red(report).module, red(report).function, report.plan.startswith("guarded")) == ("1", "repeat", True)


def test_a_part_of_a_unit_stays_traced_since_its_weights_are_freed(folder):
    report = by_rank(folder / "a part")[-1]
    assert (red(report).function, "only a part" in report.plan) == ("sqrt", True)


def test_a_rank_that_failed_in_an_earlier_micro_batch_is_not_said_to_have_received_its_nan(folder):
    reports = loaded(folder / "accumulation")
    assert sorted((report.rank, "after the reduction" in said(report)) for report in reports) == [(0, True), (1, False)]


def test_without_the_whole_weights_a_replay_stops_short_of_the_collective(folder):
    assert "no copy" in said(by_rank(folder / "no room in guard mode")[-1])


@pytest.mark.parametrize("shift", [-1.0, 0.0])
def test_in_a_program_one_rank_has_the_origin_and_the_other_receives(folder, shift):
    assert not (folder / "program 2.0").exists()
    receiver, source = sorted(loaded(folder / f"program {shift}"), key=lambda report: report.rank)
    assert (receiver.failure.received, red(source).module, red(source).function) == (True, "module", "sqrt")


@pytest.mark.skipif(not ranks.CAN_PIPE, reason="this torch's pipelines abort over gloo")
def test_in_a_pipeline_the_next_stage_blames_its_input(folder):
    source, receiver = (fxdebug.load(folder / "piped" / f"Model-rank{rank}.json") for rank in (0, 1))
    assert (red(source).function, red(receiver).op) == ("sqrt", "placeholder")


@pytest.mark.parametrize("mode", ranks.MODES)
def test_a_fault_that_no_reduction_spreads_is_reported_but_not_raised(folder, mode):
    assert results(folder, f"unshared-{mode}") == [2, 2]
    assert red(fxdebug.load(folder / f"unshared-{mode}" / "InputRoot-rank1.json")).function == "sqrt"


@pytest.mark.parametrize("job", ranks.UNSURE)
def test_a_rank_that_would_raise_alone_only_reports(folder, job):
    (report,) = (report for report in loaded(folder / job.__name__) if report.rank == 1)
    assert (red(report).function, report.step) == ("sqrt", ranks.FAULTY_STEP)


def test_a_routine_overflow_in_one_shard_is_silent_and_strands_no_rank(folder):
    assert results(folder, "overflowed") == [False, True]
    assert not (folder / "overflow").exists()
