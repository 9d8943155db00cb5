"""The games of the stand-in player.

Those named after Unity's examples report as those do: who is in which team and group, who is switched off and when
each asks for a decision. Their rules are small puzzles, learned in a few thousand steps.
"""

import itertools
from typing import NamedTuple

import numpy as np


class Record(NamedTuple):
    """An agent's request for a decision or, if `done`, the end of its episode. Pictures have their channels last."""

    behavior: str
    agent: int
    sensors: list
    reward: float = 0.0
    done: bool = False
    timed_out: bool = False
    group: int = 0
    group_reward: float = 0.0
    forbidden: tuple = ()
    switched_off: bool = False  # Unity gives it a new id when it comes back.


class Game:
    """`reset()` and `step(actions by agent)` each give the records up to the next decisions."""

    actuators = None  # The number of continuous actions, and the branches.
    parameters = ()  # API-4 announces them.

    def __init__(self, settings, rng):
        self.settings, self.rng, self.n = settings, rng, settings.size


def one_hot(index, size):
    return np.eye(size)[index]


class Tennis(Game):
    """The Udacity game. As there, only a fault serves again: a reset or a timeout leaves the ball where it is."""

    actuators = 2, ()

    def __init__(self, settings, rng):
        from sb3_arena.envs.tennis import physics

        self.physics, self.rng, self.n = physics, rng, settings.size
        self.teams = ["TennisBrain"] * 2 if settings.protocol == "API-4" else ["Tennis?team=0", "Tennis?team=1"]
        self.bodies = physics.serve(rng, self.n)
        self.last_hits = np.full(self.n, physics.NOBODY, np.int8)
        self.frames = np.zeros((self.n, 2, 24), np.float32)
        self.steps = np.zeros(self.n, int)

    def restart(self, courts, faults):
        served = self.physics.serve(self.rng, len(courts))
        served[~faults, 2] = self.bodies[courts[~faults], 2]
        frames = np.zeros((len(courts), 2, 24), np.float32)
        self.physics.observe(served, frames)
        self.bodies[courts], self.frames[courts], self.steps[courts] = served, frames, 0
        self.last_hits[courts[faults]] = self.physics.NOBODY

    def records(self, courts, rewards, done=False, timed_out=None):
        return [
            Record(team, 2 * court + seat, [self.frames[court, seat].copy()], rewards[court, seat], done, done and late)
            for court, late in zip(courts, itertools.repeat(False) if timed_out is None else timed_out, strict=False)
            for seat, team in enumerate(self.teams)
        ]

    def reset(self):
        self.restart(np.arange(self.n), np.zeros(self.n, bool))
        return self.records(range(self.n), np.zeros((self.n, 2)))

    def step(self, actions):
        actions = np.array([actions[agent] for agent in range(2 * self.n)], np.float32).reshape(self.n, 2, 2)
        rewards, faults = self.physics.step(self.bodies, self.last_hits, actions)
        self.physics.observe(self.bodies, self.frames)
        self.steps += 1
        over = np.flatnonzero(faults | (self.steps >= self.physics.MAX_STEPS))
        endings = self.records(over.tolist(), rewards, True, (~faults[over]).tolist())
        if len(over):
            self.restart(over, faults[over])
            rewards[over] = 0
        return endings + self.records(range(self.n), rewards)


class Echo(Game):
    """Agent `i` sees (i, its step, a random number, its last action) and earns i + 1 a step for i + 2 steps.

    Odd agents time out, and agent 1 may not choose the first option. As a Walker does when more of its limbs land, an
    agent gets -1 between an ending and its next decision. A bystander sees its last action.
    """

    parameters = ("gravity",)

    def __init__(self, settings, rng):
        super().__init__(settings, rng)
        self.actuators = settings.n_continuous, tuple(settings.branches)
        self.idle = [0] * (settings.n_continuous + len(settings.branches))
        self.team = "" if settings.protocol == "API-4" else "?team=0"

    def record(self, agent, action=None, *outcome):
        vector = np.array([agent, self.steps[agent], self.rng.random(), *(action or self.idle)])
        sensors = [picture_of(vector) / 255] * bool(self.settings.camera) + [vector]
        return Record(f"Echo{self.team}", agent, sensors, *outcome, forbidden=self.mask(agent == 1))

    def mask(self, forbids_first):
        n_options = sum(self.settings.branches) * (self.settings.protocol != "API-4")
        return tuple(np.arange(n_options) == 0) if forbids_first else ()

    def bystanders(self, actions):
        seen = [np.array(actions.get(self.n, self.idle), float)]
        return [Record(f"Bystander{self.team}", self.n, seen, forbidden=self.mask(True))] * self.settings.bystander

    def reset(self):
        self.steps = [0] * self.n
        return [self.record(agent) for agent in range(self.n)] + self.bystanders({})

    def step(self, actions):
        records = self.bystanders(actions)
        for agent in range(self.n):
            self.steps[agent] += 1
            done = self.steps[agent] == agent + 2
            records.append(self.record(agent, actions[agent], agent + 1.0, done, done and agent % 2 == 1))
            if done:
                self.steps[agent] = 0
                records.append(self.record(agent, None, -1.0))
        return records


