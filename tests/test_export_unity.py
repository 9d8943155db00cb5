"""Unity's model files keep its rules, and play from raw sensor data as the model does."""

import itertools
import os
from collections import defaultdict
from contextlib import ExitStack, closing
from copy import deepcopy
from dataclasses import asdict, replace
from functools import cache
from pathlib import Path

import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from stable_baselines3 import A2C, DDPG, DQN, PPO, SAC, TD3
from stable_baselines3.common.vec_env import DummyVecEnv, VecFrameStack, VecNormalize

from sb3_arena import CEM, MADDPG, REINFORCE, make_vec_env
from sb3_arena.common.labels import labelled
from sb3_arena.common.seeding import derive_seed
from sb3_arena.envs import AgentsAsSlots, SelfPlay, UnityVecEnv
from sb3_arena.envs.players import ModelPlayer
from sb3_arena.envs.unity import UnityAgent, unity_agents
from sb3_arena.envs.unity.layout import make_roster
from sb3_arena.reinforce import MlpPolicy
from sb3_arena.zoo import check_unity_model, export
from tests.test_export import Branching
from tests.toy_envs import Probe

onnx, runtime = pytest.importorskip("onnx"), pytest.importorskip("onnxruntime")
pytest_plugins = ["tests.zoo_helpers"]
pytestmark = [pytest.mark.filterwarnings("ignore:No .* ended"), pytest.mark.usefixtures("in_empty_folder")]

CONTINUOUS = UnityAgent("Walker", "all", ((3,), (2, 4)), 2, ())
DISCRETE = replace(CONTINUOUS, n_continuous=0, branches=(4,))
BRANCHED = replace(DISCRETE, branches=(3, 2))
HYBRID = replace(BRANCHED, n_continuous=2)
CAMERA = replace(BRANCHED, sensor_shapes=((3,), (3, 36, 40), (0,)), byte_sensors=(1,))
SMALL = {"policy_kwargs": {"net_arch": [8]}}
OFF_POLICY = {**SMALL, "buffer_size": 10}


def scene_of(agent):
    """An env with the spaces that a scene of such agents has, and no player."""
    sizes = agent.branches
    actions = spaces.MultiDiscrete(sizes) if len(sizes) > 1 else spaces.Discrete(sum(sizes) or 1)
    actions = spaces.Box(-1, 1, (agent.n_continuous + sum(sizes),)) if agent.n_continuous else actions
    return DummyVecEnv([lambda: Probe(agent.observation_space, labelled(actions, behaviors=[asdict(agent)]))])


def maskable_ppo(*args, **kwargs):
    return pytest.importorskip("sb3_contrib").MaskablePPO(*args, **kwargs)


def scrambled(model, std=0.3):
    """New policies start near zero, where any graph would pass."""
    generator = th.Generator().manual_seed(0)
    for weights in model.policy.parameters():
        weights.data += std * th.randn(weights.shape, generator=generator) / max(weights[0].numel() / 16, 1) ** 0.5
    return model


@cache
def session_of(graph):
    options = runtime.SessionOptions()
    options.intra_op_num_threads = 1
    return runtime.InferenceSession(graph, options)


def run(path, sensors, masks=None):
    session = session_of(Path(path).read_bytes())
    inputs = {f"obs_{i}": np.asarray(values, np.float32) for i, values in enumerate(sensors)}
    inputs |= {} if masks is None else {"action_masks": np.asarray(masks, np.float32)}
    return dict(zip([output.name for output in session.get_outputs()], session.run(None, inputs), strict=True))


def best_allowed(scores, masks):
    scores = np.where(masks, scores, -np.inf)
    return np.column_stack([scores[:, :3].argmax(1), scores[:, 3:].argmax(1)])


