"""Steps replayed from a capture give what eager steps give, or else are not replayed."""

import gc
import weakref
from itertools import pairwise
from unittest import mock

import pytest
import torch
import transformers
from torch import nn
from torch.nn.utils import prune

import fastlin
from fastlin import _kernels as kernels
from fastlin._data import Batches
from fastlin._likelihood.tally import LabelStatistics
from fastlin._operators import replay
from fastlin._planner import schedules
from fastlin._runtime import capture
from fastlin._solvers.checkpoint import Checkpoint
from tests.helpers.graphs import CpuRecording, like_a_gpu
from tests.helpers.support import assert_close, choices, dense_jacobian, forced
from tests.helpers.zoo import Net, build

SOLVERS = {
    "SGD": (fastlin.SGD(lr=0.01, epochs=2), 0.0),
    "SGD without momentum": (fastlin.SGD(lr=0.01, momentum=0, epochs=1), 0.0),
    "SGD with noise": (fastlin.SGD(lr=0.01, epochs=2), 0.3),
    "Projection": (fastlin.Projection(epochs=2), 0.0),
    "Projection with noise": (fastlin.Projection(epochs=2), 0.3),
    "Sketch": (fastlin.Sketch(64), 0.3),
}


def fitted(model, data, solver="SGD", task="classification", **settings):
    solver, noise = SOLVERS[solver]
    settings = {"params": "all", "samples": 3, "prior_std": 0.5, "noise_std": noise} | settings
    return fastlin.fit(model, data, task, solver=solver, progress=False, **settings)


def both_ways(model, data, new, *settings, **named):
    """The replayed fit's choices, captures and replays, once it has matched the eager fit."""
    with like_a_gpu(graphs=False):
        eager = fitted(model, data, *settings, **named)
    with like_a_gpu() as recordings:
        replayed = fitted(model, data, *settings, **named)
        counts = len(recordings.made), recordings.replays
    expected, got = eager.predict(new), replayed.predict(new)
    assert_close(got.samples, expected.samples, 1e-9)
    assert replayed.report.residuals == pytest.approx(eager.report.residuals, rel=1e-9)
    assert replayed.report.passes == eager.report.passes
    assert replayed.noise_std == pytest.approx(eager.noise_std, rel=1e-9)
    return choices(replayed), *counts


def regression(count=16, sizes=(3,)):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 2)).double()
    shapes = [sizes[i % len(sizes)] for i in range(count)]
    return model, [(torch.randn(n, 4).double(), torch.randn(n, 2).double()) for n in shapes]


@pytest.mark.parametrize("task", ["regression", "classification"])
@pytest.mark.parametrize("solver", SOLVERS)
def test_every_solver(solver, task):
    model, data = regression()
    chosen, _, replays = both_ways(model, data, data[0][0], solver, task)
    assert chosen["replayed"] and replays >= 10


@pytest.mark.parametrize("schedule", ["rows", "factored", "streamed"])
@pytest.mark.parametrize("name", ["cnn", "hand_written_attention", "bag_of_words", "sorted_inside"])
def test_every_schedule(name, schedule):
    model, inputs = build(name)
    with forced(schedule):
        data = [inputs(3).sort(0).values for _ in range(14)]
        chosen, made, replays = both_ways(model, data, inputs(2), "SGD without momentum")
    assert chosen["replayed"] and made == 1 and replays >= 9, chosen


def test_outputs_that_stop_being_probabilities_in_a_replayed_batch_are_logits():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(4, 8), nn.Linear(8, 2), nn.Softplus()).double()
    data = list(torch.randn(16, 3, 4).double() / 100)
    with torch.no_grad():
        model[1].bias -= 1
    with like_a_gpu(), pytest.raises(fastlin.FastlinError, match="already probabilities"):
        _ = fitted(model, data, "Sketch").predict(data[0]).probs
    data[12] = 3000 * data[12]
    with like_a_gpu() as recordings:
        assert fitted(model, data, "Sketch").predict(data[0]).probs.shape == (3, 2)
        assert recordings.replays >= 10


