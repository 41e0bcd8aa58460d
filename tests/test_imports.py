"""The layout of the package: what may import what, and the rules that keep a job in its one home."""

import ast
import graphlib
import re
import sys
from collections import defaultdict
from pathlib import Path

import pytest

import fxdebug

PACKAGE = Path(fxdebug.__file__).parent
FILES = {
    ".".join(path.relative_to(PACKAGE).with_suffix("").parts).removesuffix(".__init__"): path
    for path in sorted(PACKAGE.rglob("*.py"))
}
SOURCES = {module: path.read_text(encoding="utf-8") for module, path in FILES.items()}
TREES = {module: ast.parse(source) for module, source in SOURCES.items()}

GROUND = {"safety", "console", "files", "text"}
# The layout in docs/internals.md. Each of these folders may import those before it.
LAYERS = [
    "tensors", "capture", "blame", "reproducer", "calls", "job", "memory", "reporting", "observers", "lint", "guard",
    "checking", "program",
]  # fmt: skip
BELOW_THE_LAYERS = GROUND | {"schema", "compat", "compat_distributed", "compat_fsdp", "compat_fx", "compat_loaders"}
TENSORS = BELOW_THE_LAYERS | {"tensors"}
EVERY_LAYER = BELOW_THE_LAYERS | {"analysis", "render", "report", *LAYERS}
RENDER = GROUND | {"schema", "render.wording", "render.view"}
# A file goes by the longest name here that holds it, and may import that too.
MAY_IMPORT = {
    **dict.fromkeys(GROUND, GROUND),
    "safety": set(),
    "schema": set(),
    "analysis": {"schema"},
    "render": GROUND | {"schema"},
    "render.view": GROUND | {"schema"},
    "render.picture": RENDER,
    "render.viewer": RENDER,
    "report": GROUND | {"schema", "render"},
    "trackers": GROUND | {"schema", "render", "report"},
    "journal": GROUND | {"schema", "analysis", "render"},
    "compat": GROUND,
    "compat_distributed": GROUND | {"compat"},
    "compat_fsdp": set(),
    "compat_fx": set(),
    "compat_loaders": set(),
    "compat_compiler": GROUND | {"capture.patching", "capture.stacks"},
    **{layer: BELOW_THE_LAYERS | set(LAYERS[:at]) for at, layer in enumerate(LAYERS)},
    "reproducer": TENSORS | {"capture.context"},
    "probes": TENSORS | {"capture.context", "capture.annotations", "render.display"},
    "monitor": EVERY_LAYER | {"journal"},
    "tracing": EVERY_LAYER,
    "comparing": EVERY_LAYER | {"compat_compiler"},
    "passes": EVERY_LAYER | {"comparing"},
    "integrations": EVERY_LAYER,
    "commands": EVERY_LAYER | {"journal", "monitor", "probes", "tracing", "trackers", "__init__"},
    "cli": GROUND | {"commands"},
    "__main__": {"cli"},
    "__init__": {
        "calls.errors",
        "capture.annotations",
        "checking",
        "comparing",
        "passes",
        "probes",
        "report",
        "tracing",
        "trackers",
    },
}
MAY_IMPORT["reporting"] |= {"analysis", "render", "report", "trackers"}
MAY_IMPORT["lint"] |= {"analysis"}
MAY_IMPORT["checking"] |= {"report"}
WITHOUT_TORCH = GROUND | {"schema", "analysis", "render", "report", "journal", "cli"}


def within(module, package):
    return f"{module}.".startswith(f"{package}.")


def names_imported_by(module):
    """Also inside functions and under TYPE_CHECKING."""
    for node in ast.walk(TREES[module]):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert not node.level, f"{module} has a relative import"
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def files_imported_by(module):
    ours = (name.removeprefix("fxdebug.") for name in names_imported_by(module) if within(name, "fxdebug"))
    return {max((file for file in FILES if within(name, file)), key=len, default="__init__") for name in ours}


def row_of(module):
    return max((row for row in MAY_IMPORT if within(module, row)), key=len)


@pytest.mark.parametrize("row", sorted(MAY_IMPORT))
def test_each_package_imports_only_what_its_row_allows(row):
    modules = [module for module in FILES if row_of(module) == row]
    assert modules
    allowed = MAY_IMPORT[row] | {row}
    pairs = ((module, other) for module in modules for other in files_imported_by(module))
    assert [pair for pair in pairs if not any(within(pair[1], package) for package in allowed)] == []


@pytest.mark.parametrize("package", sorted(WITHOUT_TORCH))
def test_what_reads_a_report_needs_no_torch(package):
    imported = {name.partition(".")[0] for m in FILES if within(m, package) for name in names_imported_by(m)}
    libraries = {"graphviz", "pydot", "rich"} if package in ("render", "report") else set()
    libraries |= {"psutil"} if package == "journal" else set()
    assert imported - sys.stdlib_module_names - {"fxdebug"} <= libraries


