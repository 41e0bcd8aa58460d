import io
from dataclasses import replace
from pathlib import Path

from fxdebug.render.terminal import headline, print_summary, summary_text
from fxdebug.schema.data import BadValues, Frame, Lint
from tests.render.builder import Builder, classifier, tower

SAVED = [Path("fxdebug-reports") / f"Classifier.{suffix}" for suffix in ("svg", "html", "dot", "json")]


class Terminal(io.StringIO):
    def isatty(self):
        return True


def changed(run, **fields):
    return replace(run, failure=replace(run.failure, **fields))


def test_the_summary_of_a_shape_error():
    assert summary_text(classifier(), SAVED).splitlines() == [
        "fxdebug: Classifier failed in head.fc (Linear), forward pass",
        "",
        "  net.py:31 in forward",
        "    31 │ return self.fc(features)",
        "       │        ^^^^^^^^^^^^^^^^^",
        "  RuntimeError: mat1 and mat2 shapes cannot be multiplied (8x1568 and 784x10)",
        "",
        "  cause   head.fc expects 784 features and got 1568 = 32·7·7",
        "",
        "  input   features        f32[8,1568]   from flatten of f32[8,32,7,7], net.py:12",
        "  weight  head.fc.weight  f32[10,784]",
        "",
        "  saved fxdebug-reports/Classifier.svg (.html, .dot, .json)",
    ]


def test_a_nan_summary_gives_the_values_the_other_suspects_and_the_limits():
    bad = BadValues(3, 16, ((0, 2),), "log(-0.37) = nan")
    run = changed(tower(2, nan_in=1), bad_values=bad, related=("mask",), candidates=("log",), notes=("a limit",))
    lines = [" ".join(line.split()) for line in summary_text(run).splitlines()]
    assert lines[0] == "fxdebug: Tower failed with NaN in layers.1.mlp (MLP), forward pass"
    assert lines[-4:] == [
        "related mask f32[2,8] passed in",
        "or from log f32[2,8] in layers.0.mlp, from log of f32[2,8], net.py:18",
        "values 3 of 16 values are not finite, at [0,2], …: log(-0.37) = nan",
        "note a limit",
    ]


def test_rank_and_step_are_named():
    assert "forward pass (rank 1 of 4, call 12)" in summary_text(replace(classifier(), rank=1, world_size=4, step=12))


def test_a_healthy_run_lists_its_lints():
    text = summary_text(replace(tower(1), lints=(Lint("dead", "log", "its result is never used"),)))
    assert "ran without a failure" in text
    assert "warning  its result is never used  net.py:18" in text


def test_an_unknown_node_is_admitted():
    run = changed(classifier(), node=None)
    assert headline(run) == "Classifier failed in the forward pass, at an unknown node"
    assert "mat1 and mat2" in summary_text(run)


def test_a_failure_in_a_library_also_shows_the_users_own_line():
    net = Builder()
    stack = (
        Frame("train.py", 5, "step", "model(x)"),
        *(Frame(f"lib/{n}.py", 9, "forward", "f(x)") for n in "ab"),
    )
    net.add("view", net.input(), stack=stack)
    places = [line.split()[0] for line in summary_text(net.raised()).splitlines() if ".py:" in line]
    assert places == ["train.py:5", "lib/b.py:9"]


def test_carets_line_up_under_wide_characters():
    net = Builder()
    net.add("view", net.input(), stack=(Frame("net.py", 1, "f", "特征 = f(x)", (5, 9)),))
    assert "│        ^^^^\n" in summary_text(net.raised())


def test_colour_only_on_a_terminal(monkeypatch):
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setenv("FORCE_COLOR", "1")
    terminal, pipe = Terminal(), io.StringIO()
    print_summary(classifier(), file=terminal)
    print_summary(classifier(), file=pipe)
    assert "\x1b[" in terminal.getvalue()
    assert pipe.getvalue() == summary_text(classifier())


def test_a_narrow_terminal_does_not_break_the_path_or_the_message(monkeypatch):
    monkeypatch.setenv("COLUMNS", "30")
    terminal, path = Terminal(), Path("a folder " * 20) / "Net.svg"
    print_summary(classifier(), [path], terminal)
    assert str(path) in terminal.getvalue()
    assert classifier().failure.message in terminal.getvalue()


def test_a_terminal_gets_the_cause_wrapped_beside_its_margin_and_a_log_gets_it_whole(monkeypatch):
    monkeypatch.setenv("COLUMNS", "80")
    monkeypatch.setenv("TERM", "dumb")
    run = changed(classifier(), hints=(" ".join(["word"] * 30),))
    terminal = Terminal()
    print_summary(run, file=terminal)
    lines = [line for line in terminal.getvalue().splitlines() if "word" in line]
    assert [line.index("word") for line in lines] == [10] * 3 and max(map(len, lines)) <= 80
    assert run.failure.hints[0] in summary_text(run)


def test_an_ascii_stream_gets_a_readable_summary():
    stream = io.TextIOWrapper(io.BytesIO(), encoding="ascii")
    print_summary(replace(classifier(), name="Réseau"), file=stream)
    assert b"R\\xe9seau failed" in stream.buffer.getvalue()
    assert b"31 | return self.fc(features)" in stream.buffer.getvalue()


def test_the_default_stream_is_the_current_stderr(capsys):
    print_summary(classifier())
    assert capsys.readouterr() == ("", summary_text(classifier()))


def test_a_huge_message_and_many_operands_stay_on_one_screen():
    net = Builder()
    net.add("stack", *(net.input() for _ in range(500)))
    text = summary_text(net.raised("a line\n" * 500))
    assert len(text.splitlines()) < 30
    assert "488 more lines" in text
    assert "494 more" in text
