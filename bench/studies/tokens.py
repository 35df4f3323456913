"""Language models: what a fit and a score cost, and what each score finds.

The fit is on IMDB reviews of up to 128 tokens. LoRA's adapters have rank 8, and are small and
random. Other kinds of text are set against held-out reviews by their mean score. log_prob and
variance see the true token, so they are no fair rivals at finding wrong ones.
"""

import argparse
import json
import math
import random
import statistics
import sysconfig
import tempfile
from collections.abc import Iterator
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any, NamedTuple

import torch
from sklearn.metrics import roc_auc_score
from transformers import AutoModelForCausalLM, AutoTokenizer

import fastlin
from examples.imdb_gpt2 import read_reviews
from fastlin.integrations.transformers import score

from ..harness.environment import RESULTS, collect_environment
from ..harness.isolation import OK, Isolator
from ..harness.measure import peak_memory, prepare, seconds

#: Seconds for one job, and the tokens of a review and of the text whose scoring is timed.
_LIMIT, _TOKENS, _TIMED = 1800, 128, 512
_CPU = torch.device("cpu")
#: Each score, with the sign that makes it larger for doubt.
SIGNS = {"max_prob": -1, "entropy": 1, "mutual_information": 1, "log_prob": -1, "variance": 1}


class Case(NamedTuple):
    model: str
    lora: bool
    #: Reviews in the fit, and texts of each kind that are scored.
    fitted: int
    scored: int


CASES = {
    "head": Case("distilbert/distilgpt2", False, 256, 48),
    "lora": Case("HuggingFaceTB/SmolLM2-135M-Instruct", True, 128, 16),
}


def _load(case: Case) -> tuple[Any, Any]:
    """The model in float32, with any adapters small and random, and its tokenizer."""
    prepare(_CPU)
    model = AutoModelForCausalLM.from_pretrained(case.model, dtype=torch.float32)
    if case.lora:
        import peft

        torch.manual_seed(0)
        model = peft.get_peft_model(model, peft.LoraConfig(r=8, task_type="CAUSAL_LM"))
        for name, parameter in model.named_parameters():
            if "lora_B" in name:
                torch.nn.init.normal_(parameter, std=1e-3)
    tokenizer = AutoTokenizer.from_pretrained(case.model)
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    return model.eval(), tokenizer


def _encoded(tokenizer: Any, texts: list[str], tokens: int = _TOKENS) -> dict[str, torch.Tensor]:
    settings = {"padding": True, "truncation": True, "max_length": tokens, "return_tensors": "pt"}
    return dict(tokenizer(texts, **settings))


@torch.no_grad()
def _forward(model: Any, inputs: dict[str, torch.Tensor], size: int) -> None:
    for start in range(0, len(inputs["input_ids"]), size):
        model(**{name: value[start : start + size] for name, value in inputs.items()})


def fit_job(case: Case, reviews: list[str], path: Path) -> Iterator[dict[str, Any]]:
    """Times a process's first fit, set-up included, between plain passes over some of the data."""
    model, tokenizer = _load(case)
    data, fits = _encoded(tokenizer, reviews[: case.fitted]), []
    some = {name: value[:16] for name, value in data.items()}
    _forward(model, some, 4)

    def whole_pass() -> float:
        took = min(seconds(lambda size=size: _forward(model, some, size), _CPU) for size in (4, 8))
        return took * len(data["input_ids"]) / len(some["input_ids"])

    def fit() -> None:
        params = "trainable" if case.lora else None
        fits.append(fastlin.fit(model, data, "classification", params=params, progress=False))

    before, took = whole_pass(), seconds(fit, _CPU)
    figures = {"fit_seconds": took, "fit_peak_memory": peak_memory(_CPU), "plan": fits[0].explain()}
    fits[0].save(path)
    figures |= {"tokens": int(data["attention_mask"].sum()), "file_bytes": path.stat().st_size}
    yield figures | {"fit_passes": took / statistics.fmean((before, whole_pass()))}


