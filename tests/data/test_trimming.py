"""Grouping texts by length and trimming their padding changes no result."""

import contextlib
import math
import os
import re

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader

import fastlin
from fastlin import SGD, Exact, FastlinError, Sketch
from fastlin._operators import Store
from fastlin._solvers import checkpoint
from fastlin.integrations.transformers import score
from tests.helpers.graphs import like_a_gpu
from tests.helpers.padding import WIDTH, WORDS, shapes_seen, stock, texts, untrimmed
from tests.helpers.support import assert_close, choices
from tests.solvers.test_checkpoint import stopped_after

#: Llama and T5 normalise in float32, whatever their dtype.
CLOSE = 1e-5
MEMBERS = "output", "mean", "variance", "probs", "mutual_information", "softmax_variance"


def with_positions(data):
    return data | {"position_ids": (data["attention_mask"].cumsum(1) - 1).clamp_min(0)}


def with_targets(data, seed=5):
    targets = texts(len(data["input_ids"]), seed=seed, width=20)
    return data | {"labels": targets["input_ids"].masked_fill(targets["attention_mask"] == 0, -100)}


def left(**settings):
    return texts(side="left", **settings)


CASES = {
    "bert": ("bert", "SequenceClassification", texts),
    "tagger": ("bert", "TokenClassification", texts),
    # At some lengths its head's input is a slice, to which torch adds the bias in a second step.
    "longformer": ("longformer", "TokenClassification", texts),
    "gpt2": ("gpt2", "SequenceClassification", texts),
    "gpt2 text": ("gpt2", "CausalLM", texts),
    "gpt2 left, with positions": ("gpt2", "CausalLM", lambda **s: with_positions(left(**s))),
    "llama": ("llama", "CausalLM", texts),
    "llama left": ("llama", "CausalLM", left),
    "t5": ("t5", "Seq2SeqLM", lambda **s: with_targets(texts(**s))),
}


def case(name):
    family, kind, data = CASES[name]
    return stock(family, kind), data


def fit(model, data, task="classification", **settings):
    return fastlin.fit(model, data, task, progress=False, **settings)


def assert_same(got, expected, members=MEMBERS):
    mask = expected.mask
    assert torch.equal(got.mask, mask)
    for name in members:
        ours, theirs = getattr(got, name), getattr(expected, name)
        assert ours.shape == theirs.shape
        real = mask if expected.output.ndim > 2 or ours.ndim == 2 else slice(None)
        assert_close(ours[real], theirs[real], CLOSE)
    assert_close(got.samples[:, mask], expected.samples[:, mask], CLOSE)


def both(job):
    """What `job` gives by default, and with no trimming."""
    with untrimmed():
        expected = job()
    return job(), expected


def assert_trimming_changes_nothing(job, trimmed=True, members=MEMBERS):
    """`job` returns a posterior and a prediction."""
    (posterior, got), (plain, expected) = both(job)
    assert set(choices(posterior)["trimmed"]) == {trimmed} and not choices(plain)["trimmed"]
    assert_same(got, expected, members)
    return posterior


def predicting(model, train, new, *args, **settings):
    return lambda: (posterior := fit(model, train, *args, **settings), posterior.predict(new))


@pytest.mark.parametrize("name", CASES)
def test_a_last_layer_is_as_it_is_with_the_padding(name):
    model, data = case(name)
    assert_trimming_changes_nothing(predicting(model, data(), data(seed=1)))


def test_a_tagger_matches_its_posterior_written_out():
    model, train, new = stock("bert", "TokenClassification"), texts(), texts(seed=1)
    posterior = fit(model, train, prior_std=0.5, noise_std=0.2)
    prediction, real = posterior.predict(new), new["attention_mask"] > 0
    with torch.no_grad():
        F, G = (model.bert(**data)[0][data["attention_mask"] > 0] for data in (train, new))
        F, G = (nn.functional.pad(rows, (0, 1), value=1) for rows in (F, G))
        assert_close(prediction.output[real], model(**new).logits[real], 1e-12)
    covariance = (F.T @ F / 0.2**2 + torch.eye(17) / 0.5**2).inverse()
    assert choices(posterior)["trimmed"] == [True, True]
    assert_close(prediction.variance[real][:, 1], (G @ covariance * G).sum(1), 1e-9)
    assert not prediction.output[~real].any() and not prediction.variance[~real].any()


