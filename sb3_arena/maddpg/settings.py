"""Checks on a MADDPG model's settings, and on how they fit its env."""

from typing import Any

from gymnasium import spaces
from stable_baselines3.common.vec_env import unwrap_vec_normalize

from sb3_arena.common.checks import check_choice, check_count, check_flag, check_number
from sb3_arena.common.multi_agent import declared_symmetries
from sb3_arena.common.symmetry import Symmetry, as_symmetries
from sb3_arena.maddpg.noise import PERSISTENCE

#: What "auto" means where episodes are long, or end by themselves.
LONG_HORIZON = {"gamma": 0.99, "n_steps": 5}
#: What "auto" allows replay.
MOST_TRANSITIONS, MOST_BYTES = 1_000_000, 2**31


def check_settings(model: Any) -> None:
    """Raise a ValueError that names the first setting out of its range."""
    if model.buffer_size != "auto":
        check_count("buffer_size", model.buffer_size)
    for name in "batch_size", "n_steps", "policy_delay":
        check_count(name, getattr(model, name))
    for name in "learning_starts", "opening_updates", "opening_steps":
        check_count(name, getattr(model, name), least=0)
    check_number("tau", model.tau, above=0, most=1)
    for name in "gamma", "opening_share", "pessimism":
        check_number(name, getattr(model, name), least=0, most=1)
    check_number("updates_per_step", model.updates_per_step, above=0, most=10_000)
    check_number("saturation_half_life", model.saturation_half_life, above=0)
    for name in "saturation_penalty", "final_saturation_penalty", "final_noise_std":
        check_number(name, getattr(model, name), least=0)
    for name in "target_policy_noise", "target_noise_clip":
        check_number(name, getattr(model, name), least=0)
    for name in "learning_rate", "noise_std":
        check_number(name, _first_value(getattr(model, name)), least=0)
    check_flag("center_rewards", model.center_rewards)
    check_choice("noise_type", model.noise_type, PERSISTENCE)
    for name in model.automatic:
        if getattr(model, name) != "auto":
            check_flag(f'{name}, unless "auto",', getattr(model, name))
    if model.reward_scale != "auto":
        check_number('reward_scale, unless "auto",', model.reward_scale, above=0)
    if model.critic_learning_rate is not None:
        check_number("critic_learning_rate", _first_value(model.critic_learning_rate), least=0)
    if model.noise_half_life is not None:
        check_number("noise_half_life", model.noise_half_life, above=0)
    for name in "averaging_updates", "decay_after":
        if getattr(model, name) is not None:
            check_count(name, getattr(model, name))
    if model.action_noise is not None:
        raise ValueError("MADDPG takes no action_noise. Set noise_type and noise_std, which fades by itself.")


def _first_value(setting: Any) -> Any:
    return setting(1.0) if callable(setting) else setting


def check_env_fits(model: Any) -> None:
    """Raise a ValueError if replay cannot hold the steps of the model's env."""
    check_count("buffer_size, to hold a step of each env,", model.buffer_size, least=model.n_envs)
    wrapper = unwrap_vec_normalize(model.env)
    if wrapper and wrapper.norm_obs and model.policy.observations.shrinking > 1:
        raise ValueError("These images are shrunk before they are stored, so VecNormalize must have norm_obs=False.")
    if wrapper and _shapes(wrapper.observation_space) != _shapes(model.observation_space):
        raise ValueError(
            "A wrapper around VecNormalize changes the observations' shape. "
            "Make VecNormalize the last wrapper, or drop it: the policy standardises observations itself."
        )


def _shapes(space: spaces.Space) -> Any:
    return [part.shape for part in space.values()] if isinstance(space, spaces.Dict) else space.shape


def find_symmetries(model: Any) -> list[Symmetry]:
    """Those that the model is to learn from, once they are known to fit its spaces."""
    if model.symmetry == "auto":
        symmetries = [] if model.env is None else declared_symmetries(model.env)
    else:
        symmetries = as_symmetries(model.symmetry)
    for symmetry in symmetries:
        try:
            _check_fit(symmetry, model.policy)
        except ValueError as error:
            source = "The env declares it" if model.symmetry == "auto" else "It was written for other spaces"
            raise ValueError(
                f"{error} {source}. If env_kwargs or a wrapper changed the game, give another symmetry, or turn it "
                "off: symmetry=None in Python, `symmetry: null` in a config, or `--hyperparams symmetry:null`."
            ) from None
    return symmetries


def _check_fit(symmetry: Symmetry, policy: Any) -> None:
    if policy.observations.is_padded or policy.actions.is_padded:
        raise ValueError("A symmetry needs agents whose observations, actions and choices are each of one size.")
    symmetry.check_spaces(policy.observation_space, policy.actions.box)


def suit_horizon(time_limit: int) -> dict[str, Any]:
    """`gamma` and `n_steps` for episodes that are all cut off after so many steps.

    Looking much further ahead than an episode lasts would rest the values on states that are never seen.
    """
    suited = {"gamma": max(1 - 2 / time_limit, 0.5), "n_steps": max(time_limit // 8, 1)}
    return {name: min(value, LONG_HORIZON[name]) for name, value in suited.items()}


def affordable_buffer_size(policy: Any) -> int:
    """How many transitions replay holds by default."""
    observation_bytes = policy.observations.size * (1 if policy.observations.is_image else 4)
    return min(MOST_BYTES // (policy.n_agents * (2 * observation_bytes + 4 * policy.action_size)), MOST_TRANSITIONS)
