"""Time a force field's fit and prediction, on energies and forces, at several sizes of batch.

The model is a SchNet with random weights, and its molecules have 5 to 13 atoms. The unit is the
model's own pass over the same batches, with its forces. A fit has its defaults, so it varies all
the weights, estimates the scales and solves. A prediction is the posterior's second, on as many new
molecules, and reads `variance`. Plain torch only writes each molecule's Jacobian, with `jacrev`: in
a loop, or under `vmap` over molecules of one size, whichever is the quicker.
"""

import argparse
from collections import defaultdict
from collections.abc import Iterator
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, func, nn

import fastlin

from ..harness.isolation import OK
from ..harness.measure import prepare, seconds
from ..harness.recording import Recording, parse

#: Positions and species; and for a batch, also each atom's molecule and the pairs of atoms.
Atoms = tuple[Tensor, ...]


class Case(NamedTuple):
    title: str
    width: int
    layers: int
    molecules: int
    batches: tuple[int, ...]


CASES = {
    "narrow": Case("a small field", 16, 1, 256, (16, 64, 256)),
    "schnet": Case("SchNet", 128, 3, 64, (4, 16, 64)),
}
_SMOKE = {"width": 4, "layers": 1, "molecules": 8, "batches": (2, 8)}
_BASIS, _SPECIES, _CUTOFF, _NOISE = 20, 5, 5.0, 0.01
#: The most entries of Jacobians that `vmap` writes at once.
_VMAPPED = 1 << 25


class SchNet(nn.Module):
    """Gives each atom's energy."""

    def __init__(self, width: int, layers: int) -> None:
        super().__init__()

        def two(inputs: int, outputs: int = width) -> nn.Module:
            return nn.Sequential(nn.Linear(inputs, width), nn.Softplus(), nn.Linear(width, outputs))

        self.embedding = nn.Embedding(_SPECIES, width)
        self.filters = nn.ModuleList(two(_BASIS) for _ in range(layers))
        self.before = nn.ModuleList(nn.Linear(width, width, bias=False) for _ in range(layers))
        self.after = nn.ModuleList(two(width) for _ in range(layers))
        self.head = two(width, 1)

    def forward(self, positions: Tensor, species: Tensor, edges: Tensor) -> Tensor:
        i, j = edges
        distances = (positions[i] - positions[j]).norm(dim=1, keepdim=True)
        centres = torch.linspace(0, _CUTOFF, _BASIS, device=positions.device)
        basis = (-4 * (distances - centres) ** 2).exp()
        window, h = F.relu(1 - distances / _CUTOFF) ** 2, self.embedding(species)
        for filters, before, after in zip(self.filters, self.before, self.after, strict=True):
            messages = before(h)[j] * filters(basis) * window
            h = h + after(torch.zeros_like(h).index_add(0, i, messages))
        return self.head(h)[:, 0]


class Field(nn.Module):
    """Gives a batch's energies, followed by its forces."""

    def __init__(self, atoms: SchNet) -> None:
        super().__init__()
        self.atoms = atoms

    def forward(self, positions: Tensor, species: Tensor, owner: Tensor, edges: Tensor) -> Tensor:
        atoms = self.atoms(positions := positions.detach().requires_grad_(), species, edges)
        energies = atoms.new_zeros(int(owner[-1]) + 1).index_add(0, owner, atoms)
        (slopes,) = torch.autograd.grad(energies.sum(), positions, create_graph=True)
        return torch.cat((energies, -slopes.flatten()))


def _molecules(count: int, device: torch.device) -> list[Atoms]:
    sizes = torch.randint(5, 14, (count,)).tolist()
    return [(torch.randn(n, 3).to(device), torch.randint(_SPECIES, (n,)).to(device)) for n in sizes]


def _batch(molecules: list[Atoms]) -> Atoms:
    positions, species = map(torch.cat, zip(*molecules, strict=True))
    owner = torch.cat([torch.full_like(z, at) for at, (_, z) in enumerate(molecules)])
    return positions, species, owner, (owner[:, None] == owner).fill_diagonal_(False).nonzero().T


