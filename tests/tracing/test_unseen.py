"""A graph gives the model's results, or `trace` refuses and names the cause and the line."""

import copy
import ctypes
import gc
import inspect
import pickle
from collections import deque
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils import dlpack

import fxdebug
from tests.support import Apply, assert_identical


def assert_follows(function, shape=(2, 3)):
    """The graph and its copies give the function's results, call after call."""
    graph = fxdebug.trace(function, (torch.randn(shape),))
    graph.graph.lint()
    for each in (graph, graph, copy.deepcopy(graph)):
        x = torch.randn(shape)
        assert_identical(each(x.clone()), function(x.clone()))
    return graph


def elsewhere(function, *args):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(function, *args).result()


def writes_through_numpy(x):
    y = x * 2
    y.numpy()[0, 0] = 7
    return y + 1  # refused


def sorts_through_numpy(x):
    y = x.repeat(40, 40)
    np.asarray(y).sort()
    return y + 1  # refused


def writes_through_an_alias(x):
    y = x * 2
    torch.from_numpy(y.numpy()[1:]).add_(1)
    return y + 1  # refused


def writes_through_a_capsule(x):
    y = x * 2
    torch.from_dlpack(dlpack.to_dlpack(y)).add_(1)
    return y + 1  # refused


def writes_through_an_address(x):
    y = x * 2
    ctypes.memset(y.data_ptr(), 0, 4)
    return y + 1  # refused


def fills_a_blank(x):
    y = torch.empty_like(x)
    ctypes.memmove(y.data_ptr(), x.data_ptr(), x.nbytes)  # refused
    return y


def writes_through_a_storage(x):
    y = x * 0
    y.untyped_storage().fill_(0)  # refused
    return y + 1


def reads_a_storage(x):
    return x * x.untyped_storage()[0]  # refused


def writes_on_another_thread(x):
    y = x * 2
    elsewhere(y.add_, 1)
    return y + 1  # refused


def changes_its_array(x):
    array = np.ones(3, np.float32)
    scale = torch.from_numpy(array)
    y = x * scale
    array[0] = 5
    return y * scale  # refused


def reads_an_array_after_a_write(x):
    y = torch.zeros(2, 3)
    array = y.numpy()
    y += x  # refused
    return x * float(array.sum())


def swaps(x):
    y, z = x * 2, x * 3
    torch.utils.swap_tensors(y, z)
    return y + 1  # refused


def hides_a_tensor_among_numbers(x):
    return torch.tensor([0.0] * 20 + [x.sum()] + [0.0] * 20)  # refused


def copies(x):
    return copy.copy(x * 2) + 1  # refused


def pickles(x):
    return pickle.loads(pickle.dumps(x * 2)) + 1  # refused


def copies_two_views(x):
    whole, row = copy.deepcopy([x, x[0]])  # refused
    row.zero_()
    return whole


def computes_on_another_thread(x):
    y = elsewhere(torch.sin, x)
    gc.collect(0)
    return y + 1  # refused


def computes_past_the_modes(x):
    with torch._C.DisableTorchFunction():
        y = x.sin()  # refused
    return y + 1


def leaves_through_dlpack(x):
    return x * float(np.from_dlpack(x).sum())  # refused


def makes_a_generator(x):
    generator = torch.Generator()
    return x + torch.randn(3, generator=generator)  # refused


NOISE = torch.Generator()


def seeds_a_generator(x):
    return x + torch.randn(3, generator=NOISE.manual_seed(3))  # refused


def seeds_as_the_caller_did(x):
    torch.manual_seed(0)  # refused
    return x + torch.randn(3)


class Calling(torch.autograd.Function):
    @staticmethod
    def forward(ctx, function, x):
        return function(x)


def hides_a_tensor_in_a_closure(x):
    scale = x.sum()
    return Calling.apply(lambda y: y * scale, x * 2)  # refused


def counts_in_a_closure(x):
    seen = []
    return Calling.apply(lambda y: seen.append(1) or y * len(seen), x)  # refused


