"""The words and the picture for a batch that can't be loaded."""

import re
import signal
from collections.abc import Sequence

from fxdebug.analysis.verdicts import at, box
from fxdebug.schema.data import Failure, Frame, Node, Run, Verdict
from fxdebug.schema.journal import Batch, MissingIndex
from fxdebug.schema.wording import stretches

_MAX_LISTED = 32
_FROM_OUTSIDE = "that signal comes from outside, as when a scheduler stops the whole job, and not from a sample"
_OF_A_SIGNAL = {
    **dict.fromkeys(("SIGTERM", "SIGHUP", "SIGINT", "SIGUSR1", "SIGUSR2"), _FROM_OUTSIDE),
    "SIGKILL": "that is usually for lack of memory; use fewer workers, or a smaller prefetch_factor",
    "SIGBUS": "that is usually a full shared memory; enlarge /dev/shm (docker's --shm-size), or use fewer workers",
}
_NOT_COLLATED = re.compile(r"default_collate: batch must contain .*; found (?:<class ')?([^']+)")
_MEND_THE_CODE = "mend that line: such an error comes from the code, and seldom from one sample"
_OF_AN_ERROR = {
    **dict.fromkeys(("NameError", "NotImplementedError", "ModuleNotFoundError", "ImportError"), _MEND_THE_CODE),
    "FileNotFoundError": "check that path from the job's working folder, and list only samples whose files exist",
}


def report(name: str, batch: Batch, loop: Sequence[Frame], error_type: str, message: str) -> Run:
    """The report of an exception that came out of a DataLoader."""
    symptom, cause, advice = _words(batch)
    nodes, red = nodes_of(batch, loop)
    failure = Failure("exception", "data", red.name, (), error_type, message, (advice,))
    evidence = (("loop", f"asked for the batch{at(loop)}"),) if loop and batch.stack else ()
    verdict = Verdict(symptom, cause, evidence, advice)
    return Run(name, failure, tuple(nodes), script_line=next(iter(red.stack), None), verdict=verdict)


def subject(batch: Batch) -> str:
    """`sample 155`, or as near to that as is known."""
    if batch.sample:
        return f"sample {batch.sample}" + (f" (item {batch.item} of its Subset)" if batch.item else "")
    if len(batch.samples) == 1:
        return f"sample {batch.samples[0]}"
    if not batch.samples:
        return "a sample" if batch.oddity else "the next batch"
    is_of_all = batch.is_collating and not batch.oddity
    return f"{'samples' if is_of_all else 'one of samples'} {_listed(batch.samples)}"


def in_worker(batch: Batch) -> str:
    return "" if batch.worker is None else f", in worker {batch.worker}"


def nodes_of(batch: Batch, loop: Sequence[Frame]) -> tuple[list[Node], Node]:
    """The way from the data set to the loop, and the red node on it."""
    worker = "" if batch.worker is None else f"in worker {batch.worker}"
    if batch.oddity:
        sources = [box("sample", subject(batch), about=batch.oddity), box("others", "other samples", about=batch.usual)]
    elif batch.is_collating:
        sources = [box("samples", subject(batch))]
    else:
        sources = [box("sample", subject(batch), batch.stack or loop, about=worker)]
    collate = box("collate", "collate_fn", (batch.stack or loop) if batch.is_collating else (), sources, worker)
    nodes = [*sources, collate, box("loop", "the loop", loop, [collate], "asks for the batch")]
    return nodes, collate if batch.is_collating else sources[0]


