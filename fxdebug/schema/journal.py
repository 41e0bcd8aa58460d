"""What a journal says of one process of a job, and of the batch that it waits for."""

from dataclasses import dataclass
from typing import Literal

from fxdebug.schema.data import Frame, History, Run

Activity = Literal["loop", "data", "forward", "backward", "update", "collective", "saving", "compiling", "debugger"]
Ending = Literal[
    "",  # it goes on, or it had no time to say
    "returned",
    "raised",
    "lost_peer",  # a collective raised, so the fault is another rank's
    "exited",  # through os._exit, with a status other than 0
]

BROADCAST = "DDP's broadcast"  # the collective with which a call of a DDP model may begin


@dataclass(frozen=True)
class MissingIndex:
    """A data set's lookup that has failed for the index which it was asked for."""

    lookup: str  # such as "self.rows[index]"
    length: int  # of the data set, by its `__len__`
    is_a_key: bool  # or else it is a position


@dataclass(frozen=True)
class Batch:
    """A batch that is being loaded. An index is text, since it may be any key."""

    samples: tuple[str, ...] = ()  # in flight; an iterable data set has none
    sample: str = ""  # the one at fault, if that is known
    item: str = ""  # its index in the Subset, if it is in one
    worker: int | None = None
    stack: tuple[Frame, ...] = ()  # from the data set or the collate function inwards
    is_collating: bool = False
    is_starting: bool = False  # the worker has yet to load anything
    is_advancing: bool = False  # its samples are slow, and none is stuck
    lacks_files: bool = False  # the process may open no more, so it can't take a worker's batch
    lacks_memory: bool = False  # that is the error
    oddity: str = ""  # of a batch that can't be collated: how `sample` differs, such as "has shape [15]"
    usual: str = ""  # and what the others have
    is_alone: bool = False  # most samples are alike, and `sample` isn't one of them
    error: str = ""  # the data set's own, without what a DataLoader adds
    missing: MissingIndex | None = None
    exit_status: int | None = None  # of a worker that has died; a negative one is a signal


@dataclass(frozen=True)
class Identity:
    """Which process it is. A pid comes round again, and containers share a host's name."""

    host: str
    host_started: float  # when the host's or the container's first process began
    pid: int
    started: float
    parent: int


@dataclass(frozen=True)
class Memory:
    """In bytes."""

    host: int = 0  # resident
    device: int = 0  # allocated
    host_total: int = 0
    host_available: int = 0


@dataclass(frozen=True)
class Entry:
    """The state of a process at one moment. Times are seconds since the epoch."""

    name: str
    identity: Identity
    folder: str  # the working one
    hidden: tuple[str, ...]  # how the paths begin whose frames aren't the user's
    stall_after: float
    time: float
    sees_crashes: bool = True  # False if faulthandler was already writing elsewhere

    rank: int | None = None
    world_size: int | None = None
    group: str = ""  # where the ranks met, which no two live jobs share

    updates: int = 0  # by all of its optimisers
    updates_in_history: int = 0  # which may be a few seconds older
    step: int | None = None  # the training step that is under way; None before the first has ended
    passes: int = 0  # the backward passes that it has begun
    collectives: int | None = None  # that it has begun
    memory: Memory = Memory()

    activity: Activity = "loop"
    collective: str = ""  # the one that it waits in
    batch: Batch | None = None  # the one that it waits for
    stack: tuple[Frame, ...] = ()
    waited: float = 0.0  # seconds since it last got anywhere

    ending: Ending = ""
    error: str = ""  # with which it ended

    @property
    def has_timed_out(self) -> bool:
        """Whether it ended because a collective took too long, and not because another rank had gone."""
        return self.ending == "lost_peer" and any(word in self.error.lower() for word in ("timed out", "timeout"))

    @property
    def has_stalled(self) -> bool:
        return self.waited >= self.stall_after


@dataclass(frozen=True)
class Process:
    """A journal as it was read, with what has become of its process."""

    entry: Entry
    status: Literal["running", "killed", "ended"]
    signal: str = ""  # such as "SIGTERM", if it was seen
    is_stack_exact: bool = False  # it was taken at the signal, and not a moment before
    is_elsewhere: bool = False  # on another host, so that only the journal's age tells whether it lives
    history: History | None = None
    graph: Run | None = None  # of its model's first call
