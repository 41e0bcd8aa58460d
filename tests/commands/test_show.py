import json
import re

import pytest


def test_the_summary_goes_to_stdout_and_names_the_picture_beside_it(command, save_report, tmp_path):
    (tmp_path / "Net.svg").touch()
    outcome = command("show", save_report("Net.json"))
    assert (outcome.status, outcome.err) == (0, "")
    assert "net.py:9" in outcome.out and "Net.svg" in outcome.out


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_report_that_windows_rewrote_reads_the_same(encoding, command, save_report, tmp_path):
    path = tmp_path / save_report("Net.json", name="Réseau")
    expected = command("show", path)
    path.write_text(path.read_text(encoding="utf-8"), encoding=encoding, newline="\r\n")
    assert command("show", path) == expected


@pytest.mark.parametrize("verb", ["show", "render"])
@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (None, "no such file"),
        ("", "is empty"),
        ('{"format": "fxdebug-report", "vers', "is truncated"),
        ('{"model_type": "bert"}', "is not an fxdebug report"),
        (json.dumps({"format": "fxdebug-report", "version": 99}), "has format version 99"),
    ],
)
def test_a_bad_report_gets_one_line(verb, content, cause, command, tmp_path):
    if content is not None:
        (tmp_path / "bad.json").write_text(content)
    assert command(verb, "bad.json").refused(f"bad.json: {cause}")
    assert not list(tmp_path.glob("*.svg"))


def test_a_folder_is_shown_oldest_first_and_a_foreign_file_hides_nothing(command, save_report, tmp_path):
    save_report("a.json", name="Last", time="2030-01-02T00:00:00Z")
    save_report("b-10.json", name="Second", time="2030-01-01T00:00:00Z")
    save_report("b-2.json", name="First", time="2030-01-01T00:00:00Z")
    (tmp_path / "config.json").write_text("{}")
    outcome = command("show", ".")
    assert re.findall(r"fxdebug: (\w+)", outcome.out) == ["First", "Second", "Last"]
    assert outcome.status == 0 and outcome.err.startswith("fxdebug: skipped config.json: is not")


def test_a_folder_without_a_report_is_bad_input(command, tmp_path):
    assert command("show", ".").refused("holds no .json report")
    (tmp_path / "a.json").touch()
    assert command("show", ".").refused("no readable report: a.json: is empty")


@pytest.fixture
def show_ranks(command, save_report):
    """Show one step's reports. Each rank's failure is at the given node, or received where that is None."""

    def show(*reds, step=3, prefix="Net", time=""):
        for rank, red in enumerate(reds):
            fields = {"rank": rank, "world_size": len(reds), "step": step, "time": time}
            save_report(f"{prefix}-rank{rank}.json", red, received=red is None, **fields)
        return command("show", ".").out

    return show


def test_the_rank_of_birth_is_named_and_the_receivers_are_grouped(show_ranks):
    out = show_ranks(None, "log", None, None, None, None)
    assert out.splitlines()[:2] == [
        "Net, step 3: born on rank 1, at log in head, net.py:9",
        "  ranks 0, 2-5 only received it",
    ]
    assert re.findall(r"Net-rank\d", out) == ["Net-rank1"]


def test_several_origins_get_a_summary_each_and_like_ones_share_it(show_ranks):
    out = show_ranks("log", "exp", "log", None)
    assert "born on ranks 0, 2, at log" in out and "born on rank 1, at exp in body" in out
    assert "rank 3 only received it" in out
    assert re.findall(r"Net-rank\d", out) == ["Net-rank0", "Net-rank1"]


def test_with_receivers_only_no_rank_is_blamed(show_ranks):
    out = show_ranks(None, None)
    assert "origin unknown" in out and "ranks 0, 1 only received it" in out and "born on rank" not in out


def test_steps_and_launches_are_kept_apart(show_ranks):
    show_ranks(None, "log", time="2030-01-01T00:00:00Z")
    show_ranks("exp", None, step=4, prefix="next", time="2030-01-01T00:00:01Z")
    out = show_ranks("log", None, prefix="again", time="2030-01-02T00:00:00Z")
    assert re.findall(r"step (\d): born on rank (\d),", out) == [("3", "1"), ("4", "0"), ("3", "0")]


def test_a_nan_received_at_the_end_of_an_accumulation_is_traced_to_its_earlier_birth(command, save_report):
    save_report("a.json", rank=1, world_size=2, step=5)
    save_report("b.json", None, received=True, rank=0, world_size=2, step=8)
    assert command("show", ".").out.splitlines()[:2] == [
        "Net, step 5: born on rank 1, at log in head, net.py:9",
        "  rank 0 only received it, at step 8",
    ]


@pytest.mark.parametrize(("rank", "step"), [(1, 8), (0, 5000), (0, 2)])
def test_a_birth_that_cannot_be_the_source_is_not_blamed(rank, step, command, save_report):
    save_report("a.json", rank=1, world_size=2, step=5, time="2030-01-01T00:00:00Z")
    save_report("b.json", None, received=True, rank=rank, world_size=2, step=step, time="2030-01-01T00:00:01Z")
    assert f"Net, step {step}: origin unknown" in command("show", ".").out


def test_a_rank_that_could_not_tell_is_not_called_the_origin(command, save_report):
    for rank in (0, 1):
        save_report(f"{rank}.json", None, phase="backward", rank=rank, world_size=3, step=2)
    undecided = "  ranks 0, 1 may have made it or received it"
    assert command("show", ".").out.splitlines()[:2] == ["Net, step 2: origin unknown", undecided]
    save_report("2.json", rank=2, world_size=3, step=2)
    assert command("show", ".").out.splitlines()[:2] == [
        "Net, step 2: born on rank 2, at log in head, net.py:9",
        undecided,
    ]
