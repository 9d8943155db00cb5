"""Self-play, on PettingZoo's own games and on small ones whose every step is known."""

import copy
import warnings

import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from pettingzoo import AECEnv, ParallelEnv
from pettingzoo.classic.tictactoe import tictactoe
from pettingzoo.utils.wrappers import TerminateIllegalWrapper
from sb3_contrib import MaskablePPO
from stable_baselines3 import DQN, PPO
from stable_baselines3.common.vec_env import VecCheckNan, VecFrameStack, VecNormalize

from benchmarks.board_players import perfect_tictactoe, win_or_block
from sb3_arena import CEM, MADDPG, REINFORCE, make_vec_env
from sb3_arena.envs import SelfPlay
from sb3_arena.envs.self_play.pool import elo_change
from sb3_arena.envs.turn_based import TurnBasedVecEnv
from sb3_arena.zoo import Experiment, evaluate, load_config

TICTACTOE = "pettingzoo:pettingzoo.classic.tictactoe_v3"


class Relay(AECEnv):
    """Agents move in the given order, and see how many moves were made. A move takes its action from the other."""

    metadata = {"render_modes": []}  # noqa: RUF012
    possible_agents = ("player_0", "player_1")

    def __init__(self, order="0101", truncates=False):
        self.order, self.truncates = [f"player_{digit}" for digit in order], truncates

    def observation_space(self, _agent):
        return spaces.Box(0, 100, (1,))

    def action_space(self, _agent):
        return spaces.Discrete(5)

    def reset(self, seed=None, options=None):
        self.agents, self.n_moves, self.agent_selection = list(self.possible_agents), 0, self.order[0]
        self.terminations, self.truncations = dict.fromkeys(self.agents, False), dict.fromkeys(self.agents, False)
        self.infos = {agent: {} for agent in self.agents}

    def observe(self, _agent):
        return np.array([self.n_moves], np.float32)

    def step(self, action):
        self.rewards = {agent: action if agent == self.agent_selection else -action for agent in self.agents}
        self.n_moves += 1
        if self.n_moves < len(self.order):
            self.agent_selection = self.order[self.n_moves]
        else:
            (self.truncations if self.truncates else self.terminations).update(dict.fromkeys(self.agents, True))


class Penalties(ParallelEnv):
    """Two strikers and a goalie, whose spaces differ, for two steps. Each is paid its own action."""

    metadata = {"render_modes": []}  # noqa: RUF012
    possible_agents = ("striker_0", "striker_1", "goalie_0")

    def observation_space(self, agent):
        return spaces.Box(0, 9, (1 if agent == "goalie_0" else 2,))

    def action_space(self, agent):
        return spaces.Discrete(2 if agent == "goalie_0" else 4)

    def _observations(self):
        return {name: np.full(self.observation_space(name).shape, i + 1) for i, name in enumerate(self.possible_agents)}

    def reset(self, seed=None, options=None):
        self.agents, self.n_steps = list(self.possible_agents), 0
        return self._observations(), {}

    def step(self, actions):
        assert all(action in self.action_space(name) for name, action in actions.items())
        self.n_steps += 1
        ends = dict.fromkeys(self.agents, self.n_steps == 2)
        return self._observations(), actions, ends, dict.fromkeys(self.agents, False), {}


def first_legal(observation):
    return int(observation["action_mask"].argmax())


def weights_of(model):
    return th.nn.utils.parameters_to_vector(model.policy.parameters()).detach().numpy()


def test_elo_by_hand():
    assert elo_change(1200, 1200, 1, 16) == 8
    assert elo_change(1600, 1200, 0.5, 11) == pytest.approx(-4.5)  # It was expected to score 10 in 11.


def test_seats_alternate_and_the_learner_is_paid_for_the_replies_too():
    env = SelfPlay(Relay("0101"), 1, opponent=lambda _: 1, elo_k=16)
    assert env.reset().tolist() == [[0]]
    steps = [env.step(np.array([3])) for _ in range(4)]
    assert [step[0].item() for step in steps] == [2, 1, 3, 0]
    assert [step[1].item() for step in steps] == [3 - 1, 3 - 1, -1 + 3 - 1, 3]
    assert [step[2].item() for step in steps] == [False, True, False, True]
    for (info,), team in (steps[1][3], "player_0"), (steps[3][3], "player_1"):
        assert (info["team"], info["result"], info["episode"]["r"], info["episode"]["l"]) == (team, 1, 4, 2)
        assert info["terminal_observation"].tolist() == [4]
        assert not info["TimeLimit.truncated"]
    assert env.elo == pytest.approx(1208 + elo_change(1208, 1200, 1, 16))


