"""Tiny Hugging Face pipelines, and texts for them."""

import random

import torch
import transformers
from tokenizers import Tokenizer, models, pre_tokenizers

WORDS = ["[PAD]", "[UNK]", *"a the film plot was dull fine long très and not <b>".split()]
NAMES = ["bad", "good"]
chance = random.Random(0)
TEXTS = [" ".join(chance.choices(WORDS[2:], k=chance.randint(4, 9))) for _ in range(90)]
LABELS = [int("fine" in text) for text in TEXTS]


def pipeline_of(task="text-classification", **settings):
    torch.manual_seed(0)
    words = Tokenizer(models.WordLevel({word: at for at, word in enumerate(WORDS)}, "[UNK]"))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    pad = None if task == "text-generation" else "[PAD]"
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=words, pad_token=pad, model_max_length=20
    )
    sizes = {"vocab_size": len(WORDS), "hidden_size": 8, "num_hidden_layers": 1}
    sizes |= {"num_attention_heads": 2, "initializer_range": 0.5}
    if task == "text-generation":
        model = transformers.GPT2LMHeadModel(transformers.GPT2Config(**sizes))
    else:
        kind = "Sequence" if task == "text-classification" else "Token"
        config = transformers.BertConfig(
            **sizes, intermediate_size=8, id2label=dict(enumerate(NAMES))
        )
        model = getattr(transformers, f"BertFor{kind}Classification")(config)
    model = model.double().eval()
    return transformers.pipeline(task, model=model, tokenizer=tokenizer, device="cpu", **settings)