def _unfamiliar(reviews: list[str], count: int) -> dict[str, list[str]]:
    """Other kinds of text: Python's manual and source, and reviews with shuffled words."""
    chance, library = random.Random(0), Path(sysconfig.get_path("stdlib"))
    sources = (path.read_text("utf-8") for path in sorted(library.glob("*.py")))
    return {
        "manual": [" ".join(text.split()) for text in topics.values() if len(text) > 900][:count],
        "code": [text[len(text) // 2 :][:2000] for text in sources if len(text) > 8000][:count],
        "shuffled": [
            " ".join(chance.sample(w := text.split(), len(w))) for text in reviews[-count:]
        ],
    }


def score_job(case: Case, reviews: list[str], path: Path) -> Iterator[dict[str, Any]]:
    """Times the scoring of one long text, and then finds each score's AUROC."""
    model, tokenizer = _load(case)
    posterior = fastlin.load(path, model)
    long = _encoded(
        tokenizer, [" ".join(reviews[:20])], min(_TIMED, model.config.max_position_embeddings)
    )
    _forward(model, long, 1)
    plain = peak_memory(_CPU)
    first = seconds(lambda: score(posterior, **long), _CPU)
    pairs = [
        (
            seconds(lambda: score(posterior, **long), _CPU),
            seconds(lambda: _forward(model, long, 1), _CPU),
        )
        for _ in range(3 if case.lora else 7)
    ]
    took, forward = map(statistics.median, zip(*pairs, strict=True))
    figures = {"score_passes": took / forward, "first_score_passes": first / forward}
    figures |= {"forward_seconds": forward, "score_extra_memory": peak_memory(_CPU) - plain}

    familiar = score(posterior, **_encoded(tokenizer, reviews[: case.scored]))
    wrong = (familiar.log_prob.exp() < familiar.max_prob * 0.9999)[familiar.mask]
    auroc = {
        "wrong tokens": {
            name: roc_auc_score(wrong, sign * getattr(familiar, name)[familiar.mask])
            for name, sign in SIGNS.items()
        }
    }
    for kind, texts in _unfamiliar(reviews, case.scored).items():
        other = score(posterior, **_encoded(tokenizer, texts))
        labels = [0] * len(familiar.tokens) + [1] * len(texts)
        auroc[kind] = {
            name: roc_auc_score(labels, sign * torch.cat((familiar.mean(name), other.mean(name))))
            for name, sign in SIGNS.items()
        }
    yield figures | {"auroc": auroc}


def main(argv: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m bench study tokens", description=__doc__)
    parser.add_argument("data", type=Path, help="IMDB, as examples/imdb_gpt2.py reads it")
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--model", help="another model's name or folder, for a smoke test")
    parser.add_argument("--output", type=Path, help="a JSON file to add to; in bench/results")
    options = parser.parse_args(argv)
    if options.model and not options.output:
        parser.error("--model needs --output, so that it does not replace real results")
    output, isolator = options.output or RESULTS / "cpu-tokens.json", Isolator([__name__], math.inf)
    records = json.loads(output.read_text()) if output.exists() else {}
    splits = read_reviews(options.data, 0)
    train, test = ([text for text, _ in splits[name][:512]] for name in ("train", "test"))
    for name in options.cases:
        case = Case(options.model, CASES[name].lora, 8, 4) if options.model else CASES[name]
        record = case._asdict()
        with tempfile.TemporaryDirectory() as folder:
            for job, texts in (fit_job, train), (score_job, test):
                outcome = isolator.run(job, case, texts, Path(folder, "posterior"), limit=_LIMIT)
                if outcome.status != OK:
                    raise SystemExit(f"{name}: {outcome.status}: {outcome.reason}")
                record |= outcome.values[0]
        print(name, json.dumps(record, indent=1), flush=True)
        environment = isolator.run(collect_environment, _CPU, limit=120).values[0]
        records[name] = record | {"environment": environment}
        output.write_text(json.dumps(records, indent=1) + "\n")
    return 0
