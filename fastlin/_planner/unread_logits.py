"""Sparing a language model its logits, when a fit needs only the features that they come from.

The product with the vocabulary is up to half of a small model's work. It is replaced beneath
autograd, so the graph is the model's own, and still shows whether anything used the result.
"""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from .._data import Conventions, Inputs
from .._model import ATEN_PRODUCTS, BeneathAutograd, modules_of

#: The texts and the tokens that are enough to find the head, and to check it.
_OPENING = slice(2), slice(8)
#: A smaller vocabulary does not repay following the calls.
_FEWEST_WORDS = 4096


def opening(model: nn.Module, inputs: Inputs) -> Inputs | None:
    """The first few tokens of a causal model's `inputs`, if those are plain texts and far more."""
    ids, named = inputs.kwargs.get("input_ids"), inputs.kwargs.values()
    if inputs.args or not isinstance(ids, Tensor) or ids.ndim != 2:
        return None
    if not all(isinstance(value, Tensor) and value.shape == ids.shape for value in named):
        return None
    conventions = Conventions.of(model)
    suits = conventions.native and conventions.causal and conventions.has_many_tokens
    if not suits or ids.numel() < 4 * ids[_OPENING].numel():
        return None
    few = inputs.map(lambda tensor: tensor[_OPENING])
    if "attention_mask" in few.kwargs:  # they might all be padding
        few.kwargs["attention_mask"] = torch.ones_like(few.kwargs["attention_mask"])
    return few


def vocabulary_layer(model: Any, chosen: Sequence[Tensor]) -> nn.Linear | None:
    """A Hugging Face model's head, if its weight is `chosen` and no hook can see its logits."""
    layer = model.get_output_embeddings() if hasattr(model, "can_generate") else None
    if type(layer) is not nn.Linear or not any(layer.weight is weight for weight in chosen):
        return None
    if layer.out_features < _FEWEST_WORDS or nn.modules.module._global_forward_hooks:
        return None
    hooked = (module for module in modules_of(model) if module._forward_hooks)
    return None if any(layer in module.modules() for module in hooked) else layer


class _Skip(BeneathAutograd):
    """Gives each product as one zero, expanded; or as NaN, if any feature is not finite."""

    def __init__(self, skipped: list[int]) -> None:
        super().__init__()
        self._skipped = skipped

    def __torch_dispatch__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if function not in ATEN_PRODUCTS or types:
            return function(*args, **(kwargs or {}))
        features, weight = args[-2:]
        self._skipped.append(len(features))
        return features.mul(0).sum().expand(len(features), weight.shape[1])


@contextmanager
def skipping(layer: nn.Linear) -> Iterator[list[int]]:
    """Skips the `layer`'s products, and collects the number of rows in each."""
    skipped: list[int] = []
    with ExitStack() as hooks, ExitStack() as inside:

        def begin(*_: object) -> None:
            inside.enter_context(_Skip(skipped))

        hooks.enter_context(layer.register_forward_pre_hook(begin))
        hooks.enter_context(layer.register_forward_hook(lambda *_: inside.close()))
        yield skipped
