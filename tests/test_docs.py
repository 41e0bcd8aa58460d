import re
from pathlib import Path

import pytest

PROJECT = Path(__file__).parent.parent
PAGES = [PROJECT / "README.md", PROJECT / "CHANGELOG.md", *sorted((PROJECT / "docs").glob("*.md"))]


@pytest.mark.parametrize("page", ["checking", "comparing", "compiling", "graphs", "passes", "training"])
def test_a_pages_snippets_run_in_order_without_an_alarm(page, tmp_path, monkeypatch):
    snippets = re.findall(r"```python\n(.*?)```", (PROJECT / "docs" / f"{page}.md").read_text("utf-8"), re.DOTALL)
    assert snippets
    monkeypatch.chdir(tmp_path)
    exec("\n".join(snippets), {})
    assert not list(tmp_path.rglob("*.svg"))


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\(([^)#:]*)(?:#([^)]+))?\)", page.read_text("utf-8")):
        linked = page.parent / target if target else page
        assert linked.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", linked.read_text("utf-8"), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]


def test_the_observer_that_is_shown_is_the_real_one():
    (shown,) = re.findall(r"```python\n(.*?)```", (PROJECT / "docs" / "internals.md").read_text("utf-8"), re.DOTALL)
    assert (PROJECT / "fxdebug" / "observers" / "history_writer.py").read_text("utf-8").endswith(shown)


def test_the_files_that_the_way_in_names_exist():
    named = re.findall(r"`([\w/]+\.py)`", (PROJECT / "docs" / "internals.md").read_text("utf-8"))
    assert len(named) > 30
    assert [name for name in named if not ((PROJECT / "fxdebug" / name).exists() or (PROJECT / name).exists())] == []
