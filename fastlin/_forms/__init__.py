"""What a posterior holds: a file for each form."""

from .form import Factor, Form, Moments, Scales
from .low_rank import LowRank, Spectrum
from .samples import Samples
from .sketched import Resolution, RightHandSides, Sketched
from .wide_head import WideHead
