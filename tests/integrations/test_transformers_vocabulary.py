"""Default fits at a vocabulary so large that no work may be done for each of its words."""

import contextlib

import datasets
import pytest
import torch
import transformers as T

import fastlin
from fastlin import SGD, Sketch
from fastlin._data import Conventions, as_inputs
from fastlin._forms import spectral
from fastlin._planner import unread_logits
from fastlin.integrations.transformers import score
from tests.helpers.allocations import Allocations
from tests.helpers.oracle import ANY_PROGRESS
from tests.helpers.support import assert_close, choices
from tests.integrations.test_transformers import BERT, SCALES, SPECIAL, build, covariance, text

pytestmark = ANY_PROGRESS
WORDS, ANSWERS = 5000, [4100, 7, 900, 8]


def answers(returned):
    return returned.logits[:, -1, ANSWERS]


def hidden(model, batch):
    return model.base_model(**batch).last_hidden_state.detach()


@pytest.mark.parametrize("held", [0, 1 << 24])
@pytest.mark.parametrize("examples", [1, 6])
def test_multiple_choice_is_a_head_of_a_few_classes(examples, held, tmp_path, monkeypatch):
    monkeypatch.setattr(spectral, "MOST_HELD", held)
    model, data = build("gpt2", vocab_size=WORDS), text([3] * 6)
    new = text([2] * examples, seed=1)
    with Allocations() as seen:
        posterior = fastlin.fit(model, data, "classification", output=answers, samples=2, **SCALES)
    assert seen.largest <= 6 * 3 * WORDS * 8
    assert choices(posterior)["solver"] == ["Exact"] and choices(posterior)["features"] == [True]
    assert choices(posterior)["side"] == choices(posterior)["rows"]
    posterior.update(more := text([4] * 5, seed=2)).save(tmp_path / "p")
    F, K = torch.cat([hidden(model, b)[:, -1] for b in (data, more)]), hidden(model, new)[:, -1]
    expected = torch.kron(K @ covariance(F) @ K.T, torch.eye(4).double())
    assert_close(
        fastlin.load(tmp_path / "p", model, output=answers).predict(new).covariance, expected, 1e-6
    )
    assert_close(posterior.module()(**new).variance.flatten(), expected.diagonal(), 1e-6)


@pytest.mark.parametrize("solver", [None, Sketch(), SGD(0.2, epochs=800)], ids=str)
def test_picked_classes_keep_their_order_and_their_bias(solver):
    torch.manual_seed(0)
    model, (x, y, new) = torch.nn.Linear(4, 1100).double(), torch.randn(3, 9, 4).double()
    picked, scales = [1050, 7, 900, 8], {} if isinstance(solver, SGD) else SCALES
    settings = {"params": "last_layer", "solver": solver, "prior_std": 0.3} | scales
    posterior = fastlin.fit(model, (x, y), "regression", output=lambda z: z[:, picked], **settings)
    F, K = (torch.nn.functional.pad(t, (0, 1), value=1) for t in (x, new))
    gain = covariance(F) @ F.T / 0.2**2 if scales else F.pinverse()
    expected = model(new)[:, picked] + K @ gain @ (y - model(x)[:, picked])
    assert_close(posterior.predict(new).mean, expected.detach(), 1e-2 if solver else 1e-6)


def test_a_ragged_data_set_is_read_at_each_prompt_s_own_last_token():
    model, rows = build("gpt2", vocab_size=WORDS), [[5, 6, 7, 8], [9, 4], [3, 3, 11]]
    data = datasets.Dataset.from_dict({"input_ids": rows})
    alone = [{"input_ids": torch.tensor([row])} for row in rows]
    got, expected = (
        fastlin.fit(model, each, "classification", output=answers, **SCALES).predict(each)
        for each in (data, alone)
    )
    assert_close(got.output, expected.output, 1e-10)
    assert_close(got.variance, expected.variance, 1e-6)


