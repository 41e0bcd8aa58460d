"""What the recorder needs to know about each torch function, worked out once from its name."""

import operator
from dataclasses import dataclass
from typing import Any, Literal

import torch

from fxdebug import compat
from fxdebug.capture import hidden_writes
from fxdebug.capture.hidden_writes import HiddenWrites
from fxdebug.schema import ops
from fxdebug.schema.data import Kind, Opcode

Role = Literal[
    "ignored",  # touches no values: device, hooks, grad mode
    "size",  # reads a tensor's size or dtype, or touches its `.grad`
    "read",  # takes values out to Python
    "view",  # may return its first operand's memory
    "closed",  # makes finite results from finite operands, so it needs no screen
    "store",  # copies into its first operand; closed unless it narrows the dtype or stores an infinity
    "empty",  # returns leftover memory
    "address",  # hands out a tensor's memory, as for a raw kernel
    "compute",
    "opaque",  # a whole module, or the own code of a custom Function, whose inside the tracer doesn't see
]


_ROLES: dict[Role, frozenset[str]] = {
    "ignored": ops.TOUCH_NO_VALUES,
    "size": ops.READ_A_SIZE,
    "read": ops.READ_VALUES,
    "view": ops.MAY_RETURN_A_VIEW,
    "closed": ops.STAY_FINITE,
    "store": ops.STORES,
    "empty": ops.UNINITIALISED,
    "address": ops.words("data_ptr"),
}
_ROLE_OF = {name: role for role, names in _ROLES.items() for name in names}
_WRITE_NOTHING = ("read", "view", "closed", "compute")
_NAMESPACES = ("nn.functional", "linalg", "special", "fft", "sparse")  # under `torch`


@dataclass(frozen=True, slots=True)
class Spec:
    """How a callable appears in the graph, and how it treats its operands."""

    name: str  # the bare name, the same for every spelling
    target: str
    opcode: Opcode = "call_function"
    role: Role = "compute"
    kind: Kind = "op"
    inplace: bool = False
    overwrites: bool = False  # in place, and the old contents don't matter
    repeatable: bool = False  # running it again on copies has no side effect
    allocates: bool = False  # its result is always new memory
    hidden_writes: HiddenWrites | None = None  # to operands, though it is not in place
    has_a_domain: bool = False  # only its operand's values can explain its NaN
    keeps_positions: bool = False  # it is random, but leaves each element where it was
    may_assert: bool = False  # on an accelerator, where that ends the process's use of the device
    is_foreign: bool = False  # it runs kernels that aren't known, such as a custom op's
    is_higher_order: bool = False  # it may take subgraphs, as `cond` does
    is_glue: bool = False  # the work of such an op between the calls of its subgraphs
    may_transfer: bool = False  # between devices
    can_wait: bool = False  # it writes to nothing, so it can be recorded later from its operands and results
    is_folded: bool = False  # a checked call that is one node of a program's step
    is_update: bool = False  # an optimiser's step, or the clipping before it

    @property
    def hides_kernels(self) -> bool:
        return self.is_foreign or self.role == "opaque"


REWRITTEN = Spec("rewritten", "fxdebug.rewritten", role="view", kind="rewritten")
RAW_KERNEL = Spec("raw_kernel", "raw_kernel", role="opaque")
MARKER = Spec("python", "python", kind="marker")
PROBE = Spec("probe", "fxdebug.Probe", "call_module", "view", kind="probe")
OUTPUT = Spec("output", "output", "output", kind="output")
BACKWARD = Spec("backward", "backward", "call_method", "read", kind="read")
IGNORED = Spec("", "", role="ignored")

known: dict[Any, Spec] = {}


def describe(func: Any) -> Spec:
    """The spec of a function that a TorchFunctionMode was handed."""
    if func not in known:
        known[func] = _describe(func)
    return known[func]


def _describe(func: Any) -> Spec:
    spelled = getattr(func, "__name__", type(func).__name__)
    if spelled in ("__get__", "__set__", "__delete__"):
        return _describe_property(spelled, property_name(func))
    opcode: Opcode = "call_function"
    if is_operator(func):
        spelled, target = spelled.partition(".")[0], str(func)
        from_torch = target.startswith("aten.")
    elif method := method_name(func):
        spelled = target = method
        opcode, from_torch = "call_method", True
    else:
        target = _public_path(func, spelled)
        from_torch = target.startswith("torch.") and not target.startswith(("torch.distributed", "torch.autograd"))
    name, inplace = ops.bare_name(spelled)
    role = _ROLE_OF.get(name, "compute")
    is_higher_order = isinstance(func, compat.HigherOrderOperator)
    is_foreign = not from_torch or is_higher_order
    if from_torch:
        writes = None if inplace else hidden_writes.of_torchs(func, name)
    elif (writes := hidden_writes.declared(func)) is not None:  # another library's name for it promises nothing
        inplace = inplace and [parameter.position for parameter in writes.parameters] == [0]
        if inplace:
            writes = None
        else:
            role = "compute"
    return Spec(
        name.removesuffix("_of"),
        target,
        opcode,
        role,
        kind="read" if role == "read" else "op",
        inplace=inplace,
        overwrites=inplace and name in ops.OVERWRITING,
        repeatable=not is_foreign,
        allocates=from_torch and name in ops.ALLOCATING,
        hidden_writes=writes,
        has_a_domain=name in ops.HAVE_A_DOMAIN,
        keeps_positions=name in ops.DROPOUTS,
        may_assert=is_foreign or name in ops.INDEXING or name in ops.ASSERT_ON_VALUES,
        is_foreign=is_foreign,
        is_higher_order=is_higher_order,
        may_transfer=name in ops.TRANSFERS,
        can_wait=name == "backward" or (role in _WRITE_NOTHING and not (inplace or writes or is_foreign)),
    )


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
    if access == "__get__" and name in ops.TENSOR_PROPERTIES:
        return Spec(name, f"Tensor.{name}", role="view", repeatable=True, can_wait=True)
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
    """The name by which users know a function, such as `torch.linalg.norm` for `linalg_norm`."""
    for namespace in _NAMESPACES:
        name = spelled.removeprefix(namespace.rpartition(".")[2] + "_")
        if vars(operator.attrgetter(namespace)(torch)).get(name) is func:
            return f"torch.{namespace}.{name}"
    if vars(torch).get(spelled) is func:
        return f"torch.{spelled}"
    return f"{getattr(func, '__module__', None) or 'torch'}.{spelled}"
