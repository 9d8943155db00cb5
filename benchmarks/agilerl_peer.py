"""AgileRL's MATD3 on an MPE game, with the settings of its speaker-listener tutorial.

AgileRL pins an older PettingZoo, so this runs in an environment of its own, with `agilerl==2.58.0`, `mpe2`, `psutil`
and `peft`, which it imports without declaring it:

    python -m benchmarks.agilerl_peer simple_speaker_listener_v4 simple_spread_v4
"""

import sys
from contextlib import suppress
from functools import partial
from importlib import import_module

import psutil
import torch
from agilerl.algorithms import MATD3
from agilerl.algorithms.core.registry import HyperparameterConfig, RLParameter
from agilerl.components.replay_buffer import ReplayBuffer
from agilerl.hpo.mutation import Mutations
from agilerl.hpo.tournament import TournamentSelection
from agilerl.training.train_multi_agent_off_policy import train_multi_agent_off_policy
from agilerl.utils.utils import make_multi_agent_vect_envs

from benchmarks.harness import FIRST_SEED
from benchmarks.mpe_matches import AGILERL_RUNS, fingerprint, make_game, mean_returns

CPU_SECONDS = 600
N_ENVS, POPULATION, STEPS_BETWEEN_SELECTIONS = 8, 4, 10_000


class OutOfTime(Exception):
    pass


def cpu_seconds() -> float:
    """Of this process and its envs' processes."""
    me = psutil.Process()
    return sum(sum(process.cpu_times()[:2]) for process in [me, *me.children(recursive=True)])


class ScoredTournament(TournamentSelection):
    """Records the score of each generation's elite on fresh episodes. The clock stands meanwhile."""

    def __init__(self, game: str) -> None:
        super().__init__(tournament_size=2, elitism=True, population_size=POPULATION)
        self.game, self.start, self.steps = game, cpu_seconds(), 0

    def select(self, population, *args, **kwargs):
        selected = super().select(population, *args, **kwargs)
        seconds, elite = cpu_seconds() - self.start, selected[0].clone()
        self.steps += POPULATION * STEPS_BETWEEN_SELECTIONS
        elite.set_training_mode(False)

        def act(observations):
            actions, _ = elite.get_action({name: each[None] for name, each in observations.items()})
            return {name: each[0] for name, each in actions.items()}

        score = sum(mean_returns(make_game(self.game, continuous_actions=True), act).values())
        AGILERL_RUNS.put(game=self.game, steps=self.steps, seconds=seconds, score=score, physics=fingerprint(self.game))
        if seconds >= CPU_SECONDS:
            raise OutOfTime
        self.start = cpu_seconds() - seconds
        return selected


def train(game: str) -> None:
    torch.set_num_threads(1)
    torch.manual_seed(FIRST_SEED)
    env = make_multi_agent_vect_envs(
        partial(import_module(f"mpe2.{game}").parallel_env, continuous_actions=True), N_ENVS
    )
    searched = HyperparameterConfig(
        lr_actor=RLParameter(min=1e-4, max=1e-2),
        lr_critic=RLParameter(min=1e-4, max=1e-2),
        batch_size=RLParameter(min=8, max=512, dtype=int),
        learn_step=RLParameter(min=20, max=200, dtype=int, grow_factor=1.5, shrink_factor=0.75),
    )
    population = [
        MATD3(
            [env.single_observation_space(name) for name in env.agents],
            [env.single_action_space(name) for name in env.agents],
            env.agents,
            index=index,
            vect_noise_dim=N_ENVS,
            hp_config=searched,
            net_config={
                "latent_dim": 64,
                "encoder_config": {"hidden_size": [64]},
                "head_config": {"hidden_size": [64]},
            },
            batch_size=128,
            lr_actor=1e-4,
            lr_critic=1e-3,
            learn_step=100,
        )  # Its defaults for the noise, gamma, tau and the actors' delay are the tutorial's.
        for index in range(POPULATION)
    ]
    mutations = Mutations(
        0.2, architecture=0.2, new_layer_prob=0.2, parameters=0.2, activation=0, rl_hp=0.2, rand_seed=1
    )
    with suppress(OutOfTime):
        train_multi_agent_off_policy(
            env,
            game,
            "MATD3",
            population,
            ReplayBuffer(100_000),
            max_steps=2_000_000,
            evo_steps=STEPS_BETWEEN_SELECTIONS,
            selection_strategy=ScoredTournament(game),
            mutation=mutations,
            verbose=False,
        )
    env.close()


if __name__ == "__main__":
    for name in sys.argv[1:]:
        train(name)
