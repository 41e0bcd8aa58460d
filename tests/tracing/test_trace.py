import copy
import pickle
from dataclasses import dataclass

import numpy as np
import pytest
import torch
from torch import fx, nn
from torch.utils.checkpoint import checkpoint

import fxdebug
from tests import models
from tests.support import Apply, Net, assert_identical, needs_torchscript


@pytest.mark.parametrize("training", [False, True])
@pytest.mark.parametrize("name", models.NAMES)
def test_a_real_model_reruns_to_its_own_outputs_on_new_inputs(name, training):
    model, args, kwargs = models.build(name)
    with torch.set_grad_enabled(training):
        graph = fxdebug.trace(model.train(training), args, kwargs)
        graph.graph.lint()
        _, args, kwargs = models.build(name, seed=1)
        torch.manual_seed(5)
        expected = model(*args, **kwargs)
        torch.manual_seed(5)
        actual = graph(*args, **kwargs)
    assert isinstance(graph, fx.GraphModule)
    assert type(actual) is type(expected)
    assert_identical(actual, expected)


def test_nodes_carry_their_module_and_their_line():
    graph = fxdebug.trace(Net(), (torch.randn(2, 4),))
    last = [node for node in graph.graph.nodes if node.op == "call_function"][-1]
    assert last.meta["nn_module_stack"] == {"fc2": ("fc2", nn.Linear)}
    assert "return self.fc2(hidden)" in last.stack_trace


def test_the_graph_runs_on_the_models_own_parameters():
    model = Net()
    fxdebug.trace(model, (torch.randn(2, 4),))(torch.randn(2, 4)).sum().backward()
    assert model.fc1.weight.grad is not None


def test_tracing_leaves_buffers_inputs_and_the_random_stream_alone():
    model = nn.Sequential(nn.ReLU(inplace=True), nn.BatchNorm1d(4), nn.Dropout())
    x = torch.randn(5, 4)
    before = copy.deepcopy((x, model.state_dict(), torch.get_rng_state()))
    fxdebug.trace(model, (x,))
    assert_identical((x, model.state_dict(), torch.get_rng_state()), before)


def test_a_broken_model_raises_and_saves_nothing(reports):
    with pytest.raises(RuntimeError, match="cannot be multiplied"):
        fxdebug.trace(Net(hidden=7), (torch.randn(2, 4),))
    assert not reports.exists()


def on_bool(x):
    return x * 2 if x.sum() > 0 else x - 1


def on_item(x):
    limit = 0.0
    return x * 2 if x.sum().item() > limit else x - 1


def on_count(x):
    return x * len(x[x > 0])


def on_pieces(x):
    return sum(index for index in (x > 0).nonzero()) + x[0]


def on_list(x):
    return x * sum((x > 0).tolist())


def on_numpy(x):
    return x * int((x > 0).numpy().sum())


@pytest.mark.parametrize("function", [on_bool, on_item, on_count, on_pieces, on_list, on_numpy])
def test_a_rerun_on_the_same_path_is_right_and_one_on_another_raises(function):
    graph = fxdebug.trace(function, (torch.tensor([1.0, 2.0, -1.0]),))
    graph.graph.eliminate_dead_code()
    graph.recompile()
    same_path = torch.tensor([5.0, 3.0, -2.0])
    assert_identical(graph(same_path), function(same_path))
    with pytest.raises(RuntimeError, match=r"test_trace.py:\d+ was .* trace the model again"):
        graph(-same_path)


def writes_through_views(x):
    out = torch.zeros(2, 4)
    out[0] = x[1]
    out[1, 1:].add_(x[0, 1:])
    out.t()[0] *= 3
    return out


