"""Every fair config ends CartPole at 500, so tune for the steps that it takes to get there."""

from sb3_arena.tuning import tune

if __name__ == "__main__":
    for algo in "cem", "reinforce":
        tune(algo, "CartPole-v1", target_score=475, n_timesteps=20_000, n_seeds=8, n_trials=40, n_jobs=-1)
