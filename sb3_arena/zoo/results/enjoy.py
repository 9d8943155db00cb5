"""Watching an agent: in a window, or as an MP4 or GIF file."""

import itertools
import math
import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path
from typing import Any

import numpy as np
from stable_baselines3.common.vec_env import VecEnv, unwrap_vec_wrapper

from sb3_arena.common.checks import check_count, check_number
from sb3_arena.common.files import atomic_write
from sb3_arena.common.monitor import EpisodeMonitor
from sb3_arena.common.scores import TEAM
from sb3_arena.zoo.configs.classes import import_extra
from sb3_arena.zoo.runs.agent import borrowed_agent, load_opponent
from sb3_arena.zoo.runs.agent_base import Agent
from sb3_arena.zoo.runs.evaluation import MAX_EPISODE_STEPS, play, seeded_play
from sb3_arena.zoo.runs.opponents import facing
from sb3_arena.zoo.runs.options import MAX_EPISODES

#: Pillow keeps a whole GIF in memory.
MAX_GIF_FRAMES = 3000
_MAX_GIF_FPS = 25
_MAX_TIMESTEPS = 10**12
_WINDOW_HEIGHT = 480

Frames = Iterator[np.ndarray]


def enjoy(
    model: Any,
    env: Any = None,
    output: str | Path | None = None,
    *,
    n_episodes: int | None = None,
    n_timesteps: int | None = None,
    deterministic: bool | None = None,
    team: str | None = None,
    opponent: Any = None,
    render: bool = True,
    fps: float | None = None,
    scale: float | None = None,
    **options: Any,
) -> None:
    """Watch a model play until either limit is reached, and print each episode's score.

    With no limit, a window stays open until it is closed, and anything else gets one episode.

    :param model: any SB3 algorithm, a saved ``.zip``, a run folder, or what `load_agent` gives.
    :param env: an id, or an env that was made with ``render_mode="rgb_array"``. None is the run's own.
    :param output: an ``.mp4`` or ``.gif`` to write. None opens a window.
    :param n_episodes: stop after so many.
    :param n_timesteps: stop after so many steps.
    :param deterministic: False samples the actions. None is True, except for the ids of Atari and MiniGrid.
    :param team: the one of the rival teams that the model plays. None is all, or the first if there is an opponent.
    :param opponent: plays the other teams, as for `evaluate`.
    :param render: False only prints the scores.
    :param fps: steps a second. None is the env's own pace.
    :param scale: of the picture. None is 1 in a file, and fills a window of about 480 rows.
    :param options: for `load_agent`, such as ``algo``, ``env_kwargs`` or ``seed``.
    """
    for name, count, most in ("--episodes", n_episodes, MAX_EPISODES), ("--n-timesteps", n_timesteps, _MAX_TIMESTEPS):
        check_count(name, 1 if count is None else count, most=most)
    for name, number in ("--fps", fps), ("--scale", scale):
        check_number(name, 1 if number is None else number, least=0.05, most=1000 if name == "--fps" else 10)
    if output and Path(output).suffix.lower() not in _WRITERS:
        raise ValueError(f"Cannot tell the format of {output}. End its name with .mp4 or .gif.")
    if n_episodes is None and n_timesteps is None and (output or not render):
        n_episodes, n_timesteps = 1, MAX_EPISODE_STEPS

    with borrowed_agent(model, env, watching=way_of_watching(render, output), **options) as agent:
        venv, deterministic = agent.evaluation_env(1), agent.plays_deterministically(deterministic)
        teams = agent.teams_in(venv, team, opponent)
        team = teams[0] if len(teams) == 1 or opponent is not None else None
        with (
            facing(venv, team, load_opponent(opponent), agent.seed, deterministic),
            seeded_play(agent.model, venv, agent.seed),
        ):
            steps = _steps(play(agent.model, venv, deterministic), venv, n_episodes, n_timesteps)
            if output or (render and venv.render_mode != "human"):  # With "human", the env has its own window.
                _draw(agent, venv, steps, output, fps, scale)
            else:
                for _ in steps:
                    pass


def way_of_watching(render: bool, output: str | Path | None) -> str | None:
    """`load_agent`'s ``watching``."""
    return "rgb_array" if output else "human" if render else None


def _draw(
    agent: Agent, env: VecEnv, steps: Iterator[None], output: str | Path | None, fps: float | None, scale: float | None
) -> None:
    name = agent.env_id or "The env"
    if env.render_mode != "rgb_array":
        only_scores = "Use --no-render, or in Python render=False, to see only its scores."
        remedy = only_scores if agent.env_id else 'Make it with render_mode="rgb_array".'
        raise ValueError(f"{name} gives no pictures. {remedy}")
    metadata: dict[str, Any] = env.unwrapped.metadata
    fps = float(fps or metadata.get("render_fps") or 30)
    frames: Any = (env.get_images()[0] for _ in steps)
    if output:
        _WRITERS[Path(output).suffix.lower()](frames, Path(output), fps, scale or 1)
        print(f"Wrote {output}")
    else:
        _show(frames, f"{agent.algo} on {name}", fps, scale)


