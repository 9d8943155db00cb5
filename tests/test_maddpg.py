"""MADDPG: its gradients against autograd, its replay on hand-worked numbers, and short learning runs."""

import copy
import io
import itertools

import gymnasium as gym
import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.utils import LinearSchedule
from stable_baselines3.common.vec_env import VecFrameStack, VecNormalize
from threadpoolctl import threadpool_info, threadpool_limits
from torch import nn

from sb3_arena import MADDPG, Symmetry, make_vec_env
from sb3_arena.common.archive import read_archive, write_archive
from sb3_arena.maddpg import MlpPolicy, networks
from sb3_arena.maddpg.gradients import actor_gradient, bellman_targets, critic_gradient
from sb3_arena.maddpg.noise import next_noise
from sb3_arena.maddpg.replay import JointReplay

TENNIS = "sb3_arena/Tennis-v0"
SMALL = {"learning_starts": 50, "batch_size": 32, "policy_kwargs": {"net_arch": [32, 32]}, "seed": 0}


def small(env=TENNIS, **settings):
    return MADDPG("MlpPolicy", env, **{**SMALL, **settings})


class Tug(gym.Env):
    """One step. Each agent gains by following its own cue, and loses twice as much when the next agent follows its."""

    n_agents = 3
    observation_space = spaces.Box(-1, 1, (3, 1))
    action_space = spaces.Box(-2, 2, (3, 1))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.cues = self.np_random.choice([-1, 1], (3, 1)).astype(np.float32)
        return self.cues, {}

    def step(self, action):
        pulls = (action * self.cues)[:, 0]
        rewards = pulls - 2 * np.roll(pulls, -1)
        return self.cues, rewards.sum(), True, False, {"agent_rewards": rewards}


def plain_mlp(network, copy_index, values, joining=None):
    """One of a network's copies, in ordinary torch."""
    for depth, (weights, biases) in enumerate(network.split(network.weights)):
        values = network.activation_fn()(values) if depth else values
        values = th.cat([values, joining], 1) if depth == network.joining_layer else values
        values = values @ weights[copy_index] + biases[copy_index]
    return values


@pytest.mark.parametrize("in_torch", [False, True], ids=["numpy", "torch, as on a GPU"])
@pytest.mark.parametrize(
    ("layout", "activation_fn", "action_layer"),
    list(
        zip(
            itertools.product([False, True], ["central", "per_agent", "local"], [False, True]),
            itertools.cycle([nn.ReLU, nn.Tanh, nn.LeakyReLU, nn.ELU]),
            itertools.cycle([1, 0, 2]),
        )
    ),
)
def test_gradients_equal_autograds(layout, activation_fn, action_layer, in_torch):
    th.manual_seed(0)
    shared, kind, team = layout
    space, action_space = spaces.Box(-1, 1, (3, 4)), spaces.Box(-1, 1, (3, 2))
    policy = MlpPolicy(space, action_space, *layout, {"pi": [5], "qf": [6, 7, 5]}, activation_fn, action_layer)
    for weights in policy.parameters():
        weights.data.normal_(std=0.5)
    batch = th.randn(9, 3, 4), th.rand(9, 3, 2), th.randn(9, 3), th.randn(9, 3, 4), th.rand(9)
    features, actions, rewards, next_features, discounts = batch

    def outputs(actor, features):
        return th.stack([plain_mlp(actor, 0 if shared else i, features[:, i]) for i in range(3)], 1)

    def value(critic, agent, features, actions):
        if kind == "local":
            return plain_mlp(critic, 0 if shared else agent, features[:, agent], actions[:, agent])[:, 0]
        values = plain_mlp(critic, 0 if kind == "central" else agent, features.flatten(1), actions.flatten(1))
        return values[:, agent if kind == "central" and not team else 0]

    critic_loss = actor_value = 0
    before_tanh = outputs(policy.actor, features)
    for i in range(3):
        next_value = value(policy.critic_target, i, next_features, outputs(policy.actor_target, next_features).tanh())
        target = (rewards.sum(1) if team else rewards[:, i]) + discounts * next_value.detach()
        critic_loss += (value(policy.critic, i, features, actions) - target).square().mean() / 3
        own_only = th.where((th.arange(3) == i)[:, None], before_tanh, before_tanh.detach()).tanh()
        actor_value += value(policy.critic, i, features, own_only).mean() / 3
    actor_loss = 0.1 * before_tanh.square().sum(2).mean() - actor_value
    expected = th.autograd.grad(critic_loss, policy.critic.weights) + th.autograd.grad(actor_loss, policy.actor.weights)

    features, actions, rewards, next_features, discounts = batch if in_torch else (x.numpy() for x in batch)
    with th.no_grad():
        targets = bellman_targets(policy, rewards, discounts, next_features)
        figures, gradients = zip(
            critic_gradient(policy, features, actions, targets), actor_gradient(policy, features, 0.1), strict=True
        )
    assert figures == pytest.approx((critic_loss.item(), actor_value.item()), rel=1e-4)
    for gradient, reference in zip(gradients, expected, strict=True):
        assert reference.abs().max() > 0.01
        np.testing.assert_allclose(gradient, reference, rtol=1e-3, atol=1e-4)


