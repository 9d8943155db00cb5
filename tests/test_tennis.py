"""The Tennis simulator: against output of real Unity, against hand-worked rules, and through its three views."""

import json
import os
import subprocess
import sys
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.utils.env_checker import check_env
from pettingzoo.test import parallel_api_test, parallel_seed_test

from sb3_arena import make_vec_env
from sb3_arena.envs.tennis import physics
from sb3_arena.envs.tennis.env import MIRROR, BatchedTennis
from sb3_arena.envs.tennis.parallel import parallel_env
from sb3_arena.envs.tennis.physics import BALL, NOBODY, VY, A, B, X, Y

TENNIS = "sb3_arena/Tennis-v0"


@pytest.fixture
def data():
    if not os.environ.get("SB3_ARENA_TENNIS_DATA"):
        pytest.skip("SB3_ARENA_TENNIS_DATA does not name a folder of Unity recordings")
    return Path(os.environ["SB3_ARENA_TENNIS_DATA"])


def random_actions(rng, n):
    return rng.uniform(-1, 1, (n, 2, 2)).astype(np.float32)


def first_episodes(env, act, prepare=lambda: None):
    """Each slot's first score and length."""
    env.seed(0)
    observations, results = env.reset(), {}
    prepare()
    for length in range(1, physics.MAX_STEPS + 1):
        observations, _, dones, infos = env.step(act(observations))
        for slot in dones.nonzero()[0]:
            results.setdefault(slot, (infos[slot]["match_score"], length))
        if len(results) == env.num_envs:
            return np.array(list(results.values())).T


def drop(bodies, ticks):
    """Let a served ball fall, as it has in Unity by the time that it is first observed."""
    bodies[..., BALL, VY] = -physics.GRAVITY * physics.TICK * ticks
    bodies[..., BALL, Y] += bodies[..., BALL, VY] * physics.TICK * (ticks + 1) / 2


def test_each_step_of_the_unity_recording(data):
    recording = np.load(data / "unity_recording.npz")
    frames = recording["obs"].reshape(-1, 3, 8)
    continues = (frames[1:, 1] == frames[:-1, 2]).all(1)
    before, after = frames[:-1, 2][continues], frames[1:, 2][continues]
    env = BatchedTennis(len(before), ball_velocity=True)
    env.reset()
    env.bodies[:, [A, BALL]] = before.reshape(-1, 2, 4)
    env.bodies[:, B] = 7, 50, 0, 0  # Not recorded, so kept out of the way.
    actions = np.zeros((len(before), 2, 2))
    actions[:, A] = recording["prev_action"][1:][continues]

    matches = (abs(env.step(actions)[0][:, A, -8:] - after) < 0.01).all(1)

    in_free_flight = np.stack([before[:, 6], np.maximum(before[:, 7] - 0.981, -9)], 1)
    hit = (abs(after[:, 6:] - in_free_flight) > 0.01).any(1)
    own_hit = hit & (after[:, 4] < 0)
    assert (matches[own_hit].sum(), own_hit.sum()) == (202, 202)
    assert (~hit).sum() == 7338
    assert matches[~hit].sum() >= 7306


def test_transitions_printed_by_the_udacity_build(data):
    transitions = json.loads((data / "printed_states.json").read_text())["transitions"]
    assert len(transitions) == 9
    for transition in transitions:
        expected = np.array(transition["obs"])
        start, end = expected[:, 8:16], expected[:, 16:]
        env = BatchedTennis(1)
        env.reset()
        env.frames[:] = 0
        env.bodies[0, :, :2] = start[A, :2], start[B, :2] * (-1, 1), (start[A, 4], 6)
        drop(env.bodies, transition["ball_ticks_fallen_at_reset"])
        physics.observe(env.bodies, env.frames)
        # Most notebooks did not print the action, but the racket's velocity gives it away.
        actions = transition["actions"] or np.stack([end[:, 2] / 30, end[:, 3] > 0], 1)
        np.testing.assert_allclose(env.step(np.array([actions]))[0][0], expected, atol=1e-5)


