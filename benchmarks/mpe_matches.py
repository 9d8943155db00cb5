"""Fresh matches of the MPE games, played through PettingZoo's own interface, so that any library can be scored."""

from collections import Counter
from collections.abc import Callable
from importlib import import_module
from typing import Any

from benchmarks.records import Records

AGILERL_RUNS = Records("agilerl_runs", "game steps", "seconds score physics")
FIRST_MATCH = 1_000_000  # No training env has these seeds.


def make_game(game: str, **arguments: Any) -> Any:
    return import_module(f"mpe2.{game}").parallel_env(**arguments)


def mean_returns(env: Any, act: Callable[[dict], dict], n_matches: int = 100) -> dict[str, float]:
    """Each agent's mean return. `act` maps the observations to actions, and an agent that it omits plays at random."""
    totals = Counter()
    for number, name in enumerate(env.possible_agents):
        env.action_space(name).seed(FIRST_MATCH + number)
    for match in range(n_matches):
        observations, _ = env.reset(seed=FIRST_MATCH + match)
        while env.agents:
            chosen = act(observations)
            actions = {name: chosen[name] if name in chosen else env.action_space(name).sample() for name in env.agents}
            observations, rewards, *_ = env.step(actions)
            totals.update(rewards)
    return {name: float(total) / n_matches for name, total in totals.items()}


def fingerprint(game: str) -> float:
    """The score of a few seeded random matches, which is equal in two installations only if their games are."""
    return round(sum(mean_returns(make_game(game, continuous_actions=True), lambda _: {}, 3).values()), 3)
