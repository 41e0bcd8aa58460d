"""Each module's path under the outermost module that called it, cached between calls."""

import inspect
import weakref
from types import CodeType
from typing import Any

import torch
from torch import nn

from fxdebug import compat, compat_fx
from fxdebug.safety.weak import Ref, WeakTable

# The key in a checked module's `__dict__`, and in each of its submodules'. The value is plain data: the
# settings, which they all share, and the module's path under the checked one.
MARK = "_fxdebug"

_FUSABLE = (nn.TransformerEncoder, nn.TransformerEncoderLayer, nn.MultiheadAttention)


class Site:
    """A module's place in its tree. It outlives the module, which a backward pass may do too."""

    def __init__(self, tree: "Tree", module: nn.Module, path: str) -> None:
        self._tree = weakref.ref(tree)  # no cycle, so that deleting a model frees its parameters at once
        self.ref = weakref.ref(module)
        self.path = path
        scripted = isinstance(module, torch.jit.ScriptModule)
        self.type = str(getattr(module, "original_name", "")) if scripted else type(module).__name__
        self.is_opaque = scripted or compat.compiled_original(module) is not None
        self.parameters = {} if scripted else compat.own_parameters(module)  # to name them once it is gone
        self.orphans: dict[str, Ref] = {}  # the same from then on
        self.is_scripted = scripted
        self.is_fusable = isinstance(module, _FUSABLE)
        self.is_graph = isinstance(module, torch.fx.GraphModule) and not compat_fx.is_compilers_graph(module)
        self.is_ordinary = not (self.is_opaque or self.is_fusable or self.is_graph)
        is_torchs = type(module).__module__.startswith("torch.nn.modules.")
        self.is_stock_leaf = is_torchs and self.is_ordinary and not compat.own_children(module)

    @property
    def tree(self) -> "Tree":
        """The tree that it lies in. Every tape that holds a site holds its tree too."""
        return self._tree()  # type: ignore[return-value]


class Tree:
    """The sites under one root, by the identity of their modules."""

    def __init__(self, root: nn.Module) -> None:
        self.root = weakref.ref(root)
        self.sites: dict[int, Site] = {}
        self.refresh()
        self.top = self.sites[id(root)]
        forward = inspect.getattr_static(type(compat.compiled_original(root) or root), "forward", None)
        self.signature = signature_of(forward, 1)

    def refresh(self) -> None:
        """Catch up with modules that were added, moved or removed."""
        root = self.root()
        if root is None:
            return
        old, sites = self.sites, {}
        for path, module in root.named_modules():
            site = old.get(id(module))
            if site is None or site.ref() is not module:
                site = Site(self, module, path)
            site.path = path
            sites[id(module)] = site
        self.sites = sites
        self.has_weights = any(site.parameters or site.is_scripted for site in sites.values())

    def find(self, module: nn.Module) -> Site | None:
        site = self.sites.get(id(module))
        return site if site is not None and site.ref() is module else None


def tree_of(root: nn.Module) -> Tree:
    tree = _trees.get(root)
    if tree is None:
        tree = _trees[root] = Tree(root)
        # A finaliser can swallow an interrupt, so a loss module that is made anew in each step gets none.
        if any(site.parameters for site in tree.sites.values()):
            weakref.finalize(root, _let_parameters_go, tree).atexit = False
    return tree


def has_been_called(module: nn.Module) -> bool:
    """Whether it has been the outermost module of a checked call."""
    return module in _trees


def _let_parameters_go(tree: Tree) -> None:
    """Hold a deleted model's parameters only weakly. A tape may still need the names of those that a graph holds."""
    for site in tree.sites.values():
        site.orphans = {name: Ref(p) for name, p in site.parameters.items() if p is not None}
        site.parameters = {}


def signature_of(function: Any, bound: int = 0) -> tuple[CodeType, int] | None:
    """The code that names a function's parameters, and how many of them are already bound."""
    code = getattr(inspect.unwrap(getattr(function, "__func__", function)), "__code__", None)
    return None if code is None else (code, bound or int(inspect.ismethod(function)))


_trees: WeakTable[nn.Module, Tree] = WeakTable()
