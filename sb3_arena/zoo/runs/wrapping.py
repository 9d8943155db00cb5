"""From a config to its env, with every wrapper in its place."""

import inspect
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import gymnasium as gym
from gymnasium import wrappers as gym_wrappers
from stable_baselines3.common import atari_wrappers
from stable_baselines3.common.vec_env import VecEnv, VecFrameStack, VecNormalize, VecVideoRecorder

from sb3_arena.common.algorithm import ArenaAlgorithm
from sb3_arena.common.checks import check_finite
from sb3_arena.common.errors import explained
from sb3_arena.common.monitor import VecOuterEnds
from sb3_arena.common.multi_agent import roster_of
from sb3_arena.common.vec_wrapper import TransparentWrapper
from sb3_arena.envs.agent_slots import AgentsAsSlots
from sb3_arena.envs.make import make_vec_env
from sb3_arena.envs.self_play import SelfPlay
from sb3_arena.zoo.configs.config import Config
from sb3_arena.zoo.configs.env_ids import is_unity
from sb3_arena.zoo.runs.env_processes import EnvProcesses
from sb3_arena.zoo.runs.opponents import rivals_in

_NEED_PICTURES = (
    gym_wrappers.AddRenderObservation,
    gym_wrappers.HumanRendering,
    gym_wrappers.RecordVideo,
    gym_wrappers.RenderCollection,
    VecVideoRecorder,
)


def make_env(config: Config, n_envs: int, seed: int, in_processes: bool, training: bool) -> VecEnv:
    """The env as the config's algorithm will see it.

    :param in_processes: give each env a process.
    """
    env_kwargs = config.env_kwargs
    if any(_makes(make, *_NEED_PICTURES) for make in (*config.env_wrappers, *config.vec_env_wrappers)):
        env_kwargs = {"render_mode": "rgb_array", **env_kwargs}
    if config.self_play is not None and is_unity(config.env_id):
        env_kwargs = {"agents_per_match": "auto", **env_kwargs}
    with explained(f"Cannot make {config.env_id}", gym.error.Error):
        env = make_vec_env(
            config.env_id,
            n_envs,
            seed,
            env_kwargs,
            wrapper_class=_as_one(config.env_wrappers),
            vec_env_cls=EnvProcesses if in_processes else None,
            monitor_kwargs=config.monitor_kwargs,
        )
        if config.env_wrappers and atari_wrappers.cv2 is None and env.env_is_wrapped(atari_wrappers.WarpFrame)[0]:
            raise ImportError("SB3's Atari wrappers need OpenCV: pip install opencv-python-headless")
        # A turn-based game asks for self-play unbidden, and may turn out to have no rivals.
        plays_itself = config.self_play is not None and (config.values.get("self_play") or roster_of(env).has_rivals)
        wrappers = _vec_wrappers(config, config.shared_policy and env.has_attr("n_agents") and not plays_itself)
        if plays_itself:
            env, wrappers = _wrapped(env, config.vec_env_wrappers), wrappers[len(config.vec_env_wrappers) :]
            if not training:  # An evaluation seats the model and its opponents on the game itself.
                return env
            env = SelfPlay(env, **(config.self_play or {}))
        elif training and not wrappers and rivals_in(env):
            wrappers = [partial(VecOuterEnds)]  # Our algorithms wrap a bare game of rivals, and the config says not to.
        if training and not issubclass(config.algorithm, ArenaAlgorithm):
            env = _FiniteCheck(env)
        return config.algorithm._wrap_env(_wrapped(env, wrappers))


def _vec_wrappers(config: Config, shares_policy: bool) -> list[partial]:
    """From the inside out, in the zoo's order."""
    wrappers = list(config.vec_env_wrappers)
    if not all(make.func in (VecNormalize, VecFrameStack) for make in wrappers):
        wrappers.append(partial(VecOuterEnds))
    if shares_policy:
        wrappers.append(partial(AgentsAsSlots))
    if config.normalize is not None:
        wrappers.append(partial(VecNormalize, **config.normalize))
    if config.frame_stack is not None:
        wrappers.append(partial(VecFrameStack, n_stack=config.frame_stack))
    if hasattr(config.algorithm, "load_replay_buffer"):
        # A replay buffer stores what enters VecNormalize, so frames have to be stacked by then.
        first = next((place for place, make in enumerate(wrappers) if _makes(make, VecNormalize)), None)
        if first is not None:
            wrappers[first:] = sorted(wrappers[first:], key=lambda make: not _makes(make, VecFrameStack))
    return wrappers


def _makes(make: Any, *kinds: type) -> bool:
    return issubclass(make.func, kinds)


def _as_one(wrappers: Sequence[partial]) -> Callable | None:
    """A lone wrapper that knows of a batched env stays as it is, for `make_vec_env` to ask it."""
    if len(wrappers) == 1 and hasattr(wrappers[0].func, "batched"):
        return wrappers[0]
    return partial(_wrapped, wrappers=wrappers) if wrappers else None


def _wrapped(env: Any, wrappers: Sequence[Callable]) -> Any:
    for wrapper in wrappers:
        env = call(wrapper, env)
        if isinstance(env, VecNormalize) and env.norm_obs:
            env.observation_space = _standardized(env.observation_space, env)
    return env


def _standardized(space: Any, wrapper: VecNormalize) -> Any:
    """`VecNormalize` gives floats but keeps an integer space, to which buffers and frame stacks would round them."""
    if isinstance(space, gym.spaces.Dict):
        keys = wrapper.norm_obs_keys or ()
        return gym.spaces.Dict(
            [(key, _standardized(part, wrapper) if key in keys else part) for key, part in space.items()]
        )
    return space if space.dtype.kind == "f" else gym.spaces.Box(-wrapper.clip_obs, wrapper.clip_obs, space.shape)


def call(make: Any, *args: Any) -> Any:
    """Make a config's wrapper or callback. A missing argument is a fault of the config's, and not one of ours."""
    try:
        inspect.signature(make).bind(*args)
    except TypeError as error:
        raise ValueError(f"{make.func.__name__} is {error}. Give it below the name in the config.") from error
    return make(*args)


class _FiniteCheck(TransparentWrapper):
    """Gives SB3's algorithms the check on the env's numbers that ours make themselves."""

    def reset(self) -> Any:
        return self._checked(self.venv.reset())

    def step_wait(self) -> Any:
        observations, rewards, dones, infos = self.venv.step_wait()
        check_finite("the env's rewards", rewards)
        return self._checked(observations), rewards, dones, infos

    @staticmethod
    def _checked(observations: Any) -> Any:
        for part in observations.values() if isinstance(observations, dict) else [observations]:
            if part.dtype.kind == "f":
                check_finite("the env's observations", part)
        return observations
