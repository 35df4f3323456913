"""Settings that an accelerator would have."""

from contextlib import contextmanager
from unittest import mock

import torch

from fastlin._runtime import memory


@contextmanager
def tf32(products, convolutions):
    """By hand, since these settings cannot be deleted as a patch would."""
    matmul, conv = torch.backends.cuda.matmul, torch.backends.cudnn.conv
    before = matmul.fp32_precision, conv.fp32_precision
    names = ("tf32" if on else "ieee" for on in (products, convolutions))
    matmul.fp32_precision, conv.fp32_precision = names
    try:
        yield
    finally:
        matmul.fp32_precision, conv.fp32_precision = before


def padded_rows():
    """The CPU's states and rows are padded as a GPU's are."""
    return mock.patch.object(memory, "column_multiple", lambda _: 8)
