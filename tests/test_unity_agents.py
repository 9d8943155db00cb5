"""The bookkeeping of agents, on scripted `mlagents_envs` envs."""

import itertools

import numpy as np
import pytest
from gymnasium import spaces
from mlagents_envs.base_env import ActionSpec, BaseEnv, BehaviorSpec, DecisionSteps, ObservationSpec, TerminalSteps
from stable_baselines3.common.evaluation import evaluate_policy

from sb3_arena import CEM, MADDPG
from sb3_arena.common.multi_agent import next_turn
from sb3_arena.envs import UnityVecEnv
from sb3_arena.envs.unity import UnityError
from sb3_arena.envs.unity.migration import upgrade_env_kwargs


def decide(agent_id, value=0.0, reward=0.0, team="A", group=0, group_reward=0.0):
    return {"ends": False, "interrupted": False, **locals()}


def end(*args, interrupted=False, **kwargs):
    return {**decide(*args, **kwargs), "ends": True, "interrupted": interrupted}


class Script(BaseEnv):
    """Gives the next message on each reset or step. Every value that an agent observes is its record's `value`."""

    def __init__(self, *messages, shapes=((1,),), actions=(1, ())):
        self.messages, self.shapes, self.actions = iter(messages), shapes, ActionSpec(*actions)
        self.specs, self.sent, self.closed = {}, [], False

    @property
    def behavior_specs(self):
        return self.specs

    def reset(self):
        self.step()

    def step(self):
        self.message = next(self.messages)
        sensors = [ObservationSpec(shape, (0,) * len(shape), 0, "") for shape in self.shapes]
        for record in self.message:
            self.specs.setdefault(record["team"], BehaviorSpec(sensors, self.actions))

    def get_steps(self, team):
        def columns(ends):
            records = [record for record in self.message if (record["team"], record["ends"]) == (team, ends)]
            column = {key: np.array([record[key] for record in records]) for key in decide(0)}
            observations = [np.multiply.outer(column["value"], np.ones(shape)).astype("f") for shape in self.shapes]
            rest = column["agent_id"].astype(int), column["group"], column["group_reward"].astype("f")
            return observations, column["reward"].astype("f"), column["interrupted"], *rest

        observations, rewards, _, ids, *groups = columns(False)
        return DecisionSteps(observations, rewards, ids, None, *groups), TerminalSteps(*columns(True))

    def set_actions(self, team, action):
        ids = self.get_steps(team)[0].agent_id.tolist()
        self.actions._validate_action(action, len(ids), team)
        self.sent.append(dict(zip(ids, np.hstack([action.continuous, action.discrete]).tolist(), strict=True)))

    def set_action_for_agent(self, *args):
        raise NotImplementedError

    def close(self):
        self.closed = True


def scripted(*args, **kwargs):
    """A script cannot start again, so there is no census."""
    return UnityVecEnv(*args, **{"census_steps": 0, **kwargs})


def started(*messages, **kwargs):
    env = scripted(Script(*messages), **kwargs)
    env.reset()
    return env


def step(env):
    return env.step(np.zeros((env.num_envs, *env.action_space.shape)))


def test_actions_and_observations_follow_ids_that_change_order():
    script = Script([decide(7, 70), decide(3, 30)], [decide(3, 31, 1), decide(7, 71, 2)], [decide(7), decide(3)])
    env = scripted(script)
    assert env.reset().tolist() == [[30], [70]]
    observations, rewards, dones, infos = env.step(np.array([[0.25], [0.75]]))
    assert (observations.tolist(), rewards.tolist(), dones.tolist()) == ([[31], [71]], [1, 2], [False, False])
    assert infos == [{}, {}]
    env.step(np.array([[0.25], [0.75]]))
    assert script.sent == [{3: [0.25], 7: [0.75]}] * 2
    env.close()
    assert script.closed


@pytest.mark.parametrize("interrupted", [False, True])
@pytest.mark.parametrize("apart", [False, True])
@pytest.mark.parametrize("next_id", [0, 5])
def test_an_ending_keeps_its_observation_and_reward(interrupted, apart, next_id):
    ending, decisions = [end(0, 9, 4, interrupted=interrupted)], [decide(1, 11, 1), decide(next_id, 20, 0.5)]
    middle = [[], ending, [], decisions] if apart else [ending + decisions]
    env = started([decide(0), decide(1)], *middle, [decide(1, 12, 1), decide(next_id, 21, 2)], decisions)
    observations, rewards, dones, infos = step(env)
    assert (observations.tolist(), rewards.tolist(), dones.tolist()) == ([[20], [11]], [4, 1], [True, False])
    assert infos[0].pop("episode").items() > {"r": 4, "l": 1}.items()
    assert infos == [{"terminal_observation": [9], "TimeLimit.truncated": interrupted}, {}]
    assert step(env)[1].tolist() == [2, 1]  # Without what the new episode earned before its first decision.
    assert step(env)[1].tolist() == [0.5, 1]