@pytest.mark.parametrize("name", ["bert", "tagger", "gpt2 left, with positions", "t5"])
def test_a_sketch_of_all_weights_has_the_same_rows(name):
    model, data = case(name)
    settings = {"params": "all", "solver": Sketch(64), "samples": 3}
    new = data(count=36, seed=1) if name in ("bert", "tagger") else data(count=2, width=10)
    posterior = assert_trimming_changes_nothing(predicting(model, data(), new, **settings))
    assert choices(posterior)["random"] == [name != "bert"]


def test_random_rows_do_not_depend_on_the_batches_and_differ_for_equal_examples():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 20)).double()
    x, new = torch.randn(1, 4).double().repeat(1500, 1), torch.randn(5, 4).double()
    settings = {"params": "all", "prior_std": 1.0, "noise_std": 20.0}
    loader = DataLoader(x, 50)
    first, *others = (
        fit(model, data, solver=Sketch(256), batch_size=size, **settings)
        for data, size in ((x, 100), (x, 30), (loader, None))
    )
    assert choices(first)["random"] == [True]
    for other in others:
        assert_close(other.predict(new).variance, first.predict(new).variance, 1e-9)
    # With the same signs, the copies would give one direction of the twenty.
    exact = fit(model, x, solver=Exact(), **settings).predict(x[:1]).variance
    assert_close(first.predict(x[:1]).variance, exact, 0.2)


@pytest.mark.parametrize("missing", [False, True])
def test_updates_and_missing_labels_keep_their_random_rows(missing):
    model, data = case("tagger")
    labels = torch.zeros(70, WIDTH, dtype=torch.long)
    labels[:30] = -100 * missing
    settings = {"params": "all", "prior_std": 0.01, "noise_std": 1.0}

    def job():
        posterior = fit(model, data() | {"labels": labels}, solver=Sketch(128), **settings)
        return posterior, posterior.update(data(seed=2)).predict(data(count=4, width=10))

    assert_trimming_changes_nothing(job)


@pytest.mark.parametrize("solver", [Exact(), Sketch(), SGD(epochs=2)])
def test_each_solver_and_the_covariance(solver):
    model, data = case("bert")
    job = predicting(model, data(), data(seed=1), solver=solver, params="*pooler*")
    (posterior, got), (_, expected) = both(job)
    assert choices(posterior)["trimmed"] == [True] * (1 if isinstance(solver, SGD) else 2)
    assert_same(got, expected)
    assert_close(got.covariance, expected.covariance, CLOSE)
    assert_close(got.covariances(7), expected.covariances(7), CLOSE)


@pytest.mark.parametrize("keep", [None, False])
def test_samples_of_a_whole_tagger_and_their_summaries(keep):
    model, data = case("tagger")
    posterior = fit(model, data(count=8), solver=SGD(epochs=1), params="all", samples=4)
    got, expected = both(lambda: posterior.predict(data(seed=1), keep_samples=keep))
    assert choices(posterior)["trimmed"] == [True]
    for name in MEMBERS:
        assert_close(getattr(got, name)[got.mask], getattr(expected, name)[got.mask], CLOSE)


@pytest.mark.parametrize("kind", ["SequenceClassification", "TokenClassification"])
@pytest.mark.parametrize("task", ["regression", "classification"])
def test_labels_follow_their_examples_through_a_fit_an_update_and_calibration(kind, task):
    model = stock("bert", kind)

    def labelled(seed):
        data, generator = texts(seed=seed), torch.Generator().manual_seed(seed)
        output = model(**data).logits.detach()
        output = output + 0.3 * torch.randn(output.shape, generator=generator)
        return data | {"labels": output if task == "regression" else output.argmax(-1)}

    def job():
        posterior = fit(model, labelled(0), task, params="last_layer").update(labelled(1))
        return posterior, posterior.calibrate(labelled(2)).predict(texts(seed=3))

    members = ("mean", "predictive_variance") if task == "regression" else MEMBERS
    assert_trimming_changes_nothing(job, members=members)