def test_adam_equals_torchs():
    th.manual_seed(0)
    ours, theirs = th.zeros(20), th.zeros(20, requires_grad=True)
    adam, reference = networks.Adam(ours), th.optim.Adam([theirs], lr=0.01)
    for _ in range(30):
        theirs.grad = th.randn(20) * th.logspace(-7, 2, 20)
        adam.step(ours, theirs.grad.numpy().copy(), 0.01)
        reference.step()
    np.testing.assert_allclose(ours, theirs.detach(), atol=1e-6)


def test_default_networks_on_tennis():
    policy = MADDPG("MlpPolicy", TENNIS).policy
    assert (policy.actor.copies, policy.actor.shapes) == (1, [(24, 128), (128, 128), (128, 2)])
    assert (policy.critic.copies, policy.critic.shapes) == (1, [(48, 128), (132, 128), (128, 1)])


@pytest.mark.parametrize("shared_actor", [False, True])
def test_an_agents_action_depends_on_its_own_observation_alone(shared_actor):
    model = small(shared_actor=shared_actor).learn(200)
    observation = model.replay_buffer.observations[5]
    actions, changed = model.predict(np.array([observation, observation + np.array([[0], [1]])]))[0]
    np.testing.assert_allclose(actions[0], changed[0], atol=1e-6)
    assert abs(actions[1] - changed[1]).max() > 1e-4
    twins = model.predict(observation[[0, 0]])[0]
    assert np.allclose(*twins) == shared_actor


def test_a_copied_policy_and_a_loaded_vector_own_their_weights():
    model = small().learn(100)
    observations = model.replay_buffer.observations[:20]
    actions, twin = model.predict(observations)[0], copy.deepcopy(model.policy)
    vector = np.zeros_like(twin.parameters_to_vector())
    twin.load_from_vector(vector)
    vector += 1
    assert not twin.predict(observations)[0].any()
    np.testing.assert_array_equal(model.predict(observations)[0], actions)


def counting_replay(size, ends, terminations=(), n_steps=10):
    """One slot, in which step t goes from observation t to t + 1 and pays the agents t and -t."""
    replay = JointReplay(size, 2, 1, 1)
    for t in range(n_steps):
        state = np.full((1, 2, 1), t, np.float32)
        replay.add(
            state,
            state,
            np.array([[t, -t]]),
            state + 1,
            np.array([t in terminations]),
            np.array([t in ends]),
            np.array([t % 3 == 0]),
        )
    return replay


