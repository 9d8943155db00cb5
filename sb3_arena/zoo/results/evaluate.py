"""Scoring any model on any env, and telling the result."""

from collections.abc import Sequence
from typing import Any

from sb3_arena.common.scores import AGENT, TEAM
from sb3_arena.common.seeding import derive_seed
from sb3_arena.zoo.runs.agent import borrowed_agent, load_opponent
from sb3_arena.zoo.runs.evaluation import MAX_EPISODE_STEPS, Evaluation


def evaluate(
    model: Any,
    env: Any = None,
    n_episodes: int = 100,
    deterministic: bool | None = None,
    seed: int | None = 0,
    max_episode_steps: int = MAX_EPISODE_STEPS,
    *,
    team: str | None = None,
    opponent: Any = None,
    metrics: Sequence[str] = (),
    **options: Any,
) -> Evaluation:
    """Score a model on whole episodes, without favouring short ones.

    Where the game has rival teams, the model plays each in turn, and scores its weakest side's lead over random play.

    :param model: any SB3 algorithm, a saved ``.zip``, a run folder, or what `load_agent` gives.
    :param env: an id, or an env of any kind that our algorithms take. None is the run's own.
    :param n_episodes: how many to play, for each team that the model plays.
    :param deterministic: False samples the actions. None is True, except for the ids of Atari and MiniGrid.
    :param seed: picks the episodes and the sampled actions. None picks new ones each time.
    :param max_episode_steps: a longer episode is cut, and counts with its score so far.
    :param team: play only this one of the rival teams, and score its points.
    :param opponent: plays the other teams: "random" (the default), "self", a model in any of the forms above, or a
        function from one agent's observation to its action.
    :param metrics: entries of an episode's last ``info`` to report, besides the monitor's keywords.
    :param options: for `load_agent`, such as ``algo`` or ``env_kwargs``.
    """
    seed = derive_seed(None, "evaluation") if seed is None else seed
    with borrowed_agent(model, env, seed=seed, **options) as agent:
        choices = {"team": team, "opponent": load_opponent(opponent), "metrics": metrics}
        return agent.evaluate(n_episodes, seed, deterministic, max_episode_steps, **choices)


def as_text(result: Evaluation) -> str:
    """What the command prints."""
    lines = [f"Score: {result}", f"Mean length: {result.lengths.mean():.1f}"]
    groups = {"Teams": result.means(TEAM), "Agents": result.means(AGENT)}
    for title, means in groups.items():
        if len(means) > 1 and not (result.sides and title == "Teams"):
            lines.append(f"{title}: " + ", ".join(f"{name} {mean:.2f}" for name, mean in means.items()))
    return "\n".join([*lines, *(f"Mean {name}: {mean:.4g}" for name, mean in _keyword_means(result).items())])


def as_data(result: Evaluation) -> dict[str, Any]:
    """What ``--json`` prints of the episodes."""
    sides = {
        team: {
            **as_data(side.evaluation),
            "random_mean": float(side.random_scores.mean()),
            "random_std": float(side.random_scores.std()),
            "lead": float(side.leads.mean()),
        }
        for team, side in result.sides.items()
    }
    return {
        "mean": result.mean,
        "std": result.std,
        "margin": result.margin if len(result.scores) > 1 else None,
        "success_rate": result.success_rate,
        "n_cut": result.n_cut,
        "scores": result.scores.tolist(),
        "lengths": result.lengths.tolist(),
        "team_scores": result.means(TEAM),
        "agent_scores": result.means(AGENT),
        "metrics": _keyword_means(result),
        **({"sides": sides} if sides else {}),
    }


def _keyword_means(result: Evaluation) -> dict[str, float]:
    return {name: mean for name, mean in result.means().items() if not name.startswith((TEAM, AGENT))}