def test_replayed_steps_are_algorithm_1():
    model, data = regression()
    with like_a_gpu() as recordings:
        offsets = fitted(model, data, task="regression")._predictor.form.distribution.offsets
        assert recordings.replays > 20
    expected, velocity = torch.empty_like(offsets), torch.zeros_like(offsets)
    kernels.fill_normal(expected, 0, 0.5)
    for x, y in data * 2:
        output, J = dense_jacobian(model, x)
        velocity = 0.9 * velocity + (expected @ J.T - (y - output).flatten()) @ J / len(J)
        expected -= 0.01 * velocity
    assert_close(offsets, expected, 1e-10)


def test_random_rows_have_each_batchs_own_signs():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 40)).double()
    data = list(torch.randn(16, 6, 4).double())
    chosen, _, replays = both_ways(model, data, data[0], "Sketch", noise_std=10.0)
    assert chosen["random"] == [True] and replays >= 10


def test_the_networks_residual_counts_the_replayed_batches():
    model, data = regression()
    adding = mock.patch.object(
        LabelStatistics, "add", autospec=True, side_effect=LabelStatistics.add
    )
    with like_a_gpu() as recordings, adding as add:
        fitted(model, data, "Sketch", "regression")
        assert recordings.replays >= 10
    residuals = torch.cat([y - model(x) for x, y in data]).detach()
    assert add.call_args.args[0].misfit() == pytest.approx(residuals.square().mean().item())


@pytest.mark.parametrize("solver", ["SGD without momentum", "Sketch"])
def test_gpt2_captured_without_padding_is_right_with_it(solver):
    """Were its test of the mask let through, the graph would go on ignoring the padding."""
    torch.manual_seed(0)
    sizes = {"n_layer": 1, "n_embd": 8, "n_head": 2, "vocab_size": 20, "n_positions": 8}
    tokens = dict.fromkeys(("pad_token_id", "bos_token_id", "eos_token_id"), 19)
    config = transformers.GPT2Config(**sizes, **tokens)
    model = transformers.GPT2ForSequenceClassification(config).double()

    def batch(pads):
        mask = (torch.arange(6) >= torch.tensor(pads)[:, None]).long()
        return {"input_ids": torch.randint(19, (3, 6)).where(mask == 1, 19), "attention_mask": mask}

    data = [batch([0, 0, 0])] * 7 + [batch([i % 4, 0, 2]) for i in range(7)]
    chosen, made, replays = both_ways(model, data, batch([1, 0, 0]), solver)
    assert chosen["replayed"] and made == 1 and replays >= 9, chosen


@pytest.mark.parametrize(
    ("family", "wrapped"),
    [("gpt2", False), ("llama", False), ("mistral", False), ("gpt2", True), ("llama", True)],
)
def test_a_decoder_with_its_stock_configuration_is_replayed(family, wrapped):
    """Inside another module, fastlin cannot tell it to build no cache."""
    torch.manual_seed(0)
    sizes = {"num_hidden_layers": 1, "hidden_size": 8, "intermediate_size": 8, "vocab_size": 20}
    sizes |= dict.fromkeys(("num_attention_heads", "num_key_value_heads"), 2)
    config = transformers.AutoConfig.for_model(family, **sizes, pad_token_id=0)
    model = transformers.AutoModelForSequenceClassification.from_config(config).double()
    caches = []
    forward = model.base_model.forward

    def noted(*args, **kwargs):
        caches.append((out := forward(*args, **kwargs)).past_key_values is not None)
        return out

    model.base_model.forward = noted
    data = list(torch.randint(1, 20, (14, 3, 6)))
    if wrapped:
        model = Net(lambda m, ids: m.inner(ids).logits, inner=model)
    chosen, made, replays = both_ways(model, data, data[0], "Sketch")
    assert chosen["replayed"] and made == 1 and replays >= 9, chosen
    assert config.use_cache and set(caches) == {wrapped}


