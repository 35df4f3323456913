"""LinearSampling's wrong results and crashes, none of which is kept."""

import re
import subprocess
import sys
from types import SimpleNamespace

import pytest
import torch
from torch import nn
from torch.utils.data import TensorDataset, default_collate

import fastlin.compat as LinearSampling
from fastlin import FastlinError
from tests.compat.reference import (
    SETTINGS,
    assert_as_specified,
    by_autograd,
    examples,
    mlp,
    posterior,
    short_runs,
    specified,
    trained,
    warns_once,
)
from tests.helpers.support import assert_close

pytestmark = short_runs
FEATURES, CENTRE = "come from the forward pass", "theta is centred"


class Net(nn.Module):
    """Modules registered in the order given, under any forward function."""

    def __init__(self, forward, **modules):
        super().__init__()
        self.function = forward
        for name, module in modules.items():
            self.add_module(name, module)
        generator = torch.Generator().manual_seed(0)
        for parameter in self.double().parameters():
            nn.init.normal_(parameter, std=0.4, generator=generator)

    def forward(self, x):
        return self.function(self, x)


def tied():
    network = Net(
        lambda m, x: m.head(m.act(m.first(x))),
        first=nn.Linear(3, 3),
        act=nn.Tanh(),
        head=nn.Linear(3, 3),
    )
    network.head.weight = network.first.weight
    return network


def tokens():
    generator = torch.Generator().manual_seed(0)
    return TensorDataset(torch.randint(9, (12, 4), generator=generator), torch.arange(12) % 2)


