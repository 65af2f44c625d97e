"""Draws docs/images/growth.svg from the table of growth in docs/benchmarks.md."""

import re
from pathlib import Path

import matplotlib.pyplot as plt

DOCS = Path(__file__).parents[1] / "docs"
_MIN_MILLISECONDS = 0.5  # shorter times are dominated by rounding error


def read_ratios():
    """Return the shapes and, per feature and shape, the time at 10x size divided by the time at the base size."""
    table = re.search(r"(?m)^\| Python, ms \|.*\n(?:\|.*\n)+", (DOCS / "benchmarks.md").read_text())[0]
    (_, *shapes), _, *rows = ([cell.strip(" `") for cell in line.split("|")[1:-1]] for line in table.splitlines())

    def parse_ratio(cell):
        base_ms, scaled_ms = (max(_MIN_MILLISECONDS, float(number.replace(",", ""))) for number in cell.split("→"))
        return scaled_ms / base_ms

    return shapes, {feature.replace("`", ""): list(map(parse_ratio, cells)) for feature, *cells in rows}


def main():
    shapes, by_feature = read_ratios()
    plt.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "growth", "font.size": 10})
    figure, axes = plt.subplots(figsize=(7.5, 6.5), layout="constrained")
    for shape, marker, values in zip(shapes, "osD^v", zip(*by_feature.values(), strict=True), strict=True):
        axes.scatter(values, list(by_feature), label=shape, marker=marker, alpha=0.75)
    axes.axvline(10, color="grey", linestyle="--", linewidth=1)
    axes.set(xscale="log", xlabel="Time at ten times the size, over time at the usual size (dashed: linear)")
    axes.set_xticks([0.5, 1, 2, 5, 10, 20], ["0.5", "1", "2", "5", "10", "20"])
    axes.minorticks_off()
    axes.invert_yaxis()
    axes.grid(axis="y", alpha=0.25)
    figure.legend(loc="outside upper center", ncols=3, frameon=False)
    figure.savefig(DOCS / "images/growth.svg", metadata={"Date": None, "Creator": None})


if __name__ == "__main__":
    main()
