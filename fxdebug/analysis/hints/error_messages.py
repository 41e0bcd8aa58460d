"""Tying a rule to the errors that it explains, so that it keeps quiet about any other oddity of the operands.

One mistake has several texts: the CPU's, a GPU's, a fake tensor's, an older release's. An unknown one gets no hint.
"""

import dataclasses
import re
from collections.abc import Callable, Container, Sequence

from fxdebug.analysis.finding import Findings, Rule
from fxdebug.analysis.graph import Vertex
from fxdebug.schema.data import Failure

# The checks that many ops share.
ASSERTED = "device-side assert"
BROADCAST = r"must match the size of tensor|Attempting to broadcast|objects cannot be broadcast"
EXPANSION = r"must match the existing size|attempting to expand a dimension"
GROWTH = r"doesn't match the broadcast shape"
TOO_FEW_SIZES = r"number of sizes provided|requested shape has too few dimensions"
MISFIT = f"{BROADCAST}|{EXPANSION}|{GROWTH}"  # which of them depends on whether the kernel works in place
PRODUCT = r"shapes cannot be multiplied|same reduction dim|size mismatch, got|inconsistent tensor size|of batch2 tensor"
ELEMENT_COUNT = r"is invalid for input of size"
NO_SUCH_DIM = r"Dimension out of range|Dimension specified as"
TARGET_DTYPE = r'target dtype to be Long|scalar type Long but|_index" not implemented for'


@dataclasses.dataclass(frozen=True)
class Explanation:
    """A rule that is asked only about the errors that it explains."""

    errors: re.Pattern[str]
    rule: Rule

    def __call__(self, red: Vertex, failure: Failure) -> Findings:
        message = ASSERTED if red.node.facts.get("asserted") else failure.message  # that of some later call
        if self.errors.search(message):
            yield from self.rule(red, dataclasses.replace(failure, message=message))


Explanations = Sequence[tuple[Container[str] | None, Explanation]]  # a `Table` that takes no other kind of rule


def explains(first: str, *others: str) -> Callable[[Rule], Explanation]:
    """Declare a rule's errors, each by a pattern that is found in its text."""
    return lambda rule: Explanation(re.compile("|".join((first, *others))), rule)


def quotes(failure: Failure, *sizes: int) -> bool:
    """Whether the error names each of these sizes. That tells apart two mistakes which have one text."""
    return set(map(str, sizes)) <= set(re.findall(r"\d+", failure.message))
