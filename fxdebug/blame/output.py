"""Judging a forward pass's results: whether a non-finite value escaped, and where it was born."""

import math
from collections.abc import Sequence
from typing import Any

from torch import Tensor, float16

from fxdebug import compat
from fxdebug.blame.blame import FLAGS_ONLY, Blame, Culprit
from fxdebug.blame.harmless_metrics import metric_slots, metrics_on_tape
from fxdebug.blame.intended_nonfinite import is_meant, unmeant_faults
from fxdebug.blame.variables import converted_from
from fxdebug.capture import specs
from fxdebug.capture.context import ActiveRecorder
from fxdebug.capture.evidence.magnitudes import way_of_the_largest
from fxdebug.capture.evidence.mask_shares import mask_shares
from fxdebug.capture.evidence.recompute import Tensors
from fxdebug.capture.evidence.zeros import explain_zero
from fxdebug.capture.graphs import aot
from fxdebug.capture.tape import OUTSIDE, TAG, Op, Taint, Tape, Unread, Value, masks_of
from fxdebug.safety import faults
from fxdebug.schema import ops
from fxdebug.schema.facts import Facts
from fxdebug.schema.wording import flag_name
from fxdebug.tensors import reading, screen
from fxdebug.tensors.containers import find_tensors
from fxdebug.tensors.reading import FLOATING


def blame_output(recorder: ActiveRecorder, result: Any, model: object = None) -> Blame | None:
    """End the tape with its output node, and judge what the call returned. `model` is as for `metric_slots`."""
    tape, values = recorder.tape, recorder.values
    output = tape.output = Op(specs.OUTPUT, tape.root, [])
    with compat.no_torch_function():
        found = find_tensors(result)
        tensors = [item.tensor for item in found if not item.in_object]
        # Of an object such as a cache, only what this call put there counts, and the tape's word for it does.
        known = filter(None, (values.known(item.tensor) for item in found if item.in_object))
        held = [value for value in known if value.op != OUTSIDE and not value.is_stale]
        values.convert(tensors, output)
        for tensor in tensors:
            if tensor.requires_grad and compat.gradient_slot(tensor) is not None:
                compat.metadata(tensor)[TAG] = tape
                compat.free_gently(tensor.grad_fn)
                if (base := compat.base_of(tensor)) is not None:  # a write to a view takes its node out of the graph
                    compat.metadata(base).setdefault(TAG, tape)
        _screen_again(recorder, output.inputs, tensors)
    for value in held:
        value.kept = True
    output.inputs += [value for value in held if not tensors or is_failure(tape, value)]
    metrics = metric_slots(tensors, model)
    results = [value for slot, value in enumerate(output.inputs) if slot not in metrics]
    if tape.is_of_gradients:
        return _judge_gradients(tape, output)
    results = [value for value in results if value not in tape.saved_for_backward]
    return judge(tape, bad_results(tape, results), "the output", output)


def _judge_gradients(tape: Tape, output: Op) -> Blame | None:
    """Judge a backward graph's results. It can't see the rest of the pass, where a loss scale may be at work."""

    def is_its_own(gradient: Value) -> bool:
        origins = gradient.faults or masks_of([gradient])
        return not all(aot.is_a_tangent(one) or (one.dtype is float16 and _flag(one) != "nan") for one in origins)

    blame = judge(tape, list(filter(is_its_own, output.inputs)), "a gradient", output)
    if blame is not None and isinstance(blame.red, Value) and blame.red.op == OUTSIDE:
        blame.notes.append("The forward graph saved this tensor as it is, and it spoils a gradient only here.")
    return blame


def blame_loss(recorder: ActiveRecorder, tensors: Sequence[Tensor]) -> Blame | None:
    """Judge the tensors that a backward pass is about to start from."""
    recorder.tape.losses = read_results(recorder, tensors)
    return judge(recorder.tape, recorder.tape.losses, "the loss", None)


def read_results(recorder: ActiveRecorder, tensors: Sequence[Tensor]) -> list[Value]:
    """The values of tensors that are about to be judged."""
    with compat.no_torch_function():
        values = [recorder.value_of(tensor) for tensor in tensors]
        _screen_again(recorder, values, tensors)
    return values


def is_from_a_backward(blame: Blame) -> bool:
    """Whether the origin is a gradient that the call took itself, so that the real one lies in that pass."""
    return isinstance(blame.red, Value) and blame.tape.function_of(blame.red) == "grad"


