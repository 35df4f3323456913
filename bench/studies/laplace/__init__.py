"""A Categorical's Laplace posterior by fastlin's defaults, and by laplace-torch's Kronecker one.

The bodies are pretrained, and a last layer is trained on CIFAR-10 or on the ends of IMDB reviews.
Each side runs in its own process, where it fits, chooses its prior by the evidence, and gives the
probabilities and the logits' variances. The floor is the model's own forward pass over the same
inputs. laplace-torch gets frozen parameters wherever it does not need a gradient, and the best NLL
of its four links. Each side's variances are compared with the exact posterior's at its own prior.
"""

import math
import tempfile
import time
import warnings
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
from laplace import Laplace
from torch import Tensor, nn
from torch.distributions import Categorical
from torch.utils.data import DataLoader, TensorDataset

import fastlin

from ...harness.isolation import OK, Isolator
from ...harness.measure import held_memory, peak_memory
from ...report.studies import laplace as table
from ..paper.results import Results, Row, argument_parser, solver_note
from ..paper.training import Recipe, train
from . import exact
from .cases import CASES, Case

_CPU, _BATCH, _DRAWS = torch.device("cpu"), 100, 1000
_HEAD = Recipe("adam", 3e-3, 40, 64, 1e-3, "cosine", True)
_LINKS = "probit", "mc", "bridge", "bridge_norm"
#: Seconds for one job.
_LIMIT = 1800


class Found(NamedTuple):
    """A side's prior and covariances (T, C, C); and the probabilities by each of its links."""

    prior_std: float
    covariances: Callable[[], Tensor]
    probs: Callable[[], list[Tensor]]
    note: str = ""


def _fastlin(case: Case, model: nn.Module, x: Tensor, y: Tensor, test: Tensor) -> Iterator[Any]:
    params = "trainable" if case.params == "all" else None
    posterior = fastlin.fit(
        model, (x, y), lambda out: Categorical(logits=out), params=params, progress=False
    )
    yield
    prediction = posterior.predict(test)
    probs, _ = prediction.probs, prediction.variance
    note = solver_note(posterior)
    yield Found(posterior.prior_std, lambda: prediction.covariances(1), lambda: [probs], note)


def _kronecker(case: Case, model: nn.Module, x: Tensor, y: Tensor, test: Tensor) -> Iterator[Any]:
    warnings.filterwarnings("ignore", "By default `link_approx`")
    named = {"last_layer_name": "1"} if case.params == "last_layer" else {}
    la = Laplace(model, "classification", case.params, "kron", **named)
    la.fit(DataLoader(TensorDataset(x, y), _BATCH))
    la.optimize_prior_precision(prior_structure="scalar")
    yield
    parts = [la._glm_predictive_distribution(some) for some in test.split(case.predicted)]
    logits, covariances = (torch.cat(each).detach() for each in zip(*parts, strict=True))

    def linked(link: str) -> Tensor:
        given = logits, covariances, la.likelihood, link, _DRAWS, False
        probs: Tensor = la._glm_classification_link(*given)
        return probs

    probit = linked(_LINKS[0])
    prior_std = float(la.prior_precision) ** -0.5
    yield Found(prior_std, lambda: covariances, lambda: [probit, *map(linked, _LINKS[1:])])


SIDES = {"fastlin": _fastlin, "Kronecker": _kronecker}


def _nll(probs: Tensor, labels: Tensor) -> float:
    return float(nn.functional.nll_loss(probs.log(), labels))


