"""The Jacobian of a batch as an operator, by whichever schedule is the cheapest."""

from .cache import Block, Cache, Chunk
from .features import Head
from .linearizer import Linearizer
from .notes import listed
from .operator import Jacobian
from .problem import Problem
from .rows import RowBuffer

__all__ = [
    "Block",
    "Cache",
    "Chunk",
    "Head",
    "Jacobian",
    "Linearizer",
    "Problem",
    "RowBuffer",
    "listed",
]
