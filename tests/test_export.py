"""ONNX graphs and plain state dicts play as the model does."""

import sys
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from stable_baselines3 import PPO
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor
from stable_baselines3.common.vec_env import VecFrameStack, VecNormalize

from sb3_arena import CEM, REINFORCE, make_vec_env
from sb3_arena.reinforce import MlpPolicy
from sb3_arena.zoo import Config, Experiment, export, load_agent, train
from tests.test_zoo_outputs import CARTPOLE, PENDULUM, PONG, TENNIS, trained
from tests.toy_envs import Probe

pytest_plugins = ["tests.zoo_helpers"]
pytestmark = [pytest.mark.filterwarnings("ignore:No .* ended"), pytest.mark.usefixtures("in_empty_folder")]

MIXED = spaces.Dict(
    place=spaces.Box(-50, 50, (2,)),
    exact=spaces.Box(-1, 1, (1,), np.float64),
    coarse=spaces.Box(-1, 1, (2,), np.float16),
    counts=spaces.Box(0, 9, (2,), np.uint16),
    lights=spaces.Box(0, 1, (2,), bool),
    switches=spaces.MultiBinary(2),
    action=spaces.Discrete(3, dtype=np.int8),
)
gym.register("Mixed-v0", lambda: Probe(MIXED, spaces.MultiDiscrete([3, 2]), reward=lambda _, action: float(action[0])))
gym.register("Pictures-v0", lambda: Probe(spaces.Box(0, 255, (36, 36, 1), np.uint8), spaces.Box(-1, 1, (2,))))
gym.register("Blank-v0", lambda: Probe(spaces.Box(0, 1, (1,), np.int64)))


class Doors(gym.Env):
    """Two of three doors are shut, and the env tells which in one of three ways. A shut door is an error."""

    action_space = spaces.Discrete(3)

    def __init__(self, source):
        self.source = source
        keys = {"action_mask": spaces.MultiBinary(3)} if source == "observation" else {}
        self.observation_space = spaces.Dict(place=spaces.Box(-1, 1, (2,)), **keys)
        if source == "method":
            self.action_masks = lambda: self.mask

    def observe(self):
        self.mask = self.np_random.permutation(np.int8([0, 0, 1]))
        told = {"action_mask": self.mask}
        place = {"place": self.np_random.random(2, np.float32)}
        return place | (told if self.source == "observation" else {}), told if self.source == "info" else {}

    def reset(self, seed=None, options=None):
        super().reset(seed=seed)
        return self.observe()

    def step(self, action):
        assert self.mask[action]
        observation, info = self.observe()
        return observation, 1.0, False, False, info


gym.register("ThreeDoors-v0", Doors, max_episode_steps=5)


class Turned(MlpPolicy):
    def outputs(self, observations):
        return -super().outputs(observations)


class Branching(MlpPolicy):
    def outputs(self, observations):
        return super().outputs(observations if observations.sum() > 0 else -observations)


class Measuring(MlpPolicy):
    def outputs(self, observations):
        assert observations.shape[1] == 3
        return super().outputs(observations)


class Sines(BaseFeaturesExtractor):
    def __init__(self, observation_space):
        super().__init__(observation_space, observation_space.shape[0])

    def forward(self, observations):
        return (9 * observations).sin()


def exported(agent):
    runtime = pytest.importorskip("onnxruntime")
    export(agent)
    return runtime.InferenceSession("policy.onnx")


def fresh_observations(agent, count=64):
    """Raw ones, and the model's actions on them."""
    env = agent.evaluation_env(1)
    env.seed(5)
    observations, raw, actions = env.reset(), [], []
    for _ in range(count):
        raw.append(env.get_original_obs() if agent.config.normalize is not None else observations)
        actions.append(agent.model.predict(observations, deterministic=True)[0])
        observations = env.step(np.array([env.action_space.sample()]))[0]
    if isinstance(raw[0], dict):
        return {key: np.concatenate([step[key] for step in raw]) for key in raw[0]}, np.concatenate(actions)
    return {"observation": np.concatenate(raw)}, np.concatenate(actions)


