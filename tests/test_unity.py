"""Unity players, through a stand-in that runs as a process of its own and speaks real gRPC."""

import copy
import gc
import itertools
import os
import signal
import socket
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path

import numpy as np
import psutil
import pytest
from gymnasium import spaces
from sb3_contrib import MaskablePPO
from stable_baselines3 import PPO

from sb3_arena import CEM, REINFORCE, Symmetry, make_vec_env
from sb3_arena.common.seeding import derive_seed
from sb3_arena.envs import UnityVecEnv
from sb3_arena.envs.unity import UnityError, player, unity_agents
from sb3_arena.envs.unity.process import build_names, find_executable
from tests.unity_games import picture_of
from tests.unity_player import build, diary, read_demo
from tests.unity_stock import open_stock_env

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="The stand-in is laid out as a Linux build.")
both_protocols = pytest.mark.parametrize("protocol", ["1.5.0", "API-4"])


def listening():
    return {line.laddr for line in psutil.Process().net_connections() if line.status == psutil.CONN_LISTEN}


def wait_until(condition):
    deadline = time.monotonic() + 30
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def is_gone(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


@pytest.fixture(autouse=True)
def nothing_left_behind(tmp_path):
    ports = listening()
    yield
    assert listening() <= ports
    for path in tmp_path.glob("*.diary"):
        for launch in diary(path.with_suffix("")):
            wait_until(lambda launch=launch: is_gone(launch["pid"]) and is_gone(launch.get("child", launch["pid"])))
            assert launch["folder"] == os.getcwd() or not Path(launch["folder"]).exists()


def play(env, n_steps):
    rng = np.random.default_rng(0)
    return [env.step(rng.uniform(-1, 1, (env.num_envs, *env.action_space.shape))) for _ in range(n_steps)]


@both_protocols
def test_players_side_by_side(tmp_path, protocol):
    path = build(tmp_path, protocol=protocol, size=3, shuffle=True)
    before = listening()
    options = {"no_graphics": True, "environment_parameters": {"gravity": 2.5}, "additional_args": ["-level", 3]}
    with closing(UnityVecEnv(tmp_path / "Game", n_players=2, seed=1, **options)) as env:
        assert [address.ip.removeprefix("::ffff:") for address in listening() - before] == ["127.0.0.1"] * 2
        agents = np.tile(np.arange(3), 2)
        observations = env.reset()
        assert observations[:, 0].tolist() == agents.tolist()
        assert observations[0, 2] != observations[3, 2]
        for step in range(1, 9):
            actions = np.linspace(-1, 1, 12, dtype=np.float32).reshape(6, 2) / step
            previous, (observations, rewards, dones, infos) = observations, env.step(actions)
            assert rewards.tolist() == (agents + 1).tolist()
            assert observations[:, 1].tolist() == (step % (agents + 2)).tolist()
            assert dones.tolist() == (step % (agents + 2) == 0).tolist()
            assert observations[~dones, 3:].tolist() == actions[~dones].tolist()
            for index in np.flatnonzero(dones):
                last_seen, truncated = infos[index]["terminal_observation"], infos[index]["TimeLimit.truncated"]
                if protocol == "API-4":
                    assert last_seen.tolist() == previous[index].tolist() and not truncated
                else:
                    assert (last_seen[1], *last_seen[3:]) == (agents[index] + 2, *actions[index])
                    assert truncated == (agents[index] == 1)
        env.env_method("set_environment_parameters", {"gravity": 4})
        assert not env.reset()[:, 1].any()
    launches = diary(path)
    assert len({launch["folder"] for launch in launches}) == 2
    for launch in launches:
        assert {"-nographics", "-batchmode", "-level", "3"} <= set(launch["arguments"])
        assert launch["gravity"] == 4 and launch["heard_goodbye"]
        assert launch["is_training"] if protocol == "API-4" else (launch["time_scale"], launch["window"]) == (20, 84)
    with pytest.raises(UnityError, match="closed"):
        env.reset()


@both_protocols
def test_a_seed_repeats_a_run_and_a_human_gets_the_real_pace(tmp_path, protocol):
    path = build(tmp_path, protocol=protocol)
    options = {"render_mode": "human", "no_graphics": True, "environment_parameters": {"gravity": 2.5}}
    with closing(make_vec_env(f"unity:{path}", seed=3, env_kwargs=options)) as env:
        first = env.reset(), play(env, 3)[-1][0]
        assert len(diary(path)) == 1
        assert (env.reset() != first[0]).any()
        env.seed(derive_seed(3, "env"))
        np.testing.assert_array_equal((env.reset(), play(env, 3)[-1][0]), first)
    for launch in diary(path):
        assert "-nographics" not in launch["arguments"] and launch["gravity"] == 2.5
        assert not launch["is_training"] if protocol == "API-4" else launch["time_scale"] == 1


@pytest.mark.parametrize(
    "settings",
    [
        {"camera": "png"},
        {"camera": "gray", "channels_first": True},
        {"camera": "floats"},
        {"camera": "floats", "channels_first": True},
        {"camera": "png", "protocol": "1.0.0"},
        {"camera": "png", "protocol": "API-4"},
    ],
    ids=str,
)
def test_cameras_and_discrete_actions(tmp_path, settings):
    with closing(UnityVecEnv(build(tmp_path, n_continuous=0, branches=[3], **settings))) as env:
        assert env.action_space == spaces.Discrete(3)
        env.reset()
        observations = env.step(np.array([2, 1]))[0]
        assert observations["vector"][:, 3].tolist() == [2, 1]
        pictures = np.stack([picture_of(vector) for vector in observations["vector"]])
        if settings["camera"] == "gray":
            pictures = pictures.mean(axis=3, keepdims=True).round()
        is_api4 = settings.get("protocol") == "API-4"
        for seen in observations["picture_0"].transpose(0, 2, 3, 1), np.array(env.get_images()):
            assert seen.shape[:3] == (2, 36, 40) and np.abs(seen - pictures.astype(float)).mean() <= 3 * is_api4  # JPEG
        masks = np.array(env.env_method("action_masks"))
        assert masks.tolist() == [[True] * 3, [is_api4, True, True]]
        if settings == {"camera": "png"}:
            assert PPO("MultiInputPolicy", env, n_steps=4, batch_size=8, n_epochs=1).learn(8).num_timesteps == 8
            masked = MaskablePPO("MultiInputPolicy", env, n_steps=16, batch_size=32, n_epochs=1).learn(32)
            assert np.count_nonzero(masked.rollout_buffer.actions[16:]) == 16  # The second agent never chose 0.


def test_scores_for_choices_never_pick_a_forbidden_one(tmp_path):
    with closing(UnityVecEnv(build(tmp_path, n_continuous=1, branches=[3, 2]), n_players=2)) as env:
        env.reset()
        observations = env.step(np.tile([0.5, 1, -1, 0, 1, 0], (4, 1)))[0]
        assert observations[:, 3:].tolist() == [[0.5, 0, 0], [0.5, 2, 0]] * 2  # Second agents may not choose 0.


@pytest.mark.parametrize("protocol", ["1.5.0", "1.0.0", "API-4"])
def test_cameras_of_any_name_or_none_need_graphics(tmp_path, protocol):
    with pytest.raises(ValueError, match="see nothing"):
        UnityVecEnv(build(tmp_path, camera="png", protocol=protocol), no_graphics=True, census_steps=1)


def test_a_small_grid_needs_no_graphics_and_no_cnn_and_a_model_remembers_it(tmp_path):
    with closing(UnityVecEnv(build(tmp_path, game="PushBlockCollab"), no_graphics=True, num_areas=3)) as env:
        assert env.num_envs == 6 and env.reset()["picture_0"].sum(axis=(2, 3)).tolist() == [[0, 0, 0, 0, 1, 0]] * 6
        PPO("MultiInputPolicy", env, n_steps=2, batch_size=12, n_epochs=1).learn(12).save(tmp_path / "model")
    (agent,) = unity_agents(PPO.load(tmp_path / "model"))
    assert (agent.name, agent.sensor_shapes, agent.branches) == ("PushBlockCollab", ((6, 20, 20), (1,)), (7,))
    assert agent.observation_space == env.observation_space


@both_protocols
def test_no_agent_gets_a_forbidden_choice_and_those_left_out_are_idle(tmp_path, protocol):
    """The stand-in exits on a masked action. Its bystanders, like its second agent, may not choose 0."""
    path = build(tmp_path, protocol=protocol, n_continuous=0, branches=[3], bystander=True)
    with closing(UnityVecEnv(path, behavior_name="Echo", seed=0)) as env:
        env.reset()
        steps = [env.step(np.zeros(2, int)) for _ in range(20)]
    played = [{observations[i, 3] for observations, _, dones, _ in steps if not dones[i]} for i in range(2)]
    if protocol == "API-4":  # It has no masks, and 0 is a move.
        assert (played, diary(path)[0]["bystander_did"]) == ([{0}, {0}], [-1])
    else:
        assert played == [{0}, {1, 2}]


def test_an_api4_build_gets_its_parameters_before_the_first_step_and_its_nan_is_zero(tmp_path):
    path = build(tmp_path, protocol="API-4", fault="nan reward", fault_at=4)
    with closing(UnityVecEnv(path, environment_parameters={"gravity": 3}, census_steps=0)) as env:
        env.reset()
        assert diary(path)[0]["gravity"] == 3
        with pytest.warns(UserWarning, match="NaN among its rewards"):
            assert play(env, 1)[0][1].tolist() == [0, 0]


def test_an_api4_scene_that_ends_as_a_whole_is_reset(tmp_path):
    with closing(UnityVecEnv(build(tmp_path, protocol="API-4", size=4, scene_length=3))) as env:
        env.reset()
        steps = play(env, 4)
        assert [dones.tolist() for _, _, dones, _ in steps[1:]] == [[1, 0, 0, 0], [1, 1, 1, 1], [0, 0, 0, 0]]
        assert all(rewards.tolist() == [1, 2, 3, 4] for _, rewards, _, _ in steps)
        assert not steps[2][0][:, 1].any()
        with pytest.raises(ValueError, match="Did you mean 'gravity'"):
            env.set_environment_parameters({"gravty": 1})


def test_the_stock_client_sees_what_ours_does(tmp_path):
    """So the stand-in speaks the protocol as Unity's own Python side understands it, and so do we."""
    path = build(tmp_path, size=4, shuffle=True, new_ids=True, bystander=True, camera="png", branches=[2, 3])
    runs = []
    for source in path, open_stock_env(path, derive_seed(5, "player 0")):
        with closing(UnityVecEnv(source, behavior_name="Echo", seed=5)) as env:
            runs.append([env.reset(), *play(env, 12), env.action_masks()])
    assert sum(dones.sum() for _, _, dones, _ in runs[0][1:-1]) == 6 + 4 + 3 + 2
    for run in runs:
        for info in itertools.chain.from_iterable(step[3] for step in run[1:-1]):
            info.get("episode", {}).pop("t", None)
    np.testing.assert_equal(*runs)


def stock_reading(record, brain):
    """What `mlagents_envs` makes of one recorded message: its sensors, with channels first, its reward and its mask."""
    from mlagents_envs.rpc_utils import behavior_spec_from_proto, steps_from_proto

    record = copy.deepcopy(record)
    for sensor in record.observations:
        if sensor.compression_type and sensor.shape[0] < sensor.shape[2]:  # 0.28.0 expects channels last.
            sensor.shape.append(sensor.shape.pop(0))
    steps = steps_from_proto([record], behavior_spec_from_proto(brain, record))[record.done]
    sensors = [part[0].transpose(2, 0, 1) if part.ndim == 4 else part[0] for part in steps.obs]
    masks = getattr(steps, "action_mask", None) or [np.zeros((1, 0), bool)]
    return sensors, (steps.reward + steps.group_reward).item(), ~np.hstack(masks)


@pytest.mark.parametrize(
    ("folder", "name"),
    [
        ("SB3_ARENA_TENNIS_DATA", "Expert3DBall.demo"),
        ("SB3_ARENA_TENNIS_DATA", "ExpertTennis.demo"),
        ("SB3_ARENA_UNITY_DATA", "ExpertGridWorld.demo"),
        ("SB3_ARENA_UNITY_DATA", "testhybridvis.demo"),
        ("SB3_ARENA_UNITY_DATA", "testdcvis.demo"),
    ],
)
def test_real_recordings_come_through_as_mlagents_reads_them(tmp_path, folder, name):
    if folder not in os.environ:
        pytest.skip(f"{folder} does not name the folder of recordings.")
    demo = Path(os.environ[folder], name)
    _, brain, pairs = read_demo(demo)
    records = [pair.agent_info for pair in pairs]
    while records[-1].done:  # The step that ends an episode needs the next one's first observation.
        records.pop()
    records = list(itertools.dropwhile(lambda record: record.done, records))

    def check(observation, sensors):
        parts = observation if isinstance(observation, dict) else None
        pictures = [sensor for sensor in sensors if sensor.ndim == 3]
        vector = np.concatenate([np.zeros(0), *(sensor for sensor in sensors if sensor.ndim != 3)], axis=None)
        expected = pictures + [vector] * bool(len(vector))
        for ours, theirs in zip(parts.values() if parts else [observation], expected, strict=True):
            ours = ours[0] if ours.ndim > theirs.ndim else ours
            np.testing.assert_array_equal(ours, np.rint(theirs * 255) if ours.dtype == np.uint8 else theirs)

    with closing(UnityVecEnv(build(tmp_path, game=str(demo)), census_steps=0)) as env:
        check(env.reset(), stock_reading(records[0], brain)[0])
        ending = None
        for record in records[1:]:
            if record.done:
                ending = ending or record
                continue
            observation, (reward,), (done,), (info,) = env.step(np.array([env.action_space.sample()]))
            sensors, their_reward, mask = stock_reading(record, brain)
            check(observation, sensors)
            if ending:
                sensors, their_reward, _ = stock_reading(ending, brain)
                check(info["terminal_observation"], sensors)
                assert info["TimeLimit.truncated"] == ending.max_step_reached
            assert (reward, done, env.action_masks().tolist()) == (their_reward, bool(ending), mask.tolist())
            ending = None


@pytest.mark.parametrize("algorithm", [CEM, REINFORCE])
def test_our_single_agent_algorithms_take_a_build_by_its_id(tmp_path, algorithm):
    model = algorithm("MlpPolicy", f"unity:{build(tmp_path, size=3)}")
    with closing(model.get_env()):
        model.learn(300)
    assert model.n_envs == 3
    assert {(episode["r"], episode["l"]) for episode in model.ep_info_buffer} == {(2, 2), (6, 3), (12, 4)}


def test_the_editor(tmp_path, capsys):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        with pytest.raises(UnityError, match=f"Port {port} is in use"):
            UnityVecEnv(port=port)
    with pytest.raises(UnityError, match="Editor did not connect"):
        UnityVecEnv(port=port, timeout=0.1)
    assert "press Play" in capsys.readouterr().err
    command = [build(tmp_path), "--mlagents-port", str(port)]
    with subprocess.Popen(command), closing(UnityVecEnv(port=port)) as env, subprocess.Popen(command) as second_editor:
        env.seed(1)  # Changes nothing: we cannot restart the Editor.
        observations = env.reset()
        while second_editor.poll() is None:  # It is turned away, and none of its messages gets into ours.
            previous, (observations, *_) = observations, play(env, 1)[0]
            assert observations[:, 1].tolist() == ((previous[:, 1] + 1) % [2, 3]).tolist()


def test_finding_a_build(tmp_path):
    with pytest.raises(FileNotFoundError, match="No Unity build at"):
        UnityVecEnv(tmp_path / "Game")
    path = build(tmp_path, name="My game [v1.2]")
    assert find_executable(tmp_path) == find_executable(tmp_path / "My game [v1.2]") == path
    path.chmod(0o644)
    with pytest.raises(PermissionError, match="chmod"):
        UnityVecEnv(path)
    path.write_bytes(b"MZ, for Windows")
    path.chmod(0o755)
    with pytest.raises(UnityError, match="built for this operating system"):
        UnityVecEnv(path)
    build(tmp_path)
    with pytest.raises(ValueError, match="several builds"):
        UnityVecEnv(tmp_path)
    (tmp_path / "Mac.app/Contents/MacOS").mkdir(parents=True)
    inside = build(tmp_path / "Mac.app/Contents/MacOS")
    (inside.parent / ".DS_Store").touch()
    assert build_names(str(tmp_path / "Mac.app")) == ["Mac", "Game"]
    assert build_names("Tennis_Linux_NoVis/") == ["Tennis_Linux_NoVis", "Tennis"]
    assert find_executable(tmp_path / "Mac.app") == inside
    with pytest.raises(ValueError, match="Did you mean 'agents_per_match'"):
        make_vec_env(f"unity:{path}", env_kwargs={"agent_per_match": 2})


@pytest.mark.parametrize(
    ("settings", "timeout", "complaint"),
    [
        ({"fault": "crash"}, 60, "(?s)exited with code 1.*no_graphics.*NullReferenceException"),
        ({"fault": "hang"}, 0.5, "did not connect within 0.5 s"),
        ({"protocol": "API-6"}, 60, "speaks protocol 'API-6'"),
        ({"protocol": "0.15.0"}, 60, "speaks protocol '0.15.0'"),
    ],
)
def test_a_player_that_fails_to_start(tmp_path, settings, timeout, complaint):
    with pytest.raises(UnityError, match=complaint):
        UnityVecEnv(build(tmp_path, **settings), timeout=timeout)


@pytest.mark.parametrize(
    ("fault", "protocol", "complaint"),
    [
        ("crash", "1.5.0", "(?s)exited with code 1.*NullReferenceException"),
        ("stop", "API-4", "ended the session"),
        ("hang", "API-4", "silent for 0.3 s"),
        ("nan", "1.5.0", "NaN or infinity in Unity's observations"),
    ],
)
def test_a_player_that_fails_later(tmp_path, fault, protocol, complaint):
    env = UnityVecEnv(build(tmp_path, protocol=protocol, fault=fault, fault_at=7), census_steps=0)
    if fault == "hang":  # Only now, since a busy machine may be slow to start it.
        env._scenes[0].player.timeout = 0.3
    env.reset()
    with pytest.raises((UnityError, FloatingPointError), match=complaint):
        play(env, 9)
    if fault == "crash":
        assert env.reset().shape == (2, 5)
        env.close()


def test_a_player_that_ignores_the_goodbye_is_killed_with_its_children(tmp_path, monkeypatch):
    monkeypatch.setattr(player, "_QUIT_SECONDS", 0.2)
    path = build(tmp_path, deaf=True)
    UnityVecEnv(path)
    gc.collect()
    assert is_gone(diary(path)[0]["pid"])


def test_ctrl_c_while_waiting(tmp_path, request):
    # A shell's background job starts with Ctrl-C ignored.
    earlier = signal.signal(signal.SIGINT, signal.default_int_handler)
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, earlier))
    path = build(tmp_path, fault="hang", fault_at=5)
    env = UnityVecEnv(path, census_steps=0)
    env.reset()

    def interrupt():
        wait_until(lambda: "hanging" in diary(path)[0])
        os.kill(os.getpid(), signal.SIGINT)

    with ThreadPoolExecutor() as pool, pytest.raises(KeyboardInterrupt, match="Unity, which has been shut down"):
        pool.submit(interrupt)
        play(env, 9)


