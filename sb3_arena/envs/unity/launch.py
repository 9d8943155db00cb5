"""Starting an env's players, and seating their agents."""

import os
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from sb3_arena.common.checks import check_count, check_flag, check_number
from sb3_arena.common.seeding import derive_seed
from sb3_arena.envs.unity.census import Agent, Census, Kind, is_named, kind_in
from sb3_arena.envs.unity.lineup import NOBODY, Lineup, MatchSize, line_up, line_up_as_listed
from sb3_arena.envs.unity.process import find_executable
from sb3_arena.envs.unity.scene import Scene, base_name
from sb3_arena.envs.unity.seating import Seating
from sb3_arena.envs.unity.stage import Stage
from sb3_arena.envs.unity.udacity import project_of

MAX_PLAYERS = 64
MAX_AGENTS = 100_000
EDITOR_PORT = 5004
TRAINING_TIME_SCALE = 20.0


def refuse(what: str, **options: Any) -> None:
    """Raise for the first of `options` that is set."""
    for name, value in options.items():
        if value:
            raise ValueError(f"{name} does not apply to {what}.")


class Launcher:
    """Checks how the scenes are to be reached, and reaches them. The arguments are `UnityVecEnv`'s."""

    def __init__(
        self,
        source: Any,
        n_players: int,
        num_areas: int,
        time_scale: float | None,
        no_graphics: bool,
        is_watched: bool,
        additional_args: Sequence[str],
        port: int | None,
        timeout: float,
    ) -> None:
        check_count("n_players", n_players)
        check_number("n_players", n_players, most=MAX_PLAYERS)
        check_count("num_areas", num_areas, most=MAX_AGENTS)
        check_number("timeout", timeout, above=0)
        check_number("time_scale", 1 if time_scale is None else time_scale, above=0, most=100)
        check_flag("no_graphics", no_graphics)
        if port is not None:
            check_count("port", port, most=65535)
        if not isinstance(additional_args, list | tuple):
            raise ValueError(f"additional_args must be a list, such as ['-level', 3], not {additional_args!r}.")
        self.executable: Path | None = None
        self.open_env = None
        if isinstance(source, str | os.PathLike):
            refuse("a build, which gets a free port", port=port)
            self.executable = find_executable(source)
        else:
            launch_options = {"no_graphics": no_graphics, "additional_args": additional_args}
            refuse("a scene that is already running", n_players=n_players > 1, **launch_options)
            if source is not None:
                settings = {"port": port, "time_scale": time_scale, "num_areas": num_areas > 1}
                refuse("an env that you opened: set that when you open it", **settings)
                self.open_env = source
        self.no_graphics, self.timeout = no_graphics and not is_watched, timeout
        self._n_players, self._num_areas, self._port = n_players, num_areas, port or EDITOR_PORT
        self._time_scale = 1.0 if is_watched else time_scale or TRAINING_TIME_SCALE
        self._arguments = ["-nographics", "-batchmode"] * self.no_graphics + list(map(str, additional_args))

    def launch(self, seed: int | None) -> list[Scene]:
        # These need the extra, which `import_mlagents` has found by now.
        from sb3_arena.envs.unity.open_env import OpenScene
        from sb3_arena.envs.unity.player import Player
        from sb3_arena.envs.unity.protocols import connect

        if self.open_env is not None:
            return [OpenScene(self.open_env)]
        with ExitStack() as on_failure:
            players = []
            for _ in range(self._n_players):
                players.append(Player(self.executable, self._arguments, self._port, self.timeout))
                on_failure.callback(players[-1].close)
            scenes = [
                connect(player, derive_seed(seed, f"player {number}"), self._time_scale, self._num_areas)
                for number, player in enumerate(players)
            ]
            on_failure.pop_all()
        return scenes


@dataclass(frozen=True)
class _Plan:
    """What the first scene showed. It fixes the spaces, so every later one gets the same seats."""

    lineup: Lineup
    kinds: list[Kind]


