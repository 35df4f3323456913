"""`module()`. Export cannot call autograd, so it has a forward-mode tracer of its own."""

from .module import PosteriorModule
