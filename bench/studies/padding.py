"""Time a last layer's fit and prediction on sentences of mixed length that were padded together.

The unit is the model's own pass, without gradients, over batches of 32 that were sorted by length
and trimmed by hand. It is timed before and after each job. The models have their stock sizes and
random weights. The lengths are log-normal, with a median of 22, and are cut at 128. A fit has its
defaults, and includes its set-up, trials and checks. A prediction is the posterior's first, and
reads `probs` and `variance`. The padded pass is timed on two batches, since all have one shape.
"""

import argparse
import statistics
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

import fastlin

from ..harness.isolation import OK
from ..harness.measure import prepare, seconds
from ..harness.recording import Recording, parse

Texts = dict[str, Tensor]


class Case(NamedTuple):
    title: str
    family: str
    head: str
    sentences: int
    sizes: dict[str, int]


_MINILM = {"hidden_size": 384, "num_hidden_layers": 6, "intermediate_size": 1536}
_TINY = {"hidden_size": 24, "num_hidden_layers": 1, "vocab_size": 100}
CASES = {
    "minilm": Case("MiniLM, 2,048 sentences", "bert", "Sequence", 2048, _MINILM),
    "tagger": Case("MiniLM as a tagger, 2,048 sentences", "bert", "Token", 2048, _MINILM),
    "distilbert": Case("DistilBERT, 768 sentences", "distilbert", "Sequence", 768, {}),
}
_MEDIAN, _SPREAD, _LONGEST, _BATCH = 22, 0.6, 128, 32


def sentences(count: int, words: int, device: torch.device) -> Texts:
    generator = torch.Generator().manual_seed(0)
    lengths = (_MEDIAN * (_SPREAD * torch.randn(count, 1, generator=generator)).exp()).round()
    lengths[lengths.argmax()] = _LONGEST
    mask = (torch.arange(_LONGEST) < lengths.clamp_min(3)).long()
    ids = torch.randint(1, words, mask.shape, generator=generator) * mask
    return {"input_ids": ids.to(device), "attention_mask": mask.to(device)}


def by_hand(texts: Texts) -> list[Texts]:
    lengths = texts["attention_mask"].sum(1)
    groups = lengths.argsort(descending=True).split(_BATCH)
    return [{key: t[at, : lengths[at].max()] for key, t in texts.items()} for at in groups]


def _model(case: Case, small: bool) -> nn.Module:
    import transformers

    torch.manual_seed(0)
    sizes = {"num_labels": 9 if case.head == "Token" else 2} | (_TINY if small else case.sizes)
    config = transformers.AutoConfig.for_model(case.family, **sizes)
    return getattr(transformers, f"AutoModelFor{case.head}Classification").from_config(config)


def padding_job(case: Case, device: torch.device, small: bool) -> Iterator[dict[str, Any]]:
    prepare(device)
    model: Any = _model(case, small).to(device).eval()
    texts = sentences(128 if small else case.sentences, model.config.vocab_size, device)
    batches, count, positions = by_hand(texts), len(texts["input_ids"]), list[int]()
    model.get_input_embeddings().register_forward_hook(
        lambda _, given, __: positions.append(given[0].numel())
    )
    posteriors: list[fastlin.Posterior] = []

    def plain(some: list[Texts]) -> float:
        with torch.no_grad():
            return seconds(lambda: [model(**batch).logits for batch in some], device)

    def fit() -> None:
        posteriors.append(fastlin.fit(model, texts, "classification", progress=False))

    def predict() -> None:
        prediction = posteriors[-1].predict(texts)
        if not (prediction.probs.isfinite().all() and prediction.variance.isfinite().all()):
            raise RuntimeError("the prediction is not finite")

    plain(batches[:2])
    passes, found = [plain(batches)], dict[str, Any]()
    fewest = sum(batch["input_ids"].numel() for batch in batches)
    jobs: dict[str, Callable[[], None]] = {"fit": fit, "predict": predict}
    for name, work in jobs.items():
        positions.clear()
        took = seconds(work, device)
        found |= {f"{name}_seconds": took, f"{name}_positions": sum(positions) / fewest}
        passes.append(plain(batches))
        found[name] = took / statistics.fmean(passes[-2:])
    padded = plain([{key: t[:_BATCH] for key, t in texts.items()}] * 2) * count / (2 * _BATCH)
    found |= {"padded": padded / statistics.fmean(passes), "pass_seconds": passes}
    yield found | {"plan": posteriors[-1].explain()}


def main(argv: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m bench study padding", description=__doc__)
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    options = parse(parser, argv)
    run = Recording("padding", options, [__name__])
    device, isolator, records = run.device, run.isolator, run.records
    for name in options.cases:
        outcome = isolator.run(padding_job, case := CASES[name], device, options.small, limit=900)
        if outcome.status != OK:
            print(f"{name}: {outcome.status}: {outcome.reason}")
            return 1
        facts = {"title": case.title, "small": options.small, "environment": run.environment}
        records[name] = record = outcome.values[0] | facts
        print(f"{case.title}: fit {record['fit']:.2f}, predict {record['predict']:.2f}", flush=True)
        run.save()
    return 0
