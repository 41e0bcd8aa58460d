"""A node's facts in words, for the viewer's panel."""

from collections.abc import Iterator, Mapping
from typing import Any

from fxdebug.schema.wording import number, sizes

Phrase = list[str | int]  # text, and between it the places of nodes among the run's

_MAX_ITEMS = 12

# A fact that is true or false needs no more than its title. One without a title says nothing to a reader.
TITLES = {
    "made": "First bad element",
    "operand_values": "Operands at that place",
    "operand_bounds": "",  # the inputs show their ranges
    "masks": "Masks written by",
    "mask_shares": "Harmful infinities that each wrote",
    "underflow": "The 0 goes back to",
    "infinite_divisor": "The 0 comes from a division by",
    "nothing_counted": "",  # the hint says what was counted
    "made_from": "The caller's name for it",
    "turned_to_nan_in": "Became NaN in",
    "largest": "Owes its size to",
    "zero_slice": "Slice of the weight that is all 0",
    "masked_rows": "Rows that see no key",
    "rows": "Rows in all",
    "first_masked_row": "First such row",
    "is_all_padding": "That row is all padding",
    "all_ignored": "Every target is the ignored index",
    "weightless_targets": "Every target has the weight 0",
    "short_sample": "Sample that is too short",
    "frames": "Frames that it has",
    "frames_needed": "Frames that it needs",
    "source_is_known": "",
    "mismatch": "",  # the hints say what was measured
    "tensor_type": "Class of the tensor",
    "like_shapes": "",
    "own_error": "The op's own error",
    "out_of_memory": "Memory ran out",
    "asserted": "Its kernel ended in a device-side assert",
    "nonfinite_value": "The error descends from",
    "nonfinite_via": "Which was taken in by",
    "nonfinite_link": "",  # the hint says how
    "nonfinite_operand_born_in": "That value was born in",
    "offenders": "Failed the check",
    "offender_count": "Elements like that",
    "bad_index": "First index out of range",
    "bad_index_at": "Place of that index",
    "bad_indices": "Indices out of range",
    "bad_item": "Item of the subscript that holds it",
    "highest_index": "Highest index",
    "index_limit": "Indices must be below",
    "zero_row": "Row whose weights are all 0",
    "equal_rows": "Rows that are equal",
    "is_symmetric": "The matrix is symmetric",
    "eigenvalue_bounds": "Eigenvalues",
    "outside_the_models": "The line lies outside every model",
    "layer_settings": "The layer's settings",
    "names": "Names to unpack into",
    "unpacked": "Unpacked from",
    "shape_of": "That is the shape of",
    "returned_none": "Module that returned None",
    "last_op_before_none": "Its last op",
    "wrong_input_count": "Wrong number of inputs",
    "autograd_node": "Autograd's name for it",
    "on_arrival": "The gradient was bad before its formula ran",
    "gradient_made": "First bad element of the outgoing gradient",
    "gradient_slot": "",  # of autograd's node, whose order is not that of the arguments
    "gradient_dtype": "Type of that gradient",
    "incoming_value": "Incoming gradient at that place",
    "incoming_bounds": "Incoming gradient",
    "saved_values": "Saved values at that place",
    "closest_values": "Closest values in the spectrum",
    "spoiled": "Saved tensor that was overwritten",
    "spoiled_by": "Overwritten by",
    "is_carried": "A state that was carried over leads back to it",
    "is_stale": "An earlier backward has freed its graph",
    "spoiled_at": "Overwritten at",
    "spoiled_as": "That line's name for it",
    "spoiled_before": "Overwritten before",
    "recomputed": "It failed while a checkpoint ran again",
    "appends": "Ops that join new tensors to older ones",
    "cuts": "",  # the hints say what cut the graph
    "frozen": "Frozen weight",
    "unreached": "Gradient asked for",
    "is_an_offshoot": "That tensor was made from one that the result uses",
    "optimiser": "Optimiser",
    "weight_dtype": "Type of the weights",
    "settings": "Its settings",
    "gradient_at": "Gradient at the first bad element",
    "gradient_norm": "Norm of the gradient",
    "state_at": "Optimiser's state at that element",
    "bad_state": "State that is not finite",
    "clipped_norm": "Norm before clipping",
    "compile_stage": "Stage of torch.compile",
    "compile_step": "Step within that stage",
    "op_before": "Op before that step",
    "op_after": "Op after that step",
    "inductor_passes": "Passes that changed it",
    "miscompiled_op": "Op whose kernel is wrong",
}
_BETWEEN = {"eigenvalue_bounds": " to ", "incoming_bounds": " to ", "offender_count": " of "}
_PLACES = ("first_masked_row", "bad_index_at", "zero_row")


def in_words(facts: Mapping[str, Any], places: Mapping[str, int]) -> Iterator[tuple[str, Phrase]]:
    """A title and a phrase for each fact that holds. `places` are those of the nodes, by name."""
    for key, fact in facts.items():
        title = TITLES.get(key, key)
        if not title or fact is None or fact is False or fact in ([], {}, ""):
            continue
        if key in _PLACES and isinstance(fact, list):
            fact = sizes(fact)
        yield title, [] if fact is True else _phrase(fact, places, _BETWEEN.get(key, ", "))


def _phrase(fact: Any, places: Mapping[str, int], between: str) -> Phrase:
    match fact:
        case {"node": str(name)}:
            return [places.get(name, name)]
        case {"module": str(text)} | {"text": str(text)} | str(text):
            return [text]
        case {"dict": dict(entries)} | dict(entries):
            return _phrase([[name, item] for name, item in entries.items()], places, between)
        case list() | tuple() if between == " " and all(type(item) is int for item in fact):  # a place in a tensor
            return [f"at {sizes(fact)}"] if fact else []
        case list() | tuple():
            parts = [part for item in fact[:_MAX_ITEMS] for part in (between, *_phrase(item, places, " "))]
            if len(fact) > _MAX_ITEMS:
                parts.append(f"{between}…")
            return parts[1:]
        case float() | None:
            return [number(fact)]
    return [str(fact)]
