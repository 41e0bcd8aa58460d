"""Reports built by hand, in the form that the recorder gives them."""

from collections import Counter

from fxdebug.schema.data import Failure, Frame, ModuleInfo, Node, Operand, Run, TensorInfo


def tensor(*shape, flag=None):
    return TensorInfo(shape, "float32", "cpu", flag)


class Builder:
    def __init__(self, name="Net"):
        self.name, self.nodes, self.modules, self.counts = name, [], {}, Counter()

    def module(self, path, type, **fields):
        self.modules[path] = ModuleInfo(path, type, **fields)

    def add(self, function, *inputs, module="", shape=(2, 8), flag=None, **fields):
        number = self.counts[function]
        self.counts[function] += 1
        code = f"x = {function}(x)"
        defaults = {
            "name": f"{function}_{number}" if number else function,
            "op": "call_function",
            "target": f"torch.{function}",
            "stack": (Frame("net.py", len(self.nodes) % 90 + 10, "forward", code, (4, len(code))),),
            "outputs": () if shape is None else (tensor(*shape, flag=flag),),
            "function": function,
        }
        self.nodes.append(Node(module=module, inputs=inputs, **(defaults | fields)))
        return self.nodes[-1].name

    def input(self, name="x", **fields):
        return self.add(name, op="placeholder", kind="input", target=name, **fields)

    def parameter(self, path, shape=(8, 8), **fields):
        name, owner = path.replace(".", "_"), path.rpartition(".")[0]
        return self.add(name, op="get_attr", kind="parameter", target=path, module=owner, shape=shape, **fields)

    def linear(self, x, path, weight=(8, 8), **fields):
        self.module(path, "Linear")
        return self.add("linear", x, self.parameter(f"{path}.weight", weight), module=path, **fields)

    def output(self, *inputs, **fields):
        return self.add("output", *inputs, op="output", kind="output", target="output", **fields)

    def run(self, failure=None, **fields):
        return Run(self.name, failure, tuple(self.nodes), tuple(self.modules.values()), **fields)

    def raised(self, message="it broke", **fields):
        """The run, with its last node red."""
        defaults = {"node": self.nodes[-1].name, "related": (), "error_type": "RuntimeError", "hints": ()}
        return self.run(Failure("exception", "forward", message=message, **(defaults | fields)))


def classifier():
    net = Builder("Classifier")
    net.module("head", "Head")
    x = net.add("relu", net.input(shape=(8, 32, 7, 7)), shape=(8, 32, 7, 7))
    features = net.add("flatten", x, module="head", shape=(8, 1568), label="features")
    frame = Frame("net.py", 31, "forward", "return self.fc(features)", (7, 24))
    net.linear(features, "head.fc", weight=(10, 784), shape=None, stack=(frame,))
    return net.raised(
        "mat1 and mat2 shapes cannot be multiplied (8x1568 and 784x10)",
        related=(features,),
        hints=("head.fc expects 784 features and got 1568 = 32·7·7",),
        operands=(Operand("input", features, (1,)), Operand("weight", "head_fc_weight", (1,))),
    )


def tower(layers, *, raises_in=None, nan_in=None):
    """A stack of residual blocks that all read one mask."""
    net = Builder("Tower")
    net.module("layers", "ModuleList")
    x, mask = net.input(), net.input("mask")
    x, flag = net.linear(x, "embed"), None
    for number in range(layers):
        block = f"layers.{number}"
        net.module(block, "Block")
        net.module(f"{block}.mlp", "MLP")
        h = net.add("mul", net.add("contiguous", x, module=block, flag=flag), mask, module=block, flag=flag)
        h = net.linear(h, f"{block}.mlp.up", flag=flag)
        flag = "nan" if number == nan_in else flag
        h = net.add("log", h, module=f"{block}.mlp", flag=flag)
        if number == raises_in:
            net.linear(h, f"{block}.mlp.down", weight=(8, 9), shape=None)
            return net.raised()
        x = net.add("add", x, net.linear(h, f"{block}.mlp.down", flag=flag), module=block, flag=flag)
    net.output(net.linear(x, "head", flag=flag), flag=flag)
    path = tuple(node.name for node in net.nodes if node.outputs[0].flag)
    if not path:
        return net.run()
    return net.run(Failure("nonfinite", "forward", path[0], (), "NonFiniteError", "log made NaN", (), path=path))


def unrolled(steps):
    """A flat loop with no modules, and a failure after it."""
    net = Builder("Loop")
    x, h = net.input(), net.input("h")
    weight = net.parameter("weight")
    for _ in range(steps):
        h = net.add("tanh", net.add("add", net.add("matmul", h, weight), net.add("getitem", x)))
    net.add("view", h, shape=None)
    return net.raised()
