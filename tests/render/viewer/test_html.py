"""The viewer's file, without a browser."""

import json
import re
import subprocess
import sys
from dataclasses import replace

import pytest

from fxdebug.render.view.build import views
from fxdebug.render.viewer.html import html_of, to_html
from fxdebug.schema.data import Frame
from tests.render.builder import Builder, classifier, tower, unrolled


def data_of(page):
    return json.loads(re.search(r'type="application/json">(.*?)</script>', page, re.DOTALL)[1])


def test_same_run_gives_same_bytes_in_another_process_without_torch_or_graphviz(request):
    script = """
import sys
sys.modules.update(torch=None, graphviz=None, pygraphviz=None, pydot=None)
from fxdebug.render.viewer.html import html_of, to_html
from fxdebug.render.view.build import views
from tests.render.builder import tower
sys.stdout.buffer.write(to_html(tower(6, nan_in=2)).encode())
"""
    done = subprocess.run([sys.executable, "-c", script], cwd=request.config.rootpath, capture_output=True)
    assert done.stdout == to_html(tower(6, nan_in=2)).encode(), done.stderr


def test_policy_allows_only_the_pages_own_scripts():
    policy = re.search(r'"Content-Security-Policy" content="([^"]*)"', to_html(classifier()))[1]
    assert policy.startswith("default-src 'none';")
    assert not re.search(r"unsafe|http|\*|'self'", policy)


def test_layout_library_travels_with_its_licence():
    page = to_html(classifier())
    assert "Chris Pettitt" in page
    assert "Permission is hereby granted" in page


def test_size_grows_with_the_node_count_and_no_faster():
    fixed, small, large = (len(to_html(unrolled(steps))) for steps in (1, 500, 5000))
    assert fixed < 160_000
    assert large - fixed < 11 * (small - fixed)
    assert large - fixed < 150 * len(unrolled(5000).nodes)


def test_equal_frames_and_tensors_are_stored_once():
    net = Builder()
    x = net.input()
    for _ in range(200):
        x = net.add("relu", x, stack=(Frame("net.py", 3, "forward", "x = only_once(x)"),))
    page = to_html(net.run())
    assert page.count("only_once") == 1
    assert len(data_of(page)["tensors"]) == 1


def test_text_cannot_close_the_script_or_spoil_the_encoding():
    odd = "</script><!--\x00\ud800\u202e$data"
    page = to_html(replace(classifier(), name=odd))
    assert page.count("</script>") == to_html(classifier()).count("</script>")
    assert data_of(page.encode().decode())["heading"]["headline"].startswith(
        r"</script><!--\x00\ud800\u202e$data failed"
    )


def test_unknown_module_to_focus_on_is_refused():
    with pytest.raises(ValueError, match="no module 'nowhere'"):
        to_html(tower(2), focus="nowhere")


def test_every_module_can_fold_even_where_the_picture_dissolves_some():
    run = tower(12, nan_in=1)
    run = replace(run, failure=replace(run.failure, related=("log_4", "log_7", "log_10")))
    *_, tightest = views(run)
    data = data_of(html_of(tightest))
    shown = {data["modules"][row[2]["module"]][0] for row in data["items"] if "module" in dict(*row[2:])}
    assert shown == {module.path for module in run.modules} - {"layers"}
