"""Hugging Face's conventions for padding, labels and data sets. The library is not imported.

A `datasets.Dataset` loses the columns that the model does not take, and is padded on the right; or
for a causal model with a function as `output`, on the left, with `position_ids`. A causal model's
labels are shifted, unless they are the next tokens already.
"""

from collections.abc import Mapping, Sequence, Sized
from dataclasses import dataclass, field, replace
from itertools import chain, repeat
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader

from .._runtime.errors import FastlinError
from .arrays import is_array
from .batch import Batch, Inputs
from .collate import collated_beside
from .containers import found
from .roles import Roles
from .signature import Signature

#: torch's label for a position that does not count.
IGNORED = -100
_DECODER_INPUTS = "decoder_input_ids", "decoder_inputs_embeds"
_OF_PADDING = {"attention_mask", "decoder_attention_mask", "position_ids"}
#: The most logits in a batch of fastlin's own making, unless an accelerator has room for more.
_MOST_LOGITS = 1 << 25
#: Bytes of the budget for each logit there, which leaves room for ten samples in one sweep.
_BYTES_PER_LOGIT = 320
#: The least vocabulary that rules out any work for each of its words.
_MANY_TOKENS = 4096


def is_of_examples(data: Any) -> bool:
    """Whether `data`, though not a torch Dataset, is indexed by example and not by batch."""
    indexed = isinstance(data, Sized) and hasattr(data, "__getitem__")
    if not indexed or isinstance(data, str | bytes | DataLoader):
        return False
    if hasattr(data, "column_names"):
        return True
    try:
        first = data[0]
    except (LookupError, TypeError):
        return False
    if not isinstance(first, Mapping):
        return False
    ids = first.get("input_ids")
    if isinstance(ids, list):
        return bool(ids) and not isinstance(ids[0], Sized)
    return getattr(ids, "ndim", None) == 1


def refuse_cache(inputs: Inputs) -> None:
    if any(inputs.kwargs.get(name) is not None for name in ("past_key_values", "cache_params")):
        raise FastlinError(
            "A cache such as past_key_values hides how the earlier tokens depend on the weights, "
            "so the variance would be too small. Pass the whole sequence, without the cache."
        )


def pad_of(model: nn.Module) -> int | None:
    """The id that pads a model's texts, if its configuration or its first embedding has one."""
    pad = getattr(getattr(model, "config", None), "pad_token_id", None)
    table = next((m for m in model.modules() if isinstance(m, nn.Embedding)), None)
    return pad if isinstance(pad, int) else getattr(table, "padding_idx", None)


def _is_text(value: Any) -> bool:
    first = value[0] if isinstance(value, list) and value else value
    return isinstance(first, str)


