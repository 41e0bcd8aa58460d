"""Operands of the wrong dtype or on the wrong device: which is the odd one, and where it came from."""

import re
from collections import Counter
from collections.abc import Callable

from fxdebug.analysis import lineage, words
from fxdebug.analysis.finding import Finding, Findings, present
from fxdebug.analysis.graph import Vertex
from fxdebug.analysis.hints.error_messages import TARGET_DTYPE, Explanations, explains
from fxdebug.schema import ops
from fxdebug.schema.data import Failure

# How errors spell each dtype, also within names such as `torch.cuda.HalfTensor`. The first that fits counts.
_SPELLINGS = {
    "complex32": r"ComplexHalf|complex<c10::Half>",
    "complex64": r"ComplexFloat|complex<float>",
    "complex128": r"ComplexDouble|complex<double>",
    "bfloat16": r"BFloat16",
    "float16": r"Half",
    "float32": r"Float(?!\d|ing)|\bfloat\b",
    "float64": r"Double|\bdouble\b",
    "int64": r"Long|\blong( int| long)?\b|__int64",
    "int16": r"Short|\bshort( int)?\b",
    "int32": r"(?<!U)Int(?![a-z\d])|\bint\b",
    "uint8": r"Byte|unsigned char",
    "int8": r"Char|signed char",
    "bool": r"Bool",
}
_DTYPE = re.compile("|".join(rf"(?P<{dtype}>{text}|\b{dtype}\b)" for dtype, text in _SPELLINGS.items()))
_AUTOCAST = {"float16", "bfloat16", "float32"}
_TIE_BREAKS = {"float32": 1, "cpu": -1}  # where the weights don't tell: float32 is usual, and the CPU is the mistake
_OF_BITS = ops.words("invert and or xor")
_CASTS = {"float32": "float()", "float64": "double()", "float16": "half()", "int64": "long()"}
_MASKS = ("mask", "condition")
_UNCOMPARED = (*_MASKS, "index", "key_padding_mask")


def _named(text: str) -> list[str]:
    """The dtypes that an error names, in its order."""
    return [found.lastgroup for found in _DTYPE.finditer(text) if found.lastgroup]


def _is_index(red: Vertex, role: str, tensor: Vertex) -> bool:
    if red.function == "cross_entropy":  # a target of the scores' shape holds probabilities
        scores = red.tensor("input")
        return role == "target" and scores is not None and scores.shape != tensor.shape
    if red.function in ("nll_loss", "multi_margin_loss", "multilabel_margin_loss"):
        return role == "target"
    is_lookup = red.function in ("embedding", "embedding_bag", "one_hot")
    return role in ("input", "offsets") if is_lookup else role.startswith("index")


@explains(
    "'indices' to have (one of the following )?scalar type",
    "expected indices to be long",
    "used as indices must be",
    r"Expected (dtype int\d+.*|a long tensor) for index",
    "dtype of indices should be",
    "only applicable to index tensor",
    TARGET_DTYPE,
)
def index_dtype(red: Vertex, failure: Failure) -> Findings:
    accepted = {"int64", "bool", "uint8"} if red.function in ops.SUBSCRIPTS | {"index", "index_put"} else {"int64"}
    odd = [(role, v) for role, v in red.roles() if _is_index(red, role, v) and v.dtype not in accepted]
    if odd:
        role, tensor = min(odd, key=lambda pair: pair[1].dtype == "int32")  # which some ops take
        needs = "int64 class numbers" if role == "target" else "int64 indices"
        hint = f"{words.subject(red)} needs {needs} and got {words.shaped(tensor)}"
        yield from _blame(hint, tensor, "long()")


@explains(
    "only supports boolean masks",
    "expected BoolTensor for mask",
    "(Mask must|predicate to|mask dtype to) be [Bb]ool",
    "condition to be a boolean tensor",
    "only bool and floating types of",
    "attn_mask dtype to be bool",
)
def mask_dtype(red: Vertex, failure: Failure) -> Findings:
    for role, tensor in red.roles():
        if role in _MASKS:
            needs = "a bool"
        elif role.endswith("_mask") and role in failure.message and not tensor.is_floating:
            needs = "a bool or floating"  # an attention mask may also be added to the scores
        else:
            continue
        if tensor.dtype != "bool":
            hint = f"{words.subject(red)} needs {needs} {role} and got {words.shaped(tensor)}"
            yield from _blame(hint, tensor, "bool()")


@explains(
    "(?<!_index\" )not implemented for '",
    "operator, (with|on) (a|two) bool tensor",
    "Low precision dtypes not supported",
)
def unsupported_dtype(red: Vertex, failure: Failure) -> Findings:
    named = [*_named(failure.message)[-1:], *re.findall(r"for '(\w+)'", failure.message.lower())]
    yield from _refused(red, [tensor for tensor in red.operands if tensor.dtype in named])


