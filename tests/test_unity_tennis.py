"""MADDPG on the stand-in's Tennis, from the command line."""

import json
import sys

import pandas as pd
import pytest

from sb3_arena.zoo.runs.run_folder import PRETRAINED
from tests.unity_player import build, diary

pytest_plugins = ["tests.zoo_helpers"]
pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="The stand-in is laid out as a Linux build.")


def test_maddpg_learns_in_the_udacity_build_and_plays_on_in_the_simulator(cli, tmp_path):
    path = build(tmp_path, "Tennis", game="tennis", protocol="API-4", size=8, shuffle=True)
    cli(f"train --algo maddpg --env unity:{path} -n 5000 --seed 0 --eval-freq -1 --verbose 0")
    run = "logs/maddpg/unity-Tennis_1"
    # Random play scores 0.02.
    assert pd.read_csv(f"{run}/0.monitor.csv", skiprows=1)["r"].tail(40).mean() > 0.06
    scores = json.loads(cli(f"evaluate {run} --env sb3_arena/Tennis-v0 --max-episode-steps 100 --json").out)
    assert scores["mean"] > 0.06
    assert "Wrote hand_in/checkpoint_critic.pth" in cli("export --format udacity -o hand_in").out


def test_single_agents_are_scored_by_the_courses_rule(cli, tmp_path):
    """SB3's algorithms get each agent as a parallel env. An episode still scores the better of the two."""
    path = build(tmp_path, "Tennis", game="tennis", protocol="API-4", size=1, shuffle=True)
    flags = "-n 900 --seed 0 --eval-freq -1 --verbose 0 -params learning_starts:900 buffer_size:900"
    cli(f"train --algo ddpg --env unity:{path} --until-solved {flags}")
    assert "The threshold is 0.5" in cli("export --format udacity -o hand_in").out
    totals = pd.read_csv("logs/ddpg/unity-Tennis_1/0.monitor.csv", skiprows=1)["r"].to_numpy().reshape(-1, 2)
    assert (totals[:, 0] != totals[:, 1]).any()
    assert pd.read_csv("hand_in/scores.csv")["score"].tolist() == totals.max(1).tolist()


def test_a_model_from_the_simulator_plays_in_the_udacity_build(cli, tmp_path):
    path = build(tmp_path, "Tennis", game="tennis", protocol="API-4", size=1)
    (run,) = PRETRAINED.glob("maddpg/*Tennis*")
    scores = json.loads(cli(f"evaluate {run} --env unity:{path} --episodes 1 --max-episode-steps 200 --json").out)
    assert scores["mean"] > 0.3
    cli(f"enjoy {run} --env unity:{path} -n 20")
    assert "-nographics" not in diary(path)[-1]["arguments"] and not diary(path)[-1]["is_training"]