def test_a_side_may_move_twice_and_a_time_limit_stays_one():
    env = SelfPlay(Relay("00110", truncates=True), 1, opponent=lambda _: 1, team="player_1")
    assert env.reset().tolist() == [[2]]
    assert env.step(np.array([4]))[1].tolist() == [-1 - 1 + 4]
    observations, rewards, _, (info,) = env.step(np.array([4]))
    assert (observations.item(), rewards.item(), info["TimeLimit.truncated"]) == (2, 4 - 1, True)


def test_a_match_that_ends_before_the_learners_move_still_counts():
    env = SelfPlay(Relay("0"), 1, opponent=lambda _: 2)
    env.reset()
    infos = [env.step(np.array([3]))[3][0] for _ in range(4)]
    assert [info["episode"]["r"] for info in infos] == [3, -2, 3, -2]
    assert [info.get("is_absent", False) for info in infos] == [False, True, False, True]


def test_unequal_sides_share_padded_spaces():
    env = SelfPlay(Penalties(), opponent=lambda _: 1)
    assert env.reset().tolist() == [[1, 1, 1, 0], [2, 2, 1, 0]]
    assert env.step(np.array([2, 3]))[1].tolist() == [2, 3]
    observations, _, dones, infos = env.step(np.array([2, 3]))
    assert dones.all() and infos[0]["team_scores"] == {"striker": 10, "goalie": 2} and infos[0]["episode"]["r"] == 10
    assert observations.tolist() == [[3, 0, 0, 1], [0, 0, 0, 0]]
    assert env.action_masks()[0].tolist() == [True, True, False, False]
    assert [info["is_absent"] for info in env.step(np.array([1, 3]))[3]] == [False, True]
    info = env.step(np.array([0, 3]))[3][0]
    assert (info["episode"]["r"], info["result"], info["team_scores"]["striker"]) == (1, 0, 4)


def test_the_learner_sees_what_pettingzoos_own_loop_would_show():
    env, game, rng = SelfPlay(TICTACTOE, 1, opponent=first_legal), tictactoe.env(), np.random.default_rng(0)
    assert env.observation_space == game.observation_space("player_1")
    observations = env.reset()
    for learner in ["player_1", "player_2"] * 3:
        game.reset()
        total = 0
        for agent in game.agent_iter():
            seen, reward, ended, *_ = game.last()
            action = None if ended else first_legal(seen)
            if agent == learner and ended:
                assert total == reward
            elif agent == learner:
                assert all(np.array_equal(observations[key][0], seen[key]) for key in seen)
                action = rng.choice(seen["action_mask"].nonzero()[0])
                observations, rewards, _, _ = env.step(np.array([action]))
                total += rewards[0]
            game.step(action)


def test_an_illegal_move_forfeits_but_an_opponents_is_replaced():
    env = SelfPlay(TerminateIllegalWrapper(tictactoe.raw_env(), -5), 1, opponent=lambda _: 0)
    env.reset()
    observations, _, dones, _ = env.step(np.array([0]))
    assert not dones[0] and observations["observation"].sum() == 2
    _, rewards, dones, (info,) = env.step(np.array([0]))
    assert (rewards[0], dones[0], info["result"], info["TimeLimit.truncated"]) == (-5, True, 0, False)


def test_the_pool_is_a_window_of_frozen_snapshots_and_the_latest_has_its_share():
    env = SelfPlay(Relay(), 16, random_opening=0, window=3, snapshot_freq=160, latest_ratio=0.8)
    model = REINFORCE("MlpPolicy", env, seed=0).learn(800)
    snapshots = model.opponent_pool["snapshots"]
    assert [each["timesteps"] for each in snapshots] == [320, 480, 640]
    assert not np.array_equal(*(each["weights"]["net.0.weight"] for each in snapshots[1:]))
    assert env.elo == model.opponent_pool["elo"] == model.logger.name_to_value["self_play/elo"] > 1200
    drawn = []
    for _ in range(60):
        env.reset()
        drawn += env.unwrapped.opponents.numbers.tolist()
    assert set(drawn) == {3, 4, 5}
    assert drawn.count(5) / len(drawn) == pytest.approx(0.8, abs=0.05)


