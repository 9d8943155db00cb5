"""Whatever a user passes for an env becomes a VecEnv with the right arrays, rewards and episodes."""

import copy
import pickle
from functools import partial

import gym as old_gym
import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces
from stable_baselines3 import PPO
from stable_baselines3.common import env_util
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.vec_env import (
    DummyVecEnv,
    SubprocVecEnv,
    VecEnvWrapper,
    VecFrameStack,
    VecMonitor,
    VecNormalize,
)

from sb3_arena import CEM, MADDPG, REINFORCE, make_vec_env
from sb3_arena.common.monitor import VecOuterEnds
from sb3_arena.common.nesting import leaves
from sb3_arena.common.vec_wrapper import copyable
from sb3_arena.envs.make import can_draw
from sb3_arena.envs.resolve import resolve_env

pytest_plugins = ["tests.zoo_helpers"]

BOX = spaces.Box(0, 99, (1,))


class Thrifty(gym.Env):
    """Counts three steps in one array, which it also puts in the one info that it ever returns."""

    action_space = spaces.Box(-1, 1, (1,))

    def __init__(self, as_dict=False, reward=1.0):
        self.count, self.reward = np.zeros(1, np.float32), reward
        self.info = {"count": self.count, "deep": {"counts": [self.count]}}
        self.observation_space = spaces.Dict(count=BOX) if as_dict else BOX
        self.observation = {"count": self.count} if as_dict else self.count

    def reset(self, *, seed=None, options=None):
        self.count[:] = 0
        return self.observation, self.info

    def step(self, action):
        action *= 0
        self.count += 1
        return self.observation, self.reward, False, self.count[0] == 3, self.info


class ThriftyVecEnv(VecEnvWrapper):
    """Returns the same arrays and infos at every step."""

    kept = None

    def reset(self):
        return self.venv.reset()

    def step_wait(self):
        result = self.venv.step_wait()
        self.kept = self.kept or copy.deepcopy(result)
        for kept, new in zip(self.kept[:3], result[:3], strict=True):
            if isinstance(kept, dict):
                kept, new = kept["count"], new["count"]
            kept[:] = new
        self.kept[3][0].clear()
        self.kept[3][0].update(result[3][0])
        return self.kept


ROUTES = {
    "object": lambda make: resolve_env(make(), 1),
    "function": make_vec_env,
    "wrapped": lambda make: make_vec_env(make, wrapper_class=gym.Wrapper),
    "SB3's VecEnv": lambda make: resolve_env(DummyVecEnv([make]), 1),
    "own VecEnv": lambda make: resolve_env(ThriftyVecEnv(DummyVecEnv([make])), 1),
    "VectorEnv": lambda make: resolve_env(gym.vector.SyncVectorEnv([make], copy=False), 1),
}


def check_counts(env):
    def count(observation):
        return (observation["count"] if isinstance(observation, dict) else observation).item()

    first, actions = env.reset(), np.ones((1, 1), np.float32)
    observations, rewards, dones, infos = zip(*(env.step(actions) for _ in range(5)), strict=True)
    infos = [info for (info,) in infos]
    assert [count(observation) for observation in (first, *observations)] == [0, 1, 2, 0, 1, 2]
    assert np.array(rewards).tolist() == [[1]] * 5 and actions.item() == 1
    assert np.ravel(dones).tolist() == ["episode" in info for info in infos] == [False, False, True, False, False]
    assert [info["count"].item() for info in infos] == [1, 2, 3, 1, 2]
    assert [info["deep"]["counts"][0].item() for info in infos] == [1, 2, 3, 1, 2]
    assert count(infos[2]["terminal_observation"]) == 3 and infos[2]["TimeLimit.truncated"]
    assert (infos[2]["episode"]["r"], infos[2]["episode"]["l"]) == (3, 3)
    env.close()


@pytest.mark.parametrize("as_dict", [False, True])
@pytest.mark.parametrize("route", ROUTES)
def test_reused_arrays_do_no_harm(route, as_dict):
    check_counts(ROUTES[route](lambda: Thrifty(as_dict)))


def test_reused_arrays_do_no_harm_in_a_process():
    def forked(makers):
        return SubprocVecEnv(makers, "fork")

    check_counts(make_vec_env(Thrifty, env_kwargs={"reward": np.ones(1)}, vec_env_cls=forked))
    env = resolve_env(forked([partial(Thrifty, reward=np.ones(1))] * 2), 1)
    env.reset()
    assert env.step(np.ones((2, 1)))[1].tolist() == [1, 1]
    env.close()


@pytest.mark.parametrize("route", list(ROUTES)[:4])
def test_a_reward_may_be_an_array_of_one_element(route):
    check_counts(ROUTES[route](lambda: Thrifty(reward=np.ones(1))))
    for reward in np.ones(2), None, {"agent": 1}:
        with pytest.raises(ValueError, match="reward must be one number"):
            check_counts(ROUTES[route](partial(Thrifty, reward=reward)))


