"""What each task asks of the labels, and how it reads the outputs."""

from typing import Literal, get_args

from torch import Tensor

from ._data import Batch, check_targets
from ._errors import FastlinError

Task = Literal["regression", "classification", "multilabel"]


def check_task(task: object) -> None:
    if task not in get_args(Task):
        raise FastlinError(
            f"task must be one of {', '.join(map(repr, get_args(Task)))}, not {task!r}."
        )


def check_labels(batch: Batch, output: Tensor) -> None:
    """Labels that go unused must still look like labels: they may be an input out of place."""
    if batch.labels is None:
        return
    sizes = {len(output), output.numel(), *(output.numel() // n for n in output.shape[1:])}
    if batch.labels.numel() not in sizes:
        raise FastlinError(
            f"The labels of batch {batch.number} have shape {tuple(batch.labels.shape)}, which "
            f"does not suit the model's output of shape {tuple(output.shape)}. They are not needed "
            "here, and can be left out. A pair is read as (x, y): pass two inputs as "
            "((x1, x2), None), and two batches as a list."
        )


def no_target(batch: Batch, output: Tensor) -> None:
    """Classification fits the samples to the network's own outputs, and needs no labels."""
    check_labels(batch, output)


def regression_target(batch: Batch, output: Tensor) -> Tensor:
    """y - f(x). Labels may differ from the output by axes of length one, and never broadcast."""
    labels = batch.labels
    if labels is None:
        raise FastlinError(
            f"Regression needs labels, and batch {batch.number} has none. Pass (x, y), or a "
            "mapping with 'labels'."
        )
    aligned = labels.shape[:1] in (output.shape[:1], ())
    if labels.squeeze().shape != output.squeeze().shape or not aligned:
        raise FastlinError(
            f"The labels of batch {batch.number} have shape {tuple(labels.shape)}, but the model's "
            f"output has shape {tuple(output.shape)}. Reshape them to match; for class labels, "
            "pass task='classification'."
        )
    check_targets(batch)
    return labels.detach().to(output).flatten() - output.flatten()


def class_axis(output: tuple[int, ...], labels: Tensor | None) -> int | None:
    """The axis of the classes, if the shapes of the output and of its labels settle it."""
    if len(output) <= 2:
        return len(output) - 1
    given = None if labels is None else tuple(labels.shape)
    axes = [a for a in (1, len(output) - 1) if output[:a] + output[a + 1 :] == given]
    return axes[0] if len(axes) == 1 else None


def softmax_axis(task: Task, output: tuple[int, ...], fitted: int | None) -> int | None:
    """The class axis, counted from the end, or None where each logit has its own sigmoid."""
    if task == "regression":
        raise FastlinError("A regression has no class probabilities. Use mean and variance.")
    if task == "multilabel" or len(output) == 1:
        return None
    if (axis := class_axis(output, None) or fitted) is None:
        raise FastlinError(
            f"It is not known which axis of an output of shape {tuple(output)} holds the classes. "
            "Fit with class labels, whose shape shows it, or work from `samples`."
        )
    return None if output[axis] == 1 else axis - len(output)
