"""Runs a torchrun script's calls on three gloo ranks on loopback, and saves what each saw."""

import copy
import os
import sys
import warnings
from datetime import timedelta
from functools import partial
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook
from torch.nn.parallel import DistributedDataParallel

import fastlin
from fastlin import compat
from fastlin._operators import dataset
from fastlin._runtime import roll_call
from fastlin._solvers import checkpoint
from tests.operators.ranks import forking
from tests.operators.ranks import torchrun_jobs as jobs
from tests.operators.ranks.torchrun_jobs import Counted, examples, network, sampled, summary

RANKS, TASK = 3, "classification"
#: Other ways to make the loader, for the job that `VARIED` names.
LOADERS = {
    "in order": partial(sampled, shuffle=False),
    "drop_last": partial(sampled, drop_last=True),
    "batch sampler": jobs.batched,
    "workers": partial(sampled, num_workers=1, persistent_workers=True),
    "data module": lambda data: jobs.DataModule(sampled(data)),
    "unequal batches": lambda data: sampled(data, 4 + 3 * dist.get_rank()),
}
VARIED = "classification, all, default"
GROUPED = ["regression, all, default", "later, classifier", "guard", "sgd"]
SKETCH = {"params": "all", "solver": fastlin.Sketch(64)}


def bare(model):
    return model


