"""Other libraries' models and data, as the module and the batches that fastlin reads."""

from typing import Any, NamedTuple

from torch import nn

from .lightning import Split, is_data_module, loader_of
from .pipelines import Texts, is_pipeline
from .tokens import Conventions


def unpacked(model: Any) -> tuple[nn.Module, Any]:
    """The network, and the Hugging Face pipeline that it came in, or None."""
    return (model.model, model) if is_pipeline(model) else (model, None)


def own_split(data: Any, split: Split, model: nn.Module) -> Any:
    """`data`, or a data module's `split` of it."""
    return loader_of(data, split, model) if is_data_module(data) else data


class Intake(NamedTuple):
    """Takes the data that a user gives for `model`."""

    model: nn.Module
    pipeline: Any
    conventions: Conventions

    def __call__(self, data: Any, split: Split) -> Any:
        """`data`, or a data module's `split` of it, with any texts tokenised by the pipeline."""
        data = own_split(data, split, self.model)
        return data if self.pipeline is None else Texts(self.pipeline, self.conventions).read(data)
