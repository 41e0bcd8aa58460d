"""The lints that read the loss from autograd's graph, which is there in every mode and crosses each call's boundary."""

import re
from collections.abc import Collection, Iterator, Sequence
from typing import Any

from fxdebug import compat
from fxdebug.blame.surroundings import Surroundings
from fxdebug.capture.backward.hooks import walk
from fxdebug.capture.backward.owners import Ownership
from fxdebug.capture.tape import Op, RawStack
from fxdebug.job.observer import Backward
from fxdebug.lint import broadcasts
from fxdebug.lint.findings import Finding, place_of, stack_of
from fxdebug.lint.first_steps import Lint
from fxdebug.schema.ops import words

_LOSSES = 32  # how many are looked at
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
_DISTANCES = {"MseLoss": "mse_loss", "SmoothL1Loss": "smooth_l1_loss", "HuberLoss": "huber_loss", "Abs": "l1_loss"}


class LossLints(Lint):
    """`softmax-twice` and `loss-broadcast`."""

    def backward_ended(self, backward: Backward) -> None:
        if self.first_steps.losses > _LOSSES:
            return
        losses = backward.engine_call.losses
        for call in backward.calls:
            if call.tape is not None and not call.tape.broken:
                self.first_steps.tell(broadcasts.recorded_broadcasts(call.tape, losses))
        self.first_steps.tell(_Graph(backward.roots, walk(backward.roots), Surroundings().stack()).findings())


class _Graph:
    """The autograd graph of one loss."""

    def __init__(self, roots: Sequence[Any], nodes: Collection[Any], backward_line: RawStack) -> None:
        self._kinds = {node: _kind(node) for node in nodes}
        self._owners = Ownership(roots, nodes).of
        self._backward_line = backward_line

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
            op, place = self._op(node), self._place(source)
            origin = "" if place in ("", self._place(node)) else f" at {place}"
            message = f"{op.spec.name if op else loss} takes {wanted}, and gets {given}{origin}"
            yield self._finding("softmax-twice", node, message)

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
                yield self._finding("loss-broadcast", node, broadcasts.message(_DISTANCES[kind], n))

    def _op(self, node: Any) -> Op | None:
        """The recorded op behind a node, unless that stands for a whole call."""
        _, op = self._owners.get(node, (None, None))
        return None if op is None or op.spec.role == "opaque" else op

    def _place(self, node: Any) -> str:
        return "" if self._op(node) is None else place_of(stack_of(*self._owners[node]))

    def _finding(self, kind: str, node: Any, message: str) -> Finding:
        if place := self._place(node):
            return Finding(kind, place, message)
        return Finding(kind, place_of(self._backward_line), f"in the loss of this backward, {message}", is_placed=False)


def _kind(node: Any) -> str:
    """`Softmax` for a `SoftmaxBackward0`. A custom Function's name promises nothing."""
    kind = "" if compat.function_class(node) else re.sub(r"Backward\d*$", "", node.name())
    weight = node.next_functions[1][0] if kind == "Mm" else None  # of a layer without bias, if it is a leaf's `t`
    if weight is None or weight.name() != "TBackward0":
        return kind
    return "Linear" if type(weight.next_functions[0][0]) is compat.AccumulateGrad else kind
