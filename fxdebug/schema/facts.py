"""What a node holds as free-form JSON: the keys of its `facts`, and the form of its arguments.

An argument is itself if JSON can hold it, and a sequence is a list. Anything else is an object with one key:

    {"node": name}    a tensor            {"slice": [start, stop, step]}
    {"module": path}  a module's call     {"dict": {key: argument}}
    {"text": text}    whatever is left, such as a dtype, inf or Ellipsis
"""

import math
from collections.abc import Callable
from typing import Any, Literal, TypedDict

Argument = Any  # in the form above; in a `Blame`, before nodes have names, still the tape's own object
Number = float | str | None  # "nan", "inf" and "-inf" stand as text, which `float` reads back; None is unknown
Curve = tuple[Number, ...]
Range = list[float | str] | None  # the least and the greatest element
# How an exception descends from a non-finite value: it was refused, failed a check, left a lookup empty, became an
# index, decided a branch, or was taken out of torch.
Link = Literal["operand", "check", "size", "index", "branch", "python"]
# The ways to lose a graph
Cut = Literal[
    "detach", "no_grad", "sample", "reentrant", "gradient", "discrete", "copy", "python", "constant", "unseen"
]

ELLIPSIS = {"text": "Ellipsis"}
WHOLE_SLICE = {"slice": [None, None, None]}
INFINITIES = ({"text": "inf"}, {"text": "-inf"})
_MAX_TEXT = 200


class Mismatch(TypedDict, total=False):
    """What `compare` measured at the red node. The reference's nodes aren't in the report, so text names them."""

    factor: float  # by which the weight, the result or the operand's gradient is a multiple of the reference's

    # A weight
    their_weight: str
    is_transposed: bool
    is_used_transposed: bool  # by one side's op, as `linear` does
    equal_weight: str  # another of the reference's, whose values it holds
    differing: list[int]  # how many elements, and of how many
    first_difference: list[Any]  # its place, and the Number on each side
    is_reordered: bool
    filled_with: float | str
    is_unrelated: bool

    # An op, or the output
    their_result: str
    other_settings: list[list[Any]]  # than the reference's same op: each a name, and the argument on each side
    variance: str  # inside the reference's fused norm, which the op adds to
    own_eps: Argument
    their_eps: Argument
    strays: list[Any]  # how many elements differ, if few do, and the index that they share, with None for a slice
    is_extra_op: bool
    their_op: str  # which takes the same operands
    has_lone_bias: bool  # only one side's op has a bias
    other_operands: list[list[str]]  # each the tensor that it takes, and the one that the reference's op takes
    coarse_dtype: str  # if the two sides compute it in different ones
    cancellation: list[float | str]  # the size of the numbers that it subtracts, and of what is left
    their_output: str
    their_lone_op: str  # which makes a write or an output that the candidate lacks

    # An op that sends a wrong gradient back
    gradient_of: Argument
    they_have_no_gradient: bool
    is_at_a_kink: bool  # it chooses between elements, as `relu` does, and its operand differs by rounding


