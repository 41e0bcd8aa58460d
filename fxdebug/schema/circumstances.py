"""Facts about a failure that belong to no node: what the job did before it, and what lay around it.

Each one that is present becomes a hint, most of them in analysis/hints/circumstances.py.
"""

from typing import Literal, NotRequired, TypedDict

Keeper = Literal["variable", "cycle", "cache"]  # the second is of itertools, and the third of functools


class Sample(TypedDict, total=False):
    """The sample of a data set that holds some element of a batch. An index is text, since it may be any key."""

    found_by: Literal["size", "row", "value", "all"]  # a batch of one, the element's row, its value, or it is in each
    index: str
    index_in_subset: str
    row: int
    among: list[str]  # if no single one was found: the first of the indices that it is in, or else may be in
    batch_size: int


class OutlierFacts(TypedDict):
    """A finite element that is far outside what its input had held."""

    name: str
    value: float
    place: list[int]
    median: float  # of the tensor's magnitudes
    usual: float | None  # the largest magnitude before, if there was a before
    sample: Sample | None
    rising_for: NotRequired[int]  # batches, if it had begun to rise. `usual` is from before those.


class BadVariable(TypedDict):
    """A non-finite tensor in the caller's frame."""

    name: str
    flag: str
    place: list[int]
    autograd_node: str  # that made it, if any did
    sample: Sample | None


class LatestCall(TypedDict):
    """How a model's latest call ended, before a `backward` that found no graph."""

    model: str
    ended: Literal["with_graph", "under_no_grad", "frozen", "without_graph"]
    variables_with_graph: list[str]


class Unreached(TypedDict):
    """A tensor whose gradient was asked for, and that no graph leads to."""

    name: str
    requires_grad: bool
    offshoot_of: str  # the autograd node that made it from a tensor which the result does depend on


class OldGraph(TypedDict):
    """A part of the graph that an earlier backward pass has been through."""

    is_freed: bool  # or else it was retained, and an update has changed its weights
    is_carried: bool  # its layers have run again since, and the pass goes through both runs
    is_updated: bool  # an optimiser has stepped its weights since
    name: str  # of the tensor that leads into it; empty if unknown


class Misfit(TypedDict):
    """A weight whose optimiser state differs from it."""

    weight: str
    state: str
    trait: Literal["shape", "dtype", "device"]
    own: str
    held: str


class RefusedGradients(TypedDict):
    """The weights whose gradients an optimiser has refused, for being sparse or for being dense."""

    optimiser: str
    weights: list[str]
    are_sparse: bool


class Holder(TypedDict):
    """A variable in which tensors have piled up."""

    name: str
    tensors: int
    bytes: int  # with their graphs
    keeps_graphs: bool
    made: str  # the line that made the latest of them, such as "train.py:31"; empty if unknown
    kept: str  # the line that puts them there
    keeper: NotRequired[Keeper]


class MemoryFacts(TypedDict):
    """What held the memory when it ran out."""

    series: Literal["host_memory", "device_memory"]
    asked: int  # the bytes that could not be had; 0 if the error doesn't say
    in_use: int  # before that, at least
    at_calls: list[int]  # what was in use as some of the job's calls began
    holder: Holder | None  # one that accounts for it
    cycle_at: NotRequired[str]  # the line of a running loop over an itertools.cycle; empty if there is none
    batch: list[int]  # the shape of the largest input since the job last got through a step
    largest_batch: list[int]  # before that
    has_fitted: bool
    modules: dict[str, dict[str, int]]  # by path: its own "weights", "gradients", "state" and "activations" in bytes


class Circumstances(TypedDict, total=False):
    follows_from: tuple[str, str]  # when an earlier incident began, and its headline

    # The backward pass
    failed_outside: str  # an autograd node that raised, and is no part of a checked call
    failed_in_history: str  # one that is older than the call
    was_received: bool  # the gradient was finite until it was reduced across ranks
    latest_call: LatestCall
    unreached: Unreached
    old_graph: OldGraph
    is_incurable: bool  # by any loss scale

    # A device-side assert
    only_suspect: tuple[str, Literal["kernels", "values", "indices"]]  # the op, and what in it can have failed
    classes_in_loss: int  # of a cross_entropy whose labels were never seen

    # A loss that nothing recorded
    output_flag: str  # what the model's output held; empty if it was finite
    gradient_in_loss: tuple[str, bool]  # the autograd node, and whether the gradient was bad on reaching it
    input_is_unchecked: bool  # it was computed by code that isn't checked
    bad_variables: list[BadVariable]

    # The weights and the optimiser
    finite_after_call: tuple[int, int]  # the last call with finite gradients, and the failed one
    finite_after_update: int  # the last training step after which the weights were finite
    after_an_ordinary_update: int  # in its place, if that step was too ordinary to have the weights read
    spoiled_in_update: tuple[str, int]  # the optimiser that made the red weight non-finite, and its training step
    unusable_rates: list[tuple[Literal["complex", "string", "none"], str]]  # each with its value
    misfit: Misfit
    refused_gradients: RefusedGradients

    # The mistakes that were proved, the report's own first: each a key in analysis/mistakes.py, and its blanks
    mistakes: list[tuple[str, dict[str, object]]]

    memory: MemoryFacts  # which analysis/memory.py words
    lost_peer: bool  # a collective raised

    # The data
    bad_index_from: tuple[int, Sample]
    blank_from: tuple[float, Sample]  # the padding or ignored label that left nothing to attend to or to count
    bad_value_from: tuple[str, list[int], Sample]  # the flag and its place
    outlier: tuple[OutlierFacts, int | None]  # with its training step, if that is an earlier one
