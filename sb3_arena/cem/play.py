"""Playing a round on a VecEnv, step by step. The learner's own env and each worker's copy run this same code."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from gymnasium import spaces
from stable_baselines3.common.vec_env import VecEnv, unwrap_vec_normalize, unwrap_vec_wrapper

from sb3_arena.cem.acting import Actors
from sb3_arena.cem.generation import CUTS, EPISODES, REWARDS, STEPS, Generation, InPlay, Round
from sb3_arena.cem.policies import MlpPolicy
from sb3_arena.common.checks import check_finite
from sb3_arena.common.compiled import compiled
from sb3_arena.common.masks import MaskReader
from sb3_arena.common.monitor import EpisodeMonitor
from sb3_arena.envs.plain import plain_reward
from sb3_arena.envs.sequential import SequentialVecEnv

Infos = list[dict[str, Any]]
#: Actions, new observations, rewards, dones and infos, and the envs whose episodes ended unseen by their monitors.
Step = tuple[Any, Any, np.ndarray, np.ndarray, Infos, Sequence[int]]
#: The last info of each episode of a round, by step and then by env.
LastInfos = dict[int, dict[int, dict[str, Any]]]


@compiled
def _add_episodes(tally: np.ndarray, returns: np.ndarray, starts: np.ndarray, ended: np.ndarray, n_steps: int) -> bool:
    """Move the episodes of the envs in `ended` into the tally. Returns whether every candidate now has one."""
    for index in ended:
        tally[REWARDS, index] += returns[index]
        tally[STEPS, index] += n_steps - starts[index]
        tally[EPISODES, index] += 1
        returns[index], starts[index] = 0, n_steps
    return bool(tally[EPISODES].min() > 0)


class Player:
    """Plays candidates on `env`.

    A VecEnv steps all its envs or none, so a candidate whose episode ends early plays further ones until the round is
    over. Those that it finishes count towards its average.
    """

    def __init__(self, env: VecEnv, policy: MlpPolicy, in_play: InPlay | None = None) -> None:
        self.env, self.policy, self.in_play = env, policy, in_play
        self.mask_reader, self.actors = MaskReader(env), Actors(policy, env.num_envs)
        self.monitor, self.vec_normalize = unwrap_vec_wrapper(env, EpisodeMonitor), unwrap_vec_normalize(env)
        #: Unity and Atari take a seed only by starting their simulator anew.
        self.is_slow_to_seed = getattr(env.unwrapped, "is_slow_to_seed", False) or env.has_attr("ale")

    def steps(self, generation: Generation) -> Iterator[Step]:
        """Play the rest of a generation. Each step's bookkeeping is done before it is handed over."""
        shares_starts = generation.mirrored and not self.is_slow_to_seed
        while not generation.is_scored:
            round_ = generation.round(generation.n_rounds_played)
            in_play = self.in_play
            if in_play is None or in_play.is_over:
                in_play = self.start(round_.seed, seeds_env=shares_starts)
            for step in self.play(round_, in_play):
                if in_play.is_over:
                    generation.add(in_play.tally, in_play.activity)
                yield step

    def start(self, seed: int, seeds_env: bool) -> InPlay:
        """Begin an episode in every env. `seed` decides the sampling of actions and, if `seeds_env`, the episodes."""
        env, last, n_envs = self.env, self.in_play, self.env.num_envs
        if seeds_env:
            env.seed(seed)
        if seeds_env or last is None or (last.starts < last.n_steps).any():
            observations = env.reset()
            masks = self.mask_reader.read(observations)
        else:
            observations, masks = last.observations, last.masks
        rng = np.random.default_rng([seed, 1])
        self.in_play = InPlay(observations, masks, rng, np.zeros(n_envs), np.zeros(n_envs, int), np.zeros((4, n_envs)))
        return self.in_play

    def play(self, round_: Round, in_play: InPlay) -> Iterator[Step]:
        """Step until every candidate has finished an episode, or has been cut off at the horizon."""
        env, rows, horizon, act = self.env, self.policy.rows, round_.horizon, self.actors.of(round_, in_play)
        while not in_play.is_over:
            actions = act(rows(in_play.observations))
            observations, rewards, dones, infos = env.step(actions)
            in_play.observations, in_play.masks = observations, self.mask_reader.read(observations, infos, dones)
            in_play.returns += self.vec_normalize.get_original_reward() if self.vec_normalize else rewards
            in_play.n_steps += 1
            cut: Sequence[int] = ()
            if len(ended := dones.nonzero()[0]):
                self._score(in_play, ended)
            if in_play.n_steps >= horizon and not in_play.is_over:
                dones, cut = self._cut(in_play, dones, infos)
            yield actions, observations, rewards, dones, infos, cut

    def play_through(self, round_: Round) -> tuple[np.ndarray, LastInfos]:
        """Play a whole round from its seed, for a worker. Returns the rewards (steps, envs) and the last infos."""
        in_play, all_rewards, last_infos = self.start(round_.seed, seeds_env=True), list[np.ndarray](), {}
        if self._has_one_bare_env():
            return self._play_bare(round_, in_play)
        for _, _, rewards, dones, infos, _ in self.play(round_, in_play):
            if len(ended := dones.nonzero()[0]):
                last_infos[len(all_rewards)] = {index: infos[index] for index in ended.tolist()}
            all_rewards.append(rewards)
        return np.array(all_rewards), last_infos

    def _has_one_bare_env(self) -> bool:
        """Whether the VecEnv only passes on the vectors and rewards of one monitored env."""
        monitor, space = self.monitor, self.env.observation_space
        if self.env is not monitor or type(monitor.venv) is not SequentialVecEnv or self.env.num_envs > 1:
            return False
        is_vector = isinstance(space, spaces.Box) and len(space.shape) == 1
        is_plain = not (monitor.sides or monitor.has_lives or self.policy.overrides("rows"))
        return is_vector and is_plain and monitor.monitored_inside

    def _play_bare(self, round_: Round, in_play: InPlay) -> tuple[np.ndarray, LastInfos]:
        """Step that env itself. The VecEnv around it would add a third to a step of LunarLander."""
        monitor: Any = self.monitor
        step, act = monitor.venv.envs[0].step, self.actors.of(round_, in_play)
        rows, rewards, not_done = self.policy.rows(in_play.observations), list[float](), np.array([False])
        while True:
            rows[0], reward, terminated, truncated, info = step(act(rows)[0])
            rewards.append(plain_reward(reward))
            in_play.n_steps += 1
            if terminated or truncated or in_play.n_steps >= round_.horizon:
                break
            in_play.masks = self.mask_reader.read(rows, [info], not_done)
        as_from_vec_env = np.array(rewards, np.float32).reshape(-1, 1)
        in_play.observations, in_play.returns = rows, as_from_vec_env.cumsum(dtype=float)[-1:]
        info = {**info, "TimeLimit.truncated": truncated and not terminated, "terminal_observation": rows[0]}
        monitor.latest_infos = [info]
        if terminated or truncated:
            monitor.end_episode(0, info)
            self._score(in_play, np.array([0]))
        else:
            self._cut(in_play, not_done, [info])
        return as_from_vec_env, {in_play.n_steps - 1: {0: info}}

    def _score(self, in_play: InPlay, ended: np.ndarray) -> None:
        in_play.is_over = _add_episodes(in_play.tally, in_play.returns, in_play.starts, ended, in_play.n_steps)
        if in_play.is_over:
            check_finite("the env's rewards", in_play.tally)

    def _cut(self, in_play: InPlay, dones: np.ndarray, infos: Infos) -> tuple[np.ndarray, list[int]]:
        """End the episodes that have lasted the whole round, as a time limit would."""
        is_cut = in_play.tally[EPISODES] == 0
        indices, last = is_cut.nonzero()[0].tolist(), in_play.observations
        # Where each agent of a match is a parallel env, the monitor counts the match, once.
        n_agents = self.env.num_envs // self.monitor.num_envs if self.monitor else 1
        for index in indices:
            own = {"r": in_play.returns.item(index), "l": in_play.n_steps, "t": 0.0}
            infos[index]["episode"] = self.monitor.so_far(index // n_agents) if self.monitor else own
            infos[index]["TimeLimit.truncated"] = True
            infos[index]["terminal_observation"] = (
                {key: part[index] for key, part in last.items()} if isinstance(last, dict) else last[index]
            )
        self._score(in_play, is_cut.nonzero()[0])
        in_play.tally[CUTS], in_play.starts[is_cut] = is_cut, 0  # To the env they go on, so it needs a reset.
        return dones | is_cut, [index for index in indices if index % n_agents == 0]
