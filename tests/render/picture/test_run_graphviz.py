import pytest

from fxdebug.render.picture import fitting, svg
from fxdebug.render.picture.run_graphviz import LayoutError
from tests.render.builder import classifier, tower
from tests.render.engines import install_dot, remove_graphviz
from tests.render.pictures import Picture

# Stands in for a layout that hangs on some graphs: it gives a stock picture with the count of edges otherwise.
PICKY = """
if {hangs}:
    time.sleep(600)
print('<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 9 9">', source.count("->"), 'edges', '</svg>')
"""


def test_with_no_graphviz_the_error_says_what_to_install(monkeypatch, tmp_path):
    remove_graphviz(monkeypatch, tmp_path)
    with pytest.raises(LayoutError, match="install Graphviz"):
        svg.to_svg(classifier())


def test_a_broken_system_dot_falls_back_on_the_wheel(monkeypatch, tmp_path):
    install_dot(monkeypatch, tmp_path, "print('<svg'); sys.exit(1)")
    assert Picture(svg.to_svg(classifier())).red is not None


def test_the_wheel_ignores_the_users_own_modules(monkeypatch, tmp_path):
    monkeypatch.setenv("PATH", str(tmp_path / "nowhere"))
    monkeypatch.chdir(tmp_path)
    (tmp_path / "threading.py").write_text("raise SystemExit(1)")
    assert Picture(svg.to_svg(classifier())).red is not None


def test_after_a_timeout_the_same_view_is_laid_out_in_a_hurry(monkeypatch, tmp_path):
    install_dot(monkeypatch, tmp_path, PICKY.format(hangs="'nslimit' not in source"))
    monkeypatch.setattr(fitting, "TIMEOUT", 3)
    assert " 4 edges" in svg.to_svg(classifier())


def test_after_two_timeouts_a_smaller_view_is_drawn_and_says_so(monkeypatch, tmp_path):
    install_dot(monkeypatch, tmp_path, PICKY.format(hangs="source.count('->') > 50"))
    monkeypatch.setattr(fitting, "TIMEOUT", 3)
    assert "too long to lay out, so this one is folded" in Picture(svg.to_svg(tower(30), full=True)).header
