"""Where in `torch.compile` a side begins to differ from its own eager code, from what `compare` found there."""

from typing import Any

from fxdebug.analysis.finding import Finding, Findings, Table
from fxdebug.analysis.graph import Vertex
from fxdebug.schema.data import Failure
from fxdebug.schema.wording import listed

_STAGES = {"dynamo": "Dynamo", "aot_autograd": "AOTAutograd", "inductor": "Inductor", "backend": "the backend"}
_WAYS_AROUND = {
    "inductor": 'compile with backend="aot_eager", or ',
    "aot_autograd": 'compile with backend="eager", or ',
}
# For each step: what is at fault, and what is still right.
_STEPS = {
    "dynamo": ("Dynamo's tracing", "eager code"),
    "stale": ("the code that Dynamo traced earlier", "eager code"),
    "backend": ("the backend", "Dynamo's graph"),
    "pre_grad_passes": ("Inductor's pre-grad graph passes", "Dynamo's graph"),
    "aot_tracing": ("AOTAutograd's tracing", "Dynamo's graph"),
    "decompositions": ("AOTAutograd's decompositions", "the graph without them"),
    "partition": ("AOTAutograd's split into a forward and a backward graph", "the joint graph"),
    "compilers": ("the backend's compiler", "AOTAutograd's graph"),
    "joint_passes": ("Inductor's joint graph passes", "AOTAutograd's graph"),
    "post_grad_passes": ("Inductor's post-grad graph passes", "the graph before them"),
    "kernels": ("Inductor's generated kernels", "the graph that they were made from"),
}


def stage(red: Vertex, failure: Failure) -> Findings:
    name, step = red.node.facts["compile_stage"], red.node.facts.get("compile_step")
    if step in _STEPS:
        wrong, right = _STEPS[step]
        yield Finding(f"it begins in {wrong} (stage {name}); {right} is still right")
    elif name:
        yield Finding(f"it begins in {_STAGES.get(name, name)} (stage {name})")
    else:
        yield Finding("the eager code runs without this, so it comes from compiling")
    if step != "stale":
        yield Finding(
            advice=_WAYS_AROUND.get(name, "") + "leave this line out of the graph with torch.compiler.disable"
        )


def other_op(red: Vertex, failure: Failure) -> Findings:
    facts = red.node.facts
    before, after, step = facts.get("op_before"), facts.get("op_after"), facts.get("compile_step", "")
    if before == after or step not in _STEPS:
        return
    wrong, right = _STEPS[step]
    where = f"in {wrong}" if step == "stale" else f"after {wrong}"
    if before and after:
        if before[0] != after[0]:
            before, after = before[:1], after[:1]
        yield Finding(f"{where}, the first op to differ is {_spelled(after)}, where {right} has {_spelled(before)}")
    elif after:
        yield Finding(f"{where}, {_spelled(after)} is applied here, which {right} lacks")
    elif before:
        yield Finding(f"{where}, {before[0]} is missing")


def changing_pass(red: Vertex, failure: Failure) -> Findings:
    if names := red.node.facts.get("inductor_passes"):
        yield Finding(f"this op was changed by the {'passes' if names[1:] else 'pass'} {listed(names)}")


def wrong_kernel(red: Vertex, failure: Failure) -> Findings:
    if operator := red.node.facts.get("miscompiled_op"):
        yield Finding(f"the code generated for {operator} gives another result than that op does, on the same operands")


def stale_code(red: Vertex, failure: Failure) -> Findings:
    if red.node.facts.get("compile_step") == "stale":
        advice = "torch.compiler.reset() has it traced again"
        yield Finding("a new trace is right, so something has changed that Dynamo has no guard for", advice=advice)


def _spelled(op: list[Any]) -> str:
    function, *numbers = op
    return f"{function} with {', '.join(f'{number:.9g}' for number in numbers)}" if numbers else function


RULES: Table = [(None, stage), (None, other_op), (None, changing_pass), (None, wrong_kernel), (None, stale_code)]