class Twice(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return torch.from_numpy(x.detach().numpy() * 2)

    @staticmethod
    def backward(ctx, gradient):
        return gradient * 2


def in_contexts(x):
    with torch.no_grad(), torch.autocast("cpu", torch.bfloat16):
        low = x @ x.T
    return low, x @ x.T


def writes_a_constant(x):
    total = torch.from_numpy(np.ones((2, 4), np.float32))
    total += x
    return total


@pytest.mark.parametrize(
    "function",
    [
        writes_through_views,
        writes_a_constant,
        in_contexts,
        lambda x: Twice.apply(x) + 1,
        lambda x: fxdebug.Probe("seen")(x * 2).add_(1),
        lambda x: x / x.abs().max().item(),
        lambda x: print(x, f"{x.sum().item()}") or x + 1,
        lambda x: {"top": x.topk(2), "rest": [1 - x, x**2, 2 / x, None]},
        lambda x: x[np.array([1, 0]), ..., None].masked_fill(x[..., None] > 0, -torch.inf),
        lambda x: torch.autograd.Variable(x * 2) + 1,
        lambda x: checkpoint(torch.sin, x.requires_grad_(), use_reentrant=True),
    ],
)
def test_reruns_follow_new_inputs(function):
    graph = fxdebug.trace(function, (torch.randn(2, 4),))
    graph.graph.eliminate_dead_code()
    graph.recompile()
    for _ in range(2):
        x = torch.randn(2, 4)
        assert_identical(graph(x.clone()), function(x.clone()))


def test_an_exception_does_not_leave_grad_mode_off():
    graph = fxdebug.trace(in_contexts, (torch.randn(2, 4),))
    with pytest.raises(RuntimeError):
        graph(torch.randn(2, 3, 4))
    assert torch.is_grad_enabled()
    assert not torch.is_autocast_enabled("cpu")


@dataclass
class Batch:
    image: torch.Tensor
    scale: float


def test_dicts_dataclasses_and_keywords_go_in_and_come_out():
    def forward(batch, *, extra):
        return Batch(batch.image * batch.scale + extra["bias"][0], 1.0)

    graph = fxdebug.trace(forward, (Batch(torch.ones(2), 2.0),), {"extra": {"bias": [torch.ones(2)]}})
    result = graph(Batch(torch.full((2,), 3.0), 2.0), extra={"bias": [torch.full((2,), 4.0)]})
    assert (result.image.tolist(), result.scale) == ([10.0, 10.0], 1.0)
    with pytest.raises(RuntimeError, match="the argument batch"):
        graph(Batch(torch.ones(2), 3.0), extra={"bias": [torch.ones(2)]})


def test_one_tensor_passed_twice_is_still_two_inputs():
    x = torch.ones(2)
    assert fxdebug.trace(lambda a, b: a - b, (x, x))(x, 3 * x).tolist() == [-2, -2]


def test_a_size_that_the_model_read_is_guarded():
    graph = fxdebug.trace(lambda x: x.sum() / len(x), (torch.ones(2),))
    with pytest.raises(RuntimeError, match="the shape of x"):
        graph(torch.ones(3))


def test_a_cache_passed_in_is_read_anew():
    model, _, _ = models.build("llama")
    model.eval()

    def step():
        torch.manual_seed(len(steps))
        steps.append(1)
        return {
            "input_ids": torch.randint(64, (1, 1)),
            "past_key_values": model(torch.randint(64, (1, 4))).past_key_values,
        }

    steps = []
    with torch.no_grad():
        graph = fxdebug.trace(model, (), step())
        inputs = step()
        assert_identical(graph(**copy.deepcopy(inputs)), model(**inputs))


def test_a_transform_that_the_tracer_cannot_see_into_is_refused():
    with pytest.raises(NotImplementedError, match=r"torch\.func"):
        fxdebug.trace(lambda x: torch.func.grad(torch.sum)(x), (torch.ones(2, 2),))


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda graph: pickle.loads(pickle.dumps(graph))])
def test_the_graph_can_be_copied(clone):
    model, x = nn.Sequential(Net(), Apply(on_bool)), torch.randn(2, 4)
    assert_identical(clone(fxdebug.trace(model, (x,)))(x), model(x))


def test_a_bare_tensor_for_args_is_explained():
    with pytest.raises(TypeError, match=r"such as \(x,\)"):
        fxdebug.trace(Net(), torch.ones(2, 4))


@torch.no_grad()
def test_the_graph_grows_the_cache_that_it_is_passed():
    model, prompt = models.build("llama")[0].eval(), torch.randint(64, (1, 4))
    traced, plain, token = model(prompt).past_key_values, model(prompt).past_key_values, torch.tensor([[7]])
    fxdebug.trace(model, (token,), {"past_key_values": traced})(token, past_key_values=traced)
    model(token, past_key_values=plain)
    assert traced.get_seq_length() == 5
    assert_identical(traced, plain)


def test_a_rebound_buffer_carries_over_between_calls():
    class Average(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("mean", torch.zeros(2))

        def forward(self, x):
            self.mean = (self.mean + x) / 2
            return self.mean + 1

    graph, plain, x = fxdebug.trace(Average(), (torch.ones(2),)), Average(), torch.ones(2)
    assert_identical([graph(x), graph(x)], [plain(x), plain(x)])


@pytest.mark.parametrize(
    ("function", "other"),
    [
        (lambda x: x + (x.dtype is torch.float32), torch.ones(2).double()),
        (lambda x: x * {"2": 1, "0": 9}[f"{x.sum():.0f}"], torch.zeros(2)),
        (lambda x: x * len(torch.zeros(x.sum().long()[None])), torch.zeros(2)),
        (lambda x: x * len(torch.where(condition=x > 0)[0]), torch.zeros(2)),
    ],
)
def test_other_ways_of_steering_are_guarded(function, other):
    graph = fxdebug.trace(function, (torch.ones(2),))
    assert_identical(graph(torch.ones(2)), function(torch.ones(2)))
    with pytest.raises(RuntimeError, match="trace the model again"):
        graph(other)


def reads_its_own_gradient(x):
    x.requires_grad_().sum().backward()
    return x.grad * 2


@pytest.mark.parametrize(
    ("function", "cause"), [(reads_its_own_gradient, "grad"), (lambda x: torch.manual_seed(7) and x + 1, "seeds")]
)
def test_what_a_graph_cannot_repeat_is_refused(function, cause):
    with pytest.raises(NotImplementedError, match=cause):
        fxdebug.trace(function, (torch.ones(2),))


def squash(x):
    return x.tanh() + 1


@needs_torchscript
def test_a_scripted_function_is_run_again_not_frozen():
    scripted, x = torch.jit.script(squash), torch.randn(2)
    assert_identical(fxdebug.trace(lambda x: scripted(x * 2), (torch.ones(2),))(x), squash(x * 2))


@needs_torchscript
def test_scripted_modules_in_a_plain_list_stay_apart():
    parts = [torch.jit.script(nn.Linear(2, 2)) for _ in range(2)]
    model, x = Apply(lambda x: parts[1](parts[0](x))), torch.ones(2)
    assert_identical(fxdebug.trace(model, (x,))(x), model(x))
