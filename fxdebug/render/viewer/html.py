"""Write the viewer: one HTML file that holds a report, its scripts and its styles."""

import base64
import functools
import hashlib
import json
from importlib import resources
from string import Template
from typing import Any

from fxdebug.render import wording
from fxdebug.render.view.build import build_view
from fxdebug.render.view.nesting import nest
from fxdebug.render.view.repeats import module_of
from fxdebug.render.view.tree import Group, View, walk
from fxdebug.render.viewer.data import pack
from fxdebug.schema.data import Run
from fxdebug.text import xml

_STYLES = ("theme", "page", "toolbar", "panel", "graph", "history", "weights", "table")
# These are joined into one module, so they share their top-level names, and `main` starts it.
_SCRIPTS = (
    *("dom", "report", "labels", "scene", "layout", "camera"),
    *("draw", "actions", "search", "history", "table", "panel", "header", "main"),
)


def to_html(run: Run, **view_options: Any) -> str:
    """The viewer, which needs neither the network nor Graphviz. It takes the options of `build_view`."""
    return html_of(build_view(run, **view_options))


def html_of(view: View) -> str:
    """The viewer, with this view's groups open at first."""
    if not _has_every_module(view):
        view = build_view(view.run, depth=0, backward=view.backward)
    data = json.dumps(pack(view), ensure_ascii=False, separators=(",", ":"), check_circular=False)
    # Without a "<", no text can end the script element that holds it.
    filled = {"title": xml(wording.headline(view.run)), "data": data.replace("<", "\\u003c")}
    return Template(_asset("page.html")).substitute(_fixed_parts() | filled)


def _has_every_module(view: View) -> bool:
    """To fit a screen, a view may dissolve the modules around a related node. Here they must fold."""

    def paths(root: Group) -> set[str]:
        return {module.path for item in walk(root) if (module := module_of(item))}

    marked = [leaf for leaf in view.leaves.values() if leaf.role]
    return not marked or paths(nest(view.run, marked, merge_single_ops=False)) <= paths(view.root)


@functools.cache
def _fixed_parts() -> dict[str, str]:
    style = "\n".join(_asset(f"{name}.css") for name in _STYLES)
    script = "\n".join(_asset(f"{name}.js") for name in _SCRIPTS)
    library = f"/*! @dagrejs/dagre\n\n{_asset('vendor/dagre.LICENSE')}*/\n{_asset('vendor/dagre.min.js')}"
    policy = (
        f"default-src 'none'; script-src {_digest(library)} {_digest(script)}; style-src {_digest(style)}; "
        "img-src data:; base-uri 'none'; form-action 'none'"
    )
    return {"style": style, "script": script, "library": library, "policy": policy}


@functools.cache
def _asset(name: str) -> str:
    return resources.files("fxdebug.render").joinpath(f"assets/{name}").read_text(encoding="utf-8")


def _digest(source: str) -> str:
    """How a Content-Security-Policy names the one inline source that it allows."""
    return f"'sha256-{base64.b64encode(hashlib.sha256(source.encode()).digest()).decode()}'"
