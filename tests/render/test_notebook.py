"""Reports in a real Jupyter notebook."""

import json
import sys

import pytest

nbclient = pytest.importorskip("nbclient")
nbformat = pytest.importorskip("nbformat")

CELLS = {
    "setup": "import torch, fxdebug\nmodel = torch.nn.Sequential(torch.nn.Linear(4, 3), torch.nn.ReLU())",
    "show": "fxdebug.record(model, (torch.ones(2, 4),)).show()",
    "bare": "fxdebug.record(model, (torch.ones(2, 4),))",
    "healthy": "fxdebug.checked(model)(torch.ones(2, 4));",
    "failure": "model(torch.ones(2, 5))",
}


@pytest.fixture
def outputs(tmp_path, monkeypatch):
    """Each cell's outputs, from a kernel on this interpreter."""
    kernel = tmp_path / "kernels" / "this"
    kernel.mkdir(parents=True)
    command = [sys.executable, "-m", "ipykernel_launcher", "-f", "{connection_file}"]
    (kernel / "kernel.json").write_text(json.dumps({"argv": command, "display_name": "", "language": "python"}))
    for name in ("JUPYTER_PATH", "JUPYTER_RUNTIME_DIR", "IPYTHONDIR"):
        monkeypatch.setenv(name, str(tmp_path))
    notebook = nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell(code) for code in CELLS.values()])
    nbclient.NotebookClient(notebook, kernel_name="this", allow_errors=True, timeout=300).execute()
    return {name: cell.outputs for name, cell in zip(CELLS, notebook.cells, strict=True)}


def picture(outputs):
    (data,) = [output.data for output in outputs if "data" in output]
    assert "<iframe" in data["text/html"]
    return data["image/svg+xml"]


def test_picture_appears_in_the_cell(outputs):
    assert "Sequential ran without a failure" in picture(outputs["show"])
    assert "Sequential ran without a failure" in picture(outputs["bare"])
    assert outputs["healthy"] == []
    assert 'class="node failed' in picture(outputs["failure"])
    assert outputs["failure"][-1].ename == "RuntimeError"
