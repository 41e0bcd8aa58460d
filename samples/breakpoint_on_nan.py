"""Stop in the debugger only when a NaN is about to enter a layer. Try `p inputs[0]`, then `c`."""

import torch
from torch import nn

from fxdebug import Breakpoint

torch.manual_seed(0)
model = nn.Sequential(nn.Linear(3, 2), nn.Tanh(), nn.Linear(2, 1))
weights = model.state_dict()

model[2] = Breakpoint(model[2], when="nonfinite")
model.load_state_dict(weights)  # the keys haven't changed

for step, batch in enumerate([torch.ones(1, 3), torch.tensor([[1.0, float("nan"), 0.0]])]):
    print(f"step {step}: {model(batch).item():.3f}")
