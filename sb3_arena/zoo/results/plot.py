"""A figure of learning curves: a panel for each env, and a line for each algorithm and setting."""

import math
import textwrap
from collections import Counter, defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from sb3_arena.common.checks import check_choice, check_count, check_number
from sb3_arena.common.files import atomic_write
from sb3_arena.zoo.configs.algorithms import ALGORITHMS
from sb3_arena.zoo.configs.classes import import_extra
from sb3_arena.zoo.results.curves import Curve, Quantity, default_metric, read_curves
from sb3_arena.zoo.results.drawing import STYLE, draw_seeds, format_axes, line_style
from sb3_arena.zoo.results.groups import Group, LeftOut, group_seeds, name_left_out
from sb3_arena.zoo.results.records import Records
from sb3_arena.zoo.results.tables import printable
from sb3_arena.zoo.runs.run_folder import Folders, Names, RunFolder, as_list, select_runs

if TYPE_CHECKING:
    from matplotlib.figure import Figure

X_LABELS = {"steps": "Timesteps", "episodes": "Episodes", "time": "Seconds"}
FORMATS = (".png", ".jpg", ".jpeg", ".svg", ".pdf")
MAX_PANELS, MAX_LINES, MAX_PIXELS = 36, 100, 100_000_000
_LONGEST_SETTING = 60
_DEFAULT_FILE = "curves.png"


class _Line(NamedTuple):
    """An entry of the legend."""

    algo: str
    detail: str

    def __str__(self) -> str:
        return f"{ALGORITHMS.get(self.algo, self.algo).rpartition('.')[2]} {self.detail}".strip()


#: For each env and quantity, the curves of each line's seeds.
_Panels = dict[tuple[str, Quantity], dict[_Line, list[Curve]]]


