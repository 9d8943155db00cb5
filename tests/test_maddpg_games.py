"""MADDPG on games as they come: discrete, unequal, in teams, with agents that come and go."""

import io

import gymnasium as gym
import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from pettingzoo import ParallelEnv
from stable_baselines3.common.vec_env import VecNormalize

from sb3_arena import MADDPG, make_vec_env
from sb3_arena.common.roster import Roster
from sb3_arena.envs import AgentsAsSlots
from sb3_arena.maddpg import MlpPolicy
from sb3_arena.maddpg.actions import ActionLayout, gumbel_softmax
from sb3_arena.maddpg.credit import Credit
from sb3_arena.maddpg.observations import ObservationLayout
from sb3_arena.maddpg.turns import ACTING, NOT_YET_IN, OUT, WAITING
from sb3_arena.networks.layers import in_numpy
from tests.toy_games import Raid

HYBRID = spaces.Tuple([spaces.Discrete(3), spaces.Box(-1, 2, (1,))])
SPREAD = "pettingzoo:mpe2.simple_spread_v4"


def small(env, policy="MlpPolicy", **settings):
    defaults = {"learning_starts": 60, "batch_size": 32, "policy_kwargs": {"net_arch": [16]}, "seed": 0}
    return MADDPG(policy, env, **{**defaults, **settings})


def reloaded(model, **arguments):
    model.save(file := io.BytesIO())
    file.seek(0)
    return MADDPG.load(file, **arguments)


def roster(names, action_space=spaces.Discrete(2)):  # noqa: B008
    return Roster.of(names, [spaces.Box(-1, 1, (2,))] * len(names), [action_space] * len(names))


def test_the_gumbel_softmax_is_one_hot_with_the_gradient_of_the_softmax():
    logits = th.tensor([0.0, 1.0], requires_grad=True)
    drawn = gumbel_softmax(logits, th.tensor([1 + np.log(3), 0], dtype=th.float32))
    np.testing.assert_allclose(drawn.detach(), [1, 0], atol=1e-6)
    np.testing.assert_allclose(th.autograd.grad(drawn[0], logits)[0], [3 / 16, -3 / 16], atol=1e-6)


def test_choices_are_drawn_from_the_softmax_of_the_allowed_options():
    space, rng = spaces.MultiDiscrete([3, 2]), np.random.default_rng(0)
    layout = ActionLayout(space, roster(["a"], space), 1e5)
    outputs = np.log(np.float32([1, 3, 50, 1, 4, 99])) * np.ones((4000, 1, 1), np.float32)
    forbidden = layout.forbidden(np.tile([True, True, False, True, True], (4000, 1)))
    for actions in layout.noisy(outputs, 0, forbidden, rng), layout.differentiable(th.tensor(outputs), forbidden, rng):
        np.testing.assert_allclose(actions.mean(0)[0], [0.25, 0.75, 0, 0.2, 0.8, 0], atol=0.02)
    assert layout.played(outputs, forbidden)[0].tolist() == [1, 1]
    assert layout.played(outputs, layout.forbidden(np.zeros((4000, 5), bool)))[0] in space


@pytest.mark.parametrize("blue_actions", [None, HYBRID])
def test_an_awkward_game_is_learned_and_played_by_name_after_loading(blue_actions):
    game = Raid(blue_actions)
    model = small(Raid(blue_actions), updates_per_step=1, saturation_penalty=0.01).learn(300)
    assert not model.replay_buffer.actions[:300, 0, model.policy.actions.n_values].any()  # It is masked.
    model, totals = reloaded(model), dict.fromkeys(game.possible_agents, 0)
    observations, infos = game.reset()
    while game.agents:
        actions, _ = model.predict({name: observations[name] for name in game.agents}, action_masks=infos)
        observations, rewards, _, _, infos = game.step(actions)
        totals = {name: total + rewards.get(name, 0) for name, total in totals.items()}
    assert totals == {"red_0": 3, "red_1": 5, "blue_0": 6}