def is_failure(tape: Tape, value: Value) -> bool:
    """Whether it holds NaN or a computed +inf, or is infinite throughout."""
    taint = value.taint
    if not isinstance(taint, Taint):
        return False
    if tape.is_of_gradients:
        return True
    # Inside an opaque node a written infinity can't be told from a computed one.
    computed = any(fault.op == OUTSIDE or tape.ops[fault.op].spec.role != "opaque" for fault in taint.faults)
    return taint.bounds.flag == "nan" or taint.whole or (taint.bounds.high == math.inf and computed)


def bad_results(tape: Tape, results: Sequence[Value]) -> list[Value]:
    """The results that would be failures in a loss, but for metrics and the ones that are meant."""
    metrics = metrics_on_tape(tape, results)
    return [v for v in results if is_failure(tape, v) and v not in metrics and not is_meant(tape, v, results)]


def judge(tape: Tape, values: Sequence[Value], subject: str, end: Op | None) -> Blame | None:
    """Blame the earliest origin of those values that are failures."""
    failed = [value for value in values if value.taint is not None and is_failure(tape, value)]
    if not failed or tape.broken:
        return None
    origins = {value: _faults_to_blame(tape, value) for value in failed}
    escaped = min(failed, key=lambda value: origins[value][0].op if origins[value] else math.inf)
    taint = escaped.taint
    assert isinstance(taint, Taint)
    path = _trail(tape, escaped, origins[escaped][0]) if taint.faults else _infinite_trail(tape, escaped)
    origin, others = path[0], origins[escaped][1:]
    if origin.earlier is not None:
        earlier_tape, earlier_value = origin.earlier
        if (before := judge(earlier_tape, [earlier_value], subject, None)) is not None:
            before.bad_results.append((tape, failed))
            return before
    message = f"{subject} {_state_of(escaped, taint)}"
    blame = Blame(tape, "nonfinite", "forward", origin, message, bad_values=origin.bad_values)
    blame.bad_results = [(tape, failed)]
    blame.path = [*path, end] if end else list(path)
    blame.call = tape.calls.get(origin)
    blame.facts["turned_to_nan_in"] = _turned_to_nan(path)
    explain_origin(blame, origin)
    blame.related = [*_turned_to_nan(path), *blame.facts["masks"], *others]
    blame.candidates = list(origin.stands_for[:4])
    if not taint.exact:
        blame.candidates += others
    if blame.candidates:
        blame.notes.append("Several origins share a tensor, and their positions could not be followed.")
    if origin.written_unseen:
        blame.notes.append("This result was finite when made. Code that fxdebug can't see wrote to it later.")
    elif origin.bad_values is None and (tensor := origin.tensor()) is not None and not origin.is_stale:
        with compat.unobserved():
            blame.bad_values = reading.bad_values(tensor)
    if any(value.is_by_flags for value in path):
        _admit_flags(blame, path)
    return blame


def _faults_to_blame(tape: Tape, value: Value) -> Sequence[Value]:
    if tape.is_of_gradients:
        return sorted(value.faults, key=aot.is_a_tangent)
    return unmeant_faults(tape, value) or value.faults


def explain_origin(blame: Blame, origin: Value) -> None:
    """Add the facts that tell why a value was born non-finite. They stand with the red node, which may be another."""
    tape = blame.tape
    blame.facts["masks"] = _masks_behind(tape, origin)
    with faults.contained("measure the operands"), compat.unobserved():
        masks = masks_of(tape.inputs_of(origin))
        if name := converted_from(tape, masks[0] if len(masks) == 1 else origin):
            blame.facts["made_from"] = name
        if origin.op != OUTSIDE:
            way = way_of_the_largest(tape, tape.ops[origin.op])
            blame.facts["largest"] = [[value, value.peak] for value in way]
        if origin.op != OUTSIDE and tape.readable:
            blame.facts |= _behind_the_first_element(Tensors(tape), origin)


def _behind_the_first_element(tensors: Tensors, origin: Value) -> Facts:
    """The masks that did the harm, and the birth of the 0 that the op met, or else a logarithm before it."""
    tape, op = tensors.tape, tensors.tape.ops[origin.op]
    masks, found = masks_of(op.inputs), Facts()
    place = _first_bad_place(tensors, origin) if len(masks) > 1 else None
    if place is not None and (shares := mask_shares(tensors, op, place)):
        masks = tuple(shares)
        found = {"masks": list(shares), "mask_shares": list(shares.values())}
    logarithms = [mask for mask in masks if tape.function_of(mask) in ops.LOGARITHMS]
    for value in logarithms if masks else [origin]:  # a 0 that meets a mask's infinity is innocent
        place = _first_bad_place(tensors, value)
        if place is not None and (zero := explain_zero(tensors, tape.ops[value.op], place)):
            return found | zero
    return found


