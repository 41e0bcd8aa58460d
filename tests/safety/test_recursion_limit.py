import sys

import pytest
import torch
from torch import nn

from tests.jobs import checking, every_way


class Tree(nn.Linear):
    def forward(self, x, depth):
        return self(x, depth - 1) if depth else super().forward(x)


@every_way
def test_a_module_recurses_as_deep_as_python_lets_it_plainly(way):
    model, limit = Tree(2, 2), sys.getrecursionlimit()
    with checking(way, model):
        assert model(torch.ones(2), limit // 4).shape == (2,)
        assert sys.getrecursionlimit() == limit


def test_the_program_sees_the_limit_that_it_sets_and_endless_recursion_still_ends():
    model, limit = Tree(2, 2), sys.getrecursionlimit()
    with checking("trace", model, max_reports=0):
        sys.setrecursionlimit(limit + 1)
        seen = sys.getrecursionlimit()
        sys.setrecursionlimit(limit)
        with pytest.raises(RecursionError):
            model(torch.ones(2), -1)
    assert seen == limit + 1
