"""What is wrong with a graph, and the pass after which it was found."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from torch import fx

from fxdebug.analysis.passes import Rule
from fxdebug.passes.edit_lines import EditLines
from fxdebug.passes.snapshot import Snapshot


@dataclass
class Fault:
    """One that takes no `compare` to find."""

    rule: Rule
    message: str
    node: fx.Node | None = None
    related: fx.Node | None = None
    error: Exception | None = None  # if one was raised


@dataclass(eq=False)
class Step:
    """One call of one pass."""

    function: Callable[..., Any]
    name: str
    place: str  # among the passes, such as "pass 2 of 3"
    before: Snapshot
    lines: EditLines = field(default_factory=EditLines)
