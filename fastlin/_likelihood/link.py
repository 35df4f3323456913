"""From logits to class probabilities, and from class labels to the logits that they belong to."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from .._data import Batch, check_targets
from .._runtime.errors import FastlinError

#: The most by which a soft label's probabilities may miss a sum of one.
_ROUNDED = 0.02
#: Logits are raised to this before their exponentials are summed, as underflow is slow on a CPU.
NEGLIGIBLE = -80.0


def probit(output: Tensor, variance: Tensor) -> Tensor:
    """The logit whose sigmoid approximates the mean sigmoid of a Gaussian one."""
    return output / (1 + math.pi / 8 * variance).sqrt()


def below_likeliest(output: Tensor, axis: int) -> tuple[Tensor, Tensor]:
    """Each logit less the largest, and the largest's place, which is given a very low value."""
    lowest = max(-1e30, torch.finfo(output.dtype).min)
    top, place = output.max(axis, keepdim=True)
    return (output - top).scatter_(axis, place, lowest).clamp_min_(lowest), place


def narrowed(
    gaps: Tensor, variance: Tensor, own: Tensor, axis: int
) -> tuple[Tensor, Tensor, Tensor]:
    """The steps of `Link.averaged`, for `gaps` from `below_likeliest`, whose variance is `own`.

    Returns the other classes' logits, the likeliest's, and the others' `logsumexp`. If all classes
    have the same variance, pass `own` as the `variance` too.
    """
    one = variance.new_ones(())  # quicker than Python's 1, which each call would convert
    spread = one.add(variance, alpha=math.pi / 8)
    others = torch.minimum(gaps * spread.rsqrt(), gaps.add(variance, alpha=0.5))
    second = others.amax(axis, keepdim=True)
    weights = (others - second).clamp_min_(NEGLIGIBLE).exp_()
    total = weights.sum(axis, keepdim=True)
    gap = (together := total.log().add_(second)).clamp_max(0)
    # The others' gaps have narrowed already, and the likeliest's deviation with them.
    felt = one / spread if own is variance else (weights / spread).sum(axis, keepdim=True) / total
    closer = gap * one.addcmul(own, felt, value=math.pi / 8).rsqrt()
    return others, gap - torch.minimum(closer, gap.add(own, alpha=0.5)), together


