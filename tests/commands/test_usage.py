import subprocess
import sys
from importlib import metadata

import pytest


def test_version(command, capsys):
    with pytest.raises(SystemExit, match="0"):
        command("--version")
    assert capsys.readouterr().out == f"fxdebug {metadata.version('fxdebug')}\n"


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ((), "required: COMMAND"),
        (("draw",), "invalid choice: 'draw'"),
        (("show",), "required: REPORT"),
        (("show", "a", "--colour\n"), "unrecognized arguments: --colour\\n"),
        (("render", "a.json", "--depth", "-1"), "--depth: '-1' is not a whole number"),
    ],
)
def test_bad_usage_gets_one_line(words, cause, command):
    assert command(*words).refused(cause)


def test_rendering_and_showing_a_saved_report_import_no_torch(save_report, python):
    save_report("Net.json")
    outcome = python(
        "-c",
        "import sys; from fxdebug.cli import main\n"
        "for words in 'render Net.json', 'render Net.json -o x.html', 'show Net.json', 'show .':\n"
        "    assert main(words.split()) == 0\n"
        "assert not {'torch', 'numpy'} & set(sys.modules)",
    )
    assert outcome.status == 0, outcome.err


def test_a_reader_that_has_seen_enough_causes_no_traceback(save_report):
    words = [sys.executable, "-m", "fxdebug", "show", save_report("Net.json")]
    with subprocess.Popen(words, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as child:
        child.stdout.close()
        assert child.stderr.read() == b""
