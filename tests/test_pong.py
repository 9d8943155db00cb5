import subprocess
import sys

import ale_py
import gymnasium as gym
import numpy as np
import psutil
import pytest
import torch as th
from gymnasium.utils.env_checker import check_env
from stable_baselines3 import PPO

from sb3_arena import REINFORCE, PongPolicy, make_vec_env
from sb3_arena.envs.pong.positions import locate, with_motion
from sb3_arena.networks.adam import Adam
from sb3_arena.networks.pixels import PixelLayer, pack
from sb3_arena.reinforce.pong_shapes import shapes_for
from tests.toy_envs import Probe

PONG = "sb3_arena/Pong-v0"


def play(env, n_steps):
    rng = np.random.default_rng(0)
    return np.array([env.reset(), *(env.step(rng.integers(2, size=env.num_envs))[0] for _ in range(n_steps))])


def test_a_whole_game_is_ales_with_four_frames_a_step():
    gym.register_envs(ale_py)
    ours = gym.make(PONG, noop_max=1, render_mode="rgb_array")
    theirs = gym.make("PongNoFrameskip-v4", repeat_action_probability=0)
    ours.reset(seed=0), theirs.reset(seed=0), theirs.step(0)
    rng, rewards, over = np.random.default_rng(0), [], False
    while not over:
        action = rng.integers(2)
        observation, reward, over, _, _ = ours.step(action)
        frames = [theirs.step([3, 2][action]) for _ in range(4)]
        assert (reward, over) == (sum(frame[1] for frame in frames), frames[-1][2])
        rewards.append(reward)
        if len(rewards) % 50 == 0:
            screen = frames[-1][0]
            np.testing.assert_array_equal(ours.render(), screen)
            lit = (screen != screen[100, 0]).any(-1)[34:194:2]
            np.testing.assert_array_equal(observation[1], 255 * lit.reshape(40, 2, 40, 4).any((1, 3)))
    assert rewards.count(-1) == 21


@pytest.mark.parametrize("observation", ["court", "screen", "positions"])
def test_each_input_passes_the_checker_and_trains(observation):
    check_env(gym.make(PONG, observation=observation).unwrapped, skip_render_check=True)
    env = make_vec_env(PONG, env_kwargs={"observation": observation})
    model = REINFORCE("PongPolicy", env, n_episodes=2, seed=0, policy_kwargs={"hidden_units": 4})
    before = model.policy.hidden_weights.detach().clone()
    assert not th.equal(model.learn(300).policy.hidden_weights, before)
    observations = play(env, 40)[:, 0]
    outputs = model.policy.actor()(model.policy.rows(observations))
    np.testing.assert_allclose(model.policy.outputs(th.from_numpy(observations)).detach(), outputs, atol=1e-4)
    values = model.policy.predict_values(th.from_numpy(observations)).detach()[:, 0]
    np.testing.assert_allclose(values, model.policy.values(model.policy.rows(observations)), atol=1e-4)


def test_the_first_picture_is_the_last_steps_second_and_little_is_lit():
    for observation, most in ("court", 16), ("screen", 700):
        pictures = play(make_vec_env(PONG, env_kwargs={"observation": observation}), 60)[:, 0]
        np.testing.assert_array_equal(pictures[1:, 0], pictures[:-1, 1])
        assert 0 < np.count_nonzero(pictures, axis=(2, 3)).max() <= most


def test_up_moves_the_paddle_up():
    env = gym.make(PONG, observation="positions")
    start, _ = env.reset(seed=0)
    heights = [env.step(action)[0][2] for action in [1] * 4 + [0] * 10]
    assert heights[3] < start[2] < heights[-1]


def test_positions_by_hand():
    courts = np.zeros((2, 80, 80), np.uint8)
    courts[:, 10:18, 8:10] = courts[0, 40:48, 70:72] = courts[1, 44:52, 70:72] = 1
    courts[1, 20:22, 30] = 1
    before, now = locate(courts)[:, None]
    np.testing.assert_allclose(80 * with_motion(before, now), [[30.5, 21, 48, 14, 0, 0, 4, 0]], atol=1e-4)


