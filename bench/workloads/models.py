"""The benchmarked architectures, with random weights. `small` shrinks one for a smoke test."""

from collections.abc import Sequence
from itertools import pairwise

from torch import Tensor, nn


def perceptron(*widths: int, activation: type[nn.Module] = nn.ReLU) -> nn.Sequential:
    """An MLP in eval mode, with `widths` from the input's to the output's."""
    layers = [layer for pair in pairwise(widths) for layer in (nn.Linear(*pair), activation())]
    return nn.Sequential(*layers[:-1]).eval()


def mlp() -> nn.Module:
    return perceptron(9, 150, 200, 150, 1, activation=nn.Tanh)


def toy() -> nn.Module:
    """The network of the paper's cubic regression."""
    return nn.Sequential(nn.Linear(1, 50), nn.SiLU(), nn.Linear(50, 1))


def head(classes: int, small: bool) -> nn.Module:
    """A last layer with no backbone: its inputs are the features."""
    return nn.Linear(32 if small else 2048, classes)


def lenet(classes: int) -> nn.Module:
    """LeNet-5, for 28 x 28 grey images."""
    return nn.Sequential(
        *(nn.Conv2d(1, 6, 5, padding=2), nn.ReLU(), nn.MaxPool2d(2)),
        *(nn.Conv2d(6, 16, 5), nn.ReLU(), nn.MaxPool2d(2), nn.Flatten()),
        *(nn.Linear(400, 120), nn.ReLU()),
        *(nn.Linear(120, 84), nn.ReLU()),
        nn.Linear(84, classes),
    )


def _convolution(inputs: int, outputs: int, size: int, stride: int = 1) -> nn.Module:
    return nn.Sequential(
        nn.Conv2d(inputs, outputs, size, stride, size // 2, bias=False), nn.BatchNorm2d(outputs)
    )


class _Residual(nn.Module):
    def __init__(self, inputs: int, width: int, stride: int, bottleneck: bool) -> None:
        super().__init__()
        self.outputs = 4 * width if bottleneck else width
        if bottleneck:
            self.branch = nn.Sequential(
                *(_convolution(inputs, width, 1), nn.ReLU()),
                *(_convolution(width, width, 3, stride), nn.ReLU()),
                _convolution(width, self.outputs, 1),
            )
        else:
            self.branch = nn.Sequential(
                _convolution(inputs, width, 3, stride), nn.ReLU(), _convolution(width, width, 3)
            )
        same = stride == 1 and inputs == self.outputs
        self.shortcut = nn.Identity() if same else _convolution(inputs, self.outputs, 1, stride)

    def forward(self, x: Tensor) -> Tensor:
        return nn.functional.relu(self.branch(x) + self.shortcut(x))


def resnet(
    stages: Sequence[int], bottleneck: bool, classes: int, small: bool, base: int = 64
) -> nn.Module:
    """A ResNet in its CIFAR form: a 3 x 3 stem with no stride and no pooling."""
    stages, base = ((1, 1), 4) if small else (stages, base)
    layers, channels = [_convolution(3, base, 3), nn.ReLU()], base
    for stage, count in enumerate(stages):
        for i in range(count):
            block = _Residual(channels, base << stage, 2 if stage and not i else 1, bottleneck)
            layers.append(block)
            channels = block.outputs
    head = nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(channels, classes)
    return nn.Sequential(*layers, *head)


def gpt2(classes: int | None, small: bool) -> nn.Module:
    """GPT-2 124M as a classifier, or without `classes` a language model. Its last token pads."""
    from transformers import GPT2Config, GPT2ForSequenceClassification, GPT2LMHeadModel

    config = GPT2Config()
    if small:
        config.update({"n_layer": 2, "n_embd": 32, "n_head": 2, "n_positions": 64})
        config.vocab_size = 101
    config.pad_token_id = config.bos_token_id = config.eos_token_id = config.vocab_size - 1
    config.num_labels = classes or config.num_labels
    model: nn.Module = (GPT2ForSequenceClassification if classes else GPT2LMHeadModel)(config)
    return model
