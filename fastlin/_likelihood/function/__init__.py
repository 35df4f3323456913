"""A `task` that is a function from the model's output to a torch distribution."""

from .task import FunctionTask, function_task
