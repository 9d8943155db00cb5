"""MADDPG: its losses and replay on hand-worked numbers, ways to extend it, and short learning runs."""

import copy
import io
import itertools
import pickle
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.noise import NormalActionNoise
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor, CombinedExtractor
from stable_baselines3.common.utils import LinearSchedule
from stable_baselines3.common.vec_env import DummyVecEnv, VecFrameStack, VecNormalize
from threadpoolctl import threadpool_info, threadpool_limits
from torch import nn
from torch.nn.utils import parameters_to_vector

from sb3_arena import MADDPG, Symmetry, make_vec_env
from sb3_arena.common.archive import read_archive, write_archive
from sb3_arena.maddpg import Actor, MlpPolicy, losses
from sb3_arena.maddpg.noise import next_noise
from sb3_arena.maddpg.replay import JointReplay
from sb3_arena.networks.layers import in_numpy
from sb3_arena.zoo import load_config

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


def test_a_target_trusts_the_lower_critic_and_nothing_after_a_termination():
    rewards, next_q_values = np.array([[1, 2], [3, 4]]), np.array([[[10, 40], [5, 5]], [[20, 30], [6, 6]]])
    assert losses.td_targets(rewards, np.array([[0.5], [0]]), next_q_values, 1).tolist() == [[6, 17], [3, 4]]
    assert losses.td_targets(rewards, np.array([[0.5], [0]]), next_q_values, 0.2).tolist() == [[8, 19], [3, 4]]


def test_the_losses_by_hand():
    q_values = th.tensor([[[1.0], [2.0]], [[3.0], [6.0]]])
    assert losses.critic_loss(q_values, th.tensor([[1.0], [4.0]])) == (0 + 4 + 4 + 4) / 4
    outputs = th.tensor([[[1.0], [2.0]], [[0.0], [-3.0]]])
    assert losses.actor_loss(q_values, outputs, 0.5) == 0.5 * (1 + 4 + 9) / 2 - 3


def plain_mlp(mlp, copy_index, values, joining=None):
    """One of a network's copies, in ordinary torch."""
    for module in mlp:
        if not hasattr(module, "in_features"):
            values = module(values)
            continue
        weight, bias = (each[copy_index] if module.weight.ndim == 3 else each for each in (module.weight, module.bias))
        values = (values if values.shape[1] == module.in_features else th.cat([values, joining], 1)) @ weight.T + bias
    return values


@pytest.mark.parametrize(
    ("layout", "activation_fn", "action_layer", "layer_norm"),
    list(
        zip(
            itertools.product([False, True], ["central", "per_agent", "local"], [False, True]),
            itertools.cycle([nn.ReLU, nn.Tanh, nn.GELU, nn.ReLU, nn.Tanh]),
            itertools.cycle([1, 0, 2, 0]),
            itertools.cycle([True, True, False]),
        )
    ),
)
def test_values_and_gradients_equal_those_of_one_agent_at_a_time(layout, activation_fn, action_layer, layer_norm):
    th.manual_seed(0)
    kind = layout[1]
    options = {"activation_fn": activation_fn, "action_layer": action_layer, "layer_norm": layer_norm}
    space, action_space = spaces.Box(-1, 1, (3, 4)), spaces.Box(-1, 1, (3, 2))
    policy = MlpPolicy(space, action_space, *layout, net_arch={"pi": [5], "qf": [6, 7, 5]}, **options)
    for weights in policy.parameters():
        weights.data.normal_(std=0.5)
    observations = th.randn(9, 3, 4)

    def value(estimate, agent, actions):
        n_networks = policy.critic.n_networks
        copy_index = estimate * n_networks + agent % n_networks
        if kind == "local":
            return plain_mlp(policy.critic.q, copy_index, observations[:, agent], actions[:, agent])[:, 0]
        values = plain_mlp(policy.critic.q, copy_index, observations.flatten(1), actions.flatten(1))
        return values[:, agent % values.shape[1]]

    actions = th.stack([plain_mlp(policy.actor.mu, i, observations[:, i]) for i in range(3)], 1).tanh()
    own_only = [th.where((th.arange(3) == i)[:, None], actions, actions.detach()) for i in range(3)]
    expected = th.stack([th.stack([value(c, i, own_only[i]) for i in range(3)], 1) for c in range(2)])
    q_values = policy.critic.through_own_actions(observations, policy.actor(observations).tanh())
    in_arrays = in_numpy(policy.critic)(observations.numpy(), actions.detach().numpy())
    for found in q_values.detach(), in_arrays:
        np.testing.assert_allclose(np.broadcast_to(found, expected.shape), expected.detach(), atol=1e-4)

    # A team's one value stands for three equal ones, each with a gradient through one agent.
    learned = policy.critic(observations, actions)
    for network, found, scale in (policy.actor, q_values, 1), (policy.critic, learned, 3 / q_values.shape[2]):
        parameters = list(network.parameters())
        gradients = (th.autograd.grad(each.sum(), parameters, retain_graph=True) for each in (found, expected))
        for gradient, reference in zip(*gradients, strict=True):
            assert reference.abs().max() > 1e-3
            np.testing.assert_allclose(scale * gradient, reference, rtol=1e-3, atol=1e-3)


