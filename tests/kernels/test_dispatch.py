"""The choice of back end: a faulty or absent one never changes a result."""

import sys
import warnings

import pytest
import torch

from fastlin import _kernels
from fastlin._kernels import Segments, cpu, dispatch

pytestmark = pytest.mark.usefixtures("fresh_dispatch")

CPU = torch.device("cpu")
working_products = cpu.row_products


def who_multiplies(rows=None):
    """Run one product, check it, and name the back end that ran."""
    usage = set()
    rows = torch.ones(2, 70) if rows is None else rows
    with _kernels.logged(usage):
        got = _kernels.row_products(torch.full((3, 80), 2.0), rows, Segments([(5, 75)]))
    assert torch.equal(got, torch.full((3, 2), 140.0))
    ((label, name),) = usage
    assert name == "row_products"
    return label


def raises(*args):
    raise RuntimeError("launch failed")


def scribbles(offsets, rows, segments):
    result = working_products(offsets, rows, segments)
    offsets[0, 0] += 1
    return result


FAULTS = {
    "wrong": (lambda *args: working_products(*args) * 1.001, "off by"),
    "nan": (lambda *args: working_products(*args) * torch.nan, "off by nan"),
    "transposed": (lambda *args: working_products(*args).T, "wrong shapes"),
    "widened": (lambda *args: working_products(*args).double(), "wrong shapes or dtypes"),
    "raises": (raises, "RuntimeError: launch failed"),
    "scribbles": (scribbles, "off by"),
    "if aligned": (lambda *a: working_products(*a) * (1 + (a[0].shape[1] % 8 == 0)), "off by"),
}


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16], ids=str)
def test_every_compiled_kernel_passes_its_check(compiled, dtype):
    names = [name for name in dispatch.KERNELS if hasattr(cpu, name)]
    assert len(names) >= 7
    for name in names:
        assert dispatch.choose(name, CPU, dtype) == ("C++", getattr(cpu, name))


def test_the_extension_runs():
    assert _kernels.missing(CPU) == {}
    assert who_multiplies() == "C++"


@pytest.mark.parametrize("fault", FAULTS)
def test_a_faulty_kernel_warns_once_and_is_replaced(monkeypatch, fault):
    kernel, message = FAULTS[fault]
    monkeypatch.setattr(cpu, "row_products", kernel)
    with pytest.warns(RuntimeWarning, match=f"row_products failed its check.*{message}") as caught:
        assert [who_multiplies(), who_multiplies()] == ["PyTorch"] * 2
    assert [warning.filename for warning in caught] == [__file__]
    assert dispatch.choose("row_step", CPU, torch.float32)[0] == "C++"


def test_an_unexpected_warning_fails_a_test(monkeypatch):
    monkeypatch.setattr(cpu, "row_products", raises)
    with pytest.raises(RuntimeWarning):
        who_multiplies()


def test_each_dtype_is_checked(monkeypatch):
    def wrong_in_bfloat16(offsets, rows, segments):
        return working_products(offsets, rows, segments) * (1 if rows.itemsize == 4 else 2)

    monkeypatch.setattr(cpu, "row_products", wrong_in_bfloat16)
    assert who_multiplies() == "C++"
    with pytest.warns(RuntimeWarning, match="bfloat16"):
        assert who_multiplies(torch.ones(2, 70, dtype=torch.bfloat16)) == "PyTorch"


def test_declining_one_call_is_silent_and_spares_the_next():
    assert who_multiplies(torch.ones(70, 2).T) == "PyTorch"
    assert who_multiplies() == "C++"


def test_a_missing_extension(monkeypatch):
    monkeypatch.setitem(sys.modules, "fastlin._cpu_ext", None)
    with pytest.warns(RuntimeWarning, match="not built"):
        assert who_multiplies() == "PyTorch"
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert who_multiplies() == "PyTorch"
    assert "not built" in _kernels.missing(CPU)["C++"]


def test_an_unknown_variant(monkeypatch):
    monkeypatch.setenv("FASTLIN_CPU_VARIANT", "MMX")
    with pytest.warns(RuntimeWarning, match="MMX"):
        assert who_multiplies() == "PyTorch"
    assert "FASTLIN_CPU_VARIANT is MMX" in _kernels.missing(CPU)["C++"]


def test_the_check_leaves_the_global_generator_alone():
    before = torch.get_rng_state()
    who_multiplies()
    assert torch.equal(torch.get_rng_state(), before)
