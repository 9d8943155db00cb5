"""A config: one section of a zoo file, checked against the algorithm and env that it is for."""

import copy
import inspect
import json
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any, Literal

import gymnasium as gym
from gymnasium.envs.registration import load_env_creator
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.callbacks import StopTrainingOnNoModelImprovement, StopTrainingOnRewardThreshold
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.on_policy_algorithm import OnPolicyAlgorithm
from stable_baselines3.common.vec_env import VecNormalize

from sb3_arena.common.checks import (
    MAX_DEPTH,
    check_array_size,
    check_choice,
    check_count,
    check_number,
    check_sizes,
    hidden_layers,
    unknown_name,
)
from sb3_arena.envs.agent_slots import AgentsAsSlots
from sb3_arena.envs.self_play import SelfPlay
from sb3_arena.zoo.configs.algorithms import OWN_ALGORITHMS, algorithm_class, config_file
from sb3_arena.zoo.configs.arguments import LINEAR_PREFIX, Signature, check_arguments, convert, realise, signature_of
from sb3_arena.zoo.configs.classes import resolve_class
from sb3_arena.zoo.configs.env_ids import (
    env_spec,
    full_id,
    is_atari,
    is_turn_based,
    is_unity,
    other_versions,
    section_names,
)
from sb3_arena.zoo.configs.expressions import expand
from sb3_arena.zoo.configs.yaml_file import parse_number, read_yaml

DEFAULT_TIMESTEPS = 100_000
MAX_WRAPPERS = 100
NOISE_TYPES = ("normal", "ornstein-uhlenbeck")
POLICY_KEYS = ("policy", "policy_kwargs")

# The keys that the trainer reads. All others go to the algorithm's constructor.
_ZOO_KEYS: dict[str, Any] = {
    "n_timesteps": int,
    "n_envs": int,
    "policy": str,
    "normalize": bool | dict | None,
    "frame_stack": int | None,
    "env_kwargs": dict | None,
    "monitor_kwargs": dict | None,
    "env_wrapper": str | dict | list | None,
    "vec_env_wrapper": str | dict | list | None,
    "callback": str | dict | list | None,
    "self_play": bool | dict | None,
    "shared_policy": bool,
}
_NOISE_KEYS: dict[str, Any] = {"noise_type": str | None, "noise_std": float}
_USUAL_HIDDEN_UNITS = 256
_AFTER_EVALUATION = (StopTrainingOnNoModelImprovement, StopTrainingOnRewardThreshold)
_FLAGS = ("env", "seed", "verbose", "device", "tensorboard_log")

# SB3's algorithms check few of their arguments. Ours check their own.
_FRACTIONS = ("gamma", "gae_lambda", "tau", "exploration_fraction", "exploration_initial_eps", "exploration_final_eps")
_COUNTS = ("batch_size", "buffer_size", "n_steps", "n_epochs", "train_freq", "policy_delay", "target_update_interval")
_STOCK_RANGES: dict[str, dict[str, float]] = {
    **{key: {"least": 0, "most": 1} for key in _FRACTIONS},
    **{key: {"least": 1} for key in (*_COUNTS, "n_delta", "n_top", "n_eval_episodes", "stats_window_size")},
    **{key: {"least": 0} for key in ("learning_rate", "learning_starts", "vf_coef", "max_grad_norm", "noise_std")},
    **{key: {"above": 0} for key in ("clip_range", "clip_range_vf", "delta_std", "target_kl")},
    "gradient_steps": {"least": -1},
}


