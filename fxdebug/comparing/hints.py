"""What the two sides prove about the op or the weight at which they part."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from fxdebug.analysis import words
from fxdebug.analysis.graph import Graph, Vertex
from fxdebug.blame.blame import Culprit
from fxdebug.capture.tape import Op, Value
from fxdebug.comparing import distance
from fxdebug.comparing.fused import arguments_of
from fxdebug.comparing.gradients import KINKED
from fxdebug.comparing.jumps import Verdict
from fxdebug.comparing.matching import JUMP, Tie, Twin
from fxdebug.comparing.norms import VARIANCE, eps_of
from fxdebug.comparing.outputs import worst_of
from fxdebug.comparing.reference import Entry
from fxdebug.comparing.rounds import Round
from fxdebug.comparing.sides import operands_of
from fxdebug.schema import ops
from fxdebug.schema.data import Frame
from fxdebug.schema.facts import part
from fxdebug.schema.wording import dtype_name, number, rough, sizes
from fxdebug.tensors import reading

Named = tuple[Graph, dict[Culprit, str]]

_CANCELS = 8  # times, by which an op's operands are larger than what is left of them
_RANDOM = ops.DROPOUTS | ops.words("rand randn rand_like randn_like randint bernoulli multinomial normal uniform")
_ADDING = ops.words("add sub rsub sum mean")
_CENTRING = ops.words("batch_norm layer_norm var std var_mean std_mean softmax log_softmax")
_OF_NO_ACCOUNT = ops.words("dtype device inplace requires_grad _stacklevel out")


@dataclass
class Parting:
    done: Round
    verdict: Verdict
    candidate: Named
    reference: Named

    def hints(self) -> Iterator[str]:
        red, twin, at = self.verdict.red, self._twin(), self.verdict.jump and self.verdict.jump.at
        if self.verdict is self.done.gradients:
            yield from self._of_a_gradient(red, at) if isinstance(red, Op) and isinstance(at, Value) else ()
        elif red is self.done.mine.tape.output:
            yield from self._of_the_output()
        elif isinstance(red, Op):
            yield from self._of_an_op(red, twin)
        elif red is not None and twin is not None:
            yield from self._of_a_weight(red, twin)

    def their_line(self) -> Frame | None:
        """That of the op which stands where the red one does."""
        twin = self._twin()
        return next(reversed(self._theirs(twin.entry).node.stack), None) if twin else None

    def _twin(self) -> Twin | None:
        """That of the red node's worst result."""
        red = self.verdict.red
        twins = map(self.done.matcher.twins.get, red.outputs if isinstance(red, Op) else [red] if red else [])
        return max(filter(None, twins), key=lambda twin: twin.error, default=None)

    def _mine(self, item: Culprit) -> Vertex:
        return self.candidate[0].by_name[self.candidate[1][item]]

    def _theirs(self, entry: Entry) -> Vertex:
        return self.reference[0].by_name[self.reference[1][entry.value]].maker

    def _result_of(self, entry: Entry) -> str:
        where = words.source(self._theirs(entry))
        return where if entry.is_outsider else f"the {entry.stage or 'result'} of {where}"

    def _of_a_weight(self, weight: Value, twin: Twin) -> Iterator[str]:
        name, other = words.name(self._mine(weight)), f"the reference's {words.name(self._theirs(twin.entry))}"
        mine, theirs = self.done.matcher.outsiders[weight].cpu(), twin.layout(twin.entry.data.cpu())
        rounding = max(map(distance.precision_of, (mine.dtype, theirs.dtype)))
        a, b = distance.without_masks(mine, theirs)
        off = (a - b).abs() > JUMP * rounding * b.abs()
        if mine.ndim == 2 and mine.shape == theirs.T.shape and distance.error(mine, theirs.T) < twin.error / JUMP:
            why = "; linear takes the transpose of what a matrix product takes" * (twin.layout is Tensor.t)
            yield f"{name} is transposed: it would stand for {other} if it were turned{why}"
        elif twin.factor is not None:
            yield f"{name} is {number(twin.factor)} times {other}"
        elif (same := self._weight_like(mine, twin, rounding)) is not None:
            yield f"{name} holds the reference's {words.name(self._theirs(same))}, and stands in the place of {other}"
        elif (count := int(off.count_nonzero())) < off.numel() / 2 and (places := reading.places(off)):
            found = (
                f"at {sizes(places[0])}, {number(mine[places[0]].item())} against {number(theirs[places[0]].item())}"
            )
            yield f"{name} differs from {other} in {count:,} of {off.numel():,} elements: {found}"
        elif distance.error(a.flatten().sort().values, b.flatten().sort().values) <= rounding:
            yield f"{name} holds the numbers of {other} in another order"
        elif _have_nothing_in_common(a, b):
            state = "has nothing in common with" if a.min() != a.max() else f"is all {number(a.max().item())}, unlike"
            yield f"{name} {state} {other}, as if it had never been loaded"

    def _weight_like(self, mine: Tensor, twin: Twin, rounding: float) -> Entry | None:
        weights = (entry for entry in self.done.matcher.reference.entries.values() if entry.is_outsider)
        alike = (entry for entry in weights if entry.data.shape == twin.entry.data.shape and mine.min() != mine.max())
        return next((each for each in alike if distance.error(mine, twin.layout(each.data.cpu())) <= rounding), None)

    def _of_an_op(self, op: Op, twin: Twin | None) -> Iterator[str]:
        red, causes = self._mine(op), list(self._eps(op))
        if twin is not None and twin.tie is not Tie.GUESS:
            causes += self._arguments(op, twin.entry) if twin.tie is Tie.SAME_OP else self._other_op(op, twin.entry)
        if twin is not None and twin.factor is not None and (twin.tie is not Tie.GUESS or not self.verdict.rivals):
            causes += [f"this is {number(twin.factor)} times {self._result_of(twin.entry)} in the reference"]
        elif red.function in _RANDOM:
            hint = f"{words.subject(red)} draws random numbers, which are the same only for one dtype, device and order"
            causes.append(hint + "; call eval() on both" * (red.function in ops.DROPOUTS))
        elif twin is not None and twin.tie is Tie.SAME_OP and not causes:
            causes += self._of_rounding(op, twin.entry)
        yield from causes

    def _eps(self, op: Op) -> Iterator[str]:
        """A number that is added to what a fused norm adds its eps to."""
        added, given = _settings(self._mine(op)).get("the operand"), operands_of(op)
        twin = self.done.matcher.twins.get(given[0]) if op.spec.name == "add" and type(added) is float else None
        if twin is None or twin.error > self.verdict.limits.tolerance:
            return
        norm = twin.entry.op
        if twin.entry.stage == VARIANCE.get(norm.spec.name):
            eps = eps_of(norm.spec.name, arguments_of(norm))
            if eps != added:
                where = self._result_of(twin.entry)
                yield f"this adds {_spelled(added)} to {where}, where the reference has eps {_spelled(eps)}"

    def _arguments(self, op: Op, entry: Entry) -> Iterator[str]:
        own, other = _settings(self._mine(op)), _settings(self._theirs(entry))
        for name in dict.fromkeys([*own, *other]):
            if own.get(name) != other.get(name):
                here, there = _spelled(own.get(name)), _spelled(other.get(name))
                yield f"{words.subject(self._mine(op))} has {name} {here}, where the reference has {there}"

    def _other_op(self, op: Op, entry: Entry) -> Iterator[str]:
        """One more, another, or one less before it."""
        red, other = self._mine(op), self._theirs(entry)
        twins = [self.done.matcher.twins.get(operand) for operand in operands_of(op)]
        given = [twin.entry if twin and twin.error <= self.verdict.limits.tolerance else None for twin in twins]
        if self.verdict.rivals or entry.stage:
            return
        if entry in given and red.function != other.function:
            yield f"the reference has no {words.operation(red)} here that changes {self._result_of(entry)} like this"
        elif red.function != other.function and given == entry.operands:
            yield f"the reference has {words.operation(other)} where this has {words.operation(red)}"
        elif red.function == other.function and bool(red.tensor("bias")) != bool(other.tensor("bias")):
            has, lacks = ("this", "the reference's") if red.tensor("bias") else ("the reference's", "this")
            yield f"{has} {words.operation(red)} has a bias, and {lacks} has none"
        elif red.function == other.function and len(given) == len(entry.operands):
            for got, wanted in zip(given, entry.operands, strict=True):
                if got and wanted and not wanted.is_outsider and (got.base or got) is not (wanted.base or wanted):
                    yield f"in the reference this op takes {self._result_of(wanted)}, and not {self._result_of(got)}"

    def _of_rounding(self, op: Op, entry: Entry) -> Iterator[str]:
        """The same op with the same arguments, on operands that agree."""
        red, values = self._mine(op), (*op.outputs, *op.inputs, entry.value, *entry.op.inputs)
        dtypes = {value.dtype for value in values if value.is_floating}
        operands = [each.data.cpu() for each in entry.operands if each and each.data.is_floating_point()]
        if len(dtypes) < 2 or not operands:
            return
        coarse = dtype_name(max(dtypes, key=distance.precision_of))
        size, left = _what_is_left(red.function, operands, entry.data.cpu())
        if size > _CANCELS * left:
            lost = f"numbers of about {rough(size)} leave only {rough(left)}, and {coarse} has too few digits for that"
            yield f"cancellation: {lost}; compute this, and what leads to it, in a wider dtype"
        elif not op.outputs[-1].is_floating:
            yield f"the rounding of {coarse} is enough to tip near ties in {words.subject(red)}"
        else:
            yield f"the op and its arguments are the reference's, so this is what it makes of the rounding of {coarse}"

    def _of_the_output(self) -> Iterator[str]:
        """The candidate's result agrees with some tensor of the reference's."""
        pair, matcher = worst_of(self.done.pairs), self.done.matcher
        twin, wanted = matcher.twins.get(pair.mine.value), matcher.reference.entries.get(pair.theirs.value)
        if twin is None or wanted is None or twin.error > self.verdict.limits.tolerance:
            return
        if twin.entry is not wanted:
            yield f"the reference has this as {self._result_of(twin.entry)}, but it returns {self._result_of(wanted)}"
        elif pair.is_compiled:
            yield "run eagerly the two agree, so the difference comes from compiling"

    def _of_a_gradient(self, op: Op, operand: Value) -> Iterator[str]:
        twin, red, name = self.done.matcher.twins[operand], self._mine(op), words.name(self._mine(operand))
        if not any(result.requires_grad for result in op.outputs):
            yield f"{words.source(red)} gives a result without a graph, so no gradient goes back through it to {name}"
            return
        if twin.entry.gradient is None:
            yield f"in the reference no gradient reaches {name}; look for a detach or a no_grad that is missing here"
            return
        own = self._twin()
        if (
            own is not None
            and own.tie is Tie.SAME_OP
            and red.function in KINKED
            and twin.error
            and not self.verdict.rivals
        ):
            if not any(self._arguments(op, own.entry)):
                yield f"{words.subject(red)} chooses between its elements, and the rounding of {name} has tipped some"
        elif twin.gradient_factor is not None:
            yield f"the gradient of {name} is {number(twin.gradient_factor)} times the reference's"
        if red.node.target.endswith(".apply") and not self.verdict.rivals:
            yield f"the error in the gradient of {name} begins in {red.function}.backward; its forward agrees"


