"""Why a job diverged, as far as its history proves it, and what to try against each cause."""

import dataclasses
import itertools
import math
from collections.abc import Iterator
from statistics import median

from fxdebug.analysis.finding import Finding, Findings, Rank
from fxdebug.analysis.onset import BLOWN_UP, FAR, GROWN, LOOK_BACK, step_after_a_blow_up
from fxdebug.schema.curves import Points, known, points, usual_norm, usual_peak, weight_norm
from fxdebug.schema.data import History, Run
from fxdebug.schema.facts import Curve
from fxdebug.schema.wording import OF_VALUES, rough

_JUMP = 5  # times, from one step to the next
_EARLY = 10  # steps, within which trouble has been there from the start
_HEAD_START = 3  # steps
_RAW_INPUTS = 50  # the largest magnitude, beyond which inputs have hardly been normalised
_HUGE_LOSS = 1e4  # at the first step: that of a squared error of 100
_ORDINARY = 1.2  # times: the most by which an ordinary update grows a weight
_GOOD_STRIDE = 0.01  # the share of their norm by which one update may change the weights


class Turn:
    """A history, seen from the step at which it turned."""

    def __init__(self, history: History, step: int, outlier_at: int | None) -> None:
        self.history = history
        self.step = step
        self.outlier_at = outlier_at  # the step of an outlier, which has a finding of its own that names its sample
        before, _ = _around(self.curve("loss"), step)
        self.usual_loss = before[-LOOK_BACK:]
        self.is_early = step - history.steps[0] <= _EARLY
        # The onset is only roughly known, so a cause may come as late as the first loss that is clearly too high.
        limit = GROWN * max(self.usual_loss, default=math.inf)
        self.shows_at = next((at for at, loss in self.curve("loss") if at >= step and loss > limit), step)
        self.rates = [(at, rate) for at, rate in known(history.steps, self.series("lr")) if at < self.shows_at]

    def series(self, name: str) -> Curve:
        return self.history.series.get(name, ())

    def curve(self, name: str) -> Points:
        return points(self.history.steps, self.series(name))

    def last_losses(self) -> list[float]:
        """The last three that are finite, with their signs."""
        return [loss for loss in self.series("loss") if isinstance(loss, int | float)][-3:]

    def is_maximised(self) -> bool:
        groups = self.history.param_groups
        return bool(groups) and all(group.get("maximize") for group in groups)

    def or_clipping(self) -> str:
        """Clipping bounds a step of SGD. Adam and its like divide the gradients' size out again."""
        if "SGD" not in self.history.optimiser or "max_norm" in self.history.series:
            return ""
        return ", or clip_grad_norm_: nothing clips the gradients"


def put_first(run: Run, roots: list[Finding], others: list[Finding]) -> list[Finding]:
    """The history's findings, the roots that lie around the step, and the others.

    Once the history gives the cause, how the red op overflowed is a detail.
    """
    own = findings(run)
    if own and own[0].rank == Rank.ROOT:
        others = [dataclasses.replace(finding, rank=Rank.DETAIL) for finding in others]
    return [*own, *roots, *others]


def findings(run: Run) -> list[Finding]:
    """What the history says of a failure that built up. The likeliest cause comes first."""
    history, failure = run.history, run.failure
    if history is None or failure is None or (step := history.onset or step_after_a_blow_up(history)) is None:
        return []
    is_of_values = OF_VALUES.search(failure.message) or any("nonfinite_link" in node.facts for node in run.nodes)
    if failure.kind == "exception" and not is_of_values:
        return []
    outlier = (run.circumstances or {}).get("outlier")
    turn = Turn(history, step, None if outlier is None else outlier[1] or history.steps[-1])
    causes = [finding for rule in _RUINOUS_SETTINGS for finding in rule(turn)]
    # Beside a loss that leapt by itself, whatever else changed is a coincidence.
    causes += list(loss_leapt_by_itself(turn)) or [finding for rule in _CHANGES for finding in rule(turn)]
    growth = [*_later_jump_of_the_rate(turn), *_first_to_grow(history), *_red_nodes_growth(run, history)]
    if failure.kind != "divergence" and not _has_run_away(history):
        return [dataclasses.replace(finding, rank=Rank.DETAIL) for finding in (*causes, *growth)]
    if not (causes or turn.outlier_at):
        causes = [finding for rule in _IF_NOTHING_CHANGED for finding in rule(turn)][:1]
    if causes and causes[0].rank == Rank.USUAL:
        causes[0] = dataclasses.replace(causes[0], rank=Rank.ROOT)
    return [*causes, *growth]


