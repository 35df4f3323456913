"""Bringing a file of an earlier format up to the present one, as it is read.

In formats 1 and 2, the header shows the kind of form by its keys:

- `sketch`: a sketch's matrix, sizes, scales and spectrum.
- `wide head`: an exact last layer whose samples were too large to hold.
- `spectrum`: any other exact posterior. It also holds `offsets`, which its seed gives again.
- None of those: samples, in `offsets` (T, P), with their scales in `fitted`. If `fitted.centre` is
  "row", a last row is the mean, and the others are deviations from it.
"""

from contextlib import suppress
from dataclasses import replace

import torch
from torch import nn

from .._data import Conventions
from .._forms import Form, Scales, Spectral
from .._likelihood import TaskLikelihood
from .._model import fingerprint, own_names
from .._planner import Workload
from .._runtime.checksum import checksum, is_checksum
from .._runtime.errors import FastlinError
from .._runtime.files import FORMAT, Json, Tensors
from .._runtime.ranks import Ranks
from .._solvers import SGD, Checkpoint, Prior, Projection, Residual, Run, Solver
from .._solvers.accumulator import Settings
from .._solvers.scales import residual_noise
from .._solvers.sgd import SGDRun
from .._solvers.state import TaskJacobian

#: What the earliest files leave out of `fitted`.
_FITTED: Json = {"noise_std": 0.0, "centre": "sampled", "split": "samples", "scale": 1.0}
_FITTED |= dict.fromkeys(("uncalibrated", "output_kind", "columns", "settings", "history"))
_FITTED |= {"calibration": "", "readout": {}, "head_only": False, "choices": {}}


def upgrade(header: Json, tensors: Tensors, model: nn.Module) -> None:
    """Rewrite a file's `header` and `tensors` in place. `model` is the one it is being read for."""
    if header.get("job", {}).get("params"):  # the model may now be wrapped otherwise
        with suppress(FastlinError):
            header["job"]["params"] = own_names(model, header["job"]["params"])
    if header["format"] == FORMAT:
        return
    holder, key = (
        (header["job"], "weights") if "job" in header else (header["fitted"], "fingerprint")
    )
    holder[key] = upgraded_fingerprint(holder[key], model)
    if header["kind"] == "posterior":
        _upgrade_posterior(header, tensors)
    elif header["format"] == 1:  # its fit goes on with the same rows, scales and data checksums
        header |= {"began in format 1": True, "checksums": True}


def as_begun(
    checkpoint: Checkpoint, solver: Solver | None, likelihood: TaskLikelihood
) -> tuple[Solver, TaskLikelihood] | None:
    """Return the solver and the likelihood of a fit that began in format 1, or None for others."""
    if "began in format 1" not in checkpoint.legacy:
        return None
    run = checkpoint.saved_run()
    default = (
        _DefaultSGD()
        if run["solver"] == "SGD"
        else Projection(3 if run["noise"] or run["epoch"] else 1)
    )
    return solver or default, replace(likelihood, ignores=False, conventions=Conventions())


class _DefaultSGD(SGD):
    """Format 1's default descent. It has no noise, and predicts with that of the residual."""

    def _start(
        self, J: TaskJacobian, prior: Prior, workload: Workload, checkpoint: Checkpoint | None
    ) -> Run[Form]:
        class Descent(SGDRun):
            def _form(self, end: Residual, result: Scales, *, centred: bool) -> Form:
                if prior.noise_std is None and not result.noise_std and J.likelihood.has_targets:
                    result = result._replace(noise_std=residual_noise(J))
                return super()._form(end, result, centred=centred)

        return Descent(self, J, prior, workload, checkpoint)


def upgraded_fingerprint(saved: str, model: nn.Module) -> str:
    """Return the model's fingerprint if `saved` is its checksum of format 1, and else `saved`."""
    holds = is_checksum(saved) and saved == checksum(model.state_dict().values())
    return fingerprint(model) if holds else saved


def _upgrade_posterior(header: Json, tensors: Tensors) -> None:
    given = {name: value for name, value in header["fitted"].items() if value is not None}
    fitted = header["fitted"] = _FITTED | {"class_axis": None} | given
    header.setdefault("outputs", {})
    (fitted["settings"] or {}).pop("ignores", None)
    own = header.get("sketch") or header.get("wide head") or _with_samples(header, tensors)
    distribution = header["distribution"] = {"split": "examples", "centred": True} | own
    distribution["targets"] = fitted["task"] == "regression"
    subspace = header["subspace"] = {"kind": "Full", "parameters": own["parameters"], "head": None}
    if (spectrum := own.get("spectrum")) is None:
        return
    distribution |= {"kind": "Spectral", "split": "examples", "resolution": own.get("resolution")}
    subspace["head"] = spectrum["head"]
    height = spectrum.get("height") or max(
        1, round(float(tensors["eigenvalues"].sum()) / spectrum["level"])
    )
    outputs, width = height, None
    if "matrix" in own:
        subspace |= {"kind": "Hashed", "head": own["head"], "matrix": own["matrix"]}
        (width, _, height, outputs), distribution["seed"] = own["resolution"], own["matrix"][3]
    known = spectrum.get("squares") is not None
    spectrum |= {"height": height, "truncated": spectrum.get("truncated", False)}
    if not known:
        spectrum["squares"] = 0.0
        spectrum["squares"] = _squares(header, tensors)
    if not fitted["settings"]:  # nor then does it have the examples' hashes, which may be none
        fitted["settings"] = Settings(width=width)._asdict()
        tensors.setdefault("examples", torch.empty(0, dtype=torch.int64, device="cpu"))
    fitted["history"] = fitted["history"] or {"batches": outputs}


def _with_samples(header: Json, tensors: Tensors) -> Json:
    fitted, (rows, n_params) = header["fitted"], tensors["offsets"].shape
    before, spread = fitted["uncalibrated"], fitted["scale"]
    present = [fitted["prior_std"] * spread, fitted["noise_std"]]
    if header.get("spectrum"):
        del tensors["offsets"]
    return {
        "kind": "Empirical",
        "parameters": n_params,
        "samples": rows - (fitted["centre"] == "row"),
        "seed": fitted["seed"],
        "split": fitted["split"],
        "centred": fitted["centre"] != "sampled",
        "scales": before or [fitted["prior_std"], fitted["noise_std"]],
        "calibrated": present if before or spread != 1 else None,
        "spread": spread,
        "spectrum": header.get("spectrum"),
    }


def _squares(header: Json, tensors: Tensors) -> float:
    """Recover the sum of the squared targets from the residual that the fit reported."""
    posterior = Form.from_state_dict(header, tensors, Ranks(), lambda saved: saved).distribution
    assert isinstance(posterior, Spectral)
    if not posterior.has_targets:
        return 0.0
    misfit = float(tensors["residuals"][-1]) - replace(posterior, calibrated=None).residual()
    ridge, spectrum = posterior.solved_at(posterior.fitted_scales.ridge).ridge, posterior.spectrum
    return max(0.0, misfit) * posterior.outputs * spectrum.classes + spectrum.explained(ridge)