@pytest.mark.parametrize("serves_in_mid_step", [False, True])
def test_random_play_scores_as_in_unity(serves_in_mid_step):
    """Over 50 episodes the Udacity build gave a score of 0.015 and a length of 17.4.

    Each must lie within the middle 95% of what 50 of our episodes give, with our serve and with Unity's.
    """
    env, rng = BatchedTennis(5000), np.random.default_rng(0)
    ticks = rng.integers(5, size=5000) * serves_in_mid_step
    scores, lengths = first_episodes(env, lambda _: random_actions(rng, 5000), lambda: drop(env.bodies, ticks))
    for ours, in_unity in (scores, 0.015), (lengths, 17.4):
        low, high = np.quantile(rng.choice(ours, (2000, 50)).mean(1), [0.025, 0.975])
        assert low < in_unity < high


def run_actor(weights, layers, values):
    for name in layers:
        if name.startswith("fc"):
            values = values @ weights[f"{name}.weight"].T + weights[f"{name}.bias"]
        elif name.startswith("bn"):
            values = (values - weights[f"{name}.running_mean"]) / np.sqrt(weights[f"{name}.running_var"] + 1e-5)
            values = values * weights[f"{name}.weight"] + weights[f"{name}.bias"]
        else:
            values = np.tanh(values) if name == "tanh" else np.maximum(values, values * 0.01 * (name == "leaky_relu"))
    return values


@pytest.mark.parametrize("author", ["vidavakil", "dhruvbaldawa", "CouchFox", "escribano89"])
def test_actors_trained_in_unity_keep_their_rallies_going(data, author):
    entries = [entry for entry in json.loads((data / "manifest.json").read_text())["actors"] if author in entry["file"]]
    seats = [(dict(np.load(data / entry["file"])), entry["layers"]) for entry in (entries[0], entries[-1])]

    def act(observations):
        return np.stack([run_actor(*seat, observations[:, agent]) for agent, seat in enumerate(seats)], 1)

    scores, _ = first_episodes(BatchedTennis(40), act)
    assert scores.mean() >= 1.2


@pytest.mark.parametrize(
    ("ball", "last_hit", "rewards", "fault"),
    [
        ((0.3, 3, 9, 0), A, (0.1, 0), False),
        ((-0.3, 3, -9, 0), B, (0, 0.1), False),
        ((-0.9, 3, 9, 0), A, (0, 0), False),
        ((-3, -2.5, 0, -9), B, (-0.01, 0), True),
        ((3, -2.5, 0, -9), A, (0, -0.01), True),
        ((11.5, 3, 9, 0), A, (-0.01, 0), True),
        ((-11.5, 3, -9, 0), NOBODY, (0, -0.01), True),
        ((0.9, -1.5, -9, 0), B, (0, -0.01), True),
    ],
)
def test_rewards(ball, last_hit, rewards, fault):
    bodies = np.array([[(-7, -1.5, 0, 0), (7, -1.5, 0, 0), ball]], float)
    outcome = physics.step(bodies, np.array([last_hit], np.int8), np.zeros((1, 2, 2), np.float32))
    np.testing.assert_allclose(outcome[0], [rewards])
    assert outcome[1] == [fault]


def test_a_mirrored_match_stays_mirrored_and_only_a_fault_may_be_paid_by_the_other():
    rng = np.random.default_rng(0)
    bodies = physics.serve(rng, 500)
    mirrored = np.ascontiguousarray(bodies[:, [B, A, BALL]] * (-1, 1, -1, 1))
    last_hits, frames = np.full((2, 500), NOBODY, np.int8), np.zeros((2, 500, 2, 24), np.float32)
    playing, crossings = np.ones(500, bool), 0
    for _ in range(40):
        actions = random_actions(rng, 500)
        rewards, faults = physics.step(bodies, last_hits[0], actions)
        mirrored_rewards, mirrored_faults = physics.step(mirrored, last_hits[1], MIRROR.flip_actions(actions))
        physics.observe(bodies, frames[0])
        physics.observe(mirrored, frames[1])
        np.testing.assert_allclose(MIRROR.flip_observations(frames[0])[playing], frames[1, playing], atol=1e-4)
        assert (faults == mirrored_faults)[playing].all()
        playing &= ~faults
        np.testing.assert_array_equal(MIRROR.flip_rewards(rewards)[playing], mirrored_rewards[playing])
        crossings += (rewards[playing] > 0).sum()
    assert crossings > 30