def plot(
    folders: Folders = "logs",
    output: str | Path | None = None,
    x_axis: str = "steps",
    y_axis: str | None = None,
    window: int | None = None,
    each: bool = False,
    *,
    algos: Names = (),
    env_ids: Names = (),
    title: str | None = None,
    xlabel: str | None = None,
    ylabel: str | None = None,
    labels: Names | None = None,
    xlim: Sequence[float] | None = None,
    ylim: Sequence[float] | None = None,
    log_x: bool = False,
    size: Sequence[float] | None = None,
    font_size: float | None = None,
    dpi: int = 200,
    show: bool = False,
) -> "Figure":
    """Draw the learning curves of runs, as their mean over seeds with its 95% bootstrap interval.

    It returns Matplotlib's figure. A warning names each run that has no such curve.

    :param folders: runs, or folders of runs.
    :param output: a ``.png``, ``.jpg``, ``.svg`` or ``.pdf`` file to write. None writes no file.
    :param x_axis: "steps", "episodes" or "time".
    :param y_axis: of training episodes, "reward", "length", "teams", "agents" or a monitor keyword. "eval" is the score
        of the evaluations, and "eval/" before one of the others is that metric of theirs. None is the evaluations'
        score, or that of each team where there are rivals; if no run on an env has two evaluations, it is "reward".
    :param window: the values in the moving mean. None is one evaluation, or a twentieth of the episodes, up to 100.
    :param each: draw a line for each run, and no means.
    :param algos: only the runs of these algorithms. Empty is all.
    :param env_ids: only the runs on these envs. Empty is all.
    :param title: None is the env's id.
    :param xlabel: None names what `x_axis` shows.
    :param ylabel: None names what `y_axis` shows.
    :param labels: one for each entry of the legend, in its order. None names the algorithms and settings.
    :param xlim: the lowest and highest x. None shows all.
    :param ylim: the lowest and highest y. None shows all.
    :param log_x: make the x axis logarithmic.
    :param size: the width and height in inches. None is 8 by 4.5 for one panel, and larger for more.
    :param font_size: in points. None is 13, or less where the panels are small.
    :param dpi: the pixels an inch in a ``.png`` or ``.jpg``.
    :param show: open a window, and wait until it is closed. With no screen, write ``curves.png`` instead.
    """
    check_choice("x axis", x_axis, X_LABELS)
    check_count("--window", 1 if window is None else window)
    _check_looks(output, xlim, ylim, log_x, size, font_size, dpi)
    runs = select_runs(folders, algos, env_ids, nested=True)
    matplotlib = import_extra("matplotlib", "media")
    left_out: LeftOut = {}
    panels = _read_panels(runs, x_axis, y_axis, window, each, left_out)
    if not panels and len(reasons := set(left_out.values())) == 1:
        raise ValueError(reasons.pop())
    name_left_out(left_out)
    found = dict.fromkeys(line for panel in panels.values() for line in panel)
    lines = sorted(found, key=lambda line: (line.algo, bool(line.detail)))
    _check_amount(len(panels), len(lines))
    names = _legend_names(lines, panels, labels)

    if output and not show:
        from matplotlib.figure import Figure as new_figure
    else:
        from matplotlib.pyplot import figure as new_figure  # type: ignore[assignment]
    n_columns = len(panels) if len(panels) <= 3 else math.ceil(math.sqrt(len(panels)))
    n_rows = math.ceil(len(panels) / n_columns)
    width, height = size or (max(5.5 * n_columns, 8), 0.9 + 3.6 * n_rows)
    if width * height * dpi**2 > MAX_PIXELS:
        raise ValueError(f"The figure would have over {MAX_PIXELS:,} pixels. Lower --size or --dpi.")
    font_size = font_size or max(min(13, 2.6 * width / n_columns, 3.6 * height / n_rows), 6)

    # Type 42 is TrueType, which journals ask for.
    with matplotlib.rc_context({**STYLE, "font.size": font_size, "pdf.fonttype": 42}):
        figure = new_figure(figsize=(width, height), layout="constrained")
        styles, envs = _styles(lines), {env for env, _ in panels}
        common_env = envs.pop() if len(envs) == 1 < len(panels) else ""
        for number, ((env, quantity), panel) in enumerate(panels.items(), 1):
            axes = figure.add_subplot(n_rows, n_columns, number)
            for line, curves in panel.items():
                draw_seeds(axes, curves, styles[line])
            format_axes(axes, log_x)
            heading = "\n".join(printable(part) for part in (env * (env != common_env), quantity.whose) if part)
            axes.set_title(heading if title is None or len(panels) > 1 else title)
            axes.set_xlabel(X_LABELS[x_axis] if xlabel is None else xlabel)
            axes.set_ylabel(printable(quantity.label) if ylabel is None else ylabel)
            axes.set(**{key: limits for key, limits in (("xlim", xlim), ("ylim", ylim)) if limits})
        if len(panels) > 1 and (heading := printable(common_env) if title is None else title):
            figure.suptitle(heading, fontsize="x-large")
        has_bands = any(len(curves) > 1 for panel in panels.values() for curves in panel.values())
        legend = _add_legend(figure, names, list(styles.values()), has_bands, font_size)
        if size is None:  # A long legend must not squeeze the panels.
            figure.set_figheight(height + max(legend.get_window_extent().height / figure.dpi - 0.6, 0))
        _deliver(figure, output, dpi, show)
    return figure


def _check_looks(
    output: str | Path | None,
    xlim: Sequence[float] | None,
    ylim: Sequence[float] | None,
    log_x: bool,
    size: Sequence[float] | None,
    font_size: float | None,
    dpi: int,
) -> None:
    if output and Path(output).suffix.lower() not in FORMATS:
        raise ValueError(f"Cannot tell what kind of picture {output} is. End its name with .png, .jpg, .svg or .pdf.")
    for name, pair in ("--xlim", xlim), ("--ylim", ylim), ("--size", size):
        if pair is not None and (not isinstance(pair, Sequence) or len(pair) != 2):
            raise ValueError(f"{name} must be two numbers, not {pair!r}.")
    for name, limits in ("--xlim", xlim), ("--ylim", ylim):
        if limits:
            check_number(f"The low end of {name}", limits[0], above=0 if log_x and name == "--xlim" else -math.inf)
            check_number(f"The high end of {name}", limits[1], above=limits[0])
    for inches in size or ():
        check_number("Each side of --size, in inches,", inches, least=1, most=100)
    check_number("--font-size", 1 if font_size is None else font_size, least=1, most=200)
    check_count("--dpi", dpi, least=10, most=2400)