def prepare_job(case: Case, folder: Path, scratch: Path, small: bool) -> Iterator[Row]:
    """A job that trains the last layer, finds the exact posterior, and leaves both in `scratch`."""
    model = case.model(small)
    x, y, test, labels = case.examples(folder, small)
    body, head = model
    with torch.no_grad():
        body(x[:_BATCH])
        start, used = time.perf_counter(), time.process_time()
        features = [torch.cat([*map(body, part.split(_BATCH))]) for part in (x, test)]
        floor = {"forward_seconds": time.perf_counter() - start}
        floor["forward_cpu_seconds"] = time.process_time() - used
    train(head, features[0], y, _HEAD)
    torch.save((head.state_dict(), x, y, test, labels), scratch / "problem")
    if case.params == "all":
        posterior = exact.of_layers(model, case.layers(model), x, test)
    else:
        posterior = exact.of_last_layer(head, *features)
    logits, prior_std = head(features[1]).detach().double(), posterior.best_prior()
    torch.save((tuple(posterior), logits), scratch / "exact")
    roots = torch.linalg.cholesky(posterior.covariances(prior_std))
    drawn = logits[:, None] + torch.randn(_DRAWS, logits.shape[1]).double() @ roots.mT
    yield floor | {
        "parameters": sum(p.numel() for p in model.parameters() if p.requires_grad),
        "prior_std": prior_std,
        "nll": _nll(drawn.softmax(2).mean(1), labels),
        "network_nll": _nll(logits.softmax(1), labels),
    }


def _gaps(covariances: Tensor, logits: Tensor) -> Tensor:
    """The variance of the gap between each input's two largest logits."""
    top = nn.functional.one_hot(logits.topk(2).indices, logits.shape[1]).to(covariances)
    gap = top[:, :1] - top[:, 1:]
    return (gap @ covariances @ gap.mT).flatten()


def _ratios(found: Tensor, wanted: Tensor) -> dict[str, float]:
    logs = (found / wanted).flatten().log()
    low, median, high = logs.quantile(logs.new_tensor([0.05, 0.5, 0.95])).exp().tolist()
    return {"low": low, "median": median, "high": high, "error": math.expm1(logs.abs().mean())}


def side_job(case: Case, side: str, scratch: Path, small: bool) -> Iterator[Row]:
    model, (head, x, y, test, labels) = case.model(small), torch.load(scratch / "problem")
    model[1].load_state_dict(head)
    for tensor in model.state_dict().values():  # which may be mapped, and not yet read
        tensor.sum()
    before, start, used = held_memory(_CPU), time.perf_counter(), time.process_time()
    next(steps := SIDES[side](case, model, x, y, test))
    fitted, found = time.perf_counter(), next(steps)
    row = {"seconds": time.perf_counter() - start, "fit_seconds": fitted - start}
    row["cpu_seconds"] = time.process_time() - used
    row["peak_memory"] = max(0, peak_memory(_CPU) - before)
    parts, logits = torch.load(scratch / "exact")
    own, wanted = found.covariances().double(), exact.Exact(*parts).covariances(found.prior_std)
    yield row | {
        "prior_std": found.prior_std,
        "nll": min(_nll(probs, labels) for probs in found.probs()),
        "variances": _ratios(own.diagonal(0, 1, 2), wanted.diagonal(0, 1, 2)),
        "gaps": _ratios(_gaps(own, logits), _gaps(wanted, logits)),
        "solver": found.note,
    }


def main(argv: Sequence[str] | None = None) -> int:
    parser = argument_parser("laplace", __doc__, "cpu-laplace")
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--sides", nargs="+", choices=SIDES, default=list(SIDES))
    arguments = parser.parse_args(argv)
    results, small = Results("cpu-laplace", arguments), arguments.small
    isolator = Isolator([__name__, *(() if small else ("timm", "transformers"))], math.inf)
    for name in arguments.cases:
        case = CASES[name]
        setup = {"title": case.title, "params": case.params, "small": small}
        setup |= {"train": case.train, "test": case.test}
        with tempfile.TemporaryDirectory() as folder:
            jobs: dict[str, tuple[Any, ...]] = {"exact": (prepare_job, case, arguments.data)}
            jobs |= {side: (side_job, case, side) for side in arguments.sides}
            for method, job in jobs.items():
                outcome = isolator.run(*job, Path(folder), small, limit=_LIMIT)
                if outcome.status != OK:
                    print(f"{name}, {method}: {outcome.status}: {outcome.reason}")
                    return 1
                results.add(name, setup, method, outcome.values[0])
                print(f"{name}, {method}: {results.sets[name]['methods'][method]}", flush=True)
    print(f"\n{table({'sets': results.sets})}")
    return 0
