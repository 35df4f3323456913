"""What is measured: each case's model, batches and settings."""

from dataclasses import dataclass, replace
from typing import Any, Literal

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

_NAMES = {
    "gpt2": "GPT-2 124M",
    "resnet18": "ResNet-18",
    "resnet50": "ResNet-50",
    "lenet": "LeNet-5",
    "mlp": "MLP",
    "toy": "Cubic regression,",
    "head": "Linear head,",
}

Batch = tuple[Inputs, Tensor | None]


@dataclass(frozen=True)
class Case:
    """One benchmark: a model, its batches and what is timed, which `kind` names.

    A round is one batch of each shape. For "step", "projection" and "predict", one round warms up
    and `rounds` more are timed. For "fit" and "stream", `rounds` rounds are the data, and a whole
    fit of `epochs` epochs is timed. Without `lr`, fastlin finds the rate. `memory` is its budget,
    in bytes. `twin` names the same job in another dtype, with whose baseline this one is compared
    as well.
    """

    name: str
    architecture: str
    outputs: int
    batch: int
    rounds: int
    lengths: tuple[tuple[int, ...], ...] = ()
    params: str = "all"
    epochs: int = 1
    kind: Literal["step", "projection", "predict", "fit", "stream"] = "step"
    samples: int = 10
    dtype: str = "float32"
    prior_std: float = PRIOR_STD
    lr: float | None = None
    memory: int | None = None
    twin: str | None = None
    small: bool = False

    @property
    def task(self) -> str:
        return "regression" if self.architecture in ("mlp", "toy") else "classification"

    @property
    def timed(self) -> str:
        return {"projection": "step", "stream": "fit"}.get(self.kind, self.kind)

    @property
    def title(self) -> str:
        """The case's name in tables. It follows the settings, which options may change."""
        size = f"batch {self.batch}"
        if self.lengths:
            size = f"{self.batch} x {self.lengths[0][0]} tokens" if self.shapes == 1 else "reviews"
        fit = f"{self.epochs:,}-epoch fit"
        if self.architecture == "toy":
            parts = [f"{fit}, full batch"]
        elif self.kind == "stream":
            parts = [f"{fit}, {self.rounds * self.batch:,} features, {self.outputs:,} classes"]
        elif self.kind == "fit":
            parts = [f"last layer, {fit}, {self.rounds * self.shapes} batches of {size}"]
        else:
            work = {"step": "step", "projection": "Projection step", "predict": "prediction"}
            classes = [f"{self.outputs} classes"] * self.architecture.startswith("resnet")
            parts = [work[self.kind], *classes, size]
        parts += [f"T = {self.samples}"] * (self.samples != 10)
        parts += [self.dtype] * (self.dtype != "float32")
        return f"{_NAMES[self.architecture]} {', '.join(parts)}"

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
            samples=min(self.samples, 2),
        )

    def model(self, device: torch.device) -> nn.Module:
        torch.manual_seed(SEED)
        if self.architecture == "gpt2":
            model = models.gpt2(self.outputs, self.small)
        elif self.architecture == "resnet18":
            model = models.resnet((2, 2, 2, 2), False, self.outputs, self.small)
        elif self.architecture == "resnet50":
            model = models.resnet((3, 4, 6, 3), True, self.outputs, self.small)
        elif self.architecture == "head":
            model = models.head(self.outputs, self.small)
        elif self.architecture == "lenet":
            model = models.lenet(self.outputs)
        else:
            model = models.mlp() if self.architecture == "mlp" else models.toy()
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

        if self.architecture == "toy":  # half in [-4, -2] and half in [2, 4], all in one batch
            x = 2 + 2 * torch.rand(self.batch, 1, generator=generator).to(device)
            x[::2] *= -1
            return [(x, x**3 + 3 * draw(1))]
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
_GPT2_LAST = Case("gpt2-last", "gpt2", 2, 4, 8, ((128,) * 4,), "last_layer", 10, "fit")
_MLP = Case("mlp", "mlp", 1, 200, 300)
_LENET = Case("lenet", "lenet", 10, 152, 60)
_RESNET = Case("resnet18-10", "resnet18", 10, 32, 3)
_CPU = [
    _MLP,
    replace(_MLP, name="mlp-t1", samples=1),
    replace(_MLP, name="mlp-b1", batch=1),
    _LENET,
    replace(_LENET, name="lenet-t1", samples=1, rounds=100),
    replace(_LENET, name="lenet-b1", batch=1, rounds=300),
    _RESNET,
    replace(_RESNET, name="resnet18-10-t1", samples=1, rounds=6),
    replace(_RESNET, name="resnet18-10-b1", batch=1, rounds=24),
    replace(_RESNET, name="resnet18-100", outputs=100),
    Case("toy", "toy", 1, 20, 1, epochs=5000, kind="fit", prior_std=1.0, lr=1e-3),
    # The features take 819 MB, and the offsets and velocities 164 MB.
    Case("features", "head", 1000, 250, 400, (), "last_layer", 2, "stream", memory=500_000_000),
    _GPT2_LAST,
    _GPT2_FULL,
    replace(_GPT2_FULL, name="gpt2-bfloat16", dtype="bfloat16", twin=_GPT2_FULL.name),
    replace(_GPT2_FULL, name="gpt2-projection", kind="projection"),
    replace(_GPT2_FULL, name="gpt2-predict", kind="predict"),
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
