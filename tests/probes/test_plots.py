import sys

import matplotlib.image
import pytest
import torch

import fxdebug
from fxdebug import Probe
from fxdebug.probes import plots
from fxdebug.safety import faults

NAN, INF = float("nan"), float("inf")
RED, MAGENTA, CYAN = (255, 0, 0), (255, 0, 255), (0, 255, 255)


def names(folder):
    return sorted(path.name for path in folder.iterdir())


def shows(path, colour):
    """Whether the colour occurs above the legend."""
    pixels = (matplotlib.image.imread(path)[:-45, :, :3] * 255).round()
    return bool((pixels == colour).all(axis=-1).any())


def test_an_image_per_batch_item_forward_and_backward(reports):
    Probe("conv", plot=True)(torch.rand(2, 3, 4, 4, requires_grad=True)).sum().backward()
    assert names(reports) == [f"conv-{way}-step1-item{n}.png" for way in ("BW", "FW") for n in (0, 1)]
    assert not any(shows(path, colour) for path in reports.iterdir() for colour in (RED, MAGENTA, CYAN))


def test_an_image_per_element_of_a_container_whatever_its_rank(reports):
    odd = [
        torch.tensor(1),
        torch.full((2, 2), NAN),
        torch.ones(2, 2, 2).bool(),
        torch.ones(1, 2, 2, 2, 2) * 1j,
    ]
    Probe("p", plot=True)([*odd, torch.empty(0), None])
    assert names(reports) == [*(f"p_{n}-FW-step1.png" for n in range(3)), "p_3-FW-step1-item0.png"]


@pytest.mark.parametrize("shape", [(50_000,), (1500, 1100), (1, 40, 64, 64)])
def test_a_lone_nan_or_infinity_shows_in_its_own_colour_however_large_the_tensor(shape, reports):
    tensor = torch.rand(shape)
    tensor.view(-1)[[1, tensor.numel() // 2 + 7, -2]] = torch.tensor([NAN, INF, -INF])
    Probe("p", plot=True)(tensor)
    [path] = reports.iterdir()
    assert all(shows(path, colour) for colour in (RED, MAGENTA, CYAN))


def test_of_a_large_batch_the_non_finite_items_are_drawn(reports, monkeypatch, capsys):
    monkeypatch.setattr(plots, "MAX_ITEMS", 2)
    batch = torch.zeros(5, 1, 2, 2)
    batch[3, 0, 0, 0] = NAN
    Probe("p", plot=True)(batch)
    assert names(reports) == ["p-FW-step1-item0.png", "p-FW-step1-item3.png"]
    assert "plotted 2 of 5 batch items" in capsys.readouterr().out


@pytest.mark.filterwarnings("error")
def test_a_name_stays_text_and_overwrites_nothing(reports):
    for _ in range(2):
        Probe("../$\\frac{$ 层", plot=True)(torch.ones(2))
    assert names(reports) == ["frac_层-FW-step1-2.png", "frac_层-FW-step1.png"]


def test_plots_follow_the_running_checks_folder_into_the_backward(tmp_path):
    model = fxdebug.checked(Probe("p", plot=True), out_dir=tmp_path / "own")
    model(torch.ones(2, requires_grad=True)).sum().backward()
    assert names(tmp_path / "own") == ["p-BW-step1.png", "p-FW-step1.png"]


def test_without_matplotlib_one_warning_says_how_to_install_it(monkeypatch, capsys):
    monkeypatch.delitem(sys.modules, "fxdebug.probes.plots")
    monkeypatch.setitem(sys.modules, "matplotlib.axes", None)
    with pytest.warns(RuntimeWarning, match="pip install matplotlib") as caught:
        Probe("p", plot=True)(torch.ones(2, requires_grad=True)).sum().backward()
    assert len(caught) == 1 and "p BW" in capsys.readouterr().out


def test_a_folder_that_cannot_be_made_costs_a_warning(reports, monkeypatch):
    monkeypatch.setattr(faults, "strict", False)
    monkeypatch.setattr(faults, "_warned", set())
    reports.write_text("in the way")
    with pytest.warns(RuntimeWarning, match="could not plot"):
        assert Probe("p", plot=True)(torch.ones(1)) == 1


def test_in_a_notebook_the_plot_is_in_the_cell():
    nbclient, nbformat = pytest.importorskip("nbclient"), pytest.importorskip("nbformat")
    cell = nbformat.v4.new_code_cell("import torch, fxdebug\n_ = fxdebug.Probe('p', plot=True)(torch.eye(3))")
    nbclient.execute(nbformat.v4.new_notebook(cells=[cell]), timeout=300)
    assert ["image/png" in output.get("data", {}) for output in cell.outputs].count(True) == 1
