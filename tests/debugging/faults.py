"""Small stacks, and faults to plant in one layer of a model."""

from dataclasses import replace

import numpy as np
import torch
from torch import nn

import octavo
from octavo.model import contents_of


def stack(width=32, depth=4):
    torch.manual_seed(0)
    layers = [part for _ in range(depth) for part in (nn.Linear(width, width), nn.Tanh())]
    for layer in layers[::2]:
        nn.init.orthogonal_(layer.weight, 1.2)
    return nn.Sequential(*layers[:-1]).eval()


def batches(count=8, shape=(16, 32)):
    return list(torch.randn(count, *shape, generator=torch.Generator().manual_seed(1)))


@torch.no_grad()
def plant_outlier_weights(maker, reader, size=400.0):
    """Huge weights for an input channel that is always zero, so that only the quantized model changes."""
    maker.weight[3], maker.bias[3] = 0, 0
    reader.weight[:, 3] = size * reader.weight.std()


def with_scaled_constant(model, module, slot, factor):
    """The model with the stored scale of one cast multiplied."""
    graph = model.graph
    cast = next(node.casts[slot] for node in graph.nodes if node.origin.module == module and slot in node.casts)
    constants = {**graph.constants, cast.scale: graph.constants[cast.scale] * np.float32(factor)}
    return octavo.Model(
        contents_of(model).with_main(replace(contents_of(model).main, graph=replace(graph, constants=constants)))
    )


def float_layers(model):
    return [node.origin.module for node in model.graph.nodes_of("linear") if not node.casts]
