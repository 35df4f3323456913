"""The paper's networks, with the layers and initial weights that its authors' programs use."""

from collections.abc import Sequence
from itertools import pairwise

from torch import nn

from ...workloads import models


def mlp(widths: Sequence[int], activation: type[nn.Module]) -> nn.Sequential:
    """`widths` runs from the inputs to the outputs."""
    layers: list[nn.Module] = []
    for inputs, outputs in pairwise(widths):
        layers += [nn.Linear(inputs, outputs), activation()]
    return nn.Sequential(*layers[:-1])


def regressor(widths: Sequence[int]) -> nn.Sequential:
    model = mlp(widths, nn.Tanh)
    for layer in model[::2]:
        nn.init.xavier_normal_(layer.weight)
        nn.init.normal_(layer.bias)
    return model


def lenet() -> nn.Sequential:
    """LeNet-5 with sigmoids and average pooling."""
    return _xavier(
        nn.Sequential(
            *(nn.Conv2d(1, 6, 5, padding=2), nn.Sigmoid(), nn.AvgPool2d(2)),
            *(nn.Conv2d(6, 16, 5), nn.Sigmoid(), nn.AvgPool2d(2), nn.Flatten()),
            *mlp((400, 120, 84, 10), nn.Sigmoid),
        )
    )


def resnet9(small: bool) -> nn.Sequential:
    """For grey images. Batch norm uses each batch's own statistics, in eval mode too."""
    model = models.resnet((1, 1, 1, 1), False, 10, small)
    model[0][0] = nn.Conv2d(1, model[0][0].out_channels, 3, padding=1, bias=False)
    for block in list(model.modules()):
        for name, layer in block.named_children():
            if isinstance(layer, nn.BatchNorm2d):
                setattr(block, name, nn.BatchNorm2d(layer.num_features, track_running_stats=False))
    return _xavier(model)


def _xavier(model: nn.Sequential) -> nn.Sequential:
    for layer in model.modules():
        if isinstance(layer, nn.Linear | nn.Conv2d):
            nn.init.xavier_uniform_(layer.weight)
    return model
