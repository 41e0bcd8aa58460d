import pytest
import torch


@pytest.fixture(autouse=True)
def nothing_compiled():
    """All of torch's own modules share one function's cache, and its limit."""
    torch.compiler.reset()
    yield
    torch.compiler.reset()
