"""A Hugging Face pipeline takes the place of the model, and plain strings that of its inputs."""

import datasets
import numpy as np
import pandas as pd
import pytest
import torch
from torch.utils.data import DataLoader

import fastlin
from tests.helpers.pipelines import LABELS, NAMES, TEXTS, pipeline_of
from tests.helpers.support import assert_close


@pytest.fixture(scope="module")
def pipe():
    return pipeline_of()


def encoded(pipe, *texts):
    return dict(pipe.tokenizer(*texts, padding=True, return_tensors="pt"))


def rows(texts, labels):
    return [{"text": text, "label": label} for text, label in zip(texts, labels, strict=True)]


def named(labels):
    return [NAMES[label] for label in labels]


FORMS = {
    "lists": lambda x, y: (x, y),
    "list of two": lambda x, y: [x, y],
    "names": lambda x, y: (tuple(x), named(y)),
    "arrays": lambda x, y: (np.array(x), np.array(named(y))),
    "series": lambda x, y: (
        pd.Series(x, range(7, 7 + len(x))),
        pd.Series(y, range(7, 7 + len(x)))[::-1],
    ),
    "frame": lambda x, y: pd.DataFrame({"id": range(len(x)), "review": x, "label": named(y)}),
    "mapping": lambda x, y: {"text": x, "url": ["u"] * len(x), "labels": y},
    "pairs": lambda x, y: list(zip(x, named(y), strict=True)),
    "rows": rows,
    "datasets": lambda x, y: datasets.Dataset.from_dict({"sentence": x, "label": y}),
    "columns": lambda x, y: (datasets.Dataset.from_dict({"text": x})["text"], y),
    "loader of pairs": lambda x, y: DataLoader(list(zip(x, y, strict=True)), 16),
    "loader of rows": lambda x, y: DataLoader(rows(x, named(y)), 16),
    "batches": lambda x, y: [(x[:20], y[:20]), (x[20:], y[20:])],
}


@pytest.mark.parametrize("form", FORMS)
def test_texts_in_any_form_give_what_their_tokens_do(pipe, form):
    def results(model, make):
        train, rest = make(TEXTS[:40], LABELS[:40]), make(TEXTS[40:], LABELS[40:])
        posterior = fastlin.fit(model, train, "classification", prior_std=1, noise_std=0.5)
        prediction = posterior.update(train).calibrate(rest).predict(rest)
        verdict = fastlin.guard(model, train, rest).check(train)
        return prediction.variance, prediction.probs, verdict.novelty, verdict.probs

    expected = results(pipe.model, lambda x, y: (encoded(pipe, x), torch.tensor(y)))
    for got, wanted in zip(results(pipe, FORMS[form]), expected, strict=True):
        assert_close(got, wanted, 1e-5)


def test_the_output_is_the_pipelines_and_survives_a_file(pipe, tmp_path):
    fastlin.fit(pipe, TEXTS[:40], "classification").save(tmp_path / "posterior")
    fastlin.guard(pipe, TEXTS[:40], (TEXTS[40:], LABELS[40:])).save(tmp_path / "guard")
    posterior, guard = (fastlin.load(tmp_path / name, pipe) for name in ("posterior", "guard"))
    pair = {"text": TEXTS[0], "text_pair": TEXTS[1]}
    for given in TEXTS[0], TEXTS[:2], tuple(TEXTS[:2]), pair, [pair, pair]:
        said = pipe(list(given) if isinstance(given, tuple) else given)
        said = said if isinstance(said, list) else [said]
        scores = posterior.predict(given).output.softmax(1).amax(1)
        assert scores.tolist() == pytest.approx([one["score"] for one in said], 1e-6)
        assert named(guard.check(given).label) == [one["label"] for one in said]
    assert posterior.predict(encoded(pipe, TEXTS[:2])).output.shape == (2, 2)
    assert "other" in str(guard.evaluate((["a film"] * 3, named([0, 1, 0])), {"other": ["x y"]}))


@pytest.mark.parametrize("task", ["token-classification", "text-generation"])
def test_an_output_for_each_token(task):
    pipe = pipeline_of(task)
    alone = [{"input_ids": pipe.tokenizer(t, return_tensors="pt").input_ids} for t in TEXTS[:9]]
    scales = {"prior_std": 1, "noise_std": 0.5}
    got = fastlin.fit(pipe, TEXTS[:9], "classification", **scales).predict(TEXTS[:9])
    expected = fastlin.fit(pipe.model, alone, "classification", **scales).predict(alone)
    assert_close(got.variance[got.mask], expected.variance[expected.mask], 1e-8)


def test_weights_beside_texts(pipe):
    table = pd.DataFrame({"text": TEXTS[:20], "count": [2.0] * 10 + [0.0] * 10})
    scales = {"prior_std": 1, "noise_std": 0.5}
    got = fastlin.fit(pipe, table, "classification", weights="count", **scales)
    expected = fastlin.fit(pipe, 2 * TEXTS[:10], "classification", **scales)
    assert_close(got.predict(TEXTS[50:]).variance, expected.predict(TEXTS[50:]).variance, 1e-8)


def test_long_texts_are_cut_only_if_the_pipeline_cuts_them(pipe):
    with pytest.raises(fastlin.FastlinError, match=r"Text 1 has 30 tokens.*truncation=True"):
        fastlin.fit(pipe, ["a film", "dull " * 30], "classification")
    posterior = fastlin.fit(pipeline_of(truncation=True), TEXTS, "classification")
    long, short = posterior.predict(["dull " * 30, "dull " * 20]).variance
    assert_close(long, short, 1e-12)


@pytest.mark.parametrize(
    "data, message",
    [
        (pd.Series(["a film", None]), "Text 1 is (None|nan)"),
        ((["a", "the"], ["good", "Bad"]), "'Bad' is not among"),
        ({"premise": ["a"], "hypothesis": ["the"]}, "'premise', 'hypothesis' all hold strings"),
        ([], "empty"),
    ],
)
def test_bad_texts_are_named(pipe, data, message):
    with pytest.raises(fastlin.FastlinError, match=message):
        fastlin.fit(pipe, data, "classification")


def test_strings_without_a_pipeline_get_advice(pipe):
    with pytest.raises(fastlin.FastlinError, match="pipeline"):
        fastlin.fit(pipe.model, TEXTS, "classification")


def test_a_fast_tokenizers_own_mapping_needs_no_labels(pipe):
    encoding = pipe.tokenizer(TEXTS[:9], padding=True, return_tensors="pt")
    got, expected = (
        fastlin.fit(pipe.model, data, "classification").predict(data).variance
        for data in (encoding, dict(encoding))
    )
    assert torch.equal(got, expected)
