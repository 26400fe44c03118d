"""Draw Mirada's ratio to the fastest peer on every row of a benchmark's JSON file."""

import argparse
import json
from pathlib import Path
from statistics import median
from typing import Any

import matplotlib
from matplotlib.figure import Figure

COLOURS = {"float32": "#0072b2", "int8": "#e69f00"}


def draw(run: dict[str, Any]) -> Figure:
    results = run["results"]
    titles = list(dict.fromkeys(each["title"] for each in results))
    precisions = list(dict.fromkeys(each["precision"] for each in results))
    figure = Figure(figsize=(9, 1.3 + 0.3 * len(results)), layout="constrained")
    axes, height = figure.subplots(), 0.8 / len(precisions)
    bars = {}
    for result in results:
        precision, ratios = result["precision"], result["ratios"]
        place = titles.index(result["title"]) + (precisions.index(precision) + 0.5) * height - 0.4
        label = "unavailable"
        if ratios:
            bars[precision] = axes.barh(place, median(ratios), 0.9 * height, color=COLOURS[precision])
            axes.hlines(place, min(ratios), max(ratios), color="black", linewidth=1)
            label = f"{median(ratios):.2f}× {result['fastest_peer']}"
        axes.annotate(label, (max(ratios, default=0), place), (4, 0), textcoords="offset points", va="center", size=8)

    axes.axvline(1, color="grey", linestyle="--", linewidth=1)
    axes.set_xlim(0, 1.3 * max([1, *(ratio for each in results for ratio in each["ratios"])]))
    axes.set_ylim(len(titles) - 0.5, -0.5)
    axes.set_yticks(range(len(titles)), titles)
    axes.set_xlabel(
        f"Mirada's speed over the fastest peer's, median and range ({run['processor']}; threads: {run['threads']})"
    )
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(bars.values(), bars.keys(), loc="outside upper right", ncols=2, frameon=False)
    return figure


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.chart", description=__doc__)
    parser.add_argument("results", type=Path)
    parser.add_argument("out", type=Path, help="an .svg or .png file")
    asked = parser.parse_args()
    # The same results give the same file, so a committed chart changes only when they do.
    with matplotlib.rc_context({"svg.hashsalt": "mirada", "svg.fonttype": "none"}):
        draw(json.loads(asked.results.read_text())).savefig(asked.out, metadata={"Date": None})


if __name__ == "__main__":
    main()
