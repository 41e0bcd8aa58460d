"""An ordinary training loop, one of whose samples takes very long to read. It knows nothing of fxdebug.

fxdebug run --stall-after 2 samples/stuck_sample.py
"""

import time

import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset


class Recordings(Dataset):
    def __len__(self) -> int:
        return 400

    def __getitem__(self, index: int) -> torch.Tensor:
        time.sleep(4 if index == 155 else 0)  # as a file on a server that doesn't answer
        return torch.randn(16)


if __name__ == "__main__":
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(16, 64), nn.Tanh(), nn.Linear(64, 1))
    optimiser = torch.optim.SGD(model.parameters(), lr=0.05)
    for x in DataLoader(Recordings(), batch_size=8, num_workers=2):
        loss = nn.functional.mse_loss(model(x), x[:, :1])
        optimiser.zero_grad()
        loss.backward()
        optimiser.step()