@pytest.mark.parametrize(
    "config",
    [
        PENDULUM,
        PONG,
        TENNIS,
        Config("reinforce", "Mixed-v0", {"n_timesteps": 100}),
        Config("reinforce", "Pictures-v0", {"n_timesteps": 10, "policy": "CnnPolicy"}),
        Config("reinforce", "Pendulum-v1", {"n_timesteps": 10, "policy": f"{__name__}.Turned"}),
        Config("reinforce", "Pendulum-v1", {"n_timesteps": 10, "policy": f"{__name__}.Measuring"}),
        Config("ppo", "Pendulum-v1", {"n_timesteps": 64, "n_steps": 64, "normalize": True, "learning_rate": 0.1}),
        Config("sac", "Pendulum-v1", {"n_timesteps": 10, "buffer_size": 10}),
    ],
    ids=lambda config: f"{config.algo}-{config.env_id}",
)
def test_onnx_matches_predict(config):
    with load_agent(trained(config)) as agent:
        session = exported(agent)
        inputs, expected = fresh_observations(agent)
    np.testing.assert_allclose(session.run(None, inputs)[0], expected, atol=1e-5, rtol=0)
    single = session.run(None, {name: rows[:1] for name, rows in inputs.items()})[0]
    np.testing.assert_allclose(single, expected[:1], atol=1e-5, rtol=0)
    assert sys.prefix.encode() not in Path("policy.onnx").read_bytes()


@pytest.mark.parametrize("values", [{"normalize": True}, {"env_wrapper": "NormalizeObservation"}], ids=str)
def test_onnx_standardises_a_stack_of_the_envs_own_frames(values):
    with load_agent(trained(PENDULUM.overlay({"frame_stack": 3, **values}))) as agent:
        session, wrapped = exported(agent), agent.evaluation_env(1)
        plain = VecFrameStack(
            make_vec_env(
                "Pendulum-v1",
                wrapper_class=gym.Wrapper if "env_wrapper" in values else None,
                env_kwargs=agent.config.env_kwargs,
            ),
            3,
        )
        wrapped.seed(5), plain.seed(5)
        observations, raw, seen = wrapped.reset(), plain.reset(), set()
        for _ in range(45):  # Across the starts of three episodes.
            actions = agent.model.predict(observations, deterministic=True)[0]
            np.testing.assert_allclose(session.run(["action"], {"observation": raw})[0], actions, atol=1e-4)
            observations, raw = wrapped.step(actions)[0], plain.step(actions)[0]
            seen.add(actions.item())
    assert len(seen) > 5


@pytest.mark.parametrize(("algo", "source"), [("ppo_mask", "info"), ("cem", "method"), ("reinforce", "observation")])
def test_onnx_obeys_masks(algo, source):
    pytest.importorskip("sb3_contrib")
    values = {"n_timesteps": 64, "env_kwargs": {"source": source}, **({"n_steps": 64} if algo == "ppo_mask" else {})}
    with load_agent(trained(Config(algo, "ThreeDoors-v0", values))) as agent:
        session = exported(agent)
    masks = {"action_mask": np.eye(3, dtype=np.int8)} if source == "observation" else {"action_masks": np.eye(3) > 0}
    assert session.run(["action"], {"place": np.zeros((3, 2), np.float32), **masks})[0].tolist() == [0, 1, 2]


@pytest.mark.parametrize("source", ["method", "info", "observation"])
def test_ppo_mask_finds_the_masks_in_training_resuming_and_evaluation(cli, source):
    pytest.importorskip("sb3_contrib")
    settings = (
        f"-params n_envs:2 n_steps:8 batch_size:16 n_epochs:1 normalize.norm_obs:false --env-kwargs source:{source}"
    )
    cli(f"train --algo ppo_mask --env ThreeDoors-v0 -n 32 --eval-episodes 2 {settings}")
    assert "Score: 5.00" in cli("train --resume logs/ppo_mask/ThreeDoors-v0_1 -n 64").out


