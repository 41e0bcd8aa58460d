import dataclasses
import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

import fxdebug
from fxdebug.schema import codec
from tests.support import STORED, red

SAMPLE = STORED / "report-v1.json"
TEXT = SAMPLE.read_text(encoding="utf-8")


def load(tmp_path, content):
    path = tmp_path / "report.json"
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return fxdebug.load(path)


def edited(change):
    data = json.loads(TEXT)
    change(data)
    return json.dumps(data)


def test_a_report_of_format_1_opens_whole():
    report = fxdebug.load(SAMPLE)
    assert (report.name, report.failure.phase, red(report).name) == ("Siamese", "backward", "distance")
    assert red(report).stack[-1].code == "distance = gap.square().sum(-1).sqrt()"
    assert json.loads(codec.dumps(report)) == json.loads(TEXT) | {"version": 3, "training_step": None}


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"ranges": {"values": {"distance": [1]}}}, "range of 'distance' is not two finite numbers"),
        ({"ranges": {"values": {}, "gradients": {"gap": [0, "inf"]}}}, "range of 'gap' is not two finite numbers"),
        ({"parts": [{"kind": "loss", "nodes": ["nowhere"]}]}, "names a node 'nowhere'"),
        ({"mistake": {"rule": "", "symptom": "", "weights": [{"name": "w", "state": "stuck", "node": "w"}]}}, "'w'"),
    ],
)
def test_damaged_ranges_and_parts_are_refused(tmp_path, fields, cause):
    with pytest.raises(codec.ReportError, match=cause):
        load(tmp_path, edited(lambda data: data.update(fields)))


def test_a_report_of_format_2_opens_whole():
    path = SAMPLE.with_name("report-v2.json")
    report = fxdebug.load(path)
    assert report.history.onset < report.training_step == report.history.steps[-1]
    assert report.history.series["loss"][-1] == "inf" and report.history.series["lr"][0] == 0.01
    assert json.loads(codec.dumps(report)) == json.loads(path.read_text(encoding="utf-8")) | {"version": 3}


def test_a_report_of_format_3_opens_whole():
    path = SAMPLE.with_name("report-v3.json")
    report = fxdebug.load(path)
    assert (report.failure.kind, report.mistake.rule, red(report).function) == ("mistake", "no-gradient", "detach")
    assert [weight.state for weight in report.mistake.weights] == ["frozen", *["cut_off"] * 4, *["learning"] * 2]
    assert json.loads(codec.dumps(report)) == json.loads(path.read_text(encoding="utf-8"))


@pytest.mark.parametrize(("curve", "cause"), [([1], "one number per step"), (["high", 1], "should be a number")])
def test_a_damaged_history_is_refused(tmp_path, curve, cause):
    history = {"steps": [1, 2], "series": {"loss": curve}, "onset": None}
    with pytest.raises(ValueError, match=cause):
        load(tmp_path, edited(lambda data: data.update(history=history)))


def test_the_promised_fields_are_written_even_when_empty():
    data = json.loads(codec.dumps(dataclasses.replace(fxdebug.load(SAMPLE), failure=None)))
    assert (data["format"], data["version"], data["failure"]) == ("fxdebug-report", 3, None)
    first = data["nodes"][0]
    assert (first["module"], first["inputs"], first["outputs"][0]["flag"]) == ("", [], None)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-le", "utf-16-be"])
def test_a_report_as_windows_saves_it_loads(tmp_path, encoding):
    assert load(tmp_path, TEXT.replace("\n", "\r\n").encode(encoding)) == fxdebug.load(SAMPLE)


def test_fields_of_a_later_release_are_passed_over(tmp_path):
    assert load(tmp_path, edited(lambda data: data["nodes"][0].update(later=1))) == fxdebug.load(SAMPLE)


@given(st.text(st.characters(exclude_categories=()), max_size=1), st.text())
def test_any_text_survives(tmp_path_factory, odd, text):
    report = dataclasses.replace(fxdebug.load(SAMPLE), name=f"{text}\\{odd}")
    assert load(tmp_path_factory.mktemp("text"), codec.dumps(report)) == report


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("", "is empty"),
        (TEXT[:500], "truncated"),
        (TEXT.encode("utf-16")[:501], "truncated"),
        ('{"name": "é'.encode()[:-1], "unexpected end of data"),
        ("<svg/>", "isn't JSON"),
        (b"\x89PNG\r\n\x1a\n\xff\xfe", "isn't UTF-8"),
        ('{"name": "mine"}', "not an fxdebug report"),
        ("[" * 100_000, "nested deeper"),
        (edited(lambda data: data.update(version=4)), "format version 4, newer"),
        (edited(lambda data: data.update(step=float("nan"))), "bare NaN"),
        (edited(lambda data: data["nodes"][2].pop("op")), r"nodes\[2\].op is missing"),
        (edited(lambda data: data["nodes"][0]["outputs"][0].update(shape=["2"])), r"shape\[0\] should be a whole"),
        (edited(lambda data: data["nodes"][0].update(args=json.loads("[" * 99 + "]" * 99))), "nested deeper"),
        (edited(lambda data: data["nodes"].reverse()), "is no earlier node"),
        (edited(lambda data: data["nodes"].insert(0, data["nodes"][0])), "two nodes are named"),
        (edited(lambda data: data["failure"].update(node="gone")), "'gone' that it doesn't hold"),
    ],
    ids=lambda value: value if isinstance(value, str) and len(value) < 30 else "",
)
def test_a_bad_file_gets_one_line_that_names_the_cause(tmp_path, content, cause):
    with pytest.raises(ValueError, match=rf"^\S*report.json: [^\n]*{cause}[^\n]*$"):
        load(tmp_path, content)


def test_a_missing_file_and_one_past_the_size_limit(tmp_path):
    with pytest.raises(ValueError, match="no such file"):
        fxdebug.load(tmp_path / "huge.json")
    with (tmp_path / "huge.json").open("wb") as file:
        file.truncate(codec.MAX_BYTES + 1)
    with pytest.raises(ValueError, match="limit of 1,024 MiB"):
        fxdebug.load(tmp_path / "huge.json")
