"""Tiny Hugging Face models, as they come, against the dense Gaussian process."""

import copy

import datasets
import peft
import pytest
import torch
import transformers as T
from torch import nn

import fastlin
from fastlin import SGD, FastlinError, Sketch
from fastlin._forms import spectral
from fastlin._tape import examples
from fastlin.integrations.transformers import _tokens, generate, score
from tests.helpers.allocations import Allocations
from tests.helpers.oracle import ANY_PROGRESS
from tests.helpers.support import assert_close, choices

pytestmark = ANY_PROGRESS
V, SCALES = 13, {"prior_std": 0.3, "noise_std": 0.2}
SPECIAL = {"vocab_size": V, "pad_token_id": 0, "eos_token_id": 1, "bos_token_id": 2}
BERT = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 8}


def build(kind, **settings):
    torch.manual_seed(0)
    settings = SPECIAL | settings
    if kind == "gpt2":
        model = T.GPT2LMHeadModel(
            T.GPT2Config(
                n_embd=8, n_layer=1, n_head=2, n_positions=64, initializer_range=0.4, **settings
            )
        )
    elif kind == "llama":
        model = T.LlamaForCausalLM(
            T.LlamaConfig(
                **BERT,
                num_key_value_heads=1,
                initializer_range=0.4,
                tie_word_embeddings=True,
                **settings,
            )
        )
    elif kind == "t5":
        model = T.T5ForConditionalGeneration(
            T.T5Config(
                d_model=8,
                d_kv=4,
                d_ff=8,
                num_layers=1,
                num_heads=2,
                decoder_start_token_id=0,
                **settings,
            )
        )
    else:
        config = T.BertConfig(**BERT, max_position_embeddings=16, initializer_range=0.4, **settings)
        model = getattr(T, {"bert": "BertForMaskedLM"}.get(kind, kind))(config)
    return model.double().eval()


def with_lora(model):
    targets = {"gpt2": ["c_attn"], "llama": ["q_proj", "v_proj"], "t5": ["q", "v"]}.get(
        model.config.model_type, ["query", "value"]
    )
    settings = {"fan_in_fan_out": model.config.model_type == "gpt2", "init_lora_weights": False}
    return (
        peft.get_peft_model(model, peft.LoraConfig(r=2, target_modules=targets, **settings))
        .double()
        .eval()
    )


def text(lengths, side="right", seed=0, labels=False):
    ids = torch.randint(
        3, V, (len(lengths), max(lengths)), generator=torch.Generator().manual_seed(seed)
    )
    mask = torch.arange(max(lengths)) < torch.tensor(lengths)[:, None]
    mask = mask if side == "right" else mask.flip(1)
    batch = {"input_ids": ids * mask, "attention_mask": mask.long()}
    return batch | ({"labels": ids.where(mask, -100)} if labels else {})


def translation(lengths, side, seed=0):
    """Targets as long as the sources, but padded otherwise."""
    return text(lengths, side, seed) | {
        "labels": text(lengths[::-1], seed=seed + 9, labels=True)["labels"]
    }


def rows(outputs, parameters):
    def row(output):
        found = torch.autograd.grad(output, parameters, retain_graph=True, materialize_grads=True)
        return torch.cat([gradient.flatten() for gradient in found])

    return torch.stack([row(output) for output in outputs.flatten()])


def covariance(J):
    return torch.linalg.inv(J.T @ J / 0.2**2 + torch.eye(J.shape[1]) / 0.3**2)


def reference(model, params):
    """A model for plain autograd, and the parameters that `params` stands for in it."""
    model = copy.deepcopy(model)
    if params != "last_layer":
        return model, [p for p in model.parameters() if p.requires_grad or params == "all"]
    head = model.get_output_embeddings()
    head.weight = nn.Parameter(head.weight.detach().clone())
    return model, list(head.parameters())


