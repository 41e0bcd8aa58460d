"""Writing a recorded run as a torch.fx graph."""

import ast
import keyword
import operator
import sys
from collections.abc import Sequence
from typing import Any

from torch import Tensor, fx, nn

from fxdebug.capture import source, specs
from fxdebug.capture.module_paths import Paths
from fxdebug.capture.recorder import BoundModule
from fxdebug.capture.tape import Op, Scope, Value
from fxdebug.schema.wording import is_generated
from fxdebug.tensors.containers import Attribute, Path, find_tensors, replace, spell
from fxdebug.tracing import runtime
from fxdebug.tracing.module import KEYWORD
from fxdebug.tracing.obstacles import lines_of, spell_place
from fxdebug.tracing.recorder import TraceRecorder
from fxdebug.tracing.values import Held

_OPERATORS = {"__getitem__": operator.getitem, "__setitem__": operator.setitem}


class GraphWriter:
    def __init__(self, recorder: TraceRecorder, context: tuple[bool, dict[str, Any]], holders: dict[int, Path]) -> None:
        self.graph = fx.Graph()
        self.attributes: dict[str, Any] = {}
        self._recorder = recorder
        self._paths = Paths(recorder.tape, recorder.tape.ops, None, {})
        self._nodes: dict[Value | Op, fx.Node] = {}
        self._outer_context = self._context = context
        self._meta: dict[str, Any] = {}
        self._holders = holders
        self._sources = source.Sources()
        self._names: dict[int | str, str] = {}
        self._labels: dict[Value, str] = {}
        self._placeholders: dict[int | str, fx.Node] = {}

    def inputs(self, names: dict[int | str, str], expected: Sequence[tuple[int | str, Any, Any]]) -> None:
        """Add the placeholders and their guards. Each guard is an argument's key, a function of it, and its result."""
        self._names = names
        for key, name in names.items():
            node = self._placeholders[key] = self.graph.placeholder(name if _is_parameter_name(name) else "argument")
            node.target = node.name
        for key, describe, traced in expected:
            found = self._call(describe, self._placeholders[key])
            self._step(runtime.Expect(traced, f"the argument {names[key]}"), found)
        for value in self._recorder.tape.inputs:
            assert value.path is not None
            self._nodes[value] = self._follow(self._placeholders[value.path[0]], value.path[1:])
            self._labels[value] = names[value.path[0]] + spell(value.path[1:])

    def op(self, op: Op) -> None:
        recorder = self._recorder
        self._meta = {"nn_module_stack": self._module_stack(op.scope), "stack_trace": self._stack_trace(op)}
        if op not in recorder.callables:  # a probe, or a tensor that a write has reached through a view
            self._nodes[op.outputs[0]] = self._call(runtime.rewritten, *map(self._node, op.inputs))
            return
        self._switch(recorder.contexts[op])
        node = self._nodes[op] = self._invoke(op, recorder.callables[op])
        if op in recorder.numbers:
            what = f"what {op.spec.name} gave {self._place(op)}"
            self._step(runtime.Expect(recorder.numbers[op], what), self._call(runtime.numbers, node))
        if op in recorder.reads.of:
            self._guard(op, node)
        elif op.targets:
            is_returned = not op.several and op.spec.target.endswith("_") and not op.spec.target.endswith("__")
            for old, new in zip(op.targets, op.outputs, strict=True):
                self._nodes[new] = node if is_returned else self._call(runtime.rewritten, self._node(old), node)
        elif op.several:
            self._pieces(op, node)
        elif op.outputs:
            self._nodes[op.outputs[0]] = node

    def update(self, path: Path, step: runtime.Update, values: Sequence[Value]) -> None:
        self._meta = {}
        self._step(step, self._follow(self._placeholders[path[0]], path[1:]), *map(self._node, values))

    def store(self, state: Value, new: Value) -> None:
        self._call(runtime.store, self._node(state), self._node(new))

    def output(self, template: Any, values: Sequence[Value]) -> None:
        self._meta = {}
        self._switch(self._outer_context)
        # Last, so that on an input of the wrong size the op that can't take it fails first.
        if self._recorder.has_read_a_size:
            self._guard_inputs("shape", [value for value in self._labels if -1 not in value.shape])
        if self._recorder.has_read_a_dtype:
            self._guard_inputs("dtype", list(self._labels))
        self.graph.output(self._result(template, [self._node(value) for value in values]))
        self._name_parameters()

    def _guard_inputs(self, attribute: str, inputs: Sequence[Value]) -> None:
        for value in inputs:
            found = self._call(getattr, self._nodes[value], attribute)
            self._step(runtime.Expect(getattr(value, attribute), f"the {attribute} of {self._labels[value]}"), found)

    def _name_parameters(self) -> None:
        """Give each parameter the model's name for it, unless that would hide one that the generated code uses."""
        code = ast.parse(self.graph.python_code("self").src)
        taken = {node.id for node in ast.walk(code) if isinstance(node, ast.Name)}
        taken |= {node.name for node in self._placeholders.values()}
        for key, node in self._placeholders.items():
            name = self._names[key]
            if name != node.name and (name in taken or not _is_parameter_name(name)):
                node.meta[KEYWORD] = name
            else:
                node.target = name

    def _result(self, template: Any, nodes: list[fx.Node]) -> Any:
        if isinstance(template, runtime.Slot):
            return nodes[template.index]
        if type(template) in (tuple, list):
            return type(template)(self._result(item, nodes) for item in template)
        if type(template) is dict and all(type(key) in (str, int) for key in template):
            return {key: self._result(item, nodes) for key, item in template.items()}
        if template is None or type(template) in (int, float, bool, str):
            return template
        return self._step(runtime.Rebuild(template), *nodes)

    def _invoke(self, op: Op, func: Any) -> fx.Node:
        args, kwargs = fx.node.map_aggregate((tuple(op.args), op.kwargs or {}), self._argument)
        note = op.outputs[0].note if op.outputs and not op.several else None
        name = note.name if note else ""
        if isinstance(func, BoundModule):
            site, path = op.scope.site, self._paths.of_site(op.scope.site)
            has_own_path = _is_free(path) and site is not None and site.tree.find(func.module) is site
            if not has_own_path:
                path = self._register("module", func.module)
            self.attributes[path] = func.module
            return self._add("call_module", path, args, kwargs, name)
        if isinstance(func, runtime.Step):
            return self._add("call_module", self._register(op.spec.name, func), args, kwargs, name)
        if op.spec.target.startswith("Tensor."):
            return self._call(setattr if op.targets else getattr, args[0], specs.property_name(func), *args[1:])
        if op.spec.opcode == "call_method":
            if op.spec.target in _OPERATORS:
                return self._add("call_function", _OPERATORS[op.spec.target], args, kwargs, name)
            return self._add("call_method", op.spec.target, args, kwargs, name)
        if op.spec.role != "opaque" and _has_a_name(func):
            return self._add("call_function", func, args, kwargs, name)
        apply = runtime.applier(func) if op.spec.role == "opaque" else func
        return self._add("call_module", self._register(op.spec.name, runtime.Opaque(apply)), args, kwargs, name)

    def _pieces(self, op: Op, node: fx.Node) -> None:
        paths = self._recorder.result_paths[op]
        if not self._recorder.dynamic.isdisjoint(op.outputs) and op.spec.role == "view":
            what = f"the number of pieces of {op.spec.name} {self._place(op)}"
            self._step(runtime.Expect(len(paths), what), self._call(len, node))
        for value, path in zip(op.outputs, paths, strict=True):
            self._nodes[value] = self._follow(node, path)

    def _follow(self, node: fx.Node, path: Path) -> fx.Node:
        for step in path:
            node = self._call(getattr if isinstance(step, Attribute) else operator.getitem, node, self._key(step))
        return node

    def _guard(self, op: Op, node: fx.Node) -> None:
        read = self._recorder.reads.of[op]
        if read.comparison is not None:
            compare, number, is_second = read.comparison
            node = self._call(compare, number, node) if is_second else self._call(compare, node, number)
        kind = "the condition" if isinstance(read.outcome, bool) else f"the value read by {op.spec.name}"
        self._step(runtime.Expect(read.outcome, f"{kind} {self._place(op)}"), node)

    def _switch(self, context: tuple[bool, dict[str, Any]]) -> None:
        """Enter an op's grad mode and autocast. Only what the model changed is set, so the caller's still apply."""
        if context == self._context:
            return
        if self._context != self._outer_context:
            self._call(runtime.leave_context)
        self._context = context
        if context == self._outer_context:
            return
        grad, autocast = context
        outer_grad, outer_autocast = self._outer_context
        devices = [device for device in outer_autocast | autocast if outer_autocast.get(device) != autocast.get(device)]
        changed = {device: autocast.get(device) for device in devices}
        self._call(runtime.enter_context, None if grad == outer_grad else grad, changed)

    def _argument(self, item: Any) -> Any:
        if isinstance(item, Value | Op):
            return self._node(item)
        if isinstance(item, Held) and (path := self._holders.get(id(item.item))):  # such as a Generator
            return self._follow(self._placeholders[path[0]], path[1:])
        if isinstance(item, Held):
            return self._step(runtime.Constant(item.item))
        return item

    def _key(self, step: Any) -> Any:
        if isinstance(step, str):
            return str(step)
        return step if type(step) is int else self._step(runtime.Constant(step))

    def _node(self, value: Value | Op) -> fx.Node:
        if value not in self._nodes:
            assert isinstance(value, Value)
            self._nodes[value] = self._outsider(value)
        return self._nodes[value]

    def _outsider(self, value: Value) -> fx.Node:
        values = self._recorder.values
        tensor = values.outside_tensors[value]
        if value in values.rewrapped and type(tensor) not in (Tensor, nn.Parameter):
            subclass = self._step(runtime.Constant(type(tensor)))
            return self._method("as_subclass", self._node(values.rewrapped[value]), subclass)
        if value in values.rewrapped:
            detached = self._method("detach", self._node(values.rewrapped[value]))
            return self._method("requires_grad_", detached, value.requires_grad)
        if value in values.first_contents:
            made = self._add("get_attr", self._register("constant", values.first_contents[value]), (), {})
            return self._method("clone", made)
        path, kind = self._paths.of_state(value)
        if _is_free(path) and kind != "constant" and self.attributes.setdefault(path, tensor) is tensor:
            return self._add("get_attr", path, (), {})
        return self._add("get_attr", self._register("constant", tensor), (), {})

    def _register(self, stem: str, item: Any) -> str:
        name = f"_{stem.lower()}_{len(self.attributes)}"
        self.attributes[name] = item
        return name

    def _step(self, step: nn.Module, *args: Any) -> fx.Node:
        return self._add("call_module", self._register(type(step).__name__, step), args, {})

    def _call(self, function: Any, *args: Any) -> fx.Node:
        return self._add("call_function", function, args, {})

    def _method(self, name: str, *args: Any) -> fx.Node:
        return self._add("call_method", name, args, {})

    def _add(self, opcode: str, target: Any, args: Any, kwargs: Any, name: str = "") -> fx.Node:
        node = self.graph.create_node(opcode, target, args, kwargs, name or None)
        node.meta.update(self._meta)
        return node

    def _module_stack(self, scope: Scope) -> dict[str, tuple[str, Any]]:
        sites = [outer.site for outer in scope.outwards() if outer.site is not None][::-1]
        paths = {self._paths.of_site(site): type(site.ref()) if site.ref() is not None else site.type for site in sites}
        return {path: (path, kind) for path, kind in paths.items() if path}

    def _stack_trace(self, op: Op) -> str:
        if op.graph_stack and not is_generated(op.graph_stack):
            frames = op.graph_stack
            files = [frame.file for frame in frames]
        else:
            lines = lines_of(self._recorder.tape, op)
            frames = self._sources.frames(lines[::-1])
            files = [code.co_filename for code, _ in lines]
        return "".join(
            f'  File "{file}", line {frame.line}, in {frame.function}\n    {frame.code}\n'
            for file, frame in zip(files, frames, strict=False)
        )

    def _place(self, op: Op) -> str:
        return spell_place(self._recorder.tape, op)


def template_of(result: Any) -> tuple[Any, list[Tensor]]:
    """A result with slots in the place of its tensors, and those tensors."""
    tensors: list[Tensor] = []

    def slot(tensor: Tensor) -> runtime.Slot:
        tensors.append(tensor)
        return runtime.Slot(len(tensors) - 1)

    template = replace(result, Tensor, slot) if find_tensors(result) else result
    return template, tensors


def _is_free(path: str) -> bool:
    """Whether a GraphModule can hold an attribute at this path, where it has a `graph` and a `code` of its own."""
    first = path.partition(".")[0]
    return bool(path) and first != "meta" and not hasattr(fx.GraphModule, first)


def _is_parameter_name(name: str) -> bool:
    return name.isidentifier() and not keyword.iskeyword(name) and name != "self"


def _has_a_name(func: Any) -> bool:
    """Whether generated code can reach the function through its module."""
    module = sys.modules.get(getattr(func, "__module__", None) or "torch")
    return specs.is_operator(func) or getattr(module, getattr(func, "__name__", ""), None) is func