def picture_of(vector):
    """(36, 40, 3) bytes, in which the order of the axes shows."""
    picture = np.zeros((36, 40, 3), np.uint8)
    picture[:16, 16:32] = 30 * (vector[0] + 1), 30 * vector[1], 255
    return picture


class Solo(Game):
    """Agents that each play alone. At each decision one sees a new cue, and is paid for its answer."""

    n_steps = 5

    def reset(self):
        self.steps, self.cues = [0] * self.n, [None] * self.n
        return [self.ask(agent) for agent in range(self.n)]

    def ask(self, agent, reward=0.0):
        self.cues[agent] = self.new_cue(agent)
        return self.record(agent)._replace(reward=reward)

    def step(self, actions):
        records = []
        for agent, action in sorted(actions.items()):
            reward, is_over = self.judge(self.cues[agent], action)
            self.steps[agent] += 1
            if is_over or self.steps[agent] == self.n_steps:
                records.append(self.record(agent)._replace(reward=reward, done=True, timed_out=not is_over))
                self.steps[agent], reward = 0, 0.0
            records.append(self.ask(agent, reward))
        return records


class Banana(Solo):
    """Udacity's spaces. The most is 20."""

    actuators, n_steps = (0, (4,)), 20

    def new_cue(self, agent):
        return self.rng.integers(4)

    def record(self, agent):
        return Record("BananaBrain", agent, [one_hot(self.cues[agent], 37)])

    def judge(self, cue, action):
        return float(action[0] == cue), False


class Reacher(Solo):
    """Udacity's spaces. The most is 40."""

    actuators, n_steps, parameters = (4, ()), 20, ("goal_size", "goal_speed")

    def new_cue(self, agent):
        return self.rng.uniform(-0.5, 0.5, 4)

    def record(self, agent):
        return Record("ReacherBrain", agent, [np.pad(self.cues[agent], (0, 29))])

    def judge(self, cue, action):
        return 2 - 2 * np.abs(cue - action).mean(), False


class Ball(Solo):
    """3DBall's spaces. The ball falls off a platform that is tilted wrongly. The most is 2."""

    actuators, n_steps = (2, ()), 20

    def new_cue(self, agent):
        return self.rng.uniform(-0.5, 0.5, 2)

    def record(self, agent):
        return Record("3DBall?team=0", agent, [np.pad(self.cues[agent], (0, 6))])

    def judge(self, cue, action):
        return (-1.0, True) if np.abs(cue - action).max() > 0.7 else (0.1, False)


class Hybrid(Solo):
    """Two sensors, both kinds of action, and a mask on one of the wrong options. The most is 10."""

    actuators = 1, (3, 2)

    def new_cue(self, agent):
        return self.rng.uniform(-0.5, 0.5), self.rng.integers(3)

    def record(self, agent):
        target, best = self.cues[agent]
        forbidden = tuple(np.arange(5) == (best + 1) % 3)
        return Record("Hybrid?team=0", agent, [np.array([target]), one_hot(best, 3)], forbidden=forbidden)

    def judge(self, cue, action):
        return 1 - abs(cue[0] - action[0]) + (action[1] == cue[1]), False


class PushBlockCollab(Solo):
    """A grid sensor of 20 by 20 beside a vector."""

    actuators = 0, (7,)

    def new_cue(self, agent):
        return self.rng.integers(7)

    def record(self, agent):
        grid = np.zeros((20, 20, 6))
        grid[self.cues[agent], 3, 4] = 1
        return Record("PushBlockCollab?team=0", agent, [grid, np.ones(1)])

    def judge(self, cue, action):
        return float(action[0] == cue), False


class WallJump(Solo):
    """Each episode brings a wall, and with it a behaviour. Go forward, and jump if it is big."""

    actuators, n_steps = (0, (3, 3, 3, 2)), 2

    def new_cue(self, agent):
        return self.cues[agent] if self.steps[agent] else self.rng.integers(2)

    def record(self, agent):
        name = ("SmallWallJump", "BigWallJump")[self.cues[agent]]
        return Record(f"{name}?team=0", agent, [one_hot(self.cues[agent], 6), np.array([self.steps[agent]])])

    def judge(self, cue, action):
        is_across = action[0] == 1 and action[3] == cue
        return float(is_across), is_across


