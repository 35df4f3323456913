"""The Jacobian of a whole data set: iteration, caching, joining, ranks, and products."""

from .cache import Block, Cache, Chunk
from .dataset import DatasetJacobian
from .products import GaussNewton, JacobianProducts, Products, repeatable_batches
from .store import Store

__all__ = [
    "Block",
    "Cache",
    "Chunk",
    "DatasetJacobian",
    "GaussNewton",
    "JacobianProducts",
    "Products",
    "Store",
    "repeatable_batches",
]
