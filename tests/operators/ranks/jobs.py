"""Fits that the tests run on one process and on several."""

import contextlib
import warnings
from unittest import mock

import torch
from torch.utils.data import DataLoader

import fastlin
from fastlin import SGD, Exact, Projection, Sketch
from fastlin import _kernels as kernels
from fastlin._kernels import dispatch
from fastlin._planner import ALL_SCHEDULES, cost
from tests.helpers import zoo
from tests.helpers.oracle import Examples
from tests.helpers.support import choices, forced

STEPS, NOISY = SGD(epochs=2), {"prior_std": 0.3, "noise_std": 0.5}
WIDE = {"prior_std": 10.0}
#: name: (how the ranks should divide it, the model, the allowed schedules, settings)
JOBS = {
    "streamed": ("samples", "batch_statistics", None, {"solver": STEPS}),
    "streamed, two samples": ("samples", "cnn", ["streamed"], {"solver": STEPS, "samples": 2}),
    "factored, noise": ("samples", "mlp", ["factored"], {"solver": STEPS, **NOISY}),
    "factored, projection": ("samples", "mlp", ["factored"], {"solver": Projection(3)}),
    "one block": ("samples", "mlp", ["factored"], {"solver": SGD(epochs=200), "data": "list"}),
    "tolerance": ("samples", "mlp", ["factored"], {"solver": SGD(epochs=30, tolerance=0.9)}),
    "rows": ("columns", "cnn", ["rows"], {"solver": STEPS}),
    "rows, blocks": ("columns", "encoder", ["rows"], {"solver": STEPS, "blocks": 2}),
    "rows, kept": ("columns", "cnn", ["rows"], {"solver": SGD(epochs=40), "data": "list"}),
    "rows, noise": ("columns", "mlp", ["rows"], {"solver": SGD(None, 0, 2), "samples": 1, **NOISY}),
    "rows, projection": ("columns", "cnn", ["rows"], {"solver": Projection(2)}),
    "last layer": ("features", "cnn", None, {"params": "last_layer", "solver": STEPS}),
    "last layer, spanning": (
        "features",
        "mlp",
        None,
        {"params": "last_layer", "solver": SGD(epochs=30), "samples": 41},
    ),
    "last layer, closed form": (
        "features",
        "mlp",
        None,
        {"params": "last_layer", "solver": SGD(epochs=500), "size": 14},
    ),
    "last layer, defaults": ("examples", "segmentation", None, {"params": "last_layer"}),
    "last layer, sigmoid": ("examples", "sigmoid_after", None, {"params": "last_layer"}),
    "two heads": ("samples", "two_heads", None, {"params": "last_layer", "solver": Projection()}),
    "sketched rows": ("examples", "encoder", None, {"solver": SGD(epochs=2, width=200), **WIDE}),
    "exact": ("examples", "mlp", None, {"solver": Exact(), "samples": 2}),
    "sketch": ("examples", "encoder", None, {"solver": Sketch(200)}),
    "sketch, summed": ("examples", "cnn", None, {"solver": Sketch(16), "size": 1}),
    "sketch, coupled": ("examples", "batch_statistics", None, {"solver": Sketch(), "size": 7}),
    "sketch, features": ("examples", "mlp", None, {"solver": Sketch(), "params": "last_layer"}),
}


def parts(name):
    """The model, its data, and new inputs. 14 examples make 5 batches, the last of them short."""
    _, model_name, _, settings = JOBS[name]
    model, inputs = zoo.build(model_name)
    x, new, size = inputs(14), inputs(10), settings.get("size", 3)
    y = torch.randn(model.eval()(x).shape, dtype=torch.float64)
    if settings.get("data") == "list":
        return model, list(zip(x.split(size), y.split(size), strict=True)), new
    return model, DataLoader(Examples(x, y), size, shuffle=True), new


@contextlib.contextmanager
def conditions(name):
    _, _, schedules, settings = JOBS[name]
    with warnings.catch_warnings(), forced(*schedules or ALL_SCHEDULES):
        warnings.filterwarnings("error", "fastlin:")
        warnings.filterwarnings("ignore", "fastlin: the (fit barely|variance has|tolerance)")
        with mock.patch.object(cost, "block_length", return_value=settings.get("blocks", 1)):
            yield