def real(kind, batch):
    return batch["labels"] != -100 if kind == "t5" else batch["attention_mask"].bool()


def jobs(kind, params, side="right"):
    model = with_lora(build(kind)) if params == "trainable" else build(kind)
    make = translation if kind == "t5" else text
    return model, [make([4, 2], side), make([1, 3], side, 1)], make([2, 3], side, 2)


@pytest.mark.parametrize("side", ["left", "right"])
@pytest.mark.parametrize("kind", ["gpt2", "llama", "bert", "t5"])
@pytest.mark.parametrize(
    ("params", "solver"),
    [("last_layer", None), ("last_layer", Sketch()), ("trainable", None), ("all", Sketch())],
)
def test_unmasked_tokens_have_the_dense_posterior(kind, side, params, solver, tmp_path):
    model, data, new = jobs(kind, params, side)
    plain, parameters = reference(model, params)
    J = torch.cat([rows(plain(**batch).logits[real(kind, batch)], parameters) for batch in data])
    K = rows(plain(**new).logits[real(kind, new)], parameters)
    fastlin.fit(model, data, "classification", params=params, solver=solver, **SCALES).save(
        tmp_path / "p"
    )
    p = fastlin.load(tmp_path / "p", model).predict(new)
    assert p.mask.equal(real(kind, new))
    assert_close(p.variance[p.mask].flatten(), (K @ covariance(J) * K).sum(1), 1e-4)


def test_new_adapters_need_no_survey_of_each_batch(monkeypatch):
    """Their second matrices are zero, so no cotangent shows where the first ones' examples are."""
    model = peft.get_peft_model(build("llama"), peft.LoraConfig(r=2)).double().eval()
    data, new, probes = [text([2, 1], seed=n) for n in range(3)], text([3, 2], seed=9), []
    probe = examples._probe
    monkeypatch.setattr(examples, "_probe", lambda *given: probes.append(1) or probe(*given))
    settings = {"params": "trainable", "solver": Sketch(), **SCALES}
    posterior = fastlin.fit(model, data, "classification", **settings)
    assert len(probes) == 1
    parameters = [p for p in model.parameters() if p.requires_grad]
    J = torch.cat([rows(model(**batch).logits[real("llama", batch)], parameters) for batch in data])
    K, p = rows(model(**new).logits[real("llama", new)], parameters), posterior.predict(new)
    assert_close(p.variance[p.mask].flatten(), (K @ covariance(J) * K).sum(1), 1e-4)


def test_a_tied_parameter_can_be_named():
    model, data, new = jobs("gpt2", "last_layer")
    tied = [model.lm_head.weight]
    J = torch.cat([rows(model(**batch).logits[real("gpt2", batch)], tied) for batch in data])
    K = rows(model(**new).logits, tied)
    p = fastlin.fit(model, data, "classification", params="lm_head.weight", **SCALES).predict(new)
    assert_close(p.variance.flatten(), (K @ covariance(J) * K).sum(1), 1e-6)


@pytest.mark.parametrize("params", ["last_layer", "trainable"])
def test_samples_that_are_not_held_and_random_rows(params, monkeypatch, tmp_path):
    model, _, new = jobs("llama", params)
    data, settings = text([6, 3, 5, 4] * 40), {"params": params, **SCALES}
    expected = fastlin.fit(model, data, "classification", **settings).predict(new)
    monkeypatch.setattr(spectral, "MOST_HELD", 0)
    for solver in None, Sketch():
        fastlin.fit(model, data, "classification", solver=solver, **settings).save(tmp_path / "p")
        p = (posterior := fastlin.load(tmp_path / "p", model)).predict(new)
        if params == "last_layer":
            assert_close(p.covariance, expected.covariance, 1e-8)
            assert solver or torch.allclose(p.samples, expected.samples)
        else:
            assert solver is None or choices(posterior)["rows"] < choices(posterior)["outputs"] == [
                720 * V
            ]
            ratios = (p.variance / expected.variance)[p.mask][:, 1:]  # bounds for any of 12 seeds
            assert (ratios - 1).abs().mean() < 0.2 and 0.9 < ratios.median() < 1.15


