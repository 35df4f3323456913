"""Prediction: from a model, a form and some inputs to the posterior of the outputs."""

from .bound import Binding, BoundModel
from .joined import padded_cat
from .moments import moments_of
from .prediction import Prediction
from .predictor import Predictor
