"""A `task` that is a function from the model's output to a torch distribution."""

from .fisher import square_roots
from .predictive import Predictive
from .signature import Signature
from .task import FunctionTask, function_task