def test_printing_a_policy_shows_its_layers():
    printed = str(MADDPG("MlpPolicy", TENNIS, policy_kwargs={"net_arch": [{"pi": [7], "qf": [9, 5]}]}).policy)
    assert "Linear(in_features=24, out_features=7" in printed
    assert "StackedLinear(in_features=52, out_features=9, copies=2)" in printed and "LayerNorm((5,)" in printed


class NeverJumps(Actor):
    def forward(self, observations):
        return super().forward(observations) * th.tensor([1.0, 0.0])


class OwnActor(MlpPolicy):
    def make_actor(self):
        return NeverJumps([24, 8, 2], nn.ReLU, 1, [])


class OwnForward(MlpPolicy):
    def forward(self, observations):
        return super().forward(observations) * th.tensor([1.0, 0.0])


def test_a_subclass_that_training_would_not_see_is_refused():
    with pytest.raises(ValueError, match="Override make_actor"):
        MADDPG(OwnForward, TENNIS)


def test_what_a_subclass_computes_is_played():
    model = MADDPG(OwnActor, TENNIS, **SMALL, noise_std=0).learn(200)
    played, observations = model.replay_buffer.actions[52:200], model.replay_buffer.observations[:200]
    for actions in played, model.predict(observations)[0], model.policy(th.from_numpy(observations)).detach().numpy():
        assert actions[..., 0].any() and not actions[..., 1].any()
    assert model.policy.plain_actors() is None


class Blind(BaseFeaturesExtractor):
    """Reads the first value only, through layers that behave otherwise in training."""

    def __init__(self, observation_space):
        super().__init__(observation_space, 4)
        self.layers = nn.Sequential(nn.Linear(1, 4), nn.BatchNorm1d(4), nn.Dropout(0.1))

    def forward(self, observations):
        return self.layers(observations[:, :1])


@pytest.mark.parametrize("shared_actor", [False, True])
def test_a_features_extractor_is_played_trained_and_followed(shared_actor):
    model = small(shared_actor=shared_actor, policy_kwargs={"features_extractor_class": Blind})
    before = copy.deepcopy(model.policy.state_dict())
    observations = model.learn(100).replay_buffer.observations[:100]
    assert all(not th.equal(before[name], now) for name, now in model.policy.state_dict().items())
    actions = model.predict(observations)[0]
    assert actions.std(0).min() > 0
    np.testing.assert_array_equal(model.predict(observations * (np.arange(24) == 0))[0], actions)


def test_another_activation_or_optimiser_changes_what_is_played():
    options = [{}, {"activation_fn": nn.PReLU}, {"optimizer_class": th.optim.SGD}, {"optimizer_kwargs": {"eps": 1}}]
    models = [small(policy_kwargs=each).learn(100) for each in options]
    observations = models[0].replay_buffer.observations[:50]
    actions = [model.predict(observations)[0] for model in models]
    assert all(abs(other - actions[0]).max() > 1e-3 for other in actions[1:])
    np.testing.assert_allclose(models[1].policy(th.from_numpy(observations)).detach(), actions[1], atol=1e-5)


class Aim(gym.Env):
    """One step, which is paid for answering with `size` times the cue."""

    def __init__(self, low=-1.0, high=1.0, size=0.5, as_image=False):
        self.observation_space = spaces.Box(0, 255, (36, 36, 1), np.uint8) if as_image else spaces.Box(0, 255, (1,))
        self.action_space, self.size = spaces.Box(np.float32([low, -1]), np.float32([high, 1])), size

    def shown(self, cue):
        return np.full(self.observation_space.shape, 255 * (cue > 0), self.observation_space.dtype)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.cue = self.np_random.choice([-1, 1])
        return self.shown(self.cue), {}

    def step(self, action):
        assert self.action_space.contains(action)
        return self.shown(self.cue), -abs(action[0] - self.size * self.cue), True, False, {}


