"""Held-out errors against dense refits, and which rows count as copies or as groups."""

import pytest
import torch

from fastlin._solvers import validation
from fastlin._solvers.left_out import LeftOut, originals


def problem(rows=30):
    torch.manual_seed(0)
    features = torch.randn(rows, 8).double()
    return features @ features.T, features[:, 0] + 0.3 * torch.randn(rows).double()


def refitted(kernel, targets, ridge, out):
    """The errors and variances at the rows `out`, under an all but flat prior on the mean."""
    whole = kernel + 1e7 + ridge * torch.eye(len(kernel))
    rest = torch.ones(len(kernel), dtype=torch.bool).index_fill_(0, out, False)
    gain = torch.linalg.solve(whole[rest][:, rest], whole[rest][:, out]).T
    variances = whole[out][:, out] - gain @ whole[rest][:, out]
    return targets[out] - gain @ targets[rest], variances.diagonal()


def rbf(x):
    return (-torch.cdist(x, x).double().square()).exp()


@pytest.mark.parametrize("count", [4, 11, 30])
def test_a_block_s_errors_are_those_of_a_refit_without_it(count):
    kernel, targets = problem()
    process, ridges = LeftOut(kernel), torch.tensor([0.05, 3.0]).double()
    errors, variances = process.blocks(targets, ridges, count)
    assert torch.cat(process.members(count)).sort().values.tolist() == list(range(30))
    for out in process.members(count):
        for at, ridge in enumerate(ridges):
            found = errors[at, out], variances[at, out]
            torch.testing.assert_close(
                found, refitted(kernel, targets, ridge, out), rtol=1e-4, atol=1e-5
            )


def test_the_scales_match_their_definition():
    """By refitting without each label in turn, and from the Gaussian's own density."""
    kernel, targets = problem()
    process, evident, left_out = LeftOut(kernel), [], []
    for ridge in process.ridges[150:]:
        whole = kernel + 1e7 + ridge * torch.eye(30)
        prior = targets @ whole.inverse() @ targets / 29
        each = (refitted(kernel, targets, ridge, out) for out in torch.arange(30).split(1))
        errors, variances = map(torch.cat, zip(*each, strict=True))
        scale = (errors.square() / variances).mean()
        evident.append((29 * prior.log() + whole.logdet(), prior * ridge, prior))
        left_out.append(((scale * variances).log().sum(), scale * ridge))
    found = validation._by_rows(process, targets)[0]
    assert found.noise == pytest.approx(float(max(min(evident)[1], min(left_out)[1])), 1e-3)
    assert 0.999 < found.prior / min(evident)[2] < 2.001


@pytest.mark.parametrize(("step", "jitter"), [(1e-9, 0), (1e-9, 0.3), (0.5, 0), (0.5, 0.01)])
def test_copies_leave_about_one_row_of_each_example(step, jitter):
    torch.manual_seed(0)
    x, labels = torch.randn(60, 5), (torch.randn(60).double() / step).round()
    order = torch.randperm(240)
    x = (x.repeat(4, 1) + jitter * torch.randn(240, 5))[order]
    kept = originals(rbf(x / 3), labels.repeat(4)[order])
    assert sorted((order[kept] % 60).tolist()) == list(range(60))


@pytest.mark.parametrize("kind", ["rounded", "counts", "capped", "two values", "steps"])
def test_labels_that_agree_by_chance_are_not_copies(kind):
    torch.manual_seed(0)
    x = torch.randn(300, 2)
    y = x[:, 0].double() + 0.3 * torch.randn(300)
    labels = {
        "rounded": y.round(decimals=1),
        "counts": torch.poisson((y + 2).exp()).log1p(),
        "capped": y.clamp_max(0.5),
        "two values": y.sign(),
        "steps": x[:, 0].sign().double(),
    }[kind]
    assert originals(rbf(x), labels).double().mean() > 0.95


def test_groups_are_found_only_where_rows_cluster():
    torch.manual_seed(0)
    x = torch.randn(300, 6)
    assert LeftOut(rbf(x / 3)).groups is None
    visits = x[:30].repeat(10, 1) + 0.05 * torch.randn_like(x)
    process = LeftOut(rbf(visits / 3))
    assert 20 <= (count := process.groups) <= 31
    assert process.are_subjects(count, visits) and not process.are_subjects(count, x)
    assert not process.are_subjects(count, torch.cat((visits, torch.arange(300)[:, None] % 30), 1))
