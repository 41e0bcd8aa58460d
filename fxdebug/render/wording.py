"""The phrases that the picture and the terminal share."""

import re
from collections.abc import Sequence
from itertools import zip_longest

from fxdebug.schema.data import (
    BadValues,
    Comparison,
    Edit,
    Failure,
    Frame,
    Node,
    Operand,
    Run,
    TensorInfo,
    short_dtype,
    size_text,
)
from fxdebug.schema.wording import (
    GENERATED_CODE,
    file_name,
    flag_name,
    function_of,
    is_a_comparison,
    is_generated,
    is_short_of_memory,
    is_stored,
    listed,
    name_of,
    rough,
    sizes,
)
from fxdebug.text import clip, clip_middle

Row = tuple[str, str]  # a word for the margin, and its text

VERDICT_WORDS = ("cause", "try", "hint")  # the other rows of `advice` are evidence
OPERANDS_IN_A_BOX = 5  # that of the red node, in the picture and in the viewer
_MAX_DIMS = 12
# Where torch's errors go on to general advice, mostly to run the job again. The report has something better.
_TORCHS_ADVICE = re.compile(
    r"\s(Hint: enable anomaly detection|Saved intermediate values of the graph|CUDA kernel errors might be).*", re.S
)
_BACKWARD_CALLS = ("backward", "torch.autograd.backward", "torch.autograd.grad")
_KIND_NAMES = {"rewritten": "written through a view", "marker": "Python code"}


def plural(count: int, noun: str) -> str:
    """`1 node`, `2,000 nodes`."""
    return f"1 {noun}" if count == 1 else f"{count:,} {noun}s"


def joined(*parts: str) -> str:
    """The parts that aren't empty, with commas between them."""
    return ", ".join(part for part in parts if part)


def red_node(run: Run) -> Node | None:
    """The node that failed, if it is known."""
    if run.failure is None:
        return None
    return next((node for node in reversed(run.nodes) if node.name == run.failure.node), None)


def headline(run: Run) -> str:
    """One line, such as `Classifier failed in head.fc (Linear), forward pass`."""
    name, failure, node = clip_middle(run.name, 80), run.failure, red_node(run)
    if run.variable:
        name = f"{clip_middle(run.variable, 40)} ({name})"
    if run.verdict and run.verdict.symptom:
        return f"{name} {clip(run.verdict.symptom, 300)}"
    if run.comparison and is_a_comparison(run):
        return f"{name} {_against(run, run.comparison, node)}"
    if failure is None:
        return f"{name} ran without a failure"
    if failure.kind == "mistake":
        return f"{name} {clip(run.mistake.symptom, 300) if run.mistake else 'has a mistake'}"
    onset = run.history.onset if run.history else None
    if failure.kind == "divergence":
        return f"{name} diverged from step {onset:,}" if onset else f"{name} diverged"
    verb = f"diverged from step {onset:,}, and failed" if onset and failure.kind == "nonfinite" else "failed"
    if is_short_of_memory(run):
        verb = "ran out of memory"
    elif run.circumstances and "lost_peer" in run.circumstances:
        return f"{name} gave up waiting for another rank"
    if node is None:
        unknown = "" if is_short_of_memory(run) else ", at an unknown node"
        return f"{name} {verb} in the {failure.phase} pass{unknown}"
    if node.facts.get("outside_the_models") and not any(info.type for info in run.modules):
        return f"{name} {verb} in Python code"
    if failure.phase == "update":
        return f"{name} {verb} in {clip(node.target, 60)}"
    return f"{name} {verb}{_symptom(failure, node)} {_whereabouts(run, node)}, {_pass_of(failure, node)} pass"


def _pass_of(failure: Failure, node: Node) -> str:
    """A refused `backward` or `grad` is recorded like any op, but it is the backward pass that fails to start."""
    is_refused = failure.kind == "exception" and node.target in _BACKWARD_CALLS
    return "backward" if is_refused else failure.phase