def test_masks_reach_predict_in_each_form():
    model = small(Raid()).learn(100)
    for mask in np.eye(3, dtype=np.int8):
        seen = {"red_0": {"clock": np.zeros(1, np.float32), "action_mask": mask}}
        assert model.predict(seen)[0] == {"red_0": mask.argmax()}
    for mask in np.eye(2, dtype=np.int8):
        for given in mask, {"action_mask": mask}:
            assert model.predict({"blue_0": 1}, action_masks={"blue_0": given})[0] == {"blue_0": mask.argmax()}
    joint, masks = model.observation_space.sample()[None], np.array([[0, 0, 1, 1, 0, 0, 1, 1, 0]])
    assert model.predict(joint, action_masks=masks)[0].tolist() == [[2, 0, 1, 0]]
    assert model.policy(th.tensor(joint), th.tensor(masks)).tolist() == [[2, 0, 1, 0]]
    with pytest.raises(ValueError, match="Did you mean 'blue_0'"):
        model.predict({"blue0": 1})


def test_replay_credits_the_dead_with_their_teams_rewards():
    replay = small(Raid()).learn(64).replay_buffer
    assert replay.optional["status"][:6].T.tolist() == [
        [ACTING] * 3 + [OUT] * 3,
        [NOT_YET_IN] + [ACTING] * 5,
        [ACTING] * 6,
    ]
    rewards, actions = replay.rewards[:60].reshape(10, 6, 3), replay.actions[:60].reshape(10, 6, 3, -1)
    assert rewards[:, 3:, 0].any() and (rewards[:, 3:, 0] == rewards[:, 3:, 1]).all()
    assert not actions[:, 3:, 0].any() and not replay.terminated[:60].any()


def test_an_absent_agent_inherits_its_teammates_value():
    credit = Credit(roster(["red_0", "red_1", "red_2", "blue_0"]), "central", team_reward=False)
    in_play, q_values = np.array([[False, True, True, False]]), np.array([[[99.0, 2, 4, 99]]])
    assert credit.inherited(q_values, in_play).tolist() == [[[3, 2, 4, 0]]]
    assert credit.lives_on(in_play).tolist() == [[True, True, True, False]]
    credit = Credit(roster(["red_0", "red_1", "blue_0", "blue_1"]), {"red": "local"}, team_reward=True)
    assert credit.rewards(np.array([[1, 2, 10, 20]])).tolist() == [[30, 3, 3]]


@pytest.mark.parametrize("critic", ["central", "per_agent", "local"])
def test_an_absent_agent_adds_nothing_to_any_loss(critic):
    model = small(Raid(), critic=critic).learn(100)
    batch, policy = model._sample(32), model.policy
    batch.situation.status[:, 0] = OUT
    for loss, network in (model._actor_loss, policy.actor.mu), (model._critic_loss, policy.critic.q):
        (biases,) = th.autograd.grad(loss(batch), network[-1].bias)
        by_agent = biases if network is policy.actor.mu else biases.reshape(2, 3).T
        assert not by_agent[0].any() and by_agent[1].any() and by_agent[2].any()
    assert [each.n_rows for each in policy.normalizer.normalizers] == [51, 83, 100]


class Relay(gym.Env):
    """Two agents act in turns, so each waits on every other step."""

    roster = roster(["a_0", "a_1"])
    observation_space, action_space = roster.observation_space, roster.action_space

    def reset(self, *, seed=None, options=None):
        self.acting = np.array([True, False])
        return np.zeros((2, 2), np.float32), {"agents_acting": self.acting}

    def step(self, action):
        self.acting = ~self.acting
        return np.zeros((2, 2), np.float32), 1.0, False, False, {"agents_acting": self.acting}


def test_an_agent_that_waits_keeps_its_own_value():
    status = small(Relay()).learn(64).replay_buffer.optional["status"]
    assert status[:3].tolist() == [[ACTING, NOT_YET_IN], [WAITING, ACTING], [ACTING, WAITING]]