def assert_exact_on(posterior, model, data):
    F, new = hidden(model, data)[data["attention_mask"].bool()], text([4], seed=5)
    K = hidden(model, new)[0]
    expected = (K @ covariance(F) * K).sum(1)
    assert_close(posterior.predict(new).variance[0, :, 0], expected, 1e-6)


@pytest.fixture
def skipped(monkeypatch):
    """The rows of each product with the vocabulary that was skipped."""
    rows, skipping = [], unread_logits.skipping

    @contextlib.contextmanager
    def noted(layer):
        with skipping(layer) as found:
            yield found
        rows.extend(found)

    monkeypatch.setattr(unread_logits, "skipping", noted)
    return rows


@pytest.mark.parametrize(
    "kind, tied, lengths, side, expected",
    [
        ("gpt2", True, [20] * 8, "right", [80, 80]),
        ("gpt2", False, [20, 3, 11, 20, 20, 7, 7, 20], "right", [80, 80]),
        ("llama", True, [3, 4, 20, 20], "left", [80]),
        ("gpt2", True, [9] * 8, "right", [36]),  # too short to try a few tokens first
        ("gpt2", True, [20] * 5, "right", [80, 20]),  # a lone text is a new path, and runs again
    ],
)
def test_a_fit_skips_the_logits(kind, tied, lengths, side, expected, skipped):
    model, data = build(kind, vocab_size=WORDS), text(lengths, side)
    if not tied:
        model.lm_head.weight = torch.nn.Parameter(model.lm_head.weight.detach().clone())
    posterior = fastlin.fit(model, data, "classification", batch_size=4, **SCALES)
    assert skipped == expected
    assert not (model.lm_head._forward_hooks or model.lm_head._forward_pre_hooks)
    assert_exact_on(posterior, model, data)
    assert_close(posterior.predict(data).output[-1], model(**data).logits[-1].detach(), 1e-10)


def test_logits_that_the_model_reads_or_a_hook_sees_are_real(skipped):
    class Twice(T.GPT2LMHeadModel):
        def forward(self, input_ids, attention_mask):
            guesses = super().forward(input_ids, attention_mask=attention_mask).logits.argmax(2)
            return super().forward(guesses, attention_mask=attention_mask)

    model, data, seen = build("gpt2", vocab_size=WORDS), text([20] * 4), []
    with model.register_forward_hook(lambda _, __, out: seen.append(out.logits.detach())):
        fastlin.fit(model, data, "classification", **SCALES)
    assert not skipped
    assert_close(seen[-1], model(**data).logits.detach(), 1e-10)

    guessed = data | {"input_ids": seen[-1].argmax(2)}
    model.__class__ = Twice
    posterior = fastlin.fit(model, data, "classification", **SCALES)
    assert skipped == [80, 80]
    K = hidden(model, guessed).flatten(0, 1)
    expected = (K @ covariance(K) * K).sum(1)
    assert_close(posterior.predict(data).variance[..., 0].flatten(), expected, 1e-6)


def test_a_hook_on_every_module_sees_real_logits(skipped):
    model, data, seen = build("gpt2", vocab_size=WORDS), text([20] * 4), {}
    with torch.nn.modules.module.register_module_forward_hook(
        lambda module, _, output: seen.update({module: output})
    ):
        fastlin.fit(model, data, "classification", **SCALES)
    assert not skipped
    assert_close(seen[model.lm_head].detach(), model(**data).logits.detach(), 1e-10)


def test_a_model_may_write_to_its_logits():
    class Clamped(T.GPT2LMHeadModel):
        def forward(self, input_ids, attention_mask):
            returned = super().forward(input_ids, attention_mask=attention_mask)
            returned.logits.data.clamp_(-30, 30)
            return returned

    model, data = build("gpt2", vocab_size=WORDS), text([20] * 4)
    model.__class__ = Clamped
    assert_exact_on(fastlin.fit(model, data, "classification", **SCALES), model, data)