def test_an_episode_with_no_decision_is_left_out():
    env = started([decide(0)], [end(0, 1, 5)], [end(0, 2, 100)], [end(8, 2, 100), decide(0, 3)])
    observations, rewards, _, infos = step(env)
    assert (observations.item(), rewards.item(), infos[0]["terminal_observation"].item()) == (3, 5, 1)


def test_reset_forgets_the_episodes_in_play_and_takes_new_ids():
    first = [decide(0), decide(1)]
    env = started(
        first,
        [decide(0, 0, 1), decide(1, 0, 1)],
        [end(0), end(1)],
        [decide(3, 31, 9), decide(2, 21, 9)],
        [end(2, 0, 1), end(3, 0, 2), *first],
        agents_per_match=2,
    )
    step(env)
    assert env.reset().tolist() == [[[21], [31]]]
    (info,) = step(env)[3]
    assert (info["match_score"], info["episode"]["l"]) == (3, 1)


@pytest.mark.parametrize("seed", range(12))
def test_random_scenes_lose_and_repeat_nothing(seed):
    """Courts end at random, in messages of their own or not; agents come in any order and may get new ids."""
    rng = np.random.default_rng(seed)
    n_courts, n_steps, as_matches, teams = 4, 25, seed % 2, ["A?team=0", f"A?team={seed // 2 % 2}"]
    ids, next_id = np.arange(2 * n_courts).reshape(-1, 2), 2 * n_courts
    values, finals, rewards = rng.integers(99, size=(3, n_steps + 1, n_courts, 2))
    dones = rng.random((n_steps + 1, n_courts)) < 0.3
    dones[0] = False
    messages = []
    for t in range(n_steps + 1):
        endings = []
        for court in np.flatnonzero(dones[t]):
            endings += [end(ids[court, i], finals[t, court, i], rewards[t, court, i], teams[i]) for i in range(2)]
        if seed >= 4:
            for court in sorted(np.flatnonzero(dones[t]), key=lambda court: ids[court, 0]):
                ids[court], next_id = (next_id, next_id + 1), next_id + 2
        earned = rewards[t] * ~dones[t, :, None]
        decisions = [decide(ids[c, i], values[t, c, i], earned[c, i], teams[i]) for c, i in np.ndindex(n_courts, 2)]
        rng.shuffle(endings), rng.shuffle(decisions)
        cut = rng.integers(len(endings) + 1)
        messages += [endings[:cut], endings[cut:] + decisions]

    env = started(*messages, **({"agents_per_match": 2, "teams": False} if as_matches else {}))
    seats = np.ravel(env.agent_ids)
    assert not as_matches or seats.tolist() == list(range(8))
    for t in range(1, n_steps + 1):
        observations, env_rewards, env_dones, infos = step(env)
        assert observations.ravel().tolist() == values[t].ravel()[seats].tolist()
        paid = np.ravel([info["agent_rewards"] for info in infos]) if as_matches else env_rewards
        assert paid.tolist() == rewards[t].ravel()[seats].tolist()
        assert env_rewards.sum() == rewards[t].sum()
        ended = dones[t].repeat(2)[seats]
        assert env_dones.repeat(1 + as_matches).tolist() == ended.tolist()
        last_seen = [info["terminal_observation"] for info in infos if "terminal_observation" in info]
        assert np.ravel(last_seen).tolist() == finals[t].ravel()[seats][ended].tolist()


def test_matches_deal_out_teams_and_keep_groups_together():
    blue = [decide(i, team="S?team=0", group=group) for i, group in [(0, 1), (1, 3), (2, 1), (3, 3)]]
    red = [decide(i, team="S?team=1", group=group) for i, group in [(4, 2), (5, 4), (6, 2), (7, 4)]]
    assert started(red + blue, agents_per_match=4).agent_ids == [[0, 2, 4, 6], [1, 3, 5, 7]]
    assert started(red + blue, behavior_name="S?team=1").agent_ids == [[4], [6], [5], [7]]