def test_steps_are_those_of_sb3s_own_vec_env():
    ours, theirs = make_vec_env("Taxi-v4", 3), env_util.make_vec_env("Taxi-v4", 3)
    ours.seed(0), theirs.seed(0)
    np.testing.assert_equal(ours.reset(), theirs.reset())
    for actions in np.random.default_rng(0).integers(6, size=(210, 3)):
        results = ours.step(actions), theirs.step(actions)
        for *_, infos in results:
            for info in infos:
                info.get("episode", {}).pop("t", None)
        np.testing.assert_equal(*results)
        np.testing.assert_equal(ours.reset_infos, theirs.reset_infos)
    assert isinstance(ours.unwrapped, DummyVecEnv) and len(ours.envs) == 3
    assert ours.env_method("get_episode_lengths") == theirs.env_method("get_episode_lengths")


def test_a_users_vec_env_stays_the_same_object():
    normalized = VecNormalize(env_util.make_vec_env("CartPole-v1"))
    assert resolve_env(normalized, 1) is normalized
    resolved = resolve_env(ThriftyVecEnv(DummyVecEnv([Thrifty])), 1)
    assert resolve_env(resolved, 1) is resolved


def test_a_users_monitor_is_the_only_one():
    monitor = Monitor(gym.make("CartPole-v1"))
    assert resolve_env(monitor, 1).envs == [monitor]


class Robot(gym.Env):
    observation_space = spaces.Dict(arm=spaces.Dict(joints=BOX), hands=spaces.Tuple([spaces.Discrete(3), BOX]))
    action_space = spaces.Box(-1, 1, (1,))

    def reset(self, *, seed=None, options=None):
        return {"arm": {"joints": np.float32([1])}, "hands": (0, np.float32([2]))}, {}

    def step(self, action):
        return {"arm": {"joints": np.float32([3])}, "hands": (2, np.float32([4]))}, 0.0, True, False, {}


@pytest.mark.parametrize("route", ["object", "function", "wrapped", "VectorEnv"])
def test_nested_observations_become_a_flat_dict(route):
    env = ROUTES[route](Robot)
    assert env.observation_space == spaces.Dict({"arm/joints": BOX, "hands/0": spaces.Discrete(3), "hands/1": BOX})
    np.testing.assert_equal(env.reset(), {"arm/joints": [[1]], "hands/0": [0], "hands/1": [[2]]})
    (info,) = env.step(np.zeros((1, 1)))[3]
    np.testing.assert_equal(info["terminal_observation"], {"arm/joints": [3], "hands/0": 2, "hands/1": [4]})


def test_leaves():
    assert leaves((1, {"a": (2, 3)})) == {"0": 1, "1/a/0": 2, "1/a/1": 3}
    assert leaves([1, {"a": (2, 3)}, [4]], keys={"0", "1/a", "2/0"}) == {"0": 1, "1/a": (2, 3), "2/0": 4}
    with pytest.raises(ValueError, match="same path"):
        leaves({"a": {"b": 1}, "a/b": 2})


def test_blackjack_trains():
    assert PPO("MultiInputPolicy", make_vec_env("Blackjack-v1", 2), n_steps=32).learn(64).ep_info_buffer
    assert CEM("MlpPolicy", env_util.make_vec_env("Blackjack-v1", 2)).learn(64).ep_info_buffer
    assert REINFORCE("MlpPolicy", "Blackjack-v1").learn(64).ep_info_buffer


def test_a_wrapper_sees_the_tuple():
    assert make_vec_env("Blackjack-v1", wrapper_class=gym.wrappers.FlattenObservation).reset().shape == (1, 45)


@pytest.mark.filterwarnings("ignore:You provided an OpenAI Gym")
def test_envs_that_old_gym_makes():
    for env in old_gym.make("CartPole-v1"), make_vec_env(lambda: old_gym.make("CartPole-v1"), 2):
        episodes = REINFORCE("MlpPolicy", env).learn(200).ep_info_buffer
        assert episodes and all(episode["r"] == episode["l"] for episode in episodes)


@pytest.mark.filterwarnings("ignore:You provided an OpenAI Gym")
@pytest.mark.parametrize("algo", ["cem", "ppo"])
def test_the_commands_take_an_id_of_old_gym(cli, monkeypatch, algo):
    entry_point = old_gym.spec("CartPole-v1").entry_point
    spec = old_gym.envs.registration.EnvSpec("OldPole-v0", entry_point, max_episode_steps=4)
    monkeypatch.setitem(old_gym.envs.registry, spec.id, spec)
    settings = "n_workers:2" if algo == "cem" else "n_steps:64 n_epochs:1"
    assert "Score: 4.00" in cli(f"train --algo {algo} --env OldPole-v0 -n 128 -params {settings}").out
    assert "Score: 3.00" in cli("evaluate --episodes 2 --env-kwargs max_episode_steps:3").out


