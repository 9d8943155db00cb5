"""Players, the scores of teams and agents, and judging a model against fixed opponents."""

import json
from pathlib import Path
from types import SimpleNamespace

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces
from stable_baselines3 import A2C
from stable_baselines3.common.logger import configure
from stable_baselines3.common.vec_env import VecNormalize

from sb3_arena import REINFORCE, make_vec_env
from sb3_arena.common.roster import Roster
from sb3_arena.envs import AgentsAsSlots, PettingZooEnv
from sb3_arena.envs.players import as_player, merge_actions
from sb3_arena.zoo import Config, Evaluation, evaluate, load_agent, train
from sb3_arena.zoo.runs.monitor_file import read_monitor_file
from sb3_arena.zoo.runs.opponents import judge
from tests.toy_games import Raid

pytest_plugins = ["tests.zoo_helpers"]
RAID = "pettingzoo:tests.toy_games"
SHARED = {"n_timesteps": 120, "n_envs": 2}
COLUMNS = ["team/red", "team/blue", "agent/red_0", "agent/red_1", "agent/blue_0"]


@pytest.fixture(autouse=True)
def few_random_matches(monkeypatch):
    monkeypatch.setattr("sb3_arena.zoo.runs.opponents._RANDOM_STEPS", 240)


class Fixed:
    """A model that always takes one action."""

    policy = None

    def __init__(self, observation_space, action_space, action):
        self.observation_space, self.action_space, self.action = observation_space, action_space, action

    def predict(self, observations, state=None, episode_start=None, deterministic=False):
        self.seen = observations
        return np.array([self.action] * len(observations)), None


def whole_match(*action):
    env = PettingZooEnv(Raid())
    return Fixed(env.observation_space, env.action_space, action)


def test_random_play_is_even_over_the_legal_moves_and_within_bounds():
    rng, acting = np.random.default_rng(0), np.ones((600, 3), bool)
    roster, masks = PettingZooEnv(Raid()).roster, np.tile([0, 1, 1, 1, 1, 1, 0, 1, 1], (600, 1)) > 0
    actions = as_player("random", roster, rng).act(np.zeros((600, 15)), masks, acting)
    assert [set(column) for column in actions.T.tolist()] == [{1, 2}, {0, 1}, {0}, {0, 1}]
    assert actions.mean(0) == pytest.approx([1.5, 0.5, 0, 0.5], abs=0.07)
    roster = PettingZooEnv(Raid(spaces.Box(np.float32([2, 0]), np.float32([4, np.inf])))).roster
    actions = as_player("random", roster, rng).act(np.zeros((600, 15)), masks, acting)
    assert all(action in roster.action_space for action in actions)
    assert actions[:, -2].mean() == pytest.approx(3, abs=0.1)


def test_a_function_gets_each_acting_agents_own_observation():
    env, seen = PettingZooEnv(Raid()), {}
    observation, info = env.reset()

    def function(observation, agent, action_mask):
        seen[agent] = observation, action_mask.tolist()
        return len(action_mask) - 1

    player = as_player(function, env.roster, np.random.default_rng())
    assert player.act(observation[None], info["action_mask"][None], info["agents_acting"][None]).tolist() == [
        [2, 0, 0, 1]
    ]
    assert seen.keys() == {"red_0", "blue_0"}
    assert (seen["blue_0"], seen["red_0"][0]["action_mask"].tolist()) == ((0, [True, True]), [0, 1, 1])
    with pytest.raises(ValueError, match="A player is"):
        as_player("best", env.roster, np.random.default_rng())


@pytest.mark.parametrize("action", [None, "left", 0.5, np.nan, 2, [0, 1]])
def test_a_function_that_returns_no_action_is_refused(action):
    with pytest.raises(ValueError, match=r"Discrete\(2\)"):
        evaluate(whole_match(2, 1, 1, 1), RAID, 1, team="red", opponent=lambda observation: action)


