"""The multi-agent contract for games whose agents differ, choose, take sides, join and die."""

import importlib
import io
from functools import partial

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces
from sb3_contrib import MaskablePPO
from stable_baselines3 import PPO
from stable_baselines3.common.callbacks import EvalCallback
from stable_baselines3.common.vec_env import VecFrameStack, VecNormalize

from sb3_arena import CEM, MADDPG, REINFORCE, make_vec_env
from sb3_arena.common.action_parts import ActionParts
from sb3_arena.common.archive import read_archive, write_archive
from sb3_arena.common.multi_agent import credited_rewards, roster_of
from sb3_arena.common.roster import Roster
from sb3_arena.common.shared_view import SharedView
from sb3_arena.envs import AgentsAsSlots, PettingZooEnv, SharedPolicy
from sb3_arena.reinforce.returns import without_absences
from tests.toy_games import Raid

RAID = "pettingzoo:tests.toy_games"
HYBRID = spaces.Tuple([spaces.Discrete(3, start=1), spaces.Box(-2, 4, (2,))])
ACTION_SPACES = [
    spaces.Discrete(4, start=-1),
    spaces.MultiDiscrete([[2, 3], [4, 2]]),
    spaces.MultiBinary(3),
    spaces.Box(-1, 2, (2, 2)),
    HYBRID,
    spaces.Dict(jump=spaces.Discrete(2), more=HYBRID),
]


def roster_named(*names, teams=None):
    return Roster.of(names, [spaces.Discrete(2)] * len(names), [spaces.Discrete(2)] * len(names), teams)


@pytest.mark.parametrize("seed", range(20))
def test_any_agents_actions_and_observations_survive_joining_and_splitting(seed):
    rng = np.random.default_rng(seed)
    own = [ACTION_SPACES[index] for index in rng.integers(len(ACTION_SPACES), size=rng.integers(1, 4))]
    roster = Roster.of(range(len(own)), own, own)
    for space in own:
        space.seed(seed)
    samples = {name: space.sample() for name, space in enumerate(own)}
    action, observation = roster.join_actions(samples), roster.join_observations(samples)
    assert action in roster.action_space and observation in roster.observation_space
    np.testing.assert_equal(roster.split_action(action), samples)
    np.testing.assert_equal(roster.split_observation(observation), samples)

    view = SharedView(roster)
    assert all(row in view.observation_space for row in view.observations(observation[None])[0])
    shared = np.array([[view.action_space.sample() for _ in own]])
    actions = roster.split_action(view.joint_actions(shared)[0])
    assert all(actions[name] in space for name, space in enumerate(own))

    write_archive(file := io.BytesIO(), "test", {"roster": roster})
    assert read_archive(file, "test")[0]["roster"] == roster


def test_scores_choose_among_the_allowed_options():
    parts = ActionParts(spaces.MultiDiscrete([3, 2]))
    assert parts.best_choices(np.array([9, 1, 2, 5, 4]), np.array([0, 1, 1, 1, 1], bool)).tolist() == [2, 0]


@pytest.mark.parametrize(
    ("names", "given", "teams"),
    [
        (["adversary_0", "agent_0", "agent_1"], None, {"adversary": (0,), "agent": (1, 2)}),
        (["player_1", "player_2"], None, {"player_1": (0,), "player_2": (1,)}),
        ([0, 1], None, {"agent": (0, 1)}),
        (["a_0", "a_1", "b_0"], {"x": ["b", "a_1"], "y": "a_0"}, {"x": (1, 2), "y": (0,)}),
    ],
)
def test_teams_come_from_names_or_are_given(names, given, teams):
    assert roster_named(*names, teams=given).teams == teams


def test_a_role_never_spans_teams():
    assert roster_named("a_0", "a_1", "a_2", teams={"x": "a_0", "y": ["a_1", "a_2"]}).roles == {
        "a_0": (0,),
        "a_1": (1, 2),
    }


@pytest.mark.parametrize(
    ("teams", "message"),
    [({"x": "rad"}, "Did you mean 'red'"), ({"x": "red"}, r"\['blue_0'\]"), (["red"], "must map each team's name")],
)
def test_wrong_teams_are_named(teams, message):
    with pytest.raises(ValueError, match=message):
        PettingZooEnv(Raid(), teams=teams)


