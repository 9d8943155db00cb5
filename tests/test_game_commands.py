"""Multi-agent and turn-based games through the commands, with no config."""

import json
from pathlib import Path

import pytest
import torch as th
from PIL import Image

from sb3_arena.zoo import Experiment, load_agent, load_config
from tests.zoo_helpers import weights

pytest_plugins = ["tests.zoo_helpers"]

TICTACTOE = "pettingzoo:pettingzoo.classic.tictactoe_v3"
QUIET = "--seed 0 --eval-freq -1 --eval-episodes 1"
MADDPG = "--algo maddpg -params learning_starts:30 batch_size:16"


@pytest.fixture(autouse=True)
def _little_random_play(monkeypatch):
    monkeypatch.setattr("sb3_arena.zoo.runs.opponents._RANDOM_MATCHES", (2, 2))
    monkeypatch.setenv("SDL_VIDEODRIVER", "dummy")


@pytest.mark.parametrize(
    ("flags", "n_steps", "teams"),
    [
        (f"{MADDPG} --env pettingzoo:mpe2.simple_crypto_v3", 40, {"adversary", "agent"}),
        (f"{MADDPG} --env pettingzoo:pettingzoo.classic.connect_four_v3", 40, {"player_0", "player_1"}),
        ("--algo reinforce --env pettingzoo:mpe2.simple_speaker_listener_v4", 100, {"team"}),
        ("--algo reinforce --env pettingzoo:mpe2.simple_push_v3 -params self_play:true", 50, {"adversary", "agent"}),
    ],
    ids=["unequal teams", "turns", "shared policy", "simultaneous self-play"],
)
def test_a_game_trains_resumes_is_evaluated_and_is_drawn(cli, flags, n_steps, teams):
    cli(f"train {flags} -n {n_steps} {QUIET}")
    (run,) = Path("logs").glob("*/*_1")
    before = weights(load_agent(run).model)
    cli(f"train --resume {run} -n {2 * n_steps}")
    assert not th.equal(before, weights(load_agent(run).model))
    report = json.loads(cli(f"evaluate {run} --episodes 1 --json").out)
    assert report["team_scores"].keys() == teams and report["timesteps"] >= 2 * n_steps
    cli(f"enjoy {run} -n 2 --scale 0.1 -o game.gif")
    with Image.open("game.gif") as picture:
        assert len(picture.convert("RGB").getcolors(2**16)) > 1


def test_resumed_self_play_ends_with_the_same_weights_pool_and_ratings(cli):
    settings = "n_envs:8 learning_rate:0.004 self_play.snapshot_freq:80 self_play.window:3 self_play.random_opening:0.9"
    train = f"train --algo reinforce --env {TICTACTOE} {QUIET} -params {settings}"
    cli(f"{train} -n 400 -f whole")
    cli(f"{train} -n 200 -f parts")
    (whole,), (parts,) = Path("whole").glob("*/*_1"), Path("parts").glob("*/*_1")
    cli(f"train --resume {parts} -n 400")
    first, second = (load_agent(run / "checkpoint.zip").model for run in (whole, parts))
    assert th.equal(weights(first), weights(second))
    ratings = [[each["elo"] for each in (m.opponent_pool, *m.opponent_pool["snapshots"])] for m in (first, second)]
    assert ratings[0] == ratings[1] and len(set(ratings[0])) == 4
    assert " elo " in cli(f"train --resume {parts} -n 440 --verbose 2 --log-interval 1").out


@pytest.mark.parametrize(
    ("algo", "settings"),
    [("ppo_mask", "n_steps:16 n_epochs:1"), ("dqn", "buffer_size:500"), ("cem", "pop_size:4")],
)
def test_other_algorithms_play_themselves_and_resume_their_pool(cli, algo, settings):
    cli(f"train --algo {algo} --env {TICTACTOE} -n 128 {QUIET} -params n_envs:4 self_play.snapshot_freq:64 {settings}")
    (run,) = Path("logs").glob("*/*_1")
    cli(f"train --resume {run} -n 256")
    snapshots = load_agent(run / "checkpoint.zip").model.opponent_pool["snapshots"]
    assert snapshots[0]["timesteps"] == 0 and snapshots[-1]["timesteps"] >= 128


def test_a_game_without_masks_is_refused_for_that_reason_in_self_play_too(cli):
    error = cli("train --algo ppo_mask --env pettingzoo:mpe2.simple_push_v3 -params self_play:true", 1).err
    assert "no action masks" in error


def test_the_turn_based_config_learns_to_beat_random_play():
    with Experiment(load_config("reinforce", TICTACTOE, hyperparams={"n_timesteps": 8000}), seed=0) as experiment:
        experiment.learn()
        sides = experiment.evaluate(100).sides
    first, second = (side.evaluation.mean for side in sides.values())
    assert first > 0.6 and second > 0  # Random play scores 0.3 and -0.3.
