"""A warning has the same file and line, and meets the same filters, checked or not."""

import contextlib
import pickle
import threading
import warnings

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import fxdebug
from fxdebug.safety.warning_places import ignoring_warnings
from tests.support import Apply, program

X = torch.ones(3, 1)


def at_each_level(x, highest=5):
    for level in range(1, highest + 1):
        warnings.warn(f"level {level}", stacklevel=level)
    return x * 1


LIBRARY = torch.library.Library("warning_places", "DEF")
LIBRARY.define("noisy(Tensor x) -> Tensor")
LIBRARY.impl("noisy", lambda x: at_each_level(x, highest=4), "CPU")


class Noisy(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return at_each_level(x)

    @staticmethod
    def backward(ctx, gradient):
        for level in range(1, 9):
            warnings.warn(f"level {level}", stacklevel=level)
        return gradient


def under_another_mode(x):
    with torch.device("cpu"):
        return F.softmax(torch.tensor(x))


def gradient_of_a_result(x):
    return (x.clone().requires_grad_() * 2).grad


NOISY = {
    "python": lambda x: F.mse_loss(x, x[:, 0]),
    "c++": lambda x: torch.tensor(x),
    "property": gradient_of_a_result,
    "through a helper": lambda x: F.softmax(x),
    "past a stock layer": lambda x: nn.Softmax()(x),
    "behind a wrapper": lambda x: F.max_pool1d(x.T, torch.tensor(torch.tensor(1)).item()),
    "a module's own": lambda x: Apply(at_each_level)(x),
    "the model's own": at_each_level,
    "custom Function": lambda x: Noisy.apply(x.clone().requires_grad_()).sum().backward(),
    "operator": lambda x: torch.ops.warning_places.noisy(x),
    "another mode": under_another_mode,
    "recomputation": lambda x: (
        checkpoint(lambda y: y + torch.tensor(y), x.clone().requires_grad_(), use_reentrant=True).sum().backward()
    ),
}
WAYS = {
    "trace": lambda function: (fxdebug.checked(Apply(function), mode="trace"), contextlib.nullcontext()),
    "guard": lambda function: (fxdebug.checked(Apply(function), mode="guard"), contextlib.nullcontext()),
    "watch": lambda function: (Apply(function), fxdebug.watch()),
    "run": lambda function: (Apply(function), program()),
}


def places(call, action="always", then=lambda: None):
    with warnings.catch_warnings(record=True, action=action) as caught:
        then()
        call(X)
    return [(str(warning.message)[:30], warning.category, warning.filename, warning.lineno) for warning in caught]


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("name", NOISY)
def test_a_warning_keeps_its_place(name, way):
    plain = places(Apply(NOISY[name]))
    model, block = WAYS[way](NOISY[name])
    with block:
        assert places(model) == plain != []


@pytest.mark.parametrize("mode", ["trace", "guard"])
def test_a_checked_function_warns_of_its_caller(mode):
    def warn_of_the_caller(x):
        warnings.warn("near", stacklevel=2)
        warnings.warn("past the last frame", stacklevel=999)

    assert places(fxdebug.checked(warn_of_the_caller, mode=mode)) == places(warn_of_the_caller)


def on_two_lines(x):
    for _ in range(3):
        torch.tensor(x)
        torch.tensor(x)
        F.mse_loss(x, x[:, 0])


@pytest.mark.parametrize(("action", "count"), [("default", 3), ("module", 2), ("once", 2), ("ignore", 0)])
def test_a_repeated_warning_is_shown_as_often_as_in_a_plain_run(action, count):
    shown = places(fxdebug.checked(on_two_lines, mode="trace"), action)
    assert shown == places(on_two_lines, action)
    assert len(shown) == count


def test_a_filter_by_module_overrules_a_general_one():
    model = fxdebug.checked(on_two_lines, mode="trace")
    assert places(model, "error", lambda: warnings.filterwarnings("ignore", module=__name__)) == []
    assert len(places(model, "ignore", lambda: warnings.filterwarnings("always", module=__name__))) == 9


def test_a_warning_that_is_an_error_is_raised_from_its_op():
    with pytest.raises(UserWarning, match="copy construct"):
        places(fxdebug.checked(on_two_lines, max_reports=0), "error")
    assert fxdebug.last_report().failure.node == "tensor"


def test_the_filters_are_the_users_own_also_inside_a_call(monkeypatch):
    def look(x):
        assert warnings.filters is vars(warnings)["filters"]
        monkeypatch.setattr(warnings, "filters", [])
        monkeypatch.undo()
        with warnings.catch_warnings(action="ignore"):
            torch.tensor(x)

    before = list(warnings.filters)
    fxdebug.checked(look, mode="trace")(X)
    assert warnings.filters == before


def test_a_warning_with_a_place_of_its_own_keeps_it():
    def pass_on(x):
        for message, category, file, line in places(lambda x: torch.tensor(x)) + outer:
            warnings.warn_explicit(message, category, file, line)

    outer = places(lambda x: warnings.warn("from the line that calls the model", stacklevel=2))
    assert places(fxdebug.checked(pass_on, mode="trace")) == places(pass_on)


def test_threads_keep_their_warnings_apart():
    def in_threads(x):
        threads = [threading.Thread(target=model, args=(x,)) for model in models * 4]
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()

    models = [on_two_lines, NOISY["c++"]]
    plain = sorted(places(in_threads))
    models = [fxdebug.checked(model, mode="trace") for model in models]
    assert sorted(places(in_threads)) == plain


def test_the_module_is_pickled_by_name():
    with fxdebug.watch():
        assert pickle.loads(pickle.dumps(warnings)) is warnings


@pytest.mark.parametrize(("action", "count"), [("ignore", 0), ("default", 1), ("always", 2)])
def test_a_line_that_filters_confuse_with_its_callers_meets_the_users_filters(action, count):
    """Two files of one module's name, as two cells of a notebook are, and each with the call on its line 2."""

    def function_in(file, body, **names):
        names["__name__"] = "__main__"
        exec(compile(f"def function(x):\n    {body}", file, "exec"), names)
        return names["function"]

    inner = function_in("inner.py", "warn('near')", warn=warnings.warn)
    outer = function_in("outer.py", "model(x), model(x)", model=fxdebug.checked(inner, mode="trace"))
    assert places(outer, action) == [("near", UserWarning, "inner.py", 2)] * count


def test_ignoring_our_own_warnings_leaves_the_programs_as_they_were():
    def work(x):
        for _ in range(2):
            warnings.warn("shown once", stacklevel=1)
            with ignoring_warnings():
                warnings.warn("ours", stacklevel=1)
                other = threading.Thread(target=warnings.warn, args=("another thread's",))
                other.start()
                other.join()

    assert [message for message, *_ in places(work, "default")] == ["shown once", "another thread's"]