@pytest.mark.parametrize(
    ("game", "sizes"),
    [
        ("mpe2.simple_speaker_listener_v4", [2]),
        ("mpe2.simple_crypto_v3", [1, 2]),
        ("mpe2.simple_world_comm_v3", [4, 2]),
        ("mpe2.simple_tag_v4", [3, 1]),
        ("mpe2.collect_treasure_v1", [8]),
        ("pettingzoo.butterfly.knights_archers_zombies_v11", [4]),
        ("pettingzoo.classic.rps_v2", [1, 1]),
    ],
)
def test_known_games_have_their_real_teams_and_play_the_same_episode(game, sizes):
    env, original = PettingZooEnv(game), importlib.import_module(game).parallel_env()
    assert [len(members) for members in env.roster.teams.values()] == sizes
    env.reset(seed=0), original.reset(seed=0), env.action_space.seed(0)
    for _ in range(10):
        action = env.action_space.sample()
        observations, rewards, *_ = original.step(env.roster.split_action(action))
        observation, _, _, _, info = env.step(action)
        np.testing.assert_array_equal(observation, env.roster.join_observations(observations))
        assert info["agent_rewards"] == pytest.approx([rewards[name] for name in env.roster.names])


def test_agents_join_and_die_and_the_time_limit_truncates_the_survivors():
    env = PettingZooEnv(Raid())
    assert (env.observation_space.shape, env.action_space.nvec.tolist()) == ((15,), [3, 2, 2, 2])
    _, info = env.reset()
    assert info["action_mask"].tolist() == [0, 1, 1, 1, 1, 1, 1, 1, 1]
    acting, out = [info["agents_acting"].tolist()], []
    for step in range(1, 7):
        observation, _, terminated, truncated, info = env.step(np.array([2, 1, 1, 1]))
        acting.append(info["agents_acting"].tolist()), out.append(info["agents_out"].tolist())
        assert (terminated, truncated) == (False, step == 6)
    assert acting == [[1, 0, 1]] + [[1, 1, 1]] * 2 + [[0, 1, 1]] * 4
    assert out == [[0, 0, 0]] * 2 + [[1, 0, 0]] * 4
    assert observation[:6].tolist() == [0, 0, 0, 0, 6, 6]
    assert info["agent_scores"] == {"red_0": 3, "red_1": 5, "blue_0": 6}
    assert (info["team_scores"], info["match_score"]) == ({"red": 8, "blue": 6}, 8)


def test_an_agent_that_is_out_earns_its_teammates_mean_and_nothing_of_its_rivals():
    roster = roster_named("a_0", "a_1", "a_2", "b_0")
    rewards = np.array([[0, 2, 4, 9], [0, 0, 0, 9], [5, 2, 4, 0]], np.float32)
    was_out = np.array([[1, 0, 0, 0], [1, 1, 1, 0], [1, 0, 0, 1]], bool)
    assert credited_rewards(rewards, was_out, roster).tolist() == [[3, 2, 4, 9], [0, 0, 0, 9], [5, 2, 4, 0]]


def test_steps_without_an_action_pay_the_action_before_them():
    episode = {
        "rows": np.arange(6),
        "rewards": np.array([9, 1, 2, 4, 1, 8.0]),
        "has_acted": np.array([0, 1, 0, 0, 1, 0], bool),
    }
    kept = without_absences(episode, 0.5)
    assert (kept["rows"].tolist(), kept["rewards"].tolist()) == ([1, 4], [1 + 1 + 1, 1 + 4])


def test_each_agent_as_an_env_has_its_own_masks_credit_and_ending():
    env = AgentsAsSlots(Raid())
    assert roster_of(env).names == ("agent_0",) and env.action_space.nvec.tolist() == [3, 2]
    assert env.reset()[:, -3:].tolist() == np.eye(3).tolist()
    assert env.action_masks().tolist() == [[0, 1, 1, 1, 0], [1, 1, 0, 1, 1], [1, 1, 0, 1, 0]]
    steps = [env.step(np.array([[1, 0], [0, 1], [2, 1]])) for _ in range(6)]
    assert [rewards.tolist() for _, rewards, _, _ in steps] == [[0, 0, 0]] + [[0, 1, 0]] * 2 + [[1, 1, 0]] * 3
    assert [info["is_absent"] for info in steps[-1][3]] == [True, False, False]
    assert [info["TimeLimit.truncated"] for info in steps[-1][3]] == [False, True, True]


def test_reinforce_learns_one_policy_for_unlike_agents_from_their_own_steps_only():
    model = REINFORCE("MlpPolicy", AgentsAsSlots(RAID), seed=0).learn(18)
    assert len(model.store.steps) == 3 + 5 + 6
    model.learn(1500)
    assert model.ep_info_buffer[-1]["r"] >= 7


@pytest.mark.parametrize(
    ("algorithm", "settings", "blue_actions"),
    [
        (CEM, {}, None),
        (REINFORCE, {}, HYBRID),
        (PPO, {"n_steps": 12, "batch_size": 36, "n_epochs": 1}, None),
        (MaskablePPO, {"n_steps": 12, "batch_size": 36, "n_epochs": 1}, None),
    ],
)
def test_padding_never_reaches_the_game(algorithm, settings, blue_actions):
    model = algorithm("MlpPolicy", AgentsAsSlots(Raid(blue_actions)), seed=0, **settings).learn(200)
    assert {episode["l"] for episode in model.ep_info_buffer} == {6}  # The game checks each action against its space.