def _against(run: Run, comparison: Comparison, node: Node | None) -> str:
    other = "the reference"
    if comparison.reference != run.name:
        other += f" {clip_middle(comparison.reference, 80)}"
    if run.failure is None:
        return f"agrees with {other}"
    if node is None:
        return f"could not be compared with {other}"
    return f"differs from {other} {_whereabouts(run, node)}, {run.failure.phase} pass"


def notes(run: Run) -> list[str]:
    """The notes of the failure and of the comparison. For two sides that agree, the first says how closely."""
    found = list(run.failure.notes) if run.failure else []
    comparison = run.comparison
    if comparison is None:
        return found
    if run.failure is None and comparison.error is not None and comparison.tolerance is not None:
        error, tolerance = rough(float(comparison.error)), rough(float(comparison.tolerance))
        found.append(f"The largest error of a result is {error} of its size, where the tolerance is {tolerance}.")
    elif run.failure is None and comparison.error is not None:
        found.append(f"The largest error of a result is {rough(float(comparison.error))} of its size.")
    if run.failure is None and len(hurt := hurt_layers(run)) > 1:
        worst = [
            f"{rough(float(comparison.own_errors[node.name] or 0))} {_whereabouts(run, node)}" for node in hurt[:3]
        ]
        found.append(f"The largest own errors are {listed(worst)}.")
    return [*found, *comparison.notes]


def hurt_layers(run: Run) -> list[Node]:
    """Each layer's op with the largest own error, if it has any, the worst first. An op outside all layers is one."""
    errors = run.comparison.own_errors if run.comparison else {}
    hurt = [node for node in run.nodes if errors.get(node.name)]
    worst: dict[str, Node] = {}
    for node in sorted(hurt, key=lambda node: -float(errors[node.name] or 0)):
        worst.setdefault(node.module or f" {node.name}", node)
    return list(worst.values())


def reference_line(run: Run) -> list[Frame]:
    return [run.comparison.line] if run.comparison and run.comparison.line else []


def _symptom(failure: Failure, node: Node) -> str:
    if failure.kind != "nonfinite":
        return ""
    if failure.phase != "forward":
        return " with a non-finite gradient"
    flag = next((tensor.flag for tensor in node.outputs if tensor.flag), None)
    return f" with {flag_name(flag)}"


def _whereabouts(run: Run, node: Node) -> str:
    if node.kind == name_of(node) == "input":
        return "in its input"
    if node.kind in ("input", "parameter", "buffer"):
        return f"in {node.kind} {clip_middle(name_of(node), 100)}"
    if "made_from" in node.facts and not node.inputs:
        return f"in {clip_middle(node.facts['made_from'], 100)}"
    if node.module:
        kind = next((info.type for info in run.modules if info.path == node.module), "")
        path = clip_middle(node.module, 100)
        if node.module.isdigit():
            path = f"layer {path}"
        return f"in {path}" if kind in ("", node.module) else f"in {path} ({clip(kind, 60)})"
    if node.kind == "marker":
        return "in the Python code around it" if node.facts.get("outside_the_models") else "in its own Python code"
    if node.function == "backward":
        return "in the loss"
    if node.kind == "constant":
        return "at a tensor from outside the graph" if node.target == "tensor" else f"in {clip(node.target, 60)}"
    return "at its output" if node.op == "output" else f"at {clip(function_of(node), 60)}"


def operation(node: Node) -> str:
    """What the node does or is: `linear`, `add_`, `parameter`, `piece 2`."""
    if node.kind == "piece":
        return f"piece {node.piece}"
    if node.kind in ("op", "read", "number", "probe") and node.op.startswith("call_"):
        function = function_of(node)
        return f"{function}_" if node.inplace and function != "setitem" else function
    if node.kind == "op":  # a report need not give kinds
        return {"placeholder": "input", "get_attr": "attribute"}.get(node.op, node.op)
    if node.kind == "marker" and node.target == node.label:  # it stands for a rank or a sample
        return node.label
    return _KIND_NAMES.get(node.kind, node.kind)