@pytest.mark.parametrize(
    ("algorithm", "agent", "settings"),
    [
        *((algorithm, agent, {}) for algorithm in (CEM, REINFORCE, MADDPG) for agent in (HYBRID, BRANCHED, CAMERA)),
        *((PPO, agent, SMALL) for agent in (HYBRID, BRANCHED, CAMERA)),
        (PPO, CONTINUOUS, {"use_sde": True, "policy_kwargs": {"squash_output": True}}),
        (A2C, DISCRETE, SMALL),
        (SAC, HYBRID, OFF_POLICY),
        (SAC, CONTINUOUS, {**OFF_POLICY, "use_sde": True}),
        (TD3, CONTINUOUS, OFF_POLICY),
        (DDPG, HYBRID, OFF_POLICY),
        (DQN, DISCRETE, OFF_POLICY),
        (maskable_ppo, BRANCHED, SMALL),
    ],
    ids=lambda value: getattr(value, "__name__", None),
)
def test_a_file_acts_on_raw_sensors_as_the_model_does(algorithm, agent, settings):
    env, rng, settings = scene_of(agent), np.random.default_rng(1), deepcopy(settings)  # SB3 adds to policy_kwargs.
    if agent is not CAMERA:
        env = VecNormalize(env)
        env.obs_rms.update(rng.normal(3, 2, (50, 11)))
    is_dict = agent is CAMERA and algorithm is not MADDPG
    model = scrambled(algorithm("MultiInputPolicy" if is_dict else "MlpPolicy", env, seed=0, **settings), 0.2)
    assert export(model, format="unity").files == [Path("Walker.onnx")]

    sensors = [rng.normal(3, 2, (40, *shape)).astype(np.float32) for shape in agent.sensor_shapes]
    if agent is CAMERA:
        picture = rng.integers(1 + 255 * rng.random((40, 3, 1, 1)) ** 3, size=sensors[1].shape).astype(np.uint8)
        sensors[0] = 5 * (sensors[0] - 3)
        sensors[1], observations = picture / 255, {"picture_0": picture, "vector": sensors[0]}
    else:
        observations = env.normalize_obs(np.hstack([sensors[0], sensors[1].reshape(40, 8)]))
    expected = model.predict(observations, deterministic=True)[0].reshape(40, -1)
    assert len(np.unique(expected, axis=0)) > 1
    n_options = sum(agent.branches)
    outputs = run("Walker.onnx", sensors, np.ones((40, n_options)) if n_options else None)
    if agent.n_continuous:
        np.testing.assert_allclose(outputs["deterministic_continuous_actions"], expected[:, :2], atol=1e-5)
        assert np.abs(outputs["continuous_actions"]).max() <= 1
    if n_options:
        choices = best_allowed(expected[:, 2:], True) if agent.n_continuous else expected
        np.testing.assert_array_equal(outputs["deterministic_discrete_actions"], choices)
        forced = run("Walker.onnx", sensors, np.tile([0, 0, 1, 0, 1][:n_options], (40, 1)))
        for name in "discrete_actions", "deterministic_discrete_actions":
            assert (forced[name] == [2, 1][: len(agent.branches)]).all()
    assert onnx.load("Walker.onnx").opset_import[0].version == 9


@pytest.mark.parametrize(
    ("algorithm", "agent", "settings"),
    [(REINFORCE, DISCRETE, {}), (maskable_ppo, DISCRETE, {}), (CEM, CONTINUOUS, {}), (SAC, CONTINUOUS, OFF_POLICY)],
)
def test_sampled_outputs_follow_the_models_distribution(algorithm, agent, settings):
    model, n = scrambled(algorithm("MlpPolicy", scene_of(agent), seed=0, **deepcopy(settings)), 0.2), 20_000
    export(model, format="unity")
    masks = np.tile([1, 0, 1, 1], (n, 1)) if agent.branches else None
    outputs = run("Walker.onnx", [np.ones((n, 3)), np.ones((n, 2, 4))], masks)
    sampled = model.predict(np.ones((n, 11), np.float32), **({} if masks is None else {"action_masks": masks}))[0]
    if agent.branches:
        found, expected = (
            np.bincount(each.ravel(), minlength=4) / n for each in (outputs["discrete_actions"], sampled)
        )
        assert found[1] == 0 and expected.max() < 0.9
    else:
        found, expected = (np.quantile(each, [0.2, 0.5, 0.8], 0) for each in (outputs["continuous_actions"], sampled))
        assert (expected[2] - expected[0] > 0.1).all()
    np.testing.assert_allclose(found, expected, atol=0.06 if agent.n_continuous else 0.03)


