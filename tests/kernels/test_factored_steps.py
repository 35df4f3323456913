"""Whole steps on rows and factored layers, against descent on the dense Jacobian."""

import pytest
import torch

from fastlin._kernels import Layer, Segments, cpu, factored_steps, logged
from tests.helpers.support import assert_close

TOLERANCE = {torch.float32: 1e-5, torch.float64: 1e-13}
COLUMNS, MOMENTUM = 9000, 0.8
#: A first column, positions, height and width. The last shares the first's weight.
LAYERS = [(70, 1, 53, 101), (5500, 3, 7, 19), (5700, 2, 1, 1), (70, 2, 53, 101)]
SEGMENTS = Segments([(3, 70), (6000, 8503)])


def operands(samples, outputs, examples, dtype, with_rows=True, with_target=True):
    """The kernel's leading arguments, and the dense Jacobian."""
    torch.manual_seed(0)
    J, layers = torch.zeros(examples * outputs, COLUMNS, dtype=torch.float64), []
    for start, positions, height, width in LAYERS:
        left = torch.randn(outputs, examples, positions, height, dtype=dtype)
        right = torch.randn(examples, positions, width, dtype=dtype)
        share = torch.einsum("cnsa,nsb->ncab", left.double(), right.double())
        J[:, start : start + height * width] += share.reshape(len(J), -1)
        layers.append(Layer(start, left, right))
    rows, segments = None, Segments([])
    if with_rows:
        rows, segments = torch.randn(len(J), SEGMENTS.width, dtype=dtype), SEGMENTS
        for columns, packed in segments:
            J[:, columns] = rows[:, packed]
    target = 100 * torch.randn(len(J), dtype=dtype) if with_target else None
    offsets, velocity = torch.randn(2, samples, COLUMNS + 5, dtype=dtype)[..., 2:-3]
    return [offsets, velocity, rows, segments, layers, target], J


def check(kernel, arguments, J, steps, tolerance):
    offsets, velocity, *_, target = arguments
    D, W, squares = offsets.double().clone(), velocity.double().clone(), []
    aims = torch.zeros(len(J)) if target is None else target
    lr = 0.5 * len(J) / steps / J.square().sum(1).max().item() / max(1, len(J) / 100)
    for batch, aim in zip(J.chunk(steps), aims.chunk(steps), strict=True):
        residual = D @ batch.T - aim
        squares.append(residual.square().sum())
        stepped = W + residual @ batch / len(batch)
        D, W = D - lr * stepped, MOMENTUM * stepped
    assert_close(kernel(*arguments, steps, lr, MOMENTUM), torch.stack(squares), tolerance)
    assert_close(offsets, D, tolerance)
    assert_close(velocity, W, tolerance)


@pytest.mark.parametrize("dtype", TOLERANCE)
@pytest.mark.parametrize(
    ("samples", "outputs", "batch", "steps"),
    [(1, 1, 1, 1), (1, 1, 200, 2), (3, 2, 5, 4), (10, 3, 1, 7), (2, 2, 131, 2)],
)
def test_steps(back_end, set_threads, samples, outputs, batch, steps, dtype):
    for variant in range(4):
        set_threads(1 + variant % 3)
        arguments, J = operands(samples, outputs, batch * steps, dtype, *divmod(variant, 2))
        check(back_end.factored_steps, arguments, J, steps, TOLERANCE[dtype])


def test_what_the_extension_declines_is_still_right():
    tall, J = operands(2, 1, 600, torch.float64)
    scattered, K = operands(2, 2, 6, torch.float64)
    start, left, right = scattered[4][1]
    scattered[4][1] = Layer(start, left, right.mT.contiguous().mT)
    for arguments, dense in (tall, J), (scattered, K):
        with logged(usage := set()):
            check(factored_steps, arguments, dense, 1, 1e-13)
        assert ("PyTorch", "factored_steps") in usage


@pytest.mark.parametrize(
    ("place", "spoil", "message"),
    [
        (2, lambda rows: rows[1:], "length"),
        (5, lambda target: target[1:], "length"),
        (4, lambda layers: [layers[0]._replace(start=COLUMNS - 1)], "do not fit"),
        (4, lambda layers: [layers[0]._replace(start=-1)], "do not fit"),
        (4, lambda layers: [layers[0], layers[1]._replace(left=layers[1].left[1:])], "do not fit"),
        (4, lambda layers: [layers[0]._replace(right=layers[0].right[1:])], "no factors"),
        (6, lambda steps: 4, "equal batches"),
    ],
)
def test_operands_that_do_not_fit_change_nothing(place, spoil, message):
    arguments = [*operands(2, 2, 6, torch.float32)[0], 3, 0.1, 0.9]
    arguments[place], before = spoil(arguments[place]), arguments[0].clone()
    with pytest.raises(ValueError, match=message):
        cpu.factored_steps(*arguments)
    assert torch.equal(arguments[0], before)