class Reading(nn.Module):
    def __init__(self, read):
        super().__init__()
        self.first, self.last, self.read = nn.Linear(4, 8), nn.Linear(8, 2), read

    def forward(self, x, gain=1.0):
        try:
            factor = self.read(x)
        except Exception:
            factor = 1.0
        return self.last(self.first(x * factor * gain).tanh())


@pytest.mark.parametrize(
    ("read", "call"),
    [
        (lambda x: x.mean().item(), "item"),
        (lambda x: 2.0 if x[0, 0] > 0 else 1.0, "item"),
        (lambda x: x.tolist()[0][0], "tolist"),
        (lambda x: float(x.numpy().max()), "numpy"),
        (lambda x: 1 + len(x[x > 0]) / 10, "index"),
        (lambda x: len(x.nonzero()) / 10, "nonzero"),
        (lambda x: len(x.round().unique()) / 10, "_unique2"),
        (lambda x: 1.0 + torch.equal(x, x.abs()), "equal"),
        (lambda x: torch.tensor([1.0, 2, 3, 4], device=x.device), "tensor"),
        (lambda x: x.new_tensor(data=[1.0, 2, 3, 4]), "new_tensor"),
        (lambda x: x[:, [3, 2, 1, 0]], "__getitem__"),
    ],
)
def test_a_step_that_needs_the_host_is_never_captured(read, call):
    _, data = regression()
    chosen, made, _ = both_ways(Reading(read).double(), data, data[0][0], "SGD without momentum")
    assert chosen["not_replayed"] == [call] and not made


def test_a_replay_that_differs_is_not_used_and_is_warned_of():
    """As if a way to read a value had escaped the guard."""
    model, data = Reading(lambda x: x.mean().item()).double(), regression()[1]
    with (
        mock.patch.object(capture, "_TAGS", set()),
        pytest.warns(RuntimeWarning, match="a replay differed from the eager step"),
    ):
        chosen, made, replays = both_ways(model, data, data[0][0], "SGD with noise")
    assert (made, replays) == (1, 1) and not chosen["replayed"]


@pytest.mark.parametrize(
    "register",
    [
        lambda model: model.register_forward_hook,
        lambda model: model[1].register_forward_pre_hook,
        lambda _: nn.modules.module.register_module_forward_hook,
    ],
)
def test_a_model_with_the_user_s_hooks_is_not_replayed(register):
    (model, data), calls = regression(), []
    with like_a_gpu() as recordings, register(model)(lambda *_: calls.append(1)):
        assert choices(fitted(model, data, "Sketch"))["not_replayed"] == ["hooks"]
        assert not recordings.made and len(calls) >= len(data)


def test_torch_s_own_hooks_and_those_on_gradients_are_no_obstacle():
    model, data = regression()
    nn.utils.spectral_norm(model[0]), prune.l1_unstructured(model[2], "weight", 0.2)
    model[2].register_full_backward_hook(lambda *_: None)
    assert both_ways(model, data, data[0][0], "Sketch")[0]["replayed"]


class Changing:
    """Batches that call `change` with each one's number, before they give it."""

    def __init__(self, batches, change):
        self.batches, self.change = batches, change

    def __len__(self):
        return len(self.batches)

    def __iter__(self):
        for number, batch in enumerate(self.batches):
            self.change(number)
            yield batch


def test_a_hook_that_comes_during_a_fit_sees_every_later_batch():
    (model, data), seen = regression(24), []

    def hook(_, inputs):
        seen.append(inputs[0])

    changing = Changing(data, lambda n: n == 13 and model.register_forward_pre_hook(hook))
    with like_a_gpu() as recordings:
        assert choices(fitted(model, changing, "Sketch"))["not_replayed"] == ["hooks"]
        assert recordings.replays > 4
    assert all(any(x.equal(other) for other in seen) for x, _ in data[13:])


