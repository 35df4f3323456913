"""The studies' headline figures, each from the contents of one results file."""

from collections.abc import Iterator
from statistics import fmean, median, stdev
from typing import Any

from ..studies.paper import published
from .cells import duration, listed, markdown, ratio, rounded

Results = dict[str, Any]
_TUNED = {"head": "head", "lora": "LoRA"}


def sketch(results: Results) -> str:
    rows = [["job", "seconds", "passes", "GB", "prediction, in passes"]]
    for record in results.values():
        figures = record["fit_seconds"], record["fit_passes"], record["fit_peak_memory"] / 1e9
        predicting = rounded(record["predict_passes"]) if "predicted" in record else "-"
        rows.append([record["title"], *map(rounded, figures), predicting])
    return markdown(rows)


def epochs(results: Results) -> str:
    """The sketched job beside the exact ones, which are extrapolated from a few steps."""
    ours, exact = results["sketched"], results["exact"]["sides"]
    jobs = [(f"`SGD`, width {ours['width']:,}", "sketched", ours["fit_seconds"], ours)]
    for title, side in ("`SGD`", "fastlin"), ("expert's torch.func", "expert"):
        jobs.append((title, "exact", exact[side]["job_seconds"], exact[side]))
    rows = [["job", "computation", "seconds", "speed-up", "GB"]]
    for title, kind, seconds, record in jobs:
        took = "~" * record.get("extrapolated", False) + rounded(seconds)
        gain = "-" if record is exact["expert"] else "~" + ratio(jobs[-1][2] / seconds)
        rows.append([title, kind, took, gain, rounded(record["peak_memory"] / 1e9)])
    return (
        f"{markdown(rows)}\n\nThe sketched fit takes {rounded(ours['fit_passes'])} forward passes, "
        f"and its prediction {rounded(ours['predict_passes'])}. Its file has "
        f"{rounded(ours['file_bytes'] / 1e6)} MB."
    )


def guard_cost(results: Results) -> str:
    rows = [["model and data", "`params`", "building", "`check`"]]
    for record in results.values():
        for params, own in record["params"].items():
            figures = own["build_passes"], own["check_passes"]
            rows.append([record["title"], f'`"{params}"`', *map(rounded, figures)])
    return markdown(rows)


def laplace(results: Results) -> str:
    header = "model", "method", "seconds", "MB", "`prior_std`", "NLL", "variance error", "gap error"
    rows = [list(header)]
    for found in results["sets"].values():
        setup, methods = found["setup"], dict(found["methods"])
        title, exact = (
            f"{setup['title']}, {setup['params'].replace('_', ' ')}",
            methods.pop("exact"),
        )
        floor = rounded(exact["forward_seconds"])
        rows.append([title, "the network", floor, "", "", f"{exact['network_nll']:.3f}", "", ""])
        rows.append(
            ["", "exact", "", "", rounded(exact["prior_std"]), f"{exact['nll']:.3f}", "", ""]
        )
        for method, own in methods.items():
            figures = own["seconds"], own["peak_memory"] / 1e6, own["prior_std"]
            errors = (f"{own[kind]['error']:.0%}" for kind in ("variances", "gaps"))
            rows.append(["", method, *map(rounded, figures), f"{own['nll']:.3f}", *errors])
    return markdown(rows)


def padding(results: Results) -> str:
    rows = [["model and data", "the model, padded", "fit", "`predict`", "positions in a fit"]]
    for record in results.values():
        figures = (record[name] for name in ("padded", "fit", "predict", "fit_positions"))
        rows.append([record["title"], *map(rounded, figures)])
    return markdown(rows)


def molecules(results: Results) -> str:
    rows = [["model", "parameters", "molecules", "in a batch", "fit", "`predict`", "plain torch"]]
    for record in results.values():
        sizes = f"{record['parameters']:,}", str(record["molecules"])
        for one in record["sizes"]:
            times = one["fit_seconds"], one["predict_seconds"], min(record["plain"].values())
            figures = (rounded(seconds / one["pass_seconds"]) for seconds in times)
            rows.append([record["title"], *sizes, str(one["batch"]), *figures])
    return markdown(rows)


def closeness(results: Results) -> str:
    """The default, and the closest setting of each other method."""
    default, best = results["methods"][0], {}
    for row in sorted(results["methods"], key=lambda row: row["factor"]):
        best.setdefault(row["family"], row)
    rows = [["method", "rank correlation", "median ratio", "seconds"]]
    for row in (best | {default["family"]: default}).values():
        title = ", ".join(filter(None, (row["family"], row["setting"])))
        figures = rounded(row["median_ratio"]), rounded(row["seconds"])
        rows.append([title, f"{row['rank_correlation']:.3f}", *figures])
    return markdown(rows)


