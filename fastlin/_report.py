"""What a fit did."""

from dataclasses import dataclass, field


@dataclass(frozen=True)
class Report:
    """Figures from a fit.

    Attributes:
        lr: SGD's learning rate, and None for other solvers.
        residuals: For each epoch, the mean square of `J D - r`, each batch's just before its step.
            With noise, it is of what the noise leaves unexplained, and tends to zero. `Exact`
            gives one value, the expected mean square of `J D - r` under the posterior.
        passes: Passes that the model made over all the data.
        steps: Steps that the solver took.
        seconds: Wall time of the whole fit.
        step_seconds: Wall time of each step, with its forward pass if it needed one. A pass that
            several small batches share falls on the first of their steps.
        peak_memory: The high-water mark in bytes when the fit ended: of the process's resident
            memory, or on a CUDA device of torch's allocations there.
    """

    lr: float | None
    residuals: tuple[float, ...] = field(repr=False)
    passes: int
    steps: int
    seconds: float
    step_seconds: tuple[float, ...] = field(repr=False)
    peak_memory: int