@pytest.mark.parametrize("team_reward", [False, True])
@pytest.mark.parametrize("critic", ["central", {"red": "local"}, {"red": "per_agent", "blue": "local"}, "local"])
@pytest.mark.parametrize("names", ["red_0 blue_0 red_1", "red_0 red_1 blue_0", "blue_0 red_0 red_1"])
def test_each_teams_critic_reads_and_steers_what_it_should(names, critic, team_reward):
    th.manual_seed(0)
    agents = roster(names.split(), spaces.Box(-1, 1, (1,)))
    policy = MlpPolicy(agents.observation_space, agents.action_space, True, critic, team_reward, False, agents)
    observations, actions = th.randn(4, 3, 2, requires_grad=True), th.randn(4, 3, 1, requires_grad=True)
    plain, steering = policy.critic(observations, actions), policy.critic.through_own_actions(observations, actions)
    for found in steering.detach(), in_numpy(policy.critic)(observations.detach().numpy(), actions.detach().numpy()):
        np.testing.assert_allclose(found, plain.detach(), atol=1e-6)
    values = [(kind, own) for kind, owners in policy.credit.owners.items() for own in owners]
    assert len(values) == plain.shape[2]
    for index, (kind, own) in enumerate(values):
        is_own = np.isin(range(3), own)
        read, slopes = th.autograd.grad(plain[..., index].sum(), [observations, actions], retain_graph=True)
        (steered,) = th.autograd.grad(steering[..., index].sum(), actions, retain_graph=True)
        assert read.abs().sum((0, 2)).bool().tolist() == (is_own | (kind != "local")).tolist()
        np.testing.assert_allclose(steered, slopes.numpy() * is_own[:, None], atol=1e-7)


def test_a_role_shares_an_actor_that_can_be_taken_out():
    model = small("pettingzoo:mpe2.simple_tag_v4", shared_actor=True).learn(100)
    policy, rng = model.policy, np.random.default_rng(0)
    assert policy.actor_agents == {"adversary": (0, 1, 2), "agent": (3,)}
    seen = {"adversary": rng.normal(size=(5, 16)), "agent": rng.normal(size=(5, 14))}
    joint = np.hstack([seen["adversary"]] * 3 + [seen["agent"]]).astype(np.float32)
    outputs = policy.outputs(policy.rows(joint), policy.played_actor)
    for (role, agents), layers, (mean, std) in zip(
        policy.actor_agents.items(), policy.plain_actors(), policy.input_moments(), strict=True
    ):
        hidden = th.tensor((seen[role] - mean) / std).float().clamp(-10, 10)
        by_hand = th.nn.functional.linear(th.nn.functional.linear(hidden, *layers[0]).relu(), *layers[1])
        for agent in agents:
            by_module = policy.agent_actor(model.roster.names[agent])(th.tensor(seen[role]))
            np.testing.assert_allclose(by_hand, outputs[:, agent], atol=1e-5)
            np.testing.assert_allclose(by_module, outputs[:, agent], atol=1e-5)


def test_a_game_with_masks_and_absences_resumes_exactly():
    whole, first = small(Raid()).learn(140), small(Raid()).learn(100)
    first.save_replay_buffer(replay := io.BytesIO())
    resumed = reloaded(first, env=first.get_env(), force_reset=False)
    resumed.load_replay_buffer(replay)
    resumed.learn(40, reset_num_timesteps=False)
    np.testing.assert_array_equal(resumed.policy.parameters_to_vector(), whole.policy.parameters_to_vector())


def test_unequal_agents_train_behind_vec_normalize():
    env = VecNormalize(make_vec_env("pettingzoo:tests.toy_games"), norm_reward=False)
    model = small(env, policy_kwargs={"normalize_observations": False}).learn(80)
    blue = model._sample(20).observations[:, 2]
    assert (blue.argmax(1) < 6).all() and (blue.min(1) < 0).all()


class Echo(gym.Env):
    """One step, which pays for each part of the action that repeats the cue."""

    observation_space = spaces.Discrete(2)

    def __init__(self, action_space, answers):
        self.action_space, self.answers = action_space, answers

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.cue = int(self.np_random.integers(2))
        return self.cue, {}

    def step(self, action):
        assert action in self.action_space
        return self.cue, np.sum(np.equal(action, self.answers[self.cue])), True, False, {}


@pytest.mark.parametrize(
    ("space", "answers"),
    [
        (spaces.Discrete(3, start=5), [7, 5]),
        (spaces.MultiDiscrete([2, 3], start=[0, -1]), [[0, 1], [1, -1]]),
        (spaces.MultiBinary(2), [[0, 1], [1, 1]]),
        (spaces.Tuple([spaces.Discrete(2), spaces.Discrete(3)]), [[0, 2], [1, 0]]),
    ],
)
def test_one_agent_learns_discrete_actions(space, answers):
    model = small(Echo(space, answers), updates_per_step=1).learn(200)
    assert [np.array(model.predict(cue)[0]).tolist() for cue in (0, 1)] == answers


