"""What a posterior holds: a subspace of the weights, and a distribution over it."""

from .decomposition import Decomposition
from .distribution import Distribution, Factor, Scales
from .empirical import Empirical
from .form import Form
from .kernel import Factored, Kernel
from .per_output import PerOutput
from .resolution import Resolution
from .softmax import Softmax
from .spectral import Spectral
from .spectrum import Spectrum
from .subspace import Full, Hashed, LastLayer, Projected, Subspace
