"""`eval-in-training`: an update of models that were called in `eval()`, though that changes what they compute."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from fxdebug.calls.invocation import name_of
from fxdebug.safety.weak import WeakTable

_trained: WeakTable[nn.Module, None] = WeakTable()  # called in training mode since their latest update


def note_call(model: nn.Module) -> None:
    """The mode that counts is that of the call. A validation may come between it and the update."""
    if model.training and torch.is_grad_enabled():
        _trained[model] = None


def updated_in_eval(models: Sequence[nn.Module], weights: Sequence[Tensor]) -> str:
    """The message, if all these weights belong to models that are wholly in `eval()`."""
    updated = set(map(id, weights))
    models = [model for model in models if _holds_any(model, updated)]
    asleep = [model for model in models if model not in _trained and not any(m.training for m in model.modules())]
    for model in models:
        _trained.pop(model)
    if not updated <= {id(weight) for model in asleep for weight in model.parameters()}:
        return ""
    for model in asleep:
        for path, layer in model.named_modules():
            # A layer without weights is as frozen as the module around it.
            part = layer if list(layer.parameters()) else model.get_submodule(path.rpartition(".")[0])
            if (effect := _effect_of_eval(layer)) and _holds_any(part, updated):
                named = f"its layer {path} ({type(layer).__name__})" if path else "it"
                return f"{name_of(model)} is updated while all of it is in eval(), so {named} {effect}; call train()"
    return ""


def _holds_any(module: nn.Module, weights: set[int]) -> bool:
    return not weights.isdisjoint(map(id, module.parameters()))


def _effect_of_eval(layer: nn.Module) -> str:
    settings = vars(layer)
    if settings.get("track_running_stats") is True:
        return "never updates its running statistics"
    rate = settings.get("p" if "Dropout" in type(layer).__name__ else "dropout")
    return "drops nothing" if isinstance(rate, float) and rate > 0 else ""
