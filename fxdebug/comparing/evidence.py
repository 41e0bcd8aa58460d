"""Measuring how the red op or weight differs from the reference's. analysis/hints/mismatches.py words the result."""

from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor

from fxdebug.analysis import words
from fxdebug.analysis.graph import Graph, Vertex
from fxdebug.blame.blame import Culprit
from fxdebug.capture.tape import Op, Value
from fxdebug.comparing import distance
from fxdebug.comparing.error_origin import Verdict
from fxdebug.comparing.fused_ops import ATTENTIONS, VARIANCE, arguments_of, eps_of
from fxdebug.comparing.gradients import KINKED
from fxdebug.comparing.matching import JUMP, Basis, Match
from fxdebug.comparing.op_traits import operands_of, path_of
from fxdebug.comparing.paired_runs import PairedRuns, Runs
from fxdebug.comparing.reference import Entry
from fxdebug.comparing.settings import other_settings, settings_of
from fxdebug.schema import ops
from fxdebug.schema.data import Frame
from fxdebug.schema.facts import Mismatch, as_fact, as_node, as_text, encode
from fxdebug.schema.wording import dtype_name
from fxdebug.tensors import reading

_ADDING = ops.words("add sub rsub sum mean")
_CENTRING = ops.words("batch_norm layer_norm var std var_mean std_mean softmax log_softmax")


class NamedGraph(NamedTuple):
    """One side's graph, with the node's name for each op and value of its tape."""

    graph: Graph
    names: dict[Culprit, str]

    def vertex(self, item: Culprit) -> Vertex:
        return self.graph.by_name[self.names[item]]


