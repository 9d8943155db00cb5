"""`SelfPlay`: the learner's side of each match, as one ordinary env for each of its agents."""

import warnings
from typing import Any

import numpy as np
from gymnasium import spaces
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.preprocessing import is_image_space
from stable_baselines3.common.vec_env import VecEnv, VecMonitor
from stable_baselines3.common.vec_env.base_vec_env import VecEnvStepReturn

from sb3_arena.common.checks import check_choice, check_count, check_number
from sb3_arena.common.encoding import encode
from sb3_arena.common.features import unflatten
from sb3_arena.common.labels import labelled, labels_of
from sb3_arena.common.monitor import EpisodeMonitor
from sb3_arena.common.multi_agent import roster_of
from sb3_arena.common.nesting import is_nested
from sb3_arena.common.shared_view import SharedView
from sb3_arena.envs.agent_slots import AgentsAsSlots
from sb3_arena.envs.foreign import as_vec_env
from sb3_arena.envs.make import make_vec_env
from sb3_arena.envs.players import as_player, fits
from sb3_arena.envs.self_play.one_side import OneSide
from sb3_arena.envs.self_play.opponents import FixedOpponent, PastSelves
from sb3_arena.envs.turn_based import DEFAULT_MATCHES, TurnBasedVecEnv, is_turn_based, turn_based_maker

MAX_WINDOW = 1000


