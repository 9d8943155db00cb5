"""MADDPG on the Tennis simulator, for the fewest episodes until it scores 0.5: what counts where episodes are slow."""

from sb3_arena.tuning import tune

if __name__ == "__main__":
    tune(
        "maddpg",
        "sb3_arena/Tennis-v0",
        objective="episodes",
        target_score=0.5,
        n_trials=30,
        n_seeds=2,
        n_final_seeds=5,
        n_jobs=-1,
    )