@dataclass(frozen=True)
class Conventions:
    """What a model expects of its inputs and labels. The default is to expect nothing special."""

    #: The names of `forward`'s arguments, and whether it takes any others as well.
    arguments: tuple[str, ...] = ()
    takes_any: bool = True
    #: Whether the model is, or holds, a language model of either kind.
    causal: bool = False
    seq2seq: bool = False
    #: Whether the model is Hugging Face's own, or only passes its calls on to one that is.
    native: bool = False
    pad_id: int = 0
    vocabulary: int = 0
    #: How many `pad_id` at the end of a text are its own: one if they also end it; None for all.
    own_pads: int | None = None
    #: Whether the output may be read at the last position, which must then be real.
    pads_left: bool = False
    #: Where the user's batches have their inputs, labels and weights.
    roles: Roles = field(default_factory=Roles)

    @property
    def has_many_tokens(self) -> bool:
        return self.vocabulary >= _MANY_TOKENS

    @classmethod
    def of(
        cls, model: nn.Module, output: object = None, roles: Roles | None = None
    ) -> "Conventions":
        """`output` is as for `fit`."""
        native = hasattr(model, "can_generate")
        inner: Any = next((m for m in model.modules() if hasattr(type(m), "can_generate")), None)
        signature = Signature.of(inner if native and inner else model)
        names, takes_any = signature.names, signature.takes_any
        roles = replace(roles or Roles(), signature=signature)
        if inner is None:
            return cls(names, takes_any, roles=roles)
        config, generates = inner.config, bool(inner.can_generate())
        seq2seq = generates and bool(getattr(config, "is_encoder_decoder", False))
        pad, ends = (getattr(config, f"{name}_token_id", None) for name in ("pad", "eos"))
        own_pads = None if pad is None else int(pad in (ends if isinstance(ends, list) else [ends]))
        vocabulary = getattr(inner.get_output_embeddings(), "out_features", 0)
        causal = generates and not seq2seq
        padding = max(0, pad or 0), vocabulary, own_pads, causal and native and callable(output)
        return cls(names, takes_any, causal, seq2seq, native, *padding, roles)

    def _named(self, inputs: Inputs) -> dict[str, Any]:
        return {name: value for name, value in self.by_name(inputs) if name and value is not None}

    def without_cache(self, inputs: Inputs) -> Inputs:
        """`inputs`, asking a Hugging Face model not to copy every layer's keys and values.

        Not if it has `position_ids` and no mask: without a cache, it reads those as packed texts.
        """
        if not (self.native and "use_cache" in self.arguments[len(inputs.args) :]):
            return inputs
        named = self._named(inputs)
        if "use_cache" in named or ("position_ids" in named and "attention_mask" not in named):
            return inputs
        return inputs._replace(kwargs=inputs.kwargs | {"use_cache": False})

    def without_padding(self, labels: Tensor) -> Tensor:
        """A sequence-to-sequence model's `labels`, with any pad tokens at their ends ignored."""
        if self.own_pads is None:
            return labels
        padding = ((labels == self.pad_id) | (labels == IGNORED)).flip(1).cumprod(1).flip(1)
        return labels.masked_fill(padding.cumsum(1) > self.own_pads, IGNORED)

    def with_decoder_inputs(self, batch: Batch) -> Batch:
        """`batch`, with its labels passed to a model that makes its decoder's input of them.

        They also show which of the decoder's positions are padding.
        """
        if not self.seq2seq or "labels" in (named := self._named(batch.inputs)):
            return batch
        labels, given = batch.labels, [named[name] for name in _DECODER_INPUTS if name in named]
        if given and not (
            self.native and labels is not None and labels.shape == given[0].shape[:2]
        ):
            return batch
        if not (self.native or "labels" in self.arguments or self.takes_any):
            return batch
        if labels is None and self.native:
            raise FastlinError(
                "A sequence-to-sequence model needs its decoder's input. Pass the target tokens as "
                "`labels`, or pass `decoder_input_ids`."
            )
        if labels is None or labels.ndim != 2 or labels.is_floating_point():
            return batch
        labels = labels if batch.masked is None else labels.masked_fill(batch.masked, IGNORED)
        labels = (labels if given else self.without_padding(labels)).long().contiguous()
        inputs = batch.inputs._replace(kwargs=batch.inputs.kwargs | {"labels": labels})
        return batch._replace(inputs=inputs, labels=labels)

    def with_own_labels(self, batch: Batch) -> Batch:
        """`batch`, with a causal model's real tokens as its labels if it has none."""
        ids = self._named(batch.inputs).get("input_ids")
        if not self.causal or batch.labels is not None or not isinstance(ids, Tensor):
            return batch
        real = self.real_tokens(batch.inputs)
        return batch._replace(labels=ids if real is None else ids.where(real, IGNORED))

    def with_next_tokens(self, batch: Batch) -> Batch:
        """`batch`, with a causal model's labels moved to the positions that predict them.

        Labels that have been moved already are known by being the next tokens, and stay.
        """
        labels, named = batch.labels, self._named(batch.inputs)
        ids = named.get("input_ids", batch.inputs.args[0] if batch.inputs.args else None)
        if not self.causal or labels is None or labels.ndim != 2 or labels.is_floating_point():
            return batch
        if batch.masked is not None:
            labels = labels.masked_fill(batch.masked, IGNORED)
        shifts = self.native
        if isinstance(ids, Tensor) and ids.shape == labels.shape:
            ids, ignored = ids.to(labels.device), labels == IGNORED
            moved = (ignored[:, :-1] | (labels[:, :-1] == ids[:, 1:])).all()
            shifts = bool((ignored | (labels == ids)).all()) or (self.native and not moved)
        if not shifts:
            return batch
        labels = nn.functional.pad(labels[:, 1:].long(), (0, 1), value=IGNORED)
        return batch._replace(labels=labels, masked=None)

    def by_name(self, inputs: Inputs) -> list[tuple[str, Any]]:
        """Every argument in order, with its name if that is known."""
        names = chain(self.arguments, repeat(""))
        return [*zip(names, inputs.args, strict=False), *inputs.kwargs.items()]

    def decodes(self, inputs: Inputs) -> bool:
        """Whether the output's positions are a decoder's, which has inputs of its own."""
        named = self._named(inputs)
        return self.seq2seq or any(name in named for name in _DECODER_INPUTS)

    def token_mask(self, inputs: Inputs) -> Tensor | None:
        """The mask (N, S) of the output's positions, as the inputs have it. It may be additive."""
        if len(inputs.args) < 2 and not inputs.kwargs:  # a mask goes with another argument
            return None
        return self.mask(inputs, self.decodes(inputs))

    def mask(self, inputs: Inputs, decoded: bool) -> Tensor | None:
        """The mask (N, S) of the inputs' tokens, or of those that are `decoded`."""
        named = self._named(inputs)
        mask = named.get("attention_mask")
        if decoded:
            mask = named.get("decoder_attention_mask")
            if mask is None and "labels" in named:  # only those at the end pad the decoder's input
                mask = (named["labels"] != IGNORED).flip(1).cumsum(1).flip(1)
        return mask if isinstance(mask, Tensor) and mask.ndim == 2 else None

    def real_tokens(self, inputs: Inputs) -> Tensor | None:
        """Which positions of the output are not padding, (N, S), if the inputs say."""
        if (mask := self.token_mask(inputs)) is None:
            return None
        if torch.compiler.is_compiling():  # which allows no branch on the values
            return (mask != 0) | (mask < 0).any()
        return None if mask.is_floating_point() and (mask < 0).any() else mask != 0

    def unpadded(self, inputs: Inputs, pad: int | None) -> list[Tensor]:
        """The inputs' tensors in a form that is the same however an example was padded.

        Masks and positions are left out. Each sequence starts at its first real token, and has
        zeros after its last. Without a mask, padding is a run of `pad` at either end of the ids; or
        if that is None, a run of zeros at their right.
        """
        named = self._named(inputs) | {"*": inputs.args[len(self.arguments) :]}
        masks = {False: named.get("attention_mask"), True: named.get("decoder_attention_mask")}
        tensors, ids = list[Tensor](), None
        for name in dict.fromkeys((*self.arguments, *sorted(named))):
            decoded = name == "labels" or name in _DECODER_INPUTS
            for values in () if name in _OF_PADDING else found(named.get(name)):
                real = masks[decoded]
                if isinstance(real, Tensor) and real.shape == values.shape[:2] and real.ndim == 2:
                    additive = real.is_floating_point() and (real < 0).any(1, keepdim=True)
                    real = (real != 0) ^ additive
                elif values.ndim == 2 and values.dtype in (torch.int32, torch.int64):
                    tokens = values != (IGNORED if name == "labels" else pad or 0)
                    real = tokens.flip(1).cumsum(1).flip(1) > 0
                    real = real & (tokens.cumsum(1) > 0) if pad is not None else real
                    masks[decoded], ids = real if pad is not None else masks[decoded], values.shape
                elif values.dtype == torch.bool and values.shape == ids:
                    continue  # a mask under another name
                else:
                    tensors += [values] * bool(values.ndim)
                    continue
                order = (~real).byte().argsort(dim=1, stable=True)
                at = torch.arange(len(order), device=order.device)[:, None], order
                tensors.append((values * real.view(*real.shape, *[1] * (values.ndim - 2)))[at])
        return tensors

    def batch_size(self, inputs: Inputs, size: int, device: torch.device, budget: int) -> int:
        """`size`, or fewer if `size` sequences like `inputs` have too many logits."""
        named = self._named(inputs)
        names = (*_DECODER_INPUTS, "labels", "input_ids", "inputs_embeds")
        tokens = next((named[name] for name in names if name in named), None)
        if not self.vocabulary or not isinstance(tokens, Tensor) or tokens.ndim < 2:
            return size
        room = 0 if device.type == "cpu" else budget // _BYTES_PER_LOGIT
        # A power of two, so that small changes in the free memory leave the batches as they are.
        most = max(_MOST_LOGITS, 1 << room.bit_length() >> 1)
        return max(1, min(size, most // max(1, self.vocabulary * tokens.shape[1])))

    def collated(self, examples: list[Any]) -> Any:
        """A batch of a data set's examples.

        Mappings lose the columns that the model does not take, and are padded.
        """
        if not isinstance(first := examples[0], Mapping):
            return collated_beside(examples, 1)
        roles = self.roles
        label = next((name for name in ("labels", "label", "label_ids") if name in first), None)
        if roles.labels or label is None or (label != "labels" and label in roles.signature.inputs):
            label = roles.label_key(first)
        others = [name for name in first if name not in (label, *roles.keys)]
        names = [name for name in others if self._takes(name, first[name])]
        whole = roles.signature.entries is not None  # then any of the others may be an input
        if whole or roles.signature.unfilled({*names, *roles.keys}):
            arrays = [name for name in others if name not in names and is_array(first[name])]
            names += arrays or [n for n in others if n not in names and not _is_text(first[n])]
        if not names and roles.signature.unfilled(roles.keys):
            raise FastlinError(
                f"The model takes none of the data set's columns, {', '.join(map(repr, first))}. "
                "Tokenise it first, or name the columns after the arguments of `forward`."
            )
        names += [name for name in roles.keys if name in first]
        rows = [{name: example[name] for name in names} for example in examples]
        for row, example in zip(rows, examples, strict=True) if label and not roles.labels else ():
            row["labels"] = example[label]
        rows = self._padded(rows) if self.native or "input_ids" in names else rows
        return collated_beside(rows, roles.labels if isinstance(roles.labels, str) else "labels")

    def _takes(self, name: str, value: Any) -> bool:
        return name in self.roles.signature.inputs or (
            self.takes_any and not (self.native or _is_text(value))
        )

    def _padded(self, rows: list[dict[str, Any]]) -> list[dict[str, Any]]:
        def is_ragged(name: str) -> bool:
            values = [row[name] for row in rows]
            listed = all(isinstance(v, Sequence) or np.ndim(v) for v in values)
            return listed and len(set(map(len, values))) > 1

        for ids, mask in (
            ("input_ids", "attention_mask"),
            ("decoder_input_ids", "decoder_attention_mask"),
        ):
            if ids in rows[0] and mask not in rows[0] and is_ragged(ids):
                for row in rows:
                    row[mask] = [1] * len(row[ids])
        if self.pads_left and "position_ids" in self.arguments and "input_ids" in rows[0]:
            for row in rows if is_ragged("input_ids") else ():
                row.setdefault("position_ids", list(range(len(row["input_ids"]))))
        side, label = "left" if self.pads_left else "right", self.roles.labels or "labels"
        for name in filter(is_ragged, list(rows[0])):
            fill = IGNORED if name == label else self.pad_id if name.endswith("input_ids") else 0
            padded = pad_sequence([torch.as_tensor(row[name]) for row in rows], True, fill, side)
            for row, value in zip(rows, padded, strict=True):
                places, length = torch.arange(len(value)), len(row[name])
                row[name] = value
                if name == label and not (self.causal or self.seq2seq):  # a regression's too
                    added = (places.flip(0) if self.pads_left else places) >= length
                    added = added.view(-1, *[1] * (value.ndim - 1)).expand_as(value)
                    row[name] = np.ma.array(value.numpy(force=True), mask=added.numpy())
        return rows