class TestWrongResults:
    @pytest.mark.parametrize(
        ("network", "head"),
        [
            (
                Net(lambda m, x: m.b(m.a(x).relu()), a=nn.Linear(3, 4), b=nn.Linear(4, 3)),
                "b.weight",
            ),
            (Net(lambda m, x: m.a(m.b(x)), a=nn.Linear(3, 3), b=nn.Linear(3, 3)), "a.weight"),
            (Net(lambda m, x: m.b(m.a(m.a(x))), a=nn.Linear(3, 3), b=nn.Linear(3, 3)), "b.weight"),
            (tied(), "first.weight"),
        ],
        ids=["functional activation", "head first", "reused module", "tied head"],
    )
    def test_features_follow_the_forward_pass(self, network, head):
        with warns_once(FEATURES):
            made, _ = assert_as_specified(network, examples(outputs=3), "LL", head=head)
            made.train(examples(outputs=3), **SETTINGS)

    def test_a_bias_free_head_centres_theta_but_not_its_file(self, tmp_path):
        network, data = mlp(bias=False), examples()
        made, theta = assert_as_specified(
            network, data, "LL", head="4.weight", epochs=1, save_weights=tmp_path / "w.pt"
        )
        with warns_once(CENTRE):
            assert_close(made.theta, theta.T, 1e-12)
            made.sample_theta(2, 1)
        flat = nn.utils.parameters_to_vector(network.parameters()).detach()
        saved = torch.load(tmp_path / "w.pt")["training"]["0"]["weights"]
        assert_close(saved.T - flat[-12:-2], theta - flat[-10:], 1e-12)
        other = posterior(network, "LL")
        other.pre_load(tmp_path / "w.pt")
        assert_close(other.test(data, 5), made.test(data, 5), 1e-12)

    def test_one_logit(self):
        data = examples(classes=2)
        made = trained(mlp(1), data, task="classification")
        z = made.test(data, 5)
        with warns_once("sigmoid"):
            mean, var = made.UncertaintyPrediction(data, 5)
            made.HyperparameterTuning(data, 5, 0.01, 100, 40, "lppd")
        assert_close(mean, z.sigmoid().mean(0), 1e-12)
        assert_close(var, z.sigmoid().var(0), 1e-12)
        signed = z.mean(0)[:, 0] * (2 * data.tensors[1] - 1)

        def surprise(scale):
            widened = (1 + torch.pi / 8 * scale**2 * z.var(0)[:, 0]).sqrt()
            return -(signed / widened).sigmoid().log().mean()

        expected = LinearSampling.util.ternary_search(surprise, 0.01, 100, 40)
        assert made.scale_cal == pytest.approx(expected) and expected > 0.1

    def test_eval_after_a_full_batch_test(self):
        made, x = trained(mlp(), examples()), torch.ones(2, 3)
        expected = made.eval(x)
        made.test(examples())
        with warns_once("uses x"):
            assert torch.equal(made.eval(x), expected)
            made.eval(x)

    @pytest.mark.parametrize("bs", [5, 12])
    @pytest.mark.parametrize("glm_type", ["DNN", "LL"])
    @pytest.mark.parametrize("loss", ["regression", "logits", "cross_entropy"])
    def test_divergence_names_a_rate_that_works(self, loss, glm_type, bs):
        data = examples(classes=None if loss == "regression" else 2)
        task = "regression" if loss == "regression" else "classification"
        made = posterior(mlp(), glm_type, task, cross_entropy=loss == "cross_entropy")
        with pytest.raises(FastlinError, match="diverged at lr=500") as caught:
            made.train(data, bs, lr=500, epochs=10)
        assert not hasattr(made, "theta")
        offered = float(re.search(r"safe rate is lr=(\S+),", str(caught.value))[1])
        made.train(data, bs, lr=offered, epochs=10)
        before = made.test(data)
        with pytest.raises(FastlinError, match="diverged"):
            made.train(data, bs, lr=500, epochs=10)
        assert torch.equal(made.test(data), before)

    @pytest.mark.parametrize("part", [0, 1])
    def test_nan(self, part):
        data = examples()
        data.tensors[part][7, 0] = torch.nan
        with pytest.raises(FastlinError, match="batch 1"):
            trained(mlp(), data)

    def test_one_sample_has_no_variance(self):
        with pytest.raises(FastlinError, match="two samples"):
            trained(mlp(), examples(), S=1).UncertaintyPrediction(examples(), 5)

    def test_convergence_is_reported(self):
        with pytest.warns(RuntimeWarning, match="not converged"):
            trained(mlp(), examples(), lr=1e-7)
        with warns_once("collapsed"):
            trained(nn.Linear(3, 2).double(), examples(), "LL", bs=12, epochs=500)

    def test_regression_uses_the_extractor(self):
        network, x = mlp(), examples().tensors[0]
        direct = LinearSampling.LossFunction.LeastSquaresRegressionPosterior
        for made in (
            posterior(network, "LL", feature_extractor=torch.sin, num_features=3),
            direct("ck", network, "double", torch.sin, 3),
        ):
            with warns_once("feature_extractor is used"):
                made.train(examples(), **SETTINGS)
            assert_close(made.compute_full_jacobian(x)[0], x.sin(), 1e-14)
        with pytest.raises(FastlinError, match="num_features is 4"):
            direct("ck", network, "double", torch.sin, 4).train(examples(), 5)

    @pytest.mark.parametrize("precision", ["float32", "double"])
    def test_a_precision_that_is_not_the_networks(self, precision):
        with pytest.raises(FastlinError, match="'single' for float32"):
            LinearSampling.Posterior(mlp().float(), precision=precision)

    @pytest.mark.parametrize("glm_type", ["DNN", "LL"])
    def test_half_precision(self, glm_type):
        network, data = mlp().half(), examples()
        made = LinearSampling.Posterior(network, glm_type, precision="half")
        with warns_once("linearised in float32"):
            made.train(data, **SETTINGS)
            z = made.test(data, 5)
        assert z.dtype == made.theta.dtype == network[0].weight.dtype == torch.float16
        f, J = by_autograd(network, None if glm_type == "DNN" else ["4.weight"])(data.tensors[0])
        offsets = made.theta.T.double() - made.kernel_function.theta_t
        assert_close(z, f + (offsets @ J.T).view(z.shape), 5e-3)

    def test_frozen_parameters_keep_their_rows_and_their_values(self):
        network, data = mlp(), examples()
        network[0].requires_grad_(False)
        free = [name for name, p in network.named_parameters() if p.requires_grad]
        sizes = [p.numel() for p in network.parameters()]
        D, _ = specified(by_autograd(network, free), sizes, data, keep=slice(24, None))
        with warns_once("frozen parameters"):
            made = trained(network, data)
        offsets = made.theta.T - made.kernel_function.theta_t
        assert not offsets[:, :24].any()
        assert_close(offsets[:, 24:], D, 1e-10)
        f, J = by_autograd(network, free)(data.tensors[0])
        assert_close(made.test(data, 5), f + (D @ J.T).view(3, 12, 2), 1e-10)
        assert_as_specified(network.requires_grad_(False), data)

    def test_a_module_registered_twice_keeps_its_parameters(self):
        shared = nn.Linear(3, 3)
        network = nn.Sequential(shared, nn.Tanh(), shared).double()
        weight, data = shared.weight, examples(outputs=3)
        sampler = assert_as_specified(network, data)[0].kernel_function
        sampler.fnet(sampler.params, data.tensors[0])
        network(data.tensors[0]).sum().backward()
        assert shared.weight is weight and weight.grad.any()

    def test_each_saved_epoch_is_its_own(self, tmp_path):
        with warns_once("that epoch's weights"):
            made = trained(mlp(), examples(), save_weights=tmp_path / "w.pt")
        assert not made.theta.requires_grad
        entries = torch.load(tmp_path / "w.pt")["training"]
        for epoch in range(4):
            expected = trained(mlp(), examples(), epochs=epoch + 1).theta
            assert_close(entries[str(epoch)]["weights"], expected, 1e-12)

    def test_a_scale_tuned_on_logits_is_applied_to_logits(self):
        data = examples(classes=2)
        made = trained(mlp(), data, task="classification")
        made.HyperparameterTuning(data, 5, 20, 30, 3, "lppd")
        z = made.test(data, 5)
        with warns_once("applied to logits"):
            mean, var = made.UncertaintyPrediction(data, 5, scale=True)
        assert_close(mean, z.softmax(2).mean(0), 1e-12)
        assert_close(var, z.mean(0).lerp(z, made.scale_cal).softmax(2).var(0), 1e-10)


