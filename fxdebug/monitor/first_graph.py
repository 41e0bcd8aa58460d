"""The graph of a model's first call, which a journal keeps for the picture of a job that is killed."""

import copy
import dataclasses

from fxdebug.blame.blame import Blame
from fxdebug.capture.context import unrecorded
from fxdebug.capture.isolation.streams import private_python_stream
from fxdebug.capture.modules import tree_of
from fxdebug.job.observer import ReturnedCall
from fxdebug.schema import codec
from fxdebug.schema.data import Run

_MAX_OPS = 5000


class FirstGraph:
    _modules = 0  # of the model whose graph it has given

    def if_better(self, call: ReturnedCall) -> str:
        """The call's graph as a report's JSON, if its model is the first or much the largest so far."""
        if call.model is None or not (tree := tree_of(call.model)).has_weights or len(tree.sites) <= 2 * self._modules:
            return ""
        self._modules = len(tree.sites)
        if call.tape.broken or not 0 < len(call.tape.ops) - (call.first_op or 0) <= _MAX_OPS:
            return ""
        from fxdebug.blame.build import Builder

        tape = copy.copy(call.tape)
        tape.readable = False
        with unrecorded(), private_python_stream():
            # A blame on the last op leaves out all that didn't lead to it, such as the job's set-up.
            run = Builder(tape, Blame(tape, "killed", "forward", tape.ops[-1], ""), {}, {}).build("")
        nodes = tuple(dataclasses.replace(node, facts={}) for node in run.nodes)
        return codec.dumps(Run("", None, nodes, run.modules))
