"""Training until the task is solved by the course's rule, and the hand-in."""

import csv
import re
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import torch as th
from stable_baselines3 import DQN, PPO, SAC, TD3
from stable_baselines3.common.vec_env import DummyVecEnv, VecNormalize
from torch import nn

from sb3_arena import CEM, MADDPG, REINFORCE, StopWhenSolved, make_vec_env
from sb3_arena.common.solved import JointEpisodes, reward_threshold, solving_episode, verdict
from sb3_arena.envs import AgentsAsSlots
from sb3_arena.zoo import export, load_agent
from sb3_arena.zoo.results.records import read_episodes
from tests.test_export_unity import scrambled

pytest_plugins = ["tests.zoo_helpers"]
pytestmark = [pytest.mark.filterwarnings("ignore:No .* ended"), pytest.mark.usefixtures("in_empty_folder")]

TENNIS = "sb3_arena/Tennis-v0"
COURSE = {"action_layer": 1, "layer_norm": False}


class Ramp(gym.Env):
    """Its episodes take one step, and score 1, 2, 3 and so on."""

    observation_space = action_space = gym.spaces.Box(-1, 1, (1,))
    count = 0

    def reset(self, seed=None, options=None):
        return np.zeros(1, np.float32), {}

    def step(self, action):
        self.count += 1
        return np.zeros(1, np.float32), float(self.count), True, False, {}


gym.register("Ramp-v0", Ramp, reward_threshold=70.5, disable_env_checker=True)


def test_the_rule_by_hand():
    assert solving_episode([9] * 99, 1) is None
    assert solving_episode([0.1] * 100, 0.1) == 100
    assert solving_episode([float(np.float32(0.7))] * 100, 0.7) == 100  # It is 0.69999999.
    assert solving_episode([0] * 100 + [1] * 50 + [0] * 200, 0.5) == 150
    assert JointEpisodes(2).scores([1, 3, 5, 9, 4]).tolist() == [2, 7]
    assert JointEpisodes(2, "max").scores([1, 3, 9, 5, 4]).tolist() == [3, 9]
    assert verdict(range(1, 131), 70.5).startswith("Solved at episode 120: episodes 21 to 120 averaged 70.5.")
    assert verdict(range(1, 111), 70.5).startswith(
        "Not solved in 110 episodes: at best, episodes 11 to 110 averaged 60.5"
    )
    assert reward_threshold(make_vec_env(TENNIS)) == 0.5
    assert reward_threshold(make_vec_env("CartPole-v1", 2)) == 475


@pytest.mark.parametrize("algorithm", [CEM, REINFORCE, MADDPG, PPO, TD3])
def test_every_algorithm_stops_at_the_episode(algorithm, capsys):
    callback, settings = StopWhenSolved(), {"learning_starts": 1000, "buffer_size": 1000} if algorithm is TD3 else {}
    model = algorithm("MlpPolicy", gym.make("Ramp-v0"), **settings).learn(1000, callback)
    assert (callback.solved_at, model.num_timesteps, callback.scores) == (120, 120, list(range(1, 121)))
    assert capsys.readouterr().out.count("Solved at episode 120") == 1


def test_episodes_count_one_by_one_over_parallel_envs_and_calls():
    # Episodes 2, 3 and 4 of the first step's 150 lie in the window, so the step's last mean would not do.
    callback, model = StopWhenSolved(1.97), REINFORCE("MlpPolicy", make_vec_env("Ramp-v0", 150))
    model.learn(150, callback)
    assert callback.solved_at is None
    model.learn(1000, callback)
    assert (callback.solved_at, len(callback.scores)) == (150 + 97, 300)


def test_envs_that_play_one_episode_together_count_once(monkeypatch):
    monkeypatch.setattr(Ramp, "envs_per_episode", 20, raising=False)
    callback = StopWhenSolved(earlier_scores=[1000] * 20)
    REINFORCE("MlpPolicy", make_vec_env("Ramp-v0", 20)).learn(10_000, callback)
    assert callback.solved_at == 121
    assert callback.scores == [1000, *range(1, 121)]


def test_a_match_counts_once_under_a_shared_policy():
    env, callback = make_vec_env(TENNIS, 8, seed=0), StopWhenSolved(0, window=10)
    PPO("MlpPolicy", AgentsAsSlots(env)).learn(10_000, callback)
    assert callback.solved_at == 10
    assert len(callback.scores) == env.n_episodes


