"""A report quotes the code that ran, whatever has become of its file."""

import ast
import linecache

import pytest
import torch

import fxdebug
from tests.support import red

NET = """\
import torch


def net(x, floor=9):
    shifted = x - floor
    logs = (shifted * 2).log()
    return logs + 1


def other(x):
    return x
"""
AS_IT_RAN = "logs = (shifted * 2).log()"


@pytest.fixture
def file(tmp_path):
    return tmp_path / "net.py"


def load(file, text=NET, rewrite=lambda tree: tree):
    file.write_text(text)
    names = {}
    exec(compile(rewrite(ast.parse(text)), str(file), "exec"), names)
    return names["net"]


def failure(net):
    """The red node's line, its quote and its name, and the notes."""
    report = fxdebug.record(net, (torch.ones(2),))
    node = red(report)
    return node.stack[-1].line, node.stack[-1].code, node.label, " ".join(report.failure.notes)


@pytest.mark.parametrize("is_known", [False, True])
@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("    shifted =", "    x = x.float()\n    shifted ="),
        (".log()", ".exp()"),
        ("logs", "gols"),
        ("* 2", "* 3"),
        ("* 2", "/ 2"),
        ("(shifted * 2).log()", "(shifted * 2)"),
        ("    logs =", "    # logs ="),
        ("    logs =", "    logs = = "),
        (NET, ""),
    ],
)
def test_an_edited_line_is_neither_quoted_nor_named(file, old, new, is_known):
    net = load(file)
    if is_known:
        assert failure(net) == (6, AS_IT_RAN, "logs", "")
        linecache.clearcache()
    file.write_text(NET.replace(old, new))
    line, quote, label, notes = failure(net)
    assert (line, quote, label) == (6, "", "")
    assert "net.py has changed since it was loaded" in notes


def test_generated_code_that_borrows_an_old_files_name_is_not_taken_for_an_edit():
    names = {}
    exec(compile(NET, ast.__file__, "exec"), names)
    assert failure(names["net"]) == (6, "", "", "")


def test_a_call_over_several_lines_knows_its_last(file):
    net = load(file, NET.replace("(shifted * 2).log()", "torch.log(\n        shifted * 2,\n    )"))
    nodes = fxdebug.record(net, (torch.ones(2),)).nodes
    assert [(node.stack[-1].line, node.stack[-1].last_line) for node in nodes[2:4]] == [(7, 0), (6, 8)]


def test_a_deleted_file_is_said_to_be_gone(file):
    net = load(file)
    file.unlink()
    line, quote, _, notes = failure(net)
    assert (line, quote) == (6, "")
    assert "net.py is no longer there" in notes


def test_the_text_that_python_still_remembers_is_quoted(file):
    net = load(file)
    linecache.getlines(str(file))
    file.write_text(NET.replace(".log()", ".sqrt()"))
    assert failure(net)[:3] == (6, AS_IT_RAN, "logs")
    assert "has changed" in failure(net)[3]


def test_a_file_that_was_loaded_again_is_quoted_anew(file):
    failure(load(file))
    linecache.getlines(str(file))
    assert failure(load(file, NET.replace(".log()", ".sqrt()"))) == (6, "logs = (shifted * 2).sqrt()", "logs", "")


def test_an_edit_further_down_changes_nothing(file):
    net = load(file)
    file.write_text(NET.replace("return x", "y = x + 1\n    return y"))
    assert failure(net) == (6, AS_IT_RAN, "logs", "")


@pytest.mark.parametrize("top", ["import os\nimport sys\nimport torch\n", ""])
def test_a_function_that_has_only_moved_is_still_quoted(file, top):
    net = load(file)
    file.write_text(NET.replace("import torch\n", top))
    assert failure(net)[:3] == (6, AS_IT_RAN, "logs")
    assert failure(net)[3].endswith("has changed since it was loaded. Line numbers are those of the code that ran.")
    entry = fxdebug.last_report().nodes[0].stack[-1]
    assert (entry.line, entry.code) == (4, "def net(x, floor=9):")


def test_no_frame_shows_a_line_that_never_ran(file):
    net = load(file)
    file.write_text(NET.replace("floor=9", "floor=9, scale=1").replace("x - floor", "x - scale"))
    quotes = {frame.code for node in fxdebug.record(net, (torch.ones(2),)).nodes for frame in node.stack}
    assert quotes == {"", AS_IT_RAN, "return logs + 1"}
    assert "scale" not in "".join(node.stack_trace or "" for node in fxdebug.trace(net, (torch.ones(2),)).graph.nodes)


def test_a_failed_statement_is_not_explained_from_another(file):
    text = "def net(x):\n    rows, columns = x.shape\n"
    net = load(file, text)
    assert red(fxdebug.record(net, (torch.ones(2),))).facts["names"] == 2
    file.write_text(text.replace("rows,", "batch, rows,"))
    linecache.clearcache()
    assert "names" not in red(fxdebug.record(net, (torch.ones(2),))).facts


def with_type_checks(tree):
    """As an import hook does it: a decorator on each function, and a check of each argument and result."""
    function = tree.body[1]
    function.decorator_list.append(ast.copy_location(ast.parse("lambda f: f", mode="eval").body, function))
    function.body.insert(0, ast.Expr(ast.Call(ast.Name("id", ast.Load()), [ast.Name("x", ast.Load())], [])))
    assignment = function.body[2]
    assignment.value = ast.Subscript(ast.List([assignment.value], ast.Load()), ast.Constant(0), ast.Load())
    return ast.fix_missing_locations(tree)


def test_code_that_was_rewritten_on_import_is_not_taken_for_edited(file):
    net = load(file, rewrite=with_type_checks)
    _, quote, _, notes = failure(net)
    assert (quote, notes) == (AS_IT_RAN, "")
    file.write_text(NET.replace(".log()", ".exp()"))
    assert failure(net)[1] == ""


def test_an_assert_that_pytest_rewrote_is_quoted_until_it_is_edited(file):
    def net(x):
        assert x.sum() > 2 * 3 or x.numel() == -1 or x.shape in [
            (1, 2),
        ]  # fmt: skip

    _, quote, _, notes = failure(net)
    assert (quote[:22], notes) == ("assert x.sum() > 2 * 3", "")
    net.__code__ = net.__code__.replace(co_filename=str(file))
    text = "".join(linecache.getlines(__file__))
    for edited, is_quoted in [(text, True), (text.replace("x.sum() > 2", "x.max() > 2"), False)]:
        file.write_text(edited)
        linecache.clearcache()
        assert bool(failure(net)[1]) == is_quoted


def test_a_notebooks_cell_is_quoted_though_it_has_no_file(file, monkeypatch):
    net = load(file)
    file.unlink()
    monkeypatch.setitem(linecache.cache, str(file), (len(NET), None, NET.splitlines(keepends=True), str(file)))
    assert failure(net) == (6, AS_IT_RAN, "logs", "")


def test_code_from_a_string_gets_no_note():
    names = {}
    exec(NET, names)
    assert failure(names["net"]) == (6, "", "", "")