@pytest.mark.parametrize(("rule", "score"), [(None, 14), ("max", 8), ("mean", 7)])
def test_a_match_follows_the_multi_agent_contract(rule, score):
    four = [decide(i, i) for i in range(4)]
    env = started(
        four,
        [decide(0, 0, 1), decide(1), decide(2), decide(3, 0, 2, group_reward=1)],
        [end(0, 50, 5, interrupted=True), end(3, 53, 5), *four],
        matches=[[3, 0], [1, 2]],
        match_score=rule,
        symmetry={"agents": [1, 0]},
    )
    assert (env.num_envs, env.get_attr("n_agents"), env.symmetry) == (2, [2, 2], {"agents": [1, 0]})
    assert (env.observation_space, env.action_space) == (spaces.Box(-np.inf, np.inf, (2, 1)), spaces.Box(-1, 1, (2, 1)))
    _, rewards, _, infos = step(env)
    assert (rewards.tolist(), infos[0]["agent_rewards"].tolist()) == ([4, 0], [3, 1])
    observations, _, dones, infos = step(env)
    assert (observations.ravel().tolist(), dones.tolist()) == ([3, 0, 1, 2], [True, False])
    assert infos[0]["terminal_observation"].tolist() == [[53], [50]]
    assert (infos[0]["match_score"], infos[0]["TimeLimit.truncated"]) == (score, True)


@pytest.mark.filterwarnings("error:.*Monitor", "ignore:.*nothing is learned")
def test_logs_and_evaluations_hold_the_match_score_with_no_monitor():
    def rallies():
        rally = [decide(0, 0, 1), decide(1, 0, 2)], [end(0, 0, 1), end(1, 0, 2), *TWO]
        return scripted(Script(TWO, *rally * 2), agents_per_match=2, match_score="max")

    model = MADDPG("MlpPolicy", rallies(), buffer_size=10).learn(4)
    assert [(episode["r"], episode["l"]) for episode in model.ep_info_buffer] == [(4, 2)] * 2
    assert evaluate_policy(model, rallies(), 2, return_episode_rewards=True) == ([4, 4], [2, 2])


def test_several_sensors_and_pictures():
    env = scripted(Script([decide(0, 1)], shapes=[(2,), (3, 4)]))
    assert env.reset().tolist() == [[1] * 14]
    for shape in (38, 39, 3), (3, 38, 39):
        env = scripted(Script([decide(0, 0.2)], [end(0, 1), decide(0)], shapes=[(2,), shape]))
        observation = env.reset()
        assert env.observation_space["picture_0"] == spaces.Box(0, 255, (3, 38, 39), np.uint8)
        assert (observation["picture_0"] == 51).all() and observation["vector"].shape == (1, 2)
        last_seen = step(env)[3][0]["terminal_observation"]
        assert last_seen in env.observation_space and (last_seen["picture_0"] == 255).all()
    with pytest.raises(UnityError, match="uint8_pictures=False"):
        scripted(Script([decide(0, 7)], shapes=[(8, 9, 3)])).reset()
    assert (scripted(Script([decide(0, 7)], shapes=[(8, 9, 3)]), uint8_pictures=False).reset() == 7).all()


@pytest.mark.parametrize(
    ("actuators", "match", "space", "action", "sent"),
    [
        ((0, (3,)), None, spaces.Discrete(3), [2], [2]),
        ((0, (3, 2)), None, spaces.MultiDiscrete([3, 2]), [[2, 1]], [2, 1]),
        ((1, (2, 2)), None, spaces.Box(-1, 1, (5,)), [[0.5, 0, 1, 0, -1]], [0.5, 1, 0]),
        ((0, (3,)), 1, spaces.MultiDiscrete([3]), [[2]], [2]),
        ((1, (2,)), 1, spaces.Box(-1, 1, (1, 3)), [[[0.5, 0, 0.1]]], [0.5, 1]),
    ],
)
def test_kinds_of_action(actuators, match, space, action, sent):
    script = Script([decide(0)], [decide(0)], actions=actuators)
    env = scripted(script, agents_per_match=match)
    env.reset()
    with pytest.raises((ValueError, FloatingPointError)):
        env.step(np.array(action) * (np.nan if isinstance(space, spaces.Box) else 2))
    with pytest.raises(ValueError, match="shape"):
        env.step(np.array([action]))
    env.step(np.array(action))
    assert (env.action_space, script.sent) == (space, [{0: sent}])