def outcome(work):
    """What `work` returns or raises, and its warnings."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        try:
            found = work()
        except Exception as error:
            found = f"{type(error).__name__}: {error}"
    return found, [str(one.message) for one in caught if "fastlin:" in str(one.message)]


def counted(job, *given, **settings):
    Counted.made.clear()
    return job(*given, **settings), [dict(data.reads) for data in Counted.made]


def dropped_in(wrap):
    data = torch.utils.data.TensorDataset(*examples(model := network(), "regression", 8))
    posterior = compat.Posterior(wrap(model), precision="double")
    torch.manual_seed(0)
    posterior.train(data, 4, epochs=2, S=3)
    return posterior.test(data, 4)


def results(seen):
    for number, (name, job) in enumerate((jobs.JOBS | jobs.STEPPED).items()):
        wrap = DistributedDataParallel if number % 2 or name == "synchronised" else bare
        seen[name] = counted(job, sampled, wrap)
    for name in GROUPED:
        job = (jobs.JOBS | jobs.STEPPED)[name]
        seen[name, "group"] = counted(job, sampled, DistributedDataParallel, group=dist.group.WORLD)
    for name, load in LOADERS.items():
        seen[name] = counted(jobs.JOBS[VARIED], load, bare)
    seen["all the data"] = jobs.JOBS[VARIED](jobs.plain, DistributedDataParallel)
    seen["compiled"] = jobs.JOBS[VARIED](
        sampled, lambda m: torch.compile(DistributedDataParallel(m), backend="eager")
    )
    seen["drop-in"] = dropped_in(DistributedDataParallel), dropped_in(bare)
    pair = dist.new_group([1, 2])
    if dist.get_rank():
        wrap = partial(DistributedDataParallel, process_group=pair)
        seen["pair"] = counted(jobs.JOBS[VARIED], sampled, wrap)


def normalised():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(5, 8), nn.BatchNorm1d(8), nn.Tanh(), nn.Linear(8, 3)).double()


def trained(fits, seen):
    """Two epochs under DDP, with or without a fit and a guard between them."""
    model, reductions = DistributedDataParallel(normalised()), []

    def hook(state, bucket):
        reductions.append(1)
        return allreduce_hook(state, bucket)

    model.register_comm_hook(None, hook)
    loader = sampled(Counted(*examples(model.module, TASK, 24)))
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for epoch in range(2):
        loader.sampler.set_epoch(epoch)
        for x, y in loader:
            optimizer.zero_grad()
            nn.functional.cross_entropy(model(x), y).backward()
            optimizer.step()
        if fits and not epoch:
            seen["state"], before = copy.deepcopy(model.module.state_dict()), len(reductions)
            seen["drifted"] = outcome(lambda: summary(fastlin.fit(model.module, loader, TASK)))
            seen["trained"] = summary(fastlin.fit(model, loader, TASK, params="all"))
            fastlin.guard(model, loader, sampled(Counted(*examples(model.module, TASK, 30, 2))))
            seen["reductions"] = len(reductions) - before
    return [p.detach() for p in model.parameters()], len(reductions), model.training


def faults(rank, seen):
    x, y = examples(network(), "regression", 40)

    class Broken(Counted):
        def __getitem__(self, at):
            if at == 29:
                raise OSError("a damaged file")
            return super().__getitem__(at)

    def failing(calls):
        model, left = network(), iter(range(calls))
        if rank == 1:
            model.register_forward_hook(lambda *_: 1 / 0 if next(left, None) is None else None)
        return model

    spoiled = x.index_fill(0, torch.tensor(29), torch.nan)
    cases = {
        "reading": lambda: (network(), sampled(Broken(x, y)), TASK),
        "reading ahead": lambda: (network(), sampled(Broken(x, y)), "regression"),
        "NaN": lambda: (network(), sampled(Counted(spoiled)), TASK),
        "first pass": lambda: (failing(0), sampled(Counted(x)), TASK),
        "later pass": lambda: (failing(3), sampled(Counted(x)), TASK),
        "length": lambda: (network(), sampled(Counted(x[rank:])), TASK),
        "own shares": lambda: (DistributedDataParallel(network()), [*sampled(Counted(x))], TASK),
        "inside": lambda: (nn.Sequential(DistributedDataParallel(network())), x, TASK),
        "no labels": lambda: (network(), sampled(Counted(x, y * torch.nan)), "regression"),
    }
    for name, given in cases.items():
        seen[name] = outcome(lambda given=given: fastlin.fit(*given()))[0]
    data = sampled(Counted(x)) if rank else x
    seen["one without"] = outcome(
        lambda: fastlin.fit(network(), data, TASK, group=dist.group.WORLD)
    )[0]


class Stop(Exception):
    pass


def resumable():
    return Counted(*examples(network(), "regression", 40))


def files(rank, folder, seen):
    save, fit = checkpoint.Checkpoint.save, partial(fastlin.fit, task="regression", **SKETCH)

    def stopping(self, *args):
        save(self, *args)
        raise Stop

    checkpoint.Checkpoint.save = stopping
    outcome(lambda: fit(network(), sampled(resumable()), checkpoint=folder / "checkpoint"))
    checkpoint.Checkpoint.save = save
    if rank == 0:
        (folder / "stopped").write_bytes((folder / "checkpoint").read_bytes())
    model = DistributedDataParallel(network())
    posterior = fit(model, sampled(resumable()), checkpoint=folder / "checkpoint")
    seen["resumed"] = summary(posterior), len(posterior.report.step_seconds)
    if rank == 0:  # none of these waits for the others
        posterior.save(folder / "posterior")
        seen["own inputs"] = summary(posterior, jobs.NEW[:2])
        posterior.predict(jobs.NEW.clone().requires_grad_()).variance.sum().backward()
    dist.barrier()
    new = partial(Counted, jobs.NEW)
    for name, group in ("loaded", None), ("loaded, group", dist.group.WORLD):
        loaded = fastlin.load(folder / "posterior", model, group=group)
        seen[name] = counted(lambda p=loaded: summary(p, sampled(new(), 2)))
    seen["after a call alone"] = summary(posterior, sampled(new(), 2))
    if rank == 1:
        posterior.update(examples(network(), "regression", 5, 7))
    seen["apart"] = outcome(lambda: summary(posterior, sampled(new(), 2))), summary(posterior)


def first_alone(rank, seen):
    model, patience, roll_call.PATIENCE = (
        DistributedDataParallel(network()),
        roll_call.PATIENCE,
        0.2,
    )
    if rank == 0:
        seen["alone"] = outcome(lambda: jobs.JOBS["later, classifier"](sampled, lambda _: model))
    roll_call.PATIENCE = patience
    dist.barrier()
    seen["together again"] = counted(jobs.JOBS[VARIED], sampled, bare)


def noise(seen):
    class Drawn(Counted):
        def __getitem__(self, at):
            return torch.randn(5, dtype=torch.float64)

    posterior = fastlin.fit(network(), jobs.NEW, TASK)
    torch.manual_seed(0)
    seen["drawn"] = posterior.predict(sampled(Drawn(torch.empty(24)))).output


def run(rank, folder):
    store = dist.FileStore(str(folder / "store"), RANKS)
    limit = timedelta(seconds=100)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=RANKS, timeout=limit)
    results(seen := {})
    seen["training"] = trained(True, seen), trained(False, seen)
    faults(rank, seen)
    files(rank, folder, seen)
    first_alone(rank, seen)
    noise(seen)
    torch.save(seen, folder / f"seen-{rank}")
    dist.barrier()
    os._exit(0)


def main(folder):
    forking.prepare()
    checkpoint.INTERVAL, os.fsync, dataset._TURNS = 0, lambda _: None, 1
    roll_call.PATIENCE = 60  # the machine may be busy
    torch.optim.SGD(network().parameters())  # its slow imports, once for all the ranks
    forking.run_ranks(RANKS, run, folder)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