def test_a_random_opening_moves_for_both_sides():
    env = SelfPlay(Relay("01" * 20), 2000, opponent=lambda _: 0, team="player_0", random_opening=0.5)
    env.seed(0)
    n_moves = env.reset().ravel()  # Of 0, 1, 2, ... random moves, an odd number is followed by the opponent's reply.
    assert [np.mean(n_moves == n) for n in (0, 2, 4)] == pytest.approx([1 / 2, 3 / 8, 3 / 32], abs=0.03)


def test_moves_of_one_snapshot_come_in_one_batch(monkeypatch):
    env = SelfPlay(Relay("01"), 16, team="player_0", random_opening=0)
    model, sizes = REINFORCE("MlpPolicy", env, seed=0), []
    predict = type(model.policy).predict
    monkeypatch.setattr(type(model.policy), "predict", lambda p, x, **k: sizes.append(len(x)) or predict(p, x, **k))
    model.learn(32)
    assert sizes == [16, 16]


@pytest.mark.parametrize(
    ("algorithm", "settings"),
    [(PPO, {"n_steps": 16, "n_epochs": 1}), (MaskablePPO, {"n_steps": 16, "n_epochs": 1}), (DQN, {"buffer_size": 500})],
)
def test_stock_algorithms_need_one_line_and_save_their_pool(algorithm, settings, tmp_path):
    env = SelfPlay(TICTACTOE, 4, snapshot_freq=64)
    model = algorithm("MultiInputPolicy", env, seed=0, **settings)
    with pytest.raises(ValueError, match=r"env\.connect\(model\)"):
        model.learn(1)
    env.connect(model)
    model.learn(192).save(tmp_path / "model")
    again = SelfPlay(TICTACTOE, 4)
    again.connect(loaded := algorithm.load(tmp_path / "model", again))
    assert again.elo == env.elo != 1200
    assert loaded.learn(4, reset_num_timesteps=False).opponent_pool["n_snapshots"] == 3


def test_training_another_model_without_connecting_it_warns():
    env = SelfPlay(Relay(), 4, snapshot_freq=8)
    env.connect(PPO("MlpPolicy", env))
    with pytest.warns(UserWarning, match="not learning"):
        PPO("MlpPolicy", env, n_steps=16, n_epochs=1).learn(64)


def test_snapshots_keep_the_statistics_of_their_time():
    env = VecNormalize(SelfPlay(Relay(), 4, snapshot_freq=40, random_opening=0))
    model = REINFORCE("MlpPolicy", env, seed=0).learn(100)
    means = [each["statistics"]["means"][""].item() for each in model.opponent_pool["snapshots"]]
    assert means[0] == 0 and means[-1] == pytest.approx(1.5, abs=0.1)


@pytest.mark.parametrize("algorithm", [REINFORCE, CEM])
@pytest.mark.parametrize("make", [lambda: TICTACTOE, tictactoe.env], ids=["id", "object"])
def test_our_algorithms_need_nothing_and_pick_legal_moves(algorithm, make, tmp_path):
    algorithm("MlpPolicy", make(), seed=0).learn(600).save(tmp_path / "model")
    model, game = algorithm.load(tmp_path / "model"), tictactoe.raw_env()
    assert model.opponent_pool["elo"] != 1200
    game.reset()
    with warnings.catch_warnings(action="error"):
        while not game.terminations["player_1"]:
            game.step(model.predict(game.last()[0])[0])  # The bare game asserts that a move is legal.


def test_maddpg_learns_sides_of_several_agents_and_no_empty_seat():
    model = MADDPG("MlpPolicy", SelfPlay(Penalties()), learning_starts=8, batch_size=8, seed=0).learn(16)
    has_acted = model.replay_buffer.optional["status"][:16, 0] == 0
    assert has_acted.reshape(-1, 2).sum(0).tolist() == [8, 4]  # The goalie's side leaves the second seat empty.
    assert model._n_updates > 0


def test_an_evaluation_keeps_a_fixed_opponent_and_the_only_team():
    model = REINFORCE("MlpPolicy", SelfPlay(Relay(), 2, team="player_1"), seed=0)
    weak, strong = (evaluate(model, SelfPlay(Relay(), 2, opponent=lambda _, move=move: move), 4) for move in (0, 4))
    assert (weak.scores - strong.scores).tolist() == [8] * 4
    assert list(evaluate(model, model.env, 2).sides) == ["player_1"]
    with pytest.raises(ValueError, match="has its opponent"):
        evaluate(model, SelfPlay(Relay(), 2, opponent="random"), opponent="self")