def test_cnn_policy_learns_from_images_that_replay_keeps_as_bytes():
    env, options = Aim(as_image=True), {"net_arch": [32], "features_extractor_kwargs": {"features_dim": 16}}
    settings = {**SMALL, "policy_kwargs": options, "buffer_size": 1000, "batch_size": 16, "updates_per_step": 1}
    model = MADDPG("CnnPolicy", env, **settings).learn(200)
    assert model.replay_buffer.observations.dtype == np.uint8
    assert model.predict(env.shown(1))[0][0] > model.predict(env.shown(-1))[0][0] + 0.3


@pytest.mark.parametrize("options", [{}, {"features_extractor_class": CombinedExtractor}])
def test_a_dict_of_observations_is_read_whole(options):
    space = spaces.Dict(cue=spaces.Discrete(2, start=3), other=spaces.Box(0, 1, (2, 2)))

    def shown(cue):
        return {"cue": 3 + int(cue[0] > 0), "other": np.ones((2, 2), np.float32)}

    env = DummyVecEnv([lambda: gym.wrappers.TransformObservation(Aim(), shown, space)])
    env = VecNormalize(env, norm_obs_keys=["other"])
    model = MADDPG("MultiInputPolicy", env, **{**SMALL, "policy_kwargs": options, "updates_per_step": 1}).learn(200)
    low, high = (model.predict(env.normalize_obs(shown([cue])))[0][0] for cue in (0, 1))
    assert low < -0.2 and high > 0.2


@pytest.mark.parametrize(("low", "high", "answers"), [(-np.inf, np.inf, [-3, 3]), (-1, 1e10, [-1, 3])])
def test_actions_without_real_bounds_are_learned_in_the_envs_own_unit(low, high, answers):
    env = Aim(low, high, size=3)
    model = small(env, updates_per_step=1, saturation_penalty=0.01).learn(400)
    observations = np.array([env.shown(-1), env.shown(1)])
    np.testing.assert_allclose(model.predict(observations)[0][:, 0], answers, atol=0.5)
    np.testing.assert_allclose(model.policy(th.from_numpy(observations))[:, 0].detach(), answers, atol=0.5)


def test_predict_plays_the_average_of_the_actors_weights():
    model = small(averaging_updates=4, policy_delay=1).learn(300)
    before = parameters_to_vector(model.policy.actor_average.parameters())
    model.train(1, 32)
    latest, after = (
        parameters_to_vector(each.parameters()) for each in (model.policy.actor, model.policy.played_actor)
    )
    assert not th.equal(latest, after)
    th.testing.assert_close(after, 0.75 * before + 0.25 * latest)
    policy = small(averaging_updates=None).policy
    assert policy.played_actor is policy.actor


@pytest.mark.parametrize(("saved", "loaded"), [(None, 500), (500, None)])
def test_averaging_can_be_turned_on_or_off_when_loading(saved, loaded, tmp_path):
    model = small(averaging_updates=saved).learn(100)
    model.save(tmp_path / "model")
    played = MADDPG.load(tmp_path / "model", averaging_updates=loaded).policy.played_actor
    assert th.equal(*(parameters_to_vector(actor.parameters()) for actor in (played, model.policy.actor)))


def test_the_default_section_changes_no_setting_of_the_class():
    assert load_config("maddpg", "MountainCarContinuous-v0").arguments == {}


def test_the_rate_follows_either_attribute_and_action_noise_is_refused():
    model = small(critic_learning_rate=0.004).learn(60)
    for name, value, rate in ("learning_rate", 0.003, 0.003), ("lr_schedule", lambda _: 1e-5, 1e-5):
        setattr(model, name, value)
        model.learn(20)
        assert [each.param_groups[0]["lr"] for each in (model.actor_optimizer, model.critic_optimizer)] == [rate, 0.004]
    model.action_noise = NormalActionNoise(np.zeros(2), np.ones(2))
    with pytest.raises(ValueError, match="Set noise_type and noise_std"):
        model.learn(20)


