"""A linear layer's rows, written out or kept as factors."""

from unittest import mock

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from fastlin._kernels import cpu
from fastlin._kernels.dispatch import KERNELS
from tests.helpers.support import assert_close

TOLERANCE = {torch.float32: 1e-5, torch.float64: 1e-13}
#: Outputs, examples, positions, height and width. The later ones cross each blocking limit.
SIZES = [
    (1, 1, 1, 1, 1),
    (1, 200, 1, 150, 9),
    (3, 5, 7, 19, 37),
    (10, 2, 3, 1, 130),
    (2, 3, 301, 101, 70),
    (2, 2, 5, 53, 1100),
    (3, 1, 389, 205, 131),
    (1, 2, 2, 7, 3100),
    (3, 4, 1, 5, 37),
]


def factors(sizes, dtype):
    outputs, examples, positions, height, width = sizes
    torch.manual_seed(0)
    left = torch.randn(outputs, examples, positions, height, dtype=dtype)
    right = torch.randn(examples, positions, width, dtype=dtype)
    return left, right, torch.einsum("cnsa,nsb->ncab", left.double(), right.double())


def inside(count, height, width, dtype):
    """Matrices within the rows of a larger one, as a layer lies in the state."""
    whole = torch.randn(count, height * width + 7, dtype=dtype)
    return whole, whole[:, 3:-4].unflatten(1, (height, width))


@pytest.mark.parametrize("dtype", TOLERANCE)
@pytest.mark.parametrize("sizes", SIZES, ids=str)
def test_rows(back_end, set_threads, sizes, dtype):
    left, right, rows = factors(sizes, dtype)
    for variant in range(4):
        add, transposed = divmod(variant, 2)
        set_threads(1 + variant % 3)
        whole, out = inside(sizes[0] * sizes[1], *sizes[3:][:: -1 if transposed else 1], dtype)
        out = (out.mT if transposed else out).unflatten(0, (sizes[1], -1))
        expected, before = rows + add * out, whole.clone()
        if not add:
            out.fill_(torch.nan)
        a, b = (t.mT.contiguous().mT if variant in (1, 2) else t for t in (left, right))
        back_end.outer_sums(out, a, b, bool(add))
        assert_close(out, expected, TOLERANCE[dtype])
        assert torch.equal(whole[:, :3], before[:, :3])
        assert torch.equal(whole[:, -4:], before[:, -4:])


@pytest.mark.parametrize("dtype", TOLERANCE)
@pytest.mark.parametrize("sizes", SIZES, ids=str)
def test_factors(back_end, set_threads, sizes, dtype):
    left, right, rows = factors(sizes, dtype)
    for samples, threads in (1, 2), (4, 1), (3, 3):
        set_threads(threads)
        whole, weights = inside(samples, *sizes[3:], dtype)
        products = back_end.factored_products(weights, left, right)
        expected = torch.einsum("tab,ncab->tnc", weights.double(), rows)
        assert_close(products, expected, TOLERANCE[dtype])

        coefficients, before = torch.randn_like(products), whole.clone()
        expected = weights + torch.einsum("tnc,ncab->tab", coefficients.double(), rows)
        back_end.factored_accumulate(weights, coefficients, left, right)
        assert_close(weights, expected, TOLERANCE[dtype])
        assert torch.equal(whole[:, :3], before[:, :3])
        assert torch.equal(whole[:, -4:], before[:, -4:])


def test_what_is_not_served():
    left, right, _ = factors((2, 3, 4, 5, 6), torch.float32)
    weights, out = torch.ones(2, 5, 6), torch.ones(3, 2, 5, 6)
    narrow = left.bfloat16(), right.bfloat16()
    assert cpu.factored_products(weights, *narrow) is NotImplemented
    assert cpu.factored_products(weights.mT.contiguous().mT, left, right) is NotImplemented
    assert cpu.outer_sums(out.bfloat16(), *narrow, False) is NotImplemented
    assert cpu.outer_sums(out, left[:, :, :0], right[:, :0], False) is NotImplemented
    with pytest.raises(ValueError, match="no factors"):
        cpu.factored_products(weights, left, right[:2])
    with pytest.raises(ValueError, match="no coefficients"):
        cpu.factored_accumulate(weights, torch.ones(2, 3, 1), left, right)
    with pytest.raises(ValueError, match="does not give"):
        cpu.outer_sums(out[:2], left, right, False)


@pytest.mark.parametrize("dtype", TOLERANCE)
@pytest.mark.parametrize("sizes", SIZES, ids=str)
def test_rows_of_an_entrywise_weight(back_end, set_threads, sizes, dtype):
    set_threads(3)
    torch.manual_seed(0)
    left = torch.randn(*sizes[:3], sizes[4] + 2, dtype=dtype)[..., 1:-1]
    for right, add in (None, False), (torch.randn_like(left[0]), True):
        whole, out = inside(sizes[1], sizes[0], sizes[4], dtype)
        terms = left.double() * (1 if right is None else right)
        expected, before = terms.sum(2).transpose(0, 1) + add * out, whole.clone()
        back_end.entry_sums(out if add else out.fill_(torch.nan), left, right, add)
        assert_close(out, expected, TOLERANCE[dtype])
        assert torch.equal(whole[:, :3], before[:, :3])
        assert torch.equal(whole[:, -4:], before[:, -4:])


class Operators(TorchDispatchMode):
    """The names of the operators that do more than allocate or view memory."""

    def __init__(self):
        super().__init__()
        self.names = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if not op.is_view and (name := op.overloadpacket.__name__) != "new_empty":
            self.names.append(name)
        return op(*args, **kwargs or {})


@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-5), (torch.bfloat16, 2e-2)])
def test_on_a_device_the_reference_accumulates_in_two_products(dtype, tolerance, transposed):
    left, right = torch.randn(3, 5, 7, 19).to(dtype), torch.randn(5, 7, 37).to(dtype)
    weights = torch.randn(4, 37, 19).mT if transposed else torch.randn(4, 19, 37)
    u = torch.randn(4, 5, 3)
    rows = torch.einsum("cnsa,nsb->ncab", left.double(), right.double())
    expected = weights + torch.einsum("tnc,ncab->tab", u.double(), rows)
    with (
        mock.patch.object(torch.Tensor, "is_cpu", False, create=True),
        Operators() as operators,
    ):
        KERNELS["factored_accumulate"][0](weights, u, left, right)
    assert_close(weights, expected, tolerance)
    narrow = ["_to_copy", "bmm", "bmm", "add_"]
    assert operators.names == (["bmm", "baddbmm_"] if dtype == torch.float32 else narrow)
