"""What is shown of a mistake: its weights' states, and the part of the graph that the gradient doesn't reach."""

from collections import Counter
from collections.abc import Iterable

from fxdebug.schema.data import Lint, Node, Run, Weight, WeightState
from fxdebug.schema.wording import is_stored

WORDS: dict[WeightState, str] = {
    "learning": "learning",
    "frozen": "frozen",
    "cut_off": "cut off",
    "outside": "outside the optimiser",
    "stuck": "stuck",
    "unused": "unused",
}
AT_THE_CUT, BEHIND_THE_CUT = "the gradient stops here", "no gradient"
BY_URGENCY: tuple[WeightState, ...] = ("cut_off", "outside", "stuck", "unused", "learning", "frozen")

_WITH_A_GRADIENT = ("learning", "outside", "stuck")


def is_a_mistake(run: Run) -> bool:
    """Whether the failure raised nothing, and only spoils the training."""
    return run.failure is not None and run.failure.kind == "mistake"


def shown_lints(run: Run) -> tuple[Lint, ...]:
    """The lints to show. Beside a mistake they would say its cause again, once for each weight."""
    return () if is_a_mistake(run) else run.lints


def weights_of(run: Run) -> tuple[Weight, ...]:
    return run.mistake.weights if run.mistake else ()


def states_by_node(run: Run) -> dict[str, WeightState]:
    return {weight.node: weight.state for weight in weights_of(run) if weight.node}


def counts(states: Iterable[WeightState]) -> dict[WeightState, str]:
    """For each state that occurs, a phrase such as `4 cut off`."""
    found = Counter(states)
    return {state: f"{found[state]:,} {word}" for state, word in WORDS.items() if found[state]}


def tally(run: Run) -> str:
    """`2 learning, 4 cut off`, or nothing."""
    return ", ".join(counts(weight.state for weight in weights_of(run)).values())


def behind_the_cut(run: Run) -> set[str]:
    """The nodes whose only way to the loss is through the red one, if their weights show that it stops the gradient."""
    states = states_by_node(run)
    if run.failure is None or run.failure.node is None or "cut_off" not in states.values():
        return set()
    behind = _feeding_only(run.nodes, run.failure.node)
    found = {states[name] for name in behind if name in states}
    has_ops = any(node.name in behind and not is_stored(node) for node in run.nodes)  # an update reads only weights
    if has_ops and "cut_off" in found and found.isdisjoint(_WITH_A_GRADIENT):
        return behind
    return set()


def _feeding_only(nodes: tuple[Node, ...], red: str) -> set[str]:
    """The red node's ancestors that have no way around it, and the dead ends that branch off them."""
    after = {red}
    for node in nodes:
        if not after.isdisjoint(node.inputs):
            after.add(node.name)
    before, around = {red}, after - {red}
    for node in reversed(nodes):
        if node.name in before:
            before.update(node.inputs)
        if node.name in around and node.name != red:
            around.update(node.inputs)
    behind = before - around - {red}
    computed = behind - {node.name for node in nodes if is_stored(node)}
    for node in nodes:
        if node.name not in around and node.name != red and not computed.isdisjoint(node.inputs):
            computed.add(node.name)
    return behind | computed
