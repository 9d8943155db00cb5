"""When an episode ends and what it scores, in logs and in evaluations."""

import json
import math
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.wrappers import RecordEpisodeStatistics, TimeLimit, TransformReward
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.vec_env import DummyVecEnv, VecEnvWrapper, VecNormalize

from sb3_arena import CEM, make_vec_env
from sb3_arena.common.statistics import margin_of_error, t_95
from sb3_arena.zoo import Config, Experiment, evaluate, load_agent, train
from sb3_arena.zoo.results.records import read_episodes
from sb3_arena.zoo.runs.evaluation import Evaluation, evaluate_until_precise, seeded_play
from sb3_arena.zoo.runs.history import add_to_history, read_history, write_history
from tests.zoo_helpers import Counter, Idle

pytest_plugins = ["tests.zoo_helpers"]
pytestmark = [pytest.mark.filterwarnings("ignore:No .* ended"), pytest.mark.usefixtures("in_empty_folder")]

DOUBLED = "tests.zoo_helpers.Doubled"


class Goal(Counter):
    """Every other episode is a success."""

    n_episodes = 0

    def step(self, action):
        *result, _ = super().step(action)
        self.n_episodes += result[2]
        return *result, {"is_success": self.n_episodes % 2 == 1, "height": 7}


class TwoTries(gym.Wrapper):
    def reset(self, **kwargs):
        self.is_first = True
        return self.env.reset(**kwargs)

    def step(self, action):
        observation, reward, done, truncated, info = self.env.step(action)
        if done and self.is_first:
            observation, self.is_first, done = self.env.reset()[0], False, False
        return observation, reward, done, truncated, info


class VecLimit(VecEnvWrapper):
    """Ends all episodes on every third step, and triples rewards."""

    def reset(self):
        self.count = 0
        return self.venv.reset()

    def step_wait(self):
        observations, rewards, dones, infos = self.venv.step_wait()
        self.count += 1
        if self.count == 3:
            observations, dones = self.reset(), np.ones_like(dones)
        return observations, 3 * rewards, dones, infos


gym.register("Goal-v0", Goal, disable_env_checker=True)


