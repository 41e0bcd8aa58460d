"""A job's first steps, during which its backward passes and updates are linted."""

from collections.abc import Sequence

from torch.optim import Optimizer

from fxdebug import compat
from fxdebug.blame.surroundings import Surroundings
from fxdebug.capture.backward.hooks import BackwardPass, walk
from fxdebug.capture.context import thread
from fxdebug.capture.modules import tree_of
from fxdebug.job.trained_models import Passed
from fxdebug.lint.broadcasts import recorded_broadcasts
from fxdebug.lint.findings import Memory, memory_of, memory_under, tell
from fxdebug.lint.losses import Loss
from fxdebug.lint.updates import Updates
from fxdebug.safety import faults

STEPS = 50  # of any one optimiser
_PASSES = 1000  # for a job that accumulates, or has no optimiser
_LOSSES = 32  # passes


class Window:
    """Models that are trained at the same time share one, which begins anew when another joins."""

    passes = losses = 0

    def __init__(self) -> None:
        self.updates = Updates()
        self.members: dict[int, Memory] = {}
        self.latest: list[Memory] = []  # of what the latest pass ran through


current: Window | None = None  # None is the cheap test that keeps the hot paths out of here


def join(memories: Sequence[Memory]) -> Window | None:
    """The window in which these models are linted, unless theirs is over."""
    global current
    memories = [memory for memory in memories if not memory.is_done]
    if not memories:
        return None
    window = current = current or Window()
    for memory in memories:
        if id(memory) not in window.members:
            window.members[id(memory)] = memory
            window.passes = window.losses = 0
            window.updates.steps.keep_latest(0)
    return window


def before_any_backward() -> None:
    """Also one through nothing that is checked, since gradients may have been zeroed for it."""
    if (window := current) is None or thread.preserved is not None or compat.in_backward():
        return
    with faults.contained("lint the gradients"), compat.unobserved():
        window.passes += 1
        window.updates.before_backward()
    if window.passes > _PASSES:
        _close(window)


def note_backward(watched: BackwardPass, passed: Sequence[Passed]) -> None:
    """A `backward` of the job is about to run through these checks, of which one has `lint=True`."""
    check = next(check for check, _, _ in passed if check.ledger.options.lint)
    models = [model for _, called, _ in passed for model in called if tree_of(model).has_weights]
    tapes = [tape for _, _, tape in passed if tape is not None and not tape.broken]
    owners: Sequence[object] = models or [weight for tape in tapes for weight in tape.weights()]
    memories, job = [memory_under(owner, check) for owner in owners], memory_of(check.ledger.incidents)
    if (window := join(memories or [job])) is None:
        return
    window.latest = [*memories, job]
    window.losses += 1
    with compat.unobserved():
        nodes = walk(watched.roots)
        window.updates.note_backward(models, [node.variable for node in nodes if type(node) is compat.AccumulateGrad])
        if window.losses <= _LOSSES:
            for tape in tapes:
                tell(recorded_broadcasts(tape, watched.call.losses), window.latest)
            tell(Loss(watched.roots, nodes, Surroundings().stack()).findings(), window.latest)


def after_step(optimiser: Optimizer) -> None:
    if (window := current) is None:
        return
    with faults.contained("lint the update"), compat.unobserved():
        tell(window.updates.after_step(optimiser), window.latest)
    if (window.updates.steps.get(optimiser) or 0) >= STEPS:
        _close(window)


def _close(window: Window) -> None:
    global current
    current = None
    for memory in window.members.values():
        memory.is_done = True