def descent(results: Results) -> str:
    rows = [["network", '`"auto"` width', "rank correlation", "median ratio"]]
    cells = {"width": "d", "rank_correlation": ".3f", "median_ratio": ".2f"}
    for record in results.values():
        own = [row for row in record["rows"] if row["auto"]]
        figures = (", ".join(format(row[key], spec) for row in own) for key, spec in cells.items())
        rows.append([record["title"], *figures])
    every = [row for record in results.values() for row in record["rows"]]
    narrow = [row for row in every if not row["auto"]]
    ratios = [row["median_ratio"] for row in narrow]
    error = max(row["mean_error"] for row in every if row["auto"])
    return (
        f"{markdown(rows)}\n\nMeans differ by at most {error:.2f} standard deviations, in root "
        f"mean square. At width {narrow[0]['width']:,} the ratios are {min(ratios):.2f} to "
        f"{max(ratios):.2f}."
    )


def host(results: Results) -> str:
    """Each cell has fastlin's figure, then each rival's."""
    rows = [["step", "launches", "host, ms", "forward pass, ms"]]
    for job in dict.fromkeys(row["job"] for row in results["rows"]):
        sides = [row for row in results["rows"] if row["job"] == job]
        launches = ", ".join(str(side["launches"]) for side in sides)
        times = ", ".join(rounded(1e3 * side["host_seconds"]) for side in sides)
        rows.append([job, launches, times, rounded(1e3 * sides[0]["forward_seconds"])])
    return markdown(rows)


def imdb(results: Results) -> str:
    rows = [["posterior", "reviews", "VARROC-ID", "softmax", "fit, seconds"]]
    # The example fits the last layer twice, which is one job if both have the same reviews.
    for row in {(row["posterior"], row["train"]): row for row in results["posteriors"]}.values():
        scores = (f"{row[key]:.3f}" for key in ("varroc_id", "max_softmax_auroc"))
        rows.append([row["posterior"], f"{row['train']:,}", *scores, rounded(row["fit_seconds"])])
    return markdown(rows)


def token_costs(results: Results) -> str:
    rows = [["model", "fit", "`score`", "GB"]]
    for name, record in results.items():
        figures = record["fit_passes"], record["score_passes"], record["fit_peak_memory"] / 1e9
        rows.append([f"{record['model'].split('/')[-1]}, {_TUNED[name]}", *map(rounded, figures)])
    return markdown(rows)


def compat(results: Results) -> str:
    cases = results["cases"].values()
    ratios = [case["ratio"] for case in cases]
    text = f"`train` takes {min(ratios):.2f} to {max(ratios):.2f} times as long as `fit`."
    if verbose := [case["verbose_ratio"] for case in cases if "verbose_ratio" in case]:
        text += f" On a full batch, `verbose=True` multiplies that by at most {max(verbose):.1f}."
    return text


def precision(results: Results) -> str:
    def span(change: str) -> str:
        medians = [row["median"] for row in results["shifts"] if row["change"] == change]
        return f"{min(medians):.1%} to {max(medians):.1%}"

    most = max(row["largest"] for row in results["shifts"] if row["change"] == "bfloat16")
    return (
        f"bfloat16 moves the variance by a median of {span('bfloat16')}, and at most {most:.0%}. "
        f"Another seed moves it by {span('another seed')}."
    )


def scaling(results: Results) -> str:
    growths = [case["growth"] for case in results["cases"].values()]
    time, memory = (max(growth[key] for growth in growths) for key in ("seconds", "peak_memory"))
    return f"Ten times the data takes `SGD` {ratio(time)} the time and {ratio(memory)} the memory."


def ranks(results: Results) -> str:
    cases = results["cases"]
    return (
        f"With {results['ranks']} single-threaded ranks, ResNet-18's fit is "
        f"{ratio(cases['streamed']['speed_up'])} as fast as with one, and its last layer's "
        f"{ratio(cases['last-layer']['speed_up'])}."
    )


def prediction(results: Results) -> str:
    rows = [["job", "time", "compared with", "its time", "ratio"]]
    for job in results.values():
        ours, theirs = duration(job["seconds"]), duration(job["rival_seconds"])
        rows.append([job["title"], ours, job["against"], theirs, rounded(job["ratio"])])
    return markdown(rows)


