"""Reports in the file of an offline W&B run."""

import html
import importlib
import sys

import PIL.Image
import pytest

import fxdebug
from fxdebug.safety import faults
from tests.trackers.reading import history, media, records, train

KEY = "fxdebug/Sequential"


@pytest.fixture(scope="module")
def wandb(offline):
    module = importlib.import_module("wandb")
    yield module
    module.teardown()


def test_a_run_that_starts_later_gets_the_report_in_its_own_row(wandb, tmp_path):
    fxdebug.log_to_wandb()
    fxdebug.log_to_wandb()
    with wandb.init(dir=tmp_path) as run:
        report = train(after_step=lambda step: run.log({"loss": step}), name="Sequential <b>")
    rows, key = history(tmp_path), f"{KEY}_b"
    assert [(row["_step"], row["loss"]) for row in rows] == [(0, 1), (1, 2), (2, 3), (3, 4), (4, 5)]
    assert [row.get(f"{key}/training_step") for row in rows] == [None, None, 3, None, None]
    page = media(tmp_path, rows[2][f"{key}/summary.path"]).read_text(encoding="utf-8")
    assert html.escape(report.summary()) in page and "<b>" not in page
    picture = PIL.Image.open(media(tmp_path, rows[2][f"{key}/picture.path"]))
    assert picture.tobytes() == PIL.Image.open(report.save(tmp_path / "own.png")).convert("RGB").tobytes()
    assert rows[2][f"{key}/picture.caption"].endswith("training step 3")


def test_a_job_that_counts_its_own_steps_loses_no_row(wandb, tmp_path, text_only):
    """It counts epochs, so that the training step lies far ahead."""
    with wandb.init(dir=tmp_path) as run:
        fxdebug.log_to_wandb(run)
        train(20, 13, lambda step: step % 5 or run.log({"loss": step}, step=step // 5))
    rows = history(tmp_path)
    assert [(row["_step"], row["loss"]) for row in rows] == [(1, 5), (2, 10), (3, 15), (4, 20)]
    assert [row.get(f"{KEY}/training_step") for row in rows] == [None, 13, None, None]


def test_the_runs_summary_has_the_report_before_the_job_logs_again(wandb, tmp_path):
    fxdebug.log_to_wandb()
    with wandb.init(dir=tmp_path):
        train()
    kept = list(records(tmp_path))
    first_row = next(at for at, record in enumerate(kept) if record.HasField("history"))
    sent = {item.key for record in kept[:first_row] for item in record.summary.update}
    assert {f"{KEY}/picture", f"{KEY}/summary", f"{KEY}/training_step"} <= sent


@pytest.mark.parametrize("state", ["never started", "finished", "given and finished"])
def test_without_a_live_run_it_warns_once_and_starts_none(wandb, tmp_path, reports, monkeypatch, state, text_only):
    monkeypatch.setattr(faults, "strict", False)
    monkeypatch.setattr(faults, "_warned", set())
    fxdebug.log_to_wandb()
    if state != "never started":
        with wandb.init(dir=tmp_path) as run:
            fxdebug.log_to_wandb(run if state.startswith("given") else None)
    with pytest.warns(RuntimeWarning, match="could not send the report to W&B .*finished") as warned:
        train()
        train()
    assert len(warned) == 1 and wandb.run is None and len(list(reports.glob("*.json"))) == 2


def test_a_disabled_run_takes_the_report_in_silence(wandb, tmp_path, reports):
    with wandb.init(dir=tmp_path, mode="disabled"):
        fxdebug.log_to_wandb()
        train()
    assert (reports / "Sequential.json").exists() and not list(tmp_path.rglob("*.wandb"))


def test_a_folder_of_runs_is_not_taken_for_the_library(tmp_path, monkeypatch):
    (tmp_path / "wandb").mkdir()
    monkeypatch.setattr(sys, "path", [str(tmp_path)])
    monkeypatch.delitem(sys.modules, "wandb", raising=False)
    with pytest.raises(ModuleNotFoundError, match=r'W&B needs wandb, .* "fxdebug\[wandb\]"'):
        fxdebug.log_to_wandb()


def test_a_projects_name_is_no_run():
    with pytest.raises(TypeError, match=r"a run from wandb\.init, or nothing, not str"):
        fxdebug.log_to_wandb("my-project")
