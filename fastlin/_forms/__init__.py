"""What a posterior holds: a file for each form."""

from .form import Form, Scales
from .low_rank import LowRank, Spectrum
from .moments import Moments
from .samples import Samples

#: A file holds the first of these that recognises its header.
FORMS: tuple[type[Form], ...] = (LowRank, Samples)

__all__ = ["FORMS", "Form", "LowRank", "Moments", "Samples", "Scales", "Spectrum"]