class LateMasks(Raid):
    """Like agents, whose masks come with each step and not with a reset. They allow only option 1."""

    def __init__(self):
        self.observation_spaces = dict.fromkeys(self.possible_agents, spaces.Discrete(9))
        self.action_spaces = dict.fromkeys(self.possible_agents, spaces.Discrete(2))

    def observe(self, agents):
        return dict.fromkeys(agents, self.clock)

    def step(self, actions):
        *results, infos = super().step(actions)
        return *results, {agent: {"action_mask": np.array([0, 1])} for agent in infos}


class MasksChecked(gym.ActionWrapper):
    def action(self, action):
        game = self.unwrapped.env
        assert game.clock == 0 or all(action[game.possible_agents.index(agent)] == 1 for agent in game.agents)
        return action


@pytest.mark.parametrize("algorithm", [CEM, REINFORCE, partial(MADDPG, learning_starts=120, batch_size=8)])
def test_a_shared_policy_obeys_masks_that_only_come_later(algorithm):
    env = AgentsAsSlots(make_vec_env(LateMasks, 2, wrapper_class=MasksChecked))
    model = algorithm("MlpPolicy", env, seed=0).learn(150)
    assert {episode["l"] for episode in model.ep_info_buffer} == {6}


def test_rivals_that_go_straight_to_a_class_are_not_summed(tmp_path):
    model = REINFORCE("MlpPolicy", Raid(), seed=0)
    assert isinstance(model.env, AgentsAsSlots)
    model.save(tmp_path / "shared")
    assert isinstance(REINFORCE.load(tmp_path / "shared", RAID).env, AgentsAsSlots)

    REINFORCE("MlpPolicy", PettingZooEnv(Raid(), teams=False)).save(tmp_path / "whole")
    assert REINFORCE.load(tmp_path / "whole", RAID).env.num_envs == 1


@pytest.mark.parametrize(("algorithm", "blue_actions"), [(REINFORCE, None), (REINFORCE, HYBRID), (PPO, None)])
def test_a_saved_shared_policy_plays_in_the_games_own_spaces(algorithm, blue_actions, tmp_path):
    algorithm("MlpPolicy", AgentsAsSlots(Raid(blue_actions)), seed=0).save(tmp_path / "model")
    policy, game, first_moves = SharedPolicy(algorithm.load(tmp_path / "model"), seed=0), Raid(blue_actions), set()
    for _ in range(8):
        observations, infos = game.reset()
        first_moves.add(policy.predict({"red_0": observations["red_0"]})[0]["red_0"])
        while game.agents:  # The game checks each action against its space.
            actions, _ = policy.predict({agent: observations[agent] for agent in game.agents}, action_masks=infos)
            observations, *_, infos = game.step(actions)
    assert first_moves == {1, 2}
    with pytest.raises(ValueError, match="learned through AgentsAsSlots"):
        SharedPolicy(algorithm("MlpPolicy", "CartPole-v1"))


@pytest.mark.parametrize("blue_actions", [None, HYBRID])
def test_stock_ppo_vec_normalize_and_eval_callback_take_a_match(blue_actions):
    env, judged = (VecNormalize(make_vec_env(RAID, 2, env_kwargs={"blue_actions": blue_actions})) for _ in range(2))
    callback = EvalCallback(judged, eval_freq=6, n_eval_episodes=2, verbose=0)
    PPO("MlpPolicy", env, n_steps=8, batch_size=16, n_epochs=1, seed=0).learn(16, callback)
    assert 0 <= callback.last_mean_reward <= 8


def test_images_stay_images_unless_flattened():
    image = spaces.Box(0, 255, (4, 5, 3), np.uint8)
    roster = Roster.of("ab", [image] * 2, [spaces.Discrete(2)] * 2)
    assert (roster.observation_space.shape, roster.observation_space.dtype) == ((2, 4, 5, 3), np.uint8)
    assert SharedView(roster).observation_space == image
    assert Roster.of("ab", [image] * 2, [spaces.Discrete(2)] * 2, keeps_images=False).observation_space.shape == (2, 60)


def test_stacked_frames_keep_the_teams_or_are_refused():
    stacked = roster_of(VecFrameStack(make_vec_env("pettingzoo:pettingzoo.classic.rps_v2"), 2))
    assert stacked.has_rivals and stacked.observation_space.shape == (2, 8)
    with pytest.raises(ValueError, match="cannot be told apart"):
        roster_of(VecFrameStack(make_vec_env(RAID), 2))
