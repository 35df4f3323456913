"""Generated text, coloured by how unsure the model is of each token.

Fits a language model's last layer on text of the kind that you want it judged against, one passage
to a line, and then continues each prompt. The background of a new token is redder where its
novelty is higher: where the fit explains less of the prior's variance. For example:

    python examples/coloured_text.py reviews.txt "This film was" "def main():"
"""

import argparse
from pathlib import Path
from typing import Any

from torch import Tensor
from transformers import AutoModelForCausalLM, AutoTokenizer

import fastlin
from fastlin.integrations.transformers import generate, score

PASSAGES, TOKENS = 256, 128


def pieces(tokenizer: Any, tokens: Tensor) -> list[str]:
    """Each token's text. A character that spans several tokens goes with the last of them."""
    found, done = [], 0
    for count in range(1, len(tokens) + 1):
        text = tokenizer.decode(tokens[:count], skip_special_tokens=True).rstrip("\ufffd")
        found.append(text[done:])
        done = max(done, len(text))
    return found


def painted(text: str, doubt: float) -> str:
    """`text` on white, or on red at a `doubt` of 1. It cannot send the terminal any commands."""
    shown = "".join(c if c.isprintable() else repr(c)[1:-1] for c in text)
    pale = round(255 - 175 * doubt)
    return f"\033[30;48;2;255;{pale};{pale}m{shown}\033[0m"


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("text", type=Path, help="a UTF-8 file of familiar passages, one to a line")
    parser.add_argument("prompts", nargs="+")
    parser.add_argument("--model", default="distilbert/distilgpt2", help="a name or a folder")
    parser.add_argument("--new-tokens", type=int, default=40)
    options = parser.parse_args(argv)
    try:
        lines = filter(str.strip, options.text.read_text("utf-8-sig").splitlines())
    except (OSError, UnicodeDecodeError) as error:
        parser.error(f"cannot read {options.text} as UTF-8 text: {error}")
    if len(passages := list(lines)[:PASSAGES]) < 8:
        parser.error(f"{options.text} needs at least 8 lines of text")

    model = AutoModelForCausalLM.from_pretrained(options.model)
    tokenizer = AutoTokenizer.from_pretrained(options.model)
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    settings = {"padding": True, "truncation": True, "max_length": TOKENS, "return_tensors": "pt"}
    held = len(passages) // 8
    posterior = fastlin.fit(model, tokenizer(passages[held:], **settings), "classification")

    # White is the median of familiar text that the fit has not seen, and red its 99th percentile.
    familiar = score(posterior, **tokenizer(passages[:held], **settings))
    usual = familiar.novelty[familiar.mask]
    low, high = usual.quantile(0.5), usual.quantile(0.99)
    print(f"familiar text scores {familiar.mean('novelty').mean():.2g}")
    for prompt in options.prompts:
        made = generate(
            posterior, **tokenizer([prompt], **settings), max_new_tokens=options.new_tokens
        )
        doubts = ((made.novelty[0] - low) / (high - low)).clamp(0, 1).tolist()
        line = "".join(map(painted, pieces(tokenizer, made.tokens[0]), doubts))
        print(f"{made.mean('novelty')[0]:<9.2g}{line}")


if __name__ == "__main__":
    main()
