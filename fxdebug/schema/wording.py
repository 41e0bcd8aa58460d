"""A flag, a number, a place and a node's name as text, the same in every hint, summary and picture."""

import datetime
import itertools
import re
from collections.abc import Iterable, Sequence

from fxdebug.schema.data import Flag, Frame, Node, Run

# Matches the message of an error that a NaN or inf may be the cause of.
OF_VALUES = re.compile(r"\bnans?\b|\binf\b|finit|between 0 and 1|converge|singular|invalid numeric|infeasible", re.I)
# And that of an error which an index that is out of range is the cause of.
OF_INDICES = re.compile(
    r"index out of range in self|(index|Target) -?\d+ (is )?out of (bounds|range)|Class values must be"
    r"|not in the valid range|idx < num_embeddings|out of DATA bounds"
)
GENERATED_CODE = "<generated code>"  # the file of a frame in a GraphModule's `code`
_UNITS = ("B", "KiB", "MiB", "GiB", "TiB", "PiB")
_MAX_STRETCHES = 4
_FLAGS: dict[Flag | None, str] = {"nan": "NaN", "inf": "inf", "-inf": "-inf", None: "a non-finite value"}


def flag_name(flag: Flag | None) -> str:
    return _FLAGS[flag]


def dtype_name(dtype: object) -> str:
    """`float32` for `torch.float32`, and likewise for a layout."""
    return str(dtype).removeprefix("torch.")


def number(value: float | complex | None) -> str:
    """A number in few digits, but never so few that 1.0000001 reads as 1."""
    if value is None:
        return "?"
    if isinstance(value, complex):
        return f"({value:.4g})"
    short = f"{value:.0f}" if 1000 <= abs(value) < 1e6 else f"{value + 0.0:.4g}"
    return f"{value:.9g}" if short in ("1", "-1") else short


def sizes(shape: Iterable[int]) -> str:
    return f"[{','.join(map(str, shape))}]"


def product(factors: Iterable[int]) -> str:
    return "·".join(map(str, factors))


def count(number: int, noun: str) -> str:
    """`1 channel`, `3 channels`."""
    if number == 1:
        return f"1 {noun}"
    return f"{number} {noun}es" if noun.endswith("s") else f"{number} {noun}s"


def listed(items: Sequence[str]) -> str:
    """`a, b and c`."""
    if len(items) < 2:
        return "".join(items)
    return f"{', '.join(items[:-1])} and {items[-1]}"


def file_name(frame: Frame) -> str:
    """The frame's file without its folders, on whichever system the report was made."""
    return frame.file.replace("\\", "/").rpartition("/")[2]


def is_generated(stack: Sequence[Frame]) -> bool:
    """Whether the stack ends in a GraphModule's generated code."""
    return bool(stack) and stack[-1].file == GENERATED_CODE


def is_stored(node: Node) -> bool:
    """Whether the node is a parameter, a buffer or a constant."""
    return node.op == "get_attr" and not node.inputs


def is_a_comparison(run: Run) -> bool:
    """Whether the run was compared with a reference. It wasn't if it failed on its own."""
    return run.comparison is not None and (run.failure is None or run.failure.kind == "mismatch")


def function_of(node: Node) -> str:
    """The op's short name."""
    return node.function or node.target.rpartition(".")[2]


def name_of(node: Node) -> str:
    """What the user calls the node."""
    if node.label:
        return node.label
    if node.kind == "marker":
        return "Python code"
    return node.target if node.op == "get_attr" and node.target else node.name


def title_of(node: Node, nodes: dict[str, Node]) -> str:
    """The node's name, with an unnamed piece as `chunk[1]`."""
    if node.kind == "piece" and node.inputs and not node.label:
        return f"{name_of(nodes[node.inputs[0]])}[{node.piece}]"
    return name_of(node)


def rough(value: float) -> str:
    """A measurement, in three digits."""
    return f"{value:,.0f}" if 1000 <= abs(value) < 1e5 else f"{value + 0.0:.3g}"


def amount(size: float) -> str:
    """So many bytes, such as `1.25 GiB`."""
    power = sum(size >= 1024**power for power in range(1, len(_UNITS)))
    return f"{rough(size / 1024**power)} {_UNITS[power]}"


def stretches(numbers: Sequence[int]) -> list[str]:
    """Ascending numbers as words, in which four or more in a row are one, such as `2-7`."""
    words = []
    for _, pairs in itertools.groupby(enumerate(numbers), lambda pair: pair[1] - pair[0]):
        stretch = [str(number) for _, number in pairs]
        words += stretch if len(stretch) < 4 else [f"{stretch[0]}-{stretch[-1]}"]
    return words


def rank_list(ranks: Sequence[int]) -> str:
    """Such as `rank 1`, or `ranks 0, 2-7`."""
    words = stretches(ranks)
    if len(words) > 2 * _MAX_STRETCHES:
        return f"{len(ranks):,} ranks ({', '.join(words[:_MAX_STRETCHES])}, …)"
    return f"rank{'s' if len(ranks) > 1 else ''} {', '.join(words)}"


def iso_time(seconds: float) -> str:
    """A time since the epoch, as a report has it."""
    within_reach = min(max(seconds, 0), 2**33)
    return datetime.datetime.fromtimestamp(within_reach, datetime.UTC).isoformat(timespec="milliseconds")


def is_a_victim(run: Run) -> bool:
    """Whether the rank has only met another's failure: a NaN that came through a collective, or a wait in vain."""
    return bool((run.failure and run.failure.received) or (run.circumstances and "lost_peer" in run.circumstances))


def is_short_of_memory(run: Run) -> bool:
    return run.circumstances is not None and "memory" in run.circumstances


def has_diverged(run: Run) -> bool:
    """Whether the failure built up over several steps, so that the red node is only where it ended."""
    if run.failure is None or run.history is None or run.history.onset is None:
        return False
    return run.failure.kind in ("nonfinite", "divergence")