def _has_run_away(history: History) -> bool:
    """Whether the numbers explain an overflow. A loss that has only grown with its targets explains no NaN."""
    curves = [points(history.steps, history.series.get(name, ()))[-LOOK_BACK:] for name in ("loss", "grad_norm")]
    is_steep = any(curve[-1][1] > BLOWN_UP * min(median(v for _, v in curve), curve[0][1]) for curve in curves if curve)
    return is_steep or bool(_growths(history, FAR))


def rate_turned_negative(turn: Turn) -> Findings:
    negative = list(itertools.takewhile(lambda point: point[1] < 0, reversed(turn.rates)))
    if negative:
        hint = f"the learning rate turned negative at step {negative[-1][0]:,}, so each update has raised the loss"
        yield Finding(hint, advice="stop the schedule at 0, or give it as many steps as the job has")


def loss_is_maximised(turn: Turn) -> Findings:
    if turn.is_maximised() and min(turn.last_losses(), default=0) > 0:
        hint = "the optimiser has maximize=True, so each update has raised the loss"
        yield Finding(hint, advice="leave out maximize=True, or negate the loss")


def momentum_never_fades(turn: Turn) -> Findings:
    momentum = max((group.get("momentum", 0) for group in turn.history.param_groups), default=0)
    if momentum >= 1:
        hint = f"the momentum is {momentum:g}, so old gradients never fade from the updates"
        yield Finding(hint, advice="a momentum below 1, such as 0.9")


def decay_overshoots(turn: Turn) -> Findings:
    """A decay that flips each weight and makes it larger. With a usual decay, that is the fault of the rate."""
    for group in turn.history.param_groups:
        rate, decay = group.get("lr", 0), group.get("weight_decay", 0)
        is_direct = turn.history.optimiser in ("SGD", "AdamW") or group.get("decoupled_weight_decay")
        if is_direct and decay > max(rate, 1) and rate * decay > 2 * (1 + group.get("momentum", 0)):
            share = (
                f"at a learning rate of {rough(rate)}, each update takes {rough(rate * decay)} times a weight off it"
            )
            hint = f"the weight_decay of {rough(decay)} overshoots: {share}"
            yield Finding(hint, advice="a far lower weight_decay, such as 0.01")
            return


def rate_changed(turn: Turn) -> Findings:
    """The rate has jumped or was rising. A warm-up's first steps multiply it too, but from no settled level."""
    rates = [(step, rate) for step, rate in turn.rates if rate >= 0]
    recent = [at for at in range(1, len(rates)) if rates[at][0] >= turn.step - LOOK_BACK]
    for at in recent:
        (_, was), (step, rate) = rates[at - 1 : at + 1]
        if rate >= 1.5 * was > 0 and at > 1 and was <= 1.2 * rates[at - 2][1]:
            hint = f"the learning rate jumped from {rough(was)} to {rough(rate)} at step {step:,}"
            if any(earlier > max(rate / 2, 2 * was) for _, earlier in rates[:at]):
                yield Finding(f"{hint}, in a restart", advice=f"a lower peak for the restarts{turn.or_clipping()}")
            else:
                yield Finding(
                    hint, advice=f"check what sets the rate at that step, and keep it at {rough(was)} or less"
                )
            return
    if recent and rates[-1][1] > 1.05 * rates[recent[0] - 1][1]:
        rate = next((rate for step, rate in reversed(rates) if step < turn.step), rates[-1][1])
        hint = f"the learning rate was rising, and stood at {rough(rate)} when the loss turned"
        advice = f"a peak well below {rough(rate)}"
        (_, before), (step, last) = known(turn.history.steps, turn.series("lr"))[-2:]
        if last > before and last > rate:
            hint += f"; at step {step:,} it is still rising, at {rough(last)}"
            advice += ", and a warm-up that ends there"
        yield Finding(hint, advice=advice + turn.or_clipping())


def _later_jump_of_the_rate(turn: Turn) -> Findings:
    """It came too late to be the cause, but may be why the job never recovered."""
    for (_, was), (step, rate) in itertools.pairwise(turn.curve("lr")):
        if step >= turn.shows_at and rate > _JUMP * was > 0:
            yield Finding(f"the learning rate then jumped from {rough(was)} to {rough(rate)}, at step {step:,}")
            return


