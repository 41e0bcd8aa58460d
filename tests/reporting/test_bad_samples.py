import math
import random
import re

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset, IterableDataset, Subset, TensorDataset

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


def test_the_logarithm_of_silence_is_traced_to_its_sample_too(reports):
    cause = first_report("run", DataLoader(data(-math.inf), 8), reports, nn.Linear(4, 1)).verdict.cause
    assert cause == "the -inf at [5,2] came in with the data: row 5 of the batch is sample 37 of the data set"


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


@pytest.mark.parametrize("way", ["run", "run auto"])
def test_a_sample_whose_own_mask_is_empty_is_named(way, reports):
    model, masks = mlp(4), torch.ones(8, 4, dtype=torch.long).index_fill(0, torch.tensor([6]), 0)
    with checking(way, model):
        for (mask,) in DataLoader(TensorDataset(masks), 4):
            ((model(torch.ones(4, 4)) * mask).sum(1) / mask.float().sum(1)).mean().backward()
    assert loaded(reports)[0].verdict.hints == (
        "the 0 goes back to the input mask, which holds 0 there",
        "the data holds 0 there: row 2 of the batch is sample 6 of the data set",
    )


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


class Documents(Dataset):
    def __init__(self, bad=(17,)):
        self.documents = [[1 + at % 9] * (3 + at % 4) for at in range(24)]
        for at in bad:
            self.documents[at][2] = 12

    def __len__(self):
        return 24

    def __getitem__(self, index):
        return torch.tensor(self.documents[index])


class Reversed(Documents):
    def __getitem__(self, index):
        index = 33 - index if index >= 16 else index
        return torch.tensor(self.documents[index])


def sort_and_pad(documents):
    return nn.utils.rnn.pad_sequence(sorted(map(torch.as_tensor, documents), key=len), batch_first=True)


def bad_id_in(samples, way="run", cut=lambda ids: ids):
    model = nn.Embedding(10, 4)
    with pytest.raises(IndexError), checking(way, model):
        for ids in DataLoader(samples, 8, collate_fn=sort_and_pad):
            model(cut(ids))
    return said(fxdebug.last_report())


@pytest.mark.parametrize("way", ["trace", "guard", "run"])
@pytest.mark.parametrize("samples", [Documents(), Documents().documents], ids=["data set", "list"])
def test_a_bad_id_is_found_in_its_sample_though_the_batch_was_sorted_padded_and_cut(way, samples):
    assert "that value is in sample 17 of" in bad_id_in(samples, way, lambda ids: ids[:, :-1])


def test_a_bad_id_is_followed_through_joins_and_transposes():
    assert "in sample 17 of" in bad_id_in(Documents(), cut=lambda ids: torch.cat([ids[:, :1] * 0, ids], 1).T.flatten())


def test_a_bad_id_in_two_samples_names_both():
    assert "that value is in samples 17, 20 of" in bad_id_in(Documents((17, 20)))


def test_no_sample_is_singled_out_without_proof():
    assert "made from samples 16, 17, 18" in bad_id_in(Reversed())
    assert "sample" not in bad_id_in(Documents(()), cut=lambda ids: ids + 9)


def loss_over_the_count(scores, labels):
    return nn.functional.cross_entropy(scores.mT, labels, reduction="sum") / labels.ne(-100).sum()


def loss_of_each_sample(scores, labels):
    return (nn.functional.cross_entropy(scores.mT, labels, reduction="none").sum(1) / (labels != -100).sum(1)).mean()


def shifted_mean(scores, labels):
    return nn.functional.cross_entropy(scores[:, :-1].flatten(0, 1), labels[:, 1:].flatten())


def pooled(scores, labels):
    return scores[..., 0].masked_fill(labels == -100, -math.inf).softmax(-1).square().sum()


@pytest.mark.parametrize(
    ("loss", "size", "blank", "words"),
    [
        (loss_over_the_count, 1, [5], "the batch is sample 5 "),
        (loss_over_the_count, 2, [4, 5], "is in samples 4, 5 "),
        (loss_of_each_sample, 4, [5], "row 1 of the batch is sample 5 "),
        (shifted_mean, 1, [5], "the batch is sample 5 "),
        (pooled, 4, [5], "row 1 of the batch is sample 5 "),
    ],
)
def test_a_sample_without_labels_is_named_beside_the_cause(loss, size, blank, words, reports):
    model, labels = nn.Embedding(3, 3), torch.ones(8, 4, dtype=torch.long)
    labels[:, 0] = labels[blank] = -100
    with checking("run", model):
        for (batch,) in DataLoader(TensorDataset(labels), size):
            loss(model(batch.clamp(min=0)), batch).backward()
    (report,) = loaded(reports)
    assert "data set" not in report.verdict.cause
    assert any("the data holds -100 there" in hint and words in hint for hint in report.verdict.hints)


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