def test_sticky_actions_delay_a_change_of_move_at_ales_rate():
    env = make_vec_env(PONG, seed=0, env_kwargs={"sticky_actions": 0.25}).unwrapped
    env.reset()
    delays = []
    for _ in range(4000):
        env.last_moves[:] = 0
        delays.append(env._moves_by_frame(np.array([1]))[0].count(0))
    np.testing.assert_allclose(np.bincount(delays)[:3] / 4000, [0.75, 0.25 * 0.75, 0.25**2 * 0.75], atol=0.02)


def test_games_depend_on_the_seed_and_not_on_the_processes():
    runs = []
    for seed, n_processes in (0, 1), (0, 2), (1, 1):
        options = {"n_processes": n_processes, "sticky_actions": 0.25, "max_episode_steps": 50}
        runs.append(play(env := make_vec_env(PONG, 3, seed, options), 80))
        env.close()
    np.testing.assert_array_equal(runs[0], runs[1])
    assert not np.array_equal(runs[0], runs[2])


def test_a_dead_worker_is_an_error():
    env = make_vec_env(PONG, 2, env_kwargs={"n_processes": 2})
    env.reset()
    env.unwrapped.groups[1].process.kill()
    with pytest.raises(ChildProcessError, match=r"worker .* died"):
        env.step(np.array([0, 1]))