def by_start(replay):
    batch = replay.sample(300, opening_share=0, n_steps=3, gamma=0.5, rng=np.random.default_rng(0))
    np.testing.assert_array_equal(batch.rewards[:, 0], -batch.rewards[:, 1])
    columns = batch.observations[:, 0, 0], batch.rewards[:, 0], batch.next_observations[:, 0, 0], batch.discounts
    return {int(start): tuple(rest) for start, *rest in zip(*columns, strict=True)}


def test_n_step_returns_stop_at_a_termination_a_timeout_and_the_newest_step():
    assert by_start(counting_replay(8, ends={4, 6}, terminations={4})) == {
        2: (2 + 3 / 2 + 4 / 4, 5, 0),
        3: (3 + 4 / 2, 5, 0),
        4: (4, 5, 0),
        5: (5 + 6 / 2, 7, 0.25),
        6: (6, 7, 0.5),
        7: (7 + 8 / 2 + 9 / 4, 10, 0.125),
        8: (8 + 9 / 2, 10, 0.25),
        9: (9, 10, 0.5),
    }


@pytest.mark.parametrize(("old_size", "new_size"), [(8, 8), (8, 20), (8, 3), (20, 10), (20, 4), (10, 20)])
def test_stored_replay_moves_to_a_ring_of_any_size(old_size, new_size):
    replay = JointReplay(new_size, 2, 1, 1)
    replay.load_state_dict(counting_replay(old_size, {4}).state_dict())
    reference = counting_replay(min(old_size, new_size), {4})
    assert by_start(replay) == by_start(reference)
    np.testing.assert_equal(*(each.sample(50, 1, 3, 0.5, np.random.default_rng(0)) for each in (replay, reference)))


def test_a_share_of_each_batch_comes_from_the_openings_still_stored():
    starts = (
        counting_replay(8, {4}, n_steps=23).sample(400, 0.25, 1, 0.5, np.random.default_rng(0)).observations[:, 0, 0]
    )
    assert (set(starts[:100]), set(starts[100:])) == ({15, 18, 21}, set(range(15, 23)))


def test_returns_do_not_run_across_slots_or_a_reset():
    model = small(make_vec_env(TENNIS, 3), learning_starts=10_000)
    with pytest.warns(UserWarning, match="nothing is learned"):
        model.learn(60).learn(60).set_env(make_vec_env(TENNIS, 2))
        model.learn(60)
    replay = model.replay_buffer
    rows = (replay.successors[:180] >= 0).nonzero()[0]
    assert 150 < len(rows) <= 180 - 8
    np.testing.assert_array_equal(replay.next_observations[rows], replay.observations[replay.successors[rows]])


def test_replay_holds_raw_values_and_bootstraps_through_timeouts():
    def replay(wrap):
        env = wrap(make_vec_env(TENNIS, 2, env_kwargs={"max_episode_steps": 20}))
        return small(env, learning_starts=398).learn(400).replay_buffer.state_dict()

    plain, normalized = replay(lambda env: env), replay(VecNormalize)
    for name in "observations", "next_observations", "rewards", "terminated":
        np.testing.assert_allclose(normalized[name][:390], plain[name][:390], atol=1e-3)
    ends = plain["successors"][:390] < 0
    fell = plain["rewards"][:390].min(1) < 0
    assert (ends & ~fell).any() and fell.any()
    np.testing.assert_array_equal(plain["terminated"][:390], fell)


def test_flipping_comes_before_normalising_and_is_off_with_none():
    def share_mirrored(**settings):
        model = small(VecNormalize(make_vec_env(TENNIS)), shared_actor=False, **settings).learn(60)
        stored = model.replay_buffer.observations[:60]
        sampled = model._sample(1000)[0][:, None]
        as_stored, mirrored = (
            (sampled == model.policy.features(model.env.normalize_obs(x))).all((2, 3)).any(1)
            for x in (stored, stored[:, ::-1])
        )
        assert (as_stored != mirrored).all()
        return mirrored.mean()

    assert share_mirrored() == share_mirrored(symmetry={"agents": [1, 0]}) == pytest.approx(0.5, abs=0.05)
    assert share_mirrored(symmetry=None) == 0


