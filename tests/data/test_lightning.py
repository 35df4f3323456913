"""Each call takes its own loader from a Lightning data module."""

import lightning
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset, random_split

import fastlin
from tests.helpers.gaussian_process import posterior_at
from tests.helpers.support import assert_close


class Classifier(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.net = nn.Sequential(nn.Linear(3, 6), nn.Tanh(), nn.Linear(6, 3)).double()

    def forward(self, x):
        return self.net(x)

    def training_step(self, batch):
        return nn.functional.cross_entropy(self(batch[0]), batch[1])

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)


class Splits(lightning.LightningDataModule):
    """Its `setup` draws another split at each call, as many people's does."""

    def prepare_data(self):
        self.x = torch.randn(180, 3).double()

    def setup(self, stage):
        whole = TensorDataset(self.x, self.x.argmax(1))
        self.train, self.val, self.test = random_split(whole, [60, 80, 40])

    def train_dataloader(self):
        return DataLoader(self.train, 16, shuffle=True)

    def val_dataloader(self):
        return [DataLoader(self.val, 16)]

    def test_dataloader(self):
        return DataLoader(self.test, 16)


def test_each_call_reads_its_split():
    model, data = Classifier(), Splits()
    posterior = fastlin.fit(model, data, "classification", params="all", prior_std=1, noise_std=1)
    covariance = posterior_at(model, [data.train[:]], data.test[:][0], 1, 1, regression=False)[1]
    assert_close(posterior.predict(data).variance.flatten(), covariance.diag(), 1e-9)
    twin = fastlin.fit(
        model, data.train[:], "classification", params="all", prior_std=1, noise_std=1
    )
    twin.update(data.train[:]).calibrate(data.val[:])
    posterior.update(data).calibrate(data)
    assert_close(posterior.predict(data).probs, twin.predict(data.test[:]).probs, 1e-5)


def test_a_guard_keeps_the_split_that_training_used(tmp_path):
    model, data = Classifier(), Splits()
    quiet = dict.fromkeys(("logger", "enable_checkpointing", "enable_progress_bar"), False)
    trainer = lightning.Trainer(max_steps=2, accelerator="cpu", default_root_dir=tmp_path, **quiet)
    trainer.fit(model, data)
    train, val, test = data.train[:], data.val[:], data.test[:]
    guard, twin = fastlin.guard(model, data), fastlin.guard(model, train, val)
    assert_close(guard.check(data).p_value, twin.check(test).p_value, 1e-6)
    assert str(guard.evaluate(data)) == str(twin.evaluate(test))


@pytest.mark.parametrize("owner", ["data", "model"])
@pytest.mark.parametrize("hook", ["on_before_batch_transfer", "on_after_batch_transfer"])
def test_hooks_on_batches_are_applied(owner, hook):
    own = {hook: lambda self, batch, index: (3 * batch[0], batch[1])}
    model = type("Model", (Classifier,), own if owner == "model" else {})()
    data = type("Data", (Splits,), own if owner == "data" else {})()
    got = fastlin.fit(model, data, "classification", prior_std=1, noise_std=1).predict(data)
    expected = fastlin.fit(model, 3 * data.train[:][0], "classification", prior_std=1, noise_std=1)
    assert_close(got.output, model(3 * data.test[:][0]).detach(), 1e-12)
    assert_close(got.variance, expected.predict(3 * data.test[:][0]).variance, 1e-9)


def test_data_sets_and_a_loader_to_predict_on():
    model, x = Classifier(), torch.randn(50, 3).double()
    data = lightning.LightningDataModule.from_datasets(
        TensorDataset(x[:40]), predict_dataset=TensorDataset(x[40:]), batch_size=8
    )
    posterior = fastlin.fit(model, data, "classification")
    assert_close(posterior.predict(data).variance, posterior.predict(x[40:]).variance, 1e-12)
    with pytest.raises(fastlin.FastlinError, match="no val_dataloader"):
        posterior.calibrate(data)
    with pytest.raises(fastlin.FastlinError, match="no val_dataloader"):
        fastlin.guard(model, data)


@pytest.mark.parametrize(
    "own, message",
    [
        ({"train_dataloader": lambda s: {k: DataLoader(s.train) for k in "ab"}}, "2 loaders"),
        (
            {"on_after_batch_transfer": lambda s, b, i: s.trainer.training and b},
            "outside a Trainer",
        ),
    ],
)
def test_what_needs_a_trainer_is_refused(own, message):
    with pytest.raises(fastlin.FastlinError, match=message):
        fastlin.fit(Classifier(), type("Data", (Splits,), own)(), "classification")
