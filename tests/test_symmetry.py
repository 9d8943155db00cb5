"""Symmetries, their checker, and flipped replay for SB3's algorithms."""

import pickle

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces
from stable_baselines3 import DDPG, SAC, TD3
from stable_baselines3.common.vec_env import VecNormalize

from sb3_arena import FlippedReplayBuffer, Symmetry, check_symmetry, make_vec_env
from sb3_arena.symmetry import flip_at_random

TENNIS = "sb3_arena/Tennis-v0"
PENDULUM = {"observation_signs": [1, -1, -1], "action_signs": [-1]}


def test_a_flip_by_hand():
    symmetry = Symmetry([1, 0], [2, 1, 0], [1, -1, 1], [1, 0], [-1, -1])
    assert symmetry.flip_observations(np.array([[1, 2, 3], [4, 5, 6]])).tolist() == [[6, -5, 4], [3, -2, 1]]
    assert symmetry.flip_actions(np.array([[1, 2], [3, 4]])).tolist() == [[-4, -3], [-2, -1]]
    assert symmetry.flip_rewards(np.array([[1, 2], [3, 4]])).tolist() == [[2, 1], [4, 3]]


def test_whatever_is_accepted_is_undone_by_a_second_flip():
    rng, n_accepted = np.random.default_rng(0), 0
    for _ in range(300):
        try:
            symmetry = Symmetry(rng.permutation(3), rng.permutation(3), rng.choice([-1, 1], 3))
        except ValueError as error:
            assert "Flipping twice" in str(error)
            continue
        n_accepted += 1
        values = rng.normal(size=(5, 3, 3))
        np.testing.assert_array_equal(symmetry.flip_observations(symmetry.flip_observations(values)), values)
    assert 50 < n_accepted < 150


def test_all_parts_of_a_transition_flip_together():
    before, after, actions = (np.tile([[1.0], [2.0]], (400, 1, 1)) for _ in range(3))
    rewards = before[..., 0].copy()
    symmetries = [Symmetry(agents=[1, 0]), Symmetry(observation_signs=[-1], action_signs=[-1])]
    flip_at_random(symmetries, np.random.default_rng(0), [before, after], actions, [rewards])
    assert (before == after).all() and (before == actions).all() and (abs(before[..., 0]) == rewards).all()
    np.testing.assert_allclose(np.unique(before[:, 0], return_counts=True), [[-2, -1, 1, 2], [100] * 4], rtol=0.25)


@pytest.mark.parametrize(
    ("symmetry", "message"),
    [
        ({"agents": [1, 1]}, "each of 0 to 1 once"),
        ({"agents": "1, 0"}, "list of numbers"),
        ({"agent": [1, 0]}, "Did you mean 'agents'"),
        ({"action_signs": [0]}, "1 or -1"),
        ({"observations": [0, 1], "observation_signs": [1]}, "2 observations but 1"),
        ({"observation_signs": [1, -1]}, "has 2 entries, and this env needs 3"),
        ({"agents": [1, 0]}, "needs 1"),
        ({"observations": [0, 2, 1]}, "out of their bounds"),
        (None, "declares no symmetry"),
    ],
)
def test_a_wrong_description_is_refused(symmetry, message):
    with pytest.raises(ValueError, match=message):
        check_symmetry("Pendulum-v1", symmetry)


def test_signs_cannot_mirror_actions_that_run_from_0_to_1():
    with pytest.raises(ValueError, match="actions out of their bounds"):
        Symmetry(action_signs=[-1]).check_spaces(spaces.Box(-1, 1, (2,)), spaces.Box(0, 1, (1,)))


def test_the_checker_accepts_true_symmetries():
    check_symmetry(TENNIS)
    check_symmetry(gym.make("Pendulum-v1"), PENDULUM, n_steps=4000)


def test_the_checker_reads_a_choice_as_one_hot():
    check_symmetry("CartPole-v1", Symmetry(observation_signs=[-1] * 4, actions=[1, 0]), n_steps=4000)
    with pytest.raises(ValueError, match="does not hold"):
        check_symmetry("CartPole-v1", Symmetry(observation_signs=[-1] * 4), n_steps=4000)


@pytest.mark.parametrize(
    ("env_id", "symmetry"),
    [
        (TENNIS, Symmetry(agents=[1, 0], observation_signs=[1, 1, 1, 1, -1, 1, 1, 1] * 3)),
        ("Pendulum-v1", Symmetry(observation_signs=[1, -1, -1])),
    ],
    ids=["the ball's x negated", "the action forgotten"],
)
def test_the_checker_rejects_false_ones(env_id, symmetry):
    with pytest.raises(ValueError, match="does not hold"):
        check_symmetry(env_id, symmetry)


@pytest.mark.parametrize(
    ("algorithm", "env_id", "symmetry"),
    [(SAC, "Pendulum-v1", PENDULUM), (TD3, "Pendulum-v1", PENDULUM), (DDPG, TENNIS, {"agents": [1, 0]})],
)
def test_stock_algorithms_sample_raw_mirror_images_and_then_normalise(algorithm, env_id, symmetry, tmp_path):
    env = VecNormalize(make_vec_env(env_id, 2))
    model = algorithm(
        "MlpPolicy",
        env,
        buffer_size=200,
        learning_starts=50,
        replay_buffer_class=FlippedReplayBuffer,
        replay_buffer_kwargs={"symmetry": symmetry},
        policy_kwargs={"net_arch": [8]},
        seed=0,
    ).learn(60)
    model.save_replay_buffer(tmp_path / "replay")
    model.load_replay_buffer(tmp_path / "replay")
    replay, mirror = model.replay_buffer, Symmetry(**symmetry)
    before, after = (
        x[:30].reshape(60, *env.observation_space.shape) for x in (replay.observations, replay.next_observations)
    )
    actions = replay.actions[:30].reshape(60, *env.action_space.shape)

    def rows(*parts):
        return np.concatenate([np.reshape(part, (len(part), -1)) for part in parts], 1)

    def found(before, actions, after):
        stored = rows(
            env.normalize_obs(before),
            actions,
            env.normalize_obs(after),
            env.normalize_reward(replay.rewards[:30].ravel()),
        )
        return np.isclose(sampled[:, None], stored).all(2).any(1)

    batch = replay.sample(400, env)
    sampled = rows(*(x.numpy() for x in (batch.observations, batch.actions, batch.next_observations, batch.rewards)))
    mirrored = found(mirror.flip_observations(before), mirror.flip_actions(actions), mirror.flip_observations(after))
    assert (found(before, actions, after) != mirrored).all()
    assert mirrored.mean() == pytest.approx(0.5, abs=0.1)


def test_pickles_of_format_1_find_their_classes():
    assert pickle.loads(b"csb3_arena.maddpg.flipped_buffer\nFlippedReplayBuffer\n.") is FlippedReplayBuffer
    assert pickle.loads(b"csb3_arena.common.symmetry\nSymmetry\n.") is Symmetry
