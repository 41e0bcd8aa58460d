"""An error of the device: it comes late, from whichever call next waits, and nothing can be read after it."""

from collections.abc import Iterable, Sequence

from fxdebug import device_errors
from fxdebug.blame.blame import Blame
from fxdebug.blame.reads import Reads
from fxdebug.capture.kernels.asserts import Launch
from fxdebug.capture.tape import Op
from fxdebug.schema import ops
from fxdebug.tensors import devices

_MAX_CANDIDATES = 4


def failed_kernel(chain: Iterable[BaseException]) -> BaseException | None:
    """The device's own error, if one of these exceptions means that a kernel has failed."""
    for error in filter(device_errors.is_of_a_device, chain):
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
    suspects = []
    for launch in (launch for launch in launches if launch.op in blame.tape.ops and launch.has_run):
        if "bad_index" in (facts := launch.bad_index()):
            blame.red, launch.op.facts = launch.op, facts | {"asserted": True}
            blame.tape.end_at(launch.op)
            return
        if not launch.is_cleared_by_its_indices:
            suspects.append(launch.op)
    if doubt:
        blame.notes.append(doubt)
    elif len(suspects) == 1:
        blame.red, blame.facts = suspects[0], {"asserted": True}
        what = "its operands' values" if suspects[0].spec.name in ops.ASSERT_ON_VALUES else "its indices"
        blame.tape.end_at(suspects[0])
        blame.hints.append(f"{suspects[0].spec.name} asserts on {what}, and no other recorded op can have failed")
    elif suspects:
        blame.related = [*suspects[:_MAX_CANDIDATES]]
        blame.notes.append(
            "Any of the related ops can have asserted, and the values that would tell were on the device."
        )
    else:
        blame.notes.append("No recorded op is at fault, so the assert came from a kernel that was not recorded.")
