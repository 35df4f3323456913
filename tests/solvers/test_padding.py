"""An accelerator's states have rows that are padded apart. Nothing may come out otherwise."""

import copy
import warnings

import pytest
import torch

import fastlin
from fastlin import SGD, Exact, Projection, Sketch
from fastlin._runtime import memory
from tests.helpers.accelerators import padded_rows
from tests.helpers.support import assert_close, forced, offsets_of
from tests.helpers.zoo import build

JOBS = {
    "rows": ("all", SGD(epochs=2), "rows"),
    "factored": ("all", SGD(epochs=2), "factored"),
    "streamed": ("all", SGD(epochs=2), "streamed"),
    "features": ("last_layer", SGD(epochs=2), "features"),
    "sketched rows": ("all", SGD(epochs=2, width=10**4), "rows"),
    "projection": ("all", Projection(2), "rows"),
    "exact": ("all", Exact(), "rows"),
    "exact head": ("last_layer", Exact(), "features"),
    "sketch": ("all", Sketch(50), "rows"),
}


def life(name, task, folder):
    """What a user sees of a posterior that is fitted, resumed, saved, calibrated and updated."""
    (params, solver, schedule), (model, inputs) = JOBS[name], build("mlp")
    x, new, seen = inputs(12), inputs(4), []
    y = torch.randn(12, 3, dtype=torch.float64)
    data = x, y if task == "regression" else y.argmax(1)
    settings = {"params": params, "solver": solver, "samples": 3, "batch_size": 4}
    settings |= {"prior_std": 0.3, "noise_std": 0.2 * (name != "features"), "progress": False}
    folder.mkdir()

    def look(posterior):
        p = posterior.predict(new)
        seen.extend((p.samples, p.variance))
        if name != "sketch" and memory.column_multiple(x.device) > 1:
            assert offsets_of(posterior).stride(0) % 8 == 0 != offsets_of(posterior).shape[1] % 8
        return posterior

    with forced(schedule), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "fastlin:")
        for _ in "fitted", "resumed":
            fitted = look(fastlin.fit(model, data, task, checkpoint=folder / "fit", **settings))
        fitted.save(folder / "posterior")
        loaded = look(copy.deepcopy(fastlin.load(folder / "posterior", model)))
        look(loaded.calibrate(data))
        if isinstance(solver, Exact | Sketch):
            look(loaded.update((new, data[1][:4])))
    return seen


@pytest.mark.parametrize("task", ["regression", "classification"])
@pytest.mark.parametrize("name", JOBS)
def test_padding_changes_no_result(name, task, tmp_path, monkeypatch):
    monkeypatch.setattr("fastlin._solvers.checkpoint.INTERVAL", 0)
    monkeypatch.setattr("os.fsync", lambda _: None)
    expected = life(name, task, tmp_path / "plain")
    with padded_rows():
        got = life(name, task, tmp_path / "padded")
    for ours, theirs in zip(got, expected, strict=True):
        assert_close(ours, theirs, 1e-9)


def test_only_accelerators_pad():
    meta, matrix = torch.device("meta"), torch.ones(3, 10)
    assert memory.padded(matrix, matrix.device) is matrix
    moved = memory.padded(matrix, meta)
    assert (moved.shape, moved.stride()) == ((3, 10), (16, 1))
    assert memory.padded(moved, meta) is moved
    assert memory.allocate_padded((3, 16), torch.float32, meta, zero=True).is_contiguous()
