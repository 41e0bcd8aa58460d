import contextlib
import gc
import inspect
import weakref

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import fxdebug
from fxdebug.capture.context import thread
from fxdebug.checking import step_recorders
from tests.support import Net, around, assert_identical, failure_of, line_of, red, saved

X = torch.linspace(-1, 1, 12).view(3, 4)


def test_a_nan_born_in_the_loss_is_found_with_the_model_in_the_graph():
    model, batch = Net(), X.clone()
    with pytest.raises(fxdebug.NonFiniteError), fxdebug.watch():
        loss = (model(batch) - 9).log().mean()
        loss.backward()
    report = fxdebug.last_report()
    assert (red().function, report.failure.phase) == ("log", "forward")
    assert line_of(red()) == "loss = (model(batch) - 9).log().mean()"
    assert len(red().stack) == 1
    assert {"fc1", "fc2"} <= {node.module for node in report.nodes}
    assert [node.name for node in report.nodes if node.op == "placeholder"] == ["batch"]


def test_a_gradient_born_in_the_loss_is_found(reports):
    model = fxdebug.checked(Net())
    with pytest.raises(fxdebug.NonFiniteError), fxdebug.watch():
        (model(X) * 0).sqrt().sum().backward()
    assert (red().function, fxdebug.last_report().failure.phase) == ("sqrt", "backward")
    assert saved(reports) == ["watch.json"]


def test_an_exception_in_a_loss_module_names_that_module():
    model, criterion = Net(), nn.CrossEntropyLoss()
    with pytest.raises(IndexError), fxdebug.watch():
        criterion(model(X), torch.tensor([0, 1, 5]))
    assert red().module == "CrossEntropyLoss"


def test_without_a_backward_an_unused_nan_fails_at_the_end():
    model = around(lambda x: (x - 9).sqrt())
    with pytest.raises(fxdebug.NonFiniteError), fxdebug.watch():
        model(X)
    assert red().function == "sqrt"


def test_an_output_that_the_loss_masks_is_no_failure(reports):
    with fxdebug.watch():
        best = torch.tensor(torch.inf)
        best = torch.minimum(best, fxdebug.checked(around(lambda x: (x - 9).sqrt()))(X).nan_to_num().sum())
    assert not reports.exists()


def test_training_in_one_long_block_is_identical_and_bounded(reports):
    def train(lengths):
        torch.manual_seed(0)
        model = nn.Sequential(Net(), nn.Dropout())
        optimiser = torch.optim.Adam(model.parameters())
        for _ in range(30):
            optimiser.zero_grad()
            F.mse_loss(model(X), X[:, :2]).backward()
            nn.utils.clip_grad_norm_(model.parameters(), 1)
            optimiser.step()
            lengths.append(len(thread.recorder.tape.ops) if thread.recorder else 0)
        return model.state_dict()

    lengths = []
    with fxdebug.watch():
        weights = train(lengths)
    assert_identical(weights, train([]))
    assert 0 < lengths[-1] <= lengths[2]
    assert not reports.exists()


@pytest.mark.parametrize("step", [Net(), torch.sin])
def test_an_endless_block_without_a_backward_is_bounded(step, monkeypatch):
    monkeypatch.setattr(step_recorders, "_LONG", 50)
    monkeypatch.setattr(step_recorders.BlockRecorder, "longest", 100)
    with fxdebug.watch():
        total = torch.zeros(())
        for _ in range(400):
            total = total + step(X).sum()
        assert len(thread.recorder.tape.ops) <= 101


def test_a_fault_in_a_late_step_is_found_and_counted():
    model = Net()
    with pytest.raises(fxdebug.NonFiniteError), fxdebug.watch():
        for step in range(9):
            (model(X) * 0 + 5 - step).sqrt().sum().backward()
    assert (red().function, fxdebug.last_report().step) == ("sqrt", 6)


def test_a_nan_that_ends_in_a_running_total_is_found():
    model, total = around(lambda x: (x - 9).sqrt()), torch.zeros(())
    with pytest.raises(fxdebug.NonFiniteError), torch.no_grad(), fxdebug.watch():
        total += model(X).mean()
    assert red().function == "sqrt"


def test_a_block_that_is_entered_by_hand_stays_open_though_it_is_dropped_or_inspected():
    block = fxdebug.watch()
    block.__enter__()
    inspect.getmembers(block)
    block = weakref.ref(block)
    gc.collect()
    (X - 9).log()
    assert red(failure_of(block().__exit__, None, None, None)).function == "log"
    assert thread.recorder is None


def test_a_block_works_in_an_exit_stack():
    with pytest.raises(fxdebug.NonFiniteError), contextlib.ExitStack() as stack:
        stack.enter_context(fxdebug.watch())
        (X - 9).log()
    assert red().function == "log"


def test_blocks_of_one_watch_may_overlap_as_tasks_do():
    def task():
        with block:
            yield

    block = fxdebug.watch()
    first, second = task(), task()
    recording = [next(step, None) or thread.recorder is not None for step in (first, second, first, second)]
    assert recording == [True, True, False, False]
