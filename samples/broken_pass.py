"""Three fx passes for inference. The second forgets an argument, and the graph still runs.

fxdebug passes samples/broken_pass.py:Block samples/broken_pass.py:PASSES --input 'f32[4,16]'
"""

import operator

import torch
from torch import fx, nn


class Block(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.norm, self.drop = nn.LayerNorm(16), nn.Identity()
        self.up, self.down = nn.Linear(16, 64), nn.Linear(64, 16)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        hidden = self.drop(torch.relu(self.up(self.norm(x))))
        return torch.add(x, self.down(hidden), alpha=0.5).tanh()


def remove_identities(module: fx.GraphModule) -> None:
    for node in module.graph.find_nodes(op="call_module"):
        if isinstance(module.get_submodule(node.target), nn.Identity):
            node.replace_all_uses_with(node.args[0])
            module.graph.erase_node(node)
    module.recompile()


def lower_add(module: fx.GraphModule) -> None:
    for node in module.graph.find_nodes(op="call_function", target=torch.add):
        with module.graph.inserting_after(node):
            lowered = module.graph.call_function(operator.add, node.args)
        node.replace_all_uses_with(lowered)
        module.graph.erase_node(node)
    module.recompile()


def relu_as_clamp(module: fx.GraphModule) -> None:
    for node in module.graph.find_nodes(op="call_function", target=torch.relu):
        node.target, node.kwargs = torch.clamp, {"min": 0}
    module.recompile()


PASSES = [remove_identities, lower_add, relu_as_clamp]