class Config:
    """Everything that decides a run but the seed. Making one checks it, and it does not change afterwards.

    :param algo: a name such as ``cem`` or ``ppo``.
    :param env_id: what ``make_vec_env`` takes.
    :param values: the zoo's keys, as plain data.
    :param source: where the values came from, for messages.
    """

    def __init__(self, algo: str, env_id: str, values: Mapping[str, Any] | None = None, source: str = "") -> None:
        self.algo, self.algorithm, self.env_id, self.source = algo, algorithm_class(algo), full_id(env_id), source
        self._signature = _config_signature(self.algorithm)
        values = {"n_timesteps": DEFAULT_TIMESTEPS, **expand(dict(values or {}))}
        for key in _FLAGS:
            if key in values:
                raise ValueError(f"{key} is not a config key. Pass it as --{key.replace('_', '-')}.")
        #: The checked values as plain data, fit for a YAML file.
        self.values = check_arguments(self._signature, values, algo)
        self.n_timesteps: int = self.values["n_timesteps"]
        self.n_envs: int = self.values.get("n_envs", 1)
        self.frame_stack: int | None = self.values.get("frame_stack")
        self._check_ranges()

        name = convert("policy", self.values["policy"], str) if "policy" in self.values else None
        if name is not None and "." not in name:
            check_choice("policy", name, self.algorithm.policy_aliases)
        #: An alias, a class, or None to pick one that suits the observations.
        self.policy: Any = resolve_class("policy", name) if name and "." in name else name

        self.env_kwargs = self._nested("env_kwargs", _env_signature(self.env_id), strict=False)
        self.monitor_kwargs = self._nested("monitor_kwargs", _without(signature_of(Monitor), "env", "filename"))
        #: Arguments for VecNormalize, or None for no normalisation.
        self.normalize: dict[str, Any] | None = {} if self.values.get("normalize") is True else None
        if isinstance(self.values.get("normalize"), dict):
            self.normalize = self._nested("normalize", _without(signature_of(VecNormalize), "venv"))
        self.env_wrappers = self._makers("env_wrapper")
        self.vec_env_wrappers = self._makers("vec_env_wrapper")
        #: Arguments for SelfPlay, or None for no self-play.
        self.self_play = self._self_play_arguments()
        callbacks = self._makers("callback")
        #: SB3's callbacks that read an `EvalCallback` as their parent, and so belong after each evaluation.
        self.evaluation_callbacks = [make for make in callbacks if issubclass(make.func, _AFTER_EVALUATION)]
        self.callbacks = [make for make in callbacks if make not in self.evaluation_callbacks]
        self._arguments = self._constructor_arguments()
        #: The policy's settings that the user chose, as opposed to those from an algorithm's default file.
        self._chosen_policy: dict[str, Any] = {"policy": self.policy} if self.policy else {}
        self._chosen_policy.update(self._arguments.get("policy_kwargs", {}))

        # An overlay starts from these, since it may take away the wrapper that skips.
        self._given = self.values
        if "frameskip" not in self.env_kwargs and self._skips_atari_frames():
            self.values = overlay(self.values, {"env_kwargs.frameskip": 1})  # Or the two skips would multiply.
            self.env_kwargs["frameskip"] = 1
        if wrapper := self._wrapper_for_policy():
            self.values = {**self.values, "env_wrapper": f"sb3_arena.envs.{wrapper.__name__}"}
            self.env_wrappers = [partial(wrapper)]
        if "shared_policy" not in self.values and self._shares_by_default():
            self.values = {**self.values, "shared_policy": True}
        #: Whether each agent is an env of its own to the algorithm, where there is no self-play.
        self.shared_policy: bool = self.values.get("shared_policy", False)

    def overlay(self, values: Mapping[str, Any]) -> "Config":
        """A new config with these values laid over ours. ``policy_kwargs.net_arch`` sets one key of a mapping."""
        config = Config(self.algo, self.env_id, overlay(self._given, values), self.source)
        config._choose_only(_policy_settings(values))
        config._chosen_policy = {**self._chosen_policy, **config._chosen_policy}
        return config

    def continuing(self, parent: Mapping[str, Any]) -> "Config":
        """Our config as it applies to a model that was trained with ``parent``.

        The model keeps its policy, and any setting of the algorithm that we leave out.
        """
        kept = {key: value for key, value in parent.items() if key not in _ZOO_KEYS or key in POLICY_KEYS}
        ours = {key: value for key, value in self._given.items() if key not in POLICY_KEYS}
        config = Config(self.algo, self.env_id, {**kept, **ours}, self.source)
        config._chosen_policy = self._chosen_policy
        return config

    def check_policy_of(self, model: BaseAlgorithm) -> None:
        """A trained model keeps its policy, so refuse a choice of the user's that it does not have."""
        for name, chosen in self._chosen_policy.items():
            if name == "policy":
                chosen, present = self.algorithm.policy_aliases.get(chosen, chosen), model.policy_class
            else:
                present = model.policy_kwargs.get(name, getattr(model.policy, name, "not set"))
            if expand(chosen) != expand(present):
                raise ValueError(
                    f"A trained model keeps its policy: its {name} is {present}, and cannot become {chosen}. "
                    f"Leave {name} out, or train a new model."
                )

    def fixed_by_checkpoint(self) -> dict[str, str]:
        """The values that a resumed run takes from its checkpoint, whatever its config says by then, as JSON."""
        fixed = [key for key in self.values if key not in _ZOO_KEYS or key in (*POLICY_KEYS, "n_envs", "frame_stack")]
        return {key: json.dumps(self.values[key], sort_keys=True, default=str) for key in fixed if key != "n_workers"}

    @property
    def arguments(self) -> dict[str, Any]:
        """Keyword arguments for the algorithm: a fresh copy, since SB3 edits the ones that it is given."""
        return copy.deepcopy(self._arguments)

    @property
    def action_noise(self) -> tuple[str, float] | None:
        """The kind and deviation of the noise object that the trainer has to build, if any."""
        if "noise_type" in self._arguments or not self.values.get("noise_type"):
            return None
        return self.values["noise_type"], self.values["noise_std"]

    def __repr__(self) -> str:
        return f"Config({self.algo!r}, {self.env_id!r}, {self.values!r})"

    def _choose_only(self, names: list[str]) -> None:
        self._chosen_policy = {name: value for name, value in self._chosen_policy.items() if name in names}

    def _skips_atari_frames(self) -> bool:
        """Whether the env is ALE's, under a wrapper that skips frames as SB3's, Gymnasium's and the zoo's do."""
        skips = [
            parameter.default
            for make in self.env_wrappers
            for parameter in inspect.signature(make).parameters.values()
            if parameter.name in ("frame_skip", "skip")
        ]
        return any(isinstance(skip, int) and skip > 1 for skip in skips) and is_atari(self.env_id)

    def _wrapper_for_policy(self) -> type | None:
        """The wrapper that the policy needs around an Atari env, if the config leaves that env bare."""
        wrapper = getattr(self.algorithm.policy_aliases.get(self.policy, self.policy), "atari_wrapper", None)
        is_bare = not (self.env_wrappers or self.vec_env_wrappers)
        return wrapper if wrapper and is_bare and is_atari(self.env_id) else None

    def _shares_by_default(self) -> bool:
        """Only MADDPG is made for a whole match."""
        is_listed = any(issubclass(make.func, AgentsAsSlots) for make in self.vec_env_wrappers)
        return self.env_id.startswith(("pettingzoo:", "unity:")) and self.algo != "maddpg" and not is_listed

    def _self_play_arguments(self) -> dict[str, Any] | None:
        given = self.values.get("self_play")
        if given is False or (given is None and not is_turn_based(self.env_id)):
            return None
        types = _without(signature_of(SelfPlay), "game", "n_envs").types | {"opponent": Literal["random"] | None}
        arguments = self._nested("self_play", Signature(types, False)) if isinstance(given, dict) else {}
        if self.frame_stack or (self.normalize is not None and self.normalize.get("norm_obs", True)):
            raise ValueError(
                "In self-play the opponents see the game's own observations, so the learner must too. Leave out "
                "frame_stack, and set normalize to false or {norm_obs: false}. Our algorithms standardise without it."
            )
        return arguments

    def _check_ranges(self) -> None:
        check_sizes(self.values)
        check_count("n_timesteps", self.n_timesteps)
        check_count("n_envs", self.n_envs)
        if issubclass(self.algorithm, OnPolicyAlgorithm):
            check_array_size("n_steps x n_envs", self.values.get("n_steps", 1), self.n_envs)
        if self.frame_stack is not None:
            check_count("frame_stack", self.frame_stack)
        for key, value in self.values.items():
            if isinstance(value, str) and value.startswith(LINEAR_PREFIX):
                value = parse_number(value.removeprefix(LINEAR_PREFIX))
            if self.algo not in OWN_ALGORITHMS and key in _STOCK_RANGES and isinstance(value, int | float):
                check_number(key, value, **_STOCK_RANGES[key])

    def _nested(self, key: str, signature: Signature, strict: bool = True) -> dict[str, Any]:
        if self.values.get(key) is None:
            return {}
        self.values[key] = check_arguments(signature, self.values[key], key, strict)
        return realise(signature, self.values[key])

    def _makers(self, key: str) -> list[Any]:
        """One `partial` for each wrapper or callback under ``key``, with its arguments bound."""
        entries = self.values.get(key) or []
        entries = entries if isinstance(entries, list) else [entries]
        check_count(f"The number of entries under {key}", len(entries), least=0, most=MAX_WRAPPERS)
        makers = []
        for entry in entries:
            if isinstance(entry, dict) and len(entry) != 1:
                raise ValueError(f"Each {key} is one name, with its arguments indented below it, not {list(entry)}.")
            name, arguments = next(iter(entry.items())) if isinstance(entry, dict) else (entry, {})
            kind = resolve_class(key, name)
            signature = _without(signature_of(kind), "env", "venv")
            arguments = check_arguments(signature, arguments, kind.__name__, strict=False)
            check_sizes({name: arguments[name] for name in arguments.keys() & {"n_stack", "stack_size"}})
            makers.append(partial(kind, **realise(signature, arguments)))
        return makers

    def _constructor_arguments(self) -> dict[str, Any]:
        aliases = self.algorithm.policy_aliases
        policy_class = self.policy if isinstance(self.policy, type) else aliases[self.policy or next(iter(aliases))]
        policy_signature = signature_of(policy_class, inherited=True)
        policy_signature = _without(policy_signature, "observation_space", "action_space", "lr_schedule")
        match self.values.get("policy_kwargs"):  # Two forms that SB3 takes, whatever a policy's annotation says.
            case {"net_arch": [dict() as by_network]}:
                self.values["policy_kwargs"]["net_arch"] = by_network
            case {"net_arch": None}:
                del self.values["policy_kwargs"]["net_arch"]
        policy_kwargs = self._nested("policy_kwargs", policy_signature)
        check_sizes(policy_kwargs)
        networks = hidden_layers(policy_kwargs.get("net_arch") or [])
        if "buffer_size" in self._signature.types:  # A replay buffer gives as large a batch as it is asked for.
            n_units = max(map(sum, networks.values())) or _USUAL_HIDDEN_UNITS
            check_array_size("batch_size x the hidden units", self.values.get("batch_size") or 1, n_units)
        for network in networks:
            if network and self.algo not in OWN_ALGORITHMS and policy_class in aliases.values():
                critic = "vf" if issubclass(self.algorithm, OnPolicyAlgorithm) else "qf"
                check_choice(f"{self.algo} net_arch key", network, ["pi", critic])  # SB3 would ignore any other.

        own_keys = signature_of(self.algorithm, inherited=True).types
        if "noise_type" not in own_keys and self.values.get("noise_type"):
            check_choice("noise_type", self.values["noise_type"], NOISE_TYPES)
            if "noise_std" not in self.values:
                raise ValueError("noise_type needs noise_std, such as noise_std: 0.1.")
        elif "noise_std" in self.values and "noise_std" not in own_keys and "noise_type" not in self.values:
            raise ValueError(f"noise_std needs noise_type, one of {' and '.join(NOISE_TYPES)}.")
        passed_on = {key: value for key, value in self.values.items() if key in own_keys and key not in _ZOO_KEYS}
        arguments = realise(self._signature, passed_on)
        return {**arguments, "policy_kwargs": policy_kwargs} if policy_kwargs else arguments