def _first_bad_place(tensors: Tensors, value: Value) -> reading.Place | None:
    bad = value.bad_values
    if bad is None and (data := tensors.of(value)) is not None:
        bad = reading.bad_values(data)
    return bad.coordinates[0] if bad and bad.coordinates else None


def _state_of(value: Value, taint: Taint) -> str:
    """Such as "holds NaN" or "is inf throughout"."""
    flag = flag_name(taint.bounds.flag)
    if not taint.whole:
        return f"holds {flag}"
    return f"is {flag} throughout" if math.prod(value.shape) > 1 else f"is {flag}"


def _admit_flags(blame: Blame, path: Sequence[Value]) -> None:
    """Say what is uncertain about a path of flags, which show that each value was bad but not which elements were."""
    tape = blame.tape
    later = [value for value in path[1:] if value.op != OUTSIDE]
    drops = [at for at, value in enumerate(later) if tape.function_of(value) in ops.DROP_ELEMENTS]
    if drops:
        rivals = [value for value in later[: drops[-1] + 1] if tape.ops[value.op].spec.has_a_domain]
        blame.candidates += [value for value in rivals[:4] if value not in blame.candidates]
        blame.related += rivals[:2]
        dropper = tape.function_of(later[drops[0]])
        blame.notes.append(f"{FLAGS_ONLY} {dropper} may have dropped these elements, and let later ones through.")
    elif path[0].is_by_flags:
        blame.notes.append(FLAGS_ONLY)


def _screen_again(recorder: ActiveRecorder, values: Sequence[Value], tensors: Sequence[Tensor]) -> None:
    """Look at the results themselves, since NumPy or an extension may have written to them unseen."""
    tape, tracker = recorder.tape, recorder.values.tracker
    recorder.values.end_kernel()
    is_last_screened = bool(tape.ops) and tape.ops[-1].spec.role in ("compute", "opaque")
    doubtful = []
    for value, tensor in zip(values, tensors, strict=True):
        is_just_screened = is_last_screened and value.op == len(tape.ops) - 1
        if value.dtype in FLOATING and (isinstance(value.taint, Taint | Unread) or not is_just_screened):
            doubtful.append((value, tensor))
    waiting = [None if tensor.is_cpu else screen.read_later(tensor) for _, tensor in doubtful]
    tracker.settle()
    for (value, tensor), later in zip(doubtful, waiting, strict=True):
        bounds = screen.read_nonfinite([tensor]).get(0) if later is None else screen.Bounds(*later.get())
        if bounds is not None and bounds.flag:
            tracker.recheck(value, tensor, bounds)
        else:
            value.taint = None
    recorder.values.launches.wait()


def _trail(tape: Tape, escaped: Value, origin: Value) -> list[Value]:
    """One chain of values that carried the origin's elements out, from the origin on."""

    def carries(value: Value) -> bool:
        unread = value.taint if isinstance(value.taint, Unread) else None
        return value is origin or origin in value.faults or (unread is not None and unread.source is origin)

    trail = [escaped]
    while trail[-1] is not origin:
        carriers = filter(carries, tape.inputs_of(trail[-1]))
        trail.append(max(carriers, key=lambda value: (_flag(value) == "nan", value.op), default=origin))
    return trail[::-1]


def _infinite_trail(tape: Tape, escaped: Value) -> list[Value]:
    """The trail of a mask that swallowed the whole result, from the first value that was infinite throughout."""
    trail = [escaped]
    while whole := [v for v in tape.inputs_of(trail[-1]) if isinstance(v.taint, Taint) and v.taint.whole]:
        trail.append(whole[0])
    return trail[::-1]


def _flag(value: Value) -> str | None:
    return value.taint.bounds.flag if isinstance(value.taint, Taint) else None


def _turned_to_nan(path: Sequence[Value]) -> list[Value]:
    """The first value on the path that holds NaN, unless the origin did already."""
    if _flag(path[0]) == "nan":
        return []
    return [value for value in path if _flag(value) == "nan"][:1]


def _masks_behind(tape: Tape, origin: Value) -> list[Culprit]:
    return list(masks_of(tape.inputs_of(origin)))