def test_the_episodes_of_cems_workers_count():
    callback, model = StopWhenSolved(9, window=20), CEM("MlpPolicy", "CartPole-v1", n_workers=2, seed=0)
    model.learn(50_000, callback).close_workers()
    assert callback.solved_at == solving_episode(model.get_env().scores, 9, 20) is not None


def test_what_the_rule_lacks_is_named(cli):
    assert "--until-solved 200" in cli("train --algo cem --env Pendulum-v1 --until-solved", 1).err
    assert "finite number" in cli("train --algo cem --env Pendulum-v1 --until-solved nan", 1).err
    assert not Path("logs").exists()
    with pytest.raises(ValueError, match="VecMonitor"):
        PPO("MlpPolicy", DummyVecEnv([Ramp])).learn(1, StopWhenSolved(1))


def test_a_resumed_run_is_solved_where_an_unbroken_one_is(cli):
    command = "train --algo cem --env CartPole-v1 --seed 0 --eval-freq -1 --until-solved 60"
    whole = re.search("Solved at episode (.*?):.*", cli(command).out)
    n_steps = load_agent("logs/cem/CartPole-v1_1").model.num_timesteps
    assert int(whole[1]) == solving_episode(read_episodes(Path("logs/cem/CartPole-v1_1"))["reward"], 60)
    assert "Not solved" in cli(f"{command} -n {n_steps - 500}").out
    resume = "train --resume logs/cem/CartPole-v1_2"
    assert whole[0] in cli(f"{resume} -n 100000").out
    assert whole[0] in (again := cli(resume).out) and "Trained for 0 steps" in again
    assert "olved" not in cli(f"{resume} -n {n_steps + 500}").out
    assert load_agent("logs/cem/CartPole-v1_2").model.num_timesteps >= n_steps + 500


class Actor(nn.Module):
    def __init__(self, n_seen, n_actions, width=64):
        super().__init__()
        self.fc1, self.fc2, self.fc3 = nn.Linear(n_seen, width), nn.Linear(width, width), nn.Linear(width, n_actions)

    def forward(self, state):
        return self.fc3(self.fc2(self.fc1(state).relu()).relu()).tanh()


class Critic(nn.Module):
    def __init__(self, n_seen, n_actions):
        super().__init__()
        self.fcs1, self.fc2, self.fc3 = nn.Linear(n_seen, 64), nn.Linear(64 + n_actions, 64), nn.Linear(64, 1)

    def forward(self, state, action):
        return self.fc3(self.fc2(th.cat([self.fcs1(state).relu(), action], 1)).relu())


def loaded(module, path):
    module.load_state_dict(th.load(path), strict=True)
    return module.requires_grad_(False)


def tennis_reward(act):
    env = make_vec_env(TENNIS, 64, seed=0)
    observations, total = env.reset(), 0
    for _ in range(100):
        observations, rewards, *_ = env.step(act(observations))
        total += rewards.mean()
    return total


def test_the_two_commands_give_the_whole_hand_in(cli):
    pytest.importorskip("matplotlib")
    trained = cli(f"train --algo maddpg --env {TENNIS} --until-solved 0.06 --seed 5 --eval-freq -1").out
    solved = re.search(r"Solved at episode (\d+):.*The threshold is 0.06", trained)
    assert solved[0] in cli("export --format udacity -o hand_in").out
    names = ["checkpoint_actor.pth", "checkpoint_critic.pth", "scores.csv", "scores.png"]
    assert sorted(path.name for path in Path("hand_in").iterdir()) == names

    rows = list(csv.DictReader(Path("hand_in/scores.csv").read_text().splitlines()))
    scores, episode = [float(row["score"]) for row in rows], int(solved[1])
    assert np.mean(scores[episode - 101 : episode - 1]) < 0.06 <= np.mean(scores[episode - 100 : episode])
    assert (rows[98]["mean_of_last_100"], rows[99]["episode"]) == ("", "100")
    assert float(rows[99]["mean_of_last_100"]) == pytest.approx(np.mean(scores[:100]), abs=1e-6)

    actor = loaded(Actor(24, 2), "hand_in/checkpoint_actor.pth")
    loaded(Critic(48, 4), "hand_in/checkpoint_critic.pth")
    model = load_agent("logs/maddpg/sb3_arena-Tennis-v0_1").model
    own = tennis_reward(lambda observations: model.predict(observations)[0])
    assert own > 0.2  # Random play gets about 0.06.
    assert tennis_reward(lambda observations: actor(th.tensor(observations)).numpy()) == pytest.approx(own, rel=0.05)


