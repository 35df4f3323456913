"""Is the last layer enough? The Bayes free energy of the conjugate and the tangent kernel.

`compare_kernels` and `empirical_kernel` measure it for a model on data. `limiting_free_energy` and
`descent_thresholds` give it for random networks, as their widths grow in step with the data.
"""

from ._compare import Comparison, compare_kernels
from ._descent import Thresholds, descent_thresholds
from ._energy import FreeEnergy
from ._kernel import Kernel, empirical_kernel
from ._limit import limiting_free_energy

__all__ = [
    "Comparison",
    "FreeEnergy",
    "Kernel",
    "Thresholds",
    "compare_kernels",
    "descent_thresholds",
    "empirical_kernel",
    "limiting_free_energy",
]
