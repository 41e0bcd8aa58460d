"""A small classification task, and a loop whose parts a test can replace."""

import torch
from torch import nn
from torch.nn import functional as F

STEPS = 45  # enough for a second inspection, and for a symptom


class Net(nn.Module):
    """A body and a head, with the given function between them, or with the given forward."""

    def __init__(self, between=lambda x: x, forward=None, **parts):
        super().__init__()
        self.body, self.head = nn.Sequential(nn.Linear(4, 16), nn.Tanh(), nn.Linear(16, 3)), nn.Linear(3, 3)
        self.run = forward or (lambda net, x: net.head(between(net.body(x))))
        for name, part in parts.items():
            setattr(self, name, part)

    def forward(self, x):
        return self.run(self, x)


def batch(size=32):
    x = torch.randn(size, 4)
    return x, x[:, :3].argmax(1)


def classify(model):
    x, y = batch()
    return F.cross_entropy(model(x), y)


def adam(model, lr=0.05):
    return torch.optim.Adam(model.parameters(), lr)


def train(model, optimiser=None, loss=classify, steps=STEPS, after=lambda step: None):
    optimiser = optimiser or adam(model)
    for step in range(1, steps + 1):
        optimiser.zero_grad()
        loss(model).backward()
        optimiser.step()
        after(step)


def states(report):
    return {weight.name: weight.state for weight in report.mistake.weights}