@pytest.mark.parametrize(
    ("settings", "n_files"),
    [
        ({}, 1),
        ({"shared_actor": False, "team_reward": False}, 2),
        ({"critic": "per_agent", "team_reward": False}, 2),
        ({"critic": "local", "shared_actor": True}, 1),
        ({"critic": "local", "shared_actor": False}, 2),
    ],
    ids=str,
)
def test_critics_give_the_models_values_in_the_envs_units(settings, n_files):
    model = MADDPG("MlpPolicy", TENNIS, learning_starts=390, reward_scale=4, policy_kwargs=COURSE, seed=0, **settings)
    model.learn(400)
    paths = [path for path in export(scrambled(model, 0.1), format="udacity").files if "critic" in path.name]
    assert len(paths) == n_files
    observations, actions = th.tensor(model.get_env().reset()), th.rand(4, 2, 2)
    values = model.policy.critic(model.policy.inputs(observations), actions)[0].detach() / 4
    for agent, path in enumerate(paths):
        seen = (
            (observations[:, agent], actions[:, agent])
            if settings.get("critic") == "local"
            else (observations, actions)
        )
        inputs = [each.flatten(1) for each in seen]
        critic = loaded(Critic(*(each.shape[1] for each in inputs)), path)
        np.testing.assert_allclose(critic(*inputs)[:, 0], values[:, agent], atol=1e-4)


@pytest.mark.parametrize(
    ("algorithm", "env_id"),
    [(TD3, "MountainCarContinuous-v0"), (SAC, "MountainCarContinuous-v0"), (DQN, "MountainCar-v0")],
)
def test_sb3s_actors_are_handed_in_with_their_normalisation(algorithm, env_id):
    env, raw = VecNormalize(make_vec_env(env_id)), np.random.default_rng(0).normal([-0.5, 0], [0.3, 0.02], (50, 2))
    env.obs_rms.update(raw)
    model = scrambled(algorithm("MlpPolicy", env, buffer_size=10, policy_kwargs={"net_arch": [8, 8]}, seed=0))
    Path("scores.png").touch()
    result = export(model, format="udacity")
    assert result.files == [Path("checkpoint_actor.pth")]
    assert "scores.png in that folder must be from another model" in str(result)
    assert "No checkpoint_critic.pth" in str(result) and "no scores and no plot" in str(result)
    outputs = loaded(Actor(2, 3 if algorithm is DQN else 1, 8), result.files[0])(th.tensor(raw).float())
    expected = model.predict(env.normalize_obs(raw), deterministic=True)[0]
    np.testing.assert_allclose(outputs.argmax(1) if algorithm is DQN else outputs, expected, atol=1e-5)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: MADDPG("MlpPolicy", "Pendulum-v1"), "do not run from -1 to 1"),
        (lambda: MADDPG("MlpPolicy", TENNIS, policy_kwargs={"net_arch": [8]}), "this has 1 with ReLU"),
        (lambda: PPO("MlpPolicy", "MountainCarContinuous-v0"), "has no tanh"),
    ],
)
def test_an_actor_with_no_such_form_is_refused(make, message):
    with pytest.raises(ValueError, match=message):
        export(make(), "hand_in", "udacity")
    assert not Path("hand_in").exists()


@pytest.mark.parametrize(
    ("run", "status"),
    [
        ("--algo reinforce --env CartPole-v1", 1),
        ("--algo maddpg --env MountainCarContinuous-v0 --env-kwargs max_episode_steps:20", 0),
    ],
)
def test_the_settings_that_a_refusal_names_mend_it(cli, run, status):
    pytest.importorskip("matplotlib")
    train = f"train {run} -n 290 --seed 0 --eval-freq -1 --verbose 0"
    cli(train)
    remedy = re.search(r"-params( \w+\.\w+:[^ ]*[^ ,])+", "".join(cli("export --format udacity -o first", status)))[0]
    cli(f"{train} {remedy}")
    second = cli("export --format udacity -o second --threshold 3").out
    assert "-params" not in second and "The threshold is 3" in second
