"""Keep probes and breakpoints working under `torch.compile`, and out of `torch.export`'s way."""

from collections.abc import Callable
from typing import Any

import torch


def is_exporting() -> bool:
    # Inside Dynamo, torch 2.9 answers yes for an ordinary compile too.
    return torch.compiler.is_exporting() and not torch.compiler.is_dynamo_compiling()


def eager(method: Callable[..., Any]) -> Callable[..., Any]:
    """The method, run on real tensors. As a decorator, `disable` would import Dynamo for everyone."""
    return torch.compiler.disable(method) if torch.compiler.is_compiling() else method
