"""A Unity scene as a VecEnv."""

import os
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import asdict
from functools import partial
from typing import Any, Literal

import gymnasium as gym
import numpy as np
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.vec_env import VecEnv
from stable_baselines3.common.vec_env.base_vec_env import VecEnvIndices, VecEnvObs, VecEnvStepReturn

from sb3_arena.common.checks import check_choice, check_count, check_flag, check_number
from sb3_arena.common.labels import labelled
from sb3_arena.common.seeding import derive_seed
from sb3_arena.common.symmetry import Symmetries, Symmetry, as_symmetries
from sb3_arena.envs.unity.description import UnityAgent
from sb3_arena.envs.unity.errors import UnityError
from sb3_arena.envs.unity.layout import Layout
from sb3_arena.envs.unity.mlagents import import_mlagents
from sb3_arena.envs.unity.process import find_executable
from sb3_arena.envs.unity.scene import Behavior, Scene
from sb3_arena.envs.unity.seating import Ending, Seating
from sb3_arena.envs.unity.stage import Stage

MAX_PLAYERS = 64
EDITOR_PORT = 5004
TRAINING_TIME_SCALE = 20.0
_SCORES: dict[str, Callable[[np.ndarray], Any]] = {"sum": np.sum, "mean": np.mean, "max": np.max}
_UDACITY_TENNIS = {"TennisBrain": Behavior(((24,),), 2, ())}