def test_numbers_in_the_agents_own_infos_are_metrics():
    class Told(Raid):
        def step(self, actions):
            told = {"red_0": {"gap": 10}, "red_1": {"gap": 1, "mood": "calm"}, "blue_0": {"gap": np.int8(4)}}
            *results, infos = super().step(actions)
            return *results, {agent: told[agent] for agent in infos}

    env, model = make_vec_env(Told, monitor_kwargs={"info_keywords": ["gap"]}), whole_match(2, 1, 1, 1)
    means = evaluate(model, env, 1, team="red", metrics="blue_0/gap").means()
    assert (means["gap"], means["blue_0/gap"]) == (5, 4)  # red_0 counts, though it died.


def test_a_model_in_an_agents_own_spaces_is_asked_once_for_all_moves():
    own = spaces.Box(0, 99, (1, 2)), spaces.Discrete(3, start=5)
    roster, model = Roster.of(["player_1", "player_2"], [own[0]] * 2, [own[1]] * 2), Fixed(*own, 7)
    acting = np.array([[True, False], [False, True], [True, False]])
    actions = as_player(model, roster, np.random.default_rng()).act(np.arange(12.0).reshape(3, 2, 2), None, acting)
    assert model.seen.tolist() == [[[0, 1]], [[8, 9]], [[6, 7]]]
    assert actions.tolist() == [[2, 0], [0, 2], [2, 0]]
    assert merge_actions(roster, np.ones((3, 2), int), actions, acting).tolist() == [[2, 1], [1, 2], [2, 1]]


@pytest.mark.parametrize("algorithm", [A2C, REINFORCE])
def test_a_shared_policy_samples_from_the_players_generator_alone(algorithm):
    model, roster = algorithm("MlpPolicy", AgentsAsSlots(RAID)), PettingZooEnv(Raid()).roster
    players = [as_player(model.policy, roster, np.random.default_rng(seed)) for seed in (0, 0, 1)]
    first, same, other = (each.act(np.zeros((30, 15), np.float32), None, np.ones((30, 3), bool)) for each in players)
    assert first.tolist() == same.tolist() != other.tolist()


def test_a_team_gets_its_own_points_and_the_opponent_moves_the_rest():
    best = whole_match(2, 1, 1, 1)  # red_0 acts 3 times, red_1 5 times and blue_0 6 times.
    result = evaluate(best, RAID, 3, team="red", opponent=lambda observation: int(observation < 2))
    assert result.scores.tolist() == [8, 8, 8]
    assert result.means() == dict(zip(COLUMNS, [8, 2, 3, 5, 2], strict=True))
    result = evaluate(best, Raid(), 1, team="blue", opponent=whole_match(1, 0, 1, 0))
    assert (result.mean, result.means("team/")) == (6, {"red": 5, "blue": 6})
    assert evaluate(best, RAID, 1, team="blue", opponent="self").means("team/") == {"red": 8, "blue": 6}
    assert evaluate(best, RAID, 1, max_episode_steps=2, team="red").mean == 3

    blue_only = Fixed(spaces.Discrete(9), spaces.Discrete(2), 1)
    assert evaluate(blue_only, RAID, 1, team="blue").mean == 6
    with pytest.raises(ValueError, match="'red_0' has Dict"):
        evaluate(blue_only, RAID, 1, team="red")


def test_one_sides_gain_does_not_hide_anothers_failure():
    random = Evaluation(np.zeros(2), np.ones(2), metrics={"team/a_": np.array([-1, 3]), "team/b_": np.array([5, 5])})
    roster = SimpleNamespace(teams={"a_": (), "b_": ()})

    def judged(a, b):
        scores = {"a_": np.array([a, a]), "b_": np.array([b, b])}
        return judge(lambda team: Evaluation(scores[team], np.ones(2)), ["a_", "b_"], roster, random).mean

    assert (judged(4, 9), judged(1001, 4), judged(-1, 1000)) == (1.5, -1, -1)

    # The first has the higher sum, 8 against 7, and is the worse model.
    lopsided, even = (evaluate(whole_match(*action), RAID, 2) for action in [(2, 1, 1, 0), (1, 1, 1, 1)])
    assert lopsided.means("team/") == {"red": 8, "blue": 0}
    assert lopsided.mean < -2 < 0 < even.mean
    assert even.sides["blue"].random_scores.mean() == pytest.approx(3, abs=0.6)