@pytest.mark.parametrize(
    ("function", "cause"),
    [
        (writes_through_numpy, r"written through `numpy\(\)`"),
        (sorts_through_numpy, "written through"),
        (writes_through_an_alias, "written through"),
        (writes_through_a_capsule, "was written by"),
        (writes_through_an_address, "written through its address"),
        (fills_a_blank, "raw kernel"),
        (writes_through_a_storage, "storage"),
        (reads_a_storage, "storage"),
        (writes_on_another_thread, "was written by"),
        (changes_its_array, "written by NumPy"),
        (reads_an_array_after_a_write, "changes with its tensor"),
        (swaps, "other memory"),
        (hides_a_tensor_among_numbers, "a list that holds"),
        (copies, r"copy\.copy"),
        (pickles, "pickle"),
        (copies_two_views, "share their memory"),
        (computes_on_another_thread, "another thread"),
        (computes_past_the_modes, r"aten\.sin"),
        (leaves_through_dlpack, "DLPack"),
        (makes_a_generator, "Generator that it makes"),
        (seeds_a_generator, "seeds or rewinds a Generator"),
        (seeds_as_the_caller_did, "seeds"),
        (hides_a_tensor_in_a_closure, "wasn't passed"),
        (counts_in_a_closure, "changes a variable"),
    ],
)
def test_what_passes_the_recorder_is_refused_at_its_line(function, cause):
    lines, first = inspect.getsourcelines(function)
    line = first + next(index for index, text in enumerate(lines) if text.endswith("# refused\n"))
    x = torch.tensor([[3.0, 1, 2], [6, 5, 4]])
    with pytest.raises(NotImplementedError, match=cause) as refusal:
        fxdebug.trace(function, (x,))
    assert f"test_unseen.py:{line}." in str(refusal.value)
    assert gc.isenabled()


def test_an_input_that_was_written_through_numpy_is_put_back():
    def model(x):
        x.numpy()[0] = 7
        return torch.ones(1)

    x = torch.ones(2)
    with pytest.raises(NotImplementedError, match="numpy"):
        fxdebug.trace(model, (x,))
    assert x.tolist() == [1, 1]


class Tagged(torch.Tensor):
    pass


START = torch.arange(3.0)


def writes_through_data(x):
    y = x * 2
    y.data[0] = 7
    y.data = y.data.exp()
    return y + 1


def adds_to_an_array(x):
    total = torch.as_tensor(np.ones((2, 3), np.float32))
    total += x
    return total


def passes_a_harmless_closure(x):
    dims = [0]
    return Calling.apply(lambda y: y.flip(dims) + START, x)


@pytest.mark.parametrize(
    "function",
    [
        writes_through_data,
        adds_to_an_array,
        passes_a_harmless_closure,
        lambda x: copy.deepcopy({"a": x * 2, "b": [x + 1]})["b"][0].add_(1),
        lambda x: torch.from_dlpack(dlpack.to_dlpack(x * 2)) + 1,
        lambda x: x * torch.FloatTensor([1, 2, 3]) + torch.FloatTensor(2, 3).fill_(2),
        lambda x: x + torch.autograd.Variable(START),
        lambda x: x * 2 if x.data_ptr() and x.untyped_storage().nbytes() else x,
        lambda x: (x * 2).as_subclass(Tagged) + 1,
        lambda x: nn.Softmax(-1)(x),
        lambda x: nn.PReLU()(x),
    ],
)
def test_the_healthy_look_alikes_are_followed(function):
    assert_follows(function)


def test_reading_through_numpy_is_only_guarded():
    def model(x):
        y = x * 2
        scale = float(y.numpy().max())
        return y.div_(scale)

    x = torch.randn(3)
    assert_identical(fxdebug.trace(model, (x,))(x), model(x))


def test_a_tensor_from_outside_the_model_is_the_graphs_too():
    calls = torch.zeros(1)
    graph = fxdebug.trace(lambda x: x * calls.add_(1), (torch.ones(1),))
    assert [graph(torch.ones(1)).item() for _ in range(2)] == [1, 2]


def test_a_gradient_is_read_anew():
    x, other = torch.ones(2, requires_grad=True), torch.ones(2, requires_grad=True)
    x.grad, other.grad = torch.ones(2), torch.full((2,), 5.0)
    assert fxdebug.trace(lambda x: x * x.grad, (x,))(other).tolist() == [5, 5]


