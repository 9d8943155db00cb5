"""MADDPG on the stand-in's Tennis, from the command line. benchmarks/unity.py trains until it is solved."""

import json
import sys

import pandas as pd
import pytest

from tests.unity_player import build, diary

pytest_plugins = ["tests.zoo_helpers"]
pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="The stand-in is laid out as a Linux build.")


@pytest.mark.parametrize("protocol", ["1.5.0", "API-4"])
def test_maddpg_learns_through_a_player_and_plays_on_in_the_simulator(cli, tmp_path, protocol):
    path = build(tmp_path, "Tennis", game="tennis", protocol=protocol, size=8, shuffle=True, new_ids=True)
    cli(f"train --algo maddpg --env unity:{path} -n 6000 --seed 0 --eval-freq -1")
    run = "logs/maddpg/unity-Tennis_1"
    # Random play scores 0.02.
    assert pd.read_csv(f"{run}/0.monitor.csv", skiprows=1)["r"].tail(40).mean() > 0.06
    assert json.loads(cli(f"evaluate {run} --env sb3_arena/Tennis-v0 --json").out)["mean"] > 0.06


def test_a_model_from_the_simulator_plays_in_the_udacity_build(cli, tmp_path):
    path = build(tmp_path, "Tennis", game="tennis", protocol="API-4", size=1)
    cli("train --algo maddpg --env sb3_arena/Tennis-v0 -n 6000 --seed 0 --eval-freq -1")
    run = "logs/maddpg/sb3_arena-Tennis-v0_1"
    assert json.loads(cli(f"evaluate {run} --env unity:{path} --json").out)["mean"] > 0.06
    cli(f"enjoy {run} --env unity:{path} -n 20")
    assert "-nographics" not in diary(path)[-1]["arguments"] and not diary(path)[-1]["is_training"]
