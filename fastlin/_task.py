"""What each task asks of the labels, and how it reads the outputs."""

from typing import Literal, get_args

from torch import Tensor

from ._data import Batch
from ._errors import FastlinError

Task = Literal["regression", "classification", "multilabel"]


def check_task(task: object) -> None:
    if task not in get_args(Task):
        raise FastlinError(
            f"task must be one of {', '.join(map(repr, get_args(Task)))}, not {task!r}."
        )


def no_target(batch: Batch, output: Tensor) -> None:
    """Classification fits the samples to the network's own outputs, and needs no labels."""


def regression_target(batch: Batch, output: Tensor) -> Tensor:
    """y - f(x). Labels may differ from the output by axes of length one, and never broadcast."""
    labels = batch.labels
    if labels is None:
        raise FastlinError(
            f"Regression needs labels, and batch {batch.number} has none. Pass (x, y), or a "
            "mapping with 'labels'."
        )
    if labels.squeeze().shape != output.squeeze().shape or labels.shape[:1] not in (
        output.shape[:1],
        (),
    ):
        raise FastlinError(
            f"The labels of batch {batch.number} have shape {tuple(labels.shape)}, but the model's "
            f"output has shape {tuple(output.shape)}. Reshape them to match; for class labels, "
            "pass task='classification'."
        )
    if labels.is_cpu and not labels.isfinite().all():
        raise FastlinError(
            f"The labels of batch {batch.number} hold NaN or infinite values. Remove those examples."
        )
    return labels.detach().to(output).flatten() - output.flatten()


def class_axis(output: tuple[int, ...], labels: Tensor | None) -> int | None:
    """The axis of the classes, if the shape of the output, or of the labels beside it, settles it."""
    if len(output) <= 2:
        return len(output) - 1
    given = None if labels is None else tuple(labels.shape)
    axes = [a for a in (1, len(output) - 1) if output[:a] + output[a + 1 :] == given]
    return axes[0] if len(axes) == 1 else None
