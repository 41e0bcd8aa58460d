"""A NaN in the backward pass: two points coincide, and the square root is infinitely steep at zero."""

import contextlib

import torch
from torch import Tensor, nn

import fxdebug


class Siamese(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.encoder = nn.Sequential(nn.Linear(6, 12), nn.Tanh(), nn.Linear(12, 4))

    def forward(self, left: Tensor, right: Tensor) -> Tensor:
        gap = self.encoder(left) - self.encoder(right)
        distance = gap.square().sum(-1).sqrt()
        return distance.mean()


torch.manual_seed(0)
left, right = torch.randn(5, 6), torch.randn(5, 6)
right[3] = left[3]
loss = fxdebug.checked(Siamese())(left, right)  # finite
with contextlib.suppress(fxdebug.NonFiniteError):
    loss.backward()
