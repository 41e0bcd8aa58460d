"""What a graph's caller relies on besides the values: how its outputs are nested, their dtypes and their memory."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from torch import nn

from fxdebug.comparing.results import Results
from fxdebug.passes.fault import Fault
from fxdebug.passes.structure import graph_modules_in
from fxdebug.schema.wording import dtype_name
from fxdebug.tensors.containers import Path, is_container, spell, walk

_SINGLE = "a single value"


@dataclass
class PlainRun:
    """One in the graph's own dtypes, with no recorder."""

    results: Results = field(default_factory=dict)  # none if it raised
    structure: dict[Path, str] = field(default_factory=dict)  # what stands at each place in the output
    aliases: set[Path] = field(default_factory=set)  # the outputs that share memory with an input
    has_written_weights: bool = False
    unflattens: bool = False  # the code around the graph nests its outputs


def structure_of(returned: Any) -> dict[Path, str]:
    return {path: _kind(item) for path, item, _ in walk(returned, enters_objects=False)}


def _kind(item: Any) -> str:
    if isinstance(item, tuple | list):
        return f"a sequence of {len(item)}"
    if isinstance(item, Mapping):
        return "a dict"
    return "a dataclass" if is_container(item) else _SINGLE


def _is_only_left_flat(old: PlainRun, new: PlainRun) -> bool:
    """Whether the pass has only dropped the code that nests the outputs, as torch's own `split_module` does."""
    then, now = (list(run.structure.values()).count(_SINGLE) for run in (old, new))
    return old.unflattens and not new.unflattens and then == now and old.structure != new.structure


def find_other_structure(old: PlainRun, new: PlainRun, module: nn.Module) -> Fault | None:
    if _is_only_left_flat(old, new):
        return None
    for path in old.structure | new.structure:
        then, now = (run.structure.get(path, "missing") for run in (old, new))
        if then != now:
            graphs = graph_modules_in(module)
            output = graphs[0].graph.output_node() if graphs else None
            return Fault("structure", f"the output{spell(path)} was {then}, and is now {now}", output)
    return None


def notes_on_outputs(old: PlainRun, new: PlainRun) -> Iterator[str]:
    if _is_only_left_flat(old, new):
        yield "The outputs are no longer nested as the exported model's were."
    for place, now in new.results.items():
        if place.kind == "output" and (then := old.results.get(place)):
            name = f"The output{spell(place.path)}"
            if now.dtype != then.dtype:
                yield f"{name} is {dtype_name(now.dtype)}, and was {dtype_name(then.dtype)}."
            if place.path in new.aliases - old.aliases:
                yield f"{name} now shares memory with an input, so a write to one changes the other."