def _without(signature: Signature, *names: str) -> Signature:
    return Signature({name: kind for name, kind in signature.types.items() if name not in names}, signature.takes_any)


def _config_signature(algorithm: type) -> Signature:
    own = _without(signature_of(algorithm, inherited=True), *_FLAGS).types
    return Signature({**(_NOISE_KEYS if "action_noise" in own else {}), **own, **_ZOO_KEYS}, takes_any=False)


def _env_signature(env_id: str) -> Signature:
    spec = env_spec(env_id)
    if spec is None:
        return Signature({}, takes_any=True)
    entry = spec.entry_point or spec.vector_entry_point
    try:
        creator: Any = load_env_creator(entry) if isinstance(entry, str) else entry
    except (ImportError, gym.error.Error) as error:
        raise ValueError(f"Cannot make {env_id}: {error}") from error
    own = signature_of(creator) if spec.entry_point else _without(signature_of(creator), "num_envs")
    return Signature({"max_episode_steps": int | None, "disable_env_checker": bool, **own.types}, own.takes_any)


def overlay(values: Mapping[str, Any], changes: Mapping[str, Any]) -> dict[str, Any]:
    """``values`` with ``changes`` laid over them. A dotted key reaches into a mapping."""
    merged = dict(values)
    for key in sorted(changes, key=lambda key: key.count(".")):  # A whole mapping first, and then its entries.
        outer, dot, inner = key.partition(".")
        if not dot:
            merged[key] = changes[key]
            continue
        check_count(f"The number of parts in {key:.40}", key.count(".") + 1, most=MAX_DEPTH)
        below = expand(merged.get(outer), outer)
        if below and not isinstance(below, dict | bool):
            raise ValueError(f"{key} would drop {outer}: {below!r:.80}, which is no mapping. Set {outer} as a whole.")
        merged[outer] = overlay(below if isinstance(below, dict) else {}, {inner: changes[key]})
    return merged


