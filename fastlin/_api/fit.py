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
    """Linearise a trained `model`, and return a Gaussian `Posterior` over its weights.

    For example::

        posterior = fastlin.fit(model, (x_train, y_train), "regression")
        prediction = posterior.predict(x_test)
        low, high = prediction.interval(0.9)

    The model is linearised around its current weights. It runs in eval mode, on its own device, and
    is left as it was found. Threads that use the same model take turns.

    By default, a regression leaves out outliers with a warning, and moves its mean away from the
    network's output only as far as held-out blocks of the data support. `SGD` does neither. If you
    give both `prior_std` and `noise_std`, you get the unadjusted Gaussian process.

    Args:
        model: The trained network, whose output has examples along the first axis. You can also
            pass a Hugging Face pipeline, and the data may then be strings.
        data: The training data: a DataLoader, a Dataset, a list of batches, or a tuple `(x, y)` of
            tensors or arrays. A batch is `(x, y)`, a bare `x`, or a mapping. A mapping's entries go
            to the model as keywords, except for the labels and any metadata that `forward` does not
            take. If `forward` takes one argument, it gets the one input tensor, whatever its key.

            Only a regression needs labels. A classifier ignores labels that do not suit its output,
            such as boxes. To leave an output out of the fit, mark its label as missing with NaN or
            a NumPy mask. A classifier also treats -100 as missing, but a regression does not.

            Empty batches are skipped. A loader may be read ahead by up to 64 batches that share a
            forward pass, or by 256 MB while a regression estimates its prior and noise.
        task: "regression", "classification" or "multilabel".

            For another likelihood, pass a function from the model's output to the labels'
            distribution, such as `lambda out: Poisson(out.exp())`. The result is Laplace's
            approximation with that distribution's Fisher information, centred on the trained
            weights. Such a fit takes no `noise_std`, and reads the labels only to see which are
            missing. If the model returns several tensors, and none is named "logits" or "out", the
            function gets them all. To choose among them, list their names in `output`.
        params: The weights to treat as uncertain: "last_layer", "all", "trainable", or your own
            choice of names, globs, modules or parameters. A classifier defaults to the last layer.
            A regression defaults to all the weights that require grad, or to all the weights if
            none does. But a regression defaults to the last layer under `SGD`, or if that layer is
            nearly the whole network. A function as `task` has a classifier's default if it returns
            a Categorical or a Bernoulli, and otherwise a regression's.

            An embedding that is tied to the last layer stays fixed. If `forward` calls
            `autograd.grad`, as a force field does, the last layer is the one that gives the energy.
            A complex weight counts as two real weights.
        output: A key, an attribute's name, an index or a function that picks the output from what
            the model returns. The default is "logits", "out" or the only floating-point tensor.

            To fit several named outputs in a regression or a "multilabel" task, pass a list of
            names. If a regression's labels are a mapping, their keys name the outputs instead. The
            model must return those names in a mapping, a dataclass or a named tuple. Each output
            has its own shape and noise, and you read its results as `prediction[name]`. If a batch
            lacks a name, that label counts as missing.
        labels: The labels' key in a mapping, column in a data frame, or attribute in a graph. The
            default is "labels". fastlin also tries "label", "target", "targets" and "y", unless
            `forward` takes an argument of that name. A list of keys names several outputs. The
            posterior reads later data in the same way.
        weights: The key or position at which a batch holds a weight for each example or each label,
            such as 2 for `(x, y, w)`. By default all examples count alike. In a regression, a
            weight `w` makes the noise variance `noise_std^2 / w`. In other tasks, `w` multiplies
            the example's information. A weight of zero leaves the example out.

            A regression's `calibrate` and `update` then need weights too, and other calls default
            to a weight of 1. A prior or noise that fastlin chooses suits an example of the mean
            weight.
        class_axis: The output's axis of classes, or of a regression's channels. You need it only if
            the output has three or more axes, and neither the labels nor the last layer identify
            the axis.
        samples: The number of weight samples, which give `Prediction.samples`.
        prior_std: The prior's standard deviation for each parameter. By default, a regression
            estimates it, a classifier sets it so that a logit varies by one, and `SGD` uses 0.01.
            With a function as `task`, the default maximises the Laplace evidence, which costs `SGD`
            and `Projection` one more pass.
        noise_std: The standard deviation of the noise on a label. By default it is estimated, but
            `SGD` uses 0. To set it yourself, pass one of these:

            - a number, which may be 0;
            - a tensor that broadcasts to one example's output;
            - the key under which a batch holds each example's noise;
            - a mapping with a number for each named output;
            - a function that takes the noise from what the model returns.

            Each named output gets its own estimate. So do unnamed outputs whose noise differs by
            more than chance. With a last layer, each output's prior is then in proportion to its
            noise. All the positions in a channel share one estimate. An estimate varies with the
            input if the evidence for that is clear.

            With noise and several epochs, every epoch repeats the first epoch's shuffle.
            `Projection` then stores one number, and `SGD` two, for each sample and training output.
        seed: The seed of the random draws and of a sketch's hash. It does not fix a loader's
            shuffle.
        solver: An instance of `Exact`, `Sketch`, `Projection` or `SGD`. The default is an exact
            method if one is cheap, such as a small network's factored kernel, and otherwise
            `Sketch`.
        batch_size: The batch size for data that is not in batches already. The default is 32. An
            exact solver on a CPU takes more if that changes no output, and `Sketch` takes fewer if
            a forward pass would hold too much memory. The batch size changes the result if an
            output depends on the rest of its batch, as under batch norm without running statistics.
        dtype: The dtype to compute in, by default the model's. With torch.float32 or torch.float64,
            a model in another dtype is copied. With torch.bfloat16, the products are in bfloat16
            and the solver's state is in float32.
        memory: The most memory to allocate beyond the model and its forward pass, in bytes or as a
            size such as "8GB". The default is three quarters of the free memory. Below about 200
            MB, fewer labels are used to choose the prior and the noise.

            If a last layer's features do not fit, every solver but `Sketch` moves them to a
            temporary file. But if that layer has many outputs, and is followed by an operation that
            fastlin has no rule for, the data is read again in each epoch, with a warning.
        checkpoint: A file in which to save progress every 30 seconds, or less often if writing is
            slow. To resume, make the same call again. The file remains when the fit ends. `Exact`
            writes no checkpoint. On resuming, `SGD` and `Projection` compute a last layer's
            features again. With a `width`, `SGD` saves its sketched rows too.
        progress: Whether to show a progress bar for work that takes more than a moment.
        group: A torch.distributed process group whose ranks divide the work and the samples. Every
            rank must make this call and every later call on the posterior. Every rank passes the
            same model, and either all the data or a loader with a `DistributedSampler`.

            Without a `group`, such a loader or a `DistributedDataParallel` model makes the ranks
            divide just this call, and each rank gets a whole posterior. If some ranks do not make
            the call within 15 seconds, the others warn and work alone. With or without a `group`,
            every example in the sampler's data set counts once.

    Raises:
        FastlinError: If the input is bad, the solver diverges, or the job does not fit in memory.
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
