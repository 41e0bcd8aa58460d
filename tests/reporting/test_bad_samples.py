import math
import random
import re

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, IterableDataset, Subset, TensorDataset

import fxdebug
from fxdebug.tensors import tensorfile
from tests.jobs import checking, every_way, mlp, regress
from tests.support import assert_identical, failure_of, loaded, program, said

pytestmark = pytest.mark.usefixtures("without_pictures")


def data(value=math.nan):
    torch.manual_seed(0)
    features = torch.randn(60, 4)
    features[37, 2] = value
    return TensorDataset(features, torch.randn(60, 1))


def train(model, batches):
    optimiser = torch.optim.SGD(model.parameters(), 0.01)
    for x, y in batches:
        optimiser.zero_grad()
        nn.functional.mse_loss(model(x), y).backward()
        optimiser.step()


def ahead(batches):
    """As trainers do."""
    batches = iter(batches)
    current = next(batches)
    for coming in batches:
        yield current
        current = coming
    yield current


def first_report(way, batches, reports, model=None):
    model = model or mlp()
    with checking(way, model):
        train(model, batches)
    return loaded(reports)[0]


@every_way
def test_a_nan_in_the_data_is_traced_to_its_sample_though_batches_are_fetched_ahead(way, reports):
    report = first_report(way, ahead(DataLoader(data(), 8, shuffle=True)), reports)
    assert re.search(r"the NaN at \[(\d),2\] came in with the data: row \1 of the batch is sample 37 ", said(report))


def test_with_workers_too(reports):
    assert "is sample 37 of" in said(first_report("run", DataLoader(data(), 4, True, num_workers=2), reports))


@pytest.mark.parametrize(("view", "keeps_rows"), [(lambda x: x.view(-1, 4), True), (lambda x: x.T, False)])
def test_a_view_of_the_batch_names_the_sample_only_if_it_keeps_the_rows(view, keeps_rows, reports):
    report = first_report("trace", ((view(x), y) for x, y in DataLoader(data(), 4)), reports)
    assert ("sample 37" in said(report), "sample" in said(report)) == (keeps_rows, keeps_rows)


def test_a_subset_gives_both_indices(reports):
    report = first_report("trace", DataLoader(Subset(data(), range(30, 60)), 8), reports)
    assert "sample 37 of the data set, which is item 7 of its Subset" in said(report)


def test_a_collate_function_that_reorders_never_gives_the_wrong_sample(reports):
    def backwards(samples):
        return torch.utils.data.default_collate(samples[::-1])

    assert "that value is in sample 37 " in said(
        first_report("run", DataLoader(data(), 8, collate_fn=backwards), reports)
    )


def test_an_iterable_data_set_gets_no_index(reports):
    class Stream(IterableDataset):
        def __iter__(self):
            return iter(data())

    assert "sample" not in said(first_report("run", DataLoader(Stream(), 8), reports))


@every_way
def test_a_fill_value_is_named_with_its_sample(way, reports):
    report = first_report(way, DataLoader(data(1e37), 8), reports, nn.Linear(4, 1))
    assert re.search(r"held 1e\+37 at \[5,2\], though it had stayed within .*sample 37 ", said(report))


def test_a_fill_value_in_the_targets(reports):
    samples = data(0)
    samples.tensors[1][21] = 1e37
    assert re.search(r"y held 1e\+37 .*sample 21 ", said(first_report("run", DataLoader(samples, 8), reports)))


def test_a_large_input_is_no_failure_and_an_ordinary_one_is_never_blamed(reports):
    model = fxdebug.checked(mlp())
    train(model, DataLoader(data(1e37), 8))  # which tanh absorbs
    assert not reports.exists()
    other = fxdebug.checked(mlp())
    train(other, DataLoader(data(30), 8))
    nn.init.constant_(other[0].weight, 3e38)
    other[1] = nn.Identity()
    assert "held" not in said(failure_of(train, other, DataLoader(data(30), 8)))


def test_a_label_out_of_range_is_traced_to_its_sample():
    model, labels = mlp(3), torch.zeros(60, dtype=torch.long).index_fill(0, torch.tensor([44]), 3)
    with pytest.raises(IndexError), program():
        for x, y in DataLoader(TensorDataset(data(0).tensors[0], labels[:, None].clone()), 8, shuffle=True):
            nn.functional.cross_entropy(model(x), y.view(-1)).backward()
    assert re.search(r"the 3 came in with the data: row \d of the batch is sample 44 ", said(fxdebug.last_report()))


@every_way
@pytest.mark.parametrize("phase", ["forward", "backward", "update"])
def test_save_tensors_keeps_the_calls_inputs_and_random_state(way, phase, reports):
    model = nn.Sequential(nn.Dropout(inplace=True), nn.Linear(4, 1))
    x = torch.full((8, 4), math.nan if phase == "forward" else 1.0)
    expected = {"args.0": x.clone(), "random.torch": torch.get_rng_state()}
    with checking(way, model, save_tensors=True):
        loss = model(x).sum()
        ((loss * 0).sqrt() if phase == "backward" else loss).backward()
        torch.optim.SGD(model.parameters(), math.inf).step()
    (path,) = reports.glob("*-call.safetensors")
    saved = tensorfile.read(path)
    assert_identical({name: saved[name] for name in expected}, expected)
    assert saved["random.python"].tolist() == list(random.getstate()[1])


def test_without_the_option_no_tensors_are_saved(reports):
    model = fxdebug.checked(mlp().half())
    regress(model, torch.optim.Adam(model.parameters()), 1)
    assert loaded(reports) and not list(reports.glob("*.safetensors"))
