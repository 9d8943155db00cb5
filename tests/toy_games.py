"""A small PettingZoo game with everything that makes games awkward."""

import numpy as np
from gymnasium import spaces
from pettingzoo import ParallelEnv


def last_value(action):
    return np.ravel(action[-1] if isinstance(action, tuple) else action)[-1]


class Raid(ParallelEnv):
    """Two red agents against a blue one, for 6 steps. red_1 joins after step 1, and red_0 dies in step 3.

    Whoever acts earns 1 for its last option, or blue for a positive value. red_0's option 0 is masked.
    """

    metadata = {"name": "raid_v0"}  # noqa: RUF012
    possible_agents = ("red_0", "red_1", "blue_0")
    render_mode = None

    def __init__(self, blue_actions=None):
        self.observation_spaces = {
            "red_0": spaces.Dict(clock=spaces.Box(0, 9, (1,)), action_mask=spaces.MultiBinary(3)),
            "red_1": spaces.Box(0, 9, (2,)),
            "blue_0": spaces.Discrete(9),
        }
        self.action_spaces = {
            "red_0": spaces.Discrete(3),
            "red_1": spaces.MultiDiscrete([2, 2]),
            "blue_0": blue_actions or spaces.Discrete(2),
        }

    def observation_space(self, agent):
        return self.observation_spaces[agent]

    def action_space(self, agent):
        return self.action_spaces[agent]

    def observe(self, agents):
        clock = np.full(2, self.clock, np.float32)
        red = {"clock": clock[:1], "action_mask": np.array([0, 1, 1], np.int8)}
        return {agent: {"red_0": red, "red_1": clock, "blue_0": self.clock}[agent] for agent in agents}

    def reset(self, seed=None, options=None):
        self.clock, self.agents = 0, ["red_0", "blue_0"]
        return self.observe(self.agents), {agent: {} for agent in self.agents}

    def step(self, actions):
        assert list(actions) == sorted(self.agents, key=self.possible_agents.index)
        assert all(action in self.action_spaces[agent] for agent, action in actions.items())
        assert actions.get("red_0") != 0 or not isinstance(self.observation_spaces["red_0"], spaces.Dict)  # Its mask.
        self.clock += 1
        told = self.agents + ["red_1"] * (self.clock == 1)
        rewards = {agent: float(last_value(actions.get(agent, 0)) > (agent == "red_0")) for agent in told}
        terminations = {agent: agent == "red_0" and self.clock == 3 for agent in told}
        truncations = dict.fromkeys(told, self.clock == 6)
        self.agents = [agent for agent in told if not (terminations[agent] or truncations[agent])]
        return self.observe(told), rewards, terminations, truncations, {agent: {} for agent in told}


parallel_env = Raid
