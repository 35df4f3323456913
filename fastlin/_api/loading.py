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
    """Return the `Posterior` or `Guard` that was saved at `path`.

    A file holds no functions. So if you passed `fit` or `guard` a function as `output`, `noise_std`
    or `task`, pass the same function here.

    Args:
        path: The file that `save` wrote.
        model: The network, with the same weights as when the posterior or guard was made. To go on
            passing strings as data, give a Hugging Face pipeline.
        output: The function that picks the output, if there was one.
        noise_std: The function that gives the noise, if there was one.
        task: The function that gives the labels' distribution, if there was one. It is an error if
            the distributions differ from those in the fit.
        group: A torch.distributed process group. Each rank keeps its own share, however many ranks
            saved the file. Every rank reads the whole file to verify it.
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