class Casting:
    """Checks which agents are to play together, and seats them. The arguments are `UnityVecEnv`'s."""

    def __init__(
        self,
        behavior_name: str | Sequence[str] | None,
        agents_per_match: MatchSize | None,
        matches: Sequence[Sequence[int]] | None,
        max_agents: int | Mapping[str, int] | None,
        census_steps: int,
    ) -> None:
        names = behavior_name if isinstance(behavior_name, list | tuple) else [behavior_name]
        if behavior_name is not None and not all(isinstance(name, str) for name in names):
            raise ValueError(f"behavior_name must be a name or a list of names, not {behavior_name!r}.")
        self._names: list[Any] = [] if behavior_name is None else list(names)
        if agents_per_match not in (None, "auto"):
            check_count('agents_per_match, unless it is "auto",', agents_per_match)
        if matches is not None:
            _check_matches(matches, None if agents_per_match == "auto" else agents_per_match)
            refuse("matches that are listed", max_agents=max_agents)
        limits = max_agents if isinstance(max_agents, Mapping) else {} if max_agents is None else {"": max_agents}
        for limit in limits.values():
            check_count("max_agents", limit, most=MAX_AGENTS)
        check_count("census_steps", census_steps, least=0)
        self._match_size, self._matches, self._limits = agents_per_match, matches, limits
        self._census_steps = census_steps if matches is None else 0
        self._plan: _Plan | None = None

    def seat(self, scenes: Sequence[Scene], no_graphics: bool, timeout: float) -> Stage:
        """Find out who is in these new scenes, and bring them to their first decisions."""
        awaited = [*self._names, *filter(None, map(str, self._limits))]
        awaited_ids = [agent_id for match in self._matches or () for agent_id in match]
        for scene in scenes:
            scene.send_reset()
        seatings, played = [], []
        for scene in scenes:
            # The course's builds list all their agents at once. Idle steps would spoil Tennis's first episode, since a
            # reset leaves the ball where it is.
            n_steps = 0 if project_of(scene.behaviors) else self._census_steps
            census = Census(scene, n_steps, awaited, awaited_ids)
            names = self.playing_in(scene)
            if no_graphics and census.has_blank_camera(names):
                raise ValueError("This scene has cameras, which see nothing with no_graphics=True. Leave it out.")
            seatings.append(Seating(scene, *self._line_up(scene, census, names), self._names, bool(self._matches)))
            if n_steps or not seatings[-1].read(census.last_report):
                played.append(seatings[-1])
        stage = Stage(seatings, timeout)
        stage.reset(played)
        return stage

    def playing_in(self, scene: Scene) -> list[str]:
        """The full names of the behaviours to train, of those that have reported."""
        return [name for name in scene.behaviors if not self._names or is_named(name, self._names)]

    def _line_up(self, scene: Scene, census: Census, names: list[str]) -> tuple[Lineup, list[Kind]]:
        agents = census.agents(names)
        if self._matches is not None:
            lineup = line_up_as_listed(agents, self._matches)
        else:
            limits = {name: self._limit_of(name) for name in names}
            try:
                lineup = line_up(agents, self._size_in(scene, agents), limits)
            except ValueError:
                if self._plan is None:
                    raise
                lineup = Lineup([], 0)
        kinds = [kind_in(scene, agent.behavior_name) for agent in lineup.agents]
        self._plan = plan = self._plan or _Plan(lineup, kinds)
        if (kinds, lineup.match_size) != (plan.kinds, plan.lineup.match_size):  # Agents will fill them as they come.
            empty_seats = [agent._replace(group=0, id=NOBODY) for agent in plan.lineup.agents]
            lineup = Lineup(empty_seats, plan.lineup.match_size)
        return lineup, plan.kinds

    def _size_in(self, scene: Scene, agents: Sequence[Agent]) -> MatchSize:
        kinds = {kind_in(scene, agent.behavior_name) for agent in agents}
        if self._match_size is None:
            return 1 if len({kind.behavior for kind in kinds}) == 1 else "auto"
        if self._match_size == "auto" and len(kinds) == 1 and not any(agent.group for agent in agents):
            return 2 if project_of(scene.behaviors) == "Tennis" else 1
        return self._match_size

    def _limit_of(self, name: str) -> int:
        return next((self._limits[key] for key in (name, base_name(name), "") if key in self._limits), 0)


def _check_matches(matches: Sequence[Sequence[int]], size: Any) -> None:
    lists = list | tuple | range
    if not (isinstance(matches, lists) and matches and all(isinstance(match, lists) and match for match in matches)):
        raise ValueError(f"matches must list the ids of each match, such as [[0, 2], [1, 3]], not {matches!r}.")
    size = size or len(matches[0])
    for match in matches:
        if len(match) != size:
            raise ValueError(f"Each of matches must have {size} agents, and {list(match)} does not.")
        for agent_id in match:
            check_count("An id in matches", agent_id, least=0)
