"""Learning curves of several seeds, as a median and quartiles."""

from collections.abc import Mapping, Sequence

import numpy as np
from matplotlib.figure import Figure

from benchmarks.harness import IMAGES

Curve = tuple[Sequence[float], Sequence[float]]


def plot_curves(name: str, panels: Mapping[str, Mapping[str, Sequence[Curve]]], x_label: str) -> str:
    """Draw a panel for each task and a line for each variant. Returns the picture's path from the docs folder."""
    figure = Figure((5.5 * len(panels), 3.4), layout="constrained")
    for axes, (title, variants) in zip(figure.subplots(1, len(panels), squeeze=False)[0], panels.items(), strict=True):
        grid = np.linspace(0, max(x[-1] for curves in variants.values() for x, _ in curves), 200)
        for label, curves in variants.items():
            low, middle, high = np.quantile([np.interp(grid, *curve) for curve in curves], [0.25, 0.5, 0.75], axis=0)
            axes.plot(grid, middle, label=label)
            axes.fill_between(grid, low, high, alpha=0.2)
        axes.set(title=title, xlabel=x_label, ylabel="Score")
        axes.grid(alpha=0.3)
        axes.legend(loc="lower right")
    IMAGES.mkdir(exist_ok=True)
    figure.savefig(IMAGES / f"{name}.png", dpi=80)
    return f"images/{name}.png"
