"""One batch's Jacobian: the operator, and a file for each schedule that computes it."""

from .mixed import Grouping, MatrixRoot, Root, SoftmaxRoot
from .operator import Ending, Jacobian, OutputInfo
from .sketch_matrix import SketchMatrix
from .term import VECTORS_AT_ONCE, vector_groups
