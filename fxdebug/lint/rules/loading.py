"""A `load_state_dict(strict=False)` that matched next to nothing, and whose model is then used as it was."""

from collections import Counter, deque
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from torch import Tensor, nn

from fxdebug import compat
from fxdebug.blame.surroundings import Surroundings
from fxdebug.calls.invocation import name_of
from fxdebug.capture.specs import Spec
from fxdebug.job.check import Check
from fxdebug.job.model import CheckedModel
from fxdebug.job.observer import Load
from fxdebug.job.schedule import Plan, Way
from fxdebug.job.trained_models import bare_tape
from fxdebug.lint.cases import Scene
from fxdebug.lint.findings import Finding, at
from fxdebug.lint.weights import Watched, WatchedWeights
from fxdebug.reporting.update_nodes import node_on
from fxdebug.safety.weak import WeakTable

_NODE = Spec("load_state_dict", "load_state_dict", "call_method")
_PLAN = Plan(Way.GUARDED, "it had not begun", reads_at_once=False, is_measured=False)
_MAX_DOUBTFUL = 8
_COMPARED = 16  # weights, to see whether something else has loaded them since


class _Doubtful(NamedTuple):
    finding: Finding
    missed: Sequence[Watched]
    weights: WatchedWeights
    checkpoint: int  # a hash of its keys


class Loads:
    """People do try one load, look at what is missing, and load again. So a load is judged when its model is called."""

    def __init__(self) -> None:
        self.doubtful: list[_Doubtful] = []
        self._unaffected: WeakTable[nn.Module, None] = WeakTable()  # by those
        self._fitting: deque[int] = deque(maxlen=_MAX_DOUBTFUL)  # the latest checkpoints that did match a module

    def take_in(self, load: Load) -> None:
        if self.doubtful:
            loaded = {id(weight) for name, weight in load.module.named_parameters() if name not in load.missing}
            self.doubtful = [one for one in self.doubtful if loaded.isdisjoint(weight.id for weight in one.missed)]
        checkpoint = hash(frozenset(load.given))
        if len(load.unexpected) < len(load.given):
            self._fitting.append(checkpoint)
        if not (load.missing and load.unexpected):
            return
        with compat.unobserved():
            own = dict(load.module.named_parameters())
            missed = [own[name] for name in load.missing if name in own][:_COMPARED]
            if missed and (finding := _judge(load)) is not None:
                self._unaffected.clear()
                weights = WatchedWeights()
                weights.measure(missed)
                watched = [weights[weight] for weight in missed]
                self.doubtful = [*self.doubtful[1 - _MAX_DOUBTFUL :], _Doubtful(finding, watched, weights, checkpoint)]

    def used_by(self, model: CheckedModel, module: nn.Module) -> tuple[Finding, Scene] | None:
        """The mistake, if this module that is about to be called has weights that a doubtful load has missed."""
        if module in self._unaffected:
            return None
        held = set(map(id, module.parameters()))
        self.doubtful = [one for one in self.doubtful if any(weight.ref() is not None for weight in one.missed)]
        used = next((one for one in self.doubtful if not held.isdisjoint(weight.id for weight in one.missed)), None)
        if used is None:
            self._unaffected[module] = None
            return None
        self.doubtful.remove(used)
        if used.finding.wording == "load-nothing" and used.checkpoint in self._fitting:
            return None  # one checkpoint is offered to each part, and this part is new
        missed = [weight for one in used.missed if (weight := one.ref()) is not None]
        with compat.unobserved():
            used.weights.measure(missed)
            if any(_was_loaded(one) for one in used.missed):
                return None
            tape = bare_tape([module])
            used.finding.red = node_on(
                tape, _NODE, [weight for weight in missed if id(weight) in held], used.finding.stack
            )
        return used.finding, Scene(Check(model, 1, _PLAN), tape)


def _was_loaded(weight: Watched) -> bool:
    """Whether it has changed by more than a cast would change it."""
    return weight.update_norm is not None and weight.norm is not None and weight.update_norm > weight.norm / 100


def _judge(load: Load) -> Finding | None:
    given = len(load.given)
    matched = given - len(load.unexpected)
    (theirs, ours), would_match = _best_prefixes(load)
    names: dict[str, object] = {"model": name_of(load.module), "given": given, "matched": matched or "none"}
    names |= {"their_key": load.unexpected[0], "our_key": load.missing[0], "would_match": would_match + matched}
    names |= {"theirs": theirs, "ours": ours}
    nested = [key for key in load.unexpected if _holds_the_keys(load.given.get(key), load.missing)]
    if would_match > 2 * matched and not (theirs and ours):
        wording = "load-strip-prefix" if theirs else "load-add-prefix"
    elif matched:  # a part that is merely built like another may match under its name too
        return None
    elif would_match:
        wording = "load-swap-prefix"
    elif nested:
        wording, names["their_key"] = "load-nested", nested[0]
    else:
        wording = "load-nothing"
    stack = Surroundings().stack()
    return Finding(wording, None, stack, names | {"where": at(stack)}, times=1)


def _holds_the_keys(item: Any, keys: Sequence[str]) -> bool:
    return isinstance(item, Mapping) and any(key in item for key in keys)


def _best_prefixes(load: Load) -> tuple[tuple[str, str], int]:
    """The prefix in the checkpoint and the one in the model that would make the most keys match, and how many."""
    own = dict(load.module.named_parameters()) | dict(load.module.named_buffers())
    by_ending: dict[tuple[str, object], list[str]] = {}
    for key in load.missing:
        for prefix, ending in _splits(key):
            by_ending.setdefault((ending, _shape(own.get(key))), []).append(prefix)
    votes: Counter[tuple[str, str]] = Counter()
    for key in load.unexpected:
        for prefix, ending in _splits(key):
            votes.update((prefix, ours) for ours in by_ending.get((ending, _shape(load.given.get(key))), ())[:8])
    return max(votes.items(), key=lambda vote: (vote[1], -len(vote[0][0] + vote[0][1])), default=(("", ""), 0))


def _splits(key: str) -> list[tuple[str, str]]:
    """The key as a prefix of up to three parts and the rest, in which a layer's name must be left."""
    parts = key.split(".")
    ends = range(min(max(len(parts) - 1, 1), 4))
    return [("".join(f"{part}." for part in parts[:end]), ".".join(parts[end:])) for end in ends]


def _shape(item: object) -> object:
    return tuple(item.shape) if isinstance(item, Tensor) and not nn.parameter.is_lazy(item) else None
