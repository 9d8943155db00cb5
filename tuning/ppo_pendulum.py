"""Any algorithm that `train` knows can be tuned. PPO has a default space; for others, pass `space="my_space.yml"`."""

from sb3_arena.tuning import tune

if __name__ == "__main__":
    tune("ppo", "Pendulum-v1", n_timesteps=50_000, n_trials=20, n_seeds=2, n_final_seeds=5, n_jobs=-1)
