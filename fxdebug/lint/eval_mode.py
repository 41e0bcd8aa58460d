"""`eval-in-training`: an update of models that were called in `eval()`, though that changes what they compute."""

from collections.abc import Sequence

import torch
from torch import nn

from fxdebug.calls.invocation import name_of
from fxdebug.job.observer import ReturnedCall, Update
from fxdebug.lint.first_steps import FirstSteps, Lint, weights_with_gradients


class EvalInTraining(Lint):
    def __init__(self, first_steps: FirstSteps) -> None:
        super().__init__(first_steps)
        self._called_in_training = first_steps.memories.called_in_training

    def call_ended(self, call: ReturnedCall) -> None:
        """Note the call's mode, since a validation may come between it and the update."""
        if call.model is not None and call.model.training and torch.is_grad_enabled():
            self._called_in_training[call.model] = None

    def update_ended(self, update: Update) -> None:
        updated = set(map(id, weights_with_gradients(update.optimiser)))
        models = [model for model, _ in self.first_steps.models.items() if _holds_any(model, updated)]
        in_eval = [model for model in models if self._is_in_eval(model)]
        for model in models:
            self._called_in_training.pop(model)
        is_all_in_eval = updated <= {id(weight) for model in in_eval for weight in model.parameters()}
        if is_all_in_eval and (message := _message(in_eval, updated)):
            self.first_steps.tell_here("eval-in-training", message)

    def _is_in_eval(self, model: nn.Module) -> bool:
        return model not in self._called_in_training and not any(module.training for module in model.modules())


def _message(models: Sequence[nn.Module], updated: set[int]) -> str:
    """Name the first layer that is updated and that `eval()` changes, if there is one."""
    for model in models:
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