def test_a_nan_is_found_without_the_logits():
    model, data = build("gpt2", vocab_size=WORDS), text([20] * 4)
    model.transformer.wpe.weight.data[15, 0] = torch.nan
    with pytest.raises(fastlin.FastlinError, match="output is NaN or infinite on batch 0"):
        fastlin.fit(model, data, "classification")


def test_soft_capped_logits_share_their_rows():
    torch.manual_seed(0)
    sizes = BERT | SPECIAL | {"vocab_size": WORDS, "num_key_value_heads": 1, "head_dim": 4}
    config = T.Gemma2Config(**sizes, final_logit_softcapping=3.0, initializer_range=0.4)
    model, data, new = T.Gemma2ForCausalLM(config).double().eval(), text([4, 2]), text([3], seed=1)
    posterior = fastlin.fit(model, data, "classification", **SCALES)
    F, K = hidden(model, data)[data["attention_mask"] > 0], hidden(model, new)[0]
    slopes = 1 - (model(**new).logits[0].detach() / 3).square()
    expected = (K @ covariance(F) * K).sum(1, True) * slopes.square()
    assert slopes.min() < 0.5 and choices(posterior)["features"] == [True]
    assert_close(posterior.predict(new).variance[0], expected, 1e-6)
    found = score(posterior, **new)
    assert (found.variance[0, 1:] > 0).all()
    share = (K @ covariance(F) * K).sum(1) / K.square().sum(1) / 0.3**2
    assert_close(found.novelty[0, 1:], share[:-1], 0.03)


def test_a_few_inner_parameters_are_sketched_and_calibrated_a_sample_at_a_time():
    model, data = build("llama", vocab_size=WORDS), text([30, 28])
    posterior = fastlin.fit(model, data, "classification", params="model.norm.weight")
    assert choices(posterior)["solver"] == ["Sketch"]
    ids, real = data["input_ids"], data["attention_mask"][:, 1:] > 0
    probs = posterior.calibrate(data).predict(data).probs[:, :-1].gather(2, ids[:, 1:, None])
    (found,) = choices(posterior)["score"]
    assert choices(posterior)["labels"] == [56]
    assert found == pytest.approx(float(-probs[real].log().mean()), rel=0.02)


def test_an_accelerator_s_budget_allows_more_logits_in_a_batch():
    inputs = as_inputs({"input_ids": torch.zeros(32, 512, dtype=torch.long)})

    def size(device, budget):
        return Conventions(vocabulary=50257).batch_size(inputs, 32, torch.device(device), budget)

    assert size("cpu", 60 * 10**9) == size("cuda", 10**9) == size("cuda", 0) == 1
    assert size("cuda", 60 * 10**9) == size("cuda", 59 * 10**9) == 5
    assert size("cuda", 10**13) == 32


@pytest.mark.parametrize("kind", ["gpt2", "llama"])
@pytest.mark.parametrize("prompt, computed", [(25, 49), (26, 24), (45, 5)])
@pytest.mark.parametrize(
    "lengths, side", [([49] * 2, "left"), ([49] + [27] * 30, "left"), ([49, 47], "right")]
)
def test_long_prompts_take_no_logits(kind, prompt, computed, lengths, side):
    model, new, seen = build(kind), text(lengths, side, labels=True), []
    posterior = fastlin.fit(model, text([5, 5]), "classification", **SCALES)
    whole = score(posterior, **new)
    new["labels"][:, :prompt] = -100
    with model.lm_head.register_forward_hook(lambda _, __, logits: seen.append(logits.shape[1])):
        found = score(posterior, **new)
    assert max(seen) == computed and not found.mask[:, :prompt].any()
    for name in "log_prob", "variance", "mutual_information", "novelty":
        assert_close(getattr(found, name), getattr(whole, name) * found.mask, 1e-6)
