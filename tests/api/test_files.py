"""Saving and loading a posterior."""

import json
import os
import pickle
from unittest import mock

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from torch import nn

import fastlin
from fastlin import FastlinError
from fastlin._model import fingerprint
from fastlin._runtime import files
from tests import saved
from tests.helpers.oracle import ANY_PROGRESS
from tests.helpers.support import assert_close, choices, offsets_of
from tests.helpers.zoo import build

pytestmark = ANY_PROGRESS


@pytest.fixture
def path(tmp_path):
    return tmp_path / "posterior.safetensors"


@pytest.fixture
def posterior(path):
    posterior = fastlin.fit(saved.model(), saved.batches(), "regression", **saved.SETTINGS)
    posterior.save(path)
    return posterior


def rewrite(path, change):
    with safe_open(path, "pt") as file:
        metadata, tensors = file.metadata(), {k: file.get_tensor(k).clone() for k in file.keys()}
    header = json.loads(metadata["fastlin"])
    change(header)
    save_file(tensors, path, metadata | {"fastlin": json.dumps(header)})


@pytest.mark.parametrize("dtype", [None, torch.float32, torch.bfloat16])
@pytest.mark.parametrize("params", ["all", "last_layer"])
@pytest.mark.parametrize("name", ["cnn", "segmentation", "tied"])
def test_a_loaded_posterior_predicts_the_same(name, params, dtype, path):
    model, inputs = build(name)
    x = inputs(6)
    fitted = fastlin.fit(model, x, "classification", params=params, dtype=dtype, batch_size=4)
    fitted.save(str(path))
    loaded = fastlin.load(path, build(name)[0])
    assert (loaded.report, repr(loaded)) == (fitted.report, repr(fitted))
    assert choices(loaded) == choices(fitted) and choices(loaded)["solver"]
    assert torch.equal(loaded.predict(x).samples, fitted.predict(x).samples)
    assert torch.equal(loaded.predict(x).probs, fitted.predict(x).probs)


def test_a_large_posterior_outlives_its_file_and_can_replace_it(path):
    model, x = nn.Linear(600, 200), torch.randn(4, 600)
    fitted = fastlin.fit(model, x, "multilabel", solver=fastlin.SGD(epochs=1))
    fitted.save(path)
    loaded = fastlin.load(path, model)
    loaded.save(path)
    assert torch.equal(offsets_of(fastlin.load(path, model)), offsets_of(fitted))
    path.write_bytes(bytes(path.stat().st_size))
    assert torch.equal(offsets_of(loaded), offsets_of(fitted))


def test_a_file_in_format_1():
    posterior = fastlin.load(saved.FOLDER / "posterior-1.safetensors", saved.model())
    expected = json.loads((saved.FOLDER / "samples.json").read_text())
    samples = posterior.predict(saved.new_inputs()).samples
    assert_close(samples, torch.tensor(expected, dtype=torch.float64), 1e-12)
    assert (posterior.report.lr, posterior.report.steps) == (0.02, 9)


@pytest.mark.parametrize("name", ["posterior", "exact", "projection"])
def test_a_file_in_format_1_is_saved_again_with_the_digest(name, path):
    old, model, x = saved.FOLDER / f"{name}-1.safetensors", saved.model(), saved.new_inputs()
    posterior = fastlin.load(old, model)
    posterior.save(path)
    header = files.read(path, "posterior")[0]
    assert (header["format"], header["fitted"]["fingerprint"]) == (3, fingerprint(model))
    assert torch.equal(fastlin.load(path, model).predict(x).samples, posterior.predict(x).samples)
    model.register_buffer("unseen by format 1", torch.eye(2).to_sparse())
    with pytest.raises(FastlinError, match="not the ones"):
        posterior.predict(x)
    model[0].bias.data[0] += 1
    with pytest.raises(FastlinError, match="not the ones"):
        fastlin.load(old, model)


def test_a_damaged_file_in_format_1_is_refused(path):
    contents = (saved.FOLDER / "posterior-1.safetensors").read_bytes()
    path.write_bytes(contents[:-1] + bytes([contents[-1] ^ 1]))
    with pytest.raises(FastlinError, match="damaged"):
        fastlin.load(path, saved.model())


def test_a_file_whose_rows_have_changed_places_is_refused(path):
    files.write(path, "posterior", {}, {"offsets": (rows := torch.randn(2, 251))})
    path.write_bytes(path.read_bytes()[: -rows.nbytes] + rows.flip(0).numpy().tobytes())
    with pytest.raises(FastlinError, match="damaged"):
        files.read(path, "posterior")


def test_the_file_is_plain_safetensors_that_others_may_read(posterior, path):
    with safe_open(path, "pt") as file:
        assert json.loads(file.metadata()["fastlin"])["format"] == 3
        assert torch.equal(file.get_tensor("offsets"), offsets_of(posterior))
    ordinary = path.with_name("ordinary")
    ordinary.touch()
    assert path.stat().st_mode == ordinary.stat().st_mode


