"""The loss is not what was meant. It is read from autograd's graph, which is there in every mode and has no seams."""

import re
from collections.abc import Iterator
from typing import Any

from fxdebug import compat
from fxdebug.capture.backward.hooks import walk
from fxdebug.capture.backward.owners import Ownership
from fxdebug.capture.tape import Op
from fxdebug.job.observer import Backward
from fxdebug.lint.findings import Finding, at, found_at, stack_of
from fxdebug.lint.rules import broadcasts
from fxdebug.lint.steps import Pass
from fxdebug.schema.ops import words

_SAME_VALUES = words("""
    View UnsafeView ReshapeAlias Squeeze Unsqueeze Permute Transpose T Clone ToCopy Alias Slice Select Index
    IndexSelect Cat Stack
""")
_PROBABILITIES = {"Softmax": "probabilities from softmax", "Sigmoid": "probabilities from sigmoid"}
_LOGITS = dict.fromkeys(("Addmm", "Linear", "Convolution"), "a layer's raw logits")
_NLL = ("nll_loss", "log-probabilities", _PROBABILITIES | _LOGITS)
# By a loss's node: its name, what it takes, and the nodes that make something else.
_TAKES = {
    "LogSoftmax": ("cross_entropy or log_softmax", "logits", _PROBABILITIES),
    "BinaryCrossEntropyWithLogits": ("binary_cross_entropy_with_logits", "logits", _PROBABILITIES),
    "BinaryCrossEntropy": ("binary_cross_entropy", "probabilities", _LOGITS),
    "NllLoss": _NLL,
    "NllLoss2D": _NLL,
    "kl_div": ("kl_div", *_NLL[1:]),
}
_REMEDIES = {
    "log-probabilities": "give it the log_softmax of the logits, or use cross_entropy on those",
    "probabilities": "use binary_cross_entropy_with_logits",
}
_DISTANCES = {"MseLoss": "mse_loss", "SmoothL1Loss": "smooth_l1_loss", "HuberLoss": "huber_loss", "Abs": "l1_loss"}


def wrong_losses(one: Pass, backward: Backward) -> Iterator[Finding]:
    """A broadcast to a square, and scores on another scale than the loss takes."""
    findings = list(_Graph(one, backward).findings())
    for tape in (call.tape for call in backward.calls if call.tape is not None and not call.tape.broken):
        findings += broadcasts.recorded_broadcasts(tape, backward.engine_call.losses)
    for finding in findings:
        finding.times = 1
        if finding.red is None or not one.shows(finding.red):
            finding.red = one.backward_node()
        finding.related = [op for op in finding.related if isinstance(op, Op) and one.shows(op)]
        yield finding


class _Graph:
    """The autograd graph of one loss."""

    def __init__(self, one: Pass, backward: Backward) -> None:
        nodes = walk(backward.roots)
        self._pass = one
        self._kinds = {node: _kind(node) for node in nodes}
        self._owners = Ownership(backward.roots, nodes).of

    def findings(self) -> Iterator[Finding]:
        for node, kind in self._kinds.items():
            op = self._op(node)
            if op is not None and op.spec.name == "kl_div" and kind in ("Mul", "Sub"):  # it has no node of its own
                yield from self._wrong_scale(node, "kl_div", 1)
            elif kind in _TAKES and not self._only_picks(node):
                yield from self._wrong_scale(node, kind, 0)
            elif kind in _DISTANCES and op is None:
                yield from self._broadcast(node, kind)

    def _wrong_scale(self, node: Any, kind: str, slot: int) -> Iterator[Finding]:
        loss, wanted, wrong = _TAKES[kind]
        source = node.next_functions[slot][0]
        while self._kinds.get(source) in _SAME_VALUES and self._has_one_kind_of_operand(source):
            source = source.next_functions[0][0]
        if (given := wrong.get(self._kinds.get(source, ""))) is not None:
            origin = "" if self._place(source) == self._place(node) else self._place(source)
            remedy = (
                _REMEDIES.get(wanted) or f"leave that {self._kinds[source].lower()} out, since the loss applies its own"
            )
            finding = self._finding(
                node, "softmax-twice", loss, wanted=wanted, given=given, origin=origin, remedy=remedy
            )
            finding.related = [op for op in [self._op(source)] if op is not None]
            yield finding

    def _has_one_kind_of_operand(self, node: Any) -> bool:
        return len({self._kinds.get(child) for child, _ in node.next_functions}) == 1

    def _only_picks(self, node: Any) -> bool:
        """Whether this is an `nll_loss` that only picks each label's score, for a loss written out around it."""
        if not self._kinds[node].startswith("NllLoss"):
            return False
        return not compat.saved_tensor(node, "reduction") or "Logsumexp" in self._kinds.values()

    def _broadcast(self, node: Any, kind: str) -> Iterator[Finding]:
        """Find a column that was expanded against a row. Plain arithmetic would leave no trace of that here."""
        difference = node.next_functions[0][0] if kind == "Abs" else node
        if kind == "Abs" and self._kinds.get(difference) != "Sub":
            return
        operands = [child for child, _ in difference.next_functions if child is not None]
        if not all(self._kinds[child] == "Expand" for child in operands):
            return
        for expand in operands:
            source, slot = expand.next_functions[0]
            shape, square = compat.gradient_shape(source, slot), compat.gradient_shape(expand, 0)
            n = max(square, default=0)
            is_by_hand = kind == "Abs" and shape == (n, 1) and self._kinds[source] in ("Unsqueeze", "View")
            is_meant = is_by_hand or type(source) is compat.AccumulateGrad
            if n > 1 and square == (n, n) and shape in ((n,), (n, 1)) and not is_meant:
                yield self._finding(node, "broadcast", _DISTANCES[kind], n=n)

    def _op(self, node: Any) -> Op | None:
        """The recorded op behind a node, unless that stands for a whole call."""
        _, op = self._owners.get(node, (None, None))
        return None if op is None or op.spec.role == "opaque" else op

    def _place(self, node: Any) -> str:
        return "" if self._op(node) is None else at(stack_of(*self._owners[node]))

    def _finding(self, node: Any, wording: str, loss: str, **names: object) -> Finding:
        """A finding at the node's op, or at the line of `backward` if that wasn't recorded."""
        if self._op(node) is not None:
            tape, op = self._owners[node]
            return found_at(tape, op, wording, **names)
        names["op"] = f"{loss}, in the loss of backward(){at(self._pass.stack)},"
        return Finding(wording, None, self._pass.stack, names)


def _kind(node: Any) -> str:
    """`Softmax` for a `SoftmaxBackward0`. A custom Function's name promises nothing."""
    kind = "" if compat.function_class(node) else re.sub(r"Backward\d*$", "", node.name())
    weight = node.next_functions[1][0] if kind == "Mm" else None  # of a layer without bias, if it is a leaf's `t`
    if weight is None or weight.name() != "TBackward0":
        return kind
    return "Linear" if type(weight.next_functions[0][0]) is compat.AccumulateGrad else kind
