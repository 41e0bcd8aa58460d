"""An ordinary training loop whose loss hardly falls. Nothing raises, and it knows nothing of fxdebug.

fxdebug run samples/not_learning.py
"""

import torch
from torch import nn


class Tagger(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.embed = nn.Embedding(64, 16).requires_grad_(False)
        self.encoder = nn.Sequential(nn.Linear(16, 64), nn.ReLU(), nn.Linear(64, 4))
        self.head = nn.Linear(4, 8)

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        features = self.encoder(self.embed(tokens))
        self.features = features = features.detach()  # only the copy that is kept for logging was to be detached
        return self.head(features)


torch.manual_seed(0)
tags = torch.randint(0, 8, (64,))
model = Tagger()
optimiser = torch.optim.Adam(model.parameters(), lr=3e-3)
for _ in range(200):
    tokens = torch.randint(0, 64, (128,))
    loss = nn.functional.cross_entropy(model(tokens), tags[tokens])
    optimiser.zero_grad()
    loss.backward()
    optimiser.step()
print(f"final loss: {loss.item():.3g}")
