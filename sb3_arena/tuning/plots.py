"""A study's two pictures: how the search went, and which keys mattered."""

import math
from itertools import accumulate
from pathlib import Path
from typing import Any

import optuna
from optuna.trial import FrozenTrial, TrialState

from sb3_arena.common.files import atomic_write
from sb3_arena.tuning.scoring import Scoring
from sb3_arena.zoo.results.drawing import STYLE

LEAST_FOR_IMPORTANCE = 10


def importances(order: list[FrozenTrial]) -> dict[str, float]:
    """Each param's share in setting the best quarter of `order` apart.

    It goes by rank, so that pruned and diverged trials, which say the most about what goes wrong, are counted too.
    """
    study = optuna.create_study(direction="minimize")
    for rank, trial in enumerate(order):
        study.add_trial(optuna.create_trial(value=rank, params=trial.params, distributions=trial.distributions))
    evaluator = optuna.importance.PedAnovaImportanceEvaluator(target_quantile=0.25)
    return optuna.importance.get_param_importances(study, evaluator=evaluator)


def draw_plots(folder: Path, order: list[FrozenTrial], scoring: Scoring, start: float) -> None:
    import matplotlib
    from matplotlib.figure import Figure

    with matplotlib.rc_context(STYLE):
        history, importance = (Figure((7, 4.2), layout="constrained") for _ in range(2))
        _draw_history(
            history.add_subplot(title=folder.name, xlabel="Trial", ylabel=scoring.title), order, scoring, start
        )
        _draw_importance(importance.add_subplot(title=folder.name, xlabel="Importance"), order)
        for name, figure in ("history", history), ("importance", importance):
            with atomic_write(folder / f"{name}.png") as file:
                figure.savefig(file, format="png", dpi=120)


def _draw_history(axes: Any, order: list[FrozenTrial], scoring: Scoring, start: float) -> None:
    def points(state: TrialState) -> tuple[list[int], list[float]]:
        pairs = sorted((t.number, t.values[0]) for t in order if t.state == state and math.isfinite(t.values[0]))
        return [number for number, _ in pairs], [value for _, value in pairs]

    numbers, values = points(TrialState.COMPLETE)
    best = list(accumulate(values, lambda *pair: max(pair, key=scoring.signed)))
    axes.plot(*points(TrialState.PRUNED), "x", color="0.6", markersize=4, label="pruned, as it stood")
    axes.plot(numbers, values, "o", markersize=4, label="complete")
    axes.step([*numbers, max(trial.number for trial in order)], [*best, best[-1]], where="post", label="best so far")
    if math.isfinite(start):
        axes.axhline(start, color="0.2", linestyle="--", linewidth=1, label="starting config")
    axes.set_yscale("linear" if scoring.target_score is None or min(values) <= 0 else "log")
    axes.xaxis.get_major_locator().set_params(integer=True)
    axes.grid(alpha=0.25)
    axes.figure.legend(loc="outside lower center", ncols=4, fontsize="small", frameon=False)


def _draw_importance(axes: Any, order: list[FrozenTrial]) -> None:
    if len(order) < LEAST_FOR_IMPORTANCE:
        axes.text(0.5, 0.5, f"This needs {LEAST_FOR_IMPORTANCE} trials.", ha="center")
        return
    shares = importances(order)
    axes.bar_label(axes.barh(list(shares), list(shares.values())), fmt="{:.0%}", padding=3)
    axes.invert_yaxis()
