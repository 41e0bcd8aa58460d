"""Find a script or a module and run it as `__main__`, the way that Python itself does.

`runpy` won't do: it puts the old `__main__` back on return, when the program's threads and exit handlers
may still have to pickle its classes.
"""

import builtins
import dataclasses
import importlib
import importlib.util
import os
import pkgutil
import sys
from importlib.machinery import ModuleSpec, SourceFileLoader, SourcelessFileLoader
from types import CodeType, ModuleType
from typing import Any

from fxdebug.commands.errors import BadInput, unreadable


@dataclasses.dataclass(frozen=True)
class Program:
    """Code that is ready to become `__main__`."""

    argv0: str
    file: str
    loader: Any
    first_path: str | None  # what goes at the front of sys.path, unless it is there already
    spec: ModuleSpec | None = None
    source: bytes | None = None

    def run(self, arguments: list[str]) -> None:
        main = importlib.util.module_from_spec(self.spec) if self.spec else ModuleType("__main__")
        vars(main).update(__name__="__main__", __file__=self.file, __loader__=self.loader)
        vars(main).update(__builtins__=builtins, __cached__=self.spec.cached if self.spec else None)
        sys.modules["__main__"] = sys.modules["__mp_main__"] = main
        sys.argv[:] = [self.argv0, *arguments]
        if self.first_path is not None:
            _lead_path_with(self.first_path, even_if_safe=self.spec is not None)
        exec(self._code(), vars(main))

    def _code(self) -> CodeType:
        if self.source is not None:
            return compile(self.source, self.file, "exec", dont_inherit=True)
        return self.loader.get_code(self.spec.name if self.spec else "__main__")


def find_script(path: str) -> Program:
    """A source file, a compiled one, or a folder or zip file that holds `__main__.py`."""
    full = os.path.join(os.getcwd(), path)
    if (importer := pkgutil.get_importer(full)) is not None:
        if (spec := importer.find_spec("__main__")) is None or spec.origin is None:
            raise BadInput(f"{path}: holds no __main__.py")
        return Program(path, spec.origin, spec.loader, full, spec)
    try:
        with open(full, "rb") as file:
            source = file.read()
    except OSError as error:
        raise unreadable(path, error) from None
    folder = os.path.dirname(os.path.realpath(full))
    if path.endswith(".pyc"):
        return Program(path, full, SourcelessFileLoader("__main__", full), folder)
    return Program(path, full, SourceFileLoader("__main__", full), folder, source=source)


def find_module(name: str, arguments: list[str]) -> Program:
    """A module, or a package's `__main__`. Its packages are imported, and see `sys.argv` as under Python."""
    sys.argv[:] = ["-m", *arguments]
    _lead_path_with(os.getcwd())
    spec = _spec(name)
    if spec.submodule_search_locations is not None:
        spec = _spec(f"{name}.__main__")
    if not hasattr(spec.loader, "get_code") or spec.origin in (None, "built-in"):
        raise BadInput(f"module {name!r} has no Python code to run")
    return Program(str(spec.origin), str(spec.origin), spec.loader, None, spec)


def _spec(name: str) -> ModuleSpec:
    hint = "; leave out the .py, or the -m" if name.endswith(".py") else ""
    missing = BadInput(f"no module named {name!r}{hint}")
    if not all(name.split(".")) or name == "__main__":
        raise missing
    try:
        spec = importlib.util.find_spec(name)
    except ModuleNotFoundError as error:
        if f"{name}.".startswith(f"{error.name}."):
            raise missing from None
        raise  # one of the package's own imports
    if spec is None:
        raise missing
    return spec


def _lead_path_with(folder: str, even_if_safe: bool = False) -> None:
    """Replace the entry that Python made for fxdebug's launcher. Under -P it made none."""
    if not sys.flags.safe_path:
        sys.path[0] = folder
    elif even_if_safe:
        sys.path.insert(0, folder)
