"""Jobs that end in a device-side assert. On a GPU each needs a process of its own: `python -m` this."""

import contextlib
import json
import sys

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader

import fxdebug
from fxdebug import compat
from fxdebug.safety import faults
from tests.support import Apply, program


class Tagger(nn.Module):
    def __init__(self):
        super().__init__()
        self.tokens, self.positions, self.head = nn.Embedding(50, 4), nn.Embedding(6, 4), nn.Linear(4, 3)
        self.register_buffer("order", torch.arange(9))

    def forward(self, ids, labels=None, start=0):
        positions = self.order[start : start + ids.size(1)].to(self.head.weight.device)
        scores = self.head((self.tokens(ids) + self.positions(positions)).tanh())
        return scores if labels is None else F.cross_entropy(scores.flatten(0, 1), labels.flatten())


def tagging(device, fault, steps, mode="auto", way="checked", logs=False):
    """`way` is `checked`, `loss outside` or `run`. The fault is in the second sample of the last batch."""
    data = [(torch.randint(50, (4,)), torch.randint(3, (4,))) for _ in range(2 * steps + 2)]
    if fault in ("token", "label"):
        data[-1][fault == "label"][2] = {"token": 77, "label": 41}[fault]
    model = Tagger().to(device)
    optimiser = torch.optim.SGD(model.parameters(), 0.1)
    with program(mode=mode) if way == "run" else contextlib.nullcontext():
        model = model if way == "run" else fxdebug.checked(model, mode=mode)
        for step, (ids, labels) in enumerate(DataLoader(data, batch_size=2)):
            ids, labels = ids.to(device), labels.to(device)
            start = 3 * (fault == "position" and step == steps)
            if way == "checked":
                loss = model(ids, labels, start)
            else:
                loss = F.cross_entropy(model(ids, start=start).flatten(0, 1), labels.flatten())
            if logs:
                loss.item()
            optimiser.zero_grad()
            loss.backward()
            optimiser.step()


def language_model(device, fault, steps):
    import transformers as hf

    config = hf.GPT2Config(n_layer=2, n_embd=16, n_head=2, vocab_size=50, n_positions=8)
    model = fxdebug.checked(hf.GPT2LMHeadModel(config).to(device))
    for step in range(steps + 1):
        ids = torch.randint(50, (1, 9) if fault == "position" and step == steps else (2, 8))
        labels = ids.clone()
        if fault != "position" and step == steps:
            (ids if fault == "token" else labels)[1, 3] = 77
        ids, labels = ids.to(device), labels.to(device)
        with torch.autocast(device, torch.bfloat16, enabled=device == "cuda"):
            loss = model(ids, attention_mask=torch.ones_like(ids), labels=labels).loss
        loss.backward()


def probabilities(device, steps, losses=1):
    def loss(x, shift):
        return sum(F.binary_cross_entropy((x + shift).log().sigmoid(), torch.ones_like(x)) for _ in range(losses))

    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.table, self.loss = nn.Embedding(5, 4), Apply(loss)

        def forward(self, ids, shift):
            return self.loss(self.table(ids), shift)

    model = fxdebug.checked(Net().to(device))
    for shift in [9] * steps + [-9]:
        model(torch.tensor([0, 1]).to(device), shift)


def routing(device, course):
    """The label is bad. Before it is used, the model's course depends on floating values."""
    courses = {
        "branch": lambda x: x * 0 if x.isnan().any() else x,
        "selection": lambda x: x + x[torch.where(x.sum(1) > -99)[0]].sum(),
        "number": lambda x: x.gather(1, x.argsort(1)) * x.sum().item(),
    }

    class Net(nn.Linear):
        def forward(self, x, labels):
            return F.cross_entropy(courses[course](super().forward(x)), labels)

    model = fxdebug.checked(Net(4, 3).to(device))
    for label in [1] * 15 + [7]:
        model(torch.ones(2, 4).to(device), torch.tensor([0, label]).to(device))


def before_the_call(device):
    model = fxdebug.checked(nn.Sequential(Apply(lambda ids: ids - 1), nn.Embedding(5, 4)).to(device))
    for place in [1] * 15 + [7]:
        model(torch.arange(1, 4).to(device)[torch.tensor([place]).to(device)])


def labelling(device, steps):
    """The output has no floating values, so no screen would wait for the device."""
    model = fxdebug.checked(nn.Sequential(nn.Embedding(5, 4), Apply(lambda x: x.argmax(-1))).to(device))
    for token in [1] * steps + [7]:
        model(torch.tensor([token]).to(device))


@torch.library.custom_op("doomed::pick", mutates_args=())
def pick(x: torch.Tensor, place: int) -> torch.Tensor:
    return x[torch.tensor([place]).to(x.device)]


pick.register_fake(lambda x, place: x.new_empty(1, *x.shape[1:]))


class Pick(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, place):
        return x[torch.tensor([place]).to(x.device)]


def raw_pick(x, place):
    """As a Triton kernel, it shows only in that it asks for an address."""
    x.data_ptr()
    with compat.no_torch_function():
        x[torch.tensor([place]).to(x.device)]
    return x


SECOND_OPS = {
    "masked_scatter": lambda x, place: x.masked_scatter(x.isfinite(), x.new_ones(x.numel() - place)),
    "poisson": lambda x, place: torch.poisson(x.abs() - 99 * place),
    "getitem": lambda x, place: x[torch.zeros(1, dtype=torch.long, device=x.device), [place]],
    "pick": pick,
    "Pick": Pick.apply,
    "raw": raw_pick,
}


def second_op(device, name, steps, mode="auto", is_alone=False):
    """The named op asserts. The lookup before it is proved innocent, and the loss before it can't be."""

    def forward(x, place):
        if not is_alone:
            x = x + F.binary_cross_entropy(x.sigmoid(), torch.ones_like(x))
        return SECOND_OPS[name](x, place)

    class Net(nn.Embedding):
        def forward(self, ids, place):
            return forward(super().forward(ids), place)

    model = fxdebug.checked(Net(5, 4).to(device), mode=mode)
    for place in [0] * steps + [7]:
        model(torch.tensor([0, 1]).to(device), place)


if __name__ == "__main__":
    faults.strict = True
    globals()[sys.argv[1]](sys.argv[2], **json.loads(sys.argv[3]))
