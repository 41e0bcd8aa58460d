"""The names that a function's bytecode uses, on any of its branches."""

import dis
import functools
from dataclasses import dataclass, field
from types import CodeType

_ASSIGN_BY_NAME = frozenset({"setattr", "delattr", "vars", "__dict__", "__setattr__"})


@dataclass
class Names:
    used: set[str] = field(default_factory=set)
    assigned: set[str] = field(default_factory=set)  # or deleted
    may_assign_any: bool = False  # by a name that is put together at run time

    def add(self, name: str, *, is_assigned: bool) -> None:
        self.used.add(name)
        if is_assigned:
            self.assigned.add(name)

    def update(self, other: "Names") -> None:
        self.used |= other.used
        self.assigned |= other.assigned


@dataclass
class CodeNames:
    attributes: Names = field(default_factory=Names)
    variables: Names = field(default_factory=Names)  # the global ones
    assigned_cells: set[str] = field(default_factory=set)  # with `nonlocal`
    imports: set[str] = field(default_factory=set)

    @property
    def may_compute_names(self) -> bool:
        """Whether it can get at an attribute whose name is in no bytecode."""
        return "getattr" in self.variables.used or self.attributes.may_assign_any


@functools.lru_cache(maxsize=4096)
def read_names(code: CodeType) -> CodeNames:
    """The names that a function uses, with those of the functions that it defines."""
    names, codes = CodeNames(), [code]
    for inner in codes:
        for constant in inner.co_consts:
            if isinstance(constant, CodeType):
                codes.append(constant)
            elif type(constant) is str and constant.isidentifier():  # as for `attrgetter` or `hasattr`
                names.attributes.add(constant, is_assigned=False)
        for instruction in dis.get_instructions(inner):
            _note(instruction, names)
    names.attributes.may_assign_any = not _ASSIGN_BY_NAME.isdisjoint(names.variables.used | names.attributes.used)
    return names


def _note(instruction: dis.Instruction, names: CodeNames) -> None:
    operation, name = instruction.opname, instruction.argval
    is_assigned = operation.startswith(("STORE", "DELETE"))
    if operation == "IMPORT_NAME":
        names.imports |= {name, name.partition(".")[0]}
    elif operation.endswith("_DEREF") and is_assigned:
        names.assigned_cells.add(name)
    elif operation.endswith(("_GLOBAL", "_NAME")):
        names.variables.add(name, is_assigned=is_assigned)
    elif instruction.opcode in dis.hasname:
        names.attributes.add(name, is_assigned=is_assigned)
