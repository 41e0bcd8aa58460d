"""Predictions and targets whose shapes don't fit a loss."""

from fxdebug.analysis import axes, lineage, words
from fxdebug.analysis.finding import Finding, Findings, Rank, clash, present, wrong_rank
from fxdebug.analysis.graph import Axis, Vertex
from fxdebug.analysis.hints.broadcasting import against, differences, disagreement, mismatch, overhang
from fxdebug.analysis.hints.error_messages import (
    BROADCAST,
    EXPANSION,
    GROWTH,
    MISFIT,
    NO_SUCH_DIM,
    TARGET_DTYPE,
    Explanations,
    explains,
    quotes,
)
from fxdebug.analysis.hints.products import into_layout
from fxdebug.schema import ops, wording
from fxdebug.schema.data import Failure


@explains(
    "to match target batch_size",
    "Expected target size",
    "multi-target not supported",
    "only batches of spatial targets",
    "1D target must have size 1",
    r"size mismatch \(got input",
    "batch or spatial sizes don't match",
    "inconsistent target size",
    "target with class probabilities",
    "Size does not match at dimension",
    "Index tensor must have the same number of dimensions",
    NO_SUCH_DIM,
)
def class_targets(red: Vertex, failure: Failure) -> Findings:
    scores, target = red.tensor("input"), red.tensor("target")
    if not (scores and target and scores.rank):
        return
    classes = classes_of(scores)
    dims = [dim for dim in range(scores.rank) if dim != classes.dim]
    wanted = tuple(scores.shape[dim] for dim in dims)
    hint = f"for scores {scores.info} the target must be {wording.sizes(wanted)}, and it is {target.info}"
    is_like_the_scores = target.shape == scores.shape and red.function == "cross_entropy"
    if target.shape == wanted or (is_like_the_scores and target.is_floating):
        return
    if scores.rank > 2 and target.shape == scores.shape[:-1]:
        last = axes.history(scores.axis(-1))
        yield Finding(
            f"{red.function} reads the classes from dim 1, and {words.shaped(scores)} has them last",
            [*last.movers[:1], last.setter, scores.maker],
            [classes, scores.axis(-1)],
            "use movedim(-1, 1), or flatten scores and target",
        )
    elif target.rank == len(wanted):
        at = next(at for at, size in enumerate(wanted) if target.shape[at] != size)
        yield from clash(hint, scores.axis(dims[at]), target.axis(at))
    elif is_like_the_scores:
        yield from wrong_rank(hint, target, advice="pass class numbers, or one-hot rows as floats")
    elif _squeezed(target.shape) == _squeezed(wanted) and target.rank > len(wanted) > 0:
        yield from wrong_rank(hint, target, advice="squeeze its dimension of size 1")
    else:
        yield from wrong_rank(hint, scores, target, advice="give it one class number for each row of scores")


@explains("not implemented for", "multi-target not supported", "size mismatch", TARGET_DTYPE, NO_SUCH_DIM)
def swapped_operands(red: Vertex, failure: Failure) -> Findings:
    scores, target = red.tensor("input"), red.tensor("target")
    if scores and target and not scores.is_floating and target.is_floating and target.rank == scores.rank + 1:
        hint = f"{red.function} got {words.shaped(scores)} for its scores, and {words.shaped(target)} for its target"
        yield Finding(hint, advice="swap the two: the scores come first", rank=Rank.ROOT)


@explains(TARGET_DTYPE, "multi-target not supported")
def class_probabilities(red: Vertex, failure: Failure) -> Findings:
    """Probabilities that were taken for class numbers, since they don't have just the scores' shape."""
    scores, target = red.tensor("input"), red.tensor("target")
    if not (scores and target and target.is_floating and scores.rank == target.rank > 1):
        return
    if pair := next(differences([scores, target]), None):
        yield from clash(f"as probabilities, the target needs the scores' shape: {against(*pair)}", *pair)


@explains("weight tensor should be defined", "inconsistent weight size", BROADCAST)
def class_weights(red: Vertex, failure: Failure) -> Findings:
    scores, weight = red.tensor("input"), red.tensor("weight")
    if not (scores and scores.rank and weight and weight.rank == 1):
        return
    classes = classes_of(scores)
    if weight.numel != classes.size:
        hint = f"{words.subject(red)} got {wording.count(weight.numel, 'class weight')}"
        yield from clash(f"{hint} for {wording.count(classes.size, 'class')}", weight.axis(0), classes)


@explains("Expected non-empty vector or matrix")
def margin_scores(red: Vertex, failure: Failure) -> Findings:
    scores = red.tensor("input")
    if scores and scores.rank > 2:
        hint = f"{red.function} expects scores of [N,C] and got {words.shaped(scores)}"
        yield from wrong_rank(hint, scores, advice="flatten all but the classes into the batch")


def classes_of(scores: Vertex) -> Axis:
    return scores.axis(min(1, scores.rank - 1))


@explains(r"[Tt]arget size \(", "inconsistent target size", GROWTH)
def unequal_pair(red: Vertex, failure: Failure) -> Findings:
    """Unequal shapes in a loss that refuses to broadcast."""
    guess, target = red.tensor("input"), red.tensor("target")
    if guess and target and guess.shape != target.shape:
        yield from _unequal(red, guess, target, next(differences([guess, target]), None))