def _steps(steps: Iterator[None], env: VecEnv, n_episodes: int | None, n_timesteps: int | None) -> Iterator[None]:
    """Follow the first env, and pause after each step for its picture to be taken."""
    monitor: Any = unwrap_vec_wrapper(env, EpisodeMonitor)
    n_finished = 0
    for step, _ in enumerate(itertools.islice(steps, n_timesteps)):
        if info := dict(monitor.ended).get(0):
            n_finished += 1
            print(f"Episode {n_finished}: {_outcome(info['episode'])} in {info['episode']['l']} steps", flush=True)
        if n_finished != n_episodes or step == 0:  # The last picture is of the next episode, but a file needs one.
            yield
        if n_finished == n_episodes:
            return


def _outcome(record: dict[str, Any]) -> str:
    teams = [f"{key.removeprefix(TEAM)} {score:.2f}" for key, score in record.items() if key.startswith(TEAM)]
    return ", ".join(teams) if len(teams) > 1 else f"score {record['r']:.2f}"


def _size(frame: np.ndarray, scale: float) -> tuple[int, int]:
    """Even numbers, as MP4 needs."""
    return max(round(frame.shape[1] * scale / 2), 1) * 2, max(round(frame.shape[0] * scale / 2), 1) * 2


def _show(frames: Frames, title: str, fps: float, scale: float | None) -> None:
    os.environ.setdefault("PYGAME_HIDE_SUPPORT_PROMPT", "1")
    import pygame

    try:
        pygame.display.init()
        if pygame.display.get_driver() in ("offscreen", "dummy") and "SDL_VIDEODRIVER" not in os.environ:
            raise pygame.error
    except pygame.error:
        raise ValueError("There is no screen to open a window on. Write a file with -o agent.gif instead.") from None
    try:
        first, clock = next(frames), pygame.time.Clock()
        size = _size(first, scale or max(_WINDOW_HEIGHT // len(first), 1))
        window = pygame.display.set_mode(size)
        pygame.display.set_caption(title)
        for frame in itertools.chain([first], frames):
            for event in pygame.event.get():
                if event.type == pygame.QUIT or (event.type == pygame.KEYDOWN and event.key == pygame.K_ESCAPE):
                    return
            window.blit(pygame.transform.scale(pygame.surfarray.make_surface(frame.swapaxes(0, 1)), size), (0, 0))
            pygame.display.flip()
            clock.tick(fps)
    finally:
        pygame.display.quit()


def _write_gif(frames: Frames, path: Path, fps: float, scale: float) -> None:
    image = import_extra("PIL.Image", "media")
    stride = math.ceil(fps / _MAX_GIF_FPS)  # Browsers slow down faster GIFs.
    sampling = image.Resampling.NEAREST if scale >= 1 else image.Resampling.BOX
    pictures = [
        image.fromarray(frame).resize(_size(frame, scale), sampling).quantize(method=image.Quantize.FASTOCTREE)
        for frame in itertools.islice(frames, 0, MAX_GIF_FRAMES * stride, stride)
    ]
    if len(pictures) == MAX_GIF_FRAMES:
        print(f"Stopped at {MAX_GIF_FRAMES:,} frames, the limit for a GIF. An MP4 has none.")
    with atomic_write(path) as file:
        duration = max(round(100 * stride / fps), 2) * 10  # The format counts hundredths of a second.
        pictures[0].save(file, "GIF", save_all=True, append_images=pictures[1:], duration=duration, loop=0)


def _write_mp4(frames: Frames, path: Path, fps: float, scale: float) -> None:
    ffmpeg = import_extra("imageio_ffmpeg", "media")
    first = next(frames)
    width, height = _size(first, scale)
    options = ["-vf", f"scale={width}:{height}:flags={'neighbor' if scale >= 1 else 'area'}", "-preset", "veryfast"]
    with tempfile.TemporaryDirectory() as folder:
        video = Path(folder, "video.mp4")
        writer = ffmpeg.write_frames(video, first.shape[1::-1], fps=fps, macro_block_size=1, output_params=options)
        with closing(writer):
            writer.send(None)
            for frame in itertools.chain([first], frames):
                writer.send(np.ascontiguousarray(frame))
        with video.open("rb") as source, atomic_write(path) as file:
            shutil.copyfileobj(source, file)


_WRITERS = {".gif": _write_gif, ".mp4": _write_mp4}
