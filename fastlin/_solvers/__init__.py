"""Solvers, and the driver that runs them. They see the data set's Jacobian, never a model."""

from .auto import Auto
from .checkpoint import Checkpoint
from .driver import Diverged, Driver, Epochs, Report, Run, Solver, Steps
from .exact import Exact
from .projection import Projection
from .rows import SketchedRows, spread_of
from .scales import Prior
from .sgd import SGD, Descents
from .sketch import Sketch
from .state import Residual, State
from .width import Effort, Width, checked_width, choose_width, suggest_width
