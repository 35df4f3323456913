"""Named outputs over two ranks give what one process does. As a script, it runs the ranks."""

import os
import subprocess
import sys
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist
from torch.utils.data import DataLoader, DistributedSampler

import fastlin
from tests.api.test_named_outputs import job
from tests.helpers.support import assert_close
from tests.operators.ranks import forking

SOLVERS = {"defaults": fastlin.Exact(), "sampler": fastlin.Sketch(), "descent": fastlin.SGD()}


def summaries(group=None):
    found = {}
    for case, solver in SOLVERS.items():
        model, data, test, noise = job("heads" if case == "descent" else "field", (4, 3) * 3)
        del data[1][1][min(noise)]
        train, settings = data[:5], {"noise_std": noise, "prior_std": 0.5, "samples": 4}
        if case == "sampler":
            train = DataLoader(train, None, sampler=group and DistributedSampler(train))
        settings = {} if case == "defaults" else settings | {"params": "all"}
        posterior = fastlin.fit(model, train, "regression", solver=solver, group=group, **settings)
        if case == "defaults":
            posterior.update(data[5:]).calibrate(data[4:])
        for name, own in posterior.predict([(x, None) for x in test]).items():
            found[case, name] = own.mean, own.predictive_variance, own.covariance
    return found


def run(rank, folder):
    store = dist.FileStore(str(folder / "store"), 2)
    dist.init_process_group(
        "gloo", store=store, rank=rank, world_size=2, timeout=timedelta(seconds=60)
    )
    torch.save(summaries(dist.group.WORLD), folder / f"seen-{rank}")
    os._exit(0)


def test_two_ranks_agree_with_one(tmp_path):
    module = "tests.operators.ranks.test_named_ranks"
    root = Path(__file__).parents[3]
    subprocess.run([sys.executable, "-m", module, tmp_path], cwd=root, check=True, timeout=300)
    expected = summaries()
    for rank in range(2):
        for key, values in torch.load(tmp_path / f"seen-{rank}").items():
            for got, wanted in zip(values, expected[key], strict=True):
                assert_close(got, wanted, 1e-5)


if __name__ == "__main__":
    forking.prepare()
    forking.run_ranks(2, run, Path(sys.argv[1]))
