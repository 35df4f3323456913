"""The wording of `explain()`. Other tests read the facts behind it, through `choices`."""

import pytest
import torch

import fastlin
from fastlin import Sketch
from fastlin._runtime.log import Log
from fastlin.integrations.scipy import gauss_newton
from fastlin.theory import empirical_kernel
from tests import saved
from tests.helpers.gaussian_process import small_job
from tests.helpers.support import choices, distribution_of, forced


def test_a_log_keeps_each_remark_and_each_fact_once():
    log = Log()
    for size in 2, 3, 2:
        log.add("Data", f"batches of {size}", batch=size, names=["a", str(size)])
    log.kernels.add(("C++", "fold"))
    assert log.choices() == {"batch": [2, 3], "names": ["a", "2", "3"], "C++": ["fold"]}
    assert log.text({"Triton": "no GPU"}).splitlines() == [
        "Data        batches of 2",
        "            batches of 3",
        "Kernels     C++: fold",
        "            Triton is unavailable: no GPU",
    ]


def test_a_posterior_tells_its_whole_story_and_a_file_keeps_it(tmp_path):
    model, batches, _ = small_job(60, outputs=1, batch=1, hidden=60)
    settings = {"params": "all", "solver": Sketch(), "prior_std": 0.1, "noise_std": 0.5}
    posterior = fastlin.fit(model, batches[:10], "regression", **settings)
    for batch in batches[10:13]:
        posterior.update(batch)
    posterior.calibrate(batches[11:]).save(tmp_path / "file")
    text, _, since = posterior.explain().partition("\n\nIn prediction\n")
    assert "Solver      Sketch, in one pass" in text and "(for 10 rows" in text
    assert text.count("Updated") == 1 and "3 times since the fit above, and is now Sketch" in text
    assert f"nll {choices(posterior)['score'][0]:.4g} on 49 labels, so prior_std" in text
    assert text.endswith("; 2 training labels were left out") and "Self-check  agrees" in since
    loaded = fastlin.load(tmp_path / "file", model)
    assert loaded.explain().startswith(text)
    assert loaded._record.choices == posterior._record.choices
    assert choices(loaded)["rows"] == [13] and choices(loaded)["repeats"] == [2]
    assert not choices(loaded.calibrate(batches[13:]))["repeats"]


def test_the_parameters_are_a_choice_only_if_left_out():
    model, batches, _ = small_job(20)
    for params, chosen in (None, ["trainable"]), ("all", []):
        posterior = fastlin.fit(model, batches, "regression", params=params, noise_std=0.5)
        assert choices(posterior)["params"] == chosen


def test_an_older_file_has_its_words_and_no_choices():
    loaded = fastlin.load(saved.FOLDER / "sketch-2.safetensors", saved.wide_model())
    assert "Sketch" in loaded.explain() and not choices(loaded)


def test_operators_and_modules_say_how_they_run():
    model, batches, x = small_job(10)
    with forced("streamed"):
        assert "Schedule    streamed, because" in fastlin.linearize(model, x).explain()
    operator = gauss_newton(model, batches)
    assert "the model runs in every product" in operator.explain()
    operator @ torch.ones(operator.shape[1]).numpy()
    assert "one pass, kept as" in operator.explain()
    with pytest.warns(RuntimeWarning, match="subsample"):
        kernel = empirical_kernel(model, batches, max_rows=7)
    assert "6 outputs of 3 of the 10 examples" in kernel.explain()
    for params, words in ("last_layer", "plain tensor"), ("all", "runs eagerly"):
        module = fastlin.fit(model, batches, "classification", params=params).module()
        assert module.explain() == "not called yet"
        module(x)
        assert module.explain().startswith(words)


def test_explain_says_when_calibrated_scales_have_moved():
    model, batches, _ = small_job(120, batch=1, hidden=60)
    batches = [(x, y.argmax(1)) for x, y in batches]
    posterior = fastlin.fit(model, batches[:10], "classification", params="all", solver=Sketch(48))
    assert "since moved" not in posterior.calibrate(batches[80:]).update(batches[10]).explain()
    with pytest.warns(RuntimeWarning, match="noise_std raised"):
        posterior.update(batches[11:50]).update(batches[50:80])
    assert posterior.explain().count("an update has since moved") == 1
    assert f"raised to {posterior.noise_std:g}," in posterior.explain()
    assert (
        distribution_of(posterior).fitted_scales.noise_std
        > 0.1 * distribution_of(posterior).fitted_scales.prior_std
    )
