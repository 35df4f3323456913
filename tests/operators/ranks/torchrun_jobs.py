"""What a torchrun script does with its own loader and model, and what one process does instead.

Each job takes `load`, which makes a loader of a data set, and `wrap`, which wraps the model.
"""

import copy
from collections import Counter
from functools import partial

import torch
from torch import nn
from torch.distributions import Poisson
from torch.utils.data import BatchSampler, DataLoader, Dataset, DistributedSampler

import fastlin

SIZE = 4


class Counted(Dataset):
    """Counts the reads of each example. `made` has every one since it was last cleared."""

    made: list["Counted"] = []  # noqa: RUF012

    def __init__(self, *tensors):
        self.tensors, self.reads = tensors, Counter()
        Counted.made.append(self)

    def __len__(self):
        return len(self.tensors[0])

    def __getitem__(self, at):
        self.reads[at] += 1
        return tuple(tensor[at] for tensor in self.tensors)


def network(hidden=8, outputs=3):
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(5, hidden), nn.Tanh(), nn.Linear(hidden, outputs)).double()


def examples(model, task, count, seed=1):
    generator = torch.Generator().manual_seed(seed)
    x = torch.randn(count, 5, generator=generator, dtype=torch.float64)
    with torch.no_grad():
        y = copy.deepcopy(model).eval()(x)
    y += 0.1 * torch.randn(y.shape, generator=generator, dtype=torch.float64)
    return x, y if task == "regression" else y.argmax(1)


NEW = examples(network(), "regression", 6, seed=9)[0]


def plain(dataset, size=SIZE, **settings):
    return DataLoader(dataset, size, **settings)


def sampled(dataset, size=SIZE, shuffle=True, drop_last=False, **settings):
    sampler = DistributedSampler(dataset, shuffle=shuffle, drop_last=drop_last)
    return DataLoader(dataset, size, sampler=sampler, drop_last=drop_last, **settings)


def shuffled(dataset, size=SIZE):
    """One process's loader, in the order that the ranks' samplers have between them."""
    return DataLoader(dataset, size, sampler=list(DistributedSampler(dataset, 1, 0)))


def batched(dataset):
    return DataLoader(dataset, batch_sampler=BatchSampler(DistributedSampler(dataset), SIZE, True))


class DataModule:
    """All that fastlin asks of Lightning's, which is slow to import."""

    def __init__(self, loader):
        self.loader = loader

    def prepare_data(self):
        pass

    def train_dataloader(self):
        return self.loader


def summary(posterior, inputs=NEW):
    found = posterior.predict(inputs)
    scales = torch.tensor([posterior.prior_std, posterior.noise_std, posterior.temperature])
    return [found.mean, found.variance, scales]


def fit(load, wrap, task, count=23, hidden=8, missing=False, **settings):
    x, y = examples(model := network(hidden), task, count)
    if missing:
        y[4:8], y[13, 1] = torch.nan, torch.nan
    return summary(fastlin.fit(wrap(model), load(Counted(x, y)), task, **settings))


def long_regression(load, wrap, **settings):
    """Its later labels and weights are larger, and lie beyond what is read ahead."""
    x, y = examples(model := network(), "regression", 90)
    weights, late = torch.ones(90).double(), list(DistributedSampler(x, 1, 0))[70:]
    y[late], weights[late] = 5 * y[late], 9
    data, scales = (
        load(Counted(x, y, weights), 1),
        {"noise_std": 0.5, "memory": "1MB", "weights": 2},
    )
    posterior = fastlin.fit(wrap(model), data, "regression", **scales, **settings)
    hashes = posterior._record.examples  # by which `calibrate` knows repeats
    return [*summary(posterior), (hashes % 1000).double()]


def later_calls(load, wrap, task, **settings):
    model, data = network(settings.pop("hidden", 8)), partial(examples, task=task)
    first, second, held_out, test = (
        load(Counted(*data(model, count=count, seed=seed)))
        for seed, count in enumerate((23, 10, 41, 14))
    )
    posterior = fastlin.fit(wrap(model), first, task, **settings).update(second).calibrate(held_out)
    return summary(posterior, test) + summary(posterior)


