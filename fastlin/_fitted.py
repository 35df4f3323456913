"""What a posterior knows besides its tensors and its report."""

from dataclasses import dataclass

from ._solvers import Centre
from ._task import Task


@dataclass(frozen=True)
class Fitted:
    """It is saved as it is, so a new field needs a default."""

    task: Task
    parameters: list[str]
    dtype: str
    prior_std: float
    seed: int
    batch_size: int
    class_axis: int | None
    fingerprint: str
    explanation: str
    noise_std: float = 0.0
    centre: Centre = "sampled"
    #: What calibration has multiplied the samples' deviations by. The offsets do not include it.
    scale: float = 1.0
    #: The last calibration, in words.
    calibration: str = ""

    @property
    def ridge(self) -> float:
        return (self.noise_std / self.prior_std) ** 2