def _settings(op: Vertex) -> dict[str, Any]:
    """Its arguments that are no tensors, by name. A dim counts from the front."""
    names = ops.parameters_of(op.node)
    given = {names[at] if at < len(names) else f"argument {at + 1}": item for at, item in enumerate(op.node.args)}
    found = {}
    for name, item in (given | op.node.kwargs).items():
        if name == "dim" and type(item) is int and op.operands and op.operands[0].rank:
            item %= op.operands[0].rank + (op.function in ("unsqueeze", "stack"))
        is_a_type = str(part(item, "text", "")).startswith("torch.")
        if item is not None and name not in _OF_NO_ACCOUNT and not is_a_type and not any(op.graph.tensors_in(item)):
            found["the operand" if name == "other" else name] = item
    return found


def _spelled(item: Any) -> str:
    if isinstance(item, list | tuple):
        return f"[{', '.join(map(_spelled, item))}]"
    if (bounds := part(item, "slice")) is not None:
        return ":".join("" if bound is None else _spelled(bound) for bound in bounds).removesuffix(":")
    if item is None:
        return "its default"
    return f"{item:.9g}" if type(item) is float else str(part(item, "text", repr(item)))


def _what_is_left(function: str, operands: list[Tensor], result: Tensor) -> tuple[float, float]:
    """The size of the numbers that an op subtracts from one another, and that of their differences."""
    if function in _ADDING:
        return max(map(distance.root_mean_square, operands)), distance.root_mean_square(result)
    data = operands[0].double()
    if function not in _CENTRING or data.ndim < 2:
        return 0, 0
    groups = data.transpose(0, 1).flatten(1) if function == "batch_norm" else data.flatten(0, -2)
    size, left = groups.abs().mean(1), groups.std(1, correction=0)
    worst = int((size / left).nan_to_num(0, 0, 0).argmax())
    return float(size[worst]), float(left[worst])


def _have_nothing_in_common(a: Tensor, b: Tensor) -> bool:
    """Two draws of n numbers correlate by about one over the root of n."""
    if a.numel() < 2 or b.min() == b.max():
        return False
    if a.min() == a.max():
        return True
    a, b = a.flatten() - a.mean(), b.flatten() - b.mean()
    return a.numel() >= 16 and abs(float(a @ b / (a.norm() * b.norm()))) < min(4 / a.numel() ** 0.5, 0.6)