@pytest.mark.parametrize("algo", ["a2c", "reinforce"])
def test_a_run_tells_every_score_and_judges_by_the_weakest_side(cli, algo):
    out = cli(
        f"train --algo {algo} --env {RAID} -n 1500 --verbose 2 --log-interval 1 --eval-episodes 4 --eval-freq 750 "
        "--seed 0 -params n_envs:2"
    ).out
    assert all(text in out for text in ("| team/", "| agent/", "|    red_1", "|    team/blue", "As blue: "))
    with load_agent(run := next(Path("logs").glob("*/*"))) as agent:
        final = agent.evaluate(4)
    columns = read_monitor_file(run / "0.monitor.csv")[1]
    red, blue, red_0, red_1, blue_0 = (columns[name].astype(float) for name in COLUMNS)
    assert (red == red_0 + red_1).all() and (red == columns["r"]).all() and (blue == blue_0).all() and blue.any()

    report = json.loads(cli("evaluate --episodes 4 --json").out)
    assert report["mean"] == final.mean == min(side["lead"] for side in report["sides"].values())
    assert (report["opponent"], list(report["team_scores"])) == ("random", ["red", "blue"])
    own = json.loads(cli(f"evaluate --episodes 4 --json --team blue --opponent {run}").out)
    assert own["mean"] == own["agent_scores"]["blue_0"] == report["team_scores"]["blue"]
    assert own["team_scores"]["red"] == report["team_scores"]["red"]
    assert "Episode 1: red " in cli("enjoy --no-render --team blue").out
    assert "Did you mean 'blue'" in cli("evaluate --team blu", 1).err
    assert "not random, self" in cli("evaluate --opponent rando", 1).err
    assert "no rival teams" in cli("evaluate --pretrained --env CartPole-v1 --team blue", 1).err


def test_a_model_from_python_logs_each_teams_and_agents_score(tmp_path):
    model = REINFORCE("MlpPolicy", AgentsAsSlots(RAID), n_episodes=3, seed=0)
    model.set_logger(configure(str(tmp_path), ["json"]))
    model.learn(90).dump_logs()
    logged = json.loads((tmp_path / "progress.json").read_text().splitlines()[-1])
    assert logged["team/red"] == pytest.approx(logged["agent/red_0"] + logged["agent/red_1"])
    for key in COLUMNS:
        assert 0 < logged[key] == pytest.approx(np.mean([episode[key] for episode in model.ep_info_buffer]))


@pytest.mark.usefixtures("in_empty_folder")
def test_an_opponent_keeps_its_normalisation():
    result = train(Config("a2c", RAID, {**SHARED, "normalize": True}), seed=0, eval_freq=-1, verbose=0)
    agent, roster = load_agent(result.folder), PettingZooEnv(Raid()).roster
    wrapper, observations = result.model.get_vec_normalize_env(), np.arange(15, dtype=np.float32)[None]
    assert isinstance(wrapper, VecNormalize)
    seen = []
    agent.model.predict = lambda rows, **_: (seen.append(rows), (np.zeros((3, 2), int), None))[1]
    player = agent.as_player(roster, np.random.default_rng(), True)
    player.act(observations, None, np.ones((1, 3), bool))
    assert seen[0] == pytest.approx(wrapper.normalize_obs(player.view.observations(observations)[0]), abs=1e-4)


class Pair(gym.Env):
    """Two agents that are paid 1 and 3 on each of two steps, by an env that keeps no totals."""

    n_agents = 2
    observation_space = action_space = spaces.Box(-1, 1, (2, 1))

    def reset(self, seed=None, options=None):
        self.steps = 0
        return np.zeros((2, 1), np.float32), {}

    def step(self, action):
        self.steps += 1
        return np.zeros((2, 1), np.float32), 4.0, self.steps == 2, False, {"agent_rewards": [1.0, 3.0]}


def test_the_monitor_sums_the_agents_rewards_where_the_env_does_not():
    model = Fixed(Pair.observation_space, Pair.action_space, [[0], [0]])
    result = evaluate(model, make_vec_env(Pair, 2), 5)
    assert (result.mean, result.means()) == (8, {"team/agent": 8, "agent/agent_0": 2, "agent/agent_1": 6})
