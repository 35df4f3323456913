"""The comparison of a kernel with its reference on a small input."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

#: Largest error allowed, relative to the largest entry of the reference.
_TOLERANCE = {torch.float64: 1e-10, torch.float32: 1e-4, torch.bfloat16: 4e-2}
_TF32_TOLERANCE = 1e-2
#: At lengths that are multiples of this, a kernel may run other code, with vector loads.
_ALIGNED = 8


def state_dtype(dtype: torch.dtype) -> torch.dtype:
    """The dtype that holds offsets and sums when products run in `dtype`."""
    return torch.promote_types(dtype, torch.float32)


class Draw:
    """Seeded random tensors on one device. The global generators are left alone."""

    def __init__(self, device: torch.device, dtype: torch.dtype, multiple: int = 1) -> None:
        self.device, self.dtype, self._multiple = device, dtype, multiple
        #: Whether anything drawn depends on the `multiple`.
        self.rounds = False
        self._generator = torch.Generator().manual_seed(0)

    def lengths(self, *lengths: int) -> list[int]:
        """`lengths`, rounded up to the multiple."""
        self.rounds = True
        return [length + -length % self._multiple for length in lengths]

    def __call__(self, *shape: int) -> Tensor:
        """Normal values in the working dtype."""
        return self.state(*shape).to(self.dtype)

    def state(self, *shape: int) -> Tensor:
        """Normal values in the state's dtype."""
        values = torch.randn(shape, generator=self._generator, device="cpu")
        return values.to(self.device, state_dtype(self.dtype))

    def indices(self, below: int, *shape: int) -> Tensor:
        return torch.randint(below, shape, generator=self._generator, device="cpu").to(self.device)


Probe = Callable[[Draw], tuple[Any, ...]]


def _tensors(value: Any) -> list[Tensor]:
    if isinstance(value, tuple | list):
        return [tensor for item in value for tensor in _tensors(item)]
    return [value] if isinstance(value, Tensor) and value.numel() else []


def mismatch(
    candidate: Callable[..., Any],
    reference: Callable[..., Any],
    probe: Probe,
    device: torch.device,
    dtype: torch.dtype,
) -> str | None:
    """How `candidate` differs from `reference`, at odd lengths or aligned ones, if it does."""
    for multiple in 1, _ALIGNED:
        draws = Draw(device, dtype, multiple), Draw(device, dtype, multiple)
        ours, theirs = map(probe, draws)
        fault = _difference(candidate, reference, ours, theirs, device, dtype)
        if fault or not draws[0].rounds:
            break
    return fault


def _difference(
    candidate: Callable[..., Any],
    reference: Callable[..., Any],
    ours: tuple[Any, ...],
    theirs: tuple[Any, ...],
    device: torch.device,
    dtype: torch.dtype,
) -> str | None:
    """Compares their results on equal arguments, and what they wrote."""
    try:
        result = candidate(*ours)
        if result is NotImplemented:
            return None
        got = [tensor.cpu() for tensor in _tensors((result, ours))]
    except Exception as error:  # a compiler or a driver can raise anything
        return f"{type(error).__name__}: {error}"
    expected = [tensor.cpu() for tensor in _tensors((reference(*theirs), theirs))]
    if [(t.shape, t.dtype) for t in got] != [(t.shape, t.dtype) for t in expected]:
        return "wrong shapes or dtypes"
    tolerance = _TOLERANCE[dtype]
    if dtype == torch.float32 and device.type == "cuda":
        if torch.backends.cuda.matmul.fp32_precision == "tf32":
            tolerance = _TF32_TOLERANCE
    for a, b in zip(got, expected, strict=True):
        gap, size = (a.double() - b.double()).abs().max(), b.double().abs().max()
        if not gap <= tolerance * size:
            return f"off by {gap:.2g} in values up to {size:.2g}"
    return None
