"""What the frames around a failure tell: the user's own line, and the names of models and tensors."""

import inspect
import itertools
import sys
from collections import defaultdict
from collections.abc import Iterable, Iterator
from types import CodeType, FrameType
from typing import Any

from torch import Tensor, nn

from fxdebug import compat
from fxdebug.capture import stacks
from fxdebug.capture.tape import RawStack
from fxdebug.safety import tracebacks
from fxdebug.tensors.containers import Attribute, Path, children, find_tensors, spell

_MAX_ITEMS = 64  # of one container


class Surroundings:
    """The user's frames at this moment, and those that an exception has left. The innermost comes first."""

    def __init__(self, error: BaseException | None = None) -> None:
        left = tracebacks.entries(error.__traceback__)[::-1] if error is not None else []
        places = [(entry.tb_frame, entry.tb_lasti) for entry in left]
        places += [(frame, frame.f_lasti) for frame in stacks.frames_above(sys._getframe(1))]
        self._places = [place for place in places if stacks.is_users(place[0].f_code.co_filename)]

    def stack(self) -> RawStack:
        """The frames up to the first of the user's own script."""
        return [(frame.f_code, offset) for frame, offset in self._up_to_the_script()]

    def script_line(self) -> RawStack:
        return [place for place in self.stack() if stacks.is_own_script(place[0].co_filename)]

    def own_frames(self) -> list[FrameType]:
        return [frame for frame, _ in self._places if stacks.is_own_script(frame.f_code.co_filename)]

    def tensors(self, *, of_the_script: bool = False) -> Iterator[tuple[str, Tensor]]:
        """The tensors in the frames up to the first of the user's own script, or else in all of that script's."""
        if of_the_script:
            places = [place for place in reversed(self._places) if stacks.is_own_script(place[0].f_code.co_filename)]
        else:
            places = self._up_to_the_script()
        for frame, _ in places:
            for name, item in stacks.variables_of(frame).items():
                if isinstance(item, Tensor) or (type(item) in (list, tuple, dict) and len(item) <= _MAX_ITEMS):
                    yield from ((name + spell(f.path), f.tensor) for f in find_tensors(item) if not f.in_object)

    def variables(self) -> Iterator[tuple[str, Any]]:
        """The variables and the globals of the user's own code, the innermost first, and then libraries' models."""
        for frame, _ in self._places:
            if stacks.is_own_script(frame.f_code.co_filename):
                named = frame.f_globals | stacks.variables_of(frame)
                yield from ((name, item) for name, item in named.items() if not name.startswith("__"))
        for frame, _ in reversed(self._places):  # as in `trainer.fit(Net())`
            named = stacks.variables_of(frame)
            yield from ((name, item) for name, item in named.items() if issubclass(type(item), nn.Module))

    def codes(self) -> list[CodeType]:
        return [frame.f_code for frame, _ in self._places]

    def model_names(self) -> dict[int, str]:
        """The variable or attribute of each module whose class has several in sight, by the module's id."""
        by_class: dict[type, dict[int, str]] = defaultdict(dict)
        names: dict[int, str] = {}
        spaces = [space for frame, _ in reversed(self._places) for space in _namespaces(frame)]
        named = [pair for space in spaces for name, item in list(space.items()) for pair in _modules(name, item)]
        for path, module in sorted(named, key=lambda pair: len(pair[0])):
            name = (path[0] + spell(path[1:])).removeprefix("self.")
            if name != "self" and not name.startswith("_"):
                original = compat.compiled_original(module) or module
                names[id(module)] = by_class[type(original)].setdefault(id(original), name)
        distinct = {name for alike in by_class.values() if len(alike) > 1 for name in alike.values()}
        return {key: name for key, name in names.items() if name in distinct}

    def _up_to_the_script(self) -> list[tuple[FrameType, int]]:
        own = (at for at, (frame, _) in enumerate(self._places) if stacks.is_own_script(frame.f_code.co_filename))
        return self._places[: next(own, 0) + 1]


def _namespaces(frame: FrameType) -> list[Any]:
    if not stacks.is_own_script(frame.f_code.co_filename):
        return []
    if frame.f_globals.get("__name__") == "__main__":
        return [stacks.variables_of(frame), frame.f_globals]
    return [stacks.variables_of(frame)]


def _modules(name: str, item: Any) -> Iterator[tuple[Path, nn.Module]]:
    """The variable if it is a module, and the modules that it holds directly."""
    inside: Iterable[tuple[Any, Any]] = ()
    if issubclass(type(item), nn.Module):
        yield (name,), item
        if _only_holds_models(item):
            inside = [(Attribute(key), child) for key, child in compat.own_children(item).items()]
    elif type(item) in (list, tuple, dict) or stacks.is_own_script(stacks.home_of(type(item))):
        inside = children(item)
    for step, child in itertools.islice(inside, _MAX_ITEMS):
        if issubclass(type(child), nn.Module):
            yield (name, step), child


def _only_holds_models(module: nn.Module) -> bool:
    """Whether its children are models of their own, because it has no `forward`, like most of Lightning's."""
    home = getattr(inspect.getattr_static(module, "forward", None), "__module__", None) or ""
    has_no_forward = home.startswith(("torch.nn.modules.module", "lightning", "pytorch_lightning"))
    return has_no_forward and compat.compiled_original(module) is None
