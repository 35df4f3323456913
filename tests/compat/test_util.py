import math

import pytest
import torch

from fastlin import FastlinError
from fastlin.compat import util


def test_flatten_and_back():
    tensors = [torch.arange(6.0).view(2, 3).T, torch.tensor(7.0), torch.ones(2)]
    vector = util.flatten(tensors)
    assert vector.tolist() == [0, 3, 1, 4, 2, 5, 7, 1, 1]
    views = util.unflatten_like(vector, tensors)
    assert type(views) is tuple and all(map(torch.equal, views, tensors))
    views[1].zero_()
    assert vector[6] == 0


def test_calibration_curve():
    # Half of a Gaussian lies within 0.674 of its mean, and nothing is strictly within 0.
    target = torch.tensor([[0.0], [1.3], [-1.4], [40.0]])
    observed, nominal = util.calibration_curve_r(target, torch.zeros(4), torch.full((4,), 4.0), 3)
    assert observed.tolist() == [0, 0.5, 1] and nominal.tolist() == [0, 0.5, 1]


def test_ternary_search(capsys):
    assert util.ternary_search(lambda a: (a - 2) ** 2, 0, 9, 100) == pytest.approx(2, abs=0.005)
    assert util.ternary_search(lambda a: -a, 0, 9, 1) == 6
    assert util.ternary_search(lambda a: 0, 0, 9, 1, True, "a", "flat") == 3
    assert "flat" in capsys.readouterr().out
    assert util.ternary_search(None, 0, 0.01, 100) == 0.005


def test_probit_probabilities():
    logits = torch.tensor([[2.0, 0.0], [2.0, 0.0], [99.0, 0.0]])
    variance = torch.tensor([[24 / math.pi, 0], [-1, 0], [0, 0]])
    probabilities = util.multiclass_probit_probs(logits, variance)
    assert probabilities[:2, 0].tolist() == pytest.approx([0.7310586, 0.8807971])
    assert probabilities[2].tolist() == pytest.approx([1, 1e-8], abs=0, rel=1e-6)


def test_sorting_predictions():
    samples = torch.tensor([[[0.0, 1], [3, 0], [0, 1]], [[4, 1], [3, 0], [0, 1]]])
    labels = torch.tensor([0, 1, 1])
    correct, wrong = util.sort_preds(samples, labels)
    assert torch.equal(correct, samples[:, [0, 2]]) and torch.equal(wrong, samples[:, [1]])
    assert util.sort_preds_index(samples[0], labels).tolist() == [False, False, True]


def test_aucroc():
    assert util.aucroc(torch.tensor([3.0, 1.0]), [0.0, 1.0, 2.0]) == 4.5 / 6
    with pytest.raises(FastlinError, match="each group"):
        util.aucroc([], [1.0])


def test_varroc():
    def samples(x):
        """Class 0 is predicted, with a variance that grows with x. Class 1's shrinks with it."""
        return torch.stack([torch.stack((50 + s * x, s * (10 - x)), 1) for s in (-1, 1)])

    test = [(torch.tensor([1.0, 3.0]), torch.tensor([0, 0])), (torch.tensor([2.0]), torch.ones(1))]
    ood = [(torch.tensor([4.0, 2.0]), None)]
    assert util.varroc(samples, test, ood) == (0.5, 0.75)
