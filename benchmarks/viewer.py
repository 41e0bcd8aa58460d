"""Time the HTML viewer: writing it, opening it, and using it. Run as `python -m benchmarks.viewer`."""

import statistics
import tempfile
import time
from pathlib import Path
from typing import Any

from fxdebug.render.viewer.html import to_html
from tests.render.builder import tower
from tests.render.viewer.browser import launched

NODES_PER_LAYER = 8

# Both give milliseconds, measured in the page up to the frame that shows the result.
_TIMED = """async (source) => {
    const frame = () => new Promise((done) => requestAnimationFrame(() => setTimeout(done)));
    const start = performance.now();
    const [kind, value] = source;
    const search = document.querySelector("#search");
    const press = new KeyboardEvent("keydown", {key: value, bubbles: true});
    if (kind === "key") document.body.dispatchEvent(press);
    if (kind === "click") document.querySelector(value).click();
    if (kind === "search") { search.value = value; search.dispatchEvent(new Event("input")); }
    await frame();
    return performance.now() - start;
}"""
_PANNING = """async () => {
    const times = [];
    for (let count = 0; count < 240; count++) {
        document.querySelector("#canvas").dispatchEvent(new WheelEvent("wheel", {deltaY: 40}));
        times.push(await new Promise(requestAnimationFrame));
    }
    return times.slice(1).map((time, index) => time - times[index]);
}"""


def write(nodes: int, path: Path) -> None:
    layers = nodes // NODES_PER_LAYER
    run, times = tower(layers, nan_in=layers // 2), []
    for _ in range(3):
        start = time.process_time()
        page = to_html(run)
        times.append(time.process_time() - start)
    path.write_text(page, encoding="utf-8")
    print(f"{len(run.nodes):,} nodes: written in {min(times):.2f} s, {path.stat().st_size / 1e6:.2f} MB")


def use(page: Any, path: Path) -> None:
    def timed(what: str, *source: str) -> None:
        print(f"  {what}: {page.evaluate(_TIMED, source):.0f} ms")

    start = time.perf_counter()
    page.goto(path.as_uri())
    page.locator(".node.failed").wait_for()
    print(f"  open: {1000 * (time.perf_counter() - start):.0f} ms")
    timed("fold a module", "key", "Backspace")
    timed("unfold it", "key", "Enter")
    timed("search", "search", "log_1")
    timed("go to a match inside folds", "key", ".")
    page.keyboard.press("Escape")
    page.keyboard.press("Escape")
    timed("unfold everything", "click", "#panel .buttons button")
    page.keyboard.press("f")
    frames = sorted(page.evaluate(_PANNING))
    slow = frames[len(frames) * 95 // 100]
    print(f"  a frame of panning, all unfolded: median {statistics.median(frames):.0f} ms, p95 {slow:.0f} ms")
    timed("fold a module, all unfolded", "key", "Backspace")


def main() -> None:
    with tempfile.TemporaryDirectory() as folder, launched() as browser:
        for nodes in (5_000, 20_000, 100_000):
            path = Path(folder, f"{nodes}.html")
            write(nodes, path)
            page = browser.new_page(viewport={"width": 1400, "height": 900})
            use(page, path)
            page.close()


if __name__ == "__main__":
    main()