def _words(batch: Batch) -> tuple[str, str, str]:
    what = subject(batch)
    if batch.exit_status is not None:
        return "lost a worker of its DataLoader", *_of_a_death(batch, batch.exit_status)
    if batch.lacks_files:
        cause = "it has too many open files; each tensor from a worker holds one for as long as it is kept"
        return "got no batch from its DataLoader", cause, "clone what you keep of a batch; or else raise ulimit -n"
    if batch.lacks_memory:
        cause = f"memory ran out for {what}{in_worker(batch)}"
        advice = "if the size that was asked for is sound, look for a cache or a list in the data set that grows"
        return "ran out of memory as it loaded a batch", cause, f"{advice}; if not, see what makes it so large"
    if batch.oddity:
        oddity = "is None" if batch.oddity == "has None" else batch.oddity
        cause = f"{what} {oddity}, where {'the others have' if batch.is_alone else 'another has'} {batch.usual}"
        if "shape" not in batch.oddity:
            advice = "have the data set return the same fields for every sample, or leave that sample out"
        elif batch.is_alone:
            advice = "mend that sample or leave it out; if sizes are meant to vary, resize them or pad in a collate_fn"
        else:
            advice = "resize the samples in the data set, or pad them in a collate_fn"
        return "could not collate a batch", cause, advice
    if found := _NOT_COLLATED.search(batch.error):
        return "could not collate a batch", *_of_a_foreign_type(found[1])
    if batch.is_collating:
        cause = f"the collate function raised for {what}{in_worker(batch)}"
        return "could not collate a batch", cause, "call it on those samples yourself"
    if not batch.error:
        cause = f"{what} didn't arrive{in_worker(batch)}"
        return "got no batch from its DataLoader", cause, "see whether that data can be read, and how long that takes"
    if batch.is_starting:
        cause = f"worker {batch.worker} raised as it was set up, before it had loaded anything"
        return "could not start a worker of its DataLoader", cause, "mend that line"
    if batch.missing is not None:
        return "could not load a sample", *_of_a_missing_index(batch, batch.missing)
    advice = "see whether other samples load: if so, mend or leave out this one, and if not, mend that line"
    advice = _OF_AN_ERROR.get(batch.error.partition(":")[0], advice)
    return "could not load a sample", f"the data set raised for {what}{in_worker(batch)}", advice


def _of_a_foreign_type(name: str) -> tuple[str, str]:
    if name == "NoneType":
        cause = "the data set gives None, as a sample or as a part of one, and the default collate function takes none"
        return cause, "see that __getitem__ and its transforms return their results, and leave out a field that is None"
    cause = f"the data set gives objects of type {name}, which the default collate function can't stack"
    if name.startswith("PIL."):
        return cause, "end the data set's transform with ToTensor, and see that __getitem__ applies it"
    return cause, "turn them into tensors or numbers in __getitem__, or give the DataLoader a collate_fn"


def _of_a_missing_index(batch: Batch, missing: MissingIndex) -> tuple[str, str]:
    if int(batch.sample) >= missing.length:
        asker = "its Subset" if batch.item else "the sampler"
        cause = f"{asker} asks for sample {batch.sample}, but the data set's __len__ is {missing.length}"
        return cause, f"make the indices of {asker} from this very data set, after any filtering"
    cause = f"__len__ is {missing.length}, which promises sample {batch.sample}, but {missing.lookup}"
    if missing.is_a_key:
        advice = "number the rows anew after filtering or splitting them: keep them in a list,"
        advice += " or for a DataFrame use .iloc or reset_index(drop=True)"
        return f"{cause} finds no such key", advice
    return f"{cause} is past the end", "have __len__ count only the indices that this line can look up"


def _of_a_death(batch: Batch, status: int) -> tuple[str, str]:
    names = {-number.value: number.name for number in signal.Signals}
    how = f"was killed by {names.get(status, f'signal {-status}')}" if status < 0 else f"exited with status {status}"
    held = f", with samples {_listed(batch.samples)} in flight" if batch.samples else ""
    otherwise = "load those samples on their own, to see which one brings the process down"
    return f"worker {batch.worker} {how}{held}", _OF_A_SIGNAL.get(names.get(status, ""), otherwise)


def _listed(samples: Sequence[str]) -> str:
    is_numbered = all(sample.isdecimal() and len(sample) < 20 for sample in samples)
    words = stretches(sorted(map(int, samples))) if is_numbered else list(samples)
    more = f" and {len(words) - _MAX_LISTED:,} more" if len(words) > _MAX_LISTED else ""
    return ", ".join(words[:_MAX_LISTED]) + more
