"""Could CEM's and REINFORCE's own defaults be bettered? This searches around them for the fewest steps on CartPole."""

from pathlib import Path

from sb3_arena.tuning import tune

HERE = Path(__file__).parent

if __name__ == "__main__":
    for algo in "cem", "reinforce":
        tune(
            algo,
            "CartPole-v1",
            conf_file=HERE / f"{algo}_defaults.yml",
            space=HERE / "spaces" / f"around_{algo}_defaults.yml",
            target_score=475,
            n_seeds=6,
            n_trials=40,
            n_final_seeds=25,
            n_jobs=-1,
            study_name=f"{algo}-defaults",
        )
