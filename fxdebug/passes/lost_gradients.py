"""Telling a weight that a pass has stopped from training from one that it has folded into others that train."""

from typing import NamedTuple

from torch import Tensor, nn

from fxdebug.passes.fault import Fault
from fxdebug.passes.listing import Listing
from fxdebug.passes.outputs import PlainRun
from fxdebug.passes.snapshot import Snapshot, are_alike, own_tensors


class _Stored(NamedTuple):
    name: str
    data: Tensor
    is_trained: bool


def find_lost_gradient(old: PlainRun, new: PlainRun, before: Snapshot, module: nn.Module) -> Fault | None:
    then, now = ({place.path[0] for place in run.results if place.kind == "gradient"} for run in (old, new))
    if then <= now:
        return None
    listing = Listing(*before.rebuild())
    gone, fresh = _without_pairs(_stored_in(listing.module, then), _stored_in(module, now))
    constants = [one.data for one in fresh if not one.is_trained]
    # A weight that is only made in the call, as by a lazy `const_fold`, has its id for a name.
    has_heirs = any(one.is_trained for one in fresh) or any(isinstance(name, int) for name in now - then)
    for name, data, is_trained in gone:
        if not is_trained or name in now:
            continue
        is_frozen = any(are_alike(data, constant) for constant in constants)
        leaves_no_trace = not constants and bool((data == 0).all() or (data == 1).all())  # if it is folded in
        if is_frozen or not (has_heirs or leaves_no_trace):
            named = (entry for entry in listing.entries if entry.node.op in ("get_attr", "call_module"))
            holders = (e for e in named if f"{name}.".startswith(f"{e.path}.{e.node.target}.".lstrip(".")))
            return Fault("lost gradient", f"{name} gets no gradient any more", next((e.origin for e in holders), None))
    return None


def _stored_in(root: nn.Module, trained: set[str]) -> list[_Stored]:
    """The tensors that get a gradient, and those that can't. A tied one counts once, under its first name."""
    found: dict[int, _Stored] = {}
    for path, module in root.named_modules():
        for name, tensor in own_tensors(module).items():
            name = f"{path}.{name}".lstrip(".")
            if name in trained or not tensor.requires_grad:
                found.setdefault(id(tensor), _Stored(name, tensor.detach(), name in trained))
    return list(found.values())


def _without_pairs(old: list[_Stored], new: list[_Stored]) -> tuple[list[_Stored], list[_Stored]]:
    """Leave out the tensors that the pass has kept: first those under the same name, then those under any."""
    gone, fresh = ({one.name: one for one in side} for side in (old, new))
    for is_by_name in (True, False):
        for one in list(gone.values()):
            others = filter(None, [fresh.get(one.name)]) if is_by_name else fresh.values()
            alike = (other for other in others if are_alike(other.data, one.data))
            if same := next((other for other in alike if other.is_trained == one.is_trained), None):
                del gone[one.name], fresh[same.name]
    return list(gone.values()), list(fresh.values())
