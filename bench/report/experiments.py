"""The tables of experiments.md, each from the contents of its results files."""

from statistics import fmean, median, stdev

from ..studies.paper import published
from .cells import markdown, ratio, rounded
from .studies import TUNED, Results

_PARAMS = {"all": "all", "last_layer": "last layer"}


def intervals(results: Results) -> str:
    sets = results["sets"]
    rows = [["method", "mean coverage", "worst network", "extrapolating", "seconds"]]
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
    sizes = ["problem", "fewest rows", "most rows"]
    rows = [[*sizes, "`params`", "least coverage", "greatest coverage", "worst RMSE ratio"]]
    for name, found in results["sets"].items():
        if counts := found["setup"].get("rows"):
            problem = name, f"{counts[0]:,}", f"{counts[-1]:,}"
            for method, own in found["methods"].items():
                covered = [row["coverage"] for row in own["networks"]]
                figures = min(covered), max(covered), max(r["rmse_ratio"] for r in own["networks"])
                params = _PARAMS["last_layer" if "last layer" in method else "all"]
                rows.append([*problem, params, *(f"{figure:.2f}" for figure in figures)])
                problem = "", "", ""
    return markdown(rows)


def uci(results: Results) -> str:
    """Mean NLLs, over all the parameters and for the last layer."""

    def nll(methods: Results, method: str) -> str:
        rows = methods.get(method, {}).get("splits")
        return f"{fmean(row['nll'] for row in rows):.3f}" if rows else "-"

    rows = [["set", "`params`", "published", "paper's settings", "defaults"]]
    for name, theirs in published.UCI.items():
        if methods := results["sets"].get(name, {}).get("methods"):
            for params, figures in theirs.items():
                ours = (nll(methods, f"{settings}:{params}") for settings in ("paper", "defaults"))
                rows.append([name * (params == "all"), _PARAMS[params], f"{figures[2]:.3f}", *ours])
    return markdown(rows)


def images(*files: Results) -> str:
    """VARROC-ID and VARROC-OOD of each method, on each network and set."""
    jobs = [(name, found) for results in files for name, found in results["sets"].items()]
    titles = {
        "published": "published, all weights",
        "paper:all": "paper's settings, all weights",
        "defaults:all": "defaults, all weights",
        "paper:last_layer": "paper's settings, last layer",
        "defaults:last_layer": "defaults, last layer",
        "laplace": "laplace-torch, last layer",
        "softmax": "greatest softmax",
    }
    networks = {"lenet": "LeNet", "resnet9": "ResNet-9"}
    sets = {"mnist": "MNIST", "fashion_mnist": "FashionMNIST"}
    rows = [["network and set", "method", "VARROC-ID", "VARROC-OOD"]]
    for name, found in jobs:
        network = found["setup"]["network"]
        theirs = dict(zip(published.SCORES, published.IMAGES[network, name]["all"], strict=True))
        methods, job = (
            found["methods"] | {"published": theirs},
            f"{networks[network]}, {sets[name]}",
        )
        for method in filter(methods.__contains__, titles):
            scores = (f"{methods[method][key]:.3f}" for key in ("varroc_id", "varroc_ood"))
            rows.append([job * (method == "published"), titles[method], *scores])
    seeds = [
        row
        for _, found in jobs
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
    """Each descent's scores, with the deviation of each over the sketched descent's sample sets."""
    titles = {"lenet": "LeNet, {train:,} images", "imdb": "GPT-2, {train:,} reviews"}
    rows = [["job", "figure", "exact", "sketched", "its deviation"]]
    for name, found in results["sets"].items():
        (_, exact), (_, sketched) = sorted(found["methods"].items())
        level = exact["sets"][0]["median_logit_variance"]
        rows.append(
            [titles[name].format(**found["setup"]), "width", "-", f"{sketched['width']:,}", ""]
        )
        for title, key, unit in (
            ("VARROC-ID", "varroc_id", 1),
            ("VARROC-OOD", "varroc_ood", 1),
            ("relative variance", "median_logit_variance", level),
        ):
            if key in exact["sets"][0]:
                values = [each[key] / unit for each in sketched["sets"]]
                figures = exact["sets"][0][key] / unit, fmean(values), stdev(values)
                rows.append(["", title, *(f"{figure:.3f}" for figure in figures)])
        times = exact["cpu_seconds"], sketched["cpu_seconds"]
        rows.append(["", "seconds", *map(rounded, times), ""])
        rows.append(["", "speed-up", "-", ratio(times[0] / times[1]), ""])
    return markdown(rows)


def projection(results: Results) -> str:
    rows = [["batch", "`memory`", "`SGD`, seconds", "`Projection`, seconds", "speed-up"]]
    for name, row in results["sets"]["fashion_mnist"]["methods"].items():
        if times := row.get("seconds"):
            sides = times["sgd"], times["projection"]
            job = name.removeprefix("batch ").split(", ")
            rows.append([*job, *map(rounded, sides), ratio(1 / times["ratio"])])
    return markdown(rows)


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
            rows.append([TUNED[name], f"`{score}`", *figures])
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
