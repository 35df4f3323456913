"""The derivatives of entrywise torch functions, written as plain tensor operations."""

import math
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor


class Call:
    """A torch function, its arguments and its result. If it gave several, `at` says which."""

    def __init__(
        self, name: str, function: Any, args: Any, kwargs: Any, result: Tensor, at: int | None
    ) -> None:
        self.name, self.function, self.args, self.kwargs = name, function, args, kwargs
        self.result, self.at = result, at

    def get(self, place: int, name: str, default: Any = None) -> Any:
        return self.args[place] if place < len(self.args) else self.kwargs.get(name, default)

    def on(self, first: Tensor) -> Tensor:
        """Return the result of the same call with another `first` argument."""
        found: Tensor = self.function(first, *self.args[1:], **self.kwargs)
        return found if self.at is None else found[self.at]


def widened(value: Any) -> Any:
    """A tensor of a 16-bit dtype in float32, and anything else as it is."""
    narrow = isinstance(value, Tensor) and value.dtype in (torch.float16, torch.bfloat16)
    return value.float() if narrow else value


def _gelu(x: Tensor, y: Tensor, call: Call) -> Tensor:
    if call.get(1, "approximate", "none") == "tanh":
        scale = math.sqrt(2 / math.pi)
        inner = (scale * (x + 0.044715 * x**3)).tanh()
        return (1 + inner + x * (1 - inner * inner) * scale * (1 + 3 * 0.044715 * x * x)) / 2
    return (1 + (x / math.sqrt(2)).erf()) / 2 + x * (-x * x / 2).exp() / math.sqrt(2 * math.pi)


def _softplus(x: Tensor, y: Tensor, call: Call) -> Tensor:
    scaled = x * call.get(1, "beta", 1.0)
    return scaled.sigmoid().masked_fill(scaled > call.get(2, "threshold", 20.0), 1)


def _mish(x: Tensor, y: Tensor, call: Call) -> Tensor:
    gate = F.softplus(x).tanh()
    return gate + x * x.sigmoid() * (1 - gate * gate)


def _between(x: Tensor, low: float, high: float) -> Tensor:
    return ((x > low) & (x < high)).to(x.dtype)


def _unclamped(x: Tensor, y: Tensor, call: Call) -> Tensor:
    return (x == y).to(x.dtype)


def _logit(x: Tensor, y: Tensor, call: Call) -> Tensor:
    eps = call.get(1, "eps") or 0.0
    return (1 / (x * (1 - x))).masked_fill((x < eps) | (x > 1 - eps), 0)


def _batch_norm(x: Tensor, y: Tensor, call: Call) -> Tensor | None:
    variance, weight = call.get(2, "running_var"), call.get(3, "weight")
    if call.get(5, "training", False) or len(call.args) > 8:  # `torch`'s own has another order
        return None
    slope: Tensor = (widened(variance) + call.get(7, "eps", 1e-5)).rsqrt()
    return (slope if weight is None else slope * weight).view(-1, *[1] * (x.ndim - 2))


#: By the function's name: the slope, given its first argument x and its result y; or None for a
#: variant that has none.
UNARY: dict[str, Callable[[Tensor, Tensor, Call], Tensor | float | None]] = {
    "neg": lambda x, y, call: -1.0,
    "abs": lambda x, y, call: x.sign(),
    "square": lambda x, y, call: 2 * x,
    "sqrt": lambda x, y, call: 0.5 / y,
    "rsqrt": lambda x, y, call: -0.5 * y / x,
    "reciprocal": lambda x, y, call: -y * y,
    "exp": lambda x, y, call: y,
    "expm1": lambda x, y, call: y + 1,
    "log": lambda x, y, call: 1 / x,
    "log1p": lambda x, y, call: 1 / (1 + x),
    "sin": lambda x, y, call: x.cos(),
    "cos": lambda x, y, call: -x.sin(),
    "tanh": lambda x, y, call: 1 - y * y,
    "sigmoid": lambda x, y, call: y * (1 - y),
    "logit": _logit,
    "log_sigmoid": lambda x, y, call: (-x).sigmoid(),
    "softplus": _softplus,
    "softsign": lambda x, y, call: 1 / (1 + x.abs()).square(),
    "relu": lambda x, y, call: (x > 0).to(x.dtype),
    "relu6": lambda x, y, call: _between(x, 0, 6),
    "hardtanh": lambda x, y, call: _between(
        x, call.get(1, "min_val", -1), call.get(2, "max_val", 1)
    ),
    "hardsigmoid": lambda x, y, call: _between(x, -3, 3) / 6,
    "leaky_relu": lambda x, y, call: torch.ones_like(x).masked_fill(
        x <= 0, call.get(1, "negative_slope", 0.01)
    ),
    "elu": lambda x, y, call: (y + call.get(1, "alpha", 1.0)).masked_fill(x > 0, 1),
    "silu": lambda x, y, call: x.sigmoid() * (1 + x * (-x).sigmoid()),
    "gelu": _gelu,
    "mish": _mish,
    "clamp": _unclamped,
    "clip": _unclamped,
    "clamp_min": _unclamped,
    "clamp_max": _unclamped,
    "masked_fill": lambda x, y, call: (~call.get(1, "mask")).to(x.dtype),
    "batch_norm": _batch_norm,
}

#: Likewise for functions of two operands: the slope in `b` if `in_b`, and otherwise in `a`.
BINARY: dict[str, Callable[[bool, Any, Any, float], Tensor | float | None]] = {
    "add": lambda in_b, a, b, alpha: alpha if in_b else 1.0,
    "sub": lambda in_b, a, b, alpha: -alpha if in_b else 1.0,
    "rsub": lambda in_b, a, b, alpha: 1.0 if in_b else -alpha,
    "mul": lambda in_b, a, b, alpha: a if in_b else b,
    "div": lambda in_b, a, b, alpha: -a / b / b if in_b else 1 / b,
    "rdiv": lambda in_b, a, b, alpha: 1 / a if in_b else -b / a / a,
    "pow": lambda in_b, a, b, alpha: None if isinstance(b, Tensor) else b and b * a ** (b - 1),
}
#: Other names for the same functions.
ALIASES = {"subtract": "sub", "multiply": "mul", "truediv": "div", "true_divide": "div"}
ALIASES |= {"divide": "div", "rtruediv": "rdiv", "radd": "add", "rmul": "mul", "negative": "neg"}
ALIASES |= {"iadd": "add", "isub": "sub", "imul": "mul", "idiv": "div", "itruediv": "div"}
ALIASES |= {"ipow": "pow", "special_expit": "sigmoid", "special_logit": "logit"}
