"""Drawing learning curves: a panel for each env, and a colour for each config."""

import math
from pathlib import Path
from typing import Any

import numpy as np

from sb3_arena.common.checks import check_choice, check_count
from sb3_arena.common.files import atomic_write
from sb3_arena.zoo.configs.classes import import_extra
from sb3_arena.zoo.results.curves import Curve, group_seeds, mean_and_interval, read_curve
from sb3_arena.zoo.runs.run_folder import RunFolder

X_LABELS = {"steps": "Timesteps", "episodes": "Episodes", "time": "Seconds"}
Y_LABELS = {"reward": "Training score", "length": "Episode length", "eval": "Evaluation score"}
# A dollar sign in a label is just that.
STYLE: Any = {"text.parse_math": False, "axes.spines.top": False, "axes.spines.right": False}
# From two runs it would fill the whole panel.
_LEAST_FOR_INTERVAL = 3
_DEFAULT_FILE = "curves.png"


def plot(
    runs: list[RunFolder],
    output: str | Path | None = None,
    x_axis: str = "steps",
    y_axis: str = "reward",
    window: int | None = None,
    each: bool = False,
) -> Any:
    """Write the figure to ``output``, or show it, and return it. With ``each``, seeds are not averaged."""
    check_choice("x axis", x_axis, X_LABELS)
    check_choice("y axis", y_axis, Y_LABELS)
    check_count("--window", 1 if window is None else window)
    curves = {run: curve for run in runs if (curve := read_curve(run, x_axis, y_axis, window)) is not None}
    if not curves:
        if y_axis == "eval":
            raise ValueError("None of these runs has finished an evaluation yet.")
        raise ValueError("None of these runs has finished an episode yet. If episodes never end, plot with -y eval.")
    envs = list(dict.fromkeys(run.name for run in curves))
    n_columns = min(len(envs), 2)
    n_rows = math.ceil(len(envs) / n_columns)

    matplotlib = import_extra("matplotlib", "media")
    if output:
        from matplotlib.figure import Figure as new_figure
    else:
        from matplotlib.pyplot import figure as new_figure  # type: ignore[assignment]
    with matplotlib.rc_context(STYLE):
        figure = new_figure(figsize=(7 * n_columns, 4.2 * n_rows), layout="constrained")
        for number, env in enumerate(envs, 1):
            axes = figure.add_subplot(n_rows, n_columns, number)
            members = [run for run in curves if run.name == env]
            groups = {str(run.path): [run] for run in members} if each else group_seeds(members)
            lines = [_draw(axes, [curves[run] for run in seeds], f"C{i}") for i, seeds in enumerate(groups.values())]
            labels = [name + f" ({len(seeds)} seeds)" * (len(seeds) > 1) for name, seeds in groups.items()]
            title = "mean and 95% interval" * (max(map(len, groups.values())) >= _LEAST_FOR_INTERVAL)
            axes.legend(lines, labels, title=title, fontsize="small", title_fontsize="small")
            axes.set(title=env, xlabel=X_LABELS[x_axis], ylabel=Y_LABELS[y_axis])
            axes.xaxis.set_major_formatter(lambda x, _: f"{x:,.10g}")
            axes.locator_params("x", nbins=6)
            axes.grid(alpha=0.25)
        if not output and figure.canvas.required_interactive_framework:
            matplotlib.pyplot.show()
            return figure
        path = Path(output or _DEFAULT_FILE)
        check_choice("picture format", path.suffix.lower(), (".png", ".svg", ".pdf", ".jpg"))
        with atomic_write(path) as file:
            figure.savefig(file, format=path.suffix[1:], dpi=120)
    print(f"Wrote {path}")
    return figure


def _draw(axes: Any, curves: list[Curve], colour: str) -> Any:
    """One run as a line; several as faint lines under their mean and its interval. Returns the main line."""
    from matplotlib.patches import Polygon

    main = curves[0]
    if len(curves) > 1:
        for curve in curves:
            axes.plot(*curve, color=colour, alpha=0.3, linewidth=0.7, marker="." * (len(curve.x) == 1))
        main, margin = mean_and_interval(curves)
    if len(curves) >= _LEAST_FOR_INTERVAL:
        outline = np.column_stack([np.r_[main.x, main.x[::-1]], np.r_[main.y - margin, (main.y + margin)[::-1]]])
        # Added as a bare artist, so that a wide interval does not set the scale.
        axes.add_artist(Polygon(outline, color=colour, alpha=0.15, linewidth=0))
    return axes.plot(*main, color=colour, linewidth=2, marker="o" * (len(set(main.x)) == 1))[0]
