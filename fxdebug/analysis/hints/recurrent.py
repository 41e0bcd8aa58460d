"""Inputs and states that don't fit a recurrent layer or a cell."""

from fxdebug.analysis import lineage, words
from fxdebug.analysis.finding import Finding, Findings, clash, wrong_rank
from fxdebug.analysis.graph import Vertex
from fxdebug.analysis.hints.error_messages import NO_SUCH_DIM, PRODUCT, Explanations, explains
from fxdebug.analysis.hints.products import wrong_width
from fxdebug.schema import ops, wording
from fxdebug.schema.data import Failure


@explains("inconsistent input_size")
def cell_width(red: Vertex, failure: Failure) -> Findings:
    tensor, weight = red.tensor("input"), red.tensor("weight_ih")
    if tensor and weight and tensor.rank == weight.rank == 2:
        yield from wrong_width(red, tensor.axis(1), weight.shape[1], "feature", weight.axis(1))


@explains("inconsistent hidden_size", r"doesn't match hidden\S* batch size", NO_SUCH_DIM, PRODUCT)
def cell_state(red: Vertex, failure: Failure) -> Findings:
    tensor, weight = red.tensor("input"), red.tensor("weight_hh")
    if not (tensor and weight and tensor.rank == weight.rank == 2):
        return
    wanted = (tensor.shape[0], weight.shape[1])
    if state := next((state for state in red.tensors("hx") if state.shape != wanted), None):
        yield from _wrong_state(red, state, wanted, "[batch,hidden]")


@explains(r"Cell: Expected (hidden|hx\[\d\]) to be 1D or 2D")
def cell_state_rank(red: Vertex, failure: Failure) -> Findings:
    """A cell's own check of its state's rank, in Python, before its op."""
    tensor, width = red.tensor("input"), red.node.facts.get("layer_settings", {}).get("hidden_size")
    state = next((state for state in red.tensors("hx") if state.rank not in (1, 2)), None)
    if tensor and state and width:
        layout = "[batch,hidden]" if tensor.rank == 2 else "[hidden]"
        yield from _wrong_state(red, state, (*tensor.shape[:-1], width), layout)


@explains(
    "lstm_cell expects two hidden states",
    r"lstm_cell\(\): argument 'hx'.* not Tensor",
    r"LSTMCell: Expected hx\[\d\]",
    "hx and cx should also be",
)
def lone_state(red: Vertex, failure: Failure) -> Findings:
    if state := red.tensor("hx"):
        yield _no_pair(words.subject(red), state)


@explains("index 1 is out of bounds for dimension 0")
def indexed_lone_state(red: Vertex, failure: Failure) -> Findings:
    """A lone state that an LSTM of one layer fails on while it takes the pair (h, c) apart."""
    if (state := red.tensor("input")) and red.graph.module_types.get(red.node.module) == "LSTM":
        yield _no_pair(red.node.module or red.graph.name, state)


def _no_pair(layer: str, state: Vertex) -> Finding:
    hint = f"{layer} expects its state as a pair (h, c) and got only {words.shaped(state)}"
    return Finding(hint, [state.maker], advice="pass both, or None to start from zeros")


@explains("must be equal to input_size")
def layer_width(red: Vertex, failure: Failure) -> Findings:
    """The check of the input's width that nn.LSTM, nn.GRU and nn.RNN make in Python, before their op."""
    tensor, wanted = red.tensor("input"), red.node.facts.get("layer_settings", {}).get("input_size")
    if tensor and tensor.rank and wanted:
        yield from wrong_width(red, tensor.axis(-1), wanted, "feature")


@explains(r"Expected hidden(\[\d\])? size", "should also be")
def layer_state(red: Vertex, failure: Failure) -> Findings:
    settings, tensor = red.node.facts.get("layer_settings", {}), red.tensor("input")
    if "num_layers" not in settings or "hidden_size" not in settings or not tensor or tensor.rank not in (2, 3):
        return
    if "hx and cx" in failure.message and red.tensor("hx"):
        return  # it is no pair
    stacked = settings["num_layers"] * (2 if settings.get("bidirectional") else 1)
    is_batch_first = bool(settings.get("batch_first"))
    dim = 0 if is_batch_first else 1
    batch = (tensor.shape[dim],) if tensor.rank == 3 else ()
    widths = (settings.get("proj_size") or settings["hidden_size"], settings["hidden_size"])
    layout = "[layers·directions,batch,hidden]" if batch else "[layers·directions,hidden]"
    for state, width in zip(red.tensors("hx"), widths, strict=False):
        wanted = (stacked, *batch, width)
        if state.shape == wanted:
            continue
        yield from _wrong_state(red, state, wanted, layout)
        yield Finding(related=[lineage.last_reshaper(tensor)])
        if batch and state.rank == 3 and state.shape[1] != batch[0] and state.shape[1] in tensor.shape[:2]:
            hint = f"with batch_first={is_batch_first} the batch is dim {dim} of {words.shaped(tensor)}"
            advice = f"size the state by dim {dim} of the input"
            advice += f"; or, if {state.shape[1]} is the batch, set batch_first={not is_batch_first}"
            yield Finding(
                f"{hint}, and {state.shape[1]} is its number of steps", axes=[tensor.axis(dim)], advice=advice
            )
        return


def _wrong_state(red: Vertex, state: Vertex, wanted: tuple[int, ...], layout: str) -> Findings:
    hint = f"{words.subject(red)} expects a state of {layout} = {wording.sizes(wanted)} and got {state.info}"
    advice = f"make the state {wording.sizes(wanted)}, with the batch size of each input, or pass None for zeros"
    if state.rank != len(wanted):
        yield from wrong_rank(hint, state, advice=advice)
    else:
        wrong = (state.axis(dim) for dim, size in enumerate(wanted) if state.shape[dim] != size)
        yield from clash(hint, *wrong, advice=advice)


RULES: Explanations = [
    (ops.CELLS, cell_width),
    (ops.CELLS, cell_state),
    ({"python"}, cell_state_rank),
    ({"python", "lstm_cell"}, lone_state),
    ({"getitem"}, indexed_lone_state),
    ({"python"}, layer_width),
    ({"python"}, layer_state),
]
