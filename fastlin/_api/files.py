"""A posterior, to and from a file. The file is the same for any number of ranks.

It is a safetensors file. Its metadata key `fastlin` holds JSON, with `format` and `kind`, and the
key `digest` holds a checksum of that and the tensors. Format 2 is written; format 1 is read, and
checked by its own, weaker checksum.

The JSON of the kind "posterior" has `fitted`, with the fields of `Header`; `report`; and `outputs`.
Its tensors are `residuals` and `step_seconds`; `outputs.*`, each output's factors on the noise and
on the deviations; and in a regression `examples`, a 64-bit hash of each training example, by which
`calibrate` knows repeats. `fitted.fingerprint` is a 128-bit XXH3 hash of the model's `state_dict`.
The rest depends on the form:

- Samples have `offsets` (T, P), and their scales in `fitted`. If `fitted.centre` is "row",
  `offsets` has a last row, the mean, from which the others are deviations. Deviations are to be
  multiplied by `fitted.scale`.
- `Exact` adds the JSON `spectrum`, and the tensors `basis`, `eigenvalues` and `pull`.
- `Sketch` has those tensors and no `offsets`. Its JSON `sketch` has the scales, the rows, and the
  sizes and seed that give its `SketchMatrix`.
- `Exact` on a last layer with over 16 million sampled weights has `basis` and `eigenvalues`. Its
  JSON `wide head` has the scales, sizes and seed that give the samples.

For `update`, a spectrum has `height`, `squares` and `truncated`. The tensors `pending.*` are rows
that are not yet decomposed, and `unmixed.*` are a sketch's two estimates of J'r.

The JSON of the kind "checkpoint" has the job's settings, its position, and the random generators'
states. Its tensors are `offsets`; `carry`, the velocity times the momentum; `slack`, the noise
variables; `mean` and `sum`, from `Projection` in a regression; and `sums.*`, which are all that
`Sketch` needs.
"""

import dataclasses
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._forms import Form
from .._likelihood import OutputScales, Task
from .._runtime import files, memory
from .._runtime.ranks import Ranks
from .._solvers import Report

_SERIES = ("residuals", "step_seconds")


class Header(NamedTuple):
    """What a posterior records besides its form and its report. New fields need defaults."""

    task: Task
    class_axis: int | None
    #: The names of the chosen parameters, and the digest of the model that they are of.
    parameters: list[str]
    fingerprint: str
    dtype: str
    batch_size: int
    #: The fit and the last calibration, in words.
    explanation: str
    calibration: str = ""
    #: Whether a classifier's outputs are logits, as `OutputRange` has it. Format 1 does not say.
    output_kind: str | None = None
    #: `Readout.describe`.
    readout: dict[str, Any] | None = None
    #: Whether a head that is tied to an embedding varies alone.
    head_only: bool = False
    #: The columns of any frames that it was fitted on, and a regression's examples' hashes.
    columns: list[list[str]] | None = None
    examples: Tensor | None = None
    #: The fields of `Settings` and of `History`, which an update goes by.
    settings: dict[str, Any] | None = None
    history: dict[str, Any] | None = None


def save(
    path: files.PathLike, form: Form, scales: OutputScales, header: Header, report: Report
) -> None:
    figures, (contents, tensors) = dataclasses.asdict(report), form.state_dict()
    tensors |= {name: torch.tensor(figures.pop(name), dtype=torch.float64) for name in _SERIES}
    fitted = header._asdict()
    tensors |= {} if (examples := fitted.pop("examples")) is None else {"examples": examples}
    contents |= {"fitted": fitted | contents.get("fitted", {}), "report": figures}
    contents["outputs"], more = scales.state_dict()
    tensors |= more
    form.shard.ranks.on_rank0(lambda: files.write(path, "posterior", contents, tensors))


def load(
    path: files.PathLike, device: torch.device, ranks: Ranks
) -> tuple[Form, OutputScales, Header, Report]:
    (contents, tensors), _ = ranks.run_each(lambda: files.read(path, "posterior"))
    ranks.assert_same({"file": contents})

    def placed(saved: Tensor) -> Tensor:
        free, what = memory.available(device), f"The posterior in {path}"
        ranks.run_each(lambda: memory.require(saved.nbytes, free, what, "Free some memory"))
        return memory.allocate_padded(saved.shape, saved.dtype, device, zero=False).copy_(saved)

    with torch.inference_mode(False):
        forms = (kind.from_state_dict(contents, tensors, ranks, placed) for kind in Form.kinds)
        form = next(filter(None, forms))
    header = Header(**{k: v for k, v in contents["fitted"].items() if k in Header._fields})
    header = header._replace(
        examples=tensors["examples"].clone() if "examples" in tensors else None
    )
    series: dict[str, Any] = {name: tuple(tensors[name].tolist()) for name in _SERIES}
    scales = OutputScales.from_state_dict(contents.get("outputs", {}), tensors)
    return form, scales, header, Report(**contents["report"], **series)
