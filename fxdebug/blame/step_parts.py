"""Which nodes of a training step's graph are its batch, its loss and its update."""

from collections.abc import Sequence

from fxdebug.blame.blame import Culprit
from fxdebug.capture import specs
from fxdebug.capture.tape import Op, Tape
from fxdebug.schema import ops
from fxdebug.schema.data import Node, Part, PartKind
from fxdebug.schema.wording import is_stored


def parts_of(tape: Tape, names: dict[Culprit, str], nodes: Sequence[Node]) -> tuple[Part, ...]:
    """The parts of a step. The batch is what comes before the first model, and the loss what comes after the last."""
    shown = {name: op for op, name in names.items() if isinstance(op, Op)}
    of_models = {name for name, op in shown.items() if _is_of_a_model(tape, op)}
    makers = [node.inputs[0] if node.kind == "piece" else node.name for node in nodes]
    inside = [at for at, maker in enumerate(makers) if maker in of_models]
    update = [node for node in nodes if node.name in shown and shown[node.name].spec.is_update]
    before = nodes[: inside[0]] if inside else ()
    after = nodes[inside[-1] + 1 :] if inside else ()
    is_a_loss = tape.losses or any(node.function in (specs.BACKWARD.name, *ops.LOSSES) for node in after)
    found: dict[PartKind, Sequence[Node]] = {
        "batch": before,
        "loss": [node for node in after if node not in update] if is_a_loss else (),
        "update": update,
    }
    named = {kind: tuple(node.name for node in held if not is_stored(node)) for kind, held in found.items()}
    return tuple(Part(kind, held) for kind, held in named.items() if held)


def _is_of_a_model(tape: Tape, op: Op) -> bool:
    """Whether a model ran the op. In a block, a module without weights is a part of the loss."""
    if op.spec is specs.BACKWARD or op.spec.is_update:
        return False
    return not tape.is_block or any(scope.site and scope.site.tree.has_weights for scope in op.scope.outwards())
