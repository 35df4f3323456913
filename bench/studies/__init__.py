"""Separate experiments, which `python -m bench study NAME` runs."""

import argparse
import importlib

#: Each study's summary. Its module is named alike, or is in `paper`, and has a `main(argv)`.
STUDIES = {
    "survey": "every public feature, beside the best plain way to get the same answer",
    "guard": "twelve classifiers: finding mistakes and unfamiliar inputs, beside the free scores",
    "sketch": "default fits and predictions of whole networks, in forward passes",
    "epochs": "ten epochs over GPT-2: on sketched rows, exactly, and by an expert's torch.func",
    "guard-cost": "building a guard and checking with it, in forward passes",
    "closeness": "time and memory against closeness to the exact posterior",
    "laplace": "a Categorical's posterior, beside laplace-torch's Kronecker one and the exact one",
    "descent": "SGD on sketched rows against the exact descent: variances and means",
    "intervals": "coverage without held-out data, beside laplace-torch",
    "tokens": "language models: the cost of a fit and a score, and what the scores find",
    "padding": "sentences of mixed length, against batches that are sorted and trimmed by hand",
    "molecules": "a force field at several sizes of batch, against jacrev for each molecule",
    "imdb": "a sentiment head on GPT-2: which scores find its mistakes",
    "updating": "adding one point, against a refit",
    "optimisation": "Bayesian optimisation, beside random search and a Gaussian process",
    "host": "a GPU step's launches and host time, counted without a GPU",
    "scaling": "time and memory on ten times the data",
    "schedules": "a step under the planner's choice, and under each schedule alone",
    "precision": "how far bfloat16 moves the predictive variance",
    "ranks": "one rank against several",
    "kernels": "each C++ kernel against its PyTorch reference",
    "compat": "the drop-in against what LinearSampling does, and against fit",
    "stable": "fastlin.stable against Gaussian processes",
    "paper-uci": "the paper's Table 1: regression on eight UCI sets",
    "paper-images": "the paper's Table 4: MNIST and FashionMNIST",
    "paper-width": "the paper's LeNet and IMDB rows through the drop-in, with and without a width",
    "paper-projection": "Projection against tuned SGD, on the paper's LeNet",
    "paper-pictures": "the paper's toy problems",
}


def listing() -> str:
    """The studies and their summaries, for `--help`."""
    return "\n".join(["studies:", *(f"  {name:<18}{text}" for name, text in STUDIES.items())])


def main(argv: list[str]) -> int:
    """Runs the study that `argv[0]` names. Only it is imported, since some need extra packages."""
    parser = argparse.ArgumentParser(
        prog="python -m bench study",
        usage="%(prog)s NAME [options]",
        description="Run one study. NAME --help lists its options.",
        epilog=listing(),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("name", choices=STUDIES, metavar="NAME", help="one of the studies below")
    name = parser.parse_args(argv[:1]).name
    module = name.replace("paper-", "paper.").replace("-", "_")
    return importlib.import_module(f".{module}", __name__).main(argv[1:]) or 0
