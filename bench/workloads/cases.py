"""What is measured: each case's model, batches and settings."""

from dataclasses import dataclass, replace
from typing import Any, Literal

import torch
from torch import Tensor, nn

from . import models, reviews
from .baseline import Inputs

SEED, PRIOR_STD, MOMENTUM = 0, 0.01, 0.9

_NAMES = {
    "gpt2": "GPT-2",
    "resnet18": "ResNet-18",
    "resnet50": "ResNet-50",
    "lenet": "LeNet-5",
    "mlp": "MLP",
    "toy": "Cubic",
    "head": "Head",
}
#: How many times shorter a smoke test's texts are.
_SHORTER = 32

Batch = tuple[Inputs, Tensor | None]


@dataclass(frozen=True)
class Case:
    """One benchmark: a model, `count` batches, and the job on them that `kind` names.

    A job has a size. For "step" (one epoch of SGD) and "predict" that is its batches, and for "fit"
    its epochs. Each side runs the whole job and one of size `short`, `repeats` times; the rivals in
    `slow` run the two `slow_sizes` instead. Without `tokens`, GPT-2's texts have IMDB's lengths,
    padded to a multiple of `pad_to`. Without `lr`, fastlin finds one beforehand. With `twin`, a
    slow case on a CPU may be warmed up on a tiny model.
    """

    name: str
    architecture: str
    outputs: int
    batch: int
    count: int
    short: int
    kind: Literal["step", "predict", "fit"] = "step"
    repeats: int = 1
    slow: tuple[str, ...] = ()
    slow_sizes: tuple[int, int] = (1, 2)
    tokens: int | None = None
    pad_to: int = 1
    params: str = "all"
    epochs: int = 1
    samples: int = 10
    dtype: str = "float32"
    prior_std: float = PRIOR_STD
    lr: float | None = None
    small: bool = False
    twin: bool = True

    @property
    def task(self) -> str:
        return "regression" if self.architecture in ("mlp", "toy") else "classification"

    @property
    def size(self) -> int:
        return self.epochs if self.kind == "fit" else self.count

    @property
    def lengths_vary(self) -> bool:
        return self.architecture == "gpt2" and self.tokens is None

    def sizes(self, side: str) -> tuple[int, int]:
        """The sizes of the two jobs that fastlin, or the rival `side`, is timed on."""
        return self.slow_sizes if side in self.slow else (self.short, self.size)

    @property
    def title(self) -> str:
        """The case's name in tables."""
        head = self.architecture == "gpt2" and self.params == "last_layer"
        parts = [
            _NAMES[self.architecture] + " head" * head + " prediction" * (self.kind == "predict")
        ]
        if self.architecture.startswith(("resnet", "head")):
            parts.append(f"{self.outputs:,} classes")
        if self.lengths_vary:
            parts.append("IMDB" + f" padded to {self.pad_to}" * (self.pad_to > 1))
        parts += [f"T = {self.samples}"] * (self.samples != 10)
        return ", ".join(parts + [self.dtype] * (self.dtype != "float32"))

    def shrunk(self) -> "Case":
        """The same case on a tiny model and little data."""
        return replace(
            self,
            small=True,
            batch=min(self.batch, 4),
            count=min(self.count, 3),
            short=min(self.short, 1 if self.kind == "fit" else 2),
            repeats=1,
            slow_sizes=(1, 2),
            tokens=self.tokens and max(2, self.tokens // _SHORTER),
            pad_to=max(1, self.pad_to // 8),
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

    def batches(self, model: Any) -> list[Batch]:
        """Distinct batches on the model's device, the same at every call."""
        generator = torch.Generator().manual_seed(SEED)
        device = next(model.parameters()).device
        numbers = range(self.count)
        if self.architecture == "gpt2":
            texts = (self._text(n, model.config.pad_token_id, generator) for n in numbers)
            return [({name: x.to(device) for name, x in text.items()}, None) for text in texts]

        def draw(*shape: int) -> Tensor:
            return torch.randn(self.batch, *shape, generator=generator).to(device)

        if self.architecture == "toy":  # half in [-4, -2] and half in [2, 4], all in one batch
            x = 2 + 2 * torch.rand(self.batch, 1, generator=generator).to(device)
            x[::2] *= -1
            return [(x, x**3 + 3 * draw(1))]
        if self.architecture == "mlp":
            return [(draw(9), draw(1)) for _ in numbers]
        if self.architecture == "head":
            # Positive, as after a ReLU. Centred features would let a fit drive every offset to
            # zero, where a wrong program agrees with a right one.
            return [(draw(model.in_features).abs(), None) for _ in numbers]
        image = (1, 28, 28) if self.architecture == "lenet" else (3, 32, 32)
        return [(draw(*image), None) for _ in numbers]

    def _text(self, number: int, pad: int, generator: torch.Generator) -> dict[str, Tensor]:
        if self.tokens:
            return {"input_ids": torch.randint(pad, (self.batch, self.tokens), generator=generator)}
        lengths = reviews.imdb_lengths(number, self.batch)
        lengths = [2 + n // _SHORTER for n in lengths] if self.small else lengths
        return reviews.padded(lengths, self.pad_to, pad, generator)


_BOTH = "usual", "expert"
_GPT2 = Case("gpt2-full", "gpt2", 2, 4, 8, 2, tokens=256, slow=("usual",))
_RESNET = Case("resnet18-10", "resnet18", 10, 32, 6, 2, slow=_BOTH)
_LAST = Case("gpt2-last", "gpt2", 2, 4, 8, 1, "fit", tokens=128, params="last_layer", epochs=10)
_CPU = [
    _GPT2,
    Case("mlp", "mlp", 1, 200, 192, 64, repeats=3),
    Case("lenet", "lenet", 10, 152, 32, 8, repeats=3, slow=("expert",), slow_sizes=(2, 8)),
    _RESNET,
    replace(_RESNET, name="resnet18-100", outputs=100),
    replace(_GPT2, name="gpt2-predict", kind="predict", count=4),
    _LAST,
    Case("toy", "toy", 1, 20, 1, 50, "fit", epochs=5000, prior_std=1.0, lr=1e-3),
    Case("features", "head", 1000, 250, 32, 1, "fit", params="last_layer", epochs=3),
]

_IMDB = Case("imdb", "gpt2", 2, 4, 80, 16, slow=_BOTH, slow_sizes=(8, 16))
# In the short job too, its commoner shapes come often enough to be captured as CUDA graphs.
_IMDB_64 = replace(_IMDB, name="imdb-64", pad_to=64, count=384, short=192)
_RESNET50 = Case("resnet50-10", "resnet50", 10, 32, 64, 24, slow=_BOTH, slow_sizes=(2, 6))
_FIRST = [
    _IMDB,
    replace(_GPT2, name="gpt2-256", count=128, short=32, slow=_BOTH, slow_sizes=(2, 8)),
    replace(_IMDB, name="imdb-predict", kind="predict"),
    _IMDB_64,
    _RESNET50,
]
_GPU = [
    *_FIRST,
    *(replace(case, name=f"{case.name}-bfloat16", dtype="bfloat16") for case in _FIRST),
    replace(_RESNET50, name="resnet50-100", outputs=100, slow_sizes=(1, 2)),
    replace(_LAST, name="imdb-last", tokens=None, count=32),
    replace(_RESNET50, name="resnet50-10-t100", samples=100, count=12, short=6),
]

#: Each suite's cases, the most important first, since a time budget drops the last ones.
SUITES = {"cpu": _CPU, "gpu": _GPU}
CASES = {case.name: case for case in _CPU + _GPU}
