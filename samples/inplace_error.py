"""An in-place write spoils a tensor that autograd had saved, which torch notices only in the backward pass."""

import contextlib

import torch
from torch import Tensor, nn

import fxdebug


class GatedUnit(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.gate = nn.Linear(8, 8)
        self.out = nn.Linear(8, 1)

    def forward(self, x: Tensor) -> Tensor:
        gate = torch.sigmoid(self.gate(x))
        gate[:, 0] = 1.0  # keep the first channel open
        return self.out(gate * x)


loss = fxdebug.checked(GatedUnit())(torch.randn(4, 8)).mean()
with contextlib.suppress(RuntimeError):
    loss.backward()