def switching(since, sizes=(3,), gradient_only=False):
    """A model, and 24 batches that alter its Python state from batch `since` on."""
    state = {"on": False}

    def forward(m, x):
        h = m.first(x).tanh()
        if state["on"] and len(x) == sizes[0]:
            h = 2 * h - (h.detach() if gradient_only else 0)
        return m.last(h)

    data = regression(24 * len(sizes), sizes)[1]
    model = Net(forward, first=nn.Linear(4, 8), last=nn.Linear(8, 2)).double()
    return model, Changing(data, lambda number: state.update(on=number >= since * len(sizes)))


@pytest.mark.parametrize("since", [9, 23])
@pytest.mark.parametrize("solver", ["SGD with noise", "Projection", "Sketch"])
@pytest.mark.parametrize("settings", [{}, {"sizes": (3, 2), "gradient_only": True}])
def test_python_state_that_changes_during_a_pass_gives_the_eager_result(settings, solver, since):
    """Batch 23 is the last of its shape, so only the check at the end of the pass can notice."""
    model, data = switching(since, **settings)
    with pytest.warns(RuntimeWarning, match="a replay differed from the eager step"):
        chosen, _, replays = both_ways(model, data, data.batches[0][0], solver, "regression")
    assert "differed" in chosen["not_replayed"] and replays < (12 if since == 9 else 23) * len(
        settings.get("sizes", "3")
    )


def test_a_checkpoint_holds_no_unchecked_replay(tmp_path):
    model, data = switching(8)
    with (
        mock.patch.object(Checkpoint, "due", return_value=True),
        pytest.warns(RuntimeWarning, match="a replay differed"),
        like_a_gpu(),
    ):
        got = fitted(model, data, "Sketch", checkpoint=tmp_path / "fit")
    with like_a_gpu(graphs=False):
        expected = fitted(model, data, "Sketch")
    x = data.batches[0][0]
    assert_close(got.predict(x).samples, expected.predict(x).samples, 1e-9)


def test_comparisons_grow_rarer():
    model, data = regression(140)
    compare = replay.Replayer._compared
    with mock.patch.object(replay.Replayer, "_compared", autospec=True, side_effect=compare) as spy:
        both_ways(model, data, data[0][0], "Sketch")
    numbers = [call.args[4].number for call in spy.call_args_list]
    assert [b - a - 1 for a, b in pairwise(numbers[:-1])] == [4, 8, 16, 32, 64]
    assert numbers[-1] == 139


def test_data_that_can_be_read_only_once_is_not_replayed():
    model, data = regression()
    with like_a_gpu() as recordings:
        assert choices(fitted(model, iter(data), "Sketch"))["not_replayed"] == ["once"]
        assert not recordings.made


def test_a_capture_that_fails_blames_no_schedule():
    model, data = regression()
    separated = schedules.separated

    def failing(*arguments):
        if capture.capturing.get():
            raise RuntimeError("operation not permitted when stream is capturing")
        return separated(*arguments)

    with (
        mock.patch.object(schedules, "separated", failing),
        forced("rows"),
        pytest.warns(RuntimeWarning, match="capturing one failed.*not permitted"),
    ):
        chosen, made, _ = both_ways(model, data, data[0][0])
    assert not made and not chosen["failed"]


