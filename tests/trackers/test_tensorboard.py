"""Reports in TensorBoard's event files, and what holds for every tracker."""

import html
import io
import logging
import logging.config
import multiprocessing
import os
import sys
import threading

import PIL.Image
import pytest
from tensorboard.plugin_util import markdown_to_safe_html
from torch.utils.tensorboard import SummaryWriter

import fxdebug
from fxdebug.render.picture.run_graphviz import NoGraphviz
from fxdebug.safety import faults
from fxdebug.trackers.handler import LOGGER
from tests.trackers.reading import events, images, texts, train

TAG = "fxdebug/Sequential"


@pytest.fixture
def board(tmp_path):
    return tmp_path / "board"


@pytest.fixture
def forgiving(monkeypatch):
    monkeypatch.setattr(faults, "strict", False)
    monkeypatch.setattr(faults, "_warned", set())


def steps_of(folder):
    return [(tag, step) for tag, step, _ in texts(folder)]


def test_the_users_writer_has_the_report_at_its_step_before_anyone_flushes(board):
    with SummaryWriter(board, flush_secs=1000) as writer:
        fxdebug.log_to_tensorboard(writer)
        report = train(after_step=lambda step: writer.add_scalar("loss", 1, step))
        ((tag, step, text),) = texts(board)
        (image,) = events(board).Images(TAG)
    assert (tag, step, image.step) == (TAG, 3, 3) and text.split() == report.summary().split()
    picture = PIL.Image.open(io.BytesIO(image.encoded_image_string))
    assert picture.tobytes() == PIL.Image.open(report.save(board / "own.png")).convert("RGB").tobytes()
    assert [event.step for event in events(board).Scalars("loss")] == [1, 2, 3, 4, 5]


def test_a_folder_gets_a_run_of_its_own_whatever_the_directory_is_by_then(tmp_path, board, monkeypatch):
    monkeypatch.chdir(tmp_path)
    fxdebug.log_to_tensorboard("board")
    monkeypatch.chdir(tmp_path.parent)
    monkeypatch.setattr(threading.Thread, "start", None)  # as at exit
    train()
    assert [path.name for path in board.iterdir()] == ["fxdebug"]
    assert steps_of(board / "fxdebug") == images(board / "fxdebug") == [(TAG, 3)]


def test_a_healthy_job_and_other_records_write_nothing(board):
    fxdebug.log_to_tensorboard(board)
    train(bad_step=None)
    LOGGER.error("the user's own words")
    assert not board.exists()


def test_a_closed_writers_run_still_gets_the_report(board, text_only):
    with SummaryWriter(board) as writer:
        fxdebug.log_to_tensorboard(writer)
    train()
    assert steps_of(board) == [(TAG, 3)] and writer.file_writer is None


@pytest.mark.skipif(not hasattr(os, "fork"), reason="it forks")
def test_a_forked_child_does_not_wait_for_its_parents_writer(board, text_only):
    with SummaryWriter(board) as writer:
        fxdebug.log_to_tensorboard(writer)
        child = multiprocessing.get_context("fork").Process(target=train, daemon=True)
        child.start()
        child.join(60)
    assert child.exitcode == 0 and steps_of(board / "fxdebug") == [(TAG, 3)]


def test_a_later_set_up_replaces_the_earlier_and_two_reports_of_one_step_both_stay(tmp_path, board, text_only):
    for folder in (tmp_path / "first", board, board):
        handler = fxdebug.log_to_tensorboard(folder)
    train()
    train()
    LOGGER.removeHandler(handler)
    train()
    assert steps_of(board / "fxdebug") == [(TAG, 3), (f"{TAG}-2", 3)] and not (tmp_path / "first").exists()


def test_the_summary_stays_text_in_tensorboards_markdown(board, text_only):
    fxdebug.log_to_tensorboard(board)
    report = train(name="``` <b>__init__</b> ![x](y) &amp;")
    ((_, _, text),) = texts(board / "fxdebug")
    shown = markdown_to_safe_html(text).removeprefix("<pre><code>").removesuffix("</code></pre>")
    assert "<" not in shown and html.unescape(shown).strip() == report.summary().strip()


@pytest.mark.parametrize("way", ["disable", "dictConfig"])
def test_silencing_the_logs_silences_no_tracker(board, way, monkeypatch, text_only):
    fxdebug.log_to_tensorboard(board)
    log = io.StringIO()
    LOGGER.addHandler(logging.StreamHandler(log))
    if way == "disable":
        logging.disable()
    else:
        monkeypatch.setattr(logging.root.manager, "loggerDict", {"fxdebug": LOGGER})  # spare the other loggers
        monkeypatch.setattr(LOGGER, "disabled", False)
        logging.config.dictConfig({"version": 1})
    try:
        train()
    finally:
        logging.disable(logging.NOTSET)
    assert steps_of(board / "fxdebug") == [(TAG, 3)] and log.getvalue() == ""


def test_a_failing_tracker_costs_one_warning(board, reports, forgiving):
    fxdebug.log_to_tensorboard(board)
    board.write_text("in the way")
    with pytest.warns(RuntimeWarning, match="could not send the report to TensorBoard") as warned:
        train()
        train()
    assert len(warned) == 1 and len(list(reports.glob("*.json"))) == 2


def test_the_summary_arrives_though_the_picture_cannot_be_drawn(board, monkeypatch, forgiving):
    def save(report, path):
        raise NoGraphviz("no Graphviz was found")

    monkeypatch.setattr(fxdebug.Report, "save", save)
    fxdebug.log_to_tensorboard(board)
    with pytest.warns(RuntimeWarning, match="could not draw the picture for TensorBoard"):
        train()
    assert (steps_of(board / "fxdebug"), images(board / "fxdebug")) == ([(TAG, 3)], [])


def test_bad_input_and_a_missing_library_are_refused_at_once(board, monkeypatch):
    with pytest.raises(TypeError, match="a SummaryWriter or a folder, not NoneType"):
        fxdebug.log_to_tensorboard(None)
    with pytest.raises(ValueError, match="needs a folder"):
        fxdebug.log_to_tensorboard(__file__)
    monkeypatch.setitem(sys.modules, "tensorboard", None)
    with pytest.raises(ModuleNotFoundError, match=r'pip install "fxdebug\[tensorboard\]"'):
        fxdebug.log_to_tensorboard(board)
