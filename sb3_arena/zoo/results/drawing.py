"""How learning curves look: each algorithm's colour, the lines and bands, and the axes."""

import math
import zlib
from typing import Any

import numpy as np

from sb3_arena.zoo.results.curves import Curve, mean_and_interval

# A dollar sign in a label is just that.
STYLE: Any = {"text.parse_math": False, "axes.spines.top": False, "axes.spines.right": False}

#: The first six are Okabe and Ito's, which colour-blind readers can tell apart.
COLOURS = {
    "cem": "#e69f00",
    "reinforce": "#0072b2",
    "maddpg": "#009e73",
    "ppo": "#d55e00",
    "sac": "#cc79a7",
    "dqn": "#56b4e9",
    "ars": "#333333",
    "a2c": "#7a4fbf",
    "ddpg": "#8c510a",
    "td3": "#999933",
    "tqc": "#882255",
    "trpo": "#332288",
    "qrdqn": "#17a2a8",
    "crossq": "#117733",
    "ppo_lstm": "#b2182b",
    "ppo_mask": "#888888",
}
_DASHES = ("solid", (0, (4, 1.5)), (0, (1, 1)), (0, (4, 1, 1, 1)))
#: How far a colour is mixed with black (below 0) or white. With the dashes, these make 20 styles.
_SHADES = (0, -0.55, 0.45, -0.3, 0.25)


def line_style(algo: str, number: int) -> dict[str, Any]:
    """The name alone decides the colour. An algorithm's further lines have other shades of it, and other dashes."""
    from matplotlib.colors import to_rgb

    colour = np.array(to_rgb(COLOURS.get(algo) or f"C{zlib.crc32(algo.encode()) % 10}"))
    shade = _SHADES[number % len(_SHADES)]
    colour += abs(shade) * ((shade > 0) - colour)
    return {"color": tuple(colour.tolist()), "linestyle": _DASHES[number % len(_DASHES)], "linewidth": 2.2}


def draw_seeds(axes: Any, curves: list[Curve], style: dict[str, Any]) -> None:
    """One run as a line, and several as their mean and its interval. A run that outlasts the mean goes on faintly."""
    main = curves[0]
    if len(curves) > 1:
        main, (low, high) = mean_and_interval(curves)
        if len(main.x) == 1:
            axes.vlines(main.x, low, high, color=style["color"], alpha=0.4, linewidth=4)
        else:
            axes.fill_between(main.x, low, high, color=style["color"], alpha=0.15, linewidth=0)
    axes.plot(*main, **style, marker="o" if len(main.x) == 1 else "")
    for curve in curves:
        faint = {"color": style["color"], "alpha": 0.5, "linewidth": 0.8}
        if not len(main.x):
            axes.plot(*curve, **faint, marker="o" if len(curve.x) == 1 else "")
        elif curve.x[-1] > main.x[-1]:
            x = np.r_[main.x[-1], curve.x[curve.x > main.x[-1]]]
            axes.plot(x, np.interp(x, *curve), **faint)


def format_axes(axes: Any, log_x: bool) -> None:
    if log_x:
        axes.set_xscale("log")
        low, high = axes.get_xlim()
        subs = (1, 2, 5) if math.log10(high / low) < 2.5 else (1,)
        axes.xaxis.get_major_locator().set_params(subs=subs)
        axes.xaxis.set_minor_formatter("")
    else:
        axes.locator_params("x", nbins="auto", steps=[1, 2, 5, 10])
        axes.set_xlim(left=0)
    axes.xaxis.set_major_formatter(lambda x, _: _short(x))
    axes.ticklabel_format(axis="y", useOffset=False)
    axes.grid(alpha=0.25)


def _short(number: float) -> str:
    """20k or 1.5M."""
    size, unit = next(pair for pair in ((1e6, "M"), (1e3, "k"), (1, "")) if abs(number) >= pair[0] or pair[0] == 1)
    return f"{number / size:.6g}{unit}"
