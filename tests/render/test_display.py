"""Showing a report outside a notebook."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from fxdebug.render import display
from fxdebug.render.picture import fitting, svg
from fxdebug.render.picture.run_graphviz import NoGraphviz
from fxdebug.render.viewer.html import to_html
from tests.render.builder import classifier

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="finds browsers the way Linux does")

SCRIPT = """
import sys
from fxdebug.render.display import show
from tests.render.builder import classifier
show(classifier())
assert "IPython" not in sys.modules
"""


@pytest.fixture
def show(tmp_path, request):
    """Show a report where one fake browser is installed. Gives the page's path and what was opened."""

    def show(installed, **environment):
        log, browser = tmp_path / "opened", tmp_path / installed
        browser.write_text(f'#!/bin/sh\nprintf %s "$1" > "{log}"\n')
        browser.chmod(0o755)
        kept = {k: v for k, v in os.environ.items() if k not in ("DISPLAY", "WAYLAND_DISPLAY", "BROWSER")}
        # The pipes close only once the browser, which inherits them, has ended too.
        done = subprocess.run(
            [sys.executable, "-c", SCRIPT],
            env=kept | {"PATH": str(tmp_path), "TMPDIR": str(tmp_path), "TERM": "xterm"} | environment,
            cwd=request.config.rootpath,
            capture_output=True,
            text=True,
        )
        assert done.returncode == 0, done.stderr
        path = Path(done.stdout.removeprefix("fxdebug: the viewer is at ").strip())
        return path, log.read_text() if log.exists() else None

    return show


def test_with_no_display_prints_the_path_and_opens_nothing(show):
    path, opened = show("xdg-open")
    assert path.read_text(encoding="utf-8") == to_html(classifier())
    assert opened is None


@pytest.mark.parametrize("environment", [{"DISPLAY": ":7"}, {"WAYLAND_DISPLAY": "w"}, {"BROWSER": "xdg-open"}])
def test_with_a_display_opens_the_browser(show, environment):
    path, opened = show("xdg-open", **environment)
    assert opened == path.as_uri()


@pytest.mark.parametrize("environment", [{}, {"DISPLAY": ":7"}, {"BROWSER": "w3m"}])
def test_never_starts_a_text_mode_browser(show, environment):
    path, opened = show("w3m", **environment)
    assert path.exists()
    assert opened is None


def test_failure_outside_a_notebook_shows_nothing(capsys):
    display.show_failure(classifier())
    assert capsys.readouterr() == ("", "")


def test_bundle_holds_the_picture_and_the_viewer():
    bundle = display.mimebundle(classifier())
    assert bundle["image/svg+xml"] == svg.to_svg(classifier())
    assert 'sandbox="allow-scripts"' in bundle["text/html"]
    assert "Classifier failed in head.fc" in bundle["text/plain"]


def test_bundle_without_graphviz_still_holds_the_viewer(monkeypatch):
    def missing(*_):
        raise NoGraphviz("not installed")

    monkeypatch.setattr(fitting, "lay_out", missing)
    bundle = display.mimebundle(classifier())
    assert set(bundle) == {"text/plain", "text/html"}
    assert bundle["text/html"].endswith("</iframe>")