def inputs_grew(turn: Turn) -> Findings:
    inputs = turn.curve("input_max")
    advice = "scale them as the earlier ones were"
    for step, usual, later in _jumps(turn, inputs, _JUMP):
        if len(later) > 1 and median(later[1:]) > 2 * usual:
            change = f"their largest value went from {rough(usual)} to {rough(later[0])}"
            yield Finding(f"the inputs changed at step {step:,}: {change}", advice=advice)
            return
        if step >= turn.step - 2:  # an earlier one was absorbed
            hint = (
                f"the batch of step {step:,} held {rough(later[0])}, where the inputs had stayed within {rough(usual)}"
            )
            rank = Rank.DETAIL if turn.outlier_at else Rank.USUAL
            yield Finding(hint, advice=f"mend or leave out such samples{turn.or_clipping()}", rank=rank)
            return
    before, _ = _around(inputs, turn.shows_at)
    if len(before) > _EARLY and (now := min(before[-3:])) > _JUMP * (first := max(before[:5])) > 0:
        yield Finding(
            f"the inputs had grown: their largest value went from {rough(first)} to {rough(now)}", advice=advice
        )


def batches_grew(turn: Turn) -> Findings:
    for step, usual, later in itertools.islice(_jumps(turn, turn.curve("input_elements"), 2), 1):
        hint = f"the inputs changed at step {step:,}: they went from {usual:,.0f} elements to {later[0]:,.0f}"
        yield Finding(hint, advice="if the loss is a sum, take the mean; or else lower the learning rate there")


def _jumps(turn: Turn, curve: Points, factor: float) -> Iterator[tuple[int, float, list[float]]]:
    """The steps near the turn that are far above those before, each with that level and the values from it on."""
    for step, value in curve:
        if turn.step - LOOK_BACK <= step <= turn.shows_at:
            before, after = _around(curve, step)
            if before and value > factor * (usual := max(before[-LOOK_BACK:])) > 0:
                yield step, usual, after


def gradients_piled_up(turn: Turn) -> Findings:
    piles = [steps for at, steps in turn.curve("piled_up") if turn.step - LOOK_BACK <= at < turn.shows_at]
    if piles:
        hint = (
            f"the gradients pile up: when the loss turned, an update used the sum of {max(piles):,.0f} steps' gradients"
        )
        yield Finding(hint, advice="call the optimiser's zero_grad() before each backward()")


def loss_has_no_floor(turn: Turn) -> Findings:
    late = turn.last_losses()
    if len(late) < 3 or turn.is_maximised():
        return
    first = next(loss for loss in turn.series("loss") if isinstance(loss, int | float))
    if max(late) > max(first, 0):  # it swings both ways
        return
    if -late[-1] > max(BLOWN_UP * max(abs(first), 1), GROWN * median(turn.usual_loss or [0])):
        hint = f"the loss falls without bound: it went from {rough(first)} to {rough(late[-1])}"
        yield Finding(hint, advice="check the sign of each term, and that nll_loss is given log-probabilities")


def loss_leapt_by_itself(turn: Turn) -> Findings:
    """The loss has leapt though the weights and the inputs were as before, so what leapt is what it holds them to."""
    losses = turn.curve("loss")
    for at, (step, loss) in enumerate(losses):
        if at < 2 or not turn.step - 2 <= step <= turn.shows_at:
            continue
        recent = [value for _, value in losses[:at]][-3:]
        has_leapt = loss > max(BLOWN_UP * max(recent), losses[0][1])
        if has_leapt and _was_ordinary(turn, losses[at - 1][0]) and not _has_new_inputs(turn, step):
            leap = f"the loss leapt from {rough(recent[-1])} to {rough(loss)} at step {step:,}"
            yield Finding(
                f"{leap}, though the update before it was an ordinary one",
                advice=f"mend that step's targets or the loss's terms there{turn.or_clipping()}",
                rank=Rank.DETAIL if turn.outlier_at == step else Rank.USUAL,
            )
            return


def _was_ordinary(turn: Turn, step: int) -> bool:
    """Whether a step's update was like those before it: in its gradients, its rate and what it did to the weights."""
    norms, _ = _around(turn.curve("grad_norm"), step + 1)
    if len(norms) < 2 or norms[-1] > GROWN * median(norms[-LOOK_BACK:-1]):
        return False
    rates, _ = _around(turn.curve("lr"), step + 1)
    if rates and rates[-1] > 2 * min(rates[-3:]):
        return False
    weights = (_around(weight_norm(turn.history, name), step + 1)[0] for name in turn.history.weight_norms)
    return all(sizes[-1] <= _ORDINARY * max(sizes[-2], 1) for sizes in weights if len(sizes) > 1)


def _has_new_inputs(turn: Turn, step: int) -> bool:
    jumps = (_jumps(turn, turn.curve(name), 2) for name in ("input_max", "input_elements"))
    return any(at == step for at, _, _ in itertools.chain(*jumps))