def test_calibration_on_a_sample_of_the_labels_draws_the_same_ones():
    model, data = case("gpt2 text")

    def job():
        posterior = fit(model, data(), memory="4MB")
        return posterior, posterior.calibrate(data(count=300, seed=2)).predict(data(count=4))

    assert_trimming_changes_nothing(job)


@pytest.mark.parametrize(
    ("name", "params"),
    [*((name, None) for name in ("gpt2 text", "gpt2 left", "llama left", "t5")), ("llama", "all")],
)
def test_token_scores(name, params):
    model, data = (stock("gpt2", "CausalLM"), left) if name == "gpt2 left" else case(name)
    posterior = fit(model, data(count=4, width=10), params=params, solver=Sketch(64))
    got, expected = both(lambda: score(posterior, batch_size=12, **data(count=36, seed=1)))
    assert choices(posterior)["trimmed"] == [True]
    assert torch.equal(got.mask, expected.mask) and torch.equal(got.tokens, expected.tokens)
    for member in ("log_prob", "variance", "entropy", "mutual_information", "novelty"):
        assert_close(getattr(got, member), getattr(expected, member), CLOSE)


@pytest.mark.parametrize("name", ["bert", "tagger", "llama left"])
@pytest.mark.parametrize("params", ["last_layer", "all"])
def test_a_guard_its_thresholds_and_its_hashes(name, params):
    model, data = case(name)
    train, held_out, new = data(), data(count=120, seed=1), data(seed=2)
    held_out = {key: torch.cat((train[key][:9], values)) for key, values in held_out.items()}
    if "llama" not in name:
        held_out["labels"] = model(**held_out).logits.argmax(-1).roll(1, 0)

    def job():
        guard = fastlin.guard(model, train, held_out, params=params, progress=False)
        return guard, guard.update(data(seed=3)).check(new)

    (guard, got), (plain, expected) = both(job)
    assert set(choices(guard)["trimmed"]) == {True} and choices(guard)["familiar"][0] >= 9
    assert torch.equal(guard._state.training.distinct, plain._state.training.distinct)
    assert torch.equal(guard._state.held_out.keys, plain._state.held_out.keys)
    real = slice(None) if name == "bert" else new["attention_mask"] > 0
    assert torch.equal(got.label[real], expected.label[real])
    for member in ("novelty", "risk", "probs"):
        assert getattr(got, member).isfinite().all()
        assert_close(getattr(got, member)[real], getattr(expected, member)[real], 1e-4)
    assert_close(got.p_value[real], expected.p_value[real], 0.02)  # rounding may break a tie


class Pooling(nn.Module):
    """Pools embeddings with its mask, unless `how` says otherwise."""

    def __init__(self, how="masked"):
        super().__init__()
        torch.manual_seed(0)
        self.how, self.embed = how, nn.Embedding(WORDS, 8).double()
        self.head = nn.Linear(8 * (WIDTH if how == "fixed" else 1), 3).double()

    def forward(self, input_ids, attention_mask, weights=None):
        x, mask = self.embed(input_ids).tanh(), attention_mask[..., None]
        if self.how == "fixed":
            return self.head((x * mask).flatten(1))
        if self.how == "pairs":
            x = (x * mask).unflatten(1, (-1, 2)).sum(2)
            return self.head(x.sum(1))
        if self.how == "neighbours":
            return self.head(((x + nn.functional.pad(x[:, 1:], (0, 0, 0, 1))) * mask).sum(1))
        if self.how == "weighted":
            return self.head((x * weights[..., None]).sum(1))
        pooled = x.mean(1) if self.how in ("unmasked", "zeros") else (x * mask).sum(1) / mask.sum(1)
        return self.head(pooled - pooled.mean(0) if self.how == "mixing" else pooled)


