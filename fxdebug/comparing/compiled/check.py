"""`check_compiled`: one side's compiled code, set against its own eager code."""

import math
from dataclasses import dataclass

from fxdebug import compat_compiler
from fxdebug.blame.blame import Blame, Culprit, error_text
from fxdebug.capture import source
from fxdebug.comparing.compiled.outcomes import Outcome, outcome_of
from fxdebug.comparing.compiled.parting import Compare
from fxdebug.comparing.compiled.rounding import Difference, Rounding
from fxdebug.comparing.compiled.stages import Fault, Search
from fxdebug.comparing.compiled.subject import Subject
from fxdebug.comparing.mismatch import name_of
from fxdebug.comparing.results import Place
from fxdebug.comparing.sides import Side, SideRun
from fxdebug.safety import faults
from fxdebug.schema.wording import dtype_name, rough, sizes
from fxdebug.tensors.containers import spell

_OTHER_DRAWS = "The compiled code draws other random numbers than eager code, so {}. Call eval() to compare it in full."
_GRAPHS_JUDGED = "its graphs were compared with the same draws, but its own results only roughly"
_NONE_JUDGED = "its results could be compared only roughly"
_KERNELS_MAY_DROWN = (
    "Of the generated kernels only pointwise ops were checked alone, so a small fault in another may be left."
)
_STAGES_MAY_DROWN = (
    "The compiler's graphs could not be judged in float64, so a fault smaller than the rounding may be left."
)
_NO_STAGE = "The stage could not be told."
_NOT_AGAIN = (
    "Compiled again, each stage gives the right result. The code in use may come from other settings, or from a cache."
)
_NO_OP = "The op at which it begins could not be told."


@dataclass(frozen=True)
class CompiledVerdict:
    error: float | None = None  # of the result that is worst for its tolerance; None if none was compared
    tolerance: float | None = None
    notes: tuple[str, ...] = ()
    stage: str | None = None
    blame: Blame | None = None


def check_compiled(
    side: Side, ran: SideRun, *, backward: bool, tolerance: float | None, compare: Compare
) -> CompiledVerdict:
    """Run the side's compiled code, and blame an op on the tape of its eager run if it differs. It leaves no mark."""
    real = outcome_of(side, backward=backward, reach=ran.reach)
    subject = Subject(side, ran, backward, Rounding.of(ran.tape, tolerance))
    if subject.eager.error is not None:
        return CompiledVerdict(notes=("The eager code fails, so the compiled code was not compared with it.",))
    difference = subject.baseline.difference(real)
    if not difference.is_fault and not subject.rounding.can_drown_a_fault:
        return CompiledVerdict(difference.error, difference.tolerance)
    # Other draws change values, but they raise nothing and change no shape.
    is_by_chance = real.streams is not None and difference.kind == "mismatch" and difference.error < math.inf
    seen = difference if difference.is_fault and not is_by_chance else None
    search = Search(subject, real, compare)
    fault, is_whole = _refusal(real, difference, search), False
    if fault is None:
        with faults.contained("find the stage of torch.compile"):
            is_suspect = seen is not None or (difference.is_fault and subject.is_beyond_chance(real))
            fault = search.first_fault(has_agreed=not difference.is_fault, builds_kernels=is_suspect)
            is_whole = not search.is_partial
    if fault is not None or seen is not None:
        fault = fault or Fault(None, "", difference, notes=(_NOT_AGAIN if is_whole else _NO_STAGE,))
        return _verdict_of_a_fault(subject, real, seen, fault)
    if difference.is_fault:
        return CompiledVerdict(notes=(_OTHER_DRAWS.format(_GRAPHS_JUDGED if is_whole else _NONE_JUDGED),))
    if not is_whole:
        return CompiledVerdict(difference.error, difference.tolerance, (_STAGES_MAY_DROWN,))
    return CompiledVerdict(difference.error, difference.tolerance, (_KERNELS_MAY_DROWN,) if search.has_kernels else ())


def _refusal(real: Outcome, difference: Difference, search: Search) -> Fault | None:
    """The fault if Dynamo itself has raised, as at a graph break under `fullgraph`."""
    lines = None if real.error is None else compat_compiler.stack_refused(real.error)
    if lines is None:
        return None
    return Fault("dynamo", "dynamo", difference, search.user_ops.on_lines(source.parse_stack_trace(lines)))


def _verdict_of_a_fault(subject: Subject, real: Outcome, seen: Difference | None, fault: Fault) -> CompiledVerdict:
    """`seen` is the difference in the side's own results, if they show one."""
    tape, difference = subject.ran.tape, seen or fault.difference
    op = fault.op or (_dropped_write(subject, real, seen.place) if seen and seen.place else None)
    if real.error is not None:
        message, error_type = error_text(real.error), type(real.error).__name__
    else:
        message = _message(subject, real, seen) if seen else _message_from_inside(fault)
        error_type = "NonFiniteError" if difference.kind == "nonfinite" else "Mismatch"
    blame = Blame(tape, difference.kind, difference.phase, op or tape.output, message, error_type)
    blame.facts = {"compile_stage": fault.stage or "", "compile_step": fault.step, **fault.facts}
    blame.notes = [*fault.notes] if op else [*fault.notes, _NO_OP]
    if difference.kind != "mismatch" or difference.error == math.inf:
        return CompiledVerdict(stage=fault.stage, blame=blame)
    return CompiledVerdict(difference.error, difference.tolerance, (), fault.stage, blame)


def _dropped_write(subject: Subject, real: Outcome, place: Place) -> Culprit | None:
    """The op that writes this input or buffer, if the compiled code has left it as it was."""
    written, left = subject.ran.results.get(place), real.results.get(place)
    return subject.ran.maker_of(written) if written is not None and left is not None and not left.is_made else None


def _message(subject: Subject, real: Outcome, difference: Difference) -> str:
    assert difference.place is not None
    name, mine, theirs = (
        _name(difference.place, subject.ran),
        *(each.results.get(difference.place) for each in (real, subject.eager)),
    )
    if difference.kind == "nonfinite":
        return f"{name} holds NaN or inf only when compiled"
    if difference.error == math.inf:
        here, there = (
            "missing" if it is None else dtype_name(it.dtype) + sizes(it.data.shape) for it in (mine, theirs)
        )
        return f"{name} is {here} when compiled, and {there} in eager code"
    if mine is not None and not mine.is_made:
        return f"eager code writes to {name}, and compiled code leaves it as it was"
    return f"when compiled, {name} {_off_by(difference)}"


def _message_from_inside(fault: Fault) -> str:
    what = "a gradient" if fault.difference.phase == "backward" else "a result"
    if fault.step == "kernels":
        return f"{what} of a generated kernel {_off_by(fault.difference)}, though rounding or random numbers hide that"
    if not fault.is_drowned:
        return f"when compiled with the random numbers of eager code, {what} {_off_by(fault.difference)}"
    return f"the compiled code computes {what} by another function, though the difference drowns in the rounding"


def _off_by(difference: Difference) -> str:
    return (
        f"is off by {rough(min(difference.error, 2))} of its size, and the tolerance is {rough(difference.tolerance)}"
    )


def _name(place: Place, ran: SideRun) -> str:
    if place.kind != "gradient":
        return name_of(ran.results[place], ran) if place in ran.results else f"the output{spell(place.path)}"
    if place.path[0] == "input" and place.path[1:]:
        return f"the gradient of {_name(Place('input', place.path[1:]), ran)}"
    return f"the gradient of {place.path[0] if isinstance(place.path[0], str) else 'a weight'}"
