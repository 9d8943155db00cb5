"""Scenes shaped like Unity's examples and Udacity's builds, trained from the command."""

import json
import os
import signal
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from gymnasium import spaces

from sb3_arena import MADDPG
from sb3_arena.envs import UnityVecEnv
from sb3_arena.envs.unity import player, unity_agents
from sb3_arena.zoo import Experiment, load_agent, load_config
from tests.test_unity import wait_until
from tests.unity_player import build, diary, play_raw

pytest_plugins = ["tests.zoo_helpers"]
pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="The stand-in is laid out as a Linux build.")


@pytest.mark.parametrize(
    ("game", "flags", "least"),
    [
        ("DungeonEscape", "--algo reinforce -n 2000", 1.4),
        ("WallJump", "--algo reinforce -n 800", 0.8),
        ("Match3", "--algo reinforce -n 1000", 3),
    ],
)
def test_example_scenes_are_learned(cli, tmp_path, game, flags, least):
    """Random play gets less than half of the most: 2, 1 and 5."""
    path = build(tmp_path, game, game=game, size=8, shuffle=True)
    cli(f"train {flags} --env unity:{path} --seed 0 --eval-freq -1 --verbose 0")
    (log,) = Path("logs").glob("*/*/0.monitor.csv")
    assert pd.read_csv(log, skiprows=1)["r"].tail(60).mean() > least


@pytest.mark.parametrize(
    ("game", "flags", "team"),
    [
        ("SoccerTwos", "--algo reinforce -params self_play:true -n 1200", "team_1"),
        ("StrikersVsGoalie", "--algo maddpg -params learning_starts:200 -n 800", "team_0"),
    ],
)
def test_a_team_learns_to_beat_random_play(cli, tmp_path, game, flags, team):
    """Random play scores about 0, and the most is 1 for each of the team's agents."""
    path = build(tmp_path, game, game=game, size=8, shuffle=True)
    cli(f"train {flags} --env unity:{path} --seed 0 --eval-freq -1 --verbose 0")
    (run,) = Path("logs").glob("*/*")
    assert json.loads(cli(f"evaluate {run} --team {team} --episodes 40 --json").out)["mean"] > 0.5


def test_sb3_shares_one_policy_among_agents_that_differ(tmp_path):
    path = build(tmp_path, game="StrikersVsGoalie")
    with Experiment(load_config("ppo", f"unity:{path}", hyperparams={"n_timesteps": 6, "n_steps": 32})) as experiment:
        model = experiment.build()
    assert (model.n_envs, model.action_space) == (6, spaces.MultiDiscrete([3] * 3))
    assert [agent.name for agent in unity_agents(model)] == ["Goalie", "Striker", "Striker"]


def test_a_run_of_format_2_gets_the_spaces_that_it_had(cli, tmp_path):
    """Then, a match with discrete actions had a Box of scores, with no argument that asked for it."""
    path = build(tmp_path, n_continuous=0, branches=[3])
    flags = "-n 4 --verbose 0 --eval-freq -1 --env-kwargs agents_per_match:1 stack_agents:true"
    cli(f"train --algo maddpg --env unity:{path} {flags}")
    settings = Path("logs/maddpg/unity-Game_1/unity-Game")
    for name, now, then in (
        ("args", "format_version: 3", "format_version: 2"),
        ("config", "stack_agents: true", "no_graphics: false"),
    ):
        text = (settings / f"{name}.yml").read_text()
        assert now in text
        (settings / f"{name}.yml").write_text(text.replace(now, then))
    with load_agent(settings.parent) as agent:
        assert agent.evaluation_env(2).action_space == agent.model.action_space == spaces.Box(-1, 1, (1, 3))


