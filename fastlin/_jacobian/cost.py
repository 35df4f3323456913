"""A rough clock for comparing ways of doing the same sums. Only its ratios matter."""

from typing import NamedTuple

import torch


class Machine(NamedTuple):
    #: Multiply-adds a second in a large matrix product.
    speed: float
    #: Bytes a second to or from memory.
    bandwidth: float
    #: Seconds for a torch call, however small.
    overhead: float

    @classmethod
    def of(cls, device: torch.device, dtype: torch.dtype) -> "Machine":
        """Two cores of a server processor as measured; a data-centre GPU from its data sheet."""
        if device.type == "cpu":
            threads = torch.get_num_threads()
            return cls(1.4e11 * threads / dtype.itemsize, 1.4e10 * threads**0.5, 6e-6)
        return cls(3e14 if dtype == torch.bfloat16 else 2e13, 2.5e12, 8e-6)

    def seconds(self, work: float = 0, traffic: float = 0, calls: float = 0) -> float:
        return work / self.speed + traffic / self.bandwidth + calls * self.overhead
