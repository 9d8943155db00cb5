"""Against the installed rl_zoo3, in one other process, since importing it patches Gymnasium."""

import importlib.util
import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from sb3_arena.zoo import compare, load_agent
from sb3_arena.zoo.results.records import read_episodes

pytestmark = pytest.mark.skipif(importlib.util.find_spec("rl_zoo3") is None, reason="needs rl_zoo3")

CARTPOLE = "--env CartPole-v1 --env-kwargs max_episode_steps:30"
TENNIS = "--algo maddpg --env sb3_arena/Tennis-v0"
SHORT = "-n 400 --eval-freq 200 --seed 0"
CEM_MODEL = "logs/cem/CartPole-v1_1/CartPole-v1.zip"
STUDY = "--storage sqlite:///study.db --study-name"
SEARCH = f"-n 400 -optimize --n-trials 2 --n-evaluations 2 --no-optim-plots --seed 0 {STUDY}"
REINFORCE = "clip_range:0.3 learning_rate:'lin_0.01' normalize:True"
SMALL_PPO = "--algo ppo --env CartPole-v1 -params n_envs:2 n_steps:100 batch_size:200 n_epochs:1 normalize:True"
COMMANDS = {
    "ours": f"train --algo reinforce {CARTPOLE} {SHORT} -f ours -params normalize:true",
    "ours again": f"train --algo reinforce {CARTPOLE} {SHORT} -f ours -params normalize:true --seed 1",
    "cem": f"zoo train --algo cem {CARTPOLE} {SHORT} -params pop_size:4 shared_policy:False",
    "cem continued": f"zoo train --algo cem {CARTPOLE} {SHORT} -i {CEM_MODEL} -params pop_size:6",
    "reinforce": f"zoo train --algo reinforce {CARTPOLE} {SHORT} -params {REINFORCE}",
    "maddpg": f"zoo train {TENNIS} {SHORT} -params noise_type:'ornstein-uhlenbeck' noise_std:0.3 learning_starts:380",
    "ppo": f"zoo train {SMALL_PPO} -n 200 --eval-freq -1",
    "enjoy cem": "zoo enjoy --algo cem --env CartPole-v1 -f logs --no-render -n 100",
    "enjoy reinforce": "zoo enjoy --algo reinforce --env CartPole-v1 -f logs --no-render -n 100",
    "enjoy maddpg": f"zoo enjoy {TENNIS} -f logs --no-render -n 100",
    "enjoy ours": "zoo enjoy --algo reinforce --env CartPole-v1 -f ours --no-render -n 100 --load-best",
    "search cem": f"zoo train --algo cem {CARTPOLE} -f search {SEARCH} cem",
    "search reinforce": f"zoo train --algo reinforce {CARTPOLE} -f search {SEARCH} reinforce",
    "search maddpg": f"zoo train {TENNIS} -f search {SEARCH} maddpg",
    "trial": f"zoo train --algo reinforce {CARTPOLE} {SHORT} -f trial {STUDY} reinforce --trial-id 0",
    "plot_train": "zoo plot_train -a reinforce -e CartPole-v1 -f ours -w 3",
    "all_plots": "zoo all_plots -a reinforce -e CartPole-v1 -f ours --no-display -print",
}
DRIVER = """
import contextlib, io, json, sys
import sb3_arena.cli
results = {}
for name, command in json.loads(sys.argv[1]).items():
    assert ("rl_zoo3" in sys.modules) == ("cem" in results)
    with contextlib.redirect_stdout(io.StringIO()) as output:
        assert sb3_arena.cli.main(command.split()) == 0, command
    results[name] = output.getvalue()
import matplotlib.pyplot
results["curves"] = len(matplotlib.pyplot.figure("Training Episodic Reward").axes[0].lines)
print(json.dumps(results))
"""


@pytest.fixture(scope="module")
def zoo(tmp_path_factory):
    folder = tmp_path_factory.mktemp("zoo")
    environment = {
        **os.environ,
        "MPLBACKEND": "agg",
        "OMP_NUM_THREADS": "1",
        "PYTHONPATH": str(Path(__file__).parents[1]),
    }
    call = [sys.executable, "-c", DRIVER, json.dumps(COMMANDS)]
    result = subprocess.run(call, cwd=folder, env=environment, capture_output=True, text=True, timeout=300)
    assert result.returncode == 0, result.stderr[-3000:]
    return folder, json.loads(result.stdout.splitlines()[-1])


def test_the_zoo_and_we_work_on_each_others_runs(zoo):
    """One test, so that the process above starts once however the tests are spread over cores."""
    import optuna

    folder, output = zoo
    assert load_agent(folder / "logs/cem/CartPole-v1_2").model.pop_size == 6
    assert np.load(folder / "logs/cem/CartPole-v1_1/evaluations.npz")["ep_lengths"].max() <= 30
    tennis = load_agent(folder / "logs/maddpg/sb3_arena-Tennis-v0_1").model
    assert (tennis.noise_type, tennis.noise_std, tennis._n_updates > 0) == ("ornstein-uhlenbeck", 0.3, True)
    # A match scores its better agent. The sum would be negative whenever the ball just drops.
    assert read_episodes(folder / "logs/maddpg/sb3_arena-Tennis-v0_1")["reward"].min() == 0
    with load_agent(folder / "logs/ppo/CartPole-v1_1") as ppo:
        assert round(ppo.evaluation_env(1).obs_rms.count) == 202
    with pytest.raises(ValueError, match="sb3-arena zoo"):
        load_agent(folder / "logs/reinforce/CartPole-v1_1")

    first, continued = compare(folder / "logs/cem", n_episodes=2, target=0).rows
    assert (first.setting, first.reached) == ("pop_size=4", 1)
    assert continued.setting == f"pop_size=6 trained_agent={CEM_MODEL}"

    for name in "cem", "reinforce", "maddpg", "ours":
        assert "Mean reward" in output[f"enjoy {name}"]

    for name in "cem", "maddpg", "reinforce":
        first, second = optuna.load_study(study_name=name, storage=f"sqlite:///{folder}/study.db").trials
        assert np.isfinite([first.value, second.value]).all()
        assert first.params != second.params
    from_trial = load_agent(folder / "trial/reinforce/CartPole-v1_1").model
    assert from_trial.lr_schedule(1) == pytest.approx(first.params["learning_rate"], rel=0.01)

    assert output["curves"] == 2
    assert "CartPole-v1-REINFORCE-ours: 2" in output["all_plots"]
