"""Operands of the wrong dtype or on the wrong device: which is the odd one, and where it came from."""

import re
from collections import Counter
from collections.abc import Callable

from fxdebug.analysis import lineage, words
from fxdebug.analysis.finding import Finding, Findings, Table
from fxdebug.analysis.graph import Vertex
from fxdebug.schema import ops
from fxdebug.schema.data import Failure

# Operands of different dtypes are often fine, as under autocast, so the error has to speak of them.
_OF_DTYPES = re.compile(
    r"dtype|scalar ?type|type \(|result type|implemented for|must be long|bool|LongTensor|floating.point",
    re.I,
)
_OF_DEVICES = re.compile(r"device|cuda|mps|xpu", re.I)
_UNSUPPORTED = re.compile(r"not implemented for '(\w+)'|complex dtypes?\. Got:? (\w+)|with (?:a|two) (bool) tensor")
_WANTS_FLOATS = re.compile(r"floating.point (?:or complex|and complex|dtypes)")
_C_NAMES = {
    "ComplexFloat": "complex64",
    "Long": "int64",
    "Int": "int32",
    "Short": "int16",
    "Char": "int8",
    "Byte": "uint8",
    "Half": "float16",
    "Float": "float32",
    "Double": "float64",
}
_MASKS = ("mask", "condition")
_UNCOMPARED = (*_MASKS, "index", "key_padding_mask")


def wrong_dtype(red: Vertex, failure: Failure) -> Findings:
    if failure.error_type == "TypeError" or not _OF_DTYPES.search(failure.message):
        return
    for check in (_index_dtype, _mask_dtype, _unsupported_dtype, _narrow_target, _mixed_dtypes):
        if findings := list(check(red, failure)):
            yield from findings
            return


def _is_index(red: Vertex, role: str, tensor: Vertex) -> bool:
    if red.function in ops.CLASS_LOSSES:  # a target of the scores' shape holds probabilities
        scores = red.tensor("input")
        return role == "target" and scores is not None and scores.shape != tensor.shape
    is_lookup = red.function in ("embedding", "embedding_bag", "one_hot")
    return role == "input" if is_lookup else role.startswith("index")


def _index_dtype(red: Vertex, failure: Failure) -> Findings:
    accepted = {"int64"} if red.function in ops.CLASS_LOSSES or red.function == "one_hot" else {"int64", "int32"}
    accepted |= {"bool", "uint8"} if red.function in ("getitem", "setitem", "index", "index_put") else set()
    for role, tensor in red.roles():
        if _is_index(red, role, tensor) and tensor.dtype not in accepted:
            needs = "int64 class numbers" if role == "target" else "int64 indices"
            yield from _blame(f"{words.subject(red)} needs {needs} and got {words.shaped(tensor)}", tensor)


def _mask_dtype(red: Vertex, failure: Failure) -> Findings:
    for role, tensor in red.roles():
        may_add = role.endswith("_mask")  # an attention mask may also be added to the scores
        if (role in _MASKS or may_add) and tensor.dtype != "bool" and not (may_add and tensor.is_floating):
            needs = f"a bool {'or floating ' * may_add}{role}"
            yield from _blame(f"{words.subject(red)} needs {needs} and got {words.shaped(tensor)}", tensor)


def _unsupported_dtype(red: Vertex, failure: Failure) -> Findings:
    found = _UNSUPPORTED.search(failure.message)
    named = next(filter(None, found.groups())) if found else ""
    dtype = "float32" if "`~`" in failure.message and not found else _C_NAMES.get(named, named.lower())
    if not found and _WANTS_FLOATS.search(failure.message) and red.operands and not red.operands[0].is_floating:
        dtype = red.operands[0].dtype
    for tensor in [tensor for tensor in red.operands if tensor.dtype == dtype][:1]:
        on = f" on {tensor.info.device}" * tensor.is_floating
        yield from _blame(
            f"{words.operation(red)} doesn't take {tensor.dtype}{on} and got {words.shaped(tensor)}", tensor
        )


def _narrow_target(red: Vertex, failure: Failure) -> Findings:
    if red.node.inplace and red.operands and "can't be cast" in failure.message:
        target = red.operands[0]
        hint = f"in place, the result has to fit {words.shaped(target)}; write it out of place, or cast first"
        yield from _blame(hint, target)


def _mixed_dtypes(red: Vertex, failure: Failure) -> Findings:
    compared = [
        tensor
        for role, tensor in red.roles()
        if not (role.startswith(_UNCOMPARED) or _is_index(red, role, tensor))
        and not (role == "attn_mask" and tensor.dtype == "bool")
    ]
    if red.node.kind == "marker":  # a stock layer's own check, which sees no weights
        if "layer_settings" in red.node.facts and "dtype" in failure.message and compared:
            yield from _blame("", compared[0])
    elif pair := _odd_one_out(compared, lambda tensor: tensor.dtype):
        odd, usual = pair
        hint = f"{words.name(odd)} is {odd.dtype} but {words.name(usual)} is {usual.dtype}"
        yield from _blame(hint, odd)
        origin = lineage.dtype_descent(usual).origin
        yield Finding(related=[origin] * (not origin.is_outsider))


def _odd_one_out(tensors: list[Vertex], trait: Callable[[Vertex], str]) -> tuple[Vertex, Vertex] | None:
    """The operand that is least like the model's parameters, and one that is most like them."""
    if len(set(map(trait, tensors))) < 2:
        return None
    vertices = tensors[0].graph.vertices
    weights = Counter(trait(vertex) for vertex in vertices if vertex.node.kind == "parameter")
    outsiders = Counter(trait(vertex) for vertex in vertices if vertex.is_outsider)

    def usualness(tensor: Vertex) -> tuple[int, int, int]:
        kind = trait(tensor)
        return weights[kind], (kind == "float32") - (kind == "cpu"), outsiders[kind]

    odd = min(tensors, key=lambda tensor: (usualness(tensor), tensor.is_stored))
    return odd, max((tensor for tensor in tensors if trait(tensor) != trait(odd)), key=usualness)


def _blame(hint: str, tensor: Vertex) -> Findings:
    origin, mixer = lineage.dtype_descent(tensor)
    yield Finding(hint, [*filter(None, [mixer]), origin, lineage.value_maker(tensor).maker])
    if origin is not tensor or origin.node.kind not in ("input", "parameter", "buffer"):
        spread = f", and {words.source(mixer)} promoted the rest to it" if mixer else ""
        yield Finding(f"the {tensor.dtype} comes from {words.source(origin)}{spread}")


def wrong_device(red: Vertex, failure: Failure) -> Findings:
    placed = [tensor for tensor in red.operands if tensor.rank or tensor.info.device != "cpu"]
    pair = _odd_one_out(placed, lambda tensor: tensor.info.device)
    if pair is None or not _OF_DEVICES.search(failure.message):
        return
    odd, usual = pair
    origin, other = lineage.device_descent(odd).origin, lineage.device_descent(usual).origin
    hint = f"{words.name(odd)} is on {odd.info.device} but {words.name(usual)} is on {usual.info.device}"
    yield Finding(hint, [origin, *[other] * (not other.is_outsider)])
    if origin.node.kind == "constant":
        yield Finding(f"it comes from {words.source(origin)}; to() moves only parameters and buffers")
    elif origin.function in ops.FACTORIES and "device" not in origin.node.kwargs and not origin.operands:
        yield Finding(f"it comes from {words.source(origin)}, which was given no device")
    elif origin is not odd or not odd.is_outsider:
        yield Finding(f"it comes from {words.source(origin)}")


RULES: Table = [(None, wrong_dtype), (None, wrong_device)]
