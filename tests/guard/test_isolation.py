"""Nothing of a replay can be seen outside it, and its report is still the one that a trace gives."""

import array
import collections
import contextlib
import functools
import importlib
import io
import itertools
import logging
import os
import queue
import random
import sys
import threading
import types
import warnings

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import fxdebug
from tests.support import Apply, assert_identical, failure_of, red, said

X = torch.ones(2, 4)
HEALTHY_CALLS = 12
calls_so_far = 0


class Counter:
    __slots__ = ("calls",)
    of_all = 0

    def __call__(self):
        self.calls += 1


# Each of these gives something to do in a forward, and a way to count how often it was done.


def logs(folder):
    records, logger = [], logging.Logger("job")
    logger.addHandler(handler := logging.Handler())
    handler.emit = records.append
    return lambda: logger.info("forward"), lambda: len(records)


def prints(folder):
    stream = io.StringIO()
    return lambda: print("forward", file=stream), lambda: stream.getvalue().count("forward")


def appends_to_a_file(folder):
    def effect():
        with open(folder / "rows", "a") as file:
            file.write("row\n")

    return effect, lambda: len((folder / "rows").read_text().split())


def writes_to_an_open_file(folder):
    stream = io.StringIO()
    return functools.partial(stream.write, "x"), lambda: len(stream.getvalue())


def saves_a_tensor(folder):
    stream = io.BytesIO()
    return lambda: torch.save(X, stream), lambda: stream.getvalue().count(b"PK\x05\x06")


def fills_a_queue(folder):
    items = queue.Queue()
    return lambda items=items: items.put(1), items.qsize


def steps_an_iterator(folder):
    numbers = {"nested": (itertools.count(),)}
    return lambda: next(numbers["nested"][0]), lambda: next(numbers["nested"][0])


def counts_in_a_global(folder):
    first = calls_so_far

    def effect():
        global calls_so_far
        calls_so_far += 1

    return effect, lambda: calls_so_far - first


def counts_in_a_closure(folder):
    count = 0

    def effect():
        nonlocal count
        count += 1

    return effect, lambda: count


def counts_in_a_module(folder):
    config = types.ModuleType("config")
    config.tokens = 0
    return lambda: setattr(config, "tokens", config.tokens + 1), lambda: config.tokens


def counts_in_a_slot(folder):
    counter = Counter()
    counter.calls = 0
    return counter, lambda: counter.calls


def counts_in_a_class(folder):
    def effect():
        Counter.of_all += 1

    Counter.of_all = 0
    return effect, lambda: Counter.of_all


def counts_in_an_array(folder):
    usage = np.zeros(50_000)
    return lambda: np.add.at(usage, 0, 1), lambda: usage[0]


def counts_in_a_c_object(folder):
    usage = array.array("i")
    return lambda: usage.append(1), lambda: len(usage)


def counts_in_a_tensor(folder):
    usage = torch.zeros(())
    return lambda: usage.add_(1), usage.item


def counts_in_a_counter(folder):
    seen = collections.Counter()
    return lambda: seen.update(["call"]), lambda: seen["call"]


def imports_what_it_writes_with(folder):
    def effect():
        import tempfile

        tempfile.mkdtemp(dir=path)

    path = str(folder)
    return effect, lambda: len(list(folder.iterdir()))


def puts_a_methods_name_together(folder):
    class Writer:
        stream, kind = io.StringIO(), "row"

        def write_row(self):
            self.stream.write("x")

    writer = Writer()
    return lambda: getattr(writer, f"write_{writer.kind}")(), lambda: len(Writer.stream.getvalue())


def steps_a_schedule(folder):
    schedule = torch.optim.lr_scheduler.StepLR(torch.optim.SGD([torch.ones(1, requires_grad=True)], 1), 9)
    schedule.optimizer.step()
    return schedule.step, lambda: schedule.last_epoch


def counts_under_a_computed_name(folder):
    meter, name = types.SimpleNamespace(rows_sum=0), "rows"
    return lambda: setattr(meter, f"{name}_sum", getattr(meter, f"{name}_sum") + 1), lambda: meter.rows_sum


def counts_in_a_user_dict(folder):
    seen = collections.UserDict(calls=0)
    return lambda: seen.update(calls=seen["calls"] + 1), lambda: seen["calls"]


def tells_a_tracker(folder):
    (folder / "site-packages").mkdir()
    (folder / "site-packages" / "tracker.py").write_text("rows = []\ndef log(row): rows.append(row)\n")
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(folder / "site-packages")
        sys.modules.pop("tracker", None)
        tracker = importlib.import_module("tracker")
    return lambda: tracker.log(1), lambda: len(tracker.rows)