@explains(BROADCAST, EXPANSION)
def unbroadcastable_pair(red: Vertex, failure: Failure) -> Findings:
    tensors = _compared(red)
    if pair := disagreement(failure, tensors):
        yield from _unequal(red, pair[0].tensor, pair[1].tensor, pair)


@explains("should have same dimension", "expected to have the same number of dimensions")
def unequal_ranks(red: Vertex, failure: Failure) -> Findings:
    tensors = _compared(red)
    if other := next((tensor for tensor in tensors if tensor.rank != tensors[0].rank), None):
        yield from _unequal(red, tensors[0], other, None)


def _compared(red: Vertex) -> list[Vertex]:
    """The operands that a loss takes element by element."""
    roles = ["input", "input1", "input2", "anchor", "positive", "negative"]
    if red.function != "cosine_embedding_loss":
        roles.append("target")
    return present(*map(red.tensor, roles))


def _unequal(red: Vertex, first: Vertex, second: Vertex, pair: tuple[Axis, Axis] | None) -> Findings:
    hint = f"{red.function} needs equal shapes"
    if first.rank == second.rank and pair:
        yield from mismatch(f"{hint}: {against(*pair)}", *pair)
        return
    hint += f" and got {words.shaped(first)} and {words.shaped(second)}"
    longer = max(first, second, key=lambda tensor: tensor.rank)
    advice = f"give both the same shape, such as {wording.sizes(longer.shape)}"
    if second is red.tensor("target") and first.shape[:-1] == second.shape and red.function in ops.PAIR_LOSSES:
        advice = "if the target holds class numbers, use cross_entropy; otherwise give it the prediction's shape"
    if _squeezed(first.shape) == _squeezed(second.shape) and 1 in longer.shape:
        hint += ", which differ only by a dimension of size 1"
        advice = f"squeeze that dimension of {words.name(longer)}, or unsqueeze the other"
    yield Finding(related=[lineage.last_reshaper(longer)], axes=pair or ())
    yield from wrong_rank(hint, first, second, advice=advice)


@explains(MISFIT)
def element_weights(red: Vertex, failure: Failure) -> Findings:
    guess = red.tensor("input")
    for role in ("weight", "pos_weight"):
        weight = red.tensor(role)
        if not (guess and weight) or (dim := overhang(weight, guess.shape)) is None:
            continue
        sides = weight.axis(dim), guess.axis(dim)
        if quotes(failure, sides[0].size, sides[1].size):
            yield from clash(f"the {role} has to broadcast to the scores: {against(*sides)}", *sides)


@explains("D target tensor expects", "multi-target not supported", BROADCAST)
def cosine_target(red: Vertex, failure: Failure) -> Findings:
    first, second, target = map(red.tensor, ("input1", "input2", "target"))
    if not (first and second and target) or disagreement(failure, [first, second]):
        return
    if odd := [tensor for tensor in (first, second) if tensor.rank != 2 and target.rank == 1]:
        hint = f"{red.function} expects inputs of [N,D] and got {words.shaped(odd[0])}"
        yield from wrong_rank(hint, *odd, advice=into_layout(odd[0], 2, "[N,D]"))
        return
    hint = f"{red.function} needs one target for each row of {words.shaped(first)} and got {words.shaped(target)}"
    if target.rank != first.rank - 1:
        yield from wrong_rank(hint, target, advice=f"make the target {wording.sizes(first.shape[:-1])}")
    elif target.rank == 1 and target.shape[0] != first.shape[0]:
        yield from clash(hint, first.axis(0), target.axis(0))


@explains("var is of incorrect size")
def gaussian_variance(red: Vertex, failure: Failure) -> Findings:
    mean, variance = red.tensor("input"), red.tensor("var")
    if not (mean and variance):
        return
    hint = f"the variance {words.shaped(variance)} needs the shape of {words.shaped(mean)}"
    hint += ", though one of its sizes may be 1, or the last left out"
    if mean.rank - variance.rank not in (0, 1):
        yield from wrong_rank(hint, variance, mean, advice=f"make the variance {wording.sizes(mean.shape)}")
        return
    if wrong := [dim for dim in range(variance.rank) if variance.shape[dim] != mean.shape[dim]]:
        dim = min(wrong, key=lambda dim: variance.shape[dim] == 1)
        yield from clash(hint, variance.axis(dim), mean.axis(dim))


def _squeezed(shape: tuple[int, ...]) -> list[int]:
    return [size for size in shape if size != 1]


_OF_CLASSES = ops.CLASS_LOSSES | {"multi_margin_loss"}
_OF_PAIRS = ops.PAIR_LOSSES | ops.MARGIN_LOSSES | {"gaussian_nll_loss"}
RULES: Explanations = [
    (_OF_CLASSES, swapped_operands),
    (_OF_CLASSES, class_targets),
    ({"cross_entropy"}, class_probabilities),
    (_OF_CLASSES, class_weights),
    ({"multi_margin_loss", "multilabel_margin_loss"}, margin_scores),
    (_OF_PAIRS, unequal_pair),
    (_OF_PAIRS | ops.RANKING_LOSSES | ops.TRIPLET_LOSSES, unbroadcastable_pair),
    (ops.RANKING_LOSSES | ops.TRIPLET_LOSSES, unequal_ranks),
    (_OF_PAIRS, element_weights),
    ({"cosine_embedding_loss"}, cosine_target),
    ({"gaussian_nll_loss"}, gaussian_variance),
]
