"""Loading a posterior or a guard, whichever a file holds."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .._data import unpacked
from .._guard import files as guard_files
from .._model import Selector, device_of, locked
from .._model.parallel import share_buffers, unwrapped
from .._runtime import memory
from .._runtime.errors import FastlinError
from .._runtime.files import PathLike, check_type, read
from .._runtime.ranks import Ranks
from . import files, function_tasks
from .guard import Guard
from .posterior import Posterior


def load(
    path: PathLike,
    model: Any,
    *,
    output: Selector | None = None,
    noise_std: Callable[[Any], Tensor] | None = None,
    task: Callable[[Any], torch.distributions.Distribution] | None = None,
    group: Any = None,
) -> Any:
    """Load a saved `Posterior` or `Guard`. `model` must have the weights that it was made at.

    To go on passing strings, give a Hugging Face pipeline as `model`.

    Functions are not saved, so pass `output`, `noise_std` and `task` again if `fit` or `guard` had
    functions for them. A `task` that gives other distributions than in the fit is an error.

    With a torch.distributed `group`, each rank keeps its share, however many
    ranks saved it. Every rank reads the whole file, to verify it.
    """
    check_type(path)
    model, pipeline = unpacked(model)
    with locked(model):
        ranks = Ranks(group, device := device_of(model))
        share_buffers(model, ranks)
        model = unwrapped(model)
        (header, tensors), _ = ranks.run_each(lambda: read(path, "posterior", "guard"))
        ranks.assert_same({"file": header})

        def placed(saved: Tensor) -> Tensor:
            what = f"The {header['kind']} in {path}"
            ranks.run_each(
                lambda: memory.require_free(saved.nbytes, device, what, "Free some memory")
            )
            return memory.allocate_padded(saved.shape, saved.dtype, device, zero=False).copy_(saved)

        if header["kind"] == "posterior":
            found = files.load(header, tensors, model, output, noise_std, task, ranks, placed)
            function_tasks.require_unchanged(found[0].likelihood, found[0].bind())
            found[0].bound.pipeline = pipeline
            return Posterior(*found)
        if noise_std is not None or task is not None:
            raise FastlinError(f"{path} holds a guard, which takes no noise_std or task.")
        with torch.inference_mode(False):
            state = guard_files.from_state_dict(header, tensors, model, output, ranks, placed)
        state.scorer.bound.pipeline = pipeline
        state.scorer.bind()
        return Guard(state, header["explanation"], header["choices"])
