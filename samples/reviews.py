"""A classifier of reviews whose loss turns NaN. It knows nothing of fxdebug, and docs/walk-through.md mends it.

fxdebug run samples/reviews.py
"""

import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader, TensorDataset

PADDING = 0


class Sentiment(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.embed = nn.Embedding(50, 16, padding_idx=PADDING)
        self.head = nn.Linear(16, 2)

    def forward(self, tokens: Tensor) -> Tensor:
        lengths = (tokens != PADDING).sum(1, keepdim=True)
        average = self.embed(tokens).sum(1) / lengths
        return self.head(average)


torch.manual_seed(0)
reviews = torch.randint(1, 50, (640, 12))
labels = (reviews.float().mean(1) > 25).long()
reviews[437] = PADDING  # somebody left the text empty

model = Sentiment()
optimiser = torch.optim.Adam(model.parameters(), lr=0.03)
for tokens, label in DataLoader(TensorDataset(reviews, labels), batch_size=16):
    loss = nn.functional.cross_entropy(model(tokens), label)
    optimiser.zero_grad()
    loss.backward()
    optimiser.step()
print(f"final loss: {loss.item():.2f}")