@pytest.mark.parametrize("n_envs", [1, 3, 50])
@pytest.mark.parametrize("updates_per_step", [0.1, 1.5])
def test_the_number_of_updates_ignores_the_number_of_slots(n_envs, updates_per_step):
    model = small(make_vec_env(TENNIS, n_envs), updates_per_step=updates_per_step, opening_updates=0).learn(150)
    assert model._n_updates == 100 * updates_per_step


@pytest.mark.parametrize("n_envs", [1, 5])
def test_the_opening_steps_of_each_episode_earn_one_more_update(n_envs):
    env = make_vec_env("Pendulum-v1", n_envs, env_kwargs={"max_episode_steps": 10})
    assert small(env, updates_per_step=0.1, opening_updates=3).learn(150)._n_updates == 10 + 10 * 3


def test_noise_decays_by_steps_or_follows_a_schedule():
    settings = {"noise_std": 0.5, "final_noise_std": 0.1, "updates_per_step": 0.02, "opening_updates": 0}
    assert small(**settings, noise_half_life=75).learn(200).current_noise_std() == pytest.approx(0.2)
    assert small(**settings, noise_half_life=None).learn(200).current_noise_std() == 0.5
    model = small(noise_std=LinearSchedule(0.3, 0, 1), learning_rate=0, opening_updates=0).learn(2000)
    actions = model.replay_buffer.actions
    assert (actions[50:150].std(), actions[950:1050].std()) == pytest.approx((0.285, 0.15), rel=0.15)


@pytest.mark.parametrize("persistence", [0, 0.85])
def test_noise_keeps_a_deviation_of_one(persistence):
    before, fresh = np.random.default_rng(0).standard_normal((2, 20_000))
    after = next_noise(before, fresh, persistence)
    assert (after.std(), np.corrcoef(before, after)[0, 1]) == pytest.approx((1, persistence), abs=0.02)


@pytest.mark.parametrize(
    ("settings", "pull"),
    [
        ({}, 2),
        ({"critic": "per_agent", "shared_actor": True}, 2),
        ({"critic": "local"}, 2),
        ({"team_reward": True}, -2),
    ],
)
def test_rivals_serve_themselves_and_a_team_holds_back(settings, pull):
    model = small(Tug(), **settings).learn(1000)
    cues = np.array(list(itertools.product([-1, 1], repeat=3)), np.float32)[..., None]
    np.testing.assert_allclose(model.predict(cues)[0] * cues, pull, atol=0.6)


def test_one_agent_learns_pendulum():
    mirror = Symmetry(observation_signs=[1, -1, -1], action_signs=[-1])
    networks_wanted = {"net_arch": [64, 64], "action_layer": 0}
    model = MADDPG(
        "MlpPolicy", "Pendulum-v1", symmetry=mirror, updates_per_step=0.5, policy_kwargs=networks_wanted, seed=0
    )
    assert evaluate_policy(model.learn(8000), make_vec_env("Pendulum-v1", 20, seed=1), 20)[0] > -300


def test_defaults_learn_to_rally():
    model = MADDPG("MlpPolicy", TENNIS, seed=0).learn(6000)
    # Random play scores 0.018, and returning every serve 0.1.
    assert evaluate_policy(model, make_vec_env(TENNIS, 30, seed=1), 30)[0] > 0.08


