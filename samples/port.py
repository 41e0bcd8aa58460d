"""A block that was written again by hand. Its norm has another eps, which moves the output only a little.

fxdebug compare samples/port.py:Original samples/port.py:Port --input 'f32[4,16]'
"""

import torch
from torch import Tensor, nn


class Original(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.norm, self.up, self.down = nn.LayerNorm(16), nn.Linear(16, 64), nn.Linear(64, 16)

    def forward(self, x: Tensor) -> Tensor:
        return x + self.down(nn.functional.silu(self.up(self.norm(x))))


class Port(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.ln, self.fc1, self.fc2 = nn.LayerNorm(16, eps=1e-3), nn.Linear(16, 64), nn.Linear(64, 16)

    def forward(self, x: Tensor) -> Tensor:
        hidden = self.fc1(self.ln(x))
        return x + self.fc2(hidden * torch.sigmoid(hidden))
