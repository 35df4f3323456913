"""The Bayes free energy of a network's kernels, which shows whether the last layer is enough.

The last layer gives the conjugate kernel (CK), and the whole network gives the neural tangent
kernel (NTK). `compare_kernels` and `empirical_kernel` measure their free energies for a model on
data. `limiting_free_energy` and `descent_thresholds` describe random networks whose widths grow in
step with the data.

The theory comes from Wilson et al. (arXiv:2605.30741), whose tau is `noise` and whose lambda is
`precision`. This module differs from the paper in the following places. The symbols a, A, B and r
are defined in `limiting_free_energy`.

- Theorem 4 gives `ln det(I + K / (lambda tau)) / n`, so the paper's formula for general inputs
  lacks the term `ln(lambda tau) / 2`. This module includes that term. The paper's formula for
  Gaussian inputs is right as printed.
- Lemma 8 and the area formula sum `a^i` from i = 1. Here the sum A starts at i = 0.
- Lemma 8 only bounds the NTK's weak threshold. Here the threshold is solved exactly. It starts at
  `A r ln(A / r) / (A - r)`, and rises with tau.
- Theorem 2 states strong descent at one precision. Strong descent also holds above that precision,
  though without reaching the least free energy.
- Theorem 1 lists the ways to reach the least free energy, but the CK has two more. In the first,
  all the ratios are infinite and tau = 1. In the second, the first ratio is infinite, the others
  are 0, and `lambda = (1 - B^L) / (1 - tau)`.
- Table 3's areas between the weak thresholds, 2.11 and 11.00, are not reproduced. The printed
  formula is negative, and the corrected formula gives 1.79 and 10.07. The whole area is infinite.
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