def test_replay_file_is_small_named_as_asked_and_checked(tmp_path):
    model = small().learn(100)
    model.save_replay_buffer(tmp_path / "replay.pkl")
    assert (tmp_path / "replay.pkl").stat().st_size < 100_000
    fresh = small()
    assert fresh.replay_buffer is None
    fresh.load_replay_buffer(tmp_path / "replay.pkl")
    np.testing.assert_equal(fresh.replay_buffer.state_dict(), model.replay_buffer.state_dict())
    with pytest.raises(ValueError, match="from another env"):
        small("Pendulum-v1").load_replay_buffer(tmp_path / "replay.pkl")
    state, damaged = read_archive(tmp_path / "replay.pkl", "MADDPG replay buffer")[0], io.BytesIO()
    write_archive(damaged, "MADDPG replay buffer", {**state, "tails": np.array([10**9])})
    with pytest.raises(ValueError, match="damaged"):
        fresh.load_replay_buffer(damaged)
    assert fresh.replay_buffer.size() == 100


def test_a_model_loaded_without_replay_refills_it_with_its_own_play(tmp_path):
    model = small(noise_std=0, symmetry=Symmetry(agents=[1, 0])).learn(100)
    model.save(tmp_path / "model")
    loaded = MADDPG.load(tmp_path / "model", TENNIS)
    assert loaded.policy.shared_actor and loaded.policy.team_reward and loaded.symmetry == model.symmetry
    assert loaded.learn(48)._n_updates == model._n_updates
    replay = loaded.replay_buffer
    np.testing.assert_allclose(replay.actions[44:48], loaded.predict(replay.observations[44:48])[0], atol=1e-5)


def test_a_gymnasium_env_is_scored_by_the_match():
    model = small(gym.make(TENNIS))
    assert min(evaluate_policy(model, model.get_env(), 5, return_episode_rewards=True)[0]) == 0  # The sum is -0.01.


def test_the_number_of_blas_threads_changes_nothing_and_is_put_back():
    weights = []
    for n_threads in 1, 2:
        with threadpool_limits(n_threads, "blas"):
            before = {pool["filepath"]: pool["num_threads"] for pool in threadpool_info()}
            weights.append(MADDPG("MlpPolicy", TENNIS, seed=0).learn(400).policy.parameters_to_vector())
            assert all(
                before.get(pool["filepath"], pool["num_threads"]) == pool["num_threads"] for pool in threadpool_info()
            )
    np.testing.assert_array_equal(*weights)


def test_divergence_stops_with_a_message():
    with np.errstate(all="ignore"), pytest.raises(FloatingPointError, match="Lower learning_rate"):
        small(critic_learning_rate=1e20).learn(200)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"env": "CartPole-v1"}, "Continuous actions"),
        ({"critic": "centralised"}, "Did you mean 'central'"),
        ({"noise_type": "ornstein_uhlenbeck"}, "Did you mean 'ornstein-uhlenbeck'"),
        ({"shared_actor": "yes"}, "shared_actor"),
        ({"updates_per_step": 0}, "updates_per_step"),
        ({"learning_rate": "1e-3"}, "learning_rate must be a number"),
        ({"symmetry": {"agents": [2, 1, 0]}}, "needs 2"),
        ({"symmetry": "swap"}, "must be a Symmetry"),
        ({"policy_kwargs": {"net_arch": [64]}}, "lower action_layer"),
        ({"policy_kwargs": {"net_arch": {"vf": [8]}}}, "net_arch entry"),
        ({"policy_kwargs": {"activation_fn": nn.GELU}}, "ReLU, Tanh"),
        ({"env": VecFrameStack(make_vec_env(TENNIS), 2), "symmetry": {"observation_signs": [1] * 24}}, "needs 48"),
        ({"buffer_size": 2}, "buffer_size"),
        ({"buffer_size": 10**15}, "Lower buffer_size"),
        ({"env": gym.wrappers.TransformReward(Tug(), lambda reward: reward + 1)}, "must change both"),
        ({"env": VecFrameStack(VecNormalize(make_vec_env("Pendulum-v1")), 2)}, "the last wrapper"),
    ],
)
def test_bad_settings_are_named(settings, message):
    with pytest.raises(ValueError, match=message):
        small(**settings).learn(10)
