"""The Jacobian of a batch as an operator, by whichever schedule is the cheapest."""

from .cache import Block, Cache, Chunk, Turns
from .features import Head
from .joining import Joiner
from .linearizer import Linearizer
from .notes import listed
from .operator import Jacobian
from .problem import Problem
from .rows import RowBuffer
from .shared_problem import SharedProblem
from .sharing import in_turns

__all__ = [
    "Block",
    "Cache",
    "Chunk",
    "Head",
    "Jacobian",
    "Joiner",
    "Linearizer",
    "Problem",
    "RowBuffer",
    "SharedProblem",
    "Turns",
    "in_turns",
    "listed",
]
