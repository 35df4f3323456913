"""One call of `train`: the order of its draws, its choice of descent, and what it reports."""

from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import torch

from .. import _kernels as kernels
from .._data import Batches
from .._model import device_of
from .._operators import DatasetJacobian
from .._planner import Linearizer, Workload
from .._runtime import memory
from .._runtime.digest import digest
from .._runtime.ranks import Shard
from .._solvers import Driver, spread_of
from . import _display
from ._data import Data
from ._labels import Labels
from ._losses import METRICS, REGRESSION, epoch_means
from ._sampler import Offsets, Sampler, truncation
from ._samples import network_digest
from ._sketching import Sketching, Unsaid
from ._train import History, Settings, Training
from ._weights_file import WeightsFile

Means = dict[str, float]


@dataclass
class Call:
    """The checked arguments of `train`."""

    sampler: Sampler
    sketching: Sketching
    open_data: Callable[[], Data]
    samples: int
    settings: Settings
    rank: int | None
    verbose: bool
    file: WeightsFile | None
    plot_path: Path | None

    def __post_init__(self) -> None:
        self._device, self._names = device_of(self.sampler.network), self.sampler._sampled()
        if self.settings.width is None:
            self.sketching.forget()
        self._budget = memory.budget(None, self._device)
        self._history: History = {name: [] for name in METRICS[self.settings.loss]}

    def run(self) -> tuple[Offsets, Means]:
        """The samples, and the last epoch's mean metrics."""
        if self._device.type == "cuda":
            torch.cuda.reset_peak_memory_stats(self._device)
        offsets, metrics = (self._sketched() if self.settings.width else None) or self._exact()
        if self.plot_path is not None:
            _display.plot(self._history, self.plot_path)
        if self.verbose:
            print("Training finished:", ", ".join(f"{k} {v:.4g}" for k, v in metrics.items()))
        return offsets, metrics

    def _exact(self) -> tuple[Offsets, Means]:
        sampler, settings, samples = self.sampler, self.settings, self.samples
        size = sampler._columns(self._names).n_params
        needed = settings.states * samples * size * sampler._working.itemsize
        what = f"The state of {samples} samples of {size:,} parameters"
        others = "" if settings.last_layer else ", width='auto' or glm_type='LL'"
        memory.require(needed, self._budget, what, f"Use a smaller S, or mu=0{others}")

        # The noise is drawn before the first batch is read, so before the last layer is certain.
        data = self.open_data()
        offsets, batches = sampler._prior(self._names, samples, settings.gamma), data.batches()
        sampler._meet(batches.peek(1)[0].inputs)
        if settings.last_layer and sampler._columns().n_params != size:
            offsets = sampler._prior(sampler._names, samples, settings.gamma)
        elif settings.last_layer:
            offsets = offsets._replace(names=sampler._names)

        def save(file: WeightsFile, means: Means) -> None:
            centre = sampler._file_centre(sampler._columns().n_params)
            file.add(sampler._weights(offsets, centre), means)

        linearizer = sampler._new_linearizer(offsets.names)
        J, workload = self._jacobian(linearizer, data, batches)
        # No check is deferred: a second attempt would have to draw the same random numbers again.
        with linearizer.session(), J:
            metrics = self._descend(J, workload, data, offsets, save)
        sampler._kept = linearizer  # predictions need not repeat its checks
        return offsets, metrics

    def _sketched(self) -> tuple[Offsets, Means] | None:
        """The descent on sketched rows, or None if "auto" finds the exact one quicker."""
        sampler, settings, generator = self.sampler, self.settings, torch.get_rng_state()
        # The only draw from the global generator. One during the pass would look like the data's.
        seed, data = int(torch.randint(1 << 31, (), device="cpu")), self.open_data()
        batches, linearizer = data.batches(), sampler._new_linearizer(self._names)
        kept = self.sketching.recall(partial(self._source, linearizer, batches), settings.keep_rows)
        J, workload = self._jacobian(linearizer, data, batches, kept)
        with linearizer.session(), J:
            if not (rows := self.sketching.rows(J, workload, settings, seed, self.verbose)):
                torch.set_rng_state(generator)  # for the same numbers as without a width
                return None
            if settings.epochs > 1 and len(data) > 1 and data.proves_random():
                sampler._differs("with a width, every epoch sees the first one's draw of the data.")
            drawn = sampler._allocated(self.samples, rows.subspace.size)
            kernels.fill_normal(drawn, seed, settings.gamma)
            offsets, spread = Offsets(drawn, self._names, rows.subspace), spread_of(drawn)

            def save(file: WeightsFile, means: Means) -> None:
                rows.correct(values := offsets.values.clone(), spread, Unsaid(), "Train")
                file.add_sketched(offsets._replace(values=values), means)

            metrics = self._descend(J, workload, data, offsets, save)
            rows.correct(offsets.values, spread, J.log, "Train")
        return offsets, metrics

    def _source(self, linearizer: Linearizer, batches: Batches) -> list[object]:
        """All that sketched rows are made from. An output stands for what is not in the weights."""
        with linearizer.session(), linearizer.adapter.untracked():
            output = digest([linearizer.adapter.forward(batches.peek(1)[0].inputs)])
        network = network_digest(self.sampler.network), output, self._device, self._names
        return [network, self.rank, self.settings.width, *(batch.digest() for batch in batches)]

    def _jacobian(
        self, linearizer: Linearizer, data: Data, batches: Batches, labels: Labels | None = None
    ) -> tuple[DatasetJacobian[Labels], Workload]:
        J = DatasetJacobian(
            linearizer,
            batches,
            labels or Labels(self.settings.loss, self._budget // 8, self._device),
            shard=Shard(linearizer.ranks, self.samples),
            last_layer=self.settings.last_layer,
            transform=truncation(self.rank if data.full else None),
        )
        return J, replace(linearizer.workload(self.samples, 2), budget=self._budget)

    def _descend(
        self,
        J: DatasetJacobian[Labels],
        workload: Workload,
        data: Data,
        offsets: Offsets,
        save: Callable[[WeightsFile, Means], None],
    ) -> Means:
        """Move `offsets` through every epoch. `save` adds one to the file."""
        settings, file, plotted = self.settings, self.file, self.plot_path is not None

        def after_epoch(epoch: History) -> None:
            advance(means := epoch_means(epoch), self._device)
            for name, values in epoch.items() if plotted else ():
                self._history[name] += values
            if file is not None:
                save(file, means)

        def after_leap(epochs: int, loss: float) -> None:
            advance({"mean_sq_loss": loss}, self._device, epochs)

        only_shown = self.verbose and not (file or plotted or settings.average)
        leaps = only_shown and len(data) == 1 and settings.loss == REGRESSION
        reports = (
            after_epoch if self.verbose or file or plotted else None,
            after_leap if leaps else None,
        )
        training = Training(settings, J, workload, data, offsets, *reports)
        self.sketching.suggest(J, workload, settings)
        bar = _display.bar(settings.epochs, "epoch", self.verbose, leave=True)
        with file or nullcontext(), bar as advance:
            metrics = epoch_means(Driver(training, J).solve())
        data.finish(settings.epochs)
        return metrics