EFFECTS = [
    *(logs, prints, appends_to_a_file, writes_to_an_open_file, saves_a_tensor, fills_a_queue, steps_an_iterator),
    *(counts_in_a_global, counts_in_a_closure, counts_in_a_module, counts_in_a_slot, counts_in_a_class),
    *(counts_in_an_array, counts_in_a_c_object, counts_in_a_tensor, counts_in_a_counter, tells_a_tracker),
    *(counts_under_a_computed_name, counts_in_a_user_dict),
    *(steps_a_schedule, imports_what_it_writes_with, puts_a_methods_name_together),
]


class Doing(nn.Module):
    def __init__(self, effect=None):
        super().__init__()
        self.fc, self.effect = nn.Linear(4, 4), effect

    def forward(self, x):
        if self.effect is not None:
            self.effect()
        return self.fc(x.sqrt())


@pytest.mark.parametrize("begins", ["at once", "in the failed call", "in the failed call, as a hook"])
@pytest.mark.parametrize("make", EFFECTS)
def test_a_late_failure_does_nothing_twice_and_has_its_red_node(make, begins, tmp_path):
    effect, count = make(tmp_path)
    model = fxdebug.checked(Doing(effect if begins == "at once" else None), max_reports=0)
    for _ in range(HEALTHY_CALLS):
        model(X)
    if begins.endswith("hook"):
        model.fc.register_forward_hook(lambda *_: (effect(), None)[1])
    else:
        model.effect = effect
    assert red(failure_of(model, -X)).function == "sqrt"
    assert count() == 1 + (HEALTHY_CALLS if begins == "at once" else 0)


@pytest.mark.parametrize("make", [logs, appends_to_a_file, counts_in_a_module])
def test_nor_does_that_of_a_compiled_model(make, tmp_path):
    torch.compiler.reset()
    effect, count = make(tmp_path)
    model = fxdebug.checked(torch.compile(Doing(torch.compiler.disable(effect)), backend="eager"), max_reports=0)
    assert (red(failure_of(model, -X)).function, count()) == ("sqrt", 1)


def test_a_warning_is_given_once():
    model = fxdebug.checked(Doing(lambda: warnings.warn("forward", stacklevel=1)), mode="guard")
    with pytest.warns(UserWarning) as caught:
        failure_of(model, -X)
    assert len(caught) == 1


def test_a_file_among_the_arguments_is_written_once():
    stream = io.StringIO()
    function = fxdebug.checked(lambda x, *, file: (file.write("x"), x.sqrt())[1], mode="guard")
    assert (red(failure_of(function, -X, file=stream)).function, stream.getvalue()) == ("sqrt", "x")


def test_a_weights_new_hook_sees_one_gradient():
    model, seen = fxdebug.checked(nn.Sequential(nn.Linear(4, 4), Apply(lambda x: (x * 0).sqrt())), mode="guard"), []
    model[0].weight.register_hook(seen.append)
    assert (red(failure_of(model(X).sum().backward)).function, len(seen)) == ("sqrt", 1)


def test_a_counter_of_ops_counts_the_call_once():
    model = fxdebug.checked(nn.Sequential(nn.Linear(4, 4), Apply(torch.tanh)))
    for _ in range(HEALTHY_CALLS):
        model(X)
    with FlopCounterMode(display=False) as counter:
        failure_of(model, X * torch.nan)
    assert counter.get_total_flops() == 2 * X.numel() * 4


