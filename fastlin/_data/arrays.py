"""Other libraries' arrays, and Python's lists of numbers, as tensors."""

import sys
from collections.abc import Mapping, Sequence
from numbers import Number
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .._runtime.errors import FastlinError
from .frames import Array, is_pandas, not_numeric, values_of
from .sparse import from_scipy

_NUMERIC = "biufc"


def is_scipy(value: object) -> bool:
    module = sys.modules.get("scipy.sparse")
    return module is not None and bool(module.issparse(value))


def is_array(value: object) -> bool:
    """Whether `value` is a tensor, a SciPy matrix, or anything with a shape that NumPy can read."""
    if isinstance(value, Tensor | np.ndarray):
        return True
    if hasattr(type(value), "__array__") and not isinstance(value, np.generic | Mapping):
        return hasattr(value, "shape")
    return is_scipy(value)


def is_keywords(value: object) -> bool:
    """Whether `value` is a mapping, other than SciPy's matrix that is a dictionary of keys."""
    return isinstance(value, Mapping) and not is_scipy(value)


def is_numbers(value: object) -> bool:
    """Whether `value` is a list of numbers, or of such lists, to judge by its first entries."""
    if type(value) is not list or not value:
        return False
    return isinstance(value[0], Number | np.bool_) or is_numbers(value[0])


def has_masks(items: Sequence[object]) -> bool:
    return any(issubclass(kind, np.ma.MaskedArray) for kind in set(map(type, items)))


def stack_masked(items: Sequence[Any]) -> Array:
    """`np.ma.stack`, in which `np.ma.masked` takes the shape and the dtype of the other items."""
    like: Array = np.ma.asarray(next((item for item in items if item is not np.ma.masked), 0))
    blank = np.ma.array(np.zeros(like.shape, like.dtype), mask=True)
    stacked: Array = np.ma.stack([blank if item is np.ma.masked else item for item in items])
    return stacked


def _are_gaps(objects: Array) -> Array:
    """Which of these `objects` are None or pandas' NA."""
    absent = getattr(sys.modules.get("pandas"), "NA", None)
    gaps: Array = np.vectorize(lambda one: one is None or one is absent, [bool])(objects)
    return gaps


def _array(value: Any, what: str, *, may_lack: bool) -> Array:
    """`value` as a numeric array, which is masked if `value` was."""
    try:
        if is_pandas(value):
            array = values_of(value, what, may_lack=may_lack)
        elif isinstance(value, list | tuple) and has_masks(value):
            array = stack_masked(value)
        else:
            array = np.asanyarray(value)
        if array.dtype == object and not np.ma.isMaskedArray(array):  # as of mixed columns
            for at, name in enumerate(getattr(value, "columns", ())):
                if np.array(array[:, at].tolist()).dtype.kind not in _NUMERIC:
                    raise not_numeric(name, type(array[0, at]).__name__, what)
            array = np.array(
                (np.where(_are_gaps(array), np.nan, array) if may_lack else array).tolist()
            )
    except (ValueError, TypeError, RuntimeError, KeyError) as error:
        raise FastlinError(
            f"{what} cannot be made into a tensor of numbers ({error}). Pass tensors or numeric "
            "arrays; from a tokenizer, ask for padding=True and return_tensors='pt'."
        ) from error
    if array.dtype.kind not in _NUMERIC:
        raise FastlinError(
            f"{what} cannot be made into a tensor of numbers, as their dtype {array.dtype} is not "
            "numeric. Convert them to numbers."
        )
    return array


def _shared(array: Array) -> Tensor:
    """A tensor with the array's own memory, where torch can read that."""
    longest = {"g": "d", "G": "D"}.get(array.dtype.char)
    array = np.require(array, longest or array.dtype.newbyteorder("="), ["C", "E"])
    if not array.flags.writeable:  # torch would warn; but data is only read, and may be huge
        interface = array.__array_interface__ | {"data": (array.ctypes.data, False)}
        array = np.asarray(SimpleNamespace(__array_interface__=interface, owner=array))
    return torch.from_numpy(array)


def plain(tensor: Tensor) -> Tensor:
    """`tensor` without a subclass that only annotates it, such as MONAI's or torchvision's.

    A subclass that computes its own values, as a jagged tensor does, stays.
    """
    kind = type(tensor)
    annotates = kind is not Tensor and kind.__torch_dispatch__ is Tensor.__torch_dispatch__
    return Tensor.as_subclass(tensor, Tensor) if annotates else tensor


def input_tensor(value: Any, what: str = "The inputs") -> Tensor:
    if isinstance(value, Tensor):
        return plain(value)
    if is_scipy(value):
        return from_scipy(value)
    if np.ma.is_masked(array := _array(value, what, may_lack=False)):
        raise FastlinError(
            f"{what} have masked entries, but only labels can be masked. Fill them in, as with "
            "x.filled(0), or remove those examples."
        )
    return _shared(array)


def label_tensors(value: Any, number: int) -> tuple[Tensor, Tensor | None]:
    """Batch `number`'s labels, dense, and where NumPy masked them, if anywhere."""
    if isinstance(value, list | tuple) and value and is_keywords(value[0]):
        raise FastlinError(
            f"The labels of batch {number} are a list of mappings, as a detector's are. Here they "
            "must be a tensor, with a label for each output. A guard can also go without them."
        )
    labels, masked = from_scipy(value) if is_scipy(value) else value, None
    if not isinstance(labels, Tensor):
        array = _array(value, f"The labels of batch {number}", may_lack=True)
        masked = _shared(np.ma.getmaskarray(array)) if np.ma.is_masked(array) else None
        labels = _shared(array if masked is None else np.ma.filled(array, 0))
    if type(labels := plain(labels)) is not Tensor and not labels.is_nested:
        raise FastlinError(
            f"The labels of batch {number} are a {type(labels).__name__}. Pass a plain tensor, "
            "with NaN for any label that is missing."
        )
    if labels.is_complex() or labels.is_nested:
        fault = "complex. Pass torch.view_as_real of them, and of the model's output"
        fault = "a nested tensor. Pad them to the output's shape" if labels.is_nested else fault
        raise FastlinError(f"The labels of batch {number} are {fault}.")
    return labels if labels.layout == torch.strided else labels.to_dense(), masked