@dataclass
class Evidence:
    runs: Runs
    verdict: Verdict
    candidate: NamedGraph
    reference: NamedGraph

    def facts(self) -> Mismatch:
        red, match = self.verdict.red, self._red_match()
        if self.verdict is self.runs.gradients:
            return self._of_a_gradient(match)
        if not self.verdict.is_of_numbers:
            return self._of_a_side_effect()
        if red is self.runs.mine.tape.output:
            return self._of_the_output()
        if isinstance(red, Op):
            return self._of_eps(red) | self._of_an_op(red, match)
        if red is None or match is None:
            return {}
        return self._of_a_weight(red, match) | {"their_weight": words.name(self._theirs(match.entry))}

    def their_line(self) -> Frame | None:
        """The line of the reference's op that stands where the red one does."""
        match = self._red_match()
        theirs = self._their_lone_maker() or (match and self._theirs(match.entry))
        return theirs.node.stack[-1] if theirs and theirs.node.stack else None

    def _their_lone_maker(self) -> Vertex | None:
        """The reference's op that makes a write or an output which the candidate lacks."""
        mine, theirs = self.verdict.mine, self.verdict.theirs
        if theirs is None or (mine is not None and mine.is_made):
            return None
        maker = self.runs.theirs.maker_of(theirs)
        return self.reference.vertex(maker) if isinstance(maker, Op) else None

    def _of_a_side_effect(self) -> Mismatch:
        maker = self._their_lone_maker()
        return {} if maker is None else {"their_lone_op": words.source(maker)}

    def _red_match(self) -> Match | None:
        """The match of the red node's worst result."""
        red, matches = self.verdict.red, self.runs.matcher.matches
        results = red.outputs if isinstance(red, Op) else [red]
        found = [matches[value] for value in results if value in matches]
        return max(found, key=lambda match: match.error, default=None)

    def _agreeing(self, value: Value) -> Entry | None:
        """The reference's tensor that this one equals but for rounding."""
        match = self.runs.matcher.matches.get(value)
        return match.entry if match and match.error <= self.verdict.limits.tolerance else None

    def _theirs(self, entry: Entry) -> Vertex:
        return self.reference.vertex(entry.value).maker

    def _name(self, entry: Entry) -> str:
        if entry.op.spec.kind == "rewritten" and entry.operands[0] and entry.operands[-1]:
            write = words.source(self._theirs(entry.operands[-1]))
            return f"{self._name(entry.operands[0])} after {write} has written to it"
        source = words.source(self._theirs(entry))
        return source if entry.is_outsider else f"the {entry.stage or 'result'} of {source}"

    def _of_a_weight(self, weight: Value, match: Match) -> Mismatch:
        """The first relation that holds between it and the reference's."""
        mine, theirs = self.runs.matcher.outsiders[weight].cpu(), match.layout(match.entry.data.cpu())
        if mine.ndim == 2 and mine.shape == theirs.T.shape and distance.error(mine, theirs.T) < match.error / JUMP:
            return {"is_transposed": True, "is_used_transposed": match.layout is Tensor.t}
        if match.factor is not None:
            return {"factor": match.factor}
        rounding = distance.coarser_precision(mine, theirs)
        if (same := self._equal_weight(mine, match, rounding)) is not None:
            return {"equal_weight": words.name(self._theirs(same))}
        a, b = distance.without_masks(mine, theirs)
        differs = (a - b).abs() > JUMP * rounding * b.abs()
        count = int(differs.count_nonzero())
        if 0 < count < differs.numel() / 2:
            place = reading.places(differs)[0]
            first = [list(place), as_fact(mine[place].item()), as_fact(theirs[place].item())]
            return {"differing": [count, differs.numel()], "first_difference": first}
        if distance.error(a.flatten().sort().values, b.flatten().sort().values) <= rounding:
            return {"is_reordered": True}
        if a.numel() < 2 or b.min() == b.max():
            return {}
        if a.min() == a.max():
            return {"filled_with": as_fact(a.max().item())}
        return {"is_unrelated": _are_uncorrelated(a, b)}

    def _equal_weight(self, mine: Tensor, match: Match, rounding: float) -> Entry | None:
        if mine.min() == mine.max():
            return None
        for entry in self.runs.matcher.reference.entries.values():
            is_alike = entry.is_outsider and entry.data.shape == match.entry.data.shape
            if is_alike and distance.error(mine, match.layout(entry.data.cpu())) <= rounding:
                return entry
        return None

    def _of_eps(self, op: Op) -> Mismatch:
        """For an `add` to the variance of a norm that the reference has fused: the eps there."""
        variance = self._agreeing(operands_of(op)[0]) if op.spec.name == "add" and op.inputs else None
        if variance is None or variance.stage != VARIANCE.get(variance.op.spec.name):
            return {}
        eps = eps_of(variance.op.spec.name, arguments_of(variance.op))
        added = settings_of(self.candidate.vertex(op)).get("other")
        if type(added) is not float or added == eps:
            return {}
        their_eps = encode(eps, lambda item: as_text(repr(item)))
        return {"variance": self._name(variance), "own_eps": added, "their_eps": their_eps}

    def _of_an_op(self, op: Op, match: Match | None) -> Mismatch:
        if match is None or (match.basis is Basis.GUESS and self.verdict.other_suspects):
            return self._of_swapped_operands(op)
        facts: Mismatch = {"their_result": self._name(match.entry)}
        if match.factor is not None:
            facts["factor"] = match.factor
        if (strays := match.strays) is not None:
            index = [at if is_shared else None for at, is_shared in zip(strays.first, strays.shared, strict=True)]
            facts["strays"] = [strays.number, index]
            facts["first_difference"] = [list(strays.first), as_fact(strays.mine), as_fact(strays.theirs)]
        if match.basis is Basis.SAME_OP:
            facts["other_settings"] = other_settings(self.candidate.vertex(op), self._theirs(match.entry))
            if isinstance(self.runs, PairedRuns):  # in float64 nothing is put down to rounding
                facts |= self._of_rounding(op, match.entry)
        elif match.basis is not Basis.GUESS and not self.verdict.other_suspects and not match.entry.stage:
            facts |= self._of_another_op(op, match.entry)
        if match.basis is not Basis.SAME_OP and _is_the_same_call(op, match):
            others = other_settings(self.candidate.vertex(op), self._theirs(match.entry))
            facts["other_settings"] = [other for other in others if None not in other]
        return facts

    def _of_swapped_operands(self, op: Op) -> Mismatch:
        """For an op without a match: whether the reference's one such op in that module takes another tensor."""
        within = f"{path_of(op)}." if path_of(op) else ""
        entries = dict.fromkeys(self.runs.matcher.reference.entries.values())
        alike = [
            entry
            for entry in entries
            if not entry.is_outsider
            and entry.op.spec.name == op.spec.name
            and f"{path_of(entry.op)}.".startswith(within)
        ]
        if len(alike) != 1 or len(op.inputs) != 1 or op.inputs[0].shape != alike[0].op.inputs[0].shape:
            return {}
        return {"other_operands": self._of_another_op(op, alike[0]).get("other_operands", [])}

    def _of_another_op(self, op: Op, entry: Entry) -> Mismatch:
        """Whether the candidate has one op more here, another op, or one less before it."""
        red, theirs = self.candidate.vertex(op), self._theirs(entry)
        given = [self._agreeing(operand) for operand in operands_of(op)]
        if red.function != theirs.function:
            if entry in given:
                return {"is_extra_op": True}
            return {"their_op": words.operation(theirs)} if given == entry.operands else {}
        if bool(red.tensor("bias")) != bool(theirs.tensor("bias")):
            return {"has_lone_bias": True}
        if len(given) != len(entry.operands):
            return {}
        others = []
        for got, wanted in zip(given, entry.operands, strict=True):
            if got and wanted and not wanted.is_outsider and got.unreshaped is not wanted.unreshaped:
                others.append([self._name(got), self._name(wanted)])
        return {"other_operands": others}

    def _of_rounding(self, op: Op, entry: Entry) -> Mismatch:
        """For the same op in two dtypes: the coarser one, and how much of the operands cancels."""
        values = (*op.outputs, *op.inputs, entry.value, *entry.op.inputs)
        dtypes = {value.dtype for value in values if value.is_floating}
        operands = [each.data.cpu() for each in entry.operands if each and each.data.is_floating_point()]
        if len(dtypes) < 2 or not operands:
            return {}
        size, left = _cancellation(self.candidate.vertex(op).function, operands, entry.data.cpu())
        coarse = max(dtypes, key=distance.precision_of)
        return {"coarse_dtype": dtype_name(coarse), "cancellation": [as_fact(size), as_fact(left)]}

    def _of_the_output(self) -> Mismatch:
        """For an output that agrees with some tensor of the reference's: which that is."""
        mine, theirs = self.verdict.mine, self.verdict.theirs
        assert mine is not None and theirs is not None
        got = self._agreeing(self.runs.mine.values[mine.place])
        wanted = self.runs.matcher.reference.entries.get(self.runs.theirs.values[theirs.place])
        if got is None or wanted is None or got is wanted:
            return {}
        return {"their_result": self._name(got), "their_output": self._name(wanted)}

    def _of_a_gradient(self, own: Match | None) -> Mismatch:
        """For the op that sends an operand a wrong gradient. `own` is the match of its result."""
        op, jump = self.verdict.red, self.verdict.jump
        if (
            not isinstance(op, Op)
            or jump is None
            or not isinstance(jump.at, Value)
            or jump.at not in self.candidate.names
        ):
            return {}
        operand = self.runs.matcher.matches[jump.at]
        facts: Mismatch = {"gradient_of": as_node(self.candidate.names[jump.at])}
        may_have_tipped = self.candidate.vertex(op).function in KINKED and operand.error > 0
        if operand.entry.gradient is None:
            facts["they_have_no_gradient"] = True
        elif own and own.basis is Basis.SAME_OP and may_have_tipped and not self.verdict.other_suspects:
            facts["is_at_a_kink"] = not other_settings(self.candidate.vertex(op), self._theirs(own.entry))
        elif operand.gradient_factor is not None:
            facts["factor"] = operand.gradient_factor
        return facts


