"""The picture of trained weights on the Pong page."""

from typing import Any

import numpy as np
from matplotlib.figure import Figure

from benchmarks.harness import IMAGES
from sb3_arena.envs.pong.emulators import DOWN, UP
from sb3_arena.envs.pong.inputs import CENTRE_ROW

_REACH = 24  # Rows above and below our paddle.
_COLUMNS = slice(10, 70)  # Between the two paddles.


def draw_weights(policy: Any) -> None:
    """The three units that vote most for up, and the three for down, of a policy for the centred picture."""
    before, now = policy.hidden_weights.detach().numpy().reshape(2, 2 * CENTRE_ROW, 80, -1)
    # A ball that flies level towards us is two columns further on in each picture.
    level_ball = (now + np.roll(before, 2, axis=1))[CENTRE_ROW - _REACH : CENTRE_ROW + _REACH, _COLUMNS][:, 2:]
    votes = (policy.output.weight[UP] - policy.output.weight[DOWN]).detach().numpy()
    order = np.argsort(-votes * level_ball.std((0, 1)))
    figure = Figure((10, 5.6), layout="constrained")
    for axes, unit in zip(figure.subplots(2, 3).flat, order[[0, 1, 2, -1, -2, -3]], strict=True):
        weights = level_ball[..., unit]
        limit = abs(weights).max()
        axes.imshow(weights, cmap="RdBu_r", vmin=-limit, vmax=limit, extent=(24, 140, -2 * _REACH, 2 * _REACH))
        axes.fill_between([140, 144], -8, 8, color="black")
        axes.set(title=f"Unit {unit} votes {'up' if votes[unit] > 0 else 'down'}", xlim=(24, 146), xticks=[])
    figure.supylabel("The ball's height above our paddle, in pixels")
    figure.savefig(IMAGES / "pong-weights.png", dpi=80)
