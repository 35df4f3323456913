"""Running a model's own `generate`, and telling the tokens that it chose from the others."""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from ..._data import IGNORED
from ..._model import device_of, eval_context
from ..._runtime.errors import FastlinError


class Generated(NamedTuple):
    tokens: Tensor
    #: Which the model chose: not a prompt, a decoder's forced start, or padding.
    new: Tensor
    #: The keywords for `score` that give the same logits again.
    inputs: dict[str, Tensor]


def _setting(model: Any, arguments: dict[str, Any], name: str) -> Any:
    """Return the setting `name` as `generate` would: from the arguments, config or model."""
    configs = arguments.get("generation_config"), model.generation_config
    values = arguments.get(name), *(getattr(config, name, None) for config in configs)
    return next((value for value in values if value is not None), None)


def _prompt_mask(prompt: Tensor, given: Tensor | None, padding: Tensor) -> Tensor:
    """A causal model's. Without one `given`, tokens that can only be `padding` are masked."""
    mask = ~torch.isin(prompt, padding) if given is None else given != 0
    if not mask[:, -1].all():
        raise FastlinError(
            "A prompt is padded on the right, so the model would go on from its padding. Tokenise "
            "with padding_side='left'."
        )
    return mask.long()


def generated(model: Any, causal: bool, arguments: dict[str, Any]) -> Generated:
    """What `model.generate(**arguments)` writes. The caller holds the model's lock."""
    name, device = model.main_input_name, device_of(model)
    arguments = {k: v.to(device) if isinstance(v, Tensor) else v for k, v in arguments.items()}
    prompt = arguments.pop(name if name in arguments else "inputs", None)
    if not isinstance(prompt, Tensor):
        raise FastlinError(
            f"Pass the prompt as `{name}`, in a tensor with a row for each sequence."
        )
    ends, padding = (
        torch.as_tensor([] if ids is None else ids, dtype=torch.long, device=device).flatten()
        for ids in (_setting(model, arguments, f"{kind}_token_id") for kind in ("eos", "pad"))
    )
    padding = padding[~torch.isin(padding, ends)]
    given = {name: prompt.to(model.dtype) if prompt.is_floating_point() else prompt}
    if causal:
        given["attention_mask"] = _prompt_mask(prompt, arguments.get("attention_mask"), padding)
    elif arguments.get("attention_mask") is not None:
        given["attention_mask"] = arguments["attention_mask"]

    lengths: list[int] = []

    def note_length(tokens: Tensor, scores: Tensor) -> Tensor:
        lengths.append(tokens.shape[1])
        return scores

    processors = [*(arguments.get("logits_processor") or ()), note_length]
    own = {"return_dict_in_generate": True, "logits_processor": processors}
    with eval_context(model, device):
        tokens = model.generate(**arguments | given | own)["sequences"]
    start = prompt.shape[1] if causal else lengths[0]
    ended = torch.isin(written := tokens[:, start:], ends).long()
    new = ended.cumsum(1) == ended
    if arguments.get("stopping_criteria") or _setting(model, arguments, "stop_strings"):
        new &= torch.isin(written, padding).flip(1).cumprod(1).flip(1) == 0
    new = pad(new, (start, 0))

    given = {k: v.repeat_interleave(len(tokens) // len(prompt), 0) for k, v in given.items()}
    labels = tokens.where(new, IGNORED)
    if not causal:
        inputs = given | {"decoder_input_ids": tokens[:, :-1], "labels": labels[:, 1:]}
        return Generated(tokens, new, inputs)
    real = pad(given["attention_mask"], (0, written.shape[1])) | new
    return Generated(tokens, new, {"input_ids": tokens, "attention_mask": real, "labels": labels})