def test_a_function_mode_sees_each_op_once():
    class Noting(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            seen.append(func)
            return func(*args, **(kwargs or {}))

    seen = []
    with Noting():
        failure_of(fxdebug.checked(lambda x: torch.log(x), mode="guard"), -X)
    assert seen.count(torch.log) == 1


def test_a_call_that_can_reach_too_much_to_put_back_is_not_replayed():
    rows = [0] * 500_000
    report = failure_of(fxdebug.checked(Doing(lambda: rows.append(1)), mode="guard"), -X)
    assert (report.failure.node, "was not replayed" in said(report), len(rows)) == (None, True, 500_001)


def test_a_large_table_is_read_in_a_replay_and_writeable_afterwards():
    table = np.zeros(9_000_000)
    assert red(failure_of(fxdebug.checked(Doing(lambda: table[0]), mode="guard"), -X)).function == "sqrt"
    assert table.flags.writeable


@pytest.mark.parametrize(
    "make",
    [
        lambda: lambda: os.getenv("FXDEBUG_UNSET"),
        lambda: lambda: int(os.environ.get("FXDEBUG_UNSET", "0")),
        lambda: threading.Event().is_set,
        lambda items=queue.Queue(): lambda: items.qsize() > 9 or items.maxsize % 2,  # noqa: B008
    ],
)
def test_a_replay_gets_the_real_answer_to_a_question(make):
    is_on = make()
    model = fxdebug.checked(lambda x: x.sqrt() if is_on() else x.log(), mode="guard")
    assert red(failure_of(model, -X)).function == "log"


def test_a_replay_makes_up_no_answer_and_blames_no_op_of_another_branch():
    numbers = itertools.count()
    report = failure_of(fxdebug.checked(lambda x: x.sqrt() if next(numbers) % 5 else x.log(), mode="guard"), -X)
    assert (report.failure.node, "an answer from outside" in said(report), next(numbers)) == (None, True, 1)


def meanwhile(monkeypatch, action):
    """Have another thread do this in the middle of the replay."""
    real = fxdebug.calls.dry_run.DryRun.call

    def call(run):
        worker = threading.Thread(target=action)
        worker.start()
        worker.join()
        return real(run)

    monkeypatch.setattr(fxdebug.calls.dry_run.DryRun, "call", call)


def test_another_thread_goes_on_with_the_real_objects(monkeypatch, capsys):
    shared = types.SimpleNamespace(items=queue.Queue(), batches=0)
    model = fxdebug.checked(Doing(lambda: shared.items.put(shared.batches)), mode="guard")

    def action():
        shared.items.put("other")
        shared.batches += 1
        print("other")

    meanwhile(monkeypatch, action)
    failure_of(model, -X)
    assert (list(shared.items.queue), shared.batches, capsys.readouterr().out) == ([0, "other"], 1, "other\n")


@pytest.mark.parametrize("where", ["a closure", "an attribute"])
def test_what_another_thread_does_to_data_that_it_shares_is_not_undone(where, monkeypatch):
    memory, asked, done = [], threading.Event(), threading.Event()
    model = fxdebug.checked(Doing((lambda: len(memory)) if where == "a closure" else None), mode="guard")
    model.memory = memory if where == "an attribute" else None

    def actor():
        asked.wait(60)
        memory.append("transition")
        done.set()

    threading.Thread(target=actor).start()
    meanwhile(monkeypatch, lambda: (asked.set(), done.wait(60)))
    assert (red(failure_of(model, -X)).function, memory) == ("sqrt", ["transition"])


def draw():
    return torch.rand(()).item(), random.random(), np.random.rand()


def seed():
    torch.manual_seed(0)
    random.seed(0)
    np.random.seed(0)


DRAWS = {
    "nothing": lambda x: x,
    "dropout": lambda x: nn.functional.dropout(x, 0.5),
    "every stream": lambda x: x * sum(draw()) * torch.rand_like(x),
    "a checkpoint": lambda x: checkpoint(nn.functional.dropout, x, use_reentrant=False),
    "an op with no generator": lambda x: torch.native_dropout(x, 0.5, True)[0],
    "an imported function": lambda x, uniform=random.uniform: x * uniform(1, 2),
    "an imported seed": lambda x, seed=torch.manual_seed: (seed(5), x * torch.rand(4))[1],
    "a seed": lambda x: x * torch.rand(4, generator=torch.manual_seed(5)),
}


@pytest.mark.parametrize("context", [contextlib.nullcontext, torch.inference_mode])
@pytest.mark.parametrize("name", DRAWS)
def test_a_replay_draws_what_the_call_did_and_rewinds_no_stream(name, context, monkeypatch):
    def run(mode):
        seed()
        model = fxdebug.checked(Apply(lambda x: (-DRAWS[name](x)).sqrt()), mode=mode, max_reports=0)
        with context():
            return failure_of(model, torch.ones(8, 4)).failure.bad_values

    traced, expected, drawn = run("trace"), [draw(), draw()], []
    meanwhile(monkeypatch, lambda: drawn.append(draw()))
    assert (run("guard"), [*drawn, draw()]) == (traced, expected)


def test_a_checkpoints_recomputation_draws_the_same_in_a_replay():
    def run(mode):
        seed()
        block = nn.Sequential(nn.Linear(4, 64), nn.Dropout(), Apply(lambda x: x.abs().sqrt()))
        model = fxdebug.checked(Apply(lambda x: checkpoint(block, x, use_reentrant=False)), mode=mode)
        found = failure_of(model(X.clone().requires_grad_()).sum().backward).failure.bad_values.count
        return torch.tensor(found), torch.get_rng_state()

    assert_identical(run("guard"), run("trace"))


def test_writing_a_report_rewinds_no_stream(monkeypatch):
    from fxdebug.render import save

    drawn = []

    def save_all(*args, real=save.save_all):
        random.random()  # as a library may
        worker = threading.Thread(target=lambda: drawn.append(draw()))
        worker.start()
        worker.join()
        return real(*args)

    monkeypatch.setattr(save, "save_all", save_all)
    seed()
    expected = [draw(), draw()]
    seed()
    failure_of(fxdebug.checked(torch.sqrt), -X)
    assert [*drawn, draw()] == expected


def test_following_a_harmless_nan_through_a_random_op_leaves_the_stream_alone(monkeypatch):
    def attend(x):
        x = torch.cat([x, (x - 9).log()])[:, None]
        return nn.functional.scaled_dot_product_attention(x, x, x, dropout_p=0.5).nan_to_num()

    def run(function):
        seed()
        return function(X), torch.get_rng_state()

    expected = run(attend)
    monkeypatch.setattr(torch, "set_rng_state", None)
    assert_identical(run(fxdebug.checked(attend)), expected)
