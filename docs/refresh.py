"""`make manual`: run the samples, and write their output and their pictures into the manual."""

import os
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from docs.transcripts import BLOCK, PROJECT, run_all
from tests.render.viewer.browser import launched

IMAGES = PROJECT / "docs" / "images"
# Each image, and the file that a page's commands leave for it.
LEFT_BY_PAGES = {
    "wrong_size.svg": "README/fxdebug-reports/Classifier.svg",
    "reviews.svg": "walk-through/fxdebug-reports/Sentiment.svg",
    "inplace_error.svg": "it-raises/fxdebug-reports/GatedUnit.svg",
    "nan_forward.svg": "it-yields-nan/fxdebug-reports/Summariser.svg",
    "diverging.svg": "it-diverges/fxdebug-reports/Sequential.svg",
    "not_learning.svg": "it-doesnt-learn/fxdebug-reports/Tagger.svg",
    "port.svg": "two-models-differ/Port.svg",
    "broken_pass.svg": "a-pass-broke-it/Block.svg",
}
# The images of samples whose output no page shows: the sample, and the file that it saves.
SAVED_BY_SAMPLES = {
    "float16_overflow.svg": ("float16_overflow.py", "Encoder.svg"),
    "nan_backward.svg": ("nan_backward.py", "Siamese.svg"),
    "probe-plot.png": ("probe_activations.py", "scaled-FW-step1-item0.png"),
}
VIEWER_IMAGE, VIEWER = "viewer.png", "walk-through/fxdebug-reports/Sentiment.html"


def rewrite(page: Path, transcripts: list[str]) -> None:
    remaining = iter(transcripts)

    def renewed(block: re.Match[str]) -> str:
        return f"```console\n{next(remaining)}```" if block[1] == "console" else block[0]

    page.write_text(BLOCK.sub(renewed, page.read_text("utf-8")), "utf-8")


def photograph(viewer: Path, image: Path) -> None:
    with launched() as browser:
        page = browser.new_page(viewport={"width": 1440, "height": 900}, reduced_motion="reduce")
        page.goto(viewer.as_uri(), wait_until="networkidle")
        page.screenshot(path=image)


def main(folder: Path) -> None:
    for page, transcripts in run_all(folder).items():
        rewrite(page, transcripts)
    for image, file in LEFT_BY_PAGES.items():
        picture = (folder / file).read_text("utf-8")
        (IMAGES / image).write_text(picture.replace(f"{PROJECT}{os.sep}", ""), "utf-8")  # from the tooltips' stacks
    for image, (sample, file) in SAVED_BY_SAMPLES.items():
        environment = os.environ | {"FXDEBUG_DIR": str(folder)}
        subprocess.run([sys.executable, f"samples/{sample}"], cwd=PROJECT, env=environment, check=True)
        shutil.copyfile(folder / file, IMAGES / image)
    photograph(folder / VIEWER, IMAGES / VIEWER_IMAGE)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        main(Path(temporary))
