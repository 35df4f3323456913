"""The user's model: calling it, naming its parameters, and leaving it as it was."""

from .adapter import Mode, ModelAdapter, device_of, twice_differentiable
from .columns import Columns, Params, choose, is_continuous, is_quantised, own_names
from .copying import copied
from .eval_context import detached, enter_eval, eval_context
from .fingerprint import check_fingerprint, fingerprint, state_of
from .hooks import Hooks
from .independence import IndependenceCheck
from .packing import Packing, Unpacking
from .parts import locked, locked_modules, modules_of
from .products import ATEN_PRODUCTS, BeneathAutograd
from .readout import Readout, Selector
from .watch import Watch