TWO, FOUR = [decide(0), decide(1)], [decide(i) for i in range(4)]


@pytest.mark.parametrize(
    ("messages", "kwargs", "complaint"),
    [
        ([TWO, [*TWO, decide(0)]], {}, "two decisions"),
        ([FOUR, [end(0), end(2), *FOUR]], {"agents_per_match": 2}, r"\[0, 2\] restarted.*\[0, 1\].*`matches`"),
        (
            [FOUR, [*map(end, range(4)), *map(decide, range(4, 8))]],
            {"matches": [[0, 2], [1, 3]]},
            "who belongs together",
        ),
        ([TWO, *[[]] * 100_000], {"timeout": 0.02}, "no decision in 0.02 s"),
    ],
)
def test_scenes_that_cannot_go_on(messages, kwargs, complaint):
    env = started(*messages, **kwargs)
    with pytest.raises(UnityError, match=complaint):
        step(env)
    with pytest.raises(UnityError, match="reset"):
        step(env)


def test_other_behaviours_run_on_in_between():
    env = started(
        [decide(5, team="Coach")], TWO, [decide(5, 0, 9, "Coach")], [decide(0, 1), decide(1, 2)], behavior_name="A"
    )
    observations, rewards, *_ = step(env)
    assert (observations.tolist(), rewards.tolist()) == ([[1], [2]], [0, 0])


@pytest.mark.parametrize(
    ("kwargs", "complaint"),
    [
        ({"behavior_name": "Strikr"}, "Did you mean 'Striker'"),
        ({"behavior_name": 3}, "behavior_name must be"),
        ({"additional_args": {"-level": 3}}, "additional_args must be a list"),
        ({"agents_per_match": 3}, "equal matches of 3"),
        ({"agents_per_match": 0}, "agents_per_match.* must be"),
        ({"matches": [[0, 1], [2, 9]]}, r"Their ids are .*\[0, 1, 2, 3\]"),
        ({"matches": [0, 1]}, "such as"),
        ({"matches": [[0], [1, 2]]}, "must have 1 agents"),
        ({"agents_per_match": 2, "teams": {"red": "Strikers"}}, "Did you mean 'Striker'"),
        ({"max_agents": {"Strikr": 9}}, "Did you mean 'Striker'"),
        ({"max_agents": 10**9}, "the limit is"),
        ({"census_steps": -1}, "census_steps must be"),
        ({"num_areas": 2}, "num_areas does not apply"),
        ({"agents_per_match": 2, "match_score": "best"}, "match_score"),
        ({"match_score": "max"}, "set agents_per_match"),
        ({"n_players": 2}, "n_players does not apply"),
        ({"n_players": 256}, "at most 64"),
        ({"time_scale": 5}, "time_scale does not apply"),
        ({"environment_parameters": {"mass": 1}}, "your own EnvironmentParametersChannel"),
        ({"environment_parameters": {"mass": "heavy"}}, "mass must be"),
    ],
)
def test_bad_arguments_leave_the_users_env_open(kwargs, complaint):
    script = Script(*[[decide(i, team="Striker?team=0") for i in range(4)]] * 101)
    with pytest.raises(ValueError, match=complaint):
        scripted(script, **kwargs)
    assert not script.closed


def test_cem_takes_an_open_env():
    messages = itertools.cycle([[decide(1), decide(2)], [end(1, reward=1), end(2, reward=1), decide(1), decide(2)]])
    script = Script()
    script.messages = messages
    model = CEM("MlpPolicy", scripted(script), pop_size=4, seed=0).learn(40).learn(40)
    assert model._n_updates > 0 and {episode["r"] for episode in model.ep_info_buffer} == {1}


class Looping(Script):
    """Starts its messages again at each reset, as a scene would."""

    def __init__(self, *messages, **kwargs):
        super().__init__(**kwargs)
        self.loop = messages

    def reset(self):
        self.messages = itertools.cycle(self.loop)
        self.step()


def turn(info):
    return ["acts" if acts else "out" if out else "-" for acts, out in zip(*flags(info), strict=True)]


def flags(info):
    return info["agents_acting"], info["agents_out"]


