"""What the rules are given: an inspected step, and each of its backward passes."""

import functools
import weakref
from collections.abc import Sequence

import numpy as np
from torch import Tensor, nn

from fxdebug import compat
from fxdebug.blame.blame import Gradients
from fxdebug.blame.graph_cuts import ancestors_on, descendants_on
from fxdebug.blame.surroundings import Surroundings
from fxdebug.capture import specs
from fxdebug.capture.backward.hooks import walk
from fxdebug.capture.modules import tree_of
from fxdebug.capture.tape import Op, Tape, Value
from fxdebug.job.check import Check
from fxdebug.job.job import Job
from fxdebug.job.observer import Backward, Update
from fxdebug.job.torch_optimisers import parameters_of
from fxdebug.job.trained_models import bare_tape
from fxdebug.lint.findings import Finding, at
from fxdebug.lint.op_notes import OpNotes
from fxdebug.lint.weight_names import WeightNames
from fxdebug.lint.weights import Watched, WatchedWeights, samples
from fxdebug.reporting.update_nodes import step_node
from fxdebug.safety.weak import Ref, WeakTable

_COMPARED = 4  # gradients


class Pass:
    """One backward pass. It holds no model and no tensor."""

    was_thrown_away = False  # the next pass of its step found its gradients cleared

    def __init__(
        self,
        number: int,
        in_its_step: int,
        check: Check,
        backward: Backward,
        notes: WeakTable[Tape, OpNotes],
        weights: WatchedWeights,
    ) -> None:
        self.number = number  # of the passes before it
        self.in_its_step = in_its_step  # it is the first, the second and so on since the latest update
        self.check = check
        self.stack = Surroundings().stack()
        modules = [module for call in backward.calls for module in call.modules if tree_of(module).has_weights]
        self._models = list(map(weakref.ref, dict.fromkeys(modules)))
        self.tape = _main_tape(backward, modules, check)
        self.tape.is_cited = True
        self.losses: Sequence[Value] = self.tape.losses or (self.tape.output.inputs if self.tape.output else ())
        self.is_traced = self.tape in notes  # or else it has neither notes nor gradients
        self.notes = notes.get(self.tape) or OpNotes()
        self.gradients: Gradients = backward.gradients(self.tape) if self.is_traced else {}
        nodes = walk(backward.roots)
        leaves = [node.variable for node in nodes if type(node) is compat.AccumulateGrad]
        self.has_weights = any(isinstance(leaf, nn.Parameter) for leaf in leaves)
        self._leaves = list(map(Ref, leaves))
        new = {id(leaf) for leaf in leaves if leaf not in weights}
        self.new_leaves = {value for value in self.tape.outsiders if id(value.tensor()) in new}  # to the inspections
        self._leaf_versions = compat.versions(leaves)
        self._left = samples([leaf.grad for leaf in leaves[:_COMPARED]])
        self.findings: list[Finding] = []

    def models(self) -> list[nn.Module]:
        return [model for ref in self._models if (model := ref()) is not None]

    def leaves(self) -> list[Tensor]:
        """The tensors that it sent a gradient to, if they still live."""
        return [leaf for ref in self._leaves if (leaf := ref()) is not None]

    def shows(self, op: Op) -> bool:
        """Whether the op is on this pass's tape, or was made for that."""
        return self.tape.root in op.scope.outwards()

    def backward_node(self) -> Op:
        """A node for the `backward` itself, which no tape has until it has returned."""
        node = Op(specs.BACKWARD, self.tape.root, self.stack)
        node.inputs = list(self.losses) if self.tape.losses else []
        return node

    def is_for_weights_alone(self) -> bool:
        """Whether it has sent gradients only to parameters, and none to an input, as an attack does."""
        return bool(self._leaves) and all(isinstance(ref(), nn.Parameter) for ref in self._leaves)

    def have_leaves_changed(self) -> bool:
        return compat.versions(self.leaves()) != self._leaf_versions

    def are_gradients_as_left(self) -> bool:
        """Whether nothing but a scale, as of clipping, has been applied to the gradients that it left."""
        now = samples([leaf.grad for leaf in self.leaves()[:_COMPARED]])
        pairs = [(old, new) for old, new in zip(self._left, now, strict=False) if old is not None and old.any()]
        return bool(pairs) and all(new is not None and _are_parallel(old, new) for old, new in pairs)

    @functools.cached_property
    def behind_the_loss(self) -> set[Value]:
        """The values that the loss was computed from, with a gradient or without."""
        return set(ancestors_on(self.tape, self.losses))

    def ops(self) -> list[Op]:
        """The ops that the loss was computed by."""
        return [op for op in self.tape.ops if not self.behind_the_loss.isdisjoint(op.outputs)]

    def ops_after(self, value: Value) -> list[Op]:
        """The ops on the ways from this value to the loss."""
        after = descendants_on(self.tape, value)
        return [op for op in self.ops() if not after.isdisjoint(op.inputs)]