def jacobian_of(net: SchNet, edges: Tensor, positions: Tensor, species: Tensor) -> Any:
    """One molecule's Jacobian by plain torch, for each parameter."""

    def outputs(weights: dict[str, Tensor]) -> Tensor:
        def energy(at: Tensor) -> Tensor:
            return func.functional_call(net, weights, (at, species, edges)).sum()

        slopes, value = func.grad_and_value(energy)(positions)
        return torch.cat((value[None], -slopes.flatten()))

    return func.jacrev(outputs)({name: p.detach() for name, p in net.named_parameters()})


def _plain_seconds(net: SchNet, molecules: list[Atoms], device: torch.device) -> dict[str, float]:
    by_size = defaultdict(list)
    for one in molecules:
        by_size[len(one[1])].append(one)
    each = {n: partial(jacobian_of, net, _batch(some[:1])[3]) for n, some in by_size.items()}
    n_params = sum(p.numel() for p in net.parameters())

    def looped() -> None:
        for one in molecules:
            each[len(one[1])](*one)

    def vmapped() -> None:
        for n, some in by_size.items():
            step = max(1, _VMAPPED // (3 * n * n_params))
            for at in range(0, len(some), step):
                func.vmap(each[n])(*map(torch.stack, zip(*some[at : at + step], strict=True)))

    each[len(molecules[0][1])](*molecules[0])
    return {"looped": seconds(looped, device), "vmapped": seconds(vmapped, device)}


def _timed(model: Field, train: list[Atoms], test: list[Atoms], device: torch.device) -> Any:
    data = [(x, (y := model(*x).detach()) + _NOISE * torch.randn_like(y)) for x in train]
    posteriors: list[fastlin.Posterior] = []

    def fit() -> None:
        posteriors.append(fastlin.fit(model, data, "regression", progress=False))

    def predict(batches: list[Atoms]) -> None:
        if not posteriors[-1].predict([(x, None) for x in batches]).variance.isfinite().all():
            raise RuntimeError("the prediction is not finite")

    def forward() -> None:
        for x in (*train, *test):
            model(*x)

    unit = min(seconds(forward, device) for _ in range(5)) / 2
    found = {"pass_seconds": unit, "fit_seconds": seconds(fit, device)}
    predict(test[:1])
    found["predict_seconds"] = seconds(partial(predict, test), device)
    return found | {"plan": posteriors[-1].explain()}


def molecules_job(case: Case, device: torch.device) -> Iterator[dict[str, Any]]:
    prepare(device)
    torch.manual_seed(0)
    model = Field(SchNet(case.width, case.layers)).to(device)
    train, test = _molecules(case.molecules, device), _molecules(case.molecules, device)
    plain, sizes = _plain_seconds(model.atoms, test, device), []
    for size in case.batches:
        starts = range(0, case.molecules, size)
        batches = ([_batch(part[at : at + size]) for at in starts] for part in (train, test))
        sizes.append({"batch": size} | _timed(model, next(batches), next(batches), device))
    n_params = sum(p.numel() for p in model.parameters())
    yield {"parameters": n_params, "molecules": case.molecules, "plain": plain, "sizes": sizes}


def main(argv: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m bench study molecules", description=__doc__)
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    options = parse(parser, argv)
    run = Recording("molecules", options, [__name__])
    device, isolator, records = run.device, run.isolator, run.records
    for name in options.cases:
        case = Case(CASES[name].title, **_SMOKE) if options.small else CASES[name]  # type: ignore[arg-type]
        outcome = isolator.run(molecules_job, case, device, limit=900)
        if outcome.status != OK:
            print(f"{name}: {outcome.status}: {outcome.reason}")
            return 1
        facts = {"title": case.title, "small": options.small, "environment": run.environment}
        records[name] = outcome.values[0] | facts
        for one in records[name]["sizes"]:
            took = f"fit {one['fit_seconds']:.2f} s, predict {one['predict_seconds']:.2f} s"
            print(f"{case.title}, batches of {one['batch']}: {took}", flush=True)
        run.save()
    return 0
