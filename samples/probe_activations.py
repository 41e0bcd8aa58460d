"""Watch a small network with probes: a line per visit, one shared log, and plots that show where NaN is."""

import torch
from torch import nn

from fxdebug import Probe


class LogScale(nn.Module):
    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return torch.log(x + 0.6)  # too small an offset for the most negative activations


torch.manual_seed(0)
history: list[dict] = []
model = nn.Sequential(
    nn.Conv2d(1, 6, 5),
    Probe("conv", log=history.append, reduce=torch.linalg.vector_norm),
    LogScale(),
    Probe("scaled", plot=True, log=history.append),
    nn.ReLU(inplace=True),
)

rows, columns = torch.meshgrid(torch.linspace(-3, 3, 32), torch.linspace(-3, 3, 32), indexing="ij")
ripple = torch.cos(rows**2 + columns**2)
model(ripple[None, None]).mean().backward()

for visit in history:
    print("{name:>6} {direction}: mean {mean:8.5f}, {nan} NaN".format(**visit))