class InspectedStep:
    """The passes that led to an update, or else many passes that led to none. Its weights have just been measured."""

    def __init__(
        self, passes: Sequence[Pass], update: Update | None, weights: WatchedWeights, stale: Sequence[Tensor]
    ) -> None:
        self.passes = passes  # the first two and the last two
        self.update = update
        self.weights = weights
        self.inspected = [one for one in passes if one.is_traced]
        self.shown = (self.inspected or passes)[-1]  # the one that a report draws
        self.stale = stale  # the weights whose gradients the step before has used too
        self.held = [] if update is None else parameters_of(update.optimiser)
        self.leaves = list({id(leaf): leaf for one in passes for leaf in one.leaves()}.values())
        self.models = list(dict.fromkeys(model for one in passes for model in one.models()))

    @functools.cached_property
    def names(self) -> WeightNames:
        return WeightNames(self.models)

    @property
    def is_the_only_optimiser(self) -> bool:
        """Whether no other has taken a step, which might be doing the training while this one waits for its turn."""
        return len(Job.current.optimisers) == 1

    def trainable(self) -> list[Tensor]:
        """The optimiser's weights that take a gradient."""
        return [weight for weight in self.held if weight.requires_grad]

    def watched(self, weights: Sequence[Tensor]) -> list[Watched]:
        return [self.weights[weight] for weight in weights]

    def names_for(self, weights: Sequence[Tensor]) -> dict[str, object]:
        """What a wording can say of these weights, and of the optimiser."""
        assert self.update is not None
        total = len(set(map(id, (*self.trainable(), *weights))))
        listed = self.names.listed(weights) if weights else ""
        return {
            "optimiser": type(self.update.optimiser).__name__,
            "weights": listed,
            "count": len(weights),
            "total": total,
        }

    def found_in_the_update(self, wording: str, weights: Sequence[Tensor], **names: object) -> Finding:
        """A finding whose red node is the optimiser's step. Its wording can name that as `step`."""
        assert self.update is not None
        node = step_node(self.shown.tape, self.update.optimiser, weights)
        names["step"] = f"{node.spec.target}(){at(node.stack)}"
        return Finding(wording, node, node.stack, self.names_for(weights) | names)


def _are_parallel(old: np.ndarray, new: np.ndarray) -> bool:
    return old.shape == new.shape and bool(old @ new >= 0.9999 * np.linalg.norm(old) * np.linalg.norm(new) > 0)


def _main_tape(backward: Backward, models: Sequence[nn.Module], check: Check) -> Tape:
    """The tape with the loss, or else the longest. A module's own holds its weights, so only `lint=True` keeps one."""
    tapes = [call.tape for call in backward.calls if call.tape is not None and not call.tape.broken]
    tapes = [tape for tape in tapes if tape.is_block or check.options.lint]
    if tapes:
        return max(tapes, key=lambda tape: (tape.is_block, tape.is_recording, len(tape.ops)))
    return bare_tape(models)
