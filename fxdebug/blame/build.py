"""Turning a tape into a report's nodes. None of this runs on a healthy call."""

import dataclasses
import json
import re
from collections.abc import Iterable
from typing import Any

from fxdebug import compat
from fxdebug.blame.blame import Blame, Culprit, Gradients
from fxdebug.blame.ranges import ranges_of
from fxdebug.blame.relevance import relevant_ops
from fxdebug.blame.variables import variable_names
from fxdebug.capture import specs
from fxdebug.capture.module_paths import Paths
from fxdebug.capture.nonfinite.taint import Tracker
from fxdebug.capture.source import Sources
from fxdebug.capture.stacks import is_own_script, is_users
from fxdebug.capture.tape import OUTSIDE, Note, Op, RawStack, Scope, Subgraph, Taint, Tape, Value
from fxdebug.capture.values import Unheld
from fxdebug.schema import facts
from fxdebug.schema.circumstances import Circumstances
from fxdebug.schema.data import Failure, Flag, Frame, Mistake, Node, Run, TensorInfo
from fxdebug.schema.wording import dtype_name, is_generated
from fxdebug.tensors.containers import spell
from fxdebug.tensors.reading import known_sizes

Within = tuple[Subgraph, ...]

_MAX_RELATED = 5
_NO_NOTE = Note()
_ORDINARY = ("Tensor", "Parameter", "FakeTensor")  # the last stands in for any in a replay on meta tensors