class Match3(Solo):
    """A board asks for a move once its pieces have settled, and 3 of its 12 moves are valid. The most is 5."""

    actuators = 0, (12,)

    def new_cue(self, agent):
        return self.rng.permutation(12)[:3]

    def record(self, agent):
        moves = self.cues[agent]
        valid = one_hot(moves, 12).sum(0)
        cells, special = np.stack([valid, 1 - valid], 1).reshape(3, 4, 2), one_hot(moves[0], 12).reshape(3, 4, 1)
        return Record("Match3VisualObs?team=0", agent, [cells, special, np.zeros(0)], forbidden=tuple(valid == 0))

    def judge(self, cue, action):
        return 1.0 if action[0] == cue[0] else 0.1, False

    def reset(self):
        self.settling = super().reset()
        return self.settled()

    def step(self, actions):
        records = super().step(actions)
        self.settling += [record for record in records if not record.done]
        return [record for record in records if record.done] + self.settled()

    def settled(self):
        is_ready = self.rng.random(len(self.settling)) < 0.7
        is_ready[0] = True
        ready = list(itertools.compress(self.settling, is_ready))
        self.settling = list(itertools.compress(self.settling, ~is_ready))
        return ready


class DungeonEscape(Game):
    """Three agents in each area. One must give its life to kill the dragon (1) before another can leave (2).

    Lava (3) kills too. Only the group is paid, so the dead get nothing. The most is 2: two escape.
    """

    actuators = 0, (7,)

    def __init__(self, settings, rng):
        super().__init__(settings, rng)
        self.alive, self.has_key, self.steps = np.ones((self.n, 3), bool), np.zeros(self.n), np.zeros(self.n, int)

    def records(self, area, seats, **outcome):
        sensors = [np.append(self.alive[area], self.steps[area] / 4), np.array([self.has_key[area]])]
        return [Record("DungeonEscape?team=0", 3 * area + seat, sensors, group=area + 1, **outcome) for seat in seats]

    def living(self, area):
        return np.flatnonzero(self.alive[area]).tolist()

    def reset(self):
        """As in Unity's scene, a reset from Python brings nobody back to life."""
        return [record for area in range(self.n) for record in self.records(area, self.living(area))]

    def step(self, actions):
        records = []
        for area in range(self.n):
            self.steps[area] += 1
            choices = {seat: actions[3 * area + seat][0] for seat in self.living(area)}
            escapes = bool(self.has_key[area] and 2 in choices.values())
            for seat, choice in choices.items():
                if not escapes and (choice == 3 or (choice == 1 and not self.has_key[area])):
                    self.has_key[area] = max(self.has_key[area], choice == 1)
                    self.alive[area, seat] = False
                    records += self.records(area, [seat], done=True, switched_off=True)
            if escapes or self.steps[area] == 4 or not self.living(area):
                records += self.records(area, self.living(area), done=True, timed_out=not escapes, group_reward=escapes)
                self.alive[area], self.has_key[area], self.steps[area] = True, 0, 0
            records += self.records(area, self.living(area))
        return records


class SoccerTwos(Game):
    """The ball is in one of three lanes, and moves away from the side that has more strength there. A goal is +-1."""

    actuators = 0, (3, 3, 3)
    #: Each agent of a field: its behaviour, its team, its strength and the size of its rays.
    players = (("SoccerTwos", 0, 1, 6),) * 2 + (("SoccerTwos", 1, 1, 6),) * 2

    def records(self, field, winner=0, **outcome):
        records = []
        for seat, (name, team, _, n_rays) in enumerate(self.players):
            sign, agent = 1 - 2 * team, field * len(self.players) + seat
            sensors = [one_hot(self.lanes[field], n_rays), np.array([sign * self.balls[field] / 2])]
            group = {"group": 2 * field + team + 1, "group_reward": sign * winner}
            records.append(Record(f"{name}?team={team}", agent, sensors, **group, **outcome))
        return records

    def reset(self):
        self.balls, self.steps = np.zeros((2, self.n), int)
        self.lanes = self.rng.integers(3, size=self.n)
        return [record for field in range(self.n) for record in self.records(field)]

    def step(self, actions):
        records = []
        for field in range(self.n):
            own = enumerate(self.players, field * len(self.players))
            push = sum((1 - 2 * team) * power for i, (_, team, power, _) in own if actions[i][0] == self.lanes[field])
            self.balls[field] += np.sign(push)
            self.steps[field] += 1
            self.lanes[field] = self.rng.integers(3)
            winner = int(self.balls[field] / 2)
            if winner or self.steps[field] == 8:
                records += self.records(field, winner, done=True, timed_out=not winner)
                self.balls[field] = self.steps[field] = 0
            records += self.records(field)
        return records


class StrikersVsGoalie(SoccerTwos):
    """The goalie sees more, and is as strong as both strikers."""

    players = (("Striker", 1, 1, 6),) * 2 + (("Goalie", 0, 2, 9),)


GAMES = {
    "echo": Echo,
    "tennis": Tennis,
    "3DBall": Ball,
    **{game.__name__: game for game in (Banana, Reacher, Hybrid, PushBlockCollab, WallJump, Match3)},
    **{game.__name__: game for game in (DungeonEscape, SoccerTwos, StrikersVsGoalie)},
}