@pytest.mark.parametrize("how", ["unmasked", "fixed", "pairs", "neighbours", "weighted", "zeros"])
def test_a_model_that_needs_its_padding_keeps_it(how):
    model, data = Pooling(how), texts()
    if how == "zeros":
        nn.init.zeros_(model.head.weight)
    if how == "weighted":  # in one example alone, the padding counts
        data["weights"] = data["attention_mask"].double()
        data["weights"][11, -5:] = 1
    posterior = assert_trimming_changes_nothing(predicting(model, data, data), False)
    assert "keep their padding" in posterior.explain()


def test_a_head_that_is_plain_features_at_some_lengths_alone_counts_no_padding():
    class Tagger(Pooling):
        def forward(self, input_ids, attention_mask):
            x = self.embed(input_ids)
            if input_ids.shape[1] == WIDTH:
                return self.head(x)
            return (x[..., None, :] * self.head.weight).sum(-1) + self.head.bias

    job = predicting(Tagger(), texts(), texts(2, width=10), solver=Exact(), params="head.*")
    (posterior, got), (plain, expected) = both(job)
    assert choices(posterior)["trimmed"] == [True] and len(choices(posterior)["schedule"]) > 1
    assert posterior.prior_std == pytest.approx(plain.prior_std)
    assert_close(got.variance, expected.variance, CLOSE)


def test_examples_that_affect_each_other_stay_in_their_batches():
    model, data = Pooling("mixing"), texts()
    assert_trimming_changes_nothing(predicting(model, data, data, batch_size=16), False)


@pytest.mark.parametrize("family", ["gpt2", "bert"])
def test_left_padding_stays_where_positions_are_absolute(family):
    model = stock(family, "SequenceClassification")
    assert_trimming_changes_nothing(predicting(model, left(), left(seed=1)), False)


def test_a_softmax_over_tokens_keeps_the_low_logits_of_its_padding():
    model, new = stock("bert", "QuestionAnswering", num_labels=2), texts(seed=1)
    posterior = fit(model, texts(), output="start_logits")
    assert_close(posterior.predict(new).output, model(**new).start_logits.detach(), 1e-12)
    assert set(choices(posterior)["trimmed"]) == {False}


def test_arguments_by_position_an_empty_text_and_small_batches_that_share_a_pass():
    model, data = Pooling("weighted"), texts(2000)
    data["attention_mask"][7] = 0
    inputs = (data["input_ids"], data["attention_mask"], data["attention_mask"].double()), None
    posterior = assert_trimming_changes_nothing(predicting(model, inputs, inputs))
    assert True in choices(posterior)["shared_passes"]


def test_few_positions_run_and_the_users_own_batches_stay():
    model, data = stock("bert", "SequenceClassification"), texts(512)
    with shapes_seen(model) as seen:
        posterior = fit(model, data)
        posterior.predict(data)
    assert sum(map(math.prod, seen)) < 2 * 2 * data["attention_mask"].sum()  # padded, it is 7 times
    own = [{key: values[at : at + 128] for key, values in data.items()} for at in (0, 128)]
    with shapes_seen(model) as seen:
        fit(model, own).predict(own)
        fit(model, data, solver=SGD(epochs=1))
    assert {width for _, width in seen} == {WIDTH}


def test_a_module_gives_the_models_own_values_at_padding():
    model, data = case("tagger")
    new = {key: values[:30] for key, values in data().items()}
    module = fit(model, data()).module()
    assert_close(module(**new).mean, model(**new).logits.detach(), 1e-12)


def test_gradients_in_the_inputs_still_flow():
    model, data = stock("bert", "SequenceClassification"), texts()
    posterior, mask = fit(model, data), data["attention_mask"]
    x = model.get_input_embeddings()(data["input_ids"]).detach().requires_grad_()
    prediction = posterior.predict({"inputs_embeds": x, "attention_mask": mask})
    (found,) = torch.autograd.grad(prediction.mean.sum(), x)
    (expected,) = torch.autograd.grad(model(inputs_embeds=x, attention_mask=mask).logits.sum(), x)
    assert_close(found, expected, 1e-9)


