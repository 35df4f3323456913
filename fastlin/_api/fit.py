"""Fitting a posterior."""

import numbers
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from .._data import Roles, is_key, own_split, unpacked
from .._data.weights import blaming_extremes
from .._likelihood import (
    FunctionTask,
    OutputScales,
    Task,
    function_task,
    given_noise,
    likelihood_of,
    rms,
)
from .._model import Params, Readout, Selector, device_of
from .._model.parallel import unwrapped
from .._predict import Predictor
from .._runtime.arguments import integer, real
from .._runtime.errors import FastlinError
from .._runtime.files import PathLike
from .._runtime.log import listed
from .._runtime.memory import watch_peak
from .._solvers import SGD, Checkpoint, Prior, Projection, Solver
from .._solvers.accumulator import Settings
from . import function_tasks
from .files import Record
from .naming import noise_by_name, with_noise_by_name
from .opening import Opened
from .posterior import Posterior
from .rerunning import Kept
from .solving import Solving
from .torchrun import held_by_each, starting
from .updating import History
from .upgrade import as_begun, upgrade


def fit(
    model: Any,
    data: Any,
    task: Task | Callable[[Any], torch.distributions.Distribution],
    *,
    params: Params | None = None,
    output: Selector | Sequence[str] | None = None,
    labels: str | Sequence[str] | None = None,
    weights: str | int | None = None,
    class_axis: int | None = None,
    samples: int = 10,
    prior_std: float | None = None,
    noise_std: float | str | Tensor | Mapping[str, float] | Callable[[Any], Any] | None = None,
    seed: int = 0,
    solver: Solver | None = None,
    batch_size: int | None = None,
    dtype: torch.dtype | None = None,
    memory: float | str | None = None,
    checkpoint: PathLike | None = None,
    progress: bool = True,
    group: Any = None,
) -> Posterior:
    """Fit a Gaussian posterior over the weights of `model`, linearised around their values now.

    The model runs in eval mode, on its own device, and is left as it was found. Calls from
    several threads on one model take turns.

    With both `prior_std` and `noise_std`, the result is that Gaussian process. Otherwise, except
    under `SGD`, a regression leaves out its outliers with a warning, and moves its mean only as far
    as held-out blocks of the data support.

    Args:
        model: The trained network. Its output has examples along the first axis. It may be a
            Hugging Face pipeline, and the data may then be strings.
        data: The training data: a DataLoader, a Dataset, a list of batches, or a tuple `(x, y)` of
            tensors or arrays. A batch is `(x, y)`, a bare `x`, or a mapping. The model gets a
            mapping as keywords, less its labels and any metadata that `forward` does not take; a
            lone tensor goes to a `forward` of one argument, whatever its key. Only regression needs
            labels, and a classifier ignores those that do not suit its output, such as boxes. A
            missing label leaves its output out: mark it with NaN, with a NumPy mask, or for a
            classifier with -100. In a regression, -100 is an ordinary number. Empty
            batches are skipped. A loader may be read ahead: by up to 64 batches that share a
            forward pass, or by 256 MB while a regression estimates its scales.
        task: "regression", "classification" or "multilabel"; or a function from the output to
            the labels' distribution, such as `lambda out: Poisson(out.exp())`. That gives Laplace's
            approximation with the distribution's Fisher information, centred on the trained
            weights. It takes no `noise_std`, and reads labels only to see which are missing. Its
            `params` default to a classifier's for Categorical and Bernoulli, and otherwise to a
            regression's. If the model returns several tensors, none of them "logits" or "out", the
            function gets them all; or those that `output` lists.
        params: The uncertain weights: "last_layer", "all", "trainable", or names, globs, modules or
            parameters. Left out, the last layer; but with any solver except `SGD`, a regression
            takes all that require grad (or all, if none does), unless the last layer is nearly the
            whole network. A complex entry counts as two reals. If `forward` calls `autograd.grad`,
            as a force field does, the last layer is the one that gives the energy. An embedding
            tied to the last layer stays fixed.
        output: Picks the output from what the model returns: a key, an attribute's name, an index
            or a function. Left out, it is "logits", "out" or the only floating-point tensor.
            If a regression's labels are a mapping, its keys name the outputs: those entries of a
            mapping, a dataclass or a named tuple, each with its own shape and noise, and read as
            `prediction[name]`. A list of names does the same, in "multilabel" too. A name that
            some batches lack is a missing label.
        labels: The key of the labels in a mapping, or their column or attribute in a frame or a
            graph. Left out, it is "labels"; or "label", "target", "targets" or "y", unless
            `forward` takes that key. A list of keys names several outputs. The posterior reads
            later data in the same way.
        weights: The key or the position, in a batch, of each example's weight, such as 2 for
            `(x, y, w)`. In a regression, a weight `w` gives the noise variance `noise_std^2 / w`;
            in other tasks it multiplies the example's information. Zero leaves the example out.
            A regression's `calibrate` and `update` need them too; elsewhere they default to 1. A
            weight for each label serves too. Scales that are left out suit an example of the mean
            weight.
        class_axis: The output's axis of classes, or of a regression's channels, where it has three
            axes or more and neither the labels nor the last layer show which.
        samples: The number of weight samples, which give `Prediction.samples`.
        prior_std: The prior's standard deviation for each parameter. Left out, it lets a logit
            vary by one, and is estimated in a regression; with `solver=SGD(...)` it is 0.01. A
            distribution's maximises the Laplace evidence, which takes `SGD` and `Projection` one
            more pass.
        noise_std: The standard deviation of the noise on a label: a number, which may be 0; a
            tensor that broadcasts to one example's output; the key under which a batch has each
            example's own; a mapping with a number for each named output; or a function that takes
            it from what the model returns. Left out, it is estimated; with `solver=SGD(...)` it is
            0. Each name gets its own estimate, and so do other outputs where those differ by more
            than chance; with a last layer their priors are in proportion. A channel's positions
            share one. An estimate varies with the input where the evidence for that is clear. With
            noise and several epochs, `SGD` and `Projection` keep a number for each sample and
            training output (`SGD` two), and every epoch replays the first one's shuffle.
        seed: Fixes the draws and a sketch's hash. A shuffling loader's order is its own.
        solver: `Exact`, `Sketch`, `Projection` or `SGD`. Left out, an exact method if one is
            cheap, such as a small network's factored kernel, and otherwise `Sketch`.
        batch_size: For data that is not in batches already. Left out, 32; or fewer, if `Sketch`
            finds that a forward pass would hold too much memory. It changes the result where an
            output depends on the rest of its batch, as under batch norm without running statistics.
        dtype: torch.float32 or torch.float64, for which the model is copied if it is in another; or
            torch.bfloat16, for products in bfloat16 beside a float32 state. Left out, the model's.
        memory: The most to allocate beyond the model and its forward pass, in bytes or as a size
            such as "8GB". Left out, three quarters of what is free. Below about 200 MB, fewer
            labels are used to choose the scales. Except under `Sketch`, a last layer's features go
            to a temporary file if they do not fit; but if it has many outputs, and an operation
            without a rule follows it, the data is read again in each epoch, with a warning.
        checkpoint: A file in which progress is saved every 30 seconds, or less often if writing is
            slow, and from which the same call resumes. It is left in place at the end. `Exact`
            writes none. `SGD` and `Projection` compute a last layer's features again on resuming.
            With a `width`, `SGD` saves its sketched rows too.
        progress: Whether work that takes more than a moment shows a progress bar.
        group: A torch.distributed process group to divide the work and the samples among. Each of
            its ranks makes this call and every later one, with the same model, and with all of the
            data or a loader with a `DistributedSampler`. Left out, such a loader or a
            `DistributedDataParallel` model divides just this call among its ranks, and each gets a
            posterior of its own. If some ranks do not come within 15 seconds, the others warn and
            work alone. Either way, every example of the sampler's data set counts once.

    Raises:
        FastlinError: For bad input, divergence, or a job that does not fit in memory.
    """
    arguments, began = locals().copy(), time.perf_counter()
    likelihood = function_task(task, noise_std) if callable(task) else likelihood_of(task)
    samples, seed = integer("samples", samples), integer("seed", seed, 0, 2**64)
    prior_std = None if prior_std is None else real("prior_std", prior_std)
    readout = Readout.given(output, noise_std)
    readout = function_tasks.packing(readout) if callable(task) else readout
    roles = Roles.given(labels, weights, noise_std)
    (noise, scales), by_name = _noise(noise_std), noise_by_name(noise_std)
    prior = Prior(prior_std, 1.0 if callable(task) else noise, seed)
    if solver is not None and not isinstance(solver, Solver):
        raise FastlinError(f"solver must be a solver such as fastlin.Sketch(), not {solver!r}.")
    if piloted := callable(task) and prior_std is None and isinstance(solver, SGD | Projection):
        prior = prior._replace(std=_prior_of_pilot(**arguments))
    model, pipeline = unpacked(model)
    data = own_split(data, "train", unwrapped(model))  # whose sampler may suggest the ranks
    with starting("fit", model, group, data) as ranks:
        model = unwrapped(model)
        peak = watch_peak(device_of(model))
        opened = Opened(
            model,
            data,
            replace(likelihood, scales=scales),
            readout,
            roles,
            params=params,
            class_axis=class_axis,
            batch_size=batch_size,
            dtype=dtype,
            memory=memory,
            ranks=ranks,
            pipeline=pipeline,
        )
        device, batches = opened.device, opened.batches
        if isinstance(solver, SGD | Projection) or (likelihood.has_targets and not prior.given()):
            batches.keep_shuffle()  # for the steps, or for scales that the first batches choose
        likelihood, linearizer = opened.likelihood, opened.linearizer
        job = opened.job() | {"samples": samples, "seed": seed}
        job |= {"prior_std": prior_std, "noise_std": by_name or noise}
        relative = likelihood.scales.noise
        job["noise for each output"] = None if relative is None else relative.tolist()
        job |= {"solver": solver and type(solver).__name__} | (vars(solver) if solver else {})
        job.pop("keep_rows", None)  # which changes no result
        ranks.assert_same(job | {"checkpoint": checkpoint is None})
        update = partial(upgrade, model=model)
        saving = None if checkpoint is None else Checkpoint(checkpoint, job, update, batches, ranks)
        opened.assert_same_data()
        opened.name_outputs(params)
        likelihood, linearizer = opened.likelihood, opened.linearizer
        if isinstance(likelihood, FunctionTask):
            likelihood = function_tasks.tried(likelihood, opened)
            if saving:
                saving.add_to_job({"distribution": str(likelihood.signature)})
        if by_name is not None:
            likelihood, noise = with_noise_by_name(likelihood, by_name)
            prior = prior._replace(noise_std=noise)
        if begun := saving and as_begun(saving, solver, likelihood):
            (solver, likelihood), linearizer = begun, opened.linearizer_of(params, head_only=False)
        elif not isinstance(solver, SGD | Projection):  # whose steps depend on the batches
            # A checkpoint must meet the same batches, however much memory is free then.
            batches.limit_logits(device, 0 if saving else linearizer.budget)
        estimates = likelihood.has_targets and not (isinstance(solver, SGD) or begun)
        settled = likelihood, prior, solver, samples, saving, estimates, progress
        solving = Solving(opened, *settled, lambda driver: driver.report(began, peak()))
        with blaming_extremes(batches, linearizer.adapter.dtype):
            solve = partial(solving.by_default, model) if params is None else solving.over
            fitted = solve(linearizer)
        linearizer, form, found, examples, report, descents = fitted
        form = held_by_each(form)

    names = linearizer.columns.names
    function_tasks.explain(found, linearizer.log)
    if piloted:
        linearizer.log.add("Scales", "the prior is by the Laplace evidence, from one more pass")
    explanation = (
        f"{'Samples':<12}{samples} of {form.subspace.n_params:,} parameters ({listed(names)}), "
        f"{opened.dtype_name} on {device}\n{linearizer.explain()}"
    )
    bound, conventions = opened.bound(linearizer, progress), opened.likelihood.conventions
    settings, history = Settings.of(solver, prior), History(batches.numbered)
    choices = {"fit": linearizer.log.choices()}
    record = Record(explanation, "", settings._asdict(), history._asdict(), examples, choices)
    found = replace(found, conventions=conventions, ignores=True, estimate=None, outliers="new")
    return Posterior(
        Predictor(bound, form, found), record, report, descents and Kept(descents, found)
    )


def _prior_of_pilot(**arguments: Any) -> float:
    """A sampler has no spectrum, so a fit with the default solver finds its prior."""
    if isinstance(arguments["data"], Iterator):
        raise FastlinError(
            "With SGD or Projection, a distribution's prior takes a pass of its own, but the data "
            "can be read only once. Pass prior_std, or a list, a Dataset or a DataLoader."
        )
    if arguments["params"] is None and isinstance(arguments["solver"], SGD):
        arguments["params"] = "last_layer"
    arguments.update(solver=None, checkpoint=None)
    return fit(**arguments).prior_std


def _noise(noise_std: Any) -> tuple[float | None, OutputScales]:
    """The user's noise, as the number that a solver sees and each output's factor on that."""
    if noise_std is None or isinstance(noise_std, Mapping):  # which waits for the labels' names
        return None, OutputScales()
    if callable(noise_std) or is_key(noise_std):
        return 1.0, OutputScales()
    if getattr(noise_std, "shape", None) in ((), (1,)):
        noise_std = noise_std.item()
    if isinstance(noise_std, numbers.Number | str):
        return real("noise_std", noise_std, zero=True), OutputScales()
    noise = given_noise(noise_std)
    return rms(noise), OutputScales(noise=noise / rms(noise), given=True)