class UnityVecEnv(VecEnv):
    """One slot for each agent of a Unity scene or, with `agents_per_match`, for each match.

    :param source: the path of a build, None to wait for the Editor, or an open `mlagents_envs` env.
    :param n_players: copies of the build to run side by side. Each adds its scene's slots.
    :param behavior_name: the behaviour to train, if there are several: `"Striker"` for all its teams,
        `"Striker?team=0"` for one, or a list. Other agents get zeros for actions.
    :param agents_per_match: group agents into matches, dealing out each team in the order of its ids.
    :param matches: the ids of each match's agents, in place of that rule.
    :param symmetry: the symmetry of a match, for flipped replay. The Udacity Tennis build has its own by default.
    :param match_score: how agents' episode totals make the score: by default `"sum"`, for that build `"max"`.
    :param uint8_pictures: give sensors of rank 3 as bytes, as SB3 expects of pictures. If False, they stay floats.
    :param seed: Unity's seed. Each player gets a different one from it.
    :param time_scale: game seconds per second; 20 by default. API-4 knows only 1 and, for anything above, its fastest.
    :param environment_parameters: numbers that the scene reads, by name.
    :param render_mode: `"human"` shows the game at its own pace, whatever `time_scale` and `no_graphics` say.
    :param additional_args: more arguments for the build.
    :param port: where the Editor calls. Builds get free ports.
    :param timeout: seconds to wait for Unity, at the start and at each step.
    """

    spec = None
    #: Seeding restarts the simulator, so an algorithm should not do it for every episode.
    is_slow_to_seed = True

    def __init__(
        self,
        source: Any = None,
        n_players: int = 1,
        *,
        behavior_name: str | Sequence[str] | None = None,
        agents_per_match: int | None = None,
        matches: Sequence[Sequence[int]] | None = None,
        symmetry: Symmetries | None = None,
        match_score: Literal["sum", "mean", "max"] | None = None,
        uint8_pictures: bool = True,
        seed: int | None = None,
        time_scale: float | None = None,
        no_graphics: bool = False,
        environment_parameters: Mapping[str, float] | None = None,
        render_mode: Literal["human", "rgb_array"] | None = None,
        additional_args: Sequence[str] = (),
        port: int | None = None,
        timeout: float = 60.0,
    ) -> None:
        import_mlagents()
        is_build = isinstance(source, str | os.PathLike)
        check_count("n_players", n_players)
        check_number("n_players", n_players, most=MAX_PLAYERS)
        check_number("timeout", timeout, above=0)
        check_number("time_scale", 1 if time_scale is None else time_scale, above=0, most=100)
        check_flag("no_graphics", no_graphics)
        check_flag("uint8_pictures", uint8_pictures)
        check_choice("render_mode", render_mode, (None, "human", "rgb_array"))
        check_choice("match_score", match_score, (None, *_SCORES))
        if port is not None:
            check_count("port", port)
            check_number("port", port, most=65535)
        if not isinstance(additional_args, list | tuple):
            raise ValueError(f"additional_args must be a list, such as ['-level', 3], not {additional_args!r}.")
        names = behavior_name if isinstance(behavior_name, list | tuple) else [behavior_name]
        if behavior_name is not None and not all(isinstance(name, str) for name in names):
            raise ValueError(f"behavior_name must be a name or a list of names, not {behavior_name!r}.")
        if is_build:
            _refuse("a build, which gets a free port", port=port)
        else:
            launch_options = {"no_graphics": no_graphics, "additional_args": additional_args}
            _refuse("a scene that is already running", n_players=n_players > 1, **launch_options)
            if source is not None:
                _refuse("an env that you opened: set that when you open it", port=port, time_scale=time_scale)
        match_size = _match_size(agents_per_match, matches)
        if not match_size:
            _refuse("single agents: set agents_per_match too", match_score=match_score)

        self._executable = find_executable(source) if is_build else None
        self._open_env = None if is_build else source
        self._n_players, self._port, self._timeout = n_players, port or EDITOR_PORT, timeout
        self._behavior_names = [behavior_name] if isinstance(behavior_name, str) else list(behavior_name or ())
        self._match_size = match_size or 1
        self._seat = partial(Seating, match_size=self._match_size, matches=matches)
        self._time_scale = 1.0 if render_mode == "human" else time_scale or TRAINING_TIME_SCALE
        self._no_graphics = no_graphics and render_mode != "human"
        self._arguments = ["-nographics", "-batchmode"] * self._no_graphics + list(map(str, additional_args))
        self._parameters: dict[str, float] = {}
        self._scenes: list[Scene] = []
        # The last observations, one array for each of the layout's keys. Empty until `reset()`.
        self._parts: list[np.ndarray] = []
        # Nothing has happened since the launch, so `reset()` has nothing to do.
        self._is_fresh = False
        self._closed = False
        self.render_mode = render_mode
        self.set_environment_parameters(environment_parameters or {})
        symmetries = as_symmetries(symmetry)

        try:
            self._stage: Stage = self._launch(seed)
            self._layout = Layout(self._stage.behavior, (match_size,) if match_size else (), uint8_pictures)
            for each in symmetries:
                each.check_spaces(self._layout.observation_space, self._layout.action_space)
        except BaseException as error:
            self._abandon(error)
            raise
        self.symmetry = symmetry
        if match_size == 2 and self._scenes[0].behaviors == _UDACITY_TENNIS:  # Declare what our simulator does.
            self.symmetry = Symmetry(agents=(1, 0)) if symmetry is None else symmetry
            self.cooperative, match_score = True, match_score or "max"
        if match_size:
            self.n_agents = match_size
        self._score = _SCORES[match_score or "sum"] if match_size else None
        n_slots = self._stage.n_seats // self._match_size
        super().__init__(n_slots, self._layout.observation_space, self._layout.action_space)
        shapes, n_continuous, branches = self._stage.behavior
        pictures = tuple(sensor for sensor, shape in enumerate(shapes) if len(shape) == 3 and uint8_pictures)
        names = tuple(dict.fromkeys(team.partition("?")[0] for team in self._stage.seatings[0].teams))
        agent = UnityAgent(names[0], "0", shapes, n_continuous, tuple(branches), pictures, names[1:])
        self.action_space = labelled(self.action_space, behaviors=[asdict(agent)] * self._match_size)
        self._actions_shape = (n_slots, *(self.action_space.shape or ()))
        self._totals = np.zeros((n_slots, self._match_size))
        self._n_steps, self._starts, self._start_time = 0, np.zeros(n_slots, int), time.time()
        self._ones = np.ones(self._match_size, np.float32)

    @property
    def agent_ids(self) -> list[list[int]]:
        """Unity's ids of the agents now in each slot. Each player has its own."""
        ids = [agent.id for seating in self._stage.seatings for agent in seating.agents]
        return np.reshape(ids, (-1, self._match_size)).tolist()

    def set_environment_parameters(self, parameters: Mapping[str, float]) -> None:
        """They reach the scene with the next step or, under API-4, with the next `reset()`."""
        if not isinstance(parameters, Mapping) or not all(isinstance(name, str) for name in parameters):
            raise ValueError(f"environment_parameters must map names to numbers, not {parameters!r}.")
        for name, value in parameters.items():
            check_number(f"The environment parameter {name}", value)
        for scene in self._scenes:
            scene.set_parameters(parameters)
        self._parameters.update(parameters)
        self._is_fresh = False

    def _launch(self, seed: int | None) -> Stage:
        # These need the extra, which `import_mlagents` has found by now.
        from sb3_arena.envs.unity.open_env import OpenScene
        from sb3_arena.envs.unity.player import Player
        from sb3_arena.envs.unity.protocols import connect

        seeds = [derive_seed(seed, f"player {number}") for number in range(self._n_players)]
        if self._open_env is not None:
            self._scenes = [OpenScene(self._open_env)]
        else:
            with ExitStack() as on_failure:
                players = []
                for _ in seeds:
                    players.append(Player(self._executable, self._arguments, self._port, self._timeout))
                    on_failure.callback(players[-1].close)
                self._scenes = [connect(*pair, self._time_scale) for pair in zip(players, seeds, strict=True)]
                on_failure.pop_all()
        if self._parameters:
            self.set_environment_parameters(self._parameters)
        stage = Stage(self._scenes, self._behavior_names, self._seat, self._timeout)
        if self._no_graphics and self._scenes[0].has_camera:
            raise ValueError("This scene has cameras, which see nothing with no_graphics=True. Leave it out.")
        self._launch_seed, self._is_fresh = seed, True
        return stage

    def reset(self) -> VecEnvObs:
        """Unity takes a seed only as it starts, so after `seed()` this restarts a build's players."""
        if self._closed:
            raise UnityError("This env is closed. Make a new one.")
        if any(self._options):
            raise ValueError("Unity takes no reset options. Use set_environment_parameters().")
        seed = self._seeds[0] if self._executable else None
        self._reset_seeds()
        try:
            if not self._scenes or (seed is not None and not (self._is_fresh and seed == self._launch_seed)):
                self._stop()
                stage = self._launch(seed)
                if (stage.behavior, stage.n_seats) != (self._stage.behavior, self._stage.n_seats):
                    raise UnityError(
                        "The scene has started again with other agents. A VecEnv needs the same each time."
                    )
                self._stage = stage
            elif not self._is_fresh:
                self._stage.reset()
            self._is_fresh = False
            self._totals[:], self._starts[:] = 0, self._n_steps
            return self._observe()
        except BaseException as error:
            self._abandon(error)
            raise

    def step_async(self, actions: np.ndarray) -> None:
        if not self._parts or self._stage.awaits_report:
            raise UnityError("This env is closed. Make a new one." if self._closed else "Call reset() before step().")
        actions = np.asarray(actions)
        if actions.shape != self._actions_shape:
            raise ValueError(f"Expected actions of shape {self._actions_shape}, not {actions.shape}.")
        actions = self._layout.agent_actions(actions, self._stage.forbidden)
        try:
            self._stage.send_actions(actions)
        except BaseException as error:
            self._abandon(error)
            raise

    def step_wait(self) -> VecEnvStepReturn:
        try:
            rewards, endings = self._stage.finish_step()
            previous_parts, observations = self._parts, self._observe()
            agent_rewards = rewards.reshape(self._totals.shape)
            self._totals += agent_rewards
            self._n_steps += 1
            infos: list[dict[str, Any]]
            if self._score:
                infos = [{"agent_rewards": agent_rewards[slot]} for slot in range(self.num_envs)]
                rewards = agent_rewards.dot(self._ones)  # Cheaper than sum().
            else:
                infos = [{} for _ in range(self.num_envs)]
            dones = np.zeros(self.num_envs, bool)
            if endings:
                self._report_endings(endings, previous_parts, dones, infos)
            return observations, rewards, dones, infos
        except BaseException as error:
            self._abandon(error)
            raise

    def _report_endings(
        self, endings: dict[int, Ending], previous_parts: list[np.ndarray], dones: np.ndarray, infos: list[dict]
    ) -> None:
        seats = sorted(endings)
        slots = [seat // self._match_size for seat in seats[:: self._match_size]]
        ended = [endings[seat] for seat in seats]
        if not ended[0].readings:  # API-4 never shows the final state. These episodes count as terminated.
            final_parts = [part[slots] for part in previous_parts]
        else:
            sensors = zip(*(ending.readings for ending in ended), strict=True)
            final_parts = self._layout.observe([np.array(sensor) for sensor in sensors])
        for row, slot in enumerate(slots):
            dones[slot] = True
            match = ended[row * self._match_size : (row + 1) * self._match_size]
            infos[slot]["terminal_observation"] = self._join([part[row] for part in final_parts])
            infos[slot]["TimeLimit.truncated"] = all(ending.interrupted for ending in match)
            if self._score:
                infos[slot]["match_score"] = float(self._score(self._totals[slot]))
            infos[slot]["episode"] = {
                "r": infos[slot].get("match_score", self._totals.item(slot, 0)),
                "l": self._n_steps - self._starts.item(slot),
                "t": time.time() - self._start_time,
            }
            self._totals[slot], self._starts[slot] = 0, self._n_steps

    def match_scores(self) -> np.ndarray:
        """The score so far of each slot's episode."""
        return np.array([self._score(totals) for totals in self._totals]) if self._score else self._totals[:, 0].copy()

    def _observe(self) -> VecEnvObs:
        self._parts = self._layout.observe(self._stage.readings())
        return self._join(self._parts)

    def _join(self, parts: list[np.ndarray]) -> Any:
        return parts[0] if len(parts) == 1 else dict(zip(self._layout.keys, parts, strict=True))

    def action_masks(self) -> np.ndarray:
        """(slots, choices), or (slots, agents, choices): True where the scene allows a discrete choice."""
        allowed = ~self._stage.forbidden()
        return allowed.reshape(self.num_envs, self._match_size, allowed.shape[1]) if self._score else allowed

    def _abandon(self, error: BaseException) -> None:
        """Half a step cannot be taken back, so the players go. `reset()` starts new ones."""
        self._stop()
        if isinstance(error, KeyboardInterrupt) and self._executable:
            error.add_note("Interrupted while waiting for Unity, which has been shut down. reset() restarts it.")

    def _stop(self) -> None:
        scenes, self._scenes, self._parts = self._scenes, [], []
        with ExitStack() as all_of_them:
            # An env that the user opened stays open for another try.
            for scene in scenes if self._open_env is None else ():
                all_of_them.callback(scene.close)

    def close(self) -> None:
        was_open, self._closed = not self._closed, True
        self._stop()
        if was_open and self._open_env is not None:
            self._open_env.close()

    def get_images(self) -> Sequence[np.ndarray | None]:
        """What each slot's first camera sees."""
        if self._layout.keys[0] == "vector" or not self._parts or self._parts[0].dtype != np.uint8:
            raise ValueError("Only a scene with a camera sensor gives pictures. To watch, set render_mode='human'.")
        pictures = self._parts[0][:, 0] if self._score else self._parts[0]
        return list(pictures[:, [-3, -2, -1] if pictures.shape[1] >= 3 else [-1] * 3].transpose(0, 2, 3, 1))

    def render(self, mode: str | None = None) -> np.ndarray | None:
        return None if self.render_mode == "human" else super().render(mode)  # Unity draws its own window.

    def get_attr(self, attr_name: str, indices: VecEnvIndices = None) -> list[Any]:
        return [getattr(self, attr_name) for _ in self._get_indices(indices)]

    def set_attr(self, attr_name: str, value: Any, indices: VecEnvIndices = None) -> None:
        raise NotImplementedError(f"Unity's slots have no {attr_name!r} to set. Use set_environment_parameters().")

    def env_method(self, method_name: str, *args: Any, indices: VecEnvIndices = None, **kwargs: Any) -> list[Any]:
        check_choice("Unity env method", method_name, ("action_masks", "set_environment_parameters"))
        result = getattr(self, method_name)(*args, **kwargs)
        return [None if result is None else result[slot] for slot in self._get_indices(indices)]

    def env_is_wrapped(self, wrapper_class: type[gym.Wrapper], indices: VecEnvIndices = None) -> list[bool]:
        """Episodes are reported as a Monitor would. Told so, SB3 takes a match's score and not the sum of rewards."""
        return [wrapper_class is Monitor for _ in self._get_indices(indices)]


def _refuse(what: str, **options: Any) -> None:
    for name, value in options.items():
        if value:
            raise ValueError(f"{name} does not apply to {what}.")


def _match_size(agents_per_match: int | None, matches: Sequence[Sequence[int]] | None) -> int | None:
    if agents_per_match is not None:
        check_count("agents_per_match", agents_per_match)
    if matches is None:
        return agents_per_match
    lists = list | tuple | range
    if not (isinstance(matches, lists) and matches and all(isinstance(match, lists) and match for match in matches)):
        raise ValueError(f"matches must list the ids of each match, such as [[0, 2], [1, 3]], not {matches!r}.")
    size = agents_per_match or len(matches[0])
    for match in matches:
        if len(match) != size:
            raise ValueError(f"Each of matches must have {size} agents, and {list(match)} does not.")
        for agent_id in match:
            check_count("An id in matches", agent_id, least=0)
    return size
