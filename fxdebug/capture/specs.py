"""What the recorder needs to know about each torch function, worked out once from its name."""

from dataclasses import dataclass
from typing import Any, Literal

import torch

from fxdebug import compat
from fxdebug.schema.data import Kind, Opcode

Role = Literal[
    "ignored",  # touches no values: device, hooks, grad mode
    "size",  # reads a tensor's size or dtype, or touches its `.grad`
    "read",  # takes values out to Python
    "view",  # may return its first operand's memory
    "closed",  # makes finite results from finite operands, so it needs no screen
    "store",  # copies into its first operand; closed unless it narrows the dtype or stores an infinity
    "empty",  # returns leftover memory
    "compute",
    "opaque",  # a whole module or custom Function, whose inside the tracer doesn't see
]


def words(text: str) -> frozenset[str]:
    """A set of names, written as text."""
    return frozenset(text.split())


_ROLES: dict[Role, frozenset[str]] = {
    "ignored": words("""
        is_floating_point is_complex is_contiguous is_inference is_pinned is_shared is_signed is_conj is_neg
        is_coalesced is_set_to element_size get_device data_ptr untyped_storage storage storage_type
        storage_offset register_hook register_post_accumulate_grad_hook retain_grad record_stream hash dir
        result_type promote_types can_cast has_names dense_dim sparse_dim dim_order set_grad_enabled
        is_view is_zerotensor reduce_ex setstate device parse_to record_function_enter_new record_function_exit
    """),
    "size": words("shape size dim ndim ndimension numel nelement len stride is_same_size sym_size nbytes nnz"),
    "read": words("""
        item tolist numpy bool_of int_of float_of complex_of index_of array dlpack contains equal allclose
        is_nonzero format repr backward local_scalar_dense
    """),
    "view": words("""
        view view_as reshape reshape_as flatten unflatten ravel squeeze unsqueeze transpose t T mT H mH permute
        movedim moveaxis swapaxes swapdims adjoint expand expand_as broadcast_to narrow select slice getitem
        diagonal unfold as_strided split split_with_sizes tensor_split chunk unbind hsplit vsplit dsplit
        detach data alias contiguous to type type_as float double half bfloat16 cpu cuda real imag conj
        view_as_real view_as_complex atleast_1d atleast_2d atleast_3d unsafe_view requires_grad as_tensor
        share_memory
    """),
    "closed": words("""
        relu relu6 gelu silu tanh sigmoid softmax sin cos abs neg sign floor ceil clone cat stack repeat
        repeat_interleave tile roll flip tril triu gather index_select masked_select max_pool1d max_pool2d
        max_pool3d amax amin zeros ones zeros_like ones_like new_zeros new_ones rand randn rand_like randn_like
    """),
    "store": words("setitem copy"),
    "empty": words("empty empty_like new_empty empty_strided new_empty_strided"),
}
_ROLE_OF = {name: role for role, names in _ROLES.items() for name in names}
# The commonest ops whose result is always new memory, which allows a cheaper screen.
_ALLOCATING = words("""
    linear matmul mm bmm addmm baddbmm conv1d conv2d conv3d add sub rsub mul div pow exp log sqrt rsqrt sum mean
    layer_norm group_norm batch_norm rms_norm embedding scaled_dot_product_attention log_softmax leaky_relu
""")
_TENSOR_PROPERTIES = words("T mT H mH data real imag")
_OVERWRITING = words("copy fill zero normal uniform bernoulli random exponential set_data")
_CONVERSIONS = words("bool int float complex index")
_OPERATORS = words("add sub mul div truediv floordiv mod pow matmul and or xor lshift rshift")
_SYNONYMS = {
    "truediv": "div",
    "true_divide": "div",
    "divide": "div",
    "floordiv": "floor_divide",
    "mod": "remainder",
    "multiply": "mul",
    "subtract": "sub",
    "negative": "neg",
    "concat": "cat",
    "concatenate": "cat",
    "clip": "clamp",
    "arccos": "acos",
    "arcsin": "asin",
    "arctanh": "atanh",
    "arccosh": "acosh",
}
_NAMESPACES = ("torch.nn.functional", "torch.linalg", "torch.special", "torch.fft", "torch.sparse", "torch")


@dataclass(frozen=True, slots=True)
class Spec:
    """How a callable appears in the graph, and how it treats its operands."""

    name: str  # the bare name, the same for every spelling
    target: str
    opcode: Opcode = "call_function"
    role: Role = "compute"
    inplace: bool = False
    overwrites: bool = False  # in place, and the old contents don't matter
    repeatable: bool = False  # running it again on copies has no side effect
    kind: Kind = "op"
    allocates: bool = False


