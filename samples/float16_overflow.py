"""An overflow in float16: one norm's weights are 200 times too large, and the attention after it can't hold that."""

import contextlib

import torch
from torch import Tensor, nn

import fxdebug


class Block(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(32)
        self.project = nn.Linear(32, 32)

    def forward(self, x: Tensor) -> Tensor:
        keys = self.project(self.norm(x))
        scores = keys @ keys.mT
        return x + (scores / 6).softmax(-1) @ x


torch.manual_seed(0)
model = fxdebug.checked(nn.Sequential(*(Block() for _ in range(8))), name="Encoder")
nn.init.constant_(model[5].norm.weight, 200)
x = torch.randn(2, 16, 32)
model(x)  # float32 has room for it
with contextlib.suppress(fxdebug.NonFiniteError):
    model.half()(x.half())
