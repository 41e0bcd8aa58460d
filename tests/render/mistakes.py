"""Reports of mistakes, built by hand."""

import random
from dataclasses import replace

from fxdebug.schema.data import Failure, History, Mistake, Part, Verdict, Weight
from tests.render.builder import Builder, tower

CAUSE, TRY = "detach cuts body off from the loss", "remove the detach"


def flat_history(steps=150, **series):
    noise = random.Random(0)
    loss = tuple(2.3 + noise.uniform(-0.1, 0.1) for _ in range(steps))
    return History(tuple(range(1, steps + 1)), {"loss": loss, "lr": (0.001,) * steps, **series}, None)


def as_mistake(run, red, states):
    """`states` gives each weight's state by its path."""
    parameters = [node for node in run.nodes if node.kind == "parameter"]
    weights = tuple(Weight(node.target, states(node.target), node.name, 2.0) for node in parameters)
    return replace(
        run,
        failure=Failure("mistake", "forward", red, (), "Mistake", CAUSE, (TRY,)),
        mistake=Mistake("no-gradient", "is not learning", weights),
        verdict=Verdict("", CAUSE, advice=TRY),
        history=flat_history(),
        training_step=150,
    )


def detached(red="detach", **states):
    """A body that is cut off, beside a side branch and before a head that learn."""
    net = Builder()
    x = net.input()
    features = net.add("detach", net.add("relu", net.linear(x, "body")))
    hidden = net.add("add", features, net.linear(x, "side"))
    net.module("head", "Linear")
    logits = net.add("linear", hidden, net.parameter("head.weight"), net.parameter("head.bias"), module="head")
    loss = net.add("mean", logits, shape=())
    step = net.add("step", "body_weight", "side_weight", "head_weight", target="Adam.step", shape=None)
    run = net.run(parts=(Part("loss", (loss,)), Part("update", (step,))))
    states = {"body_weight": "cut_off", **states}
    return as_mistake(run, red, lambda path: states.get(path.replace(".", "_"), "learning"))


def half_frozen(layers=12):
    """A tower with no red node, in which each block has a frozen weight and a stuck one."""
    return as_mistake(tower(layers), None, lambda path: "stuck" if ".up." in path else "frozen")


def with_weights(run, weights):
    return replace(run, mistake=replace(run.mistake, weights=tuple(weights)))