REWRITTEN = Spec("rewritten", "fxdebug.rewritten", role="view", kind="rewritten")
MARKER = Spec("python", "python", kind="marker")
PROBE = Spec("probe", "fxdebug.Probe", "call_module", "view", kind="probe")
OUTPUT = Spec("output", "output", "output", kind="output")
IGNORED = Spec("", "", role="ignored")

known: dict[Any, Spec] = {}


def describe(func: Any) -> Spec:
    """The spec of a function that a TorchFunctionMode was handed."""
    spec = known[func] = _describe(func)
    return spec


def _describe(func: Any) -> Spec:
    spelled = getattr(func, "__name__", type(func).__name__)
    if spelled in ("__get__", "__set__", "__delete__"):
        return _describe_property(spelled, property_name(func))
    opcode: Opcode = "call_function"
    if is_operator(func):
        spelled, target = spelled.partition(".")[0], str(func)
        from_torch = target.startswith("aten.")
    elif method := method_name(func):
        spelled, target, opcode, from_torch = method, method, "call_method", True
    else:
        target = _public_path(func, spelled)
        from_torch = target.startswith("torch.") and not target.startswith(("torch.distributed", "torch.autograd"))
    name, inplace = _bare_name(spelled)
    role = _ROLE_OF.get(name, "compute")
    kind: Kind = "read" if role == "read" else "op"
    allocates = from_torch and name in _ALLOCATING
    overwrites = inplace and name in _OVERWRITING
    return Spec(name.removesuffix("_of"), target, opcode, role, inplace, overwrites, from_torch, kind, allocates)


def is_operator(func: Any) -> bool:
    """Whether it is one of `torch.ops`."""
    return isinstance(func, compat.OpOverload | compat.OpOverloadPacket)


def property_name(accessor: Any) -> str:
    """The attribute behind the `__get__` or `__set__` of a tensor's property."""
    descriptor = accessor.__self__
    return str(getattr(getattr(descriptor, "fget", descriptor), "__name__", ""))


def method_name(func: Any) -> str:
    """The name under which `func` is a method of Tensor, or nothing."""
    name = getattr(func, "__name__", "")
    spellings = (name, f"__{name}__", f"__i{name.rstrip('_')}__")  # Tensor.__pow__ is a wrapper named pow
    return next((spelling for spelling in spellings if getattr(torch.Tensor, spelling, None) is func), "")


def _describe_property(access: str, name: str) -> Spec:
    if access == "__get__" and name in _TENSOR_PROPERTIES:
        return Spec(name, f"Tensor.{name}", role="view", repeatable=True)
    if access == "__get__" and _ROLE_OF.get(name) == "size":
        return Spec(name, f"Tensor.{name}", role="size")
    if name in ("grad", "dtype"):
        return Spec(name, f"Tensor.{name}.{access}", role="size")
    if access == "__set__" and name == "data":
        return Spec("set_data", "Tensor.data", inplace=True, overwrites=True)
    if access == "__set__" and name == "requires_grad":
        return Spec(name, "Tensor.requires_grad", role="view", inplace=True)
    return IGNORED


def _public_path(func: Any, spelled: str) -> str:
    for namespace in _NAMESPACES:
        holder: Any = torch
        for part in namespace.split(".")[1:]:
            holder = getattr(holder, part)
        name = spelled.removeprefix(namespace.rpartition(".")[2] + "_")
        if getattr(holder, "__dict__", {}).get(name) is func:
            return f"{namespace}.{name}"
    return f"{getattr(func, '__module__', None) or 'torch'}.{spelled}"


def _bare_name(spelled: str) -> tuple[str, bool]:
    name = spelled.strip("_")
    if spelled.startswith("__") and spelled.endswith("__"):
        inplace = name == "setitem" or (name[:1] == "i" and name[1:] in _OPERATORS)
        if name in _CONVERSIONS:
            name += "_of"  # float(x) reads a value, x.float() makes a tensor
        elif name[1:] in _OPERATORS and (inplace or name[1:] in ("add", "mul", "and", "or", "xor")):
            name = name[1:]
    else:
        inplace = spelled.endswith("_")
        for prefix in ("linalg_", "special_", "fft_"):
            name = name.removeprefix(prefix)
    return _SYNONYMS.get(name, name), inplace
