"""Dense float64 references, and a way to pin the schedule."""

import copy
from collections import defaultdict

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

import fastlin
from fastlin import _kernels
from fastlin._planner import only_schedules
from fastlin._runtime.memory import padded

SCHEDULES = ["rows", "factored", "streamed", "autograd", "dense"]


def forced(*schedules):
    """Allow these schedules alone. Dense rows remain as the last resort."""
    return only_schedules(*schedules)


def choices(source):
    """What fastlin chose for a posterior, an operator or a module: a list of values for each name.

    A posterior's are its fit's, as changed by any update or calibration, and then its predictions'.
    """
    found = defaultdict(list)
    if isinstance(source, torch.nn.Module):
        return found | {"module": sorted(set(source._remarks.values()))}
    if isinstance(source, fastlin.Posterior):
        for stage in source._record.choices.values():
            found |= copy.deepcopy(stage)
        source = source._predictor.bound
    if isinstance(source, fastlin.Guard):
        found |= copy.deepcopy(source._choices) | source._state.explain().choices()
        source = source._state.scorer.bound
    if (linearizer := getattr(source, "_linearizer", source)) is not None:
        for name, values in linearizer.log.choices().items():
            found[name] += values
    return found


def distribution_of(posterior):
    return posterior._predictor.form.distribution


def offsets_of(posterior):
    """The samples' offsets from the trained weights, and after them any mean."""
    form = posterior._predictor.form
    if not form.exact:
        return form.distribution.offsets
    mean = form.mean()
    return (
        form.draws() if mean is None else padded(torch.cat((form.draws(), mean[None])), mean.device)
    )


def call(model, inputs):
    if isinstance(inputs, torch.Tensor):
        inputs = (inputs,)

    def own(t):
        return t.to(torch.float64, copy=True) if t.is_floating_point() else t

    if isinstance(inputs, tuple):
        result = model(*map(own, inputs))
    else:
        result = model(**{key: own(t) for key, t in inputs.items() if key != "labels"})
    return getattr(result, "logits", result)


def dense_jacobian(model, inputs, names=None):
    """The output and the Jacobian of a float64 copy, from one backward pass for each row."""
    model = copy.deepcopy(model).double().eval().requires_grad_(True)
    parameters = [p for name, p in model.named_parameters() if names is None or name in names]
    with sdpa_kernel(SDPBackend.MATH):
        output = call(model, inputs)
    rows = []
    for entry in output.flatten():
        row = torch.autograd.grad(entry, parameters, retain_graph=True, materialize_grads=True)
        rows.append(torch.cat([part.to_dense().flatten() for part in row]))
    return output.detach(), torch.stack(rows)


def assert_close(got, expected, tolerance):
    """Relative to the largest expected entry, so that small values cannot pass by being small."""
    assert got.shape == expected.shape
    scale = expected.abs().max().item()
    assert scale > 0
    assert (got.double().cpu() - expected).abs().max().item() <= tolerance * scale


def assert_matches_dense(model, inputs, params="all", names=None, tolerance=1e-10, **settings):
    """Check every product of `linearize`, and return the operator."""
    output, dense = dense_jacobian(model, inputs, names)
    J = fastlin.linearize(model, inputs, params, **settings)
    generator = torch.Generator().manual_seed(0)
    V = torch.randn(3, dense.shape[1], dtype=torch.float64, generator=generator)
    U = torch.randn(3, *output.shape, dtype=torch.float64, generator=generator)
    assert J.shape == tuple(dense.shape)
    assert_close(J.output, output, tolerance)
    assert_close(J.jvp(V), (V @ dense.T).view(U.shape), tolerance)
    assert_close(J.vjp(U), U.reshape(3, -1) @ dense, tolerance)
    assert_close(J.jtj(V), V @ dense.T @ dense, tolerance)
    assert_close(J.gram(), dense @ dense.T, tolerance)
    return J


def prior(samples, width, std=0.01, seed=0):
    offsets = torch.empty(samples, width, dtype=torch.float64)
    _kernels.fill_normal(offsets, seed, std)
    return offsets


def dense_descent(model, batches, offsets, sgd, names=None, regression=False):
    """Algorithm 1 written out. Returns the offsets and each epoch's mean square residual."""
    steps = []
    for x, y in batches:
        output, J = dense_jacobian(model, x, names)
        steps.append((J, (y.double().flatten() - output.flatten()) if regression else 0))
    offsets, velocity, residuals = offsets.clone(), torch.zeros_like(offsets), []
    for _ in range(sgd.epochs):
        seen = []
        for J, target in steps:
            seen.append(offsets @ J.T - target)
            velocity = sgd.momentum * velocity + seen[-1] @ J / len(J)
            offsets -= sgd.lr * velocity
        residuals.append(torch.cat(seen, 1).square().mean())
    return offsets, torch.stack(residuals)