def rate_too_high(turn: Turn) -> Findings:
    if not turn.rates or not 0 < turn.rates[-1][1] < math.inf:
        return
    rate, lower = rough(turn.rates[-1][1]), f"a lower learning rate, such as {_safer_rate(turn):g}"
    inputs, _ = _around(turn.curve("input_max"), turn.step)
    first_loss, largest = next((loss for _, loss in turn.curve("loss")), 0), max(inputs, default=0)
    if not turn.is_early:
        same = "neither it nor the inputs' size had risen" if inputs else "it had not risen"
        hint = f"the training became unstable at a learning rate of {rate}, though {same}"
        yield Finding(hint, advice=f"{lower}{turn.or_clipping()}")
    elif first_loss > max(_HUGE_LOSS, BLOWN_UP * largest * largest):  # more than the inputs explain
        hint = f"the first loss is already {rough(first_loss)}, and for that the learning rate of {rate} is too high"
        yield Finding(hint, advice="scale the targets to about 1; or if the loss is a sum, take the mean")
    elif largest > _RAW_INPUTS:
        hint = f"the inputs reach {rough(largest)}, and for those the learning rate of {rate} is too high"
        yield Finding(hint, advice="normalise the inputs, to a mean of 0 and a standard deviation of 1")
    else:
        yield Finding(
            f"the learning rate of {rate} is too high: the first updates already raised the loss", advice=lower
        )


def _safer_rate(turn: Turn) -> float:
    """At most a tenth of the rate, and less if the first update shows that even that is too much."""
    curves = [weight_norm(turn.history, name) for name in turn.history.first_weight_norms]
    firsts = [(curve[0][1], curve[1][1]) for curve in curves if len(curve) > 1 and turn.is_early]
    size = math.hypot(*(before for before, _ in firsts))
    stride = math.hypot(*(after - before for before, after in firsts)) / max(size, 1)
    rate = turn.rates[-1][1] * min(0.1, _GOOD_STRIDE / stride if stride else 1)
    return float(f"{rate:.0e}")


_RUINOUS_SETTINGS = (rate_turned_negative, loss_is_maximised, momentum_never_fades)
_CHANGES = (loss_has_no_floor, inputs_grew, gradients_piled_up, rate_changed, batches_grew)
_IF_NOTHING_CHANGED = (decay_overshoots, rate_too_high)


def first_weight_to_grow(history: History) -> str | None:
    """Of the weights that grew first after the last calm step, the one that grew most."""
    growths = _growths(history, GROWN)
    return min(growths)[2] if growths else None


def _growths(history: History, factor: float) -> list[tuple[int, float, str]]:
    """For each weight that has outgrown its usual norm: the step, the negated factor and the name."""
    found = []
    for name in history.weight_norms:
        if (usual := usual_norm(history, name)) is not None:
            limit = factor * max(usual, 1)  # a weight that starts from zero grows by any factor, and healthily
            later = (point for point in weight_norm(history, name) if point[0] > (history.calm_until or 0))
            if grown := next(((step, -norm / limit, name) for step, norm in later if norm > limit), None):
                found.append(grown)
    return found


def _first_to_grow(history: History) -> Findings:
    """It is news only if its layer was well ahead of the others."""
    if growths := sorted(_growths(history, GROWN)):
        step, _, name = growths[0]
        layers = {other.rpartition(".")[0] for other in history.weight_norms}
        close = {other.rpartition(".")[0] for when, _, other in growths if when < step + _HEAD_START}
        is_ahead = len(close) == 1 and len(layers) > 2 and step + _HEAD_START <= history.steps[-1]
        highest = max(norm for _, norm in weight_norm(history, name))
        change = f"from {rough(usual_norm(history, name) or 0)} to {rough(highest)}"
        yield Finding(f"{name} grew first: its norm went {change}", rank=Rank.USUAL if is_ahead else Rank.DETAIL)


def _red_nodes_growth(run: Run, history: History) -> Findings:
    if run.failure is None or run.failure.kind != "nonfinite" or run.failure.node is None:
        return
    name = run.failure.node
    flags = [tensor.flag for node in run.nodes if node.name == name for tensor in node.outputs]
    peaks = points(history.peak_steps, history.peaks.get(name, ()))
    usual = usual_peak(history, peaks)
    if usual is not None and peaks[-1][1] > FAR * max(usual, 1) and flags in (["inf"], ["-inf"]):
        growth = f"from {rough(usual)} to {rough(peaks[-1][1])}"
        hint = f"the red node is only where it ended: its values had grown {growth} in the steps before"
        yield Finding(hint, rank=Rank.DETAIL)


def _around(curve: Points, step: int) -> tuple[list[float], list[float]]:
    """The values before a step, and those from it on."""
    return [value for at, value in curve if at < step], [value for at, value in curve if at >= step]