@pytest.mark.parametrize(
    ("values", "length"),
    [
        ({"env_wrapper": [DOUBLED, {"TimeLimit": {"max_episode_steps": 3}}]}, 3),
        ({"env_wrapper": [DOUBLED, "RecordEpisodeStatistics"]}, 5),
        ({"env_wrapper": [f"{__name__}.TwoTries", DOUBLED]}, 10),
        ({"vec_env_wrapper": f"{__name__}.VecLimit", "normalize": True}, 3),
    ],
)
def test_the_outermost_wrapper_ends_an_episode_and_the_env_scores_it(values, length):
    result = train(Config("cem", "Counter-v0", {"n_timesteps": 60, "n_envs": 2, **values}), eval_episodes=4, verbose=0)
    logged = read_episodes(result.folder)
    assert logged["reward"].tolist() == logged["length"].tolist() == [length] * (60 // length)
    assert {episode["r"] for episode in result.model.ep_info_buffer} == {length}
    assert (result.evaluation.scores.tolist(), result.evaluation.n_cut) == ([length] * 4, 0)


def test_a_users_own_monitor_says_where_rewards_are_taken():
    env = TimeLimit(TransformReward(Monitor(Counter()), lambda reward: 9 * reward), 3)
    assert [episode["r"] for episode in CEM("MlpPolicy", env).learn(6).ep_info_buffer] == [3, 3]


def test_sb3s_monitor_methods_see_the_same_episodes():
    env = make_vec_env(Counter, wrapper_class=lambda env: RecordEpisodeStatistics(TimeLimit(env, 2)))
    env.reset()
    for _ in range(4):
        env.step(np.zeros(1, int))
    assert env.env_method("get_episode_rewards") == [[2, 2]]


def test_a_cut_episode_scores_before_reward_wrappers():
    env = make_vec_env(Counter, 2, wrapper_class=lambda env: TransformReward(env, lambda reward: 9 * reward))
    result = evaluate(Idle(), env, 3, max_episode_steps=4)
    assert (result.scores.tolist(), result.n_cut) == ([4, 4, 4], 3)


def test_a_cut_match_scores_by_the_games_rule(cli):
    command = "evaluate --pretrained --env sb3_arena/Tennis-v0 --episodes 4 --json"
    cut = json.loads(cli(f"{command} --max-episode-steps 100").out)
    limited = json.loads(cli(f"{command} --env-kwargs max_episode_steps:100").out)
    assert cut["n_cut"] > 0 == limited["n_cut"]
    assert sorted(cut["scores"]) == sorted(limited["scores"])


def test_agents_that_share_a_policy_play_one_episode_together():
    values = {"n_timesteps": 200, "n_envs": 2, "vec_env_wrapper": "sb3_arena.envs.AgentsAsSlots"}
    result = train(Config("reinforce", "sb3_arena/Tennis-v0", values), eval_freq=-1, verbose=0, seed=0)
    logged = read_episodes(result.folder)
    assert logged["steps"][0] == 4 * logged["length"][0]
    with load_agent(result.folder) as agent:
        lengths = agent.evaluate(12, deterministic=False).lengths
    assert len(lengths) == 12 and (np.unique(lengths, return_counts=True)[1] % 2).any()


def test_successes_and_keywords_reach_logs_and_evaluations(cli):
    command = "train --algo cem --env Goal-v0 -n 40 --eval-episodes 4 --verbose 2"
    output = cli(f"{command} -params n_envs:1 monitor_kwargs.info_keywords:[height]").out
    assert "50% successes" in output and "success_rate" in output
    run = Path("logs/cem/Goal-v0_1")
    assert sorted(np.load(run / "evaluations.npz")["successes"][-1]) == [0, 0, 1, 1]
    lines = (run / "0.monitor.csv").read_text().splitlines()
    assert lines[1].endswith(",height") and lines[2].endswith(",7")
    assert "names 'hight'" in cli(f"{command} -params monitor_kwargs.info_keywords:[hight]", 1).err


def test_the_interval_is_students():
    assert margin_of_error(np.array([1.0, 2, 3])) == pytest.approx(4.303 / math.sqrt(3))
    assert [t_95(10), t_95(30), t_95(1000)] == pytest.approx([2.228, 2.042, 1.962], abs=0.005)
    assert "2.00 over 3 episodes (95% interval -0.48 to 4.48" in str(Evaluation(np.array([1.0, 2, 3]), np.ones(3)))


@pytest.mark.parametrize(
    ("std", "max_steps", "least", "most"),
    [(0, 1e6, 100, 100), (20, 1e6, 300, 500), (20, 1000, 100, 100), (20, 1, 5, 5)],
)
def test_an_evaluation_plays_what_the_noise_needs_and_the_steps_allow(std, max_steps, least, most):
    def play(count, seed):
        return Evaluation(np.random.default_rng(seed).normal(100, std, count), np.full(count, 10))

    assert least <= len(evaluate_until_precise(play, 5, max_steps, seed=0).scores) <= most


def test_a_noisy_env_gets_many_episodes_and_a_seed_repeats_them():
    with Experiment(Config("cem", "Blackjack-v1"), seed=0) as experiment:
        experiment.build()
        first, again = experiment.final_evaluation(), experiment.final_evaluation()
    assert len(first.scores) > 300 and first.lengths.sum() < 1300
    assert first.scores.tolist() == again.scores.tolist()


def test_rows_of_evaluations_keep_one_length_and_their_means():
    history, path = {}, Path("evaluations.npz")
    for step, count in (1, 5), (2, 15), (3, 8):
        add_to_history(history, step, Evaluation(np.arange(count, dtype=float), np.ones(count)), 5)
    write_history(path, history)
    assert np.load(path)["results"].mean(1) == pytest.approx([2, 7, 3.5])
    assert [row["n_episodes"] for row in read_history(path).values()] == [5, 15, 8]


def test_with_evaluations_off_the_printed_score_is_still_the_models(cli):
    output = cli("train --algo cem --env Counter-v0 -n 20 --eval-freq -1 --eval-env-kwargs reward:3").out
    assert "Score: 15.00" in output
    assert not list(Path().rglob("best_model.zip"))


def test_a_lucky_early_score_does_not_keep_the_best_model(monkeypatch):
    lucky = Evaluation(np.array([0.0, 0, 10, 10, 10]), np.ones(5))
    monkeypatch.setattr(Experiment, "periodic_evaluation", lambda *_: lucky)
    run = train(Config("cem", "Counter-v0", {"n_timesteps": 20, "n_envs": 1}), eval_freq=10, verbose=0).folder
    assert load_agent(run / "best_model.zip").model.num_timesteps == 20


def test_evaluation_does_not_favour_short_episodes():
    assert sorted(evaluate(Idle(), counters(1, 10), 5).scores) == [1, 1, 1, 10, 10]


def counters(*lengths):
    return DummyVecEnv([lambda length=length: Monitor(Counter(length)) for length in lengths])


def test_evaluation_cuts_endless_episodes():
    result = evaluate(Idle(), counters(-1, 6), 4, max_episode_steps=6)
    assert (result.scores.tolist(), result.n_cut) == ([6, 6, 6, 6], 2)


def test_atari_is_scored_on_whole_fresh_games_and_not_on_lives():
    values = {"n_envs": 2, "env_wrapper": ["EpisodicLifeEnv", "FireResetEnv"], "env_kwargs": {"obs_type": "ram"}}
    with Experiment(Config("cem", "ALE/Breakout-v5", values)) as experiment:
        experiment.build()
        first, again = experiment.evaluate(2), experiment.evaluate(2)
    assert first.lengths.tolist() == again.lengths.tolist()
    assert first.lengths.min() > 100  # A life lasts about 25 steps, and a game has five.


def test_evaluation_has_its_own_episodes_and_repeats_them():
    with Experiment(Config("ppo", "Pendulum-v1", {"n_envs": 4, "env_kwargs": {"max_episode_steps": 3}})) as experiment:
        experiment.build()
        first, again, other = (experiment.evaluate(4, seed, deterministic=False).scores for seed in (0, 0, 1))
        assert first.tolist() == again.tolist()
        assert not set(first) & set(other)
        with seeded_play(experiment.model, experiment.evaluation_env(4), experiment.seed):
            assert not np.isin(experiment.evaluation_env(4).reset(), experiment.env.reset()).any()
    assert not list(Path().iterdir())


def test_evaluation_adds_a_monitor_unless_rewards_are_normalised():
    with pytest.raises(ValueError, match="VecMonitor"):
        evaluate(Idle(), VecNormalize(DummyVecEnv([Counter])), 1, max_episode_steps=20)
    assert evaluate(Idle(), DummyVecEnv([Counter]), 1).mean == 5


class Doors(gym.Env):
    """One of three doors is shut at each step, and trying it is an error."""

    observation_space, action_space = gym.spaces.Box(0, 1, (1,)), gym.spaces.Discrete(3)

    def __init__(self, by_method: bool = False):
        if by_method:
            self.action_masks = lambda: np.arange(3) != self.shut

    def show(self):
        self.shut = self.np_random.integers(3)
        return np.zeros(1, np.float32), {} if hasattr(self, "action_masks") else {
            "action_mask": np.arange(3) != self.shut
        }

    def reset(self, seed=None, options=None):
        super().reset(seed=seed)
        return self.show()

    def step(self, action):
        assert action != self.shut
        observation, info = self.show()
        return observation, 1.0, False, False, info


gym.register("Doors-v0", Doors, max_episode_steps=4, disable_env_checker=True)


@pytest.mark.parametrize("by_method", [True, False])
@pytest.mark.parametrize("algo", ["cem", "reinforce", "ppo_mask"])
def test_no_command_plays_a_forbidden_move(cli, algo, by_method):
    if algo == "ppo_mask":
        pytest.importorskip("sb3_contrib")
    small = "n_steps:16 batch_size:32 n_epochs:1" * (algo == "ppo_mask")
    command = f"train --algo {algo} --env Doors-v0 -n 64 --eval-freq 32 --env-kwargs by_method:{by_method}"
    cli(f"{command} -params n_envs:2 {small}")
    assert "Score: 4.00 over 10" in cli("evaluate --episodes 10").out
    assert "Episode 10: score 4.00" in cli("enjoy --no-render --episodes 10").out