@pytest.mark.parametrize("side", ["left", "right"])
def test_a_causal_model_s_labels_are_shifted_once(side):
    model, batch = build("gpt2"), text([6, 3, 5, 4] * 3, side, labels=True)
    posterior = fastlin.fit(model, batch, "classification", prior_std=1e-9).calibrate(batch)
    ids, mask = batch["input_ids"], batch["attention_mask"].bool()
    counted = mask[:, :-1] & mask[:, 1:]
    p = posterior.predict(batch)
    nll = -p.probs[:, :-1].gather(2, ids[:, 1:, None])[counted].log().mean()
    chosen = choices(posterior)
    assert chosen["score"] + chosen["labels"] == pytest.approx([float(nll), 42], rel=1e-4)
    shifted = batch | {"labels": nn.functional.pad(batch["labels"][:, 1:], (0, 1), value=-100)}
    chosen = choices(posterior.calibrate(shifted))
    assert chosen["score"] + chosen["labels"] == pytest.approx([float(nll), 42], rel=1e-4)


def test_a_sequence_to_sequence_model_needs_its_targets():
    with pytest.raises(FastlinError, match="decoder_input_ids"):
        fastlin.fit(build("t5"), text([3, 3]), "classification")


def test_a_cache_is_refused():
    model, ids = build("gpt2"), text([5])["input_ids"]
    posterior = fastlin.fit(model, {"input_ids": ids}, "classification")
    cache = model(ids[:, :4], use_cache=True).past_key_values
    with pytest.raises(FastlinError, match="whole sequence"):
        posterior.predict({"input_ids": ids[:, 4:], "past_key_values": cache})


@pytest.mark.parametrize(
    ("more", "output", "cached"),
    [
        ({}, None, False),
        ({}, "logits", False),
        ({"use_cache": True}, None, True),
        ({"position_ids": torch.tensor([[0, 1, 0, 1, 2]])}, None, True),
        ({}, lambda out: out.logits + out.past_key_values.get_seq_length(), True),
    ],
)
def test_the_model_builds_no_cache_unless_the_output_may_depend_on_it(more, output, cached):
    model, inputs = build("llama"), {"input_ids": text([5])["input_ids"]} | more
    expected, caches = (output if callable(output) else lambda out: out.logits)(model(**inputs)), []
    model.register_forward_hook(lambda _, __, out: caches.append(out.past_key_values is not None))
    posterior = fastlin.fit(model, [inputs], "classification", output=output)
    assert_close(posterior.predict([inputs]).output, expected.detach(), 1e-10)
    assert model.config.use_cache and set(caches) == {cached}


@pytest.mark.parametrize("keep", [True, False])
def test_batches_of_unequal_length_are_padded(keep):
    model, batches = (
        build("BertForTokenClassification", num_labels=3),
        [text([3, 2]), text([5], seed=1)],
    )
    posterior = fastlin.fit(model, batches, "classification")
    p, parts = posterior.predict(batches, keep_samples=keep), list(map(posterior.predict, batches))
    assert p.mask.sum(1).tolist() == [3, 2, 5] and p.mask.shape == (3, 5)
    for name in "mean", "variance", "probs", "softmax_variance", "mutual_information":
        assert_close(
            getattr(p, name)[p.mask], torch.cat([getattr(q, name)[q.mask] for q in parts]), 1e-12
        )
    if keep:
        assert_close(p.covariance.diagonal(), p.variance.flatten(), 1e-12)