@pytest.mark.parametrize(
    "change",
    [
        lambda model: model[0].weight.data[0, 0].add_(1e-12),
        lambda model: model[2].weight.data.copy_(model[2].weight.flip(0)),
        lambda model: model.float(),
        lambda model: model.append(nn.Linear(2, 2).double()),
        lambda model: model.register_buffer("scale", torch.ones(1)),
    ],
)
def test_other_weights_are_refused(posterior, path, change):
    model = saved.model()
    change(model)
    with pytest.raises(FastlinError, match="not the ones that this posterior was fitted"):
        fastlin.load(path, model)


def test_a_wrapper_or_something_else_for_the_model_is_refused(posterior, path):
    with pytest.raises(FastlinError, match="not a wrapper"):
        fastlin.load(path, nn.Sequential(saved.model()))
    with pytest.raises(FastlinError, match=r"must be a torch\.nn\.Module"):
        fastlin.load(path, saved.model().state_dict())


def test_a_file_cut_short_anywhere_is_refused(posterior, path):
    contents = path.read_bytes()
    for length in (*range(0, len(contents), 61), len(contents) - 1):
        path.write_bytes(contents[:length])
        with pytest.raises(FastlinError, match="truncated"):
            fastlin.load(path, saved.model())


def test_a_bit_flipped_anywhere_is_refused(posterior, path):
    contents, model = path.read_bytes(), saved.model()
    for at in range(0, len(contents), 3):
        path.write_bytes(contents[:at] + bytes([contents[at] ^ 1]) + contents[at + 1 :])
        with pytest.raises(FastlinError, match=r"damaged|Upgrade"):
            fastlin.load(path, model)


def test_a_newer_format_is_refused(posterior, path):
    rewrite(path, lambda header: (header.clear(), header.update(format=4)))
    with pytest.raises(FastlinError, match=r"format 4.*Upgrade"):
        fastlin.load(path, saved.model())


def test_other_files_are_refused_and_never_unpickled(path):
    model = saved.model()
    writers = (
        lambda: torch.save(model.state_dict(), path),
        lambda: path.write_bytes(pickle.dumps([1, 2])),
        lambda: save_file({"offsets": torch.ones(2, 26)}, path),
    )
    for write in writers:
        write()
        with mock.patch("torch.load", side_effect=AssertionError):
            with pytest.raises(FastlinError, match="not a fastlin file"):
                fastlin.load(path, model)
    with pytest.raises(FastlinError, match="holds a checkpoint, not a posterior"):
        fastlin.load(saved.FOLDER / "checkpoint-1.safetensors", model)


def test_tensors_are_written_as_safetensors_would_but_a_piece_at_a_time(tmp_path):
    wide = torch.randn(3, 1 << 20)
    tensors = {str(dtype): torch.arange(3).to(dtype) for dtype in files._DTYPES}
    tensors |= {"padded": wide[:, :-3], "shared": wide[0], "transposed": torch.randn(2, 5).T}
    tensors |= {"empty": torch.ones(4, 0), "number": torch.tensor(2.0, dtype=torch.float64)}
    with mock.patch("torch.empty", wraps=torch.empty) as empty:
        files.write(ours := tmp_path / "ours", "posterior", {"note": "\u03c3"}, tensors)
    assert max(call.args[0].numel() for call in empty.call_args_list) <= 1 << 19
    for loaded in load_file(ours), files.read(ours, "posterior")[1]:
        torch.testing.assert_close(loaded, tensors, rtol=0, atol=0)
    contents = ours.read_bytes()
    start = 8 + int.from_bytes(contents[:8], "little")
    table = json.loads(contents[8:start])
    assert all((start + table[k]["data_offsets"][0]) % t.itemsize == 0 for k, t in tensors.items())


def test_bad_paths(posterior, tmp_path):
    for bad in (tmp_path, tmp_path / "missing" / "posterior"):
        with pytest.raises(FastlinError, match="Cannot write"):
            posterior.save(bad)
        with pytest.raises(FastlinError, match="Cannot read"):
            fastlin.load(bad, saved.model())
    with pytest.raises(FastlinError, match="string or a Path"):
        fastlin.load(saved.model(), tmp_path)


@pytest.mark.parametrize("stop", [OSError("No space left on device"), KeyboardInterrupt()])
@pytest.mark.parametrize("owner, step", [(files, "_save"), (os, "fsync"), (os, "replace")])
def test_a_write_that_fails_leaves_the_old_file_and_nothing_else(
    posterior, path, owner, step, stop
):
    before = path.read_bytes()
    other = fastlin.fit(saved.model(), saved.batches(), "classification")
    with mock.patch.object(owner, step, side_effect=stop):
        with pytest.raises(FastlinError if isinstance(stop, OSError) else KeyboardInterrupt):
            other.save(path)
    assert path.read_bytes() == before
    assert list(path.parent.iterdir()) == [path]


@pytest.mark.parametrize("name", ["exact", "projection"])
def test_calibrated_posteriors_in_format_1(name):
    posterior = fastlin.load(saved.FOLDER / f"{name}-1.safetensors", saved.model())
    p = posterior.predict(saved.new_inputs())
    for field, values in json.loads((saved.FOLDER / "calibrated.json").read_text())[name].items():
        assert_close(getattr(p, field), torch.tensor(values, dtype=torch.float64), 1e-12)
