"""The last layer against the whole network, in one call."""

import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from .._likelihood import Task, likelihood_of
from .._model import Params
from ._energy import FreeEnergy
from ._evidence import check_settings
from ._kernel import MAX_ROWS, Kernel, Mean, measure
from ._mixture import KernelName

#: A log Bayes factor that counts as a preference: odds of 20 to 1.
_DECISIVE = 3.0


@dataclass(frozen=True, kw_only=True)
class Comparison:
    """Two kernels' free energies on the same data, as returned by `compare_kernels`.

    Printing a comparison shows a table and a verdict.

    Attributes:
        ck: The last layer's `Kernel`.
        ntk: The whole network's `Kernel`.
        ck_energy: The free energy per point of `ck`.
        ntk_energy: The free energy per point of `ntk`.
        noise_energy: The free energy per point of the noise alone, with no kernel.
        points: The number of residuals.
    """

    ck: Kernel
    ntk: Kernel
    ck_energy: FreeEnergy
    ntk_energy: FreeEnergy
    noise_energy: FreeEnergy
    points: int

    @property
    def log_bayes_factor(self) -> float:
        """The evidence for the last layer over the whole network, in nats, summed over points."""
        return self.points * (self.ntk_energy - self.ck_energy)

    @property
    def preferred(self) -> KernelName | None:
        """The better kernel, "ck" or "ntk", or None if neither is clearly better.

        A kernel must lead by over 3 nats in total, which is odds of 20 to 1.
        """
        if abs(self.log_bayes_factor) <= _DECISIVE:
            return None
        return "ck" if self.log_bayes_factor > 0 else "ntk"

    def __str__(self) -> str:
        energies = {
            "last layer (CK)": self.ck_energy,
            "network (NTK)": self.ntk_energy,
            "noise alone": self.noise_energy,
        }
        titles = "free energy", "data fit", "log det", "noise", "precision"
        lines = [" " * 15 + "".join(f"{title:>13}" for title in titles)]
        lines += [
            f"{name:15}{e:13.4f}{e.data_fit:13.4f}{e.log_determinant:13.4f}"
            f"{e.noise:13.3g}{e.precision:13.3g}"
            for name, e in energies.items()
        ]
        verdict = {
            "ck": "The last layer explains the data better, by",
            "ntk": "The network explains the data better than its last layer, by",
            None: "The data does not tell the two apart: they differ by",
        }[self.preferred]
        among = " of a random subsample" if self.ck.subsampled else ""
        lines.append(
            f"{verdict} {abs(self.log_bayes_factor):,.1f} nats over {self.points:,} points{among}."
        )
        if self.points * (self.noise_energy - min(self.ck_energy, self.ntk_energy)) <= _DECISIVE:
            lines.append(
                "Neither does better than noise alone. If the model was trained on this data, try "
                "held-out data."
            )
        return "\n".join(lines)


def compare_kernels(
    model: nn.Module,
    data: Any,
    task: Task,
    *,
    noise: float | None = None,
    precision: float | None = None,
    params: Params = "all",
    mean: Mean = "model",
    max_rows: int = MAX_ROWS,
    seed: int = 0,
    batch_size: int | None = None,
    dtype: torch.dtype = torch.float64,
    memory: float | str | None = None,
    progress: bool = True,
) -> Comparison:
    """Return a `Comparison` of how well the last layer and the whole network explain the errors.

    Use held-out data if you can, since training leaves residuals that neither kernel can explain.
    Both kernels see the same subsample. Arguments that are not listed below are as for
    `empirical_kernel`.

    Args:
        noise: The variance of the observation noise. By default each kernel takes the value that
            minimises its free energy.
        precision: The prior's precision. By default each kernel takes the value that minimises its
            free energy.
        params: The parameters whose kernel is compared with the last layer's.

    Raises:
        FastlinError: If the input is bad, or the job does not fit in memory.
    """
    likelihood_of(task)
    noise, precision = check_settings(noise, precision)
    choices = ["last_layer", params]
    ck, ntk = measure(
        model, data, task, choices, mean, max_rows, seed, batch_size, dtype, memory, progress
    )
    return Comparison(
        ck=ck,
        ntk=ntk,
        ck_energy=ck.free_energy(noise=noise, precision=precision),
        ntk_energy=ntk.free_energy(noise=noise, precision=precision),
        noise_energy=ck.free_energy(noise=noise or None, precision=math.inf),
        points=len(ck._evidence.eigenvalues),
    )
