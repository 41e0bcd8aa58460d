"""A folder's index.html."""

import re
from dataclasses import replace
from urllib.parse import unquote

import pytest

from fxdebug.render.save import save_all
from tests.render.builder import classifier

pytestmark = pytest.mark.usefixtures("without_pictures")


def save(folder, name, second, launched=0, received=False, **fields):
    run = classifier()
    times = {"time": f"2026-01-01T00:00:{second:02}", "launched": f"2026-01-01T00:00:{launched:02}"}
    save_all(replace(run, name=name, failure=replace(run.failure, received=received), **times, **fields), folder)


def items(folder):
    """Each incident's class, name and facts."""
    page = (folder / "index.html").read_text(encoding="utf-8")
    return re.findall(r"<li class='(\w*)'>.*?<h3><a .*?>(\S+) .*?<p class='facts'>(.*?)<", page)


def test_the_first_cause_is_on_top_and_ranks_that_are_alike_are_one_incident(reports):
    for rank in (0, 2, 3):
        save(reports, "Victim", 1 + rank, received=True, rank=rank, training_step=7)
    save(reports, "Cause", 5, rank=1, training_step=7)
    save(reports, "Later", 6)
    found = items(reports)
    assert [item[:2] for item in found] == [("first", "Cause"), ("victim", "Victim"), ("", "Later")]
    assert found[1][2].startswith("ranks 0, 2, 3, training step 7")


def test_the_latest_job_comes_first_and_has_a_first_cause_of_its_own(reports):
    for name, second, launched in [("A", 1, 0), ("B", 2, 0), ("C", 11, 10), ("D", 12, 10)]:
        save(reports, name, second, launched)
    assert [item[:2] for item in items(reports)] == [("first", "C"), ("", "D"), ("first", "A"), ("", "B")]


def test_one_report_needs_no_index_and_a_deleted_one_leaves_it(reports):
    save(reports, "A", 1)
    assert not (reports / "index.html").exists()
    save(reports, "B", 2)
    (reports / "A.json").unlink()
    save(reports, "index", 3)
    assert [item[1] for item in items(reports)] == ["B", "index"]


def test_an_index_of_the_users_own_is_left_alone(reports):
    reports.mkdir()
    (reports / "index.html").write_text("mine")
    save(reports, "A", 1)
    save(reports, "B", 2)
    assert (reports / "index.html").read_text() == "mine"


def test_names_stay_text_and_links_lead_to_files(reports):
    save(reports, "</script><b>$x", 1)
    save(reports, "模型#1", 2)
    save(reports, "C", 3)
    page = (reports / "index.html").read_text(encoding="utf-8")
    assert "<b>" not in page and page.count("</script>") == 1 and len(items(reports)) == 3
    assert all((reports / unquote(link)).is_file() for link in re.findall(r'href="(.*?)"', page))
