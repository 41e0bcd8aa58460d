"""A DataLoader's failure is the data's."""

import sys

import pytest
import torch
from torch.utils.data import default_collate

from fxdebug.analysis import loaders
from fxdebug.monitor.missing_indices import missing_index
from fxdebug.monitor.odd_samples import odd_sample
from fxdebug.schema.journal import Batch, MissingIndex
from tests.support import red

try_both = pytest.mark.parametrize("workers", [0, 2])


def failure(jobs, **job):
    assert jobs.run(**job) == [1], jobs.log
    report = jobs.report()
    assert report.failure.phase == "data" and "forward pass" not in jobs.log
    return report


@try_both
def test_a_sample_that_raises_is_named_with_its_own_error(jobs, workers):
    report = failure(jobs, sample="if index == 155: raise KeyError('label')  # here", workers=workers)
    assert (report.failure.error_type, report.failure.message, report.training_step) == ("KeyError", "'label'", 20)
    assert report.verdict.cause.startswith("the data set raised for sample 155")
    assert jobs.here.endswith(f":{red(report).stack[-1].line}")
    assert ("Caught KeyError in DataLoader worker" in jobs.log) == bool(workers)


def test_a_lookup_of_the_very_index_is_held_against_the_length(jobs):
    report = failure(jobs, setup="rows = dict.fromkeys(range(5))", sample="rows[index]")
    assert report.verdict.cause == "__len__ is 240, which promises sample 5, but rows[index] finds no such key"


class Lookups:
    """Index 5 fails in each of these ways."""

    def __init__(self, way, rows):
        self.way, self.rows = way, rows

    def __len__(self):
        return 9

    def __getitem__(self, index):
        if self.way == "row":
            return self.rows[index]
        if self.way == "next row":
            return self.rows[index + 1]
        if self.way == "cell":
            return self.rows[index, 1]
        return self.rows[self.way]


@pytest.mark.parametrize(
    ("way", "rows", "lookup"),
    [
        ("row", [], "self.rows[index]"),
        ("next row", torch.ones(6), "self.rows[index + 1]"),
        ("cell", torch.ones(5, 2), "self.rows[index, 1]"),
        ("row", Lookups("row", {}), "self.rows[index]"),
        ("cell", torch.ones(9, 1), None),
        (5, {}, None),
        ("row", Lookups("label", {}), None),
    ],
)
def test_only_a_lookup_by_the_index_counts_as_a_missing_one(way, rows, lookup):
    data = Lookups(way, rows)
    with pytest.raises(LookupError) as caught:
        data[5]
    missing = missing_index(caught.value, data, 5)
    assert (missing and missing.lookup) == lookup


def test_an_index_beyond_the_length_is_the_subsets_fault():
    batch = Batch(sample="9", item="2", error="IndexError: x", missing=MissingIndex("rows[i]", 9, is_a_key=False))
    assert loaders.report("job", batch, (), "IndexError", "x").verdict.cause.startswith("its Subset asks for sample 9")


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux enforces a limit on the address space")
def test_a_job_that_has_used_up_its_address_space_still_gets_its_report(jobs):
    limit = "resource.setrlimit(resource.RLIMIT_AS, [psutil.Process().memory_info().vms + (100 << 20)] * 2)"
    setup, sample = "import itertools, psutil, resource", "x = torch.randn(1 << 17)"
    loader = "batches := itertools.cycle(DataLoader(Data()))"
    assert jobs.run(setup=setup, sample=sample, loader=loader, each=f"x = x[:, :16]\nif step == 3: {limit}") == [1]
    assert "the itertools.cycle in batches keeps every batch" in jobs.report().verdict.cause
    assert "could not" not in jobs.log


def test_a_sample_goes_by_its_index_behind_a_subset(jobs):
    report = failure(jobs, sample="assert index != 155", loader="DataLoader(Subset(Data(), range(100, 200)), 8, True)")
    assert "sample 155 (item 55 of its Subset)" in report.verdict.cause


def test_an_index_that_the_data_set_has_changed_is_not_trusted(jobs):
    report = failure(jobs, sample="index += 3\nassert index != 158")
    assert report.verdict.cause.removeprefix("the data set raised for ") in ("sample 155", "one of samples 152-159")


def test_no_sample_is_named_by_its_row_if_the_collate_function_sorts(jobs):
    setup = "def collate(batch):\n    batch.sort(key=len)\n    return torch.stack(batch)"
    report = failure(
        jobs, sample="x = x[: 15 + (index != 155)]", setup=setup, loader="DataLoader(Data(), 8, collate_fn=collate)"
    )
    assert report.verdict.cause.startswith("one of samples 152-159 has shape [15]")


def test_a_worker_that_cannot_start_blames_no_sample(jobs):
    report = failure(jobs, loader="DataLoader(Data(), 8, num_workers=1, worker_init_fn=lambda _: 1 / 0)")
    assert report.verdict.symptom == "could not start a worker of its DataLoader"


