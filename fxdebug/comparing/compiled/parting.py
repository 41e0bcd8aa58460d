"""Where two versions of the same code part, by `compare`. Each is the candidate once, as either may have an op more."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from fxdebug.report import Report
from fxdebug.schema.data import Node
from fxdebug.schema.facts import Facts

Compare = Callable[..., Report]


@dataclass
class Parting:
    """On each side, the ops that may be the first to differ. None where that isn't known."""

    before: list[Node] | None
    after: list[Node] | None
    nodes_before: Sequence[Node]

    @property
    def facts(self) -> Facts:
        if self.before is None or self.after is None:
            return {}
        if any(node.target.endswith(".apply") for node in self.before):  # Dynamo gives a custom Function another name
            return {}
        before, after = (_with_numbers(nodes[0]) if nodes else [] for nodes in (self.before, self.after))
        return {"op_before": before, "op_after": after}


def parting_of(compare: Compare, earlier: Any, later: Any, args: Sequence[Any], *, backward: bool) -> Parting:
    report = compare(later, earlier, args, backward=backward)
    before, after = _suspects(report), _suspects(compare(earlier, later, args, backward=backward))
    if before and after and len(before + after) > 2 and _with_numbers(before[-1]) == _with_numbers(after[-1]):
        before, after = before[:-1], after[:-1]  # both have this op, and it only gets other operands
    return Parting(before, after, report.nodes)


def _suspects(report: Report) -> list[Node] | None:
    if report.failure is None:
        return None
    names = {report.failure.node, *report.failure.candidates}
    nodes = [node for node in report.nodes if node.name in names]
    return nodes if nodes and all(node.kind == "op" for node in nodes) else None


def _with_numbers(node: Node) -> list[Any]:
    """Its function, and those of its arguments that are plain numbers."""
    return [node.function, *(item for item in (*node.args, *node.kwargs.values()) if type(item) in (int, float, bool))]