def serving(results: Results) -> str:
    names = {"mlp": "9-150-200-150-1 MLP", "tiny-mlp": "8-64-64-1 MLP", "distilbert": "DistilBERT"}
    rows = [["model", "forward pass, ms", "`module()`, in passes", "`predict`, in passes"]]
    for key, record in results.items():
        figures = 1e3 * record["seconds"]["forward"], *record["passes"].values()
        rows.append([names[key], *map(rounded, figures)])
    return markdown(rows)


def updating(results: Results) -> str:
    last, whole = results["last layer"], results["default"]
    return (
        f"Adding a point to a regression on {whole['points']:,} takes "
        f"{duration(whole['update_seconds']['mean'])} on average and "
        f"{duration(whole['update_seconds']['most'])} at worst, against "
        f"{duration(whole['refit_seconds'])} to refit. For the last layer it is "
        f"{duration(last['update_seconds']['mean'])}, against {duration(last['refit_seconds'])}."
    )


def integrations(results: Results) -> str:
    def gain(case: str, side: str = "fastlin") -> str:
        return ratio(results["cases"][case][side]["speed_up"])

    product = "gauss-newton-transformer"
    return (
        f"laplace-torch's Jacobians of an MLP are {gain('jacobians-mlp-16')} as fast at batch 16, "
        f"and {gain('jacobians-mlp-256')} at 256. curvlinops' Gauss-Newton product on a "
        f"transformer is {gain(product)} as fast, or {gain(product, 'fastlin, cached')} cached."
    )


def intervals(results: Results) -> str:
    sets = results["sets"]
    rows = [["method", "random split", "worst network", "extrapolating", "seconds"]]
    for method in next(iter(sets.values()))["methods"]:
        random, beyond = (
            [
                network
                for name, found in sets.items()
                if name.endswith(kind)
                for network in found["methods"][method]["networks"]
            ]
            for kind in ("random", "extrapolating")
        )
        covered = [network["coverage"] for network in random]
        shares = fmean(covered), min(covered), fmean(network["coverage"] for network in beyond)
        seconds = fmean(network["cpu_seconds"] for network in random)
        rows.append([method, *(f"{share:.2f}" for share in shares), rounded(seconds)])
    return markdown(rows)


def awkward(results: Results) -> str:
    """For each awkward problem, the range of coverage over its sizes, and the worst RMSE ratio."""
    rows = [["problem", "rows", "coverage", "RMSE ratio", "last layer: coverage", "its RMSE ratio"]]
    for name, found in results["sets"].items():
        if sizes := found["setup"].get("rows"):
            rows.append([name, " to ".join(f"{n:,}" for n in sorted({sizes[0], sizes[-1]}))])
            for method in found["methods"].values():
                covered = sorted(f"{row['coverage']:.2f}" for row in method["networks"])
                ratio = max(row["rmse_ratio"] for row in method["networks"])
                rows[-1] += [" to ".join(sorted({covered[0], covered[-1]})), f"{ratio:.2f}"]
    return markdown(rows)


def uci(results: Results) -> str:
    """Mean NLLs, each over all the parameters and then for the last layer."""

    def nll(methods: Results, method: str) -> str:
        rows = methods.get(method, {}).get("splits")
        return f"{fmean(row['nll'] for row in rows):.3f}" if rows else "-"

    rows = [["set", "paper", "its settings", "defaults"]]
    for name, theirs in published.UCI.items():
        if methods := results["sets"].get(name, {}).get("methods"):
            ours = (
                ", ".join(nll(methods, f"{settings}:{params}") for params in theirs)
                for settings in ("paper", "defaults")
            )
            rows.append([name, ", ".join(f"{row[2]:.3f}" for row in theirs.values()), *ours])
    return markdown(rows)


def images(*files: Results) -> str:
    """VARROC-ID and VARROC-OOD, with a column for each network and set."""
    columns = [(name, found) for results in files for name, found in results["sets"].items()]
    titles = {
        "paper": "paper",
        "paper:all": "its settings",
        "defaults:all": "defaults",
        "paper:last_layer": "last layer: its settings",
        "defaults:last_layer": "last layer: defaults",
        "laplace": "last-layer Laplace",
        "softmax": "greatest softmax",
    }

    def cell(method: str, name: str, found: Results) -> str:
        if method == "paper":
            return "{:.3f}, {:.3f}".format(
                *published.IMAGES[found["setup"]["network"], name]["all"]
            )
        row = found["methods"].get(method)
        return "{varroc_id:.3f}, {varroc_ood:.3f}".format(**row) if row else "-"

    networks = {"lenet": "LeNet", "resnet9": "ResNet-9"}
    sets = {"mnist": "MNIST", "fashion_mnist": "FashionMNIST"}
    rows = [["method", *(f"{networks[f['setup']['network']]}, {sets[n]}" for n, f in columns)]]
    rows += [[title, *(cell(method, *c) for c in columns)] for method, title in titles.items()]
    seeds = [
        row
        for _, found in columns
        for method, row in found["methods"].items()
        if method.startswith("defaults:all") and found["setup"]["network"] == "lenet"
    ]
    softmax, logits = ([row[key] for row in seeds] for key in ("varroc_ood", "logit_ood"))
    return (
        f"{markdown(rows)}\n\nOver {len(seeds)} LeNets, the defaults' VARROC-OOD runs from "
        f"{min(softmax):.3f} to {max(softmax):.3f}. By the logits' `variance` it is at least "
        f"{min(logits):.3f}."
    )


