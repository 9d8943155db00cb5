"""ALE's own Pong ids: `PongInput`, and the fast emulators that stand for it."""

from functools import partial

import ale_py
import gymnasium as gym
import numpy as np
import pytest
from gymnasium.utils.env_checker import check_env
from stable_baselines3.common.vec_env import DummyVecEnv

from sb3_arena import REINFORCE, make_vec_env
from sb3_arena.envs import PongInput
from sb3_arena.envs.pong.env import BatchedAlePong
from sb3_arena.envs.pong.inputs import observe
from sb3_arena.zoo import load_config
from sb3_arena.zoo.runs.lone_agent import LoneAgent
from sb3_arena.zoo.runs.wrapping import make_env
from tuning.pong_stand_in import StandInAlePong

gym.register_envs(ale_py)
STANDARD = "ALE/Pong-v5"


def play(env, actions):
    """Each step's observation, reward and done flag."""
    return [env.reset(), *(part for action in actions for part in env.step(np.array([action]))[:3])]


@pytest.mark.parametrize(
    ("env_id", "observation", "n_steps"),
    [(STANDARD, "centred", 150), (STANDARD, "screen", 70), ("PongNoFrameskip-v4", "positions", 70)],
)
def test_the_fast_emulators_give_what_the_wrapper_gives(env_id, observation, n_steps):
    options = {"repeat_action_probability": 0, "max_num_frames_per_episode": 4 * (n_steps - 10)}
    make = partial(make_vec_env, env_id, 1, 0, options, wrapper_class=partial(PongInput, observation=observation))
    fast, plain = make(), make(vec_env_cls=DummyVecEnv)
    assert isinstance(fast.unwrapped, BatchedAlePong) and not isinstance(plain.unwrapped, BatchedAlePong)
    actions = np.random.default_rng(0).integers(3, size=n_steps)
    np.testing.assert_equal(play(fast, actions), play(plain, actions))


@pytest.mark.parametrize("env_id", [STANDARD, "PongNoFrameskip-v4"])
def test_a_step_is_four_frames_and_up_is_up(env_id):
    env = PongInput(gym.make(env_id, repeat_action_probability=0), "positions")
    env.reset(seed=0)
    steps = [env.step(action) for action in [2] * 4 + [1] * 3 + [0] * 6]
    assert [step[4]["episode_frame_number"] for step in steps] == list(range(4, 53, 4))
    heights = [step[0][2] for step in steps]
    assert heights[6] < heights[3] == heights[2] < heights[-1]


def test_the_wrapper_passes_the_checker():
    with pytest.warns(UserWarning, match="different from the unwrapped"):
        check_env(PongInput(gym.make(STANDARD)), skip_render_check=True, skip_close_check=True)


def test_the_centred_picture_by_hand():
    courts = np.zeros((1, 2, 80, 80), np.uint8)
    courts[0, 0, 16:24, 70] = courts[0, 1, 10:18, 70] = courts[0, 1, 30, 40] = 1
    before, now = observe("centred", courts, np.array([1]))[0]
    assert np.argwhere(before).tolist() == [[row, 70] for row in range(86, 94)]
    marks = [[0, 0], [70, 79], [100, 40], [149, 79]]  # The last move, the top wall, the ball and the bottom wall.
    assert np.argwhere(now).tolist() == sorted(marks + [[row, 70] for row in range(80, 88)])


def test_the_class_and_the_command_use_the_fast_emulators_with_the_ids_own_sticky_actions():
    for env_id, sticky_actions in (STANDARD, 0.25), ("PongNoFrameskip-v4", 0):
        model = REINFORCE("PongPolicy", env_id, n_episodes=1, seed=0).learn(100)
        assert model._n_updates > 0
        for env in model.env, make_env(load_config("reinforce", env_id), 1, 0, False, True):
            assert isinstance(env.unwrapped, BatchedAlePong)
            assert (env.unwrapped.sticky_actions, env.unwrapped.max_episode_steps) == (sticky_actions, 27_000)


def test_a_restored_game_goes_on_as_it_would_have():
    first, second = (BatchedAlePong(1, None, "centred", sticky_actions=0.25, noop_max=0) for _ in range(2))
    actions = np.random.default_rng(0).integers(3, size=(2, 30))
    play(first, actions[0]), second.reset()
    second.load_state_dict(first.state_dict())
    for action in actions[1]:
        np.testing.assert_equal(first.step(action[None])[:3], second.step(action[None])[:3])


def test_a_game_that_the_fast_emulators_do_not_play_goes_through_the_wrapper():
    class Subclass(PongInput):
        pass

    for options, wrapper_class in ({"difficulty": 1}, PongInput), ({}, Subclass):
        assert make_vec_env(STANDARD, env_kwargs=options, wrapper_class=wrapper_class).env_is_wrapped(PongInput)[0]


def test_a_bare_env_is_wrapped_for_training_and_for_evaluation():
    model = REINFORCE("PongPolicy", gym.make(STANDARD))
    assert model.action_space == gym.spaces.Discrete(3)
    with LoneAgent(model, STANDARD) as agent:
        assert agent.plays_deterministically()
        assert agent.evaluate(1, max_episode_steps=70).mean == -1


def test_another_policy_gets_no_wrapper():
    assert not load_config("reinforce", STANDARD).overlay({"policy": "CnnPolicy"}).env_wrappers


@pytest.mark.parametrize(
    "start",
    [
        lambda: REINFORCE("PongPolicy", "ALE/Breakout-v5"),
        lambda: REINFORCE("PongPolicy", make_vec_env("ALE/Freeway-v5")),  # It has three actions, too.
        lambda: make_env(load_config("reinforce", "ALE/Breakout-v5"), 1, 0, False, True),
        lambda: PongInput(gym.make("CartPole-v1")),
    ],
)
def test_another_game_is_refused(start):
    with pytest.raises(ValueError, match=r"Only Pong is supported.*ALE/Pong-v5"):
        start()


def test_the_stand_in_plays_the_opening_as_the_emulator_does():
    actions = np.random.default_rng(0).integers(3, size=120)
    real, stand_in = (play(kind(1, None, "court", noop_max=0), actions) for kind in (BatchedAlePong, StandInAlePong))
    np.testing.assert_equal(real[2::3], stand_in[2::3])
    assert np.mean([np.array_equal(*pair) for pair in zip(real[1::3], stand_in[1::3], strict=True)]) > 0.8
