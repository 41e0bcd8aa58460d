"""The lints that need an optimiser's steps: which weights it leaves out, and which gradients it uses twice."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from torch import Tensor, nn
from torch.optim import Optimizer

from fxdebug import compat
from fxdebug.blame.surroundings import Surroundings
from fxdebug.job.optimiser import all_optimisers, parameters_of
from fxdebug.lint import eval_mode
from fxdebug.lint.findings import Finding, place_of
from fxdebug.safety.weak import Ref, WeakTable
from fxdebug.schema.wording import sizes
from fxdebug.tensors import reading
from fxdebug.tensors.containers import children, is_container, spell

_PATIENCE = 3  # steps, in which a weight may yet be updated by hand, or get its first gradient


@dataclass
class _Used:
    """A gradient that a step has used, for as long as nothing has cleared it."""

    gradient: Ref
    version: int | None  # None once a backward pass has begun with it still there

    def is_in(self, weight: Tensor) -> bool:
        """A write through `.data` moves no version, so the values are read too."""
        gradient = weight.grad
        if gradient is None or id(gradient) != id(self.gradient()):
            return False
        return self.version in (None, compat.version(gradient)) and _is_nonzero(gradient)


class Updates:
    def __init__(self) -> None:
        self.steps: WeakTable[Optimizer, int] = WeakTable()
        self.starved: WeakTable[Tensor, Finding] = WeakTable()  # the weights that a first call gave no gradient
        self._models: WeakTable[nn.Module, None] = WeakTable()
        self._weights: WeakTable[Tensor, bool] = WeakTable()  # whether a pass has reached each since the latest step
        self._settled: WeakTable[Tensor, None] = WeakTable()  # in an optimiser, updated by hand, or reported
        self._idle: WeakTable[Tensor, tuple[object, list[int]]] = WeakTable()  # the others' values, and who stepped
        self._used: WeakTable[Optimizer, WeakTable[Tensor, _Used]] = WeakTable()

    def before_backward(self) -> None:
        for _, used in self._used.items():
            for weight, entry in used.items():
                if entry.is_in(weight):
                    entry.version = None
                else:
                    used.pop(weight)

    def note_backward(self, models: Sequence[nn.Module], leaves: Sequence[Tensor]) -> None:
        for model in models:
            self._models[model] = None
        for leaf in leaves:
            self._weights[leaf] = True
            self.starved.pop(leaf)

    def after_step(self, optimiser: Optimizer) -> Iterator[Finding]:
        held = parameters_of(optimiser)
        fed = [weight for weight in held if weight.grad is not None]
        if fed and not any(weight in self._weights for weight in fed):
            return  # it trains something else, or master copies
        step = self.steps[optimiser] = (self.steps.get(optimiser) or 0) + 1
        messages = {
            "not-optimised": self._left_out(optimiser, held),
            "stale-gradient": self._carried(optimiser, fed),
            "eval-in-training": eval_mode.updated_in_eval([model for model, _ in self._models.items()], fed),
        }
        for kind, message in messages.items():
            if message:
                yield Finding(kind, place_of(Surroundings().stack()), message)
        for weight in fed:
            self.starved.pop(weight)
        for weight in held if step >= _PATIENCE else ():
            if weight.requires_grad and (finding := self.starved.pop(weight)) is not None:
                yield finding

    def _carried(self, optimiser: Optimizer, fed: Sequence[Tensor]) -> str:
        before = self._used.get(optimiser) or WeakTable()
        stale = [weight for weight, entry in before.items() if entry.version is None and entry.is_in(weight)]
        used = self._used[optimiser] = WeakTable[Tensor, _Used]()
        for weight in fed:
            if (gradient := weight.grad) is not None:
                used[weight] = _Used(Ref(gradient), compat.version(gradient))
        if not stale:
            return ""
        return (
            f"this step of {type(optimiser).__name__} uses the gradients of its last step again, in"
            f" {self._listed(stale)}; call its zero_grad() between the two"
        )

    def _left_out(self, optimiser: Optimizer, held: Sequence[Tensor]) -> str:
        for weight in held:
            self._settled[weight] = None
        overdue = []
        for weight, is_reached in self._weights.items():
            self._weights[weight] = False
            if not is_reached or weight in self._settled or not isinstance(weight, nn.Parameter):
                continue
            if _is_nonzero(weight.grad) and (data := reading.elements(weight, widens=False)) is not None:
                state = compat.version(weight), data.sum().item(), data.norm().item()
                first, steps = self._idle.setdefault(weight, (state, []))
                steps.append(id(optimiser))
                if state != first:
                    self._settled[weight] = None
                elif steps.count(id(optimiser)) >= _PATIENCE:
                    overdue.append(weight)
        if not overdue:
            return ""
        for weight in overdue:
            self._settled[weight] = None
        elsewhere = {id(weight) for other in all_optimisers() for weight in parameters_of(other)}
        lost = [weight for weight in overdue if id(weight) not in elsewhere]
        return f"gradients reach {self._listed(lost)}, which no optimiser holds and nothing updates" if lost else ""

    def _listed(self, weights: Sequence[Tensor]) -> str:
        """The first of them by its path, and how many others there are."""
        wanted = set(map(id, weights))
        named = (pair for model, _ in self._models.items() for pair in _named_weights(model))
        first = next((name for name, weight in named if id(weight) in wanted), "")
        more = len(weights) - 1
        others = f" and {more} more parameter{'s' * (more > 1)}" * bool(more)
        return (first or f"a parameter of size {sizes(weights[0].shape)}") + others


def _named_weights(model: nn.Module) -> Iterator[tuple[str, Tensor]]:
    """Also those in a plain list or dict, which `parameters()` misses."""
    model = compat.compiled_original(model) or model
    yield from model.named_parameters(type(model).__name__)
    for path, module in model.named_modules(prefix=type(model).__name__):
        for name, holder in vars(module).items():
            for key, item in children(holder) if is_container(holder) else ():
                inside = item.named_parameters() if isinstance(item, nn.Module) else [("", item)]
                for rest, weight in inside:
                    whole = f"{path}.{name}{spell((key,))}.{rest}".rstrip(".")
                    yield f"{whole} (in a plain {type(holder).__name__}, which parameters() misses)", weight


def _is_nonzero(gradient: Tensor | None) -> bool:
    data = None if gradient is None else reading.elements(gradient, widens=False)
    return data is not None and bool(data.any())