def test_a_long_input_is_summarised_a_few_positions_at_a_time():
    model, batch = build("gpt2", vocab_size=3000).float(), text([60])
    expected = fastlin.fit(model, batch, "classification").predict(batch)
    posterior = fastlin.fit(model, batch, "classification", memory="8MB")
    with Allocations() as seen:
        p = posterior.predict(batch, keep_samples=False)
    assert seen.largest < expected.samples.nbytes / 3
    assert_close(p.mutual_information, expected.mutual_information.double(), 1e-3)


def test_bfloat16_keeps_its_rank():
    model, data, new = jobs("llama", "trainable")
    model, settings = model.bfloat16(), {"params": "trainable", "prior_std": 1.0, "noise_std": 0.02}
    p, wide = (
        fastlin.fit(model, data, "classification", dtype=dtype, **settings).predict(new)
        for dtype in (None, torch.float32)
    )
    assert float(p.variance[p.mask].mean() / wide.variance[p.mask].mean()) == pytest.approx(
        1, abs=0.2
    )


@pytest.mark.parametrize("form", ["lists", "torch", "numpy", "iterable", "rows"])
def test_a_data_set_of_ragged_rows_and_other_columns(form):
    model, batch = build("BertForSequenceClassification"), text([4, 2, 5, 3] * 10)
    ids = [row[row > 0].tolist() for row in batch["input_ids"]]
    data = datasets.Dataset.from_dict(
        {"text": ["words"] * 40, "idx": range(40), "input_ids": ids, "label": [0, 1] * 20}
    )
    forms = {"lists": lambda: data, "iterable": data.to_iterable_dataset, "rows": data.to_list}
    data = forms.get(form, lambda: data.with_format(form))()
    expected = fastlin.fit(model, batch, "classification").calibrate(
        (batch, torch.tensor([0, 1] * 20))
    )
    got = fastlin.fit(model, data, "classification").calibrate(data)
    assert_close(got.predict(data).variance, expected.predict(batch).variance, 1e-7)


def test_a_data_set_that_cannot_be_used_says_why():
    model, raw = build("gpt2"), datasets.Dataset.from_dict({"text": ["a", "b"]})
    for data, message in (raw, "Tokenise it"), (datasets.DatasetDict(train=raw), "several splits"):
        with pytest.raises(FastlinError, match=message):
            fastlin.fit(model, data, "classification")


def last_answers(returned):
    return returned.logits[:, -1, [3, 4, 5, 6]]


RECIPES = {
    "multiple choice": ("gpt2", "classification", last_answers, None),
    "tokens": ("BertForTokenClassification", "classification", None, "classifier"),
    "answer spans": ("BertForQuestionAnswering", "classification", "start_logits", "qa_outputs"),
    "reward": ("BertForSequenceClassification", "multilabel", None, "classifier"),
    "embeddings": ("BertModel", "multilabel", "pooler_output", "pooler"),
}


@pytest.mark.parametrize("recipe", RECIPES)
def test_recipes(recipe):
    """Sequences have as many tokens as there are answers or labels, which must not be confused."""
    kind, task, output, head = RECIPES[recipe]
    model = build(kind, num_labels={"reward": 1, "tokens": 4}.get(recipe, 2))
    data, new = text([4, 2, 3], "left"), text([2, 4], "left", 1)
    plain, parameters = (
        (model, list(getattr(model, head).parameters())) if head else reference(model, "last_layer")
    )

    def outputs(batch):
        found = plain(**batch)
        found = output(found) if callable(output) else found[output or "logits"]
        return found[real(kind, batch)] if recipe in ("tokens", "answer spans") else found

    J, K = (rows(outputs(batch), parameters) for batch in (data, new))
    p = fastlin.fit(model, data, task, output=output, **SCALES).predict(new)
    assert_close(p.variance[p.mask].flatten(), (K @ covariance(J) * K).sum(1), 1e-6)
    if recipe == "answer spans":
        assert (p.probs[~p.mask] == 0).all() and torch.allclose(
            p.probs.sum(1), torch.ones(2).double()
        )