def test_no_worker_outlives_a_killed_parent():
    program = (
        "from sb3_arena.envs.pong.workers import WorkerGroup; group = WorkerGroup(1, 'court'); group.ask('draw', 0); "
        "group.answer(); print(group.process.pid, flush=True); input()"
    )
    with subprocess.Popen([sys.executable, "-c", program], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as parent:
        worker = psutil.Process(int(parent.stdout.readline()))
        parent.kill()
    for _ in range(300):
        if psutil.wait_procs([worker], timeout=0.1)[0] or worker.status() == psutil.STATUS_ZOMBIE:
            return
    pytest.fail("The worker is still running.")


def test_an_action_out_of_range_is_refused():
    env = make_vec_env(PONG)
    env.reset()
    with pytest.raises(ValueError, match=r"0 \(down\) and 1 \(up\)"):
        env.step(np.array([2]))


def test_stock_sb3_can_use_the_id():
    assert PPO("MlpPolicy", PONG, n_steps=32, batch_size=32, n_epochs=1).learn(32).num_timesteps == 32


def test_the_network_is_the_textbook_one():
    options = {"hidden_units": 3, "activation": "sigmoid", "init": "uniform"}
    policy = REINFORCE("PongPolicy", gym.make(PONG), policy_kwargs=options, seed=0).policy
    first, second = policy.hidden_weights.detach().numpy(), policy.output.weight.detach().numpy()
    assert (first.shape, second.shape) == ((3_200, 3), (1, 3))
    assert 0 <= first.min() < 0.01 and 0.99 < first.max() <= 1
    picture = np.zeros((2, 40, 40), np.uint8)
    picture[1, 2, 3] = 255
    hidden = 1 / (1 + np.exp(-first[1600 + 2 * 40 + 3]))
    chance_of_up = 1 / (1 + np.exp(-second @ hidden))
    assert policy.predict(picture[None].repeat(4000, 0))[0].mean() == pytest.approx(chance_of_up[0], abs=0.025)


@pytest.mark.parametrize("observation", ["court", "positions"])
def test_uniform_weights_are_centred_by_the_first_rallies(observation):
    env = make_vec_env(PONG, seed=0, env_kwargs={"observation": observation})
    observations = play(env, 100)[:, 0]
    chances = {}
    for centre_sums in False, True:
        policy = REINFORCE("PongPolicy", env, policy_kwargs={"init": "uniform", "centre_sums": centre_sums}).policy
        policy.observe(policy.rows(observations))
        chances[centre_sums] = policy.outputs(th.from_numpy(observations)).sigmoid().detach()
    assert chances[False].max() > 0.999
    assert (chances[True] - 0.5).abs().max() < 0.2


def test_the_shapes_read_the_balls_height_and_speed_by_hand():
    pictures = np.zeros((2, 168, 80))
    pictures[0, 93:95, 48] = pictures[1, 95:97, 50] = 1  # 24 pixels below the paddle, and 4 a step down and right.
    seen, x, y, _, _, speed_x, speed_y, *_ = pictures.ravel() @ shapes_for("centred")
    np.testing.assert_allclose([seen, 80 + 40 * x, 40 * y, 4 * speed_x, 24 * speed_y], [1, 100, 24, 4, 4], rtol=1e-5)


def test_a_subclass_that_reads_pictures_is_given_them_in_training():
    class Policy(PongPolicy):
        def outputs(self, observations):
            shapes.add(observations.shape[1:])
            return super().outputs(observations)

    shapes = set()
    assert REINFORCE(Policy, PONG, n_episodes=1, seed=0).learn(100)._n_updates > 0
    assert shapes == {(2, 40, 40)}


def test_a_layer_with_shapes_is_its_one_matrix_in_every_form_of_input():
    rng = np.random.default_rng(0)
    shapes, pictures = rng.standard_normal((128, 3), np.float32), rng.random((7, 128)) < 0.1
    shapes[:70] = 0
    for init_std in None, 1.0:
        layer = PixelLayer(128, 5, init_std, shapes)
        th.nn.init.normal_(layer.shape_weights), th.nn.init.normal_(layer.bias)
        forms = [pictures.astype(np.float32), pack(pictures)] + [layer.sum_shapes(pack(pictures))] * (init_std is None)
        expected = pictures @ layer.matrix().detach().numpy() + layer.bias.detach().numpy()
        for rows in forms:
            np.testing.assert_allclose(layer(th.from_numpy(rows)).detach(), expected, atol=1e-4)
            np.testing.assert_allclose(layer.in_numpy()(rows), expected, atol=1e-4)


def test_it_learns_which_half_of_a_picture_a_dot_is_in():
    class Dot(Probe):
        def observe(self):
            self.observation = np.zeros(64, np.uint8)
            self.observation[self.np_random.integers(64)] = 255
            return self.observation.reshape(1, 8, 8)

    env = Dot(gym.spaces.Box(0, 255, (1, 8, 8), np.uint8), reward=lambda x, up: 1.0 if up == x[:32].any() else -1.0)
    model = REINFORCE("PongPolicy", env, seed=0).learn(1200)
    dots = 255 * np.eye(64, dtype=np.uint8).reshape(64, 1, 8, 8)
    assert model.predict(dots, deterministic=True)[0].tolist() == [1] * 32 + [0] * 32


def test_the_pixel_layer_and_its_adam_match_torchs():
    rng, layer = np.random.default_rng(0), PixelLayer(192, 5, 1.0)
    ours, theirs = layer.weight, layer.weight.detach().clone().requires_grad_()
    optimizers = Adam([ours], lr=0.1), th.optim.SparseAdam([theirs], lr=0.1)
    for lit_share in 0.05, 0.05, 1, 0.5, 0.05:
        pictures = rng.random((7, 192)) < lit_share
        sums, expected = layer(th.from_numpy(pack(pictures))), th.from_numpy(pictures).float() @ theirs
        th.testing.assert_close(sums, expected, atol=1e-3, rtol=0)
        upstream = th.from_numpy(rng.standard_normal((7, 5), np.float32))
        sums.backward(upstream), expected.backward(upstream)
        th.testing.assert_close(ours.grad.to_dense(), theirs.grad)
        theirs.grad = theirs.grad.to_sparse(1)
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
        th.testing.assert_close(ours, theirs, atol=1e-4, rtol=0)


def test_a_pixel_lit_a_quarter_as_often_steps_twice_as_far():
    pictures = np.zeros((4, 64), bool)
    pictures[:, 0] = pictures[0, 1] = True
    options = {"hidden_units": 1, "pixel_init_std": 0}
    policy = REINFORCE(
        "PongPolicy", Probe(gym.spaces.Box(0, 255, (1, 8, 8), np.uint8)), 0.1, policy_kwargs=options
    ).policy
    policy.observe(pack(pictures))
    policy.hidden(th.from_numpy(pack(pictures))).sum().backward()
    policy.optimizer.step()
    # Adam's first step is its learning rate, and 1.25 pixels are lit in the average picture.
    np.testing.assert_allclose(policy.hidden_weights.detach()[:3, 0] * 1.25**0.5, [-0.1, -0.2, 0], rtol=1e-4)


def test_a_row_that_a_sparse_gradient_repeats_takes_one_step():
    weights = th.zeros(3, 1, requires_grad=True)
    weights.grad = th.sparse_coo_tensor([[1, 1]], [[3.0], [-1.0]], (3, 1), check_invariants=True)
    Adam([weights], lr=0.1).step()
    np.testing.assert_allclose(weights.detach()[:, 0], [0, -0.1, 0], rtol=1e-4)
