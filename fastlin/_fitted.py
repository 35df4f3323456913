"""What a posterior is made of."""

from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor

from ._ranks import Shard, Split
from ._report import Report
from ._solvers import Centre, Spectrum
from ._task import Task


@dataclass(frozen=True)
class Fitted:
    """All but the tensors and the report. It is saved as it is, so new fields need defaults."""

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
    #: How several ranks would share the work.
    split: Split = "samples"
    #: What calibration has multiplied the samples' deviations by. The offsets do not include it.
    scale: float = 1.0
    #: prior_std and noise_std as they were fitted, once calibration has changed them.
    uncalibrated: tuple[float, float] | None = None
    #: The last calibration, in words.
    calibration: str = ""

    @property
    def ridge(self) -> float:
        return (self.noise_std / self.prior_std) ** 2


class Parts(NamedTuple):
    """`offsets` is this rank's `shard` of a state with `width` columns."""

    offsets: Tensor
    shard: Shard
    width: int
    spectrum: Spectrum | None
    fitted: Fitted
    report: Report