@explains("floating.point (or complex|and complex|dtypes)")
def not_floating(red: Vertex, failure: Failure) -> Findings:
    named = _named(failure.message)
    tensors = [tensor for tensor in red.operands if tensor.dtype in named] if named else red.operands[:1]
    yield from _refused(red, [tensor for tensor in tensors if not tensor.is_floating])


@explains(r"operator\.invert\) is only implemented on integer")
def inverted_floats(red: Vertex, failure: Failure) -> Findings:
    yield from _refused(red, red.operands)


def _refused(red: Vertex, tensors: list[Vertex]) -> Findings:
    indices = [tensor for role, tensor in red.roles() if _is_index(red, role, tensor)]
    if tensors and red.node.kind != "marker":
        tensor = min(tensors, key=lambda tensor: tensor in indices)
        hint = f"{words.operation(red)} doesn't take {tensor.dtype}"
        if tensor.dtype.endswith("float16"):  # another device may have the kernel
            hint += f" on {tensor.info.device}"
        cast = "long()" if tensor in indices else _cast_that_is_taken(red, tensor)
        yield from _blame(f"{hint} and got {words.shaped(tensor)}", tensor, cast)


def _cast_that_is_taken(red: Vertex, tensor: Vertex) -> str:
    """The method that gives an op a dtype for which it has a kernel, or nothing if that can't be told."""
    if red.function in _OF_BITS or red.function.startswith("bitwise_"):
        return "bool()"
    return "" if tensor.dtype in ("float32", "float64") or "complex" in tensor.dtype else "float()"


@explains("can't be cast")
def narrow_result(red: Vertex, failure: Failure) -> Findings:
    if red.node.inplace and red.operands:
        target = red.tensor("out") or red.operands[0]
        hint = f"in place, the result has to fit {words.shaped(target)}"
        yield from _blame(hint, target, "")
        yield Finding(advice="write it out of place, or cast first")
    else:  # the op works in place on a copy of one of its operands
        yield from mixed_dtypes.rule(red, failure)


@explains(
    "same (dtype|scalar type|data type|type as)",
    r"to have (scalar )?type \w+;? but got",
    "[Ee]xpected (object of )?scalar type .* but",
    r"Input type \(.*\) and \w+ type",
    "Found dtype .* but expected",
    "expected dtype .* but got",
    "dtypes (must be the same|match)",
    "mixed dtype",
    "get_mkldnn_dtype: unsupported",
    "self.dtype to be equal to src.dtype",
    "out tensor to have dtype|dtype for input and out to match",
    "match query('s)? dtype",
    "Type promoting not supported",
    r"^\w+ did not match \w+$",
)
def mixed_dtypes(red: Vertex, failure: Failure) -> Findings:
    compared = [tensor for role, tensor in red.roles() if _is_compared(red, role, tensor)]
    pair = _odd_one_out(_spoken_of(compared, failure), lambda tensor: tensor.dtype)
    if pair and red.node.kind != "marker":
        odd, usual = pair
        if usual.dtype.startswith(("int", "uint", "bool")) and odd.is_floating:
            odd, usual = usual, odd  # the other cast would lose the fractions
        hint = f"{words.name(odd)} is {odd.dtype} but {words.name(usual)} is {usual.dtype}"
        yield from _blame(hint, odd, _cast_to(usual.dtype))
        origin = lineage.dtype_descent(usual).origin
        if not origin.is_outsider:
            yield Finding(related=[origin])


def _is_compared(red: Vertex, role: str, tensor: Vertex) -> bool:
    """Whether the op wants this operand in the same dtype as the others."""
    if role == "attn_mask":
        return tensor.is_floating
    return not (role.startswith(_UNCOMPARED) or _is_index(red, role, tensor))


def _spoken_of(tensors: list[Vertex], failure: Failure) -> list[Vertex]:
    """Those of the dtypes that the error compares, if it names them. Autocast may have changed one on the way."""
    named = set(_named(failure.message))
    if len(named) < 2:
        return tensors
    if (named & _AUTOCAST) - {tensor.dtype for tensor in tensors}:
        named |= _AUTOCAST
    return [tensor for tensor in tensors if tensor.dtype in named]


@explains("RNN input dtype .* does not match weight dtype", "input must have the type")
def recurrent_dtype(red: Vertex, failure: Failure) -> Findings:
    """A recurrent layer's own check of the dtype, in Python, where its weights are no operands."""
    tensor = next(iter(red.tensors("input")), None)  # a packed sequence begins with its data
    if not (tensor and "layer_settings" in red.node.facts):
        return
    if others := [dtype for dtype in _named(failure.message) if dtype != tensor.dtype]:
        hint = f"{words.subject(red)} has {others[0]} weights and got {words.shaped(tensor)}"
        yield from _blame(hint, tensor, _cast_to(others[0]))


