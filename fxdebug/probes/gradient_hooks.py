"""Call back when a tensor's gradient arrives, without adding anything to the autograd graph.

An identity `autograd.Function` or a module hook would break the in-place op that follows, and an alias
would change the order in which gradients are summed. So the hooks go on the tensor itself.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch.utils.hooks import RemovableHandle, unserializable_hook

from fxdebug.capture.context import is_replay, unrecorded
from fxdebug.compat import base_of, in_backward
from fxdebug.safety.faults import contained
from fxdebug.safety.weak import WeakTable

Callback = Callable[[torch.Tensor], None]

# For each owner, its hooks on leaves by the leaf's id. A leaf outlives the pass, and so would its hooks.
_waiting: WeakTable[object, dict[int, RemovableHandle]] = WeakTable()


def on_gradient(tensor: torch.Tensor, owner: object, callback: Callback) -> None:
    """Have `callback` get the gradient of the tensor as it is now, even if it is overwritten later."""
    with unrecorded():
        if not tensor.requires_grad:
            return
        is_leaf, base = tensor.is_leaf, _writable_base(tensor)
        if not is_leaf and not _claim(tensor if base is None else base, owner):
            return

    @unserializable_hook
    def deliver(gradient: torch.Tensor | None) -> None:
        if gradient is not None and not is_replay():
            callback(gradient)

    if is_leaf:
        _hook_leaf(tensor, owner, deliver)
    elif base is None:
        tensor.register_hook(deliver)
    else:
        _hook_view(tensor, base, deliver)


def _claim(tensor: torch.Tensor, owner: object) -> bool:
    """Mark the tensor as hooked. False where a recomputation meets one from outside its region, which already is."""
    node: Any = tensor.grad_fn
    marks, mark = node.metadata, ("fxdebug.probes", id(owner))
    if in_backward():
        return mark not in marks
    marks[mark] = True
    return True


def _hook_leaf(leaf: torch.Tensor, owner: object, deliver: Callback) -> None:
    handles = _waiting.setdefault(owner, {})
    for key, handle in list(handles.items()):
        if key == id(leaf) or not handle.hooks_dict_ref():
            handle.remove()
            handles.pop(key, None)

    @unserializable_hook
    def deliver_once(gradient: torch.Tensor) -> None:
        own.remove()
        deliver(gradient)

    own = handles[id(leaf)] = leaf.register_hook(deliver_once)


def _writable_base(tensor: torch.Tensor) -> torch.Tensor | None:
    """The tensor that this one is a view of, if an in-place op could reroute its gradient there."""
    base = base_of(tensor)
    if base is None or base.grad_fn is None or base.dtype != tensor.dtype or tensor.is_conj():
        return None
    plain = all(t.layout == torch.strided and not t.is_nested and type(t) is torch.Tensor for t in (base, tensor))
    return base if plain else None


def _hook_view(view: torch.Tensor, base: torch.Tensor, deliver: Callback) -> None:
    """Hook a view and its base. A write takes the view's node out of the graph, and the base's gradient stands in."""
    with unrecorded():
        whole = base.shape, base.stride()
        part = view.shape, view.stride(), view.storage_offset() - base.storage_offset()
    delivered = False

    @unserializable_hook
    def at_view(gradient: torch.Tensor) -> None:
        nonlocal delivered
        delivered = True
        deliver(gradient)

    @unserializable_hook
    def at_base(gradient: torch.Tensor | None) -> None:
        nonlocal delivered
        if delivered or gradient is None:
            delivered = False
            return
        cut = None
        with contained("follow a gradient through a view"), unrecorded():
            cut = gradient.new_empty_strided(*whole).copy_(gradient).as_strided(*part)
        if cut is not None:
            deliver(cut)

    view.register_hook(at_view)
    base.register_hook(at_base)
