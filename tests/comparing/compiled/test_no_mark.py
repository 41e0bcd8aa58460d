"""The search for a stage leaves the user's compiled code, and all else, as it was."""

import copy
import gc
import weakref

import torch
from torch import nn
from torch._dynamo import eval_frame
from torch._inductor import config

import fxdebug
from tests.comparing.compiled.backends import layers, swapping
from tests.support import assert_identical


class Broken(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc, self.norm = nn.Linear(4, 4), nn.BatchNorm1d(4)

    def forward(self, x):
        hidden = self.norm(self.fc(x))
        torch._dynamo.graph_break()
        return torch.tanh(hidden)


def test_the_cache_the_settings_and_the_state_are_kept():
    model, x = Broken(), torch.randn(3, 4)
    compiled = torch.compile(model, backend=swapping(torch.tanh, torch.erf))
    expected = compiled(x)
    expected.sum().backward()
    code = Broken.forward.__code__

    names = [name for name in globals() if name.startswith("__compiled_fn")]

    def marks():
        graphs = [globals()[name] for name in names]
        entries = len(eval_frame._debug_get_cache_entry_list(code))
        return entries, graphs, id(Broken.forward.__code__), eval_frame._stance, config.fallback_random

    def state():
        return [model.state_dict(), [weight.grad for weight in model.parameters()], torch.get_rng_state()]

    before, tensors = marks(), copy.deepcopy(state())
    with torch._dynamo.config.patch(recompile_limit=2):
        for _ in range(2):
            assert fxdebug.compare(model, lambda x: compiled(x), (x,), backward=True).comparison.stage == "backend"
    assert marks() == before
    assert_identical(state(), tensors)
    with torch.compiler.set_stance("fail_on_recompile"):
        assert_identical(compiled(x), expected)


def test_no_input_is_kept_alive():
    model, x = Broken(), torch.randn(3, 4)
    fxdebug.compare(model, torch.compile(model, backend=swapping(torch.tanh, torch.erf)), (x,))
    held, x = weakref.ref(x), None
    gc.collect()
    assert held() is None


def test_what_compare_has_compiled_serves_the_user():
    model, x = layers()
    compiled = torch.compile(model, backend="eager")
    assert fxdebug.compare(model, lambda x: compiled(x), (x,), backward=True).failure is None
    with torch.compiler.set_stance("fail_on_recompile"):
        assert_identical(compiled(x), model(x))


def test_a_backward_inside_the_call_leaves_no_gradient():
    model, x = layers()
    compiled = torch.compile(model, backend="eager")

    def step(x):
        loss = compiled(x).sum()
        loss.backward()
        return loss.detach()

    assert fxdebug.compare(step, step, (x,)).failure is None
    assert [weight.grad for weight in model.parameters()] == [None, None]
