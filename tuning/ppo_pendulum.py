"""Any algorithm that `train` knows can be tuned, given a space."""

from pathlib import Path

from sb3_arena.tuning import tune

if __name__ == "__main__":
    space = Path(__file__).parent / "spaces" / "ppo.yml"
    tune("ppo", "Pendulum-v1", space=space, n_timesteps=50_000, n_trials=20, n_seeds=2, n_final_seeds=5, n_jobs=-1)
