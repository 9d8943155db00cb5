"""A Unity scene as a VecEnv."""

from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace
from typing import Any, Literal

import gymnasium as gym
import numpy as np
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.vec_env import VecEnv
from stable_baselines3.common.vec_env.base_vec_env import VecEnvIndices, VecEnvObs, VecEnvStepReturn

from sb3_arena.common.checks import check_choice, check_flag, check_number
from sb3_arena.common.roster import SCORE_RULES
from sb3_arena.common.seeding import derive_seed
from sb3_arena.common.symmetry import Symmetries, Symmetry, as_symmetries
from sb3_arena.common.teams import Teams
from sb3_arena.envs.unity import udacity
from sb3_arena.envs.unity.census import kind_in
from sb3_arena.envs.unity.description import UnityAgent
from sb3_arena.envs.unity.episodes import Episodes
from sb3_arena.envs.unity.errors import UnityError
from sb3_arena.envs.unity.launch import Casting, Launcher, refuse
from sb3_arena.envs.unity.layout import Form, Layout, byte_sensors, make_roster
from sb3_arena.envs.unity.mlagents import import_mlagents
from sb3_arena.envs.unity.scene import Scene, base_name


class UnityVecEnv(VecEnv):
    """One parallel env for each agent of a Unity scene or, with `agents_per_match`, for each match.

    A match follows the multi-agent contract, so its agents may differ, die, join and decide at different times.

    :param source: the path of a build, None to wait for the Editor, or an open `mlagents_envs` env.
    :param n_players: copies of the build to run side by side. Each adds its scene's parallel envs.
    :param behavior_name: the behaviours to train, if not all: `"Striker"` for all its teams, `"Striker?team=0"` for
        one, or a list. Other agents stay idle.
    :param agents_per_match: group agents into matches of this size, or with `"auto"` into one for each of Unity's
        agent groups. That is the default if agents differ in their sensors or actions.
    :param matches: the ids of each match's agents, in place of that rule.
    :param teams: each team's agents, as in `{"red": ["Goalie_0", "Striker_0"], ...}`, or False for one team of all.
        By default they are Unity's.
    :param symmetry: the symmetry of a match, for flipped replay. The Udacity Tennis build has its own by default.
    :param match_score: how the episode totals of a team's agents make its score: `"sum"` by default, and the course's
        rule for Udacity's builds. `"max"`, the best agent's, makes all agents one team unless `teams` is given.
    :param stack_agents: give a match of like agents spaces of (agents, ...), with a score for each discrete option,
        for algorithms that need a Box.
    :param max_agents: for scenes that add agents: the most that a behaviour has at once, or that number by name.
    :param census_steps: for how many decisions to watch a new scene, to find all its agents, before resetting it.
    :param uint8_pictures: whether sensors of rank 3 become bytes, as SB3 expects of pictures, or stay floats. By
        default they become bytes, except beside other sensors if too small for SB3's CNN.
    :param seed: Unity's seed. Each player gets a different one from it.
    :param num_areas: copies of the training area, in a scene with a Training Area Replicator.
    :param time_scale: game seconds per second; 20 by default. API-4 knows only 1 and, for anything above, its fastest.
    :param no_graphics: start the build with no window. Cameras then see nothing.
    :param environment_parameters: numbers that the scene reads, by name.
    :param render_mode: `"human"` shows the game at its own pace, whatever `time_scale` and `no_graphics` say.
    :param additional_args: more arguments for the build.
    :param port: where the Editor calls. Builds get free ports.
    :param timeout: seconds to wait for Unity, at the start and at each step.
    """

    spec = None
    #: Seeding restarts the simulator, so an algorithm should not do it for every episode.
    is_slow_to_seed = True
    #: The mean score of 100 episodes that solves one of Udacity's builds.
    reward_threshold: float | None = None
    #: How many parallel envs play one of the course's episodes: Reacher's arms, or Tennis's two single agents.
    envs_per_episode = 1
    #: Whether such an episode scores the "mean" or the "max" of their totals.
    episode_rule = "mean"

    def __init__(
        self,
        source: Any = None,
        n_players: int = 1,
        *,
        behavior_name: str | Sequence[str] | None = None,
        agents_per_match: int | Literal["auto"] | None = None,
        matches: Sequence[Sequence[int]] | None = None,
        teams: Teams | Literal[False] | None = None,
        symmetry: Symmetries | None = None,
        match_score: Literal["sum", "mean", "max", "min"] | None = None,
        stack_agents: bool = False,
        max_agents: int | Mapping[str, int] | None = None,
        census_steps: int = 20,
        uint8_pictures: bool | None = None,
        seed: int | None = None,
        num_areas: int = 1,
        time_scale: float | None = None,
        no_graphics: bool = False,
        environment_parameters: Mapping[str, float] | None = None,
        render_mode: Literal["human", "rgb_array"] | None = None,
        additional_args: Sequence[str] = (),
        port: int | None = None,
        timeout: float = 60.0,
    ) -> None:
        import_mlagents()
        check_flag("stack_agents", stack_agents)
        check_flag("uint8_pictures", True if uint8_pictures is None else uint8_pictures)
        check_choice("render_mode", render_mode, (None, "human", "rgb_array"))
        check_choice("match_score", match_score, (None, *SCORE_RULES))
        as_symmetries(symmetry)
        self._casting = Casting(behavior_name, agents_per_match, matches, max_agents, census_steps)
        self._launcher = Launcher(
            source,
            n_players,
            num_areas,
            time_scale,
            no_graphics,
            render_mode == "human",
            additional_args,
            port,
            timeout,
        )
        self._parameters: dict[str, float] = {}
        self._scenes: list[Scene] = []
        self._needs_reset = True
        # Nothing has happened since the launch, so `reset()` has nothing to do.
        self._is_fresh = False
        self._closed = False
        self.render_mode, self.symmetry = render_mode, symmetry
        self.set_environment_parameters(environment_parameters or {})

        try:
            self._launch(seed)
            seating = self._stage.seatings[0]
            self._match_size = size = seating.match_size
            self._is_match = size > 1 or agents_per_match == 1 or matches is not None
            if not self._is_match and agents_per_match is None:
                options = {"match_score": match_score, "teams": teams, "stack_agents": stack_agents}
                refuse("single agents: set agents_per_match too", **options)
            teams = False if not self._is_match or (teams is None and match_score == "max") else teams
            form: Form = "single" if not self._is_match else "stacked" if stack_agents else "joined"
            self._lay_out(form, teams, uint8_pictures)
        except BaseException as error:
            self._abandon(error)
            raise
        project = udacity.project_of(seating.scene.behaviors)
        score_rule = match_score or udacity.SCORE_RULES.get(project, "sum")
        self._follow_the_course(project, score_rule)
        if self._is_match:
            self.n_agents, self.roster = size, self._layout.roster
        # Agents of different behaviours in one team, and in no group, may have nothing to do with each other.
        play_together = isinstance(agents_per_match, int) or self._layout.roster.has_rivals
        self._episodes = Episodes(self._stage, self._layout, score_rule, play_together and not matches)
        super().__init__(self._episodes.n_envs, self._layout.observation_space, self._layout.action_space)
        self._actions_shape = (self.num_envs, *(self.action_space.shape or ()))

    def _lay_out(self, form: Form, teams: Teams | Literal[False] | None, uint8_pictures: bool | None) -> None:
        """Make the roster and the spaces from the first match's seats."""
        seating, size = self._stage.seatings[0], self._match_size
        names = [base_name(agent.behavior_name) for agent in seating.agents[:size]]
        unlisted = [name for name in self._casting.playing_in(seating.scene) if base_name(name) not in names]
        agents = []
        for name, kind in zip(names, seating.kinds, strict=False):
            alike = [other for other in unlisted if size == 1 or kind_in(seating.scene, other) == kind]
            pictures = byte_sensors(kind.behavior.sensor_shapes, uint8_pictures)
            other_names = tuple(sorted(set(map(base_name, alike))))
            agents.append(UnityAgent(name, f"team_{kind.team}", *kind.behavior, pictures, other_names))
        roster = make_roster(agents, teams, form)
        team_of = {position: team for team, own in roster.teams.items() for position in own}
        self._layout = Layout([replace(x, team=team_of[i]) for i, x in enumerate(agents)], roster, form)

    def _follow_the_course(self, project: str, score_rule: str) -> None:
        if project == "Tennis" and self._match_size == 2:
            self.cooperative = True  # Declare what our simulator does.
            self.symmetry = Symmetry(agents=(1, 0)) if self.symmetry is None else self.symmetry
        course_rule = udacity.SCORE_RULES.get(project, "sum")
        n_together = {"Tennis": 2, "Reacher": len(self._stage.seatings[0].agents)}.get(project, 1)
        if n_together % self._match_size == 0 and (self._match_size == 1 or score_rule == course_rule):
            self.reward_threshold = udacity.THRESHOLDS.get(project)
            if n_together > self._match_size:
                self.envs_per_episode, self.episode_rule = n_together // self._match_size, course_rule

    @property
    def agent_ids(self) -> list[list[int]]:
        """Unity's ids of the latest agents in each parallel env, or -1 for none yet. Each player has its own."""
        return self._stage.agent_ids().tolist()

    def set_environment_parameters(self, parameters: Mapping[str, float]) -> None:
        """Change numbers that the scene reads. They arrive with the next step or, under API-4, the next `reset()`.

        :param parameters: the new values, by name.
        """
        if not isinstance(parameters, Mapping) or not all(isinstance(name, str) for name in parameters):
            raise ValueError(f"environment_parameters must map names to numbers, not {parameters!r}.")
        for name, value in parameters.items():
            check_number(f"The environment parameter {name}", value)
        for scene in self._scenes:
            scene.set_parameters(parameters)
        self._parameters.update(parameters)
        self._is_fresh = False

    def _launch(self, seed: int | None) -> None:
        self._scenes = self._launcher.launch(seed)
        if self._parameters:
            self.set_environment_parameters(self._parameters)
        self._stage = self._casting.seat(self._scenes, self._launcher.no_graphics, self._launcher.timeout)
        self._rng = np.random.default_rng(derive_seed(seed, "allowed choices"))
        self._launch_seed, self._is_fresh = seed, True

    def reset(self) -> VecEnvObs:
        """Unity takes a seed only as it starts, so after `seed()` this restarts a build's players."""
        if self._closed:
            raise UnityError("This env is closed. Make a new one.")
        if any(self._options):
            raise ValueError("Unity takes no reset options. Use set_environment_parameters().")
        seed = self._seeds[0] if self._launcher.executable else None
        self._reset_seeds()
        try:
            if not self._scenes or (seed is not None and not (self._is_fresh and seed == self._launch_seed)):
                self._stop()
                self._launch(seed)
            elif not self._is_fresh:
                self._stage.reset()
            self._is_fresh = self._needs_reset = False
            self.reset_infos = self._episodes.start(self._stage)
            return self._episodes.observations
        except BaseException as error:
            self._abandon(error)
            raise

    def step_async(self, actions: np.ndarray) -> None:
        """Send a row of actions for each parallel env. Those of agents that did not ask for a decision are dropped."""
        if self._needs_reset or self._stage.awaits_report:
            raise UnityError("This env is closed. Make a new one." if self._closed else "Call reset() before step().")
        actions = np.asarray(actions)
        if actions.shape != self._actions_shape:
            raise ValueError(f"Expected actions of shape {self._actions_shape}, not {actions.shape}.")
        by_behavior = self._layout.seat_actions(actions, self._stage.forbidden, self._rng)
        try:
            self._stage.send_actions(by_behavior)
        except BaseException as error:
            self._abandon(error)
            raise

    def step_wait(self) -> VecEnvStepReturn:
        """Let the scene run until any of our agents asks for a decision."""
        try:
            return self._episodes.finish_step(self.reset_infos)
        except BaseException as error:
            self._abandon(error)
            raise

    def match_scores(self) -> np.ndarray:
        """The score so far of each parallel env's episode."""
        return self._episodes.scores()

    def action_masks(self) -> np.ndarray:
        """(envs, options): True where the scene allows a discrete option. A match has its agents' end to end."""
        return self._layout.masks(self._stage.forbidden)

    def _abandon(self, error: BaseException) -> None:
        """Half a step cannot be taken back, so the players go. `reset()` starts new ones."""
        self._stop()
        if isinstance(error, KeyboardInterrupt) and self._launcher.executable:
            error.add_note("Interrupted while waiting for Unity, which has been shut down. reset() restarts it.")

    def _stop(self) -> None:
        scenes, self._scenes, self._needs_reset = self._scenes, [], True
        with ExitStack() as all_of_them:
            # An env that the user opened stays open for another try.
            for scene in scenes if self._launcher.open_env is None else ():
                all_of_them.callback(scene.close)

    def close(self) -> None:
        """Shut the players down, or close the env that was given as the source."""
        was_open, self._closed = not self._closed, True
        self._stop()
        if was_open and self._launcher.open_env is not None:
            self._launcher.open_env.close()

    def get_images(self) -> Sequence[np.ndarray | None]:
        """What the first camera of each parallel env sees."""
        for behavior, positions in self._layout.positions.items():
            sensors = () if self._needs_reset else self._stage.readings(behavior)
            for pictures in (sensor[:: len(positions)] for sensor in sensors if sensor.ndim == 4):
                colours = pictures[:, [-3, -2, -1] if pictures.shape[1] >= 3 else [-1] * 3]
                return list(np.rint(colours.clip(0, 1) * 255).astype(np.uint8).transpose(0, 2, 3, 1))
        raise ValueError("Only a scene with a camera sensor gives pictures. To watch, set render_mode='human'.")

    def render(self, mode: str | None = None) -> np.ndarray | None:
        """The cameras' pictures side by side. With `render_mode="human"` Unity draws its own window."""
        return None if self.render_mode == "human" else super().render(mode)

    def get_attr(self, attr_name: str, indices: VecEnvIndices = None) -> list[Any]:
        """This object's attribute, once for each of the parallel envs at `indices`."""
        return [getattr(self, attr_name) for _ in self._get_indices(indices)]

    def set_attr(self, attr_name: str, value: Any, indices: VecEnvIndices = None) -> None:
        """Not possible: the parallel envs are parts of a scene, and no Python objects."""
        raise NotImplementedError(f"Unity's envs have no {attr_name!r} to set. Use set_environment_parameters().")

    def env_method(self, method_name: str, *args: Any, indices: VecEnvIndices = None, **kwargs: Any) -> list[Any]:
        """Call `action_masks` or `set_environment_parameters`, and give the result for each env at `indices`."""
        check_choice("Unity env method", method_name, ("action_masks", "set_environment_parameters"))
        result = getattr(self, method_name)(*args, **kwargs)
        return [None if result is None else result[index] for index in self._get_indices(indices)]

    def env_is_wrapped(self, wrapper_class: type[gym.Wrapper], indices: VecEnvIndices = None) -> list[bool]:
        """Episodes are reported as a Monitor would. Told so, SB3 takes a match's score and not the sum of rewards."""
        return [wrapper_class is Monitor for _ in self._get_indices(indices)]
