"""REINFORCE on Pong from the screen. A run takes minutes, so trials have one seed, and fresh seeds judge the best."""

from sb3_arena.tuning import tune

if __name__ == "__main__":
    tune("reinforce", "sb3_arena/Pong-v0", n_trials=30, n_seeds=1, n_finalists=2, n_final_seeds=3, n_jobs=-1)
