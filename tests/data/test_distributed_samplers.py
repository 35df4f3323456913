"""In one process, a loader that is made for one of several ranks stands for its whole data set."""

import pytest
import torch
from torch import nn
from torch.utils.data import (
    BatchSampler,
    DataLoader,
    DistributedSampler,
    IterableDataset,
    RandomSampler,
    SubsetRandomSampler,
    TensorDataset,
)

import fastlin
from tests.helpers.support import assert_close

X = torch.randn(23, 4, generator=torch.Generator().manual_seed(0), dtype=torch.float64)
DATA = TensorDataset(X)


@pytest.fixture(scope="module")
def model():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 3)).double()


def lightning(inner):
    wrapper = pytest.importorskip("lightning.fabric.utilities.distributed")
    return wrapper.DistributedSamplerWrapper(inner, num_replicas=3, rank=1)


def unrepeated():
    module = pytest.importorskip("lightning.pytorch.overrides.distributed")
    sampler = module.UnrepeatedDistributedSamplerWrapper(range(23), 3, 2)
    batches = module._IndexBatchSamplerWrapper(BatchSampler(sampler, 4, False))
    return DataLoader(DATA, batch_sampler=batches)


def accelerated():
    module = pytest.importorskip("accelerate.data_loader")
    loader = DataLoader(DATA, 4, shuffle=True)
    return module.prepare_data_loader(loader, num_processes=3, process_index=1)


def of_rank(**settings):
    return DistributedSampler(DATA, 3, 1, **settings)


LOADERS = {
    "padded": lambda: DataLoader(DATA, 4, sampler=of_rank()),
    "dropping": lambda: DataLoader(DATA, 4, sampler=of_rank(drop_last=True), drop_last=True),
    "more ranks": lambda: DataLoader(DATA, 4, sampler=DistributedSampler(DATA, 50, 40)),
    "one rank": lambda: DataLoader(DATA, 4, sampler=DistributedSampler(DATA, 1, 0)),
    "lists": lambda: DataLoader(DATA, None, sampler=BatchSampler(of_rank(), 4, True)),
    "single": lambda: DataLoader(TensorDataset(X[:, None]), None, sampler=of_rank()),
    "lightning": lambda: DataLoader(DATA, 4, sampler=lightning(RandomSampler(DATA))),
    "lightning's for predicting": unrepeated,
    "accelerate": accelerated,
}


def assert_fits(model, loader, x):
    found = fastlin.fit(model, loader, "classification").predict(loader)
    expected = fastlin.fit(model, x, "classification").predict(x)
    assert_close(found.variance, expected.variance, 1e-9)
    assert_close(found.output, expected.output, 1e-12)


@pytest.mark.parametrize("name", LOADERS)
def test_every_example_counts_once_and_comes_in_order(name, model):
    assert_fits(model, LOADERS[name](), X)


def test_a_wrapped_sampler_keeps_its_subset_and_its_state(model):
    generator = torch.Generator().manual_seed(1)
    sampler = lightning(SubsetRandomSampler(range(3, 14), generator))
    sampler.set_epoch(5)
    loader = DataLoader(DATA, 4, sampler=sampler, generator=generator, drop_last=True)
    holders = loader, sampler, sampler.dataset, loader.batch_sampler
    before, state = [dict(vars(holder)) for holder in holders], generator.get_state()
    assert_fits(model, loader, X[3:14])
    assert before == [vars(holder) for holder in holders] and generator.get_state().equal(state)


class Half(DistributedSampler):
    def __iter__(self):
        return (at for at in super().__iter__() if at % 2)


class Buckets(BatchSampler):
    def __iter__(self):
        return reversed([*super().__iter__()])


class Stream(IterableDataset):
    num_replicas, rank = 3, 1

    def __iter__(self):
        return iter(X[1::3])


@pytest.mark.parametrize(
    ("loader", "name"),
    [
        (DataLoader(DATA, 4, sampler=Half(DATA, 3, 1)), "Half"),
        (DataLoader(DATA, batch_sampler=Buckets(of_rank(), 4, False)), "Buckets"),
        (DataLoader(Stream(), 4), "Stream"),
        (iter(DataLoader(DATA, 4, sampler=of_rank())), "_SingleProcessDataLoaderIter"),
    ],
)
def test_a_share_that_does_not_show_its_whole_is_refused(loader, name, model):
    with pytest.raises(fastlin.FastlinError, match=f"only a share of the data, and its {name}"):
        fastlin.fit(model, loader, "classification")


def test_any_sampler_for_one_rank_is_taken_as_it_is(model):
    assert_fits(model, DataLoader(DATA, 4, sampler=Half(DATA, 1, 0, shuffle=False)), X[1::2])
