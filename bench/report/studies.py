"""The studies' tables in benchmarks.md, each from the contents of one results file."""

from collections.abc import Iterator
from typing import Any

from .cells import duration, listed, markdown, ratio, rounded

Results = dict[str, Any]
TUNED = {"head": "head", "lora": "LoRA"}


def sketch(results: Results) -> str:
    rows = [["job", "fit, seconds", "fit, in passes", "peak GB", "prediction, in passes"]]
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
    rows = [["network", "epochs", '`"auto"` width', "rank correlation", "median ratio"]]
    cells = {"epochs": "d", "width": ",d", "rank_correlation": ".3f", "median_ratio": ".2f"}
    for record in results.values():
        own = [row for row in record["rows"] if row["auto"]]
        for row in own:
            figures = (format(row[key], spec) for key, spec in cells.items())
            rows.append([record["title"] if row is own[0] else "", *figures])
    every = [row for record in results.values() for row in record["rows"]]
    narrow = [row for row in every if not row["auto"]]
    ratios = [row["median_ratio"] for row in narrow]
    error = max(row["mean_error"] for row in every if row["auto"])
    return (
        f"{markdown(rows)}\n\nThe two descents' means differ by at most {error:.2f} standard "
        f"deviations, in root mean square. With the width held at {narrow[0]['width']:,}, the "
        f"median ratios run from {min(ratios):.2f} to {max(ratios):.2f}."
    )


def host(results: Results) -> str:
    rows = [["step", "method", "launches", "host time, ms", "in forward passes"]]
    for row in results["rows"]:
        times = 1e3 * row["host_seconds"], row["host_seconds"] / row["forward_seconds"]
        job = row["job"] if row["side"] == "fastlin" else ""
        rows.append([job, row["side"], f"{row['launches']:,}", *map(rounded, times)])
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
        rows.append([f"{record['model'].split('/')[-1]}, {TUNED[name]}", *map(rounded, figures)])
    return markdown(rows)


def compat(results: Results) -> str:
    def cells(record: Results, call: str, *sizes: int) -> list[str]:
        usual, ours = record[call]["usual"], record[call]["compat"]
        times = duration(usual), duration(ours), ratio(usual / ours)
        return [record["title"], f'`"{record["glm_type"]}"`', *(f"{n:,}" for n in sizes), *times]

    job, race = ["job", "`glm_type`"], ["usual torch.func", "drop-in", "speed-up"]
    train = [[*job, "rows", "`bs`", "`S`", "`epochs`", *race, "`fit`"]]
    test, one = [[*job, "rows", "`bs`", *race]], [[*job, *race]]
    for record in results.values():
        sizes = record["rows"], *(record["settings"][key] for key in ("bs", "S", "epochs"))
        train.append([*cells(record, "train", *sizes), duration(record["train"]["fit"])])
        test.append(cells(record, "test", record["tested"], record["test_bs"]))
        one.append(cells(record, "eval"))
    return (
        f"Training, with `train`:\n\n{markdown(train)}\n\n"
        f"Predicting a data set, with `test`:\n\n{markdown(test)}\n\n"
        f"Predicting one input, with `eval`:\n\n{markdown(one)}"
    )


def precision(results: Results) -> str:
    def span(change: str) -> str:
        medians = [row["median"] for row in results["shifts"] if row["change"] == change]
        return f"{min(medians):.1%} to {max(medians):.1%}"

    most = max(row["largest"] for row in results["shifts"] if row["change"] == "bfloat16")
    return (
        f"Depending on the network, bfloat16 moves a typical variance by {span('bfloat16')}, "
        f"and no variance by more than {most:.0%}. For comparison, another seed moves a typical "
        f"variance by {span('another seed')}."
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


def updating(results: Results) -> str:
    times = "refit", "mean update", "worst update", "worst, as a share of the refit"
    rows = [["posterior", "points", "added", *times]]
    for form, record in results.items():
        if form != "environment":
            updates = record["update_seconds"]
            seconds = record["refit_seconds"], updates["mean"], updates["most"]
            sizes = f"{record['points']:,}", f"{record['added']:,}"
            rows.append([form, *sizes, *map(duration, seconds), f"{record['worst_share']:.1%}"])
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