def test_each_shape_and_each_number_has_its_own_graph():
    model, data = Reading(lambda x: 1.0).double(), regression(48, sizes=(2, 3))[1]
    data = [({"x": x, "gain": 1.0 + i % 4 // 2}, y) for i, (x, y) in enumerate(data)]
    _, made, replays = both_ways(model, data, data[0][0], "SGD without momentum", "regression")
    assert made == 4 and replays >= 30


def test_only_so_many_graphs_are_kept_and_the_commonest_shape_gets_one():
    model, data = regression(20, sizes=(2, 3))
    data += regression(40, sizes=(4,))[1]
    most, take = [], replay.Replayer.take

    def counted(replayer, *arguments):
        most.append(len(replayer._graphs))
        return take(replayer, *arguments)

    with (
        mock.patch.object(replay, "MOST_GRAPHS", 2),
        mock.patch.object(replay.Replayer, "take", counted),
    ):
        chosen, made, _ = both_ways(model, data, data[0][0], "SGD without momentum")
    assert max(most) == 2 and made == 3 and chosen["some_eager"] == ["shapes"]


def test_a_shape_that_needs_the_host_leaves_the_others_their_graphs():
    model = Reading(lambda x: x.mean().item() if len(x) == 3 else 1.0).double()
    data = regression(32, sizes=(3, 2))[1]
    chosen, made, replays = both_ways(model, data, data[0][0], "SGD without momentum")
    assert chosen["some_eager"] == ["host"] and made == 1 and replays >= 10


def test_graphs_give_way_to_blocks_if_shapes_seldom_repeat():
    model, data = regression(12, sizes=range(2, 14))
    with mock.patch.object(replay, "_STEPS_TO_JUDGE", 6):
        assert both_ways(model, data, data[0][0])[0]["not_replayed"] == ["shapes"]


@pytest.mark.parametrize("solver", SOLVERS)
def test_a_fit_frees_its_graphs_without_the_collector(solver):
    model, data = regression()
    made, start = [], replay.Replayer.__init__

    def noted(replayer, *arguments):
        made.append(weakref.ref(replayer))
        start(replayer, *arguments)

    gc.disable()
    try:
        with like_a_gpu(), mock.patch.object(replay.Replayer, "__init__", noted):
            posterior = fitted(model, data, solver)
        assert choices(posterior)["replayed"] and made and not any(ref() for ref in made)
    finally:
        gc.enable()


@pytest.mark.parametrize("solver", ["SGD with noise", "Projection with noise", "Sketch"])
def test_a_replayed_fit_resumes_from_its_checkpoint(solver, tmp_path):
    model, data = regression(28)
    settings = {"checkpoint": tmp_path / "fit"}
    replaying = CpuRecording.replay

    def interrupted(recording):
        if CpuRecording.replays == 6:
            raise KeyboardInterrupt
        replaying(recording)

    with like_a_gpu(graphs=False):
        expected = fitted(model, data, solver, "regression")
    with like_a_gpu() as recordings, mock.patch.object(Checkpoint, "due", return_value=True):
        with mock.patch.object(recordings, "replay", interrupted), pytest.raises(KeyboardInterrupt):
            fitted(model, data, solver, "regression", **settings)
        resumed = fitted(model, data, solver, "regression", **settings)
        assert recordings.replays > 12 and len(resumed.report.step_seconds) < expected.report.steps
    assert_close(resumed.predict(data[0][0]).samples, expected.predict(data[0][0]).samples, 1e-8)


def test_a_shape_that_will_not_come_often_enough_is_not_captured():
    model, data = regression(8)
    assert both_ways(model, data, data[0][0], "Sketch")[1] == 0


def test_missing_labels_are_left_out_between_replays():
    model, data = regression()
    data[9][1][1, 0] = data[12][1][0] = torch.nan
    chosen, _, replays = both_ways(model, data, data[0][0], "Sketch", "regression")
    assert chosen["some_eager"] == ["unobserved outputs"] and replays >= 8


def test_examples_that_move_in_a_replayed_batch_are_noticed():
    """The layout's check is a part of the graph, and its failure starts the fit again."""
    model, inputs = build("sorted_inside")
    data = [inputs(4).sort(0).values for _ in range(14)]
    data[11] = data[11].flip(0)
    restart = mock.patch.object(Batches, "restart", autospec=True, side_effect=Batches.restart)
    with forced("rows"), restart as again:
        _, _, replays = both_ways(model, data, inputs(2), "SGD without momentum")
    assert replays >= 9 and again.call_count == 2


def test_graphs_stay_within_memory():
    model, data = regression()
    with mock.patch.object(replay, "available", return_value=1000):
        chosen, made, _ = both_ways(model, data, data[0][0])
    assert chosen["not_replayed"] == ["copy"] and not made
    huge = property(lambda _: 1 << 60, lambda *_: None)
    with mock.patch.object(CpuRecording, "nbytes", huge, create=True):
        chosen, _, replays = both_ways(model, data, data[0][0])
    assert chosen["not_replayed"] == ["memory"] and not replays


def test_the_environment_turns_graphs_off(monkeypatch):
    monkeypatch.setenv("FASTLIN_CUDA_GRAPHS", "0")
    model, data = regression()
    chosen, made, _ = both_ways(model, data, data[0][0])
    assert chosen["not_replayed"] == ["environment"] and not made


def test_a_recording_keeps_what_was_there_before_it_and_nothing_that_it_made():
    class Plain(CpuRecording):
        def _capture(self, work, *_):
            work()

    cache, made = {"scale": torch.ones(3), "state": torch.ones(2, 8)}, []
    segments = kernels.Segments([(0, 8)])

    def work():
        made.append(weakref.ref((2 * cache["scale"] + 1).exp_().untyped_storage()))
        kernels.advance(cache["state"], cache["state"].clone(), segments, 1.0, 1.0)

    with like_a_gpu():
        recording = Plain(work, torch.device("cpu"), None)
    held = [weakref.ref(t.untyped_storage()) for t in cache.values()] + [weakref.ref(segments)]
    cache.clear()
    segments = None
    gc.collect()
    assert all(ref() is not None for ref in held) and made[0]() is None
    del recording
    gc.collect()
    assert all(ref() is None for ref in held)


@pytest.mark.parametrize(
    "work",
    [
        lambda x: x.to("cpu"),
        lambda x: torch.ones(3).to(x.device),
        lambda x: x.copy_(torch.ones(3)),
        lambda x: x[torch.arange(2)],
        lambda x: x.new_tensor([1.0]),
    ],
)
def test_nothing_crosses_between_the_host_and_the_device(work):
    x = torch.ones(3, device="meta")
    CpuRecording(lambda: x * torch.ones(()) * torch.ones(2).sum().item(), x.device, None)
    with pytest.raises(capture.NeedsHost):
        CpuRecording(lambda: work(x), x.device, None)


@pytest.mark.gpu
@pytest.mark.parametrize("solver", SOLVERS)
@pytest.mark.parametrize("name", ["cnn", "hand_written_attention"])
def test_real_graphs_match_eager_steps(name, solver, monkeypatch):
    model, inputs = build(name)
    model, data, new = model.float().cuda(), [inputs(3) for _ in range(14)], inputs(2)
    monkeypatch.setattr("fastlin._operators.joining._FEWEST", 1 << 30)
    monkeypatch.setattr("fastlin._operators.dataset.WORTH_KEEPING", 0)
    replayed = fitted(model, data, solver)
    monkeypatch.setenv("FASTLIN_CUDA_GRAPHS", "0")
    expected = fitted(model, data, solver).predict(new).variance
    assert choices(replayed)["replayed"]
    assert_close(replayed.predict(new).variance, expected.double().cpu(), 1e-3)


@pytest.mark.gpu
def test_a_regression_whose_outputs_have_their_own_noise_is_replayed():
    torch.manual_seed(0)
    model, x = nn.Sequential(nn.Linear(4, 64), nn.Tanh(), nn.Linear(64, 2)), torch.randn(2048, 4)
    y = model(x).detach() + torch.tensor([0.1, 3.0]) * torch.randn(2048, 2)
    posterior = fastlin.fit(model.cuda(), (x, y), "regression", solver=fastlin.Sketch(256))
    assert choices(posterior)["replayed"]


@pytest.mark.gpu
@pytest.mark.real_card(reason="it is the driver that refuses")
def test_torch_works_after_a_capture_that_the_driver_refuses():
    model, data = (
        Reading(lambda _: torch.cuda.synchronize() or 1.0).double().cuda(),
        regression()[1],
    )
    with pytest.warns(RuntimeWarning, match="capturing one failed"):
        fitted(model, data, "Sketch")
    assert torch.randn(3, device="cuda").isfinite().all()
