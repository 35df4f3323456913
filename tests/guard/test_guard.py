"""Building, checking, updating and saving a guard, on the models and the data that users have."""

import copy
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import fastlin
from fastlin import FastlinError
from fastlin._guard import familiar, passes, state
from fastlin._guard.rows import Rows
from fastlin._runtime.ranks import Ranks
from fastlin._tape import Tape
from tests.helpers import zoo
from tests.helpers.guards import hugging_face, texts, with_own_labels
from tests.helpers.novelty import assert_each_close
from tests.helpers.support import choices

BOTH = pytest.mark.parametrize("params", ["last_layer", "all"])


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def mlp(outputs=3, width=16):
    return nn.Sequential(nn.Linear(8, width), nn.Tanh(), nn.Linear(width, outputs))


def vectors(count):
    return torch.randn(count, 8)


def labelled(model, count):
    """Inputs, with labels that are drawn from the model's own sharpened softmax."""
    x = vectors(count)
    return x, torch.multinomial((30 * model(x)).softmax(1), 1)[:, 0]


def assert_same(got, expected, tolerance=1e-4):
    assert torch.equal(got.mask, expected.mask) and torch.equal(got.label, expected.label)
    assert_each_close(got.novelty[got.mask], expected.novelty[got.mask].double(), tolerance)
    assert (got.p_value - expected.p_value).abs().mean() <= 10 * tolerance


@BOTH
def test_every_form_of_data_gives_the_same_guard(params):
    pandas = pytest.importorskip("pandas")
    model = mlp()
    (x, y), held_out, new = labelled(model, 90), labelled(model, 70), vectors(40)
    expected = fastlin.guard(model, x, held_out, params=params).check(new)
    forms = [
        lambda x, y: (x.double().numpy(), y.numpy()),
        lambda x, y: (pandas.DataFrame(x.numpy()), pandas.Series(y.numpy())),
        lambda x, y: {"input": x, "labels": y},
        TensorDataset,
        lambda x, y: DataLoader(TensorDataset(x, y), 16),
        lambda x, y: iter(DataLoader(TensorDataset(x, y), 7)),
    ]
    for form in forms:
        guard = fastlin.guard(model, form(x, y), form(*held_out), params=params)
        verdict = guard.check(form(new, y[:40]))
        assert_same(verdict, expected)
        torch.testing.assert_close(verdict.probs, expected.probs)


@BOTH
@pytest.mark.parametrize(
    "name", ["cnn", "encoder", "lstm", "tied", "log_softmax_after", "two_heads"]
)
def test_an_update_gives_what_building_on_everything_does(name, params, tmp_path):
    model, inputs = zoo.build(name)
    first, second, third, held_out, new = (inputs(count) for count in (32, 9, 1, 30, 12))
    whole = fastlin.guard(model, torch.cat((first, second, third)), held_out, params=params)
    guard = fastlin.guard(model, first, held_out, params=params)
    before = guard.check(new)
    guard.update(second).save(tmp_path / "guard")
    loaded = fastlin.load(tmp_path / "guard", copy.deepcopy(model))
    assert_same(loaded.check(new), guard.check(new), 1e-6)
    assert_same(after := loaded.update(third).check(new), whole.check(new))
    assert not torch.allclose(before.novelty, after.novelty, rtol=1e-3)
    assert repr(loaded) == repr(whole) and "after 2 updates" in loaded.explain()


def test_a_loaded_guard_makes_the_same_decisions(tmp_path):
    model, new = mlp(), 1.5 * vectors(300)
    guard = fastlin.guard(model, vectors(200), labelled(model, 600))
    guard.save(tmp_path / "guard")
    got, expected = fastlin.load(tmp_path / "guard", model).check(new), guard.check(new)
    assert torch.equal(got.probs, expected.probs) and torch.equal(got.risk, expected.risk)
    for name, level in ("unfamiliar", 0.05), ("prediction_set", 0.99), ("accepted", 0.1):
        assert torch.equal(found := getattr(got, name)(level), getattr(expected, name)(level))
        assert found.any() and not found.all()
    with pytest.raises(FastlinError, match="not the ones"):
        fastlin.load(tmp_path / "guard", mlp())
    model[0].weight.data.mul_(2)
    with pytest.raises(FastlinError, match="not the ones"):
        guard.check(new)