def test_the_generator_that_is_passed_is_the_one_drawn_from():
    def model(x, generator):
        return x + torch.randn(2, generator=generator) + torch.rand(2, generator=generator)

    x, seeded = torch.ones(2), lambda: torch.Generator().manual_seed(9)
    assert_identical(fxdebug.trace(model, (x, torch.Generator()))(x, seeded()), model(x, seeded()))


class Memo:
    def __init__(self):
        self.rows, self.positives = [], 0


class Remember(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, memo, log):
        memo.rows.append(x * 2)
        log.append(x + 1)
        return torch.stack(memo.rows).sum(0)

    @staticmethod
    def backward(ctx, gradient):
        return gradient * 2, None, None


def remembers(x, memo=None):
    memo, log = memo or Memo(), []
    memo.rows.append(x.sin())
    first = Remember.apply(x, memo, log)
    return Remember.apply(first, memo, log) + log[0], memo


def test_objects_that_a_function_fills_are_made_anew_for_each_call():
    graph, x = assert_follows(remembers), torch.randn(2, 3, requires_grad=True)
    assert_identical(pickle.loads(pickle.dumps(graph))(x), remembers(x))
    assert_identical(*(torch.autograd.grad(each(x)[0].sum(), x) for each in (graph, remembers)))


def test_an_argument_that_a_function_fills_is_the_callers():
    x, traced, plain = torch.randn(2), Memo(), Memo()
    graph = fxdebug.trace(remembers, (torch.ones(2), Memo()))
    assert_identical([graph(x, traced)[0], traced], [remembers(x, plain)[0], plain])


class Count(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, memo):
        count = int((x > 0).sum())
        if memo is not None:
            memo.positives = count
        return x.clone(), None if memo else count


def counts_in_an_object(x):
    memo = Memo()
    return Count.apply(x, memo)[0] * memo.positives


@pytest.mark.parametrize("function", [counts_in_an_object, lambda x: torch.mul(*Count.apply(x, None))])
def test_a_number_that_a_function_works_out_is_guarded(function):
    graph = fxdebug.trace(function, (torch.ones(2),))
    assert graph(torch.full((2,), 3.0)).tolist() == [6, 6]
    with pytest.raises(RuntimeError, match="what Count gave"):
        graph(torch.tensor([1.0, -1.0]))


class Box:
    __slots__ = ("item",)

    def __init__(self, item):
        self.item = item


@dataclass
class Plain:
    item: object


@pytest.mark.parametrize("wrap", [Box, lambda y: deque([y]), lambda y: lambda: y, lambda y: (row for row in [y])])
def test_a_result_whose_tensor_cannot_be_replaced_is_refused(wrap):
    with pytest.raises(NotImplementedError, match="returns or stores a tensor inside"):
        fxdebug.trace(lambda x: Plain(wrap(x * 2)), (torch.ones(2),))


@pytest.mark.parametrize(
    ("function", "argument", "cause"),
    [
        (lambda x, box: x * box.item, Box(torch.ones(2)), "an argument holds in slots"),
        (lambda x, recent: recent.append(1) or x * len(recent), deque(), "changes an argument"),
    ],
)
def test_an_argument_that_cannot_be_followed_is_refused(function, argument, cause):
    with pytest.raises(NotImplementedError, match=cause):
        fxdebug.trace(function, (torch.ones(2), argument))


@pytest.mark.parametrize(("make", "read"), [(Box, lambda box: box.item), (range, len), (slice, lambda part: part.stop)])
def test_an_argument_without_attributes_is_guarded(make, read):
    graph = fxdebug.trace(lambda x, item: x * read(item), (torch.ones(1), make(2)))
    assert graph(torch.ones(1), make(2)).item() == 2
    with pytest.raises(RuntimeError, match="the argument item"):
        graph(torch.ones(1), make(3))