def test_the_dead_are_out_until_their_group_starts_again_with_new_ids():
    def area(group, *ids, how=decide, **kwargs):
        return [how(i, i + 1, group=group, **kwargs) for i in ids]

    env = started(
        area(1, 0, 3) + area(2, 1, 2),
        area(1, 3, how=end, reward=-1) + area(2, 1, how=end) + area(1, 0) + area(2, 2),
        area(2, 2, how=end, group_reward=5, interrupted=True) + area(1, 0) + area(2, 2, 4),
        area(1, 0, how=end) + area(1, 5, 0) + area(2, 2, 4),
        agents_per_match="auto",
    )
    observations, _, dones, infos = step(env)
    assert (observations[..., 0].tolist(), dones.tolist()) == ([[1, 0], [0, 3]], [False, False])
    assert [turn(info) for info in infos] == [["acts", "out"], ["out", "acts"]]
    assert infos[0]["agent_rewards"].tolist() == [0, -1]
    observations, _, dones, (_, info) = step(env)
    assert (observations[..., 0].tolist(), dones.tolist()) == ([[1, 0], [5, 3]], [False, True])
    assert (turn(info), turn(env.reset_infos[1])) == (["out", "acts"], ["acts", "acts"])
    assert info["terminal_observation"].tolist() == [[0], [3]] and info["TimeLimit.truncated"]
    assert info["agent_scores"] == {"A_0": 0, "A_1": 5}
    _, _, dones, (info, _) = step(env)
    assert (dones.tolist(), info["TimeLimit.truncated"], info["match_score"]) == ([True, False], False, -1)
    assert (env.agent_ids, env.reset_infos[0]) == ([[0, 5], [4, 2]], {})


