"""Each way to hold a loss's Hessian in the outputs, against the dense one."""

import pytest
import torch
from torch import nn

from fastlin._data import as_batch
from fastlin._likelihood import Loss, Matrices
from tests.helpers.support import assert_close


@pytest.mark.parametrize("seed", range(4))
def test_products_and_roots_match_the_dense_hessian(seed):
    torch.manual_seed(seed)
    examples, classes = 1 + seed, 5 - seed
    output = 2 * torch.randn(examples, classes, dtype=torch.float64)
    labels, loss = torch.randint(classes, (examples,)), nn.CrossEntropyLoss(reduction="sum")
    dense = torch.autograd.functional.hessian(lambda f: loss(f, labels), output)
    by_example = dense.diagonal(0, 0, 2).permute(2, 0, 1)
    dense = dense.reshape(output.numel(), -1)
    units = torch.eye(output.numel(), dtype=torch.float64).view(-1, examples, classes)

    for hessian in (
        Matrices(by_example),
        Loss(loss).hessian(as_batch((output, labels), 0), output),
    ):
        assert_close(hessian.times(units).flatten(1), dense, 1e-12)
    root = Matrices(by_example).sqrt_times(units).flatten(1)
    assert_close(root.T @ root, dense, 1e-12)
