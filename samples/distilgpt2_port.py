"""A short port of distilgpt2 with one planted difference. It needs `transformers`, and downloads the model.

fxdebug compare samples/distilgpt2_port.py:original samples/distilgpt2_port.py:port
fxdebug compare samples/distilgpt2_port.py:original samples/distilgpt2_port.py:mended
"""

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import GPT2LMHeadModel

WIDTH, HEADS = 768, 12


class Block(nn.Module):
    def __init__(self, gelu: str) -> None:
        super().__init__()
        self.norm1, self.qkv, self.out = nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 3 * WIDTH), nn.Linear(WIDTH, WIDTH)
        self.norm2, self.up, self.down = nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 4 * WIDTH), nn.Linear(4 * WIDTH, WIDTH)
        self.gelu = gelu

    def forward(self, x: Tensor) -> Tensor:
        q, k, v = self.qkv(self.norm1(x)).unflatten(-1, (3, HEADS, -1)).permute(2, 0, 3, 1, 4)
        future = torch.ones(x.size(1), x.size(1), dtype=torch.bool).triu(1)
        scores = (q @ k.mT / 8).masked_fill(future, -torch.inf)
        x = x + self.out((scores.softmax(-1) @ v).transpose(1, 2).flatten(2))
        return x + self.down(F.gelu(self.up(self.norm2(x)), approximate=self.gelu))


class Port(nn.Module):
    def __init__(self, gelu: str) -> None:
        super().__init__()
        self.tokens, self.places = nn.Embedding(50257, WIDTH), nn.Embedding(1024, WIDTH)
        self.blocks, self.norm = nn.Sequential(*(Block(gelu) for _ in range(6))), nn.LayerNorm(WIDTH)

    def forward(self, input_ids: Tensor) -> Tensor:
        x = self.tokens(input_ids) + self.places(torch.arange(input_ids.size(1)))
        return F.linear(self.norm(self.blocks(x)), self.tokens.weight)


def original() -> tuple[GPT2LMHeadModel, Tensor]:
    tokens = torch.tensor([[464, 2068, 7586, 21831, 18045, 625, 262, 16931, 3290]])
    return GPT2LMHeadModel.from_pretrained("distilbert/distilgpt2").eval(), tokens


def port(gelu: str = "none") -> Port:
    model, (source, _) = Port(gelu), original()
    for (name, weight), own in zip(source.transformer.named_parameters(), model.parameters(), strict=True):
        own.data = weight.data.T if ".c_" in name and weight.ndim == 2 else weight.data  # a Conv1D is a Linear, turned
    return model.eval()


def mended() -> Port:
    return port("tanh")  # GPT-2 was trained with the approximation