class SelfPlay(AgentsAsSlots):
    """A game of rivals, turn-based or simultaneous, as an ordinary VecEnv in which the learner meets its past selves.

    The learner changes sides after each match. It has a parallel env for each agent of a side, with the agents' own
    spaces if those are all equal, and else with the padded ones of `AgentsAsSlots`. Our algorithms connect themselves;
    any other needs `env.connect(model)`. After Bansal et al. (2018), "Emergent Complexity via Multi-Agent Competition".

    :param game: an id, a PettingZoo env, a function that makes one, or a VecEnv of matches.
    :param n_envs: how many matches are played at once. By default 32 of a turn-based game, and else one.
    :param opponent: "random", a model, or a function from an agent's observation to its action, to play in place of
        the past selves.
    :param team: the one side that the learner takes. By default it takes each in turn.
    :param window: how many snapshots the pool keeps (10), at most 1,000.
    :param latest_ratio: the chance that a match is against the latest snapshot, and not an older one (0.5).
    :param snapshot_freq: the learner's timesteps between two snapshots (5000).
    :param random_opening: in a turn-based game, the chance that a match's first move is made at random and, after each
        random move, the next one too, whoever's turn it is. Both sides then learn positions that their own play
        avoids. By default 0.7 against past selves, and 0 against a fixed opponent.
    :param initial_elo: a new learner's rating, and always a fixed opponent's (1200).
    :param elo_k: the most by which one match moves a rating (2).
    """

    def __init__(
        self,
        game: Any,
        n_envs: int | None = None,
        *,
        opponent: Any = None,
        team: str | None = None,
        window: int = 10,
        latest_ratio: float = 0.5,
        snapshot_freq: int = 5000,
        random_opening: float | None = None,
        initial_elo: float = 1200.0,
        elo_k: float = 2.0,
    ) -> None:
        check_count("window", window, most=MAX_WINDOW)
        check_count("snapshot_freq", snapshot_freq)
        check_number("latest_ratio", latest_ratio, least=0, most=1)
        check_number("initial_elo", initial_elo)
        check_number("elo_k", elo_k, least=0)
        matches = _matches(game, n_envs)
        #: The agents of the whole game.
        self.roster = roster = roster_of(matches)
        if not roster.has_rivals:
            raise ValueError(
                f"Self-play needs rivals, and this game has one team: {', '.join(map(str, roster.names)):.200}. "
                "Name the sides with its teams= argument."
            )
        # The episodes that count are the learner's, so the monitor moves out to its side.
        unmonitored = matches.venv if isinstance(matches, VecMonitor) else matches
        takes_turns = isinstance(matches.unwrapped, TurnBasedVecEnv)
        if takes_turns and unmonitored is not matches.unwrapped:
            raise ValueError(
                "A VecEnvWrapper cannot follow turn-based matches, which each keep their own pace. Wrap the AEC env."
            )
        check_choice("team", team, [None, *roster.teams])
        if random_opening is None:
            random_opening = 0.7 if takes_turns and opponent is None else 0.0
        check_number("random_opening", random_opening, least=0, below=1)
        if random_opening and not takes_turns:
            raise ValueError("random_opening is for turn-based games, and this one is simultaneous. Leave it out.")

        self._side = side = OneSide(unmonitored, team, random_opening)
        monitor = EpisodeMonitor(side, info_keywords=getattr(matches, "info_keywords", ()))
        if isinstance(matches, EpisodeMonitor):
            monitor.log = matches.log
        if opponent is None:
            choice = window, latest_ratio, snapshot_freq
            side.opponents = PastSelves(roster, side.num_envs, side.rng, *choice, initial_elo, elo_k)
        else:
            side.opponents = FixedOpponent(as_player(opponent, roster, side.rng), initial_elo, elo_k)
        super().__init__(monitor)
        self.observation_space = _own_observation_space(side.view)
        labels = {**labels_of(matches.action_space), "shared_by": encode(roster, {}), "team": team}
        self.action_space = labelled(side.view.action_space, **labels)
        self._learner: Any = None
        self._seen_timesteps, self._steps_since = 0, 0

    @property
    def team(self) -> str | None:
        """The one side that the learner takes, or None if it takes each in turn."""
        return self._side.team

    @property
    def elo(self) -> float:
        """The learner's rating."""
        return self._side.opponents.elo

    def connect(self, model: BaseAlgorithm) -> None:
        """Draw opponents from a model's past selves, and log its rating.

        :param model: the learner. A loaded one goes on with its own pool.
        """
        if isinstance(opponents := self._side.opponents, PastSelves):
            if getattr(model, "n_workers", 1) > 1:
                raise ValueError("Workers cannot share a pool of past selves. Leave n_workers at 1 for self-play.")
            if not fits(model, self.observation_space, self.action_space):
                raise ValueError(
                    f"The model sees {model.observation_space}, and its snapshots would be shown "
                    f"{self.observation_space}. Put wrappers that change observations inside SelfPlay, around the game."
                )
            if hasattr(model.policy, "lstm_actor"):
                raise ValueError("A snapshot keeps no memory between moves. Use a policy that is not recurrent.")
            opponents.connect(model)
        self._learner = model

    def reset(self) -> Any:
        if isinstance(self._side.opponents, PastSelves):
            self._side.opponents.keep_up()
        return self._own(super().reset())

    def step_wait(self) -> VecEnvStepReturn:
        if isinstance(self._side.opponents, PastSelves):
            self._side.opponents.keep_up()
            self._warn_if_not_learning(self._side.opponents.snapshot_freq)
        observations, rewards, dones, infos = super().step_wait()
        if ended := [infos[index] for index in dones.nonzero()[0].tolist()]:
            last = self._own(np.array([info["terminal_observation"] for info in ended]))
            for row, info in enumerate(ended):
                is_dict = isinstance(last, dict)
                info["terminal_observation"] = {key: part[row] for key, part in last.items()} if is_dict else last[row]
            self._log(ended[:: self.n_agents])
        return self._own(observations), rewards, dones, infos

    def _own(self, rows: Any) -> Any:
        """A batch of observations in the form of our space."""
        space = self.observation_space
        if space is self._side.view.observation_space:
            return rows
        parts = unflatten(rows, space)
        if isinstance(space, spaces.Dict):
            return {key: part.astype(space[key].dtype) for key, part in parts.items()}
        return parts.astype(space.dtype)

    def _log(self, last_infos: list[dict[str, Any]]) -> None:
        if logger := getattr(self._learner, "logger", None):  # A model has none before it learns.
            logger.record("self_play/elo", self.elo)
            for info in last_infos:
                logger.record_mean("self_play/win_rate", float(info["result"] == 1))
                logger.record_mean("self_play/draw_rate", float(info["result"] == 0.5))

    def _warn_if_not_learning(self, snapshot_freq: int) -> None:
        if self._learner.num_timesteps != self._seen_timesteps:
            self._seen_timesteps, self._steps_since = self._learner.num_timesteps, 0
        self._steps_since += 1
        if self._steps_since == snapshot_freq // self.num_envs + 10:
            warnings.warn(
                "SelfPlay is being stepped while the model connected to it is not learning, so the opponents stand "
                "still. To train another model, call env.connect(model). To score one, use a fixed opponent.",
                stacklevel=2,
            )


def _matches(game: Any, n_envs: int | None) -> VecEnv:
    if n_envs is not None:
        check_count("n_envs", n_envs)
    if isinstance(game, str):
        return make_vec_env(game, n_envs or (DEFAULT_MATCHES if turn_based_maker(game) else 1))
    if is_turn_based(game):
        return TurnBasedVecEnv.copies_of(game, n_envs)
    if callable(game):
        if not is_turn_based(first := game()):
            first.close()
            return make_vec_env(game, n_envs or 1)
        return TurnBasedVecEnv([first, *(game() for _ in range((n_envs or DEFAULT_MATCHES) - 1))])
    matches = as_vec_env(game)
    if n_envs not in (None, matches.num_envs):
        raise ValueError(
            f"This env holds {matches.num_envs}, not n_envs={n_envs}. Pass an id, or a function that makes it."
        )
    return matches


def _own_observation_space(view: SharedView) -> spaces.Space:
    """The agents' own if they share one that SB3 can hold, so that a model takes what the game gives."""
    roster, own = view.roster, view.roster.observation_spaces[0]
    are_equal = all(space == own for space in roster.observation_spaces)
    act_alike = all(space == view.action_space for space in roster.action_spaces)
    return own if are_equal and act_alike and not (is_nested(own) or is_image_space(own)) else view.observation_space
