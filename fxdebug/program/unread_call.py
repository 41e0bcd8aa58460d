"""A guarded call on an accelerator, whose output is read only along with the gradients of its step.

That spares the host a wait. But a kernel of the call that asserts is then noticed by later code.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from torch import Tensor

from fxdebug.blame.blame import Blame
from fxdebug.capture.recorder import Recorder
from fxdebug.capture.tape import Pending, Value
from fxdebug.guard import explanations
from fxdebug.guard.calls import GuardedCall
from fxdebug.program.folded_calls import FoldedCall
from fxdebug.tensors import devices, host_copies


@dataclass
class UnreadCall:
    folded: FoldedCall
    call: GuardedCall
    results: Sequence[Value]  # but for the metrics
    end: int  # the length of the tape, once the call had returned
    receipt: Tensor  # reaches the host only if no kernel up to the call's end has failed

    def blame_failed_kernel(self, host: Recorder, error: Exception) -> Blame | None:
        """The blame, unless the kernel was launched after the call. Then only the later ops stay suspects."""
        if host_copies.has_arrived(self.receipt):
            host.values.launches.close_up_to(self.folded.op)
            return None
        del host.tape.ops[host.tape.ops.index(self.folded.op) :]
        return explanations.explain_exception(self.call.start, error, host)


def unread(host: Recorder, folded: FoldedCall, call: GuardedCall, metrics: set[int]) -> UnreadCall | None:
    """The call as one that is read later, if a backward pass is likely to come, and nothing is to be raised before."""
    check, outputs = folded.check, folded.op.outputs
    if check.model.finite_call is None or check.options.on_nonfinite == "raise" or check.presumed_repeat:
        return None
    trained = next((value for value in outputs if value.requires_grad and isinstance(value.taint, Pending)), None)
    if trained is None or not devices.is_accelerator(trained.device):
        return None
    if (receipt := host_copies.receipt(trained.device)) is None:
        return None
    results = [value for slot, value in enumerate(outputs) if slot not in metrics]
    return UnreadCall(folded, call, results, len(host.tape.ops), receipt)
