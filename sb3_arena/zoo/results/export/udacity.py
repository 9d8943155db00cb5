"""The hand-in for a project of Udacity's deep reinforcement learning course: two checkpoints, the scores and a plot.

The course's actor is   tanh(fc3(relu(fc2(relu(fc1(state)))))),   or for discrete actions the same without tanh.
Its critic is           fc3(relu(fc2(concatenate(relu(fcs1(state)), action)))).
"""

import csv
import io
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from gymnasium import spaces
from torch import nn

from sb3_arena.common.solved import WINDOW, JointEpisodes, reward_threshold, solving_episode, verdict, window_means
from sb3_arena.maddpg.actor_critic import Critic
from sb3_arena.maddpg.policies import MlpPolicy as MaddpgPolicy
from sb3_arena.networks.policies import StochasticPolicy
from sb3_arena.zoo.configs.classes import import_extra
from sb3_arena.zoo.results.drawing import STYLE
from sb3_arena.zoo.results.export.files import Files, saved_state_dicts
from sb3_arena.zoo.results.export.layers import (
    Layer,
    PlainNetwork,
    check_folding,
    joined,
    layer_sizes,
    own_scaling,
    plain_actors,
    state_dict,
    wrapper_scalings,
)
from sb3_arena.zoo.results.records import read_episodes
from sb3_arena.zoo.runs.agent_base import Agent
from sb3_arena.zoo.runs.run_folder import RunFolder

_TWO_RELU_LAYERS = "-params policy_kwargs.net_arch:[64,64] policy_kwargs.activation_fn:nn.ReLU"
_COURSE_CRITIC = "-params policy_kwargs.action_layer:1 policy_kwargs.layer_norm:false"


class _NoCourseForm(ValueError):
    def __init__(self, network: str, reason: str, remedy: str) -> None:
        super().__init__(f"The {network} has no form in the course's layout: {reason}. {remedy}.")


def udacity_files(agent: Agent, folder: Path, scores: Sequence[float] | None, threshold: float | None) -> Files:
    """An actor with no such form is refused. What else is lacking is left out, with a note."""
    actors = _course_actors(agent)
    contents = saved_state_dicts(folder / "checkpoint_actor.pth", [state_dict(actor.folded()) for actor in actors])
    shapes = " or ".join(dict.fromkeys(layer_sizes(actor.layers) for actor in actors))
    notes = [f"The actor's layers are {shapes}. {check_folding(agent, actors)}"]
    try:
        critics = _course_critics(agent)
        contents |= saved_state_dicts(folder / "checkpoint_critic.pth", [state_dict(c, "fcs1") for c in critics])
        notes.append(f"The critic's layers are {layer_sizes(critics[0])}.")
    except _NoCourseForm as error:
        notes.append(f"No checkpoint_critic.pth is written. {error}")

    own_scores, own_threshold = _from_run(agent)
    episodes = own_scores if scores is None else np.asarray(scores, float)
    threshold = own_threshold if threshold is None else threshold
    if len(episodes):
        contents[folder / "scores.csv"] = _table(episodes)
        contents[folder / "scores.png"] = _plot(episodes, threshold)
        unknown = "The env has no reward_threshold, so the plot shows none. Give one with --threshold."
        notes.append(unknown if threshold is None else verdict(episodes, threshold))
    else:
        notes.append("There are no training episodes on record, so no scores and no plot either.")
    present = (path for name in ("checkpoint_*.pth", "scores.csv", "scores.png") for path in folder.glob(name))
    if leftovers := sorted(path.name for path in present if path not in contents):
        notes.append(f"{', '.join(leftovers)} in that folder must be from another model.")
    return Files(contents, notes)


def _course_actors(agent: Agent) -> list[PlainNetwork]:
    policy, space = agent.model.policy, agent.model.action_space
    if (actors := plain_actors(agent)) is None:
        remedy = "Train a stock MlpPolicy with no frame_stack, or export with --format onnx"
        raise _NoCourseForm("actor", "it computes more than dense layers can", remedy)
    roster = policy.roster if isinstance(policy, MaddpgPolicy) else None
    if isinstance(space, spaces.Box):
        if roster and roster.n_options:
            raise _NoCourseForm("actor", "its actions are partly discrete", "Export it with --format onnx")
        if isinstance(policy, StochasticPolicy) or not policy.squash_output:
            raise _NoCourseForm("actor", "it clips its actions and has no tanh", "Train with maddpg, ddpg, td3 or sac")
        if (space.low != -1).any() or (space.high != 1).any():
            remedy = "Train behind Gymnasium's RescaleAction wrapper, or export with --format pth"
            raise _NoCourseForm("actor", "the env's actions do not run from -1 to 1", remedy)
    depth, activation = len(actors[0].layers) - 1, type(actors[0].activation)
    if (depth, activation) != (2, nn.ReLU):
        reason = f"it needs 2 hidden layers with ReLU, and this has {depth} with {activation.__name__}"
        raise _NoCourseForm("actor", reason, f"Train with {_TWO_RELU_LAYERS}, or export with --format pth")
    return actors


