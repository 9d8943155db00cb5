"""PettingZoo envs under our multi-agent contract, and agents as slots."""

import numpy as np
import pettingzoo
import pytest
from mpe2 import simple_spread_v4
from stable_baselines3 import PPO
from stable_baselines3.common.evaluation import evaluate_policy

from sb3_arena import MADDPG, make_vec_env
from sb3_arena.envs import AgentsAsSlots, PettingZooEnv
from sb3_arena.envs.tennis.env import MIRROR

SPREAD = "pettingzoo:mpe2.simple_spread_v4"
CONTINUOUS = {"continuous_actions": True}
pettingzoo.register("parallel", "tests/tennis-v0", "sb3_arena.envs.tennis.parallel:parallel_env")


@pytest.mark.parametrize(("score", "combine"), [("sum", np.sum), ("mean", np.mean), ("max", np.max)])
def test_the_adapter_plays_the_same_episode(score, combine):
    original = simple_spread_v4.parallel_env(**CONTINUOUS)
    env = PettingZooEnv("mpe2.simple_spread_v4", score, **CONTINUOUS)
    assert (env.observation_space.shape, env.action_space.shape) == ((3, 18), (3, 5))
    np.testing.assert_array_equal(env.reset(seed=1)[0], list(original.reset(seed=1)[0].values()))
    totals = 0
    while original.agents:
        action = env.action_space.sample()
        observations, rewards, *_ = original.step(dict(zip(original.agents, action, strict=True)))
        observation, reward, terminated, truncated, info = env.step(action)
        np.testing.assert_array_equal(observation, list(observations.values()))
        assert [reward, *info["agent_rewards"]] == pytest.approx([sum(rewards.values()), *rewards.values()])
        assert (terminated, truncated) == (False, not original.agents)
        totals += info["agent_rewards"]
    assert info["match_score"] == pytest.approx(combine(totals))


def test_an_id_gives_a_monitored_env_that_maddpg_trains_on():
    mirror = {"observation_signs": [-1, 1] * 7 + [1] * 4, "actions": [0, 2, 1, 3, 4]}
    env = make_vec_env(SPREAD, 2, env_kwargs={**CONTINUOUS, "score": "mean", "symmetry": mirror})
    model = MADDPG("MlpPolicy", env, learning_starts=40, seed=0).learn(100)
    assert model._n_updates > 0 and len(model.symmetries) == 1 and not model.policy.team_reward
    assert model.ep_info_buffer[0]["r"] == pytest.approx(model.replay_buffer.rewards[:50:2].sum() / 3)
    assert evaluate_policy(model, env, 2, return_episode_rewards=True)[1] == [25, 25]


@pytest.mark.parametrize("name", ["sb3_arena.envs.tennis.parallel", "tests/tennis-v0"])
def test_a_parallel_env_keeps_its_declarations_by_module_or_registry_id(name):
    env = make_vec_env(f"pettingzoo:{name}")
    assert (env.get_attr("symmetry"), env.get_attr("cooperative")) == ([[MIRROR]], [True])


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: pettingzoo.make("aec", "classic/tictactoe-v3"), "needs a ParallelEnv"),
        (lambda: "mpe2", "has no parallel_env"),
        (lambda: "my_game.py", r"no file or class: pettingzoo:my_game\.$"),
        (lambda: "mpe3.simple_v3", "needs the module 'mpe3'"),
    ],
)
def test_what_the_contract_cannot_hold_is_named(make, message):
    with pytest.raises(ValueError, match=message):
        env = PettingZooEnv(make())
        env.reset()
        env.step(env.action_space.sample())


def test_an_id_that_names_a_class_is_told_the_module():
    with pytest.raises(ValueError, match=r"no file or class: pettingzoo:tests\.toy_games\.$"):
        make_vec_env("pettingzoo:tests.toy_games:Raid")


def test_agents_as_slots_splits_matches_and_suits_stock_ppo():
    joint, split = (make_vec_env("sb3_arena/Tennis-v0", 3, seed=0) for _ in range(2))
    split = AgentsAsSlots(split)
    np.testing.assert_array_equal(split.reset(), joint.reset().reshape(6, 24))
    n_ended = 0
    for actions in np.random.default_rng(0).uniform(-1, 1, (60, 6, 2)):
        _, rewards, dones, infos = split.step(actions)
        _, _, match_dones, match_infos = joint.step(actions.reshape(3, 2, 2))
        assert rewards.tolist() == [reward for info in match_infos for reward in info["agent_rewards"]]
        assert dones.tolist() == match_dones.repeat(2).tolist()
        for slot in dones.nonzero()[0]:
            expected = match_infos[slot // 2]["terminal_observation"][slot % 2]
            np.testing.assert_array_equal(infos[slot]["terminal_observation"], expected)
            n_ended += 1
    assert n_ended > 6
    model = PPO("MlpPolicy", split, n_steps=32, n_epochs=1).learn(1)
    assert len(model.ep_info_buffer) > 0
    assert len(evaluate_policy(model, split, 6, return_episode_rewards=True)[0]) == 6


def test_a_simultaneous_game_may_come_in_its_turn_by_turn_form():
    by_turns, at_once = PettingZooEnv(simple_spread_v4.env()), PettingZooEnv(simple_spread_v4.parallel_env())
    by_turns.reset(seed=0), at_once.reset(seed=0)
    np.testing.assert_equal(by_turns.step(np.array([1, 2, 3]))[:4], at_once.step(np.array([1, 2, 3]))[:4])