def test_a_number_as_the_rate_decays_with_the_updates_and_a_schedule_does_not():
    model = small(learning_rate=LinearSchedule(0.001, 0.001, 1), critic_learning_rate=0.004, decay_after=5).learn(132)
    model.train(1, 32)
    assert model._n_updates == 21
    assert [each.param_groups[0]["lr"] for each in (model.actor_optimizer, model.critic_optimizer)] == [0.001, 0.002]


def test_short_calls_and_a_pickled_copy_learn_as_one_call_does():
    model = small()
    for _ in range(5):
        model.learn(60)
        pickled = pickle.dumps(model)
        assert len(pickled) < 1_000_000
        model = pickle.loads(pickled)
    np.testing.assert_array_equal(model.policy.parameters_to_vector(), small().learn(300).policy.parameters_to_vector())


def test_a_model_of_format_1_keeps_its_networks_settings_and_optimiser():
    path = Path(__file__).parent / "format_1" / "maddpg.zip"
    model, then = MADDPG.load(path), read_archive(path, "MADDPG")[1]
    assert (model.policy.n_critics, model.policy.layer_norm, model.policy.action_layer) == (1, False, 1)
    assert (model.target_policy_noise, model.averaging_updates, model.opening_share) == (0, None, 0.5)

    def as_then(tensors):
        return th.cat([(each.mT if each.ndim == 3 else each).flatten() for each in tensors])

    assert th.equal(as_then(model.policy.critic_target.parameters()), then["policy"]["critic_target.weights"])
    states = [model.critic_optimizer.state[each] for each in model.policy.critic.parameters()]
    assert th.equal(as_then(state["exp_avg_sq"] for state in states), then["critic_optimizer"]["mean_square"])
    assert states[0]["step"] == model._n_updates


class OwnLayers(MlpPolicy):
    def __init__(self, *args, **kwargs):
        super().__init__(*args, **kwargs, net_arch=[16, 16])


def test_a_model_of_format_1_opens_with_a_subclass_that_chooses_its_layers():
    path = Path(__file__).parent / "format_1" / "maddpg.zip"
    model = MADDPG.load(path, custom_objects={"policy_class": OwnLayers, "policy_kwargs": {}})
    np.testing.assert_array_equal(model.policy.parameters_to_vector(), MADDPG.load(path).policy.parameters_to_vector())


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
    """One env, in which step t goes from observation t to t + 1 and pays the agents t and -t."""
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
    columns = batch.observations[:, 0, 0], batch.rewards[:, 0], batch.next_observations[:, 0, 0], batch.discounts[:, 0]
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


def test_returns_do_not_run_across_envs_or_a_reset():
    model = small(make_vec_env(TENNIS, 3), learning_starts=10_000)
    with pytest.warns(UserWarning, match="nothing is learned"):
        model.learn(60).get_env().reset()
        model.learn(60).set_env(make_vec_env(TENNIS, 2))
        model.learn(60)
    replay = model.replay_buffer
    rows = (replay.successors[:180] >= 0).nonzero()[0]
    assert 150 < len(rows) <= 180 - 8
    np.testing.assert_array_equal(replay.next_observations[rows], replay.observations[replay.successors[rows]])


def test_replay_holds_raw_values_and_bootstraps_through_timeouts():
    def replay(wrap):
        env = wrap(make_vec_env(TENNIS, 2, env_kwargs={"max_episode_steps": 20}))
        return small(env, learning_starts=396).learn(400).replay_buffer.state_dict()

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
            (sampled == model.policy.inputs(model.env.normalize_obs(x))).all((2, 3)).any(1)
            for x in (stored, stored[:, ::-1])
        )
        assert (as_stored != mirrored).all()
        return mirrored.mean()

    assert share_mirrored() == share_mirrored(symmetry={"agents": [1, 0]}) == pytest.approx(0.5, abs=0.05)
    assert share_mirrored(symmetry=None) == 0


@pytest.mark.parametrize("n_envs", [1, 3, 50])
@pytest.mark.parametrize("updates_per_step", [0.1, 1.5])
def test_the_number_of_updates_ignores_the_number_of_envs(n_envs, updates_per_step):
    model = small(make_vec_env(TENNIS, n_envs), updates_per_step=updates_per_step, opening_updates=0).learn(150)
    assert model._n_updates == 100 * updates_per_step


