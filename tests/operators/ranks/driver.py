"""Runs three gloo ranks on loopback, and leaves what each saw in the folder that it is given."""

import os
import sys
import time
from contextlib import nullcontext
from datetime import timedelta
from functools import partial
from pathlib import Path

import torch
import torch.distributed as dist

import fastlin
from fastlin._operators import dataset, sharing
from fastlin._runtime import ranks as core
from fastlin._solvers import checkpoint
from tests.helpers.accelerators import padded_rows
from tests.helpers.support import offsets_of
from tests.operators.ranks import forking, jobs

RESUMED = ["factored, noise", "rows, projection", "rows, blocks", "last layer"]
RESUMED += ["sketch", "sketch, summed", "sketched rows"]
SAVED = [
    "factored, projection",
    "rows, projection",
    "last layer, defaults",
    "streamed, two samples",
    "sketch, summed",
]


def refusal(work):
    try:
        work()
    except fastlin.FastlinError as error:
        return str(error)


def healthy(rank, folder, seen):
    pair = dist.new_group([1, 2])
    groups = {3: dist.group.WORLD} | ({2: pair} if rank else {})
    for size, group in groups.items():
        first = dist.get_rank(group) == 0
        for name in jobs.JOBS:
            task = "regression" if size == 3 else "classification"
            # Only the first rank's shuffle counts.
            posterior = jobs.fit(name, task, 0 if first else 1 + rank, group=group)
            seen[name, size] = jobs.summary(name, posterior)
            split = posterior._predictor.form.shard.split
            held = () if split == "examples" else tuple(offsets_of(posterior).shape)
            seen[name, size, "held"] = held, split
            if size == 3 and name in SAVED:
                seen[name, "calibrated"] = jobs.summary(name, posterior, calibrated=True)
                posterior.save(folder / name)
            elif name in SAVED:
                loaded = fastlin.load(folder / name, jobs.parts(name)[0], group=group)
                seen[name, "loaded"] = jobs.summary(name, loaded)
    for name in RESUMED:
        if rank:
            resumed = jobs.fit(name, "regression", 9, group=pair, checkpoint=folder / f"{name}.2")
            seen[name, "resumed"] = jobs.summary(name, resumed)

    world, (model, data, new) = dist.group.WORLD, jobs.parts("rows, kept")
    for watched in (False, True):
        seen["small batches", watched] = jobs.fit_small_batches(watched and rank == 1, group=world)
    for case in jobs.DIVIDED:
        seen["divided", case] = jobs.predict_in_turns(*case, group=world)
    seen["one without C++"] = jobs.fit_in_turns(compiled=rank != 1, group=world)
    spoiled = [*data[:4], (data[4][0] * torch.nan, data[4][1])]
    loader = torch.utils.data.DataLoader
    cases = {
        "seed": (data, {"seed": rank}),
        "data": (data[rank:], {}),
        "later data": (loader([*data[:3], data[3 + rank % 2]], batch_size=None), {}),
        "NaN": (loader(spoiled, batch_size=None), {}),
    }
    for case, (given, own) in cases.items():
        seen[case] = refusal(partial(fastlin.fit, model, given, "regression", group=world, **own))
    for case in "later data", "NaN":
        given, own = cases[case][0], {"params": "all", "solver": fastlin.Sketch(), "group": world}
        seen[f"sketch, {case}"] = refusal(partial(fastlin.fit, model, given, "regression", **own))
    posterior = fastlin.fit(model, data, "regression", group=world)
    seen["inputs"] = refusal(lambda: posterior.predict(new + rank))
    seen["gradient"] = refusal(lambda: posterior.predict(new.clone().requires_grad_()))
    seen["path"] = refusal(lambda: posterior.save(folder / "absent" / "file"))


def dying(rank, folder, seen, name, fate):
    """The last rank goes just after the third checkpoint."""
    save, saves = checkpoint.Checkpoint.save, []

    def counted(self, *args):
        save(self, *args)
        saves.append(time.monotonic())
        if rank == 2 and len(saves) == (1 if name in ("last layer", "sketch") else 3):
            while fate == "hangs" and len(list(folder.glob(f"seen-{name}-*"))) < 2:
                time.sleep(0.05)
            os._exit(1)

    checkpoint.Checkpoint.save = counted
    group = dist.new_group(timeout=timedelta(seconds=4)) if fate == "hangs" else dist.group.WORLD
    path = folder / f"{name}.checkpoint"
    seen[name, "died"] = refusal(lambda: jobs.fit(name, group=group, checkpoint=path))
    if rank == 0:
        (folder / f"{name}.2").write_bytes(path.read_bytes())


def run(rank, folder, title, work, *more):
    store = dist.FileStore(str(folder / f"store-{title}"), 3)
    dist.init_process_group(
        "gloo", store=store, rank=rank, world_size=3, timeout=timedelta(seconds=100)
    )
    with padded_rows() if rank == 1 else nullcontext():  # as on a GPU
        work(rank, folder, seen := {}, *more)
    torch.save(seen, folder / f"seen-{title}-{rank}")
    os._exit(0)


def main(folder):
    forking.prepare()
    checkpoint.INTERVAL, os.fsync = 0, lambda _: None
    dataset._TURNS = 1
    sharing._WINDOW, core._WINDOW = 1000, 300  # so that there are several windows
    stages = [(name, dying, name, "hangs" if name == RESUMED[0] else "exits") for name in RESUMED]
    for stage in [*stages, ("healthy", healthy)]:
        forking.run_ranks(3, run, folder, *stage)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
