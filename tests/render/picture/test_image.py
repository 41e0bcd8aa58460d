"""PNG and PDF hold the same page as the SVG."""

import io
import shutil
import subprocess

import numpy as np
import pytest
from matplotlib.image import imread

from fxdebug.render.picture import style
from fxdebug.render.picture.image import to_image
from fxdebug.render.picture.svg import to_svg
from tests.render.engines import engine  # noqa: F401
from tests.render.mistakes import detached
from tests.render.pictures import SVG, Picture, numbers_in

PDFTOPPM = shutil.which("pdftoppm")


def pixels_of(run, format):
    """The picture at twice the SVG's size."""
    data = to_image(run, format)
    if format == "pdf":
        if PDFTOPPM is None:
            pytest.skip("reading a PDF back needs pdftoppm")
        data = subprocess.run([PDFTOPPM, "-png", "-r", "144"], input=data, capture_output=True, check=True).stdout
    return np.rint(imread(io.BytesIO(data))[..., :3] * 255)


def has_colour(pixels, colour):
    return (abs(pixels - list(bytes.fromhex(colour[1:]))).max(-1) < 24).any()


@pytest.mark.usefixtures("engine")
@pytest.mark.parametrize("format", ["png", "pdf"])
def test_the_curve_the_text_and_the_red_node_lie_where_the_svg_has_them(format):
    picture, pixels = Picture(to_svg(detached())), pixels_of(detached(), format)
    assert pixels.shape[1] == 2 * int(picture.root.get("width"))

    def around(x, y, reach):
        return pixels[round(2 * y) - reach : round(2 * y) + reach, round(2 * x) - reach : round(2 * x) + reach]

    (curve,) = (line for line in picture.root.iter(f"{SVG}polyline") if line.get("stroke") == style.BLUE)
    points = np.reshape(numbers_in(curve.get("points")), (-1, 2))
    assert all(has_colour(around(x, y, 3), style.BLUE) for x, y in points[:-3])  # the end's mark covers the last
    word = picture.having("try")[0].find(f"{SVG}text")
    assert has_colour(around(float(word.get("x")) + 6, float(word.get("y")) - 5, 10), style.GREEN)
    assert has_colour(around(*(picture.red_corner() - np.array([8, 20])), 2), style.RED)