def _policy_settings(changes: Mapping[str, Any]) -> list[str]:
    """The entries of ``policy_kwargs`` that these changes set, and "policy" if they set that."""
    changed = expand(overlay({}, changes))
    return [*(changed.get("policy_kwargs") or ()), *(changed.keys() & {"policy"})]


def env_changes(env_kwargs: Mapping[str, Any] | None) -> dict[str, Any]:
    """What to lay over a config to set these ``env_kwargs`` and keep its others."""
    return {f"env_kwargs.{key}": value for key, value in (env_kwargs or {}).items()}


def read_section(path: str | Path, algo: str, env_id: str) -> tuple[str, dict[str, Any] | None]:
    """The name and values of the section that serves the env, or None. A file with no sections serves every env."""
    return _pick_section(_read_file(path), path, algo, env_id)


def _read_file(path: str | Path) -> dict[Any, Any]:
    if Path(path).suffix == ".py":
        raise ValueError(f"{path} is Python, and a config is never run. Write its values in a .yml file.")
    return read_yaml(path)


def _pick_section(
    data: dict[Any, Any], path: object, algo: str, env_id: str, until_solved: bool = False
) -> tuple[str, dict[str, Any] | None]:
    known = _config_signature(algorithm_class(algo)).types
    keys = [key for key in data if key in known]
    name = next((name for name in section_names(env_id) if name in data), None)
    if name is None:
        return "", expand(data) if keys else None
    if until_solved and f"{name} until solved" in data:
        name += " until solved"
    if keys:
        raise ValueError(f"{path}: {keys[0]} stands outside every section. Indent it under the env that it is for.")
    if not isinstance(data[name], dict):
        raise ValueError(f"{path}: the section {name} should hold indented `key: value` lines, not {data[name]!r:.60}.")
    return name, expand(data[name])