def convolutional():
    layers = nn.Conv2d(1, 2, 2), nn.BatchNorm2d(2), nn.Tanh(), nn.Flatten(), nn.Linear(8, 2)
    return Net(lambda m, x: m.layers(x), layers=nn.Sequential(*layers))


def recurrent():
    rnn = nn.LSTM(2, 3, batch_first=True)
    return Net(lambda m, x: m.head(m.rnn(x)[0][:, -1]), rnn=rnn, head=nn.Linear(3, 2))


def encoder():
    layer = nn.TransformerEncoderLayer(2, 1, 4, batch_first=True)
    return Net(lambda m, x: m.head(m.layer(x)[:, 0]), layer=layer, head=nn.Linear(2, 2))


class TestCrashes:
    @pytest.mark.parametrize(
        ("build", "shape"), [(convolutional, (1, 3, 3)), (recurrent, (3, 2)), (encoder, (3, 2))]
    )
    def test_full_batches_and_layers_without_forward_mode(self, build, shape):
        assert_as_specified(build(), examples(*shape, count=4), bs=4, epochs=2)

    @pytest.mark.parametrize(
        ("network", "shape", "head"),
        [
            (nn.Sequential(*mlp(), nn.Sigmoid()), (3,), "4.weight"),
            (convolutional(), (1, 3, 3), "layers.4.weight"),
            (recurrent(), (3, 2), "head.weight"),
            (mlp()[0], (3,), "weight"),
        ],
        ids=["trailing activation", "spatial map", "recurrent", "lone linear"],
    )
    def test_last_layers(self, network, shape, head):
        outputs = len(network.get_parameter(head))
        assert_as_specified(network, examples(*shape, outputs=outputs), "LL", head=head)

    def test_a_head_of_another_shape_than_the_last_registered(self, tmp_path):
        network = Net(lambda m, x: m.a(m.b(x)), a=nn.Linear(4, 2), b=nn.Linear(3, 4))
        made = trained(network, examples(), "LL", epochs=1, save_weights=tmp_path / "w.pt")
        assert (made.kernel_function.num_output, made.kernel_function.llp) == (2, 4)
        other = posterior(network, "LL")
        other.pre_load(tmp_path / "w.pt")
        assert_close(other.test(examples(), 5), made.test(examples(), 5), 1e-12)

    def test_integer_inputs(self):
        network = Net(
            lambda m, x: m.head(m.table(x).mean(1)), table=nn.Embedding(9, 3), head=nn.Linear(3, 2)
        )
        assert_as_specified(network, tokens(), loss="logits")

    def test_dict_inputs_output_objects_and_flat_outputs(self):
        network = Net(lambda m, x: SimpleNamespace(logits=m.mlp(x["x"])[:, 0]), mlp=mlp(1))
        data = [({"x": x}, y[0]) for x, y in examples(outputs=1)]
        plain = by_autograd(network.mlp)
        assert_as_specified(network, data, linearised=lambda x: plain(x["x"]))

    def test_unlabelled_test_data_and_float64_targets(self):
        x, y = examples().tensors
        made = LinearSampling.Posterior(mlp().float())
        made.train(TensorDataset(x, y), **SETTINGS)
        expected = made.eval(x).double()
        for data in (TensorDataset(x), x, [(row, "a name") for row in x]):
            assert_close(made.test(data, 5), expected, 1e-5)

    def test_rank_restriction_of_the_full_network(self):
        exact = by_autograd(mlp())

        def restricted(x):
            f, J = exact(x)
            left = torch.linalg.svd(J).U[:, : 3 if len(x) == 12 else None]
            return f, left @ left.T @ J

        assert_as_specified(mlp(), examples(), linearised=restricted, bs=12, rank_restriction=3)

    def test_an_unknown_tuning_task(self):
        with pytest.raises(FastlinError, match="'ece' or 'lppd'"):
            trained(mlp(), examples()).HyperparameterTuning(examples(), 5, 0.1, 1, 3, "nll")

    def test_importing_needs_no_extras(self):
        extras = "{'transformers', 'matplotlib', 'sklearn'}"
        program = f"import sys, fastlin.compat; sys.exit(bool({extras} & set(sys.modules)))"
        subprocess.run([sys.executable, "-c", program], check=True)