@BOTH
def test_guarantees_survive_leaks_and_an_update(params):
    """The training data is too little to cover its distribution, so its copies look too good."""
    model, train, more = mlp(width=64), vectors(40), vectors(400)
    x, y = labelled(model, 1000)
    leaked = torch.cat((train.repeat(10, 1), more[:200]))
    held_out = torch.cat((x, leaked)), torch.cat((y, model(leaked).argmax(1)))
    guard = fastlin.guard(model, train, held_out, params=params)
    assert choices(guard)["familiar"] == [400]
    guard.update(more)
    assert choices(guard)["familiar"] == [600] and choices(guard)["held_out"] == [1000]
    x, y = labelled(model, 3000)
    verdict = guard.check(x)
    assert 0.07 < verdict.unfamiliar(0.1).float().mean() < 0.13
    assert 0.955 < verdict.prediction_set(0.97)[torch.arange(3000), y].float().mean() < 0.985
    accepted = verdict.accepted(0.05)
    assert accepted.float().mean() > 0.3 and (verdict.label != y)[accepted].float().mean() < 0.05


@pytest.mark.parametrize("leaked", [0, 3000])
def test_an_input_that_recurs_by_nature_counts(leaked):
    model = mlp()

    def drawn(count):
        x, y = labelled(model, count)
        blank = torch.rand(count) < 0.3
        return x * ~blank[:, None], y.where(~blank, torch.randint(3, (count,)))

    x, y = drawn(3000)
    copies = vectors(leaked)
    held_out = zip(drawn(1500), (copies, model(copies).argmax(1)), strict=True)
    train = torch.cat((drawn(200)[0], copies))
    verdict = fastlin.guard(model, train, tuple(map(torch.cat, held_out))).check(x)
    assert verdict.prediction_set(0.9)[torch.arange(3000), y].float().mean() > 0.88


def test_inputs_that_take_few_values_need_not_be_new():
    model, bits = mlp(), lambda count: (torch.rand(count, 8) < torch.eye(8)[:3].sum(0) / 2).float()
    guard = fastlin.guard(model, bits(200), bits(100))
    assert guard.check(bits(500)).unfamiliar(0.2).float().mean() < 0.3
    assert guard.check(3 * vectors(20)).unfamiliar(0.05).all()


def test_few_values_in_sets_of_one_size_are_accepted_where_they_are_right():
    model, values = nn.Linear(8, 2), torch.eye(8)
    model.load_state_dict({"weight": torch.arange(8) * torch.eye(2)[:, :1], "bias": torch.zeros(2)})
    train, held_out = torch.randint(8, (2, 1000))
    labels = torch.randint(2, (1000,)) * (held_out < 3)
    accepted = (
        fastlin.guard(model, values[train], (values[held_out], labels)).check(values).accepted()
    )
    assert accepted.tolist() == [False] * 3 + [True] * 5


def test_oversampled_training_data_does_not_hide_a_leak():
    model, train = mlp(width=64), vectors(40)
    guard = fastlin.guard(model, train.repeat(5, 1), torch.cat((vectors(300), train.repeat(8, 1))))
    assert 0.06 < guard.check(vectors(2000)).unfamiliar(0.1).float().mean() < 0.14
    for leaked in train, train.repeat(5, 1).flip(0):
        with pytest.raises(FastlinError, match="Every held-out example repeats"):
            fastlin.guard(model, train.repeat(5, 1), leaked)


def test_an_input_that_recurs_keeps_its_share_of_a_sample(monkeypatch):
    monkeypatch.setattr(state, "_HELD_OUT_ENTRIES", 1500 * (3 + 16 + 8))
    monkeypatch.setattr(familiar, "_SAMPLED", 1000)
    model, blank = mlp(), torch.arange(6000)[:, None] % 3 == 0
    guard = fastlin.guard(model, vectors(6000) * ~blank, vectors(6000) * ~blank)
    assert choices(guard)["unsampled"] == [4501] and choices(guard)["familiar"][0] > 400
    for rows in guard._state.held_out, guard._state.sample:
        blanks = (rows.features - model[:2](torch.zeros(8))).abs().amax(1) < 1e-5
        assert 0.28 < blanks.float().mean() < 0.39


