"""Compare settings of REINFORCE and PongPolicy on the stand-in emulator, which is how the defaults were chosen.

python -m tuning.pong_search centred "{}" "{gae_lambda: 0.7}" "{policy_kwargs: {gain: 2}}"
"""

import argparse

import yaml
from stable_baselines3.common.vec_env import VecEnv

from sb3_arena import REINFORCE
from sb3_arena.common.monitor import EpisodeMonitor
from sb3_arena.zoo.runs.evaluation import evaluate
from tuning.pong_stand_in import StandInAlePong, StandInPong

N_ENVS, MOST_STEPS = 8, 27_000


def stand_in(observation: str) -> VecEnv:
    """With "centred" it stands for ALE/Pong-v5, and otherwise for sb3_arena/Pong-v0."""
    if observation == "centred":
        return EpisodeMonitor(StandInAlePong(N_ENVS, MOST_STEPS, observation, sticky_actions=0.25, noop_max=0))
    return EpisodeMonitor(StandInPong(N_ENVS, MOST_STEPS, observation))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("observation", choices=StandInAlePong.observations)
    parser.add_argument("settings", nargs="+", type=yaml.safe_load, help="REINFORCE's arguments, as a YAML mapping")
    parser.add_argument("--steps", type=int, default=300_000)
    parser.add_argument("--n-seeds", type=int, default=2)
    arguments = parser.parse_args()
    for settings in arguments.settings:
        for seed in range(arguments.n_seeds):
            model = REINFORCE("PongPolicy", stand_in(arguments.observation), seed=seed, **settings)
            model.learn(arguments.steps)
            score = evaluate(model, stand_in(arguments.observation), N_ENVS, True, seed, MOST_STEPS).mean
            print(f"{settings}, seed {seed}: {score:+.1f}", flush=True)