@pytest.mark.parametrize(
    ("seen", "actions", "sensor", "branches"),
    [
        (spaces.Discrete(5, start=1), spaces.Discrete(3, start=-1), (5,), (3,)),
        (spaces.Dict(a=spaces.MultiDiscrete([2, 3]), b=spaces.Box(0, 1, (2, 2))), spaces.MultiBinary(2), (9,), (2, 2)),
        (spaces.Box(0, 255, (6, 8, 3), np.uint8), spaces.Box(2, 5, (2, 1)), (3, 6, 8), ()),
    ],
    ids=["discrete", "dict", "picture"],
)
def test_a_model_from_elsewhere_has_one_sensor(seen, actions, sensor, branches):
    result = export(scrambled(REINFORCE("MlpPolicy", Probe(seen, actions), seed=0)), format="unity")
    check_unity_model("unity_policy.onnx", UnityAgent("", "", (sensor,), 0 if branches else 2, branches))
    assert f"one sensor of shape {list(sensor)}" in str(result)


def test_pongs_policy_reads_a_camera():
    model = scrambled(
        REINFORCE("PongPolicy", Probe(spaces.Box(0, 255, (1, 8, 8), np.uint8), spaces.Discrete(2)), seed=0)
    )
    export(model, format="unity")
    pictures = np.random.default_rng(0).integers(2, size=(40, 1, 8, 8), dtype=np.uint8)
    expected = model.predict(255 * pictures, deterministic=True)[0]
    found = run("unity_policy.onnx", [pictures], np.ones((40, 2)))["deterministic_discrete_actions"]
    assert found.ravel().tolist() == expected.tolist() and expected.std() > 0


def test_an_input_that_barely_varies_is_standardised_exactly():
    model = scrambled(CEM("MlpPolicy", "Pendulum-v1", seed=0))
    rows = np.random.default_rng(0).normal([0, 0, 0.5], [1, 1, 5e-8], (100, 3)).astype(np.float32)
    model.policy.observe(rows)
    export(model, "flicker.onnx", "unity")
    found = run("flicker.onnx", [rows])["deterministic_continuous_actions"]
    np.testing.assert_allclose(found, model.predict(rows, deterministic=True)[0], atol=1e-5)


@pytest.mark.parametrize(("shared", "names"), [(True, ["a.onnx"]), (False, ["a_agent_0.onnx", "a_agent_1.onnx"])])
def test_there_is_a_file_for_each_distinct_actor(shared, names):
    model = MADDPG("MlpPolicy", "sb3_arena/Tennis-v0", shared_actor=shared, learning_starts=90, seed=0)
    scrambled(model.learn(100), 0.1)
    assert [path.name for path in export(model, "a.onnx", "unity").files] == names
    observations = model.get_env().reset()
    for agent, name in enumerate(names * (1 + shared)):
        found = run(name, [observations[:, agent]])["continuous_actions"]
        np.testing.assert_allclose(found, model.predict(observations)[0][:, agent], atol=1e-5)


@pytest.mark.parametrize("blue_actions", [None, spaces.Box(2, 4, (2,))], ids=["discrete", "mixed"])
@pytest.mark.parametrize("algorithm", [MADDPG, REINFORCE, PPO])
def test_unequal_agents_each_get_their_own_sizes(algorithm, blue_actions):
    pytest.importorskip("pettingzoo")
    env = make_vec_env("pettingzoo:tests.toy_games", env_kwargs={"blue_actions": blue_actions})
    model = scrambled(algorithm("MlpPolicy", env if algorithm is MADDPG else AgentsAsSlots(env), seed=0))
    blue = ((9,), 0, (2,)) if blue_actions is None else ((9,), 2, ())
    agents = [((4,), 0, (3,)), ((2,), 0, (2, 2)), blue]
    for path, (sensor, *actions) in zip(export(model, format="unity").files, agents, strict=True):
        check_unity_model(path, UnityAgent("", "", (sensor,), *actions))


class Deceiving(MlpPolicy):
    def predict(self, observation, *args, **kwargs):
        return super().predict(-observation, *args, **kwargs)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: REINFORCE(Deceiving, scene_of(CONTINUOUS)), "actions differ from predict's"),
        (lambda: REINFORCE(Deceiving, scene_of(DISCRETE)), "choices differ from predict's"),
        (lambda: REINFORCE(Branching, scene_of(DISCRETE)), "test_export.py reads a tensor in Python"),
        (lambda: PPO("MlpPolicy", VecFrameStack(scene_of(DISCRETE), 2)), "Stacked Vectors"),
    ],
)
def test_a_file_that_would_not_play_as_the_model_does_is_not_written(make, message):
    with pytest.raises(ValueError, match=message):
        export(scrambled(make()), format="unity")
    assert not list(Path().iterdir())


