"""Put a report in front of the user: in the notebook cell, or in the browser."""

import sys


def in_notebook() -> bool:
    """Whether this process is a Jupyter kernel. IPython is never imported just to ask."""
    get_ipython = getattr(sys.modules.get("IPython"), "get_ipython", None)
    return get_ipython is not None and getattr(get_ipython(), "kernel", None) is not None
