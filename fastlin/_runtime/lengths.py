"""Comparing lengths that may be symbolic, as they are under export."""

from typing import Any

import torch


def same(a: Any, b: Any) -> bool:
    """Whether two lengths are known to be equal, without tying an exported graph to them."""
    if not torch.compiler.is_compiling():
        return bool(a == b)
    from torch.fx.experimental.symbolic_shapes import statically_known_true  # slow to import

    return statically_known_true(a == b)