def _check_amount(n_panels: int, n_lines: int) -> None:
    if not n_panels:
        raise ValueError("None of these runs has such a curve.")
    for kind, count, most in ("panels", n_panels, MAX_PANELS), ("lines", n_lines, MAX_LINES):
        if count > most:
            raise ValueError(
                f"That makes {count:,} {kind}, and the limit is {most}. "
                "Pick fewer runs with --env or --algo, or one agent with -y agent/NAME."
            )


def _read_panels(
    runs: list[RunFolder], x_axis: str, y_axis: str | None, window: int | None, each: bool, left_out: LeftOut
) -> _Panels:
    on_env = defaultdict(list)
    for run in runs:
        on_env[run.name].append(Records(run))
    curves = {}
    for records in on_env.values():
        metric = y_axis or default_metric(records)
        while records:  # One at a time, so that only one run's episodes are in memory.
            own = records.pop(0)
            try:
                curves[own.run] = read_curves(own, x_axis, metric, window)
            except ValueError as error:
                left_out[own.run.path] = str(error)

    panels: _Panels = defaultdict(lambda: defaultdict(list))
    groups = [g for run in curves for g in group_seeds([run], left_out)] if each else group_seeds(curves, left_out)
    for group in groups:
        for run in group.runs.values():
            for quantity, curve in curves[run].items():
                panels[group.env, quantity][_line_of(group, each)].append(curve)
    return panels


def _line_of(group: Group, each: bool) -> _Line:
    seed, run = next(iter(group.runs.items()))
    if each:
        return _Line(group.algo, f"{run.path}, seed {seed}")
    return _Line(group.algo, group.setting if len(group.setting) <= _LONGEST_SETTING else f"as in {run.path}")


def _styles(lines: list[_Line]) -> dict[_Line, dict[str, Any]]:
    drawn: Counter[str] = Counter()
    styles = {}
    for line in lines:
        styles[line] = line_style(line.algo, drawn[line.algo])
        drawn[line.algo] += 1
    return styles


def _legend_names(lines: list[_Line], panels: _Panels, labels: Names | None) -> list[str]:
    if labels is not None:
        if len(names := as_list(labels)) != len(lines):
            raise ValueError(f"--labels needs {len(lines)}, not {len(names)}, for: {'; '.join(map(str, lines))}.")
        return names
    names = []
    for line in lines:
        counts = sorted({len(panel[line]) for panel in panels.values() if line in panel})
        seeds = f"{counts[0]} to {counts[-1]}" if len(counts) > 1 else counts[0]
        names.append(printable(str(line)) + f" ({seeds} seeds)" * (counts[-1] > 1))
    return names


def _add_legend(figure: Any, names: list[str], styles: list[dict[str, Any]], has_bands: bool, font_size: float) -> Any:
    """Below the panels, where it hides no curve, in as many columns as fit."""
    from matplotlib.lines import Line2D

    n_letters = max(int(figure.get_figwidth() * 72 / (0.56 * font_size)) - 8, 10)
    names = [textwrap.fill(name, n_letters) for name in names]
    title = textwrap.fill("Mean over seeds, with its 95% bootstrap interval", n_letters) if has_bands else None
    options = {"loc": "outside lower center", "frameon": False, "fontsize": "small", "title_fontsize": "small"}
    handles = [Line2D([], [], **style) for style in styles]
    n_columns = min(len(names), n_letters // 10)
    while True:
        legend = figure.legend(handles, names, ncols=n_columns, title=title, columnspacing=1.2, **options)
        if n_columns == 1 or legend.get_window_extent().width < 0.98 * figure.bbox.width:
            return legend
        legend.remove()
        n_columns -= 1


def _deliver(figure: Any, output: str | Path | None, dpi: int, show: bool) -> None:
    has_screen = show and figure.canvas.required_interactive_framework
    if path := output or (show and not has_screen and _DEFAULT_FILE):
        with atomic_write(path) as file:
            figure.savefig(file, format=Path(path).suffix[1:], dpi=dpi)
        if not output:
            print(f"Wrote {path}")
    if has_screen:
        from matplotlib import pyplot

        pyplot.show()
