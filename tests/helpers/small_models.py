"""Small models of the kinds that users run on a GPU, with stock settings, and texts for them."""

import torch
from torch import nn


def mlp(outputs, hidden=32):
    return nn.Sequential(
        nn.Linear(4, hidden), nn.Tanh(), nn.Linear(hidden, 32), nn.Tanh(), nn.Linear(32, outputs)
    )


def cnn(classes):
    return nn.Sequential(
        *(nn.Conv2d(3, 16, 3, padding=1), nn.BatchNorm2d(16), nn.SiLU(), nn.AvgPool2d(2)),
        *(nn.Conv2d(16, 32, 3), nn.GELU(), nn.Flatten(), nn.Linear(128, classes)),
    )


def language_model(kind, words=200):
    import transformers

    sizes = {"vocab_size": words, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 1}
    sizes |= {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
    if kind == "bert":
        config = transformers.BertConfig(intermediate_size=48, **sizes)
        return transformers.BertForSequenceClassification(config)
    if kind == "llama":
        config = transformers.LlamaConfig(intermediate_size=48, num_key_value_heads=1, **sizes)
        return transformers.LlamaForCausalLM(config)
    config = transformers.GPT2Config(**sizes)
    if kind == "gpt2 classifier":
        return transformers.GPT2ForSequenceClassification(config)
    return transformers.GPT2LMHeadModel(config)


def texts(count, words=200):
    mask = (torch.arange(12) < torch.randint(3, 13, (count, 1))).long()
    return {"input_ids": torch.randint(2, words, (count, 12)) * mask, "attention_mask": mask}