class Builder:
    def __init__(self, tape: Tape, blame: Blame | None, gradients: Gradients, model_names: dict[int, str]) -> None:
        """Choose the ops that the report shows. `model_names` are as `Paths` takes them."""
        self.tape = tape
        self.nodes: dict[str, Node] = {}
        self.names: dict[Culprit, str] = {}
        self.ops = relevant_ops(tape, blame)
        culprit = None if blame is None or blame.red is None else self._maker(blame.red)
        self.paths = Paths(tape, self.ops, culprit, model_names)
        self._blame = blame
        self._sequel = blame.sequel if blame else []
        self.sources = Sources()
        self._gradients = gradients
        self._variables = variable_names(tape, self.sources)
        self._tracker = Tracker(tape, saves_calls=False)
        self._scope_frames: dict[Scope, tuple[Frame, ...]] = {tape.root: ()}
        self._infos: dict[tuple[Any, ...], TensorInfo] = {}
        self._counts: dict[str, int] = {}
        self._by_fx_name: dict[tuple[Within, str], str] = {}
        # A name that the user or a graph chose must not be used up by a node that comes earlier.
        values = [*tape.inputs, *tape.outsiders, *(value for op in tape.ops for value in op.outputs)]
        self._reserved = {value.fx_name or (value.note or _NO_NOTE).name for value in values}
        self._reserved |= {op.graph_node.name for op in tape.ops if op.graph_node}
        outermost = [op for op in tape.ops if not op.subgraphs]
        self._outer_names = {value.fx_name for op in outermost for value in op.outputs}
        self._outer_names |= {op.graph_node.name for op in outermost if op.graph_node}
        code = tape.signature[0] if tape.signature else None
        is_visible = code is not None and is_users(code.co_filename)
        self._caller = self.sources.frames(tape.caller)
        self._entry = (self.sources.definition(code),) if code and is_visible else self._caller

    def build(self, name: str) -> Run:
        """The tape as plain data, with the failure if there is one."""
        with compat.unobserved():
            self._add_all()
            failure = self._failure(self._blame) if self._blame else None
            ranges = ranges_of(self.tape, self.names, self._blame, self._gradients)
        nodes = tuple(self.nodes.values())
        modules = self.paths.modules({node.module for node in nodes})
        run = Run(name, failure, nodes, modules, ranges=ranges, circumstances=self._circumstances())
        return dataclasses.replace(run, mistake=self._mistake())

    def _mistake(self) -> Mistake | None:
        """The blame's, with each weight's node."""
        if self._blame is None or self._blame.mistake is None:
            return None
        nodes = {name: self.names[value] for name, value in self._blame.weights.items() if value in self.names}
        weights = [dataclasses.replace(one, node=nodes.get(one.name, "")) for one in self._blame.mistake.weights]
        return dataclasses.replace(self._blame.mistake, weights=tuple(weights))

    def _circumstances(self) -> Circumstances | None:
        """The blame's, with lists for tuples, so that a report equals its saved copy."""
        if self._blame is None or not self._blame.circumstances:
            return None
        return json.loads(json.dumps(self._blame.circumstances))

    def _add_all(self) -> None:
        used = {value for op in self.ops for value in op.inputs}
        for value in self.tape.inputs:
            if not value.state_path and (value in used or not self.tape.is_of_a_program):
                self._add_input(value)
        # A batch's labels stand with its inputs, though the loss is first to use them.
        for value in self.tape.outsiders:
            if value.samples is not None and value in used:
                self._add_outsider(value, "", self._stack(next(op for op in self.ops if value in op.inputs)))
        unrecorded = {subgraph.caller: op for op in self._sequel for subgraph in op.subgraphs}  # an iteration's
        for op in self.ops:
            if op in unrecorded and unrecorded[op] not in self.names:
                self._add_op(unrecorded[op])
            self._add_op(op)
        if self.tape.output is not None:
            for path, tensor in self.paths.unused_parameters():
                value = Value(tensor, OUTSIDE)
                value.is_parameter = True
                self._add_outsider(value, path.rpartition(".")[0], self._entry)
            self._add_op(self.tape.output)
        for op in self._sequel:
            if op not in self.names:
                self._add_op(op)

    def _failure(self, blame: Blame) -> Failure:
        red = None if blame.red is None else self._name(self._maker(blame.red))
        if red is not None and blame.facts:
            found: Any = {key: self._json(fact) for key, fact in blame.facts.items() if fact not in (None, [])}
            self.nodes[red] = dataclasses.replace(self.nodes[red], facts=self.nodes[red].facts | found)
        path = self._names([self._maker(blame.red), *blame.path] if blame.path and blame.red else [])
        related = [name for name in self._names(map(self._maker, blame.related)) if name != red]
        message = blame.message
        if blame.leaf is not None:
            leaf = self.nodes[self._name(blame.leaf)]
            message = blame.sentence(leaf.target if leaf.op == "get_attr" else leaf.label or leaf.name)
        return Failure(
            blame.kind, blame.phase, red, tuple(related[:_MAX_RELATED]), blame.error_type, message,
            hints=(),
            bad_values=blame.bad_values,
            path=path,
            candidates=self._names(map(self._maker, blame.candidates)),
            frames=self.sources.frames(blame.frames) or self._generated_line(blame),
            notes=(*blame.notes, *self.sources.notes()),
            received=blame.received,
        )  # fmt: skip

    def _generated_line(self, blame: Blame) -> tuple[Frame, ...]:
        """The red node's own line, where export has kept only that of the higher-order op around it."""
        red = None if blame.red is None else self._maker(blame.red)
        node = red.graph_node if isinstance(red, Op) and red.subgraphs else None
        return (node.line,) if node and node.line else ()

    def _maker(self, culprit: Culprit) -> Culprit:
        """The op itself, for one of its results."""
        return self.tape.ops[culprit.op] if isinstance(culprit, Value) and culprit.op != OUTSIDE else culprit

    def _name(self, culprit: Culprit) -> str:
        if culprit not in self.names and isinstance(culprit, Value):
            self._add_outsider(culprit, "", self._entry)
        return self.names[culprit]

    def _names(self, culprits: Iterable[Culprit]) -> tuple[str, ...]:
        return tuple(dict.fromkeys(map(self._name, culprits)))

    def _claim(self, chosen: str, fallback: str) -> str:
        """A name that no node has yet."""
        if chosen and chosen not in self.nodes:
            return chosen
        base = chosen or re.sub(r"\W+", "_", fallback).strip("_") or "node"
        while True:
            count = self._counts[base] = self._counts.get(base, -1) + 1
            name = f"{base}_{count}" if count else base
            if name not in self.nodes and name not in self._reserved:
                return name

    def _add(
        self, value: Value | None, fallback: str, fx_name: str = "", label: str = "", within: Within = (), **fields: Any
    ) -> str:
        note = (value.note if value else None) or _NO_NOTE
        if value is not None:
            fx_name = fx_name or value.fx_name
            label = note.name or value.variable or label or self._variables.get(value, "")
            if value.op == OUTSIDE and value.graph_stack:
                fields["stack"] = self._caller + value.graph_stack
            fields["outputs"] = (self._info(value),)
            fields["gradients"] = self._gradient_infos((value,))
            if (kind := _subclass_of(value)) is not None:
                fields["facts"] = fields.get("facts", {}) | {"tensor_type": kind}
            fields["kept"] = value.kept or (value.op != OUTSIDE and value.ref() is not None)
        if within and fx_name and (fx_name in self._outer_names or fx_name in self.nodes):
            name, label = self._claim("", fx_name), label or fx_name  # each subgraph has names of its own
        else:
            name = self._claim(fx_name or note.name, label or fallback)
        self.nodes[name] = Node(name, label=label, description=note.description, attributes=note.attributes, **fields)
        if value is not None:
            self.names[value] = name
        if fx_name:
            self._by_fx_name[within, fx_name] = name
        return name

    def _add_input(self, value: Value) -> None:
        assert value.path is not None
        label = value.fx_name or self.tape.parameter_name(value.path[0]) + spell(value.path[1:])
        self._read(value)
        fields: dict[str, Any] = {"op": "placeholder", "kind": "input", "module": self.tape.prefix, "inputs": ()}
        self._add(value, label, label=label, target=label, stack=self._entry, **fields)

    def _add_outsider(self, value: Value, module: str, stack: tuple[Frame, ...]) -> None:
        if value.same_as is not None:
            self.names[value] = self._name(value.same_as)
            return
        path, kind = self.paths.of_state(value)
        self._read(value)
        module = path.rpartition(".")[0] if path else module
        target = path or ("parameter" if value.is_parameter else "tensor")
        if value.samples is not None and not path:
            self._add_batch(value, value.variable or f"batch{spell(value.samples.path)}", stack)
            return
        self._variables.pop(value, None)  # a module that returns its parameter doesn't rename it
        self._add(value, target, op="get_attr", target=target, kind=kind, module=module, inputs=(), stack=stack)

    def _add_batch(self, value: Value, label: str, stack: tuple[Frame, ...]) -> None:
        fields: dict[str, Any] = {"op": "placeholder", "kind": "input", "module": "", "inputs": ()}
        self._add(value, label, label=label, target=label, stack=stack, **fields)

    def _add_op(self, op: Op) -> None:
        is_output = op is self.tape.output
        module = self.tape.prefix if is_output else self.paths.of_op(op)
        stack = self._entry if is_output else self._stack(op)
        for value in op.inputs:
            if value not in self.names:
                self._add_outsider(value, module, stack)
        inputs = [self.names[value] for value in op.inputs]
        if op.spec is specs.BACKWARD and self.tape.output is not None:
            inputs.insert(0, self.names[self.tape.output])
        spec, node = op.spec, op.graph_node
        if node is not None:
            others = filter(None, (self._by_fx_name.get((op.subgraphs, name)) for name in node.inputs))
            inputs += [name for name in others if not op.inputs or self.nodes[name].kind == "number"]
        self.names[op] = self._add(
            op.outputs[0] if op.outputs and not op.several else None,
            spec.name,
            node.name if node else "",
            spec.target if spec.is_update else "",
            op.subgraphs,
            op=node.opcode if node else spec.opcode,
            target=node.target if node else spec.target,
            module=module,
            inputs=tuple(inputs),
            stack=stack,
            outputs=tuple(map(self._info, op.outputs)) if op.several else (),
            gradients=self._gradient_infos(op.outputs) if op.several else (),
            kind="read" if spec.kind == "op" and op.several and not op.outputs else spec.kind,
            function=spec.name,
            inplace=bool(op.targets),
            ran=op.ran,
            args=tuple(map(self._json, op.args)),
            kwargs={key: self._json(item) for key, item in (op.kwargs or {}).items()},
            facts=op.facts or {},
        )
        fields = {"op": "call_function", "target": "operator.getitem", "kind": "piece", "function": "getitem"}
        for index, value in enumerate(op.outputs if op.several else ()):
            inside = {"module": module, "inputs": (self.names[op],), "stack": stack, "piece": index}
            self._add(value, f"{self.names[op]}_piece_{index}", within=op.subgraphs, **fields, **inside)  # type: ignore[arg-type]

    def _read(self, value: Value) -> None:
        if self.tape.readable:
            self._tracker.resolve(value)

    def _stack(self, op: Op) -> tuple[Frame, ...]:
        stack = op.stack
        is_cut_already = op in self._sequel or (op.spec.kind == "marker" and not self.tape.is_of_a_program)
        if op.scope is self.tape.root and not is_cut_already:
            stack = self._inside_the_block(stack)
        own = self.sources.frames(stack)
        around, remembered = self._frames_of(op.scope), op.graph_stack or ()
        if op.subgraphs and op.graph_node is not None:  # the live frames are those around the higher-order op
            around, own = around + own, ()
        if is_generated(remembered) and not around:
            around = self._caller
        return around + remembered + own or self._caller

    def _frames_of(self, scope: Scope) -> tuple[Frame, ...]:
        if scope not in self._scope_frames:
            assert scope.parent is not None
            stack = self._inside_the_block(scope.stack) if scope.parent is self.tape.root else scope.stack
            self._scope_frames[scope] = self._frames_of(scope.parent) + self.sources.frames(stack)
        return self._scope_frames[scope]

    def _inside_the_block(self, stack: RawStack) -> RawStack:
        """A top-level stack without the frames around the block, or those of what started the program."""
        stack = stack[: len(stack) - self.tape.outer_frames]
        own = [at for at, (code, _) in enumerate(stack) if is_own_script(code.co_filename)]
        return stack[: own[-1] + 1] if own and self.tape.is_of_a_program else stack

    def _info(self, value: Value) -> TensorInfo:
        flag = value.taint.bounds.flag if isinstance(value.taint, Taint) else None
        return self._shared_info(value, flag, value.requires_grad)

    def _shared_info(self, value: Value, flag: Flag | None, requires_grad: bool) -> TensorInfo:
        shape = known_sizes(value.shape)
        key = (shape, value.dtype, value.device, flag, requires_grad)
        if key not in self._infos:
            dtype = dtype_name(value.dtype)
            self._infos[key] = TensorInfo(shape, dtype, str(value.device), flag, requires_grad)
        return self._infos[key]

    def _gradient_infos(self, values: tuple[Value, ...]) -> tuple[TensorInfo | None, ...]:
        known = self._gradients
        if not known or not any(value in known for value in values):
            return ()
        flags = {value: bounds.flag for value in values if (bounds := known.get(value)) is not None}
        return tuple(self._shared_info(v, flags.get(v), False) if v in known else None for v in values)

    def _json(self, item: Any) -> facts.Argument:
        return facts.encode(item, self._describe)

    def _describe(self, item: Any) -> facts.Argument:
        if isinstance(item, Value | Op):
            return facts.as_node(self._name(item))
        if isinstance(item, Scope):
            return facts.as_module(self.paths.of_site(item.site))
        return facts.as_text(item.type_name if isinstance(item, Unheld) else str(item))


def _subclass_of(value: Value) -> str | None:
    """The name of its tensor's class, if it is still alive and of no ordinary one."""
    tensor = value.ref()
    return None if tensor is None or type(tensor).__name__ in _ORDINARY else type(tensor).__name__