def test_a_sample_that_asks_for_more_memory_than_the_job_has_is_named(jobs):
    report = failure(jobs, sample="if index == 155: torch.empty(1 << 50)")
    assert report.verdict.cause == "memory ran out for sample 155"


@pytest.mark.parametrize(("sample", "cause"), [(None, "gives None"), (object(), "objects of type object")])
def test_what_the_default_collate_function_does_not_take_is_named(sample, cause):
    with pytest.raises(TypeError) as caught:
        default_collate([sample])
    batch = Batch(is_collating=True, error=f"TypeError: {caught.value}")
    assert cause in loaders.report("job", batch, (), "TypeError", "").verdict.cause


def test_a_worker_that_is_stopped_from_outside_blames_no_sample(jobs):
    report = failure(jobs, sample="if index == 155: os.kill(os.getpid(), signal.SIGTERM); time.sleep(9)", workers=1)
    assert "not from a sample" in report.failure.hints[0]


def test_a_worker_whose_sockets_close_before_it_is_dead_has_still_died(jobs):
    sample = "if index == 155: time.sleep(0.1); resource_sharer.stop(); time.sleep(1.5); os._exit(7)"
    setup, each = "from multiprocessing import resource_sharer", "time.sleep(0.6 * (step == 18))"
    report = failure(jobs, sample=sample, setup=setup, each=each, workers=1, options=["--stall-after", "100"])
    assert report.verdict.cause.startswith("worker 0 exited with status 7")


def test_batches_that_are_kept_until_no_file_can_be_opened(jobs):
    setup = "import resource; kept = []"
    each = "kept.append(x)\nif step == 2: resource.setrlimit(resource.RLIMIT_NOFILE, [64, 64])"
    report = failure(jobs, setup=setup, each=each, loader="DataLoader(Data(), 2, num_workers=1)")
    assert report.failure.phase == "data" and "too many open files" in report.verdict.cause


def test_an_iterable_data_set_gives_its_line(jobs):
    setup = (
        "class Lines(IterableDataset):\n    def __iter__(self):\n        yield torch.randn(16)\n        1 / 0  # here"
    )
    report = failure(jobs, setup=setup, loader="DataLoader(Lines(), 8, num_workers=1)")
    assert report.verdict.cause == "the data set raised for the next batch, in worker 0"
    assert jobs.here.endswith(f":{red(report).stack[-1].line}")


@try_both
def test_a_sample_of_another_shape_is_named(jobs, workers):
    report = failure(jobs, sample="if index == 155: x = x[:15]", workers=workers)
    assert report.verdict.cause == "sample 155 has shape [15], where the others have shape [16]"


@pytest.mark.parametrize("each", ["", "time.sleep(0.1)"], ids=["while the loop waits", "while it works"])
def test_a_dead_worker_has_its_samples_in_flight(jobs, each):
    report = failure(jobs, sample="if index == 43: os.kill(os.getpid(), 9)", workers=2, each=each)
    assert report.verdict.cause.startswith("worker 1 was killed by SIGKILL, with samples")
    assert "40-47" in report.verdict.cause


def test_a_loaders_timeout_lists_its_batch(jobs):
    loader, options = "DataLoader(Data(), 8, num_workers=1, timeout=1)", ["--stall-after", "100"]
    report = failure(jobs, sample="if index == 155: time.sleep(3)", loader=loader, options=options)
    assert report.verdict.cause.startswith("one of samples 152-159 didn't arrive")


def test_an_error_that_the_loop_catches_gets_no_word(jobs):
    after = "bad = True\ntry: list(DataLoader(Data(), 8, num_workers=1))\nexcept AssertionError: pass"
    assert jobs.run(setup="bad = False", sample="assert not bad", after=after) == [0] and jobs.left_nothing


def test_a_bad_batch_that_was_loaded_is_still_the_models_failure(jobs):
    assert jobs.run(sample="if index >= 152: x = x[:15]") == [1]
    assert red(jobs.report()).function == "linear"


def samples(odd, usual, count=4):
    return [usual] * 2 + [odd] + [usual] * (count - 3)


@pytest.mark.parametrize(
    ("batch", "expected"),
    [
        (samples({"ids": [1, 2, 3]}, {"ids": [1, 2]}), (2, "has shape [3] in ['ids']", "shape [2]", True)),
        (samples(None, 1.0), (2, "has None", "a value of type float", True)),
        (samples({"x": 1}, {"x": 1, "y": 2}), (2, "has nothing in ['y']", "a value of type int", True)),
        ([[1], [1, 2], [1, 2, 3]], (1, "has shape [2]", "shape [1]", False)),
    ],
)
def test_the_odd_sample_is_found_by_what_the_error_says(batch, expected):
    with pytest.raises((RuntimeError, TypeError, KeyError)) as caught:
        default_collate(batch)
    assert odd_sample(batch, caught.value) == expected


def test_sizes_that_a_collate_function_pads_are_not_blamed_for_its_other_errors():
    assert odd_sample([[1], [1, 2], [1]], NameError("name 'pad' is not defined")) is None
