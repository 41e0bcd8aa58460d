"""What an observer hears of a job."""

import pytest
import torch

import fxdebug
from fxdebug.checking import job_lifecycle
from fxdebug.job.job import Job
from fxdebug.job.observer import Observer
from fxdebug.safety import faults
from tests.jobs import checking, every_way, mlp, regress
from tests.support import Net, failure_of


class Listener(Observer):
    def __init__(self):
        self.heard = []

    def call_begins(self, model, module, args):
        self.heard.append(type(module).__name__)

    def backward_begins(self):
        self.heard.append("backward")

    def backward_ended(self, backward):
        self.heard.append(len(backward.engine_call.losses))

    def update_ended(self, update):
        self.heard.append((update.number, sorted(update.series.keys() & {"loss", "lr", "grad_norm"})))

    def job_ended(self, survived):
        self.heard.append(list(survived))


def start_a_job_with(monkeypatch, *observers):
    monkeypatch.setattr(
        job_lifecycle, "OBSERVERS", (*job_lifecycle.OBSERVERS, *(lambda one=one: one for one in observers))
    )
    monkeypatch.setattr(Job, "current", job_lifecycle.new_job())


@pytest.mark.parametrize("way", ["auto", *every_way.args[1]])
def test_a_line_in_the_table_is_enough_to_hear_of_each_event_once(way, monkeypatch):
    listener, model = Listener(), mlp()
    start_a_job_with(monkeypatch, listener)
    with checking(way, model):
        regress(model, torch.optim.SGD(model.parameters(), 0.01), 14)
    Job.current.end()
    steps = [["Sequential", "backward", 1, (step, ["grad_norm", "loss", "lr"])] for step in range(1, 15)]
    assert listener.heard == [*(event for step in steps for event in step), []]


def test_a_replay_is_no_event(monkeypatch):
    listener = Listener()
    start_a_job_with(monkeypatch, listener)
    model = fxdebug.checked(Net(), mode="guard")
    model.fc1.weight.register_hook(lambda gradient: gradient / 0)
    failure_of(model(torch.ones(2, 4)).sum().backward)
    assert listener.heard == ["Net", "backward", 1]


def test_a_fault_in_one_observer_costs_one_warning_and_stops_no_other(monkeypatch):
    class Broken(Observer):
        def call_begins(self, model, module, args):
            raise KeyError("gone")

    listener = Listener()
    start_a_job_with(monkeypatch, Broken(), listener)
    monkeypatch.setattr(faults, "strict", False)
    monkeypatch.setattr(faults, "_warned", set())
    model = fxdebug.checked(Net())
    with pytest.warns(RuntimeWarning, match="Broken.call_begins") as warned:
        model(torch.ones(2, 4)), model(torch.ones(2, 4))
    assert len(warned) == 1 and listener.heard == ["Net", "Net"]


def test_a_separate_job_has_its_own_models_and_reports(reports):
    model, held_back = fxdebug.checked(Net()), []
    model(torch.ones(2, 4))
    with job_lifecycle.separate_job(held_back):
        assert failure_of(model, torch.ones(2, 5), error=RuntimeError).step == 1
    assert len(held_back) == 1 and not reports.exists()
    assert failure_of(model, torch.ones(2, 5), error=RuntimeError).step == 2