def test_without_the_extra_and_without_close(tmp_path):
    """One fresh Python, since each costs seconds: first the extra is hidden, then Ctrl-C comes between two steps."""
    script = """
import sys
sys.modules.update(dict.fromkeys(["grpc", "mlagents_envs"]))
from sb3_arena.envs import UnityVecEnv
try:
    UnityVecEnv(sys.argv[1])
except ImportError as error:
    print(error)
del sys.modules["grpc"], sys.modules["mlagents_envs"]
env = UnityVecEnv(sys.argv[1])
raise KeyboardInterrupt
"""
    path = build(tmp_path)
    result = subprocess.run([sys.executable, "-c", script, path], capture_output=True, text=True, timeout=120)
    assert 'pip install "sb3_arena[unity]"' in result.stdout
    assert result.stderr.strip().endswith("KeyboardInterrupt")
    assert diary(path)[0]["heard_goodbye"]


@both_protocols
def test_tennis_has_the_spaces_of_the_simulator(tmp_path, protocol):
    simulator = make_vec_env("sb3_arena/Tennis-v0")
    path = build(tmp_path, protocol=protocol, game="tennis", size=3, shuffle=True, new_ids=True)
    with closing(make_vec_env(f"unity:{path}", seed=0, env_kwargs={"agents_per_match": "auto"})) as env:
        assert env.get_attr("reward_threshold", 0) == [0.5 if protocol == "API-4" else None]
        assert (env.num_envs, env.observation_space) == (3, simulator.observation_space)
        assert env.action_space == simulator.action_space
        assert env.get_attr("symmetry", 0) == [Symmetry(agents=(1, 0)) if protocol == "API-4" else None]
        env.reset()
        for observations, _, dones, _ in play(env, 100):
            # Partners see one ball from opposite sides.
            np.testing.assert_array_equal(observations[:, 0, 20:22], observations[:, 1, 20:22] * [-1, 1])
            assert observations[:, 0, :16].any(axis=1).tolist() == (~dones).tolist()
