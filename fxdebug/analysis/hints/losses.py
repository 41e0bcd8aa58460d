"""Predictions and targets whose shapes don't fit a loss."""

from fxdebug.analysis import axes, lineage, words
from fxdebug.analysis.finding import Finding, Findings, Table, clash, wrong_rank
from fxdebug.analysis.graph import Vertex
from fxdebug.analysis.hints.broadcasting import against, disagreement, mismatch
from fxdebug.schema import ops, wording
from fxdebug.schema.data import Failure


def class_loss_shapes(red: Vertex, failure: Failure) -> Findings:
    scores, target, weight = map(red.tensor, ("input", "target", "weight"))
    if not (scores and target and scores.rank):
        return
    classes = scores.axis(min(1, scores.rank - 1))
    dims = [dim for dim in range(scores.rank) if dim != classes.dim]
    wanted = tuple(scores.shape[dim] for dim in dims)
    hint = f"for scores {scores.info} the target must be {wording.sizes(wanted)}, and it is {target.info}"
    if target.shape == wanted or (target.shape == scores.shape and target.is_floating):
        if weight and weight.rank == 1 and weight.shape[0] != classes.size:
            hint = f"there are {wording.count(weight.shape[0], 'class weight')} for {classes.size} classes"
            yield from clash(hint, weight.axis(0), classes)
    elif scores.rank > 2 and target.shape == scores.shape[:-1]:
        last = axes.history(scores.axis(-1))
        yield Finding(
            f"{red.function} reads the classes from dim 1, and {words.shaped(scores)} has them last;"
            " use movedim(-1, 1), or flatten scores and target",
            [*last.movers[:1], last.setter, scores.maker],
            [classes, scores.axis(-1)],
        )
    elif target.rank == len(wanted):
        at = next(at for at, size in enumerate(wanted) if target.shape[at] != size)
        yield from clash(hint, scores.axis(dims[at]), target.axis(at))
    elif target.shape == scores.shape:
        yield from wrong_rank(f"{hint}; pass class numbers, or one-hot rows as floats", target)
    elif _squeezed(target.shape) == _squeezed(wanted) and target.rank > len(wanted) > 0:
        yield from wrong_rank(f"{hint}; squeeze its dimension of size 1", target)
    else:
        yield from wrong_rank(hint, scores, target)


def paired_loss_shapes(red: Vertex, failure: Failure) -> Findings:
    guess, target = red.tensor("input"), red.tensor("target")
    if not (guess and target) or guess.shape == target.shape:
        return
    pair = disagreement([guess, target])
    if pair is None and not red.function.startswith("binary"):
        return  # the others broadcast
    hint = f"{red.function} needs equal shapes"
    if guess.rank == target.rank and (pair := disagreement([guess, target], stretches=False)):
        yield from mismatch(f"{hint}: {against(*pair)}", *pair)
        return
    hint += f" and got {words.shaped(guess)} and {words.shaped(target)}"
    if _squeezed(guess.shape) == _squeezed(target.shape):
        hint += ", which differ only by a dimension of size 1"
    longer = max(guess, target, key=lambda tensor: tensor.rank)
    yield Finding(related=[lineage.last_reshaper(longer)])
    yield from wrong_rank(hint, guess, target)


def _squeezed(shape: tuple[int, ...]) -> list[int]:
    return [size for size in shape if size != 1]


RULES: Table = [(ops.CLASS_LOSSES, class_loss_shapes), (ops.PAIR_LOSSES, paired_loss_shapes)]
