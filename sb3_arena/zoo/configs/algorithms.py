"""The algorithms that a config can name. Each is imported when it is first asked for."""

import importlib
import importlib.util
from pathlib import Path
from typing import TYPE_CHECKING

from sb3_arena.common.checks import check_choice

if TYPE_CHECKING:
    from stable_baselines3.common.base_class import BaseAlgorithm

OWN_ALGORITHMS = ("cem", "reinforce", "maddpg")
_CONTRIB = {"crossq": "CrossQ", "ppo_lstm": "RecurrentPPO", "qrdqn": "QRDQN", "tqc": "TQC", "trpo": "TRPO"}

ALGORITHMS = {
    **{name: f"sb3_arena.{name.upper()}" for name in OWN_ALGORITHMS},
    **{name: f"stable_baselines3.{name.upper()}" for name in ("a2c", "ddpg", "dqn", "ppo", "sac", "td3")},
    **{name: f"sb3_contrib.{class_name}" for name, class_name in _CONTRIB.items()},
    "ars": "sb3_arena.zoo.configs.ars.ARS",
    "ppo_mask": "sb3_arena.zoo.configs.maskable.MaskablePPO",
}


def check_algorithm(name: str) -> None:
    check_choice("algorithm", name, ALGORITHMS)


def algorithm_class(name: str) -> "type[BaseAlgorithm]":
    """The class behind ``--algo name``."""
    check_algorithm(name)
    module, _, class_name = ALGORITHMS[name].rpartition(".")
    try:
        return getattr(importlib.import_module(module), class_name)
    except ModuleNotFoundError as error:
        if error.name != "sb3_contrib":
            raise
        raise ValueError(f"{name} comes from sb3-contrib. Install it with: pip install sb3-contrib") from error


def _package_folder(package: str) -> Path | None:
    # Found without importing: rl_zoo3 patches Gymnasium for the whole process when it is imported.
    spec = importlib.util.find_spec(package)
    return Path(spec.origin).parent if spec and spec.origin else None


def config_file(algo: str, given: str | Path | None = None) -> Path | None:
    """The file that ``--conf-file`` means: a path, or a shipped config's bare name.

    The default is our own config for our algorithms, and rl_zoo3's for the others if it is installed.
    """
    shipped = {path.stem: path for path in (_package_folder("sb3_arena.zoo_configs") or Path()).glob("*.yml")}
    if given:
        name = str(given).removesuffix(".yml")
        if Path(given).exists() or (name not in shipped and Path(given).stem != str(given)):
            return Path(given)
        check_choice("config", name, shipped)
        return shipped[name]
    if algo in OWN_ALGORITHMS:
        return shipped.get(algo)
    zoo = _package_folder("rl_zoo3")
    return next(zoo.glob(f"hyperparams/{algo}.yml"), None) if zoo else None
