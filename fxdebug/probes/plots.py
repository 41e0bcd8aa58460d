"""Draw a probe's tensor as PNG files, with NaN and the infinities in colours of their own."""

import io
import math
import threading
from pathlib import Path

import numpy as np
import torch
from matplotlib.axes import Axes
from matplotlib.colors import Normalize, to_rgba
from matplotlib.figure import Figure  # not pyplot, whose backend and open figures are the user's
from matplotlib.patches import Patch
from matplotlib.ticker import MaxNLocator

from fxdebug.console import say
from fxdebug.files import create_first, file_stem, numbered
from fxdebug.probes.checkers import CHECKERS
from fxdebug.render.display import in_notebook
from fxdebug.safety.interrupts import holding
from fxdebug.safety.warning_places import ignoring_warnings
from fxdebug.tensors.arrays import has_values, short_form, to_array
from fxdebug.text import visible

MAX_ITEMS = 16  # images for one visit of one tensor
MAX_CELLS = 360  # along a side, so that each cell gets at least a pixel
MAX_POINTS = 4000

# In rising priority. None of the colours occurs in cividis, which draws the finite values.
SPECIALS = (
    ("-inf", "negative_inf", "#00ffff"),
    ("+inf", "positive_inf", "#ff00ff"),
    ("NaN", "nan", "#ff0000"),
)

_drawing = threading.RLock()  # matplotlib's fonts are shared


def plot(tensor: torch.Tensor, name: str, direction: str, step: int, folder: Path) -> None:
    """Save one picture, or from four dimensions up one for each batch item."""
    if not has_values(tensor):
        return
    values = to_array(tensor)
    if not values.size:
        return
    values = (np.abs(values) if tensor.is_complex() else values).astype(np.float64)
    finite = values[np.isfinite(values)]
    scale = Normalize(finite.min(), finite.max()) if finite.size else Normalize(0, 1)
    title = f"{visible(name)[:60]} {direction} {short_form(tensor)}, step {step}"
    if tensor.is_complex():
        title += ", magnitude"
    stem = f"{file_stem(name, 'probe')}-{direction}-step{step}"
    if values.ndim < 4:
        _publish(_picture(values, scale, title), folder, stem)
        return
    for item in _chosen_items(values):
        channels = values[item].reshape(-1, *values.shape[-2:])
        _publish(_picture(channels, scale, f"{title}, item {item}"), folder, f"{stem}-item{item}")
    if len(values) > MAX_ITEMS:
        say(f"  plotted {MAX_ITEMS} of {len(values)} batch items, non-finite ones first")


def _chosen_items(batch: np.ndarray) -> list[int]:
    healthy = np.isfinite(batch).reshape(len(batch), -1).all(axis=1)
    return sorted(np.argsort(healthy, kind="stable")[:MAX_ITEMS].tolist())


def _publish(png: bytes, folder: Path, stem: str) -> None:
    if in_notebook():
        from IPython.display import Image, display

        display(Image(png))
    folder.mkdir(parents=True, exist_ok=True)
    with create_first(numbered(folder, stem, ".png")) as (_, file):
        file.write(png)


def _picture(values: np.ndarray, scale: Normalize, title: str) -> bytes:
    with holding(_drawing), ignoring_warnings():  # of glyphs that the font lacks
        figure = Figure(figsize=(7, 3.5 if values.ndim < 2 else 5.5), layout="compressed")
        axes = figure.add_subplot()
        axes.set_title(title, parse_math=False, usetex=False, fontsize=11)
        axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
        if values.ndim < 2:
            _draw_line(axes, values.reshape(-1))
        else:
            _draw_cells(figure, axes, values, scale)
        counts = [(word, int(CHECKERS[check](values).sum()), colour) for word, check, colour in SPECIALS]
        if keys := [Patch(color=colour, label=f"{n:,} {word}") for word, n, colour in reversed(counts) if n]:
            figure.legend(handles=keys, loc="outside lower center", ncols=3, frameon=False)
        png = io.BytesIO()
        figure.savefig(png, format="png", dpi=100)
    return png.getvalue()


def _draw_line(axes: Axes, values: np.ndarray) -> None:
    axes.plot(np.where(np.isfinite(values), values, np.nan), marker="." if len(values) <= 200 else "", lw=1)
    for _, check, colour in SPECIALS:
        places = np.flatnonzero(CHECKERS[check](values))
        _, distinct = np.unique(places * MAX_POINTS // len(values), return_index=True)
        axes.vlines(places[distinct], 0, 1, colors=colour, lw=2, transform=axes.get_xaxis_transform())
    margin = max(0.5, len(values) / 50)
    axes.set(xlabel="index", xlim=(-margin, len(values) - 1 + margin))


def _draw_cells(figure: Figure, axes: Axes, values: np.ndarray, scale: Normalize) -> None:
    if values.ndim == 3:
        grid, columns = _tile(values)
        axes.set(xticks=[], yticks=[], xlabel=f"{len(values)} slices in reading order, {columns} to a row")
    else:
        grid = np.ma.masked_array(values, False)
        axes.yaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    height, width = grid.shape
    extent = (-0.5, width - 0.5, height - 0.5, -0.5)
    has_square_cells = values.ndim == 3 and 1 / 3 < height / width < 3
    block = (math.ceil(height / MAX_CELLS), math.ceil(width / MAX_CELLS))
    # Thinning may drop a finite value, but never a lone NaN: those go on top, a block at a time.
    thinned = grid[:: block[0], :: block[1]]
    marks = np.zeros((*thinned.shape, 4))
    for _, check, colour in SPECIALS:
        rows, cells = np.nonzero(CHECKERS[check](grid.filled(0)))
        marks[rows // block[0], cells // block[1]] = to_rgba(colour)
    image = axes.imshow(thinned, "cividis", scale, extent=extent, interpolation="nearest", origin="upper")
    axes.imshow(marks, extent=extent, interpolation="nearest", origin="upper", aspect=1 if has_square_cells else "auto")
    axes.set_frame_on(False)  # it would cover the outermost cells
    figure.colorbar(image, ax=axes)


def _tile(slices: np.ndarray) -> tuple[np.ma.MaskedArray, int]:
    """Lay the slices out in a near-square grid with masked gaps, and say how many make a row."""
    count, height, width = slices.shape
    columns = min(count, math.ceil(math.sqrt(count * (height + 1) / (width + 1))))
    rows = math.ceil(count / columns)
    cells = np.ma.masked_array(np.zeros((rows * columns, height + 1, width + 1)), True)
    cells[:count, :height, :width] = slices
    grid = cells.reshape(rows, columns, height + 1, width + 1).swapaxes(1, 2)
    return grid.reshape(rows * (height + 1), -1)[:-1, :-1], columns
