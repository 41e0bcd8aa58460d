"""`checked` on generators, coroutines and async generators."""

import asyncio
import inspect
import weakref

import pytest
import torch
from torch import nn
from torch.overrides import TorchFunctionMode

import fxdebug
from fxdebug import compat
from fxdebug.capture.context import thread
from fxdebug.safety import tracebacks
from tests.support import assert_identical, failure_of, line_of, program, red

BAD, GOOD = -torch.ones(2), torch.ones(2)


def quiet(function, **options):
    return fxdebug.checked(function, max_reports=0, **options)


def is_all_off():
    return thread.recorder is None and not thread.native and not compat.function_mode_count()


def stream(x):
    logs = x.log()
    yield x * 2
    yield logs + 1
    return "done"


async def predict(x):
    logs = x.log()
    await asyncio.sleep(0)
    return logs + 1


async def astream(x):
    logs = x.log()
    await asyncio.sleep(0)
    yield x * 2
    yield logs + 1


async def collect(items):
    return [item async for item in items]


KINDS = pytest.mark.parametrize(
    ("function", "finish"),
    [(stream, list), (predict, asyncio.run), (astream, lambda items: asyncio.run(collect(items)))],
)


@KINDS
@pytest.mark.parametrize("mode", ["auto", "trace", "guard"])
def test_a_nan_is_followed_across_a_suspension(function, finish, mode):
    checked, before = quiet(function, mode=mode), fxdebug.last_report()
    for _ in range(12):
        assert_identical(finish(checked(GOOD)), finish(function(GOOD)))
    assert fxdebug.last_report() is before
    report = failure_of(finish, checked(BAD))
    assert (report.name, report.step, line_of(red(report))) == (function.__name__, 13, "logs = x.log()")
    assert is_all_off()


@KINDS
def test_it_is_checked_within_a_program(function, finish):
    with program(max_reports=0):
        checked = quiet(function)
        assert_identical(finish(checked(GOOD)), finish(function(GOOD)))
        report = failure_of(finish, checked(BAD))
    assert (report.name, line_of(red(report))) == (function.__name__, "logs = x.log()")


@KINDS
def test_it_keeps_its_kind_and_can_be_unchecked(function, finish):
    checked = quiet(function)
    for test in (
        inspect.isgeneratorfunction,
        inspect.iscoroutinefunction,
        inspect.isasyncgenfunction,
        inspect.signature,
    ):
        assert test(checked) == test(function)
    assert fxdebug.unchecked(checked) is function
    assert_identical(finish(checked(BAD)), finish(function(BAD)))


def test_an_exception_has_its_node_and_none_of_our_frames():
    @quiet
    async def multiply(x):
        await asyncio.sleep(0)
        return x @ torch.ones(3)

    with pytest.raises(RuntimeError, match="size") as caught:
        asyncio.run(multiply(GOOD))
    assert red().function == "matmul"
    assert not any(tracebacks.is_own(entry.tb_frame.f_code) for entry in tracebacks.entries(caught.tb))


def test_other_tasks_are_not_recorded():
    async def other():
        assert is_all_off()
        return BAD.sqrt()

    async def both():
        return await asyncio.gather(quiet(predict, on_nonfinite="warn")(BAD), other(), quiet(predict)(GOOD))

    asyncio.run(both())
    assert [node.function for node in fxdebug.last_report().nodes if node.kind == "op"] == ["log", "add"]


def test_a_backward_from_a_yielded_value_is_checked():
    @quiet
    def roots(x):
        yield x + 1
        yield x.sqrt()

    items = roots(torch.zeros(2, requires_grad=True))
    next(items).sum().backward()
    assert is_all_off()
    assert red(failure_of(next(items).sum().backward)).function == "sqrt"


def echo(log):
    try:
        item = yield "ready"
        while item is not None:
            try:
                item = yield item * 2
            except KeyError:
                item = yield "caught"
        return "returned"
    finally:
        log.append("closed")


def test_send_throw_and_close_reach_the_generator():
    log, before = [], fxdebug.last_report()
    items = quiet(echo)(log)
    assert [next(items), items.send(2), items.throw(KeyError), items.send(3)] == ["ready", 4, "caught", 6]
    with pytest.raises(StopIteration, match="returned"):
        items.send(None)
    items, error = quiet(echo)(log), ValueError("the consumer's")
    next(items)
    with pytest.raises(ValueError, match="consumer") as caught:
        items.throw(error)
    items = quiet(echo)(log)
    next(items)
    items.close()
    assert (caught.value, log, fxdebug.last_report()) == (error, ["closed"] * 3, before)


async def aecho(log):
    try:
        item = yield "ready"
        while True:
            try:
                item = yield item * 2
            except KeyError:
                item = yield "caught"
    finally:
        await asyncio.sleep(0)
        log.append("closed")


def test_asend_athrow_and_aclose_reach_the_async_generator(caplog):
    log, left_open, before = [], [], fxdebug.last_report()

    async def consume():
        items = quiet(aecho)(log)
        assert [await anext(items), await items.asend(2), await items.athrow(KeyError())] == ["ready", 4, "caught"]
        await items.aclose()
        items = quiet(aecho)(log)
        await anext(items)
        with pytest.raises(ValueError, match="consumer"):
            await items.athrow(ValueError("the consumer's"))
        left_open.append(quiet(aecho)(log))
        await anext(left_open[0])

    asyncio.run(consume())
    assert (log, fxdebug.last_report(), caplog.records) == (["closed"] * 3, before, [])


def test_cancelling_is_no_failure():
    log, before = [], fxdebug.last_report()

    @quiet
    async def wait(x):
        try:
            await asyncio.sleep(60)
        finally:
            log.append(x + 1)

    async def cancel():
        task = asyncio.create_task(wait(GOOD))
        await asyncio.sleep(0)
        task.cancel()
        await asyncio.wait([task])
        return task.cancelled()

    assert asyncio.run(cancel())
    assert (len(log), fxdebug.last_report(), is_all_off()) == (1, before, True)


def test_a_generator_that_yields_a_failure_is_closed():
    log = []

    @quiet
    def logs(x):
        try:
            yield x.log()
        finally:
            log.append("closed")

    with pytest.raises(fxdebug.NonFiniteError):
        next(logs(BAD))
    assert log == ["closed"]


def test_a_mode_that_it_holds_over_a_yield_ends_with_its_block():
    class Passing(TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            return func(*args, **(kwargs or {}))

    @quiet
    def inside(x):
        with Passing():
            yield x + 1
        yield x.log()

    assert red(failure_of(list, inside(BAD))).function == "log"
    assert is_all_off()


def test_a_yielded_value_is_the_consumers_alone():
    @quiet
    def doubles(x):
        yield x * 2

    items = doubles(GOOD)
    ref = weakref.ref(next(items))
    assert ref() is None


def test_within_another_check_it_is_a_part_of_that():
    report = failure_of(quiet(lambda x: list(quiet(stream)(x)), name="outer"), BAD)
    assert (report.name, line_of(red(report))) == ("outer", "logs = x.log()")


def test_a_method_keeps_its_modules_paths():
    class Decoder(nn.Module):
        def __init__(self):
            super().__init__()
            self.cell = nn.Linear(3, 3)

        @quiet
        def decode(self, x):
            yield x
            yield self.cell(x)

    assert red(failure_of(list, Decoder().decode(GOOD), error=RuntimeError)).module == "cell"