def test_messages_name_examples_by_their_place_in_the_data():
    model, data = stock("bert", "SequenceClassification", num_labels=1), texts(300)
    labels = model(**data).logits.detach() + 0.1 * torch.randn(300, 1)
    labels[123] = 500
    with pytest.warns(RuntimeWarning, match="500 at example 123,"):
        posterior = fit(model, data | {"labels": labels}, "regression", params="last_layer")
    assert choices(posterior)["trimmed"] == [True]

    model, data = stock("bert", "SequenceClassification"), texts(300) | {"labels": torch.zeros(300)}
    data["labels"][217] = 7
    with pytest.raises(FastlinError, match="the batch of examples") as caught:
        fit(model, data).calibrate(data, batch_size=8)
    named = re.search(r"examples ([\d, ]+), of", str(caught.value))[1].split(", ")
    assert "217" in named and len(named) == 8


@pytest.mark.parametrize("began_trimmed", [True, False])
def test_a_checkpoint_resumes_in_the_order_that_it_began_in(began_trimmed, tmp_path, monkeypatch):
    monkeypatch.setattr(checkpoint, "INTERVAL", 0)
    monkeypatch.setattr(os, "fsync", lambda _: None)
    model, data = case("tagger")
    settings, new = {"params": "all", "solver": Sketch(64)}, data(count=4, width=10)
    with untrimmed():
        expected = fit(model, data(), **settings).predict(new)
    settings["checkpoint"] = tmp_path / "checkpoint"
    with contextlib.nullcontext() if began_trimmed else untrimmed(), stopped_after(1):
        fit(model, data(), **settings)
    assert_same(fit(model, data(), **settings).predict(new), expected)


def test_on_a_gpu_lengths_are_rounded_so_that_graphs_are_replayed():
    model, data, new = Pooling(), texts(1600), texts(4, width=10)
    settings = {"params": "all", "solver": Sketch(64)}
    with untrimmed():
        expected = fit(model, data, **settings).predict(new)
    with like_a_gpu() as graphs:
        posterior = fit(model, data, **settings)
        assert 1 <= len(graphs.made) <= 2 and graphs.replays > 25  # for eight lengths
    assert choices(posterior)["trimmed"] == choices(posterior)["replayed"] == [True]
    assert_same(posterior.predict(new), expected)


@pytest.mark.parametrize("task", ["classification", "regression"])
def test_sketched_rows_go_back_to_the_users_batches(task, tmp_path, monkeypatch):
    model, data = case("bert")
    train, new = data(), data(seed=2)
    if task == "regression":
        train["labels"] = torch.randn_like(model(**train).logits)
    solver = SGD(0.05, epochs=2, width=2048)
    settings = {"params": "all", "solver": solver, "batch_size": 7, "prior_std": 1.0}
    with untrimmed():
        expected = fit(model, train, task, **settings)
    with shapes_seen(model) as seen:
        got = fit(model, train, task, **settings)
    assert min(shape[1] for shape in seen) < WIDTH / 2
    monkeypatch.setattr(checkpoint, "INTERVAL", 0)
    monkeypatch.setattr(os, "fsync", lambda _: None)
    monkeypatch.setattr("fastlin._solvers.rows.Store", lambda _, device: Store(10**5, device))
    for saves in 2, got.report.steps // 2:  # in the pass, and then in the descent
        with stopped_after(saves):
            fit(model, train, task, checkpoint=tmp_path / "fit", **settings)
    for found in got, fit(model, train, task, checkpoint=tmp_path / "fit", **settings):
        assert found.report.residuals == pytest.approx(expected.report.residuals, rel=CLOSE)
        assert_same(found.predict(new), expected.predict(new), ("mean", "variance"))