def fit(name, task="regression", shuffle_seed=0, **more):
    model, data, _ = parts(name)
    own = {k: v for k, v in JOBS[name][3].items() if k not in ("data", "size", "blocks")}
    torch.manual_seed(shuffle_seed)
    with conditions(name):
        return fastlin.fit(model, data, task, **{"params": "all", "samples": 5, **own, **more})


def fit_small_batches(watched=False, **more):
    """They share a pass, unless a hook reads the data. So wide a layer is divided by samples."""
    torch.manual_seed(0)
    layers = torch.nn.Linear(300, 300), torch.nn.Tanh(), torch.nn.Linear(300, 4)
    model, x = torch.nn.Sequential(*layers).double(), torch.randn(96, 300, dtype=torch.float64)
    if watched:
        model.register_forward_pre_hook(lambda _, args: args[0].tolist() and None)
    settings = {"params": "all", "samples": 5, "solver": SGD(epochs=1), "batch_size": 8, **more}
    with conditions("exact"):
        posterior = fastlin.fit(model, x, "classification", **settings)
    return posterior.predict(x[:3]).samples, choices(posterior)["shared_passes"]


def fit_in_turns(compiled=True, **more):
    """Batches that share a pass and take their steps in one kernel call."""
    torch.manual_seed(0)
    layers = torch.nn.Linear(300, 300), torch.nn.Tanh(), torch.nn.Linear(300, 2)
    model, x = torch.nn.Sequential(*layers).double(), torch.randn(96, 300, dtype=torch.float64)
    settings = {"params": "all", "samples": 5, "solver": SGD(epochs=1), "batch_size": 8, **more}
    choose = dispatch.choose if compiled else lambda *_: None
    with (
        conditions("exact"),
        mock.patch.object(cost, "joint_block_length", return_value=1),
        mock.patch.object(dispatch, "choose", choose),
        mock.patch.object(kernels, "factored_steps", wraps=kernels.factored_steps) as steps,
    ):
        posterior = fastlin.fit(model, x, "classification", **settings)
    return posterior.predict(x[:3]).samples, steps.call_count


def summary(name, posterior, calibrated=False):
    """What a user could see of it."""
    _, data, new = parts(name)
    with conditions(name):
        if calibrated:
            torch.manual_seed(0)
            posterior.calibrate(data)
        p = posterior.predict([(part,) for part in new.split(3)])
    return {
        "deviations": p.samples - p.output,
        "mean": p.mean,
        "variance": p.variance if len(p.samples) > 1 else p.mean,
        "residuals": torch.tensor(posterior.report.residuals, dtype=torch.float64),
        "scales": torch.tensor([posterior.prior_std, posterior.noise_std], dtype=torch.float64),
    }


DIVIDED = [(solver, params) for solver in ("Exact", "Sketch") for params in ("last_layer", "all")]


def predict_in_turns(solver, params, **more):
    """What is read from predictions of 14 inputs, and how many inputs this rank's model ran on."""
    torch.manual_seed(0)
    layers = torch.nn.Linear(3, 6), torch.nn.Tanh(), torch.nn.Linear(6, 3)
    model, x = torch.nn.Sequential(*layers).double(), torch.randn(34, 3, dtype=torch.float64)
    settings = {"params": params, "solver": getattr(fastlin, solver)(), **more}
    posterior = fastlin.fit(model, x[:20], "classification", **settings)
    names = "mean", "variance", "probs", "mutual_information"
    read = {f"brief {n}": getattr(posterior.predict(x[20:], keep_samples=False), n) for n in names}
    read["one batch"] = posterior.predict(x[:1]).variance
    ran = []
    model.register_forward_pre_hook(lambda _, args: ran.append(len(args[0])))
    prediction = posterior.predict(x[20:], batch_size=3)
    return read | {n: getattr(prediction, n) for n in (*names, "samples", "covariance")}, sum(ran)