@pytest.mark.filterwarnings("ignore:.*nothing is learned yet", "ignore:The `render_mode`")
@pytest.mark.parametrize("form", ["gymnasium", "stable_baselines3", "monitored"])
def test_supersuit(form):
    supersuit, game = pytest.importorskip("supersuit"), pytest.importorskip("mpe2.simple_spread_v4")

    def make():
        agents = supersuit.pettingzoo_env_to_vec_env_v1(game.parallel_env(continuous_actions=True, max_cycles=2))
        env = supersuit.concat_vec_envs_v1(agents, 2, base_class=form.replace("monitored", "stable_baselines3"))
        return VecMonitor(env) if form == "monitored" else env

    envs = resolve_env(make(), 1), resolve_env(make(), 1)
    for env in envs:
        env.seed(0)
    np.testing.assert_equal(*(env.reset() for env in envs))
    observations, _, dones, infos = [envs[0].step(np.zeros((6, 5), np.float32)) for _ in range(2)][-1]
    assert dones.all() and all(info["TimeLimit.truncated"] and info["episode"]["l"] == 2 for info in infos)
    assert not np.array_equal(infos[0]["terminal_observation"], observations[0])
    assert MADDPG("MlpPolicy", make(), seed=0).learn(24).ep_info_buffer


def test_a_pettingzoo_env_needs_no_wrapping():
    game = pytest.importorskip("mpe2.simple_spread_v4")
    assert resolve_env(game.parallel_env(continuous_actions=True), 1).get_attr("n_agents") == [3]


@pytest.mark.parametrize(("env", "message"), [(Thrifty, "Call it"), (3, "subclass of gymnasium.Env")])
def test_what_is_no_env_is_refused(env, message):
    with pytest.raises(ValueError, match=message):
        CEM("MlpPolicy", env)


@pytest.mark.parametrize(
    ("method", "result", "message"),
    [
        ("reset", np.zeros(2), "must return observation, info"),
        ("step", (np.zeros(1), 0, False, {}), "must return observation, reward, terminated, truncated, info"),
        ("step", (np.zeros(3), 0, False, False, {}), "does not fit its observation_space"),
    ],
)
def test_the_mistakes_of_a_first_env_are_named(method, result, message):
    env = Thrifty()
    setattr(env, method, lambda *_, **__: result)
    with pytest.raises(ValueError, match=message):
        check_counts(resolve_env(env, 1))


def test_rendering_is_off_until_asked_for():
    assert make_vec_env("FrozenLake-v1").render_mode is resolve_env("FrozenLake-v1", 1).render_mode is None
    assert can_draw("FrozenLake-v1") and can_draw("sb3_arena/Tennis-v0") and not can_draw("unity:")
    env = make_vec_env("FrozenLake-v1", env_kwargs={"render_mode": "rgb_array"})
    env.reset()
    assert env.render().shape == (256, 256, 3)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda env: pickle.loads(pickle.dumps(env))])
@pytest.mark.parametrize("env_id", ["Pendulum-v1", "sb3_arena/Tennis-v0", "Blackjack-v1"])
def test_a_copy_plays_on_by_itself(env_id, duplicate, tmp_path):
    env = make_vec_env(env_id, 2, seed=0, monitor_dir=tmp_path)
    env.reset()
    if env.render_mode:
        env.render()
    twin, actions = duplicate(env), np.array([env.action_space.sample()] * 2)
    np.testing.assert_equal(*([each.step(actions)[:3] for _ in range(30)] for each in (twin, env)))


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda env: pickle.loads(pickle.dumps(env))])
def test_an_env_can_be_copied_with_sb3s_wrappers(duplicate):
    env = VecFrameStack(VecOuterEnds(VecNormalize(make_vec_env("Pendulum-v1", 2, seed=0))), 2)
    env.reset()
    twin, actions = duplicate(copyable(env)), np.ones((2, 1))
    np.testing.assert_equal(*([each.step(actions)[:3] for _ in range(5)] for each in (twin, env)))
    assert twin.venv.monitor is twin.venv.venv.venv


@pytest.mark.parametrize(("n_envs", "vec_env_cls"), [(10**30, None), (1000, SubprocVecEnv)])
def test_too_many_envs_are_refused(n_envs, vec_env_cls):
    with pytest.raises(ValueError, match=r"n_envs.* limit"):
        make_vec_env("CartPole-v1", n_envs, vec_env_cls=vec_env_cls)
