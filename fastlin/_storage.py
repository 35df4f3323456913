"""A posterior's parts, to and from a file. The file is the same for any number of ranks."""

import dataclasses
from typing import Any

import torch
from torch import Tensor

from . import _files, _memory
from ._fitted import Fitted, Parts
from ._jacobian import Head
from ._ranks import Shard, Team
from ._report import Report
from ._solvers import Spectrum

_SERIES = ("residuals", "step_seconds")


def save(path: _files.PathLike, parts: Parts) -> None:
    report, spectrum = dataclasses.asdict(parts.report), parts.spectrum
    tensors = {name: torch.tensor(report.pop(name), dtype=torch.float64) for name in _SERIES}
    header = {"fitted": dataclasses.asdict(parts.fitted), "report": report}
    if spectrum is not None:
        head = spectrum.head and spectrum.head.describe()
        header["spectrum"] = {"head": head, "level": spectrum.level}
        tensors |= {"basis": spectrum.basis, "eigenvalues": spectrum.eigenvalues}
        tensors |= {} if spectrum.pull is None else {"pull": spectrum.pull}
    tensors["offsets"] = parts.shard.whole(parts.offsets, parts.width)
    parts.shard.team.lead(lambda: _files.write(path, "posterior", header, tensors))


def load(path: _files.PathLike, device: torch.device, team: Team) -> Parts:
    (header, tensors), _ = team.attempt(lambda: _files.read(path, "posterior"))
    team.agree({"file": header})
    fitted, whole = Fitted(**header["fitted"]), tensors["offsets"]
    series: dict[str, Any] = {name: tuple(tensors[name].tolist()) for name in _SERIES}
    shard = Shard(team, len(whole) - (fitted.centre == "row"), fitted.split)

    def placed(saved: Tensor) -> Tensor:
        room, what = _memory.available(device), f"The posterior in {path}"
        team.attempt(lambda: _memory.require(saved.nbytes, room, what, "Free some memory"))
        return _memory.allocate(tuple(saved.shape), saved.dtype, device, zero=False).copy_(saved)

    spectrum = None
    with torch.inference_mode(False):
        offsets = placed(shard.part(whole))
        if described := header.get("spectrum"):
            head = described["head"] and Head.described(described["head"])
            pull = tensors["pull"].clone() if "pull" in tensors else None
            basis, eigenvalues = placed(tensors["basis"]), tensors["eigenvalues"].clone()
            spectrum = Spectrum(head, basis, eigenvalues, pull, described["level"])
    report = Report(**header["report"], **series)
    return Parts(offsets, shard, whole.shape[1], spectrum, fitted, report)