class Facts(TypedDict, total=False):
    """What was read off the real tensors for the hints. A report from a later release may have more keys."""

    # An op that made NaN or inf
    made: Number  # its first bad element
    operand_values: list[Number]  # at that place
    operand_bounds: list[Range]
    masks: list[Argument]  # the nodes that wrote its operands' harmless infinities
    mask_shares: list[int]  # how many of those that did the harm each wrote; absent if that can't be told
    underflow: list[list[Any]]  # the result that rounded to 0, and the tiny or huge ones behind it, each with a Number
    infinite_divisor: Argument  # that made a 0
    nothing_counted: list[Any]  # the test, loss or input behind a 0, and its operand with a place and the Number there
    made_from: str  # the caller's name for it, or for the array or list that it was converted from
    turned_to_nan_in: list[Argument]
    largest: list[list[Any]]  # its largest operand and those that it owes its size to, each with that size
    zero_slice: int  # of a weight that is divided by its length
    masked_rows: int  # rows of an attention that see no key
    rows: int
    first_masked_row: list[int]
    is_all_padding: bool
    all_ignored: int  # the `ignore_index` that every target has
    weightless_targets: bool
    short_sample: int  # one that has too few frames for CTC
    frames: int
    frames_needed: int
    source_is_known: bool  # of a bad or huge value that was brought in: a hint names the step or the sample

    # A tensor
    tensor_type: str  # if it is of a subclass

    # An op that raised
    like_shapes: dict[str, list[int]]  # of the parameters that had yet to run, by their paths
    own_error: str  # the op's message, where another exception was raised from it
    out_of_memory: bool
    asserted: bool  # its kernel ended in a device-side assert, whose message says nothing of the cause
    nonfinite_value: Argument  # that the error descends from
    nonfinite_via: Argument  # the op that took it in
    nonfinite_link: Link
    nonfinite_operand_born_in: Argument
    offenders: list[list[Any]]  # the elements that failed a check, each a tensor, a place and a Number
    offender_count: list[int]  # how many are like them, and of how many
    bad_index: int  # the first that is out of range
    bad_index_at: list[int]
    bad_indices: int
    bad_item: int  # which item of the subscript holds it
    highest_index: int
    index_limit: int
    zero_row: list[int]  # of weights to sample from
    equal_rows: list[int] | None
    is_symmetric: bool
    eigenvalue_bounds: Range

    # A line of Python that raised
    outside_the_models: bool  # of a program
    layer_settings: dict[str, int]  # of the stock module that refused its input
    names: int  # on the left of an unpacking
    unpacked: str  # the text on its right
    shape_of: str  # the tensor, if that is a shape
    returned_none: Argument  # the module that has just done so
    last_op_before_none: Argument
    wrong_input_count: str

    # The backward pass
    autograd_node: str
    on_arrival: bool  # the gradient was bad before the node's formula ran
    gradient_made: Number
    gradient_slot: int  # which of the node's results that is
    gradient_dtype: str
    incoming_value: Number
    incoming_bounds: Range
    saved_values: list[list[Any]]  # each a name and a Number
    closest_values: list[float]  # in a spectrum
    spoiled: Argument  # the saved tensor that was written in place
    spoiled_by: Argument
    is_carried: bool  # the op is of an earlier call, which a state that was carried over leads back to
    is_stale: bool  # the model keeps this tensor, and an earlier backward has freed the graph that computed it
    # Where no recorded op wrote it: the place of the step or of the line that does, such as "train.py:9", and that
    # line's name for it. Failing those, the place of the backward that the write came before.
    spoiled_at: str
    spoiled_as: str
    spoiled_before: str

    recomputed: bool  # the error came from running a checkpoint's code again
    appends: list[Argument]  # the ops in it that join new tensors to older ones

    # A `backward` or `grad` that autograd refused to start
    cuts: list[list[Any]]  # each a `Cut`, the op that made it, and the tensor or the read before it
    frozen: list[Argument]  # one of the weights behind the result, none of which takes a gradient
    unreached: Argument  # the tensor whose gradient was asked for
    is_an_offshoot: bool  # it was made from one that the result does depend on

    # An optimiser's step, or the clipping before it
    optimiser: str
    weight_dtype: str
    settings: dict[str, Number]  # the numbers in the first spoiled weight's group, such as lr and eps
    gradient_at: Number  # at its first bad element
    gradient_norm: Number
    state_at: dict[str, Number]  # the optimiser's own tensors, at that element
    bad_state: str  # the one of them that isn't finite, if the weights still are
    clipped_norm: Number

    # The op or weight at which two models first differ
    mismatch: Mismatch

    # The op at which compiled code first differs from its eager code
    compile_stage: str  # empty if it isn't known, and so is the next
    compile_step: str  # within that stage
    op_before: list[Any]  # the first that differs in the graph before that step: its function, and its plain numbers
    op_after: list[Any]  # one of the two is left out where only the other graph has an op
    inductor_passes: list[str]  # those of that step that changed the op
    miscompiled_op: str  # whose kernel is wrong


NodeFact = Literal[
    "masks",
    "infinite_divisor",
    "turned_to_nan_in",
    "nonfinite_value",
    "nonfinite_via",
    "nonfinite_operand_born_in",
    "last_op_before_none",
    "appends",
    "frozen",
    "unreached",
    "spoiled",
    "spoiled_by",
]


def as_fact(number: float | complex | None) -> Any:
    """The number as a `Number`. A complex one counts as unknown."""
    if number is None or isinstance(number, complex):
        return None
    return number if isinstance(number, int) or math.isfinite(number) else str(number)


def encode(item: Any, describe: Callable[[Any], Argument]) -> Argument:
    """An argument as JSON. `describe` gives the form of what is neither plain data nor a container."""
    if item is None or type(item) in (bool, int) or (type(item) is float and math.isfinite(item)):
        return item
    if isinstance(item, str):
        return item[:_MAX_TEXT]
    if isinstance(item, list | tuple):
        return [encode(entry, describe) for entry in item]
    if isinstance(item, dict):
        return {"dict": {str(key): encode(entry, describe) for key, entry in item.items()}}
    if isinstance(item, slice):
        return {"slice": encode((item.start, item.stop, item.step), describe)}
    return describe(item)


def as_node(name: str) -> Argument:
    return {"node": name}


def as_module(path: str) -> Argument:
    return {"module": path}


def as_text(text: str) -> Argument:
    return {"text": text[:_MAX_TEXT]}


def part(item: Argument, form: Literal["node", "module", "slice", "dict", "text"], otherwise: Any = None) -> Any:
    """What an argument holds, if it has this form."""
    return item.get(form, otherwise) if isinstance(item, dict) else otherwise