def width(results: Results) -> str:
    """Each descent's scores. Over several sets of samples, they are a mean and a deviation."""

    def cell(sets: list[Results], key: str, form: str = ".3f", unit: float = 1) -> str:
        if not (values := [each[key] / unit for each in sets if key in each]):
            return "-"
        return f"{fmean(values):{form}}" + (f" ± {stdev(values):{form}}" if values[1:] else "")

    titles = {"lenet": "LeNet, {train:,} images", "imdb": "GPT-2, {train:,} reviews"}
    rows = [["job", "width", "VARROC-ID", "VARROC-OOD", "variance ratio", "seconds", "speed-up"]]
    for name, found in results["sets"].items():
        sides, level = found["methods"], "median_logit_variance"
        for _, row in sorted(sides.items()):
            scores = [cell(row["sets"], key) for key in ("varroc_id", "varroc_ood")]
            scores.append(cell(row["sets"], level, ".2f", sides["exact"]["sets"][0][level]))
            gain = ratio(sides["exact"]["cpu_seconds"] / row["cpu_seconds"])
            kind, gain = (f"{row['width']:,}", gain) if row.get("width") else ("exact", "-")
            title = titles[name].format(**found["setup"])
            rows.append([title, kind, *scores, rounded(row["cpu_seconds"]), gain])
    return markdown(rows)


def projection(results: Results) -> str:
    methods = results["sets"]["fashion_mnist"]["methods"]

    def span(memory: str) -> str:
        ratios = [row["seconds"]["ratio"] for name, row in methods.items() if memory in name]
        return f"{min(ratios):.2f} to {max(ratios):.2f}"

    return (
        f"`Projection` matches ten epochs of tuned `SGD` in {span('300MB')} of the time, or "
        f"{span('8GB')} where memory holds LeNet's Jacobian."
    )


def token_scores(results: Results) -> str:
    kinds = {
        "wrong tokens": "wrong tokens",
        "manual": "Python's manual",
        "code": "Python source",
        "shuffled": "shuffled reviews",
    }
    rows = [["posterior", "score", *kinds.values()]]
    for name, record in results.items():
        for score in "novelty", "mutual_information", "entropy":
            figures = (f"{record['auroc'][kind][score]:.2f}" for kind in kinds)
            rows.append([_TUNED[name], f"`{score}`", *figures])
    return markdown(rows)


def optimisation(results: Results) -> str:
    sets = results["sets"]
    rows = [["problem", *next(iter(sets.values()))["methods"]]]
    for name, found in sets.items():
        runs = (found["methods"][method]["regrets"] for method in rows[0][1:])
        rows.append([name, *(f"{median(run[-1] for run in own):.2g}" for own in runs)])
    return markdown(rows)


def stable(results: Results) -> str:
    methods = {"deep": "deep", "shallow": "shallow", "gp": "Gaussian process"}
    rows = [["problem", *methods.values()]]
    for design, own in results["designs"].items():
        rows.append([design, *(f"{own[m]['rmse']:.2f}" if m in own else "-" for m in methods)])
    return markdown(rows)


def machines(files: list[Results]) -> str:
    """The processors and versions of torch behind a page's results."""
    found = [machine for results in files for machine in values_of(results, "environment")]
    names = {machine["gpu"] or machine["cpu"] for machine in found}
    names = {name for name in names if not any(n.startswith(f"{name} with") for n in names)}
    versions = {machine["versions"]["torch"].partition("+")[0] for machine in found}
    return f"The hardware is {listed(sorted(names))}, under torch {listed(sorted(versions))}."


def values_of(results: Any, key: str) -> Iterator[Any]:
    """Every value under `key`, at any depth."""
    if isinstance(results, dict):
        yield from [results[key]] if key in results else ()
        results = list(results.values())
    for part in results if isinstance(results, list) else ():
        yield from values_of(part, key)
