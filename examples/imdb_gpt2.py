"""Does GPT-2 know which film reviews it gets wrong?

Trains a sentiment head on a frozen, pretrained GPT-2, fits the last-layer and full-network
posteriors, and reports VARROC-ID: the chance that a wrong prediction has a larger variance than a
right one, of its softmax or of its logits. The data is a CSV file, gzipped or not, with the columns
text, label (0 or 1) and split (train or test). Nothing is chosen on the test reviews.
"""

import argparse
import csv
import gzip
import json
import random
import resource
import sys
import time
from pathlib import Path
from typing import Any

import torch
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import roc_auc_score
from sklearn.model_selection import GridSearchCV
from torch import Tensor
from tqdm import tqdm
from transformers import AutoTokenizer, GPT2ForSequenceClassification

import fastlin

Review = tuple[str, int]
Batch = dict[str, Tensor]
FOLDS = 5


def read_reviews(path: Path, seed: int) -> dict[str, list[Review]]:
    """Each split's reviews, shuffled. Raises ValueError for a file of the wrong form."""
    splits: dict[str, list[Review]] = {"train": [], "test": []}
    opener: Any = gzip.open if path.suffix == ".gz" else open
    with opener(path, "rt", encoding="utf-8-sig", newline="") as file:
        rows = csv.DictReader(file, restval="")
        if absent := {"text", "label", "split"} - set(rows.fieldnames or ()):
            raise ValueError(f"it has no column named {' or '.join(sorted(absent))}")
        for row in rows:
            text = row["text"].replace("<br />", " ").strip()
            if not text or row["label"] not in ("0", "1") or row["split"] not in splits:
                raise ValueError(
                    f"line {rows.line_num} needs a text, a label of 0 or 1, "
                    "and a split of train or test"
                )
            splits[row["split"]].append((text, int(row["label"])))
    for reviews in splits.values():
        random.Random(seed).shuffle(reviews)
    return splits


def load(name: str) -> tuple[Any, Any]:
    """A pretrained GPT-2 with an untrained head, and its tokenizer."""
    model = GPT2ForSequenceClassification.from_pretrained(name, num_labels=2)
    # A review's verdict tends to come last, so the start is what gets cut.
    tokenizer = AutoTokenizer.from_pretrained(name, padding_side="left", truncation_side="left")
    tokenizer.pad_token = tokenizer.eos_token
    model.config.pad_token_id = tokenizer.eos_token_id
    return model.eval(), tokenizer


def encode(reviews: list[Review], tokenizer: Any, options: argparse.Namespace) -> list[Batch]:
    """Batches padded on the left. Positions count real tokens, so padding changes no output."""
    batches = []
    for start in range(0, len(reviews), options.batch_size):
        texts = [text for text, _ in reviews[start : start + options.batch_size]]
        tokens = tokenizer(
            texts, padding=True, truncation=True, max_length=options.tokens, return_tensors="pt"
        ).to(options.device)
        ids, mask = tokens["input_ids"], tokens["attention_mask"]
        positions = (mask.cumsum(1) - 1).clamp(min=0)
        batches.append({"input_ids": ids, "attention_mask": mask, "position_ids": positions})
    return batches


@torch.no_grad()
def train_head(model: Any, batches: list[Batch], labels: Tensor) -> float:
    """Logistic regression on the last token's features. Returns its cross-validated accuracy."""
    passes = tqdm(batches, "features for the head", leave=False, disable=None)
    features = torch.cat([model.transformer(**b).last_hidden_state[:, -1].cpu() for b in passes])
    features = features.double()
    mean, scale = features.mean(0), features.std(0).clamp(min=1e-6)
    search = GridSearchCV(
        LogisticRegression(max_iter=1000),
        {"C": [0.001, 0.003, 0.01, 0.03, 0.1, 0.3, 1]},
        scoring={"loss": "neg_log_loss", "accuracy": "accuracy"},
        refit="loss",
        cv=FOLDS,
    ).fit(((features - mean) / scale).numpy(), labels.numpy())
    weight = torch.tensor(search.best_estimator_.coef_[0]) / scale
    bias = float(search.best_estimator_.intercept_[0]) - weight @ mean
    halves = torch.tensor([-0.5, 0.5])
    model.score = torch.nn.Linear(len(weight), 2, device=model.device)  # GPT-2's own has no bias
    model.score.weight.copy_(halves[:, None] * weight)
    model.score.bias.copy_(halves * bias)
    return float(search.cv_results_["mean_test_accuracy"][search.best_index_])


def clock(device: torch.device) -> float:
    if device.type == "cuda":
        torch.cuda.synchronize(device)
    return time.perf_counter()


def peak_memory(device: torch.device) -> int:
    """The most bytes held so far: resident on the CPU, allocated on CUDA."""
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device)
    unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit


def fit_and_predict(
    model: Any, params: str, train: list[Batch], test: list[Batch], options: argparse.Namespace
) -> tuple[fastlin.Prediction, dict[str, Any]]:
    """The posterior at the test reviews, and what it cost."""
    start = clock(model.device)
    posterior = fastlin.fit(
        model, train, "classification", params=params, samples=options.samples, seed=options.seed
    )
    fitted = clock(model.device)
    prediction = posterior.predict(test)
    cost = {
        "fit_seconds": fitted - start,
        "predict_seconds": clock(model.device) - fitted,
        "peak_memory": peak_memory(model.device),
        "explanation": posterior.explain(),
    }
    return prediction, cost