def test_the_three_views_play_the_same_match():
    batched, single, parallel = BatchedTennis(1), gym.make(TENNIS), parallel_env()
    batched.seed(3)
    first = batched.reset()[0]
    assert not first[:, :16].any() and (first[:, 21] == 6).all() and 6 <= abs(batched.bodies[0, BALL, X]) <= 8
    np.testing.assert_array_equal(single.reset(seed=3)[0], first)
    np.testing.assert_array_equal(list(parallel.reset(seed=3)[0].values()), first)
    rng, totals = np.random.default_rng(0), 0
    while parallel.agents:
        actions = random_actions(rng, 1)
        observations, rewards, dones, (info,) = batched.step(actions)
        seen = info["terminal_observation"] if dones[0] else observations[0]
        observation, reward, terminated, _, single_info = single.step(actions[0])
        by_agent, agent_rewards, *_ = parallel.step(dict(zip(parallel.agents, actions[0], strict=True)))
        np.testing.assert_array_equal([observation, list(by_agent.values())], [seen, seen])
        assert list(agent_rewards.values()) == info["agent_rewards"].tolist()
        assert reward == rewards[0] == info["agent_rewards"].sum() and terminated == dones[0]
        totals += info["agent_rewards"]
    assert info["match_score"] == single_info["match_score"] == pytest.approx(totals.max())


@pytest.mark.parametrize("options", [{}, {"wrapper_class": gym.Wrapper}])
def test_logs_hold_the_match_score_and_a_timeout_is_a_truncation(options):
    env = make_vec_env(TENNIS, 8, seed=0, env_kwargs={"max_episode_steps": 30}, **options)
    env.reset()
    rng = np.random.default_rng(0)
    ended = [info for _ in range(400) for info in env.step(random_actions(rng, 8))[3] if "episode" in info]
    assert all(info["episode"]["r"] == pytest.approx(info["match_score"]) for info in ended)
    assert {round(info["episode"]["r"], 2) for info in ended} >= {0, 0.1}
    assert {info["episode"]["l"] for info in ended if info["TimeLimit.truncated"]} == {30}


def test_saved_state_replays_exactly():
    env, copy = BatchedTennis(16), BatchedTennis(16)
    env.reset()
    rng = np.random.default_rng(0)
    for step in range(80):
        if step == 20:
            copy.load_state_dict(env.state_dict())
        actions = random_actions(rng, 16)
        outcome = env.step(actions)
        if step >= 20:
            np.testing.assert_equal(copy.step(actions), outcome)


def test_nan_actions_are_refused_before_anything_moves():
    env = BatchedTennis(2)
    env.reset()
    before = env.bodies.copy()
    with pytest.raises(FloatingPointError, match="NaN in the actions"):
        env.step(np.array([np.zeros((2, 2)), np.full((2, 2), np.nan)]))
    np.testing.assert_array_equal(env.bodies, before)


@pytest.mark.filterwarnings("ignore:.*infinity")
def test_gymnasium_and_pettingzoo_accept_it(monkeypatch):
    monkeypatch.setenv("SDL_VIDEODRIVER", "dummy")
    check_env(gym.make(TENNIS).unwrapped)
    parallel_api_test(parallel_env(), num_cycles=200)
    parallel_seed_test(parallel_env)


@pytest.mark.filterwarnings("ignore:.*HumanRendering")
def test_the_picture_and_the_window_show_the_ball_where_it_is(monkeypatch):
    monkeypatch.setenv("SDL_VIDEODRIVER", "dummy")
    env, windowed = gym.make(TENNIS, render_mode="rgb_array"), gym.make(TENNIS, render_mode="human")
    observation, _ = env.reset(seed=0)
    picture = env.render()
    rows, columns = (picture == (226, 180, 20)).all(2).nonzero()
    assert (columns.mean() - 320) / 25 == pytest.approx(observation[A, 20], abs=0.05)
    assert (320 - rows.mean()) / 25 - 4 == pytest.approx(6, abs=0.05)
    windowed.reset(seed=0)
    import pygame

    np.testing.assert_array_equal(pygame.surfarray.array3d(windowed.window).swapaxes(0, 1), picture)
    windowed.close()


def test_the_physics_loads_without_torch():
    code = "import sys, sb3_arena.envs.tennis.physics; sys.exit('torch' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)
