"""The ranges of a report's tensors and gradients."""

from fxdebug.blame.blame import Blame, Culprit, Gradients
from fxdebug.capture.tape import Tape, Value
from fxdebug.schema.data import Ranges
from fxdebug.schema.facts import Curve
from fxdebug.tensors import screen
from fxdebug.tensors.screen import Bounds


def ranges_of(tape: Tape, names: dict[Culprit, str], blame: Blame | None, gradients: Gradients) -> Ranges | None:
    """The ranges that were measured, and in a failure of values those that can still be read."""
    if blame is not None and blame.phase == "update":  # its tape may be that of an earlier step
        return None
    values = {value: name for value, name in names.items() if isinstance(value, Value)}
    if tape.readable and blame is not None and (blame.kind == "nonfinite" or "nonfinite_link" in blame.facts):
        _read_the_living(list(values))
    ranges = Ranges(
        _finite({name: value.bounds for value, name in values.items() if value.is_floating}),
        _finite({name: gradients.get(value) for value, name in values.items()}),
    )
    return ranges if ranges.values or ranges.gradients else None


def _read_the_living(values: list[Value]) -> None:
    queue: screen.Queue[Value] = screen.Queue()
    for value in values:
        if value.bounds is None and not value.is_stale and (tensor := value.tensor()) is not None:
            queue.put(value, tensor)
    for value, bounds in queue.settle():
        value.bounds = bounds


def _finite(found: dict[str, Bounds | None]) -> dict[str, Curve]:
    return {name: tuple(bounds) for name, bounds in found.items() if bounds is not None and not bounds.flag}
