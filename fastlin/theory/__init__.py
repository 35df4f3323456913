"""Is the last layer enough? The Bayes free energy of the conjugate and the tangent kernel.

`compare_kernels` and `empirical_kernel` measure it for a model on data. `limiting_free_energy` and
`descent_thresholds` give it for random networks, as their widths grow in step with the data.

The theory is that of Wilson et al. (arXiv:2605.30741), whose tau is `noise` and whose lambda is
`precision`. It differs from the paper in these places, where a, A, B and r are as in
`limiting_free_energy`:

- Theorem 4 gives ln det(I + K / (lambda tau)) / n, so the paper's formula for general inputs lacks
  ln(lambda tau) / 2, which is included here. Its formula for Gaussian inputs is right as printed.
- Lemma 8 and the area formula sum a^i from i = 1. Here A starts at i = 0.
- Lemma 8 bounds the NTK's weak threshold. Here it is solved exactly, and rises with tau from A r
  ln(A / r) / (A - r).
- Theorem 2 has strong descent at one precision. It also holds above that, though without reaching
  the least free energy.
- Theorem 1 lists the ways to reach the least free energy. The CK also reaches it with all ratios
  infinite at tau = 1; and with the first ratio infinite, the others 0, and lambda = (1 - B^L) / (1
  - tau).
- Table 3's areas between the weak thresholds, 2.11 and 11.00, are not reproduced. The printed
  formula is negative, and corrected it gives 1.79 and 10.07. The whole area is infinite.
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