def shape_parts(tensor: TensorInfo, dims: Sequence[int] = ()) -> list[tuple[str, bool]]:
    """`f32[2,3]` in parts, each with whether it is one of the dimensions that disagree."""
    parts = []
    plain = f"{clip(short_dtype(tensor.dtype), 20)}["  # the text since the last such dimension
    for dim, size in enumerate(tensor.shape[:_MAX_DIMS]):
        if dim:
            plain += ","
        if dim in dims:
            parts += [(plain, False), (clip(size_text(size), 20), True)]
            plain = ""
        else:
            plain += clip(size_text(size), 20)
    plain += ",…]" if len(tensor.shape) > _MAX_DIMS else "]"
    return [*parts, (plain, False)]


def shape(tensor: TensorInfo) -> str:
    """`f32[2,3]`, of bounded length."""
    return shape_parts(tensor)[0][0]


def flagged_shape(tensor: TensorInfo) -> str:
    """`f32[2,3] NaN`."""
    return f"{shape(tensor)} {flag_name(tensor.flag)}" if tensor.flag else shape(tensor)


def place(frame: Frame) -> str:
    """`net.py:31`."""
    return f"{clip_middle(frame.file, 200)}:{frame.line}"


def short_place(frame: Frame) -> str:
    """`net.py:31`, without the file's folders."""
    return f"{clip_middle(file_name(frame), 48)}:{frame.line}"


def place_of(node: Node) -> str:
    """The short place of the line that ran the node, or nothing."""
    return short_place(node.stack[-1]) if node.stack else ""


def lines_to_show(run: Run, stack: Sequence[Frame]) -> list[Frame]:
    """A stack's last line, and before it the user's own, if that one is a library's."""
    lines = list(stack[-1:])
    own = run.script_line or _in_the_pass(run, stack) or caller_outside(stack)
    return [own, *lines] if own and own not in lines else lines


def _in_the_pass(run: Run, stack: Sequence[Frame]) -> Frame | None:
    """The pass's own line, if the stack ends in something that the pass has called."""
    frames = run.failure.frames if run.failure and run.edits is not None else ()
    if not frames or not stack or stack[-1] != frames[-1] or run.comparison is None:
        return None
    return next((frame for frame in frames if frame.function == run.comparison.stage), frames[0])


def caller_outside(stack: Sequence[Frame]) -> Frame | None:
    """Where a stack that ends inside a package, such as transformers, first entered that package."""
    if is_generated(stack):
        return next((frame for frame in reversed(stack) if frame.file != GENERATED_CODE), None)
    if not stack or "/" not in stack[-1].file:
        return None
    package = stack[-1].file.partition("/")[0]
    entry = next(index for index, frame in enumerate(stack) if frame.file.partition("/")[0] == package)
    return stack[entry - 1] if entry else None


def code_parts(frame: Frame, width: int) -> tuple[str, str, str]:
    """The source line before, within and after the running expression, cut to about `width` around it."""
    code = frame.code.replace("\t", " ")
    start, end = frame.span if len(frame.span) == 2 else (0, 0)
    if not 0 <= start < min(end, len(code)):
        return clip(code, width), "", ""
    inside = clip(code[start:end], width)
    room = max(width - len(inside), 24)
    before = code[:start] if start <= room else "…" + code[start + 1 - room : start]
    return clip(before, 4 * room), inside, clip(code[end:], max(room - len(before), 8))


def operands(failure: Failure, node: Node, nodes: dict[str, Node], limit: int) -> tuple[list[Operand], int]:
    """The red node's operands, favouring the disagreeing, the related and the data, and how many more there are."""
    known = list(failure.operands) or [Operand("", name) for name in node.inputs]
    ranks = [
        (not operand.dims, operand.node not in failure.related, is_stored(nodes[operand.node])) for operand in known
    ]
    kept = sorted(sorted(range(len(known)), key=ranks.__getitem__)[:limit])
    return [known[index] for index in kept], len(known) - len(kept)


