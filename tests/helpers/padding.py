"""Small stock transformers in float64, and texts of mixed length that are padded together."""

import contextlib
import math
from unittest import mock

import pytest
import torch

from fastlin._data import padding

_BERT = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
_SIZES = {
    "bert": _BERT | {"intermediate_size": 16, "initializer_range": 0.3},
    "longformer": _BERT | {"intermediate_size": 16, "attention_window": 8},
    "llama": _BERT | {"intermediate_size": 16, "initializer_range": 0.3},
    "gpt2": {"n_embd": 16, "n_layer": 1, "n_head": 2, "n_positions": 64, "initializer_range": 0.3},
    "t5": {"d_model": 16, "d_kv": 8, "d_ff": 16, "num_layers": 1, "num_heads": 2},
}
WORDS, WIDTH = 24, 40


def stock(family, kind, **settings):
    transformers = pytest.importorskip("transformers")
    torch.manual_seed(0)
    ids = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 1, "decoder_start_token_id": 0}
    settings = {"vocab_size": WORDS, "num_labels": 3} | ids | _SIZES[family] | settings
    config = transformers.AutoConfig.for_model(family, **settings)
    return getattr(transformers, f"AutoModelFor{kind}").from_config(config).double().eval()


def texts(count=70, side="right", seed=0, width=WIDTH):
    """Texts of 2 to 9 tokens, but for one that sets the `width`."""
    generator = torch.Generator().manual_seed(seed)
    lengths = torch.randint(2, 10, (count, 1), generator=generator)
    lengths[count // 2] = width
    mask = (torch.arange(width) < lengths).long()
    mask = mask.flip(1) if side == "left" else mask
    ids = torch.randint(2, WORDS, (count, width), generator=generator)
    return {"input_ids": ids * mask, "attention_mask": mask}


def untrimmed():
    """Inside this, every text runs in its place, with all its padding."""
    return mock.patch.object(padding, "FEWEST_POSITIONS", math.inf)


@contextlib.contextmanager
def shapes_seen(model):
    """Collects the shape of the ids in each call of the model."""
    seen = []
    hook = model.register_forward_pre_hook(
        lambda _, args, named: seen.append(tuple(named["input_ids"].shape)), with_kwargs=True
    )
    with hook:
        yield seen
