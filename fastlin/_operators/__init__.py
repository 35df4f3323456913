"""The Jacobian of a whole data set: iteration, caching, joining, ranks, and products."""

from .cache import Block, Cache, Chunk, Store
from .dataset import DatasetJacobian
from .products import GaussNewton, JacobianProducts, Products, repeatable_batches
from .replay import Outline, Replayer, Step
