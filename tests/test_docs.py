import argparse
import re

import pytest

import fxdebug
from docs import refresh
from docs.transcripts import BLOCK, PAGES, PROJECT, agree, blocks, run_all
from fxdebug import cli
from tests.support import Net

REFERENCE = PROJECT / "docs" / "reference.md"
LINK = re.compile(r"\]\(([^)#:]*)(?:#([^)]+))?\)")


def each(pages):
    return pytest.mark.parametrize("page", pages, ids=lambda page: page.name)


@pytest.fixture(scope="module")
def printed(tmp_path_factory):
    folder = tmp_path_factory.mktemp("manual")
    return folder, run_all(folder)


@each([page for page in PAGES if blocks(page, "console")])
def test_a_pages_output_is_what_its_commands_print(page, printed):
    _, transcripts = printed
    for shown, real in zip(blocks(page, "console"), transcripts[page], strict=True):
        assert agree(shown, real), f"`make manual` renews the page, which should show:\n{real}"
        assert "Traceback" not in real


def test_the_walk_through_ends_with_a_job_that_learns_in_silence(printed):
    _, transcripts = printed
    _, last_line = transcripts[PROJECT / "docs" / "walk-through.md"][-1].splitlines()
    assert float(last_line.removeprefix("final loss: ")) < 0.5


@pytest.mark.parametrize(
    ("shown", "real", "verdict"),
    [
        ("loss  ▁▂█  0.0508 → 9.57e+09", "loss ▁▃█  0.0509 → 9.6e+09", True),
        ("norm 14,710, error 1.2e-07, waited 2 s", "norm 14,712, error 9e-08, waited 3 s", True),
        ("loss 0.0508", "loss 0.0608", False),
        ("loss ▁▂█", "loss ▁▅█", False),
        ("step 200", "step 201", False),
        ("f32[10,256,4]", "f32[10,257,4]", False),
        ("cause  x\n", "cause  x\nhint  y\n", False),
    ],
)
def test_output_may_differ_only_as_machines_do(shown, real, verdict):
    assert agree(shown, real) == verdict


@each(PAGES)
def test_no_block_holds_output_that_goes_unchecked(page):
    for language, text in BLOCK.findall(page.read_text("utf-8")):
        assert language in ("python", "sh", "diff", "console")
        assert text.startswith("$ ") == (language == "console")


@each([page for page in PAGES if blocks(page, "python")])
def test_a_pages_snippets_run_in_order_without_an_alarm(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    exec("\n".join(blocks(page, "python")), {"model": Net()} if page.name == "README.md" else {})
    assert not list(tmp_path.rglob("*.svg"))


@each([*PAGES, PROJECT / "CHANGELOG.md"])
def test_links_lead_somewhere(page):
    for target, anchor in LINK.findall(page.read_text("utf-8")):
        linked = page.parent / target if target else page
        assert linked.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", linked.read_text("utf-8"), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]


def test_the_readme_lists_every_page():
    readme, *pages = PAGES
    assert [page.name for page in pages if f"](docs/{page.name}) |" not in readme.read_text("utf-8")] == []


def test_the_pages_that_the_source_names_exist():
    files = [file for folder in ("fxdebug", "samples", "benchmarks") for file in (PROJECT / folder).rglob("*.py")]
    named = {name for file in files for name in re.findall(r"\bdocs/[\w-]+\.md", file.read_text("utf-8"))}
    assert named and [name for name in named if not (PROJECT / name).exists()] == []


def test_every_image_is_shown_and_can_be_drawn_again(printed):
    folder, _ = printed
    shown = {name for page in PAGES for name in re.findall(r"images/([\w.-]+)", page.read_text("utf-8"))}
    drawn = {*refresh.LEFT_BY_PAGES, *refresh.SAVED_BY_SAMPLES, refresh.VIEWER_IMAGE}
    assert shown == drawn == {image.name for image in refresh.IMAGES.iterdir()}
    assert [file for file in [*refresh.LEFT_BY_PAGES.values(), refresh.VIEWER] if not (folder / file).exists()] == []


def test_the_reference_has_every_public_name_and_flag():
    text = REFERENCE.read_text("utf-8")
    (commands,) = (action for action in cli._parser()._actions if isinstance(action, argparse._SubParsersAction))
    actions = [action for parser in commands.choices.values() for action in parser._actions]
    flags = {action.option_strings[0] for action in actions if action.option_strings}
    options = {f"--{name.replace('_', '-')}" for name in re.findall(r"^\| `(\w+)` \|", text, re.MULTILINE)}
    assert [name for name in [*dir(fxdebug), *commands.choices, *flags - options - {"-h"}] if name not in text] == []


def test_the_files_that_the_way_in_names_exist():
    named = re.findall(r"`([\w/]+\.py)`", (PROJECT / "docs" / "internals.md").read_text("utf-8"))
    assert len(named) > 30
    assert [name for name in named if not ((PROJECT / "fxdebug" / name).exists() or (PROJECT / name).exists())] == []
