"""All of `train` around the descent: the order of the draws, the bar, the file and the plot."""

from collections.abc import Callable
from contextlib import ExitStack, closing
from dataclasses import replace
from pathlib import Path

import torch

from .._data import Batches, generator_states, set_generator_states
from .._model import device_of
from .._operators import DatasetJacobian
from .._runtime import memory
from .._runtime.shard import Shard
from .._solvers import Driver
from . import _display
from ._data import Data
from ._descent import History, Labels, Settings, Training
from ._errors import Divergence
from ._losses import METRICS, epoch_means
from ._sampler import Offsets, Sampler, truncation
from ._weights_file import WeightsFile


def train(
    sampler: Sampler,
    open_data: Callable[[], Data],
    samples: int,
    settings: Settings,
    rank: int | None,
    verbose: bool,
    file: WeightsFile | None,
    plot_path: Path | None,
) -> tuple[Offsets, dict[str, float]]:
    """The samples, and the last epoch's mean metrics."""
    device = device_of(sampler.network)
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
    budget, rewind, names = memory.budget(None, device), _bookmark(device), sampler._sampled()
    states = 2 if settings.momentum and settings.epochs > 1 else 1
    width = sampler._columns(names).n_params
    memory.require(
        states * samples * width * sampler._working.itemsize,
        budget,
        f"The state of {samples} samples of {width:,} parameters",
        "Use a smaller S, mu=0 or glm_type='LL'",
    )

    def begin() -> tuple[Data, Offsets, Batches]:
        data = open_data()
        return data, sampler._prior(names, samples, settings.gamma), data.batches()

    # The noise is drawn before the first batch is read, and so before the last layer is certain.
    data, offsets, batches = begin()
    sampler._meet(batches.head(1)[0].inputs)
    if settings.last_layer:
        names = sampler._names
        if sampler._columns().n_params != width:
            offsets = sampler._prior(names, samples, settings.gamma)
    linearizer, transform = sampler._new_linearizer(names), truncation(rank if data.full else None)
    workload = replace(linearizer.workload(samples, 2), budget=budget)
    begun = [(data, offsets._replace(names=names), batches)]
    del offsets
    history: History = {name: [] for name in METRICS[settings.loss]}

    def work() -> tuple[Offsets, dict[str, float]]:
        if not begun:  # a deferred check has failed, and the same draws are made again
            rewind()
            begun.append(begin())
            for values in history.values():
                values.clear()
            if file is not None:
                file.clear()
        data, offsets, batches = begun.pop()

        with _display.bar(settings.epochs, "epoch", verbose, leave=True) as advance:

            def after_epoch(epoch: History) -> None:
                means = epoch_means(epoch)
                advance(means, device)
                if plot_path is not None:
                    for name, values in epoch.items():
                        history[name] += values
                if file is not None:
                    centre = sampler._file_centre(sampler._columns().n_params)
                    file.add(sampler._weights(offsets, centre), means)

            watched = verbose or file is not None or plot_path is not None
            labels, shard = (
                Labels(settings.loss, budget // 8, device),
                Shard(linearizer.ranks, samples),
            )
            J = DatasetJacobian(
                linearizer,
                batches,
                labels,
                shard=shard,
                last_layer=settings.last_layer,
                transform=transform,
            )
            with J, closing(labels.store):
                report = after_epoch if watched else None
                last = Driver(
                    Training(settings, J, workload, data, offsets.values, report), J
                ).solve()
        data.finish(settings.epochs)
        return offsets, epoch_means(last)

    with ExitStack() as stack:
        if file is not None:
            stack.enter_context(closing(file))
        try:
            offsets, metrics = linearizer.run(work)
        except Divergence:
            if file is not None:
                file.mark_diverged()
            raise
    if plot_path is not None:
        _display.plot(history, plot_path)
    if verbose:
        print("Training finished:", ", ".join(f"{k} {v:.4g}" for k, v in metrics.items()))
    return offsets, metrics


def _bookmark(device: torch.device) -> Callable[[], None]:
    """A function that puts the random generators back as they are now."""
    host = generator_states()
    own = torch.cuda.get_rng_state(device) if device.type == "cuda" else None

    def rewind() -> None:
        set_generator_states(host)
        if own is not None:
            torch.cuda.set_rng_state(own, device)

    return rewind
