import pickle
import subprocess
import sys

import pytest

import fxdebug
from fxdebug import report as reporting
from fxdebug.report import as_report, remember
from tests.render.builder import classifier


def test_a_saved_report_loads_as_an_equal_one(tmp_path):
    report = as_report(classifier())
    assert fxdebug.load(report.save(str(tmp_path / "x.json"))) == report


def test_a_report_pickles():
    assert pickle.loads(pickle.dumps(as_report(classifier()))) == as_report(classifier())


def test_an_unknown_suffix_is_refused(tmp_path):
    with pytest.raises(ValueError, match="svg"):
        as_report(classifier()).save(tmp_path / "x.txt")


def test_the_repr_is_one_line():
    assert repr(as_report(classifier())) == "<Report: Classifier failed in head.fc (Linear), forward pass; 5 nodes>"


def test_the_last_report_is_the_one_remembered(monkeypatch):
    monkeypatch.setattr(reporting, "_last", None)
    assert fxdebug.last_report() is None
    remember(report := as_report(classifier()))
    assert fxdebug.last_report() is report


def test_pydot_gets_the_nested_modules_and_the_red_node():
    graph = as_report(classifier()).to_pydot()
    (head,) = graph.get_subgraphs()
    (fc,) = head.get_subgraphs()
    assert ["failed" in node.get("class") for node in fc.get_nodes()] == [False, True]
    assert len(graph.get_edges()) == 4


def test_loading_and_drawing_import_no_torch(tmp_path):
    as_report(classifier()).save(tmp_path / "x.json")
    program = "import sys, fxdebug; fxdebug.load('x.json').save('x.svg'); sys.exit('torch' in sys.modules)"
    subprocess.run([sys.executable, "-c", program], cwd=tmp_path, check=True)
    assert (tmp_path / "x.svg").exists()
