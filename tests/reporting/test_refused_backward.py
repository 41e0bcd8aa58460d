"""What a `backward` that autograd refuses is called."""

import pytest
import torch

from fxdebug.render.wording import headline
from tests.jobs import checking, mlp
from tests.support import failure_of

pytestmark = pytest.mark.usefixtures("without_pictures")

X = torch.ones(2, 4)
REFUSED = {
    "no graph": lambda model: model(X).detach().sum().backward(),
    "the function": lambda model: torch.autograd.backward(model(X).detach().sum()),
    "no scalar": lambda model: model(X).backward(),
    "an unused input": lambda model: torch.autograd.grad(model(X).sum(), torch.ones(1, requires_grad=True)),
}


def headline_of(step, way):
    def job():
        with checking(way, model := mlp()):
            step(model)

    return headline(failure_of(job, error=RuntimeError))


@pytest.mark.parametrize("way", ["watch", "run"])
@pytest.mark.parametrize("case", REFUSED)
def test_a_refusal_within_a_recording_is_headed_backward_pass(case, way):
    assert headline_of(REFUSED[case], way).endswith(", backward pass")


def test_an_error_in_the_loss_is_still_of_the_forward_pass():
    assert headline_of(lambda model: (model(X) + torch.ones(3, 3)).backward(), "run").endswith(", forward pass")
