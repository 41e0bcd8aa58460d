"""Put a report in front of the user: in the notebook cell, or in the browser."""

import base64
import contextlib
import html
import importlib
import os
import sys
import tempfile
import webbrowser
from pathlib import Path
from typing import Any

from fxdebug.console import say
from fxdebug.files import file_stem
from fxdebug.render import wording
from fxdebug.safety import faults
from fxdebug.schema.data import Run

# `webbrowser` falls back on these, and each would take over the terminal.
_TEXT_BROWSERS = frozenset({"www-browser", "links", "links2", "elinks", "lynx", "w3m"})
_FRAME_STYLE = "width:100%;height:680px;border:1px solid #8884;border-radius:8px;box-sizing:border-box"


def in_notebook() -> bool:
    """Whether this process is a Jupyter kernel. IPython is never imported just to ask."""
    get_ipython = getattr(sys.modules.get("IPython"), "get_ipython", None)
    return get_ipython is not None and getattr(get_ipython(), "kernel", None) is not None


def show(run: Run) -> None:
    """Show the viewer in the notebook cell. Elsewhere, print its path and open it if there is a display."""
    if in_notebook():
        _display(run)
        return
    from fxdebug.render.viewer.html import to_html

    page = to_html(run).encode()
    descriptor, name = tempfile.mkstemp(".html", f"fxdebug-{file_stem(run.name)}-")
    with open(descriptor, "wb") as file:
        file.write(page)
    # Printed even with a display, since a browser gives no sign when it fails to open.
    say(f"fxdebug: the viewer is at {name}")
    if browser := _graphical_browser():
        browser.open(Path(name).as_uri())


def show_failure(run: Run) -> None:
    """Put the picture of a failure in the notebook cell. Outside a notebook, do nothing."""
    if in_notebook():
        with faults.contained("show the report in the notebook"):
            _display(run)


def mimebundle(run: Run) -> dict[str, Any]:
    """The forms from which a notebook picks the richest that it can show."""
    from fxdebug.render.picture.run_graphviz import LayoutError
    from fxdebug.render.picture.svg import to_svg
    from fxdebug.render.viewer.html import to_html

    headline = wording.headline(run)
    title = html.escape(headline)
    # Without "allow-same-origin", the viewer can't reach the notebook around it.
    viewer = (
        f'<iframe class="fxdebug-viewer" title="{title}" sandbox="allow-scripts" style="{_FRAME_STYLE}" '
        f'srcdoc="{_attribute(to_html(run))}"></iframe>'
    )
    bundle = {"text/plain": f"fxdebug: {headline}", "text/html": viewer}
    with contextlib.suppress(LayoutError):  # the viewer needs no Graphviz
        bundle["image/svg+xml"] = picture = to_svg(run)
        bundle["text/html"] += _fallback_image(picture, title)
    return bundle


def _attribute(text: str) -> str:
    return text.replace("&", "&amp;").replace('"', "&quot;").replace("<", "&lt;")


def _fallback_image(picture: str, title: str) -> str:
    """An image that shows only in an untrusted notebook, which still prefers the HTML but strips its iframe."""
    source = f"data:image/svg+xml;base64,{base64.b64encode(picture.encode()).decode()}"
    return (
        f'<img alt="{title}" style="max-width:100%" src="{source}">'
        "<style>iframe.fxdebug-viewer + img { display: none !important }</style>"
    )


def _display(run: Run) -> None:
    importlib.import_module("IPython.display").display(mimebundle(run), raw=True)


def _has_display() -> bool:
    if os.environ.get("BROWSER"):  # an editor's remote terminal sets this to reach the user's own browser
        return True
    if sys.platform in ("darwin", "win32"):
        return not os.environ.get("SSH_CONNECTION")
    return bool(os.environ.get("DISPLAY") or os.environ.get("WAYLAND_DISPLAY"))


def _graphical_browser() -> webbrowser.BaseBrowser | None:
    if not _has_display():
        return None
    try:
        browser = webbrowser.get()
    except webbrowser.Error:
        return None
    return None if Path(getattr(browser, "name", "")).name in _TEXT_BROWSERS else browser
