"""An ordinary training loop, whose schedule has a typo. It knows nothing of fxdebug.

fxdebug run samples/diverging.py
"""

import torch
from torch import nn

torch.manual_seed(0)
model = nn.Sequential(nn.Linear(8, 32), nn.ReLU(), nn.Linear(32, 1))
optimiser = torch.optim.SGD(model.parameters(), lr=0.05)
for step in range(1, 101):
    if step == 60:
        optimiser.param_groups[0]["lr"] = 0.5  # it was to be 0.005
    x = torch.randn(64, 8)
    loss = nn.functional.mse_loss(model(x), 3 * x[:, :1])
    optimiser.zero_grad()
    loss.backward()
    optimiser.step()
print(f"final loss: {loss.item():.3g}")