def test_the_layout_of_unequal_teams(tmp_path):
    with closing(UnityVecEnv(build(tmp_path, game="StrikersVsGoalie", size=3, shuffle=True), n_players=2)) as env:
        assert (env.num_envs, env.roster.names) == (6, ("Goalie_0", "Striker_0", "Striker_1"))
        assert env.roster.teams == {"team_0": (0,), "team_1": (1, 2)}
        assert [agent.sensor_shapes for agent in unity_agents(env)] == [((9,), (1,)), ((6,), (1,)), ((6,), (1,))]
        assert env.action_space == spaces.MultiDiscrete([3] * 9)
        observations = env.reset()
        for _ in range(2):  # In even matches only the goalie finds the ball, and in odd ones only the strikers.
            own = [env.roster.split_observation(joint) for joint in observations]
            lanes = np.array([[seen.argmax() for seen in (x[:3] for x in match.values())] for match in own])
            actions = np.zeros((6, 3, 3), int)
            actions[..., 0] = (lanes + [[0, 1, 1], [1, 0, 0]] * 3) % 3
            observations, _, dones, infos = env.step(actions.reshape(6, 9))
        assert dones.all() and [info["match_score"] for info in infos] == [1, -1] * 3
        assert infos[0]["team_scores"] == {"team_0": 1, "team_1": -2}


def test_an_agent_keeps_its_env_when_its_behaviour_changes(tmp_path):
    with closing(UnityVecEnv(build(tmp_path, game="WallJump", size=3), agents_per_match="auto", seed=0)) as env:
        (agent,) = unity_agents(env)
        assert {agent.name, *agent.other_names} == {"SmallWallJump", "BigWallJump"}
        observations, ids, walls = env.reset(), env.agent_ids, set()
        for _ in range(9):
            walls.add(observations[0, 1])
            observations, rewards, dones, _ = env.step(np.array([[1, 0, 0, is_big] for is_big in observations[:, 1]]))
            assert rewards.all() and dones.all()
        assert (env.num_envs, env.agent_ids, walls) == (3, ids, {0, 1})
        assert MADDPG("MlpPolicy", env).predict(observations)[0].shape == (3, 4)


def test_raw_play_scores_as_the_rules_say(tmp_path):
    def best(behavior, sensors, masks):
        return sensors[0], np.stack([np.where(masks[:, :3], sensors[1], -1).argmax(1), np.zeros(len(masks))], 1)

    assert play_raw(build(tmp_path, game="Hybrid"), best, 4) == {"Hybrid": pytest.approx([10] * 4)}


@pytest.mark.parametrize(
    ("game", "size", "expected"),
    [
        ("Banana", 1, (1, 13, 1)),
        ("Reacher", 20, (20, 30, 20)),
    ],
)
def test_udacitys_builds_know_the_courses_rules(tmp_path, game, size, expected):
    with closing(UnityVecEnv(build(tmp_path, game=game, size=size, protocol="API-4"))) as env:
        assert (env.num_envs, env.reward_threshold, env.envs_per_episode) == expected


@pytest.mark.parametrize(
    ("algo", "folder", "name", "section"),
    [
        ("maddpg", "Tennis_Linux", "Tennis", "Tennis"),
        ("maddpg", "downloads", "Reacher", "Reacher"),
        ("maddpg", "Reacher_One_Linux_NoVis", "Reacher", "Reacher_One"),
        ("reinforce", "Banana_Linux_NoVis", "Banana", "Banana"),
    ],
)
def test_a_builds_folder_finds_its_config(tmp_path, algo, folder, name, section):
    (tmp_path / folder).mkdir()
    build(tmp_path / folder, name)
    assert load_config(algo, f"unity:{tmp_path / folder}").source.endswith(f"[unity:{section}]")


def test_one_ctrl_c_ends_a_run_whose_player_hangs(cli, tmp_path, monkeypatch):
    monkeypatch.setattr(player, "_STOP_SECONDS", 0.2)
    path = build(tmp_path, fault="hang", fault_at=60)

    def interrupt():
        wait_until(lambda: Path(f"{path}.diary").exists() and any("hanging" in launch for launch in diary(path)))
        os.kill(os.getpid(), signal.SIGINT)

    with ThreadPoolExecutor() as pool:
        pool.submit(interrupt)
        output = cli(f"train --algo reinforce --env unity:{path} --eval-freq -1", status=130)
    assert "Stopped at step" in output.err and Path("logs/reinforce/unity-Game_1/checkpoint.zip").exists()