class Link(NamedTuple):
    """A softmax along `axis`, counted from the end; or if that is None, a sigmoid of each logit.

    Logits are first divided by the `temperature`.
    """

    axis: int | None
    temperature: float = 1.0
    #: Whether the classes' logits move together, so that mean probabilities must come from draws.
    drawn: bool = False

    @property
    def summaries(self) -> tuple[str, ...]:
        """The statistics of drawn logits, each named as the method that computes it."""
        return ("softmax_variance", "mutual_information", *["average"] * self.drawn)

    def tempered(self, logits: Tensor) -> Tensor:
        return logits if self.temperature == 1 else logits / self.temperature

    def probabilities(self, logits: Tensor) -> Tensor:
        logits = self.tempered(logits)
        return logits.sigmoid() if self.axis is None else logits.softmax(self.axis)

    def mean_probabilities(self, output: Tensor, variance: Tensor, real: Tensor | None) -> Tensor:
        """Approximate the mean `probabilities` of Gaussian logits, among the `real` classes."""
        logits = self.averaged(self.among(output, real), variance)
        if self.axis is None:
            return logits.sigmoid()
        odds = logits.exp_()  # torch's softmax is many times slower along a short last axis
        return odds / odds.sum(self.axis, keepdim=True)

    def averaged(self, output: Tensor, variance: Tensor) -> Tensor:
        """The logits of `mean_probabilities`, with the temperature applied. A softmax's peak at 0.

        Each class's gap below the likeliest narrows by its own variance, and then the gap of all
        the others together by the likeliest's. A gap narrows as in `probit`, but by at most half
        the variance, as for a lognormal's mean: without that, many unlikely classes would add up
        to far too much. Gaps only narrow and never close, so the likeliest class stays so.
        """
        variance = self.tempered(self.tempered(variance))
        if (axis := self.axis) is None:
            return probit(self.tempered(output), variance)
        gaps, place = below_likeliest(output, axis)
        others, lead, _ = narrowed(
            self.tempered(gaps), variance, variance.gather(axis, place), axis
        )
        return (others - lead).scatter_(axis, place, 0)

    def among(self, logits: Tensor, real: Tensor | None) -> Tensor:
        """`logits`, without the classes that are padding, as in a softmax over tokens."""
        if real is None or self.axis is None or real.shape[self.axis] == 1:
            return logits
        return logits.masked_fill(~real, -1e30)

    def average(self, samples: Tensor) -> Tensor:
        """The mean of the probabilities, over `samples` of the logits, (T, N, ...)."""
        return self.probabilities(samples).mean(0)

    def softmax_variance(self, samples: Tensor) -> Tensor:
        """The variance of the probabilities, over `samples` of the logits, (T, N, ...)."""
        return self.probabilities(samples).var(0)

    def mutual_information(self, samples: Tensor) -> Tensor:
        """The mutual information of the label and the sample, for `samples` (T, N, ...)."""
        if (axis := self.axis) is None:
            samples, axis = torch.stack((samples, torch.zeros_like(samples)), -1), -1
        logs = self.tempered(samples).log_softmax(axis)
        probabilities = logs.exp()
        mixture = probabilities.mean(0).clamp_min(torch.finfo(logs.dtype).tiny).log()
        return (probabilities * (logs - mixture)).sum(axis).mean(0).clamp_min(0)

    def labelled(
        self, batch: Batch, shape: tuple[int, ...], real: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        """The places of the labels that count, among the output's sets of classes; and the labels.

        A sigmoid makes two classes. A softmax's soft label gives its likeliest class.
        """
        check_targets(batch, anywhere=True)
        given = batch.required_labels("Calibration")
        labels, axis = given.detach().to("cpu", torch.float64), self.axis
        counted = torch.ones_like(labels).bool() if batch.masked is None else ~batch.masked.cpu()
        places, classes = list(shape), 2
        if axis is not None:
            if (shares := self.soft(batch, shape)) is not None:
                counted = counted.all(axis)
                labels = shares.argmax(-1).view(counted.shape).double()
            classes = places.pop(axis)
        fault = labels.squeeze().shape != tuple(n for n in places if n != 1)
        if real is not None and not fault:
            counted = counted.reshape(places) & (real if axis is None else real.any(axis)).cpu()
        wanted = labels.flatten()[counted.flatten()]
        bad = wanted[(wanted != wanted.round()) | (wanted < 0) | (wanted >= classes)]
        if fault or len(bad):
            example = _why_no_class(bad, classes) if len(bad) else ""
            raise FastlinError(
                f"The labels of {batch.name}, of shape {tuple(given.shape)}, must be whole "
                f"numbers from 0 to {classes - 1}, of shape {tuple(places)}.{example}"
            )
        return counted.flatten().nonzero()[:, 0], wanted.long()

    def soft(self, batch: Batch, shape: tuple[int, ...]) -> Tensor | None:
        """If the labels are probabilities, or one-hot: those of each place, (places, classes)."""
        labels, axis = batch.required_labels("Calibration"), self.axis
        if not (labels.is_floating_point() if axis is None else labels.shape == shape):
            return None
        labels = labels.detach().to("cpu", torch.float64)
        shares = torch.stack((1 - labels, labels), -1) if axis is None else labels.movedim(axis, -1)
        proper = (shares >= 0).all(-1) & ((shares.sum(-1) - 1).abs() < _ROUNDED)
        if batch.masked is not None:
            proper |= (batch.masked if axis is None else batch.masked.any(axis)).cpu()
        return shares.reshape(-1, shares.shape[-1]) if proper.all() else None

    def at(self, values: Tensor, places: Tensor) -> Tensor:
        """The classes' `values` at some `places` that `labelled` gives, (labels, logits)."""
        if self.axis is None:
            return values.flatten()[places.to(values.device), None]
        values = values.movedim(self.axis, -1)
        return values.reshape(-1, values.shape[-1])[places.to(values.device)]


def _why_no_class(bad: Tensor, classes: int) -> str:
    """The likeliest remedy for `bad` labels, which are not class numbers."""
    if len(fractions := bad[bad.isfinite() & (bad != bad.round())]):
        return f' One is {float(fractions[0]):g}; for real-valued labels, pass task="regression".'
    remedy = "number the classes from 0, and mark" if -1 in bad or classes in bad else "mark"
    return f" One is {float(bad[0]):g}; {remedy} a missing label with -100 or NaN."