def scored(kind, params, solver=None, **settings):
    model, data, _ = jobs(kind, params)
    new = translation([4, 3], "right", 2) if kind == "t5" else text([4, 3], seed=2)
    posterior = fastlin.fit(
        model, data, "classification", params=params, solver=solver, **SCALES | settings
    )
    return model, data, new, posterior


@pytest.mark.parametrize("kind", ["gpt2", "llama", "t5"])
@pytest.mark.parametrize(
    ("params", "solver"),
    [("last_layer", None), ("last_layer", Sketch()), ("trainable", None), ("all", Sketch())],
)
def test_scores_are_those_of_the_dense_posterior(kind, params, solver):
    model, data, new, posterior = scored(kind, params, solver)
    plain, parameters = reference(model, params)
    J = torch.cat([rows(plain(**batch).logits[real(kind, batch)], parameters) for batch in data])
    found, logs = score(posterior, **new), plain(**new).logits.log_softmax(2)
    mask = real(kind, new)
    if kind != "t5":
        logs, mask[:, 0] = logs.roll(1, 1), False
    own = logs.gather(2, found.tokens.clamp_min(0)[..., None])[..., 0][mask]
    K, logs = rows(own, parameters), logs.detach()[mask]
    assert found.mask.equal(mask) and not found.variance[~mask].any()
    assert_close(found.log_prob[mask], own.detach(), 1e-10)
    assert_close(found.variance[mask], (K @ covariance(J) * K).sum(1), 1e-4)
    assert_close(found.entropy[mask], -(logs.exp() * logs).sum(1), 1e-10)
    assert_close(found.max_prob[mask], logs.exp().amax(1), 1e-10)
    assert_close(found.mean("log_prob")[1], found.log_prob[1][mask[1]].mean(), 1e-12)


@pytest.mark.parametrize("prior_std", [0.003, 0.3])
@pytest.mark.parametrize(
    ("params", "solver"),
    [("last_layer", None), ("trainable", Sketch()), ("last_layer", SGD(epochs=1))],
)
def test_scores_match_many_samples_where_most_tokens_are_lumped(
    params, solver, prior_std, monkeypatch
):
    monkeypatch.setattr(_tokens, "_LIKELIEST", 6)
    monkeypatch.setattr(_tokens, "_MOST_WORK", 0)
    _, _, new, posterior = scored("llama", params, solver, samples=3000, prior_std=prior_std)
    found, p = score(posterior, **new), posterior.predict(new)
    mask = found.mask[:, 1:]
    assert (
        (found.mutual_information[:, 1:] / p.mutual_information[:, :-1])[mask] - 1
    ).abs().max() < 0.1 + prior_std / 2
    slopes = nn.functional.one_hot(new["input_ids"][:, 1:], V) - p.output[:, :-1].softmax(2)
    variance = ((p.samples - p.output)[:, :, :-1] * slopes).sum(3).var(0)
    assert ((found.variance[:, 1:] / variance)[mask] - 1).abs().max() < 0.1


def dense_novelty(kind, model, params, data, new):
    """The trace of the centred logits' covariance at each position, over the prior's."""
    plain, parameters = reference(model, params)
    J = torch.cat([rows(plain(**batch).logits[real(kind, batch)], parameters) for batch in data])
    logits = plain(**new).logits
    K = rows(logits - logits.mean(2, True), parameters).view(*logits.shape, -1)
    share = (K @ covariance(J) * K).sum((2, 3)) / K.square().sum((2, 3)) / 0.3**2
    return share if kind == "t5" else share.roll(1, 1)


