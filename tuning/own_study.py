"""A study of your own: Optuna's loop, sampler and pruner, with our scoring on several seeds."""

import optuna

from sb3_arena.tuning import Objective

objective = Objective("cem", "Acrobot-v1", n_seeds=3)


def score(trial: optuna.Trial) -> float:
    n_top = trial.suggest_int("n_top", 1, 8)
    pop_size = n_top * trial.suggest_int("children_per_parent", 2, 8)
    return objective.score(trial, {"n_top": n_top, "pop_size": pop_size})


if __name__ == "__main__":
    study = optuna.create_study(direction=objective.direction, pruner=optuna.pruners.MedianPruner())
    study.optimize(score, n_trials=20)
    print(objective.config_of(study.best_trial))