def test_a_behaviours_name_cannot_lead_out_of_the_folder():
    model = CEM("MlpPolicy", scene_of(replace(DISCRETE, name="../a: b")))
    assert export(model, "out", "unity").files == [Path("out/___a__b.onnx")]


def _renamed(model, old, new):
    for value in (*model.graph.input, *model.graph.output):
        value.name = new if value.name == old else value.name
    for node in model.graph.node:
        node.input[:], node.output[:] = ([new if x == old else x for x in names] for names in (node.input, node.output))


def _set_constant(model, name, value):
    (source,) = (node.input[0] for node in model.graph.node if name in node.output)
    (tensor,) = (tensor for tensor in model.graph.initializer if tensor.name == source)
    tensor.CopyFrom(onnx.numpy_helper.from_array(np.full(tensor.dims, value, np.float32), source))


def _without(model, name):
    model.graph.output.remove(next(value for value in model.graph.output if value.name == name))


def _add_node(model, kind, **attributes):
    model.graph.node.append(onnx.helper.make_node(kind, ["obs_0"], ["spare"], **attributes))


def _free_axis(model):
    model.graph.input[0].type.tensor_type.shape.dim[1].dim_param = "n"


def _fix_batch(model):
    model.graph.input[0].type.tensor_type.shape.dim[0].dim_value = 1


def _shape_name(model):
    return next(value.name for value in model.graph.output if value.name.endswith("output_shape"))


BREAKAGES = {
    "cannot feed the input observation": lambda model: _renamed(model, "obs_0", "observation"),
    "obs_0 is missing": lambda model: _renamed(model, "obs_0", "obs_5"),
    "version_number is missing": lambda model: _without(model, "version_number"),
    "memory_size is missing": lambda model: _without(model, "memory_size"),
    "output_shape is missing": lambda model: _without(model, _shape_name(model)),
    r"version_number is \[2.0\]": lambda model: _set_constant(model, "version_number", 2),
    "recurrent_in is missing": lambda model: _set_constant(model, "memory_size", 8),
    r"not float32 \[any, 9\]": lambda model: _set_constant(model, _shape_name(model), 9),
    "its opset is 20": lambda model: model.CopyFrom(onnx.version_converter.convert_version(model, 20)),
    "no operator MeanVarianceNormalization": lambda model: _add_node(model, "MeanVarianceNormalization", axes=[1]),
    "float64": lambda model: _add_node(model, "Cast", to=onnx.TensorProto.DOUBLE),
    "fixed sizes": _free_axis,
    r"obs_0 is float32 \[1, ": _fix_batch,
    "no valid ONNX model": lambda model: model.graph.node.pop(0),
}


@pytest.mark.parametrize("source", ["3DBall", "PushBlock", CONTINUOUS, DISCRETE], ids=str)
def test_the_checker_takes_good_files_and_rejects_broken_copies(source):
    if isinstance(source, UnityAgent):
        agent, (path,) = source, export(CEM("MlpPolicy", scene_of(source)), format="unity").files
    elif folder := os.environ.get("SB3_ARENA_UNITY_DATA"):
        described = {"3DBall": (((8,),), 2, ()), "PushBlock": (((105,), (105,)), 0, (7,))}
        agent, path = UnityAgent(source, "", *described[source]), Path(folder, f"{source}.onnx")
    else:
        pytest.skip("SB3_ARENA_UNITY_DATA does not name a folder with Unity's own models.")
    check_unity_model(path)
    check_unity_model(path, agent)
    for other, message in [
        (replace(agent, sensor_shapes=((1,), *agent.sensor_shapes[1:])), r"not float32 \[any, 1\]"),
        (replace(agent, sensor_shapes=(*agent.sensor_shapes, (1,))), "is missing"),
        (replace(agent, n_continuous=5), "the agent has 5"),
    ]:
        with pytest.raises(ValueError, match=message):
            check_unity_model(path, other)
    masks = {"action_masks is missing": lambda model: _renamed(model, "action_masks", "masks")}
    for message, damage in (BREAKAGES | (masks if agent.branches else {})).items():
        damage(model := onnx.load(path))
        with pytest.raises(ValueError, match=message):
            check_unity_model(model.SerializeToString())
    with pytest.raises(ValueError, match="no valid ONNX model"):
        check_unity_model(path.read_bytes()[:500])


