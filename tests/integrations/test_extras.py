"""A library that is missing is reported with the extra that installs it."""

import importlib
import sys

import pytest

from fastlin import FastlinError


@pytest.mark.parametrize("library", ["laplace", "curvlinops", "torch_uncertainty", "botorch"])
def test_the_error_names_the_extra(library, monkeypatch):
    module = f"fastlin.integrations.{library}"
    monkeypatch.delitem(sys.modules, module, raising=False)
    for name in {library, *(name for name in sys.modules if name.startswith(f"{library}."))}:
        monkeypatch.setitem(sys.modules, name, None)
    with pytest.raises(ImportError, match=rf"\[{library.replace('_', '-')}\]") as caught:
        importlib.import_module(module)
    assert isinstance(caught.value, FastlinError)
