"""A NaN in the forward pass: one sequence is all padding, so its attention has nothing to attend to."""

import contextlib

import torch
from torch import Tensor, nn

import fxdebug


class Summariser(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.embed = nn.Embedding(100, 16)
        self.query = nn.Parameter(torch.randn(16))
        self.head = nn.Linear(16, 2)

    def forward(self, tokens: Tensor) -> Tensor:
        words = self.embed(tokens)
        scores = (words @ self.query).masked_fill(tokens == 0, -torch.inf)
        attention = scores.softmax(-1)
        return self.head((attention[..., None] * words).sum(1))


torch.manual_seed(0)
model = fxdebug.checked(Summariser())
model(torch.tensor([[5, 9, 2], [7, 0, 0]]))  # the mask's -inf is no failure
with contextlib.suppress(fxdebug.NonFiniteError):
    model(torch.tensor([[5, 9, 2], [0, 0, 0]]))
