"""A classifier built for 3,136 features gets images that give it fewer."""

import contextlib

import torch
from torch import Tensor, nn

import fxdebug


class Head(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.fc = nn.Linear(64 * 7 * 7, 10)

    def forward(self, maps: Tensor) -> Tensor:
        features = maps.flatten(1)
        return self.fc(features)


class Classifier(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.stem = nn.Sequential(nn.Conv2d(1, 16, 3, padding=1), nn.ReLU(), nn.MaxPool2d(2))
        self.body = nn.Sequential(nn.Conv2d(16, 32, 3, padding=1), nn.ReLU(), nn.MaxPool2d(2))
        self.head = Head()

    def forward(self, images: Tensor) -> Tensor:
        return self.head(self.body(self.stem(images)))


model = fxdebug.checked(Classifier())
with contextlib.suppress(RuntimeError):  # the model's own exception still arrives; the summary is enough here
    model(torch.randn(8, 1, 28, 28))
