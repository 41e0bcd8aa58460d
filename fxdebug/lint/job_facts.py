"""What the rules know of the whole job, beyond any one optimiser's training."""

from collections.abc import Hashable
from dataclasses import dataclass, field


@dataclass
class JobFacts:
    has_loaded = False  # some state dict, so its models may be pretrained
    batches = 0  # that any DataLoader has given
    restarted_size = 0  # of the data set, while one iterator after another gives only its first batch
    steps_with_data = 0  # that were inspected
    checksums: list[list[int]] | None = None  # of the data of one of the first
    has_data_changed = False  # since then
    labels: dict[Hashable, tuple[float, float]] = field(
        default_factory=dict
    )  # the least and greatest, by the loss's line
