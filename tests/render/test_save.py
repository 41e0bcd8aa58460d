import errno
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import pytest

from fxdebug.render.picture import fitting
from fxdebug.render.picture.run_graphviz import LayoutError
from fxdebug.render.save import Saved, save_all, write
from fxdebug.schema import codec
from tests.render.builder import classifier
from tests.render.engines import engine, install_dot, remove_graphviz  # noqa: F401


def names(folder):
    return sorted(path.name for path in folder.iterdir())


def fill_disk(monkeypatch, when=b""):
    """Let a write of data that holds `when` stop halfway."""
    real = Path.write_bytes

    def write_bytes(path, data):
        if when not in data:
            return real(path, data)
        real(path, data[: len(data) // 2])
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(Path, "write_bytes", write_bytes)


def save_with_one_warning(folder, words):
    with pytest.warns(RuntimeWarning, match=words) as warned:
        saved = save_all(classifier(), folder)
    assert len(warned) == 1
    assert "\n" not in str(warned[0].message)
    return saved


@pytest.mark.usefixtures("engine")
@pytest.mark.parametrize(("suffix", "start"), [("svg", b"<?xml"), ("PNG", b"\x89PNG"), ("pdf", b"%PDF")])
def test_the_suffix_picks_the_format(tmp_path, suffix, start):
    assert write(classifier(), tmp_path / f"x.{suffix}").read_bytes().startswith(start)


def test_an_unknown_suffix_lists_the_known_ones(tmp_path):
    with pytest.raises(ValueError, match=r"'x\.jpg'.*\.svg, \.png"):
        write(classifier(), tmp_path / "x.jpg")


def test_a_missing_folder_is_an_error_about_the_users_path(tmp_path):
    with pytest.raises(FileNotFoundError, match=r"x\.dot"):
        write(classifier(), tmp_path / "missing" / "x.dot")


def test_a_failed_write_leaves_the_old_file(monkeypatch, tmp_path):
    old = tmp_path / "x.svg"
    old.write_text("old")
    fill_disk(monkeypatch)
    with pytest.raises(OSError, match="No space"):
        write(classifier(), old)
    remove_graphviz(monkeypatch, tmp_path)
    with pytest.raises(LayoutError):
        write(classifier(), old)
    assert (names(tmp_path), old.read_text()) == (["x.svg"], "old")


def test_all_four_files_are_saved_with_the_picture_first(reports):
    saved = save_all(classifier(), reports)
    assert saved.stem == reports / "Classifier"
    assert [path.suffix for path in saved.paths] == [".svg", ".html", ".dot", ".json"]
    assert set(reports.iterdir()) == set(saved.paths)
    assert codec.read(saved.paths[-1]) == classifier()


def test_no_file_is_overwritten(reports):
    reports.mkdir()
    (reports / "v1.2.svg").write_text("mine")
    assert save_all(replace(classifier(), name="v1.2"), reports).paths[0].name == "v1.2-2.svg"
    assert (reports / "v1.2.svg").read_text() == "mine"


def test_each_rank_has_its_own_stem(reports):
    assert save_all(replace(classifier(), rank=0), reports).stem.name == "Classifier-rank0"


def test_threads_and_processes_get_stems_of_their_own(reports):
    program = "import sys, tests.render.builder as b, fxdebug.render.save as f; f.save_all(b.classifier(), sys.argv[1])"
    root = Path(__file__).parents[2]
    others = [subprocess.Popen([sys.executable, "-c", program, reports], cwd=root) for _ in range(2)]
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(save_all, [classifier()] * 4, [reports] * 4))
    assert [process.wait() for process in others] == [0, 0]
    assert len(names(reports)) == 6 * 4 + 1 and (reports / "index.html").read_text(encoding="utf-8").count("<li ") == 6


@pytest.mark.parametrize("name", ["../up", "/", "..", "", "a\0b", "é" * 500])
def test_a_name_cannot_lead_outside_the_folder(tmp_path, reports, name):
    assert {path.parent for path in save_all(replace(classifier(), name=name), reports).paths} == {reports}
    assert names(tmp_path) == ["reports"]


def test_a_folder_that_cannot_be_made_gives_way_to_a_temporary_one(reports, temporary):
    reports.write_text("a file")
    saved = save_with_one_warning(reports, r"a file is in the way; the report is at .*temporary.*Classifier\.svg")
    assert set(saved.paths) == set(temporary.glob("*/*")) and len(saved.paths) == 4


@pytest.mark.parametrize(("code", "when"), [(errno.EACCES, b""), (errno.ENOSPC, b""), (errno.ENOSPC, b"<html")])
def test_so_does_one_that_is_read_only_or_fills_up(code, when, monkeypatch, reports, temporary):
    def write_bytes(path, data):
        if reports in path.parents and when in data:
            raise OSError(code, "no way")
        return real(path, data)

    real = Path.write_bytes
    monkeypatch.setattr(Path, "write_bytes", write_bytes)
    saved = save_with_one_warning(reports, "no way; the report is at")
    assert set(saved.paths) == set(temporary.glob("*/*")) and len(saved.paths) == 4
    assert names(reports) == []


def test_one_full_disk_for_both_costs_one_warning_and_leaves_nothing(monkeypatch, reports, temporary):
    fill_disk(monkeypatch)
    assert save_with_one_warning(reports, "No space left") == Saved()
    assert names(reports) == names(temporary) == []


def test_what_fits_on_the_disk_is_saved(monkeypatch, reports, temporary):
    fill_disk(monkeypatch, when=b"<html")
    save_with_one_warning(reports, r"Classifier\.html: No space left")
    assert names(reports) == ["Classifier.dot", "Classifier.json", "Classifier.svg"]
    assert names(temporary) == []


def test_without_graphviz_the_other_files_are_saved(monkeypatch, tmp_path, reports):
    remove_graphviz(monkeypatch, tmp_path)
    saved = save_with_one_warning(reports, "install Graphviz")
    assert [path.suffix for path in saved.paths] == [".html", ".dot", ".json"]


def test_a_layout_that_hangs_costs_one_warning(monkeypatch, tmp_path, reports):
    install_dot(monkeypatch, tmp_path, "time.sleep(600)")
    monkeypatch.setattr(fitting, "TIMEOUT", 0.2)
    save_with_one_warning(reports, "did not finish")
    assert names(reports) == ["Classifier.dot", "Classifier.html", "Classifier.json"]
