"""A guard's novelty, written out densely in float64."""

import copy

import torch
import torch.nn.functional as F


def inputs_of(model, layer, *args, **kwargs):
    """The input of the `layer` with this name, and the model's output, from a float64 copy."""
    model, seen = copy.deepcopy(model).double().eval(), []
    model.get_submodule(layer).register_forward_pre_hook(lambda _, given: seen.append(given[0]))
    with torch.no_grad():
        output = model(*(a.double() if a.is_floating_point() else a for a in args), **kwargs)
    return seen[-1], getattr(output, "logits", output)


def dense_novelty(train, train_classes, features, classes, mixing=None, whole=None):
    """A last layer's. With `mixing`, each class keeps only the directions that it picks out.

    `whole` is the novelty of the gradients, for a guard on all the weights.
    """
    usual, lengths = (f.double().norm(p=1, dim=1).log1p() for f in (train, features))
    excess = ((lengths - usual.mean()) / usual.std(correction=0).clamp_min(0.1) - 2).clamp_min(0)
    train, rows = (F.pad(f.double(), (0, 1), value=1.0) for f in (train, features))
    train, rows = (F.normalize(f * f.abs() ** 0.25) for f in (train, rows))
    width = train.shape[1]
    identity = torch.eye(width, dtype=torch.float64)
    present = train_classes.unique().tolist()
    means = {c: train[train_classes == c].mean(0) for c in present}
    centred = train - torch.stack([means[c] for c in train_classes.tolist()])
    ridge = 1e-4 / width + 0.03 * centred.square().sum() / len(train) ** 2
    most = int(train_classes.bincount().max())
    shared = centred.T @ centred / len(train) + ridge * identity
    gaps = rows[:, None] - torch.stack(list(means.values()))
    distances = (gaps @ torch.linalg.inv(shared) * gaps).sum(2)
    nearest = torch.tensor(present)[distances.argmin(1)]

    def share(c):
        matrix = shared
        if c in means:
            own = centred[train_classes == c]
            count, weight = len(own), 0.8 * len(own) / (len(own) + 100)
            if mixing is not None:
                columns = own @ mixing
                own = columns @ torch.linalg.pinv(columns, atol=1e-9) @ own
            matrix = (1 - weight) * shared + weight * own.T @ own / count
            matrix = matrix + means[c].outer(means[c])
        least = (1 - 0.8 * most / (most + 100)) * ridge
        return least * (rows.T * torch.linalg.solve(matrix, rows.T)).sum(0)

    both = torch.stack((classes, nearest))
    shares = {c: share(c) for c in both.unique().tolist()}
    found = [min(shares[a][at], shares[b][at]) for at, (a, b) in enumerate(both.T.tolist())]
    found = torch.stack(found) if whole is None else torch.stack(found) ** 0.25 * whole**0.75
    return (found.logit() + excess.square().log1p()).sigmoid()


def assert_each_close(got, expected, tolerance):
    assert got.shape == expected.shape
    assert (got.double().cpu() / expected - 1).abs().max() <= tolerance
