"""Why memory ran out: it grew step by step, this batch was larger, or the job never fitted."""

import dataclasses
import math
from collections import Counter
from collections.abc import Sequence

from fxdebug.schema.circumstances import Holder, MemoryFacts
from fxdebug.schema.curves import points
from fxdebug.schema.data import MAX_HINTS, History, Run, Verdict
from fxdebug.schema.wording import amount, count, sizes

KEEP_LESS = "look for a list, a cache or a sum that keeps something from every step"

_LEAST_GROWTH = {"host_memory": 32 << 20, "device_memory": 0}  # bytes. The host's is noisy.
_WARM_UP = 3  # steps, in which an optimiser's state and the libraries' workspaces are made
_LARGER = 1.05  # times the largest batch before
_PARTS = {"weights": "weights", "gradients": "gradients", "state": "optimiser state", "activations": "activations"}
_MAX_MODULES = 4
_DWARFS = 50  # times
_HUGE = 1 << 30  # bytes
_IN_TRAINER = (
    "Trainer gathers the logits of every batch of an evaluation in one tensor, which grows",
    "reduce them with preprocess_logits_for_metrics, or move them off the device with eval_accumulation_steps",
)
_WITHOUT_A_CYCLE = "replace itertools.cycle with a generator that runs `while True: yield from loader`"
_OF_A_KEEPER = {
    "cycle": ("the itertools.cycle in {name} keeps every batch that it has given out", _WITHOUT_A_CYCLE),
    "cache": ("the cache around {name} keeps every result", "remove that cache, or bound it with lru_cache(maxsize=n)"),
}
_FOR_ACTIVATIONS = "use a smaller batch with gradient accumulation, activation checkpointing, or mixed precision"
_FOR_WEIGHTS = (
    "train fewer weights, use a lower precision or an optimiser with less state, or shard the model with FSDP"
)