@pytest.mark.parametrize(("algo", "more"), [("maddpg", {}), ("reinforce", {"shared_policy": False})])
def test_a_config_can_turn_self_play_off(algo, more):
    with Experiment(load_config(algo, TICTACTOE, hyperparams={"self_play": False, "n_envs": 2, **more})) as experiment:
        assert experiment.build().action_space == spaces.MultiDiscrete([9, 9])


def test_a_copy_of_a_model_trains_on_as_the_original_does():
    model = REINFORCE("MlpPolicy", SelfPlay(TICTACTOE, 4, snapshot_freq=50), seed=0).learn(200)
    twin = copy.deepcopy(model)
    for each in model, twin:
        each.learn(200, reset_num_timesteps=False)
    assert np.array_equal(weights_of(model), weights_of(twin))


def board(mine, theirs, shape):
    marks = np.zeros((np.prod(shape), 2), np.int8)
    marks[mine, 0] = marks[theirs, 1] = 1
    return {"observation": marks.reshape(*shape, 2), "action_mask": np.ones(shape[1], np.int8)}


def test_the_benchmarks_opponents_by_hand():
    perfect, careful = perfect_tictactoe(np.random.default_rng(0)), win_or_block(np.random.default_rng(0))
    assert {perfect(board([], [0], (3, 3))) for _ in range(20)} == {4}
    assert {perfect(board([4], [0, 8], (3, 3))) for _ in range(40)} == {1, 3, 5, 7}
    assert careful(board([41, 34], [35, 36, 37], (6, 7))) == 3
    assert careful(board([41, 34, 27], [35, 36, 37], (6, 7))) == 6


def test_a_player_that_leaves_a_turn_based_game_keeps_its_last_info():
    class Knockout(Relay):
        def step(self, action):
            if action is None:
                self.agents.remove(self.agent_selection)
                del self.infos[self.agent_selection]
                self.agent_selection = "player_1"
            else:
                super().step(action)
                self.terminations["player_0"], self.infos[self.agent_selection]["moves"] = True, self.n_moves

    env = TurnBasedVecEnv([Knockout("001")])
    assert env.step(np.array([[1, 1]]))[3][0]["agents_out"].tolist() == [True, False]
    info = [env.step(np.array([[1, 1]]))[3][0] for _ in range(2)][-1]
    assert info["agent_infos"] == {"player_0": {"moves": 1}, "player_1": {"moves": 3}}


def test_the_bare_game_keeps_the_contract():
    env = TurnBasedVecEnv([Relay("01")])
    assert env.reset_infos[0]["agents_acting"].tolist() == [True, False]
    observations, _, _, (info,) = env.step(np.array([[3, 4]]))
    assert observations.tolist() == [[[0], [1]]] and info["agent_rewards"].tolist() == [3, -3]
    info = env.step(np.array([[3, 1]]))[3][0]
    assert info["team_scores"] == {"player_0": 2, "player_1": -2} and info["agents_out"].all()
    assert info["agent_infos"] == {"player_0": {}, "player_1": {}}
    assert TurnBasedVecEnv([Relay()], teams=False).roster.teams == {"team": (0, 1)}


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: SelfPlay("CartPole-v1"), "needs rivals"),
        (lambda: SelfPlay(Relay(), team="player1"), "player_1"),
        (lambda: SelfPlay(Relay(), latest_ratio=50), "latest_ratio"),
        (lambda: SelfPlay(Penalties(), random_opening=0.5), "for turn-based games"),
        (lambda: SelfPlay(Relay(), opponent="best"), '"random", a model'),
        (lambda: SelfPlay(make_vec_env(TICTACTOE, 2), 3), "n_envs=3"),
        (lambda: SelfPlay(VecCheckNan(make_vec_env(TICTACTOE))), "Wrap the AEC env"),
        (lambda: REINFORCE("MlpPolicy", VecFrameStack(SelfPlay(Relay()), 2)).learn(1), "inside SelfPlay"),
        (lambda: CEM("MlpPolicy", TICTACTOE, n_workers=2).learn(1), "n_workers at 1"),
    ],
)
def test_mistakes_are_named(make, message):
    with pytest.raises(ValueError, match=message):
        make()
