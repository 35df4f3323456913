"""Language models: what a fit and a score cost, and what each score finds.

The fit is on IMDB reviews, and all is at the defaults. LoRA's adapters have rank 8, and are small
and random. Its texts are fewer and shorter, since each draw costs a pass. Other kinds of text are
set against held-out reviews by their mean score. log_prob and variance see the true token, so they
are no fair rivals at finding wrong ones. Costs are in processor time.
"""

import argparse
import json
import math
import random
import statistics
import sysconfig
import tempfile
import time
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
from ..harness.measure import peak_memory, prepare

#: Seconds for one job, and the texts on which a plain pass is timed.
_LIMIT, _TIMED = 1800, 8
_CPU = torch.device("cpu")
#: Each score, with the sign that makes it larger for doubt.
SIGNS = {"max_prob": -1, "entropy": 1, "mutual_information": 1, "log_prob": -1, "variance": 1}
SIGNS |= {"novelty": 1}


class Case(NamedTuple):
    model: str
    lora: bool
    #: Reviews in the fit, texts of each kind that are scored, and the most tokens in any.
    fitted: int
    scored: int
    tokens: int


CASES = {
    "head": Case("distilbert/distilgpt2", False, 256, 48, 128),
    "lora": Case("HuggingFaceTB/SmolLM2-135M-Instruct", True, 128, 16, 48),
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


def _encoded(tokenizer: Any, texts: list[str], tokens: int) -> dict[str, torch.Tensor]:
    settings = {"padding": True, "truncation": True, "max_length": tokens, "return_tensors": "pt"}
    return dict(tokenizer(texts, **settings))


@torch.no_grad()
def _pass_seconds(model: Any, data: dict[str, torch.Tensor]) -> float:
    """The time of a plain pass over `data`, from its first texts at the better batch size."""
    texts, times = len(data["input_ids"]), []
    for size in 4, 8:
        took = -time.process_time()
        for start in range(0, min(texts, _TIMED), size):
            model(**{name: value[start : start + size] for name, value in data.items()})
        times.append(took + time.process_time())
    return min(times) * max(1, texts / _TIMED)


def fit_job(case: Case, reviews: list[str], path: Path) -> Iterator[dict[str, Any]]:
    """Times a process's first fit, set-up included, between plain passes over some of the data."""
    model, tokenizer = _load(case)
    data = _encoded(tokenizer, reviews[: case.fitted], case.tokens)
    params = "trainable" if case.lora else None
    before, took = _pass_seconds(model, data), -time.process_time()
    posterior = fastlin.fit(model, data, "classification", params=params, progress=False)
    took += time.process_time()
    figures = {
        "fit_seconds": took,
        "fit_peak_memory": peak_memory(_CPU),
        "plan": posterior.explain(),
    }
    posterior.save(path)
    figures |= {
        "fitted_tokens": int(data["attention_mask"].sum()),
        "file_bytes": path.stat().st_size,
    }
    yield figures | {"fit_passes": took / statistics.fmean((before, _pass_seconds(model, data)))}


def _kinds(reviews: list[str], count: int) -> dict[str, list[str]]:
    """Texts of each kind: reviews, Python's manual and source, and reviews with shuffled words."""
    chance, library = random.Random(0), Path(sysconfig.get_path("stdlib"))
    sources = (path.read_text("utf-8") for path in sorted(library.glob("*.py")))
    kinds = {
        "familiar": reviews[:-count],
        "manual": [" ".join(text.split()) for text in topics.values() if len(text) > 900],
        "code": [text[len(text) // 2 :][:2000] for text in sources if len(text) > 8000],
        "shuffled": [" ".join(chance.sample(w := text.split(), len(w))) for text in reviews],
    }
    return {kind: texts[-count:] for kind, texts in kinds.items()}


def score_job(case: Case, reviews: list[str], path: Path) -> Iterator[dict[str, Any]]:
    """Scores each kind of text, beside a plain pass over it, and finds each score's AUROC."""
    model, tokenizer = _load(case)
    posterior, scores, passes = fastlin.load(path, model), {}, []
    for kind, texts in _kinds(reviews, case.scored).items():
        data = _encoded(tokenizer, texts, case.tokens)
        took = -time.process_time()
        scores[kind] = score(posterior, **data)
        passes.append((took + time.process_time()) / _pass_seconds(model, data))
    figures = {"score_passes": statistics.median(passes), "first_score_passes": passes[0]}

    familiar = scores.pop("familiar")
    wrong = (familiar.log_prob.exp() < familiar.max_prob * 0.9999)[familiar.mask]
    auroc = {
        "wrong tokens": {
            name: roc_auc_score(wrong, sign * getattr(familiar, name)[familiar.mask])
            for name, sign in SIGNS.items()
        }
    }
    for kind, other in scores.items():
        labels = [0] * len(familiar.tokens) + [1] * len(other.tokens)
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
        case = Case(options.model, CASES[name].lora, 8, 4, 16) if options.model else CASES[name]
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