def _course_critics(agent: Agent) -> list[list[Layer]]:
    """One for each value that the first of the model's twin critics estimates, in the units of the env's rewards."""
    model: Any = agent.model
    policy = model.policy
    if not isinstance(policy, MaddpgPolicy):
        if hasattr(policy, "critic"):
            raise _NoCourseForm("critic", "SB3's takes the action in its first layer", "MADDPG's can take it later")
        raise _NoCourseForm("critic", f"{agent.algo} has none that reads actions", "MADDPG has one")
    critic: Any = policy.critic
    if type(critic) is not Critic or critic.extractors or policy.observations.is_padded or policy.actions.is_padded:
        raise _NoCourseForm("critic", "it is not one stock network over like agents", "Train with one kind of critic")
    stack = critic.q.linear_layers()
    if critic.q.layer_norm or critic.q.joining_layer != 1 or len(stack) != 3:
        reason = "it needs 2 hidden layers, the action in the second, and no layer norm"
        raise _NoCourseForm("critic", reason, f"Train with {_COURSE_CRITIC} and two layers in net_arch")

    roster = policy.roster
    critics: list[list[Layer]] = []
    reward_scale = 1 / (model.largest_reward or 1.0) if model.reward_scale == "auto" else model.reward_scale
    actor_of = {position: actor for actor, agents in enumerate(policy.actor_agents.values()) for position in agents}
    for network, positions in _readers(policy):
        layers = [(layer.weight[network], layer.bias[network]) for layer in stack]
        columns = [roster.observation_slices[position] for position in positions]
        scalings = [joined([outer.part(own) for own in columns]) for outer in wrapper_scalings(agent) or ()]
        scalings.append(joined([own_scaling(policy, policy.observations.size, actor_of[each]) for each in positions]))
        *hidden, (weights, biases) = PlainNetwork(scalings, layers, nn.ReLU()).folded()
        for weight, bias in zip(weights, biases, strict=True):
            value = positions[0] if critic.kind == "local" else len(critics)
            base = float(np.resize(model.base_value, len(roster))[value])
            critics.append([*hidden, (weight[None] / reward_scale, bias[None] / reward_scale + base)])
    return critics


def _readers(policy: Any) -> list[tuple[int, Sequence[int]]]:
    """Each network of the first critic, and the agents whose observations it reads."""
    if policy.critic.kind == "local":
        return [(network, agents[:1]) for network, agents in enumerate(policy.actor_agents.values())]
    return [(network, range(policy.n_agents)) for network in range(policy.critic.n_networks)]


def _from_run(agent: Agent) -> tuple[np.ndarray, float | None]:
    """The scores of the training episodes of the model's run; and that run's threshold, or else the env's."""
    env = agent.evaluation_env(1) if agent.has_env else None
    threshold = None if env is None else reward_threshold(env)
    if agent.path is None or not any(agent.path.parent.glob("*/args.yml")):
        return np.empty(0), threshold
    run = RunFolder.open(agent.path.parent)
    if not isinstance(given := run.read_arguments().get("until_solved"), bool | None):
        threshold = given
    joint = JointEpisodes() if env is None else JointEpisodes.of(env)
    return joint.scores(read_episodes(run.path)["reward"]), threshold


def _table(scores: np.ndarray) -> bytes:
    means = [*[""] * min(WINDOW - 1, len(scores)), *window_means(scores).round(6).tolist()]
    rows = zip(range(1, len(scores) + 1), scores.round(6).tolist(), means, strict=True)
    text = io.StringIO()
    csv.writer(text, lineterminator="\n").writerows([("episode", "score", f"mean_of_last_{WINDOW}"), *rows])
    return text.getvalue().encode()


def _plot(scores: np.ndarray, threshold: float | None) -> bytes:
    matplotlib = import_extra("matplotlib", "media")
    from matplotlib.figure import Figure

    episodes, means, file = np.arange(1, len(scores) + 1), window_means(scores), io.BytesIO()
    with matplotlib.rc_context({**STYLE, "agg.path.chunksize": 10_000}):
        figure = Figure(figsize=(7, 4.2), layout="constrained")
        axes = figure.add_subplot(xlabel="Episode", ylabel="Score")
        axes.plot(episodes, scores, color="C0", alpha=0.45, linewidth=0.8, label="Score of each episode")
        axes.plot(episodes[WINDOW - 1 :], means, color="C1", linewidth=2, label=f"Mean of the last {WINDOW}")
        if threshold is not None:
            axes.axhline(threshold, color="0.3", linestyle="--", linewidth=1, label=f"Threshold, {threshold:g}")
            if solved := solving_episode(scores, threshold):
                axes.plot(solved, means[solved - WINDOW], "*", color="C3", ms=14, label=f"Solved at episode {solved:,}")
        axes.grid(alpha=0.25)
        figure.legend(loc="outside upper center", ncols=4, frameon=False, fontsize="small", columnspacing=1.2)
        figure.savefig(file, format="png", dpi=150)
    return file.getvalue()