def _odd_one_out(tensors: list[Vertex], trait: Callable[[Vertex], str]) -> tuple[Vertex, Vertex] | None:
    """The operand that is least like the model's parameters, and one that is most like them."""
    if len(set(map(trait, tensors))) < 2:
        return None
    vertices = tensors[0].graph.vertices
    weights = Counter(trait(vertex) for vertex in vertices if vertex.node.kind == "parameter")
    outsiders = Counter(trait(vertex) for vertex in vertices if vertex.is_outsider)

    def usualness(tensor: Vertex) -> tuple[int, int, int]:
        kind = trait(tensor)
        return weights[kind], _TIE_BREAKS.get(kind, 0), outsiders[kind]

    odd = min(tensors, key=lambda tensor: (usualness(tensor), tensor.is_stored))
    others = [tensor for tensor in tensors if trait(tensor) != trait(odd)]
    return odd, max(others, key=lambda tensor: (usualness(tensor), words.is_named(tensor)))


def _cast_to(dtype: str) -> str:
    return _CASTS.get(dtype, f"to(torch.{dtype})")


def _blame(hint: str, tensor: Vertex, cast: str) -> Findings:
    """A tensor of the wrong dtype, and where it got that. `cast` is the method that mends it, if one does."""
    origin, mixer = lineage.dtype_descent(tensor)
    advice = ""
    if origin.node.kind == "parameter" and cast:
        advice = f"call {cast} on the module that holds {words.name(origin)}"
    elif cast:  # a tensor that was promoted is best cast where its dtype came in
        is_promoted = mixer is not None and tensor.is_floating and cast not in ("long()", "bool()")
        advice = f"call {cast} on {words.name(tensor)}"
        if is_promoted or not words.is_named(tensor):
            advice = f"call {cast} on {'' if origin.is_outsider else 'the result of '}{words.source(origin)}"
    yield Finding(hint, present(mixer, origin, lineage.value_maker(tensor).maker), advice=advice)
    if origin is not tensor or origin.node.kind not in ("input", "parameter", "buffer"):
        spread = f", and {words.source(mixer)} promoted the rest to it" if mixer else ""
        yield Finding(f"the {tensor.dtype} comes from {words.source(origin)}{spread}")


@explains(
    "(same|expected|different) device",
    r"Input type \((torch\.|\w+Type\))",  # such names tell the device too
    r"[Ee]xpected .*to be on (CPU|GPU|cpu|cuda|mps|device)",
    r"but expected on \w+",
    r"but got tensor with \S+ (Device|Backend)",
    r"must be (a CUDA tensor|on CUDA)|is_cuda\(\) to be true",
    "Placeholder storage has not been allocated",
)
def wrong_device(red: Vertex, failure: Failure) -> Findings:
    placed = [tensor for tensor in red.operands if tensor.rank or tensor.info.device != "cpu"]
    pair = _odd_one_out(placed, lambda tensor: tensor.info.device)
    if pair is None:
        return
    odd, usual = pair
    origin, other = lineage.device_descent(odd).origin, lineage.device_descent(usual).origin
    hint = f"{words.name(odd)} is on {odd.info.device} but {words.name(usual)} is on {usual.info.device}"
    yield Finding(hint, [origin] if other.is_outsider else [origin, other])
    if origin.node.kind == "constant":
        is_attribute = origin.node.target != words.UNNAMED
        advice = "register it with register_buffer: to() moves only parameters and buffers" if is_attribute else ""
        yield Finding(f"it comes from {words.source(origin)}", advice=advice)
    elif origin.function in ops.FACTORIES and "device" not in origin.node.kwargs and not origin.operands:
        advice = "give it device=, with the device of a tensor that it meets"
        yield Finding(f"it comes from {words.source(origin)}, which was given no device", advice=advice)
    elif origin is not odd or not odd.is_outsider:
        yield Finding(f"it comes from {words.source(origin)}")
    moved = f"the module that holds {words.name(origin)}" if origin.node.kind == "parameter" else words.name(odd)
    yield Finding(advice=f'move {moved} with to("{usual.info.device}")')


RULES: Explanations = [
    (None, index_dtype),
    (None, mask_dtype),
    (None, unsupported_dtype),
    (None, not_floating),
    ({"invert"}, inverted_floats),
    (None, narrow_result),
    (None, mixed_dtypes),
    ({"python"}, recurrent_dtype),
    (None, wrong_device),
]
