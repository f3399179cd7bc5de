"""The campaign's results as a Markdown table, and as a plot of perplexity against budget.

python -m benchmarks.summary [--plot docs/images/budget.svg]
"""

import argparse
import json
from collections import defaultdict
from statistics import mean

from benchmarks.campaign import RUNS
from cas.controller.plan import SHUTDOWN_SECONDS

PLOTTED = ("coordinate", "none", "paper", "random", "ray-tune", "stock 2e-3")


def results():
    """The seeds' results for each data, method and budget."""
    found = defaultdict(list)
    for run in RUNS:
        if run.file.exists():
            found[run.data, run.method, run.seconds].append(json.loads(run.file.read_text()))
    return dict(sorted(found.items()))


def perplexities(seeds, split):
    return [result[split]["word_perplexity"] for result in seeds if result.get(split)]


def cell(seeds, split):
    if not (values := perplexities(seeds, split)):
        return ""
    spread = f" ({min(values):.1f} to {max(values):.1f})" if values[1:] else ""
    partial = not seeds[0][split].get("complete", True)
    return f"{mean(values):.1f}{spread}" + partial * f" on {seeds[0][split]['words']:,} words"


def overhead(study):
    """The share of the spending that went to neither training nor evaluation.

    All that follows the last trial is the winner's scoring, but for an allowance for shutting down.
    """
    trials, spent = study["trials"], study["budget"]["spent_seconds"]
    finish = spent - max(trial["spent_seconds"] for trial in trials)
    working = sum(trial["train_seconds"] + trial["evaluation_seconds"] for trial in trials)
    return 1 - (working + max(0, finish - SHUTDOWN_SECONDS)) / spent


def print_table(found):
    print("| Data | Method | Minutes | Seeds | Validation | Test | Overhead |\n" + "|---" * 7 + "|")
    for (data, method, seconds), seeds in found.items():
        wasted = f"{mean(map(overhead, seeds)):.0%}" if "budget" in seeds[0] else ""
        row = (
            data,
            method,
            f"{seconds / 60:g}",
            len(seeds),
            cell(seeds, "valid"),
            cell(seeds, "test"),
            wasted,
        )
        print("|", " | ".join(map(str, row)), "|")


def plot(found, path):
    from matplotlib.figure import Figure

    figure = Figure(figsize=(6.5, 4), layout="constrained")
    axes = figure.subplots()
    for method in PLOTTED:
        points = {
            seconds / 60: mean(perplexities(seeds, "valid"))
            for (*key, seconds), seeds in found.items()
            if key == ["ptb", method]
        }
        axes.plot(list(points), list(points.values()), marker="o", label=method)
    axes.set(xscale="log", yscale="log", title="bert-tiny on Penn Treebank, 2 CPU cores")
    axes.set(xlabel="Budget in minutes", ylabel="Validation word perplexity")
    axes.minorticks_off()
    axes.set_xticks(ticks := [1, 5, 10, 20], map(str, ticks))
    axes.set_yticks(ticks := [90, 110, 140, 180, 240, 320], map(str, ticks))
    axes.grid(alpha=0.3)
    axes.legend(frameon=False)
    figure.savefig(path, metadata={"Date": None, "Creator": None})


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--plot", metavar="FILE.svg")
    options = parser.parse_args()
    print_table(found := results())
    if options.plot:
        plot(found, options.plot)


if __name__ == "__main__":
    main()
