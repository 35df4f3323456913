"""A posterior, to and from a file. The file is the same for any number of ranks.

It is a safetensors file. Its metadata key `fastlin` holds JSON, and the key `digest` a checksum of
that and the tensors. Format 3 is written, and `upgrade` describes the earlier ones.

| kind | JSON | tensors |
|---|---|---|
| posterior | `subspace` and `distribution`, each with its class as `kind` | theirs |
| | `fitted`: the task or its `Signature`, and the fields of `Binding` and `Record` | `examples` |
| | `outputs`: each output's factors on the noise and the deviations | `outputs.*` |
| | | `conformal.*`, a calibrated regression's scores |
| | `report` | `residuals`, `step_seconds` |
| checkpoint | the job, its position, the random generators' states | `offsets`, `carry`, `slack` |
| | | `mean` and `sum` (`Projection`), `sums.*` (`Sketch`) |

`carry` is the velocity times the momentum, and `slack` has the noise variables.
`_guard/files.py` describes a guard's file.
"""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from .._forms import Form
from .._likelihood import Conformal, OutputScales, likelihood_of, named
from .._model import Readout, Selector
from .._predict import Binding, BoundModel, Predictor
from .._runtime import files
from .._runtime.log import Choices
from .._runtime.ranks import Ranks
from .._solvers import Report
from . import function_tasks
from .upgrade import upgrade

_SERIES = ("residuals", "step_seconds")
_OF_THE_TASK = ("task", "class_axis", "output_kind", "temperature")


class Record(NamedTuple):
    """What a posterior remembers of its past, beyond what prediction needs."""

    #: The fit and the last calibration, in words.
    explanation: str
    calibration: str
    #: The fields of `Settings` and of `History`, which an update goes by.
    settings: dict[str, Any]
    history: dict[str, Any]
    #: A 64-bit hash of each of a regression's examples, by which `calibrate` knows repeats.
    examples: Tensor | None
    #: The facts behind `explain()`, for the "fit" and the last "update" and "calibration".
    choices: dict[str, Choices]


def save(path: files.PathLike, predictor: Predictor, record: Record, report: Report) -> None:
    bound, likelihood = predictor.bound, predictor.likelihood
    figures, (header, tensors) = dict(vars(report)), predictor.form.state_dict()
    tensors |= {name: torch.tensor(figures.pop(name), dtype=torch.float64) for name in _SERIES}
    fitted = bound.binding._asdict() | record._asdict() | {"readout": bound.readout.describe()}
    fitted |= {name: getattr(likelihood, name) for name in _OF_THE_TASK}
    tensors |= {} if record.examples is None else {"examples": record.examples}
    tensors |= {} if likelihood.conformal is None else likelihood.conformal.state_dict()
    fitted |= function_tasks.described(likelihood)
    del fitted["examples"]
    outputs, more = likelihood.scales.state_dict()
    header |= {"fitted": fitted, "report": figures, "outputs": outputs}
    bound.ranks.on_rank0(lambda: files.write(path, "posterior", header, tensors | more))


def load(
    header: files.Json,
    tensors: files.Tensors,
    model: nn.Module,
    output: Selector | None,
    noise_std: Callable[[Any], Tensor] | None,
    task: Any,
    ranks: Ranks,
    placed: files.Placed,
) -> tuple[Predictor, Record, Report]:
    """Make a posterior of what `save` wrote, for a `locked` model."""
    with torch.inference_mode(False):
        upgrade(header, tensors, model)
        form = Form.from_state_dict(header, tensors, ranks, placed)
    fitted = header["fitted"] | {
        "examples": tensors["examples"].clone() if "examples" in tensors else None
    }
    readout = Readout.described(fitted["readout"], output, noise_std)
    bound = BoundModel(model, Binding._make(map(fitted.get, Binding._fields)), readout, ranks)
    likelihood = dataclasses.replace(
        function_tasks.given_again(fitted, task, readout)
        or likelihood_of(fitted["task"], fitted["class_axis"]),
        scales=OutputScales.from_state_dict(header["outputs"], tensors),
        conventions=bound.conventions,
        output_kind=fitted["output_kind"],
        temperature=fitted.get("temperature", 1.0),
        conformal=Conformal.from_state_dict(tensors),
    )
    series: dict[str, Any] = {name: tuple(tensors[name].tolist()) for name in _SERIES}
    record = Record._make(map(fitted.get, Record._fields))
    return (
        Predictor(bound, form, named.with_names(likelihood)),
        record,
        Report(**header["report"], **series),
    )