def is_steady_growth(readings: Sequence[float], series: str) -> bool:
    """Whether memory has risen by a good part, and in each third of these readings rather than in one jump."""
    if len(readings) < 4:
        return False
    marks = [readings[(len(readings) - 1) * third // 3] for third in range(4)]
    growth = marks[-1] - marks[0]
    is_large = growth > max(_LEAST_GROWTH[series], 0.1 * marks[0])
    return is_large and all(marks[at + 1] - marks[at] > growth / 20 for at in range(3))


def growth_in(history: History | None, series: str) -> str | None:
    """Such as `by 2 MiB a step, from 310 MiB to 1.2 GiB`, if it has grown steadily."""
    if history is None:
        return None
    known = points(history.steps, history.series.get(series, ()))[_WARM_UP:]
    while len(known) > 1 and known[-1][1] == known[-2][1]:  # a step without a reading repeats the one before
        known.pop()
    if len(known) < 4 or known[-1][0] <= known[0][0]:
        return None
    (first, low), (last, high) = known[0], known[-1]
    # The recent steps are kept in full and the older ones thinned, so take points that are evenly spread.
    spread = [next(size for step, size in known if step >= first + (last - first) * part / 6) for part in range(7)]
    if not is_steady_growth(spread, series):
        return None
    return f"by {amount((high - low) / (last - first))} a step, from {amount(low)} to {amount(high)}"


def explain(run: Run, facts: MemoryFacts) -> Run:
    """The report of a lack of memory, with its cause, what to try, and the sizes of its modules."""
    assert run.failure is not None
    found = _of_growth(run, facts)
    if found is not None and not (_is_one_huge_request(facts) or _times_larger(facts) >= 2):
        # The sizes of one step's tensors are beside the point.
        failure = dataclasses.replace(run.failure, hints=(found[1],), related=())
        return dataclasses.replace(run, failure=failure, verdict=Verdict("", found[0], advice=found[1]))
    cause, advice = _of_one_step(run, facts)
    also = [f"also, {found[0]}; {found[1]}"] if found else []
    failure = dataclasses.replace(run.failure, hints=(advice, *also, *run.failure.hints))
    verdict = Verdict("", cause, _rows(facts), advice, failure.hints[1:][:MAX_HINTS])
    return _with_sizes(dataclasses.replace(run, failure=failure, verdict=verdict), facts)


def what_it_holds(holder: Holder) -> str:
    """Such as `previews keeps 90 tensors with their autograd graphs, about 113 MiB, put there at job.py:18`."""
    if words := _OF_A_KEEPER.get(holder.get("keeper", "")):
        so_far = f"{count(holder['tensors'], 'tensor')} so far, about {amount(holder['bytes'])}"
        return f"{words[0].format(name=holder['name'])}, {so_far}"
    if holder["tensors"] > 1:
        what = count(holder["tensors"], "tensor")
        what += " with their autograd graphs" if holder["keeps_graphs"] else ", which have no graphs"
    elif holder["keeps_graphs"]:
        what = "the autograd graph of everything that went into it"
    else:
        what = "one tensor that is ever longer, with no graph"
    made = f"made at {holder['made']}" if holder["made"] not in ("", holder["kept"]) else ""
    kept = f"put there at {holder['kept']}" if holder["kept"] else ""
    lines = " and ".join(filter(None, (made, kept)))
    return f"{holder['name']} keeps {what}, about {amount(holder['bytes'])}" + (f", {lines}" if lines else "")


def how_to_let_go(holder: Holder) -> str:
    if words := _OF_A_KEEPER.get(holder.get("keeper", "")):
        return words[1]
    if holder["keeps_graphs"]:
        return "keep .item() or .detach() in the place of the tensor, and evaluate under torch.no_grad()"
    return "keep fewer of them, reduce each to the numbers that you need, or write them to disk"


def _of_growth(run: Run, facts: MemoryFacts) -> tuple[str, str] | None:
    red = [node for node in run.nodes if run.failure is not None and node.name == run.failure.node]
    if any(frame.function == "torch_pad_and_concatenate" for node in red for frame in node.stack):
        return _IN_TRAINER
    growth = growth_in(run.history, facts["series"])
    holder, readings = facts["holder"], facts["at_calls"]
    if growth is None and is_steady_growth(readings, facts["series"]):
        growth = f"with each call of the model, from {amount(readings[0])} to {amount(readings[-1])}"
    if holder is not None:
        how = growth or "with each call of the model"
        return f"memory grew {how}: {what_it_holds(holder)}", how_to_let_go(holder)
    if growth is not None and (loop := facts.get("cycle_at")):
        cause = f"memory grew {growth}, and the loop at {loop} runs over an itertools.cycle, which keeps all its items"
        return cause, f"if those are batches, {_WITHOUT_A_CYCLE}"
    if growth is not None:
        return f"memory grew {growth}, and no variable in sight accounts for that", KEEP_LESS
    return None


def _of_one_step(run: Run, facts: MemoryFacts) -> tuple[str, str]:
    batch, before = facts["batch"], facts["largest_batch"]
    if _times_larger(facts) > _LARGER:
        cause = f"this batch is larger than any before it: {sizes(batch)}, where the largest was {sizes(before)}"
        if batch[1:] == before[1:]:
            return cause, "split it into smaller batches, and run an evaluation under torch.no_grad()"
        return cause, "cut or leave out the longest samples, or fill each batch by its size rather than by a count"
    if _is_one_huge_request(facts):
        cause = f"this one op asks for {amount(facts['asked'])}, far more than all that the job had in use"
        return cause, "check its operands' shapes for a broadcast that isn't meant; or else compute it in chunks"
    totals = _totals(facts)
    advice = _FOR_ACTIVATIONS if 2 * totals["activations"] >= sum(totals.values()) else _FOR_WEIGHTS
    if run.failure is not None and run.failure.phase == "update":
        advice = _FOR_WEIGHTS
    if facts["has_fitted"] and run.training_step not in (1, 2):  # or else it was another model that fitted
        cause = "memory hadn't grown and this batch is no larger, so something else is new: it has fitted before"
        return cause, "see what this part of the job does that the earlier steps didn't, and what else uses the device"
    return "the job has never fitted: memory ran out before a whole step could be repeated", advice


def _times_larger(facts: MemoryFacts) -> float:
    """This batch's size over that of the largest before it, or 0."""
    batch, before = facts["batch"], facts["largest_batch"]
    return math.prod(batch) / max(math.prod(before), 1) if batch and before else 0


def _is_one_huge_request(facts: MemoryFacts) -> bool:
    """Whether the request dwarfs all that was in use, so that freeing any of that would not have helped."""
    return facts["asked"] > max(_DWARFS * facts["in_use"], _HUGE)


def _totals(facts: MemoryFacts) -> dict[str, int]:
    return {part: sum(own.get(part, 0) for own in facts["modules"].values()) for part in _PARTS}


def _spelled(parts: dict[str, int]) -> str:
    largest_first = sorted(parts, key=parts.__getitem__, reverse=True)
    return ", ".join(f"{_PARTS[part]} {amount(parts[part])}" for part in largest_first if parts[part])


def _by_module(facts: MemoryFacts) -> dict[str, dict[str, int]]:
    """What each module holds, with all the modules inside it."""
    whole: dict[str, dict[str, int]] = {}
    for path, own in facts["modules"].items():
        names = path.split(".") if path else []
        for depth in range(1, len(names) + 1):
            parts = whole.setdefault(".".join(names[:depth]), dict.fromkeys(_PARTS, 0))
            for part, size in own.items():
                parts[part] += size
    return whole


def _rows(facts: MemoryFacts) -> tuple[tuple[str, str], ...]:
    """The totals, and the largest modules at the first depth at which there are several."""
    totals, whole = _totals(facts), _by_module(facts)
    if not any(totals.values()):
        return ()
    parent, level = "", []
    while children := [path for path in whole if path.rpartition(".")[0] == parent]:
        level = sorted(children, key=lambda path: sum(whole[path].values()), reverse=True)
        parent = level[0]
        if sum(whole[parent].values()) < 0.8 * sum(totals.values()):
            break
    large = [path for path in level[:_MAX_MODULES] if 50 * sum(whole[path].values()) >= sum(totals.values())]
    listed = [("in", f"{f'layer {path}' if path.isdigit() else path}: {_spelled(whole[path])}") for path in large]
    return ("memory", _spelled(totals)), *listed


def _with_sizes(run: Run, facts: MemoryFacts) -> Run:
    """Write on each module, or on the op that stands for it, how much of the memory it holds."""
    whole, total = _by_module(facts), sum(_totals(facts).values())

    def share(path: str) -> str:
        size = sum(whole.get(path, {}).values())
        return f"holds {amount(size)}, {size / total:.0%}" if size * 100 >= total > 0 else ""

    ops = Counter(node.module for node in run.nodes if node.kind == "op")
    outer = {info.path.rpartition(".")[0] for info in run.modules}
    one_op = {path for path, number in ops.items() if number == 1 and path not in outer}
    modules = tuple(
        info if info.path in one_op else dataclasses.replace(info, description=info.description or share(info.path))
        for info in run.modules
    )
    nodes = tuple(
        dataclasses.replace(node, description=node.description or share(node.module))
        if node.kind == "op" and node.module in one_op
        else node
        for node in run.nodes
    )
    return dataclasses.replace(run, modules=modules, nodes=nodes)
