"""The post-processing step, inside torch-uncertainty's own routine."""

import pytest
import torch
from lightning.pytorch import LightningDataModule, Trainer
from torch import nn
from torch.utils.data import DataLoader, TensorDataset
from torch_uncertainty.routines import ClassificationRoutine

import fastlin
from fastlin.integrations.torch_uncertainty import FastlinPostProcessing
from tests.helpers.support import assert_close

OPTIONS = {"params": "all", "samples": 8, "prior_std": 1.0, "progress": False}


def setting(logits):
    """A classifier that is far surer than its labels warrant, and three loaders."""
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(4, 16), nn.Tanh(), nn.Linear(16, logits))
    model[2].weight.data.mul_(20)
    x = torch.randn(180, 4)
    scores = model(x).detach() / 4
    y = (scores.sigmoid().bernoulli() if logits == 1 else scores.softmax(1).multinomial(1)).long()
    parts = zip(x.split(60), y[:, 0].split(60), strict=True)
    return model, [DataLoader(TensorDataset(*part), 30) for part in parts]


class Data(LightningDataModule):
    def __init__(self, held_out, test):
        super().__init__()
        self.held_out, self.test = held_out, test

    def postprocess_dataloader(self):
        return self.held_out

    def test_dataloader(self):
        return [self.test]


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_the_routine_reports_the_calibrated_posterior(tmp_path):
    model, (train, held_out, test) = setting(3)
    step = FastlinPostProcessing(train_data=train, **OPTIONS)
    routine = ClassificationRoutine(model, 3, post_processing=step)
    trainer = Trainer(
        accelerator="cpu", logger=False, enable_progress_bar=False, default_root_dir=tmp_path
    )
    (metrics,) = trainer.test(routine, datamodule=Data(held_out, test), verbose=False)

    posterior = fastlin.fit(model, train, "classification", **OPTIONS).calibrate(held_out)
    expected = nn.functional.nll_loss(posterior.predict(test).probs.log(), test.dataset.tensors[1])
    assert step.trained
    assert metrics["test/post/cls/NLL"] == pytest.approx(expected.item(), rel=1e-4)
    assert metrics["test/post/cls/NLL"] < 0.8 * metrics["test/cls/NLL"]


def test_one_logit_gives_both_classes():
    model, (train, held_out, test) = setting(1)
    step, x = FastlinPostProcessing(model, train_data=train, **OPTIONS), test.dataset.tensors[0]
    step.fit(held_out)
    assert_close(step(x).softmax(1)[:, 1:], step.posterior.predict(x).probs.double(), 1e-6)
    step.set_model(nn.Linear(4, 1))
    with pytest.raises(fastlin.FastlinError, match="has not been fitted"):
        step(x)


def test_bad_input():
    with pytest.raises(fastlin.FastlinError, match="sample"):
        FastlinPostProcessing(train_data=[], sample=3)
    with pytest.raises(fastlin.FastlinError, match="set_model"):
        FastlinPostProcessing(train_data=[]).fit([])
