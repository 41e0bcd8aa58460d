"""An op that writes an operand without being spelled in place is that tensor's writer."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import fxdebug
from tests.support import Apply, failure_of, red, related, said

aten = torch.ops.aten
HUGE, TAME = torch.tensor([[[3e38, 3e38]], [[-3e38, 1.0]]]), torch.tensor([[[1.0, 2.0]], [[3.0, 5.0]]])
IDS = torch.tensor([[0, 2]])


@torch.library.custom_op("hidden_writes::root_into", mutates_args=("target",))
def root_into(x: torch.Tensor, target: torch.Tensor) -> None:
    target.copy_(x.sqrt())


@torch.library.custom_op("hidden_writes::clone", mutates_args=("targets",))
def count_and_root(x: torch.Tensor, targets: list[torch.Tensor]) -> torch.Tensor:
    targets[1].copy_(x.sqrt())
    return x.new_ones(7)


def root_by_name(x, out):
    out.copy_(x.sqrt())


LIBRARY = torch.library.Library("hidden_writes", "FRAGMENT")
LIBRARY.define("root_(Tensor x, *, Tensor(a!) out) -> ()")
LIBRARY.impl("root_", root_by_name, "CPU")

DECLARED = {
    "root_into": root_into,
    "clone": lambda x, target: count_and_root(x, [torch.zeros(2), target]),
    "root": lambda x, target: torch.ops.hidden_writes.root_(x, out=target),
}
NORMS = {
    "functional": lambda x, mean, var: F.batch_norm(x, mean, var, training=True),
    "torch": lambda x, mean, var: torch.batch_norm(x, None, None, mean, var, True, 0.1, 1e-5, False),
    "native": lambda x, mean, var: torch.native_batch_norm(x, None, None, mean, var, True, 0.1, 1e-5)[0],
    "packet": lambda x, mean, var: aten._native_batch_norm_legit(x, None, None, mean, var, True, 0.1, 1e-5)[0],
    "overload": lambda x, mean, var: aten.native_batch_norm.default(x, None, None, mean, var, True, 0.1, 1e-5)[0],
    "instance": lambda x, mean, var: F.instance_norm(x, mean, var),
    "statistics alone": lambda x, mean, var: torch.batch_norm_update_stats(x, mean, var, 0.1)[0],
}


@pytest.mark.parametrize("through_a_view", [False, True])
@pytest.mark.parametrize("name", DECLARED)
def test_a_declared_write_of_nan_turns_its_op_red(name, through_a_view):
    def model(x):
        whole = torch.zeros(2, 3)
        target = whole[1]
        DECLARED[name](x, target)
        return (whole if through_a_view else target) * 2

    report = fxdebug.record(model, (-torch.ones(3),))
    assert (red(report).function, report.failure.notes) == (name, ())
    healthy = fxdebug.record(model, (torch.ones(3),))
    assert (healthy.failure, healthy.lints) == (None, ())


def test_a_nan_that_a_declared_write_only_hands_on_is_not_its_own():
    def model(x):
        target = torch.zeros(3)
        root_into(x.log(), target)
        return target

    assert red(fxdebug.record(model, (-torch.ones(3),))).function == "log"


def test_leftover_nan_in_the_memory_to_be_filled_is_no_origin():
    def model(x):
        target = torch.empty(3)
        with torch._C.DisableTorchFunction():
            target.fill_(math.nan)
        root_into(x, target)
        return target

    assert red(fxdebug.record(model, (-torch.ones(3),))).function == "root_into"
    assert fxdebug.record(model, (torch.ones(3),)).failure is None


def test_an_overloads_named_results_are_written():
    def model(x):
        largest, place = torch.zeros(2), torch.zeros(2, dtype=torch.int64)
        row = largest[:1]
        aten.max.dim_max(x.log(), 0, max=largest, max_values=place)
        return row + 1

    assert red(fxdebug.record(model, (-torch.ones(2, 2),))).function == "log"


def test_a_dry_run_undoes_a_declared_write_and_a_graph_repeats_it():
    def model(x, target):
        count_and_root(x, [x * 0, target])
        return target + 1

    target = torch.zeros(2)
    graph = fxdebug.trace(model, (torch.ones(2), target))
    assert target.tolist() == [0, 0]
    assert graph(torch.tensor([4.0, 9.0]), target).tolist() == [3, 4]


@pytest.mark.parametrize("returns_the_result", [False, True])
@pytest.mark.parametrize("name", NORMS)
def test_a_norm_whose_running_statistics_overflow_is_red(name, returns_the_result):
    def model(x):
        mean, var = torch.zeros(1) + 0, torch.ones(1) + 0
        result = NORMS[name](x, mean, var)
        return result if returns_the_result else None, var * 0

    assert "_norm" in red(fxdebug.record(model, (HUGE,))).function
    assert fxdebug.record(model, (TAME,)).failure is None


def test_statistics_that_were_bad_before_the_call_are_red_themselves():
    norm = nn.BatchNorm1d(1)
    model = Apply(lambda x: (norm(x), norm.running_var * 2)[1])
    model.norm = norm
    assert red(fxdebug.record(model, (HUGE,))).function == "batch_norm"
    norm.running_var.fill_(math.nan)
    assert red(fxdebug.record(model, (TAME,))).target == "norm.running_var"


def test_healthy_statistics_add_nothing_to_the_graph():
    norm = nn.BatchNorm1d(1)
    nodes = fxdebug.record(nn.Sequential(norm, norm), (TAME,)).nodes
    assert [len(node.outputs) for node in nodes if node.function == "batch_norm"] == [1, 1]
    assert {node.kind for node in nodes} == {"input", "parameter", "buffer", "op", "output"}


def test_following_a_nan_through_a_norm_updates_its_statistics_only_once():
    def model(x, mean):
        return aten._native_batch_norm_legit(x, None, None, mean, torch.ones(2), True, 0.5, 1e-5)[0]

    mean = torch.zeros(2)
    failure_of(fxdebug.checked(model, max_reports=0), torch.tensor([[math.nan, 2.0], [1.0, 2.0]]), mean)
    assert mean[1] == 1


class Saving(nn.Module):
    """Saves a table for backward, and then hands it to `write`."""

    def __init__(self, write, *, is_safe=False):
        super().__init__()
        self.table, self.scale = nn.Parameter(torch.ones(3, 2)), nn.Parameter(torch.ones(2))
        self.write, self.is_safe = write, is_safe

    def forward(self):
        scores = (self.table.clone() if self.is_safe else self.table) * self.scale
        self.write(self.table)
        return scores.sum()


SPOILERS = {
    "embedding": (lambda table: F.embedding(IDS, table, max_norm=1.0), "since max_norm rescales"),
    "embedding_bag": (lambda table: F.embedding_bag(IDS, table, max_norm=1.0), "since max_norm rescales"),
    "embedding_renorm": (lambda table: aten.embedding_renorm_(table.detach(), IDS, 1.0, 2.0), "since max_norm"),
    "instance_norm": (lambda table: F.instance_norm(TAME.repeat(1, 2, 1), *table.detach()[:2]), "running statistics"),
    "root_into": (lambda table: root_into(torch.ones(2), table.detach()), "mutates_args"),
}


@pytest.mark.parametrize("name", SPOILERS)
def test_a_hidden_write_to_a_saved_tensor_is_named_with_its_reason_and_a_way_round(name):
    write, reason = SPOILERS[name]
    report = fxdebug.record(Saving(write), (), backward=True)
    assert (red(report).function, related(report)[0].function) == ("mul", name)
    assert reason in said(report)
    assert "clone()" in said(report)
    assert "optimiser" not in said(report)
    assert fxdebug.record(Saving(write, is_safe=True), (), backward=True).failure is None


@pytest.mark.parametrize(
    "harmless",
    [
        lambda table: F.embedding(IDS, table),
        lambda table: F.batch_norm(torch.ones(2, 2), *table.detach()[:2], None, None, True),
    ],
    ids=["a plain lookup", "a write that autograd doesn't count"],
)
def test_an_op_that_spoiled_nothing_is_not_named(harmless):
    report = fxdebug.record(Saving(lambda table: (harmless(table), table.detach().mul_(2))), (), backward=True)
    assert related(report)[0].function == "mul"


def test_a_dry_run_undoes_a_declared_write_through_a_view_of_an_input():
    target = torch.ones(2, 2)
    fxdebug.record(lambda whole: root_into(torch.full((2,), 9.0), whole[0]), (target,))
    assert target.tolist() == [[1, 1], [1, 1]]