def test_new_groups_get_matches_of_their_own():
    first = [decide(i, group=1 + i // 2) for i in range(4)]
    later = [decide(4, group=3), decide(5, group=4), decide(6, group=4)]
    env = started(first, [*map(end, range(4)), *later], agents_per_match=2)
    step(env)
    assert env.agent_ids == [[4, 1], [5, 6]]


def test_the_census_finds_rivals_who_take_turns():
    white, black = {"team": "Chess?team=0"}, {"team": "Chess?team=1"}
    mate = [end(0, 0, 1, **white), end(1, 0, -1, **black)]
    script = Looping([decide(0, 1, **white)], [decide(1, 2, **black)], [decide(0, 3, 0.5, **white)], mate)
    env = UnityVecEnv(script, agents_per_match="auto")
    assert env.roster.teams == {"team_0": (0,), "team_1": (1,)}
    assert (env.reset().ravel().tolist(), turn(env.reset_infos[0])) == ([1, 0], ["acts", "-"])
    steps = [env.step(np.array([[[0.25], [0.75]]])) for _ in range(3)]
    assert script.sent[-3:] == [{0: [0.25]}, {1: [0.75]}, {0: [0.25]}]
    assert [observations.ravel().tolist() for observations, *_ in steps] == [[0, 2], [3, 0], [1, 0]]
    assert [dones.item() for _, _, dones, _ in steps] == [False, False, True]
    (info,) = steps[-1][3]
    assert (info["match_score"], info["team_scores"]) == (1.5, {"team_0": 1.5, "team_1": -1})


def test_a_single_agent_that_waits_is_absent_and_keeps_its_observation():
    env = started(
        [decide(0, 1), decide(1, 2)], [decide(0, 3, 1)], [end(1, 9, 7), decide(0, 4)], [decide(0), decide(1, 5, 8)]
    )
    steps = [step(env) for _ in range(3)]
    assert [observations[1].item() for observations, *_ in steps] == [2, 0, 5]
    assert [rewards[1] for _, rewards, _, _ in steps] == [0, 7, 0]
    assert [[info["is_absent"] for info in infos] for *_, infos in steps] == [[0, 0], [0, 1], [0, 1]]


def test_agents_that_join_take_spare_seats_or_stay_idle():
    messages = [decide(0)], [decide(0), decide(1, 5)], [end(0), decide(1, 6)], [decide(1)]
    env = started(*messages, max_agents=2)
    assert env.agent_ids == [[0], [-1]] and step(env)[0].tolist() == [[0], [5]]
    env = started([decide(0)], [end(0), decide(1)], [end(1), decide(2)], max_agents=2)
    assert [step(env)[2].tolist() for _ in range(2)] == [[True, False], [False, True]]  # The envs take turns.

    script = Script(*messages)
    env = scripted(script)
    env.reset()
    with pytest.warns(UserWarning, match="max_agents"):
        step(env)
    assert env.step(np.ones((1, 1)))[0].tolist() == [[6]]
    env.step(np.ones((1, 1)))
    assert script.sent[1:] == [{0: [1], 1: [0]}, {1: [1]}]


@pytest.mark.parametrize(("group", "ends"), [(0, [False, True]), (1, [False, False])])
def test_agents_that_restart_one_by_one(group, ends):
    """Only a group has a way to say that its match is over."""
    both = [decide(0, 1, group=group), decide(1, 2, group=group)]
    env = started(both, [end(0, 8), *both], [end(1, 9), *both], agents_per_match=2)
    steps = [step(env) for _ in range(2)]
    assert [dones.item() for _, _, dones, _ in steps] == ends
    if not group:
        (info,) = steps[1][3]
        assert info["terminal_observation"].tolist() == [[1], [9]] and turn(info) == ["acts", "out"]


def test_a_run_of_an_earlier_format_keeps_its_spaces_and_its_score():
    teams = [decide(0, 1, team="A?team=0"), decide(1, 1, team="A?team=1")]
    ending = [end(0, 0, 1, "A?team=0"), end(1, 0, 2, "A?team=1")]
    script = Script(teams, ending + teams, shapes=[(2,), (3, 8, 9)], actions=(0, (3,)))
    env = scripted(script, **upgrade_env_kwargs({"agents_per_match": 2}))
    assert env.action_space == spaces.Box(-1, 1, (2, 3))
    assert env.observation_space["picture_0"] == spaces.Box(0, 255, (2, 3, 8, 9), np.uint8)
    assert {key: part[0] for key, part in env.reset().items()} in env.observation_space
    (info,) = env.step(np.array([[[0, 0, 1], [0, 1, 0]]]))[3]
    assert (script.sent, info["match_score"]) == ([{0: [2]}, {1: [1]}], 3)


class Brawls(Script):
    """Three arenas of two teams, whose agents die, come back with new ids and decide at random times.

    An agent sees 10 * its arena + its team, earns 1 for each decision, and must answer with what it saw.
    """

    def __init__(self, seed):
        super().__init__()
        self.rng, self.next_id = np.random.default_rng(seed), itertools.count()
        self.ids = {(arena, seat): next(self.next_id) for seat in range(4) for arena in range(3)}
        self.unpaid, self.n_paid, self.n_matches = set(), 0, 0

    def record(self, how, arena, seat):
        is_paid, team = (arena, seat) in self.unpaid, seat // 2
        self.n_paid += is_paid
        self.unpaid.discard((arena, seat))
        return how(self.ids[arena, seat], 10 * arena + team + 1, is_paid, f"A?team={team}", 1 + 2 * arena + team)

    def reset(self):
        self.messages = itertools.chain([[self.record(decide, *key) for key in self.ids]], iter(self.tick, None))
        self.unpaid = set(self.ids)
        self.step()

    def tick(self):
        records = []
        for arena in range(3):
            living = [key for key in self.ids if key[0] == arena]
            if self.rng.random() < 0.2 or len(living) == 1:
                self.n_matches += bool(self.unpaid.intersection(living))
                records += [self.record(end, *key) for key in living]
                self.ids = {(arena, seat): next(self.next_id) for seat in range(4)} | self.ids
            elif self.rng.random() < 0.3 and self.unpaid.issuperset(living):
                victim = living[self.rng.integers(len(living))]
                records.append(self.record(end, *victim))
                del self.ids[victim]
        asking = [key for key in self.ids if self.rng.random() < 0.6]
        records += [self.record(decide, *key) for key in asking]
        self.unpaid.update(asking)
        self.rng.shuffle(records)
        return records

    def set_actions(self, team, action):
        np.testing.assert_array_equal(action.continuous, self.get_steps(team)[0].obs[0])


@pytest.mark.parametrize("seed", range(6))
def test_random_brawls_keep_each_agent_in_its_team_and_lose_no_reward(seed):
    scene = Brawls(seed)
    env = scripted(scene, agents_per_match="auto")
    observations, total, n_matches = env.reset(), 0, 0
    for _ in range(150):
        observations, rewards, dones, infos = env.step(observations)
        acting = next_turn(env, env.roster, infos, dones).acting
        assert observations[..., 0].tolist() == (acting * np.add.outer([0, 10, 20], [1, 1, 2, 2])).tolist()
        total, n_matches = total + rewards.sum(), n_matches + dones.sum()
    assert (total, n_matches) == (scene.n_paid, scene.n_matches)