@pytest.mark.parametrize("kind", ["gpt2", "t5"])
@pytest.mark.parametrize(
    ("params", "solver", "samples", "factor"),
    [
        ("last_layer", None, 10, 1 + 1e-6),
        ("last_layer", Sketch(), 10, 1 + 1e-6),
        ("trainable", None, 10, 1.4),
        ("trainable", None, 2000, 1.12),
        ("all", Sketch(), 2000, 1.12),
    ],
)
def test_the_novelty_is_the_share_of_the_prior_that_is_left(kind, params, solver, samples, factor):
    model, data, new, posterior = scored(kind, params, solver, samples=samples)
    found, expected = score(posterior, **new), dense_novelty(kind, model, params, data, new)
    assert (found.novelty / expected)[found.mask].log().abs().max().exp() < factor
    assert not found.novelty[~found.mask].any() and found.novelty.max() <= 1


@pytest.mark.parametrize(
    ("params", "solver"), [("last_layer", None), ("trainable", None), ("trainable", SGD(epochs=60))]
)
def test_fitted_text_is_less_novel_than_new_text_whatever_the_prior_s_scale(params, solver):
    model, (seen, _), _ = jobs("llama", params)
    posteriors = [
        fastlin.fit(model, seen, "classification", params=params, solver=solver, prior_std=std)
        for std in (1, 0.01)
    ]
    own, new = (score(posteriors[0], **batch) for batch in (seen, text([9, 9], seed=5)))
    assert own.mean("novelty").max() < 0.5 * new.mean("novelty").min()
    assert_close(score(posteriors[1], **seen).novelty, own.novelty, 1e-6)


def test_a_fit_that_learns_nothing_leaves_a_novelty_of_one():
    *_, new, posterior = scored("gpt2", "trainable", noise_std=1e6)
    found = score(posterior, **new)
    assert_close(found.novelty[found.mask], torch.ones(5).double(), 1e-4)


def test_the_likeliest_of_a_large_vocabulary():
    probs = torch.rand(5, 9001, generator=torch.Generator().manual_seed(0))
    probs[0, -3:] = probs[1, 100:140] = 2
    assert probs.gather(1, _tokens._likeliest(probs)).equal(probs.topk(32).values)


@pytest.mark.parametrize("params", ["last_layer", "trainable"])
def test_scoring_never_holds_the_samples_logits(params, monkeypatch):
    monkeypatch.setattr("fastlin._jacobian.operator.at_once", lambda most, nbytes: 1)
    monkeypatch.setattr(_tokens, "_MOST_WORK", 0)
    model, batch = build("llama", vocab_size=9000), text([60, 60])
    model = (with_lora(model) if params == "trainable" else model).float()
    posterior = fastlin.fit(model, text([4]), "classification", params=params, solver=Sketch())
    score(posterior, **batch)
    with torch.profiler.profile(profile_memory=True) as seen:
        score(posterior, **batch)
    assert 1 <= max(event.self_cpu_memory_usage for event in seen.events()) / (120 * 9000 * 4) < 2.1


def test_left_padding_does_not_change_a_score():
    *_, posterior = scored("gpt2", "last_layer")
    batch = text([5, 3], "left")
    padded, alone = (
        score(posterior, **batch),
        score(posterior, input_ids=batch["input_ids"][1:, 2:]),
    )
    assert padded.mask[1].tolist() == [False, False, False, True, True]
    assert_close(padded.variance[1, 2:], alone.variance[0], 1e-8)
    assert_close(padded.sequence_score[1], alone.sequence_score[0], 1e-8)


@pytest.mark.parametrize("kind", ["gpt2", "llama", "t5"])
@pytest.mark.parametrize("params", ["last_layer", "trainable"])
def test_generating(kind, params):
    model, _, _, posterior = scored(kind, params)
    settings = text([3, 2], "left") | {
        "max_new_tokens": 12,
        "do_sample": True,
        "num_return_sequences": 3,
        "top_k": 0,
    }
    torch.manual_seed(1)
    own = model.generate(**settings, return_dict_in_generate=True, output_logits=True)
    torch.manual_seed(1)
    found = generate(posterior, **settings) if model.train() else None
    assert model.training and found.tokens.equal(own.sequences)
    new, mask = own.sequences[:, -len(own.logits) :], found.mask[:, -len(own.logits) :]
    assert mask.sum() == found.mask.sum() and not mask.all()
    assert mask.sum(1).tolist() == [[*row, 1].index(1) + (1 in row) for row in new.tolist()]
    logs = torch.stack(own.logits, 1).double().log_softmax(2).gather(2, new[..., None])[..., 0]
    assert_close(found.log_prob[found.mask], logs[mask], 1e-5)
    assert (found.mutual_information[found.mask] > 0).all()
    assert (found.novelty > 0).equal(found.mask)