def test_one_agent_keeps_to_its_masks():
    class Strict(gym.Wrapper):
        def step(self, action):
            assert self.unwrapped.action_mask(self.unwrapped.s)[action]
            return super().step(action)

    replay = small(Strict(gym.make("Taxi-v4", max_episode_steps=20))).learn(100).replay_buffer
    masks = [gym.make("Taxi-v4").unwrapped.action_mask(replay.next_observations[row].argmax()) for row in (18, 19)]
    np.testing.assert_array_equal(~replay.optional["next_forbidden"][18:20, 0], masks)


def test_short_episodes_get_a_short_horizon_unless_one_is_given():
    assert (model := small(SPREAD)).gamma == 0.99
    assert (model.learn(64).gamma, model.n_steps) == (0.92, 3)
    assert (reloaded(model).gamma, small(SPREAD, gamma=0.99).learn(64).gamma) == (0.92, 0.99)
    assert small("CartPole-v1").learn(64).gamma == 0.99


def test_a_symmetry_flips_discrete_actions_or_says_how_to_turn_it_off():
    mirror = {"observation_signs": [-1] * 18, "actions": [0, 2, 1, 3, 4]}
    model = small(SPREAD, symmetry=mirror).learn(64)
    model.replay_buffer.actions[:64] = [0, 1, 0, 0, 0]
    np.testing.assert_allclose(model._sample(500).actions.mean((0, 1)), [0, 0.5, 0.5, 0, 0], atol=0.1)
    with pytest.raises(ValueError, match=r"needs 24.*symmetry: null"):
        small(make_vec_env(SPREAD, env_kwargs={"N": 4}), symmetry=mirror)


class Gallery(ParallelEnv):
    """Four agents that see large pictures."""

    metadata = {}  # noqa: RUF012
    possible_agents = agents = tuple(f"eye_{index}" for index in range(4))

    def observation_space(self, agent):
        return spaces.Box(0, 255, (457, 120, 3), np.uint8)

    def action_space(self, agent):
        return spaces.Box(-1, 1, (1,))

    def reset(self, seed=None, options=None):
        return dict.fromkeys(self.agents, np.full((457, 120, 3), 7, np.uint8)), {}

    def step(self, actions):
        nothing = dict.fromkeys(self.agents, 0)
        return self.reset()[0], nothing, nothing, nothing, {}


@pytest.mark.parametrize(("policy", "shape"), [("MlpPolicy", (91, 24, 3)), ("CnnPolicy", (228, 60, 3))])
def test_large_pictures_are_shrunk_and_replay_is_bounded(policy, shape):
    options = {"features_extractor_kwargs": {"features_dim": 4}} if policy == "CnnPolicy" else {}
    model = small(Gallery(), policy, learning_starts=2, batch_size=2, policy_kwargs=options).learn(6)
    replay = model.replay_buffer
    assert model.policy.agent_space.shape == shape and (replay.observations[:6] == 7).all()
    assert replay.observations.nbytes + replay.next_observations.nbytes <= 2**31
    assert list(model.predict(Gallery().reset()[0])[0]) == list(Gallery.agents)


def test_the_first_episodes_are_logged_without_waiting_for_the_interval():
    model, logged = small(Echo(spaces.Discrete(2), [0, 1]), learning_starts=40), []
    model.dump_logs = lambda: logged.append(model.num_timesteps)
    model.learn(44)
    assert logged[:7] == [1, 2, 4, 8, 16, 20, 40]


def test_the_agents_of_a_match_can_be_parallel_envs():
    env = AgentsAsSlots(make_vec_env(SPREAD, env_kwargs={"continuous_actions": True}))
    assert small(env).learn(90)._n_updates == 7


def test_shrinking_averages_squares_of_pixels():
    space = spaces.Box(0, 255, (5, 4, 1), np.uint8)
    layout = ObservationLayout(space, Roster.of(["a"], [space], [spaces.Discrete(2)]), max_image_values=4)
    image = np.arange(0, 200, 10, dtype=np.uint8).reshape(1, 5, 4, 1)
    assert layout.rows(image).tolist() == layout.rows(th.tensor(image), th).tolist() == [[25, 45, 105, 125]]


def test_a_critic_for_an_unknown_team_is_refused():
    with pytest.raises(ValueError, match="Did you mean 'blue'"):
        small(Raid(), critic={"blu": "local"})
