"""The base of LinearSampling's posteriors."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from .._data import Batch, one_argument
from .._kernels import norms
from .._model import device_of, locked
from .._model.parallel import unwrapped
from .._runtime.arguments import integer, real
from .._runtime.errors import FastlinError
from .._runtime.files import PathLike
from .._runtime.memory import available
from .._solvers import Width, checked_width
from . import _display, _losses, _tuning
from ._call import Call
from ._data import Data
from ._errors import InvalidValue, one_of
from ._losses import CROSS_ENTROPY, LOGITS, METRICS, REGRESSION
from ._network import dtype_of
from ._sampler import Pair, size_of
from ._samples import Samples, network_digest
from ._sketching import Sketching
from ._train import History, Settings
from ._weights_file import WeightsFile, last_weights
from .KernelFunction import ConjugateKernelSampler, NeuralTangentKernelSampler
from .util import ternary_search

__all__ = ["LinearSamplingPosterior"]

_PRECISIONS = {"double": torch.float64, "single": torch.float32}
_Collate = Callable[[Any], Any] | None


class LinearSamplingPosterior:
    """The base class of the posteriors, which holds weight samples of a linearised network.

    Sample s predicts `f(x) + J(x) (theta[:, s] - theta_t)`. In the shapes, N counts a data set's
    examples, n a batch's examples, C the outputs, S the samples and P the sampled parameters.

    Attributes:
        network: The network that is sampled.
        device: The network's device.
        dtype: The dtype that `precision` names.
        kernel: "ntk" if all the parameters are sampled, or "ck" if the last layer is.
        kernel_function: The sampler for that kernel, which computes the products with J.
        lossfunction: The name of the loss that `train` minimises.
        methodname: The name with which the plot's file starts, by default "DNN" or "LL".
        scale_cal: The factor on the samples' spread. It is 1 until `HyperparameterTuning` sets it.
        J: None, or a pair from `compute_full_jacobian`, which `compute_flin` and `compute_gradient`
            then use in place of `x`.
    """

    lossfunction: str
    kernel: str
    kernel_function: NeuralTangentKernelSampler | ConjugateKernelSampler
    methodname: str

    def __init__(self, network: nn.Module, precision: str = "double") -> None:
        network = unwrapped(network)
        self.network, self.device = network, device_of(network)
        self.dtype = _PRECISIONS.get(precision, torch.float16)
        if self.dtype != dtype_of(network):
            raise InvalidValue(
                f"precision={precision!r} does not suit a network in {dtype_of(network)}. Pass "
                "'double' for float64, 'single' for float32 or 'half' for float16; the network is "
                "never cast."
            )
        with locked(network):
            network.eval()
        self.scale_cal = 1.0
        self.J: Pair | None = None
        self._samples: Samples | None = None
        #: The value of `scale_cal` that was tuned as a factor on the logits, if one was.
        self._logit_scale: float | None = None
        self._tested_whole = False
        self._sketching = Sketching()

    def _set_kernel(
        self,
        kernel: str,
        feature_extractor: Callable[[Any], Tensor] | None = None,
        num_features: int | None = None,
        num_outputs: int | None = None,
    ) -> None:
        one_of("kernel", kernel, ("ntk", "ck"))
        self.kernel, self.methodname = kernel, "DNN" if kernel == "ntk" else "LL"
        if kernel == "ntk":
            self.kernel_function = NeuralTangentKernelSampler(self.network, self.dtype)
        else:
            self.kernel_function = ConjugateKernelSampler(
                self.network, self.dtype, feature_extractor, num_features, num_outputs
            )
            self.kernel_function._extractor_is_new = self.lossfunction == REGRESSION

    def set_methodname(self, methodname: str) -> None:
        """Set the name with which the file from `plot_loss_metrics` starts."""
        self.methodname = methodname

    @property
    def theta(self) -> Tensor:
        """The samples' weights, of shape (P, S). You can assign them, or edit them in place."""
        if self._samples is None:
            raise AttributeError("There is no theta before train or pre_load.")
        return self._samples.theta()

    @theta.setter
    def theta(self, value: Tensor | None) -> None:
        self._samples = None if value is None else Samples.assigned(self.kernel_function, value)

    @property
    def width(self) -> int | None:
        """The width of the sketch that the samples were fitted on, or None if there was none."""
        return self._samples.width if self._samples else None

    def _trained(self) -> Samples:
        if self._samples is None:
            raise FastlinError("There are no samples yet. Call train or pre_load first.")
        return self._samples

    def _differs(self, message: str) -> None:
        self.kernel_function._differs(message)

    def train(
        self,
        train: Any,
        bs: int,
        gamma: float = 1,
        S: int = 10,
        epochs: int = 100,
        lr: float = 0.01,
        mu: float = 0.9,
        verbose: bool = False,
        extra_verbose: bool = False,
        save_weights: PathLike | None = None,
        plot_loss_dir: PathLike | None = None,
        collate_fn: _Collate = None,
        average: str = "running",
        rank_restriction: int | None = None,
        *,
        width: Width = None,
        keep_rows: bool = False,
    ) -> dict[str, float]:
        """Draw `S` new samples, fit them to the data, and return the last epoch's mean metrics.

        Args:
            train: A data set of `(x, y)` pairs, which is read in order.
            bs: The batch size. If one batch covers the data set, the inputs are read only once.
            gamma: The standard deviation of the draws, which come from torch's global generator.
            S: The number of samples.
            epochs: The number of passes over the data. The first pass has no momentum.
            lr: The learning rate.
            mu: The momentum.
            verbose: Whether to show a progress bar over the epochs, and a closing line.
            extra_verbose: Whether to show a progress bar over the batches.
            save_weights: A file in which to save each epoch's weights and metrics, for `pre_load`.
            plot_loss_dir: A folder in which to save a plot of the metrics.
            collate_fn: The function that builds a batch, as for a DataLoader.
            average: How the bar over the batches averages the metrics: "running" or "moving".
            rank_restriction: The rank to truncate the features to. It applies only if one batch
                covers the data set.
            width: By default the network runs in every epoch, which is called the exact descent.
                With a number, one pass hashes each row of the Jacobian to that many numbers, and
                every epoch runs on those rows, as in `fastlin.SGD`. "auto" chooses the width, or
                takes the exact descent if that is quicker. An "LL" posterior always takes the exact
                descent, since it needs only one pass.
            keep_rows: Whether to keep the hashed rows, given a `width`. The next call then makes no
                pass if its network, batches and width are the same. "auto" then chooses by the
                total time of a few calls, and keeps nothing if it takes the exact descent.
        """
        if not hasattr(self, "kernel_function"):
            raise FastlinError("The base class has no loss. Make the posterior with Posterior().")
        if extra_verbose:
            one_of("average", average, ("running", "moving"))
        samples, width = integer("S", S), checked_width(width)
        if keep_rows and width is None:
            raise InvalidValue("keep_rows needs a width. Pass width='auto' as well.")
        settings = Settings(
            self.lossfunction,
            size_of("gamma", gamma),
            integer("epochs", epochs),
            size_of("lr", lr),
            real("mu", mu, fraction=True),
            self.kernel == "ck",
            average if extra_verbose else None,
            None if self.kernel == "ck" else width,
            bool(keep_rows),
        )
        plot = None if plot_loss_dir is None else _display.plot_path(plot_loss_dir, self.methodname)
        file = None
        if save_weights is not None:
            info = {"gamma": settings.gamma, "epochs": settings.epochs, "lr": settings.lr}
            file = WeightsFile(save_weights, {**info, "network": network_digest(self.network)})
            if settings.epochs > 1:
                self._differs(
                    "each epoch's entry in save_weights holds that epoch's weights and not the "
                    "final ones, so the file grows with the epochs."
                )
        self.J, self._tested_whole = None, False
        if self._samples and 4 * self._samples.nbytes > available(self.device):
            self._samples = None  # where memory allows, they outlive a call that fails
        sampler, data = self.kernel_function, partial(Data, train, bs, collate_fn, labelled=True)
        reporting = verbose, file, plot
        call = Call(sampler, self._sketching, data, samples, settings, rank_restriction, *reporting)
        offsets, metrics = call.run()
        self._samples = Samples(sampler, offsets)
        return metrics

    def pre_load(self, pre_load: Any) -> None:
        """Load `theta` from the last epoch in a file that `train(save_weights=...)` wrote."""
        weights = last_weights(pre_load, self.network)
        self._samples = Samples.loaded(self.kernel_function, weights)

    def eval(self, x: Any) -> Tensor:
        """Return the samples' outputs on the one batch `x`, of shape (S, n, C)."""
        if self._tested_whole:
            self._differs("eval(x) uses x even after a test whose bs covered its data set.")
        if (inputs := one_argument(x)).is_empty():
            raise InvalidValue("The inputs are empty. Pass at least one example.")
        return self._trained().predict(Batch(inputs, None), None, False)[0].to(self.dtype)

    def _predict(self, data: Data, verbose: bool, rank: int | None = None) -> tuple[Tensor, Tensor]:
        samples, rank = self._trained(), rank if data.full else None
        outputs = samples.predict(data.batches(), rank, verbose)
        data.finish(1)
        self._tested_whole |= data.full
        return outputs

    def test(
        self,
        test: Any,
        bs: int = 50,
        network_mean: bool = False,
        collate_fn: _Collate = None,
        verbose: bool = False,
        rank_restriction: int | None = None,
    ) -> Tensor | tuple[Tensor, Tensor]:
        """Return the samples' raw outputs on a data set, of shape (S, N, C).

        With `network_mean`, return a pair whose second item is the network's output (N, C).
        """
        data = Data(test, bs, collate_fn, labelled=False)
        z, f = (t.to(self.dtype) for t in self._predict(data, verbose, rank_restriction))
        return (z, f) if network_mean else z

    def _spread(self, data: Data, verbose: bool) -> tuple[Tensor, Tensor]:
        z, f = self._predict(data, verbose)
        if len(z) < 2:
            raise InvalidValue("A variance needs at least two samples. Train with S=2 or more.")
        if self.lossfunction != REGRESSION and f.shape[1] == 1:
            self._differs("one logit is turned into a probability by a sigmoid, not a softmax.")
        return z, f

    def UncertaintyPrediction(
        self,
        test: Any,
        bs: int,
        network_mean: bool = False,
        scale: bool = False,
        collate_fn: _Collate = None,
        verbose: bool = False,
    ) -> tuple[Tensor, Tensor]:
        """Return the samples' mean and variance on a data set, each of shape (N, C), on the CPU.

        For classification, these are the mean and variance of the probabilities. With
        `network_mean`, the mean is the network's own prediction. With `scale`, the variance is
        multiplied by `scale_cal` squared. But if "lppd" tuned `scale_cal`, it widens the logits
        instead, as it did in tuning.
        """
        z, f = self._spread(Data(test, bs, collate_fn, labelled=False), verbose)
        classifying = self.lossfunction != REGRESSION
        values, f = (_losses.probabilities(t) if classifying else t for t in (z, f))
        if scale and classifying and self.scale_cal == self._logit_scale:
            self._differs("a scale tuned by 'lppd' is applied to logits, not to probabilities.")
            centre = z.mean(0)
            variance = _losses.probabilities(centre + self.scale_cal * (z - centre)).var(0)
        else:
            variance = values.var(0) * (self.scale_cal**2 if scale else 1)
        mean = f if network_mean else values.mean(0)
        return mean.to("cpu", self.dtype), variance.to("cpu", self.dtype)

    def HyperparameterTuning(
        self,
        validation: Any,
        bs: int,
        left: float,
        right: float,
        its: int,
        task: str | None = None,
        network_mean: bool = False,
        verbose: bool = False,
        collate_fn: _Collate = None,
    ) -> None:
        """Tune `scale_cal` on `validation`, by a ternary search between `left` and `right`.

        The search takes at most `its` rounds. `task` must be "ece", to tune the coverage of
        Gaussian intervals, or "lppd", to tune the likelihood of class labels.
        """
        one_of("task", task, ("ece", "lppd"))
        its, left, right = integer("its", its, 0), size_of("left", left), size_of("right", right)
        if left > right:
            raise InvalidValue(f"left={left:g} is above right={right:g}. Swap them.")
        data = Data(validation, bs, collate_fn, labelled=True)
        z, f = self._spread(data, verbose)
        objective = _tuning.objective(
            str(task), data.labels(), f if network_mean else z.mean(0), z.var(0)
        )
        data.finish(2)
        name = "ece" if task == "ece" else "-lppd"
        self.scale_cal = ternary_search(objective, left, right, its, verbose, "scale", name)
        self._logit_scale = self.scale_cal if task == "lppd" else None

    def sample_theta(self, S: int, gamma: float) -> Tensor:
        """Return `S` draws from a prior of standard deviation `gamma`, of shape (P, S)."""
        return self.kernel_function.sample_theta(S, gamma)

    def compute_full_jacobian(self, x: Any) -> Pair:
        """Return the Jacobian on the batch `x`, and the network's output, of shape (n, C).

        The Jacobian has shape (n, C, P). For a last layer, its features (n, D) take its place.
        """
        return self.kernel_function.compute_full_jacobian(x)

    def compute_flin(self, x: Any) -> Tensor:
        """Return the samples' outputs on the one batch `x`, of shape (n, C, S)."""
        if self.J is not None:
            return self.kernel_function.compute_flin(x, self.theta, self.J)
        return self.eval(x).permute(1, 2, 0)

    def compute_gradient(
        self, x: Any, y: Tensor, theta: Tensor
    ) -> tuple[Tensor, Tensor, Tensor | None]:
        """Return the outputs (n, C, S), the gradient (P, S), and J (theta - theta_t) (n, C, S).

        The cross-entropy loss uses the posterior's own `theta` in place of the argument, and
        returns None as the third item.
        """
        sampler = self.kernel_function
        if self.lossfunction == CROSS_ENTROPY:
            z = self.compute_flin(x)
            residual = _losses.likelihood_residual(*_classified(z, y)).permute(1, 2, 0)
            return z, sampler.vjp(x, residual / len(z), self.J), None
        f, u = sampler.jvp(x, theta, self.J)
        z = f[..., None] + u
        residual = u if self.lossfunction == LOGITS else _misfit(z, y)
        return z, sampler.vjp(x, residual / f.numel(), self.J), u

    def compute_loss(
        self, f: Tensor, resid: Tensor | None, y: Tensor, g: Tensor
    ) -> dict[str, float]:
        """Return one batch's metrics, from its labels `y` and the results of `compute_gradient`."""
        metrics = {}
        if self.lossfunction == REGRESSION:
            metrics["sq_loss"] = self.compute_squared_error(_misfit(f, y))
        else:
            if self.lossfunction == LOGITS:
                if resid is None:
                    raise InvalidValue("resid must be the last tensor that compute_gradient gave.")
                metrics["sq_loss"] = self.compute_squared_error(resid)
            metrics["ce_loss"] = self.compute_cross_entropy(f, y)
            metrics["accuracy"] = self.compute_accuracy(f, y)
        return {**metrics, "grad_norm": float(norms(g.detach().reshape(1, -1)))}

    def compute_squared_error(self, residual: Tensor) -> float:
        """Return the mean square of `residual`."""
        return float(residual.detach().square().mean())

    def compute_accuracy(self, f_lin: Tensor, y: Tensor) -> float:
        """Return the samples' mean accuracy, from their logits `f_lin` (n, C, S) and labels `y`."""
        return float(_losses.accuracy(*_classified(f_lin, y)))

    def compute_cross_entropy(self, f_lin: Tensor, y: Tensor) -> float:
        """Return the samples' mean cross-entropy, from their logits (n, C, S) and labels `y`."""
        return float(_losses.cross_entropy(*_classified(f_lin, y)))

    def instantiate_lossdict(self) -> History:
        """Return a dict that has an empty list for each metric."""
        return {name: [] for name in METRICS[self.lossfunction]}

    def metric_reporting(self, loss_dict: History, average: str = "running") -> dict[str, float]:
        """Return each metric's mean over all its values, or with "moving" over the last 100."""
        return _display.averages(loss_dict, average)

    def plot_loss_metrics(self, loss_dict: History, plot_loss_dir: PathLike) -> None:
        """Write `<methodname>_loss_plot.pdf` in the folder, with a panel for each metric."""
        _display.plot(loss_dict, _display.plot_path(plot_loss_dir, self.methodname))

    def jvp(self, x: Any, v: Any) -> None:
        """Do nothing, as in LinearSampling. For the product, call `kernel_function.jvp`."""

    def vjp(self, x: Any, V: Any) -> None:
        """Do nothing, as in LinearSampling. For the product, call `kernel_function.vjp`."""


def _classified(z: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
    """Outputs (n, C, S) as (S, n, C), and their checked labels."""
    labels = _losses.class_labels(y, len(z), z.shape[1], "the batch")
    return z.detach().permute(2, 0, 1), labels.to(z.device)


def _misfit(z: Tensor, y: Tensor) -> Tensor:
    if y.numel() != z[..., 0].numel():
        raise InvalidValue(
            f"The targets have shape {tuple(y.shape)}, but the outputs {tuple(z.shape[:2])}."
        )
    return z - y.to(z).reshape(*z.shape[:2], 1)