@pytest.mark.parametrize("n_envs", [1, 5])
def test_the_opening_steps_of_each_episode_earn_one_more_update(n_envs):
    env = make_vec_env("Pendulum-v1", n_envs, env_kwargs={"max_episode_steps": 10})
    assert small(env, updates_per_step=0.1, opening_updates=3).learn(150)._n_updates == 10 + 10 * 3


def test_centring_takes_a_constant_out_of_the_rewards_that_critics_learn():
    def learned_rewards(constant):
        env = gym.wrappers.TransformReward(gym.make("Pendulum-v1"), lambda reward: reward + constant)
        return small(env, reward_scale=1, learning_rate=0).learn(60)._sample(50).rewards

    np.testing.assert_allclose(learned_rewards(100), learned_rewards(0), atol=0.01)
    assert small().learn(60).base_value == 0  # Rallies terminate, so staying in play is worth its rewards.


def test_the_units_of_observations_and_rewards_change_nothing():
    def weights(factor):
        env = gym.wrappers.TransformReward(gym.make("Pendulum-v1"), lambda reward: reward * factor)
        env = gym.wrappers.TransformObservation(env, lambda values: values / factor, spaces.Box(-np.inf, np.inf, (3,)))
        return small(env).learn(100).policy.parameters_to_vector()

    np.testing.assert_allclose(weights(1024), weights(1), atol=1e-4)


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
    model = small(Tug(), **settings, saturation_penalty=0.01, updates_per_step=1).learn(650)
    cues = np.array(list(itertools.product([-1, 1], repeat=3)), np.float32)[..., None]
    np.testing.assert_allclose(model.predict(cues)[0] * cues, pull, atol=0.6)


def test_one_agent_learns_pendulum():
    mirror = Symmetry(observation_signs=[1, -1, -1], action_signs=[-1])
    model = MADDPG("MlpPolicy", "Pendulum-v1", symmetry=mirror, seed=0).learn(8000)
    assert evaluate_policy(model, make_vec_env("Pendulum-v1", 20, seed=1), 20)[0] > -300


def test_the_tennis_config_gets_well_past_random():
    model = MADDPG("MlpPolicy", TENNIS, seed=0, **load_config("maddpg", TENNIS).arguments).learn(8500)
    # Random play scores 0.018, and returning every serve 0.1.
    assert evaluate_policy(model, make_vec_env(TENNIS, 30, seed=1), 30)[0] > 0.1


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
    model = small(noise_std=0, averaging_updates=None, symmetry=Symmetry(agents=[1, 0])).learn(100)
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
            weights.append(MADDPG("MlpPolicy", TENNIS, seed=0).learn(1100).policy.parameters_to_vector())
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
        ({"critic": "centralised"}, "Did you mean 'central'"),
        ({"noise_type": "ornstein_uhlenbeck"}, "Did you mean 'ornstein-uhlenbeck'"),
        ({"shared_actor": "yes"}, "shared_actor"),
        ({"updates_per_step": 0}, "updates_per_step"),
        ({"learning_rate": "1e-3"}, "learning_rate must be a number"),
        ({"symmetry": {"agents": [2, 1, 0]}}, "needs 2"),
        ({"symmetry": "swap"}, "must be a Symmetry"),
        ({"policy_kwargs": {"net_arch": [64], "action_layer": 1}}, "lower action_layer"),
        ({"policy_kwargs": {"net_arch": {"vf": [8]}}}, "net_arch entry"),
        ({"policy_kwargs": {"activation_fn": "gelu"}}, "must be a class"),
        ({"env": VecFrameStack(make_vec_env(TENNIS), 2), "symmetry": {"observation_signs": [1] * 24}}, "needs 48"),
        ({"buffer_size": 2}, "buffer_size"),
        ({"buffer_size": 10**15}, "buffer_size is .* the limit"),
        ({"batch_size": 10**7}, "batch_size x"),
        ({"policy_kwargs": {"n_critics": 10**6}}, "n_critics"),
        ({"averaging_updates": 0}, "averaging_updates"),
        ({"env": gym.wrappers.TransformReward(Tug(), lambda reward: reward + 1)}, "must change both"),
        ({"env": VecFrameStack(VecNormalize(make_vec_env("Pendulum-v1")), 2)}, "the last wrapper"),
    ],
)
def test_bad_settings_are_named(settings, message):
    with pytest.raises(ValueError, match=message):
        small(**settings).learn(10)