def score(logits: Tensor, prediction: fastlin.Prediction, labels: Tensor) -> dict[str, Any]:
    """Accuracy, and how well each variance and plain confidence rank the mistakes."""
    of_softmax, of_logits = prediction.softmax_variance.cpu(), prediction.variance.cpu()
    confidence, predicted = logits.double().softmax(1).max(1)
    wrong = predicted != labels
    defined = bool(wrong.any() and not wrong.all())
    doubts = {
        "varroc_id": of_softmax.gather(1, predicted[:, None])[:, 0],
        "logit_varroc_id": of_logits.mean(1),
        "max_softmax_auroc": -confidence,
    }
    ranks = {k: float(roc_auc_score(wrong, v)) if defined else None for k, v in doubts.items()}
    return {"test": len(labels), "accuracy": 1 - wrong.double().mean().item(), **ranks}


def show(rows: list[dict[str, Any]]) -> None:
    print(
        "posterior      train   test  accuracy  VARROC-ID  by logits  max softmax"
        "      fit  predict     peak"
    )
    for row in rows:
        ranks = (row["varroc_id"], row["logit_varroc_id"], row["max_softmax_auroc"])
        ours, by_logits, plain = ("n/a" if rank is None else f"{rank:.3f}" for rank in ranks)
        print(
            f"{row['posterior']:13}{row['train']:7}{row['test']:7}{row['accuracy']:10.1%}"
            f"{ours:>11}{by_logits:>11}{plain:>13}"
            f"{row['fit_seconds']:7.0f} s{row['predict_seconds']:7.0f} s"
            f"{row['peak_memory'] / 1e9:6.1f} GB"
        )


def positive(text: str) -> int:
    if not text.isdigit() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a positive whole number")
    return int(text)


def arguments() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter
    )
    add = parser.add_argument
    add("data", type=Path, help="the reviews, such as imdb.csv.gz")
    add("--model", default="openai-community/gpt2", help="a GPT-2 on the Hub or in a folder")
    add("--train", type=positive, default=1000, help="reviews for the head and the last layer")
    add("--test", type=positive, default=1000, help="test reviews for the last layer")
    add("--full-train", type=positive, default=256, help="of those, for the full network")
    add("--full-test", type=positive, default=256, help="of those, for the full network")
    add("--tokens", type=positive, default=128, help="kept from the end of each review")
    add("--samples", type=positive, default=10, help="drawn from each posterior")
    add("--batch-size", type=positive, default=4, help="reviews in a step")
    add("--seed", type=int, default=0, help="chooses the reviews and the random draws")
    add("--device", default="cuda" if torch.cuda.is_available() else "cpu", help="where to run")
    add("--json", type=Path, help="also write the results to this file")
    return parser


def choose_reviews(
    parser: argparse.ArgumentParser, options: argparse.Namespace
) -> tuple[list[Review], list[Review]]:
    """The training and test reviews, or an exit that says what is wrong with the request."""
    try:
        splits = read_reviews(options.data, options.seed)
    except (OSError, EOFError, ValueError, csv.Error) as error:
        parser.error(f"cannot read {options.data}: {getattr(error, 'strerror', None) or error}")
    for split, reviews in splits.items():
        if (wanted := getattr(options, split)) > len(reviews):
            parser.error(f"--{split} is {wanted}, but the file has {len(reviews)} {split} reviews")
        splits[split] = reviews[:wanted]
    positives = sum(label for _, label in splits["train"])
    if min(positives, options.train - positives) < FOLDS:
        parser.error(f"the head needs {FOLDS} training reviews of each label: raise --train")
    return splits["train"], splits["test"]


def main(argv: list[str] | None = None) -> None:
    parser = arguments()
    options = parser.parse_args(argv)
    if options.samples < 2:
        parser.error("a variance needs --samples of at least 2")
    if options.json and not options.json.parent.is_dir():
        parser.error(f"there is no folder {options.json.parent} for the results")
    train, test = choose_reviews(parser, options)
    try:
        model, tokenizer = load(options.model)
    except (OSError, ValueError) as error:
        parser.error(f"cannot load the model {options.model}: {error}")
    if options.tokens > model.config.n_positions:
        parser.error(f"--tokens is over the model's limit of {model.config.n_positions}")
    model.to(options.device)

    train_labels, labels = (torch.tensor([label for _, label in part]) for part in (train, test))
    train_batches, test_batches = (encode(part, tokenizer, options) for part in (train, test))
    start = clock(model.device)
    accuracy = train_head(model, train_batches, train_labels)
    head = {"cross_validated_accuracy": accuracy, "seconds": clock(model.device) - start}
    print(f"Head trained in {head['seconds']:.0f} s; cross-validated accuracy {accuracy:.1%}.")

    # Peak memory never falls, so the posteriors run from the least demanding to the most.
    few_train, few_test = train[: options.full_train], test[: options.full_test]
    few = encode(few_train, tokenizer, options), encode(few_test, tokenizer, options)
    runs = [
        ("last layer", "last_layer", len(train), (train_batches, test_batches)),
        ("last layer", "last_layer", len(few_train), few),
        ("full network", "all", len(few_train), few),
    ]
    settings = {k: v for k, v in vars(options).items() if not isinstance(v, Path)}
    settings["threads"] = torch.get_num_threads()
    rows: list[dict[str, Any]] = []
    for name, params, size, batches in runs:
        prediction, cost = fit_and_predict(model, params, *batches, options)
        logits = prediction.output.cpu()
        quality = score(logits, prediction, labels[: len(logits)])
        rows.append({"posterior": name, "train": size, **quality, **cost})
        if options.json:
            results = {"settings": settings, "head": head, "posteriors": rows}
            options.json.write_text(json.dumps(results, indent=1) + "\n")
    show(rows)


if __name__ == "__main__":
    main()
