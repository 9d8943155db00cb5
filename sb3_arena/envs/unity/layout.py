"""Between the arrays of seats and the observations and actions of parallel envs."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict
from typing import Any, Literal

import numpy as np
from gymnasium import spaces

from sb3_arena.common.action_parts import ActionParts
from sb3_arena.common.features import SMALLEST_CNN_SIDE
from sb3_arena.common.labels import labelled
from sb3_arena.common.roster import Roster
from sb3_arena.common.teams import Teams, grouped
from sb3_arena.envs.unity.description import UnityAgent
from sb3_arena.envs.unity.errors import UnityError
from sb3_arena.envs.unity.scene import Behavior

#: For each Behavior, an array for each sensor, with a row for each of its seats.
Readings = Mapping[Behavior, Sequence[np.ndarray]]
#: One agent for each env; a match as its roster joins it; or a match of like agents, one above the other.
Form = Literal["single", "joined", "stacked"]


def byte_sensors(shapes: Sequence[tuple[int, ...]], uint8_pictures: bool | None) -> tuple[int, ...]:
    """The sensors to observe as bytes. In a Dict, SB3 gives every such one a CNN, so small ones are left as floats."""
    used = [sensor for sensor, shape in enumerate(shapes) if math.prod(shape)]
    pictures = [sensor for sensor in used if len(shapes[sensor]) == 3 and uint8_pictures is not False]
    if uint8_pictures is None and len(used) > 1:
        return tuple(sensor for sensor in pictures if min(shapes[sensor][1:]) >= SMALLEST_CNN_SIDE)
    return tuple(pictures)


def make_roster(agents: Sequence[UnityAgent], teams: Teams | Literal[False] | None, form: Form) -> Roster:
    """Name a match's agents by behaviour and number, as in `Striker_0`.

    :param agents: those of one match.
    :param teams: None for Unity's own, and False for one team of all.
    :param form: "stacked" gives discrete options as scores.
    """
    names = [f"{agent.name}_{[x.name for x in agents[:i]].count(agent.name)}" for i, agent in enumerate(agents)]
    if teams is None:
        teams = {team: [names[i] for i in own] for team, own in sorted(grouped(x.team for x in agents).items())}
    action_spaces = [_scores_space(agent) if form == "stacked" else _own_action_space(agent) for agent in agents]
    observation_spaces = [agent.observation_space for agent in agents]
    return Roster.of(names, observation_spaces, action_spaces, {"all": names} if teams is False else teams)


def _own_action_space(agent: UnityAgent) -> spaces.Space:
    parts: list[spaces.Space] = [spaces.Box(-1, 1, (agent.n_continuous,))] if agent.n_continuous else []
    if branches := agent.branches:
        parts.append(spaces.MultiDiscrete([*branches]) if len(branches) > 1 else spaces.Discrete(branches[0]))
    return spaces.Tuple(parts) if len(parts) > 1 else parts[0]


def _scores_space(agent: UnityAgent) -> spaces.Box:
    return spaces.Box(-1, 1, (agent.n_continuous + sum(agent.branches),))


def _stacked(space: Any, n_agents: int) -> spaces.Space:
    if isinstance(space, spaces.Dict):
        return spaces.Dict({key: _stacked(part, n_agents) for key, part in space.items()})
    return spaces.Box(np.stack([space.low] * n_agents), np.stack([space.high] * n_agents), dtype=space.dtype.type)


class Layout:
    """The spaces of one parallel env, and where each agent's values lie in them.

    :param agents: those of one env.
    :param roster: of the same agents.
    :param form: how their spaces make the env's.
    """

    def __init__(self, agents: Sequence[UnityAgent], roster: Roster, form: Form) -> None:
        for agent in agents:
            if not agent.parts or not (agent.n_continuous or agent.branches):
                lacking = "actions" if agent.parts else "sensors"
                raise UnityError(f"The agents of {agent.name} have no {lacking}. Give them some in Unity.")
        self.roster, self.form = roster, form
        behaviors = [Behavior(agent.sensor_shapes, agent.n_continuous, agent.branches) for agent in agents]
        #: The positions in a match of the agents with each Behavior.
        self.positions = {own: [i for i, other in enumerate(behaviors) if other == own] for own in behaviors}
        self._agents = dict(zip(behaviors, agents, strict=True))
        if form == "stacked" and len(self.positions) > 1:
            raise ValueError("stack_agents needs agents with equal sensors and actions. Leave it out.")

        self.observation_space: spaces.Space
        action_space: spaces.Space
        if form == "single":  # SB3 has no space for hybrid actions.
            self.observation_space, action_space = agents[0].observation_space, roster.action_spaces[0]
            action_space = _scores_space(agents[0]) if isinstance(action_space, spaces.Tuple) else action_space
        elif form == "stacked":
            self.observation_space = _stacked(agents[0].observation_space, len(agents))
            action_space = roster.action_space
        else:
            self.observation_space, action_space = roster.observation_space, roster.action_space
        self.action_space = labelled(action_space, behaviors=[asdict(agent) for agent in agents])
        self._takes_choices = not isinstance(action_space, spaces.Box)
        self._action_parts = {own: ActionParts(_own_action_space(agent)) for own, agent in self._agents.items()}
        sizes = [sum(agent.branches) for agent in agents]
        self.n_options = sum(sizes)
        mask_slices = [slice(end - size, end) for size, end in zip(sizes, np.cumsum(sizes), strict=True)]
        self._observation_columns = self._columns(roster.observation_slices)
        self._action_columns, self._mask_columns = self._columns(roster.action_slices), self._columns(mask_slices)
        # With one Behavior, an array of seats needs only a new shape, unless a roster flattens its several parts.
        self._only_reshapes = form != "joined" or (len(self.positions) == 1 and len(agents[0].parts) == 1)

    def _columns(self, slices: Sequence[slice]) -> dict[Behavior, np.ndarray]:
        return {own: np.r_[tuple(slices[i] for i in positions)] for own, positions in self.positions.items()}

    def observe(self, readings: Readings) -> Any:
        """The observations of as many envs as these readings fill."""
        space: Any = self.observation_space
        if self._only_reshapes:
            ((behavior, agent),) = self._agents.items()
            parts = agent.observe(readings[behavior])
            if len(parts) == 1:
                return parts[0].reshape(-1, *space.shape)
            return {key: part.reshape(-1, *space[key].shape) for key, part in zip(agent.parts, parts, strict=True)}
        rows = {
            behavior: np.hstack([part.reshape(len(part), -1) for part in agent.observe(readings[behavior])])
            for behavior, agent in self._agents.items()
        }
        return self._joined(rows, self._observation_columns, space.dtype).reshape(-1, *space.shape)

    def masks(self, forbidden: Callable[[Behavior], np.ndarray]) -> np.ndarray:
        """(envs, options): True where an option is allowed, with the agents' options end to end."""
        return ~self._joined({own: forbidden(own) for own in self.positions}, self._mask_columns, bool)

    def _joined(self, rows: dict[Behavior, np.ndarray], columns: dict[Behavior, np.ndarray], dtype: Any) -> np.ndarray:
        first = next(iter(rows))
        joint = np.empty((len(rows[first]) // len(self.positions[first]), sum(map(len, columns.values()))), dtype)
        for behavior, own in columns.items():
            joint[:, own] = rows[behavior].reshape(len(joint), len(own))
        return joint

    def seat_actions(
        self, actions: np.ndarray, forbidden: Callable[[Behavior], np.ndarray], rng: np.random.Generator
    ) -> dict[Behavior, np.ndarray]:
        """A row for each env -> a row for each seat: the continuous values, then the discrete choices.

        Scenes do not check for a forbidden choice, since Unity's trainer never makes one. So none gets past here.
        """
        # One call, where np.isfinite(...).all() is several: with few agents, calls are the whole cost.
        if not math.isfinite(np.vdot(actions, actions)):
            raise FloatingPointError("NaN or infinity in the actions given to Unity. Check the policy's weights.")
        by_behavior = {}
        for behavior, positions in self.positions.items():
            own = actions
            if len(self.positions) > 1:
                own = actions.reshape(len(actions), -1)[:, self._action_columns[behavior]]
            rows = own.reshape(len(actions) * len(positions), -1)
            if self._takes_choices:
                rows = self._allowed_choices(rows, behavior, ~forbidden(behavior), rng)
            elif behavior.branches:
                values, scores = np.split(rows, [behavior.n_continuous], 1)
                rows = np.hstack([values, self._action_parts[behavior].best_choices(scores, ~forbidden(behavior))])
            by_behavior[behavior] = rows
        return by_behavior

    def _allowed_choices(
        self, choices: np.ndarray, behavior: Behavior, allowed: np.ndarray, rng: np.random.Generator
    ) -> np.ndarray:
        """Replace each forbidden choice by an allowed one at random, for algorithms that know nothing of masks."""
        if not ((choices >= 0) & (choices < behavior.branches) & (choices % 1 == 0)).all():
            raise ValueError(f"Actions must lie in {self.action_space}, not {choices.tolist()}.")
        options = choices.astype(int) + np.cumsum([0, *behavior.branches[:-1]])
        is_allowed = np.take_along_axis(allowed, options, 1)
        if is_allowed.all():
            return choices
        others = self._action_parts[behavior].best_choices(rng.random(allowed.shape), allowed)
        return np.where(is_allowed, choices, others)