@pytest.mark.parametrize("name", ["device", "torch", "inf", "getattr", "self", "input", "input_1", "add", "a-b", "def"])
def test_an_argument_may_have_any_name(name):
    def model(input, /, **named):
        ones = torch.ones(input.shape, device=input.device)
        return (input.T + ones).clamp(max=torch.inf) * named[name]

    x, y = torch.randn(2, 2), torch.randn(2, 2)
    graph = fxdebug.trace(model, (x,), {name: x + 1})
    for each in (graph, copy.deepcopy(graph), pickle.loads(pickle.dumps(graph))):
        assert_identical(each(x, y), model(x, **{name: y}))
        if name != "self":  # which no module can be called with
            assert_identical(each(x, **{name: y}), model(x, **{name: y}))


def test_the_generated_code_keeps_the_names_that_it_can():
    graph = fxdebug.trace(lambda input, max: input.max() * max, (torch.ones(2), torch.ones(2)))
    assert list(inspect.signature(graph.forward).parameters) == ["input", "max"]


def test_a_submodule_may_have_a_name_that_a_graph_module_uses():
    model = nn.Sequential()
    for name in ("graph", "code", "meta"):
        model.add_module(name, nn.Linear(3, 3))
    assert_follows(model)


def test_lazy_modules_are_initialised_once_and_outside_the_graph():
    model = nn.Sequential(nn.LazyLinear(4), nn.LazyBatchNorm1d(), nn.LazyLinear(2))
    graph, x = fxdebug.trace(model, (torch.randn(5, 3),)), torch.randn(5, 3)
    assert (model[1].num_batches_tracked, model[1].running_mean.any()) == (0, False)
    assert_identical(graph(x), model(x))
    assert graph.get_parameter("0.weight") is model[0].weight
    assert "uniform" not in graph.code


def test_a_parameter_that_the_first_call_makes_is_refused():
    class Late(nn.Module):
        def forward(self, x):
            if not hasattr(self, "layer"):
                self.layer = nn.Linear(x.shape[-1], 2)
            return self.layer(x)

    model = Late()
    with pytest.raises(NotImplementedError, match="call it once before"):
        fxdebug.trace(model, (torch.ones(3),))
    model(torch.ones(3))
    assert_follows(model)


def windowed(x):
    steps, keep = torch.arange(3), x[0] > 0
    row = torch.vmap(lambda query, key: (key <= query) & keep.gather(0, key[None])[0], in_dims=(None, 0))
    return x @ torch.vmap(row, in_dims=(0, None))(steps, steps).float()


@pytest.mark.parametrize(
    "function",
    [
        windowed,
        torch.vmap(lambda column: {"sum": column.sum(), "same": START}, in_dims=-1),
        torch.vmap(torch.cos, out_dims=-1),
        torch.vmap(torch.sin, chunk_size=1),
        torch.vmap(nn.Linear(3, 2)),
        lambda x: torch.vmap(torch.Tensor.exp_)(x) + x,
    ],
)
def test_vmap_is_followed(function):
    graph = assert_follows(Apply(function))
    graph.graph.eliminate_dead_code()
    graph.recompile()
    x = torch.randn(2, 3)
    assert_identical(pickle.loads(pickle.dumps(graph))(x.clone()), function(x.clone()))


def test_an_input_that_is_written_under_vmap_is_put_back():
    x = torch.zeros(2, 3)
    fxdebug.trace(torch.vmap(torch.Tensor.exp_), (x,))
    assert not x.any()


def test_an_exception_under_vmap_does_not_leave_it_on():
    graph = fxdebug.trace(torch.vmap(torch.vmap(lambda row: row @ START)), (torch.ones(2, 2, 3),))
    with pytest.raises(RuntimeError, match="size"):
        copy.deepcopy(graph)(torch.ones(2, 2, 4))
    assert torch.rand(2).shape == (2,)  # which raises under vmap


def test_a_transformers_mask_with_a_function_of_its_own_is_followed():
    from transformers import masking_utils

    def model(x):
        pattern = masking_utils.and_masks(masking_utils.causal_mask_function, lambda b, h, q, k: x[b, k] > 0)
        options = {"mask_function": pattern, "use_vmap": True, "allow_is_causal_skip": False}
        return masking_utils.sdpa_mask(batch_size=2, q_length=3, kv_length=3, **options)

    assert_follows(model)