@pytest.mark.parametrize(
    ("glm_type", "wrapped", "bs"), [("DNN", True, 12), ("LL", True, 5), ("LL", False, 12)]
)
def test_gpt2_with_a_tokenizers_batches(glm_type, wrapped, bs):
    transformers = pytest.importorskip("transformers")
    sizes = {"n_layer": 1, "n_embd": 4, "n_head": 2, "n_positions": 4, "vocab_size": 9}
    special = dict.fromkeys(["pad_token_id", "bos_token_id", "eos_token_id"], 0)
    config = transformers.GPT2Config(**sizes, **special)
    torch.manual_seed(0)
    gpt2 = transformers.GPT2ForSequenceClassification(config).double().eval()
    network = Net(lambda m, x: m.gpt2(**x).logits, gpt2=gpt2) if wrapped else gpt2

    def collate(items):
        ids, labels = default_collate(items)
        ids = ids.clamp_min(1) * (torch.arange(4) >= labels[:, None])  # padded on the left
        fields = {"input_ids": ids, "attention_mask": (ids > 0).long()}
        return transformers.BatchEncoding(fields), labels

    def extractor(x):
        assert isinstance(x, transformers.BatchEncoding)
        return gpt2.transformer(**x).last_hidden_state[:, -1]

    names = ["score.weight"] if glm_type == "LL" else None
    make = {"feature_extractor": extractor, "num_features": 4, "num_outputs": 2} if wrapped else {}
    settings = {"make": make, "linearised": by_autograd(gpt2, names), "bs": bs, "epochs": 2}
    head = names and "gpt2." * wrapped + names[0]
    made, _ = assert_as_specified(
        network, tokens(), glm_type, "logits", head, collate_fn=collate, lr=0.01, **settings
    )
    made.HyperparameterTuning(tokens(), 5, 2, 9, 3, "lppd", collate_fn=collate)
    assert 2 < made.scale_cal < 9
