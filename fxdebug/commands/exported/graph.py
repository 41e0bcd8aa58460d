"""Check that no text in an exported graph's JSON would run as code.

torch evaluates a symbolic size, imports the modules that a tree of inputs names, calls whatever a node's target leads
to, and writes names unquoted into the `forward` that it generates. So each string has to pass the rule for its field,
and in a field without a rule it has to be an identifier.
"""

import ast
import json
import re
from collections.abc import Callable
from typing import Any

import torch

from fxdebug.schema.ops import words

_LEFT_OUT = ("guards_code", "source_fn_stack")  # Python source, and paths that torch would follow

_OP_NAMESPACES = words("aten prims quantized quantized_decomposed")
_OPS_ON_FILES = words("from_file save")
_HIGHER_ORDER_OPS = words("""
    associative_scan auto_functionalized auto_functionalized_v2 cond flex_attention hints_wrapper invoke_subgraph
    map_impl out_dtype scan tag_activation_checkpoint while_loop with_effects wrap_with_autocast
    wrap_with_set_grad_enabled
""")
_FUNCTIONS = {
    "_operator": words("""
        abs add and_ eq floordiv ge getitem gt le lshift lt mod mul ne neg not_ or_ pos pow rshift sub truediv
    """),
    "math": words("ceil floor trunc"),
    "torch": words("_sym_sqrt sym_float sym_int sym_ite sym_max sym_min sym_not sym_sqrt sym_sum"),
    "torch.ops.higher_order": _HIGHER_ORDER_OPS,
}
# The steps of vmap and jvp.
_TRANSFORM = re.compile(r"torch\._functorch\.predispatch\.(lazy_load_decompositions|_[a-z][a-z_]*)")

_SIZE_FUNCTIONS = words("""
    Abs Add And CeilDiv CeilToInt CleanDiv Eq Equality ExprCondPair Float FloatPow FloatTrueDiv FloorDiv FloorToInt
    GreaterThan Identity IntTrueDiv Integer IsNonOverlappingAndDenseIndicator LShift LessThan Max Min Mod
    ModularIndexing Mul Ne Not Or Piecewise Pow PowByNatural PythonMod RShift
    Rational RoundDecimal RoundToInt StrictGreaterThan StrictLessThan Symbol ToFloat TruncToFloat TruncToInt Unequality
    Where ceiling floor
""")
_MORE_SIZE_FUNCTIONS = ("OpaqueUnaryFn_", "BitwiseFn_")  # how their names start
_SYMBOL_OR_NUMBER = re.compile(r"[a-z]{1,3}[0-9]+|true|false|oo|int_oo|-?[0-9][0-9.e+-]*")
_ARITHMETIC = (
    ast.Expression, ast.BinOp, ast.UnaryOp, ast.Compare, ast.Call, ast.keyword, ast.operator, ast.unaryop, ast.cmpop,
    ast.Load,
)  # fmt: skip


class HoldsCode(Exception):
    """A part of the file can't be loaded without running what the file says. The message names the part."""


def checked_graph(data: bytes) -> str:
    """The JSON written anew, so that torch reads exactly what was checked."""
    return json.dumps(json.loads(data, object_hook=_checked_fields))


def _checked_fields(fields: dict[str, Any]) -> dict[str, Any]:
    kept = {name: value for name, value in fields.items() if name not in _LEFT_OUT or isinstance(value, dict)}
    for name, value in kept.items():
        _check(name, value)
    return kept


def _check(field: str, value: Any) -> None:
    if isinstance(value, list):
        for item in value:
            _check(field, item)
    elif isinstance(value, str) and value:
        what, is_safe = _RULES.get(field, ("no plain name", str.isidentifier))
        if not is_safe(value):
            raise HoldsCode(f"the graph's {field} {value!r:.80} is {what}")


def _is_an_op(target: str) -> bool:
    """Whether it is one of torch's own, and only computes."""
    home, _, name = target.rpartition(".")
    if name in _FUNCTIONS.get(home, ()) or _TRANSFORM.fullmatch(target):
        return True
    match target.split("."):
        case ["torch", "ops", namespace, op, overload] if namespace in _OP_NAMESPACES and op not in _OPS_ON_FILES:
            found = getattr(getattr(getattr(torch.ops, namespace), op, None), overload, None)
            return str(found) == f"{namespace}.{op}.{overload}"  # and so no other attribute of theirs
    return False


def _is_arithmetic(expression: str) -> bool:
    """Whether it is made of symbols, numbers, operators and the functions that sizes use."""

    def is_allowed(node: ast.AST) -> bool:
        if isinstance(node, ast.Name):
            is_a_function = node.id in _SIZE_FUNCTIONS or node.id.startswith(_MORE_SIZE_FUNCTIONS)
            return is_a_function or bool(_SYMBOL_OR_NUMBER.fullmatch(node.id))
        if isinstance(node, ast.Constant):  # sympy evaluates a string in turn
            return isinstance(node.value, int | float) or bool(_SYMBOL_OR_NUMBER.fullmatch(str(node.value)))
        return isinstance(node, _ARITHMETIC)

    if not (expression.isascii() and expression.isprintable()):
        return False
    return all(map(is_allowed, ast.walk(ast.parse(expression, mode="eval"))))


def _is_a_path(path: str) -> bool:
    """Whether it is a plain path, such as `layers.0.weight`. The generated code quotes its parts as they are."""
    return path.isprintable() and not re.search(r'["\\]|(^|\.)__\w+__($|\.)', path)


def _imports_nothing(tree: str) -> bool:
    """Whether the tree names no module, as it does for an enum among its keys or for a `defaultdict`'s factory."""
    pending = [json.loads(tree)[1]]
    while pending:
        branch = pending.pop()
        pending += branch["children_spec"]
        context = branch["context"]
        if branch["type"] == "collections.defaultdict":
            factory = context["default_factory_module"], context["default_factory_name"]
            if factory not in [("builtins", name) for name in ("dict", "float", "int", "list", "set")]:
                return False
        elif _holds_an_enum(context):
            return False
    return True


def _holds_an_enum(context: Any) -> bool:
    try:
        return '"__enum__"' in json.dumps(json.loads(context))
    except (TypeError, ValueError):  # no JSON, such as a namedtuple's name
        return False


def _is_a_tree_of_inputs(tree: str) -> bool:
    """Whether the tree imports nothing, and its keywords are fit to be the parameters of `forward`."""
    keywords = [branch for branch in json.loads(tree)[1]["children_spec"] if branch["type"] == "builtins.dict"]
    names = [name for branch in keywords for name in json.loads(branch["context"])]
    return all(str(name).isidentifier() for name in names) and _imports_nothing(tree)


# The fields that torch only compares, parses as data or writes with `repr`.
_DATA = words("""
    as_float as_float_lists as_floats as_string as_strings custom from_node imag nn_module_stack real stack_trace
    torch_fn torch_version
""")
_PATHS = words("buffer_name class_fqn custom_obj_name fqn parameter_name tensor_constant_name")
_RULES: dict[str, tuple[str, Callable[[str], bool]]] = {
    **dict.fromkeys(_DATA, ("data", lambda text: True)),
    **dict.fromkeys(_PATHS, ("no plain path", _is_a_path)),
    **dict.fromkeys(("target", "as_operator"), ("not among torch's own ops that only compute", _is_an_op)),
    "expr_str": ("more than arithmetic", _is_arithmetic),
    "in_spec": ("more than containers with plain keys", _is_a_tree_of_inputs),
    "out_spec": ("more than containers with plain keys", _imports_nothing),
}
