"""The samples' outputs, batch by batch."""

import torch
from torch import Tensor
from tqdm.auto import tqdm

from .._data import Batches, prefetched
from .._errors import FastlinError
from .._jacobian import RowBuffer
from ._sampler import Sampler
from ._samples import Samples


def predict(
    sampler: Sampler, samples: Samples, batches: Batches, rank: int | None, verbose: bool
) -> tuple[Tensor, Tensor]:
    """The samples' outputs (S, N, C) and the network's (N, C), in the engine's dtype."""
    sampler._meet(batches.head(1)[0].inputs)
    offsets, names = samples.offsets()
    if rank is None:
        linearizer = sampler._linearizer(names, len(offsets))
    else:
        linearizer = sampler._new_linearizer(names, len(offsets), rank=rank)

    def work() -> tuple[list[Tensor], list[Tensor]]:
        sampled, outputs, buffer = [], [], RowBuffer()
        moved = prefetched(batches, offsets.device)
        for batch in tqdm(moved, total=batches.count, unit="batch") if verbose else moved:
            buffer.rewind()
            jacobian = linearizer(batch, products=1, buffer=buffer)
            outputs.append(jacobian.output.reshape(len(jacobian.output), -1))
            sampled.append(jacobian.jvp(offsets).view(-1, *outputs[-1].shape) + outputs[-1])
            del jacobian
        return sampled, outputs

    sampled, outputs = linearizer.run(work, batches)
    joined = torch.cat(sampled, 1)
    if not joined.isfinite().all():
        sound = [bool(part.isfinite().all()) for part in sampled]
        raise FastlinError(
            f"The samples' outputs are NaN or infinite on batch {sound.index(False)}. Check that "
            "batch's inputs, and theta."
        )
    return joined, torch.cat(outputs)