def guard(load, wrap, **settings):
    model = network()
    train, held_out, more, test, again = (
        load(Counted(*examples(model, "classification", count, seed)))
        for seed, count in enumerate((47, 110, 2, 13, 25))
    )
    built = fastlin.guard(wrap(model), train, held_out, **settings).update(more)
    verdict, report = built.check(test), built.evaluate(again)
    return [verdict.novelty, verdict.p_value, verdict.probs, verdict.risk, repr(built), str(report)]


def with_gaps(load, wrap):
    """A `collate_fn` drops the second batch."""
    x, y = examples(model := network(), "classification", 23)

    def collate(items):
        return None if items[0][0].equal(x[SIZE]) else torch.utils.data.default_collate(items)

    data = load(Counted(x, y), collate_fn=collate)
    posterior = fastlin.fit(wrap(model), data, "classification")
    return summary(posterior, load(Counted(x, y), collate_fn=collate))


def weighted(load, wrap):
    x, y = examples(model := network(), "regression", 23)
    weights = torch.arange(23.0).double().div(4).floor()  # the first batch counts for nothing
    return summary(fastlin.fit(wrap(model), load(Counted(x, y, weights)), "regression", weights=2))


def counts(load, wrap):
    x, y = examples(model := network(), "regression", 23)
    data = load(Counted(x, y.exp().round()))
    return summary(fastlin.fit(wrap(model), data, lambda out: Poisson(out.exp())))


def synchronised(load, wrap):
    """DDP refuses a `SyncBatchNorm` on a CPU, so it goes in afterwards."""
    wrapped = wrap(model := network())
    model[1] = nn.Sequential(nn.SyncBatchNorm(8, affine=False).double(), nn.Tanh())
    x, _ = examples(model, "classification", 23)
    return summary(fastlin.fit(wrapped, load(Counted(x)), "classification", params="all"))


GIVEN = {"prior_std": 0.7, "noise_std": 0.2}
SOLVERS = {"default": None, "exact": fastlin.Exact(), "sketch": fastlin.Sketch(64)}
#: The jobs whose result does not depend on the order, or that take the data set's.
JOBS = {
    f"{task}, {params}, {name}": partial(fit, task=task, params=params, solver=solver)
    for task in ("classification", "regression")
    for params in ("last_layer", "all")
    for name, solver in SOLVERS.items()
    if name != "exact" or params == "last_layer"  # at this size, the default is `Exact` too
}
JOBS |= {
    "fewer than ranks": partial(fit, task="classification", count=2),
    "fewer than ranks, regression": partial(fit, task="regression", count=2, **GIVEN),
    "random rows": partial(
        fit, task="classification", count=70, params="all", solver=fastlin.Sketch(32)
    ),
    "kernel": partial(fit, task="regression", count=141, hidden=300, params="all", **GIVEN),
    "missing labels": partial(fit, task="regression", missing=True, params="last_layer", **GIVEN),
    "long regression": partial(long_regression, params="last_layer"),
    "gaps": with_gaps,
    "weighted": weighted,
    "counts": counts,
    "synchronised": synchronised,
    "later, classifier": partial(later_calls, task="classification"),
    "later, exact": partial(later_calls, task="regression", params="all", **GIVEN),
    "later, head": partial(later_calls, task="regression", params="last_layer", **GIVEN),
    "later, sketch": partial(later_calls, task="regression", solver=fastlin.Sketch(64), **GIVEN),
    "guard": guard,
    "guard, all": partial(guard, params="all"),
}
#: The jobs that follow the sampler's shuffle.
STEPPED = {
    "sgd": {"solver": fastlin.SGD(epochs=2), "samples": 4},
    "sgd, all": {"solver": fastlin.SGD(epochs=2), "samples": 4, "params": "all"},
    "sgd, width": {"solver": fastlin.SGD(epochs=2, width=64), "params": "all"},
    "projection": {"solver": fastlin.Projection(epochs=2), "samples": 4, "params": "all"},
}
STEPPED = {
    name: partial(fit, task="regression", **GIVEN, **settings) for name, settings in STEPPED.items()
}
