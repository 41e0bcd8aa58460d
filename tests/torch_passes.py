"""torch's own passes, and graphs of the small real models to run them on."""

import torch
from torch import fx, nn
from torch.fx.experimental import const_fold, optimization
from torch.fx.experimental.proxy_tensor import make_fx
from torch.fx.passes.split_module import split_module

import fxdebug
from tests import models


class Logits(nn.Module):
    """A model of transformers, with tensors for its inputs and its output."""

    def __init__(self, model, names):
        super().__init__()
        self.model, self.names = model, names

    def forward(self, *inputs):
        options = {"use_cache": False} if "input_ids" in self.names else {}
        return self.model(**dict(zip(self.names, inputs, strict=True)), **options).logits


def graph_of(name, way):
    """Return (graph, args). `way` is "export", "trace" or, for the ResNet, "symbolic_trace"."""
    model, _, kwargs = models.build(name)
    del kwargs["labels"]
    model, args = Logits(model, list(kwargs)).eval(), tuple(kwargs.values())
    for layer in model.modules():
        if isinstance(layer, nn.BatchNorm2d):  # a fresh one does next to nothing
            for tensor in (layer.running_mean, layer.running_var, layer.weight, layer.bias):
                nn.init.uniform_(tensor, 0.5, 1.5)
    if way == "symbolic_trace":
        return fx.symbolic_trace(_layers_of(model.model)), args
    return (torch.export.export(model, args) if way == "export" else fxdebug.trace(model, args)), args


def _layers_of(classifier):
    """The same ResNet without its checks of the input, which symbolic_trace can't follow."""
    net = classifier.resnet
    blocks = [block for stage in net.encoder.stages for block in stage.layers]
    return nn.Sequential(net.embedder.embedder, net.embedder.pooler, *blocks, net.pooler, classifier.classifier)


def fuse_conv_and_batch_norm(module):
    return optimization.fuse(module, no_trace=True)


def fold_constants(module):
    folded = const_fold.split_const_subgraphs(module)
    folded.run_folding()
    return folded


def split_in_three(module):
    places = {node: place for place, node in enumerate(module.graph.nodes)}
    return split_module(module, module, lambda node: 3 * places[node] // len(places), keep_original_order=True)


def decompose(module, args):
    return torch.export.export(module, args).run_decompositions()


def retrace_with_decompositions(module, args):
    """Unlike export, this follows a graph that reads a tensor's value, as the guards of `trace` do."""
    return make_fx(module, torch.export.default_decompositions().materialize(), _error_on_data_dependent_ops=False)(
        *args
    )


def eliminate_dead_code(module):
    module.graph.eliminate_dead_code()
    module.recompile()