def test_ppo_mask_refuses_an_env_without_masks(cli):
    pytest.importorskip("sb3_contrib")
    assert "gives no action masks" in cli("train --algo ppo_mask --env CartPole-v1", 1).err
    assert not Path("logs").exists()


@pytest.mark.parametrize(
    ("env_id", "values", "message"),
    [
        ("Blank-v0", {"normalize": True, "frame_stack": 2}, "observations of all zeros"),
        ("Pendulum-v1", {"env_wrapper": ["NormalizeObservation", "FlattenObservation"]}, "last such wrapper"),
        ("Pendulum-v1", {"policy": f"{__name__}.Branching"}, "cannot turn this policy into a graph"),
    ],
)
def test_onnx_is_refused_where_it_could_not_play_as_the_model_does(env_id, values, message):
    with Experiment(Config("reinforce", env_id, values)) as agent:
        agent.build()
        with pytest.raises(ValueError, match=message):
            exported(agent)
    assert not Path("policy.onnx").exists()


def actor_state_dicts(agent):
    return [th.load(path) for path in export(agent, format="pth").files]


def run_actor(actor, observations, activation):
    """The layers alone, as after `strict=False`, must give what they give behind the entries for the input."""

    def run(x):
        for depth in range(1, len(actor) // 2):
            x = (activation(x) if depth > 1 else x.float()) @ actor[f"fc{depth}.weight"].T + actor[f"fc{depth}.bias"]
        return x

    rows = th.as_tensor(observations).flatten(1)
    bounded = ((rows - actor["input_mean"]) * actor["input_scale"]).clamp(-actor["input_clip"], actor["input_clip"])
    assert th.equal(run(bounded), run(rows))
    return run(rows)


@pytest.mark.parametrize(
    ("config", "act"),
    [
        (CARTPOLE, lambda actors, x: run_actor(actors[0], x, th.tanh).argmax(1)),
        (PENDULUM, lambda actors, x: 2 * run_actor(actors[0], x, th.tanh).clamp(-1, 1)),
        (PENDULUM.overlay({"normalize": True}), lambda actors, x: 2 * run_actor(actors[0], x, th.tanh).clamp(-1, 1)),
        (
            Config("td3", "Pendulum-v1", {"n_timesteps": 99, "buffer_size": 10, "normalize": True}),
            lambda actors, x: 2 * run_actor(actors[0], x, th.relu).tanh(),
        ),
        (
            Config("dqn", "CartPole-v1", {"n_timesteps": 10, "buffer_size": 10}),
            lambda actors, x: run_actor(actors[0], x, th.relu).argmax(1),
        ),
        (PONG, lambda actors, x: run_actor(actors[0], x, th.relu)[:, 0] > 0),
        *(
            (
                TENNIS.overlay({"shared_actor": shared}),
                lambda actors, x: th.stack([run_actor(actors[-i], x[:, i], th.relu).tanh() for i in (0, 1)], 1),
            )
            for shared in (True, False)
        ),
    ],
)
def test_a_state_dict_runs_with_torch_alone(config, act):
    with load_agent(trained(config)) as agent:
        inputs, expected = fresh_observations(agent)
        np.testing.assert_allclose(act(actor_state_dicts(agent), inputs["observation"]), expected, atol=1e-4)


@pytest.mark.parametrize(
    "values",
    [
        {"policy": f"{__name__}.Turned"},
        {"policy_kwargs": {"features_extractor_class": f"{__name__}.Sines"}},
        {"policy_kwargs": {"activation_fn": "nn.PReLU"}},
        {"normalize": True, "frame_stack": 2},
    ],
    ids=str,
)
def test_a_state_dict_is_refused_where_it_could_not_play_as_the_model_does(values):
    with Experiment(Config("reinforce", "CartPole-v1", values)) as agent:
        agent.build()
        with pytest.raises(ValueError, match="--format onnx"):
            actor_state_dicts(agent)


def test_statistics_that_a_model_brings_from_python_are_exported():
    REINFORCE("MlpPolicy", VecNormalize(make_vec_env("Pendulum-v1", seed=0)), seed=0).learn(400).save("brought")
    config = Config("reinforce", "Pendulum-v1", {"n_timesteps": 1})
    with load_agent(train(config, trained_agent="brought.zip", eval_freq=-1, verbose=0).folder) as agent:
        inputs, expected = fresh_observations(agent)
        np.testing.assert_allclose(exported(agent).run(None, inputs)[0], expected, atol=1e-5)


def test_a_state_dict_is_refused_if_the_model_relies_on_clipping():
    model = CEM("MlpPolicy", "Pendulum-v1", zero_policy=False, seed=0)
    model.policy.observe(np.random.default_rng(0).normal(0, 0.01, (100, 3)))
    with pytest.raises(ValueError, match="cannot clip its inputs"):
        export(model, "actor.pth", env="Pendulum-v1")
    assert not Path("actor.pth").exists()


def test_an_input_that_only_flickers_does_not_upset_folded_layers():
    model, rng = CEM("MlpPolicy", "Pendulum-v1", zero_policy=False, seed=0), np.random.default_rng(0)
    rows = rng.normal([0, 0, 50], [1, 1, 4e-6], (100, 3)).astype(np.float32)
    model.policy.observe(rows)
    steady = np.column_stack([rows[:, :2], np.full(100, rows[:, 2].mean(dtype=float))])
    expected = model.policy(th.tensor(steady))
    np.testing.assert_allclose(
        2 * run_actor(actor_state_dicts(model)[0], rows, th.tanh).clamp(-1, 1), expected, atol=1e-5
    )


def test_a_model_saved_from_python_is_exported_with_no_env(cli):
    runtime = pytest.importorskip("onnxruntime")
    ours = REINFORCE("MlpPolicy", "Mixed-v0", seed=0).learn(200)
    theirs = PPO("MlpPolicy", VecNormalize(make_vec_env("Pendulum-v1", seed=0)), n_steps=64, n_epochs=1).learn(64)
    ours.save("ours"), theirs.save("theirs"), theirs.get_env().save("statistics.pkl")
    assert "Wrote policy.onnx" in cli("export ours.zip").out
    assert "--algo ppo" in cli("export theirs.zip", 1).err
    cli("export theirs.zip --algo ppo --vec-normalize statistics.pkl -o from_file.onnx")
    before = th.get_rng_state()
    assert export(theirs, "from_model.onnx", "unity").files == [Path("from_model.onnx")]
    assert th.equal(th.get_rng_state(), before)

    raw = np.array([[0.6, 0.8, -3]], np.float32)
    expected = theirs.predict(theirs.get_env().normalize_obs(raw), deterministic=True)[0]
    for name, given, wanted in (
        ("file", "observation", "action"),
        ("model", "obs_0", "deterministic_continuous_actions"),
    ):
        found = runtime.InferenceSession(f"from_{name}.onnx").run([wanted], {given: raw})[0]
        np.testing.assert_allclose(found, expected, atol=1e-6)


def test_export_takes_a_file_or_a_folder(cli):
    train(CARTPOLE, seed=0, eval_freq=-1, verbose=0)
    cli("export -o actor.pth")
    cli("export -o v1.0 --format pth")
    assert th.equal(th.load("actor.pth")["fc1.weight"], th.load("v1.0/checkpoint_actor.pth")["fc1.weight"])
    assert "End its name with .pth" in cli("export -o agent.onnx --format pth", 1).err
    assert "Name a folder" in cli("export -o actor.pth --format udacity", 1).err
    assert "for --format udacity" in cli("export --threshold 3", 1).err
