"""An error of the device: it comes late, from whichever call next waits, and nothing can be read after it."""

from collections.abc import Iterable, Sequence
from typing import Literal

from fxdebug.blame.blame import Blame
from fxdebug.blame.python_reads import Reads
from fxdebug.capture.kernels.asserts import Launch
from fxdebug.capture.tape import Op
from fxdebug.safety import device_errors
from fxdebug.schema import ops
from fxdebug.tensors import devices

_MAX_CANDIDATES = 4


def failed_kernel(chain: Iterable[BaseException]) -> BaseException | None:
    """The device's own error, if one of these exceptions means that a kernel has failed.

    If they have nothing to do with the device, it may still hold such an error. That is raised here, before a replay
    can meet it and take it for the model's own.
    """
    errors = list(filter(device_errors.is_of_a_device, chain))
    if not errors:
        devices.wait_for_all()
    for error in errors:
        standing = error if device_errors.is_failed_kernel(error) else devices.standing_error()
        if standing is not None and device_errors.is_failed_kernel(standing):
            return standing
    return None


def blame_kernel(blame: Blame, error: BaseException, launches: Sequence[Launch], doubt: str = "") -> None:
    """Move the blame from the call that noticed to the op that is proved to have failed, or to none.

    `doubt` says why the launches may not be all that there were.
    """
    noticed, blame.red, blame.reads, blame.facts = blame.red, None, Reads(), {}
    blame.tape.readable = False
    blame.message = blame.message.partition("\n")[0]  # the rest is the same for every error, and asks for a second run
    blame.notes.append("A kernel had failed on the device. That is raised late, by whichever call next waits for it.")
    if not device_errors.is_assert(error):
        blame.related = [noticed] if isinstance(noticed, Op) else []
        return
    suspects: dict[Op, None] = {}
    has_unseen_code = False
    for launch in launches:
        if launch.op not in blame.tape.ops:  # a raw kernel with no node, or a custom Function that hasn't returned
            has_unseen_code |= launch.op.spec.hides_kernels and not launch.op.spec.is_folded
        elif launch.has_run:
            if "bad_index" in (facts := launch.bad_index()):
                blame.red, launch.op.facts = launch.op, facts | {"asserted": True}
                blame.tape.end_at(launch.op)
                return
            if not launch.is_cleared_by_its_indices:
                suspects[launch.op] = None
    if isinstance(noticed, Op) and noticed.spec.role == "opaque":
        suspects[noticed] = None
    if doubt:
        blame.notes.append(doubt)
    else:
        _blame_suspects(blame, list(suspects), has_unseen_code)


def _blame_suspects(blame: Blame, suspects: list[Op], has_unseen_code: bool) -> None:
    """Where no index proves which op has asserted, blame one only if nothing else can have."""
    if not suspects:
        blame.notes.append("No recorded op is at fault, so the assert came from a kernel that was not recorded.")
    elif len(suspects) == 1 and not has_unseen_code:
        blame.red, blame.facts = suspects[0], {"asserted": True}
        blame.tape.end_at(suspects[0])
        blame.circumstances["only_suspect"] = suspects[0].spec.name, _what_can_fail(suspects[0])
    else:
        blame.related = [*suspects[:_MAX_CANDIDATES]]
        blame.notes.append(
            "Any of the related ops can have asserted, and the values that would tell were on the device."
        )
        if has_unseen_code:
            blame.notes.append("So can a raw kernel or a custom Function that has no node.")


def _what_can_fail(op: Op) -> Literal["kernels", "values", "indices"]:
    if op.spec.hides_kernels:
        return "kernels"
    return "values" if op.spec.name in ops.ASSERT_ON_VALUES else "indices"
