"""The facts of a lack of memory: what has piled up, how large the batch is, and what each module holds."""

from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Literal

from torch import Tensor, nn

from fxdebug import compat
from fxdebug.blame.surroundings import Surroundings
from fxdebug.capture.module_paths import Paths
from fxdebug.capture.modules import Site
from fxdebug.capture.tape import Op, Tape
from fxdebug.job.job import Job
from fxdebug.job.memory_log import CALLS_KEPT, MemoryLog
from fxdebug.job.torch_optimisers import all_optimisers
from fxdebug.memory import graphs, holders, lines
from fxdebug.safety import device_errors
from fxdebug.schema.circumstances import Holder, MemoryFacts

_A_GOOD_PART = 0.25
_A_TRIFLE = 0.02  # of the memory in use
_NOISE = 16 << 20  # bytes


def facts_of(error: BaseException, tape: Tape, paths: Paths, surroundings: Surroundings) -> MemoryFacts:
    """Call it inside `compat.unobserved`. It reads no tensor's data, and makes no tensor."""
    log = Job.current.memory
    on_the_host = device_errors.is_out_of_host_memory(error) or not log.at_calls.latest.get("device_memory")
    modules = _sizes(tape, paths, log, on_the_host)
    in_the_models = sum(sum(parts.values()) for parts in modules.values())
    series: Literal["host_memory", "device_memory"] = "host_memory" if on_the_host else "device_memory"
    batches = log.training if log.is_training else log.evaluation
    before = [batches.largest, log.training.largest]
    lately = log.since_update.of(series)  # an evaluation's growth would be lost among the training's readings
    return MemoryFacts(
        series=series,
        asked=device_errors.bytes_asked_for(error),
        in_use=int(max(log.at_calls.latest.get(series, 0), in_the_models)),
        at_calls=lately if len(lately) >= CALLS_KEPT else log.at_calls.readings.of(series),
        holder=_holder(tape, surroundings, log, in_the_models, on_the_host),
        cycle_at=lines.loop_over_a_cycle(surroundings.own_frames()) if on_the_host else "",
        batch=list(batches.latest),
        largest_batch=list(max(before, key=lambda shape: _elements(shape) if shape else 0)),
        has_fitted=batches.fitted >= 2,
        modules=modules,
    )


def activations_in(ops: Iterable[Op]) -> Counter[Site]:
    """The bytes of each module's own results that a backward pass may need, or that something else keeps."""
    found: Counter[Site] = Counter()
    for op in ops:
        if op.scope.site is not None and op.spec.role != "view" and not op.targets:
            kept = (value for value in op.outputs if value.requires_grad or value.ref() is not None)
            found[op.scope.site] += sum(_elements(value.shape) * value.dtype.itemsize for value in kept)
    return found


def _holder(tape: Tape, around: Surroundings, log: MemoryLog, in_the_models: int, on_the_host: bool) -> Holder | None:
    """The pile that accounts for the memory. One without graphs may have been there from the start, as data is."""
    if len(log.calls) < CALLS_KEPT:
        return None
    series = "host_memory" if on_the_host else "device_memory"
    growth = max(log.at_calls.readings.growth(series), log.since_update.growth(series))
    # A pile matters if it is large beside the models, beside the growth, and beside all that is in use.
    least = max(_A_GOOD_PART * in_the_models, _A_GOOD_PART * (growth - _NOISE), _A_TRIFLE * log.at_calls.latest[series])
    for pile in holders.piles_in(around.variables(), log.calls[0], log.calls[-1], on_the_host=on_the_host):
        # Old graphs prove that it has grown. Without them, its size has to match the growth.
        has_grown = pile.oldest_node is not None or (growth >= pile.size / 2 and pile.size >= _A_GOOD_PART * growth)
        if pile.size >= least and has_grown:
            keeping = lines.line_that_keeps(pile, around.codes())
            if keeping or pile.count > 1 or pile.oldest_node is not None:  # one tensor counts if a line adds to it
                tapes = [tape, *(other for _, other in Job.current.latest_tapes.items())]
                return lines.holder_of(pile, lines.maker_of(pile, tapes), keeping)
    return None


def _sizes(tape: Tape, paths: Paths, log: MemoryLog, on_the_host: bool) -> dict[str, dict[str, int]]:
    states = {id(weight): state for one in all_optimisers() for weight, state in one.state.items()}
    activations = activations_in(op for op in tape.ops if not op.spec.is_folded)
    recorded = {site.tree for site, size in activations.items() if size}
    counted: set[int] = set()

    def size(tensors: Iterable[object]) -> int:
        """Each storage counts once, since weights may be tied."""
        here = (tensor for tensor in tensors if isinstance(tensor, Tensor) and tensor.is_cpu == on_the_host)
        new = {storage: size for storage, size in map(graphs.memory_of, here) if storage not in counted}
        counted.update(new)
        return sum(new.values())

    found = {}
    for site in paths.sites():
        if (module := site.ref()) is not None:
            weights = _weights_of(module)
            held = (states.get(id(weight)) for weight in weights)
            parts = {
                "weights": size([*weights, *compat.own_buffers(module).values()]),
                "gradients": size(weight.grad for weight in weights),
                "state": size(tensor for state in held if isinstance(state, dict) for tensor in state.values()),
                "activations": activations[site] if site.tree in recorded else log.activations.get(module) or 0,
            }
            if any(parts.values()):
                found[paths.of_site(site)] = parts
    return found


def _weights_of(module: nn.Module) -> list[Tensor]:
    weights = compat.own_parameters(module).values()
    return [weight for weight in weights if weight is not None and not nn.parameter.is_lazy(weight)]


def _elements(shape: Sequence[int]) -> int:
    total = 1
    for size in shape:
        total *= size if type(size) is int and size >= 0 else 1  # a ragged or a symbolic one isn't known
    return total