def bad_values(bad: BadValues, phase: str, spots: int = 3) -> str:
    """`3 of 16 values are not finite, at [0,2], …: log(-0.37) = nan`. Of a single value, only how it came about."""
    if bad.total == 1:
        return bad.example
    noun = "gradient value" if phase == "backward" else "value"
    text = f"{bad.count:,} of {plural(bad.total, noun)} {'is' if bad.count == 1 else 'are'} not finite"
    if places := [sizes(spot) for spot in bad.coordinates[:spots] if spot]:
        if bad.count > len(places):
            places.append("…")
        text += f", at {', '.join(places)}"
    return f"{text}: {bad.example}" if bad.example else text


def edit_lines(edit: Edit, width: int) -> list[str]:
    """A node's lines of generated code for its box, as in a diff. They are cut to show where they part."""
    before, after = (text.partition(" = ")[2] or text for text in (edit.before, edit.after))
    if edit.kind != "changed":
        return [clip_middle(before or after, width)]
    shared = next((at for at, pair in enumerate(zip_longest(before, after)) if pair[0] != pair[1]), 0)
    if max(len(before), len(after)) > width and shared > width // 2:
        before, after = (f"…{text[shared - width // 3 :]}" for text in (before, after))
    return [f"- {clip(before, width)}", f"+ {clip(after, width)}"]


def growth(times: float) -> str:
    """`weights grew 900×`."""
    two_digits = float(f"{times:.2g}")
    return f"weights grew {rough(two_digits)}×"


def is_an_error(failure: Failure) -> bool:
    """Whether the message says what went wrong. If not, it is the cause."""
    if failure.kind == "mismatch":
        return bool(failure.error_type)
    return failure.kind not in ("mistake", "hang", "killed")


def error_line(failure: Failure) -> str:
    """An exception as Python prints it, but for torch's general advice. Otherwise the message alone."""
    if failure.kind != "exception":
        return failure.message
    message = _TORCHS_ADVICE.sub(" …", failure.message) if failure.node else failure.message
    return ": ".join(part for part in (failure.error_type, message) if part)


def advice(run: Run) -> list[Row]:
    """What every output leads with: the cause, what to try, the hints that add to them, and the evidence."""
    failure, verdict = run.failure, run.verdict
    if failure is None:
        return []
    if verdict is None:  # as in a report of an earlier release
        said = failure.hints if is_an_error(failure) else (failure.message, *failure.hints)
        return list(zip(("cause", "hint", "hint"), said, strict=False))
    rows = [("cause", verdict.cause if is_an_error(failure) else failure.message), ("try", verdict.advice)]
    rows += [("hint", hint) for hint in verdict.hints]
    rows += [(clip(word, 40), text) for word, text in verdict.evidence]
    return [(word, text) for word, text in rows if text]


def more_hints(run: Run) -> list[str]:
    """The hints that `advice` leaves out."""
    shown = tuple(text for word, text in advice(run) if word in VERDICT_WORDS)
    return [hint for hint in run.failure.hints if not hint.startswith(shown)] if run.failure else []


def rank_of(run: Run) -> str:
    """`rank 1 of 4`, or nothing."""
    if run.rank is None:
        return ""
    return f"rank {run.rank} of {run.world_size}" if run.world_size else f"rank {run.rank}"


def moment(run: Run) -> str:
    """`rank 1 of 4, training step 55`, or as much of that as there is."""
    if run.training_step:
        return joined(rank_of(run), f"training step {run.training_step:,}")
    if run.step and run.step > 1:
        return joined(rank_of(run), f"call {run.step:,}")
    return rank_of(run)