def scores_of_files(path, n_episodes):
    """Each behaviour's, when its file plays on what the sensors send, with none of the env's code in between."""
    from tests.unity_player import play_raw

    def policy(behavior, sensors, masks):
        outputs = run(f"{behavior}.onnx", sensors, masks)
        return outputs.get("deterministic_continuous_actions"), outputs.get("deterministic_discrete_actions")

    scores = play_raw(path, policy, n_episodes, derive_seed(0, "player 0"))
    return {name: sorted(own) for name, own in scores.items()}


def scores_of_model(model, env, n_episodes):
    """The same episodes, played through the env."""
    scores, is_match = defaultdict(list), env.has_attr("roster")
    player = is_match and ModelPlayer(env.roster, model, np.random.default_rng(0), deterministic=True)
    env.seed(0)
    observations = env.reset()
    while sum(map(len, scores.values())) < n_episodes:
        masks = env.action_masks()
        if is_match:
            actions = player.act(observations, masks, np.ones((env.num_envs, env.n_agents), bool))
        else:
            has_choices = not isinstance(env.action_space, spaces.Box)
            actions = model.predict(observations, deterministic=True, action_masks=masks if has_choices else None)[0]
        observations, _, dones, infos = env.step(actions)
        for info in itertools.compress(infos, dones):
            own = info["agent_scores"].values() if is_match else [info["episode"]["r"]]
            for agent, score in zip(unity_agents(env), own, strict=True):
                scores[agent.name].append(score)
    return {name: pytest.approx(sorted(own), abs=1e-4) for name, own in scores.items()}


@pytest.fixture
def stand_in(tmp_path):
    """Gives a build and its env. With no census, the env's first episodes are those of any launch with its seed."""
    pytest.importorskip("grpc")
    from tests.unity_player import build

    with ExitStack() as envs:

        def start(game, size):
            path = build(tmp_path, game, game=game, size=size)
            return path, envs.enter_context(closing(UnityVecEnv(path, seed=0, census_steps=0)))

        yield start


def test_a_trained_models_file_plays_the_stand_in_exactly_as_it_does(cli, stand_in):
    path, env = stand_in("Hybrid", 16)
    model = REINFORCE("MlpPolicy", env, seed=0).learn(1500)
    model.save("trained")
    assert "keeps Unity's rules" in cli("export trained.zip --format unity").out
    scores = scores_of_files(path, 32)
    assert scores == scores_of_model(model, env, 32)
    assert np.mean(scores["Hybrid"]) > 8  # Random play gets about 5, and the most is 10.


@pytest.mark.parametrize(
    ("game", "make", "names"),
    [
        ("Match3", lambda env: MADDPG("MlpPolicy", env, seed=0), ["Match3VisualObs"]),
        ("StrikersVsGoalie", lambda env: MADDPG("MlpPolicy", env, shared_actor=True, seed=0), ["Goalie", "Striker"]),
        ("StrikersVsGoalie", lambda env: PPO("MlpPolicy", SelfPlay(env), seed=0), ["Goalie", "Striker"]),
    ],
    ids=["grids_and_masks", "roles", "self_play"],
)
def test_each_behaviour_gets_a_file_that_plays_as_its_agents_do(stand_in, game, make, names):
    path, env = stand_in(game, 4)
    model = scrambled(make(env), 1.0)
    assert sorted(file.stem for file in export(model, format="unity").files) == names
    scores = scores_of_files(path, 36)
    assert scores == scores_of_model(model, env, 36)
    assert len(set(scores[names[0]])) > 1


@pytest.mark.parametrize(
    ("shared", "stems"), [(True, ["Walker_red", "Walker_blue"]), (False, ["Walker_0", "Walker_1", "Walker_blue"])]
)
def test_actors_of_one_behaviour_are_told_apart(shared, stems):
    agents = [replace(CONTINUOUS, team=team) for team in ("red", "red", "blue")]
    roster = make_roster(agents, None, "joined")
    env = Probe(roster.observation_space, labelled(roster.action_space, behaviors=[*map(asdict, agents)]))
    env.roster = roster
    files = export(MADDPG("MlpPolicy", env, shared_actor=shared), format="unity").files
    assert {file.stem for file in files} == set(stems)


def test_a_model_that_moves_a_whole_match_at_once_is_refused():
    actions = labelled(spaces.Box(-1, 1, (2, 2)), behaviors=[asdict(CONTINUOUS)] * 2)
    with pytest.raises(ValueError, match="each agent decides alone"):
        export(PPO("MlpPolicy", Probe(spaces.Box(-1, 1, (2, 11)), actions)), format="unity")
