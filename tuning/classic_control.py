"""Tune CEM or REINFORCE on a classic task, starting from its shipped config.

python tuning/classic_control.py reinforce Acrobot-v1
"""

import sys

from sb3_arena.tuning import tune

if __name__ == "__main__":
    algo, env_id = sys.argv[1:] or ("cem", "Pendulum-v1")
    tune(algo, env_id, n_trials=40, n_jobs=-1)