def test_a_sample_of_the_held_out_set_has_whole_sentences(monkeypatch):
    monkeypatch.setattr(state, "_HELD_OUT_ENTRIES", 100 * (4 + 8 + 8))
    with pytest.warns(RuntimeWarning, match="only 14 of"):
        guard = fastlin.guard(lstm_tagger(), *torch.randint(1, 40, (2, 50, 7)))
    assert choices(guard)["unsampled"] == [36 * 7]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_rounding_does_not_turn_inputs_that_recur_into_strangers(dtype):
    """They are served in other batches than the held-out ones, or by other kernels."""
    model, values, at = mlp(width=64).to(dtype), vectors(6), torch.arange(300) % 6
    guard = fastlin.guard(model, values[at[:120]], (values[at], torch.arange(300) // 6 % 3))
    moved = values.repeat(20, 1) * (1 + max(torch.finfo(dtype).eps, 1e-3) / 2 * vectors(120))
    verdict = guard.check(moved)
    assert not verdict.unfamiliar().any() and verdict.prediction_set(0.97).all()
    assert guard.check(vectors(50)).unfamiliar().all()


@pytest.mark.parametrize("task", ["classification", "regression"])
def test_an_input_whose_label_is_missing_still_counts(task):
    model, train, held_out, new = mlp(), vectors(60), vectors(50), vectors(20)
    expected = fastlin.guard(model, train, held_out, task).check(new)
    missing = torch.full((60,), -100) if task == "classification" else torch.full((60, 3), np.nan)
    some = missing[:50].index_fill(0, torch.arange(20), 1)
    got = fastlin.guard(model, (train, missing), (held_out, some), task).check(new)
    assert torch.equal(got.p_value, expected.p_value)


def test_false_alarms_are_bounded_for_tokens_with_labels_and_without():
    """As with the later pieces of a word, which have no label but which `check` scores."""
    model = hugging_face("distilbert", "TokenClassification")

    def tagged(count):
        batch = texts(count)
        return batch | {"labels": (batch["input_ids"] % 3).where(batch["input_ids"] > 30, -100)}

    guard, new = fastlin.guard(model, tagged(100), tagged(500)), tagged(500)
    verdict = guard.check(new)
    shares = [
        verdict.unfamiliar(0.1)[at].float().mean() for at in (verdict.mask, new["labels"] >= 0)
    ]
    assert 0.06 < max(shares) < 0.13


def lstm_tagger():
    parts = {"words": nn.Embedding(40, 8, padding_idx=0), "lstm": nn.LSTM(8, 8, batch_first=True)}
    return zoo.Net(lambda m, ids: m.head(m.lstm(m.words(ids))[0]), **parts, head=nn.Linear(8, 4))


@BOTH
@pytest.mark.parametrize("kind", ["distilbert", "lstm"])
def test_a_tagger_has_a_verdict_for_each_token_however_it_is_padded(kind, params):
    model = lstm_tagger() if kind == "lstm" else hugging_face(kind, "TokenClassification")
    given = (lambda batch: batch["input_ids"]) if kind == "lstm" else dict
    guard = fastlin.guard(model, given(texts(50)), given(texts(40)), params=params)
    assert "features" in choices(guard) and ("width" in choices(guard)) == (params == "all")
    new = texts(5)
    verdict, real = guard.check(given(new)), new["attention_mask"].bool()
    assert torch.equal(verdict.mask, real) and (verdict.label[~real] == -100).all()
    assert len(verdict.novelty[0, :3].unique()) == 3
    lengths = enumerate(real.sum(1).tolist())
    alone = [(given({name: t[[at], :n] for name, t in new.items()}), None) for at, n in lengths]
    ragged = guard.check(alone)
    assert_each_close(ragged.novelty[ragged.mask], verdict.novelty[real].double(), 1e-3)


def test_a_sequence_first_head_has_one_novelty_for_a_sentence_and_says_so():
    parts = {"words": nn.Embedding(40, 8, padding_idx=0), "head": nn.Linear(8, 4)}
    model = zoo.Net(lambda m, ids: m.head(m.words(ids.T).cumsum(0)).transpose(0, 1), **parts)
    train, held_out, new = (texts(count)["input_ids"] for count in (50, 300, 500))
    verdict = (guard := fastlin.guard(model, train, held_out)).check(new)
    assert choices(guard)["by_example"] == [True] and len(verdict.novelty[0, :3].unique()) == 1
    assert 0.05 < verdict.unfamiliar(0.1)[verdict.mask].float().mean() < 0.15


def test_a_hugging_face_data_set_and_lora():
    datasets, peft = pytest.importorskip("datasets"), pytest.importorskip("peft")
    config = peft.LoraConfig(task_type="SEQ_CLS", r=2, init_lora_weights=False)
    model = peft.get_peft_model(hugging_face("llama", "SequenceClassification"), config)
    train, new = texts(40), texts(10)
    held_out = with_own_labels(model, train, texts(40))

    def ragged(batch):
        ids = [row[row > 0].tolist() for row in batch["input_ids"]]
        labels = {"label": batch["labels"].tolist()} if "labels" in batch else {}
        return datasets.Dataset.from_dict(
            {"text": ["unused"] * len(ids), "input_ids": ids, **labels}
        )

    for params in ("last_layer", "trainable"):
        expected = fastlin.guard(model, train, held_out, params=params).check(new)
        guard = fastlin.guard(model, ragged(train), ragged(held_out), params=params)
        assert_same(verdict := guard.check(ragged(new)), expected, 1e-3)
        assert torch.equal(verdict.label, model(**new).logits.argmax(1))
        torch.testing.assert_close(verdict.probs, expected.probs)


@BOTH
def test_a_stock_image_model_is_left_as_it_was(params):
    model = pytest.importorskip("timm").create_model("test_resnet")
    x, before = torch.randn(45, 3, 16, 16), copy.deepcopy(model.state_dict())
    verdict = fastlin.guard(model, x[:20], x[20:40], params=params).check(x[40:])
    assert model.training and all(p.grad is None and p.requires_grad for p in model.parameters())
    assert all(torch.equal(before[name], now) for name, now in model.state_dict().items())
    assert torch.equal(verdict.label, model.eval()(x[40:]).argmax(1))


@pytest.mark.filterwarnings("ignore:.*torch.jit.script")
def test_one_graph_is_both_data_sets():
    geometric = pytest.importorskip("torch_geometric")
    layer = geometric.nn.GCNConv(8, 8)
    model = zoo.Net(lambda m, g: m.head(m.layer(g.x, g.edge_index)), layer=layer, head=mlp())
    place, edges = torch.arange(100), torch.randint(100, (2, 200))
    masks = {"train_mask": place < 50, "val_mask": place >= 70}
    graph = geometric.data.Data(vectors(100), edges, y=place % 3, **masks)
    guard, features = fastlin.guard(model, graph, graph), layer(graph.x, edges).detach()
    expected = fastlin.guard(model.head, features[:50], (features[70:], graph.y[70:]))
    assert_same(guard.check(graph), expected.check(features))


@BOTH
@pytest.mark.parametrize(
    ("own", "dtype"),
    [(torch.bfloat16, None), (torch.float16, torch.float32), (None, torch.bfloat16)],
)
def test_half_precision(own, dtype, params):
    model, train, held_out, new = mlp(), vectors(200), vectors(100), vectors(100)
    expected = fastlin.guard(model, train, held_out, params=params).check(new)
    guard = fastlin.guard(model.to(own), train, held_out, params=params, dtype=dtype)
    assert (guard.check(new).p_value - expected.p_value).abs().mean() < 0.03


def test_little_memory_is_obeyed_and_explained():
    model, x = mlp(100, 512), vectors(1000)
    with pytest.warns(RuntimeWarning, match="room to keep only"):
        guard = fastlin.guard(model, x[:400], x[400:600], memory="4MB")
    assert "the most that `memory` allows" in guard.explain() and choices(guard)["unsampled"]
    assert guard.check(x[600:]).unfamiliar(0.1).float().mean() < 0.2
    assert guard.check(x[600:] + 3).unfamiliar(0.1).float().mean() > 0.8
    with pytest.raises(FastlinError, match="Raise `memory`"):
        fastlin.guard(model, x[:400], x[400:600], memory=1000)


@BOTH
@pytest.mark.parametrize("kind", ["mlp", "resnet", "gpt2", "distilbert"])
def test_check_runs_the_model_once_and_goes_back_at_most_once(kind, params, monkeypatch):
    if kind == "mlp":
        model, inputs = mlp(50), vectors
    elif kind == "resnet":
        model = zoo.shaken(pytest.importorskip("timm").create_model("test_resnet"))
        inputs = zoo.floats(3, 16, 16)
    else:
        model, inputs = hugging_face(kind, "SequenceClassification"), texts
    guard, calls, pull = fastlin.guard(model, inputs(40), inputs(40), params=params), [], Tape.pull

    def counted(tape, seeds, *others, **settings):
        layers = set()
        for op, cotangents in pull(tape, seeds, *others, **settings):
            if op.name in ("Addmm0", "Convolution0") and (g := cotangents[0]) is not None:
                if len(layers := layers | {op.outputs}) == 2:  # past the last layer
                    calls.append(("backward", len(g)))
            yield op, cotangents

    guard.check(inputs(32))
    monkeypatch.setattr(Tape, "pull", counted)
    model.register_forward_hook(lambda *_: calls.append("forward"))
    guard.check(inputs(32))
    assert calls == ["forward"] + [("backward", 1)] * (params == "all")


@BOTH
def test_threads_share_a_guard_while_it_is_updated(params):
    model, train, held_out, new = mlp(), vectors(40), vectors(40), vectors(50)
    parts = vectors(60).split(20)
    guard = fastlin.guard(model, train, held_out, params=params)
    with ThreadPoolExecutor(4) as pool:
        jobs = [pool.submit(guard.check, new) for _ in range(3)]
        for part in parts:
            jobs += [pool.submit(guard.update, DataLoader(part, 5)), pool.submit(guard.check, new)]
    for found in (job.result() for job in jobs):
        assert found is guard or torch.equal(found.label, model(new).argmax(1))
    whole = fastlin.guard(model, torch.cat((train, *parts)), held_out, params=params)
    assert_same(guard.check(new), whole.check(new), 1e-3)


@BOTH
@pytest.mark.parametrize("value", [torch.nan, torch.inf, -torch.inf])
def test_inputs_that_are_not_finite_are_refused_and_change_nothing(value, params):
    model, good, bad = mlp(), vectors(40), vectors(40)
    bad[35, 0] = value
    guard = fastlin.guard(model, vectors(40), good, params=params)
    before = guard.check(good)
    for data in (bad, bad[35:36], DataLoader(bad, 8)):
        for call in (guard.check, guard.update, lambda x: fastlin.guard(model, good, x)):
            with pytest.raises(FastlinError, match="NaN or infinite"):
                call(data)
    assert torch.equal(guard.check(good).risk, before.risk)


def test_bad_data_is_named():
    model, train, (x, y) = mlp(), vectors(40), (vectors(30), torch.arange(30) % 3)
    for held_out, message in [
        (None, "held_out is None"),
        (train, "held_out is the training data"),
        (train[:20], "Every held-out example repeats"),
        (x[:0], "held_out: The data is empty"),
        (x[:, :5], "held_out: The model failed"),
        ((x, y + 1), "held_out: .* from 0 to 2"),
        ((x, y[1:]), "held_out: There are 30 inputs"),
    ]:
        with pytest.raises(FastlinError, match=message):
            fastlin.guard(model, train, held_out)
    guard = fastlin.guard(model, train, (x, y))
    for call in (guard.check, guard.update):
        with pytest.raises(FastlinError, match="2 axes on the training data"):
            call(torch.randn(2, 5, 8))
        with pytest.raises(FastlinError, match="first axis has the examples"):
            call(x[0])
    with pytest.raises(FastlinError, match="Every held-out example repeats"):
        guard.update(x)
    assert repr(guard) == "Guard(classification, 40 training and 30 held-out examples)"


def test_a_sample_is_the_same_whether_few_rows_are_dropped_or_many(monkeypatch):
    keys, found = torch.randperm(50), []
    rows = Rows(keys[:, None], keys, keys, keys[:, None], keys[:, None], torch.arange(50), keys)
    for few in 64, 0:
        monkeypatch.setattr(passes, "_FEW_DROPPED", few)
        sample = passes.Sample(1 << 20, 40)
        for some in torch.arange(50).split(17):
            sample.add(rows.at(some))
        found.append(sample.finish(Ranks()))
    assert all(map(torch.equal, found[0], rows.at(keys < 40))) and all(map(torch.equal, *found))
