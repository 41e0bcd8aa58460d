"""Autograd's nodes by name, in families by what their formula does to a gradient."""

import functools
import re
from typing import Any

from fxdebug import compat
from fxdebug.schema.ops import words

# These keep the order of the elements, so a mask of positions only has to be reshaped.
KEEP_ORDER = words("View UnsafeView ReshapeAlias Squeeze Unsqueeze")
# In these each element depends only on the incoming one at the same position.
KEEP_POSITIONS = words("""
    Add Sub Rsub Mul Div Neg Abs Pow Sqrt Rsqrt Reciprocal Exp Expm1 Log Log2 Log10 Log1P Sin Cos Tan Acos Asin
    Atan Atan2 Atanh Acosh Tanh Sigmoid Relu Threshold LeakyRelu Gelu Silu Elu Softplus Hardtanh Clamp ClampMin
    ClampMax Maximum Minimum Where MaskedFill NanToNum NativeDropout ToCopy Clone Alias Erf Xlogy
""")
# For these the saved operands at one position explain the gradient there, so a hint can quote them.
HAVE_A_SLOPE = words("""
    Mul Div Pow Sqrt Rsqrt Reciprocal Exp Exp2 Expm1 Log Log2 Log10 Log1P Logit Sin Cos Tan Sinh Cosh Acos
    Asin Atan Atan2 Atanh Acosh Hypot Xlogy Erfinv Tanh Sigmoid Abs ToCopy
""")
# The saved tensor whose repeated values make the gradient infinite.
SPECTRA = {"LinalgEigh": "eigenvalues", "LinalgSvd": "S"}

# The two below are asked of every node in every pass, so they hold whole class names.

# These hand every element of a gradient on, so a non-finite one stays so.
HAND_ALL_ON = frozenset(
    f"{name}Backward{overload}"
    for name in KEEP_ORDER | words("T Transpose Permute Alias Clone Neg")
    for overload in range(3)
)
# These can't make a non-finite gradient from a finite one. Those that saved a tensor can still raise, and
# without a hook only a look at that tensor shows which one did.
_DROP_ELEMENTS = words("Slice Select Split SplitWithSizes Unbind Cat Stack")
if compat.CAN_READ_SAVED_TENSORS:
    _DROP_ELEMENTS |= words("Relu Threshold MaskedFill")
STAY_FINITE = HAND_ALL_ON | {f"{name}Backward0" for name in _DROP_ELEMENTS}


def formula_of(node: Any) -> str:
    """`Mul` for a `MulBackward0`. A custom Function has none, whatever it is called."""
    return "" if compat.function_class(node) is not None else _without_suffix(type(node).__name__)


@functools.cache
def _without_suffix(name: str) -> str:
    return re.sub(r"Backward\d*$", "", name)
