"""What a step of the scenes means for each parallel env: its observation, its reward, its done flag and its info."""

import time
from typing import Any

import numpy as np
from stable_baselines3.common.vec_env.base_vec_env import VecEnvStepReturn

from sb3_arena.common.masks import MASK_KEY
from sb3_arena.envs.unity.errors import UnityError
from sb3_arena.envs.unity.layout import Layout, Readings
from sb3_arena.envs.unity.matches import Finish, Matches
from sb3_arena.envs.unity.seating import Ending
from sb3_arena.envs.unity.stage import Stage

Info = dict[str, Any]


class Episodes:
    """Follows the episode of each parallel env, and reports it as SB3 and the multi-agent contract expect.

    :param stage: the scenes.
    :param layout: the spaces of one parallel env.
    :param score_rule: how the totals of a team's agents make its score.
    :param is_guessed: whether agents that play together were paired by their order alone.
    """

    def __init__(self, stage: Stage, layout: Layout, score_rule: str, is_guessed: bool) -> None:
        self._stage, self._layout, self._score_rule = stage, layout, score_rule
        self._is_match, self._match_size = layout.form != "single", len(layout.roster)
        self.n_envs = stage.n_seats // self._match_size
        agents = stage.seatings[0].agents
        has_groups = any(agent.group for agent in agents)
        self._matches = Matches(self.n_envs, self._match_size, has_groups)
        self._doubts_pairing = is_guessed and len(agents) > self._match_size and not has_groups
        self._totals = np.zeros((self.n_envs, self._match_size))
        self._n_steps, self._starts, self._start_time = 0, np.zeros(self.n_envs, int), time.time()
        self._ones = np.ones(self._match_size, np.float32)
        #: The latest ones.
        self.observations: Any = None

    def start(self, stage: Stage) -> list[Info]:
        """Begin on a stage that is new or has been reset. Returns the infos of its first observations."""
        self._stage = stage
        self._totals[:], self._starts[:] = 0, self._n_steps
        self._matches.start(stage.acting())
        self.observations = self._layout.observe(self._readings())
        return self._turn_infos()

    def finish_step(self, reset_infos: list[Info]) -> VecEnvStepReturn:
        """Wait for the stage. The info of each new episode's first observation is put into `reset_infos`."""
        rewards, endings = self._stage.finish_step()
        matches, acted, was_regular = self._matches, self._matches.acting, self._matches.is_regular
        finishes = matches.advance(endings, self._stage.acting())
        readings = self._readings()
        observations, infos = self._layout.observe(readings), self._turn_infos()
        agent_rewards = rewards.reshape(self._totals.shape)
        self._totals += agent_rewards
        self._n_steps += 1
        dones = np.zeros(self.n_envs, bool)
        if finishes:
            last_observations = self._last_observations(finishes, endings, readings)
            for finish, last in zip(finishes, last_observations, strict=True):
                dones[finish.match], reset_infos[finish.match] = True, infos[finish.match]
                infos[finish.match] = self._last_info(finish, last, endings)
        if self._is_match:
            for index, info in enumerate(infos):
                info["agent_rewards"] = agent_rewards[index]
            rewards = agent_rewards.dot(self._ones)  # Cheaper than sum().
            if self._doubts_pairing and not matches.is_regular:
                self._check_pairing()
        elif not (was_regular and matches.is_regular):
            # As in `AgentsAsSlots`, a single agent that waits keeps what it last saw, from which a value can be judged.
            waiting = matches.waiting()[:, 0]
            for part, earlier in zip(_parts(observations), _parts(self.observations), strict=True):
                part[waiting] = earlier[waiting]
            for info, has_acted in zip(infos, acted[:, 0].tolist(), strict=True):
                info["is_absent"] = not has_acted
        self.observations = observations
        return observations, rewards, dones, infos

    def _readings(self) -> Readings:
        return {behavior: self._stage.readings(behavior) for behavior in self._layout.positions}

    def _turn_infos(self) -> list[Info]:
        """Who may do what on the latest observations."""
        if self._matches.is_regular:
            infos: list[Info] = [{} for _ in range(self.n_envs)]
        else:
            pairs = zip(self._matches.acting.copy(), self._matches.out(), strict=True)
            infos = [{"agents_acting": acting, "agents_out": out} for acting, out in pairs]
        if self._layout.n_options:
            for info, mask in zip(infos, self._layout.masks(self._stage.forbidden), strict=True):
                info[MASK_KEY] = mask
        return infos

    def _last_observations(self, finishes: list[Finish], endings: dict[int, Ending], readings: Readings) -> list[Any]:
        """What the agents of these matches saw as they ended. Those that had left before see zeros."""
        if not next(iter(endings.values())).readings:  # API-4 never shows the final state.
            return [_row(self.observations, finish.match, copy=True) for finish in finishes]
        last = {}
        for behavior, positions in self._layout.positions.items():
            rows = []
            for match, still_in in finishes:
                for row, position in enumerate(positions, match * len(positions)):
                    if ending := endings.get(match * self._match_size + position):
                        rows.append(ending.readings)
                    else:
                        plays_on = still_in is not None and still_in[position]
                        rows.append([sensor[row] * plays_on for sensor in readings[behavior]])
            last[behavior] = [np.array(sensor) for sensor in zip(*rows, strict=True)]
        observations = self._layout.observe(last)
        return [_row(observations, row) for row in range(len(finishes))]

    def _last_info(self, finish: Finish, last_observation: Any, endings: dict[int, Ending]) -> Info:
        match, still_in = finish
        info: Info = {"terminal_observation": last_observation, "TimeLimit.truncated": still_in is not None}
        if self._is_match:
            info.update(self._layout.roster.scores(self._totals[match], self._score_rule))
            if still_in is not None and not still_in.all():
                seats = range(match * self._match_size, (match + 1) * self._match_size)
                has_observation = self._matches.acting[match] | [seat in endings for seat in seats]
                info.update(agents_acting=still_in & has_observation, agents_out=~still_in)
        info["episode"] = {
            "r": info["match_score"] if self._is_match else self._totals.item(match, 0),
            "l": self._n_steps - self._starts.item(match),
            "t": time.time() - self._start_time,
        }
        self._totals[match], self._starts[match] = 0, self._n_steps
        return info

    def _check_pairing(self) -> None:
        """A wrong pairing shows at the first ending: a whole match's worth of agents restart, in several matches."""
        restarted = self._matches.restarted()
        self._doubts_pairing = not restarted.any()
        if restarted.any(1).sum() > 1 and restarted.sum() % self._match_size == 0:
            ids = self._stage.agent_ids()
            raise UnityError(
                f"The agents {ids[restarted][:12].tolist()} restarted together, and the other agents of their matches, "
                f"such as {ids[restarted.any(1)][0].tolist()}, played on. They seem to be paired wrongly: list each "
                "match's ids in `matches`."
            )

    def scores(self) -> np.ndarray:
        """The score so far of each parallel env's episode."""
        roster = self._layout.roster
        return np.array([roster.scores(totals, self._score_rule)["match_score"] for totals in self._totals])


def _parts(observations: Any) -> list[np.ndarray]:
    return list(observations.values()) if isinstance(observations, dict) else [observations]


def _row(observations: Any, index: int, copy: bool = False) -> Any:
    if isinstance(observations, dict):
        return {key: _row(part, index, copy) for key, part in observations.items()}
    return observations[index].copy() if copy else observations[index]
