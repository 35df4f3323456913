"""What is measured: each case's model, batches and settings."""

from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn

from . import models
from .baseline import Inputs

SEED, PRIOR_STD, MOMENTUM = 0, 0.01, 0.9

#: GPT-2 token counts of 5,000 IMDB training reviews at the quantiles 1/32, 3/32, ..., 31/32. They
#: are grouped so that the longest of each batch follows the longest of four random reviews.
IMDB_LENGTHS = (
    (255, 67, 152, 210),
    (384, 109, 176, 288),
    (576, 140, 192, 330),
    (867, 163, 230, 458),
)

Batch = tuple[Inputs, Tensor | None]


@dataclass(frozen=True)
class Case:
    """A round is one batch of each shape.

    Over all parameters, one round warms up and `rounds` more are timed, in one epoch. Over the last
    layer, `rounds` rounds are the data, and a whole fit of `epochs` epochs is timed.
    """

    name: str
    architecture: str
    outputs: int
    batch: int
    rounds: int
    lengths: tuple[tuple[int, ...], ...] = ()
    params: str = "all"
    epochs: int = 1
    samples: int = 10
    dtype: str = "float32"
    small: bool = False

    @property
    def task(self) -> str:
        return "regression" if self.architecture == "mlp" else "classification"

    @property
    def shapes(self) -> int:
        """The number of batches in a round."""
        return max(1, len(self.lengths))

    def shrunk(self) -> "Case":
        """The same case on a tiny model and little data."""
        return replace(
            self,
            small=True,
            batch=min(self.batch, 4),
            rounds=2,
            lengths=tuple(tuple(2 + n // 32 for n in batch) for batch in self.lengths[:2]),
            epochs=min(self.epochs, 2),
            samples=2,
        )

    def model(self, device: torch.device) -> nn.Module:
        torch.manual_seed(SEED)
        if self.architecture == "gpt2":
            model = models.gpt2(self.outputs, self.small)
        elif self.architecture == "resnet18":
            model = models.resnet((2, 2, 2, 2), False, self.outputs, self.small)
        elif self.architecture == "resnet50":
            model = models.resnet((3, 4, 6, 3), True, self.outputs, self.small)
        else:
            model = models.mlp() if self.architecture == "mlp" else models.lenet(self.outputs)
        return model.to(device).eval()

    def batches(self, model: nn.Module) -> list[Batch]:
        """Distinct batches on the model's device, the same at every call."""
        generator = torch.Generator().manual_seed(SEED)
        device = next(model.parameters()).device
        rounds = self.rounds + (self.params == "all")
        if self.architecture == "gpt2":
            config: Any = model.config
            return [
                (_reviews(lengths, config.pad_token_id, generator, device), None)
                for lengths in self.lengths * rounds
            ]

        def draw(*shape: int) -> Tensor:
            return torch.randn(self.batch, *shape, generator=generator).to(device)

        if self.architecture == "mlp":
            return [(draw(9), draw(1)) for _ in range(rounds)]
        image = (1, 28, 28) if self.architecture == "lenet" else (3, 32, 32)
        return [(draw(*image), None) for _ in range(rounds)]


def _reviews(
    lengths: tuple[int, ...], pad: int, generator: torch.Generator, device: torch.device
) -> Inputs:
    """Random tokens, padded on the left to the longest of `lengths`."""
    longest = max(lengths)
    ids = torch.randint(pad, (len(lengths), longest), generator=generator).to(device)
    if min(lengths) == longest:
        return {"input_ids": ids}
    mask = (torch.arange(longest, 0, -1) <= torch.tensor(lengths)[:, None]).to(device)
    return {"input_ids": ids.masked_fill(~mask, pad), "attention_mask": mask.long()}


_GPT2_FULL = Case("gpt2-full", "gpt2", 2, 4, 2, ((256,) * 4,))
_GPT2_LAST = Case("gpt2-last", "gpt2", 2, 4, 32, ((128,) * 4,), "last_layer", 10)
_CPU = [
    Case("mlp", "mlp", 1, 200, 30),
    Case("lenet", "lenet", 10, 152, 10),
    Case("resnet18-10", "resnet18", 10, 32, 3),
    Case("resnet18-100", "resnet18", 100, 32, 3),
    _GPT2_LAST,
    _GPT2_FULL,
]

_GPU_MODELS = [
    replace(_GPT2_FULL, name="gpt2-256", rounds=5),
    replace(_GPT2_FULL, name="imdb-full", lengths=IMDB_LENGTHS),
    replace(_GPT2_LAST, name="imdb-last", lengths=IMDB_LENGTHS, rounds=8),
    Case("resnet50-10", "resnet50", 10, 32, 3),
    Case("resnet50-100", "resnet50", 100, 32, 3),
]
_GPU = [
    replace(case, name=f"{case.name}-t{samples}-{dtype}", samples=samples, dtype=dtype)
    for samples, cases in ((10, _GPU_MODELS), (100, _GPU_MODELS[1:]))
    for case in cases
    for dtype in ("float32", "bfloat16")
]

#: Each suite's cases in running order. A time budget drops the last ones first.
SUITES = {"cpu": _CPU, "gpu": _GPU}
CASES = {case.name: case for case in _CPU + _GPU}
