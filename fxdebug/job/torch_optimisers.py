"""Finding torch's optimisers, and the parameters that each holds."""

import gc
from collections.abc import Iterator

from torch import Tensor
from torch.optim import Optimizer


def parameters_of(optimiser: Optimizer) -> list[Tensor]:
    parameters = []
    for group in optimiser.param_groups:
        parameters += group["params"]
    return parameters


def is_torchs_own(optimiser: Optimizer) -> bool:
    return type(optimiser).__module__.startswith("torch.optim.")


def all_optimisers() -> Iterator[Optimizer]:
    """Every live optimiser, even one that has taken no step and so has passed no hook. This reads the whole heap."""
    kinds = [Optimizer]
    for kind in kinds:
        kinds += kind.__subclasses__()
    used = [kind for kind in kinds if getattr(kind.step, "hooked", False)]  # torch marks it at the first instance
    found = gc.get_referrers(*used) if used else []
    return (item for item in found if type(item) in used and "param_groups" in vars(item))
