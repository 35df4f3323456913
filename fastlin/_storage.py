"""A posterior's parts, to and from a file."""

import dataclasses
from typing import Any

import torch
from torch import Tensor

from . import _files, _memory
from ._fitted import Fitted
from ._jacobian import Head
from ._report import Report
from ._solvers import Spectrum
from ._tape import Weight

_SERIES = ("residuals", "step_seconds")


def save(
    path: _files.PathLike, offsets: Tensor, spectrum: Spectrum | None, fitted: Fitted, run: Report
) -> None:
    report = dataclasses.asdict(run)
    tensors = {name: torch.tensor(report.pop(name), dtype=torch.float64) for name in _SERIES}
    header = {"fitted": dataclasses.asdict(fitted), "report": report}
    if spectrum is not None:
        head = spectrum.head and [
            part and [part.columns.start, part.columns.stop, *part[1:]] for part in spectrum.head
        ]
        header["spectrum"] = {"head": head, "level": spectrum.level}
        tensors |= {"basis": spectrum.basis, "eigenvalues": spectrum.eigenvalues}
        tensors |= {} if spectrum.pull is None else {"pull": spectrum.pull}
    _files.write(path, "posterior", header, {"offsets": offsets, **tensors})


def _weight(start: int, stop: int, shape: list[int], stride: list[int], offset: int) -> Weight:
    return Weight(range(start, stop), tuple(shape), tuple(stride), offset)


def load(
    path: _files.PathLike, device: torch.device
) -> tuple[Tensor, Spectrum | None, Fitted, Report]:
    header, tensors = _files.read(path, "posterior")
    series: dict[str, Any] = {name: tuple(tensors[name].tolist()) for name in _SERIES}
    needed = sum(tensor.nbytes for tensor in tensors.values())
    _memory.require(
        needed, _memory.available(device), f"The posterior in {path}", "Free some memory"
    )

    def placed(saved: Tensor) -> Tensor:
        return _memory.allocate(tuple(saved.shape), saved.dtype, device, zero=False).copy_(saved)

    spectrum = None
    with torch.inference_mode(False):
        offsets = placed(tensors["offsets"])
        if described := header.get("spectrum"):
            parts = described["head"]
            head = parts and Head(_weight(*parts[0]), parts[1] and _weight(*parts[1]))
            pull = tensors["pull"].clone() if "pull" in tensors else None
            basis, eigenvalues = placed(tensors["basis"]), tensors["eigenvalues"].clone()
            spectrum = Spectrum(head, basis, eigenvalues, pull, described["level"])
    return offsets, spectrum, Fitted(**header["fitted"]), Report(**header["report"], **series)
