"""Read back what the real libraries have written, and a job that gives them something to write."""

import contextlib
import json
import struct

import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import fxdebug
from tests.jobs import mlp

_BLOCK, _HEADER = 32768, 7  # bytes; a W&B run's file is a LevelDB log
_WHOLE, _LAST = 1, 4  # of the kinds of a record's piece


def train(steps=5, bad_step=3, after_step=lambda step: None, **options):
    """One step's batch has the wrong width, and the job goes on. Returns the report."""
    model = fxdebug.checked(mlp(), **options)
    optimiser = torch.optim.SGD(model.parameters(), 0.1)
    for step in range(1, steps + 1):
        if step == bad_step:
            with contextlib.suppress(RuntimeError):
                model(torch.ones(2, 5))
        optimiser.zero_grad()
        model(torch.ones(2, 4)).square().mean().backward()
        optimiser.step()
        after_step(step)
    return fxdebug.last_report()


def events(folder):
    return EventAccumulator(str(folder)).Reload()


def texts(folder):
    """The tag, step and Markdown of each text."""
    found = events(folder)
    return [
        (tag.removesuffix("/text_summary"), event.step, event.tensor_proto.string_val[0].decode())
        for tag in found.Tags()["tensors"]
        for event in found.Tensors(tag)
    ]


def images(folder):
    """The tag and step of each image."""
    found = events(folder)
    return [(tag, event.step) for tag in found.Tags()["images"] for event in found.Images(tag)]


def records(folder):
    """Those of the latest offline W&B run in this folder."""
    from wandb.proto.wandb_internal_pb2 import Record

    (path,) = (folder / "wandb" / "latest-run").glob("*.wandb")
    data, at, record = path.read_bytes(), _HEADER, b""
    while at + _HEADER <= len(data):
        if (room := _BLOCK - at % _BLOCK) < _HEADER:
            at += room
            continue
        _, size, kind = struct.unpack_from("<IHB", data, at)
        at += _HEADER + size
        record += data[at - size : at]
        if kind in (_WHOLE, _LAST):
            yield Record.FromString(record)
            record = b""


def history(folder):
    """The run's rows. The key of a field of an image or a page ends in `.field`."""
    rows = (record.history.item for record in records(folder) if record.HasField("history"))
    return [{item.key or ".".join(item.nested_key): json.loads(item.value_json) for item in row} for row in rows]


def media(folder, path):
    return folder / "wandb" / "latest-run" / "files" / path