def _is_the_same_call(op: Op, match: Match) -> bool:
    """Whether both sides call one fused op here, whose operands may have come by other ways."""
    return op.spec.name == match.entry.op.spec.name and op.spec.name in ATTENTIONS and not match.entry.stage


def _cancellation(function: str, operands: list[Tensor], result: Tensor) -> tuple[float, float]:
    """The size of the numbers that an op subtracts from one another, and that of their differences."""
    if function in _ADDING:
        return max(map(distance.root_mean_square, operands)), distance.root_mean_square(result)
    data = operands[0].double()
    if function not in _CENTRING or data.ndim < 2 or not data.numel():
        return 0, 0
    groups = data.transpose(0, 1).flatten(1) if function == "batch_norm" else data.flatten(0, -2)
    size, left = groups.abs().mean(1), groups.std(1, correction=0)
    worst = int((size / left).nan_to_num(0, 0, 0).argmax())
    return float(size[worst]), float(left[worst])


def _are_uncorrelated(a: Tensor, b: Tensor) -> bool:
    """Whether they are no more alike than two draws of n numbers, which correlate by about one over the root of n."""
    a, b = a.flatten() - a.mean(), b.flatten() - b.mean()
    correlation = float(a @ b / (a.norm() * b.norm()))
    return a.numel() >= 16 and abs(correlation) < min(4 / a.numel() ** 0.5, 0.6)