def load_config(
    algo: str,
    env_id: str,
    conf_file: str | Path | None = None,
    hyperparams: Mapping[str, Any] | None = None,
    env_kwargs: Mapping[str, Any] | None = None,
    until_solved: bool = False,
) -> Config:
    """Read an env's section of a config file, with any changes laid over it, and check it.

    :param algo: a name such as ``cem`` or ``ppo``.
    :param env_id: what ``make_vec_env`` takes.
    :param conf_file: a path, or the bare name of a shipped file. By default, the algorithm's own file.
    :param hyperparams: keys that replace the section's. A dotted key replaces one entry of a mapping.
    :param env_kwargs: laid over the section's ``env_kwargs``.
    :param until_solved: in place of the section NAME, take ``NAME until solved`` if the file has it.
    """
    algorithm_class(algo)
    env_id = full_id(env_id)
    path = config_file(algo, conf_file)
    sections = _read_file(path) if path else {}
    name, values = _pick_section(sections, path, algo, env_id, until_solved)
    if name == "default" and not conf_file and algo not in OWN_ALGORITHMS:
        values = None  # rl_zoo3's tune nothing, and name MlpPolicy whatever the algorithm and the observations.
    changes = {**(hyperparams or {}), **env_changes(env_kwargs)}
    if values and name == "default" and is_unity(env_id) and "n_envs" not in changes:
        n_envs = values.pop("n_envs", 1)  # A number of envs that suits a simulator would start as many players.
        if conf_file and n_envs != 1:
            raise ValueError(
                f"The default section of {conf_file} would start {n_envs} Unity players. "
                "Give n_envs in a section named unity, or with -params."
            )
    source = "the algorithm's defaults" if values is None else f"{path}{name and f' [{name}]'}"
    if path and (values is None or name == "default"):
        others = " and ".join(other_versions(env_id, sections)[:5])
        hint = f"has a section for {others}, not for {env_id}; to use it, copy it under that id into a --conf-file"
        if values is None and conf_file:
            nearest = f"It {hint}." if others else unknown_name("section", env_id, sections)
            raise ValueError(f"{conf_file} has no section for this env, and none named default. {nearest}")
        source += f"; {path.name if values else path} {hint}" if others else ""

    config = Config(algo, env_id, overlay(values or {}, changes), source)
    if not conf_file:
        config._choose_only(_policy_settings(changes))
    is_of_a_run = path and path.with_name("args.yml").exists() and not name
    return as_it_was_run(config, "env_kwargs" not in changes) if is_of_a_run else config


def as_it_was_run(config: Config, on_its_env: bool = True) -> Config:
    """A run's own config records the values that we add. Where it has none, the model was trained without them."""
    if "shared_policy" in config.values and "shared_policy" not in config._given:
        config = config.overlay({"shared_policy": False})
    if not on_its_env or config.values is config._given:
        return config
    return config.overlay({"env_kwargs.frameskip": env_spec(config.env_id).kwargs.get("frameskip", 4)})  # type: ignore[union-attr]
