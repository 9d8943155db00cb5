"""A side view of the court, as an RGB array."""

import numpy as np

from sb3_arena.envs.tennis import physics

WIDTH, HEIGHT, PIXELS_PER_UNIT = 640, 320, 25
_BOTTOM = physics.FLOOR - 0.75
_SKY, _GROUND, _NET, _BALL = (236, 242, 248), (74, 124, 89), (70, 76, 86), (226, 180, 20)
_RACKETS = (0, 114, 178), (213, 94, 0)

_XS = (np.arange(WIDTH, dtype=np.float32)[None] + 0.5 - WIDTH / 2) / PIXELS_PER_UNIT
_YS = _BOTTOM + (HEIGHT - 0.5 - np.arange(HEIGHT, dtype=np.float32)[:, None]) / PIXELS_PER_UNIT


def draw(bodies: np.ndarray) -> np.ndarray:
    """Picture one match. Shapes are drawn as they collide."""
    picture = np.tile(np.array(_SKY, np.uint8), (HEIGHT, WIDTH, 1))
    picture[(abs(_XS) <= physics.NET_HALF_WIDTH + 0.02) & (_YS <= physics.NET_TOP)] = _NET
    picture[(abs(_XS) > physics.WALL) | (_YS < physics.FLOOR)] = _GROUND
    offsets = [(_XS - x, _YS - y) for x, y in bodies[:, :2].tolist()]
    for (x, y), forward, colour in zip(offsets, (1, -1), _RACKETS, strict=False):
        along = forward * x * physics.AXIS_X + y * physics.AXIS_Y + physics.CENTRE_BEHIND
        across = y * physics.AXIS_X - forward * x * physics.AXIS_Y
        picture[(abs(along) <= physics.HALF_DEPTH) & (abs(across) <= physics.HALF_WIDTH)] = colour
    x, y = offsets[physics.BALL]
    picture[x**2 + y**2 <= physics.BALL_RADIUS**2] = _BALL
    return picture
