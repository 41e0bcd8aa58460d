"""Work on other streams, and copies that haven't reached the host, are read only once they are done."""

import contextlib

import pytest
import torch
from torch import nn

import fxdebug
from fxdebug.tensors import devices
from tests.support import Apply, loaded, program, red, said

pytestmark = pytest.mark.usefixtures("without_pictures")

LATE = 12
WAYS = ["auto", "trace", "guard", "run"]


@pytest.fixture(autouse=True)
def no_stream_is_known(monkeypatch):
    monkeypatch.setattr(devices._seen, "streams", set())


def on_a_side_stream(x):
    """Leaves it to the caller to wait for the result."""
    side = torch.Stream(x.device)
    side.wait_stream(torch.accelerator.current_stream())
    with side:
        return x.log().tanh()


def on_a_stream_that_is_joined(x):
    main, side = torch.accelerator.current_stream(), torch.Stream(x.device)
    side.wait_stream(main)
    with side:
        y = x.log()
    main.wait_stream(side)
    return y * 2


def to_the_host(x):
    return x.log().to("cpu", non_blocking=True)


def a_view_of_the_copy(x):
    return x.log().to("cpu", torch.float32, True).view(-1)[1:]


def into_a_pinned_buffer(x):
    buffer = torch.zeros(2, *x.shape, pin_memory=True)
    buffer[0].copy_(x.log(), non_blocking=True)
    buffer[1].copy_(x, non_blocking=True)
    return buffer


def copied_on_a_side_stream(x):
    y, side = x.log(), torch.Stream(x.device)
    side.wait_stream(torch.accelerator.current_stream())
    with side:
        return y.to("cpu", non_blocking=True)


def used_after_a_wait(x):
    copy = x.log().to("cpu", non_blocking=True)[:, 1:]
    torch.accelerator.current_stream().synchronize()
    return copy * 2


SEEN_BY_ANY_CALL = [on_a_stream_that_is_joined, to_the_host, a_view_of_the_copy, into_a_pinned_buffer]
FORWARDS = [*SEEN_BY_ANY_CALL, used_after_a_wait, on_a_side_stream, copied_on_a_side_stream]


def evaluate(way, forward, fills):
    """One call for each number, with the results as the caller gets them after its own wait."""
    model, results = nn.Sequential(Apply(forward)), []
    if way in ("auto", "trace", "guard"):
        fxdebug.checked(model, mode=way)
    with program() if way == "run" else contextlib.nullcontext():
        for fill in fills:
            result = model(torch.full((2, 3), fill, device="sim"))
            torch.accelerator.synchronize()
            results.append(result.tolist())
    return results


@pytest.mark.parametrize("forward", FORWARDS)
@pytest.mark.parametrize("way", WAYS)
def test_unfinished_work_raises_no_alarm(sim, reports, way, forward):
    with sim.unfinished_work(reads_as="nan"):
        assert evaluate(way, forward, [2.0] * LATE) == evaluate("plain", forward, [2.0] * LATE)
    assert not reports.exists()


@pytest.mark.parametrize("forward", FORWARDS)
@pytest.mark.parametrize(("way", "calls"), [("auto", 0), ("auto", LATE), ("trace", LATE), ("run", LATE)])
def test_a_nan_in_unfinished_work_is_found(sim, reports, way, calls, forward):
    with sim.unfinished_work(reads_as="zero"), contextlib.suppress(fxdebug.NonFiniteError):
        evaluate(way, forward, [2.0] * calls + [-2.0])
    (report,) = loaded(reports)
    assert red(report).function == "log"
    assert "can't see" not in said(report)


@pytest.mark.parametrize("forward", [to_the_host, into_a_pinned_buffer, on_a_side_stream])
def test_a_late_traced_call_still_waits_once_and_never_for_the_whole_device(sim, forward):
    model, x = fxdebug.checked(Apply(forward), mode="trace"), torch.ones(2, 3, device="sim")
    with sim.unfinished_work(reads_as="nan"):
        for _ in range(LATE):
            model(x)
        with sim.counted() as counts:
            model(x)
    assert (counts["syncs"], counts["device_syncs"]) == (1, 0)


@pytest.mark.parametrize("mode", ["trace", "guard"])
def test_a_lookup_is_not_followed_by_a_wait_for_the_whole_device(sim, mode):
    """That would hang on a receive which is posted early."""
    model = fxdebug.checked(Apply(lambda ids: ids[ids]), mode=mode)
    with sim.counted() as counts:
        model(torch.arange(3, device="sim"))
    assert (counts["syncs"], counts["device_syncs"]) == (1, 0)


def test_an_input_that_the_model_waits_for_is_not_blamed(sim, reports):
    side = torch.Stream("sim")

    def forward(x):
        torch.accelerator.current_stream().wait_stream(side)
        return x.log()

    model = fxdebug.checked(Apply(forward), mode="trace", on_nonfinite="warn")
    with sim.unfinished_work(reads_as="nan"):
        for fill in [2.0] * LATE + [-2.0]:
            with side:
                x = torch.full((2, 3), fill, device="sim")
            model(x)
    assert [red(report).function for report in loaded(reports)] == ["log"]


def test_a_finite_part_of_a_copy_may_be_used(sim, reports):
    model = Apply(torch.log)
    with sim.unfinished_work(reads_as="zero"), program():
        copy = model(torch.tensor([1.0, -1.0], device="sim")).to("cpu", non_blocking=True)
        torch.accelerator.synchronize()
        assert copy[0].item() == 0
        del copy
    assert not reports.exists()