def test_no_files_import_each_other_in_a_circle():
    order = list(graphlib.TopologicalSorter({module: files_imported_by(module) for module in FILES}).static_order())
    assert order.index("capture.tape") < order.index("checking.checked")


def neighbours_imported(imports):
    """What imports what among the entries of each folder, where a subfolder is one entry."""
    graph = defaultdict(set)
    for module, others in imports.items():
        for other in others:
            own, its = module.split("."), other.split(".")
            depth = 1
            while depth < len(own) and own[:depth] == its[:depth]:
                depth += 1
            graph[".".join(own[:depth])].add(".".join(its[:depth]))
    return graph


def test_no_folders_import_each_other_in_a_circle():
    graph = neighbours_imported({module: files_imported_by(module) for module in FILES})
    order = list(graphlib.TopologicalSorter(graph).static_order())
    assert order.index("job") < order.index("reporting") < order.index("checking")


@pytest.mark.parametrize(
    "imports",
    [{"a.x": {"b.x"}, "b.y": {"a.y"}}, {"a.b.x": {"a.c.x"}, "a.c.y": {"a.b.y"}}, {"a.x": {"a.b.x"}, "a.b.y": {"a.x"}}],
)
def test_a_circle_between_folders_shows_though_their_files_form_none(imports):
    graphlib.TopologicalSorter(imports).prepare()
    with pytest.raises(graphlib.CycleError):
        graphlib.TopologicalSorter(neighbours_imported(imports)).prepare()


@pytest.mark.parametrize(
    ("pattern", "homes"),
    [
        (
            r"\btorch(\.\w+)*\._[A-Za-z]|from torch[\w.]* import [\w, ]*\b_[A-Za-z]",
            ["compat", "compat_compiler", "compat_distributed", "compat_fsdp", "compat_fx", "compat_loaders"],
        ),
        (
            r"dynamo_ctx|_orig_mod|_wrapped_call_impl|\b_saved_|(?<!self\.)\b_(parameters|buffers)\b[\"'\[]",
            ["compat", "compat_fsdp", "compat_fx"],
        ),
        (
            r"\bhints ?(=|\+=|\.(append|extend|insert)\()(?!\(\))",
            ["analysis.conclusion", "analysis.memory", "analysis.mistakes", "analysis.passes"],
        ),
        (r"\b_is_impure\b", ["compat", "tracing.runtime"]),
        (r"[gs]et_rng_state|random\.[gs]etstate", ["capture.isolation.streams", "capture.random_state"]),
    ],
)
def test_a_name_stays_in_its_home(pattern, homes):
    assert [module for module, source in SOURCES.items() if re.search(pattern, source)] == homes


def test_nothing_is_multiplied_by_a_condition():
    def is_a_condition(node):
        is_a_test = isinstance(node, ast.Call) and re.fullmatch(r"bool|any|all|isinstance", ast.unparse(node.func))
        is_negated = isinstance(node, ast.UnaryOp) and isinstance(node.op, ast.Not)
        is_a_flag = re.fullmatch(r"([\w.]+\.)?_?(is|has|was|are)_\w+", ast.unparse(node))
        return is_a_test or is_negated or is_a_flag or isinstance(node, ast.Compare | ast.BoolOp)

    def is_such_a_product(node):
        is_a_product = isinstance(node, ast.BinOp) and isinstance(node.op, ast.Mult)
        return is_a_product and is_a_condition(node.right)

    assert is_such_a_product(ast.parse('"s" * (count > 1)', mode="eval").body)
    assert [(m, node.lineno) for m, tree in TREES.items() for node in ast.walk(tree) if is_such_a_product(node)] == []


def test_only_context_assigns_to_the_threads_state():
    def assigns(node):
        is_store = isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store)
        return is_store and ast.unparse(node.value).endswith("thread")

    assert [module for module, tree in TREES.items() if any(map(assigns, ast.walk(tree)))] == ["capture.context"]


def test_no_except_can_swallow_what_a_signal_handler_is_likely_to_raise():
    """The commands and the codec are exempt: they run no job, and what they catch ends the command."""

    def swallows(node):
        if isinstance(node, ast.Call) and ast.unparse(node.func) == "contextlib.suppress":
            return re.search(likely, ast.unparse(node))
        if not isinstance(node, ast.ExceptHandler) or not re.search(likely, ast.unparse(node.type)):
            return False
        body = "\n".join(map(ast.unparse, node.body))
        return not re.search(r"let_through\(|contain\(|_give_up\(|\braise$", body, re.MULTILINE)

    likely = r"\b(BaseException|Exception|RuntimeError|OSError)\b"
    checked = {module: tree for module, tree in TREES.items() if row_of(module) not in ("commands", "schema")}
    assert [
        (module, node.lineno) for module, tree in checked.items() for node in ast.walk(tree) if swallows(node)
    ] == []