@pytest.mark.parametrize("how", ["config", "criteria", "float mask", "no mask"])
def test_generated_padding_is_not_scored(how):
    model, _, _, posterior = scored("gpt2", "last_layer")
    prompt, settings = text([3, 2], "left"), {"max_new_tokens": 5, "suppress_tokens": [0, 1]}
    expected = generate(posterior, **prompt, **settings)
    if how == "config":
        model.generation_config.eos_token_id = int(expected.tokens[0, 3])
        settings = {"generation_config": T.GenerationConfig(**settings)}
    elif how == "criteria":
        settings["stopping_criteria"] = [lambda ids, _, **kw: torch.arange(2) == 0]
    else:
        prompt["attention_mask"] = None if how == "no mask" else prompt["attention_mask"].double()
    found = generate(posterior, **prompt, **settings)
    assert found.mask[0].sum() == (5 if "mask" in how else 1) and found.tokens[found.mask].all()
    length = found.mask.shape[1]
    assert_close(found.log_prob[found.mask], expected.log_prob[:, :length][found.mask], 1e-10)


def test_a_decoder_s_forced_start_is_not_scored_and_right_padding_is_refused():
    start = torch.tensor([[5, 6], [7, 8]])  # the model puts its own first token before these
    settings = {"decoder_input_ids": start, "max_new_tokens": 2, "min_new_tokens": 2}
    found = generate(scored("t5", "last_layer")[3], **text([3, 2]), **settings)
    assert found.mask.tolist() == [[False, False, False, True, True]] * 2
    with pytest.raises(FastlinError, match="padding_side='left'"):
        generate(scored("gpt2", "last_layer")[3], **text([3, 2]))


@pytest.mark.parametrize("how", ["pad tokens", "collated"])
def test_a_target_s_padding_is_known_however_it_is_marked(how):
    model, clean = build("t5"), translation([4, 2, 3], "right")
    if how == "collated":
        made = model.prepare_decoder_input_ids_from_labels(clean["labels"])
        other = clean | {"decoder_input_ids": made}
    else:
        other = clean | {"labels": clean["labels"].clamp_min(0)}
    expected, got = (fastlin.fit(model, batch, "classification") for batch in (clean, other))
    assert got.predict(other).mask.equal(clean["labels"] != -100)
    assert_close(score(got, **other).variance, score(expected, **clean).variance, 1e-10)


def test_what_cannot_be_scored():
    model, batch = build("gpt2"), text([3, 3])
    posterior = fastlin.fit(model, batch, "classification")
    for bad, inputs, message in [
        (model, batch, "what fastlin.fit returned"),
        (fastlin.fit(build("bert"), batch, "classification"), batch, "causal or sequence"),
        (
            fastlin.fit(model, batch, lambda out: torch.distributions.Categorical(logits=out)),
            batch,
            "fitted with task='classification'",
        ),
        (
            fastlin.fit(model, batch, "classification", output=last_answers),
            batch,
            "without `output=`",
        ),
        (posterior, {"input_ids": batch["input_ids"][0]}, r"shape \(N, S\)"),
        (posterior, batch | {"labels": batch["input_ids"].roll(1, 1)}, "unshifted"),
    ]:
        with pytest.raises(FastlinError, match=message):
            score(bad, **inputs)
