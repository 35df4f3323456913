"""The matmul helpers and the factored kernels, against dense float64 contractions."""

import importlib

import pytest
import torch

from fastlin import _kernels
from fastlin._kernels import state_dtype

matmul_module = importlib.import_module("fastlin._kernels.matmul")

TOLERANCE = {torch.float64: 1e-14, torch.float32: 2e-6, torch.bfloat16: 1.5e-2}
pytestmark = pytest.mark.parametrize("dtype", TOLERANCE, ids=str)
both_layouts = pytest.mark.parametrize("transposed", [False, True])


@pytest.fixture(autouse=True, params=["default", "oneDNN"])
def library(request, monkeypatch):
    torch.manual_seed(0)
    if request.param == "oneDNN" and not torch.backends.mkldnn.is_available():
        pytest.skip("this torch has no oneDNN")
    monkeypatch.setattr(matmul_module, "_ONEDNN_FROM", 1)
    with _kernels.using_library(request.param):
        assert _kernels.takes_onednn(torch.empty(0), 33, 35, 37) == (request.param == "oneDNN")
        yield


def check(got, expected, dtype):
    bound = TOLERANCE[dtype] * expected.abs().max().item()
    torch.testing.assert_close(got.double(), expected, rtol=0, atol=bound)


def layer_of_state(samples, a, b, transposed, dtype):
    """A layer's (T, A, B) slice of a wider state, and a check that the rest is left alone."""
    state = torch.randn(samples, a * b + 12, dtype=state_dtype(dtype))
    before = state.clone()
    flat = state[:, 5:-7]
    layer = flat.unflatten(1, (b, a)).mT if transposed else flat.unflatten(1, (a, b))
    return layer, lambda: all(
        torch.equal(state[:, rest], before[:, rest]) for rest in (slice(5), slice(-7, None))
    )


@pytest.mark.parametrize("layout", ["rows", "columns", "strided"])
def test_matmul(dtype, layout):
    a = torch.randn(13, 3, 35, dtype=dtype).transpose(0, 1)
    b = {
        "rows": torch.randn(35, 37, dtype=dtype),
        "columns": torch.randn(37, 35, dtype=dtype).T,
        "strided": torch.randn(35, 80, dtype=dtype)[:, 3:77:2],
    }[layout]
    bias = torch.randn(74, dtype=dtype)[::2]
    check(_kernels.matmul(a, b), a.double() @ b.double(), dtype)
    check(_kernels.matmul(a, b, bias), a.double() @ b.double() + bias.double(), dtype)


@pytest.mark.parametrize("rows, columns, thin", [(1, 37, False), (2, 37, True), (9, 36, False)])
def test_a_few_rows_times_a_large_matrix(dtype, rows, columns, thin, monkeypatch):
    monkeypatch.setattr(matmul_module, "_LARGE_MATRIX", 35 * 37)
    a, b = torch.randn(rows, 35, dtype=dtype), torch.randn(columns, 35, dtype=dtype).T
    check(_kernels.matmul(a, b), a.double() @ b.double(), dtype)
    has_library = _kernels.takes_onednn(a, 33, 35, 37)
    assert _kernels.takes_onednn(a, rows, 35, columns) == (thin and has_library)


@pytest.mark.parametrize("rows", [255, 259])
def test_a_tall_product_with_a_row_major_matrix(dtype, rows):
    a, b, bias = (torch.randn(s, dtype=dtype) for s in ((1, rows, 401), (401, 37), (74,)))
    with _kernels.logged(usage := set()):
        check(_kernels.matmul(a, b), a.double() @ b.double(), dtype)
        found = _kernels.matmul(a.mT.contiguous().mT, b, bias[::2])
    check(found, a.double() @ b.double() + bias[::2].double(), dtype)
    own = _kernels.takes_onednn(a, rows, 401, 37) and rows >= matmul_module._OWN_FROM
    assert usage == ({("C++", "matrix_product")} if own else set())


@both_layouts
def test_shared_right(dtype, transposed):
    a = torch.randn(33, 35, dtype=dtype)
    stack = layer_of_state(3, 35, 37, transposed, dtype)[0].to(dtype)
    check(_kernels.shared_right(a, stack), a.double() @ stack.double(), dtype)


@both_layouts
def test_add_products(dtype, transposed):
    out, rest_is_intact = layer_of_state(3, 35, 37, transposed, dtype)
    stack, b = torch.randn(3, 33, 35, dtype=dtype), torch.randn(33, 37, dtype=dtype)
    expected = out.double() + torch.einsum("tra,rb->tab", stack.double(), b.double())
    _kernels.add_products(out, stack, b)
    check(out, expected, dtype)
    assert rest_is_intact()


@both_layouts
@pytest.mark.parametrize(
    "sizes", [(1, 1, 1, 1, 1, 7), (3, 2, 5, 1, 19, 7), (4, 3, 5, 7, 35, 37), (2, 4, 3, 2, 9, 1)]
)
def test_factored(dtype, transposed, sizes):
    T, C, N, S, A, B = sizes
    weights, rest_is_intact = layer_of_state(T, A, B, transposed, dtype)
    left = torch.randn(N, S, C, A, dtype=dtype).permute(2, 0, 1, 3)
    right = torch.randn(S, N, B, dtype=dtype).transpose(0, 1)
    J = torch.einsum("cnsa,nsb->ncab", left.double(), right.double())

    products = _kernels.factored_products(weights, left, right)
    assert products.dtype == weights.dtype
    check(products, torch.einsum("tab,ncab->tnc", weights.double(), J), dtype)

    coefficients = torch.randn(T, N, C, dtype=weights.dtype)
    expected = weights.double() + torch.einsum("tnc,ncab->tab", coefficients.double(), J)
    _kernels.factored_accumulate(weights, coefficients, left, right)
    check(weights, expected, dtype)
    assert rest_is_intact()
