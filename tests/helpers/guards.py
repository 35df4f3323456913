"""Stock models and labelled data for a guard's tests."""

import pytest
import torch

import fastlin

_SIZES = {
    "gpt2": {"n_embd": 16, "n_layer": 1, "n_head": 2, "bos_token_id": 1, "eos_token_id": 1},
    "distilbert": {"dim": 16, "n_layers": 1, "n_heads": 2, "hidden_dim": 16},
    "llama": {
        "hidden_size": 16,
        "num_hidden_layers": 1,
        "num_attention_heads": 2,
        "intermediate_size": 16,
    },
}


def hugging_face(family, kind, **settings):
    transformers = pytest.importorskip("transformers")
    torch.manual_seed(0)
    settings = {"vocab_size": 40, "pad_token_id": 0, "num_labels": 3, **_SIZES[family], **settings}
    config = transformers.AutoConfig.for_model(family, **settings)
    return getattr(transformers, f"AutoModelFor{kind}").from_config(config).eval()


def texts(count, length=9):
    mask = (torch.arange(length) < torch.randint(3, length + 1, (count, 1))).long()
    return {"input_ids": torch.randint(2, 40, (count, length)) * mask, "attention_mask": mask}


def with_own_labels(model, train, inputs, **settings):
    """`inputs`, labelled by the model, but for every tenth example, which is all of class 0."""
    labels = fastlin.guard(model, train, inputs, **settings).check(inputs).label
    labels[::10].clamp_max_(0)
    return inputs | {"labels": labels} if isinstance(inputs, dict) else (inputs, labels)
