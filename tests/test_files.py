import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

from fxdebug.files import file_stem


@given(st.text(st.characters(exclude_categories=()), max_size=300) | st.text("./\\: a-", max_size=8))
def test_any_name_gives_a_plain_file_name(name):
    stem = file_stem(name)
    assert 0 < len(stem.encode()) <= 121
    assert not re.search(r'^[.-]|\.\.|[/\\:*?"<>|\s\x00-\x1f]', stem)


@pytest.mark.parametrize(
    ("name", "stem"),
    [
        ("Net", "Net"),
        ("_Net", "_Net"),
        ("v1.2", "v1.2"),
        ("模型", "模型"),
        ("<lambda>", "lambda"),
        ("con", "_con"),
    ],
)
def test_ordinary_names_are_kept(name, stem):
    assert file_stem(name) == stem
